"""Where each stage's arrays lie. Every rank decides that for itself.

A transpose lands at the start of the workspace. What it sends lies in the caller's result array, which is idle
until the last stage, or in a small room behind the landing. That is how the workspace stays near one block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shmem.fft._planning.chunks import TEMPORARY_BLOCKS, WORKSPACE_BLOCKS, Chunks
from shmem.fft._planning.fusion import Handover, Work
from shmem.fft._planning.passes import Local, Pass, chain, narrowed
from shmem.fft._planning.steps import Task
from shmem.fft._planning.views import INPUT, OUTPUT, PEERS, WORKSPACE, Order, View, aligned, dense


class Placement(NamedTuple):
    """The arrays of one stage."""

    source: View
    order: Order
    """That of the source."""
    results: Sequence[View]
    """One for each chunk."""
    landing: View
    """Where the next stage finds its source."""
    temporaries: int
    """The offset from which the workspace is free."""


def place(task: Task, works: Sequence[Work], handovers: Sequence[Handover], cuts: Sequence[Chunks]) -> list[Placement]:
    """One for each stage. If the first one's source is in the workspace, the input must be copied there."""
    source, found = dense(INPUT, 0, task.own(task.stages[0].cut, task.stages[0].before)), []
    order: Order = ()
    for work, following, handover, chunks in zip(works, works[1:], handovers, cuts, strict=False):
        result, landed = (task.own(each.stage.cut, work.stage.after) for each in (work, following))
        landing = handover.receiver.view(landed)
        if handover.by == "stores":
            if task.in_place and all(plain.in_place for plain in work.passes[:-1]):
                source = source._replace(area=OUTPUT)
            found.append(Placement(source, order, [dense(PEERS, 0, result)], landing, landing.end))
        elif handover.by == "loads":
            lent = handover.sender.view(result)
            found.append(Placement(source, order, [lent], dense(PEERS, 0, landed), lent.end))
        elif handover.by == "nothing":
            found.append(Placement(source, order, [landing], landing, landing.end))
        else:
            source = _set_aside(task, work, source) if work.passes and not chunks.rooms else source
            is_lent = following is works[-2] and handovers[-1].by == "loads"  # in place, from the workspace's start
            landing = landing if is_lent else _landing(task, work, following, source, landing)
            results = _results(task, work, handover, chunks, source, landing)
            found.append(Placement(source, order, results, landing, end_in_workspace(source, landing, *results)))
        source, order = found[-1].landing, handover.receiver.order
    source = _set_aside(task, works[-1], source)
    free = found[-1].temporaries if source.area == PEERS else end_in_workspace(source)
    return [*found, Placement(source, order, [task.output], task.output, free)]


def _set_aside(task: Task, work: Work, source: View) -> View:
    """Moves the input of a call in place out of the output's way, unless the stage can work on it there."""
    if not task.in_place or source.area != INPUT:
        return source
    can_stay = work.in_place and source.form.nbytes <= task.output.end
    return source._replace(area=OUTPUT if can_stay else WORKSPACE)


def _landing(task: Task, work: Work, following: Work, source: View, usual: View) -> View:
    reads_output = source.area == OUTPUT or (task.in_place and source.area == INPUT)
    is_end = following.stage is task.stages[-1] and not following.passes
    if is_end and not reads_output and (source.area == INPUT or work.in_place):
        return usual._replace(area=OUTPUT)
    if task.recipe.landings == 2 and source.area == WORKSPACE and source.offset == 0:
        return usual._replace(offset=aligned(source.end))
    return usual


def _results(task: Task, work: Work, handover: Handover, chunks: Chunks, source: View, landing: View) -> list[View]:
    """Where each chunk lies until it is sent."""
    if work.in_place and not source.overlaps(landing) and (source.area != INPUT or not work.passes):
        return [source.part(chunks.axis, indices) for indices in chunks.parts]
    whole, order = handover.sender.view(task.own(work.stage.cut, work.stage.after)), handover.sender.order
    forms = [whole.part(chunks.axis, indices).form for indices in chunks.parts]
    start = aligned(end_in_workspace(source, landing))
    if chunks.rooms:
        padding = task.library.padding(forms[0].shape[-1], whole.dtype.itemsize) if len(forms) >= 16 else 0
        size = aligned(dense(WORKSPACE, 0, forms[0], order, padding).end)
        return [dense(WORKSPACE, start + n % chunks.rooms * size, form, order, padding) for n, form in enumerate(forms)]

    places, used = [], 0
    idle = task.output.end if OUTPUT not in (source.area, landing.area) else 0
    for form in forms:
        if used + form.nbytes <= idle:
            places.append(dense(OUTPUT, used, form, order))
            used += form.nbytes
        else:
            places.append(dense(WORKSPACE, start, form, order))
            start = aligned(places[-1].end)
    return places


def with_temporaries(
    task: Task, passes: Sequence[Pass], dst: View, src: View, at: Placement, axis: int = 0, first: int = 0
) -> list[Local]:
    """The steps that run the passes on a chunk, which begins at that index of the axis, in the memory that is free."""
    where = narrowed(task.everything, axis, range(first, first + src.shape[axis]))
    library, block, start, idle = task.library, task.block_bytes, aligned(at.temporaries), task.output.end
    room = max(block * WORKSPACE_BLOCKS - start, block * TEMPORARY_BLOCKS, library.small_bytes)
    if dst.area == PEERS and not task.in_place and idle:
        steps = chain(library, passes, dst, src, at.order, where, (OUTPUT, 0), idle)
        fits = all(step.dst.end <= idle for step in steps if step.dst.area == OUTPUT)
        if fits and (idle > room or len(steps) == len(passes)):  # or the workspace would need fewer slices
            return steps
    return chain(library, passes, dst, src, at.order, where, (WORKSPACE, start), min(int(room), library.slice_bytes))


def end_in_workspace(*views: View) -> int:
    return max((view.end for view in views if view.area == WORKSPACE), default=0)
