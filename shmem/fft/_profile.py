"""The time of each stage and transpose of a plan, as a table."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Generator, Sequence

import numpy as np

from shmem._device.arrays import Array
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._protocol.signature import Op
from shmem._waiting.progress import Steps
from shmem.fft._implementation import Implementation
from shmem.fft._planning import stages
from shmem.fft._planning.passes import Local
from shmem.fft._planning.stages import Stage
from shmem.fft._planning.steps import PlannedStep
from shmem.layout._blocks import common, extents
from shmem.team import Team, _state_of

_ROUNDS = 5
_ROUTES = ("direct", "mpi", "staged")
_HEADINGS = ("direction", "stage", "time (ms)", "bytes", "route", "slowest rank")


def profile(team: Team, implementation: Implementation) -> str:
    """Collective."""
    state, problem = _state_of(team), implementation.problem
    arrays: list[Array] = []

    def allocate(call: Call) -> Steps[None]:
        with call.backend.current():
            arrays.append(call.backend.xp.ones(implementation.input.shape, problem.dtype))
            arrays.append(call.backend.xp.empty(implementation.output.shape, problem.spectrum.dtype))
        return call.agree()

    entry.run(state, Op.PROFILE, None, allocate)
    u, spectrum = arrays
    labels: list[tuple[str, str]] = []
    figures: list[int] = []
    for direction, op, source, target in ("forward", Op.FORWARD, u, spectrum), ("backward", Op.BACKWARD, spectrum, u):
        rounds = [_time_steps(team, implementation, op, source, target) for _ in range(_ROUNDS + 1)][1:]
        path = implementation.stages(op)
        for number, stage in enumerate(path):
            rows = [(True, stage.describe(), _block_bytes(team, stage), 0)] * bool(stage.transforms)
            if number + 1 < len(path) and team.size > 1:
                text = f"transpose from {stages.name_cut(stage.cut)} to {stages.name_cut(path[number + 1].cut)}"
                rows.append((False, text, *_traffic(team, stage, path[number + 1], implementation.recipe.via)))
            for is_local, text, nbytes, routes in rows:
                labels.append((direction, text))
                figures += int(np.median([times[number, is_local] for times in rounds])), nbytes, routes

    def collect(call: Call) -> Steps[Array]:
        yield from call.agree()
        return (yield from state.gather_ints(call.op.label, figures))

    times, nbytes, routes = entry.run(state, Op.PROFILE, None, collect).reshape(team.size, -1, 3).transpose(2, 1, 0)
    table = [_HEADINGS]
    for row, label in enumerate(labels):
        used = "+".join(name for bit, name in enumerate(_ROUTES) if (routes[row] >> bit & 1).any()) or "local"
        table.append((*label, f"{times[row].max() / 1e6:.3f}", str(nbytes[row].max()), used, str(times[row].argmax())))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<>><>", widths, strict=True))
        for row in table
    )


def _time_steps(
    team: Team, implementation: Implementation, op: Op, u: Array, out: Array
) -> dict[tuple[int, bool], int]:
    """Nanoseconds, by the number of the stage and whether they are its local part. Waits after every step."""
    state = _state_of(team)
    backend, stream, path = state.backend, state.backend.stream(None), implementation.stages(op)
    times: dict[tuple[int, bool], int] = collections.defaultdict(int)
    team.barrier()
    latest = time.perf_counter_ns()

    def watch(steps: Sequence[tuple[int, PlannedStep]]) -> Generator[None, None, None]:
        nonlocal latest
        for number, step in steps:
            yield
            backend.finish(stream)
            # A stage with no transforms at most copies, which counts for the transpose next to it.
            row = (number, isinstance(step, Local)) if path[number].transforms else (min(number, len(path) - 2), False)
            times[row] += time.perf_counter_ns() - latest
            latest = time.perf_counter_ns()

    entry.run(state, op, None, lambda call: implementation.prepare(call, op, u, out, watch=watch))
    return times


def _block_bytes(team: Team, stage: Stage) -> int:
    return max(
        math.prod(extents(stages.blocks_of(stage.cut, form.shape).block_of(team.rank))) * form.dtype.itemsize
        for form in (stage.before, stage.after)
    )


def _traffic(team: Team, stage: Stage, following: Stage, via: str | None) -> tuple[int, int]:
    """The bytes that this rank sends to others, and a bit for each route that they take."""
    shape, dtype = stage.after
    mine, nbytes, routes = stages.blocks_of(stage.cut, shape).block_of(team.rank), 0, 0
    for peer, block in stages.blocks_of(following.cut, shape).overlapping(mine):
        if peer != team.rank:
            nbytes += math.prod(extents(common(mine, block))) * dtype.itemsize
            routes |= 1 << _ROUTES.index(via or team.route(peer))
    return nbytes, routes
