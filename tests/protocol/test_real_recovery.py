"""The real recovery, in every order of its ranks' steps: calls trade data only with their like, and all end."""

import pretend_mpi
import pytest
from real_recovery import Mistake, ProgramJob, guarded_loop, loop, retrying

from shmem._protocol.recovery import Recovery, _Vote

HALO_DIFFERS, HALO_REFUSED = Mistake((0, "a"), "differs"), Mistake((0, "a"), "refuses")
REDUCTION_DIFFERS, REDUCTION_REFUSED = Mistake((0, "r"), "differs"), Mistake((0, "r"), "refuses")


@pytest.fixture(autouse=True)
def mpi(monkeypatch):
    pretend_mpi.install(monkeypatch)


def results(job):
    """By rank. They must not depend on the order."""
    (ending,) = job.endings()
    return ending


def errors(job):
    return [result.errors for result in results(job)]


def done_in(step, result):
    return "".join(letter for place, letter in result.done if place == step)


@pytest.mark.parametrize("mistake", [HALO_DIFFERS, HALO_REFUSED], ids=["differs", "refuses"])
@pytest.mark.parametrize("blocks", ["a", "ab", "a b", "a r", "r a"])
def test_ranks_that_raise_in_the_same_call_go_on(blocks, mistake):
    for result in results(ProgramJob(2, loop(blocks, 2), mistake)):
        assert (result.errors, done_in(1, result)) == (1, blocks.replace(" ", ""))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "program", [loop("a"), loop("ab"), loop("a r s"), retrying("a")], ids=["a", "ab", "a r s", "a, tried again"]
)
def test_ranks_that_may_be_in_different_steps_fail_until_a_barrier(program):
    for result in results(ProgramJob(3, program, HALO_DIFFERS)):
        assert (done_in(2, result), done_in("end", result)) == ("", "|a")


@pytest.mark.slow
def test_a_try_up_to_a_call_of_the_team_costs_one_step():
    for result in results(ProgramJob(3, loop("ar", 2), HALO_DIFFERS)):
        assert (result.errors, done_in(1, result)) == (1, "ar")


@pytest.mark.slow
@pytest.mark.parametrize(("branches", "done"), [(False, ""), (True, "r")])
def test_a_barrier_in_a_try_of_its_own_raises_on_all_ranks(branches, done):
    """Ranks that see from its line that they are behind are lost. Where the lines differ, they catch up."""
    for result in results(ProgramJob(3, loop("a | r", 1), HALO_DIFFERS, branches=branches)):
        assert done_in(0, result).removeprefix("a") == done


@pytest.mark.slow
def test_a_barrier_in_which_one_rank_has_raised_does_not_meet_the_next():
    for result in results(ProgramJob(3, loop("a | ! r s", 1), HALO_DIFFERS)):
        assert done_in(0, result).removeprefix("a") == "!rs"


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "done"), [("m|", "|"), ("L", "L"), ("a", "")])
def test_a_handler_goes_on_unless_a_rank_has_got_further_with_its_kind_of_call(handler, done):
    for result in results(ProgramJob(3, guarded_loop("a", handler), HALO_DIFFERS)):
        assert done_in("handler", result) == done


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mistake", [HALO_DIFFERS, HALO_REFUSED, REDUCTION_DIFFERS, REDUCTION_REFUSED])
@pytest.mark.parametrize("lags", [(1, 3), (3, 2)])
class TestLateErrors:
    def test_a_barrier_in_the_handler_ends_them(self, lags, mistake):
        for result in results(ProgramJob(2, guarded_loop("ar", "|"), mistake, lags=lags)):
            assert (result.errors, done_in("handler", result)) == (1, "|")

    def test_a_try_around_each_call_pairs_no_others(self, lags, mistake):
        for result in results(ProgramJob(2, loop("a r", 2), mistake, lags=lags)):
            assert result.errors
            assert done_in("end", result) == "|a"


def test_a_second_mistake_in_the_call_that_resumes():
    job = ProgramJob(2, loop("a"), HALO_DIFFERS, Mistake((1, "a"), "refuses", rank=1))
    assert [(result.errors, done_in(2, result)) for result in results(job)] == [(2, "a")] * 2


def test_no_rank_waits_for_one_that_is_in_the_program_s_own_mpi_call():
    assert errors(ProgramJob(4, loop("a m"), HALO_DIFFERS)) == [3, 3, 2, 1]


@pytest.mark.parametrize(("blocks", "mistake"), [("a m", HALO_REFUSED), ("r m", REDUCTION_REFUSED)])
def test_no_rank_waits_for_one_that_has_only_queued_the_failed_call(blocks, mistake):
    for result in results(ProgramJob(2, loop(blocks, 2), mistake, lags=(2, 2))):
        assert result.errors
        assert done_in("end", result) == "|a"


def test_ranks_that_no_halo_connects_do_not_wait_for_each_other():
    assert errors(ProgramJob(3, loop("a m"), HALO_DIFFERS, cuts=(2,))) == [4, 4, 1]


@pytest.mark.parametrize("calls", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_team_that_is_left_after_an_error_leaves_no_message(calls):
    job = ProgramJob(3, loop("a", 4), HALO_DIFFERS, leaves_after=[calls] * 3)
    assert [result.wound_up for result in results(job)] == [True] * 3


def never_behind(self, operation, *_):
    yield from self._group.deadlines.until(operation, self._census.Test)
    return False


def telling_nothing(self, counts, tell=Recovery._tell_neighbours):
    tell(self, 0 * counts)


def always_connected(self, *arguments, connected, resume=Recovery.resume):
    return resume(self, *arguments, connected=True)


def is_not_lost(vote):
    return not vote.is_lost


def faulty(size, blocks, **options):
    return ProgramJob(size, loop(blocks), HALO_DIFFERS, **options)


FLAWS = {
    "counts not compared": (Recovery, "_is_behind", never_behind, faulty(3, "a"), "pairs with"),
    "kinds not compared": (_Vote, "resumes", property(is_not_lost), faulty(3, "a | r s", branches=True), "pairs with"),
    "any barrier reunites": (Recovery, "_has_failed_elsewhere", lambda *_: False, faulty(3, "a | r"), "pairs with"),
    "sites not compared": (Recovery, "_repeats_barrier", lambda *_: False, faulty(3, "a | ! r s"), "pairs with"),
    "neighbours not told": (Recovery, "_tell_neighbours", telling_nothing, faulty(4, "a m"), "deadlock"),
    "endless patience": (Recovery, "resume", always_connected, faulty(3, "a m", cuts=(2,)), "deadlock"),
    "not wound up": (pretend_mpi.Team, "wind_up", lambda *_: (), faulty(3, "a", leaves_after=[1] * 3), "left over"),
}


@pytest.mark.parametrize(("owner", "name", "flaw", "job", "finding"), FLAWS.values(), ids=FLAWS)
def test_a_flaw_is_found(monkeypatch, owner, name, flaw, job, finding):
    monkeypatch.setattr(owner, name, flaw)
    with pytest.raises(AssertionError, match=finding):
        job.endings()
