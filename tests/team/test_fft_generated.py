"""Plans whose transforms are generated kernels, on a GPU or its stand-in. FFT_CASES sets how many are random."""

import contextlib
import os

import numpy as np
import pytest
from fft_reference import assert_close, assert_generated, block, check, check_convolve, forward, noise
from support import ON_STANDIN, assert_same, poisoned, random_grid

import shmem
from shmem.fft import Plan, _implementation, _tuning
from shmem.fft._local import gpu
from shmem.fft._local.generated import generator, source
from shmem.fft._local.generated.lines import Line
from shmem.fft._planning.problem import KINDS
from shmem.fft._planning.steps import TransposeChunk

pytestmark = pytest.mark.gpu

CASES = int(os.environ.get("FFT_CASES", 4))
FUSED = "no pass for the transpose"


@pytest.fixture(autouse=True)
def generated(monkeypatch):
    monkeypatch.setenv("SHMEM_FFT_KERNELS", "generated")


def is_direct(team):
    return team.size > 1 and all(team.route(rank) == "direct" for rank in range(team.size))


@contextlib.contextmanager
def generated_plan(*arguments, library_axes=(), **options):
    """A plan that must have run generated kernels by the end of the block."""
    with Plan(*arguments, **options) as plan:
        yield plan
        assert_generated(plan, library_axes)


def check_all(plan, seed=0, batch=()):
    check(plan, seed, rounds=2, batch=batch)
    check(plan, seed, rounds=2, batch=batch, in_place=True)
    for in_place in [bool(batch)] if ON_STANDIN else [False, True]:  # the stand-in compiles each for seconds
        check_convolve(plan, seed + in_place, batch, in_place)


def vary(monkeypatch, chunks=None, small_bytes=1, library_axes=(), **choices):
    """Small arrays take the steps of large ones."""
    plain_recipe, plain_library = _tuning.default_recipe, _implementation.make_library

    def recipe(state, problem, grid, kernels):
        found = plain_recipe(state, problem, grid, generator.Choices(kernels.target._replace(**choices), library_axes))
        return found._replace(chunks=chunks or found.chunks, smallest_message=1)

    def make_library(*arguments):
        library = plain_library(*arguments)
        library.small_bytes = small_bytes
        return library

    monkeypatch.setattr(_tuning, "default_recipe", recipe)
    monkeypatch.setattr(_implementation, "make_library", make_library)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((20, 18, 35), "c8", {}),
        ((20, 18, 36), "f8", {"norm": "ortho"}),
        ((18, 18, 36), "f4", {"modes": (12, 11, 24)}),
        ((22, 26, 36), "f8", {"support": (11, 15, 18), "wire": "f4"}),
        ((20, 18, 36), "f8", {"kinds": ("dct2", "fft", "fft"), "norm": "ortho"}),
    ],
)
def test_slabs(world, monkeypatch, shape, dtype, options):
    vary(monkeypatch, small_bytes=gpu.GpuLibrary.small_bytes, rings=True)
    with generated_plan(world, shape, dtype, **options) as plan:
        check_all(plan)
        check_all(plan, batch=(2, 3))
        assert plan.report().count(FUSED) >= is_direct(world)


@pytest.mark.parametrize(("dtype", "modes"), [("c8", None), ("f4", (12, 11, 24))])
def test_pencils(world, dtype, modes):
    """The second transpose is the last stage's loads, and so needs no second block of workspace."""
    if world.size not in (4, 6):
        pytest.skip("needs a grid of ranks")
    with generated_plan(world, (18, 18, 36), dtype, grid=(2, 0, 1), modes=modes) as plan:
        check_all(plan)
        check_all(plan, batch=(2, 3))  # which takes several launches
        assert plan.report().count(FUSED) == 2 or not is_direct(world)


@pytest.mark.parametrize("choices", [{"rings": False}, {"library_axes": (-1,)}, {"library_axes": (-3,)}])
def test_each_choice_of_tune(world, monkeypatch, choices):
    vary(monkeypatch, chunks=3, **choices)
    axes = [axis % 3 for axis in choices.get("library_axes", ())]
    with generated_plan(world, (20, 18, 36), "f8", norm="ortho", library_axes=axes) as plan:
        check_all(plan)


def test_an_axis_without_a_kernel_goes_to_the_library(world):
    with generated_plan(world, (17, 18, 35), "c8", library_axes=[0]) as plan:
        check_all(plan)
        assert {"hip": "hipFFT", "cuda": "cuFFT"}[plan._implementation.library.runtime.vendor] in plan.report()


