"""python -m shmem.bench, on tiny cases. Nothing here depends on how long a call takes."""

import json
import math
import statistics

import pytest
from support import run_job

from shmem.bench import options, random_shapes, ratios
from shmem.bench.report import Report, Row

# The suites for halos, files and the like are tested beside what they measure.
SUITES = ["alltoall", "collectives", "one-sided", "transpose", "fft", "overlap", "scaling", "startup", "sweep"]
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
spoil(shmem.fft.Plan, "backward", 2)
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


def test_the_sweep_times_both_directions_and_keeps_each_plans_report(everything):
    _, _, saved = everything
    rows = [row for row in saved["rows"] if row["suite"] == "sweep" and row["case"].startswith("7x6x5 float32")]
    assert [row["case"].rpartition(", ")[2] for row in rows] == ["forward"] * 3 + ["backward"] * 3
    default, tuned, peer = rows[:3]
    assert "Plan(" in default["details"] and "forward and back" not in default["details"]
    assert tuned["contender"] == "shmem, tuned" and "forward and back" in tuned["details"]
    assert peer["contender"].endswith("one process")


def test_the_sweeps_summary_adds_the_directions_and_leaves_out_wrong_results(capsys):
    report = Report({})
    names = ("shmem", "shmem, tuned", "cuFFT, one process")
    for array, forward, backward, wrong in [
        ("8x4 float32", (1, 1, 1), (7, 3, 1), 0),
        ("4x4x6 complex128", (1, 2, 2), (2, 2, 1), 0),
        ("9x9 float64", (99, 1, 1), (99, 1, 1), 1),
    ]:
        for way, times in ("forward", forward), ("backward", backward):
            for name, seconds in zip(names, times, strict=True):
                report.rows.append(Row("sweep", f"{array}, slabs, {way}", name, 0, seconds, wrong=wrong))
    ratios.summarize(report)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-11:-3] == [
        "shmem / cuFFT 2 2.00 4.00 8x4:float32",
        "shmem / cuFFT, forward 2 0.71 1.00 8x4:float32",
        "shmem / cuFFT, backward 2 3.74 7.00 8x4:float32",
        "default / tuned 2 1.22 2.00 8x4:float32",
        "tuned / default 2 0.82 1.33 4x4x6:complex128",
        "the worst of shmem / cuFFT:",
        "4.00 8x4:float32",
        "1.00 4x4x6:complex128",
    ]


def test_random_shapes_are_a_mix_that_depends_only_on_the_seed():
    grids = random_shapes.shapes(0, 60)
    assert len(set(grids)) == 60 and grids[:9] == random_shapes.shapes(0, 9) != random_shapes.shapes(1, 9)
    assert len({(len(grid.shape), grid.dtype) for grid in grids}) == 8
    shapes = [grid.shape for grid in grids]
    assert all(1 << 24 <= math.prod(shape) <= 1 << 27 and max(shape) <= 65536 for shape in shapes)
    assert all(pow(2 * 3 * 5 * 7 * 11 * 13, 27, math.prod(shape)) == 0 for shape in shapes)
    largest_factors = {max(p for p in (2, 3, 5, 7, 11, 13) if math.prod(shape) % p == 0) for shape in shapes}
    assert largest_factors == {2, 3, 5, 7, 11, 13}
    assert any(n % 2 for shape in shapes for n in shape) and any(len(set(shape)) == 1 for shape in shapes)
    long_axes = {(len(shape), shape.index(max(shape))) for shape in shapes if max(shape) >= 4 * min(shape)}
    assert long_axes == {(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)}


def test_saved_results_print_and_plot(everything, tmp_path):
    pytest.importorskip("matplotlib")
    path, output, _ = everything
    status, again = run_job(None, "-m", "shmem.bench", "--load", path, "--plot", tmp_path / "plot.png")
    assert status == 0, again
    assert {line for line in output.splitlines() if "  ok" in line} <= set(again.splitlines())
    assert again.count("geometric mean") == output.count("geometric mean") == 1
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
        (["spectral", "--cases", "mhd"], "--cases names no case of spectral"),
        (["--with", "nccl"], "'nccl' is not one of"),
        (["--operations", "gather"], "'gather' is not one of barrier"),
        (["--budget", "0"], "0 is not a positive number"),
        (["--json", "no/such/folder/out.json"], "a folder that exists"),
        (["--wisdom", "no/such/folder"], "must name a folder that exists"),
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
