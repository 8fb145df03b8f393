"""Programs for the protocol's checks, and what each must come to in whatever order its ranks run."""

from typing import NamedTuple

ALL = tuple(range(5))
DONE, MISMATCHED, REVOKED = "done", "mismatched", "revoked"
ASK, EXCHANGE, REVOKE, STAY_AWAY, RESTORE = "ask", "exchange", "revoke", "stay away", "restore"


class Call(NamedTuple):
    """One collective. The tuples hold ranks."""

    chunks: int | dict = 0
    """For every pair, or by (sender, receiver). With 0 the payload rides in the envelope."""
    direct: tuple = ()
    """Peers write into these ranks' destinations. The others bounce."""
    in_place: tuple = ()
    differs: tuple = ()
    asks: tuple = ()
    continues: bool = False
    folds: bool = False
    among_neighbours: bool = False
    """The ranks lie on a line."""
    strays: tuple = ()
    """These ranks make a call of the team in place of this one among neighbours."""
    refuses: tuple = ()
    """These ranks have a bad argument, and wait for the team's verdict to say so."""
    revokes: tuple = ()
    """These ranks raise in place of the call, over a bad argument or an earlier error. One that asks does so first."""
    away: tuple = ()
    """See `away`."""
    gated: tuple = ()
    """These ranks launch one block for the handshake, ahead of the grid."""
    flat: tuple = ()
    """These ranks try the kernel's short cut for large blocks."""
    op: int = 0
    """Over MPI: a barrier, or a collective whose data rides with the verdict, in place of an exchange."""
    instead: object = None
    """Over MPI: the call that the ranks in `differs` and `strays` make."""

    def length(self, sender, receiver):
        return self.chunks if isinstance(self.chunks, int) else self.chunks.get((sender, receiver), 0)

    def deliveries(self, sender, receiver):
        length = self.length(sender, receiver)
        return min(length, 1) if receiver in self.direct else length


def halo(chunks=0, **options):
    return Call(chunks, among_neighbours=True, **options)


def away(*ranks):
    """In place of a call: these ranks make no other, until all the rest have come to `RESUME`."""
    return Call(away=ranks)


RESUME = Call(revokes=ALL)
"""Every rank revokes unless it has, and restores its channel once all have."""


class Step(NamedTuple):
    """What one rank does next."""

    action: str
    call: int
    outcome: str = REVOKED
    moved: frozenset = frozenset()
    """The senders and receivers between which data moves."""


class Script:
    """The calls of a team, as the steps of each rank with their outcomes.

    A revocation spreads by one neighbour in each call among neighbours, and to all ranks in a call of the team. A rank
    goes on after a failure, as it does when its calls are queued.
    """

    def __init__(self, size, calls):
        self.size, self.calls = size, calls
        self.steps = [[] for _ in range(size)]
        self.awaited = {}
        """For each `RESUME`, the ranks that come to it while others stay away."""
        self._ranks, self._revoked, self._away = set(range(size)), set(), set()
        for n, call in enumerate(calls):
            if call.away:
                self._away |= self._ranks & set(call.away)
            elif call is RESUME:
                self._resume(n)
            else:
                self._make(n, call)

    def neighbours(self, rank):
        return [j for j in (rank - 1, rank + 1) if 0 <= j < self.size]

    def is_among_neighbours(self, call, rank):
        return call.among_neighbours and rank not in call.strays

    def peers(self, call, rank):
        if self.is_among_neighbours(call, rank):
            return self.neighbours(rank)
        return [j for j in range(self.size) if j != rank]

    def _add(self, ranks, *step):
        for rank in ranks:
            self.steps[rank].append(Step(*step))

    def _resume(self, n):
        self.awaited[n] = sorted(self._ranks - self._away)
        self._add(self._away, STAY_AWAY, n)
        self._add(self._ranks, REVOKE, n)
        self._add(self._ranks, RESTORE, n)
        self._revoked, self._away = set(), set()

    def _make(self, n, call):
        callers = self._ranks - self._away
        askers, revokers = callers & set(call.asks), callers & set(call.revokes)
        self._revoked |= revokers - askers
        self._add(askers, ASK, n, outcome := self._verdict(call) if askers else DONE)
        if outcome != DONE:
            callers, revokers = callers - askers, revokers - askers
        self._revoked |= revokers | (askers if outcome == REVOKED else set())
        self._add(revokers, REVOKE, n)
        if call.among_neighbours:
            return self._trade_ghosts(n, call, callers - revokers)
        outcome = self._verdict(call)
        moved = frozenset((i, j) for i in callers for j in callers if i != j and outcome == DONE)
        self._add(callers - revokers, EXCHANGE, n, outcome, moved)
        self._revoked |= callers if outcome == REVOKED else set()
        return None

    def _verdict(self, call):
        if self._revoked:
            return REVOKED
        assert not self._away, "the team waits for a rank that is away"
        earlier = self.steps[0][-1].outcome if call.continues else DONE
        return MISMATCHED if call.differs or call.refuses else earlier

    def _trade_ghosts(self, n, call, callers):
        present = callers - self._revoked - set(call.strays)
        pairs = {(i, j) for i in present for j in self.neighbours(i)}
        assert all(j in self._revoked or j not in self._away for _, j in pairs), "a neighbour is away"
        moved = frozenset((i, j) for i, j in pairs if j in present and (i in call.differs) == (j in call.differs))
        done = present - {i for i, _ in pairs - moved}
        self._add(done, EXCHANGE, n, DONE, moved)
        self._add(callers - done, EXCHANGE, n, REVOKED, moved)
        self._revoked |= callers - done


