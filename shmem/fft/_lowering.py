"""A design made ready to run: a list of actions and exchanges, to which a call only gives its addresses."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmem._device import ranges
from shmem._device.arrays import Buffer
from shmem._engine.entry import Call
from shmem._engine.exchange import Exchange
from shmem._engine.program import DST, SRC
from shmem._engine.program import Program as Repeat
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Signature
from shmem._routes.base import Context, Place
from shmem._routes.kernel import KernelRoute
from shmem._waiting.progress import Steps
from shmem.fft._planning.design import Design
from shmem.fft._planning.passes import Library, Local
from shmem.fft._planning.problem import Form
from shmem.fft._planning.routing import packed_offsets
from shmem.fft._planning.steps import Fence, Finish, PlannedStep, TransposeChunk
from shmem.fft._planning.transposes import Parcel
from shmem.fft._planning.views import INPUT, OUTPUT, WORKSPACE, Action, Memory, View, dense, memory_order

_STREAMING_BYTES = 8 << 20

Watcher = Callable[[int, PlannedStep], None]
"""Is told of each step, with the number of its stage, once it has been queued."""


class _Send(NamedTuple):
    exchange: Exchange
    manner: str
    dst: View | None = None
    src: View | None = None

    def buffers(self, memory: Memory) -> tuple[Any, Any]:
        if self.dst is None or self.src is None:
            return None, None
        to = memory.areas[self.dst.area]
        return Buffer(to.array[self.dst.offset :]) if self.dst.offset else to, memory.areas[self.src.area]


class Program:
    """Making one is local. All ranks then run theirs together."""

    def __init__(self, state: TeamState, library: Library, design: Design, via: str | None) -> None:
        self.design, self._state, self._library, self._via = design, state, library, via
        self._on_gpu = state.backend.cupy is not None
        self._overlaps = any(isinstance(step, Finish) for _, step in design.steps)
        self._handshake = Exchange(state, Schedule()) if design.verdict_first else None
        self._verdict = state.near.verdict_address if isinstance(state.near, KernelRoute) else 0
        self._steps = [self._compile(step) for _, step in design.steps]

    def _compile(self, step: PlannedStep) -> Action | _Send | Finish:
        if isinstance(step, Local):
            return step.work.compile(step.dst, step.src, step.where)
        if isinstance(step, Fence):
            return _Send(Exchange(self._state, Schedule(fences=True)), "exchange")
        if isinstance(step, Finish):
            return step
        sends = list(step.transposition.sends(step.axis, step.indices))
        if step.scale != 1:
            return self._library.push_scaled(sends, step.src, step.scale)
        return self._transfer(step, sends)

    def _transfer(self, step: TransposeChunk, sends: list[Parcel]) -> _Send:
        dst, src = step.dst, step.src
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

        schedule = Schedule(
            list(map(packed, sends, packed_offsets(sends, src)))
            if step.packed
            else [box(p, src, src.offset) for p in sends],
            [box(part, dst, 0) for part in step.transposition.receives(step.axis, step.indices)],
            strided=True,
            via=self._via,
            streaming=dst.form.nbytes >= _STREAMING_BYTES,
        )
        return _Send(Exchange(self._state, schedule), step.manner, dst, src)

    def run(self, call: Call, signature: Signature, detail: str, memory: Memory, watch: Watcher | None) -> Steps[None]:
        """With a watcher nothing overlaps.

        On the host a transform can fail on one rank. That rank still does its part in the transposes, and a closing
        verdict then raises on all. On a GPU the steps only launch kernels.
        """
        backend, stream = call.backend, call.stream
        if self._handshake is not None and self._state.kernels_can_wait and not self._via:
            yield from call.exchange(self._handshake, signature, None, None, detail)
        elif self._handshake is not None:
            yield from call.agree(signature, detail)
        memory.verdict = self._verdict if self._handshake else 0
        overlaps = self._overlaps and not watch
        if overlaps and self._on_gpu:  # on the low-priority stream, so that packing on the high one overtakes it
            stream = backend.low
            backend.record(call.stream).block(stream.ptr)

        pending: collections.deque[Any] = collections.deque()
        failure: Exception | None = None
        with backend.current(), stream:
            for number, step in ranges.each(enumerate(self._steps), self._range_name):
                if isinstance(step, Finish):
                    while len(pending) > step.left:
                        yield from pending.popleft()
                elif not isinstance(step, _Send):
                    failure = failure or self._act(step, memory)
                elif step.manner == "push":
                    call.push(step.exchange, *step.buffers(memory))
                elif step.manner == "begin" and overlaps:
                    pending.append(call.begin(step.exchange, signature, *step.buffers(memory), after=stream))
                    yield True
                else:
                    with _joined(call, stream):
                        yield from call.exchange(step.exchange, signature, *step.buffers(memory), detail)
                    memory.verdict = self._verdict
                if watch:
                    watch(*self.design.steps[number])
        if stream is not call.stream:
            backend.record(stream).block(call.stream.ptr)
        if not self._on_gpu:
            yield from call.conclude(failure)

    def repeat(self, signature: Signature, detail: str, memory: Memory, peers: Buffer | None) -> Repeat | None:
        """The same steps for the team's call cache, which binds only two addresses. None if they need more."""
        state, sends = self._state, [step for step in self._steps if isinstance(step, _Send)]
        if not self._on_gpu or self._overlaps or self._via or any(send.dst and send.dst.offset for send in sends):
            return None
        repeat = Repeat(state, signature, detail)
        arrays = {OUTPUT: DST, INPUT: SRC, WORKSPACE: repeat.fixed(memory.areas[WORKSPACE]).array}
        if peers:
            repeat.fixed(peers)
        if self._handshake is not None and state.verdicts:
            repeat.vote()
        elif self._handshake is not None:
            repeat.exchange(self._handshake)
        verdict = self._verdict if self._handshake else 0
        for is_send, group in itertools.groupby(self._steps, lambda step: isinstance(step, _Send)):
            steps: list[Any] = list(group)
            if not is_send:
                repeat.add(_launcher(state, steps, Memory((), (), memory.peers, verdict), memory.addresses[WORKSPACE]))
                continue
            for send in steps:
                repeat.exchange(send.exchange, *(arrays[view.area] for view in (send.dst, send.src) if view))
            verdict = self._verdict
        return repeat

    def _range_name(self, numbered: tuple[int, object]) -> str:
        number, step = self.design.steps[numbered[0]]
        if isinstance(step, Local):
            return f"stage {number}: {self.design.stages[number].describe() or 'copy'}"
        return f"stage {number}: {'transpose' if isinstance(step, TransposeChunk) else 'wait'}"

    def _act(self, action: Action, memory: Memory) -> Exception | None:
        try:
            action(memory)
        except Exception as error:
            if self._on_gpu:
                raise
            return error
        return None


def _launcher(
    state: TeamState, actions: Sequence[Action], memory: Memory, workspace: int
) -> Callable[[Context, int, list[Place]], None]:
    backend, cuda = state.backend, state.backend.cupy.cuda

    def act() -> None:
        for action in actions:
            action(memory)

    def launch(context: Context, flags: int, places: list[Place]) -> None:
        memory.addresses = places[SRC][0], places[DST][0], workspace, 0
        if cuda.runtime.getDevice() == backend.index and backend.stream(None) is context.stream:
            return act()
        with backend.current(), context.stream:  # which takes as long as a launch
            act()

    return launch


def _joined(call: Call, stream: Any) -> contextlib.AbstractContextManager[object]:
    """Orders the call's stream after the computing one, and at the end of the block the other way round."""
    if stream is call.stream:
        return _NOTHING
    stack = contextlib.ExitStack()
    call.backend.record(stream).block(call.stream.ptr)
    stack.callback(lambda: call.backend.record(call.stream).block(stream.ptr))
    return stack


_NOTHING = contextlib.nullcontext()
