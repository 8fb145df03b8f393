"""What spectral solvers need of a plan: padding, walls, their own layouts, batches, little memory, and convolutions."""

import gc
import math
import time

import numpy as np
import pytest
import scipy.signal
from fft_emulation import emulate_gpu
from fft_reference import assert_close, backward, block, check, check_convolve, forward, noise
from host_fft import need_host, record_passes
from support import assert_same, is_poison, need_ranks, poisoned, scatter_strides, upload

import shmem
from shmem.fft import Plan, _lowering, _tuning
from shmem.fft._local.runtime import Quirks
from shmem.fft._planning.problem import KINDS
from shmem.fft._planning.steps import Recipe

pytestmark = [pytest.mark.any_route, pytest.mark.sampled(3)]


@pytest.mark.parametrize("modes", [(8, 6, 4), (7, 5, 9)])
def test_a_padded_product_is_the_exact_convolution(world, modes):
    shape, (xp, middle) = [3 * m // 2 + m % 2 for m in modes], (world.device.xp, [m // 2 for m in modes])
    kept = np.ones(modes, bool)
    for axis, m in enumerate(modes):
        np.moveaxis(kept, axis, 0)[0] &= m % 2 == 1  # the Nyquist mode comes first when shifted
    a, b = (noise(modes, "c16", seed) * kept for seed in (1, 2))
    exact = scipy.signal.convolve(a, b, method="direct")[
        tuple(slice(c, c + m) for c, m in zip(middle, modes, strict=True))
    ]
    with Plan(world, shape, "c16", modes=modes, norm="forward") as plan:
        u, v = plan.backward(xp.asarray(block(np.fft.ifftshift([a, b], axes=(1, 2, 3)), plan.output)))
        assert_close(plan, plan.forward(u * v), np.fft.ifftshift(exact * kept), plan.output)


@pytest.mark.parametrize("gpu_steps", [False, True])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_every_kind_and_norm(world, monkeypatch, kind, gpu_steps):
    if gpu_steps:
        emulate_gpu(monkeypatch, world, Quirks(), small_bytes=1 << 20)
    for dtype, norm, shape in ("f8", "ortho", (6, 7)), ("c16", "backward", (5, 8)), ("f4", "forward", (2, 3)):
        with Plan(world, shape, dtype, norm=norm, kinds=(kind, kind)) as plan:
            assert plan.output_dtype == dtype
            check(plan, rounds=1)


@pytest.mark.parametrize(("dtype", "batch"), [("f4", ()), ("c16", (2,))])
def test_gathers_of_several_tiles(world, monkeypatch, dtype, batch):
    emulate_gpu(monkeypatch, world, Quirks())
    with Plan(world, (6, 54, 102), dtype, modes=(4, 36, 68)) as plan:
        check(plan, rounds=1, batch=batch)
        check_convolve(plan, batch=batch)


@pytest.mark.parametrize("tune", [False, True])
def test_twice_the_support_gives_a_free_space_convolution(world, tune):
    """The periodic third axis has None. The kernel's spectrum comes from a plan of the whole grid."""
    field, kernel, shape = noise((5, 4, 3), "f8", 1), noise((9, 7, 1), "f8", 2), (10, 8, 3)
    wrapped = np.roll(np.pad(kernel, [(0, 1), (0, 1), (0, 2)]), (-4, -3), (0, 1))
    with (
        Plan(world, shape, "f8", modes=(None, 8, None)) as whole,
        Plan(world, shape, "f8", support=(5, 4, None), tune=tune) as plan,
    ):
        assert (plan.shape, plan.support, whole.support, whole.modes) == (shape, field.shape, shape, shape)
        spectrum = whole.forward(upload(world, block(wrapped, whole.input)))
        if tune:  # which may change the shape of pencils
            spectrum = upload(world, block(forward(whole, wrapped), plan.output))
        found = plan.convolve(upload(world, block(field, plan.input)), spectrum)
        assert_close(plan, found, scipy.signal.convolve(field, kernel, "same", "direct"), plan.input)


def test_the_host_transforms_no_line_of_zeros(world, monkeypatch):
    """It counts the lines that the loops of the native passes run through."""
    need_host(world)
    lines, recorded = [0, 0, 0], record_passes(monkeypatch)
    with Plan(world, (8, 10, 12), "c16", support=(3, 4, 5), grid=(0, 1, 1)) as plan:
        recorded.clear()
        plan.forward(np.ones((1, *plan.input.shape), "c16"))  # new leading axes compile this direction alone
    for phases in recorded:
        for phase in phases:
            lines[phase._axis] += math.prod(phase._lengths)
    assert world.comm.allreduce(np.array(lines)).tolist() == [10 * 12, 3 * 12, 3 * 4]


@pytest.mark.parametrize("gpu_steps", [False, True])
def test_the_wire_rounds_once_and_alike_on_every_route(world, monkeypatch, gpu_steps):
    """Arithmetic in single precision, or a piece that is not rounded, would be far from the exact model."""
    need_ranks(world, 2)
    if gpu_steps:
        emulate_gpu(monkeypatch, world, Quirks(), small_bytes=1 << 20)
    whole, found = noise((12, 10, 14), "f8"), []
    for via in None, "staged":
        monkeypatch.setattr(_tuning, "default_recipe", lambda _, __, grid, ___, via=via: Recipe(grid, 1, via))
        with Plan(world, whole.shape, "f8", grid=(0, 1, 1), wire=np.float32) as plan:
            u = upload(world, block(whole, plan.input))
            spectrum = plan.forward(u)
            found.append([world.device.to_host(a) for a in (spectrum, plan.backward(spectrum), plan.convolve(u, 1))])
    assert all(np.array_equal(*pair) for pair in zip(*found, strict=True))

    def error(mine, exact, layout):
        return math.sqrt(world.comm.allreduce((abs(mine - block(exact, layout)) ** 2).sum()) / (abs(exact) ** 2).sum())

    spectrum, back, convolved = found[0]
    assert error(spectrum, np.fft.fft(np.fft.rfft2(whole).astype("c8").astype("c16"), axis=0), plan.output) < 1e-14
    assert 2e-8 < error(spectrum, np.fft.rfftn(whole), plan.output) < 3e-8
    assert all(1e-8 < error(mine, whole, plan.input) < 5e-8 for mine in (back, convolved))


def test_values_beyond_the_wire_neither_warn_nor_raise(world):
    need_ranks(world, 2)
    shape = (2 * world.size, 2 * world.size)
    for grid in (0, 1), (1, 0):  # with the second the first stage only converts
        with Plan(world, shape, "f8", grid=grid, wire="float32") as plan, np.errstate(all="raise"):
            for value, survives in (1e-60, True), (1e60, False):
                u = upload(world, np.full(plan.input.shape, value if world.rank == 0 else 1.0))
                for result in plan.forward(u), plan.convolve(u, 1):
                    assert all(world.comm.allgather(np.isfinite(world.device.to_host(result)).all())) == survives


def test_a_wire_of_the_plans_own_precision_changes_nothing(world):
    for dtype, wire in ("c16", "float64"), ("f4", "float32"):
        with Plan(world, (6, 5), dtype) as plain, Plan(world, (6, 5), dtype, wire=wire) as plan:
            assert repr(plan) == repr(plain) and plan.wire == plain.wire == wire


def test_dropped_modes_are_not_read(world):
    with Plan(world, (9, 6, 12), "f8", modes=(6, 4, 8)) as plan:
        spectrum = noise(plan.output.global_shape, "c16")
        expected = backward(plan, spectrum)
        spectrum[3], spectrum[:, 2], spectrum[..., 4] = np.nan, np.nan, np.nan
        assert_close(plan, plan.backward(upload(world, block(spectrum, plan.output))), expected, plan.input)


@pytest.mark.parametrize("dtype", ["f8", "c8"])
@pytest.mark.parametrize("kinds", [None, ("dct2", "fft", "fft"), ("fft", "fft", "dst1")])
def test_padded_arrays_larger_than_tiles_and_chunks(world, dtype, kinds):
    with Plan(world, (12, 330, 390), dtype, modes=(8, 220, 260), kinds=kinds) as plan:
        check(plan, rounds=1, in_place=kinds is None)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_blocks_on_both_sides_of_every_chunk_size(world, monkeypatch, dtype):
    """With four chunks, the lengths from 3 to 9 leave some empty, some short and some full."""
    monkeypatch.setattr(_tuning, "default_recipe", lambda _, __, grid, ___: Recipe(grid, 4, smallest_message=1))
    for planes in (3, 4, 5, 7, 8, 9):
        with Plan(world, (planes * world.size - 1, planes * world.size + 1, 33), dtype) as plan:
            check(plan, rounds=1)


def test_zeros_in_grids_take_one_transpose_and_a_layout_keeps_its_own(world):
    shape, size = (2 * world.size, 2 * world.size, 5), world.size
    with Plan(world, shape, "c16", grid=(0, 0, 1), output_grid=(0, 0, 1)) as plan:
        assert (plan.input.grid, plan.output.grid) == ((size, 1, 1), (1, size, 1))
    pencils = shmem.Layout(world, (7, 6, 5), (0, 0, 1))
    with Plan(world, (7, 6, 5), "c16", grid=pencils, output_grid=pencils.grid) as plan:
        assert plan.input == plan.output == pencils
        check(plan)


def test_wavenumbers_and_weights_are_those_of_the_kept_modes(world):
    options = {"axes": (2, 0, 1), "kinds": ("fft", "fft", "dct2")}
    with (
        Plan(world, (12, 9, 8), "f4", modes=(5, 8, 6), **options) as plan,
        Plan(world, (8, 6, 5), "f4", **options) as small,
    ):
        assert plan.output == small.output
        lines = [0, 1, 2, -2, -1], range(5), range(6)
        for axis, line, k, same in zip(plan.axes, lines, plan.wavenumbers("f4"), small.wavenumbers("f4"), strict=True):
            expected = np.array(line, "f4")[plan.output.slices[axis]]
            assert_same(world, k, expected.reshape([expected.size if a == axis else 1 for a in range(3)]))
            assert_same(world, same, world.device.to_host(k))
        weights = np.outer([1, 2, 2, 2, 1], [1, 2, 2, 2, 2, 2]).astype("f4")
        assert_same(world, plan.weights(), weights[plan.output.slices[:2]][..., None])
        assert plan.weights("i4").dtype == np.int32
        for dtype in ("u8", bool, "U3"):
            with pytest.raises(TypeError, match="cannot hold"):
                plan.wavenumbers(dtype)


@pytest.mark.parametrize(("dtype", "length"), [("f8", 6), ("f8", 7), ("c16", 6)])
def test_weights_give_parseval(world, dtype, length):
    whole = noise((5, length), dtype)
    with Plan(world, whole.shape, dtype, norm="ortho") as plan:
        energy = plan.weights() * abs(plan.forward(upload(world, block(whole, plan.input)))) ** 2
        assert world.comm.allreduce(float(energy.sum())) == pytest.approx((abs(whole) ** 2).sum())


def mirrored(u, kind, axis):
    """One whole period of the field that the kind stands for. Types 3 and 4 change sign after half of it."""
    u = np.moveaxis(u, axis, 0)
    back, zero = u[::-1], np.zeros_like(u[:1])
    parts = {
        "fft": [u],
        "dct1": [u, back[1:-1]],
        "dct2": [u, back],
        "dct3": [u, zero, -back[:-1]],
        "dct4": [u, -back],
        "dst1": [zero, u, zero, -back],
        "dst2": [u, -back],
        "dst3": [zero, u, back[1:]],
        "dst4": [u, back],
    }[kind]
    if kind[-1] in "34":
        parts += [-part for part in parts]
    return np.moveaxis(np.concatenate(parts), 0, axis)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_weights_count_the_modes_of_the_mirrored_field(world, kind, norm):
    for dtype, shape, kinds, modes in [
        ("f8", (5, 6), (kind, "fft"), None),
        ("c16", (3, 4), ("fft", kind), None),
        ("f8", (2, 5), (kind, kind), None),
        ("f8", (6, 7, 3), ("fft", kind, "dct2"), (4, 5, 3)),
    ]:
        with Plan(world, shape, dtype, kinds=kinds, modes=modes, norm=norm) as plan:
            whole = noise(shape, dtype)
            energy = plan.weights() * abs(plan.forward(upload(world, block(whole, plan.input)))) ** 2
            field = kept = backward(plan, forward(plan, whole))
        points = 1
        for axis, name in enumerate(kinds):
            field = mirrored(field, name, axis)
            points *= field.shape[axis] // (2 if name[-1] in "34" else 1)
        mean = (abs(field) ** 2).mean()
        expected = {"ortho": (abs(kept) ** 2).sum(), "forward": mean, "backward": points**2 * mean}[norm]
        assert world.comm.allreduce(float(energy.sum())) == pytest.approx(expected, rel=1e-12)


def test_weights_refuse_a_dtype_that_would_overflow(world):
    with Plan(world, (2,) * 7, "f4", kinds=["dct4"] * 7) as plan:
        assert_same(world, plan.weights("u1"), np.full((1,) * 7, 128, "u1"))
        with pytest.raises(TypeError, match="cannot hold weights up to 128"):
            plan.weights("i1")


@pytest.mark.parametrize(
    ("kind", "text", "change"),
    [
        (ValueError, "one number for each of the axes", {"modes": (4,)}),
        (ValueError, "from 1 to 8 modes of axis 1", {"modes": (4, 9)}),
        (ValueError, "from 1 to 8 modes of axis 0", {"modes": (0, 4)}),
        (ValueError, r"modes \(about 10\*\*5000, 4\)", {"modes": (10**5000, 4)}),
        (TypeError, "modes must be", {"modes": (4.0, 4)}),
        (TypeError, "modes must be a sequence, not a dict", {"axes": (1,), "modes": {1: 4}}),
        (TypeError, "axes must be a sequence, not a set", {"axes": {1, 0}, "modes": (4, 6)}),
        (TypeError, "output_grid must be a sequence, not a set", {"output_grid": {1, 0}}),
        (ValueError, "support .* one number for each of the axes", {"support": (4,)}),
        (ValueError, r"support \(None, 9\) must keep from 1 to 8 points of axis 1", {"support": (None, 9)}),
        (ValueError, "from 1 to 8 points of axis 0", {"support": (0, 4)}),
        (TypeError, "support must be a sequence with an integer or None", {"support": (4.0, None)}),
        (ValueError, "for complex64 it must be None or 'float32', not 'float64'", {"wire": "float64"}),
        (ValueError, "must be None, 'float32' or 'float64', not 'float16'", {"dtype": "f8", "wire": "float16"}),
        (ValueError, "wire is the precision .* not 'half please'", {"wire": "half please"}),
        (ValueError, "wire is the precision .* not True", {"wire": True}),
        (ValueError, "one name for each of the axes", {"kinds": "dct2"}),
        (ValueError, "'dct5' for axis 1, but must choose from fft, dct1", {"kinds": ("fft", "dct5")}),
        (TypeError, "kinds must be a sequence", {"kinds": 2}),
        (ValueError, "needs a length of 2", {"shape": (1, 8), "kinds": ("dct1", "fft")}),
        (ValueError, "output_grid .* whose product", {"output_grid": (7, 7)}),
    ],
)
def test_bad_modes_and_kinds_raise_everywhere(world, kind, text, change):
    with pytest.raises(kind if world.rank == 0 else shmem.MismatchError, match=text if world.rank == 0 else "rank 0"):
        Plan(world, **{"shape": (8, 8), "dtype": "c8"} | (change if world.rank == 0 else {}))


def test_a_layout_of_another_shape_or_team_is_refused(world, shuffled):
    with pytest.raises(ValueError, match=r"output_grid is a layout of shape \(8, 8\), but \(8, 5\)"):
        Plan(world, (8, 8), "f4", output_grid=shmem.Layout(world, (8, 8), (0, 1)))
    with pytest.raises(ValueError, match=r"grid is a layout of shape \(8, 8\), but \(4, 8\)"):
        Plan(world, (8, 8), "f4", support=(4, None), grid=shmem.Layout(world, (8, 8), (0, 1)))
    with pytest.raises(ValueError, match="grid is a layout of another team"):
        Plan(world, (8, 8), "f4", grid=shmem.Layout(shuffled, (8, 8), (0, 1)))


def test_absurd_plans_are_refused_quickly_and_briefly(world):
    start = time.monotonic()
    for shape in (10**5000, 2), (-(10**5000), 2), (2,) * 10**5, (1 << 25, 1 << 25), (1 << 50, 2):
        with pytest.raises((ValueError, shmem.OutOfMemoryError)) as caught:
            Plan(world, shape, "f8", kinds=("dct1",) * len(shape))
        assert len(str(caught.value)) < 400
    assert time.monotonic() - start < 30  # any work in proportion to these shapes would take days


def make_with(world, name, value):
    if name == "batch":
        with Plan(world, (4, 4), "c8") as plan:
            return plan.empty_in_place(batch=value)
    return Plan(world, **{"shape": (4, 4), "dtype": "c8", name: value})


@pytest.mark.parametrize("name", ["shape", "axes", "modes", "kinds", "grid", "output_grid", "batch"])
def test_an_endless_argument_is_refused_before_it_is_copied(world, name):
    items = iter(["fft" if name == "kinds" else 1] * 1000)
    with pytest.raises(ValueError, match=name) as caught:
        make_with(world, name, items)
    assert len(list(items)) > 900 and len(str(caught.value)) < 400


@pytest.mark.parametrize("name", ["shape", "axes", "modes", "kinds", "grid", "output_grid", "batch"])
def test_an_error_of_the_users_generator_is_not_replaced(world, name):
    class GridError(ValueError):
        pass

    error = GridError("the grid file is missing")

    def failing():
        yield "fft" if name == "kinds" else 1
        raise error

    with pytest.raises(GridError, match="the grid file is missing") as caught:
        make_with(world, name, failing())
    assert caught.value is error


def test_ranks_that_disagree_on_modes_kinds_or_the_batch(world):
    need_ranks(world, 2)
    odd, xp = world.rank == 0, world.device.xp
    for change in (
        {"modes": (8, 6)},
        {"kinds": ("fft", "dst2")},
        {"output_grid": (0, 1)},
        {"support": (8, 6)},
        {"wire": "f4"},
    ):
        with pytest.raises(shmem.MismatchError, match="rank 0 made Plan"):
            Plan(world, (8, 8), "c16", **(change if odd else {}))
    with Plan(world, (8, 8), "c8") as plan:
        for _ in ("new to the plan", "known"):
            with pytest.raises(shmem.MismatchError):
                plan.forward(xp.ones((3,) * odd + plan.input.shape, "c8"))
                world.device.synchronize()
            check(plan, rounds=1, batch=(3,))
        with pytest.raises(ValueError, match="leading axes"):
            plan.forward(xp.ones((3, *plan.input.shape), "c8"), xp.ones(plan.output.shape, "c8"))


def test_many_batch_sizes_on_one_plan(world):
    with Plan(world, (4, 3), "f8") as plan:
        for count in (*range(1, 15), 1):
            check(plan, rounds=1, batch=(count,))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((12, 12), "f8", {"modes": (8, 8)}),  # u[2] and spectrum[2] do not overlap
        ((12, 12), "c16", {}),
        ((7, 2), "f8", {}),
        ((1, 8), "c16", {}),  # ranks with no input
        ((8, 4), "c16", {"modes": (4, 1)}),  # ranks with no output
        ((1, 1), "c16", {}),  # ranks with neither
        ((6, 5, 4), "f8", {"kinds": ("dct2", "dst1", "dct1"), "modes": (2, 2, 2)}),
    ],
)
def test_parts_of_an_in_place_batch_are_refused_before_anything_is_written(world, shape, dtype, options):
    with Plan(world, shape, dtype, **options) as plan:
        for batch in (), (2,):  # on a GPU the team now repeats such calls from its cache
            check(plan, batch=batch)
        u, spectrum = plan.empty_in_place(batch=3)
        assert world.is_symmetric(u) and world.is_symmetric(spectrum)
        larger = max(u, spectrum, key=lambda a: a.nbytes)
        before = noise(larger.shape, larger.dtype)
        world.device.copy(larger, before)
        everywhere = [all(world.comm.allgather(a.size)) for a in (u, spectrum)]  # an empty part overwrites nothing
        fields = [(i, j) for i in range(3) for j in range(3)]
        slices = [(part, part) for part in (np.s_[:2], np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[2:, None])]
        for i, j in fields + slices:
            for call, *arrays in (
                (plan.forward, u[i], spectrum[j]),
                (plan.backward, spectrum[j], u[i]),
                *[(plan.forward, 2 * u[i], spectrum[j])] * everywhere[1],
                *[(plan.backward, 2 * spectrum[j], u[i])] * everywhere[0],
            ):
                with pytest.raises(ValueError if larger.size else (ValueError, shmem.MismatchError)) as caught:
                    call(*arrays)
                    world.device.synchronize()
                assert not larger.size or "whole arrays of empty_in_place" in str(caught.value)
        assert_same(world, larger, before)
        check(plan, batch=(3,), in_place=True)


