"""The chunks in which a stage is transformed and sent. All ranks choose the same, from the extremes of their blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from shmem.fft._planning.fusion import Handover, Work
from shmem.fft._planning.stages import largest, longest, smallest
from shmem.fft._planning.steps import Task
from shmem.fft._planning.views import axis_to_cut, equal_parts
from shmem.layout._redistribution import EVERY_INDEX

WORKSPACE_BLOCKS = 1.09  # the workspace that a design aims at
TEMPORARY_BLOCKS = 0.04  # at least, and more if the landing and the chunks leave room


class Chunks(NamedTuple):
    """Stretches of local indices along one axis. By default the whole block is one chunk."""

    axis: int = -1
    parts: Sequence[range] = (EVERY_INDEX,)
    rooms: int = 1
    """The number of rooms in the workspace that they take turns at, or 0 if each has a place of its own."""


def plan_chunks(task: Task, work: Work, following: Work, handover: Handover) -> Chunks:
    stage, last, is_first = work.stage, task.stages[-1], work.number == 0
    result = handover.sender.view(task.batched(largest(stage.cut, stage.after))).form.nbytes
    if handover.by != "exchange" or not work.passes or not result:
        return Chunks()
    landing = handover.receiver.view(task.batched(largest(following.stage.cut, stage.after))).form.nbytes
    source = task.batched(largest(stage.cut, stage.before)).nbytes
    output = task.batched(smallest(last.cut, last.after)).nbytes

    can_send_early = is_first or task.recipe.landings == 2 or not following.passes
    wanted, small, rooms = task.recipe.chunks if can_send_early else 1, task.library.small_bytes, 1
    if task.setting.uses_mpi:
        peers = max(len(list(handover.receiver.blocks.overlapping(handover.sender.blocks.block_of(0)))), 1)
        least = peers * task.recipe.smallest_message
        wanted, small, rooms = min(wanted, max(result // least, 1)), max(small, least), 2
    shape = (*task.batch, *longest(stage.cut, stage.after.shape))
    axis = axis_to_cut(shape, [transform.axis for transform in stage.transforms], max(wanted, 32))
    if axis is None:
        return Chunks()

    length, plane = shape[axis], result / shape[axis]
    budget = task.block_bytes * (WORKSPACE_BLOCKS - (TEMPORARY_BLOCKS if len(work.passes) > 1 else 0))
    free = max(budget - (landing if is_first else max(landing, source)), small)
    parts = equal_parts(length, wanted)
    if (is_first or len(parts) == 1) and len(parts[0]) * plane * min(rooms, len(parts)) <= free:
        return Chunks(axis, parts, rooms)

    fitting = min(int(output / plane * (1 + 1e-12)), length)  # the planes that the idle output can hold
    if not is_first or (length - fitting) * plane <= max(budget - max(landing, source), 0):
        rest = [range(fitting, length)] if fitting < length else []
        return Chunks(axis, equal_parts(fitting, wanted) + rest, 0)
    return Chunks(axis, equal_parts(length, math.ceil(length / max(free // (plane * rooms), 1))), rooms)
