"""The all-to-all suite."""

from __future__ import annotations

from shmem.bench import collectives, limit, peer_nvshmem
from shmem.bench.report import bytes_text
from shmem.bench.run import Entry, Run

_GPU_SIZES = (4 << 10, 256 << 10, 4 << 20, 64 << 20)


def entries(run: Run, nbytes: int) -> list[Entry]:
    """List the contenders for blocks of `nbytes`, shmem's default route first."""
    case = collectives.alltoall(run, nbytes // 4)
    peers = [*peer_nvshmem.entries(run, case.values, case.expected), limit.copy(run, case.values.nbytes)]
    return [*collectives.entries(run, case), *peers]


def suite(run: Run) -> None:
    for nbytes in run.options.sizes or (_GPU_SIZES if run.on_gpu else collectives.SIZES):
        run.compare("alltoall", f"{bytes_text(nbytes)} per peer", nbytes * run.size, entries(run, nbytes))
