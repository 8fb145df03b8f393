"""Ranks that close in different ways end soon, and say why. The scenarios are in jobs/closings.py."""

import pytest
from jobs.launch import ON_STANDIN, Job, each_scenario, side_by_side

SCENARIOS = [
    "close_meets_a_collective",
    "team_survives_a_failed_close",
    "end_of_a_block_meets_a_collective",
    "close_begins_with_a_split",
    "worlds_in_opposite_orders",
    "close_meets_the_next_init",
    "close_instead_of_a_signal",
    "slow_rank_is_waited_for",
    "slow_stream_is_waited_for",
    "exit_zero_reports_a_request",
    "new_exception_at_an_old_address",
]
IN_TWO_ROUNDS = ["finished_ranks_may_leave", "finished_ranks_may_close_another_team", "standoff_behind_other_ranks"]
JOBS = [
    Job(2, "closings.py", "auto", *SCENARIOS, "news_leaves_an_idle_rank", "suspended_job", limit=90),
    Job(2, "closings.py", "two-nodes", *SCENARIOS, limit=90),
    Job(
        2, "closings.py", "direct", *SCENARIOS, limit=90, wrapper=ON_STANDIN, slow=True
    ),  # where kernels do the waiting
    Job(4, "closings.py", "two-nodes", *IN_TWO_ROUNDS, limit=90, wrapper=["env", "MPI4PY_RC_THREAD_LEVEL=single"]),
]
# After these MPI may hold unfinished work. An interrupted close also fails the exit: some ranks still have the world.
DAMAGING = [
    Job(2, "closings.py", "auto", "interrupted_close", limit=120),
    Job(2, "closings.py", "staged", "interrupted_close", limit=120, slow=True),
    Job(6, "closings.py", "two-nodes", "news_is_passed_on", limit=90, slow=True),
]


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 2) as results:
        yield results


@each_scenario(JOBS + DAMAGING)
def test_closing(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.arguments[0]}-{job.ranks}")
def test_the_job_then_exits_cleanly(outcome_of, job):
    outcome_of(job).assert_clean_exit()


@pytest.mark.parametrize("job", DAMAGING[2:], ids=str)
def test_unfinished_work_does_not_fail_the_job(outcome_of, job):
    assert outcome_of(job).status == 0, outcome_of(job).output
