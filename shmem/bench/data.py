"""Random data that any rank can work out, made and compared on the device."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from shmem import Array

_PAGE = 4096


@functools.cache
def _noise_kernel(cupy: Any) -> Any:
    """Build a kernel that hashes each index. CuPy's own generators take longer to seed than most cases take to run."""
    source = """
        unsigned long long z = (seed + i) * 0x9E3779B97F4A7C15ULL;
        z = (z ^ (z >> 32)) * 0xD6E8FEB86659FD93ULL;
        z = (z ^ (z >> 32)) * 0xD6E8FEB86659FD93ULL;
        out = (T)(unsigned int)(z >> 40) / (T)16777216 - (T)0.5;
    """
    return cupy.ElementwiseKernel("uint64 seed", "T out", source, "shmem_bench_noise")


def noise(xp: Any, shape: tuple[int, ...], dtype: Any, *origin: int) -> Array:
    """Floats or complex numbers with parts from -0.5 to 0.5, which depend only on `origin`."""
    result, rng = xp.empty(shape, dtype), np.random.default_rng([0, *origin])
    parts = result.reshape(-1).view(np.finfo(dtype).dtype)
    if xp is np:
        rng.random(dtype=parts.dtype, out=parts)
        parts -= 0.5
    else:
        _noise_kernel(xp)(np.uint64(rng.integers(1 << 62)), parts)
    return result


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """Allocate a host array at the start of a page."""
    room = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _PAGE, np.uint8)
    return np.ndarray(shape, dtype, room.data, -room.ctypes.data % _PAGE)


def aligned_copy(array: Array) -> Array:
    """Copy an array, on the host to the start of a page: at NumPy's own offsets, memcpy can be ten times slower."""
    if not isinstance(array, np.ndarray):
        return array.copy()
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def count_wrong(xp: Any, found: Array, expected: Array, tolerance: float = 0) -> int:
    """Count the elements that are further than `tolerance` from `expected`. NaN, the poison, always counts."""
    if found.shape != expected.shape:
        return int(max(found.size, expected.size))
    right = abs(found - expected) <= tolerance if tolerance else found == expected
    return int(expected.size) - int(xp.count_nonzero(right))


def address(array: Array) -> int:
    """Return the address of a NumPy or CuPy array."""
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)
