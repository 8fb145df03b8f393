"""The real verdicts over MPI, in every order of their ranks' steps."""

import pretend_mpi
import pytest
from pretend_mpi import TAIL_TAG, Member, Team
from real_verdicts import BARRIER, LEFT, LeavingJob, ScriptedJob
from scenarios import ASK, DONE, EXCHANGE, RESUME, REVOCATIONS, REVOKED, Call, Script, away, halo

from shmem import _host
from shmem._collectives import with_verdict
from shmem._engine.program import DST, Program
from shmem._protocol import rounds, verdict
from shmem._protocol.signature import Op, Signature
from shmem._protocol.verdict import Verdicts
from shmem._routes.base import Span

COLLECTIVES = Op.BROADCAST, Op.ALLREDUCE, Op.ALLGATHER, Op.ALLTOALL, Op.REDUCE_SCATTER
ALLREDUCE, WITH_TAIL = Call(op=Op.ALLREDUCE), Call(499, op=Op.ALLREDUCE)
SOME_RIDE = {(0, 1): 1, (2, 0): 1, (2, 1): 2}

RIDERS = {
    "riders": [Call(n, op=op) for n, op in enumerate(COLLECTIVES)],
    "riders of another size": [Call(op=op, differs=(1,), instead=Call(5, op=op)) for op in COLLECTIVES] + [ALLREDUCE],
    "riders meet none": [
        Call(op=Op.ALLGATHER, differs=(0,), instead=BARRIER),
        Call(op=Op.ALLREDUCE, differs=(1,), instead=Call(1)),
        Call(op=Op.ALLTOALL, refuses=(1,)),
        ALLREDUCE,
    ],
    "counts across the riding limit": [
        Call(differs=(0,), instead=Call({(0, 1): 1})),
        Call(1, differs=(0,), instead=Call({(i, j): (i, j) != (0, 1) for i in range(9) for j in range(9)})),
        Call(SOME_RIDE),
    ],
    "some ride": [Call(SOME_RIDE), Call(1), Call(SOME_RIDE, asks=(0,))],
}
SCENARIOS = {
    "failed": [Call(differs=(1,)), Call(), Call(refuses=(0,))],
    "counts asked": [Call(asks=(0,)), Call(asks=(1,), differs=(0,)), Call(SOME_RIDE, asks=(0, 1, 2))],
    "running ahead": [halo(), halo(SOME_RIDE), BARRIER, halo()],
    "revoked after a verdict": [BARRIER, halo(revokes=(0,)), RESUME, BARRIER],
    **REVOCATIONS,
    "team call refused": [Call(revokes=(1,)), RESUME, Call()],
    "riders revoked": [Call(op=Op.ALLTOALL, revokes=(0,)), RESUME, Call(op=Op.ALLGATHER)],
    "ghosts of another size": [halo(differs=(0,), instead=halo(1, differs=(0,))), RESUME, halo()],
    "stray in the middle": [halo(strays=(1,)), RESUME, ALLREDUCE],
    "stray halo call": [halo(strays=(1, 2, 3, 4)), RESUME, halo()],
    "queued behind a dispute": [halo(strays=(1,)), Call(op=Op.ALLGATHER), halo(), RESUME, halo()],
    "queued behind a revocation": [Call(op=Op.ALLREDUCE, revokes=(0,)), Call(9, op=Op.ALLREDUCE), RESUME, ALLREDUCE],
}
del SCENARIOS["left early"]  # a verdict over MPI ends early only if a neighbour is in a halo call

