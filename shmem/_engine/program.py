"""A program: the steps of one collective call, built once for all calls alike. Native code runs it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shmem import _host
from shmem._device.arrays import FLAT, Buffer, host_view
from shmem._device.backends.base import RawStream
from shmem._engine import driver
from shmem._engine.exchange import BY_ENGINES, BY_HOST, BY_KERNEL, compile_schedule, riders, span_of, without
from shmem._engine.state import TeamState
from shmem._protocol.report import Account
from shmem._protocol.schedule import BFLOAT16, Box, Reduction, Schedule
from shmem._protocol.signature import Signature, dtype_code
from shmem._protocol.verdict import CAPACITY, EAGER_BYTES
from shmem._routes.base import Compiled, Context, Handler, Span
from shmem._routes.kernel import KernelRoute
from shmem._waiting.progress import Steps

DST, SRC, ANYWHERE, INBOX, STAGING, SCRATCH = range(6)
"""The arrays that every program has. The third and fourth begin at address 0, so an offset in them is an address."""

Place = tuple[int, int]
"""Where an array begins: for the backend's copies, and for the host and MPI."""

Word = int | float | Span
"""64 bits of a kernel's argument. A span stands for its address."""

_DST, _SRC = Span(DST), Span(SRC)
_HEADER_BYTES = 64  # as in native/engine/verdicts.h
_SCRATCH_BYTES = 64 << 20  # of temporaries that a team keeps. A call that needs more takes long anyway
_WIDEN, _NARROW = -1, -2  # as in native/common/reduction.h
_UFUNCS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def spans(dst: Buffer, src: Buffer) -> tuple[Span, Span]:
    return Span(DST, dst.shape), Span(SRC, src.shape)


def describe(*buffers: Buffer) -> object:
    """All that a program depends on in these arrays."""
    return [(dtype_code(b.dtype), b.size, None if b.shape is FLAT else b.shape.tobytes()) for b in buffers]


def verdict_words(state: TeamState) -> Span:
    """Two words, of which one is set if the latest kernel exchange has failed. Address 0 if the team has none."""
    return Span(ANYWHERE, offset=state.near.verdict_address if isinstance(state.near, KernelRoute) else 0)


