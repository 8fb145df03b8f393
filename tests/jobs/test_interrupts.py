"""After an asynchronous exception a team is either usable and in step, or closed with its buffers kept."""

import os

import pytest
from jobs.launch import ROUTES, Job, each_scenario, side_by_side

# Each line may break a team. A job has only 500, and on Open MPI with UCX only some 300 windows.
BASIC = [
    ("first_call_even_lines", "cached_call", "two_threads", "call_in_a_signal_handler"),
    ("first_call_odd_lines", "request", "reduction"),
]
FURTHER = ["allocation", "one_sided", "halo_update", "migration", "transform"]
JOBS = [
    Job(2 + (route == "two-nodes"), "interrupts.py", route, *names, slow=(route, names) != ("mpi", BASIC[0]))
    for route in ROUTES
    for names in BASIC
]
if os.environ.get("SUITE_THOROUGH"):
    JOBS += [Job(2, "interrupts.py", route, name) for route in ROUTES for name in FURTHER]
else:
    JOBS += [Job(2, "interrupts.py", "mpi", name, slow=True) for name in FURTHER[:2]]


@pytest.fixture(scope="module")
def outcome(request):
    with side_by_side(request, 1) as finished:
        yield finished


@each_scenario(JOBS)
def test_no_wrong_data_and_no_hang(outcome, job, name):
    outcome(job).assert_passed(name)
