"""Local memory of every kind: allocation, copies and fills."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shmem import _settings
from shmem._arguments import as_int, as_shape, brief
from shmem._device import labelled
from shmem._device.arrays import FLAT, Array, as_dtype, check_alike, dtype_label
from shmem._device.backends import Backend
from shmem._device.backends.base import KINDS, Block
from shmem._device.backends.host import fill_host, host_array
from shmem._device.operands import Operands
from shmem.errors import OutOfMemoryError

_ADDRESSABLE = 1 << 62  # bytes


class Room:
    """Memory at which a team's programs take turns. It grows, and an outgrown block stays with those that use it."""

    def __init__(self, backend: Backend, kind: str) -> None:
        self._backend, self._kind, self.nbytes = backend, kind, 0
        self._block: Block | None = None

    def reserve(self, nbytes: int) -> Block:
        if self._block is None or self.nbytes < nbytes:
            nbytes = max(1 << (nbytes - 1).bit_length(), 1 << 18)
            self._block, self.nbytes = self._backend.allocate(self._kind, nbytes), nbytes
        return self._block

    def close(self) -> None:
        self._block, self.nbytes = None, 0


def describe(backend: Backend, shape: object, dtype: Any, kind: object) -> tuple[tuple[int, ...], np.dtype[Any], str]:
    """The checked arguments of an allocation."""
    dtype, kind = as_dtype(dtype), _settings.choice("kind", kind, KINDS)
    shape, dtype = as_shape(shape) + dtype.shape, np.empty(0, dtype.base).dtype
    if math.prod(min(n, _ADDRESSABLE) for n in shape) * max(dtype.itemsize, 1) >= _ADDRESSABLE:
        raise OutOfMemoryError(f"no machine holds an array of shape {brief(shape)}")
    if backend.cupy and kind != "pinned":
        try:
            with backend.current():
                backend.xp.empty(0, labelled.unsigned(dtype))
        except ValueError as error:
            raise TypeError(
                f"CuPy has no arrays of dtype {dtype_label(dtype)}. Only pinned and ordinary NumPy arrays can hold it"
            ) from error
    return shape, dtype, kind


def empty(backend: Backend, shape: object, dtype: Any, kind: object) -> Array:
    shape, dtype, kind = describe(backend, shape, dtype, kind)
    block = backend.allocate(kind, math.prod(shape) * dtype.itemsize)
    return backend.view(kind, block.pointer, shape, dtype, None, block)


def from_pool(backend: Backend, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new array for the user, which the array module allocates on its current device and stream."""
    return labelled.label(backend.xp.empty(shape, labelled.unsigned(dtype)), dtype, backend.cupy)


def resize(backend: Backend, array: object, shape: object) -> Array:
    operands = Operands.on(backend, None)
    old = operands.take(array, "a")
    kind = backend.kind_of(old)
    if kind == "host" and old.on_host:
        new = host_array(describe(backend, shape, old.dtype, "pinned")[0], old.dtype)
    else:
        new = empty(backend, shape, old.dtype, kind if kind in KINDS else "device")
    to, source = operands.reach(operands.take(new, "a"), written=True), operands.reach(old)
    backend.copy([((to.address, FLAT, 0), source.region(), min(to.nbytes, old.nbytes))], operands.stream)
    backend.hold(operands.stream, to.array, source.array)
    backend.finish(operands.stream)
    backend.reap()
    operands.finish()
    return new


def copy(backend: Backend, dst: object, src: object, stream: object) -> None:
    operands = Operands.on(backend, stream)
    to, source = operands.take(dst, "dst", written=True), operands.take(src, "src")
    check_alike(to, source)
    pageable = to.nbytes and not (to.address and source.address)
    hands_over = backend.cupy and to.on_host and stream is None
    if (pageable or hands_over) and not operands.captured:
        backend.finish(operands.stream)  # the stream may be writing the other array
        if to.on_host:
            backend.raise_faults()
    if pageable and to.on_host and source.on_host:
        to.array[...] = source.array.view(to.dtype).reshape(to.array.shape)
    elif pageable and to.shape.contiguous and source.shape.contiguous and not operands.captured:
        backend.transfer([((to.pointer, FLAT, 0), (source.pointer, FLAT, 0), to.nbytes)], operands.stream)
        backend.finish(operands.stream)
    else:
        operands.copy(to, source)
    if stream is None and not operands.captured:
        backend.finish(operands.stream)
        backend.reap()


def memset(backend: Backend, array: object, byte: object, stream: object) -> None:
    value = as_int(byte, "byte")
    if not 0 <= value <= 255:
        raise ValueError(f"byte must be from 0 to 255, not {value}")
    operands = Operands.on(backend, stream)
    buffer = operands.take(array, "a", written=True)
    if not buffer.nbytes:
        return
    if buffer.address:
        backend.fill(buffer, value, operands.stream)
        backend.hold(operands.stream, buffer.array)
    if (stream is None and not operands.captured) or not buffer.address:
        backend.finish(operands.stream)
        backend.reap()
    if not buffer.address:
        fill_host(buffer, value)


def to_host(backend: Backend, array: object) -> Array:
    operands = Operands.on(backend, None)
    source = operands.take(array, "a")
    backend.finish(operands.stream)
    backend.raise_faults()
    result = np.empty(source.array.shape, source.dtype)
    copy(backend, result.view(source.array.dtype), source.array, None)
    return labelled.label(result, source.dtype)
