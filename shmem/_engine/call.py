"""A collective call: its arrays, its stream, its verdict and its exchanges."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmem._device.arrays import Buffer
from shmem._device.backends.base import RawEvent, RawStream
from shmem._device.operands import Operands
from shmem._engine import exchange as exchanges
from shmem._engine import failures
from shmem._engine.exchange import Exchange
from shmem._engine.program import Program
from shmem._engine.state import TeamState
from shmem._protocol.report import Account, Refusal
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import BLOCKING, Flag, Op, Signature
from shmem._routes.base import NOWHERE, Context, Place
from shmem._routes.host import HostPart
from shmem._waiting import progress
from shmem._waiting.progress import Steps, Task
from shmem.errors import Error, UnsupportedError, agreed, is_agreed, uncounted

T = TypeVar("T")

Counts = NDArray[np.int64]

_TAKE_ANY_ARRAY = (Op.FORWARD, Op.BACKWARD, Op.CONVOLVE)  # in a graph too, since peers store into the workspace


def _place(buffer: Buffer | None) -> Place:
    return (buffer.address, buffer.pointer) if buffer else NOWHERE


class Call(Operands):
    """An operation checks its arguments through `take`, and returns steps made with the other methods."""

    def __init__(self, state: TeamState, op: Op, stream: RawStream, name: str = "", by_default: bool = False) -> None:
        super().__init__(state.backend, stream, by_default)
        self.state, self.op = state, op
        self.name = name or op.label
        """What errors call it. Calls of different names may be one operation, and so match each other."""
        self.program: Program | None = None
        """If the call is nothing but this program on its own two arrays, and so may be cached."""
        self.touches_host = False
        """Whether the host can read one of its arrays without waiting for a stream."""
        self.exchanges: list[range] = []
        """For a request: the numbers of its kernels, once they are launched."""
        self._has_verdict = self._awaited = self._moves_data = self._is_request = False
        self._kept: list[object] = []
        self._loads: list[tuple[Buffer, Buffer]] = []
        self._taken: list[tuple[str, Buffer]] = []
        self._pinned: Buffer | None = None
        if self.captured:
            self._check_capture()

    def _check_capture(self) -> None:
        state, op = self.state, self.op
        if not state.kernel:
            raise UnsupportedError("graph capture needs an all-direct team whose ranks do not time-slice a GPU")
        if not state.kernel.channel.has_run(op):
            raise UnsupportedError("graph capture needs one earlier call of the same kind, outside the capture")
        for name, buffer in self._taken:
            if op not in _TAKE_ANY_ARRAY and not state.world.atlas.find(buffer.address, 0):
                raise UnsupportedError(f"graph capture needs symmetric arrays, and {name} is not one")

    # Arrays

    def take(self, value: object, name: str, *, written: bool = False) -> Buffer:
        buffer = super().take(value, name, written=written)
        self._taken.append((name, buffer))
        if self.captured:
            self._check_capture()
        if buffer.on_host:
            self.touches_host = True
            if buffer.address and self.backend.cupy:
                self._pinned = buffer
        self._kept.append(buffer)
        return buffer

    def _load(self, buffer: Buffer, stand_in: Buffer) -> None:
        """Not before the call begins: an earlier request may still be writing the array."""
        self._loads.append((buffer, stand_in))
        self._kept.append(stand_in)

    def temporary(self, nbytes: int) -> Buffer:
        buffer = super().temporary(nbytes)
        self.keep(buffer)
        return buffer

    def keep(self, *objects: object) -> None:
        """Keeps them for as long as the call's work may run."""
        self._kept.append(objects)

    @property
    def blocks_host(self) -> bool:
        """Whether the host waits for the call's end, because it takes or fills NumPy arrays."""
        return self.has_returns or (self._pinned is not None and self.waits_for(self._pinned))

    def ordered(self) -> None:
        """Puts the work now on the stream into the order of the team's calls, whatever their streams."""
        self._moves_data = True
        if self.state.kernel and not self.captured:
            self.state.kernel.order(self.stream, self._kept)

    # Programs

    def compiled(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` returns, from the team's cache if an earlier call of this operation had the same key."""
        cache = self.state.compiled[self.op]
        found: T | None = cache.pop(key, None)
        if found is None:
            found = build()
            if len(cache) >= self.state.cache_entries:
                del cache[next(iter(cache))]
        cache[key] = found
        return found

    def play(self, program: Program, dst: Buffer | None, src: Buffer | None, *, awaited: bool = False) -> Steps[Any]:
        """The steps of a call that is one program."""
        return self._play(program, _place(dst), _place(src), awaited)

    def repeat(self, program: Program, dst: int, src: int) -> Steps[Any]:
        """The same for a program from the call cache, which has checked the arrays at those addresses."""
        return self._play(program, (dst, dst), (src, src), False)

    def _play(self, program: Program, dst: Place, src: Place, awaited: bool) -> Steps[Any]:
        self.keep(program)
        self._moves_data = True
        flags = self._first_flags(Flag.AWAITED * awaited)
        self.program = program if program.is_repeatable and not awaited else None
        context = program.context(self.stream, self.captured, self._kept)
        steps = program.run(self, context, flags, dst, src)

        def on_final_stream() -> Steps[Any]:
            context.stream = self.stream  # a request has moved to another by now
            yield from steps
            return None if program.result is None else program.result.copy()

        return on_final_stream()

    # Single exchanges and verdicts

    def exchange(
        self, exchange: Exchange, signature: Signature, dst: Buffer | None, src: Buffer | None, detail: str = ""
    ) -> Steps[None]:
        """The first exchange of a call carries its verdict, and later ones depend on that."""
        self.keep(exchange)
        self._moves_data = True
        run, flags = (exchange.start, Flag.CONTINUES) if self._has_verdict else (exchange.open, self._first_flags(0))
        if wait := run(self._context(Account(signature, detail)), flags, _place(dst), _place(src)):
            yield from wait

    def begin(
        self, exchange: Exchange, signature: Signature, dst: Buffer | None, src: Buffer | None, *, after: RawStream
    ) -> Steps[None]:
        """After the verdict: queues the exchange behind the work now on `after`, and returns the wait for it."""
        part = Call(self.state, self.op, after, self.name)
        part._has_verdict, part._kept = True, self._kept
        return self.state.completion(part.submit(part.exchange(exchange, signature, dst, src), whole=False))

    def push(self, exchange: Exchange, dst: Buffer, src: Buffer) -> None:
        """Stores into the destinations of the latest exchange, with no handshake. For all-direct host teams."""
        assert isinstance(exchange.direct, HostPart)
        exchange.direct.push(_place(dst), _place(src))

    def agree(self, signature: Signature | None = None, detail: str = "") -> Steps[None]:
        """A verdict that moves nothing, and that the host waits for."""
        context = self._context(Account(signature or Signature(self.op), detail))
        yield from exchanges.agree(self.state, context, self._first_flags(Flag.AWAITED))

    def conclude(self, error: Exception | None) -> Steps[None]:
        """A further verdict, by which an error on one rank raises on all. Like any other, a kernel's may come late."""
        flags = Flag.CONTINUES | Flag.AWAITED * self._awaited
        if error is None:
            yield from exchanges.agree(self.state, self._context(Account(Signature(self.op))), flags)
        else:
            raise (yield from self.refuse(error, flags, checking=False))

    def refuse(self, error: Exception, flags: int = 0, *, checking: bool = True) -> Steps[Exception]:
        """Fails the verdict, to tell the others that this rank cannot go on. Returns the error to raise here."""
        refusal, own = failures.judge(self.state, self.name, error, checking=checking)
        yield from self.tell(refusal, flags)
        return agreed(own)

    def tell(self, refusal: Refusal, flags: int = 0) -> Steps[None]:
        flags |= Flag.AWAITED * (self.op in BLOCKING)
        try:
            yield from exchanges.agree(self.state, self._context(Account(Signature(self.op), "", refusal)), flags)
        except Error as failure:
            if not is_agreed(failure):
                raise

    def ask(self, signature: Signature, sends: Mapping[int, int]) -> Steps[Counts]:
        """The bytes that each rank will send here. Ranks that know theirs may be in the exchange already."""
        state, context = self.state, self._context(Account(signature))
        schedule = Schedule([Box(peer, nbytes) for peer, nbytes in sends.items()], counted=True)
        flags = self._first_flags(Flag.ASKS | Flag.AWAITED)
        self._has_verdict = False
        if state.verdicts:
            ballot = state.verdicts.ballot(context.account, schedule, asks=True)
            steps = state.verdicts.vote(context.operation, ballot)
            assert steps is not None
            return np.asarray((yield from steps))
        wait = Exchange(state, schedule).start(context, flags, NOWHERE, NOWHERE)
        assert wait is not None
        return np.array([envelope.sent for envelope in (yield from wait)], np.int64)

    def announce(self, signature: Signature, counts: Mapping[int, int], detail: str = "") -> Steps[dict[int, int]]:
        """A verdict, and then the nonzero counts that other ranks name for this one, by sender.

        Unlike `ask`, it sends no message between ranks that have nothing for each other. All ranks must use it.
        """
        yield from self.agree(signature, detail)
        if verdicts := self.state.verdicts:
            return (yield from verdicts.announce(self.name, {peer: n for peer, n in counts.items() if n}))
        received = yield from self.ask(signature, counts)
        self._has_verdict = True
        return {peer: n for peer, n in enumerate(received.tolist()) if n}

    def _context(self, account: Account) -> Context:
        return Context(self.name, account, self.stream, self.captured, self._kept)

    def _first_flags(self, flags: int) -> int:
        if self.blocks_host:  # the host will wait anyway, and must not copy back after a failure
            flags |= Flag.AWAITED
        if self.captured and flags & Flag.AWAITED:
            raise uncounted(UnsupportedError(f"{self.name} needs the host, so it cannot be captured in a graph"))
        self._has_verdict, self._awaited = True, bool(flags & Flag.AWAITED)
        return flags

    # Running

    def guarded(self, steps: Steps[T], *, whole: bool = True) -> Steps[T]:
        """The operation, with NumPy results copied back, and the team broken if it stops half-way."""
        state = self.state
        state.check_open(self.name)
        try:
            for buffer, stand_in in self._loads:
                super()._load(buffer, stand_in)
            if tail := state.tail:
                self.backend.enter_thread()
                tail.precede(self.stream.ptr)
            value = yield from steps
            if self.blocks_host or (tail and self._moves_data and (self._is_request or self.touches_host)):
                yield from state.settle(self.stream)
                self.copy_back()
            elif tail and self._moves_data:
                state.leave(self.stream, self._kept)
            if state.verdicts and whole:
                state.verdicts.mid_call = False
            return value
        except BaseException as error:
            failures.give_up(state, self.name, error, self)
            if state.tail and state.usable:  # a copy into a staging buffer may still be queued
                state.leave(self.stream, self._kept)
            raise

    def submit(self, steps: Steps[T], finished: RawEvent | None = None, *, whole: bool = True) -> Task[T]:
        """Queues the operation for the high-priority stream, after the work now on the call's own.

        `finished` marks its end once the task is finished. Before that it serves to mark its start.
        """
        state, backend = self.state, self.backend
        if ready := finished or (backend.event(False, False) if backend.cupy else None):
            ready.record(self.stream.ptr)
        self.stream, self._is_request = backend.high, True

        def queued() -> Steps[T]:
            if ready:
                backend.enter_thread()
                ready.block(self.stream.ptr)
            channel = state.kernel.channel if state.kernel else None
            before = channel.exchanges if channel else 0
            value = yield from steps
            if channel:
                self.exchanges.append(range(before + 1, channel.exchanges + 1))
            if finished:
                finished.record(self.stream.ptr)
            return value

        def settle(task: Task[Any]) -> None:
            failures.settle_request(state, self.name, task, self)

        return state.queue.submit(
            Task(self.guarded(queued(), whole=whole), state, settle), begin_here=state.kernels_can_wait
        )

    def run(self, steps: Steps[T]) -> T:
        """Runs the operation now, after the team's requests."""
        self.state.queue.drain()
        if self.captured:
            self.state.has_graphs = True
            self.backend.hold(self.stream, self._kept)
        try:
            return progress.run(self.guarded(steps))
        finally:
            self.rejoin()
