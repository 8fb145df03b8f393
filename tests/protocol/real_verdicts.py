"""The engine's real verdicts over the pretend MPI, running a script."""

import functools
from types import SimpleNamespace

from pretend_mpi import POISON, RIDING_WORDS, TIME, Job, Team, collect, collected, signature_of, trade, traded
from scenarios import ASK, DONE, MISMATCHED, RESTORE, RESUME, REVOKE, REVOKED, STAY_AWAY, Call, Script

from shmem._protocol.signature import Flag, Op, Signature
from shmem.errors import MismatchError

BARRIER = Call(op=Op.SYNC)
"""A verdict alone, which one rank can leave while another is still in it."""

LEFT = "left"


def words_between(call, sender, receiver):
    """Neighbours send different amounts. Without chunks they ride, and rank 1's are the most that do."""
    return RIDING_WORDS - (sender - 1) % 4 + 4 * min(call.length(sender, receiver), 2)


class ScriptedJob(Job):
    """Runs a script. A rank's result is the outcomes of its calls. With `announces`, counts follow each call.

    On a team without `halos`, a verdict waits for nothing but its own messages. So there is no race, and one order.
    """

    def __init__(self, script, *, announces=False, halos=True, **options):
        super().__init__(script.size, **options)
        self.script, self.announces, self.halos = script, announces, halos
        self.every_wait_races = announces or script.size == 2
        self.errors = set()
        """Their texts, in any order of the steps."""

    def reset(self):
        self.resuming = [-1] * self.size
        super().reset()

    def run(self, member):
        me = member.rank
        team = Team(member, self.script.neighbours(me) if self.halos else ())
        verdicts, outcomes = team.verdicts, []
        for step in self.script.steps[me]:
            if step.action == REVOKE:
                verdicts.revoke(Op.SYNC, 0 if self.script.calls[step.call] is RESUME else Flag.BAD)
            elif step.action == STAY_AWAY:
                yield from self.await_ranks(team, self.script.awaited[step.call], step)
            elif step.action == RESTORE:
                yield from self.await_ranks(team, range(team.size), step)
                until = functools.partial(member.until, may_race=self.halos)
                yield from verdicts.restore(SimpleNamespace(until=until), "call")
            else:
                outcomes.append((yield from self.check_call(team, step)))
            if step.action == REVOKE and step.call in self.script.awaited:
                self.resuming[me] = step.call
            member.log.append((step.action, step.call))
        return tuple(outcomes)

    def await_ranks(self, team, ranks, step):
        return team.member.until("call", lambda: all(self.resuming[j] >= step.call for j in ranks))

    def check_call(self, team, step):
        call, outcome, me = self.script.calls[step.call], DONE, team.rank
        try:
            yield from self.call(team, call, step)
        except MismatchError as error:
            outcome = REVOKED if team.verdicts.native.revoked else MISMATCHED
            self.errors.add(str(error))
        assert outcome == step.outcome, "wrong verdict"
        if call.op and call is not BARRIER and outcome == DONE:
            expected = collected(step.call, team.size, me, call.op, 1 + call.chunks)
        else:
            receives = {i: words_between(call, i, j) for i, j in step.moved if j == me and not call.op}
            expected = traded(step.call, team.size, me, receives)
        assert (team.dst == expected).all(), "wrong data"
        return outcome

    def call(self, team, call, step):
        me, label = team.rank, step.call
        differs = me in call.differs
        if call.instead and (differs or me in call.strays):
            call, differs = call.instead, me in call.instead.differs
        peers, among_neighbours = self.script.peers(call, me), self.script.is_among_neighbours(call, me)
        signature = signature_of(call.op or (Op.UPDATE if among_neighbours else Op.ALLTOALLV), differs=differs)
        sends, receives = {j: words_between(call, me, j) for j in peers}, {j: words_between(call, j, me) for j in peers}
        if me in call.refuses:
            yield from team.refuse(signature.op)
        elif call is BARRIER:
            yield from team.perform(Op.SYNC, lambda made: made.agree(signature))
        elif call.op:
            words = 1 + call.chunks
            yield from team.play(Signature(call.op, 0, words, differs), label, collect, int(call.op), words)
        elif step.action == ASK:
            nbytes = {j: 8 * words for j, words in sends.items()}
            counts = yield from team.perform(signature.op, lambda made: made.ask(signature, nbytes))
            assert counts.tolist() == [8 * receives.get(j, 0) for j in range(team.size)], "wrong counts"
        else:
            yield from team.play(signature, label, trade, sends, receives)
        if self.announces:  # around a ring that lacks its last link
            heard = yield from team.verdicts.announce("call", {j: label + 1 for j in peers if j == me + 1})
            assert heard == ({me - 1: label + 1} if me else {}), "wrong counts"


class GaveUpError(Exception):
    """Ends a wait, as Ctrl-C or the notice of a rank that has left does."""


class LeavingJob(ScriptedJob):
    """One rank leaves in place of a call, and the others once it has failed. Any wait may end with the notice.

    If `interrupted`, that rank makes the call, and may give it up in any wait.
    """

    def __init__(self, size, call, leaver, *, interrupted=False, **options):
        super().__init__(Script(size, [call]), **options)
        self.leaver, self.interrupted, self.every_wait_races = leaver, interrupted, True

    def reset(self):
        self.left = set()
        super().reset()

    def run(self, member):
        team, outcome, is_leaver = Team(member, ()), LEFT, member.rank == self.leaver

        def until(operation, ready, *_):
            def is_ready():
                if member.poll(TIME, lambda: is_leaver or self.leaver in self.left):
                    raise GaveUpError
                return ready()

            return member.until(operation, is_ready)

        member.deadlines = SimpleNamespace(until=until)
        if self.interrupted or not is_leaver:
            try:
                outcome = yield from self.check_call(team, self.script.steps[member.rank][0])
            except GaveUpError:
                assert (team.dst == POISON).all(), "wrong data"
        if outcome == LEFT:
            team.say_farewell()
        self.left.add(member.rank)
        member.log.append(outcome)
        yield from member.until("exit", team.executor.Test, may_race=False)
        return outcome
