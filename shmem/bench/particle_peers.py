"""Cloud-in-cell as users write it: with array expressions, or with a kernel that has a thread for each particle."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

import shmem
from shmem import Array

_THREADS = 256

# All sizes are constants, and offsets have 32 bits where they can.
_KERNELS = """
struct Cloud { Index first; Real x, y, z; };

__device__ inline Index wrap(Real whole, int n) {
  int cell = int(whole);
  if (cell < 0 || cell >= n) cell = (cell % n + n) % n;
  return cell;
}

__device__ inline Cloud cloud_of(const Real* __restrict__ x) {
  const Real i = floor(x[0]), j = floor(x[1]), k = floor(x[2]);
  return {(wrap(i, N0) - F0) * S0 + (wrap(j, N1) - F1) * S1 + wrap(k, N2) - F2, x[0] - i, x[1] - j, x[2] - k};
}

__device__ inline Index point(Cloud c, int k) { return c.first + (k & 4 ? S0 : 0) + (k & 2 ? S1 : 0) + (k & 1); }

__device__ inline Real weight(Cloud c, int k) {
  return (k & 4 ? c.x : 1 - c.x) * (k & 2 ? c.y : 1 - c.y) * (k & 1 ? c.z : 1 - c.z);
}

extern "C" __global__ void deposit(Real* a, const Real* __restrict__ x, long long n) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= n) return;
  const Cloud cloud = cloud_of(x + 3 * i);
#pragma unroll
  for (int k = 0; k < 8; ++k) atomicAdd(a + point(cloud, k), weight(cloud, k));
}

extern "C" __global__ void interpolate(const Real* __restrict__ a, const Real* __restrict__ x, long long n,
                                       Real* __restrict__ values) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= n) return;
  const Cloud cloud = cloud_of(x + 3 * i);
  Real sums[3] = {};
#pragma unroll
  for (int c = 0; c < 3; ++c) {
#pragma unroll
    for (int k = 0; k < 8; ++k) sums[c] += weight(cloud, k) * a[c * CELLS + point(cloud, k)];
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) values[3 * i + c] = sums[c];
}
"""


class Expressions:
    """For particles of unit mass on their owners, and a periodic halo in three dimensions. Nothing is checked."""

    def __init__(self, halo: shmem.Halo) -> None:
        self._halo, self._xp = halo, halo.layout.team.device.xp
        self._first = [own.start - width for own, width in zip(halo.layout.slices, halo.width, strict=True)]
        self._lengths = self._xp.array(halo.layout.global_shape)

    def _cells(self, x: Array) -> Array:
        return self._xp.floor(x).astype("int64") % self._lengths

    def _clouds(self, x: Array) -> Iterator[tuple[Array, Array]]:
        xp = self._xp
        cells, fractions = self._cells(x) - xp.array(self._first), x - xp.floor(x)
        for corner in itertools.product((0, 1), repeat=3):
            yield (cells + xp.array(corner)).T, abs(1 - xp.array(corner, x.dtype) - fractions).prod(axis=1)

    def locate(self, x: Array) -> Array:
        return self._halo.layout.owner(self._cells(x))

    def deposit(self, a: Array, x: Array) -> None:
        """The ghosts must be zero."""
        for points, weights in self._clouds(x):
            self._xp.add.at(a, tuple(points), weights)
        self._halo.accumulate(a)

    def interpolate(self, a: Array, x: Array) -> Array:
        """For three components."""
        self._halo.update(a)
        return sum(a[(slice(None), *points)] * weights for points, weights in self._clouds(x)).T  # type: ignore[union-attr]


class Kernels(Expressions):
    """The same on a GPU, with global atomics."""

    def __init__(self, halo: shmem.Halo) -> None:
        super().__init__(halo)
        cells = int(np.prod(halo.shape))
        macros = {"Real": "float" if halo.dtype == "f4" else "double", "Index": "int" if 3 * cells < 2**31 else "long"}
        macros |= {"S0": str(halo.shape[1] * halo.shape[2]), "S1": str(halo.shape[2]), "CELLS": f"Index({cells})"}
        for axis, (length, first) in enumerate(zip(halo.layout.global_shape, self._first, strict=True)):
            macros |= {f"N{axis}": str(length), f"F{axis}": f"({first})"}
        source = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + _KERNELS
        self._deposit, self._interpolate = (self._xp.RawKernel(source, name) for name in ("deposit", "interpolate"))

    def locate(self, x: Array) -> Array:
        return self._halo.layout.locate(x)

    def deposit(self, a: Array, x: Array) -> None:
        self._deposit((len(x) // _THREADS + 1,), (_THREADS,), (a, x, np.int64(len(x))))
        self._halo.accumulate(a)

    def interpolate(self, a: Array, x: Array) -> Array:
        self._halo.update(a)
        values = self._xp.empty_like(x)
        self._interpolate((len(x) // _THREADS + 1,), (_THREADS,), (a, x, np.int64(len(x)), values))
        return values
