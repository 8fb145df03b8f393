"""python -m shmem.bench, on tiny cases. Nothing here depends on how long a call takes."""

import json
import statistics

import pytest
from support import run_job

from shmem.bench import options

# The suites for halos, files and the like are tested beside what they measure.
SUITES = ["alltoall", "collectives", "one-sided", "transpose", "fft", "overlap", "scaling", "startup"]
QUICK = ["--budget", "0.002", "--samples", "2"]

# Each call runs as usual, and then one element on the last rank goes wrong.
SPOILED = """
import sys
import shmem
from shmem.bench.__main__ import main

def spoil(owner, name, position):
    original = getattr(owner, name)
    def call(*arguments):
        original(*arguments)
        if shmem._comm.mpi.MPI.COMM_WORLD.rank == 1:
            arguments[position].reshape(-1)[-1:] += 1
    setattr(owner, name, call)

spoil(shmem.Team, "alltoall", 1)
spoil(shmem.Team, "allreduce", 1)
for name in ("broadcast", "allgather", "reduce_scatter", "alltoallv"):
    spoil(shmem.Team, name, 1)
shmem.Team.barrier = lambda team: None
spoil(shmem.Transpose, "__call__", 1)
spoil(shmem.fft.Plan, "forward", 2)
shmem.Team.put = lambda *arguments: None
shmem.Team.fetch_add = lambda *arguments: 0
ialltoall = shmem.Team.ialltoall
shmem.Team.ialltoall = lambda team, dst, src: ialltoall(team, dst, src[::-1])
main(sys.argv[1:])
"""


def bench(ranks, path, *arguments, program=("-m", "shmem.bench"), **variables):
    status, output = run_job(ranks, *program, *arguments, *QUICK, "--json", path, limit=300, **variables)
    assert path.exists(), output
    return status, output, json.loads(path.read_text())


def measured(saved, suite):
    return [row for row in saved["rows"] if row["suite"] == suite and not row["skipped"]]


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "all.json"
    cases = ["--sizes", "8,1K", "--shapes", "8,7x6x5:float32", "--with", "plain"]
    status, output, saved = bench(2, path, *SUITES, *cases)
    assert status == 0, output
    return path, output, saved


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_is_measured_checked_and_saved(everything, suite):
    _, output, saved = everything
    rows = measured(saved, suite)
    assert rows
    for row in rows:
        assert f"{suite}: {row['case']}" in output
        assert row["wrong"] == 0
        assert row["calls"] >= 1
        assert row["seconds"] == statistics.median(row["samples"]) > 0
        if suite != "startup":
            first = next(other for other in rows if other["case"] == row["case"])
            assert row["ratio"] == pytest.approx(row["seconds"] / first["seconds"])


def test_peers_and_figures_are_there(everything):
    _, _, saved = everything
    assert saved["setting"]["ranks"] == 2
    names = {row["contender"] for row in saved["rows"] if row["suite"] == "alltoall"}
    assert names >= {"shmem", "shmem, mpi route", "shmem, plain arrays", "MPI Alltoall", "copy limit"}
    assert not any("NVSHMEM" in name for name in names)
    assert any("forward and back" in row["note"] for row in measured(saved, "fft"))
    assert "hidden_fraction" in measured(saved, "overlap")[0]["figures"]
    small, large = measured(saved, "scaling")[:2]
    assert large["nbytes"] == 10 * small["nbytes"]
    assert large["figures"]["time_growth"] == pytest.approx(large["seconds"] / small["seconds"])


