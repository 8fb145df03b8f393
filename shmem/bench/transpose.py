"""The transpose suite: the first exchange of an FFT on the same grid."""

from __future__ import annotations

import functools
import math

import numpy as np

import shmem
from shmem.bench import data, limit
from shmem.bench.options import Grid
from shmem.bench.plain_mpi import Swap
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_GPU_SHAPES = (
    Grid((512, 512, 512), "complex64"),
    Grid((512, 512, 512), "complex64", pencils=True),
    Grid((500, 384, 270), "complex64"),
)
_HOST_SHAPES = (Grid((256, 256, 256), "complex128"), Grid((250, 191, 135), "complex128"))


def entries(run: Run, grid: Grid) -> list[Entry]:
    p, q = grid.ranks(run.size)
    grids = (p, q, 1), ((p, 1, q) if q > 1 else (1, p, 1))
    whole = data.noise(run.xp, grid.shape, grid.dtype)
    values, expected = (whole[shmem.Layout(run.world, grid.shape, ranks).slices].copy() for ranks in grids)

    def ours(team: shmem.Team) -> Contender:
        source, target = (shmem.Layout(team, grid.shape, ranks) for ranks in grids)
        transpose = shmem.Transpose(source, target, grid.dtype)
        dst, src = target.empty(grid.dtype), source.empty(grid.dtype)
        src[...] = values
        call = functools.partial(transpose, dst, src)
        return run.writes(call, dst, expected, device=team.device, close=transpose.close)

    def recipe() -> Contender:
        if run.comm.allreduce(not (values.size and expected.size)):
            raise Unavailable("a rank would be empty")
        comm = run.comm.Split(run.rank // q if q > 1 else 0, run.rank)
        swap = Swap(run, comm, values.shape, grid.dtype, *((2, 1) if q > 1 else (1, 0)))
        return run.writes(functools.partial(swap, values), swap.result, expected, close=comm.Free, poison=swap.poison)

    return [*run.on_each_route(ours), Entry("pack, Alltoall, unpack", recipe, "mpi"), limit.copy(run, values.nbytes)]


def local_bytes(run: Run, grid: Grid) -> int:
    return math.prod(grid.shape) * np.dtype(grid.dtype).itemsize // run.size


def suite(run: Run) -> None:
    for grid in run.shapes(_GPU_SHAPES if run.on_gpu else _HOST_SHAPES):
        run.compare("transpose", grid.label(run.size), local_bytes(run, grid), entries(run, grid))
        run.release()
