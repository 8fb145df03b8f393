"""The halo suite: `Halo.update` of a periodic array, cut along its first two axes.

The peers go axis by axis and send whole padded faces, so that edges and corners need no messages of their own.
A second case updates three arrays: as a tuple, in three calls, and as one batch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import data
from shmem.bench.options import Grid
from shmem.bench.plain_mpi import buffer
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_GPU_SHAPES = (Grid((256, 256, 256), "float64"),)
_HOST_SHAPES = (Grid((128, 128, 128), "float64"), Grid((16, 16, 16), "float64"))
_GRID = (0, 0, 1)
_Step = Callable[[], object]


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


def _packing(run: Run, halo: shmem.Halo, a: Array) -> Iterator[_Step]:
    """Pack, `Isend`, unpack. Views and buffers are made once, and a contiguous face is sent as it lies.

    Along an axis that is not cut, the ghosts are plain copies.
    """
    for pair in _shifts(halo):
        if pair[0].to == run.rank:
            yield from (_copy(a[shift.ghosts], a[shift.cells]) for shift in pair)
        else:
            yield from _messages(run, a, pair)


def _copy(dst: Array, src: Array) -> _Step:
    return functools.partial(dst.__setitem__, ..., src)


def _messages(run: Run, a: Array, pair: tuple[_Shift, _Shift]) -> Iterator[_Step]:
    receives, sends, unpacks = [], [], []
    for tag, shift in enumerate(pair):
        out, back = cells, ghosts = a[shift.cells], a[shift.ghosts]
        if not cells.flags.c_contiguous:  # the copies keep these buffers alive
            out, back = (run.xp.empty(cells.shape, a.dtype) for _ in range(2))
            yield _copy(out, cells)
            unpacks.append(_copy(ghosts, back))
        receives.append(functools.partial(run.comm.Irecv, (buffer(back), system.MPI.BYTE), shift.source, tag))
        sends.append(functools.partial(run.comm.Isend, (buffer(out), system.MPI.BYTE), shift.to, tag))
    if run.on_gpu:
        yield run.xp.cuda.get_current_stream().synchronize
    posts, wait = receives + sends, system.MPI.Request.Waitall
    yield lambda: wait([post() for post in posts])
    yield from unpacks


def _subarrays(run: Run, halo: shmem.Halo, a: Array) -> Iterator[_Step]:
    """A `Sendrecv` with committed subarray datatypes for each face."""

    def face(index: tuple[slice, ...]) -> tuple[Any, int, Any]:
        starts = [part.start or 0 for part in index] + [0] * (a.ndim - len(index))
        kind = system.MPI.Datatype.fromcode(a.dtype.char).Create_subarray(a.shape, a[index].shape, starts).Commit()
        run.cleanup.callback(kind.Free)
        return buffer(a), 1, kind

    for shift in itertools.chain(*_shifts(halo)):
        yield functools.partial(run.comm.Sendrecv, face(shift.cells), shift.to, 0, face(shift.ghosts), shift.source, 0)


def _window(run: Run, layout: shmem.Layout, dtype: str, width: int) -> Array:
    """This rank's block of noise, with its ghosts."""
    window = data.noise(run.xp, layout.global_shape, dtype)
    for axis, (own, length) in enumerate(zip(layout.slices, layout.global_shape, strict=True)):
        window = window.take(run.xp.arange(own.start - width, own.stop + width) % length, axis)
    return window


def _report(run: Run, layout: shmem.Layout, width: int, window: Array, count: int, entries: list[Entry]) -> None:
    nbytes = count * (window.nbytes - int(np.prod(layout.shape)) * window.itemsize)
    case = f"{'x'.join(map(str, layout.global_shape))} {window.dtype}, grid {layout.grid}, width {width}"
    run.compare("halo", case if count == 1 else f"{count} arrays of {case}", nbytes, entries)


def _compare(run: Run, shape: tuple[int, ...], dtype: str, width: int) -> None:
    layout = shmem.Layout(run.world, shape, _GRID)
    expected = _window(run, layout, dtype, width)

    def contender(halo: shmem.Halo, a: Array, call: Callable[[], object]) -> Contender:
        def poison() -> None:
            a.fill(np.nan)
            a[halo.interior] = expected[halo.interior]

        return run.writes(call, a, expected, poison=poison, device=halo.layout.team.device, close=halo.close)

    def ours(team: shmem.Team) -> Contender:
        halo = shmem.Halo(shmem.Layout(team, shape, _GRID), width, dtype)
        a = halo.empty()
        return contender(halo, a, functools.partial(halo.update, a))

    def peer(make: Callable[[Run, shmem.Halo, Array], Iterator[_Step]]) -> Contender:
        if not run.mpi_takes_arrays:
            raise Unavailable("this MPI is not GPU-aware")
        if run.comm.allreduce(min(layout.shape) < width):
            raise Unavailable("a block is thinner than the ghosts")
        halo = shmem.Halo(layout, width, dtype)
        a = run.xp.empty(halo.shape, dtype)
        steps = list(make(run, halo, a))

        def update() -> None:
            for step in steps:
                step()

        return contender(halo, a, update)

    entries = [*run.on_each_route(ours), Entry("pack, Isend, unpack", lambda: peer(_packing), "mpi", "packing")]
    if not run.on_gpu:
        entries.append(Entry("Sendrecv with subarrays", lambda: peer(_subarrays), "mpi"))
    _report(run, layout, width, expected, 1, entries)


def _compare_tuple(run: Run, shape: tuple[int, ...], dtype: str, width: int) -> None:
    layout = shmem.Layout(run.world, shape, _GRID)
    window = _window(run, layout, dtype, width)
    expected = run.xp.stack([window, -window, 2 * window])

    def contender(way: str) -> Contender:
        halo = shmem.Halo(layout, width, dtype)
        batch = halo.empty(batch=3)
        arrays = tuple(batch)

        def poison() -> None:
            batch.fill(np.nan)
            batch[halo.interior] = expected[halo.interior]

        def one_by_one() -> None:
            for a in arrays:
                halo.update(a)

        calls = {"tuple": lambda: halo.update(arrays), "calls": one_by_one, "batch": lambda: halo.update(batch)}
        return run.writes(calls[way], batch, expected, poison=poison, close=halo.close)

    entries = [
        Entry("shmem, one tuple", lambda: contender("tuple")),
        Entry("three calls", lambda: contender("calls")),
        Entry("one batch", lambda: contender("batch")),
    ]
    _report(run, layout, width, window, 3, entries)


def suite(run: Run) -> None:
    for shape, dtype in dict.fromkeys(grid[:2] for grid in run.shapes(_GPU_SHAPES if run.on_gpu else _HOST_SHAPES)):
        for compare in _compare, _compare_tuple:
            compare(run, shape, dtype, 2 if run.on_gpu else 1)
            run.release()
