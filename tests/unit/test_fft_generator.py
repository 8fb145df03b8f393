"""The generator without a GPU: its tiles at every length, and its kernels through AMD's compiler."""

import math

import numpy as np
import pytest
from amd_compiler import assert_sound, assert_stores_together
from fft_emulation import H100, MI250X, TURING

from shmem.fft._local.generated import kernels, source, tiling
from shmem.fft._local.generated.lines import MAX_LENGTH, lines_of
from shmem.fft._planning.problem import NOT_WIRED, Transform, TransformKind, Wired

SMOOTH = [n for n in range(2, 65537) if tiling.is_smooth(n)]
LENGTHS = [*SMOOTH[:60], *SMOOTH[60:400:17], *SMOOTH[400::250], 13**4, 11**3 * 7**2, 65536]
TARGETS = {"MI250X": MI250X, "H100": H100, "Turing": TURING, "tuned": H100._replace(values=16)}


def along(axis, length, kind="fft", modes=None, support=None, inverse=False):
    return Transform(axis, TransformKind(kind), length, modes or length, support or length, inverse)


def choice(dtype, *transforms, target=MI250X, wired=NOT_WIRED):
    lines = lines_of(transforms, np.dtype(dtype), "backward", wired)
    return (kernels.for_plane if lines[1:] else kernels.for_axis)(*lines, target)


def design(dtype, *transforms, pieces=(0, 0), **options):
    target = MI250X._replace(rings=True, cache_bytes=32 << 20)
    kernel = choice(dtype, *transforms, target=target, **options).kernel
    return kernels.with_fewest_conflicts(kernel, target)._replace(pieces=pieces)


def spread():
    """Each template, mapping and precision, from the smallest tiles to the largest."""
    return [
        design("c8", along(-1, 2)),
        design("c8", along(-3, 1024), pieces=(0, 8)),
        design("c8", along(-3, 1000, inverse=True), pieces=(7, 0)),
        design("c8", along(-2, 3430), pieces=(0, 4)),
        design("c16", along(-1, 4096)),
        design("c16", along(-3, 768, modes=512), pieces=(0, 3)),
        design("c16", along(-2, 1001, support=500), wired=Wired(True, True)),
        design("c16", along(-3, 512, "dct2")),
        design("c16", along(-3, 129, "dct1")),
        design("f8", along(-1, 65536, "rfft"), pieces=(0, 4)),
        design("f4", along(-1, 700, "dst3")),
        design("c8", along(-1, 945, "rfft", inverse=True)),
        design("c8", along(-1, 512), along(-2, 512), pieces=(0, 8)),
        design("f4", along(-1, 768, "rfft", 512), along(-2, 768, modes=512)),
        design("c16", along(-2, 384, inverse=True), along(-1, 384, "rfft", inverse=True)),
    ]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("dtype", "axis"), [("c8", -1), ("c8", -2), ("c16", -1), ("c16", -2)])
def test_every_length_has_tiles_within_the_limits_that_span_cache_lines(name, dtype, axis):
    target = TARGETS[name]
    for length in LENGTHS:
        wired = Wired(result=dtype == "c16" and length % 3 == 0)
        kernel = choice(dtype, along(axis, length), target=target, wired=wired).kernel
        assert math.prod(radix for tile in kernel.tilings for radix in tile.radices) == length
        assert kernel.threads <= 1024 and kernel.shared_bytes <= target.shared_bytes
        if axis == -2 or kernel.kind == "split":
            assert kernel.tilings[-1].lines * kernel.lines[-1].stored[1].itemsize % 128 == 0, length


@pytest.mark.parametrize(
    "transform", [along(-1, 1), along(-1, 17), along(-2, 2 * MAX_LENGTH), along(-1, 18, "dct1")], ids=str
)
def test_other_lengths_have_no_kernel(transform):
    assert choice("c8", transform) is None


def test_a_ring_fits_the_devices_cache():
    def ring_bytes(length, cache_bytes):
        found = choice("c8", along(-1, length), along(-2, length), target=H100._replace(cache_bytes=cache_bytes))
        return 2 * found.pace.lag * 8 * length**2 if found else 0

    for cache_bytes in 6 << 20, 40 << 20, 50 << 20, 96 << 20:
        assert all(ring_bytes(length, cache_bytes) <= cache_bytes / 2 for length in (64, 256, 440, 512, 1024))
    assert ring_bytes(512, 50 << 20) and not ring_bytes(512, 6 << 20)


@pytest.mark.parametrize("rings", [None, True])
def test_amd_has_no_ring_unless_tune_finds_it_faster(rings):
    target = MI250X._replace(rings=rings)
    assert bool(choice("c8", along(-1, 128), along(-2, 128), target=target)) == bool(rings)
    assert bool(choice("c8", along(-2, 2048), target=target).pace.lag) == bool(rings)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("dtype", "transform", "pieces"),
    [("c8", along(-2, 256), 8), ("c16", along(-3, 500, inverse=True), 7), ("f4", along(-1, 1024, "rfft"), 4)],
    ids=str,
)
def test_amd_code_issues_a_lines_remote_stores_together(dtype, transform, pieces):
    kernel = design(dtype, transform, pieces=(0, pieces))
    (tile,) = kernel.tilings
    rounds = math.ceil(transform.compact / tile.threads / (1 if dtype == "f4" else tile.radices[-1]))
    assert_stores_together(source.generate(kernel)[0], rounds * (1 if dtype == "f4" else tile.radices[-1]))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
@pytest.mark.parametrize("kernel", spread(), ids=str)
def test_amd_code_keeps_its_values_in_registers_and_waits_for_the_ring(kernel, architecture):
    assert_sound(architecture, source.generate(kernel)[0], has_ring=kernel.kind != "one_axis")