TEAMS = {  # the most parts of a group, and the node of each rank
    "2": (2, (0, 0)),
    "3 in one round": (3, (0, 0, 0)),
    "3 in two rounds": (2, (0, 0, 0)),
    "4 in one round": (4, (0, 0, 0, 0)),
    "2 + 2": (2, (0, 1, 0, 1)),
    "3 + 1": (3, (0, 1, 0, 0)),
    "5 in three rounds": (2, (0,) * 5),
    "1 + 4 + 2": (3, (2, 1, 1, 0, 1, 2, 1)),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def mpi(monkeypatch):
    pretend_mpi.install(monkeypatch)


@pytest.fixture
def nodes(monkeypatch, team):
    for name in "RADIX", "NODE_RADIX":
        monkeypatch.setattr(rounds, name, TEAMS[team][0])
    return TEAMS[team][1]


def require_outcomes(nodes, calls, **options):
    script = Script(len(nodes), calls)
    outcomes = tuple(tuple(step.outcome for step in steps if step.action in (ASK, EXCHANGE)) for steps in script.steps)
    job = ScriptedJob(script, nodes=nodes, **options)
    assert job.endings() == {outcomes}
    return job


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("team", "sends"),
    [
        ("2", "rendezvous"),
        pytest.param("3 in two rounds", "rendezvous", marks=pytest.mark.sampled(6)),
        *(slow(team, "eager") for team in ("2", "3 in one round", "3 in two rounds", "3 + 1")),
        *(slow(team, "rendezvous") for team in ("3 in one round", "4 in one round", "2 + 2")),
    ],
)
def test_calls_are_safe_and_end(nodes, sends, scenario):
    require_outcomes(nodes, SCENARIOS[scenario], rendezvous=sends == "rendezvous")


@pytest.mark.parametrize("scenario", RIDERS)
class TestRiders:
    @pytest.mark.parametrize("team", TEAMS)
    def test_they_arrive_if_the_ranks_agree_and_otherwise_nothing_does(self, nodes, scenario):
        require_outcomes(nodes, RIDERS[scenario], rendezvous=True, halos=False)

    @pytest.mark.slow
    @pytest.mark.parametrize("rendezvous", [False, True])
    @pytest.mark.parametrize("team", ["3 in one round", "3 in two rounds"])
    def test_the_same_where_a_rank_looks_for_envelopes(self, nodes, rendezvous, scenario):
        require_outcomes(nodes, RIDERS[scenario], rendezvous=rendezvous)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("rendezvous", [False, True])
@pytest.mark.parametrize("team", TEAMS)
def test_data_that_is_cut_in_two_messages(nodes, rendezvous):
    """500 words are a little more than `kEagerBytes` of native/engine/verdicts.h."""
    long = [Call(499, op=op) for op in (Op.ALLREDUCE, Op.BROADCAST)] + [
        Call(n, op=op) for n in (249, 499) for op in COLLECTIVES[2:]
    ]
    calls = [*long, long[0]._replace(differs=(1,), instead=BARRIER), long[1]._replace(refuses=(0,))]
    for rank in 0, 1, len(nodes) - 1:
        calls += [long[0]._replace(revokes=(rank,)), RESUME, long[0]]
    assert TAIL_TAG in require_outcomes(nodes, calls, rendezvous=rendezvous, halos=False).tags


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", [False, True])
def test_no_rank_waits_to_send_a_tail_to_one_that_has_withdrawn(rendezvous):
    """Rank 0 tells rank 2 in the second round, and does not hear from it. Rank 2 may have met rank 3 by then."""
    calls = [halo(strays=(0, 1, 2), instead=WITH_TAIL), RESUME, ALLREDUCE]
    assert TAIL_TAG in require_outcomes((0, 0, 0, 1), calls, rendezvous=rendezvous).tags


@pytest.mark.parametrize("fault", ["differs", "revokes", "strays"])
def test_a_faulty_rank_and_its_neighbour_wait_for_no_far_rank(fault):
    (outcomes,) = ScriptedJob(Script(4, [halo(**{fault: (0,)}), away(2, 3), RESUME]), rendezvous=True).endings()
    assert outcomes[1:] == ((REVOKED,), (DONE,), (DONE,))


def test_announced_counts_reach_their_call():
    assert ScriptedJob(Script(3, [Call(), Call()]), announces=True).endings() == {((DONE, DONE),) * 3}


@pytest.mark.parametrize("culprit", [0, 1, 3])
@pytest.mark.parametrize("team", ["2 + 2", "3 + 1", "5 in three rounds"])
def test_every_rank_learns_who_has_refused_the_call(nodes, culprit):
    job = ScriptedJob(Script(len(nodes), [Call(op=Op.ALLREDUCE, revokes=(culprit,)), RESUME]), nodes=nodes, halos=False)
    job.endings()
    assert job.errors
    assert all(f"rank {culprit} passed a bad argument" in error for error in job.errors), job.errors


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("team", ["2", "3 in two rounds", slow("3 in one round"), slow("2 + 2"), slow("3 + 1")])
class TestLeaving:
    def test_in_place_of_a_call_it_leaves_no_message(self, nodes, leaver):
        job = LeavingJob(len(nodes), WITH_TAIL, leaver, nodes=nodes, rendezvous=True)
        assert job.endings() == {(LEFT,) * len(nodes)}

    def test_between_rounds_the_others_get_the_right_result_or_none(self, nodes, leaver):
        endings = LeavingJob(len(nodes), ALLREDUCE, leaver, interrupted=True, nodes=nodes, rendezvous=True).endings()
        assert {(LEFT,) * len(nodes), (DONE,) * len(nodes)} < endings


