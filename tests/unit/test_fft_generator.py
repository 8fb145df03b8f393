"""The generator without a GPU: its tiles at every length, and its kernels through AMD's compiler."""

import math

import numpy as np
import pytest
from amd_compiler import assert_sound

from shmem.fft._local.generated import source, tiling
from shmem.fft._local.generated.source import Line, Target
from shmem.fft._planning.problem import Transform, TransformKind

AMD, H100, TURING = Target("hip", 64 << 10), Target("cuda", 227 << 10), Target("cuda", 64 << 10)
LENGTHS = [n for n in range(2, 4097) if tiling.is_smooth(n)]


def along(axis, length, kind="fft", modes=None, inverse=False):
    return Transform(axis, TransformKind(kind), length, modes or length, length, inverse)


def design(kind, dtype, *transforms, target=AMD):
    lines = [Line(transforms[0], np.dtype(dtype), "backward")]
    lines += [Line(transform, lines[0].result_dtype, "backward") for transform in transforms[1:]]
    return source.design(kind, tuple(lines), target)


def spread():
    """Each template, mapping and precision, from the smallest tiles to the largest."""
    return [
        design("one_axis", "c8", along(-1, 2)),
        design("one_axis", "c8", along(-3, 1024)),
        design("one_axis", "c8", along(-3, 1000, inverse=True)),
        design("one_axis", "c8", along(-2, 3430)),
        design("one_axis", "c16", along(-1, 4096)),
        design("one_axis", "c16", along(-3, 768, modes=512)),
        design("one_axis", "c16", along(-2, 2187)),
        design("one_axis", "c16", along(-3, 512, "dct2")),
        design("one_axis", "c16", along(-3, 129, "dct1")),
        design("one_axis", "f4", along(-1, 700, "dst3")),
        design("one_axis", "c8", along(-1, 945, "rfft", inverse=True)),
        design("two_axes", "c8", along(-1, 512), along(-2, 512)),
        design("two_axes", "f4", along(-1, 768, "rfft", 512), along(-2, 768, modes=512)),
        design("two_axes", "c16", along(-2, 384, inverse=True), along(-1, 384, "rfft", inverse=True)),
    ]


@pytest.mark.parametrize("target", [AMD, H100, TURING, H100._replace(values=8)], ids=str)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_every_length_has_a_tile_within_the_limits(target, dtype, axis):
    for length in LENGTHS:
        kernel = design("one_axis", dtype, along(axis, length), target=target)
        (tile,) = kernel.tilings
        assert math.prod(tile.radices) == length and tile.values <= 32
        assert kernel.threads <= 1024 and kernel.shared_bytes <= target.shared_bytes


@pytest.mark.parametrize("target", [AMD, H100], ids=str)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_strided_tiles_span_a_cache_line_at_the_usual_lengths(target, dtype):
    for length in (32, 48, 64, 96, 100, 128, 192, 256, 384, 500, 512, 640, 768, 1000, 1024):
        (tile,) = design("one_axis", dtype, along(-2, length), target=target).tilings
        assert tile.lines * np.dtype(dtype).itemsize % 128 == 0, length


@pytest.mark.parametrize("transform", [along(-1, 1), along(-1, 11), along(-2, 4375), along(-1, 12, "dct1")], ids=str)
def test_other_lengths_have_no_kernel(transform):
    assert design("one_axis", "c8", transform) is None


@pytest.mark.sampled(3)
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
@pytest.mark.parametrize("kernel", spread(), ids=str)
def test_amd_code_keeps_its_values_in_registers_and_waits_for_the_ring(kernel, architecture):
    assert_sound(architecture, source.generate(kernel)[0], has_ring=kernel.kind == "two_axes")
