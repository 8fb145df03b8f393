"""The fused kernels of solvers at real sizes, through AMD's compiler."""

import itertools
import os
import typing

import numpy as np
import pytest
from amd_compiler import assert_sound, assert_stores_together
from fft_emulation import H100, MI250X
from fused_offline import convolve, kernels_of, spread

from shmem.fft._fused.kernel_text import total_text
from shmem.fft._fused.phases import PhaseForm

AMD = MI250X._replace(cache_bytes=50 << 20, rings=True)  # as if `tune` had found rings faster
ARCHITECTURES = ["gfx90a", "gfx942"]
KERNELS = spread(AMD)
if os.environ.get("SUITE_THOROUGH"):
    CASES = list(itertools.product(KERNELS, ARCHITECTURES))
else:
    CASES = list(zip(KERNELS, itertools.cycle(ARCHITECTURES)))


@pytest.mark.parametrize("among", ["float32", "float64", *ARCHITECTURES])
def test_the_spread_has_every_form_a_ring_and_totals(among):
    kernels = [KERNELS[name] for name, architecture in CASES if among in (architecture, KERNELS[name].code.real.name)]
    placed = [each for kernel in kernels for each in kernel.phases]
    assert {each.phase.form for each in placed if each.phase.turn} == set(typing.get_args(PhaseForm))
    assert any(kernel.code.is_ring for kernel in kernels)
    assert any(each.partials for each in placed)


@pytest.mark.parametrize("form", ["in_registers", "in_shared_memory"])
def test_the_spread_takes_fields_through_shared_memory_in_several_rounds(form):
    phases = [each.phase for kernel in KERNELS.values() for each in kernel.phases if each.phase.form == form]
    assert any(1 < phase.together < phase.turn.fields for phase in phases)


def test_every_block_fits_amds_limits():
    assert max(kernel.shared_bytes for kernel in KERNELS.values()) <= AMD.shared_bytes
    assert max(kernel.code.threads for kernel in KERNELS.values()) <= 1024


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_large_convolution_on_slabs_takes_three_kernels(dtype):
    assert len(kernels_of(convolve, (384,) * 3, dtype, (256,) * 3, [("input", ()), ("output", ())], AMD)) == 3


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "architecture"), CASES)
def test_amd_code_keeps_its_values_in_registers_and_waits_for_the_ring(name, architecture):
    code = KERNELS[name].code
    assert_sound(architecture, code.text, has_ring=code.is_ring)


def test_amd_has_no_ring_unless_tune_finds_it_faster():
    for rings in None, True:
        kernels = spread(AMD._replace(rings=rings)).values()
        assert any(kernel.code.is_ring for kernel in kernels) == bool(rings)


@pytest.mark.parametrize("target", [H100, MI250X], ids=["H100", "MI250X"])
@pytest.mark.parametrize("length", [2048, 6160, 65536])
def test_a_long_axis_of_a_convolution_reaches_its_peers_in_whole_cache_lines(target, length):
    kernels = kernels_of(convolve, (length, 1024), "f4", None, [("input", ()), ("output", ())], target)
    routed = [p for k, _ in kernels for p in k.phases if any(side and side.route for side in (p.source, p.result))]
    assert len(routed) == 2 and all(p.phase.parts > 1 and p.phase.tile.lines % 16 == 0 for p in routed)


def test_amd_code_issues_a_lines_remote_stores_together():
    _, (kernel, _), _ = kernels_of(convolve, (256,) * 3, "f4", None, [("input", ()), ("output", ())], MI250X)[1:4]
    assert_stores_together(kernel.code.text, kernel.phases[0].phase.tile.values)


@pytest.mark.parametrize(("architecture", "fold", "dtype"), [("gfx90a", "maximum", "f4"), ("gfx942", "add", "c16")])
def test_amd_code_of_a_total(architecture, fold, dtype):
    assert_sound(architecture, total_text(fold, np.dtype(dtype), np.dtype(dtype)), has_ring=False)
