"""Small programs that catch an error, on the engine's real recovery and verdicts over the pretend MPI.

Every rank runs the same program, and one makes a mistake. A call carries its place in the program, so that two
which pair from different places show.
"""

import functools
from types import SimpleNamespace
from typing import NamedTuple

from pretend_mpi import POISON, Job, Team, collect, collected, signature_of, trade, traded

from shmem._protocol.recovery import TOTAL
from shmem._protocol.signature import AMONG_NEIGHBOURS, Op, fingerprint
from shmem.errors import MismatchError

OPS = {"a": Op.UPDATE, "b": Op.UPDATE, "r": Op.ALLREDUCE, "s": Op.ALLREDUCE, "L": Op.LOAD}
OPS |= dict.fromkeys("|!", Op.SYNC)
"""A program names its calls by these letters."""

BLOCKING = "|!L"
OWN = "m"
"""A blocking MPI collective of the program's own."""


def site_of(step, letter):
    """A letter is one line in all steps of the loop, and another in a part that has a name for its step."""
    return fingerprint(step if isinstance(step, str) else "loop", letter) % (1 << 31)


class Mistake(NamedTuple):
    place: tuple
    """The step and the letter of the call."""
    kind: str
    """Either "differs", or "refuses" for a bad argument."""
    rank: int = 0


class Result(NamedTuple):
    """What has become of one rank."""

    errors: int
    done: tuple
    """The places of the calls that have not raised."""
    wound_up: bool


class LeftError(Exception):
    """Ends a rank's program."""


class Rank(Team):
    """A team, with what `shmem._engine.entry` does around each call."""

    def __init__(self, member, job):
        super().__init__(member, job.neighbours(member.rank))
        # The verdicts' own races are left out: test_real_verdicts.py shows that no outcome depends on them.
        member.deadlines = SimpleNamespace(
            until=functools.partial(member.until, may_race=False), until_done=member.until_done
        )
        restore = self.verdicts.restore
        self.verdicts.restore = lambda _, operation: restore(member.deadlines, operation)
        self.job, self.connected, self.kernels_can_wait = job, job.connected, any(job.lags)
        self.mistakes = {mistake.place: mistake.kind for mistake in job.mistakes if mistake.rank == self.rank}
        self.calls = self.errors = 0
        self.done, self.wound_up = [], False
        self.unseen, self.patience = None, 0
        """The error of a queued call, and how many more calls are queued before it is raised."""

    def attempt(self, step, letters):
        """A `try` block. Returns whether it ran to its end."""
        try:
            yield from self.calls_of(step, letters)
        except MismatchError:
            self.errors += 1
            return False
        return True

    def calls_of(self, step, letters):
        for letter in letters:
            yield from self.own_collective(step) if letter == OWN else self.make((step, letter))

    def own_collective(self, step):
        arrivals = self.job.arrivals.setdefault(step, set())
        arrivals.add(self.rank)
        self.member.log.append((OWN, step))
        yield from self.member.until(OWN, lambda: len(arrivals) == self.size)

    def make(self, place):
        op, mistake = OPS[place[1]], self.mistakes.pop(place, None)
        if self.calls == self.job.leaves_after[self.rank]:
            raise LeftError
        self.calls += 1
        self.member.site = site_of(*place) ^ (self.rank if self.job.branches else 0)
        self.counts[TOTAL] += 1
        self.counts[op] += 1
        self.member.log.append(place)
        try:
            if self.recovery:
                yield from self.resume(op.label, op)
            yield from self.queue_or_run(place, mistake)
        except MismatchError:
            self.unseen = None
            self.revoke(op)
            raise
        self.done.append(place)
        self.member.log.append(("done", place))

    def queue_or_run(self, place, mistake):
        """A queued call's error is raised at the start of a later call, or at the end of one that blocks."""
        op, blocks, lag = OPS[place[1]], place[1] in BLOCKING, self.job.lags[self.rank]
        if self.unseen and (not self.patience or op == Op.LOAD):
            raise self.unseen
        if mistake == "refuses" and (op in AMONG_NEIGHBOURS or (lag and op != Op.LOAD) or self.unseen):
            raise MismatchError("a bad argument")
        self.patience -= 1
        try:
            yield from self.refuse(op) if mistake == "refuses" else self.exchange(place, differs=bool(mistake))
        except MismatchError as error:
            if not self.unseen:
                self.unseen, self.patience = error, lag - 1
        if self.unseen and (blocks or not lag):
            raise self.unseen

    def exchange(self, place, *, differs):
        signature, ghosts = signature_of(op := OPS[place[1]], differs=differs), dict.fromkeys(self.neighbours, 1)
        if op == Op.SYNC:  # moves no data, and any two barriers may meet
            return (yield from self.perform(op, lambda call: call.agree(signature)))
        if op in AMONG_NEIGHBOURS:
            steps, expected = (trade, ghosts, ghosts), traded(place, self.size, self.rank, ghosts)
        else:
            steps, expected = (collect, int(Op.ALLREDUCE), 1), collected(place, self.size, self.rank, Op.ALLREDUCE, 1)
        try:
            yield from self.play(signature, place, *steps)
        except MismatchError:
            assert ((self.dst == expected) | (self.dst == POISON)).all(), f"{place} pairs with another call"
            raise
        assert (self.dst == expected).all(), f"{place} pairs with another call"

    def finish(self):
        """A barrier brings the ranks together, though it may be where one hears of the error. Then calls work."""
        for _ in range(3):
            if (yield from self.attempt("end", "|")):
                break
        assert (yield from self.attempt("end", "a")), "the team does not recover"


