"""Which rank holds a cell, for millions of cells at once, in NumPy or CuPy."""

from __future__ import annotations

import abc
import functools
import math
from typing import Any

import numpy as np

from shmem._device.arrays import Array
from shmem.layout._blocks import Decomposition, GridDecomposition, TableDecomposition

_HOST_CHUNK = 1 << 15  # cells; their temporaries stay in the cache
_MOST_BINS = 1 << 20
_LONGEST_TABLE = 1 << 20  # along a longer axis, bins are found by binary search


class Owners(abc.ABC):
    """Maps global indices to ranks. `xp` is the array module of the cells and of the result."""

    def __init__(self, shape: tuple[int, ...], xp: Any) -> None:
        self._shape, self._xp = shape, xp

    def __call__(self, cells: Array) -> Array:
        """The int64 ranks for integer cells of shape `(..., ndim)`, with -1 outside the array."""
        xp, rows = self._xp, cells.reshape(-1, len(self._shape))
        if 0 in self._shape or not len(rows):
            return xp.full(cells.shape[:-1], -1, np.int64)
        if xp is not np:
            return self._of_rows(rows).reshape(cells.shape[:-1])
        ranks = np.empty(len(rows), np.int64)
        for start in range(0, len(rows), _HOST_CHUNK):
            ranks[start : start + _HOST_CHUNK] = self._of_rows(rows[start : start + _HOST_CHUNK])
        return ranks.reshape(cells.shape[:-1])

    def _of_rows(self, rows: Array) -> Array:
        xp, columns, outside = self._xp, [], self._xp.zeros(len(rows), bool)
        for axis, length in enumerate(self._shape):
            column = rows[:, axis].astype(np.int64)
            unsigned = column.view(np.uint64)  # a negative index becomes a huge one
            outside |= unsigned >= np.uint64(length)
            xp.minimum(unsigned, np.uint64(length - 1), out=unsigned)
            columns.append(column)
        return xp.where(outside, np.int64(-1), self._inside(columns))

    @abc.abstractmethod
    def _inside(self, columns: list[Array]) -> Array:
        """The ranks for cells inside the array, given as one int64 array for each axis."""


class _GridOwners(Owners):
    def __init__(self, blocks: GridDecomposition, xp: Any) -> None:
        super().__init__(blocks.shape, xp)
        self._grid = blocks.grid

    def _of_rows(self, rows: Array) -> Array:
        if self._xp is np:
            return super()._of_rows(rows)
        axes = [(length, parts, *divmod(length, parts)) for length, parts in zip(self._shape, self._grid, strict=True)]
        arguments = [
            value for column, axis in zip(rows.T, axes, strict=True) for value in (column, *map(np.int64, axis))
        ]
        return _grid_kernel(self._xp, len(axes))(*arguments, self._xp.empty(len(rows), np.int64))

    def _inside(self, columns: list[Array]) -> Array:
        ranks = self._xp.zeros(len(columns[0]), np.int64)
        for column, length, parts in zip(columns, self._shape, self._grid, strict=True):
            if parts == 1:
                continue
            share, rest = divmod(length, parts)
            coords = column // (share + 1) if rest else column // share
            if share and rest:  # the first `rest` blocks are one longer than the others
                self._xp.maximum(coords, (column - rest) // share, out=coords)
            ranks *= parts
            ranks += coords
        return ranks


@functools.cache
def _grid_kernel(cupy: Any, ndim: int) -> Any:
    """One pass over the cells, where the array operations above make about twenty."""
    parameters = "T cell{0}, int64 length{0}, int64 parts{0}, int64 share{0}, int64 rest{0}"
    step = """
        cell = cell{0};
        if (found < 0 || cell < 0 || cell >= length{0}) {{
          found = -1;
        }} else if (parts{0} > 1) {{
          const bool is_longer = cell < rest{0} * (share{0} + 1);
          found = found * parts{0} + (is_longer ? cell : cell - rest{0}) / (share{0} + is_longer);
        }}"""
    operation = f"long long cell, found = 0; {''.join(map(step.format, range(ndim)))} rank = found"
    return cupy.ElementwiseKernel(
        ", ".join(map(parameters.format, range(ndim))), "int64 rank", operation, "shmem_owner"
    )


class _TableOwners(Owners):
    """Cuts the array into bins at the blocks' edges, and lists the ranks that reach into each bin.

    Usually every edge is used, and a bin has one rank. If that would make too many bins, some edges are left out,
    and a cell tries the ranks of its bin in turn.
    """

    def __init__(self, blocks: TableDecomposition, xp: Any) -> None:
        super().__init__(blocks.shape, xp)
        ranks = np.flatnonzero((blocks.starts < blocks.stops).all(axis=1))
        edges = [np.unique(starts) for starts in blocks.starts[ranks].T]
        while math.prod(map(len, edges)) > _MOST_BINS:
            finest = max(range(len(edges)), key=lambda axis: len(edges[axis]))
            edges[finest] = edges[finest][::2]

        bins = np.zeros(len(ranks), np.int64)
        for axis, cuts in enumerate(edges):  # each (rank, bin) pair splits into one for each bin along this axis
            first = np.searchsorted(cuts, blocks.starts[ranks, axis], "right") - 1
            counts = np.searchsorted(cuts, blocks.stops[ranks, axis]) - first
            bases = bins * len(cuts) + first - (counts.cumsum() - counts)
            bins, ranks = bases.repeat(counts) + np.arange(counts.sum()), ranks.repeat(counts)
        sharing = np.bincount(bins)

        self._ranks = xp.asarray(ranks[np.argsort(bins)])
        self._first = xp.asarray(sharing.cumsum() - sharing) if len(bins) > len(sharing) else None
        self._starts, self._stops = xp.asarray(blocks.starts.T.copy()), xp.asarray(blocks.stops.T.copy())
        self._edges = [xp.asarray(cuts) for cuts in edges]
        self._tables = [
            xp.asarray(np.searchsorted(cuts, np.arange(length), "right") - 1)
            if len(cuts) > 1 and length <= _LONGEST_TABLE
            else None
            for cuts, length in zip(edges, self._shape, strict=True)
        ]

    def _inside(self, columns: list[Array]) -> Array:
        xp = self._xp
        bins = xp.zeros(len(columns[0]), np.int64)
        for column, cuts, table in zip(columns, self._edges, self._tables, strict=True):
            if len(cuts) > 1:
                bins *= len(cuts)
                bins += xp.searchsorted(cuts, column, "right") - 1 if table is None else table.take(column)
        if self._first is None:
            return self._ranks.take(bins)

        ranks, pending, places = xp.empty_like(bins), xp.arange(len(bins)), self._first.take(bins)
        while len(pending):
            ranks[pending] = tried = self._ranks.take(places)
            wrong = xp.zeros(len(pending), bool)
            for column, starts, stops in zip(columns, self._starts, self._stops, strict=True):
                wrong |= (column < starts.take(tried)) | (column >= stops.take(tried))
            again = xp.flatnonzero(wrong)
            pending, places, columns = pending[again], places[again] + 1, [column[again] for column in columns]
        return ranks


def owners_of(blocks: Decomposition, xp: Any) -> Owners:
    """The lookup for blocks that cover their array exactly."""
    if isinstance(blocks, GridDecomposition):
        return _GridOwners(blocks, xp)
    assert isinstance(blocks, TableDecomposition)
    return _TableOwners(blocks, xp)
