"""Array intake: NumPy, CuPy and DLPack arrays as addresses and strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import _host
from shmem._arguments import brief
from shmem._device import dlpack, frameworks, labelled, records

Array = Any
"""A NumPy or CuPy array, or on the way in anything with `__dlpack__`."""

Region = tuple[int, _host.Shape, int]
"""An address, a shape, and a position in that shape's bytes."""

Move = tuple[Region, Region, int]
"""Destination, source and bytes."""

FLAT = _host.Shape((), (), 1, 0)


class Buffer:
    """An array, with what native code needs to know of it."""

    __slots__ = ("address", "array", "copied", "dtype", "nbytes", "on_host", "pointer", "shape", "size")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.dtype: np.dtype[Any] = array.dtype
        """For bfloat16 and the like, a stand-in, while a CuPy `array` calls them unsigned integers."""
        self.copied: str | None = None
        """Why `array` is a copy of the user's argument, if it is."""
        self.size: int = array.size
        self.nbytes: int = array.nbytes
        self.on_host = isinstance(array, np.ndarray)
        self.pointer: int = array.__array_interface__["data"][0] if self.on_host else array.data.ptr
        """The address for the host and for MPI."""
        self.address = self.pointer
        """The address for the backend's copies; 0 for pageable memory on a GPU backend."""
        self.shape = FLAT
        if not array.flags.c_contiguous:
            self.shape = _host.Shape(array.shape, array.strides, self.dtype.itemsize, 0)

    def region(self, start: int = 0) -> Region:
        return self.address, self.shape, start

    def span(self) -> tuple[int, int]:
        if self.shape.contiguous:
            return 0, self.nbytes
        return span(self.array.shape, self.array.strides, self.dtype.itemsize)

    def is_same(self, other: Buffer) -> bool:
        """Whether both are the same elements in the same order."""
        return (self.pointer, self.nbytes) == (other.pointer, other.nbytes) and (
            (self.shape.contiguous and other.shape.contiguous) or self.shape.tobytes() == other.shape.tobytes()
        )

    def is_run_of(self, whole: Buffer, start: int) -> bool:
        """Whether these are the elements of `whole` from `start` on, in C order. It must have that many."""
        if whole.shape.contiguous or not self.nbytes:
            return self.shape.contiguous and self.pointer == whole.pointer + start * whole.dtype.itemsize
        first, last = (np.unravel_index(index, whole.array.shape) for index in (start, start + self.size - 1))
        return self.is_same(Buffer(whole._outline()[tuple(slice(i, j + 1) for i, j in zip(first, last, strict=True))]))

    def overlaps(self, other: Buffer) -> bool:
        if self.shape is other.shape is FLAT:
            return max(self.pointer, other.pointer) < min(self.pointer + self.nbytes, other.pointer + other.nbytes)
        (low, nbytes), (other_low, other_nbytes) = self.span(), other.span()
        low, other_low = low + self.pointer, other_low + other.pointer
        if not (nbytes and other_nbytes and low < other_low + other_nbytes and other_low < low + nbytes):
            return False
        try:
            return bool(np.shares_memory(self._outline(), other._outline(), max_work=1_000_000))  # type: ignore[arg-type, unused-ignore]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> Array:
        """A NumPy array over the same addresses, never to be read."""
        return host_view(self.pointer, self.array.shape, self.dtype, self.array.strides, None)


class _Exposed:
    """Shows NumPy a range of addresses, and keeps their owner alive."""

    def __init__(self, address: int, nbytes: int, owner: object, kind: str, dtype: np.dtype[Any]) -> None:
        self.owner, self.kind, self.dtype = owner, kind, dtype
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}


def span(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> tuple[int, int]:
    """The lowest offset from the first element that an array touches, and the bytes from there on."""
    if strides is None or 0 in shape:
        return 0, math.prod(shape) * itemsize
    reach = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(map(abs, reach)) + itemsize


def host_view(
    address: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    strides: Sequence[int] | None,
    owner: object,
    kind: str = "host",
) -> Array:
    low, nbytes = span(shape, strides, dtype.itemsize)
    memory = np.asarray(_Exposed(address + low, max(nbytes, 1), owner, kind, dtype))
    return np.ndarray(shape, dtype, memory, -low, strides if nbytes else None)


def exposed_behind(array: object) -> _Exposed | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _Exposed) else None


def original_dtype(array: Array) -> np.dtype[Any]:
    """The dtype that the array's memory was made with, behind any number of views."""
    dtype: np.dtype[Any] = array.dtype
    while array is not None:
        if isinstance(found := getattr(array, "dtype", None), np.dtype):
            dtype = found
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return dtype


def owner_of(array: Array) -> object:
    """The `owner` that the array's memory was given when shmem wrapped it, if any."""
    if not isinstance(array, np.ndarray):
        return getattr(array.data.mem, "_owner", None)
    exposed = exposed_behind(array)
    return exposed and exposed.owner


