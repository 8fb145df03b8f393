"""The machine code of the particles' kernels for AMD, whose GPUs lose float atomics in fine-grained memory."""

import re

import numpy as np
import pytest
from amd_compiler import compile_for

from shmem._device import kernels
from shmem.halo._clouds import launches
from shmem.halo._clouds.sweeps import Kind
from shmem.layout import _noise, _owners

UNSAFE = "-munsafe-fp-atomics"
FLOAT_ATOMIC = r"(global|flat|buffer)_atomic_(pk_)?add_f"
LIGHT, HEAVY = Kind(4, 4, 4, 3, 2), Kind(8, 8, 8, 3, 4)


def listing_without_scratch(architecture, text):
    listing = compile_for(architecture, text, UNSAFE, uses_math=True)
    assert set(re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", listing)) == {"0"}
    return listing


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("architecture", "kind"), [("gfx90a", LIGHT), ("gfx90a", HEAVY), ("gfx942", LIGHT)])
def test_a_deposit_has_no_float_atomics_whatever_the_options(architecture, kind):
    kernel = launches.depositing(kind, 64 << 10)
    listing = listing_without_scratch(architecture, kernel.text)
    assert "atomic_cmpswap" in listing and not re.search(FLOAT_ATOMIC, listing)
    assert kernel.shared_bytes <= 64 << 10


def test_those_options_would_give_float_atomics():
    text = 'extern "C" __global__ void add(float* a) { atomicAdd(a, 1.f); }'
    assert re.search(FLOAT_ATOMIC, compile_for("gfx90a", text, UNSAFE))


OTHERS = {
    "check": launches.checking(LIGHT).text,
    "interpolate": launches.interpolating(LIGHT, 3, False).text,
    "gradient": launches.interpolating(HEAVY, 1, True).text,
    "derived": launches.interpolating(HEAVY._replace(derived=True), 1, True).text,
    "locate": _owners.kernel_text(np.dtype("f4"), 3, is_wide=False),
    "normal": _noise.kernel_text(np.dtype("f4")),
    "rows": kernels.source("particles/rows.hip", WORD="uint4", THREADS=kernels.THREADS, TILE_ROWS=2048),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", OTHERS)
def test_the_others_need_no_scratch(name):
    listing_without_scratch("gfx90a", OTHERS[name])
