"""One rank's failure ends the job, and nothing else does."""

import itertools
import os

import pytest
from jobs.launch import ROUTES, Job, side_by_side

FAILURES = [
    ("exception", "with", "shmem"),
    ("exception", "bare", "shmem"),
    ("exception", "with", "mpi"),
    ("exception", "bare", "asleep"),
    ("sys.exit", "bare", "shmem"),
    ("sys.exit", "with", "asleep"),
    ("SystemExit", "with", "shmem"),
    ("SystemExit", "bare", "mpi"),
    ("interrupt", "with", "asleep"),
    ("interrupt", "bare", "asleep"),
    ("exception", "bare", "listening"),
    ("kill", "with", "shmem"),
]
SHOWN = {
    "exception": ["Traceback", "RuntimeError: this rank's own mistake"],
    "sys.exit": ["rank 1 exits with status 3"],
    "SystemExit": ["rank 1 exits with status 3"],
    "interrupt": ["Traceback", "KeyboardInterrupt"],
    "kill": [],
}
MISTAKE, STATUS = "RuntimeError: this rank's own mistake", "rank 1 exits with status 3"
WAYS_OUT = {
    "status_returned_to_sys_exit": STATUS,
    "subclass_under_a_later_hook": STATUS,
    "exit_imported_before_shmem": STATUS,
    "builtin_exit_with_a_message": "no input file",
    "console_that_has_ended": MISTAKE,
    "unseen_error_beside_a_status": "MismatchError: alltoall",
    "exit_between_worlds": STATUS,
    "close_at_exit": STATUS,
    "exit_while_a_thread_waits": STATUS,
    "close_in_finally": MISTAKE,
    "finalize_in_finally": MISTAKE,
    "collective_in_finally": "rank 1 has waited 1 s while it handles this exception",
    "slow_cleanup": f"Rank 1 had {MISTAKE} (ways_out.py:",
    "later_excepthook": MISTAKE,
    "later_excepthook_that_exits": MISTAKE,
    "exception_in_a_thread": MISTAKE,
}
ENDINGS = [
    "everything_open",
    "finalised_first",
    "early_exit",
    "exit_zero_inside_with",
    "one_closes",
    "request_of_an_exiting_rank",
    "caught_errors",
    "forked_children",
]


def spread(cases, routes):
    """Each case costs a job, so they take the routes in turn, unless SUITE_THOROUGH is set."""
    if os.environ.get("SUITE_THOROUGH"):
        return itertools.product(cases, ROUTES)
    return zip(cases, itertools.cycle(routes))


@pytest.fixture(scope="module")
def outcome_of(request):
    # Under MPS, a process that is killed while its kernel runs can take other jobs' processes with it.
    with side_by_side(request, 1 if "CUDA_MPS_PIPE_DIRECTORY" in os.environ else 3) as results:
        yield results


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "job",
    [Job(3, "endings.py", route, way, limit=90) for way, route in spread(ENDINGS, ["two-nodes"])]
    + [Job(3, "endings.py", "auto", way, limit=90) for way in ENDINGS if not os.environ.get("SUITE_THOROUGH")],
    ids=str,
)
def test_a_healthy_job_is_not_aborted(outcome_of, job):
    outcome = outcome_of(job)
    outcome.assert_clean_exit()
    assert sorted(outcome.said("done")) == ["0", "1", "2"]


@pytest.mark.parametrize("job", [Job(3, "endings.py", "two-nodes", "all_exit_with_3", limit=90)], ids=str)
def test_ranks_that_exit_together_keep_their_status(outcome_of, job):
    outcome = outcome_of(job)
    assert (outcome.status, len(outcome.said("done"))) == (3, 3), outcome.output
    assert "aborting the job" not in outcome.output


@pytest.mark.sampled(4)
@pytest.mark.parametrize("job", [Job(2, "ways_out.py", way, limit=90) for way in WAYS_OUT], ids=str)
def test_cleanup_hooks_and_threads_do_not_hide_a_failure(outcome_of, job):
    outcome = outcome_of(job)
    assert outcome.said("failing") and not outcome.said("survived"), outcome.output
    assert outcome.status != 0
    assert outcome.ended - float(outcome.said("failing")[0]) < 20
    assert WAYS_OUT[str(job)] in outcome.output and "Error in sys.excepthook" not in outcome.output, outcome.output


@pytest.mark.parametrize(
    "job",
    [
        Job(4, "endings.py", "staged", "chain_of_worlds", limit=90),
        Job(6, "endings.py", "two-nodes", "one_by_one", slow=True),
    ],
    ids=str,
)
def test_slow_ranks_are_waited_for(outcome_of, job):
    outcome_of(job).assert_clean_exit()
    assert len(outcome_of(job).said("done")) == job.ranks


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "job", [Job(2, "exits.py", route, *case, limit=90) for case, route in spread(FAILURES, ROUTES)], ids=str
)
def test_a_failed_rank_ends_the_job(outcome_of, job):
    outcome, how = outcome_of(job), job.arguments[1]
    outcome.skip_if_unavailable()
    assert outcome.said("failing") and not outcome.said("survived"), outcome.output
    assert outcome.status != 0
    assert outcome.ended - float(outcome.said("failing")[0]) < 15
    assert all(text in outcome.output for text in SHOWN[how]), outcome.output
    assert outcome.said("warned") or job.arguments[3] != "listening", outcome.output
    assert outcome.said("mapped") or job.arguments[0] != "auto"
    assert not [path for path in outcome.said("mapped") if os.path.exists(path)]
