"""What spectral solvers use: padded plans, cosine axes, the inverse, transforms in place, convolutions and `wire`.

Most cases time a forward and a backward transform together. Both results are checked.
"""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import shmem
from shmem.bench.fields import Field
from shmem.bench.options import Grid
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_GPU_SHAPES = (Grid((512, 512, 512), "complex64"), Grid((512, 512, 512), "float64"))
_HOST_SHAPES = (Grid((256, 256, 256), "float64"),)
_COSINE = ("dct2", "fft", "fft")


class Case:
    def __init__(self, run: Run, grid: Grid, modes: tuple[int, ...] | None = None, cosine: bool = False) -> None:
        self._run, self._grid, self._modes, self._cosine = run, grid, modes, cosine
        self.field = Field(run, grid, modes, cosine=cosine)

    def ours(
        self, work: str = "both", *, keep_all: bool = False, tune: bool = False, wire: str | None = None
    ) -> Contender:
        run, (shape, dtype, _) = self._run, self._grid
        start = time.perf_counter()
        plan = shmem.fft.Plan(
            run.world,
            shape,
            dtype,
            grid=self._grid.plan_grid(run.size),
            modes=None if keep_all else self._modes,
            kinds=_COSINE[: len(shape)] if self._cosine else None,
            tune=tune,
            wire=wire,
        )
        figures = {"planning_seconds": time.perf_counter() - start}
        modes, wrong_in = "full" if keep_all else "kept", functools.partial(self.field.count_wrong, precision=wire)
        if work == "in place":
            u, spectrum = plan.empty_in_place()
        else:
            u, spectrum = plan.input.empty(plan.input_dtype), plan.output.empty(plan.output_dtype)
        back = u if work in ("in place", "backward") else plan.input.empty(plan.input_dtype)
        factor = run.xp.ones(plan.output.shape, np.finfo(dtype).dtype) if "convol" in work else None

        def by_hand() -> None:
            run.xp.multiply(plan.forward(u, spectrum), factor, out=spectrum)
            plan.backward(spectrum, back)

        calls: dict[str, Callable[[], object]] = {
            "forward": functools.partial(plan.forward, u, spectrum),
            "backward": functools.partial(plan.backward, spectrum, back),
            "convolve": functools.partial(plan.convolve, u, factor, back),
            "convolve by hand": by_hand,
        }

        given = self.field.block(*((modes, plan.output.slices) if work == "backward" else ("field", plan.input.slices)))

        def poison() -> None:
            spectrum.fill(np.nan)
            back.fill(np.nan)
            (spectrum if work == "backward" else u)[...] = given

        def count_wrong() -> int:
            rounds = contender.calls_made if work == "in place" else 1  # each starts from the last one's result
            wrong = wrong_in(back, "field", plan.input.slices, rounds) if work != "forward" else 0
            if work == "in place":
                plan.forward(u, spectrum)
            return wrong + (wrong_in(spectrum, modes, plan.output.slices, rounds) if work != "convolve" else 0)

        call = calls.get(work, lambda: plan.backward(plan.forward(u, spectrum), back))
        figures["workspace_blocks"] = plan.workspace_bytes / max(u.nbytes, spectrum.nbytes, 1)
        contender = Contender(call, poison, count_wrong, close=plan.close, note=plan.report() * tune, figures=figures)
        return contender

    def mpi4py_fft(self) -> Contender:
        """At its best: measured plans, fused axes where it can, and its own arrays, so that nothing is copied."""
        run, (shape, dtype, _) = self._run, self._grid
        module: Any = importlib.import_module("mpi4py_fft")
        p, q = self._grid.ranks(run.size)
        options: dict[str, Any] = {"dtype": dtype, "grid": (p, q, 1) if q > 1 else (-1,)}
        if self._modes:
            options["padding"] = [n / m for n, m in zip(shape, self._modes, strict=True)]
        elif self._cosine and dtype.startswith("float"):
            # Its cosine transforms take only real data, so they come first: the order of `axes` is right to left.
            pair = (functools.partial(function, type=2) for function in (module.fftw.dctn, module.fftw.idctn))
            grid, axes = (1, p, q)[: len(shape)], (*((axis,) for axis in range(1, len(shape))), (0,))
            options |= {"axes": axes, "transforms": {(0,): tuple(pair)}, "grid": grid, "collapse": False}
        else:
            raise Unavailable("its cosine transforms take only real data")
        plan = module.PFFT(run.comm, self._modes or shape, **options)
        forward, backward, field = plan.forward, plan.backward, self.field.block("field", plan.local_slice(False))
        assert backward.output_array.shape == field.shape

        def call() -> None:
            forward()
            backward()

        def poison() -> None:
            backward.output_array.fill(np.nan)
            forward.input_array[...] = field

        def count_wrong() -> int:
            wrong = self.field.count_wrong(
                backward.output_array, "field", plan.local_slice(False), contender.calls_made
            )
            forward.input_array[...] = field
            return wrong + self.field.count_wrong(forward(normalize=False), "kept", plan.local_slice(True))

        contender = Contender(call, poison, count_wrong, close=plan.destroy)
        return contender