def take_in(value: Any, name: str, cupy: Any, *, written: bool = False) -> Buffer:
    """An array argument, on its own memory unless `copied` says otherwise. `cupy` is None on the host backend.

    With `written`, a tensor counts as overwritten from now on. A request does not say so again at its end, since
    all views of a tensor share one version, and the others may be in use by then.
    """
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost. Pass its .data and .mask apart")
    copied = None
    if isinstance(value, np.ndarray):
        buffer = Buffer(np.asarray(value))
    elif cupy and isinstance(value, cupy.ndarray):
        buffer = Buffer(value)
        if is_stand_in(buffer.dtype):
            buffer.array = labelled.bits_of(value)
    elif isinstance(value, np.generic):
        copied = "is a NumPy scalar, which is a copy. Pass a view such as a[3:4]"
        buffer = Buffer(np.array(value))
    elif written and (framework := frameworks.immutable_in(value.__class__)):
        raise TypeError(
            f"{name} must be writable in place, but {framework}'s arrays are immutable. Pass a NumPy or CuPy array, "
            "and convert that afterwards"
        )
    elif frameworks.is_lazy(value):
        copied = "is a lazily negated or conjugated tensor. Pass the tensor that it views, or a resolved copy"
        buffer = _import(value.clone(), name, cupy)
    else:
        buffer = _import(value, name, cupy, written=written)
    buffer.copied = copied
    check_movable(buffer.dtype, name)
    if written and copied:
        raise TypeError(f"{name} must be writable in place, but {copied}")
    if written:
        check_writable(buffer.array, name)
        if buffer.array is not value:
            frameworks.mark_overwritten(value)
    return buffer


def _import(value: Any, name: str, cupy: Any, *, written: bool = False) -> Buffer:
    if frameworks.is_tracer(value):
        raise TypeError(f"{name} has no memory while JAX traces a function. Call the functions of shmem.jax there")
    if not hasattr(value, "__dlpack__") or not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{name} must be a NumPy, CuPy or DLPack array, not {type(value).__name__}")
    on_host = not dlpack.on_gpu(value)
    if not on_host and not cupy:
        raise TypeError(f"{name} is in GPU memory, but the backend is host. Copy it, or choose a GPU backend")
    export = dlpack.Export(value)
    try:
        frameworks.wait_until_ready(value)
        array = _import_host(export) if on_host else cupy.from_dlpack(export)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
    if written and export.read_only:  # CuPy ignores the flag
        raise ValueError(f"{name} is read-only")
    if written and export.copied:
        raise TypeError(f"{name} must be writable in place, but {type(value).__name__} exports only a copy of it")
    if export.stand_in is None:
        return Buffer(array)
    buffer = Buffer(array.view(export.stand_in) if on_host else array)
    buffer.dtype = export.stand_in
    return buffer


def _import_host(value: Any) -> Array:
    array = np.from_dlpack(value)
    if array.flags.writeable:
        return array
    # NumPy marks read-only whatever comes through DLPack before 1.0, which had no such flag. A
    # producer that really is read-only refuses that older protocol.
    try:
        value.__dlpack__()
    except BufferError:
        return array
    return host_view(array.ctypes.data, array.shape, array.dtype, array.strides, array)


def is_stand_in(dtype: np.dtype[Any]) -> bool:
    """Whether it stands for a type that NumPy lacks, such as PyTorch's bfloat16."""
    return dtype.names is not None and dlpack.lacking_name(dtype) is not None


def dtype_label(dtype: np.dtype[Any]) -> str:
    """The name by which the user knows it."""
    return dlpack.lacking_name(dtype) or str(dtype)


def is_same_type(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """Whether they are equal, or a stand-in and the dtype of ml_dtypes for the same type."""
    if first == second:
        return True
    name = dlpack.lacking_name(first)
    return name is not None and name == dlpack.lacking_name(second)


def check_movable(dtype: np.dtype[Any], name: str) -> None:
    if dtype.hasobject:
        raise TypeError(f"{name} has dtype {dtype}: Python objects cannot move between processes")


def check_writable(array: Array, name: str) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    dtype = array.dtype
    if dtype.names and records.gaps(dtype) and not records.gaps_are_padding(dtype, original_dtype(array)):
        raise ValueError(
            f"{name} selects some fields, {brief(dtype.names)}, of larger items, and whole items move. Pass one field, "
            "or all. If the other bytes are padding, allocate the array with this dtype, or give them a field"
        )
    if array.flags.c_contiguous:
        return
    reach = array.dtype.itemsize
    for stride, n in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if stride < reach and not _elements_are_apart(array):
            raise ValueError(f"{name} has strides {array.strides}, so that its elements overlap each other")
        reach += (n - 1) * stride


def _elements_are_apart(array: Array) -> bool:
    """Exact, for axes that interleave. Only `as_strided` and broadcasting make such arrays."""
    if 0 in (stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1):
        return False
    axes = np.ix_(*(np.arange(n) * stride for n, stride in zip(array.shape, array.strides, strict=True)))
    return bool((np.diff(np.sort(sum(axes), axis=None)) >= array.dtype.itemsize).all())


def check_same_dtype(dst: Buffer, src: Buffer) -> None:
    if not is_same_type(dst.dtype, src.dtype):
        ours, theirs = dtype_label(dst.dtype), dtype_label(src.dtype)
        raise TypeError(f"dst has dtype {ours} and src has {theirs}. Nothing is cast: make them equal")


def check_alike(dst: Buffer, src: Buffer) -> None:
    check_same_dtype(dst, src)
    if dst.size != src.size:
        raise ValueError(f"dst has {dst.size} elements and src has {src.size}. They must have equally many")


def check_apart(dst: Buffer, src: Buffer) -> None:
    if dst.overlaps(src):
        raise ValueError("dst and src overlap in memory. Pass separate arrays")


def as_dtype(value: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(value)
    check_movable(dtype, "the array")
    return dtype


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
