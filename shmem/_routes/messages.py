"""The `mpi` and `staged` routes: point-to-point messages, pipelined through buffers where needed.

No stream ever waits for MPI, which can stall both ranks. The host waits for a copy, then calls MPI.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import NamedTuple

from shmem._comm import mpi
from shmem._comm.deadlines import unfinished
from shmem._comm.world import Members
from shmem._device.arrays import FLAT, Move
from shmem._device.backends.base import Block
from shmem._protocol.schedule import Schedule, bytes_by_peer
from shmem._protocol.verdict import DATA_TAG
from shmem._routes.base import Context, Place
from shmem._routes.batches import Batch, Message, make_batches
from shmem._waiting import progress
from shmem._waiting.progress import Steps

SLOTS = 4  # batches in flight, and windows: 32 sends and 32 receives at most, like MPICH's own all-to-all
SMALL_BLOCK, SMALL_TOTAL = 32 << 10, 256 << 10  # bytes for one peer and for all, up to which host memory is faster
_BINDINGS = 8

_Posting = tuple[object, int, int]  # the arguments of Isend or Irecv
_Window = tuple[list[_Posting], list[_Posting]]  # receives and sends


def chunk_bytes(backend: str, route: str, strided: bool = False) -> int:
    """Of a message and of a batch: the faster the route, the more it takes to outlast a batch's Python."""
    if backend == "host":  # what is sure to be packed should stay in the cache
        return 512 << 10 if strided or route == "staged" else 4 << 20
    return 4 << 20 if route == "staged" else 16 << 20


def _is_small(schedule: Schedule) -> bool:
    """Then one copy each way through pinned memory beats MPI's copy for each message.

    Each rank decides for itself: a peer's bytes are one message on either route.
    """
    sizes = [bytes_by_peer(boxes).values() for boxes in (schedule.sends, schedule.receives)]
    return all(max(side, default=0) <= SMALL_BLOCK and sum(side) <= SMALL_TOTAL for side in sizes)


class _Bound(NamedTuple):
    """A batch, with the addresses of one call."""

    packs: list[Move]
    windows: list[_Window]
    unpacks: list[Move]


class MessageRoute:
    def __init__(self, team: Members, name: str) -> None:
        self.team, self.staged = team, name == "staged"
        self._name = name
        self.copy = team.backend.transfer if self.staged else team.backend.copy
        self._buffer: tuple[Block, int] | None = None
        self._for_small = MessageRoute(team, "staged") if team.backend.cupy and not self.staged else None

    def compile(self, schedule: Schedule) -> MessagePart:
        if self._for_small and _is_small(schedule):
            return self._for_small.compile(schedule)
        chunk = chunk_bytes(self.team.backend.name, self._name, schedule.strided)
        batches = make_batches(schedule, self.team.rank, self.team.size, chunk, staged=self.staged)
        slot = max(batch.used for batch in batches)
        return MessagePart(self, batches, self._reserve(2 * slot * min(len(batches), SLOTS)) if slot else None, slot)

    def _reserve(self, nbytes: int) -> Block:
        """Exchanges run one after the other, and so share the buffer. An outgrown one stays with its parts."""
        if self._buffer is None or self._buffer[1] < nbytes:
            room = max(1 << (nbytes - 1).bit_length(), 1 << 20)
            self._buffer = self.team.backend.allocate("pinned" if self.staged else "device", room), room
        return self._buffer[0]

    def close(self) -> None:
        self._buffer = self._for_small = None


class MessagePart:
    def __init__(self, route: MessageRoute, batches: Sequence[Batch], buffer: Block | None, slot: int) -> None:
        self._route, self._team = route, route.team
        self._batches, self._buffer, self._slot = batches, buffer, slot
        self._bindings: dict[tuple[Place, Place], list[_Bound]] = {}
        self._test_all = mpi.MPI.Request.Testall
        self._at_once = len(batches) == 1 and len(batches[0].windows) <= SLOTS

    def _bind(self, dst: Place, src: Place) -> list[_Bound]:
        if len(self._bindings) >= _BINDINGS:
            self._bindings.clear()
        bound = []
        for number, batch in enumerate(self._batches):
            out = (self._buffer.address if self._buffer else 0) + 2 * (number % SLOTS) * self._slot
            back = out + self._slot
            windows = [(_postings(w.receives, dst[1], back), _postings(w.sends, src[1], out)) for w in batch.windows]
            if self._at_once:
                windows = [([p for w in windows for p in w[0]], [p for w in windows for p in w[1]])]
            packs = [((out, FLAT, at), (src[0], shape, start), n) for shape, start, n, at in batch.packs]
            unpacks = [((dst[0], shape, start), (back, FLAT, at), n) for shape, start, n, at in batch.unpacks]
            bound.append(_Bound(packs, windows, unpacks))
        self._bindings[dst, src] = bound
        return bound

    def start(self, context: Context, flags: int, dst: Place, src: Place) -> Steps[None]:
        batches = self._bindings.get((dst, src)) or self._bind(dst, src)
        first = batches[0]
        if first.packs:
            self._route.copy(first.packs, context.stream)
        idle = self._team.backend.when_idle(context.stream)
        if not self._at_once:
            return _Pipeline(self._route, context, batches).run(idle)
        return self._finish(context, first, idle, None if idle else _post(self._team.comm, first.windows[0]))

    def _finish(
        self, context: Context, batch: _Bound, idle: Callable[[], bool] | None, requests: list[mpi.MPI.Request] | None
    ) -> Steps[None]:
        team, window = self._team, batch.windows[0]
        if idle and not progress.spin(idle, team.crowded):
            yield from progress.until(idle)
        requests = requests or _post(team.comm, window)
        if not progress.spin(functools.partial(self._test_all, requests), team.crowded):
            missing = functools.partial(_missing, window, requests)
            yield from team.deadlines.until_done(context.operation, requests, self, missing)
        if batch.unpacks:  # the next exchange waits for this stream before it receives into the buffer
            self._route.copy(batch.unpacks, context.stream)


