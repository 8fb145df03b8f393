"""The rounding error of generated kernels. FFT_LENGTHS=N tries every Nth length that has one."""

import os

import numpy as np
import pytest
import scipy.fft
from fft_reference import assert_generated
from support import pattern

from shmem.fft import Plan
from shmem.fft._local.generated.lines import MAX_LENGTH
from shmem.fft._local.generated.tiling import is_smooth

pytestmark = pytest.mark.gpu

LENGTHS = [2, 7, 30, 143, 512, 1000, 3430, 4096]
if step := int(os.environ.get("FFT_LENGTHS", 0)):
    LENGTHS = [n for n in range(2, MAX_LENGTH + 1) if is_smooth(n)][::step]


def errors(team, monkeypatch, kernels, values, axis):
    """Of forward and of backward, relative to long double."""
    monkeypatch.setenv("SHMEM_FFT_KERNELS", kernels)
    is_real, length, found = values.dtype.kind == "f", values.shape[axis], []
    there, back = (scipy.fft.rfft, scipy.fft.irfft) if is_real else (scipy.fft.fft, scipy.fft.ifft)
    with Plan(team, values.shape, values.dtype, axes=(axis,), norm="ortho") as plan:
        spectrum = pattern(plan.output.shape, plan.output_dtype) - (0.75 + 0.5j)
        for call, reference, given in (plan.forward, there, values), (plan.backward, back, spectrum):
            expected = reference(given.astype(np.result_type(given, np.longdouble)), length, axis, "ortho")
            difference = team.device.to_host(call(team.device.xp.asarray(given))) - expected
            found.append(float(np.linalg.norm(difference) / np.linalg.norm(expected)))
        assert_generated(plan, library_axes=[axis] if kernels == "library" else [])
    return np.array(found)


@pytest.mark.parametrize("dtype", ["c8", "c16", "f4", "f8"])
def test_the_error_is_at_most_twice_the_librarys(world, transport, monkeypatch, dtype):
    if transport != "auto":
        pytest.skip("no data travels")
    alone, too_large, worst = world.split(world.rank), {}, 0.0
    lengths = LENGTHS[dtype[0] == "f" :]  # half of 2 is no FFT
    for number, length in list(enumerate(lengths))[world.rank :: world.size]:
        axis, rng = (number + (dtype in ("c8", "f4"))) % 2, np.random.default_rng(length)
        shape = np.roll((length, max(16384 // length, 17)), axis)
        values = (rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype[0] == "c" else 0)).astype(dtype)
        ours, theirs = (errors(alone, monkeypatch, kernels, values, axis) for kernels in ("generated", "library"))
        if "standin" in world.device.xp.__file__:
            theirs = np.finfo(dtype).eps  # the stand-in's library works in higher precision
        worst = max(worst, (ours / theirs).max())
        if (ours > 2 * theirs).any():
            too_large[length] = ours, theirs
    worst = max(world.comm.allgather(worst))
    if world.rank == 0:
        print(f"{len(lengths)} lengths of {dtype}: at most {worst:.2f} times the library's error")
    alone.close()
    assert not too_large