class ProgramJob(Job):
    """Runs `program`, which takes a `Rank`, on ranks that lie on a line.

    With `lags`, ranks queue their calls, and raise an error that many calls late. Ranks in `cuts` are no neighbours of
    the ranks before them. With `leaves_after`, ranks leave the team after so many calls, and then wind it up.
    With `branches`, each rank makes its calls from lines of its own.
    """

    def __init__(self, size, program, *mistakes, lags=(), cuts=(), leaves_after=(), branches=False):
        super().__init__(size, rendezvous=True)
        self.program, self.mistakes, self.cuts, self.branches = program, mistakes, cuts, branches
        self.lags, self.leaves_after = lags or [0] * size, leaves_after or [None] * size
        self.connected, self.time_passes = not cuts, bool(cuts or lags)

    def neighbours(self, rank):
        return [j for j in (rank - 1, rank + 1) if 0 <= j < self.size and max(j, rank) not in self.cuts]

    def reset(self):
        self.arrivals, self.left = {}, {}
        super().reset()

    def run(self, member):
        rank = Rank(member, self)
        try:
            yield from self.program(rank)
        except LeftError:
            yield from self.leave(rank)
        return Result(rank.errors, tuple(rank.done), rank.wound_up)

    def leave(self, rank):
        """As `abandon` and `retire` of shmem._lifecycle.closing."""
        rank.say_farewell()
        self.left[rank.rank] = rank.is_revoked
        rank.member.log.append("left")
        yield from rank.member.until("retire", lambda: len(self.left) == self.size)
        if any(self.left.values()):
            yield from rank.wind_up(rank.deadlines, "retire")
            rank.wound_up = True

    def on_standstill(self):
        """A rank that waits for one that has left hears of that, and its team is broken and never wound up."""
        if not 0 < len(self.left) < self.size:
            super().on_standstill()


def loop(blocks, steps=3):
    """Each word of `blocks` is a `try` block of the step."""

    def program(rank):
        for step in range(steps):
            for block in blocks.split():
                yield from rank.attempt(step, block)
        yield from rank.finish()

    return program


def retrying(blocks, steps=3):
    """The same, and a block that raises is tried once more."""

    def program(rank):
        for step in range(steps):
            for block in blocks.split():
                if not (yield from rank.attempt(step, block)):
                    yield from rank.attempt(step, block)
        yield from rank.finish()

    return program


def guarded_loop(letters, handler, steps=3):
    """One `try` around the whole loop and a barrier. `handler` has the calls that follow an error."""

    def program(rank):
        try:
            for step in range(steps):
                yield from rank.calls_of(step, letters)
            yield from rank.calls_of(steps, "|")
        except MismatchError:
            rank.errors += 1
            yield from rank.attempt("handler", handler)
        yield from rank.finish()

    return program