# Each takes three sequence numbers or more, so a mailbox slot is used again, and its number wraps.
IN_TEAM = {
    "inline": [Call(), Call(in_place=ALL), Call()],
    "direct": [Call(1, direct=ALL), Call(1, direct=ALL, flat=(0,)), Call(1, direct=ALL, flat=ALL, gated=(1,))],
    "bounced": [Call({(0, 1): 4, (1, 0): 1, (1, 2): 3, (2, 0): 1}), Call(), Call(1)],
    "in place": [Call({(0, 1): 3, (1, 0): 3}, in_place=ALL), Call(), Call(2, in_place=(0, 2), direct=(1,))],
    "failed": [Call(1, direct=ALL, differs=(1,)), Call(continues=True), Call(1, direct=(0,)), Call(refuses=(0,))],
    "counts asked": [
        Call({(0, 1): 3, (1, 2): 1, (2, 0): 1}, asks=(0,), direct=(2,)),
        Call(asks=(1,), differs=(0,)),
        Call(asks=ALL),
    ],
    "gated": [
        Call(1, differs=(0,), gated=ALL),
        Call(1, continues=True, gated=ALL),
        Call(1, asks=(0,), direct=(0,), gated=(1,)),
    ],
}

# In place, a rank's whole array goes to every peer. Slices differ in length, and one fits the envelope.
FOLDS = {
    "whole": [Call(folds=True, in_place=ALL), Call(3, folds=True, in_place=ALL), Call(1, folds=True, gated=(0,))],
    "slices": [
        Call({(0, 1): 3, (2, 1): 3, (1, 2): 1, (0, 2): 1}, folds=True),
        Call(1, direct=ALL, continues=True),
        Call(1, folds=True, differs=(0,)),
    ],
}

AMONG_NEIGHBOURS = {
    "running ahead": [halo(), halo(), halo(), halo()],
    "mixed": [halo(1, direct=ALL), Call(), halo({(0, 1): 3, (2, 1): 1}), halo(gated=(1,)), Call()],
}

# Each leaves something behind in the mailboxes, and then makes the calls that would find it.
REVOCATIONS = {
    "disputed": [halo(1, differs=(0,), direct=(1,)), away(2, 3, 4), RESUME, halo(), Call()],
    "spreading": [halo(differs=(0,)), halo(gated=(0, 2)), halo(), RESUME, halo()],
    "halo refused": [halo(revokes=(0,)), away(2, 3, 4), RESUME, halo(), halo()],
    "team call refused": [Call(), Call(1, revokes=(1,), gated=(0,)), Call(continues=True), RESUME, Call()],
    "left early": [away(2, 3, 4), Call(1, revokes=(0,), direct=ALL, flat=ALL), RESUME, Call()],
    "revoked after asking": [Call(asks=(0,), revokes=(0,)), RESUME, Call()],
    "unequal queues": [Call(differs=(0,)), Call(), halo(revokes=(1,)), Call(revokes=(0,)), RESUME, halo()],
    "stray team call": [halo(), halo(strays=(0,)), away(2, 3, 4), RESUME, halo()],
    "failing twice": [halo(differs=(0,)), RESUME, halo(revokes=(1,)), RESUME, halo(), Call()],
}
REVOCATIONS_BY_SIZE = [
    (size, name)
    for name, calls in REVOCATIONS.items()
    for size in (2, 3, 4)
    if size < 4 or any(call.away for call in calls)
]
"""A fourth rank costs much, so it takes part only where far ranks stay away."""