def forgetful(self, *arguments, perform=Team.perform):
    self.verdicts.native.count = 0
    return perform(self, *arguments)


def unsigned(self, program, places, signature, *arguments, start=_host.Executor.start):
    start(self, program, places, Signature(signature.op), *arguments)


def forgiving(self, *arguments, dispute=Verdicts.dispute):
    return set(), dispute(self, *arguments)[1]


def hasty(self, *arguments, restore=Verdicts.restore):
    self._gone.update(self._neighbours)
    self._receive_envelope = dict
    yield from restore(self, *arguments)
    del self._receive_envelope


def withdrawing(*, mid_call, withdraw=_host.Verdicts.withdraw):
    def flawed(self, *arguments):
        self.mid_call = mid_call
        withdraw(self, *arguments)

    return flawed


def first_round_only(nodes, rank):
    own = rounds.Rounds(nodes, rank)
    del own.each[1:]
    return own


def through_the_destination(program, room, src, nbytes):
    program.copy(Span(DST), src, nbytes)
    program.copy(room, Span(DST), nbytes)


def crowded(self, nbytes, staging=Program.staging):
    self._staging_bytes = 0
    return staging(self, nbytes)


def scripted(scenario, size=3, **options):
    return ScriptedJob(Script(size, (SCENARIOS | RIDERS).get(scenario, [Call()])), **options)


def nothing(*_):
    return 0


NATIVE = _host.Verdicts
FLAWS = {
    "one tag": (Team, "perform", forgetful, scripted("running ahead"), "wrong verdict|deadlock"),
    "no early exit": (Verdicts, "_receive_envelope", lambda _: {}, scripted("stray team call"), "deadlock"),
    "envelopes not compared": (_host.Executor, "start", unsigned, scripted("disputed"), "wrong verdict|deadlock"),
    "data for a disputed pair": (Verdicts, "dispute", forgiving, scripted("disputed"), "wrong data"),
    "no goodbye": (NATIVE, "say_goodbye", nothing, scripted("halo refused"), "deadlock"),
    "goodbyes left": (Verdicts, "restore", hasty, scripted("halo refused"), "left over"),
    "a second share": (NATIVE, "withdraw", withdrawing(mid_call=False), scripted("team call refused"), "wrong verdict"),
    "no share": (NATIVE, "withdraw", withdrawing(mid_call=True), scripted("team call refused"), "deadlock"),
    "no farewell": (Verdicts, "say_farewell", nothing, LeavingJob(3, ALLREDUCE, 0), "deadlock"),
    "signatures not compared": (_host.Executor, "start", unsigned, scripted("failed"), "wrong verdict"),
    "counts not compared": (Verdicts, "balance", nothing, scripted("counts across the riding limit"), "wrong verdict"),
    "a round left out": (verdict, "Rounds", first_round_only, scripted("failed", 4), "wrong verdict|deadlock"),
    "written too soon": (with_verdict, "_load", through_the_destination, scripted("riders meet none"), "wrong data"),
    "riders share their room": (Program, "staging", crowded, scripted("riders", rendezvous=True), "wrong data"),
    "small inboxes": (verdict, "CAPACITY", 8, scripted("riders"), "truncated"),
    "counts sent eagerly": (Member, "Issend", Member.Isend, scripted(None, announces=True), "wrong counts"),
}


@pytest.mark.parametrize(("owner", "name", "flaw", "job", "finding"), FLAWS.values(), ids=FLAWS)
def test_a_flaw_is_found(monkeypatch, owner, name, flaw, job, finding):
    monkeypatch.setattr(owner, name, flaw)
    with pytest.raises(AssertionError, match=finding):
        job.endings()
