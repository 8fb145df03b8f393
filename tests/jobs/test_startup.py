"""`init` when the ranks differ. The scenarios are in jobs/starts.py."""

import pytest
from jobs.launch import ON_STANDIN, Job, each_scenario, side_by_side

FALLBACKS = ["cannot_map", "cannot_share", "ipc_fails", "mpi_is_not_gpu_aware"]
ARGUMENTS = ["different_arguments", "bad_arguments", "warning_as_error", "absent_backend", "worlds_on_parts"]
JOB = Job(3, "starts.py", "auto", *FALLBACKS, *ARGUMENTS)
STANDIN_JOB = Job(
    3, "starts.py", "auto", *FALLBACKS, "hipcc_is_missing", "different_arguments", wrapper=ON_STANDIN, slow=True
)


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 1) as results:
        yield results


@each_scenario([JOB])
def test_all_ranks_reach_the_same_conclusion(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@each_scenario([STANDIN_JOB])
def test_the_same_on_the_stand_in_for_a_gpu(outcome_of, job, name):
    assert name in outcome_of(job).said("passed"), outcome_of(job).output


@pytest.mark.parametrize("job", [JOB], ids=["auto"])
def test_refused_worlds_leave_a_clean_exit(outcome_of, job):
    outcome_of(job).assert_clean_exit()


def test_every_rank_a_node_of_its_own():
    """More nodes than one round of a collective serves."""
    outcome = Job(9, "networks.py", "every_collective", wrapper=["env", "SHMEM_PRETEND_NODES=9"]).run()
    outcome.assert_passed("every_collective")
    assert outcome.said("figures")[0].startswith("9 ranks on 9 nodes")
    outcome.assert_clean_exit()
