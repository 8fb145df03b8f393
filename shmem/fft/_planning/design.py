"""The steps of one call, worked out before anything is allocated: fusion, chunks, memory, and then their order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from shmem.fft._planning import routing
from shmem.fft._planning.chunks import Chunks, plan_chunks
from shmem.fft._planning.fusion import Handover, Work, plan_handovers, stage_work, with_norm
from shmem.fft._planning.memory import Placement, end_in_workspace, place, with_temporaries
from shmem.fft._planning.passes import Local
from shmem.fft._planning.stages import Stage
from shmem.fft._planning.steps import Fence, Finish, PlannedStep, Task, TransposeChunk
from shmem.fft._planning.transposes import Storage, Transposition
from shmem.fft._planning.views import INPUT, WORKSPACE, View
from shmem.layout._redistribution import EVERY_INDEX


class Design(NamedTuple):
    """What one rank does in one kind of call."""

    stages: Sequence[Stage]
    steps: tuple[tuple[int, PlannedStep], ...]
    """Each with the number of its stage."""
    fused: frozenset[int]
    """The numbers of the stages whose transpose has no step of its own."""
    verdict_first: bool
    """Whether the verdict needs a handshake of its own, before any of the caller's memory is written."""
    workspace_bytes: int


def design_of(task: Task) -> Design:
    works, scale = with_norm(task, [stage_work(task, number) for number in range(len(task.stages))])
    handovers = plan_handovers(task, works)
    chunks = [plan_chunks(task, works[n], works[n + 1], handover) for n, handover in enumerate(handovers)]
    places = place(task, works, handovers, chunks)

    steps: list[tuple[int, PlannedStep]] = []
    if (first := places[0].source).area == WORKSPACE:
        steps.append((0, Local(task.library.copy(), first, first._replace(area=INPUT), task.everything)))
    for n, handover in enumerate(handovers):
        if handover.by == "exchange":
            steps += ((n, step) for step in _exchanged(task, works[n], works[n + 1], handover, chunks[n], places[n]))
        else:
            steps += ((n, step) for step in _handed_over(task, works[n], handover, places[n]))
    steps += ((len(handovers), step) for step in _last(task, works[-1], handovers, places[-1]))
    if scale != 1 and (scaling := task.library.copy().scaled(scale)):
        steps.append((len(handovers), Local(scaling, task.output, task.output, task.everything)))
    steps = [(n, step) for n, step in steps if not isinstance(step, Local) or all(step.dst.shape)]

    views = [view for _, s in steps if isinstance(s, Local | TransposeChunk) for view in (s.dst, s.src)]
    fused = frozenset(n for n, handover in enumerate(handovers) if handover.by in ("stores", "loads"))
    verdict_first = _needs_verdict_first(task, works[0], chunks)
    return Design(
        task.stages, tuple(steps), fused, verdict_first, end_in_workspace(*(v for v in views if all(v.shape)))
    )


def _needs_verdict_first(task: Task, first: Work, chunks: Sequence[Chunks]) -> bool:
    """Otherwise the first handshake is the verdict."""
    if not chunks or task.setting.size == 1 or task.recipe.via is not None:
        return True
    overlaps = task.setting.uses_mpi and len(chunks[0].parts) > 1
    return overlaps or (bool(first.passes) and not chunks[0].rooms and not task.setting.queues)


def _handed_over(task: Task, work: Work, handover: Handover, at: Placement) -> Sequence[PlannedStep]:
    """A stage that needs no exchange."""
    (result,) = at.results
    if handover.by == "loads":
        return Local(work.passes[0], result, at.source, task.everything), Fence()
    if handover.by == "nothing":
        return with_temporaries(task, work.passes, result, at.source, at)
    stores = _to_peers(task, result, handover.axis, handover.sender, handover.receiver)
    passes = [*work.passes[:-1], work.passes[-1].routed(stores=stores)]
    return Fence(), *with_temporaries(task, passes, result, at.source, at), Fence()


def _exchanged(
    task: Task, work: Work, following: Work, handover: Handover, chunks: Chunks, at: Placement
) -> Iterator[PlannedStep]:
    """A stage and the transpose after it, chunk by chunk."""
    axis, count = chunks.axis, len(chunks.parts)
    transposition = Transposition(task.setting.rank, task.batch, at.landing.dtype, handover.sender, handover.receiver)
    overlaps = task.setting.uses_mpi and count > 1
    order = () if handover.axis is None else handover.receiver.order
    held: list[PlannedStep] = []
    for number, (indices, result) in enumerate(zip(chunks.parts, at.results, strict=True)):
        if overlaps and chunks.rooms:
            yield Finish(chunks.rooms - 1)
        part, passes, packing = at.source.part(axis, indices), work.passes, None
        if handover.axis is not None and result != part:
            origin = tuple(indices.start if a == axis else 0 for a in range(-len(part.shape), 0))
            parcels = list(transposition.sends(axis, indices))
            packing = routing.to_send_buffer(parcels, handover.axis, result, order, origin)
        if packing:
            passes = (*passes[:-1], passes[-1].routed(stores=packing))
        if passes or result != part:
            yield from with_temporaries(task, passes, result, part, at, axis, indices.start)
        for transform in work.wide_after:
            if transform.nyquist is not None:
                yield _clearing(task, result, transform.axis, range(transform.nyquist, transform.nyquist + 1))

        manner: Literal["exchange", "begin", "push"] = "begin" if overlaps else "exchange"
        # The first chunk's handshake shows that all ranks are ready, and the last one's that the data is there.
        if task.setting.pushes and following.passes and 0 < number < count - 1:
            manner = "push"
        packed = packing is not None
        held.append(TransposeChunk(transposition, axis, indices, at.landing, result, manner, order, packed))
        if number == count - 1 or not at.source.overlaps(at.landing):  # or it would land on what is not yet transformed
            yield from held
            held = []
    if overlaps:
        yield Finish(0)
    for transform in following.wide_before:
        yield _clearing(task, at.landing, transform.axis, transform.dropped)


def _last(task: Task, work: Work, handovers: Sequence[Handover], at: Placement) -> Iterator[PlannedStep]:
    """The stage that writes the output."""
    if handovers and (before := handovers[-1]).by == "loads":
        loads = _to_peers(task, at.source, before.axis, before.receiver, before.sender)
        passes = [work.passes[0].routed(loads=loads), *work.passes[1:]]
        yield from with_temporaries(task, passes, task.output, at.source, at)
        yield Fence()  # the next call may write the workspace before any handshake
    elif work.passes or at.source != task.output:
        yield from with_temporaries(task, work.passes, task.output, at.source, at)


def _to_peers(task: Task, block: View, axis: int | None, mine: Storage, theirs: Storage) -> routing.Routing:
    """Where this rank's block lies in the peers' workspaces."""
    assert axis is not None
    parcels = Transposition(task.setting.rank, task.batch, block.dtype, mine, theirs).sends(-1, EVERY_INDEX)
    return routing.to_peers(list(parcels), axis, block.form, theirs.order)


def _clearing(task: Task, view: View, axis: int, indices: range) -> Local:
    return Local(task.library.clear(axis, indices), view, view, task.everything)
