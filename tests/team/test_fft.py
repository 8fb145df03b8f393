import math
import tracemalloc

import numpy as np
import pytest
from fft_reference import assert_close, check, forward
from support import assert_same, delay, need_ranks, pattern, poisoned, random_grid, scatter_strides, upload

import shmem
from shmem.fft import Plan, _implementation, _lowering, _tuning
from shmem.fft._planning.steps import Recipe
from shmem.fft._workspace import Workspace

pytestmark = pytest.mark.sampled(3)


@pytest.mark.parametrize("dtype", ["f8", "c8"])
@pytest.mark.parametrize("shape", [(65, 96, 129), (600, 1025), (3, 400, 512)])
def test_arrays_larger_than_tiles_and_chunks(world, shape, dtype):
    with Plan(world, shape, dtype) as plan:
        check(plan, rounds=1)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("via", [None, "staged"])
def test_every_recipe_gives_the_same_result(team, monkeypatch, dtype, via):
    for seed, chunks in enumerate([2, 5]):
        grid = random_grid(np.random.default_rng(seed), team.size, 3)
        monkeypatch.setattr(_tuning, "default_recipe", lambda *_, r=Recipe(grid, chunks, via): r)  # noqa: B008
        with Plan(team, (23, 17, 9), dtype) as plan:
            check(plan)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_slow_rank_is_neither_overtaken_nor_read_early(team, monkeypatch, dtype):
    """Calls follow each other with no barrier, and on the host most chunks have no handshake of their own."""
    monkeypatch.setattr(_tuning, "default_recipe", lambda _, __, grid, ___: Recipe(grid, 6))
    lower = _lowering.lower

    def lower_with_delays(program, *arguments, watched, **options):
        return lower(program, *arguments, watched=True, **options)

    if team.rank == team.size // 2:
        monkeypatch.setattr(_implementation, "lower", lower_with_delays)
        monkeypatch.setattr(_lowering, "_watch", lambda _: delay(team.device, 0.002))
    wholes = [pattern((6 * team.size + 1, 2 * team.size, 5), dtype, number) for number in range(3)]
    with Plan(team, wholes[0].shape, dtype) as plan:
        results = [plan.forward(upload(team, whole[plan.input.slices])) for whole in wholes]
        for whole, result in zip(wholes, results, strict=True):
            assert_close(plan, result, forward(plan, whole), plan.output)


def test_blocks_large_enough_for_streaming_stores(world):
    if world.size > 3:
        pytest.skip("every rank transforms the whole array for the answer")
    for dtype, depth in ("f8", 270), ("c16", 129):
        with Plan(world, (64 * world.size + 1, 65, depth), dtype) as plan:
            check(plan, rounds=1)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("form", ["strided", "numpy", "misaligned"])
def test_any_arrays_will_do(world, dtype, form):
    rng = np.random.default_rng(world.rank)
    prepare = {
        "strided": lambda a: scatter_strides(a, rng),
        "numpy": world.device.to_host,
        "misaligned": lambda a: world.device.xp.empty(a.size + 1, a.dtype)[1:].reshape(a.shape),
    }
    for axes in (None, (1,)):
        with Plan(world, (7, 6, 5), dtype, axes=axes) as plan:
            check(plan, rounds=1, prepare=prepare[form])


