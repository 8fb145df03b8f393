"""Routes where GPU IPC fails, with real ranks and a stand-in for the GPU. Rank 1 is the one that differs."""

import contextlib
import itertools
from unittest import mock

import pytest
from support import need_ranks

import shmem
from shmem._device import machine
from shmem._device.backends import GpuBackend
from shmem._heap import segments, sharing
from shmem._lifecycle import selfcheck, survey
from shmem._settings import Settings
from shmem._waiting import progress
from shmem.team import _state_of


@pytest.fixture
def surveyed(world, monkeypatch):
    """Surveys a GPU-aware job in which ranks 0 and 1 share a node, and each other rank has its own."""
    need_ranks(world, 2)
    group, odd = _state_of(world), world.rank == 1
    node = [0, 1] if world.rank < 2 else [world.rank]
    backend = mock.Mock(GpuBackend, index=0, properties=mock.Mock(bus=f"0000:0{world.rank}:00.0", shareable=False))
    backend.name = "cuda"

    def run(broken=None, kind_broken="device"):
        def step(name, kind):
            if odd and (name, kind) == (broken, kind_broken):
                raise shmem.DeviceError(f"{name}: invalid argument")
            return mock.Mock(address=4096)

        def check(*_):
            fault = "did not see its peers' stores" if odd and broken == "stores" else None
            return group.gather("init", selfcheck.Finding(fault, False))

        monkeypatch.setattr(sharing, "offer", lambda _, kind, n: contextlib.nullcontext((step("export", kind), b"h")))
        monkeypatch.setattr(sharing, "attach", lambda _, kind, handle, n: step("open", kind))
        monkeypatch.setattr(segments, "clear", lambda *_: None)
        monkeypatch.setattr(selfcheck, "run", check)
        monkeypatch.setattr(shmem.system.MPI, "Get_processor_name", lambda: f"host{node[0]}")
        return progress.run(survey.survey(group, backend, Settings("auto", "auto", 60, True, 1), node))

    return run


def assert_routes(world, topology, within_node):
    for rank, peer in itertools.permutations(range(world.size), 2):
        assert topology.route(rank, peer) == (within_node if {rank, peer} == {0, 1} else "mpi")


def test_working_ipc(world, surveyed):
    topology = surveyed()
    assert_routes(world, topology, "direct")
    assert topology.mpi_takes_arrays


@pytest.mark.parametrize(
    ("broken", "words"),
    [("open", "--gpus-per-task"), ("export", "rank 1 cannot share"), ("stores", "rank 1 did not see")],
)
def test_mpi_is_not_trusted_with_the_ipc_that_failed(world, surveyed, broken, words):
    topology = surveyed(broken)
    assert_routes(world, topology, "staged")
    assert words in topology.reason(0, 1)
    assert topology.reason(0, 1) == topology.reason(1, 0)
    assert not topology.mpi_takes_arrays  # so that no rank makes a device window or a collective call on device memory
    assert words in topology.mpi_evidence


def test_failing_to_share_host_memory_says_nothing_about_ipc(world, surveyed):
    topology = surveyed("open", sharing.CONTROL)
    assert_routes(world, topology, "mpi")
    assert "Slurm" not in topology.reason(0, 1)
    assert topology.mpi_takes_arrays


def test_a_far_gpu_is_noted(world, surveyed, monkeypatch):
    near = {0: frozenset(range(4096)), 1: frozenset([4096])}
    monkeypatch.setattr(machine, "cores_near", lambda bus: near.get(world.rank, frozenset()))
    assert [place.gpu_is_far for place in surveyed().places] == [rank == 1 for rank in range(world.size)]
