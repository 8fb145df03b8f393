"""Whole right-hand sides and time steps on `plan.fuse`, beside their transforms alone and beside other solvers."""

from __future__ import annotations

import functools
import math
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmem import Array, system
from shmem.bench import data, equations, solver_peers
from shmem.bench.equations import Equation, Magnetohydrodynamics, NavierStokes, Vorticity
from shmem.bench.options import Grid
from shmem.bench.report import Row
from shmem.bench.run import Entry, Run
from shmem.bench.separable import Box, Separable, pieces
from shmem.bench.timing import Contender
from shmem.fft import Plan

_FUSED = "shmem, fused"
_SMALL_MODES = 32  # on a grid that is large enough for generated kernels
_CALLS_PER_SAMPLE = 21


def _plan(run: Run, grid: Grid, box: Box) -> Plan:
    modes = box.modes if box.modes != box.points else None
    return Plan(run.world, box.points, box.dtype, grid=grid.plan_grid(run.size), modes=modes, norm="forward")


class _Footprint:
    """Measures the most memory that a plan and its arrays have taken since this object was made."""

    def __init__(self, run: Run) -> None:
        self._run = run
        if run.on_gpu:
            self._pool = run.xp.get_default_memory_pool()
            self._pool.free_all_blocks()
            self._before = self._pool.total_bytes()
        else:
            tracemalloc.start()

    def finish(self, plan: Plan, box: Box) -> dict[str, float]:
        """Return the figures of all ranks together, in scalar spectra. Collective."""
        if self._run.on_gpu:
            # The pool keeps what is freed, so its size is the peak. The FFT library's work areas come from it too.
            private = self._pool.total_bytes() - self._before
        else:
            private = tracemalloc.get_traced_memory()[1] + plan.library_bytes
            tracemalloc.stop()
        spectrum = math.prod(box.spectrum_shape) * box.complex_dtype.itemsize
        mine = {"peak_spectra": private + plan.workspace_bytes, "workspace_spectra": plan.workspace_bytes}
        return {name: self._run.comm.allreduce(nbytes) / spectrum for name, nbytes in mine.items()}


def _transforms_alone(run: Run, grid: Grid, box: Box, back: int, forth: int) -> Entry:
    """List one batched call in each direction, between symmetric arrays."""

    def make() -> Contender:
        xp, plan = run.xp, _plan(run, grid, box)
        fields = [Separable.random(box, seed) for seed in range(back)]
        spectra, results = (plan.output.empty(plan.output_dtype, batch=count) for count in (back, forth))
        values = plan.input.empty(plan.input_dtype, batch=back)
        products = values[:forth]
        for field, spectrum in zip(fields, spectra, strict=True):
            field.spectrum().write(xp, spectrum, plan.output.slices)

        def call() -> None:
            plan.backward(spectra, values)
            plan.forward(products, results)

        def poison() -> None:
            values.fill(np.nan)
            results.fill(np.nan)

        def count_wrong() -> int:
            checks = [(fields[i].values(), values[i], plan.input) for i in range(back)]
            checks += [(fields[i].spectrum(), results[i], plan.output) for i in range(forth)]
            return sum(exact.count_wrong(xp, found, layout.slices, box.rounding) for exact, found, layout in checks)

        return Contender(call, poison, count_wrong, close=plan.close)

    return Entry(f"its {back + forth} transforms alone", make, "transforms", "transforms")


def _fused_right_hand_side(run: Run, grid: Grid, equation: Equation) -> Contender:
    xp, footprint = run.xp, _Footprint(run)
    plan = _plan(run, grid, equation.box)
    state, out = (xp.zeros((len(equation.state), *plan.output.shape), plan.output_dtype) for _ in range(2))

    @plan.fuse
    def fused(state: Array, out: Array) -> None:
        equation.right_hand_side(plan, state, out)

    fused(state, out)
    figures = footprint.finish(plan, equation.box)
    equation.write_state(xp, state, plan.output.slices)
    return Contender(
        functools.partial(fused, state, out),
        lambda: out.fill(np.nan),
        lambda: equation.count_wrong(xp, out, plan.output.slices),
        close=plan.close,
        note=fused.report(),
        figures=figures,
    )


