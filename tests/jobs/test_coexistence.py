"""The user's own MPI traffic, threads and child processes. The scenarios are in jobs/coexistence.py."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs.launch import ON_STANDIN, ROUTES, Job, each_scenario, side_by_side
from support import job_environment, launcher

TRAFFIC = ["wildcard_receives", "unreceived_messages", "large_send_across_a_call", "pending_collective"]
TRAFFIC += ["garbage_is_collected_during_a_call"]
THREADED = [
    Job(
        3, "coexistence.py", route, *TRAFFIC, "requests_complete", "two_threads_on_two_teams", slow=route != "two-nodes"
    )
    for route in ROUTES
]
THREADED += [Job(2, "coexistence.py", "staged", "two_threads_make_and_free_windows")]
FORKS = ["a_forked_child_keeps_its_arrays", "a_daemon_keeps_its_arrays", "many_forks_do_not_grow_the_heap"]
THREADED += [Job(2, "coexistence.py", "auto", *FORKS)]
NO_THREADS = ["env", "MPI4PY_RC_THREAD_LEVEL=single"]
SINGLE = [
    Job(
        3,
        "coexistence.py",
        route,
        "requests_complete",
        "large_send_across_a_call",
        wrapper=NO_THREADS,
        slow=route != "mpi",
    )
    for route in ROUTES
]
LEVELS = [
    Job(
        2,
        "coexistence.py",
        "auto",
        "allocation_in_another_thread",
        "repeated_calls_in_another_thread",
        wrapper=["env", f"MPI4PY_RC_THREAD_LEVEL={level}"],
    )
    for level in ("funneled", "serialized")
]
FUNNELED_GPU = ["env", "MPI4PY_RC_THREAD_LEVEL=funneled", *ON_STANDIN[:2], "--sharing", "time-slices", "cuda"]
LEVELS += [Job(4, "coexistence.py", "two-nodes", "a_node_s_request_in_another_thread", wrapper=FUNNELED_GPU, slow=True)]


@pytest.fixture(scope="module")
def outcome_of(request):
    with side_by_side(request, 1) as results:
        yield results


@each_scenario(THREADED)
def test_no_interference(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@each_scenario(SINGLE + LEVELS)
def test_mpi_without_thread_support(outcome_of, job, name):
    outcome_of(job).assert_passed(name)


@pytest.mark.parametrize("job", THREADED + SINGLE, ids=lambda job: "-".join(job.arguments[:2]))
def test_mpi_has_no_complaint_at_exit(outcome_of, job):
    outcome_of(job).assert_clean_exit()


def test_ranks_in_separate_user_namespaces():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-r", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not permitted here")
    # MPI's own shared memory goes through /proc too, so it is told to use TCP.
    apart = ["UCX_TLS=tcp,self", "OMPI_MCA_btl=tcp,self", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl_tcp_if_include=lo"]
    script = Path(__file__).with_name("containers.py")
    command = [launcher(), "-n", "3", "env", *apart, "unshare", "-r", sys.executable, script, "the_direct_route_stays"]
    done = subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=120)
    if "[skipped" in done.stdout:
        pytest.skip(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[passed] the_direct_route_stays" in done.stdout
