"""scripts/suite.py must never call a broken run green."""

import re

import pytest
from support import run_job

CASES = """
import os, time, pytest

def test_good(): pass
def test_skipped(): pytest.skip("as intended")
def test_bad(): assert False
def test_crash(): os._exit(0)
def test_hang(): time.sleep(300)
"""
MARKED = """
import pytest

@pytest.mark.slow
def test_slow(comm): print("<slow>")

@pytest.mark.any_route
def test_any_route(transport): print(f"<{transport}>")

@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", range(5))
def test_sampled(comm, case): print(f"<{case}>")
"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("selection", "status", "closing"),
    [
        ("good or skipped", 0, "1 passed, 0 failed, 1 skipped"),
        ("good or bad", 1, "1 passed, 1 failed, 0 skipped"),
        ("crash", 1, "0 passed, 1 failed, 0 skipped"),
        ("hang", 1, "0 passed, 1 failed, 0 skipped"),
        ("nothing", 1, "0 passed, 0 failed, 0 skipped"),
    ],
)
def test_the_closing_line_and_status(tmp_path, selection, status, closing):
    (tmp_path / "test_cases.py").write_text(CASES)
    options = ("--ranks=plain", f"--logs={tmp_path}", f"--limit={2 if selection == 'hang' else 100}")
    found, output = run_job(None, "scripts/suite.py", *options, tmp_path / "test_cases.py", "-k", selection)
    assert (found, output.splitlines()[-1]) == (status, closing)


def test_no_skips_makes_a_skip_a_failure(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    options = ("--ranks=plain", f"--logs={tmp_path}", "-p", "conftest", "--no-skips", "-c", "pyproject.toml")
    found, output = run_job(None, "scripts/suite.py", *options, tmp_path / "test_cases.py", "-k", "good or skipped")
    assert (found, output.splitlines()[-1]) == (1, "1 passed, 1 failed, 0 skipped"), output
    assert "as intended" in output


def test_the_halves_of_plain_run_each_test_once(tmp_path):
    for folder in ("jobs", "unit"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"test_{folder}.py").write_text(f"def test_it(): print('[{folder}]')")
    options = ("--ranks=plain:others,plain:jobs", f"--logs={tmp_path}", "-p", "conftest", "-c", "pyproject.toml", "-s")
    found, output = run_job(None, "scripts/suite.py", *options, tmp_path)
    assert (found, re.findall(r"\[([a-z]+)\]", output)) == (0, ["unit", "jobs"]), output


def test_the_default_and_the_slow_tests_together_are_each_test_once(tmp_path):
    (tmp_path / "test_cases.py").write_text(MARKED)
    options = ("--ranks=1", "--routes=auto,mpi", f"--logs={tmp_path}", "-p", "conftest", "-c", "pyproject.toml", "-s")
    outputs = [run_job(None, "scripts/suite.py", *options, *more, tmp_path)[1] for more in ([], ["-m", "slow"])]
    quick, slow = (re.findall(r"<(.+?)>", output) for output in outputs)
    assert len(quick) == 3 and "auto" in quick, outputs[0]
    assert sorted(quick + slow) == ["0", "1", "2", "3", "4", "auto", "mpi", "slow"]


@pytest.mark.slow
def test_configurations_get_their_ranks_and_routes_and_are_shown_in_order(tmp_path):
    (tmp_path / "test_cases.py").write_text("def test_team(comm, transport): print(f'[{comm.size} {transport}]')")
    options = ("--ranks=2:mpi,1", "--jobs=2", f"--logs={tmp_path}", "-p", "conftest", "-c", "pyproject.toml", "-s")
    found, output = run_job(None, "scripts/suite.py", *options, tmp_path / "test_cases.py")
    assert (found, output.splitlines()[-1]) == (0, "4 passed, 0 failed, 0 skipped"), output
    assert re.findall(r"\[(\d [a-z]+)\]", output) == ["2 mpi", "2 mpi", "1 auto", "1 mpi", "1 staged"]