def _right_hand_side(kind: Callable[[Box], Equation], title: str, run: Run, grid: Grid) -> None:
    equation = kind(Box.dealiased(grid.shape, grid.dtype))
    entries = [
        Entry(_FUSED, functools.partial(_fused_right_hand_side, run, grid, equation)),  # first, for its footprint
        _transforms_alone(run, grid, equation.box, *equation.transforms),
    ]
    if isinstance(equation, NavierStokes) and not run.on_gpu:
        peer = functools.partial(solver_peers.on_mpi4py_fft, run, equation, grid.ranks(run.size))
        entries.append(Entry("NumPy on mpi4py-fft", peer, "mpi4py-fft", "mpi4py-fft"))
    elif isinstance(equation, NavierStokes):
        library = "hipFFT" if run.device.backend == "hip" else "cuFFT"
        peer = functools.partial(solver_peers.by_hand, run, equation)
        entries.append(Entry(f"kernels on {library}, one process", peer, "limit", library))
    run.compare("solver", f"{title}, {grid.label(run.size)}, on a 3/2 grid", 0, entries)


def _fused_split_step(run: Run, grid: Grid, box: Box) -> Contender:
    xp, footprint = run.xp, _Footprint(run)
    plan = _plan(run, grid, box)
    psi, step = xp.zeros(plan.input.shape, box.dtype), equations.split_step(plan)
    fused = plan.fuse(step)
    fused(psi)
    figures, note = footprint.finish(plan, box), fused.report()
    start = data.noise(xp, psi.shape, box.dtype, run.rank)
    expected = start.copy()
    step(expected)

    def mass(psi: Array) -> float:
        return float(run.comm.allreduce(float((abs(psi) ** 2).sum(dtype=np.float64))))

    def reset() -> None:
        psi[...] = start

    def count_wrong() -> int:
        # Rounding errors grow exponentially over many steps, so those are held only to the mass that they conserve.
        conserved = abs(mass(psi) / mass(start) - 1) <= box.rounding * contender.calls_made
        reset()
        fused(psi)
        return (not conserved) + data.count_wrong(xp, psi, expected, 5 * box.rounding)

    call = functools.partial(fused, psi)
    contender = Contender(call, reset, count_wrong, close=plan.close, note=note, figures=figures)
    return contender


def _gross_pitaevskii(run: Run, grid: Grid) -> None:
    box = Box(grid.shape, grid.shape, grid.dtype)
    fused = Entry(_FUSED, functools.partial(_fused_split_step, run, grid, box))
    entries = [fused, _transforms_alone(run, grid, box, 1, 1)]
    run.compare("solver", f"Gross-Pitaevskii split step, {grid.label(run.size)}", 0, entries)


class _Stage:
    """A fused stage of Runge-Kutta on a plan of its own. Its calls are timed one by one, from an idle device."""

    def __init__(self, run: Run, grid: Grid) -> None:
        self._run, self._grid = run, grid
        self._equation = NavierStokes(Box.dealiased(grid.shape, grid.dtype))
        self.plan = plan = _plan(run, grid, self._equation.box)
        self._start, self._u, self._q = run.xp.empty((3, 3, *plan.output.shape), plan.output_dtype)
        self._equation.write_state(run.xp, self._start, plan.output.slices)
        self._fused = plan.fuse(equations.runge_kutta_stage(plan))
        self._scalars = -0.5, 0.75, 1 / max(grid.shape)
        self._largest: Array = None

    def seconds(self, *, wait: bool) -> float:
        """Time one call on the slowest rank: until it returns, or with `wait` until the device is done."""
        run = self._run
        self._u[...] = self._q[...] = self._start
        run.device.synchronize()
        run.comm.Barrier()
        start = time.perf_counter()
        self._largest = self._fused(self._u, self._q, *self._scalars)
        if wait:
            run.device.synchronize()
        seconds = time.perf_counter() - start
        run.device.synchronize()
        return float(run.comm.allreduce(seconds, system.MPI.MAX))

    def _count_wrong(self) -> int:
        xp, equation, (a, b, dt) = self._run.xp, self._equation, self._scalars
        tolerance = dt * equation.tolerance + equation.box.rounding * max(each.bound for each in equation.state)
        wrong = 0
        for rows, piece in pieces(self.plan.output.slices):
            q = a * self._start[:, rows] + dt * equation.exact(xp, piece)
            wrong += data.count_wrong(xp, self._q[:, rows], q, tolerance)
            wrong += data.count_wrong(xp, self._u[:, rows], self._start[:, rows] + b * q, tolerance)
        velocity = [field.values() for field in equation.fields]
        blocks = (each.block(xp, piece) for each in velocity for _, piece in pieces(self.plan.input.slices))
        largest = max((float(abs(block).max()) for block in blocks if block.size), default=0)
        is_close = abs(float(self._largest) - largest) <= equation.box.rounding * max(each.bound for each in velocity)
        return wrong + (not is_close)

    def report(self, what: str, samples: list[float], calls: int, note: str = "") -> None:
        """Check the last call, and add a row. Collective."""
        run = self._run
        row = Row("solver", f"Runge-Kutta stage, {self._grid.label(run.size)}, {what}", _FUSED, 0, note=note)
        row.seconds, row.samples, row.calls = statistics.median(samples), samples, calls
        row.wrong = run.comm.allreduce(self._count_wrong())
        run.report.add(row)


