"""The rows that leave a rank in a migration. They are counted first, since the peers wait for the counts."""

from __future__ import annotations

import abc

import numpy as np

from shmem._device import kernels
from shmem._device.arrays import Array, Buffer
from shmem._device.backends import Backend

_THREAD_ROWS = 8
_RUN_BLOCKS = 64


class Departures(abc.ABC):
    """A row's key is its rank, or the team's size if that lies outside the team."""

    rows: Buffer
    """In their old order, once they are listed."""
    by_rank: Buffer
    """By the rank that they go to, and then in their old order, once they are sorted."""
    _keys: Array

    def __init__(self, backend: Backend, ranks: Array, own: int, size: int) -> None:
        self._backend, self._own, self._team_size = backend, own, size
        self.size = len(ranks)
        """All rows, with those that stay."""
        if isinstance(ranks, np.ndarray):
            ranks = backend.xp.asarray(ranks.astype(ranks.dtype.newbyteorder("="), copy=False))
        self._ranks: Array = ranks
        self._key_type = np.min_scalar_type(size)  # a radix sort's time goes with the width of its keys
        by_key = self._count() if len(ranks) else np.zeros(size + 1, np.int64)
        if by_key[size]:
            found = self._ranks.get() if backend.cupy else self._ranks
            row = int(np.argmax(found.astype(np.uint64) >= size))
            raise ValueError(f"ranks[{row}] is {found[row]}, outside the team, whose ranks are 0 to {size - 1}")
        peers = np.flatnonzero(by_key)
        self.counts: dict[int, int] = dict(zip(peers.tolist(), by_key[peers].tolist(), strict=True))
        self.total = sum(self.counts.values())

    @abc.abstractmethod
    def _count(self) -> Array:
        """In NumPy, the number of rows that leave for each key."""

    @abc.abstractmethod
    def list_rows(self) -> None:
        """Sets `rows`."""

    def sort(self) -> None:
        """Sets `by_rank` from the listed rows, and lets go of the user's ranks."""
        self.by_rank = self.rows
        if len(self.counts) > 1:
            self.by_rank = Buffer(self.rows.array.take(self._backend.xp.argsort(self._keys, kind="stable")))
        self._ranks = self._keys = None


class HostDepartures(Departures):
    rows = Buffer(np.empty(0, np.int64))

    def _count(self) -> Array:
        self.rows = Buffer(np.flatnonzero(self._ranks != np.int64(self._own)))
        unsigned = self._ranks.take(self.rows.array).astype(np.uint64)  # a negative rank becomes a huge one
        self._keys = np.minimum(unsigned, np.uint64(self._team_size)).astype(self._key_type)
        return np.bincount(self._keys, minlength=self._team_size + 1)

    def list_rows(self) -> None:
        """Counting has listed them."""


class DeviceDepartures(Departures):
    def _launch(self, function: str, *arrays: Array) -> None:
        ranks = self._ranks
        types = {"RANK": kernels.c_type(ranks.dtype), "KEY": kernels.c_type(self._key_type)}
        sizes = {"THREADS": kernels.THREADS, "ROWS": _THREAD_ROWS, "RUN": _RUN_BLOCKS}
        kernel = kernels.load(self._backend, kernels.source("particles/leaving.hip", **types, **sizes), function)
        numbers = np.int64(ranks.strides[0]), np.int64(self.size), np.int32(self._own), np.int32(self._team_size)
        kernel((len(self._by_block),), (kernels.THREADS,), (np.uint64(ranks.data.ptr), *numbers, *arrays))

    def _count(self) -> Array:
        xp = self._backend.xp
        keys, blocks = self._team_size + 1, -(-self.size // (kernels.THREADS * _THREAD_ROWS))
        sums = xp.zeros(keys + blocks + -(-blocks // _RUN_BLOCKS), np.int64)
        by_key, self._by_block, self._by_run = sums[:keys], sums[keys : keys + blocks], sums[keys + blocks :]
        self._launch("count_leaving", by_key, self._by_block, self._by_run)
        return by_key.get()

    def list_rows(self) -> None:
        xp = self._backend.xp
        self.rows, self._keys = Buffer(xp.empty(self.total, np.int64)), xp.empty(self.total, self._key_type)
        if self.total:
            self._launch("list_leaving", self._by_block, self._by_run, self.rows.array, self._keys)
