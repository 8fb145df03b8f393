"""A failed save leaves the old file whole, and a load gives no mixture. The scenarios are in jobs/checkpoints.py."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, job_environment, launcher, run_job


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((8, 64)))
    return tmp_path / "a.npy"


def run(ranks, scenario, path):
    return run_job(ranks, "tests/jobs/checkpoints.py", scenario, path)


def run_with_a_mount(scenario, path, mount):
    """On two ranks, for the second of which `mount` covers the file's folder. Returns the output."""
    private = ["unshare", "--mount", "sh", "-c"]
    mount = shlex.join(["mount", *map(str, mount), str(path.parent)])
    if subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("this mount is not permitted here")
    rank = [sys.executable, "tests/jobs/checkpoints.py", scenario, str(path)]
    command = [launcher(), "-n", "1", *rank, ":", "-n", "1", *private, f"{mount} && exec {shlex.join(rank)}"]
    job = subprocess.run(
        command, cwd=ROOT, env=job_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("value", "outcome"), [(1, "found: [1.]"), (2, "is not the same on all ranks")])
def test_a_load_from_each_node_s_own_folder(path, tmp_path_factory, value, outcome):
    other, copy = tmp_path_factory.mktemp("node"), np.load(path)
    copy[0, 0] = value  # in the block of the rank that has the other file
    np.save(other / path.name, copy)
    assert run_with_a_mount("loaded", path, ["--bind", other]).count(outcome) == 2


@pytest.mark.sampled(1)
@pytest.mark.parametrize("folder", ["separate", "overlay"])
def test_a_save_to_a_folder_that_is_not_shared(path, tmp_path_factory, folder):
    """Through an overlay, a rank sees the others' files, but they never see what it writes."""
    upper, work = tmp_path_factory.mktemp("upper"), tmp_path_factory.mktemp("work")
    overlay = ["-t", "overlay", "-o", f"lowerdir={path.parent},upperdir={upper},workdir={work}", "overlay"]
    output = run_with_a_mount("refused", path, overlay if folder == "overlay" else ["--bind", upper])
    assert (np.load(path) == 1).all()
    assert output.count("All ranks must share the folder") == 2
    assert os.listdir(path.parent) == [path.name]


def test_a_killed_rank_and_the_restart(path):
    status, output = run(2, "killed", path)
    assert status, output
    assert (np.load(path) == 1).all()
    assert len(os.listdir(path.parent)) == 2
    status, output = run(3, "restarted", path)
    assert not status, output
    assert (np.load(path) == 3).all()
    assert os.listdir(path.parent) == [path.name]


def test_ctrl_c_on_one_rank(path):
    status, output = run(2, "interrupted", path)
    assert status
    assert "KeyboardInterrupt" in output
    assert (np.load(path) == 1).all()
    assert os.listdir(path.parent) == [path.name]


def test_a_stuck_file_system_ends_the_job(path):
    status, output = run(1, "stuck", path)
    assert status
    assert "stuck in the file system: save" in output
    assert (np.load(path) == 1).all()


@pytest.mark.slow
def test_ctrl_c_on_every_line(path):
    status, output = run(1, "interrupted_on_every_line", path)
    assert not status, output
