"""The suite of python -m shmem.bench that calls from JAX and PyTorch, on a tiny case."""

import json

import pytest
from support import run_job


def test_the_jax_and_torch_contenders_are_timed_and_right(tmp_path):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    quick = "--shapes", "10x9:float64", "--budget", "0.002", "--samples", "1"
    status, output = run_job(None, "-m", "shmem.bench", "frameworks", *quick, "--json", tmp_path / "rows.json")
    assert status == 0, output
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert len(rows) == 6 and all(row["seconds"] and not row["wrong"] for row in rows), output
