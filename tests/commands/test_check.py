"""`python -m shmem.check` passes where all is well, and fails with the right remedy on each planted fault."""

import json
import sys
from pathlib import Path

import pytest
from support import ROOT, launcher, run_job

FAULTY = Path(__file__).with_name("faulty_check.py")


def check(fault, *options, ranks=2, standin=None, **variables):
    """The report of a run, whose exit status must agree with it."""
    command = [*([FAULTY, fault] if fault else ["-m", "shmem.check"]), "--json", "--rounds", 100, *options]
    if standin:
        command, ranks = [ROOT / "tests" / "standin", standin, launcher(), "-n", ranks, sys.executable, *command], None
    status, output = run_job(ranks, *command, limit=280, **variables)
    lines = [line for line in output.splitlines() if '{"versions"' in line]  # stderr may intrude at either end
    reports = [json.JSONDecoder().raw_decode(line, line.index('{"'))[0] for line in lines]
    assert len(reports) == 1, output
    assert (status == 0) == reports[0]["passed"], output
    return reports[0]


def having(outcome, report):
    return {(result["check"], result["route"]): result for result in report["results"] if result["outcome"] == outcome}


@pytest.mark.slow
def test_it_passes_on_every_route_between_two_nodes():
    report = check(None, ranks=3, SHMEM_PRETEND_NODES=2)
    assert report["passed"], having("failed", report)
    assert (report["job"]["nodes"], report["job"]["routes"][0]) == (2, "direct")
    assert {route for _, route in having("passed", report)} >= {"auto", "staged"}
    assert {name for name, _ in having("skipped", report)} <= {"coherence: kernels"}
    times = [time for result in report["results"] for time in result["times"]]
    assert [time["case"].split(",")[0] for time in times] == ["alltoall", "alltoall", "FFT"]
    assert all(time["seconds"] > 0 and time["peer_seconds"] > 0 and "MPI_Alltoall" in time["peer"] for time in times)


def test_the_page_of_one_rank():
    status, output = run_job(None, "-m", "shmem.check", "--only", "alltoall", "mismatch")
    assert status == 0, output
    for part in ("ranks: 1, nodes: 1", "mismatch - it needs two ranks", "speed-up", "PASSED: 3 passed, 0 failed"):
        assert part in " ".join(output.split())


@pytest.mark.slow
def test_one_wrong_element_fails_every_check():
    report = check("everything", SHMEM_TRANSPORT="direct", SHMEM_BACKEND="host")
    assert not having("passed", report)
    assert list(having("skipped", report)) == [("coherence: kernels", "direct")]
    for failure in having("failed", report).values():
        assert "wrong" in failure["detail"] or "no MismatchError was raised" in failure["detail"], failure
        assert "SHMEM_" in failure["remedy"]


def test_errors_that_cancel_in_a_round_trip():
    (failure,) = check("errors_that_cancel", "--only", "real slabs", ranks=None)["results"]
    assert failure["detail"].startswith("rank 0: forward, float64")


@pytest.mark.slow
def test_a_kernel_that_reads_before_its_flag():
    report = check("kernel_reads_early", "--only", "kernels", standin="hip", SHMEM_TRANSPORT="direct")
    assert "values are wrong" in having("failed", report)["coherence: kernels", "direct"]["detail"]


@pytest.mark.slow
def test_each_failure_gets_its_own_remedy():
    failures = having("failed", check("direct_route", "--only", "alltoallv", "migrate", SHMEM_BACKEND="host"))
    assert set(failures) == {("alltoallv", "auto"), *(("migrate", route) for route in ("auto", "mpi", "staged"))}
    assert failures["alltoallv", "auto"]["ranks"] == [1]
    assert failures["alltoallv", "auto"]["remedy"].startswith("Set SHMEM_TRANSPORT=mpi")
    assert failures["migrate", "auto"]["remedy"].startswith("No route avoids it")


@pytest.mark.slow
def test_an_mpi_that_spoils_device_memory_is_avoided_by_the_setting_named():
    options = {"standin": "hip", "ranks": 3, "SHMEM_PRETEND_NODES": 2}
    failures = having("failed", check("gpu_aware_mpi", "--only", "migrate", **options))
    assert set(failures) == {("migrate", "auto"), ("migrate", "mpi")}
    assert all(failure["remedy"].startswith("Set SHMEM_GPU_AWARE_MPI=0") for failure in failures.values())
    assert check("gpu_aware_mpi", "--only", "migrate", **options, SHMEM_GPU_AWARE_MPI=0)["passed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "name", "setting"),
    [("generated_kernels", "large FFT: pencils", "library"), ("fft_library", "FFT: complex slabs", "generated")],
)
def test_a_faulty_fft_is_avoided_by_the_setting_named(fault, name, setting):
    arguments, options = (fault, "--only", "FFT: pencils", "complex slabs"), {"standin": "hip", "ranks": 1}
    (failure,) = having("failed", check(*arguments, **options)).values()
    assert failure["check"] == name
    assert failure["remedy"].startswith(f"Set SHMEM_FFT_KERNELS={setting}")
    assert check(*arguments, **options, SHMEM_FFT_KERNELS=setting)["passed"]


def test_an_error_on_one_rank_is_reported_and_the_rest_goes_on():
    report = check("error", "--only", "migrate", "split", SHMEM_TRANSPORT="staged")
    assert having("failed", report)["migrate", "staged"]["detail"] == "rank 1: LinAlgError: planted"
    assert list(having("passed", report)) == [("split teams", "staged")]


@pytest.mark.slow
def test_a_rank_that_is_stuck_ends_the_job_with_a_report():
    report = check("hang", "--only", "alltoallv", "migrate", "--limit", 4, SHMEM_BACKEND="host")
    assert list(having("passed", report)) == [("alltoallv", "auto")]
    failure = having("failed", report)["migrate", "auto"]
    assert failure["detail"] == "still running after 12 s"
    assert "SHMEM_TRANSPORT=staged" in failure["remedy"]


def test_an_init_that_fails():
    (failure,) = check(None, SHMEM_TRANSPORT="direct", SHMEM_PRETEND_NODES=2)["results"]
    assert (failure["check"], failure["ranks"]) == ("init", [0, 1])
    assert "the ranks are on different nodes" in failure["detail"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("options", "words"), [(["--only", "nothing"], "no check has 'nothing'"), (["--limit", "nan"], "must be positive")]
)
def test_bad_options(options, words):
    status, output = run_job(None, "-m", "shmem.check", *options)
    assert status == 2 and words in output
