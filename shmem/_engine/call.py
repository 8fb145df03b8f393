"""A collective call: its arrays, its stream, its verdict and its exchanges."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmem._device.arrays import Buffer
from shmem._device.backends.base import RawEvent, RawStream
from shmem._device.operands import Operands
from shmem._engine import driver, failures
from shmem._engine.program import SCRATCH, Place, Program
from shmem._engine.state import TeamState
from shmem._protocol.report import Account, Refusal
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import BLOCKING, REQUEST, Flag, Op, Signature
from shmem._routes.base import Context
from shmem._waiting import progress
from shmem._waiting.progress import Steps, Task
from shmem.errors import Error, UnsupportedError, agreed, is_agreed, uncounted

T = TypeVar("T")

Counts = NDArray[np.int64]

_NOWHERE: Place = (0, 0)
_ANY_OPERATION = REQUEST  # the owner of the bare verdict, which every operation uses
_TAKE_ANY_ARRAY = (Op.FORWARD, Op.BACKWARD, Op.CONVOLVE, Op.FUSED)  # in a graph too: peers store into the workspace


class Call(Operands):
    """An operation checks its arguments through `take`, and returns steps made with the other methods."""

    def __init__(self, state: TeamState, op: Op, stream: RawStream, name: str = "", by_default: bool = False) -> None:
        super().__init__(state.backend, stream, by_default)
        self.state, self.op = state, op
        self.name = name or op.label
        """What errors call it. Calls of different names may be one operation, and so match each other."""
        self.program: Program | None = None
        """If the call is nothing but this program on its own arrays, and so may be cached."""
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
        if (gpu := self.state.gpu) and not self.captured:
            gpu.precede(self.stream.ptr)
            gpu.hold(self.stream.ptr, self.stream, self._kept)

    # Programs

    def compiled(self, key: Any, build: Callable[[], Program], owner: int | None = None) -> Program:
        """The program for a key of plain values, from the cache if it is there. By default the operation owns it."""
        cache, owner, name = self.state.cache, owner or self.op, marshal.dumps(key, 2)
        program: Program | None = cache.find(owner, name)
        if program is None:
            cache.add(owner, name, program := build().seal(self.captured))
            if program.places[SCRATCH] != _NOWHERE:
                self.state.scratch_owners.add(owner)
        return program

    def play(self, program: Program, *arrays: Buffer | None, awaited: bool = False, given: object = None) -> Steps[Any]:
        """The steps of a program on its destination, its source and any further arrays."""
        return self._play(program, [(a.address, a.pointer) if a else _NOWHERE for a in arrays], awaited, given)

    def play_at(self, program: Program, places: list[Place], given: object) -> Steps[Any]:
        """The same for arrays that are given by their places."""
        return self._play(program, places, False, given)

    def repeat(self, program: Program, addresses: list[int]) -> Steps[Any]:
        """The same for a program that the entry has found, and so has checked the arrays at those addresses."""
        return self._play(program, [(address, address) for address in addresses], False, None)

    def _play(self, program: Program, arrays: list[Place], awaited: bool, given: object) -> Steps[Any]:
        self._moves_data = True
        flags = (
            Flag.CONTINUES
            if program.continues
            else self._first_flags(Flag.AWAITED * (awaited or program.awaits_verdict))
        )
        places = [*arrays[:2], *program.places[2 : SCRATCH + 1], *arrays[2:]]
        if program.call_bytes:  # before the verdict, in which a rank that cannot get them says so
            temporaries = self.temporary(program.call_bytes)
            places[SCRATCH] = temporaries.address, temporaries.pointer
        elif not awaited:
            self.program = program
        return self._execute(program, places, program.account, flags, given)

    def _execute(
        self, program: Program, places: list[Place], account: Account, flags: int, given: object = None
    ) -> Steps[Any]:
        executor, patient = self.state.executor, not self._is_request  # by now a request is on its final stream
        context = Context(self.name, account, self.stream, given, bool(flags & Flag.ASKS))
        self.keep(program)
        executor.start(program.native, places, account.signature, flags, self.stream, self.captured, self._kept)
        if outcome := executor.advance(patient):
            yield from driver.finish(program, context, outcome, patient=patient)
        return context.result if program.result is None else program.result.copy()

    # Single exchanges and verdicts

    def exchange(
        self,
        schedule: Schedule,
        signature: Signature,
        dst: Buffer | None,
        src: Buffer | None,
        detail: str = "",
        *,
        awaited: bool = False,
    ) -> Steps[None]:
        """Compiles the schedule now, and returns its steps. Unless the call has had its verdict, they bring it."""
        program = Program(self.state, signature, detail, continues=self._has_verdict)
        program.exchange(schedule)
        return self.play(program.seal(), dst, src, awaited=awaited)

    def agree(self, signature: Signature | None = None, detail: str = "") -> Steps[None]:
        """A verdict that moves nothing, and that the host waits for."""
        yield from self._agree(Account(signature or Signature(self.op), detail), self._first_flags(Flag.AWAITED))

    def _agree(self, account: Account, flags: int) -> Steps[None]:
        def build() -> Program:
            program = Program(self.state, Signature(0))
            program.agree()
            return program

        program = self.compiled((), build, _ANY_OPERATION)
        return self._execute(program, program.places, account, flags)

    def conclude(self, error: Exception | None, *, checking: bool = False) -> Steps[None]:
        """A further verdict, by which an error on one rank raises on all. Like any other, a kernel's may come late.

        With `checking`, the error is that of a bad argument.
        """
        flags = Flag.CONTINUES | Flag.AWAITED * self._awaited
        if error is None:
            yield from self._agree(Account(Signature(self.op)), flags)
        else:
            raise (yield from self.refuse(error, flags, checking=checking))

    def refuse(self, error: Exception, flags: int = 0, *, checking: bool = True) -> Steps[Exception]:
        """Fails the verdict, to tell the others that this rank cannot go on. Returns the error to raise here."""
        refusal, own = failures.judge(self.state, self.name, error, checking=checking)
        yield from self.tell(refusal, flags)
        return agreed(own)

    def tell(self, refusal: Refusal, flags: int = 0) -> Steps[None]:
        flags |= Flag.AWAITED * (self.op in BLOCKING)
        try:
            yield from self._agree(Account(Signature(self.op), "", refusal), flags | refusal.flags)
        except Error as failure:
            if not is_agreed(failure):
                raise

    def ask(self, signature: Signature, sends: Mapping[int, int]) -> Steps[Counts]:
        """The bytes that each rank will send here. Ranks that know theirs may be in the exchange already."""
        program, near = Program(self.state, signature), self.state.near
        schedule = Schedule([Box(peer, nbytes) for peer, nbytes in sends.items()], counted=True)
        flags = self._first_flags(Flag.ASKS | Flag.AWAITED)
        self._has_verdict = False
        (program.vote if self.state.verdicts else program.exchange)(schedule)
        counts = yield from self._execute(program.seal(), program.places, program.account, flags)
        return np.array([envelope.sent for envelope in near.heard()] if counts is None and near else counts, np.int64)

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

    def _first_flags(self, flags: int) -> int:
        if self.blocks_host:  # the host will wait anyway, and must not copy back after a failure
            flags |= Flag.AWAITED
        if self.captured and flags & Flag.AWAITED:
            raise uncounted(UnsupportedError(f"{self.name} needs the host, so it cannot be captured in a graph"))
        self._has_verdict, self._awaited = True, bool(flags & Flag.AWAITED)
        return flags

    # Running

    def guarded(self, steps: Steps[T]) -> Steps[T]:
        """The operation, with NumPy results copied back, and the team broken if it stops half-way."""
        state = self.state
        state.check_open(self.name)
        waits_on_host = bool(state.gpu and not state.kernel)
        try:
            for buffer, stand_in in self._loads:
                super()._load(buffer, stand_in)
            if waits_on_host and state.gpu:  # `migrate` and `save` read their arrays before any program has started
                self.backend.enter_thread()
                state.gpu.precede(self.stream.ptr)
            value = yield from steps
            if self.blocks_host or (waits_on_host and self._moves_data and (self._is_request or self.touches_host)):
                yield from state.settle(self.stream)
                self.copy_back()
            if state.verdicts:
                state.verdicts.native.mid_call = False
            return value
        except BaseException as error:
            failures.give_up(state, self.name, error, self)
            if waits_on_host and state.usable:  # a kernel that packs its data may still be queued
                self.ordered()
            raise

    def submit(self, steps: Steps[T], finished: RawEvent | None = None) -> Task[T]:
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

        task = Task(self.guarded(queued()), state, settle, state.only_thread)
        return state.queue.submit(task, begin_here=state.kernels_can_wait)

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
