"""From a design to the engine's program: launches, native transforms, exchanges, and calls of the FFT libraries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shmem import _host
from shmem._engine.program import ANYWHERE, DST, SRC, Program, verdict_words
from shmem._protocol.schedule import Box, Schedule
from shmem._routes.base import Context, Span
from shmem._routes.host import HostRoute
from shmem.fft._planning.design import Design
from shmem.fft._planning.passes import Library, Local
from shmem.fft._planning.problem import Form
from shmem.fft._planning.routing import packed_offsets
from shmem.fft._planning.steps import Fence, Finish, PlannedStep, TransposeChunk
from shmem.fft._planning.transposes import Parcel
from shmem.fft._planning.views import Action, Address, Copy, Launch, Memory, NativeStep, View, dense, memory_order

_STREAMING_BYTES = 8 << 20


@dataclass(slots=True)
class Given:
    """What a call has for its program's callbacks. A repeated call needs none of it."""

    watch: Callable[[], object] | None = None
    """For a watched program: is called before the first step, and after each."""
    failure: Exception | None = None
    """On the host a transform can fail on one rank, which still does its part in the transposes."""


def lower(
    program: Program, library: Library, design: Design, via: str | None, *, watched: bool, overlaps: bool
) -> Program:
    """Adds the design's steps. The program's further arrays are the workspace, and the table of the peers'."""
    state, on_gpu = program.state, program.state.backend.cupy is not None
    overlaps = overlaps and any(isinstance(step, Finish) for _, step in design.steps)
    workspace, peer_table = program.further(), program.further()
    # By area. Until the first exchange, the words of the verdict are those of an earlier call.
    areas = [Span(SRC), Span(DST), workspace, Span(ANYWHERE), peer_table, Span(ANYWHERE)]
    verdict = verdict_words(state)

    def add(step: PlannedStep) -> None:
        if isinstance(step, Local):
            add_actions(program, areas, step.work.compile(step.dst, step.src, step.where))
        elif isinstance(step, Finish):
            program.finish(step.left)
        elif isinstance(step, Fence):
            program.exchange(Schedule(fences=True))
            areas[-1] = verdict
        else:
            transpose = (
                _schedule(step, via),
                _span(areas, Address(step.dst.area, step.dst.offset)),
                areas[step.src.area],
            )
            if step.manner == "push":
                assert isinstance(state.near, HostRoute)
                program.steps.append(state.near.compile_push(*transpose))
            else:
                (program.begin if step.manner == "begin" and overlaps else program.exchange)(*transpose)
            areas[-1] = verdict

    if design.verdict_first:
        program.agree(awaited=via is not None)
        areas[-1] = verdict
    if overlaps and on_gpu:  # on the low-priority stream, so that packing on the high one overtakes it
        program.switch_stream(state.backend.low)
    for _, step in design.steps:
        if watched:
            program.call(_watch)
        add(step)
    if watched:
        program.call(_watch)
    if overlaps and on_gpu:
        program.switch_stream(None)
    return program


def _span(areas: Sequence[Span], address: Address) -> Span:
    return areas[address.area]._replace(offset=areas[address.area].offset + address.offset)


def region(area: Span, view: View) -> Span:
    return Span(area.array, _host.Shape(view.shape, view.strides, view.dtype.itemsize, 0), 0, area.offset + view.offset)


def add_actions(program: Program, areas: Sequence[Span], actions: Sequence[Action | Copy | NativeStep]) -> None:
    on_gpu = program.state.backend.cupy is not None
    for action in actions:
        if isinstance(action, NativeStep):
            program.add(action.make(functools.partial(_span, areas)), held=action.held)
        elif isinstance(action, Copy):
            dst, src = (region(areas[view.area], view) for view in action)
            program.copy(dst, src, action.dst.form.nbytes)
        elif on_gpu and isinstance(action, Launch):
            words = [[_span(areas, w) if isinstance(w, Address) else w for w in each] for each in action.arguments]
            sizes = action.grid, action.block
            program.launch(action.function, *sizes, words, action.shared_bytes, action.held, early=action.early)
        else:
            program.call(functools.partial(_call_back, program.state.executor, areas[:], action, on_gpu))


def _watch(context: Context) -> None:
    context.given.watch()


def _call_back(executor: _host.Executor, areas: Sequence[Span], action: Action, on_gpu: bool, context: Context) -> None:
    given, addresses = context.given or Given(), executor.addresses()
    try:
        if given.failure is None:
            action(Memory([addresses[span.array] + span.offset for span in areas]))
    except Exception as error:
        if on_gpu:
            raise
        given.failure = error


def _schedule(step: TransposeChunk, via: str | None) -> Schedule:
    """Its receives count from the start of the destination's view, and its sends from that of the source's area."""
    dst, src, sends = step.dst, step.src, list(step.transposition.sends(step.axis, step.indices))
    axes = memory_order(len(src.shape), step.order)

    def box(part: Parcel, view: View, offset: int) -> Box:
        """A further axis of length 1 carries the view's offset in its area."""

        def along(first: int, numbers: Sequence[int]) -> tuple[int, ...]:
            return first, *(numbers[axis] for axis in axes)

        remote = part.remote and (along(0, part.remote[0]), along(1, part.remote[1]))
        corner, strides = along(offset, part.corner), along(1, view.strides)
        return Box.within(part.peer, along(1, part.shape), view.dtype.itemsize, corner, strides, remote=remote)

    def packed(part: Parcel, offset: int) -> Box:
        alone = dense(src.area, 0, Form(part.shape, src.dtype), step.order)
        return box(part._replace(corner=(0,) * len(axes)), alone, offset)

    return Schedule(
        list(map(packed, sends, packed_offsets(sends, src)))
        if step.packed
        else [box(p, src, src.offset) for p in sends],
        [box(part, dst, 0) for part in step.transposition.receives(step.axis, step.indices)],
        strided=True,
        via=via,
        streaming=dst.form.nbytes >= _STREAMING_BYTES,
    )
