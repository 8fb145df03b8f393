"""A short trial of peer stores, polled flags and atomics on GPUs that have mapped each other.

A mapping that opens proves little: with some PCIe and IOMMU settings peer stores vanish, and on
AMD a cache can hide them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmem import _host
from shmem._comm.group import Group
from shmem._comm.topology import Topology
from shmem._device.arrays import FLAT, Buffer
from shmem._device.backends import GpuBackend
from shmem._device.backends.base import Atomic
from shmem._heap.sharing import IPC_GRAIN
from shmem._protocol.signature import Op, Signature
from shmem._waiting.progress import Steps
from shmem.errors import DeviceError

TIME_LIMIT = 5.0  # seconds
_INCREMENTS = 100
_WORD = np.dtype(np.int64)
# Offsets in the trial memory, behind the mailbox.
_STATE, _COUNTER, _TOKENS = (IPC_GRAIN // 2 + offset for offset in (0, 4096, 8192))


class Finding(NamedTuple):
    """What the trial showed on one rank."""

    fault: str | None
    """Why it cannot use the direct route."""
    lost_updates: bool
    """Whether its counter missed atomic additions."""


def run(group: Group, backend: GpuBackend, topology: Topology, addresses: Sequence[int]) -> Steps[list[Finding]]:
    """Run the trial, and return every rank's finding. Collective.

    `addresses` is the trial memory of this rank's clique, or empty if it is alone.
    """
    clique, seat = topology.cliques[group.rank], topology.seat(group.rank)
    trial = _Trial(backend, addresses, seat)
    polls = len(clique) <= backend.native.MAX_KERNEL_RANKS and not any(map(topology.time_slices, clique))
    fault = None
    for stage in (trial.warm_cache, trial.store, trial.check_stores, trial.check_flags if polls else None):
        try:
            found = stage() if stage and addresses else None
        except DeviceError as error:
            found = f"met a runtime error ({error})"
        fault = fault or found
        yield from group.barrier("init")
    return (yield from group.gather("init", Finding(fault, trial.lost_updates)))


class _Trial:
    def __init__(self, backend: GpuBackend, addresses: Sequence[int], seat: int) -> None:
        self._backend, self._addresses, self._seat = backend, addresses, seat
        self._size = len(addresses)
        self.lost_updates = False

    def _read(self, offset: int, count: int) -> list[int]:
        backend = self._backend
        words = Buffer(backend.pinned_temporary((count,), _WORD))
        backend.copy([(words.region(), (self._addresses[self._seat], FLAT, offset), words.nbytes)], backend.side)
        backend.finish(backend.side)
        return list(words.array.tolist())

    def _tokens(self, sender: int) -> list[int]:
        return [(sender + 1) << 32 | receiver for receiver in range(self._size)]

    def _outgoing(self) -> Buffer:
        tokens = Buffer(self._backend.pinned_temporary((self._size,), _WORD))
        tokens.array[...] = self._tokens(self._seat)
        return tokens

    def _expected(self) -> list[int]:
        return [self._tokens(sender)[self._seat] for sender in range(self._size)]

    def warm_cache(self) -> str | None:
        """Read the old values first, so that a stale cache would show."""
        return "found its memory not cleared" if any(self._read(_TOKENS, self._size)) else None

    def store(self) -> str | None:
        """Write a token to every peer, and add to the first rank's counter."""
        backend, tokens, stream = self._backend, self._outgoing(), self._backend.side
        slot = _TOKENS + 8 * self._seat
        backend.copy([((to, FLAT, slot), tokens.region(8 * j), 8) for j, to in enumerate(self._addresses)], stream)
        counter = self._addresses[0] + _COUNTER
        backend.native.atomic(backend.index, counter, 8, Atomic.ADD, 1, 0, 0, _INCREMENTS, stream.ptr)
        backend.finish(stream)
        return None

    def check_stores(self) -> str | None:
        self.lost_updates = self._seat == 0 and self._read(_COUNTER, 1) != [_INCREMENTS * self._size]
        return None if self._read(_TOKENS, self._size) == self._expected() else "did not see its peers' stores"

    def check_flags(self) -> str | None:
        """Run exchanges that end only if running kernels see each other's flags."""
        backend, size, own = self._backend, self._size, self._addresses[self._seat]
        roster = _host.Roster(_host.Geometry(self._seat, size, 8, 0), range(size), range(size), _host.Atlas())
        channel = backend.native.Channel(backend.index, roster, self._addresses, own + _STATE, 1, 1, False, TIME_LIMIT)
        src, dst = self._outgoing(), Buffer(backend.pinned_temporary((size,), _WORD))
        dst.array[...] = 0
        traffic = [number for seat in range(size) for number in (8 * seat, 8) * 2]
        exchange = _host.Exchange(self._seat, traffic, 0, False, FLAT, FLAT, 0, 0, (0, 0))
        exchange.bind(Signature(Op.ALLTOALL), 0, dst.address, src.address)
        for _ in range(3):  # the third reuses the first one's slots
            channel.start(exchange, backend.side.ptr, False)
        backend.hold(backend.side, dst, src)
        backend.finish(backend.side)
        if channel.stall():
            return f"did not see its peers' flags from a running kernel within {TIME_LIMIT:g} s"
        return None if dst.array.tolist() == self._expected() else "read stale data behind a flag"
