"""Runs the suite in the present environment, once per configuration, and prints one summary.

Arguments that are not listed here go to pytest, such as `-x`, `-k alltoallv` or `tests/team/test_fft.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import support  # noqa: E402

PLAIN = {"plain": [], "plain:jobs": ["jobs"], "plain:others": ["not jobs"]}  # the markers of runs without mpirun
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")
COMMANDS = "shmem/bench/*,shmem/check/*,shmem/info/*,shmem/demo.py"  # run only in child jobs
NO_TESTS = 5  # pytest's exit status
OUTCOMES = {"passed": "passed", "failed": "failed", "error": "failed", "skipped": "skipped", "xfailed": "skipped"}


@dataclass(eq=False)
class Run:
    """One pytest job. Its output goes to a file, which a stray child cannot hold open against us as it can a pipe."""

    name: str
    command: list[str]
    log: Path
    variables: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    problem: str = ""
    seconds: float = 0.0
    shown: int = 0

    def start(self) -> None:
        self.started = time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=ROOT,
                env=support.job_environment(PYTHONUNBUFFERED=1, **self.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def has_ended(self, limit: float) -> bool:
        self.seconds = time.monotonic() - self.started
        if self.process.poll() is None:
            if self.seconds < limit:
                return False
            self.stop()
            self.problem = f"stopped after {limit:g} s"
        self._judge()
        return True

    def stop(self) -> None:
        self.process.terminate()  # mpirun passes it on to the ranks
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def show(self) -> None:
        """Prints the output that has not been printed yet."""
        with self.log.open("rb") as log:
            log.seek(self.shown)
            output = log.read()
        if output and not self.shown:
            print(f"\n==> {self.name}: {shlex.join(self.command)}", flush=True)
        self.shown += len(output)
        sys.stdout.buffer.write(output.replace(b"\0", b""))  # Open MPI's version has one, and grep then sees no text
        sys.stdout.flush()

    def _judge(self) -> None:
        """A job that crashed, hung or never reported counts as one failure."""
        closing = re.findall(r"^[= ]*(\d+ [a-z].*|no tests ran) in [\d.]+s", self.log.read_text(errors="replace"), re.M)
        for count, outcome in re.findall(rf"(\d+) ({'|'.join(OUTCOMES)})", closing[-1] if closing else ""):
            self.counts[OUTCOMES[outcome]] += int(count)
        status = self.process.returncode
        if not self.counts["failed"] and (self.problem or not closing or status not in (0, NO_TESTS)):
            self.counts["failed"] = 1
            self.problem = self.problem or f"exit status {status}" + ", no report" * (not closing)


def plan(options: argparse.Namespace, pytest_arguments: list[str]) -> list[Run]:
    pytest = [sys.executable, "-m", "pytest", "-q", "--color=no", *pytest_arguments]
    runs = []
    for name in options.ranks:
        command, variables, markers = pytest, {}, [f"({options.m})"] if options.m else []
        if name in PLAIN:
            markers += PLAIN[name]
        else:
            size, _, route = name.partition(":")
            nodes, _, per_node = size.rpartition("x")
            ranks = int(per_node) * int(nodes or 1)
            launch = [*options.launcher, "-n", str(ranks)]
            # Between pretend nodes only `auto` differs from one node.
            routes = "auto" if nodes else options.routes or route
            command = [*launch, *pytest, "--with-mpi", *([f"--routes={routes}"] if routes else [])]
            variables = {"SHMEM_PRETEND_NODES": nodes} if nodes else {}
        if markers:
            command = [*command, "-m", " and ".join(markers)]
        runs.append(Run(name, command, options.logs / f"{name.replace(':', '-')}.log", variables))
    return runs


def execute(runs: list[Run], jobs: int, limit: float) -> None:
    """The output comes in the order of the runs, so a run's is held back until those before it have ended."""
    waiting, running, unshown = list(runs), [], list(runs)
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                waiting[0].start()
                running.append(waiting.pop(0))
            time.sleep(0.2)
            running = [run for run in running if not run.has_ended(limit)]
            while unshown and unshown[0] not in waiting:
                unshown[0].show()
                if unshown[0] in running:
                    break
                del unshown[0]
    finally:
        for run in running:
            run.stop()


