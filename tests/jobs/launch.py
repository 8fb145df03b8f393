"""The tests' side of the scripts in this folder: starting them, and reading what they report."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from support import ROOT, finish_job, job_environment, launcher

ROUTES = ["auto", "mpi", "staged", "two-nodes"]
ON_STANDIN = [sys.executable, ROOT / "tests" / "standin", "hip"]
COMPLAINTS = ["Traceback", "Exception ignored", "shmem:", "leaked", "not matched"]  # Python's, ours and MPI's


def script_environment():
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))  # for `support`
    return job_environment(PYTHONPATH=path)


class Job:
    def __init__(self, ranks, script, *arguments, limit=300, wrapper=(), slow=False):
        """`wrapper` is a command that runs the launcher. `slow` marks the tests whose `job` parameter this is."""
        self.ranks, self.script, self.arguments, self.limit, self.wrapper = ranks, script, arguments, limit, wrapper
        self.slow = slow

    def __str__(self):
        return "-".join(self.arguments)

    def run(self, environment=None):
        environment = environment or script_environment()
        ranks = [launcher(), "-n", str(self.ranks), sys.executable, Path(__file__).with_name(self.script)]
        command = [*self.wrapper, *ranks, *self.arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)
        return Outcome(*finish_job(process, self.limit), time.monotonic())


class Outcome(NamedTuple):
    status: int
    output: str
    ended: float

    def said(self, word):
        """What follows the word in each of the lines that the ranks wrote with `harness.say`."""
        found = [line.partition(f"[{word}] ") for line in self.output.splitlines()]
        return [text for _, marker, text in found if marker]

    def skip_if_unavailable(self, scenario=""):
        for text in self.said("unavailable") + self.said(f"skipped {scenario}"):
            pytest.skip(text)

    def assert_passed(self, scenario):
        self.skip_if_unavailable(scenario)
        assert scenario in self.said("passed"), self.output

    def assert_clean_exit(self):
        self.skip_if_unavailable()
        assert self.status == 0, self.output
        assert not any(word in self.output for word in COMPLAINTS), self.output


@contextlib.contextmanager
def side_by_side(request, width):
    """Runs the `job` parameters of this module's selected tests, each once. Yields `job -> Outcome`.

    SUITE_JOBS overrides `width`, the number that run at a time, unless the jobs must run alone.
    """
    tests = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    jobs = dict.fromkeys(test.callspec.params["job"] for test in tests if "job" in test.callspec.params)
    width = 1 if width == 1 else int(os.environ.get("SUITE_JOBS", width))
    environment = script_environment()  # not in the threads: pytest changes os.environ at each test
    with concurrent.futures.ThreadPoolExecutor(width) as pool:
        futures = {job: pool.submit(job.run, environment) for job in jobs}
        yield lambda job: futures[job].result()
        pool.shutdown(cancel_futures=True)


def each_scenario(jobs):
    """Parametrizes a test by `job` and `name`, for jobs whose arguments are a route and then scenarios."""
    cases = [pytest.param(job, name, id=f"{job.arguments[0]}-{name}") for job in jobs for name in job.arguments[1:]]
    return pytest.mark.parametrize(("job", "name"), cases)
