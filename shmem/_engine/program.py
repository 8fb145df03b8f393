"""A program: the exchanges, copies and folds of one collective, compiled once for all calls alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._comm import mpi
from shmem._device.arrays import FLAT, Buffer, host_view
from shmem._device.backends import GpuBackend
from shmem._device.backends.base import RawStream
from shmem._device.operands import Operands
from shmem._engine.exchange import Exchange
from shmem._engine.state import TeamState
from shmem._protocol.report import Account
from shmem._protocol.schedule import Reduction, Schedule
from shmem._protocol.signature import LABELS, Flag, Signature
from shmem._routes.base import Context, Place
from shmem._waiting import progress
from shmem._waiting.progress import Steps

DST, SRC = 0, 1
"""The numbers of the call's two arrays. Temporaries and staging buffers follow."""

_UFUNCS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}

Step = Callable[[Context, int, list[Place]], Steps[Any] | None]
"""Takes the call's flags and the places of all arrays. Does what it can at once, and returns its progress."""


class Span(NamedTuple):
    """The bytes of one of a program's arrays, from `start` on."""

    array: int
    shape: _host.Shape = FLAT
    start: int = 0

    def after(self, nbytes: int) -> Span:
        return self._replace(start=self.start + nbytes)


def spans(dst: Buffer, src: Buffer) -> tuple[Span, Span]:
    return Span(DST, dst.shape), Span(SRC, src.shape)


def describe(*buffers: Buffer) -> Hashable:
    """All that a program depends on in these arrays."""
    return tuple((b.dtype, b.size, None if b.shape is FLAT else b.shape.tobytes()) for b in buffers)


