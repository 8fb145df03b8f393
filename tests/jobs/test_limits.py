"""What is promised works, and what is past a limit is refused. The scenarios are in jobs/limits.py."""

import os

import pytest
from jobs.launch import Job, each_scenario, side_by_side

THOROUGH = ["worlds_with_arrays"] if os.environ.get("SUITE_THOROUGH") else []
JOBS = [
    Job(2, "limits.py", "auto", "private_segments", "ranks_per_node", "live_teams"),
    Job(2, "limits.py", "staged", "live_teams", "teams_with_arrays", *THOROUGH, slow=True),
]


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 1) as results:
        yield results


@each_scenario(JOBS)
def test_limit(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@pytest.mark.slow
def test_64_ranks_on_one_node():
    wrapper = ["env", "SHMEM_TRANSPORT=auto", "SHMEM_PRETEND_NODES=1"]
    outcome = Job(64, "limits.py", "auto", "many_ranks", limit=500, wrapper=wrapper).run()
    outcome.assert_passed("many_ranks")
    assert outcome.status == 0, outcome.output
