"""The plugins of fluidfft: under its own tests, beside NumPy, in runs of fluidsim, and in the benchmark."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from support import run_job

JOB = Path(__file__).with_name("fluid_job.py")
RUNS = {1: ["ns2d-odd", "ns3d-odd"], 2: ["ns2d-even", "ns3d-even"], 3: ["ns2d-odd", "ns3d-odd"], 4: ["ns3d-thin"]}
"""For each number of ranks. Three have uneven slabs, and four have pencils."""
CHECKS = ["own_tests", "shapes", "refusals"]

BENCH = "fluidsim", "--shapes", "8x4x12", "--budget", "0.01", "--samples", "2"
MAIN = "\nfrom shmem.bench.__main__ import main; main()"
NO_FORWARD_TRANSFORM = """
from shmem.bench import fluidsim

def simulation(*arguments, original=fluidsim._simulation):
    made = original(*arguments)
    made.oper.fft_as_arg = lambda field, spectrum: spectrum.fill(0)
    return made

fluidsim._simulation = simulation
"""


def settings(folder):
    """fluiddyn would otherwise write to the home folder."""
    return {"FLUIDSIM_PATH": folder, "FLUIDDYN_PATH_SCRATCH": folder, "FLUIDDYN_PATH_WARNING": folder}


@pytest.fixture(scope="module")
def job_on(tmp_path_factory):
    """Gives the folder, status and output of the job on so many ranks. Imports are slow, so all parts share a job."""
    pytest.importorskip("fluidsim")

    @functools.cache
    def job(ranks):
        folder = tmp_path_factory.mktemp("fluid")
        parts = [*CHECKS, *RUNS[ranks], *(["sequential"] if ranks == 1 else [])]
        # The plugins take the host, whatever the environment asks for.
        return folder, *run_job(ranks, JOB, folder, *parts, limit=300, SHMEM_BACKEND="hip", **settings(folder))

    return job


def folder_of(job, part):
    folder, status, output = job
    assert status == 0 and (folder / f"{part}.passed").exists(), output
    return folder


@pytest.mark.parametrize("part", CHECKS)
@pytest.mark.parametrize("ranks", RUNS)
def test_the_fluidfft_plugins(job_on, ranks, part):
    folder, status, output = job_on(ranks)
    assert status == 0 and (folder / f"{part}.passed").exists(), output
    assert "shmem:" not in output  # as a complaint at exit would begin


def saved_arrays(folder):
    """The floats that a run has saved: its states, spectra and budgets."""
    h5py = pytest.importorskip("h5py")
    arrays = {}

    def add(path, name, node):
        if isinstance(node, h5py.Dataset) and node.dtype == np.float64:
            arrays[f"{path.name}/{name}"] = node[...]

    for path in [*folder.glob("*.h5"), *folder.glob("*.nc")]:
        with h5py.File(path) as file:
            file.visititems(functools.partial(add, path))
    return arrays


@pytest.mark.parametrize(("ranks", "run"), [(ranks, run) for ranks, runs in RUNS.items() for run in runs])
def test_a_restarted_fluidsim_run_saves_what_the_sequential_one_does(job_on, ranks, run):
    expected = saved_arrays(folder_of(job_on(1), "sequential") / "with_pyfftw" / run)
    found = saved_arrays(folder_of(job_on(ranks), run) / "mpi_with_shmem" / run)
    assert found.keys() == expected.keys()
    assert all(any(name.startswith(kind) for name in found) for kind in ("state_phys", "spectra", "spect_energy_budg"))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-9, atol=1e-11, err_msg=name, strict=True)


def bench(ranks, folder, prelude=""):
    path = folder / "run.json"
    status, output = run_job(ranks, "-c", prelude + MAIN, *BENCH, "--json", path, **settings(folder))
    assert path.exists(), output
    return status, output, json.loads(path.read_text())["rows"]


def test_the_fluidsim_benchmark_checks_each_plugin_or_says_that_it_is_missing(tmp_path):
    pytest.importorskip("fluidsim")
    status, output, (ours, *peers) = bench(2, tmp_path)
    assert (status, ours["contender"], ours["wrong"]) == (0, "shmem", 0), output
    assert 0 < ours["figures"]["share_of_transforms"] < 1
    assert len(peers) == 4
    for peer in peers:
        assert peer["skipped"].startswith("not installed") or f"times_{peer['contender']}" in ours["figures"]


def test_a_wrong_step_fails_the_fluidsim_benchmark(tmp_path):
    pytest.importorskip("fluidsim")
    status, output, _ = bench(None, tmp_path, NO_FORWARD_TRANSFORM)
    assert status != 0 and "wrong results from shmem" in output


def test_the_benchmark_says_that_fluidsim_is_missing(tmp_path):
    status, output, (row,) = bench(None, tmp_path, "import sys; sys.modules['fluidsim'] = None")
    assert (status, row["skipped"]) == (0, "not installed: fluidsim"), output
