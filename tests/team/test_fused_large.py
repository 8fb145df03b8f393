"""What fused functions do only with large blocks: many slices and launches, rings, and kernels for exact sizes."""

import re

import pytest
from fused_offline import diffuse, split_step, stage
from fused_reference import Checked, as_if_large, field, spectrum
from support import ON_STANDIN

from shmem.bench.equations import Magnetohydrodynamics, Vorticity
from shmem.fft import Plan
from shmem.fft._fused import phases
from shmem.fft._fused.launches import Launcher

RING = "kernel with a ring of slices"

# The function, the fields in its spectra, the last two axes, the dtype, and the plan's options.
SMALL = {
    "stage": (stage, 3, (18, 36), "f4", {"modes": (9, 12, 24)}),
    "split_step": (split_step, None, (10, 18), "c8", {}),
    "walls": (diffuse, None, (10, 36), "f8", {"kinds": ("dct2", "fft", "fft")}),
}


@pytest.fixture
def launches(monkeypatch):
    """Of the generated kernels that the test runs. `report()` does not give a ring's slots, or say what is exact."""
    monkeypatch.setenv("SHMEM_FFT_KERNELS", "generated")
    made, plain = [], Launcher.launches

    def recorded(launcher, visit):
        for launch in plain(launcher, visit):
            made.append(launch)
            yield launch

    monkeypatch.setattr(Launcher, "launches", recorded)
    return made


def report_after_checks(plan, function, fields):
    """It takes one field on the grid, or two spectra with so many fields. A ring's counts run on from call to call."""
    checked = Checked(plan, function, size=1)
    for seed in range(2):
        if fields:
            checked(spectrum(plan, fields, seed=seed), spectrum(plan, fields, seed=seed + 7))
        else:
            checked(field(plan, seed=seed))
    return checked.fused.report()


def most_runs(report, step):
    return max(map(int, re.findall(rf"^  {step}.*: (\d+) x,", report, re.MULTILINE)), default=0)


def small_plan(world, name):
    """Each rank has 14 planes, which is more than a ring has slots. No row fills its tiles."""
    *_, plane, dtype, options = SMALL[name]
    return Plan(world, (14 * world.size, *plane), dtype, norm="ortho", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_rings_that_wrap_in_exact_kernels(world, monkeypatch, launches, name):
    as_if_large(monkeypatch, rings=True)
    if name == "stage":  # as with lines so long that no block holds six fields
        monkeypatch.setattr(phases._Designer, "joined", lambda *_: None)
    with small_plan(world, name) as plan:
        assert RING in report_after_checks(plan, *SMALL[name][:2])
    assert any(launch.given["slots"] < launch.given["slices"] for launch in launches if launch.kernel.code.is_ring)
    assert all(launch.kernel.code._is_exact for launch in launches)


@pytest.mark.parametrize("kernels", ["library", pytest.param("generated", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SMALL)
def test_many_slices(world, monkeypatch, kernels, name):
    monkeypatch.setenv("SHMEM_FFT_KERNELS", kernels)
    as_if_large(monkeypatch, rings=False)
    with small_plan(world, name) as plan:
        report = report_after_checks(plan, *SMALL[name][:2])
    assert most_runs(report, "kernel:" if kernels == "generated" else "transforms by") >= 4, report


@pytest.mark.gpu
def test_fields_that_take_turns_in_shared_memory(world, launches):
    with Plan(world, (96, 12, 12), "f8", modes=(64, 8, 8), norm="ortho") as plan:
        report_after_checks(plan, Magnetohydrodynamics.right_hand_side, 6)
    found = [each.phase for launch in launches for each in launch.kernel.phases]
    assert any(phase.together < phase.turn.fields for phase in found if phase.form == "in_shared_memory")


@pytest.mark.gpu
@pytest.mark.slow
def test_tiles_that_begin_before_their_rows(world, launches):
    """The second half of 129 modes begins one element into a cache line."""
    if world.size != 4:
        pytest.skip("needs 4 ranks")
    with Plan(world, (6, 384, 384), "f4", modes=(4, 8, 256), grid=(2, 2, 1), norm="ortho") as plan:
        report_after_checks(plan, lambda plan, u, v: plan.forward(plan.backward(u) * plan.backward(v)), 1)
    if world.route(world.rank ^ 1) == "direct":
        assert {each.padding[0] for launch in launches for each in launch.kernel.phases} == {0, world.rank % 2}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(ON_STANDIN, reason="takes the stand-in minutes")
@pytest.mark.parametrize(
    ("function", "fields", "block", "dtype", "expected"),
    [
        (stage, 3, (48, 48, 768), "f4", "pointwise work in registers"),
        (stage, 3, (48, 192, 192), "f8", "for 6 fields"),
        (Magnetohydrodynamics.right_hand_side, 6, (48, 192, 192), "f4", "pointwise work in shared memory"),
        (Vorticity.right_hand_side, 1, (512, 2304), "f8", "for 4 fields"),
        (split_step, None, (64, 256, 256), "c8", RING),
        (diffuse, None, (64, 256, 256), "f8", RING),
    ],
)
def test_real_sizes(world, launches, function, fields, block, dtype, expected):
    """Each rank has such a block. Spectra have two thirds of the grid's modes."""
    shape = block[0] * world.size, *block[1:]
    with Plan(world, shape, dtype, modes=fields and [n * 2 // 3 for n in shape], norm="ortho") as plan:
        assert expected in report_after_checks(plan, function, fields)
    assert any(launch.kernel.code._is_exact for launch in launches)