def _first_call(run: Run, grid: Grid) -> None:
    stage = _Stage(run, grid)
    with stage.plan:
        note = "this includes compiling any kernel that the disk cache lacks" if run.on_gpu else ""
        stage.report("first call", [stage.seconds(wait=True)], 1, note)


def _repeated_call(run: Run, grid: Grid) -> None:
    stage = _Stage(run, grid)
    with stage.plan:
        stage.seconds(wait=True)
        samples = [
            statistics.median(stage.seconds(wait=False) for _ in range(_CALLS_PER_SAMPLE))
            for _ in range(run.options.samples)
        ]
        stage.report("until a repeated call returns", samples, _CALLS_PER_SAMPLE)


class _Case(NamedTuple):
    """What measures a case, and its default lengths and dtypes."""

    measure: Callable[[Run, Grid], None]
    on_gpu: list[tuple[int, str]]
    on_host: list[tuple[int, str]]
    axes: int = 3
    is_real: bool = True

    def grids(self, run: Run) -> list[Grid]:
        """Return the grids to measure. Of a dtype in `--shapes` only the precision counts."""
        grids = {}
        defaults = [Grid((n, n, n), dtype) for n, dtype in (self.on_gpu if run.on_gpu else self.on_host)]
        for shape, dtype, pencils in run.shapes(defaults):
            element = np.finfo(dtype).dtype if self.is_real else np.promote_types(dtype, np.complex64)
            grid = Grid(shape[: self.axes], element.name, pencils and self.axes == 3)
            grids[grid.label(run.size)] = grid
        return list(grids.values())


# The first call leads, so that it finds no kernel that another case has compiled.
_CASES = {
    "first-call": _Case(_first_call, [(512, "float32")], [(128, "float64")]),
    "repeated-call": _Case(_repeated_call, [(_SMALL_MODES, "float32")], [(_SMALL_MODES, "float64")]),
    "navier-stokes": _Case(
        functools.partial(_right_hand_side, NavierStokes, "Navier-Stokes"),
        [(512, "float32"), (256, "float64")],
        [(128, "float64")],
    ),
    "mhd": _Case(
        functools.partial(_right_hand_side, Magnetohydrodynamics, "magnetohydrodynamics"),
        [(256, "float32")],
        [(64, "float64")],
    ),
    "gross-pitaevskii": _Case(_gross_pitaevskii, [(512, "complex64")], [(128, "complex128")], is_real=False),
    "vorticity": _Case(
        functools.partial(_right_hand_side, Vorticity, "2-D vorticity"),
        [(2048, "float32")],
        [(1024, "float64")],
        axes=2,
    ),
}


def suite(run: Run) -> None:
    """`--shapes` gives the kept modes, of which a case in two dimensions takes the first two."""
    for name, case in _CASES.items():
        if name in run.options.cases:
            for grid in case.grids(run):
                case.measure(run, grid)
                run.release()
