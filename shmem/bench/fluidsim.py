"""A time step of fluidsim's solver ns3d, on shmem's plugin of fluidfft and on the other MPI plugins."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import math
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from shmem import Array
from shmem.bench import data
from shmem.bench.options import Grid
from shmem.bench.report import Row
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_PREFIX = "fft3d.mpi_with_"
_PEERS = {
    "fftwmpi3d": "fluidfft-fftwmpi",
    "fftw1d": "fluidfft-mpi-with-fftw",
    "pfft": "fluidfft-pfft",
    "p3dfft": "fluidfft-p3dfft",
}
"""Each method, and the package that has it."""
_TRANSFORMS = ("fft_as_arg", "ifft_as_arg", "ifft_as_arg_destroy")
_STREAM = (0.3, -0.2, 0.1)
_VISCOSITY, _TIME_STEP, _TOLERANCE = 0.01, 1e-3, 1e-10


def _import(name: str) -> Any:
    """Import a module of fluidsim or fluidfft without their exception hook, which ends a failed job with status 0."""
    with mock.patch.object(sys, "excepthook", sys.excepthook):
        return importlib.import_module(name)


def _exact_velocity(operators: Any, t: float) -> Array:
    """An Arnold-Beltrami-Childress flow that decays in a uniform stream. It solves the Navier-Stokes equations."""
    x, y, z = (position - speed * t for position, speed in zip(operators.get_XYZ_loc(), _STREAM, strict=True))
    flow = np.stack([np.sin(z) + np.cos(y), np.sin(x) + np.cos(z), np.sin(y) + np.cos(x)])
    return math.exp(-_VISCOSITY * t) * flow + np.reshape(_STREAM, (3, 1, 1, 1))


def _simulation(method: str, shape: tuple[int, ...]) -> Any:
    """Make a simulation with fluidsim's default scheme, no forcing and no output."""
    solver = _import("fluidsim.solvers.ns3d.solver").Simul
    params = solver.create_default_params()
    params.oper.type_fft = _PREFIX + method
    params.oper.nz, params.oper.ny, params.oper.nx = shape
    params.oper.Lx = params.oper.Ly = params.oper.Lz = 2 * math.pi
    params.nu_2 = _VISCOSITY
    params.time_stepping.deltat0 = params.time_stepping.deltat_max = _TIME_STEP
    params.output.HAS_TO_SAVE = False
    params.output.periods_print.print_stdout = 0
    with contextlib.redirect_stdout(io.StringIO()):
        simulation = solver(params)
        simulation.time_stepping.prepare_main_loop()
    return simulation


def _share_of_transforms(run: Run, simulation: Any, steps: int = 3) -> float:
    """Return the part of a step that the ranks spend in the plugin. Collective."""
    inside = 0.0

    def timed(transform: Callable[[Array, Array], None], source: Array, result: Array) -> None:
        nonlocal inside
        start = time.perf_counter()
        transform(source, result)
        inside += time.perf_counter() - start

    timers: dict[str, Any] = {name: functools.partial(timed, getattr(simulation.oper, name)) for name in _TRANSFORMS}
    with mock.patch.multiple(simulation.oper, **timers):
        start = time.perf_counter()
        for _ in range(steps):
            simulation.time_stepping.one_time_step()
        whole = time.perf_counter() - start
    return float(run.comm.allreduce(inside) / run.comm.allreduce(whole))


def _step(run: Run, method: str, shape: tuple[int, ...]) -> Contender:
    if _PREFIX + method not in _import("fluidfft").get_methods():
        raise Unavailable(f"not installed: {_PEERS.get(method, method)}")
    simulation = _simulation(method, shape)
    state, stepper = simulation.state, simulation.time_stepping
    start = _exact_velocity(simulation.oper, 0)

    def reset() -> None:
        state.state_phys[...] = start
        state.statespect_from_statephys()
        stepper.t, stepper.it = 0.0, 0

    def count_wrong() -> int:
        exact = _exact_velocity(simulation.oper, stepper.t)
        return data.count_wrong(np, np.asarray(state.state_phys), exact, _TOLERANCE)

    reset()
    stepper.one_time_step()  # which touches the solver's temporaries
    figures = {"share_of_transforms": _share_of_transforms(run, simulation)}
    is_compiled = _import("fluidsim.operators.operators3d").ts.is_compiled
    note = "" if is_compiled else "fluidsim runs without its compiled extensions"
    return Contender(stepper.one_time_step, reset, count_wrong, note=note, figures=figures)


def _obstacle(run: Run, shape: tuple[int, ...]) -> str:
    """Say why no plugin can run, if that is so. Collective."""
    if not all(run.comm.allgather(importlib.util.find_spec("fluidsim") is not None)):
        return "not installed: fluidsim"
    if min(shape) < max(4, run.size):
        return f"the flow needs at least {max(4, run.size)} points along each axis"
    return ""


def suite(run: Run) -> None:
    """fluidsim computes in double precision on the host, so of `--shapes` only the lengths count."""
    for shape in dict.fromkeys(grid.shape for grid in run.shapes([Grid((128, 128, 128), "float64")])):
        case = f"ns3d step, {'x'.join(map(str, shape))}"
        if reason := _obstacle(run, shape):
            run.report.add(Row("fluidsim", case, "shmem", 0, skipped=reason))
            continue
        peers = [Entry(name, functools.partial(_step, run, name, shape), "fluidfft", name) for name in _PEERS]
        run.compare("fluidsim", case, 0, [Entry("shmem", functools.partial(_step, run, "shmem", shape)), *peers])
        run.release()
