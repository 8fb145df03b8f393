"""Verdicts over MPI, for teams whose ranks share no mailbox: the team's, and that among neighbours."""

from __future__ import annotations

import array
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._comm import mpi
from shmem._comm.deadlines import unfinished
from shmem._comm.group import Group, InFlight
from shmem._protocol import report
from shmem._protocol.report import Account
from shmem._protocol.schedule import Schedule, bytes_by_peer
from shmem._protocol.signature import Signature, fingerprint
from shmem._util import progress
from shmem._util.progress import Steps
from shmem.errors import MismatchError, agreed, contrast

DATA_TAG = 0
_ENVELOPE_TAG = 1  # and the next, by the parity of the team's verdicts so far
_COUNT_TAG = 3
_WORDS = 1 << 64


class _Sums(NamedTuple):
    """What one `Iallreduce` adds up, whatever the team's size. All are zero if the ranks agree."""

    disagreement: int = 0
    imbalance: int = 0
    refusing: int = 0
    asking: int = 0
    leaving: int = 0


class Ballot(NamedTuple):
    """One rank's share of the team's verdict, and what it would say after a failure."""

    words: array.array[int]
    account: Account
    schedule: Schedule


@functools.lru_cache(maxsize=256)
def _ring_share(signature: Signature, rank: int, size: int) -> int:
    """A rank's hash of its signature, less the next rank's of the same: the sum is zero when all are alike."""
    numbers = tuple(map(int, signature))
    return (fingerprint(rank, numbers) - fingerprint((rank + 1) % size, numbers)) % _WORDS


