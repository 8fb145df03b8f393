import json
import os

import pytest
from support import run_job


def test_the_files_suite_checks_every_contender_and_leaves_nothing(tmp_path):
    options = "--shapes", "9x8x7:float32", "--budget", "0.02", "--samples", "1", "--json", "rows.json"
    status, output = run_job(2, "-m", "shmem.bench", "files", *options, cwd=tmp_path)
    assert status == 0, output
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert len(rows) == 18  # three grids, two directions and three contenders
    assert all(row["seconds"] and not row["wrong"] for row in rows)
    assert os.listdir(tmp_path) == ["rows.json"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_halo_and_particle_suites_check_every_contender(tmp_path, ranks):
    options = "--shapes", "9x8x7:float32", "--particles", "999", "--budget", "0.02", "--samples", "1"
    options += "halo", "migrate", "particles", "--only", "mpi,by-hand"
    status, output = run_job(ranks, "-m", "shmem.bench", *options, "--json", tmp_path / "rows.json")
    assert status == 0, output
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    peers = {"pack, Isend, unpack", "argsort, Alltoallv for each array", "take, Alltoallv twice, scatter"}
    assert {"shmem", "shmem, one tuple", *peers} <= {row["contender"] for row in rows}
    assert sum(row["suite"] == "particles" for row in rows) == 14  # seven cases, each with its peer
    assert all((row["seconds"] or "not GPU-aware" in row["skipped"]) and not row["wrong"] for row in rows)
