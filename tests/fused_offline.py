"""The kernels of a fused function for any GPU and any size, worked out with no team, no arrays and no GPU."""

import types

import numpy as np

from shmem.bench import equations
from shmem.fft._fused import visits
from shmem.fft._fused.arguments import Arguments
from shmem.fft._fused.graph import graph_of
from shmem.fft._fused.launches import Launcher
from shmem.fft._fused.lowering import KEPT, Operand, view_of
from shmem.fft._fused.trace import Trace
from shmem.fft._fused.turns import timetable_of, turns_of
from shmem.fft._planning import stages
from shmem.fft._planning.problem import as_problem, complex_dtype
from shmem.fft._planning.steps import Recipe
from shmem.fft._planning.views import dense
from shmem.layout._blocks import extents


def kernels_of(function, shape, dtype, modes, arguments, target, *, grid=None, kinds=None):
    """Those of rank 0 of 4 direct ranks, each with its first launch.

    `function` takes the plan first. Each of its `arguments` is "input" or "output", with its leading axes.
    """
    problem = as_problem(shape, dtype, None, "forward", modes, kinds)
    path = stages.stages(problem, grid := grid or stages.grids(problem, 4)[0])
    plan = types.SimpleNamespace(input_dtype=problem.dtype)

    def lines(block, dtype):
        return [trace.new_array(None, "", tuple(n if a == b else 1 for b, n in enumerate(block)), dtype) for a in axes]

    def end(cut, form):
        block = extents(stages.blocks_of(cut, form.shape).block_of(0))
        members = {"shape": block, "global_shape": form.shape, "indices": lambda: lines(block, np.dtype("i8"))}
        return types.SimpleNamespace(**members, _check_shape=lambda *_: None), form.dtype

    axes, ends = range(len(shape)), {"input": end(grid, problem.field), "output": end(path[-1].cut, problem.spectrum)}
    trace = Trace(types.SimpleNamespace(cupy=None), tuple(ends.values()))
    plan.input, plan.wavenumbers = ends["input"][0], lambda dtype: lines(ends["output"][0].shape, np.dtype(dtype))
    plan.forward = lambda u: trace.transform(u, None, inverse=False)
    plan.backward = lambda u: trace.transform(u, None, inverse=True)
    given = [trace.new_array(None, "", (*leading, *ends[at][0].shape), ends[at][1]) for at, leading in arguments]
    Arguments(trace).deliver(function(plan, *given))

    graph = graph_of(trace.entries, list(trace.results), len(shape))
    timetable = timetable_of(graph)
    forms = [(entry[3], np.dtype(entry[4])) for entry in trace.entries if entry[0] == "array"] + [
        *trace.results.values()
    ]
    operands = [Operand.new(*form) for form in forms]
    shapes = {inverse: (*graph.batch, *ends["input" if inverse else "output"][0].shape) for inverse in (False, True)}
    views = lambda slot: view_of(graph, operands, slot), lambda form: dense(KEPT, 0, form)
    turns = turns_of(graph, timetable, shapes, {False: 1 / np.prod(shape), True: 1}, *views)
    leading = max(len(sweep.transforms) for sweep in timetable.sweeps), *graph.batch
    way = visits.way_of(path, leading, Recipe(grid, 1), "forward", target, np.zeros(4, int), True)
    room = max(way.workspace_bytes // 4, 48 << 20)
    launcher = Launcher(graph, complex_dtype(problem.dtype), "forward", target, lambda _: 16, lambda _: 0, room)
    found = {}
    for visit in visits.itinerary(way, 0, graph.batch, timetable.sweeps, turns):
        for launch in launcher.launches(visit) if isinstance(visit, visits.Visit) else ():
            found.setdefault(id(launch.kernel), (launch.kernel, launch))
    return list(found.values())


def stage(plan, u, q):
    return equations.runge_kutta_stage(plan)(u, q, -5 / 9, 15 / 16, 0.01)


def split_step(plan, psi):
    equations.split_step(plan)(psi)


def convolve(plan, u, factor):
    return plan.backward(factor * plan.forward(u))


def diffuse(plan, u):
    """Implicitly, with the energy of the result."""
    spectrum = plan.forward(u * u * u) / (1 + sum(k * k for k in plan.wavenumbers(u.dtype)))
    return plan.backward(spectrum), (abs(spectrum) ** 2).sum()


def _solvers():
    def padded(function, modes, ndim, dtype, fields):
        return function, (3 * modes // 2,) * ndim, dtype, (modes,) * ndim, [("output", (fields,))] * 2, None

    return {
        "stage_f4": padded(stage, 512, 3, "f4", 3),
        "stage_f8": padded(stage, 256, 3, "f8", 3),
        "mhd_f4": padded(equations.Magnetohydrodynamics.right_hand_side, 256, 3, "f4", 6),
        "small_mhd_f8": padded(equations.Magnetohydrodynamics.right_hand_side, 64, 3, "f8", 6),
        "vorticity_f8": padded(equations.Vorticity.right_hand_side, 2048, 2, "f8", 1),
        "split_step_c8": (split_step, (512,) * 3, "c8", None, [("input", ())], None),
        "convolve_f4": (convolve, (512,) * 3, "f4", None, [("input", ()), ("output", ())], None),
        "long_convolve_f4": (convolve, (4096, 4096), "f4", None, [("input", ()), ("output", ())], None),
        "walls_f8": (diffuse, (129, 256, 256), "f8", None, [("input", ())], ("dct1", "fft", "fft")),
        "box_f4": (diffuse, (1024, 1024), "f4", None, [("input", ())], ("dst2", "dct2")),
    }


def spread(target):
    """The kernels of solvers at real sizes, by name. Those with no pointwise work are left out."""
    return {
        f"{name}_{number}": kernel
        for name, (*arguments, kinds) in _solvers().items()
        for number, (kernel, _) in enumerate(kernels_of(*arguments, target, kinds=kinds))
        if any(placed.phase.turn for placed in kernel.phases)
    }
