"""The work that needs no step of its own, because a kernel or a transpose does it on the way.

Among direct ranks a generated kernel is its own transpose: it stores into the peers' workspaces. A second such
transpose would need a second block to land in. So the stage before it works in place, and the next loads from peers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shmem.fft._planning import routing
from shmem.fft._planning.passes import Pass, result_order, wanted_order
from shmem.fft._planning.problem import Transform
from shmem.fft._planning.stages import Stage, blocks_of, longest
from shmem.fft._planning.steps import Task
from shmem.fft._planning.transposes import Storage
from shmem.fft._planning.views import Order

_PADDING_BLOCKS = 0.06  # that may go into beginning each row at a cache line
_ROUTED_ELEMENTS = 1 << 32  # in a block, up to which a kernel's strides fit


class Work(NamedTuple):
    """The passes of a stage, and the wide spectra that it leaves to the transposes on either side."""

    number: int
    stage: Stage
    passes: tuple[Pass, ...]
    wide_before: tuple[Transform, ...]
    wide_after: tuple[Transform, ...]

    @property
    def in_place(self) -> bool:
        return all(each.in_place for each in self.passes)


class Handover(NamedTuple):
    """How the data gets from one stage to the next."""

    by: Literal["exchange", "stores", "loads", "nothing"]
    """The stores of the stage's last kernel, the loads of the next stage's first, or nothing if there is one rank."""
    sender: Storage
    receiver: Storage
    axis: int | None = None
    """The axis that the kernel cuts among the peers. Before an exchange, a kernel can pack the messages along it."""


def stage_work(task: Task, number: int) -> Work:
    """A transpose picks the kept modes out of a wide spectrum, or puts them into one, which saves those passes."""
    stage, before, after = task.stages[number], [], []
    block_bytes = math.inf if task.setting.uses_mpi else task.block_bytes
    passes = task.library.passes(stage.transforms, stage.dtype, stage.wired, block_bytes)
    if task.setting.size > 1:
        while number and passes and (transform := passes[0].resizes) and transform.inverse:
            before.append(transform)
            del passes[0]
        while stage is not task.stages[-1] and passes and (transform := passes[-1].resizes) and not transform.inverse:
            after.append(transform)
            del passes[-1]
    return Work(number, stage, tuple(passes), tuple(before), tuple(after))


def with_norm(task: Task, works: Sequence[Work]) -> tuple[Sequence[Work], float]:
    """Gives the norm's factor to the first pass that takes it for free. Also returns the factor that is left."""
    scale = task.library.missing_scale([transform for stage in task.stages for transform in stage.transforms])
    for work in works if scale != 1 else ():
        for index, plain in enumerate(work.passes):
            if scaled := plain.scaled(scale):
                passes = (*work.passes[:index], scaled, *work.passes[index + 1 :])
                return [each._replace(passes=passes) if each is work else each for each in works], 1.0
    return works, scale


def plan_handovers(task: Task, works: Sequence[Work]) -> list[Handover]:
    """One for each stage but the last."""
    found: list[Handover] = []
    for work, following in itertools.pairwise(works):
        before = found[-1].receiver if found else None
        shape, order = work.stage.after.shape, result_order(work.passes, before.order if before else ())
        turned, cliques = routing.turned_axes(work.stage.cut, following.stage.cut), task.setting.cliques
        sender = Storage(blocks_of(work.stage.cut, shape), work.wide_after, order)
        order = _landing_order(task, following, turned)
        receiver = Storage(blocks_of(following.stage.cut, shape), following.wide_before, order)

        fits = task.block_bytes < _ROUTED_ELEMENTS * work.stage.after.dtype.itemsize
        can_route = fits and bool(work.passes) and not sender.wide and not receiver.wide
        packing_axis = work.passes[-1].store_axis if can_route and task.setting.uses_mpi else None
        handover = Handover("exchange", sender, receiver, packing_axis)
        if task.setting.size == 1 and not before:
            handover = Handover("nothing", sender, receiver)
        elif can_route and turned and routing.stays_within(cliques, work.stage.cut, following.stage.cut, turned):
            if not before and work.passes[-1].store_axis == turned[0]:
                receiver = receiver._replace(row_multiple=_row_multiple(task, following))
                handover = Handover("stores", sender, receiver, turned[0])
            elif before and _can_lend(task, work, before, turned[0]) and _load_axis(following) == turned[1]:
                sender = before._replace(blocks=sender.blocks)
                handover = Handover("loads", sender, receiver._replace(order=()), turned[1])
        found.append(handover)
    return found


def _load_axis(work: Work) -> int | None:
    return work.passes[0].load_axis if work.passes else None


def _landing_order(task: Task, following: Work, turned: tuple[int, int] | None) -> Order:
    if following.stage is task.stages[-1] and not task.library.row_bytes:
        return ()
    if turned and _load_axis(following) is not None:
        return () if turned[1] == -1 else (turned[1],)  # what a peer sends is then contiguous here
    # A single last pass writes the output, and is fastest if both sides are in C order.
    if (following.stage is task.stages[-1] and len(following.passes) == 1) or task.setting.size == 1:
        return ()
    return wanted_order(following.passes)


def _row_multiple(task: Task, following: Work) -> int:
    """The rows that a generated kernel reads begin at cache lines, if that takes little memory."""
    shape, dtype = following.stage.before
    row, multiple = longest(following.stage.cut, shape)[-1], task.library.row_bytes // dtype.itemsize or 1
    padding = task.block_bytes * (-row % multiple) / row
    is_cheap = padding <= max(task.block_bytes * _PADDING_BLOCKS, task.library.small_bytes)
    return multiple if is_cheap and row > multiple and _load_axis(following) is not None else 1


def _can_lend(task: Task, work: Work, landed: Storage, axis: int) -> bool:
    """Whether the last stage can find this one's result at the start of every workspace, where its source landed."""
    if work.number != len(task.stages) - 2 or landed.wide or (task.recipe.landings == 2 and work.number > 1):
        return False
    if work.stage.before.dtype != work.stage.after.dtype:  # a line's result would lie over other lines
        return False
    only, *others = work.passes
    # The lines' axis lies outermost, so the array can grow or shrink along it in place.
    return not others and only.axes == landed.order == (axis,) and only.load_axis == only.store_axis == axis
