"""Where the rows of a migration go, and the arrays of one call on their way there or back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from shmem import _host
from shmem._device.arrays import FLAT, Buffer
from shmem._device.memory import from_pool
from shmem._engine.call import Call
from shmem._engine.program import ANYWHERE, DST, Program
from shmem._protocol.schedule import Box, Schedule
from shmem._routes.base import Span
from shmem._waiting.progress import Steps
from shmem.particles._departures import Departures
from shmem.particles._rows import Rows

_ALIGNMENT = 256  # of each array among the packed rows

Runs = list[tuple[int, int, int]]
"""For each peer: its rank, its first row, and the number of its rows."""


class Trip:
    """Rows start at home, in their old order. They arrive by source rank, and between the two lie packed by peer."""

    def __init__(self, rank: int, departures: Departures, arrivals: Mapping[int, int]) -> None:
        self.departures, self.staying = departures, departures.size - departures.total
        self.first_staying = sum(count for peer, count in arrivals.items() if peer < rank)
        """Among the rows that arrive."""
        self.count = self.staying + sum(arrivals.values())
        self.leaving = _runs(departures.counts, rank)
        self.arriving = _runs({**arrivals, rank: self.staying}, rank)


def _runs(counts: Mapping[int, int], rank: int) -> Runs:
    runs, start = [], 0
    for peer, count in sorted(counts.items()):
        if peer != rank:
            runs.append((peer, start, count))
        start += count
    return runs


class Cargo:
    """The arrays of one call, with all the memory and kernels that they need. Making it queues no work.

    Make it, and move its rows, with the call's stream as the current one.
    """

    def __init__(self, call: Call, trip: Trip, sources: Sequence[Buffer], *, back: bool = False) -> None:
        self._call, self._trip, self._back = call, trip, back
        backend, count = call.backend, trip.departures.size if back else trip.count
        self.results = tuple(from_pool(backend, (count, *each.array.shape[1:]), each.dtype) for each in sources)
        self._copies: list[tuple[Buffer, Buffer]] = []
        self._rows: list[Rows] = []
        self._arrived: list[Buffer] = []
        """The arrays in the order of arrival, which the exchange writes or reads."""
        self._widths: list[int] = []
        self._offsets: list[int] = []
        nbytes = 0
        for source, result in zip(sources, map(Buffer, self.results), strict=True):
            width = math.prod(source.array.shape[1:]) * source.dtype.itemsize
            usable = self._usable(source)
            home, arrived = (result, usable) if back else (usable, result)
            pitch = width if home.shape is FLAT else home.array.strides[0]
            self._rows.append(Rows(backend, home.address, pitch, width, arrived.address, filled=back))
            self._arrived.append(arrived)
            self._widths.append(width)
            self._offsets.append(nbytes)
            nbytes += -(-trip.departures.total * width // _ALIGNMENT) * _ALIGNMENT
        self._packed = Buffer(backend.xp.empty(nbytes, "u1"))
        call.keep(trip, self.results, self._packed, self._copies)

    def _usable(self, source: Buffer) -> Buffer:
        """The array, or room for a copy. Rows may be taken from any distance, but are sent only from plain memory."""
        backend = self._call.backend
        if self._back:
            is_usable = source.shape is FLAT and not (backend.cupy and source.on_host)
        else:
            is_usable = source.shape is FLAT or source.array[:1].flags.c_contiguous
        if is_usable or not source.nbytes:
            return source
        self._copies.append((copy := Buffer(backend.xp.empty(source.nbytes, "u1")), source))
        return copy

    def move_staying(self) -> None:
        """The first move. The departures must have been listed."""
        call, trip = self._call, self._trip
        if self._copies:
            call.backend.copy([(to.region(), source.region(), to.nbytes) for to, source in self._copies], call.stream)
        skipped = trip.departures.rows.address, trip.departures.total
        for rows, arrived, width in zip(self._rows, self._arrived, self._widths, strict=True):
            rows.move(arrived.address + trip.first_staying * width, trip.staying, *skipped)

    def move_leaving(self) -> None:
        """Before the exchange, or on the way back after it. The departures must have been sorted."""
        departures = self._trip.departures
        for rows, offset in zip(self._rows, self._offsets, strict=True):
            rows.move(self._packed.address + offset, departures.total, departures.by_rank.address)

    def addresses(self) -> list[int]:
        """Those that `add_joint_exchange` puts into a program."""
        return [each.address for each in self._arrived] if len(self._arrived) > 1 else []

    def add_joint_exchange(self, program: Program) -> None:
        """One for all arrays. Its boxes count from address 0 if there are several."""
        if len(self._arrived) == 1:
            self.add_exchange_for_each(program)
            return
        trip, packed, arrived = self._trip, [], []
        for width, offset, array in zip(self._widths, self._offsets, self._arrived, strict=True):
            packed += _boxes(trip.leaving, width, offset)
            arrived += _boxes(trip.arriving, width, array.address)
        self._add(program, (packed, Span(DST)), (arrived, Span(ANYWHERE)), strided=True)

    def add_exchange_for_each(self, program: Program) -> None:
        """One for each array. They need no table of boxes, and serve arrays at any addresses."""
        trip = self._trip
        for width, offset in zip(self._widths, self._offsets, strict=True):
            packed, arrived = (
                [Box(peer, count * width, FLAT, start * width) for peer, start, count in runs]
                for runs in (trip.leaving, trip.arriving)
            )
            self._add(program, (packed, Span(DST, offset=offset)), (arrived, program.further()), strided=False)

    def _add(
        self, program: Program, packed: tuple[list[Box], Span], arrived: tuple[list[Box], Span], *, strided: bool
    ) -> None:
        (sends, src), (receives, dst) = (arrived, packed) if self._back else (packed, arrived)
        program.exchange(Schedule(sends, receives, strided=strided, exposed=False), dst, src)

    def play(self, program: Program) -> Steps[None]:
        """The steps of a program that one of the two methods above has built."""
        return self._call.play(program, self._packed, None, *self._arrived)


def _boxes(runs: Runs, width: int, origin: int) -> list[Box]:
    return [
        Box(peer, count * width, _host.Shape([count * width], [1], 1, origin + start * width))
        for peer, start, count in runs
    ]
