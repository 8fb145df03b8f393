"""The solver suite of python -m shmem.bench, on tiny cases."""

import json

import pytest
from support import run_job

from shmem.bench import options

QUICK = ["--shapes", "10x9x8:float64", "--budget", "0.002", "--samples", "1"]

# Each fused call runs as usual, and then one element of its last array goes wrong.
SPOILED = """
import shmem
from shmem.bench.__main__ import main

fuse = shmem.fft.Plan.fuse

def spoiled(plan, function):
    fused = fuse(plan, function)
    def call(*arguments):
        result = fused(*arguments)
        [a for a in arguments if hasattr(a, "shape")][-1].reshape(-1)[:1] += 1e-9
        return result
    call.report = fused.report
    return call

shmem.fft.Plan.fuse = spoiled
main()
"""


def test_the_solver_suite_checks_every_contender(tmp_path):
    status, output = run_job(2, "-m", "shmem.bench", "solver", *QUICK, "--json", tmp_path / "rows.json")
    assert status == 0, output
    rows = [row for row in json.loads((tmp_path / "rows.json").read_text())["rows"] if "mpi4py" not in row["contender"]]
    assert all(row["seconds"] and not row["wrong"] for row in rows), output
    fused = [row for row in rows if row["contender"] == "shmem, fused"]
    assert len(fused) == len(options.CASES["solver"])
    figures = next(row["figures"] for row in fused if row["case"].startswith("Navier-Stokes"))
    assert figures["peak_spectra"] >= 6 + figures["workspace_spectra"] and figures["times_transforms"] > 0


@pytest.mark.slow
def test_a_small_error_fails_each_case_of_the_solver_suite(tmp_path):
    alone = "--without", "transforms,limit,mpi4py-fft"
    status, output = run_job(None, "-c", SPOILED, "solver", *QUICK, *alone, "--json", tmp_path / "rows.json")
    assert status != 0 and "wrong results from shmem, fused" in output, output
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert len(rows) == len(options.CASES["solver"]) and all(row["wrong"] for row in rows), output
