"""The sweep: default plans over many shapes, in both directions, beside tuned ones and the library in one process."""

from __future__ import annotations

import functools
import math
import time

import numpy as np
import scipy.fft

import shmem
from shmem import Array
from shmem.bench import limit, ratios
from shmem.bench.fields import Field
from shmem.bench.options import Grid
from shmem.bench.random_shapes import shapes
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender

_BUDGET = 0.2  # seconds for each direction of each shape
_GPU_POINTS, _HOST_POINTS = 1 << 24, 1 << 16  # the fewest of a random shape


def _ours(run: Run, field: Field, plan: shmem.fft.Plan, direction: str) -> Contender:
    """On plain arrays, as the library has them."""
    ends = [("field", plan.input, plan.input_dtype), ("full", plan.output, plan.output_dtype)]
    (given, source, _), (wanted, target, dtype) = ends if direction == "forward" else reversed(ends)
    out = run.xp.empty(target.shape, dtype)
    call = functools.partial(getattr(plan, direction), field.block(given, source.slices), out)
    check = functools.partial(field.count_wrong, out, wanted, target.slices)
    return Contender(call, functools.partial(out.fill, np.nan), check)


def _scipy(run: Run, field: Field, direction: str) -> Contender:
    """On one core, with no pass for scaling. SciPy cannot write into an array that exists."""
    if run.rank:
        return limit.idle()
    is_real = field.dtype.kind == "f"
    if direction == "forward":
        wanted, transform = (
            "full",
            functools.partial(scipy.fft.rfftn if is_real else scipy.fft.fftn, field.block("field")),
        )
    else:
        inverse, spectrum = (
            scipy.fft.irfftn if is_real else scipy.fft.ifftn,
            field.block("full") / math.prod(field.grid.shape),
        )
        wanted, transform = "field", functools.partial(inverse, spectrum, field.grid.shape, norm="forward")
    result: list[Array] = []

    def call() -> None:
        result.clear()  # first, so that the allocator gives the same memory again
        result.append(transform())

    return Contender(call, result.clear, lambda: field.count_wrong(result[0], wanted))


def _library(run: Run, field: Field, direction: str) -> Entry:
    if not run.on_gpu:
        return Entry("SciPy, one process", functools.partial(_scipy, run, field, direction), "limit", "SciPy")
    (entry,) = field.alone(direction)
    name = entry.name.partition(",")[0]
    return entry._replace(name=f"{name}, one process", yardstick=name)


def _compare(run: Run, grid: Grid) -> None:
    field, plans, seconds = Field(run, grid, remember=True), {}, {}
    for name in [ratios.DEFAULT, ratios.TUNED] if "tuned" in run.options.contenders else [ratios.DEFAULT]:
        start, cut = time.perf_counter(), grid.plan_grid(run.size)
        plans[name] = shmem.fft.Plan(run.world, grid.shape, grid.dtype, grid=cut, tune=name == ratios.TUNED)
        seconds[name] = time.perf_counter() - start
    for direction in ratios.DIRECTIONS:
        entries = [Entry(name, functools.partial(_ours, run, field, plan, direction)) for name, plan in plans.items()]
        entries.append(_library(run, field, direction))
        case = f"{grid.label(run.size)}, {direction}"
        for row in run.measure("sweep", case, field.nbytes, entries, run.options.budget or _BUDGET):
            if row.contender in plans and direction == "forward":
                row.details = plans[row.contender].report()
                row.figures["planning_seconds"] = seconds[row.contender]
            run.report.add(row)
    for plan in plans.values():
        plan.close()


def suite(run: Run) -> None:
    for grid in run.shapes(shapes(run.options.seed, run.options.count, _GPU_POINTS if run.on_gpu else _HOST_POINTS)):
        _compare(run, grid)
        run.release()
    ratios.summarize(run.report)