def test_each_collective_stands_beside_mpis_bare_call(everything):
    _, _, saved = everything
    rows = {(row["case"], row["contender"]): row for row in saved["rows"] if row["suite"] == "collectives"}
    peers = ["Barrier", "Alltoall", "Allreduce", "Bcast", "Allgather", "Reduce_scatter_block", "Alltoallv"]
    for operation, peer in zip(options.OPERATIONS, peers, strict=True):
        case = operation if operation == "barrier" else f"{operation}, 1 KiB"
        for name in [peer, "Allreduce"] if operation == "broadcast" else [peer]:
            for ours in (rows[case, "shmem"], rows[case, "shmem, mpi route"]):
                if seconds := rows[case, f"MPI {name}"]["seconds"]:  # none on a GPU that this MPI cannot reach
                    assert ours["figures"][f"times_{name}"] == pytest.approx(ours["seconds"] / seconds)


def test_saved_results_print_and_plot(everything, tmp_path):
    pytest.importorskip("matplotlib")
    path, output, _ = everything
    status, again = run_job(None, "-m", "shmem.bench", "--load", path, "--plot", tmp_path / "plot.png")
    assert status == 0, again
    assert {line for line in output.splitlines() if "  ok" in line} <= set(again.splitlines())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "ranks", [None, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
def test_the_mpi_recipe_on_even_and_uneven_slabs_and_pencils(ranks, tmp_path):
    shapes = "12:pencils,9x7x11:float64:pencils,9x7x5"
    status, output, saved = bench(ranks, tmp_path / "r.json", "transpose", "fft", "--shapes", shapes, "--only", "mpi")
    assert status == 0, output
    recipes = [row for row in saved["rows"] if "pack" in row["contender"]]
    assert [(row["skipped"], row["wrong"]) for row in recipes] == [("", 0)] * 6
    assert sum("2x2 pencils" in row["case"] for row in recipes) == (4 if ranks == 4 else 0)


def test_a_wrong_result_fails_the_run(tmp_path):
    arguments = [*SUITES, "--sizes", "64", "--shapes", "8", "--only", "mpi"]
    status, output, saved = bench(2, tmp_path / "wrong.json", *arguments, program=("-c", SPOILED))
    assert status != 0
    assert "wrong results from shmem in alltoall, 64 B per peer" in output
    for suite in SUITES:
        for row in measured(saved, suite):
            ours = row["contender"].startswith(("shmem", "ialltoall")) or suite == "startup"
            assert bool(row["wrong"]) == ours, row
    assert measured(saved, "alltoall")[0]["wrong"] == 1


@pytest.mark.slow
def test_a_broken_peer_is_reported_and_the_run_goes_on(tmp_path):
    (tmp_path / "mpi4py_fft.py").write_text("raise ImportError('broken on purpose')")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from shmem.bench.__main__ import main; main()"
    arguments = ["fft", "--shapes", "8,6", "--only", "mpi4py-fft"]
    status, output, saved = bench(2, tmp_path / "p.json", *arguments, program=("-c", program), SHMEM_BACKEND="host")
    assert status == 0, output
    assert [row["skipped"] for row in saved["rows"]] == ["", "ImportError: broken on purpose"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["alltoal"], "'alltoal' is not one of alltoall"),
        (["--sizes", "4K,6"], "'6' is not a positive multiple of 4 bytes"),
        (["--shapes", "8x8x8x8"], "'8x8x8x8' is not N, NxN or NxNxN"),
        (["fft", "--shapes", "8x8:pencils"], "pencils need three"),
        (["fft", "halo", "--shapes", "8,8x8"], "halo needs shapes with three axes"),
        (["--with", "nccl"], "'nccl' is not one of"),
        (["--operations", "gather"], "'gather' is not one of barrier"),
        (["--budget", "0"], "0 is not a positive number"),
        (["--json", "no/such/folder/out.json"], "a folder that exists"),
        (["fft", "--load", "saved.json"], "--load measures nothing"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        options.parse(arguments)
    assert message in capsys.readouterr().err


def test_loading_another_file_names_it(tmp_path):
    (tmp_path / "other.json").write_text("[1]")
    status, output = run_job(None, "-m", "shmem.bench", "--load", tmp_path / "other.json")
    assert status != 0
    assert "other.json is not a file saved by --json" in output