def _dealiased(run: Run, kept: Grid) -> None:
    case = Case(run, kept._replace(shape=tuple(3 * m // 2 for m in kept.shape)), kept.shape)
    entries = [
        Entry("shmem", case.ours),
        Entry("shmem, tuned", lambda: case.ours(tune=True), "tuned"),
        Entry("shmem, all modes", lambda: case.ours(keep_all=True)),
        *[Entry("mpi4py-fft", case.mpi4py_fft, "mpi4py-fft")] * (not run.on_gpu),
    ]
    label = f"{kept.label(run.size)}, on a 3/2 grid"
    run.compare("spectral", f"{label}, and back", case.field.nbytes, entries)
    if run.on_gpu:
        run.release()
        entries = [Entry("shmem", functools.partial(case.ours, "forward")), *case.field.alone()]
        run.compare("spectral", f"{label}, forward", case.field.nbytes, entries)


def _cosine(run: Run, grid: Grid) -> None:
    case = Case(run, grid, cosine=True)
    entries = [
        Entry("shmem", case.ours),
        Entry("shmem, no cosine axis", Case(run, grid).ours),
        *[Entry("mpi4py-fft", case.mpi4py_fft, "mpi4py-fft")] * (not run.on_gpu),
    ]
    run.compare("spectral", f"{grid.label(run.size)}, DCT on the first axis, and back", case.field.nbytes, entries)


def _plain(run: Run, grid: Grid) -> None:
    case = Case(run, grid)
    for title, works, peers in [
        ("each direction", ("forward", "backward"), ("forward", "backward")),
        ("and back", ("both", "in place"), ()),
        ("convolution", ("convolve", "convolve by hand"), ("convolve",)),
    ]:
        entries = [Entry(f"shmem, {work}", functools.partial(case.ours, work)) for work in works]
        entries += [entry for work in peers for entry in case.field.alone(work)]
        run.compare("spectral", f"{grid.label(run.size)}, {title}", case.field.nbytes, entries)


def _support(run: Run, grid: Grid) -> None:
    """A free-space convolution: the field fills half of each length."""
    half = tuple((n + 1) // 2 for n in grid.shape)
    field = Field(run, grid, support=half)

    def make(support: tuple[int, ...] | None) -> Contender:
        plan = shmem.fft.Plan(run.world, grid.shape, grid.dtype, grid=grid.plan_grid(run.size), support=support)
        u, out = plan.input.empty(grid.dtype), plan.input.empty(grid.dtype)
        u[...] = field.block("field", plan.input.slices)
        call = functools.partial(plan.convolve, u, field.block("factor", plan.output.slices), out)
        check = functools.partial(field.count_wrong, out, "convolved", plan.input.slices)
        figures: dict[str, float] = {"workspace_bytes": plan.workspace_bytes}
        return Contender(call, functools.partial(out.fill, np.nan), check, close=plan.close, figures=figures)

    entries = [
        Entry("shmem", functools.partial(make, half)),
        Entry("shmem, padded with zeros", functools.partial(make, None), yardstick="padded"),
    ]
    label = f"{grid.label(run.size)}, convolution with support {'x'.join(map(str, half))}"
    run.compare("spectral", label, field.nbytes, entries)


def _wire(run: Run, grid: Grid) -> None:
    if np.finfo(grid.dtype).dtype != np.float64:
        return
    case = Case(run, grid)
    entries = [
        Entry("shmem", functools.partial(case.ours, "forward")),
        Entry("shmem, wire float32", functools.partial(case.ours, "forward", wire="float32")),
    ]
    run.compare("spectral", f"{grid.label(run.size)}, forward with and without wire", case.field.nbytes, entries)


_CASES = {"dealiased": _dealiased, "cosine": _cosine, "plain": _plain, "support": _support, "wire": _wire}


def suite(run: Run) -> None:
    """`--shapes` gives the kept modes. The dealiased case's grid is half as large again."""
    for grid in run.shapes(_GPU_SHAPES if run.on_gpu else _HOST_SHAPES):
        for name, case in _CASES.items():
            if name in run.options.cases:
                case(run, grid)
                run.release()
