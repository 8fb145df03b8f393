"""The scale suite: what one rank of a very large job costs, simulated against a stub of MPI.

It shows shmem's own work on the host, and nothing of the network's or of MPI's. Each job size has a process of its own.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys

from shmem.bench.report import Row
from shmem.bench.run import Run

SIZES = (64, 4096, 32768)
_NOTE = (
    "Simulated: one rank's processor time on the host backend, 8 ranks to a node. No data moves, so none is checked.\n"
    "After the heap segment every peer is reached by messages. Peak memory is Python's and NumPy's."
)


def simulate(ranks: int) -> list[Row]:
    """Play the last of that many ranks, a power of two from 16, and return a row for each case."""
    command = [sys.executable, "-m", "shmem.bench._simulation", str(ranks)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    rows = []
    for result in map(json.loads, lines):
        row = Row("scale", result["case"], f"simulated, {ranks} ranks", 0, calls=1, figures=result["figures"])
        row.samples, row.seconds = result["samples"], statistics.median(result["samples"])
        rows.append(row)
    return rows


def suite(run: Run) -> None:
    """Rank 0 simulates, and the others wait."""
    if run.rank == 0:
        rows = [row for case in zip(*map(simulate, SIZES), strict=True) for row in case]
        rows[-1].note = _NOTE
        for row in rows:
            run.report.add(row)
    run.world.barrier()
