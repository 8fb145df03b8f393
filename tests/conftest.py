"""Fixtures, and what keeps pytest usable under mpirun: one report, and no hang when one rank fails."""

import collections
import faulthandler
import io
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import shmem
from shmem import _settings
from shmem._device import backends

TIMEOUT = float(os.environ.get("SUITE_WAIT_LIMIT", 120))  # for shmem's own waits
TEST_LIMIT = 2.5 * TIMEOUT  # seconds, after which a test is taken to hang
PATIENCE = 10  # seconds that a rank whose test failed waits for the others to finish it

_comm = None  # ours, under --with-mpi
_stderr = None


def route_obstacle(transport):
    """Why this machine cannot offer a transport, if it cannot. Collective."""
    if transport not in ("mpi", "direct"):
        return None
    with shmem.init(transport="auto", timeout=TIMEOUT) as world:
        agreed, nodes = shmem.system.describe_world(world), world.comm.allgather(shmem.system.describe_rank(world).node)
    if transport == "mpi":
        return None if agreed.mpi_takes_arrays else f"needs a GPU-aware MPI: {agreed.mpi_evidence}"
    return "needs all ranks on one node" if len(set(nodes)) > 1 else None


def pytest_addoption(parser):
    parser.addoption("--routes", default="auto,mpi,staged", help="transports on which the team tests run")
    parser.addoption("--no-skips", action="store_true", help="a test that is skipped fails")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    global _comm, _stderr
    _stderr = os.fdopen(os.dup(2), "w", closefd=False)
    if not os.environ.get("SUITE_THOROUGH"):
        os.environ.pop("COVERAGE_PROCESS_START", None)  # measuring the jobs that tests start doubles their time
    if not config.getoption("--with-mpi"):
        return
    from shmem._comm import mpi

    mpi.check_launcher()
    _comm = mpi.MPI.COMM_WORLD.Dup()
    if _comm.rank:
        config.pluginmanager.get_plugin("terminalreporter")._tw._file = io.StringIO()


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        metafunc.parametrize("transport", metafunc.config.getoption("--routes").split(","), scope="session")


def slow_tests(items):
    """Those that are slow without a marker of that name. pyproject.toml describes the markers."""
    between_nodes = os.environ.get("SHMEM_PRETEND_NODES", "1") != "1"
    cases = collections.defaultdict(list)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        route = parameters.get("transport", "auto")
        if item.get_closest_marker("any_route") and (between_nodes or route != "auto"):
            yield item
        if getattr(parameters.get("job"), "slow", False):
            yield item
        marker = item.get_closest_marker("sampled")
        if marker and not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0], route, marker.args[0]].append(item)
    for (name, route, count), its_cases in cases.items():
        # The same on every rank and in every run, but each configuration tries other cases.
        random.Random(f"{name} {route} {_comm and _comm.size}").shuffle(its_cases)
        yield from its_cases[count:]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Each test belongs to one of the two runs: with --with-mpi if it uses a team, otherwise without."""
    for item in items:
        if {"transport", "comm"} & set(item.fixturenames):
            item.add_marker(pytest.mark.mpi)
        if item.path.parent.name == "jobs":
            item.add_marker(pytest.mark.jobs)
    with_mpi = config.getoption("--with-mpi")
    others = dict.fromkeys(item for item in items if bool(item.get_closest_marker("mpi")) != with_mpi)
    if with_mpi and _comm.size > 1:
        others |= dict.fromkeys(item for item in items if item.get_closest_marker("one_rank"))
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
    for item in list(slow_tests(items)):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    faulthandler.dump_traceback_later(TEST_LIMIT, exit=True, file=_stderr)
    if item.get_closest_marker("gpu") and backends.examine(_settings.choose_backend(None))[0] == "host":
        pytest.skip("needs a GPU")


def pytest_runtest_logfinish():
    faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {call.excinfo.value}"
    if _comm is None or _comm.size == 1:
        return report
    if report.failed:
        print(f"\n==== rank {_comm.rank} failed in {item.nodeid}\n{report.longreprtext}", file=_stderr, flush=True)
    failed = np.zeros(_comm.size, np.int8)
    request = _comm.Iallgather(np.array([report.failed], np.int8), failed)
    deadline = time.monotonic() + PATIENCE
    shmem._waiting.progress.wait(lambda: request.Test() or (report.failed and time.monotonic() > deadline))
    if request:
        print("The other ranks are stuck in that test, so the job is aborted.", file=_stderr, flush=True)
        time.sleep(0.2)
        _comm.Abort(1)
    if failed.any():
        report.outcome, report.longrepr = "failed", f"failed on ranks {np.flatnonzero(failed).tolist()}: see above"
    return report


@pytest.fixture(scope="session")
def comm():
    """COMM_WORLD, for tests that open worlds of their own."""
    return shmem.system.MPI.COMM_WORLD


@pytest.fixture(scope="session")
def open_world(transport):
    """Opens a further world on this test's route. It is a failure if that does not start where it should."""
    if obstacle := route_obstacle(transport):
        pytest.skip(obstacle)
    return lambda **options: shmem.init(**{"transport": transport, "timeout": TIMEOUT, **options})


@pytest.fixture(scope="session")
def world(open_world):
    """One world per route, shared by all tests."""
    with open_world() as team:
        yield team


@pytest.fixture(scope="session")
def shuffled(world):
    """All ranks but rank 0 in reverse order, and rank 0 alone: no rank's number is the world's by luck."""
    with world.split(int(world.rank > 0 or world.size < 3), -world.rank) as team:
        yield team


@pytest.fixture(params=["world", "shuffled"])
def team(request, transport):
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder(world):
    """Shared by all ranks."""
    path = Path(world.comm.bcast(None if world.rank else tempfile.mkdtemp()))
    yield path
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def device():
    """The default backend's device, without MPI."""
    with shmem.Device() as opened:
        yield opened
