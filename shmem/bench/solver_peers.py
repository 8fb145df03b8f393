"""Navier-Stokes without shmem: hand-written kernels around the GPU's FFT library, and NumPy around mpi4py-fft."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from shmem import Array
from shmem.bench import limit
from shmem.bench.equations import VISCOSITY, NavierStokes
from shmem.bench.run import Run, Unavailable
from shmem.bench.timing import Contender

_THREADS = 256

# N is the grid, and M the kept modes. H and G are the halved last axes of their spectra.
_KERNELS = """
struct alignas(2 * sizeof(Real)) Complex { Real re, im; };
constexpr Index POINTS = N0 * N1 * N2, PADDED = N0 * N1 * H, KEPT = M0 * M1 * G;

__device__ inline Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int wavenumber(int i, int n) { return 2 * i < n ? i : i - n; }
__device__ inline Index position(int k, int n) { return k < 0 ? k + n : k; }
__device__ inline bool is_kept(int k, int m) { return 2 * k < m && -2 * k < m; }

extern "C" __global__ void curl_and_pad(const Complex* __restrict__ state, Complex* __restrict__ padded) {
  const Index i = thread_index();
  if (i >= PADDED) return;
  const int k[3] = {wavenumber(i / (N1 * H), N0), wavenumber(i / H % N1, N1), int(i % H)};
  Complex u[3] = {};
  if (is_kept(k[0], M0) && is_kept(k[1], M1) && is_kept(k[2], M2)) {
    const Index from = (position(k[0], M0) * M1 + position(k[1], M1)) * G + k[2];
#pragma unroll
    for (int c = 0; c < 3; ++c) u[c] = state[c * size_t(KEPT) + from];
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const int a = (c + 1) % 3, b = (c + 2) % 3;
    padded[c * PITCH + i] = u[c];
    padded[(c + 3) * PITCH + i] = Complex{k[b] * u[a].im - k[a] * u[b].im, k[a] * u[b].re - k[b] * u[a].re};
  }
}

// A thread takes two points, as the parts of one Complex. The product replaces the velocity.
extern "C" __global__ void cross_product(Complex* fields) {
  const Index i = thread_index();
  if (i >= (POINTS + 1) / 2) return;
  Complex f[6];
#pragma unroll
  for (int c = 0; c < 6; ++c) f[c] = fields[c * PITCH + i];
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const int a = (c + 1) % 3, b = (c + 2) % 3;
    fields[c * PITCH + i] =
        Complex{f[a].re * f[b + 3].re - f[b].re * f[a + 3].re, f[a].im * f[b + 3].im - f[b].im * f[a + 3].im};
  }
}