def test_the_ring_of_planes_wraps(world, monkeypatch):
    vary(monkeypatch, rings=True, cache_bytes=4 * 18 * 35 * 8)
    with generated_plan(world, (20, 18, 35), "c8") as plan:
        check(plan, rounds=3, batch=(3,))


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "rings"),
    [
        ((2080, 70), "f4", {}, True),
        ((2310, 20), "c16", {"modes": (1540, None), "support": (1201, None), "wire": "f4"}, False),
        ((3, 36000), "f8", {"modes": (None, 24000), "support": (None, 30002)}, True),
        pytest.param((3, 39375), "f4", {}, False, marks=pytest.mark.slow),
        pytest.param((3, 40960), "c8", {"kinds": ("fft", "dst4")}, True, marks=pytest.mark.slow),
        pytest.param((2401, 6), "f8", {"kinds": ("dct1", "fft"), "norm": "ortho"}, False, marks=pytest.mark.slow),
        pytest.param((4, 2500, 3), "f4", {"axes": (0, 1)}, True, marks=pytest.mark.slow),
    ],
)
def test_a_long_axis_is_split_and_keeps_the_free_transpose(world, monkeypatch, shape, dtype, options, rings):
    vary(monkeypatch, rings=rings)
    with generated_plan(world, shape, dtype, **options) as plan:
        check_all(plan)
        check(plan, rounds=1, batch=(5,))
        loaded = plan._implementation.library.generator._loaded
        assert any(kernel.kind == "split" for kernel in loaded) or 0 in (*plan.input.shape, *plan.output.shape)
        assert plan.report().count(FUSED) >= is_direct(world)


def test_outgrown_slices_are_counted_and_bounded(world, monkeypatch):
    vary(monkeypatch, rings=False)
    with generated_plan(world, (2310, 20), "c16", modes=(1540, None), support=(1201, None), wire="f4") as plan:
        sizes = []
        for count in range(1, 9):
            plan.forward(world.device.xp.zeros((count, *plan.input.shape), "c16"))
            sizes.append(plan.library_bytes)
        needed = 16 * 2310 * 8 * plan.output.shape[1]
        assert needed + sizes[0] <= sizes[-1] <= 4 * (needed + 16 * 2310 * 16)


def test_messages_need_no_packing(world):
    if world.size == 1 or is_direct(world):
        pytest.skip("needs an MPI route")
    with generated_plan(world, (20, 18, 35), "c8") as plan:
        designs = [pair[False] for pair in plan._implementation._designs.values()]
    transfers = [step for design in designs for _, step in design.steps if isinstance(step, TransposeChunk)]
    assert transfers and all(transfer.packed for transfer in transfers)


@pytest.mark.parametrize("dtype", ["bool", "int8", "f4", "c8"])
def test_a_factor_of_a_smaller_dtype(world, dtype):
    xp = world.device.xp
    with generated_plan(world, (20, 18, 36), "f8", norm="ortho") as plan:
        whole = noise(plan.input.global_shape, "f8")
        u = xp.asarray(block(whole, plan.input))
        factor = xp.asarray((np.arange(plan.output.shape[-1]) % 3).astype(dtype))
        assert_same(world, plan.convolve(u, factor), world.device.to_host(plan.convolve(u, factor.astype("c16"))))


def test_the_setting_forces_the_library(world, monkeypatch):
    monkeypatch.setenv("SHMEM_FFT_KERNELS", "library")
    with Plan(world, (32, 32, 32), "c8") as plan:
        assert "generated" not in plan.report()
        check(plan, rounds=1)


def test_ranks_must_agree_on_the_setting(world, monkeypatch):
    if world.size == 1:
        pytest.skip("needs two ranks")
    monkeypatch.setenv("SHMEM_FFT_KERNELS", "library" if world.rank else "generated")
    with pytest.raises(shmem.MismatchError, match="SHMEM_FFT_KERNELS"):
        Plan(world, (8, 8, 8), "c8")


@pytest.mark.parametrize(
    ("kind", "old", "new", "cause"),
    [
        ("one_axis", "a.im, -a.re}", "a.im, a.re}", "differs from the FFT library"),
        ("one_axis", "struct Arrays", "struct", "cannot be loaded"),
        # A slot that is used again keeps its first plane, as a stale cache would.
        (
            "two_axes",
            "if (task.exists && task.phase == 0) {",
            "if (task.phase == 0 && task.slice != task.slot) {} else if (task.exists && task.phase == 0) {",
            "differs from the FFT library",
        ),
    ],
)
def test_a_faulty_kernel_on_one_rank_sends_all_to_the_library(world, monkeypatch, old, new, cause, kind):
    plain = source.generate
    vary(monkeypatch, rings=True)

    def generate(kernel):
        text, constants = plain(kernel)
        assert old in text
        return text.replace(old, new) if kernel.kind == kind and world.rank == 0 else text, constants

    monkeypatch.setattr(generator, "_generate", generate)
    monkeypatch.setattr(gpu, "_sound", set())
    with pytest.warns(RuntimeWarning, match="another rank" if world.rank else cause):
        plan = Plan(world, (20, 18, 35), "c8")
    with plan:
        assert "generated" not in plan.report()
        check(plan, rounds=1)
        check_convolve(plan)