def test_a_smaller_plan_cannot_take_the_start_of_an_in_place_pair(world):
    with Plan(world, (3, 6, 4), "f8", axes=(1, 2)) as stacked, Plan(world, (6, 4), "f8") as plan:
        u, spectrum = stacked.empty_in_place()
        with pytest.raises(ValueError, match="whole arrays of empty_in_place"):
            plan.forward(u[0], spectrum[0])
        whole = noise((3, 6, 4), "f8")
        world.device.copy(u, block(whole, plan.input))
        assert_close(plan, plan.forward(u, spectrum), forward(plan, whole), plan.output)


@pytest.mark.parametrize("modes", [None, (8, 8)])
def test_other_calls_on_one_field_of_an_in_place_batch_leave_the_rest(world, modes):
    with Plan(world, (12, 12), "f8", modes=modes) as plan:
        (u, spectrum), whole = plan.empty_in_place(batch=3), noise((3, 12, 12), "f8")
        world.device.copy(u, block(whole, plan.input))
        plan.convolve(u[1], 2, u[1])
        plan.convolve(u[2], 3, u[0])
        spectra = [plan.forward(field) for field in u]
        whole[:2] = backward(plan, forward(plan, np.stack([3 * whole[2], 2 * whole[1]])))
        assert_close(plan, u, whole, plan.input)
        plan.forward(u.copy(), spectrum)
        for found in spectrum, world.device.xp.stack(spectra):
            assert_close(plan, found, forward(plan, whole), plan.output)


