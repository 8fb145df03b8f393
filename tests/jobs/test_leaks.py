"""Memory, mappings, descriptors and communicators stay flat. The loops are in jobs/leaks.py."""

import pytest
from jobs.launch import ROUTES, Job, each_scenario, side_by_side

SHORT = [
    "worlds",
    "dropped_worlds",
    "plans",
    "teams_left_by_an_exception",
    "worlds_left_by_an_exception",
    "refused_worlds",
]
LONG = ["closed_splits", "dropped_splits", "allocations"]
JOBS = [Job(2, "leaks.py", route, *SHORT, *LONG, limit=500, slow=route != "two-nodes") for route in ROUTES]


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 1) as results:  # a GPU's free memory is common to all jobs
        yield results


@each_scenario(JOBS)
def test_usage_stays_flat(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"route-{job.arguments[0]}")  # pytest-mpi skips an id "mpi"
def test_mpi_has_no_complaint_at_exit(outcome_of, job):
    outcome_of(job).assert_clean_exit()