extern "C" __global__ void truncate_and_project(const Complex* __restrict__ padded, const Complex* __restrict__ state,
                                                Complex* __restrict__ out) {
  const Index i = thread_index();
  if (i >= KEPT) return;
  const int k[3] = {wavenumber(i / (M1 * G), M0), wavenumber(i / G % M1, M1), int(i % G)};
  const Index from = (position(k[0], N0) * N1 + position(k[1], N1)) * H + k[2];
  const Real scale = is_kept(k[0], M0) && is_kept(k[1], M1) && is_kept(k[2], M2) ? Real(1.0 / POINTS) : Real(0);
  const Real k2 = k[0] * k[0] + k[1] * k[1] + k[2] * k[2], inverse = k2 > 0 ? 1 / k2 : 0;
  Complex force[3], pressure = {};
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    force[c] = padded[c * PITCH + from];
    pressure.re += k[c] * inverse * force[c].re;
    pressure.im += k[c] * inverse * force[c].im;
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const Complex u = state[c * size_t(KEPT) + i];
    out[c * size_t(KEPT) + i] = Complex{scale * (force[c].re - k[c] * pressure.re) - VISCOSITY * k2 * u.re,
                                        scale * (force[c].im - k[c] * pressure.im) - VISCOSITY * k2 * u.im};
  }
}
"""


def by_hand(run: Run, equation: NavierStokes) -> Contender:
    """Three kernels and nine planned transforms on the whole array in one process, with no pass for scaling."""
    if run.rank:
        return limit.idle()
    xp, box = run.xp, equation.box
    padded_shape = (*box.points[:2], box.points[2] // 2 + 1)
    points, padded, kept = map(math.prod, (box.points, padded_shape, box.spectrum_shape))
    pitch, is_single = -(-padded // _THREADS) * _THREADS, box.dtype == "float32"
    names = "N0", "N1", "N2", "M0", "M1", "M2", "H", "G"
    lengths = *box.points, *box.modes, padded_shape[2], box.spectrum_shape[2]
    source = f"""
        using Real = {"float" if is_single else "double"};
        using Index = {"unsigned" if 2 * pitch < 1 << 32 else "size_t"};
        constexpr Index {", ".join(f"{name} = {n}" for name, n in zip(names, lengths, strict=True))};
        constexpr size_t PITCH = {pitch};
        constexpr Real VISCOSITY = {VISCOSITY};
        {_KERNELS}"""
    pad, multiply, project = (
        xp.RawKernel(source, name) for name in ("curl_and_pad", "cross_product", "truncate_and_project")
    )

    cufft = importlib.import_module("cupy.cuda.cufft")
    real_side, complex_side = (box.points, 1, points), (padded_shape, 1, padded)
    there, back = (cufft.CUFFT_R2C, cufft.CUFFT_C2R) if is_single else (cufft.CUFFT_D2Z, cufft.CUFFT_Z2D)
    forward = cufft.PlanNd(box.points, *real_side, *complex_side, there, 1, "C", -1, None)
    backward = cufft.PlanNd(box.points, *complex_side, *real_side, back, 1, "C", -1, None)

    whole = [slice(0, n) for n in box.spectrum_shape]
    state, out = (xp.empty((3, *box.spectrum_shape), box.complex_dtype) for _ in range(2))
    equation.write_state(xp, state, whole)
    # Each transform writes to a slot that is no longer needed, so seven slots serve and none is in place.
    slots = list(xp.empty((7, pitch), box.complex_dtype))

    def launch(kernel: Any, threads: int, *arguments: Array) -> None:
        kernel((-(-threads // _THREADS),), (_THREADS,), arguments)

    def call() -> None:
        launch(pad, padded, state, slots[1])
        for i in range(6):
            backward.fft(slots[i + 1], slots[i], cufft.CUFFT_INVERSE)
        launch(multiply, (points + 1) // 2, slots[0])
        for i in range(3):
            forward.fft(slots[i], slots[i + 3], cufft.CUFFT_FORWARD)
        launch(project, kept, slots[3], state, out)

    return Contender(
        call, lambda: out.fill(np.nan), lambda: equation.count_wrong(xp, out, whole), note=limit.handicap(run)
    )


def on_mpi4py_fft(run: Run, equation: NavierStokes, ranks: tuple[int, int]) -> Contender:
    """At its best: measured plans, stored wavenumbers, no temporaries, and results put straight into its own arrays."""
    box, module = equation.box, importlib.import_module("mpi4py_fft")
    if box.modes[-1] % 4 == 3:
        raise Unavailable("it pads this odd length of the last axis as if it had a Nyquist mode")
    padding = [(n + 0.5) / m for n, m in zip(box.points, box.modes, strict=True)]  # it rounds the product down
    grid = (*ranks, 1) if ranks[1] > 1 else (-1,)
    plan = module.PFFT(run.comm, box.modes, dtype=box.dtype, grid=grid, padding=padding)
    forward, backward, slices = plan.forward, plan.backward, plan.local_slice(True)

    k = box.wavenumbers(np, slices)
    k2 = (k * k).sum(axis=0)
    ik, k_over_k2, damping = 1j * k, k / np.maximum(k2, 1), VISCOSITY * k2
    nyquist = np.nonzero(np.any([2 * abs(k[axis]) == m for axis, m in enumerate(box.modes)], axis=0))
    state, out = np.empty((2, *k.shape), box.complex_dtype)
    pressure, spare_spectrum = np.empty((2, *k2.shape), box.complex_dtype)
    *fields, spare_field = np.empty((7, *forward.input_array.shape), box.dtype)
    velocity, vorticity = fields[:3], fields[3:]
    equation.write_state(np, state, slices)

    def cross(a: Array, b: Array, component: int, result: Array, spare: Array) -> None:
        i, j = (component + 1) % 3, (component + 2) % 3
        np.multiply(a[i], b[j], out=result)
        result -= np.multiply(a[j], b[i], out=spare)

    def call() -> None:
        for c in range(3):
            backward(state[c], velocity[c])
            cross(ik, state, c, backward.input_array, spare_spectrum)
            backward(None, vorticity[c])
        for c in range(3):
            cross(velocity, vorticity, c, forward.input_array, spare_field)
            forward(None, out[c])
            out[c][nyquist] = 0  # which it keeps
        np.multiply(k[0], out[0], out=pressure)
        for c in 1, 2:
            np.add(pressure, np.multiply(k[c], out[c], out=spare_spectrum), out=pressure)
        for c in range(3):
            out[c] -= np.multiply(k_over_k2[c], pressure, out=spare_spectrum)
            out[c] -= np.multiply(damping, state[c], out=spare_spectrum)

    return Contender(call, lambda: out.fill(np.nan), lambda: equation.count_wrong(np, out, slices), close=plan.destroy)
