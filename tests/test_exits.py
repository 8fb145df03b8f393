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
    ("exception", "bare", "listening"),
    ("interrupt", "with", "asleep"),
    ("interrupt", "bare", "asleep"),
    ("kill", "with", "shmem"),
]
SHOWN = {
    "exception": ["Traceback", "RuntimeError: this rank's own mistake"],
    "sys.exit": ["rank 1 exits with status 3"],
    "SystemExit": ["rank 1 exits with status 3"],
    "interrupt": ["Traceback", "KeyboardInterrupt"],
    "kill": [],
}
ENDINGS = [
    "everything_open",
    "finalised_first",
    "early_exit",
    "exit_zero_inside_with",
    "one_closes",
    "request_of_an_exiting_rank",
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