class Program:
    """The first step that involves other ranks brings the verdict. Steps before it must write no destination,
    except for a halo's copies within one rank.

    With `continues`, an earlier program of the call has brought it. On a team with `kernel`, the copies, folds and
    launches run even if the verdict fails: only exchanges are skipped. Building is local.
    """

    native: _host.Program

    def __init__(self, state: TeamState, signature: Signature, detail: str = "", *, continues: bool = False) -> None:
        self.state, self.account, self.continues = state, Account(signature, detail), continues
        self.result: Any = None
        """A call returns a copy of it."""
        self.steps: list[Compiled] = []
        self.places: list[Place] = [(0, 0)] * (SCRATCH + 1)
        self.call_bytes = 0
        """Of temporaries that each call must take anew, since the team does not keep them."""
        self.awaits_verdict = False
        self._held: list[object] = []
        self._staging_bytes = self._scratch_bytes = self._rounds = self._inboxes = 0
        self._has_verdict = continues
        self._stream: RawStream | None = None

    def seal(self, captured: bool = False) -> Program:
        """Ends the building, and takes the memory. A capture cannot make the team's grow."""
        state = self.state
        if captured or self._scratch_bytes > _SCRATCH_BYTES:
            self.call_bytes, self._scratch_bytes = self._scratch_bytes, 0
        if 0 < state.scratch.nbytes < self._scratch_bytes:
            state.drop_scratch()
        for array, room, nbytes in (
            (STAGING, state.staging, self._staging_bytes),
            (SCRATCH, state.scratch, self._scratch_bytes),
        ):
            if nbytes:
                self._held.append(block := room.reserve(nbytes))
                self.places[array] = block.address, block.pointer
        self.native = _host.Program([each.step for each in self.steps], self.places, self.account.signature)
        return self

    # Arrays

    def temporary(self, nbytes: int) -> Span:
        """Memory of the backend that lasts for one call."""
        offset = self._scratch_bytes
        self._scratch_bytes += -(-nbytes // 256) * 256
        return Span(SCRATCH, offset=offset)

    def staging(self, nbytes: int) -> Span:
        """A little host memory that the backend reaches too, with room for a verdict's header in front."""
        offset = self._staging_bytes + _HEADER_BYTES
        self._staging_bytes = offset + -(-nbytes // 64) * 64
        return Span(STAGING, offset=offset)

    def fixed(self, buffer: Buffer) -> Span:
        """Memory of the backend that is the same in every call, and that the program keeps alive."""
        self._held.append(buffer)
        return Span(ANYWHERE, offset=buffer.address)

    def further(self) -> Span:
        """An array that a call gives besides its two.

        A repeated call finds it in its tuple of destinations, if it has one, and else where the latest call had it.
        """
        self.places.append((0, 0))
        return Span(len(self.places) - 1)

    # Local steps

    def add(self, step: _host.steps.Step, handler: Handler | None = None, held: object = None) -> None:
        self.steps.append(Compiled(step, handler, held))

    def await_stream(self) -> None:
        if self.state.backend.cupy:
            self.add(_host.steps.await_stream(not self.steps))

    def switch_stream(self, stream: RawStream | None) -> None:
        """Later steps run on that stream, after the earlier ones. None is the call's own, on which it must end."""
        self._stream = stream
        self.add(_host.steps.switch_stream(None if stream is None else stream.ptr))

    def copy(self, to: Span, source: Span, nbytes: int) -> None:
        if nbytes and to != source:
            self.copy_all([(to, source, nbytes)])

    def copy_all(self, moves: Sequence[tuple[Span, Span, int]]) -> None:
        """For moves that are all between the same two kinds of memory."""
        if moves:
            host_ends = sum(span.array in (INBOX, STAGING) for span in moves[0][:2])
            self.add(_host.steps.copy(moves, (BY_KERNEL, BY_ENGINES, BY_HOST)[host_ends]))

    def fold(self, reduction: Reduction, out: Span, sources: Sequence[Span], nbytes: int) -> None:
        """Folds two or more contiguous sources, in order. `out` may be one of the first two."""
        backend, dtype, executor = self.state.backend, reduction.dtype, self.state.executor
        on_host = self._is_for_host(out)

        def with_ufunc(context: Context) -> None:
            ufunc = getattr(np if on_host else backend.xp, _UFUNCS.get(reduction.op, f"bitwise_{reduction.op}"))
            view, addresses = host_view if on_host else functools.partial(backend.view, "device"), executor.addresses()
            result, total, *others = (
                view(addresses[span.array] + span.offset + span.start, (nbytes // dtype.itemsize,), dtype, None, None)
                for span in (out, *sources)
            )
            with np.errstate(all="ignore"):
                for operand in others:
                    total = ufunc(total, operand, out=result)

        if nbytes and reduction.native:
            self.add(_host.steps.fold(reduction.native, out, sources, nbytes, on_host))
        elif nbytes:
            self.call(with_ufunc)

    def widen(self, out: Span, source: Span, nbytes: int) -> None:
        """Converts so many bytes of bfloat16 to float32. Both spans are contiguous, and lie apart."""
        self._convert(_WIDEN, out, source, nbytes)

    def narrow(self, out: Span, source: Span, nbytes: int) -> None:
        """The reverse: rounds float32 to so many bytes of bfloat16."""
        self._convert(_NARROW, out, source, nbytes)

    def _convert(self, conversion: int, out: Span, source: Span, nbytes: int) -> None:
        if nbytes:
            self.add(_host.steps.fold((BFLOAT16, conversion), out, [source], nbytes, self._is_for_host(out)))

    def _is_for_host(self, out: Span) -> bool:
        """Whether the host computes this result, and no kernel."""
        return not self.state.backend.cupy or out.array == STAGING

    def launch(
        self,
        kernel: Any,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Sequence[Word]],
        shared: int = 0,
        held: object = None,
        *,
        early: bool = False,
    ) -> None:
        """Launches a kernel of `kernels.load`. Each argument is one or more words.

        With `early` the kernel waits for its forerunner itself, from NVIDIA's compute capability 9.0 on.
        """
        words = list(itertools.chain(*arguments))
        starts = list(itertools.accumulate(map(len, arguments[:-1]), initial=0))
        patches = [(i, word) for i, word in enumerate(words) if isinstance(word, Span)]
        numbers = [np.float64(word).view(np.int64) if isinstance(word, float) else word for word in words]
        bits = [0 if isinstance(word, Span) else int(word) for word in numbers]
        sizes = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        self.add(_host.steps.launch(kernel.ptr, *sizes, shared, early, bits, starts, patches), held=(kernel, held))

    def call(self, function: Callable[[Context], None]) -> None:
        """Calls back into Python, with the step's stream as the current one."""
        backend, stream = self.state.backend, self._stream

        def on_stream(context: Context) -> None:
            wanted = stream or context.stream
            if backend.cupy.cuda.runtime.getDevice() == backend.index and backend.stream(None) is wanted:
                return function(context)
            with backend.current(), wanted:  # which takes as long as a launch
                function(context)

        self.add(_host.steps.callback(), on_stream if backend.cupy else function)

    # Verdicts and exchanges

    def round(
        self, payloads: Mapping[int, tuple[Span, int]], own: Span, schedule: Schedule | None = None
    ) -> list[Span]:
        """The next round of the verdict over MPI, with staged data for some ranks. Returns that of each part."""
        verdicts = self.state.verdicts
        assert verdicts is not None
        each, schedule = verdicts.rounds.each[self._rounds], schedule or Schedule()
        sent = [(rank, *payloads.get(rank, (own, 0))) for rank in each.tells] if payloads else []
        step = _host.steps.vote(sent, None if self._rounds else verdicts.balance(schedule))
        self.add(step, functools.partial(driver.conclude_vote, verdicts, schedule))
        parts = [Span(INBOX, offset=verdicts.native.inbox(self._inboxes + i)) for i in range(len(each.hears))]
        parts.insert(each.parts.index(each.own), own)
        self._has_verdict, self._rounds, self._inboxes = True, self._rounds + 1, self._inboxes + len(each.hears)
        return parts

    def vote(self, schedule: Schedule | None = None) -> None:
        """The verdict over MPI, unless an earlier step brings it."""
        if self.state.verdicts and not self._has_verdict:
            for _ in self.state.verdicts.rounds.each:
                self.round({}, _DST, schedule)

    def agree(self, *, awaited: bool = False) -> None:
        """A verdict that moves nothing, on any team. Unless `awaited`, a kernel's may come late."""
        self.awaits_verdict = awaited
        if self.state.verdicts:
            self.vote()
        else:
            self.exchange(Schedule(awaited=awaited))

    def exchange(self, schedule: Schedule, dst: Span = _DST, src: Span = _SRC) -> None:
        """Moves the boxes, whose shapes begin at the offsets of the two spans."""
        arrived: list[tuple[Span, Span, int]] = []
        verdicts = None if self._has_verdict else self.state.verdicts
        if not self._has_verdict and schedule.via:
            self.agree(awaited=True)
        elif verdicts and schedule.among_neighbours:
            schedule = self._greet(schedule, dst, src)
        elif verdicts and verdicts.rounds.is_single:  # otherwise some boxes would have to wait for the verdict anyway
            schedule, arrived = self._vote_with_riders(schedule, dst, src)
        else:
            self.vote(schedule)
        self._has_verdict = True
        if compiled := compile_schedule(self.state, schedule, dst, src):
            self.steps.append(compiled)
        self.copy_all(arrived)  # last, since in place they land on what the exchange sends

    def begin(self, schedule: Schedule, dst: Span, src: Span) -> None:
        """After the verdict: an exchange that runs beside the following steps, once those begun before it are over."""
        compiled = compile_schedule(self.state, schedule, dst, src) or Compiled(_host.steps.together([]))
        self.add(_host.steps.begin(compiled.step), held=compiled)

    def finish(self, left: int) -> None:
        """Waits for exchanges that were begun, until only so many are left."""
        self.add(_host.steps.finish(left))

    def _pack(self, groups: Mapping[int, Sequence[Box]], src: Span) -> dict[int, tuple[Span, int]]:
        """Copies each peer's boxes into the staging memory."""
        sizes = {peer: sum(box.nbytes for box in boxes) for peer, boxes in groups.items()}
        payloads = {peer: (self.staging(nbytes), nbytes) for peer, nbytes in sizes.items()}
        self.copy_all(
            [
                (payloads[peer][0].after(at), span_of(src, box), box.nbytes)
                for peer, boxes in groups.items()
                for box, at in _in_a_row(boxes)
            ]
        )
        return payloads

    def _vote_with_riders(
        self, schedule: Schedule, dst: Span, src: Span
    ) -> tuple[Schedule, list[tuple[Span, Span, int]]]:
        """Returns the boxes that are left to send, and the moves that unpack the others."""
        sent, received = (riders(self.state, boxes, EAGER_BYTES) for boxes in (schedule.sends, schedule.receives))
        assert self.state.verdicts is not None
        parts = self.round(self._pack(sent, src), dst, schedule)
        inboxes = dict(zip(self.state.verdicts.rounds.line.tolist(), parts, strict=True))
        arrived = [
            (span_of(dst, box), inboxes[peer].after(at), box.nbytes)
            for peer, boxes in received.items()
            for box, at in _in_a_row(boxes)
        ]
        return without(schedule, sent, received), arrived

    def _greet(self, schedule: Schedule, dst: Span, src: Span) -> Schedule:
        """The verdict among neighbours. Returns the boxes that are left to send."""
        state = self.state
        sent, received = (riders(state, boxes, CAPACITY) for boxes in (schedule.sends, schedule.receives))
        rest = without(schedule, sent, received)

        def settle_dispute(context: Context) -> Steps[None]:
            """Pairs that agree exchange their data whatever the others do, since each knows only its own neighbours."""
            assert state.verdicts is not None
            disputed, error = state.verdicts.dispute(context.operation, context.account)
            agreed = Program(state, context.account.signature, continues=True)
            agreed.exchange(without(rest, disputed, disputed), dst, src)
            if state.near:
                state.near.set_neighbours([rank for rank in state.neighbours if rank not in disputed])
            yield from driver.run_instead(agreed.seal(), context)
            yield from state.settle(context.stream)
            state.set_neighbours(state.neighbours)
            state.verdicts.revoke(context.account.signature.op, 0)
            raise error

        payloads = [(peer, *payload) for peer, payload in self._pack(sent, src).items()]
        arrivals = [
            (peer, [(box.shape, box.start, box.nbytes, at) for box, at in _in_a_row(boxes)])
            for peer, boxes in received.items()
        ]
        self.add(_host.steps.greet(payloads, dst, arrivals), settle_dispute)
        return rest


def _in_a_row(boxes: Sequence[Box]) -> Iterable[tuple[Box, int]]:
    """Each box with the bytes of those before it."""
    return zip(boxes, itertools.accumulate((box.nbytes for box in boxes), initial=0), strict=False)