def test_a_refused_call_overwrites_nothing(world):
    """Kernels are queued before the verdict is in."""
    if world.size == 1:
        pytest.skip("needs two ranks")
    with generated_plan(world, (20, 18, 35), "c8") as plan:
        u, spectrum = plan.empty_in_place()
        whole = noise(plan.input.global_shape, "c8")
        for _ in range(2):
            plan.forward(u, spectrum)
        world.device.copy(u, block(whole, plan.input))
        with pytest.raises(ValueError if world.rank == 0 else shmem.MismatchError):
            plan.forward(u if world.rank else u[:, 1:], spectrum)
            world.device.synchronize()
        assert_same(world, u, block(whole, plan.input))
        assert_close(plan, plan.forward(u, spectrum), forward(plan, whole), plan.output)


def test_a_repeated_call_follows_the_workspace(world):
    with generated_plan(world, (20, 18, 35), "c8") as plan:
        whole = noise(plan.input.global_shape, "c8")
        u, out = world.device.xp.asarray(block(whole, plan.input)), poisoned(world, plan.output.shape, "c8")
        for batch in (), (), (400,), ():
            plan.forward(world.device.xp.zeros((*batch, *u.shape), u.dtype))
            world.device.memset(out, 0xFF)
            assert_close(plan, plan.forward(u, out), forward(plan, whole), plan.output)
    with pytest.raises(shmem.ClosedError):
        plan.forward(u, out)


@pytest.mark.parametrize("seed", range(CASES))
def test_random_plans(world, monkeypatch, seed):
    rng = np.random.default_rng([seed, world.size])
    ndim = int(rng.choice([2, 3, 3, 3, 4, 5]))
    shape = rng.choice(
        [[5, 7, 9, 26, 48, 64, 250, 2200], [3, 5, 8, 9, 17, 22, 36], [2, 3, 5, 8, 18], [2, 3, 5, 8]][ndim - 2], ndim
    ).tolist()
    shape[-1] = min(shape[-1], 250) if shape[0] > 250 else shape[-1]
    axes = list(range(ndim)) if rng.random() < 0.6 else rng.permutation(ndim)[: rng.integers(1, ndim + 1)].tolist()
    truncated, mixed, padded = rng.choice([0, 0.6], 3)
    modes = [int(rng.integers(1, shape[axis] + 1)) if rng.random() < truncated else shape[axis] for axis in axes]
    kinds = [str(rng.choice(KINDS[1:])) if rng.random() < mixed else "fft" for _ in axes]
    grid, output_grid = (random_grid(rng, world.size, ndim) if rng.random() < p else None for p in (0.5, 0.2))
    dtype, norm = rng.choice(["f4", "f8", "c8", "c16"]), str(rng.choice(["backward", "ortho", "forward"]))
    vary(monkeypatch, int(rng.integers(1, 4)), int(rng.choice([1, 1 << 20])), rings=rng.random() < 0.7)
    support = [int(rng.integers(1, shape[axis] + 1)) if rng.random() < padded else None for axis in axes]
    options = {"support": support, "wire": "f4" if rng.random() < 0.3 else None}
    batch = [(), (), (3,), (2, 2), (0,)][rng.integers(5)]
    with Plan(
        world,
        shape,
        dtype,
        axes=axes,
        norm=norm,
        modes=modes,
        kinds=kinds,
        grid=grid,
        output_grid=output_grid,
        **options,
    ) as plan:
        check(plan, seed, batch=batch)
        check(plan, seed, batch=batch, in_place=True)
        check_convolve(plan, seed, batch, in_place=rng.random() < 0.5)
        lines = {axis: Line(t, plan.input_dtype, norm) for axis, t in plan._problem.transforms.items()}
        assert_generated(plan, library_axes=[axis for axis, line in lines.items() if not line.is_supported])


def test_a_closed_plan_repeats_no_call_while_a_traceback_holds_it(world):
    with generated_plan(world, (20, 18, 35), "c8") as plan:
        u, out = plan.input.zeros("c8"), plan.output.zeros("c8")
        plan.forward(u, out)
        with pytest.raises(TypeError) as held:
            plan.forward(u.astype("c16"), out)
        world.barrier()
    with pytest.raises(shmem.ClosedError):
        plan.forward(u, out)
    assert held.tb
