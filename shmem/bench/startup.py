"""The start-up suite: the time and memory of `shmem.init`. Run it on several numbers of ranks."""

from __future__ import annotations

import statistics
import time

import numpy as np

import shmem
from shmem import system
from shmem.bench import collectives, data
from shmem.bench.report import Row
from shmem.bench.run import Run

_MOST_SAMPLES = 3


def _count_wrong(run: Run, team: shmem.Team) -> int:
    """Check a new world with an all-to-all."""
    case = collectives.alltoall(run, 16)
    dst, src = case.symmetric(team)
    dst.fill(np.nan)
    team.alltoall(dst, src)
    return int(run.comm.allreduce(data.count_wrong(run.xp, dst, case.expected)))


def _row(run: Run, name: str, samples: list[float], wrong: int, figures: dict[str, float]) -> Row:
    slowest = [run.comm.allreduce(seconds, system.MPI.MAX) for seconds in samples]
    median = statistics.median(slowest)
    return Row("startup", f"{run.size} ranks", name, 0, median, samples=slowest, calls=1, wrong=wrong, figures=figures)


def suite(run: Run) -> None:
    """The first `init` also loads the GPU's runtime and CuPy. A later one shows what a world itself costs."""
    seconds, nbytes = run.first_init
    figures = {"host_bytes": run.comm.allreduce(nbytes) / run.size}
    run.report.add(_row(run, "first init", [seconds], _count_wrong(run, run.world), figures))
    samples: list[float] = []
    wrong = 0
    for _ in range(min(run.options.samples, _MOST_SAMPLES)):
        before = run.memory_used()
        start = time.perf_counter()
        with shmem.init(backend=run.device.backend) as team:
            samples.append(time.perf_counter() - start)
            if len(samples) == 1:  # later ones reuse what this one frees
                figures = run.memory_since(before)
            wrong = max(wrong, _count_wrong(run, team))
    run.report.add(_row(run, "later init", samples, wrong, figures))