class _Pipeline:
    """Packs, posts, completes and unpacks batches, each in their order. The first is packed already."""

    def __init__(self, route: MessageRoute, context: Context, batches: Sequence[_Bound]) -> None:
        self._route, self._team, self._context = route, route.team, context
        self._waiting = deque(batches[1:])
        self._free = SLOTS - 1
        self._packed: deque[tuple[Callable[[], bool] | None, _Window, _Bound | None]] = deque()
        """The end of its packing, a window, and the batch if this is its last."""
        self._posted: deque[tuple[list[mpi.MPI.Request], _Window, _Bound | None]] = deque()
        self._unpacking: deque[Callable[[], bool] | None] = deque()
        self._queue(batches[0], None)

    def run(self, idle: Callable[[], bool] | None) -> Steps[None]:
        if idle:
            yield from progress.until(idle)
        try:
            while self._waiting or self._packed or self._posted or self._unpacking:
                if not self._advance() and not progress.spin(self._advance, self._team.crowded):
                    yield from self._team.deadlines.until(self._context.operation, self._advance, self._missing)
                    yield True
        except BaseException:
            unfinished.extend((request, self) for requests, _, _ in self._posted for request in requests if request)
            raise

    def _queue(self, batch: _Bound, packed: Callable[[], bool] | None) -> None:
        self._packed.extend((packed, window, None) for window in batch.windows[:-1])
        self._packed.append((packed, batch.windows[-1], batch))

    def _advance(self) -> bool:
        """Takes one step at each stage that can. True if any did."""
        backend, copy, moved = self._team.backend, self._route.copy, False
        while self._packed and len(self._posted) < SLOTS and _is_done(self._packed[0][0]):
            _, window, batch = self._packed.popleft()
            self._posted.append((_post(self._team.comm, window), window, batch))
            moved = True
        if self._posted and mpi.MPI.Request.Testall(self._posted[0][0]):
            moved, batch = True, self._posted.popleft()[2]
            if batch and batch.unpacks:  # on another stream, so that both directions of the bus are busy
                copy(batch.unpacks, backend.side)
            if batch:
                self._unpacking.append(backend.when_idle(backend.side) if batch.unpacks else None)
        if self._unpacking and _is_done(self._unpacking[0]):
            self._unpacking.popleft()
            moved, self._free = True, self._free + 1
        if self._waiting and self._free:
            moved, self._free, batch = True, self._free - 1, self._waiting.popleft()
            if batch.packs:
                copy(batch.packs, self._context.stream)
            self._queue(batch, backend.when_idle(self._context.stream) if batch.packs else None)
        return moved

    def _missing(self) -> list[int]:
        return sorted({peer for requests, window, _ in self._posted for peer in _missing(window, requests)})


def _is_done(done: Callable[[], bool] | None) -> bool:
    return done is None or done()


def _post(comm: mpi.MPI.Intracomm, window: _Window) -> list[mpi.MPI.Request]:
    return [*starmap(comm.Irecv, window[0]), *starmap(comm.Isend, window[1])]


def _missing(window: _Window, requests: Sequence[mpi.MPI.Request]) -> list[int]:
    postings = window[0] + window[1]
    return sorted({posting[1] for posting, request in zip(postings, requests, strict=True) if not request.Test()})


def _postings(messages: Sequence[Message], array: int, slot: int) -> list[_Posting]:
    at, byte = mpi.MPI.buffer.fromaddress, mpi.MPI.BYTE
    return [((at((slot if m.buffered else array) + m.offset, m.nbytes), byte), m.peer, DATA_TAG) for m in messages]
