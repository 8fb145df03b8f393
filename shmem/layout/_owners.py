"""Which rank owns a cell or a position, for millions at once. This describes the blocks to `owners.h`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._device import kernels
from shmem._device.arrays import Array
from shmem._device.backends import Backend
from shmem._device.backends.base import RawStream
from shmem.layout._blocks import Decomposition, GridDecomposition, TableDecomposition

_MOST_BINS = 1 << 20
_LONGEST_TABLE = 1 << 20  # along a longer axis, bins are found by binary search
_NARROW_BITS = 30  # axes up to this long take 32-bit arithmetic
_THREAD_VALUES = 12  # the loads that a thread has in flight

# The structs of owners.h.
_DIVISOR = np.dtype([(name, "i8") for name in ("value", "factor", "shift")])
_AXIS = np.dtype(
    [(name, "i8") for name in ("length", "is_periodic", "parts", "by_cell", "edges", "origin", "step", "rest")]
    + [("longer", _DIVISOR), ("shorter", _DIVISOR)]
)
_BINS = np.dtype([(name, "i8") for name in ("ranks", "first", "bounds")])


class Owners:
    """Maps cells and positions to ranks, for blocks that cover their array exactly. A grid needs no table."""

    def __init__(self, blocks: Decomposition, backend: Backend) -> None:
        self._backend, self._shape = backend, blocks.shape
        self._lookup = np.zeros(1, [("bins", _BINS), ("axes", _AXIS, (len(blocks.shape),))])
        self._lookups: dict[tuple[bool, ...], NDArray[Any]] = {}
        self._axes = self._lookup["axes"][0]
        self._axes["length"] = blocks.shape
        self._is_wide = max(blocks.shape) > 1 << _NARROW_BITS
        self._tables: list[Array] = []
        if isinstance(blocks, GridDecomposition):
            self._describe_grid(blocks)
        elif all(blocks.shape):
            assert isinstance(blocks, TableDecomposition)
            self._describe_table(blocks)

    def _describe_grid(self, blocks: GridDecomposition) -> None:
        self._is_wide = max(length for length, _ in blocks.origins()) > 1 << _NARROW_BITS
        for axis, (length, kept), parts in zip(self._axes, blocks.origins(), blocks.grid, strict=True):
            share, rest = divmod(length, parts)
            axis["parts"], axis["origin"], axis["step"], axis["rest"] = parts, kept.start, kept.step, rest
            axis["longer"], axis["shorter"] = _divisor(share + 1), _divisor(max(share, 1))

    def _describe_table(self, blocks: TableDecomposition) -> None:
        edges, ranks, first = _bins_of(blocks)
        for axis, cuts in zip(self._axes, edges, strict=True):
            axis["parts"], axis["edges"] = len(cuts), self._upload(cuts)
            if len(cuts) > 1 and axis["length"] <= _LONGEST_TABLE:
                axis["by_cell"] = self._upload(np.arange(len(cuts)).repeat(np.diff(cuts, append=axis["length"])))
        bins = self._lookup["bins"]
        bins["ranks"] = self._upload(ranks)
        if len(ranks) > len(first):
            bins["first"], bins["bounds"] = self._upload(first), self._upload(np.dstack([blocks.starts, blocks.stops]))

    def _upload(self, table: NDArray[Any]) -> int:
        buffer = self._backend.upload(np.ascontiguousarray(table, np.int64))
        self._tables.append(buffer.array)
        return int(buffer.address)

    def _lookup_for(self, periodic: tuple[bool, ...]) -> NDArray[Any]:
        if periodic not in self._lookups:
            lookup = self._lookup.copy()
            lookup["axes"]["is_periodic"] = periodic
            self._lookups[periodic] = lookup
        return self._lookups[periodic]

    def __call__(self, values: Array, periodic: tuple[bool, ...], stream: RawStream) -> Array:
        """The int64 ranks, or -1, for an `xp` array of shape `(..., ndim)`: of integer cells, or of float positions.

        `stream` is the current one. Only positions wrap.
        """
        xp = self._backend.xp
        if 0 in self._shape or not values.size:
            return xp.full(values.shape[:-1], -1, np.int64)
        rows, ranks = values.reshape(-1, len(self._shape)), xp.empty(values.shape[:-1], np.int64)
        lookup = self._lookup_for(periodic)
        if xp is np:
            given = rows.ctypes.data, rows.dtype.str[1:], rows.shape, rows.strides
            _host.find_owners(ranks.ctypes.data, *given, lookup.ctypes.data, self._is_wide)
            return ranks
        ndim = len(self._shape)
        kernel = kernels.load(self._backend, kernel_text(rows.dtype, ndim, is_wide=self._is_wide), "find_owners")
        grid = -(-len(rows) // (kernels.THREADS * _thread_rows(ndim)))
        numbers = map(np.int64, (len(rows), *rows.strides))
        kernel((grid,), (kernels.THREADS,), (ranks, np.uint64(rows.data.ptr), *numbers, lookup))
        if self._tables:
            self._backend.hold(stream, self._tables)
        return ranks


def kernel_text(dtype: np.dtype[Any], ndim: int, *, is_wide: bool) -> str:
    types = {"VALUE": kernels.c_type(dtype), "INDEX": "long long" if is_wide else "int"}
    return kernels.source("layout/owners.hip", **types, NDIM=ndim, THREADS=kernels.THREADS, ROWS=_thread_rows(ndim))


def _thread_rows(ndim: int) -> int:
    return min(max(_THREAD_VALUES // ndim, 1), 8)


def _divisor(value: int) -> tuple[int, int, int]:
    """With a factor of 32 bits and a shift, so that `n * factor >> shift` is `n // value` for all narrow `n`."""
    shift = _NARROW_BITS + (value - 1).bit_length()
    return value, (1 << shift) // value + 1, shift


def _bins_of(blocks: TableDecomposition) -> tuple[list[NDArray[Any]], NDArray[Any], NDArray[Any]]:
    """Cuts the array into bins. Returns each axis's edges, the ranks bin after bin, and each bin's place among those.

    Usually every edge of a block is used, and a bin has one rank. If that would make too many bins, some edges are
    left out, and a cell tries the ranks of its bin in turn.
    """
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
    return edges, ranks[np.argsort(bins)], sharing.cumsum() - sharing