def heap_bytes(world):
    return sum(arena.segment.nbytes for arena in world._resources.heap.arenas)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_plans_share_one_small_workspace(open_world, dtype):
    with open_world() as world:
        size = world.size
        shape = (32 * size, 32 * size, (1 << 19 if world.device.backend == "host" else 1 << 23) // (1024 * size))
        small, large = Plan(world, (8, 8, 8), dtype), Plan(world, shape, dtype)
        assert large.workspace_bytes <= 1.1 * 16 * math.prod(large.output.shape)
        held = heap_bytes(world)
        with Plan(world, shape, dtype, norm="ortho"):
            assert heap_bytes(world) == held
        check(small, rounds=1)
        large.close()
        assert heap_bytes(world) <= max(held // 2, 2 << 20)
        check(small, rounds=1)
        small.close()
        assert heap_bytes(world) == 0


def test_convolve_takes_at_most_two_blocks_of_workspace_and_gives_them_back(open_world):
    """An exchange has a block on either side."""
    with open_world() as world:
        with Plan(world, (32 * world.size, 32 * world.size, 16), "c16") as plan:
            check_convolve(plan)
            assert plan._implementation.workspace.buffer.nbytes <= 2.1 * 16 * math.prod(plan.output.shape)
        assert heap_bytes(world) == 0


def test_a_plan_that_only_some_ranks_have_dropped(world):
    survivor = Plan(world, (24, 24, 24), "c16")
    if world.rank % 2:
        del survivor
        gc.collect()
    with Plan(world, (6, 6, 6), "c16") as plan:
        check(plan, rounds=1)
    survivor = None
    with Plan(world, (6, 6, 6), "c16") as plan:
        check(plan, rounds=1)


def test_a_plan_that_finds_no_memory_leaves_the_others_their_workspace(world):
    with Plan(world, (6, 5, 4), "f8") as plan:
        with pytest.raises(shmem.OutOfMemoryError, match="forward FFT"):
            plan.forward(np.broadcast_to(0.0, (1 << 40, *plan.input.shape)))
        check(plan, rounds=1)


@pytest.mark.parametrize("form", ["number", "scalar", "numpy", "strided", "inside out"])
def test_any_factor_will_do(world, form):
    whole, xp = noise((2 * world.size, 2 * world.size), "c16"), world.device.xp
    with Plan(world, whole.shape, "c16") as plan:
        u, out = upload(world, block(whole, plan.input)), xp.full(plan.input.shape, 2, "c16")
        factor = {
            "number": 2,
            "scalar": np.float32(2),
            "numpy": np.full(plan.output.shape, 2),
            "strided": scatter_strides(xp.full(plan.output.shape, 2.0), np.random.default_rng(0)),
            "inside out": out.reshape(plan.output.shape),
        }[form]
        assert_close(plan, plan.convolve(u, factor, out), 2 * whole, plan.input)


def test_a_factor_with_more_leading_axes(world):
    with Plan(world, (6, 5, 4), "f8") as plan:
        whole, factor = noise((2, 6, 5, 4), "f8"), noise((3, 1, *plan.output.global_shape), "c16")
        u, mine = upload(world, block(whole, plan.input)), upload(world, block(factor, plan.output))
        for out in None, poisoned(world, (3, *u.shape), "f8"):
            assert_close(plan, plan.convolve(u, mine, out), backward(plan, factor * forward(plan, whole)), plan.input)
        with pytest.raises(ValueError, match=r"out has the leading axes \(2,\), and the result \(3, 2\)"):
            plan.convolve(u, mine, u)


def test_a_bad_factor_raises_everywhere(world):
    xp, odd = world.device.xp, world.rank == 0
    with Plan(world, (8 * world.size, 8 * world.size), "f4", kinds=("dct2", "dct2")) as plan:
        u, spare = xp.ones(plan.input.shape, "f4"), xp.ones(math.prod(plan.input.shape) + 4, "f4")
        for kind, text, arguments in [
            (TypeError, "would not be float32", (u, xp.ones(1, "f8"))),
            (TypeError, "factor is complex", (u, 1j)),
            (ValueError, "does not broadcast", (u, xp.ones((3, 1), "f4"))),
            (ValueError, "without being it", (spare[4:].reshape(u.shape), 1, spare[:-4].reshape(u.shape))),
        ]:
            with pytest.raises(kind if odd else shmem.MismatchError, match=text if odd else "rank 0"):
                plan.convolve(*arguments) if odd else plan.convolve(u, 1)
                world.device.synchronize()
        check_convolve(plan)


def test_a_refused_call_leaves_the_arrays_of_the_other_ranks(world):
    need_ranks(world, 2)
    if world.kernels_can_wait:
        pytest.skip("there the transforms are queued before the verdict is known")
    for dtype in ("f8", "c16"):
        with Plan(world, (32, 32, 64), dtype) as plan:
            (u, spectrum), out = plan.empty_in_place(), poisoned(world, plan.output.shape, "c16")
            u[...] = 1
            for target in (out, spectrum):
                with pytest.raises((TypeError, shmem.MismatchError)):
                    plan.forward(None if world.rank == 0 else u, target)
            assert is_poison(world, out) and bool((u == 1).all())


@pytest.mark.parametrize("error", [MemoryError, FloatingPointError])
@pytest.mark.parametrize("grid", [(0, 1, 1), (0, 0, 0)])
def test_a_failure_in_one_ranks_transform_raises_on_all(world, monkeypatch, error, grid):
    if world.device.backend != "host":
        pytest.skip("on a GPU the steps allocate nothing and raise no floating-point error")
    monkeypatch.setattr(_tuning, "default_recipe", lambda _, __, cut, ___: Recipe(cut, 3))
    act, taken, failing_step = _lowering._call_back, [], 0

    def failing(executor, areas, action, *others):
        def fail(memory):
            raise error("no luck")

        taken.append(action)
        return act(executor, areas, fail if len(taken) == failing_step else action, *others)

    if world.rank == 0:
        monkeypatch.setattr(_lowering, "_call_back", failing)
    with Plan(world, (12, 12, 12), "f8", grid=shmem.Layout(world, (12, 12, 12), grid)) as plan:
        u = np.ones(plan.input.shape)
        plan.forward(u)
        for failing_step in range(1, world.comm.bcast(len(taken)) + 1):  # noqa: B007
            taken.clear()
            with pytest.raises(error, match=r"forward FFT.*rank 0.*no luck"):
                plan.forward(u)
        check(plan, rounds=1)


def test_a_failure_in_one_ranks_pointwise_work_raises_on_all(world):
    if world.device.backend != "host":
        pytest.skip("a kernel raises no error")
    with Plan(world, (8, 8), "c8") as plan:
        exponents = np.full(plan.input.shape, -1 if world.rank == 0 else 2)
        with pytest.raises(shmem.MismatchError if world.rank else ValueError, match=r"rank 0|negative integer powers"):
            plan.fuse(lambda n: n**n)(exponents)
        check_convolve(plan)


def test_report_points_out_a_better_grid_that_tuning_does_not_take(world):
    need_ranks(world, 2)
    shape, better = (4 * world.size, 8, 8), f"({world.size}, 1, 1)"
    with Plan(world, shape, "c8", axes=(1, 2)) as plan:
        assert f"grid={better} splits an untransformed axis: a rank would send 0 bytes" in plan.report()
    with Plan(world, shape, "c8") as plan:
        assert "untransformed" not in plan.report()
    with Plan(world, shape, "c8", axes=(1, 2), modes=(6, 6), tune=True) as plan:
        assert f"grid={better} splits an untransformed axis" in plan.report()
        assert plan.input.shape[0] == plan.output.shape[0] == shape[0]
        check(plan, rounds=1)


def test_tuning_keeps_whole_what_the_default_does_and_reports_a_faster_grid(world, monkeypatch):
    need_ranks(world, 2)
    shape, slabs = (2 * world.size, 2 * world.size, 4), (world.size, 1, 1)
    monkeypatch.setattr(_tuning.Tuner, "_time", lambda _, *recipes: [1.0 + (r.grid == slabs) for r in recipes])
    with Plan(world, shape, "c8") as plain, Plan(world, shape, "c8", tune=True) as plan:
        assert (plan.input, plan.output) == (plain.input, plain.output)
        assert "was faster, but splits an axis" in plan.report()


@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize(("dtype", "axis"), [("f8", 0), ("c16", 1), ("f4", 2)])
def test_a_transform_along_one_axis_keeps_the_others_whole(world, dtype, axis, tune):
    with Plan(world, (7, 6, 9), dtype, axes=(axis,), tune=tune) as plan:
        assert plan.input.grid == plan.output.grid == tuple(world.size if a == axis else 1 for a in range(3))
        check(plan, rounds=1)
        check(plan, rounds=1, batch=(2,), in_place=True)
        check_convolve(plan)


@pytest.mark.parametrize(("wire", "itemsize"), [(None, 16), ("float32", 8)])
def test_the_profile_names_each_stage(world, wire, itemsize):
    need_ranks(world, 2)
    n = 4 * world.size
    with Plan(world, (n, n, 10), "f8", kinds=("dct2", "fft", "fft"), wire=wire) as plan:
        text = plan.profile()
    assert len(set(world.comm.allgather(text))) == 1
    rows = [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in text.splitlines()]
    assert rows[0] == ["direction", "stage", "time (ms)", "bytes", "route", "slowest rank"]
    assert [row[1] for row in (rows[1], rows[3], rows[4])] == [
        "rfft on axis 2, fft on axis 1",
        "dct2 on axis 0",
        "idct2 on axis 0",
    ]
    assert int(rows[2][3]) == int(rows[5][3]) == 4 * (n - 4) * 6 * itemsize
    routes = world.comm.allgather({world.route(peer) for peer in range(world.size) if peer != world.rank})
    assert set(rows[2][4].split("+")) == set().union(*routes)
    assert len(rows) == 7 and all(float(row[2]) > 0 and 0 <= int(row[5]) < world.size for row in rows[1:])


@pytest.mark.gpu
def test_a_graph_outlives_temporaries_and_the_workspace(open_world):
    """The input starts at an odd element, so it goes through a temporary. A later plan replaces the workspace."""
    with open_world() as world:
        if not world.kernels_can_wait:
            pytest.skip("needs GPU kernels that run side by side")
        xp, stream = world.device.xp, world.device.xp.cuda.Stream(non_blocking=True)
        with Plan(world, (18, 15, 9), "f8", modes=(12, 10, 6), kinds=("dct2", "fft", "fft")) as plan, stream:
            u = xp.zeros(math.prod(plan.input.shape) + 1)[1:].reshape(plan.input.shape)
            spectrum, smooth = xp.empty(plan.output.shape, "c16"), xp.empty(plan.input.shape)
            for capturing in (False, True):
                if capturing:
                    stream.begin_capture()
                plan.forward(u, spectrum)
                plan.convolve(u, 0.5, smooth)
            graph = stream.end_capture()
            with Plan(world, (96, 96, 96), "c16") as larger:
                check(larger, rounds=1)
                others = [xp.full(u.size, 7.0) for _ in range(8)] + [world.full(1 << 12, 7.0) for _ in range(4)]
                whole = noise(plan.input.global_shape, "f8")
                u[...] = xp.asarray(block(whole, plan.input))
                graph.launch(stream)
                stream.synchronize()
                assert_close(plan, spectrum, forward(plan, whole), plan.output)
                assert_close(plan, smooth, backward(plan, 0.5 * forward(plan, whole)), plan.input)
                assert all(bool((other == 7).all()) for other in others)
