"""Verdicts over MPI, for teams whose ranks share no mailbox: the team's, and that among neighbours."""

from __future__ import annotations

import array
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._comm import mpi
from shmem._comm.deadlines import Deadlines, Missing, awaited, unfinished
from shmem._comm.group import Group, InFlight
from shmem._protocol import report
from shmem._protocol.report import Account
from shmem._protocol.rounds import Rounds
from shmem._protocol.schedule import Schedule, bytes_by_peer
from shmem._protocol.signature import Flag, Signature
from shmem._waiting.progress import Steps
from shmem.errors import Error, MismatchError, agreed, contrast

_COUNT_TAG = 3  # native/engine/verdicts.h has the other tags
_ENVELOPE = struct.Struct("QQqqQ")  # a signature, and flags

CAPACITY = 32 << 10
"""The bytes of data that a message of a verdict can carry."""

EAGER_BYTES = 2 * 3968
"""Up to here they need no answer from the receiver: see `kEagerBytes` in native/engine/verdicts.h."""


class _Culprit(NamedTuple):
    """A rank that has revoked over a call that it refused."""

    rank: int = -1
    op: int = 0
    is_out_of_memory: bool = False


class Verdicts:
    """Native code trades the messages, and comes here when a wait lasts or the ranks do not simply agree."""

    def __init__(self, group: Group, comm: _host.Communicator, nodes: Sequence[int]) -> None:
        self.rounds = Rounds(nodes, group.rank)
        self.native = _host.Verdicts(comm, [(each.hears, each.tells) for each in self.rounds.each], CAPACITY)
        self._group, self._comm = group, group.comm
        self._neighbours: Sequence[int] = ()
        self._heard: dict[int, Account | None] = {}
        """The neighbours' envelopes that have reached this rank in a verdict of the team."""
        self._gone: set[int] = set()
        """The neighbours whose last envelope, which revokes, has been received."""
        self._culprit = _Culprit()
        self._sending: list[object] = []

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        self._neighbours = ranks
        self.native.set_neighbours(ranks)

    def balance(self, schedule: Schedule) -> int:
        """This rank's share of a sum that is zero if every pair agrees on its bytes."""
        if not schedule.counted:
            return 0
        rank = self._group.rank
        sent = sum(_host.weight(rank, peer, n) for peer, n in bytes_by_peer(schedule.sends).items())
        return (sent - sum(_host.weight(peer, rank, n) for peer, n in bytes_by_peer(schedule.receives).items())) % 2**64

    def wait(
        self, operation: str, account: Account, has_moved: Callable[[], bool], in_round: Missing, since: float
    ) -> Steps[None]:
        """Waits in a verdict of the team. A neighbour that is in a halo call can only revoke, so that ends it."""
        deadlines = self._group.deadlines

        def is_disputed() -> bool:
            self._heard |= self._receive_envelope()
            return len(self._heard) > len(self._gone)

        def missing() -> Sequence[int] | None:
            """Any rank may be absent, until one has finished. The others may then leave, or close, and harm nobody."""
            return in_round() if deadlines.is_overtaken() else None

        yield from deadlines.until(operation, lambda: is_disputed() or has_moved(), missing, since)
        if len(self._heard) > len(self._gone):
            self.revoke(account.signature.op, 0)
            raise self._explain(operation, account, self._heard)

    def conclude(self, operation: str, account: Account, schedule: Schedule) -> Steps[NDArray[np.int64]]:
        """Raises, unless the ranks agree and some ask for their counts. Returns the bytes that each will send here."""
        group = self._group
        if self.native.revoked:
            raise self._explain(operation, account, {})
        flags, *found = self.native.tally()
        if flags & Flag.REVOKES:
            while envelope := self._receive_envelope():
                self._heard |= envelope
            self.revoke(account.signature.op, 0)
            rank, op, is_out_of_memory = found
            cause = Flag.REVOKES | Flag.BAD | Flag.OUT_OF_MEMORY * is_out_of_memory
            raise self._explain(operation, account, {rank: Account.in_envelope(Signature(op), cause)} | self._heard)
        if flags & Flag.LEAVES:
            self.say_farewell()  # which passes the news on
            yield from group.deadlines.until(operation, lambda: False)  # ends with the leaver's notice
        if flags != Flag.ASKS:
            raise (yield from report.investigate(group, operation, account._replace(tag=self.native.tag), schedule))
        return (yield from report.trade_counts(group, operation, schedule))

    def dispute(self, operation: str, account: Account) -> tuple[set[int], Error]:
        """After a verdict among neighbours that has failed: those that disagree, and the error."""
        if self.native.revoked:
            raise self._explain(operation, account, {})
        envelopes, ours = dict(zip(self._neighbours, self.native.greetings(), strict=True)), self._sign(account)
        heard = {peer: self._read(peer, envelope) for peer, envelope in envelopes.items()}
        return {peer for peer in envelopes if envelopes[peer] != ours}, self._explain(operation, account, heard)

    def _receive_envelope(self) -> dict[int, Account | None]:
        """One that waits for this rank, by its sender. Data behind it is dropped."""
        tag = self.native.envelope_tag
        if not self._neighbours or not self._comm.Iprobe(tag=tag, status=(status := mpi.MPI.Status())):
            return {}
        self._comm.Recv(message := bytearray(status.count), status.source, tag)
        return {status.source: self._read(status.source, _ENVELOPE.unpack_from(message))}

    def _read(self, peer: int, envelope: Sequence[int]) -> Account | None:
        *signature, flags = envelope
        if flags & Flag.REVOKES:
            self._gone.add(peer)
        if flags & Flag.BAD:
            self._culprit = _Culprit(peer, signature[0], bool(flags & Flag.OUT_OF_MEMORY))
        return Account.in_envelope(signature, flags)

    def _explain(self, operation: str, own: Account, heard: Mapping[int, Account | None]) -> Error:
        accounts, rank = list(map(heard.get, range(self._group.size))), self._group.rank
        *signature, flags = self._sign(own)
        accounts[rank] = Account.in_envelope(signature, flags)
        return report.explain_revocation(accounts, rank, operation, own.detail)

    def _sign(self, account: Account) -> tuple[int, ...]:
        """The envelope that native code makes of it."""
        tag, signature = self.native.tag, account.signature
        return *signature._replace(argument=signature.argument ^ tag), Flag.TAGGED if tag else 0

    def revoke(self, op: int, flags: int) -> None:
        """Fails the calls that the other ranks make with this one from now on, and waits for none. Idempotent."""
        if self.native.revoked:
            return
        self.native.revoked = True
        awaited[self] = [self.native], self
        own = _Culprit(self._group.rank, op, bool(flags & Flag.OUT_OF_MEMORY))
        self.native.withdraw(Flag.REVOKES, *(own if flags & Flag.BAD else self._culprit))
        self.native.say_goodbye(op, flags | Flag.REVOKES)

    def keep_while_revoked(self, program: object) -> None:
        """For the program of a failed call, whose data may be in messages that no peer takes until `restore`."""
        if self.native.revoked and not self._sending:
            self._sending.append(program)

    def restore(self, deadlines: Deadlines, operation: str) -> Steps[None]:
        """Once every rank has revoked: takes in what is left of the failed calls."""

        def is_clear() -> bool:
            self._receive_envelope()
            return len(self._gone) == len(self._neighbours) and self.native.Test()

        yield from deadlines.until(operation, is_clear)
        del awaited[self]
        self._heard, self._gone, self._culprit, self._sending = {}, set(), _Culprit(), []
        self.native.count += 1
        self.native.revoked = self.native.mid_call = False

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
        """Answers the verdict that other ranks may be waiting in, so that no message of it is left over."""
        if not self.native.revoked:
            unfinished[:] = [(request, buffer) for request, buffer in unfinished if not request.Test()]
            unfinished.append((self.native, None))
            self.native.withdraw(Flag.LEAVES, *_Culprit())


def same_everywhere(group: Group, operation: str, text: str, remedy: str) -> Steps[None]:
    """After a handshake: raises on every rank unless all say the same."""
    require_same(group, operation, (yield from group.differing(operation, text)) or (), remedy)


def require_same(group: Group, operation: str, texts: Sequence[str | None], remedy: str) -> None:
    if len(set(texts)) > 1:
        raise agreed(MismatchError(f"{group.deadlines.title(operation)}: {contrast(texts)}. {remedy}"))
