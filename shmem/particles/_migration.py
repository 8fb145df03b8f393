"""Sending the rows of arrays to the ranks that they name. Only rows that leave are sorted and packed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from shmem import _host
from shmem._arguments import nested_shape
from shmem._device import kernels, memory
from shmem._device.arrays import Array, Buffer, c_strides
from shmem._engine.call import Call
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Op, Signature, dtype_code, dtype_name, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.particles._departures import Departures, DeviceDepartures, HostDepartures

_TILE_ROWS, _TILE_WORDS = 2048, 4096  # the most that a block of the kernel takes
_WORDS = {**kernels.UNSIGNED, 16: "uint4"}


def migrate(call: Call, ranks: object, arrays: Sequence[object]) -> Steps[tuple[Array, ...]]:
    """Checks the arguments, and returns the steps."""
    if call.captured:
        raise UnsupportedError("the host must learn how many rows arrive, so this cannot be captured in a graph")
    call.stay()
    if isinstance(ranks, list | tuple | range):  # check them before they are copied
        listed = nested_shape(ranks)
        if len(listed) > 1:
            raise ValueError(f"ranks has shape {listed}, but must have one axis: a rank for each row")
        if arrays and (rows := call.take(arrays[0], "arrays[0]").array.shape)[:1] != listed:
            raise ValueError(f"arrays[0] has shape {rows}, but must have a row for each of the {listed[0]} ranks")
    targets = _take_ranks(call, ranks)
    buffers = [_take_rows(call, array, f"arrays[{i}]", targets.size) for i, array in enumerate(arrays)]
    kinds = ", ".join(f"{dtype_name(buffer.dtype)} {buffer.array.shape[1:]}" for buffer in buffers)
    signature = Signature(Op.MIGRATE, dtype_code(buffers[0].dtype) if buffers else 0, len(buffers), fingerprint(kinds))
    return _steps(call, targets, buffers, signature, f"rows of {kinds}" if buffers else "no arrays")


def _take_ranks(call: Call, ranks: object) -> Buffer:
    buffer = call.take(np.asarray(ranks) if isinstance(ranks, list | tuple | range) else ranks, "ranks")
    if buffer.dtype.kind not in "iu" and buffer.size:
        raise TypeError(f"ranks has dtype {buffer.dtype}, but integers are expected")
    if buffer.array.ndim != 1:
        raise ValueError(f"ranks has shape {buffer.array.shape}, but must have one axis: a rank for each row")
    return buffer


def _take_rows(call: Call, array: object, name: str, count: int) -> Buffer:
    buffer = call.take(array, name)
    if buffer.array.shape[:1] != (count,):
        raise ValueError(f"{name} has shape {buffer.array.shape}, but must have a row for each of the {count} ranks")
    if call.backend.cupy and buffer.on_host:
        memory.describe(call.backend, (), buffer.array.dtype, "device")  # raises unless CuPy has the dtype
    return call.reach(buffer)


def _steps(
    call: Call, ranks: Buffer, buffers: Sequence[Buffer], signature: Signature, detail: str
) -> Steps[tuple[Array, ...]]:
    state, backend = call.state, call.backend
    departures_type, rows_type = (DeviceDepartures, _DeviceRows) if backend.cupy else (HostDepartures, _HostRows)
    yield from state.settle(call.stream)  # CuPy's own wait would neither poll MPI nor let Ctrl-C through
    try:
        with backend.current(), call.stream:
            departures = departures_type(backend, ranks.array, state.rank, state.size)
            sources = [rows_type(call, buffer) for buffer in buffers]
    except Exception as error:
        raise (yield from call.refuse(error)) from None
    call.keep(departures, sources)

    arrivals = yield from call.announce(signature, departures.counts, detail)
    counts = dict(sorted({**arrivals, state.rank: ranks.size - departures.total}.items()))
    first = sum(count for peer, count in arrivals.items() if peer < state.rank)
    try:
        with backend.current(), call.stream:
            results = [rows.empty(sum(counts.values())) for rows in sources]
            departures.list_rows()
            for rows, result in zip(sources, results, strict=True):  # most of a GPU's work, which hides what follows
                rows.take_staying(result.array[first : first + counts[state.rank]], departures)
            packed = [rows.empty(departures.total) for rows in sources]
            sends, receives = _boxes(packed, departures.counts, state.rank), _boxes(results, counts, state.rank)
            exchange = call.exchange(Schedule(sends, receives, strided=True, exposed=False), signature, None, None)
            order = departures.by_rank()
            for rows, to in zip(sources, packed, strict=True):
                rows.take(to.array, order)
    except Exception as error:
        yield from call.conclude(error)
    call.keep(results, packed)
    yield from call.conclude(None)
    yield from exchange
    return tuple(result.array for result in results)


def _boxes(arrays: Sequence[Buffer], counts: Mapping[int, int], rank: int) -> list[Box]:
    """For arrays that hold each peer's rows in turn. One exchange spans them all, so boxes count from address 0."""
    boxes: list[Box] = []
    starts = list(itertools.accumulate(counts.values(), initial=0))
    for buffer in arrays:
        width = c_strides(buffer.array.shape, buffer.dtype.itemsize)[0]
        for (peer, count), start in zip(counts.items(), starts, strict=False):
            if peer != rank:
                boxes.append(
                    Box(peer, count * width, _host.Shape([count * width], [1], 1, buffer.address + start * width))
                )
    return boxes


