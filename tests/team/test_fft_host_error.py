"""The rounding error of the host's native transforms. FFT_LENGTHS=N tries every Nth length that they cover."""

import math
import os

import numpy as np
import pytest
import scipy.fft
from host_fft import DTYPES, INSTRUCTION_SETS, assert_native, need_host, use_vectors

from shmem.fft import Plan
from shmem.fft._local.host.library import LONGEST

pytestmark = pytest.mark.any_route

LENGTHS = [1, 2, 3, 7, 16, 30, 127, 131, 143, 17 * 19, 512, 1000, 2 * 1031, 3430, 4096, 127 * 127, 32749, LONGEST]
if step := int(os.environ.get("FFT_LENGTHS", 0)):
    LENGTHS = range(1, LONGEST + 1, step)
else:
    pytestmark = [pytestmark, pytest.mark.one_rank]

POINTS = 4096  # at least, so that chance moves an error by a few percent at most


def distance(found, exact):
    difference = (found - exact).astype(np.complex128).ravel()
    return math.sqrt(np.square(difference.view(np.float64)).sum())


def ratios(team, vectors, length, dtype):
    """Of our error to SciPy's, forward and back. Where SciPy is exact, so must we be."""
    rng, axis, is_real = np.random.default_rng(length), length % 3 % 2, dtype[0] == "f"
    shape = np.roll((length, -(-POINTS // length)), axis)
    values = (rng.normal(size=shape) + (0 if is_real else 1j * rng.normal(size=shape))).astype(dtype)
    there, back = (scipy.fft.rfft, scipy.fft.irfft) if is_real else (scipy.fft.fft, scipy.fft.ifft)
    precise = values.astype(np.result_type(dtype, np.float64 if dtype in ("f4", "c8") else np.longdouble))
    exact = there(precise, length, axis)
    with Plan(team, shape, dtype, axes=(axis,)) as plan:
        assert_native(plan, vectors)
        spectrum = exact.astype(plan.output_dtype)
        ours = plan.forward(values), plan.backward(spectrum)
    # Only what the spectrum lost by rounding needs a transform, and for that the plan's precision will do.
    exact_back = precise + back((spectrum - exact).astype(spectrum.dtype), length, axis)
    theirs = there(values, length, axis), back(spectrum, length, axis)
    errors = [(distance(a, c), distance(b, c)) for a, b, c in zip(ours, theirs, (exact, exact_back), strict=True)]
    return [mine / max(scipys, 1e-300) for mine, scipys in errors]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vectors", INSTRUCTION_SETS)
def test_the_error_is_at_most_twice_scipys(world, monkeypatch, vectors, dtype):
    need_host(world)
    if dtype in ("f8", "c16") and np.finfo(np.longdouble).eps == np.finfo(np.float64).eps:
        pytest.skip("needs a long double with more digits than a double")
    use_vectors(monkeypatch, vectors)
    found = []
    with world.split(world.rank) as alone:
        # Shuffled, or some ranks would get only even lengths, which are cheaper.
        for length in np.random.default_rng(0).permutation(LENGTHS)[world.rank :: world.size].tolist():
            forward, backward = ratios(alone, vectors, length, dtype)
            found += (forward, length, "forward"), (backward, length, "backward")
    found = sorted((each for part in world.comm.allgather(found) for each in part), reverse=True)
    if world.rank == 0:
        worst = "at most {:.2f} times SciPy's error, at length {} {}".format(*found[0])
        print(f"\n{len(found) // 2} lengths of {dtype} with {vectors}: {worst}")
    too_large = [each for each in found if not each[0] <= 2]
    assert not too_large, too_large[:20]
