"""The channel example and the spectral benchmark, run as a user runs them."""

import json
import re

from support import ROOT, run_job


def test_channel_finds_the_exact_solution_between_both_kinds_of_wall():
    status, output = run_job(3, ROOT / "examples" / "channel.py", SHMEM_PRETEND_NODES=2)
    assert status == 0, output
    errors = [float(text) for text in re.findall(r"error (\S+)", output)]
    assert len(errors) == 2 and all(error < 1e-13 for error in errors), output


def test_the_spectral_suite_checks_every_contender(tmp_path):
    options = "--shapes", "10x9x8:float64,6x7", "--budget", 0.002, "--samples", 1, "--json", tmp_path / "run.json"
    status, output = run_job(2, "-m", "shmem.bench", "spectral", *options)
    assert status == 0, output
    rows = [row for row in json.loads((tmp_path / "run.json").read_text())["rows"] if row["contender"] != "mpi4py-fft"]
    # Only the shape in double precision has a case for `wire`.
    assert len({row["case"] for row in rows if not row["case"].endswith("forward")}) == 7 + 6
    assert sum("times_padded" in row["figures"] for row in rows if row["contender"] == "shmem") == 2
    rows = [row for row in rows if not row["skipped"] or "one process" not in row["contender"]]
    assert len(rows) >= 11 and all(row["seconds"] > 0 and row["wrong"] == 0 for row in rows)