class _HostRows:
    """One of the call's arrays. Once it is made, taking rows from it needs no further memory."""

    def __init__(self, call: Call, buffer: Buffer) -> None:
        self._array = np.require(buffer.array, requirements=["C", "A"])

    def empty(self, count: int) -> Buffer:
        return Buffer(np.empty((count, *self._array.shape[1:]), self._array.dtype))

    def take(self, to: Array, rows: Array) -> None:
        if to.nbytes:
            self._array.take(rows, 0, to, "clip")  # any other mode copies twice, or divides

    def take_staying(self, to: Array, departures: Departures) -> None:
        assert isinstance(departures, HostDepartures)
        self.take(to, departures.staying)


class _DeviceRows:
    """The same on a GPU. Rows may lie at any distance, but one that has gaps in itself is packed first."""

    def __init__(self, call: Call, buffer: Buffer) -> None:
        array, self._xp = buffer.array, call.backend.xp
        self._trailing, self._dtype = array.shape[1:], array.dtype
        self._source, pitch, width = buffer, array.strides[0], math.prod(self._trailing) * array.dtype.itemsize
        if buffer.nbytes and not array[:1].flags.c_contiguous:
            self._source, pitch = call.temporary(buffer.nbytes), width
            call.backend.copy([(self._source.region(), buffer.region(), buffer.nbytes)], call.stream)
        word = math.gcd(self._source.address, pitch, width, 16)
        self._pitch, self._width = pitch // word, width // word
        text = kernels.source("particles/take_rows.hip", WORD=_WORDS[word], TILE_ROWS=_TILE_ROWS)
        self._kernel = kernels.load(call.backend, text, "take_rows")

    def empty(self, count: int) -> Buffer:
        return Buffer(self._xp.empty((count, *self._trailing), self._dtype))

    def take(self, to: Array, rows: Array, listed: int = -1) -> None:
        if total := len(to) * self._width:
            tile = min(_TILE_ROWS * self._width, _TILE_WORDS)
            addresses = map(np.uint64, (to.data.ptr, self._source.address))
            numbers = map(np.int64, (self._pitch, self._width, total, tile))
            self._kernel((-(-total // tile),), (kernels.THREADS,), (*addresses, *numbers, rows, np.int64(listed)))

    def take_staying(self, to: Array, departures: Departures) -> None:
        self.take(to, departures.rows, len(departures.rows))
