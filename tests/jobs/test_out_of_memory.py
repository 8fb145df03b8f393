"""An allocation that cannot be had fails on every rank. The scenarios are in jobs/out_of_memory.py."""

import shutil
import subprocess

import pytest
from jobs.launch import ROUTES, Job, each_scenario, side_by_side

EVERYWHERE = ["absurd_requests", "one_rank_has_no_address_space", "one_rank_has_filled_its_gpu"]
WITH_SHARING = ["one_rank_cannot_map_its_peers", "one_rank_has_a_file_size_limit", "a_new_team_does_not_fit"]
JOBS = [
    Job(
        3,
        "out_of_memory.py",
        route,
        *EVERYWHERE,
        *(WITH_SHARING if route in ("auto", "two-nodes") else ()),
        slow=route != "two-nodes",
    )
    for route in ROUTES
]
# The mount exists only in the job's own namespace.
CONTAINER = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 1) as results:  # a GPU's free memory is common to all jobs
        yield results


@each_scenario(JOBS)
def test_refused_on_all_ranks_with_nothing_leaked(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("route", ["auto", "two-nodes"])
def test_a_container_with_64_mb_of_shared_memory(route):
    if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not permitted here")
    outcome = Job(3, "out_of_memory.py", route, "small_shared_memory", wrapper=CONTAINER).run()
    outcome.assert_passed("small_shared_memory")
    assert outcome.status == 0, outcome.output
