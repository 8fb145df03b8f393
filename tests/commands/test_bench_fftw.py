"""FFTW-MPI as a peer of python -m shmem.bench, on tiny cases. The tests of its results need it to be installed."""

import json
import shutil
import subprocess
import types
from unittest import mock

import pytest
from support import run_job

from shmem.bench import timing

SHAPES = "8,7x6x5:float32,2x9x4:float64,9x2:float64,2x2:complex128,16x12:float32"
"""On three ranks, some have empty blocks of the field, of the spectrum or of both."""
MAIN = "\nfrom shmem.bench.__main__ import main; main()"

ABSENT_ON_ONE_RANK = """
import ctypes
from mpi4py import MPI

class Loader(ctypes.CDLL):
    def __init__(self, name, *arguments, **options):
        if "libfftw3" in str(name) and MPI.COMM_WORLD.rank == 0:
            raise OSError(f"{name}: cannot open shared object file: No such file or directory")
        super().__init__(name, *arguments, **options)

ctypes.CDLL = Loader
"""

# As mpi4py-fft does when it plans.
THREADS_BETWEEN_THE_SUITES = """
from shmem.bench import fft, peer_fftw

def suite(run, original=fft.suite):
    peer_fftw._open("libfftw3f_threads.so.3").fftwf_plan_with_nthreads(1)
    original(run)

fft.suite = suite
"""

# FFTW is asked for the wrong thing in one direction. With the signs exchanged, the round trip is still right.
MISTAKES = {
    "spectrum": "from shmem.bench import peer_fftw; peer_fftw._FORWARD, peer_fftw._BACKWARD = 1, -1",
    "way back": "from shmem.bench import peer_fftw; peer_fftw._TRANSPOSED_IN = 0",
}


def bench(ranks, folder, *arguments, prelude="", **variables):
    """The exit status, the output, and the rows of shmem and of FFTW."""
    path = folder / "run.json"
    options = "--only", "fftw", "--budget", "0.002", "--samples", "2", "--json", path
    status, output = run_job(ranks, "-c", prelude + MAIN, *options, *arguments, SHMEM_BACKEND="host", **variables)
    assert path.exists(), output
    rows = json.loads(path.read_text())["rows"]
    assert [row["contender"] for row in rows] == ["shmem", "FFTW-MPI"] * (len(rows) // 2)
    return status, output, rows[::2], rows[1::2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A run on three ranks, and the folder that has its wisdom."""
    folder = tmp_path_factory.mktemp("fftw")
    *_, (probe,) = bench(None, folder, "round-trip", "--shapes", "4")
    if "not installed" in probe["skipped"] or "built for" in probe["skipped"]:
        pytest.skip(f"FFTW-MPI: {probe['skipped']}")
    return folder, bench(3, folder, "round-trip", "fft", "--shapes", SHAPES, "--wisdom", folder)


def test_fftw_is_right_and_shmems_time_is_given_as_a_multiple_of_its(installed):
    _, (status, output, ours, theirs) = installed
    assert status == 0, output
    assert [(row["skipped"], row["wrong"]) for row in theirs] == [("", 0)] * 12
    for mine, peer in zip(ours, theirs, strict=True):
        ratio = mine["seconds"] / peer["seconds"]
        assert mine["figures"]["times_FFTW"] == pytest.approx(ratio)
        assert f"times FFTW {ratio:.2f}" in output
        assert mine["figures"]["planning_seconds"] > 0 and peer["figures"]["planning_seconds"] > 0
        assert "in place" in peer["note"] and "out of place" in peer["note"]


def test_wisdom_is_read_and_added_to(installed):
    folder, _ = installed
    assert (folder / "fftwf-3-ranks.wisdom").exists()
    path = folder / "fftw-3-ranks.wisdom"
    before = set(path.read_text().splitlines())
    status, output, _, (peer,) = bench(3, folder, "round-trip", "--shapes", "10:float64", "--wisdom", folder)
    assert (status, peer["skipped"]) == (0, ""), output
    assert before < set(path.read_text().splitlines())


def test_a_long_sample_of_unscaled_round_trips_does_not_overflow(installed, tmp_path):
    status, output, _, (peer,) = bench(None, tmp_path, "round-trip", "--shapes", "8:float32", "--budget", "0.1")
    assert (status, peer["skipped"], peer["wrong"]) == (0, "", 0), output


def test_fftw_still_plans_after_another_library_has_asked_it_for_threads(installed, tmp_path):
    arguments = "round-trip", "fft", "--shapes", "8"
    status, output, _, theirs = bench(2, tmp_path, *arguments, prelude=THREADS_BETWEEN_THE_SUITES)
    assert (status, [row["skipped"] for row in theirs]) == (0, ["", ""]), output


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_result_of_fftw_fails_the_run(installed, tmp_path, mistake):
    status, output, (mine,), (peer,) = bench(2, tmp_path, "round-trip", "--shapes", "8", prelude=MISTAKES[mistake])
    assert status != 0 and "wrong results from FFTW-MPI" in output
    assert peer["wrong"] and not mine["wrong"]


def test_fftw_is_skipped_on_all_ranks_if_one_lacks_it(tmp_path):
    status, output, (mine,), (peer,) = bench(2, tmp_path, "round-trip", "--shapes", "8", prelude=ABSENT_ON_ONE_RANK)
    assert status == 0, output
    assert peer["skipped"].startswith("not installed: libfftw3f_mpi.so.3")
    assert mine["seconds"] and "times_FFTW" not in mine["figures"]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_an_fftw_for_another_mpi_is_refused_before_any_call(tmp_path):
    """The stub has no function of FFTW's. Like a real build for Open MPI, that one refers to Open MPI's objects."""
    _, vendor = run_job(None, "-c", "from mpi4py import MPI; print(MPI.get_vendor())")
    source = "" if "Open MPI" in vendor else "extern int ompi_mpi_comm_null; int* null = &ompi_mpi_comm_null;"
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libfftw3f_mpi.so.3"]
    subprocess.run(command, input=source, text=True, check=True)
    status, output, _, (peer,) = bench(2, tmp_path, "round-trip", "--shapes", "8", LD_LIBRARY_PATH=tmp_path)
    assert status == 0, output
    assert "was built for" in peer["skipped"] and "another MPI" in peer["skipped"]


def test_a_sample_restores_the_data_as_often_as_a_contender_needs():
    events = []
    contender = timing.Contender(lambda: events.append("c"), lambda: events.append("P"), lambda: 0, most_calls=3)
    comm = types.SimpleNamespace(Barrier=lambda: None, allreduce=lambda seconds, operation: 7.0)
    world = types.SimpleNamespace(comm=comm, device=types.SimpleNamespace(synchronize=lambda: None))
    with mock.patch.object(timing, "system"):  # which would start MPI in this process
        assert timing.sample(world, contender, 7) == 3
    assert "".join(events) == "PcccPcccPc" and contender.calls_made == 1