class Verdicts:
    def __init__(self, group: Group, crowded: bool) -> None:
        self.mid_call = False
        """Peers may be in another MPI collective than the next verdict, so this rank must not post one to leave."""
        self._group, self._comm, self._crowded = group, group.comm, crowded
        self._count = 0
        # MPI's buffers live as long as the team, which is kept if a wait fails.
        self._agreement, self._sums = array.array("Q", _Sums()), array.array("Q", _Sums())
        self._in_place, self._message = mpi.MPI.IN_PLACE, (mpi.MPI.buffer(self._sums), mpi.MPI.UINT64_T)
        self._nothing = array.array("Q", Signature(0))
        self._test_all = mpi.MPI.Request.Testall
        self.set_neighbours(())

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        self._neighbours = ranks
        self._told, self._heard = self._nothing[:], self._nothing * len(ranks)
        words, theirs = len(self._told), memoryview(self._heard)
        self._postings = [  # the receives and the sends of envelopes, for each tag
            (
                [(theirs[i * words : (i + 1) * words], peer, tag) for i, peer in enumerate(ranks)],
                [(self._told, peer, tag) for peer in ranks],
            )
            for tag in (_ENVELOPE_TAG, _ENVELOPE_TAG + 1)
        ]

    def ballot(self, account: Account, schedule: Schedule, *, asks: bool = False) -> Ballot:
        rank, balance = self._group.rank, 0
        if schedule.counted:
            balance = sum(_host.weight(rank, peer, n) for peer, n in bytes_by_peer(schedule.sends).items())
            balance -= sum(_host.weight(peer, rank, n) for peer, n in bytes_by_peer(schedule.receives).items())
        share = _ring_share(account.signature, rank, self._group.size)
        refuses = account.refusal is not None or account.escalates
        return Ballot(array.array("Q", (share, balance % _WORDS, refuses, asks, 0)), account, schedule)

    def vote(self, operation: str, ballot: Ballot) -> Steps[NDArray[np.int64] | None] | None:
        """None if all ranks agree at once. Otherwise the steps, which raise unless they do.

        If this rank asks, those return the bytes that each rank will send here.
        """
        self.mid_call, self._sums[:] = True, ballot.words
        request = self._comm.Iallreduce(self._in_place, self._message)
        if progress.spin(request.Test, self._crowded) and self._sums == self._agreement:
            self._count += 1
            return None
        return self._conclude(operation, ballot, request)

    def _conclude(self, operation: str, ballot: Ballot, request: mpi.MPI.Request) -> Steps[NDArray[np.int64] | None]:
        group = self._group
        yield from self._await(operation, request)
        self._count += 1
        if self._sums == self._agreement:
            return None
        sums = _Sums._make(self._sums)
        if sums.leaving:
            yield from group.deadlines.until(operation, lambda: False)  # ends with the leaver's notice
        if sums.disagreement or sums.refusing or not sums.asking:
            raise (yield from report.investigate(group, operation, ballot.account, ballot.schedule))
        counts = yield from report.trade_counts(group, operation, ballot.schedule)
        if _Sums._make(ballot.words).asking:
            return counts
        yield from self.vote(operation, ballot) or ()  # the askers now know their counts, and come again
        return None

    def _await(self, operation: str, request: mpi.MPI.Request) -> Steps[None]:
        for _ in self._group.complete(operation, request, self._sums):
            yield self._turn_away()

    def _turn_away(self) -> bool:
        """Answers a neighbour that waits in a call which this rank has not made. It then joins the verdict."""
        tag = _ENVELOPE_TAG + self._count % 2
        if not self._neighbours or not self._comm.Iprobe(tag=tag, status=(status := mpi.MPI.Status())):
            return False
        self._comm.Recv(self._nothing[:], status.source, tag)
        self._comm.Send(self._nothing, status.source, tag)  # its receive is posted
        return True

    def poll_neighbours(self, operation: str, signature: Signature) -> Steps[set[int]]:
        """Trades envelopes with the neighbours, and returns those that make another call."""
        comm, peers, ours, held = self._comm, self._neighbours, self._told, InFlight()
        receives, sends = self._postings[self._count % 2]
        ours[:] = array.array("Q", signature)
        held.post_each(comm.Irecv, receives)
        held.post_each(comm.Isend, sends)
        requests = held.results
        if not progress.spin(functools.partial(self._test_all, requests), self._crowded):

            def missing() -> list[int]:
                return [peer for peer, request in zip(peers, requests, strict=False) if not request.Test()]

            yield from self._group.deadlines.until_done(operation, requests, held, missing)
        held.release()
        if self._heard == ours * len(peers):
            return set()
        return {peer for i, peer in enumerate(peers) if self._heard[i * len(ours) : (i + 1) * len(ours)] != ours}

    def announce(self, operation: str, counts: Mapping[int, int]) -> Steps[dict[int, int]]:
        """After a verdict: sends each count to its rank, and returns those sent here. No other pair trades a message.

        A rank enters a barrier once its counts have been received, so at the barrier's end none is under way.
        """
        comm, held, status = self._comm, InFlight(), mpi.MPI.Status()
        sends = [held.post(comm.Issend, array.array("q", [n]), peer, _COUNT_TAG) for peer, n in counts.items()]
        received: dict[int, int] = {}

        def listen(requests: list[mpi.MPI.Request]) -> Steps[None]:
            for _ in self._group.deadlines.until_done(operation, requests, held):
                while comm.Iprobe(tag=_COUNT_TAG, status=status):
                    comm.Recv(word := array.array("q", [0]), status.source, _COUNT_TAG)
                    received[status.source] = word[0]
                yield None

        yield from listen(sends)
        yield from listen([held.post(comm.Ibarrier)])
        held.release()
        return dict(sorted(received.items()))

    def say_farewell(self) -> None:
        """Answers the verdict that other ranks may be waiting in, since MPI cannot cancel it."""
        if not self.mid_call:
            self.mid_call, self._sums[:] = True, array.array("Q", _Sums(leaving=1))
            unfinished[:] = [(request, buffer) for request, buffer in unfinished if not request.Test()]
            unfinished.append((self._comm.Iallreduce(mpi.MPI.IN_PLACE, self._message), self._sums))


class _Voter(Protocol):
    verdicts: Verdicts | None

    @property
    def has_requests(self) -> bool: ...


def say_farewell(team: _Voter) -> None:
    """For a rank that leaves the team without waiting for the others."""
    if team.verdicts and not team.has_requests:
        team.verdicts.say_farewell()


def same_everywhere(group: Group, operation: str, text: str, remedy: str) -> Steps[None]:
    """After a handshake: raises on every rank unless all say the same."""
    require_same(group, operation, (yield from group.differing(operation, text)) or (), remedy)


def require_same(group: Group, operation: str, texts: Sequence[str | None], remedy: str) -> None:
    if len(set(texts)) > 1:
        raise agreed(MismatchError(f"{group.deadlines.title(operation)}: {contrast(texts)}. {remedy}"))
