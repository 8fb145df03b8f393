"""The all-to-all suite."""

from __future__ import annotations

import functools

import numpy as np

import shmem
from shmem import Array
from shmem.bench import data, limit, peer_nvshmem, plain_mpi
from shmem.bench.report import bytes_text
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender

_GPU_SIZES = (4 << 10, 256 << 10, 4 << 20, 64 << 20)
HOST_SIZES = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20)


def blocks(run: Run, nbytes: int) -> tuple[Array, Array]:
    """What this rank sends, and what it must receive: a row for each peer."""
    values, expected = (run.xp.empty((run.size, nbytes // 4), np.float32) for _ in range(2))
    for peer in range(run.size):
        values[peer] = data.noise(run.xp, (nbytes // 4,), np.float32, run.rank, peer)
        expected[peer] = data.noise(run.xp, (nbytes // 4,), np.float32, peer, run.rank)
    return values, expected


def symmetric_pair(team: shmem.Team, values: Array) -> tuple[Array, Array]:
    """A destination, and a source that holds the values."""
    dst, src = (team.empty(values.shape, values.dtype) for _ in range(2))
    src[...] = values
    return dst, src


def entries(run: Run, nbytes: int) -> list[Entry]:
    """List the contenders for blocks of `nbytes`, shmem's default route first."""
    values, expected = blocks(run, nbytes)

    def ours(team: shmem.Team) -> Contender:
        dst, src = symmetric_pair(team, values)
        return run.writes(functools.partial(team.alltoall, dst, src), dst, expected, device=team.device)

    def plain() -> Contender:
        dst = run.xp.empty_like(values)
        return run.writes(functools.partial(run.world.alltoall, dst, values), dst, expected)

    return [
        *run.on_each_route(ours),
        Entry("shmem, plain arrays", plain, "plain"),
        *plain_mpi.entries(run, "Alltoall", plain_mpi.on_floats(run.comm.Alltoall), values, expected),
        *peer_nvshmem.entries(run, values, expected),
        limit.copy(run, values.nbytes),
    ]


def suite(run: Run) -> None:
    for nbytes in run.options.sizes or (_GPU_SIZES if run.on_gpu else HOST_SIZES):
        run.compare("alltoall", f"{bytes_text(nbytes)} per peer", nbytes * run.size, entries(run, nbytes))
