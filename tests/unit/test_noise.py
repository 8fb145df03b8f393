"""The generator behind `Layout.normal`, beside a plain NumPy version."""

import math

import numpy as np
import pytest
from scipy.special import ndtr

from shmem.layout import _noise


def philox(counter, key):
    """Philox 4x32-10, on uint64 arrays that each hold a 32-bit word."""
    (a, b, c, d), (key0, key1), mask, half = np.array(counter, "u8"), key, np.uint64(0xFFFFFFFF), np.uint64(32)
    for number in range(10):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        k0, k1 = np.uint64(key0 + number * 0x9E3779B9) & mask, np.uint64(key1 + number * 0xBB67AE85) & mask
        a, b, c, d = (q >> half) ^ b ^ k0, q & mask, (p >> half) ^ d ^ k1, p & mask
    return a, b, c, d


def pairs(seed, field, number):
    """As complex numbers."""
    counter = np.broadcast_arrays(number % 2**32, number // 2**32, field, 0)
    a, b, c, d = (word.astype("i8") for word in philox(counter, (seed % 2**32, seed // 2**32)))
    radius = np.sqrt(-2 * np.log((a + (b + 0.5) / 2**32) / 2**32))
    eighths = (c.astype("i4") + (d // 4 + 0.5) / 2**30) / 2**31 + 2 * (d % 4)
    return radius * np.exp(0.25j * np.pi * eighths)


def draw(device, seed, dtype, batch, shape, block=None):
    return device.to_host(_noise.normal(device._backend, seed, dtype, batch, shape, block or tuple(map(range, shape))))


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_reference_gives_philox_s_known_answers(counter, key, answer):
    assert list(philox(counter, key)) == answer


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((1001,), (range(3, 900),)),
        ((5, 7, 9), (range(1, 4), range(7), range(9))),
        ((5, 7, 9), (range(1, 4), range(2, 5), range(3, 7))),
        ((5, 7, 1), (range(5), range(4, 5), range(1))),
        ((4, 3), (range(2, 2), range(3))),
        ((1 << 20, 3, (1 << 30) + 1), (range(999_998, 1_000_000), range(1, 3), range((1 << 30) - 2, (1 << 30) + 1))),
    ],
)
@pytest.mark.parametrize("seed", [0, 2**64 - 12345])
def test_blocks_have_the_values_of_their_indices(device, shape, block, seed):
    index = sum(np.int64(line) * math.prod(shape[axis + 1 :]) for axis, line in enumerate(np.ix_(*block)))
    fields = np.arange(6).reshape(2, 3, *[1] * len(shape))
    both = pairs(seed, fields, index // 2)
    real, complex_ = np.where(index % 2, both.imag, both.real), pairs(seed, fields, index) / np.sqrt(2)
    for double, single, expected in ("f8", "f4", real), ("c16", "c8", complex_):
        found = draw(device, seed, double, (2, 3), shape, block)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-14)
        np.testing.assert_array_equal(
            draw(device, seed, single, (2, 3), shape, block), found.astype(single), strict=True
        )


def test_values_are_normal_and_independent(device):
    n = 1 << 17
    first, second = draw(device, 1, "f8", (2,), (n,))
    samples = [first, second, *(draw(device, seed, "f8", (), (n,)) for seed in (2, 2**32 + 1))]
    everything = np.concatenate(samples)
    size, beyond = everything.size, 2 * ndtr(-3.5) * everything.size
    assert abs(ndtr(np.sort(everything)) - np.arange(size) / size).max() < 2 / math.sqrt(size)  # Kolmogorov's test
    assert abs((abs(everything) > 3.5).sum() - beyond) < 4 * math.sqrt(beyond)
    samples += [np.roll(first, 1), np.roll(first, 2)]
    for values in samples, np.square(samples):
        assert abs(np.corrcoef(values) - np.eye(len(samples))).max() < 4.5 / math.sqrt(n)
    z = draw(device, 1, "c16", (), (n,))
    np.testing.assert_allclose(np.cov(z.real, z.imag), np.eye(2) / 2, atol=0.01)
