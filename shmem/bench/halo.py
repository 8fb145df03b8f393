"""The halo suite: `Halo.update` of a periodic array, cut along its first two axes.

The peers go axis by axis and send whole padded faces, so that edges and corners need no messages of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import data, plain_mpi
from shmem.bench.options import Grid3
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_GPU_SHAPES = (Grid3((256, 256, 256), "float64"),)
_HOST_SHAPES = (Grid3((128, 128, 128), "float64"), Grid3((16, 16, 16), "float64"))
_GRID = (0, 0, 1)


class _Shift(NamedTuple):
    """One direction along one axis: the cells that go to rank `to`, and the ghosts that come from `source`."""

    cells: tuple[slice, ...]
    to: int
    ghosts: tuple[slice, ...]
    source: int


def _shifts(halo: shmem.Halo) -> Iterator[tuple[_Shift, _Shift]]:
    grid, coords = halo.layout.grid, halo.layout.coords
    assert grid is not None and coords is not None
    for axis, (n, w) in enumerate(zip(halo.layout.shape, halo.width, strict=True)):
        step = np.eye(len(grid), dtype=int)[axis]
        below, above = (int(np.ravel_multi_index(tuple(coords + side * step), grid, "wrap")) for side in (-1, 1))
        low_ghosts, low, high, high_ghosts = ((*[slice(None)] * axis, slice(i, i + w)) for i in (0, w, n, n + w))
        yield _Shift(low, below, high_ghosts, above), _Shift(high, above, low_ghosts, below)


class _Packing:
    """Pack, `Isend`, unpack. Views and buffers are made once, and a contiguous face is sent as it lies.

    Along an axis that is not cut, the ghosts are plain copies.
    """

    def __init__(self, run: Run, halo: shmem.Halo, a: Array) -> None:
        self._run, self._buffers = run, list[Array]()
        self._steps: list[Callable[[], object]] = []
        for pair in _shifts(halo):
            if pair[0].to == run.rank:
                self._steps += [self._copy(a[shift.ghosts], a[shift.cells]) for shift in pair]
            else:
                self._add_messages(a, pair)

    def _copy(self, dst: Array, src: Array) -> Callable[[], object]:
        return functools.partial(dst.__setitem__, ..., src)

    def _add_messages(self, a: Array, pair: tuple[_Shift, _Shift]) -> None:
        run, receives, sends, unpacks = self._run, [], [], []
        for tag, shift in enumerate(pair):
            out, back = cells, ghosts = a[shift.cells], a[shift.ghosts]
            if not cells.flags.c_contiguous:
                out, back = (run.xp.empty(cells.shape, a.dtype) for _ in range(2))
                self._buffers += out, back
                self._steps.append(self._copy(out, cells))
                unpacks.append(self._copy(ghosts, back))
            receives.append(functools.partial(run.comm.Irecv, _message(back), shift.source, tag))
            sends.append(functools.partial(run.comm.Isend, _message(out), shift.to, tag))
        if run.on_gpu:
            self._steps.append(run.xp.cuda.get_current_stream().synchronize)
        posts, wait = receives + sends, system.MPI.Request.Waitall
        self._steps += [lambda: wait([post() for post in posts]), *unpacks]

    def __call__(self) -> None:
        for step in self._steps:
            step()


def _message(array: Array) -> tuple[Any, Any]:
    return plain_mpi.buffer(array), system.MPI.BYTE


def _subarrays(run: Run, halo: shmem.Halo, a: Array) -> Callable[[], None]:
    """A `Sendrecv` with committed subarray datatypes for each face."""

    def face(index: tuple[slice, ...]) -> tuple[Any, int, Any]:
        starts = [part.start or 0 for part in index] + [0] * (a.ndim - len(index))
        kind = system.MPI.Datatype.fromcode(a.dtype.char).Create_subarray(a.shape, a[index].shape, starts).Commit()
        run.cleanup.callback(kind.Free)
        return _message(a)[0], 1, kind

    calls = [
        functools.partial(run.comm.Sendrecv, face(shift.cells), shift.to, 0, face(shift.ghosts), shift.source, 0)
        for pair in _shifts(halo)
        for shift in pair
    ]

    def update() -> None:
        for call in calls:
            call()

    return update


def _compare(run: Run, shape: tuple[int, ...], dtype: str, width: int) -> None:
    layout = shmem.Layout(run.world, shape, _GRID)
    expected = data.noise(run.xp, shape, dtype)
    for axis, (own, length) in enumerate(zip(layout.slices, shape, strict=True)):
        expected = expected.take(run.xp.arange(own.start - width, own.stop + width) % length, axis)

    def contender(halo: shmem.Halo, a: Array, call: Callable[[], object]) -> Contender:
        def poison() -> None:
            a.fill(np.nan)
            a[halo.interior] = expected[halo.interior]

        return run.writes(call, a, expected, poison=poison, device=halo.layout.team.device, close=halo.close)

    def ours(team: shmem.Team) -> Contender:
        halo = shmem.Halo(shmem.Layout(team, shape, _GRID), width, dtype)
        a = halo.empty()
        return contender(halo, a, functools.partial(halo.update, a))

    def peer(make: Callable[[Run, shmem.Halo, Array], Callable[[], object]]) -> Contender:
        if not run.mpi_takes_arrays:
            raise Unavailable("this MPI is not GPU-aware")
        if run.comm.allreduce(min(layout.shape) < width):
            raise Unavailable("a block is thinner than the ghosts")
        halo = shmem.Halo(layout, width, dtype)
        a = run.xp.empty(halo.shape, dtype)
        return contender(halo, a, make(run, halo, a))

    entries = [*run.on_each_route(ours), Entry("pack, Isend, unpack", lambda: peer(_Packing), "mpi", "packing")]
    if not run.on_gpu:
        entries.append(Entry("Sendrecv with subarrays", lambda: peer(_subarrays), "mpi"))
    nbytes = expected.nbytes - int(np.prod(layout.shape)) * expected.itemsize
    run.compare("halo", f"{'x'.join(map(str, shape))} {dtype}, grid {layout.grid}, width {width}", nbytes, entries)


def suite(run: Run) -> None:
    for shape, dtype in dict.fromkeys(grid[:2] for grid in run.shapes(_GPU_SHAPES if run.on_gpu else _HOST_SHAPES)):
        _compare(run, shape, dtype, 2 if run.on_gpu else 1)
        run.release()