class Program:
    """The first step that involves other ranks brings the verdict. Steps before it must write no destination.

    On a team with `kernel`, the copies and folds after it run even if the verdict fails. Only exchanges are skipped.
    """

    def __init__(self, state: TeamState, signature: Signature, detail: str = "") -> None:
        self.state, self.signature = state, signature
        self.result: Any = None
        """A cached call returns a copy of it."""
        self._account, self._operation = Account(signature, detail), LABELS[signature.op]
        self._steps: list[Step] = []
        self._exchanges: list[tuple[Exchange, int, int]] = []
        self._temporaries: dict[int, int] = {}
        self._staging: dict[int, Buffer] = {}
        self._fixed: list[Buffer] = []
        self._places: list[Place] = []
        self._has_verdict = self._opens_with_exchange = False
        self._context = Context(self._operation, self._account, state.backend.high)

    # Building

    def temporary(self, nbytes: int) -> Span:
        """Memory of the backend, which each call takes anew."""
        self._places.append((0, 0))
        self._temporaries[len(self._places) + 1] = nbytes
        return Span(len(self._places) + 1)

    def staging(self, nbytes: int) -> Span:
        """A little host memory that the backend reaches too. Each use waits for the stream's earlier work."""
        backend, byte = self.state.backend, np.dtype("u1")
        on_gpu = isinstance(backend, GpuBackend)
        buffer = backend.buffer(backend.pinned_temporary((nbytes,), byte) if on_gpu else np.empty(nbytes, byte), "")  # type: ignore[attr-defined]
        self._places.append((buffer.address, buffer.pointer))
        self._staging[len(self._places) + 1] = buffer
        return Span(len(self._places) + 1)

    def fixed(self, buffer: Buffer) -> Span:
        """An array that is the same in every call, and that the program keeps alive."""
        self._places.append((buffer.address, buffer.pointer))
        self._fixed.append(buffer)
        return Span(len(self._places) + 1)

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def exchange(self, schedule: Schedule | Exchange, dst: int = DST, src: int = SRC) -> None:
        exchange = schedule if isinstance(schedule, Exchange) else Exchange(self.state, schedule)
        self._exchanges.append((exchange, dst, src))
        self._opens_with_exchange |= not self._steps
        if not exchange.schedule.among_neighbours:
            self.vote(exchange.schedule)
        if self._has_verdict:
            self.add(lambda context, flags, places: exchange.start(context, Flag.CONTINUES, places[dst], places[src]))
        else:
            self.add(lambda context, flags, places: exchange.open(context, flags, places[dst], places[src]))
        self._has_verdict = True

    def vote(self, schedule: Schedule | None = None) -> None:
        """The verdict over MPI, unless an earlier step brings it."""
        if (verdicts := self.state.verdicts) and not self._has_verdict:
            operation, ballot = self._operation, verdicts.ballot(self._account, schedule or Schedule())
            self.add(lambda context, flags, places: verdicts.vote(operation, ballot))
            self._has_verdict = True

    def await_stream(self) -> None:
        if self.state.backend.cupy:
            self.add(lambda context, *_: self.state.settle(context.stream))

    def copy(self, to: Span, source: Span, nbytes: int) -> None:
        backend, crosses_bus = self.state.backend, to.array in self._staging or source.array in self._staging
        copy = backend.transfer if crosses_bus else backend.copy

        def step(context: Context, flags: int, places: list[Place]) -> None:
            regions = (places[to[0]][0], to[1], to[2]), (places[source[0]][0], source[1], source[2])
            copy([(*regions, nbytes)], context.stream)

        if nbytes and to != source:
            self.add(step)

    def fold(self, reduction: Reduction, out: Span, sources: Sequence[Span], nbytes: int) -> None:
        """Folds two or more contiguous sources, in order. `out` may be one of the first two."""
        backend, dtype, native = self.state.backend, reduction.dtype, reduction.native
        on_host = not backend.cupy or out.array in self._staging
        ufunc = getattr(np if on_host else backend.xp, _UFUNCS.get(reduction.op, f"bitwise_{reduction.op}"))
        shape = (nbytes // dtype.itemsize,)

        def natively(context: Context, flags: int, places: list[Place]) -> None:
            assert native is not None
            _host.fold(*native, places[out[0]][1] + out[2], [places[i][1] + at for i, _, at in sources], nbytes)

        def with_ufunc(context: Context, flags: int, places: list[Place]) -> None:
            result, total, *others = (
                host_view(places[i][1] + at, shape, dtype, None, None)
                if on_host
                else backend.view("device", places[i][0] + at, shape, dtype, None, None)
                for i, _, at in (out, *sources)
            )
            with backend.current(), context.stream, np.errstate(all="ignore"):
                for operand in others:
                    total = ufunc(total, operand, out=result)

        if nbytes:
            self.add(natively if on_host and native else with_ufunc)

    def call_mpi(self, function: Callable[..., mpi.MPI.Request], *calls: Sequence[tuple[Span, int] | int]) -> None:
        """Posts a nonblocking MPI call on host memory for each of `calls`, and waits for them.

        An argument is a number, or a span with its bytes.
        """
        self.vote()
        state, MPI, operation = self.state, mpi.MPI, self._operation
        crowded = state.crowded
        bound: tuple[list[Place], list[list[object]]] = [], []

        def bind(places: list[Place], argument: tuple[Span, int] | int) -> object:
            if isinstance(argument, int):
                return argument
            return MPI.buffer.fromaddress(places[argument[0].array][1] + argument[0].start, argument[1]), MPI.BYTE

        def post(context: Context, flags: int, places: list[Place]) -> Steps[None] | None:
            nonlocal bound
            if bound[0] != places:
                bound = places, [[bind(places, argument) for argument in arguments] for arguments in calls]
            requests = [*starmap(function, bound[1])]
            if progress.spin(requests[0].Test, crowded) and (len(requests) == 1 or MPI.Request.Testall(requests)):
                return None
            return state.deadlines.until_done(operation, requests, (self, context.held))

        if calls:
            self.await_stream()
            self.add(post)

    # Running

    def run(self, operands: Operands, context: Context, flags: int, dst: Place, src: Place) -> Steps[None]:
        """Takes the temporaries now, and returns the steps."""
        places = [dst, src, *self._places]
        if self._temporaries:
            buffers = {number: operands.temporary(nbytes) for number, nbytes in self._temporaries.items()}
            context.held = context.held, buffers
            for number, buffer in buffers.items():
                places[number] = buffer.address, buffer.pointer
        return self._run(context, flags, places)

    def _run(self, context: Context, flags: int, places: list[Place]) -> Steps[None]:
        kernel = self.state.kernel if len(self._steps) > len(self._exchanges) and not context.captured else None
        if kernel and not self._opens_with_exchange:  # exchanges keep their order by themselves, but other steps do not
            kernel.order(context.stream, context.held)
        context.orders_itself = kernel is not None
        try:
            for step in self._steps:
                if wait := step(context, flags, places):
                    yield from wait
        finally:
            if kernel:
                kernel.order(context.stream, context.held)

    def context(self, stream: RawStream, captured: bool, held: object) -> Context:
        return Context(self._operation, self._account, stream, captured, held)

    # What the native call cache uses

    @property
    def is_repeatable(self) -> bool:
        """Not with temporaries: a rank that cannot get them must say so in the verdict."""
        return not self._temporaries

    def native_steps(self) -> list[tuple[_host.Exchange, int, int]]:
        """Its exchanges, if native code can run them all and they are all that there is to it."""
        near, count = self.state.near, len(self._steps)
        if near is None or count != len(self._exchanges) or (count > 1 and not near.queues) or self._places:
            return []
        steps = [(e.direct.native, dst, src) for e, dst, src in self._exchanges if e.carries_verdict and e.direct]
        return steps if len(steps) == count else []

    def resume(self, status: int) -> None:
        direct = self._exchanges[0][0].direct
        assert direct is not None
        progress.run(direct.resume(self._context, status))

    def replay(self, dst: int, src: int, stream: RawStream | None, dst_array: object, src_array: object) -> None:
        context, verdicts, tail = self._context, self.state.verdicts, self.state.tail
        context.stream, context.held = stream or context.stream, (dst_array, src_array, self)
        if tail:
            tail.precede(context.stream.ptr)
        places = [(dst, dst), (src, src), *self._places]
        try:
            if self.state.kernel:
                progress.run(self._run(context, 0, places))
            else:  # a generator costs as much as a short message
                for step in self._steps:
                    if wait := step(context, 0, places):
                        progress.run(wait)
        finally:
            context.held = None
            if tail:  # after a failed verdict too: a copy into the staging buffer may still be queued
                self.state.leave(context.stream, dst_array, src_array, self)
        if verdicts:
            verdicts.mid_call = False