@contextlib.contextmanager
def measuring_coverage(folder: Path) -> Iterator[None]:
    """Each pytest that starts in the block writes a file as it exits. tests/conftest.py decides for its children."""
    settings = {"COVERAGE_RCFILE": str(ROOT / "pyproject.toml"), "COVERAGE_FILE": str(folder.resolve() / ".coverage")}
    os.environ.update(settings)

    def coverage(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "coverage", *arguments], cwd=ROOT, check=True)

    coverage("erase")
    os.environ["COVERAGE_PROCESS_START"] = settings["COVERAGE_RCFILE"]
    yield
    del os.environ["COVERAGE_PROCESS_START"]
    print("\n==> Branch coverage", flush=True)
    coverage("combine", "--quiet")
    coverage("report", *([] if os.environ.get("SUITE_THOROUGH") else [f"--omit={COMMANDS}"]))


def summarise(runs: list[Run]) -> bool:
    """Whether the suite passed."""
    total = sum((run.counts for run in runs), Counter())
    print(f"\n{'ranks':14}{'passed':>8}{'failed':>8}{'skipped':>8}{'seconds':>8}")
    for run in runs:
        counts = "".join(f"{run.counts[outcome]:8}" for outcome in ("passed", "failed", "skipped"))
        remark = f"  {run.problem or 'failed'}: see {run.log}" if run.counts["failed"] else ""
        print(f"{run.name:14}{counts}{run.seconds:8.0f}{remark}")
    if not total["passed"] + total["failed"]:
        print("No test ran.")
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return total["passed"] > 0 and not total["failed"]


def configurations(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in PLAIN and not re.fullmatch(r"[1-9]\d*(x[1-9]\d*|:[a-z]+)?", name):
            raise argparse.ArgumentTypeError(f"{name!r} is not {', '.join(PLAIN)}, RANKS, RANKS:ROUTE or NODESxRANKS")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--ranks",
        type=configurations,
        default="plain:others,plain:jobs,2x2,3:auto,2:staged,1:auto",
        help="the configurations: `plain` is pytest without mpirun, and plain:jobs and plain:others its halves; N is "
        "the team tests on N ranks, N:mpi those on one route, 2x3 those on 2 pretend nodes of 3 ranks (%(default)s)",
    )
    parser.add_argument("--routes", help="transports of the team tests on one node, such as auto,staged")
    parser.add_argument("-m", metavar="MARKERS", default="not slow and not large", help="as in pytest (%(default)s)")
    jobs = 1 if any(map(os.path.exists, GPU_DRIVERS)) else 2  # some tests need the GPU to themselves
    parser.add_argument("-j", "--jobs", type=int, default=jobs, help="configurations that run at once (%(default)s)")
    parser.add_argument("--limit", type=float, default=1800, help="seconds for each configuration (%(default)s)")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "test-logs", help="folder for the output")
    parser.add_argument("--coverage", action="store_true", help="print the branch coverage of all ranks")
    parser.add_argument(
        "--launcher",
        type=shlex.split,
        default=support.launcher(),
        help="the command, with its flags, that starts the team tests (%(default)s)",
    )
    options, pytest_arguments = parser.parse_known_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not options.launcher and set(options.ranks) - PLAIN.keys():
        parser.error("there is no mpirun on PATH. Load your site's MPI, `pip install mpich`, or pass --launcher")
    if options.jobs > 1:
        # Open MPI would pin every job to the same first cores.
        for variable in ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"):
            os.environ.setdefault(variable, "none")

    # The tests start hundreds of Pythons, and none should compile the sources anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the jobs are stopped
    options.logs.mkdir(parents=True, exist_ok=True)
    runs = plan(options, pytest_arguments)
    with measuring_coverage(options.logs) if options.coverage else contextlib.nullcontext():
        execute(runs, options.jobs, options.limit)
    sys.exit(0 if summarise(runs) else 1)


if __name__ == "__main__":
    main()
