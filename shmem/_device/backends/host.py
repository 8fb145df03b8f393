"""The host backend: NumPy arrays, and streams that run their work at once."""

from __future__ import annotations

import math
import os
import platform
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import _host
from shmem._arguments import brief
from shmem._device import labelled, machine
from shmem._device.arrays import Array, Buffer, Move, exposed_behind, host_view
from shmem._device.backends.base import ALIGNMENT, Backend, Block, HasStream, Properties, RawEvent, RawStream
from shmem.errors import ClosedError, OutOfMemoryError


class _NoStream:
    ptr = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        pass


class _HostEvent:
    def __init__(self) -> None:
        self._time = 0.0

    def record(self, stream: int) -> None:
        self._time = time.perf_counter()

    def block(self, stream: int) -> None:
        pass

    def done(self) -> bool:
        return True

    def seconds_until(self, later: _HostEvent) -> float:
        return later._time - self._time


class HostBackend(Backend):
    name, index, count, xp = "host", 0, 1, np

    def __init__(self) -> None:
        super().__init__()
        self.properties = Properties(
            name=machine.processor_name() or platform.machine(),
            multiprocessors=len(os.sched_getaffinity(0)),
            supports_double=True,
            integrated=True,
            pageable_access=True,
            priority_range=(0, -1),
        )
        self.high = self.low = self.side = _NoStream()

    def memory_info(self) -> tuple[int, int]:
        return machine.available_memory(), machine.total_memory()

    def stream(self, stream: object) -> RawStream:
        if stream is None:
            return self.high
        if not isinstance(stream, HasStream) or stream._backend.name != "host":
            raise TypeError(f"stream must be a shmem.Stream of the host backend, or None, not {brief(stream)}")
        if stream._raw is None:
            raise ClosedError("the stream's device has been closed")
        return stream._raw

    def new_stream(self, priority: int, non_blocking: bool) -> RawStream:
        return self.high

    def event(self, timing: bool, blocking: bool) -> RawEvent:
        return _HostEvent()

    def allocate(self, kind: str, nbytes: int) -> Block:
        return host_block(nbytes)

    def view(
        self,
        kind: str,
        pointer: int,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        strides: Sequence[int] | None,
        owner: object,
    ) -> Array:
        return labelled.label(host_view(pointer, shape, dtype, strides, owner, kind), dtype)

    def kind_of(self, buffer: Buffer) -> str:
        """All kinds are the same memory here, so `view` labels its arrays."""
        exposed = exposed_behind(buffer.array)
        return exposed.kind if exposed else "host"

    def copy(self, moves: list[Move], stream: RawStream) -> None:
        _host.copy(moves)

    def fill(self, buffer: Buffer, byte: int, stream: RawStream) -> None:
        fill_host(buffer, byte)


def host_block(nbytes: int) -> Block:
    # Linux grants more than it has, and kills the process that touches it.
    if nbytes > 1 << 24 and nbytes > (available := machine.available_memory()):
        raise OutOfMemoryError(f"{nbytes} bytes were asked for, and the host has {available} available")
    try:
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(str(error)) from None
    address = memory.ctypes.data + -memory.ctypes.data % ALIGNMENT
    return Block(address, address, memory)


def host_array(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An ordinary NumPy array, but aligned, and refused if the host cannot hold it."""
    block = host_block(math.prod(shape) * dtype.itemsize)
    return labelled.label(host_view(block.pointer, shape, dtype, None, block), dtype)


def fill_host(buffer: Buffer, byte: int) -> None:
    array, itemsize = buffer.array, buffer.dtype.itemsize
    host_view(buffer.pointer, (*array.shape, itemsize), np.dtype("u1"), (*array.strides, 1), array).fill(byte)
