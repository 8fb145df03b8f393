"""Verdicts over MPI, for teams whose ranks share no mailbox: the team's, and that among neighbours."""

from __future__ import annotations

import array
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._comm import mpi
from shmem._comm.deadlines import Deadlines, awaited, unfinished
from shmem._comm.group import Group, InFlight
from shmem._protocol import report
from shmem._protocol.report import Account
from shmem._protocol.schedule import Schedule, bytes_by_peer
from shmem._protocol.signature import Flag, Signature, fingerprint
from shmem._waiting import progress
from shmem._waiting.progress import Steps
from shmem.errors import Error, MismatchError, agreed, contrast

DATA_TAG = 0
_ENVELOPE_TAG = 1  # and the next, by the parity of the team's verdicts so far
_COUNT_TAG = 3
_WORDS = 1 << 64
_ENVELOPE = 5  # words: a signature, and flags


class _Sums(NamedTuple):
    """What one `Iallreduce` adds up, whatever the team's size. All are zero if the ranks agree."""

    disagreement: int = 0
    imbalance: int = 0
    refusing: int = 0
    asking: int = 0
    leaving: int = 0
    revoking: int = 0
    culprits: int = 0
    """Of the ranks that revoke over a call that they refuse: their count, plus their sum times 2**32."""
    causes: int = 0
    """Of the same ranks: how many ran out of memory, plus the sum of their operations times 2**32."""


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
        self.tag = 0
        """Calls agree only with those that have the same tag."""
        self.revoked = False
        """Every verdict fails at once, until `restore`."""
        self._group, self._comm, self._crowded = group, group.comm, crowded
        self._count = 0
        # MPI's buffers live as long as the team, which is kept if a wait fails.
        self._agreement, self._sums = array.array("Q", _Sums()), array.array("Q", _Sums())
        self._in_place, self._message = mpi.MPI.IN_PLACE, (mpi.MPI.buffer(self._sums), mpi.MPI.UINT64_T)
        self._test_all = mpi.MPI.Request.Testall
        self._goodbye = array.array("Q", [0] * _ENVELOPE)
        self._pending: list[mpi.MPI.Request] = []
        """What a revocation has left to MPI."""
        self._gone: set[int] = set()
        """The neighbours whose last envelope, which revokes, has been received."""
        self.set_neighbours(())

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        self._neighbours = ranks
        self._told, self._heard = (array.array("Q", [0] * _ENVELOPE * n) for n in (1, len(ranks)))
        theirs = memoryview(self._heard)
        self._postings = [  # the receives and the sends of envelopes, for each tag
            (
                [(theirs[i * _ENVELOPE : (i + 1) * _ENVELOPE], peer, tag) for i, peer in enumerate(ranks)],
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
        sums = _Sums(share, balance % _WORDS, account.refusal is not None, asks)
        return Ballot(array.array("Q", sums), account, schedule)

    def vote(self, operation: str, ballot: Ballot) -> Steps[NDArray[np.int64] | None] | None:
        """None if all ranks agree at once. Otherwise the steps, which raise unless they do.

        If this rank asks, those return the bytes that each rank will send here.
        """
        if self.revoked:
            raise self._explain(operation, ballot.account, {})
        self.mid_call, self._sums[:] = True, ballot.words
        if self.tag:
            share = _ring_share(Signature(0, argument=self.tag), self._group.rank, self._group.size)
            self._sums[0] = (self._sums[0] + share) % _WORDS
        request = self._comm.Iallreduce(self._in_place, self._message)
        if progress.spin(request.Test, self._crowded) and self._sums == self._agreement:
            self._count += 1
            return None
        return self._conclude(operation, ballot, request)

    def _conclude(self, operation: str, ballot: Ballot, request: mpi.MPI.Request) -> Steps[NDArray[np.int64] | None]:
        group, heard = self._group, dict[int, Account | None]()

        def is_disputed() -> bool:
            """A neighbour that is in a halo call can do nothing but revoke, so the other ranks need not come."""
            return len(heard) > len(self._gone)

        def is_over() -> bool:
            heard.update(self._receive_envelope())
            return is_disputed() or request.Test()

        awaited[key := object()] = [request], self._sums
        yield from group.deadlines.until(operation, is_over)
        del awaited[key]
        sums = _Sums._make(self._sums)
        if heard or sums.revoking:
            self._pending.append(request)
            self.revoke(ballot.account.signature.op, 0)
            culprit = {} if is_disputed() else _culprit(sums)
            raise self._explain(operation, ballot.account, culprit | heard)
        self._count += 1
        if self._sums == self._agreement:
            return None
        if sums.leaving:
            yield from group.deadlines.until(operation, lambda: False)  # ends with the leaver's notice
        if sums.disagreement or sums.refusing or not sums.asking:
            account = ballot.account._replace(tag=self.tag)
            raise (yield from report.investigate(group, operation, account, ballot.schedule))
        counts = yield from report.trade_counts(group, operation, ballot.schedule)
        if _Sums._make(ballot.words).asking:
            return counts
        yield from self.vote(operation, ballot) or ()  # the askers now know their counts, and come again
        return None

    def _receive_envelope(self) -> dict[int, Account | None]:
        """One that waits for this rank, by its sender."""
        tag = _ENVELOPE_TAG + self._count % 2
        if not self._neighbours or not self._comm.Iprobe(tag=tag, status=(status := mpi.MPI.Status())):
            return {}
        self._comm.Recv(envelope := self._goodbye[:], status.source, tag)
        return {status.source: self._read(status.source, envelope)}

    def _read(self, peer: int, envelope: Sequence[int]) -> Account | None:
        if envelope[-1] & Flag.REVOKES:
            self._gone.add(peer)
        return Account.in_envelope(envelope[:-1], envelope[-1])

    def _explain(self, operation: str, own: Account, heard: Mapping[int, Account | None]) -> Error:
        accounts, rank = list(map(heard.get, range(self._group.size))), self._group.rank
        accounts[rank] = Account.in_envelope(*self._sign(own.signature))
        return report.explain_revocation(accounts, rank, operation, own.detail)

    def _sign(self, signature: Signature) -> tuple[Signature, int]:
        """The signature and the flags of an envelope, as `add_tag` of native/common/protocol.h makes them."""
        return (signature._replace(argument=signature.argument ^ self.tag), Flag.TAGGED) if self.tag else (signature, 0)

    def poll_neighbours(self, operation: str, account: Account) -> Steps[tuple[set[int], Error] | None]:
        """Trades envelopes with the neighbours. Unless all agree, returns those that do not, and the error."""
        if self.revoked:
            raise self._explain(operation, account, {})
        comm, peers, ours, held = self._comm, self._neighbours, self._told, InFlight()
        receives, sends = self._postings[self._count % 2]
        signature, flags = self._sign(account.signature)
        ours[:] = array.array("Q", (*signature, flags))
        held.post_each(comm.Irecv, receives)
        held.post_each(comm.Isend, sends)
        requests = held.results
        if not progress.spin(functools.partial(self._test_all, requests), self._crowded):

            def missing() -> list[int]:
                return [peer for peer, request in zip(peers, requests, strict=False) if not request.Test()]

            yield from self._group.deadlines.until_done(operation, requests, held, missing)
        held.release()
        if self._heard == ours * len(peers):
            return None
        envelopes = {peer: self._heard[i * _ENVELOPE : (i + 1) * _ENVELOPE] for i, peer in enumerate(peers)}
        heard = {peer: self._read(peer, envelope) for peer, envelope in envelopes.items()}
        return {peer for peer in peers if envelopes[peer] != ours}, self._explain(operation, account, heard)

    def revoke(self, op: int, flags: int) -> None:
        """Fails the calls that the other ranks make with this one from now on, and waits for none. Idempotent."""
        if self.revoked:
            return
        self.revoked, self._goodbye[:] = True, array.array("Q", (*Signature(op), flags | Flag.REVOKES))
        awaited[self] = self._pending, self
        if not self.mid_call:
            sums = _Sums(revoking=1)
            if flags & Flag.BAD:
                cause = bool(flags & Flag.OUT_OF_MEMORY) + (op << 32)
                sums = sums._replace(culprits=1 + (self._group.rank << 32), causes=cause)
            self._sums[:] = array.array("Q", sums)
            self._pending.append(self._comm.Iallreduce(self._in_place, self._message))
        tag = _ENVELOPE_TAG + self._count % 2
        self._pending.extend(self._comm.Isend(self._goodbye, peer, tag) for peer in self._neighbours)

    def restore(self, deadlines: Deadlines, operation: str) -> Steps[None]:
        """Once every rank has revoked: takes in what is left of the failed calls."""

        def is_clear() -> bool:
            self._receive_envelope()
            return len(self._gone) == len(self._neighbours) and self._test_all(self._pending)

        yield from deadlines.until(operation, is_clear)
        del awaited[self]
        self._pending.clear()
        self._gone.clear()
        self._count += 1
        self.revoked = self.mid_call = False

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
        if not self.mid_call and not self.revoked:
            self.mid_call, self._sums[:] = True, array.array("Q", _Sums(leaving=1))
            unfinished[:] = [(request, buffer) for request, buffer in unfinished if not request.Test()]
            unfinished.append((self._comm.Iallreduce(mpi.MPI.IN_PLACE, self._message), self._sums))


def _culprit(sums: _Sums) -> dict[int, Account | None]:
    """The rank that has revoked over a call that it refused, if only one has."""
    rank, count = divmod(sums.culprits, 1 << 32)
    op, starved = divmod(sums.causes, 1 << 32)
    flags = Flag.REVOKES | Flag.BAD | Flag.OUT_OF_MEMORY * bool(starved)
    return {rank: Account.in_envelope(Signature(op), flags)} if count == 1 else {}


def same_everywhere(group: Group, operation: str, text: str, remedy: str) -> Steps[None]:
    """After a handshake: raises on every rank unless all say the same."""
    require_same(group, operation, (yield from group.differing(operation, text)) or (), remedy)


def require_same(group: Group, operation: str, texts: Sequence[str | None], remedy: str) -> None:
    if len(set(texts)) > 1:
        raise agreed(MismatchError(f"{group.deadlines.title(operation)}: {contrast(texts)}. {remedy}"))
