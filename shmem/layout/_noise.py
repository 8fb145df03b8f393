"""Normal noise that is the same however the array is cut. This describes a block to `noise.h`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._arguments import as_int, brief
from shmem._device import kernels
from shmem._device.arrays import Array, as_dtype, c_strides
from shmem._device.backends import Backend
from shmem.layout._blocks import Block, extents

_MOST_BLOCKS = 1 << 16

_NOISE = np.dtype(
    [("seed", "u8"), ("variance", "f8")]
    + [(name, "i8") for name in ("fields", "runs", "run", "first", "ndim")]
    + [("extents", "i8", 32), ("strides", "i8", 32)]
)
"""The struct of noise.h."""


def normal(
    backend: Backend, seed: object, dtype: Any, batch: tuple[int, ...], shape: tuple[int, ...], block: Block
) -> Array:
    """A new array, with that block of a field of that shape for each index of `batch`."""
    key, dtype = as_int(seed, "seed"), as_dtype(dtype)
    if not 0 <= key < 1 << 64:
        raise ValueError(f"seed {brief(key)} must be from 0 to 2**64 - 1")
    if dtype.char not in "fdFD" or not dtype.isnative:
        raise TypeError(f"dtype must be float32, float64, complex64 or complex128, not {dtype}")
    with backend.current():
        out = backend.xp.empty((*batch, *extents(block)), dtype)
        if not out.size:
            return out
        parts = 2 if dtype.kind == "c" else 1  # a complex array is a real one with a further axis
        noise = _describe((*shape, parts), (*block, range(parts)))
        noise["seed"], noise["variance"], noise["fields"] = key, 1 / parts, math.prod(batch)
        if not backend.cupy:
            _host.fill_normal(out.ctypes.data, dtype.itemsize // parts, noise.ctypes.data)
            return out
        run = int(noise["run"][0])
        pairs = run // 2 + 1
        grid = min(-(-(out.size * parts // run * pairs) // kernels.THREADS), _MOST_BLOCKS)
        kernel = kernels.load(backend, kernel_text(dtype), "fill_normal")
        kernel((grid,), (kernels.THREADS,), (out, np.int64(pairs), noise))
        return out


def kernel_text(dtype: np.dtype[Any]) -> str:
    return kernels.source("layout/noise.hip", REAL=kernels.c_type(np.finfo(dtype).dtype), THREADS=kernels.THREADS)


def _describe(shape: tuple[int, ...], block: Block) -> NDArray[Any]:
    """The struct, with the runs of a block that is not empty."""
    lengths, strides = extents(block), c_strides(shape, 1)
    last_cut = max((axis for axis, length in enumerate(shape) if lengths[axis] < length), default=0)
    noise = np.zeros(1, _NOISE)
    noise["runs"], noise["run"] = math.prod(lengths[:last_cut]), math.prod(lengths[last_cut:])
    noise["first"] = sum(indices.start * stride for indices, stride in zip(block, strides, strict=True))
    noise["ndim"] = last_cut
    noise["extents"][0, :last_cut], noise["strides"][0, :last_cut] = lengths[:last_cut][::-1], strides[:last_cut][::-1]
    return noise
