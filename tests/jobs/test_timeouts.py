"""A rank never arrives. The scenarios are in jobs/timeouts.py."""

import re

import pytest
from jobs.launch import ON_STANDIN, ROUTES, Job, each_scenario, side_by_side

SCENARIOS = [
    ["collective", "request", "allocation", "split", "close", "fresh_world"],
    ["wait_until", "sub_team", "arrival_after_the_timeout", "put_and_get", "atomic", "init"],
]
JOBS = [Job(3, "timeouts.py", route, *names, slow=route != "two-nodes") for route in ROUTES for names in SCENARIOS]
JOBS += [Job(3, "timeouts.py", "direct", *SCENARIOS[0], wrapper=ON_STANDIN, slow=True)]  # where kernels do the waiting
JOBS += [Job(3, "timeouts.py", "two-nodes", "straggler")]  # where a verdict has two rounds


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 5) as results:
        yield results


@pytest.mark.sampled(1)
@pytest.mark.parametrize("job", [Job(3, "timeouts.py", route, "asleep_for_good") for route in ("auto", "mpi")], ids=str)
def test_exit_does_not_wait_for_a_rank_that_never_comes(outcome_of, job):
    outcome = outcome_of(job)
    outcome.skip_if_unavailable()
    assert sorted(outcome.said("exiting")) == ["0", "1"], outcome.output
    assert outcome.status != 0
    assert "exits after a failed wait" in outcome.output


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("job", "text"),
    [
        (
            Job(3, "timeouts.py", "two-nodes", "stuck_in_an_atomic", limit=90),
            "fetch_add on a team of 3.* 3 s for rank 2",
        ),
        (Job(3, "timeouts.py", "auto", "stuck_in_a_split", limit=90), "is stuck in MPI: split on a team of 3"),
    ],
    ids=["atomic", "split"],
)
def test_a_rank_stuck_in_mpi_ends_the_job(outcome_of, job, text):
    outcome = outcome_of(job)
    outcome.skip_if_unavailable()
    assert outcome.status != 0
    assert re.search(text, outcome.output), outcome.output


@each_scenario(JOBS)
def test_a_missing_rank_is_named_and_close_returns(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: "-".join(job.arguments[:2]))
def test_a_job_that_has_caught_its_timeouts_succeeds(outcome_of, job):
    outcome = outcome_of(job)
    outcome.assert_passed(job.arguments[-1])
    assert outcome.status == 0, outcome.output
