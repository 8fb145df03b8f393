"""The ranks of a team as MPI sees them, and small exchanges between them under the time limit.

These serve set-up and error reports, not the users' data. All but `trade` are collective, and show
that every rank has really arrived, so that a blocking MPI call may follow.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmem._comm import mpi
from shmem._comm.deadlines import Deadlines
from shmem._waiting import progress
from shmem._waiting.progress import Steps

T = TypeVar("T")

TRADE_TAG = 32767  # the highest tag that every MPI has; no other message on a team's communicator may use it

_in_flight: set[InFlight] = set()


class InFlight:
    """Nonblocking MPI calls, whose arguments are held from before they are posted until `release`.

    An exception, Ctrl-C for one, can come between any two lines. Then `release` is never reached, and
    MPI may go on using the buffers.
    """

    def __init__(self) -> None:
        self.results: list[Any] = []
        self._arguments: list[object] = []
        _in_flight.add(self)

    def post(self, function: Callable[..., T], *arguments: object) -> T:
        self._arguments.append(arguments)
        self.results.extend(itertools.starmap(function, [arguments]))  # no bytecode runs between call and store
        return self.results[-1]  # type: ignore[no-any-return]

    def release(self) -> None:
        """Call once every request is complete."""
        _in_flight.remove(self)


def digest(data: bytes) -> tuple[int, int]:
    """Two int64 that identify a pickle: 63 bits of hash, then 31 more above its length."""
    bits = int.from_bytes(hashlib.blake2b(data, digest_size=12).digest(), "little")
    return bits % (1 << 63), bits >> 65 << 32 | len(data)


class Group:
    """A team's communicator and time limit, with the small collectives that use them."""

    def __init__(self, comm: mpi.MPI.Intracomm, deadlines: Deadlines) -> None:
        self.comm = comm
        """A private duplicate, so that the user's messages never match ours."""
        self.rank, self.size = comm.rank, comm.size
        self.deadlines = deadlines

    def check_open(self, operation: str) -> None:
        self.deadlines.check_open(operation)

    @property
    def usable(self) -> bool:
        return self.deadlines.usable

    @functools.cached_property
    def rank_of(self) -> dict[int, int]:
        """This team's number for a rank of the world."""
        return dict(zip(self.deadlines.members, range(self.size), strict=True))

    def ranks_of(self, members: Iterable[int]) -> list[int]:
        """This team's numbers, sorted, for those ranks of the world that belong to it."""
        return sorted(self.rank_of[member] for member in members if member in self.rank_of)

    def barrier(self, operation: str) -> Steps[None]:
        yield from self.maximum(operation, [0])

    def anyone(self, operation: str, flag: object) -> Steps[bool]:
        """Whether `flag` is true on any rank."""
        return bool((yield from self.maximum(operation, [bool(flag)]))[0])

    def maximum(self, operation: str, numbers: Sequence[int]) -> Steps[list[int]]:
        """The largest of each int64 over the ranks, in one allreduce. Negate a number to get the smallest."""
        words = np.array(numbers, np.int64)
        if self.size > 1:
            yield from self.call(operation, self.comm.Iallreduce, mpi.MPI.IN_PLACE, words, mpi.MPI.MAX)
        return list(words.tolist())

    def gather_ints(self, operation: str, numbers: Sequence[int] | NDArray[np.int64]) -> Steps[NDArray[np.int64]]:
        """A row for each rank, from equally many int64 on each."""
        row = np.array(numbers, np.int64).ravel()
        rows = np.empty((self.size, row.size), np.int64)
        if self.size > 1:
            yield from self.call(operation, self.comm.Iallgather, row, rows)
        else:
            rows[0] = row
        return rows

    def differing(self, operation: str, value: T) -> Steps[list[T] | None]:
        """None if all ranks have equal values, which takes one allreduce. Otherwise every rank's value."""
        values = yield from self._unless_identical(operation, pickle.dumps(value))
        # Equal values can have different pickles.
        return None if values is None or values.count(values[0]) == self.size else values

    def failures(self, operation: str, failure: T | None) -> Steps[list[T | None] | None]:
        """None if every rank passes None, which takes one allreduce. Otherwise what each has passed."""
        if (yield from self.anyone(operation, failure is not None)):
            return (yield from self.gather(operation, failure))
        return None

    def gather(self, operation: str, value: T) -> Steps[list[T]]:
        """Every rank's value. Each distinct one travels and is unpickled once, and its ranks share the object."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        return (yield from self._unless_identical(operation, data)) or [pickle.loads(data)] * self.size

    def _unless_identical(self, operation: str, data: bytes) -> Steps[list[Any] | None]:
        high, low = digest(data)
        extremes = yield from self.maximum(operation, [high, low, -high, -low])
        if extremes == [high, low, -high, -low]:
            return None
        digests = yield from self.gather_ints(operation, [high, low])
        _, senders, choices = np.unique(digests.view("V16").ravel(), return_index=True, return_inverse=True)
        lengths = np.zeros(self.size, np.int64)
        lengths[senders] = digests[senders, 1] & 0xFFFFFFFF
        whole, ends = np.empty(lengths.sum(), np.uint8), lengths.cumsum()
        yield from self.call(operation, self.comm.Iallgatherv, data[: lengths[self.rank]], (whole, lengths.tolist()))
        view, spans = whole.data, zip((ends - lengths)[senders].tolist(), ends[senders].tolist(), strict=True)
        distinct = [pickle.loads(view[start:end]) for start, end in spans]
        return [distinct[choice] for choice in choices.tolist()]

    def trade(self, operation: str, values: Mapping[int, T]) -> Steps[dict[int, T]]:
        """Send a value to each of a few ranks, and return what they send here. Other ranks take no part."""
        if not values:
            return {}
        yield from self._begin(operation)
        calls, status = InFlight(), mpi.MPI.Status()
        for peer, value in values.items():
            calls.post(self.comm.Isend, pickle.dumps(value), peer, TRADE_TAG)
        received = {}
        for peer in values:
            yield from self.deadlines.until(operation, functools.partial(self.comm.Iprobe, peer, TRADE_TAG, status))
            received[peer] = bytearray(status.count)
            calls.post(self.comm.Irecv, received[peer], peer, TRADE_TAG)
        yield from self.deadlines.until_done(operation, calls.results, calls)
        calls.release()
        return {peer: pickle.loads(data) for peer, data in received.items()}

    def call(self, operation: str, function: Callable[..., mpi.MPI.Request], *arguments: object) -> Steps[None]:
        """Post a nonblocking MPI call and wait for it. Its buffers outlive any exception."""
        yield from self._begin(operation)
        calls = InFlight()
        yield from self.deadlines.until_done(operation, [calls.post(function, *arguments)], calls)
        calls.release()

    def duplicate(self, operation: str) -> Steps[mpi.MPI.Intracomm]:
        calls = InFlight()
        comm, request = calls.post(self.comm.Idup)
        yield from self.deadlines.until_done(operation, [request], comm)
        calls.release()
        return comm

    def split(self, operation: str, ranks: Sequence[int]) -> mpi.MPI.Intracomm | None:
        """The communicator of `ranks`, in that order, or None if empty. It blocks, so a collective must precede."""
        color, key = (ranks[0], ranks.index(self.rank)) if ranks else (mpi.MPI.UNDEFINED, 0)
        with self.deadlines.blocking(operation):
            comm = self.comm.Split(color, key)
        return mpi.MPI.Intracomm(comm) if ranks else None

    def _begin(self, operation: str) -> Steps[None]:
        """Wait until this thread may call MPI, and post nothing if a peer is known never to answer."""
        yield from progress.until(lambda: mpi.may_call() or not progress.in_worker())
        self.deadlines.check_thread(operation)
        self.deadlines.hear_news()
        if self.deadlines.is_hopeless():
            yield from self.deadlines.give_up(operation, None, late=False)