@pytest.mark.parametrize("shape", [(12, 10), (6, 9), (8, 16, 64), (4, 4096), (3, 1024, 1024)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_backward_ignores_what_numpy_ignores(world, monkeypatch, shape, dtype):
    """The spectrum of a derivative is not quite Hermitian. At some lengths cuFFT lets the rest into its result."""
    monkeypatch.setenv("SHMEM_FFT_KERNELS", "library")
    with Plan(world, shape, dtype) as plan:
        spectrum = pattern(plan.output.global_shape, plan.output_dtype)
        found = plan.backward(upload(world, spectrum[plan.output.slices]))
        assert_close(plan, found, np.fft.irfftn(spectrum, shape, plan.axes), plan.input)


@pytest.mark.parametrize("norm", ["forward", "ortho"])
def test_backward_does_not_overflow_where_numpy_does_not(world, norm):
    if world.device.backend != "host":
        pytest.skip("the GPU libraries do not scale, so their sums are larger")
    whole = np.zeros((8, 4096), "f4")
    whole[0, 0] = 1e36
    with Plan(world, whole.shape, "f4", norm=norm) as plan:
        assert_close(plan, plan.backward(plan.forward(whole[plan.input.slices])), whole, plan.input)


@pytest.mark.parametrize("chunks", [2, 3, 4])
def test_uneven_chunks_take_no_more_workspace(world, monkeypatch, chunks):
    monkeypatch.setattr(_tuning, "default_recipe", lambda _, __, grid, ___: Recipe(grid, chunks, "staged"))
    with Plan(world, (3 * world.size, 3 * world.size, 3), "c16") as plan:
        assert plan.workspace_bytes <= 2 * math.prod(plan.output.shape) * 16 + 256
        check(plan, rounds=1)


def test_without_out_each_result_is_new(world):
    with Plan(world, (8, 9), "c8") as plan:
        inputs = [pattern((8, 9), "c8", number) for number in range(2)]
        results = [plan.forward(upload(world, whole[plan.input.slices])) for whole in inputs]
    for whole, result in zip(inputs, results, strict=True):
        assert result.dtype == np.complex64
        assert_close(plan, result, forward(plan, whole), plan.output)


@pytest.mark.gpu
def test_a_call_without_out_is_repeated_natively(world, monkeypatch):
    def run_out(*_):
        raise MemoryError("no room for the result")

    whole = pattern((8, 9), "c8")
    with Plan(world, whole.shape, "c8") as plan:
        u = upload(world, whole[plan.input.slices])
        plan.backward(plan.forward(u))
        with monkeypatch.context() as patch:
            patch.delattr(_implementation.Implementation, "prepare")
            assert_close(plan, plan.backward(plan.forward(u)), whole, plan.input)
        with monkeypatch.context() as patch, pytest.raises(shmem.OutOfMemoryError):
            if world.rank == 0:
                patch.setattr(world.device.xp, "empty", run_out)
            plan.forward(u)
            world.device.synchronize()
        check(plan, rounds=1)


def test_calls_keep_their_order_across_streams(world):
    device, whole = world.device, pattern((32, 32, 32), "c8")
    with Plan(world, whole.shape, "c8") as plan:
        u, back = upload(world, whole[plan.input.slices]), poisoned(world, plan.input.shape, "c8")
        spectrum = poisoned(world, plan.output.shape, "c8")
        with device.low._raw:
            delay(device, 0.03)
        plan.forward(u, spectrum, stream=device.low)
        plan.backward(spectrum, back, stream=device.high)
        device.high.synchronize()
        assert_close(plan, back, whole, plan.input)


@pytest.mark.parametrize(("dtype", "axes"), [("c8", None), ("f4", None), ("f8", (2, 0)), ("c8", (1, 2))])
def test_wavenumbers(world, dtype, axes):
    with Plan(world, (6, 5, 8), dtype, axes=axes) as plan:
        for axis, k in zip(plan.axes, plan.wavenumbers(), strict=True):
            n = (6, 5, 8)[axis]
            frequencies = np.fft.rfftfreq if dtype[0] == "f" and axis == plan.axes[-1] else np.fft.fftfreq
            expected = np.rint(frequencies(n) * n).astype(np.int64)[plan.output.slices[axis]]
            assert_same(world, k, expected.reshape([expected.size if a == axis else 1 for a in range(3)]))


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_a_call_with_out_allocates_no_array_and_workspace_is_released(open_world, dtype):
    with open_world() as world:
        xp, plan = world.device.xp, Plan(world, (60, 60, 126), dtype)
        u, spectrum = xp.ones(plan.input.shape, dtype), xp.empty(plan.output.shape, "c16")
        assert plan.workspace_bytes <= 2 * spectrum.nbytes + 1024  # its parts are aligned
        plan.backward(plan.forward(u, spectrum), u)  # the MPI routes' buffers are the team's, made once
        if xp is np:
            tracemalloc.start()
        else:
            xp.get_default_memory_pool().free_all_blocks()
            before = xp.get_default_memory_pool().total_bytes()
        plan.backward(plan.forward(u, spectrum), u)
        allocated = (
            tracemalloc.get_traced_memory()[1] if xp is np else xp.get_default_memory_pool().total_bytes() - before
        )
        tracemalloc.stop()
        assert allocated < u.nbytes / 4  # Python's own objects, and NumPy's small iteration buffers

        plan.close()
        plan.close()
        assert plan.workspace_bytes == 0
        assert world._resources.heap.arenas == []
        with pytest.raises(shmem.ClosedError):
            plan.forward(u)


def test_tuning_agrees_and_reports(world):
    with Plan(world, (64, 64, 64), "c16", tune=True) as plan:
        assert len(set(world.comm.allgather(repr(plan)))) == 1
        assert "ms forward and back" in plan.report()
        check(plan, rounds=1)
    with Plan(world, (8, 8, 8), "c8", grid=(1, 1, world.size), tune=True) as plan:
        assert plan.input.grid == (1, 1, world.size)


def test_tuning_does_not_make_a_workspace_for_each_candidate(world, monkeypatch):
    """MPI caches its mappings, so a freed one might stay in use."""
    sizes, resize = [], Workspace.resize
    monkeypatch.setattr(Workspace, "resize", lambda self, op, nbytes: (sizes.append(nbytes), resize(self, op, nbytes)))
    with Plan(world, (64, 64, 64), "c16", tune=True) as plan:
        assert sizes[:-1] == sorted(set(sizes[:-1])) and len(sizes) <= 4, (sizes, plan.report())


@pytest.mark.parametrize(
    ("kind", "text", "change"),
    [
        (ValueError, "two or more axes", {"shape": (8,)}),
        (ValueError, "length 1 or more", {"shape": (8, 0)}),
        (TypeError, "must be one of float32", {"dtype": "i4"}),
        (ValueError, "different axes", {"axes": (0, -2)}),
        (ValueError, "different axes", {"axes": (2,)}),
        (ValueError, "whose product is the team's size", {"grid": (7, 7)}),
        (ValueError, "backward, ortho, forward", {"norm": "unit"}),
    ],
)
def test_a_bad_plan_on_one_rank_raises_everywhere(world, kind, text, change):
    with pytest.raises(kind if world.rank == 0 else shmem.MismatchError, match=text if world.rank == 0 else "rank 0"):
        Plan(world, **{"shape": (8, 8), "dtype": "c8"} | (change if world.rank == 0 else {}))


def test_ranks_that_disagree_on_a_plan_or_a_call(world):
    need_ranks(world, 2)
    odd, xp = world.rank == 0, world.device.xp
    with pytest.raises(shmem.MismatchError, match=r"rank 0 made Plan\(\(8, 9\)"):
        Plan(world, (8, 8 + odd), "c8")
    with Plan(world, (10, 10, 10), "c8") as plan:
        u, spectrum = xp.ones(plan.input.shape, "c8"), xp.ones(plan.output.shape, "c8")
        for text, call in [
            ("complex64 is expected", lambda: plan.forward(u.astype("c16"))),
            (rf"\({u.shape[0]}, 10, 10\) is expected", lambda: plan.forward(u[:, 1:])),
            ("overlaps the input", lambda: plan.forward(u, u.reshape(spectrum.shape))),
            ("rank 0 called backward FFT", lambda: plan.backward(spectrum)),
        ]:
            with pytest.raises((TypeError, ValueError), match=text if odd else "rank 0"):
                call() if odd else plan.forward(u)
                world.device.synchronize()
        check(plan, rounds=1)


def test_an_absurd_plan_is_out_of_memory(world):
    for length in (2**14, 2**30):
        with pytest.raises(shmem.OutOfMemoryError):
            Plan(world, (length,) * 3, "c16")


@pytest.mark.any_route
def test_a_real_transform_between_two_transposes(world):
    """Its result is wider than its source, so it cannot work in place. The lines fill several tiles."""
    with Plan(world, (64, 600), "f8", axes=(1, 0), grid=(0, 1)) as plan:
        check(plan, rounds=1)


def test_pencils_in_place_with_two_landings(world, monkeypatch):
    """The middle stage works at the start of the workspace, where its peers will look for the result."""
    if world.size != 4:
        pytest.skip("needs two by two ranks")
    monkeypatch.setattr(_tuning, "default_recipe", lambda _, __, grid, kernels: Recipe(grid, 2, None, 2, kernels))
    with Plan(world, (50, 46, 62), "c16", grid=(2, 2, 1), modes=(37, 46, 62)) as plan:
        check(plan, rounds=1, in_place=True)
