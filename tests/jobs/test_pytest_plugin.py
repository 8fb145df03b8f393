"""The fixture `shmem_world`, in a pytest session of a user's."""

import re
from xml.etree import ElementTree

import pytest
from support import run_job

TESTS = """
import numpy as np
import pytest
from shmem.system import MPI

ODD = MPI.COMM_WORLD.rank == 1


@pytest.fixture
def broken_early():
    assert not ODD, "no input file"


@pytest.fixture
def broken_late(shmem_world):
    yield
    assert not ODD, "no output file"


def test_fails_in_front_of_a_collective(shmem_world):
    assert not ODD, "wrong answer"
    shmem_world.split(0).barrier()


def test_fails_when_the_others_are_done(shmem_world):
    assert not ODD, "wrong answer"


def test_skips_alone(shmem_world):
    if ODD:
        pytest.skip("not here")


@pytest.mark.skipif(ODD, reason="not here")
def test_marked_alone(shmem_world):
    pass


def test_earlier_fixture(broken_early, shmem_world):
    pass


def test_later_teardown(broken_late):
    pass


@pytest.mark.skip(reason="everywhere")
def test_marked_everywhere(shmem_world):
    pass


def test_skips_everywhere(shmem_world):
    pytest.skip("everywhere")


@pytest.mark.xfail(strict=True)
def test_expected_to_fail(shmem_world):
    assert not ODD


def test_passes(shmem_world):
    total = np.ones(1)
    shmem_world.allreduce(total, total)
    assert total[0] == 3
"""
EXPECTED = {
    "test_fails_in_front_of_a_collective": ("failure", "wrong answer"),
    "test_fails_when_the_others_are_done": ("failure", "wrong answer"),
    "test_skips_alone": ("failure", "rank 1 skipped: not here"),
    "test_marked_alone": ("error", "rank 1 skipped: not here"),
    "test_earlier_fixture": ("error", "no input file"),
    "test_later_teardown": ("error", "no output file"),
    "test_marked_everywhere": ("skipped", "everywhere"),
    "test_skips_everywhere": ("skipped", "everywhere"),
    "test_expected_to_fail": ("skipped", ""),
}
RUN = """
import sys, pytest
from shmem.system import MPI
sys.exit(pytest.main([*sys.argv[1:], f"--junitxml={sys.argv[1]}.{MPI.COMM_WORLD.rank}.xml"]))
"""


def run_pytest(ranks, folder, tests, *options, runner=("-m", "pytest"), **variables):
    """Loads the plugin by its module's name alone, whether or not its entry point is installed."""
    (folder / "pytest.ini").touch()
    (path := folder / "test_user.py").write_text(tests)
    arguments = *runner, path, "-p", "shmem.testing", "-p", "no:cacheprovider", "-q", *options
    return run_job(ranks, *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, SHMEM_TIMEOUT=1000, **variables)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("nodes", [1, 2])
def test_all_ranks_report_the_same(tmp_path, nodes):
    status, output = run_pytest(3, tmp_path, TESTS, runner=("-c", RUN), SHMEM_PRETEND_NODES=nodes)
    assert status == 1, output
    for rank in range(3):
        cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / f"test_user.py.{rank}.xml").iter()}
        assert not list(cases["test_passes"]), output
        for name, (kind, words) in EXPECTED.items():
            (result,) = cases[name]
            assert result.tag == kind and words in result.get("message"), (rank, name, output)


def test_a_rank_that_waits_in_mpi_ends_the_job(tmp_path):
    tests = "def test(shmem_world):\n    assert shmem_world.rank == 0, 'wrong answer'\n    shmem_world.comm.Barrier()"
    status, output = run_pytest(2, tmp_path, tests, "-o", "shmem_patience=1")
    assert status != 0
    assert re.search(r"wrong answer.*rank 1 ended test_user.py::test .*aborting the job", output, re.DOTALL), output


def test_other_projects_get_no_mpi(tmp_path):
    status, output = run_pytest(None, tmp_path, "import sys\ndef test(): assert 'mpi4py.MPI' not in sys.modules")
    assert status == 0, output
