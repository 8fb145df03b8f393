"""A repeated call runs no Python beyond, at most, its public method, on any route."""

import gc
import os
import sys

import numpy as np
import pytest
from support import assert_same, pattern, poisoned, to_bfloat16, upload

import shmem
from shmem._engine.driver import WAITS_FOR_VERDICT

pytestmark = pytest.mark.skipif("STANDIN_BACKEND" in os.environ, reason="the stand-in's device is Python")


def functions_entered(call):
    """By a repeated call. Waits that last on a busy machine are left out."""
    names, left_out = [], None

    def note(frame, event, _):
        nonlocal left_out
        if event == "call" and left_out is None and frame.f_globals is not globals():
            if frame.f_code.co_name == "resume" and frame.f_locals["outcome"] <= WAITS_FOR_VERDICT:
                left_out = frame
            else:
                names.append(frame.f_code.co_name)
        elif event == "return" and frame is left_out:
            left_out = None

    gc.disable()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return names


@pytest.mark.parametrize("count", [2, 1000, 70_001])
@pytest.mark.parametrize("step", [1, 2])
def test_collectives(world, count, step):
    size, counts = world.size, [count] * world.size
    inputs = [pattern((size, count), "i4", rank) for rank in range(size)]
    src, dst = upload(world, inputs[world.rank]), poisoned(world, (size, count, step), "i4")[..., 0]
    row, first = dst[0], src[0]
    transposed = np.stack([values[world.rank] for values in inputs])
    calls = [
        ("alltoall", lambda: world.alltoall(dst, src), dst, transposed),
        ("allreduce", lambda: world.allreduce(dst, src, "max"), dst, np.max(inputs, 0)),
        ("allgather", lambda: world.allgather(dst, first), dst, np.stack([values[0] for values in inputs])),
        ("reduce_scatter", lambda: world.reduce_scatter(row, src, "min"), row, transposed.min(0)),
        ("alltoallv", lambda: world.alltoallv(dst, src, counts, counts), dst, transposed),
        ("broadcast", lambda: world.broadcast(src, 0), src, inputs[0]),
    ]
    for name, call, result, expected in calls:
        call()
        dst[...] = -1
        assert functions_entered(call) == [name] * (name == "alltoallv")
        assert_same(world, result, expected)
    stream = world.device.high  # without one, it must ask PyTorch for its own
    world.sync(stream)
    assert [name for name in functions_entered(lambda: world.sync(stream)) if "stream" not in name] == ["sync"]


def test_numpy_s_own_integers_as_roots_and_counts(world):
    size, rank = world.size, world.rank
    src, dst = upload(world, np.full(4 * size, rank, "i4")), poisoned(world, (4 * size,), "i4")
    for forms in lambda column: column, list:
        for turn in 0, 1, 2, 0:
            table = (np.add.outer(np.arange(size), np.arange(size)) * turn) % 3 + 1
            counts = forms(table[:, rank])
            world.alltoallv(dst, src, counts, counts)
            dst.fill(-1)
            assert functions_entered(lambda counts=counts: world.alltoallv(dst, src, counts, counts)) == ["alltoallv"]
            assert_same(world, dst[: sum(counts)], np.repeat(np.arange(size, dtype="i4"), counts))
    for root in np.arange(size):
        world.broadcast(dst, root)
        dst.fill(rank)
        assert functions_entered(lambda root=root: world.broadcast(dst, root)) == []
        assert_same(world, dst, np.full(4 * size, root, "i4"))


def test_a_read_only_array_at_a_broadcast_s_root(world):
    if world.device.xp is not np:
        pytest.skip("CuPy has no read-only arrays")
    a = np.full(5, world.rank)
    a.flags.writeable = world.rank > 0
    world.broadcast(a, 0)
    assert functions_entered(lambda: world.broadcast(a, 0)) == []
    assert a.tolist() == [0] * 5
    if world.size > 1:
        a.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            world.broadcast(a, 0)
        world.barrier()


@pytest.mark.parametrize("n", [8, 96])
def test_halos_and_transposes(world, n):
    shape, whole = (n, n, n), pattern((n, n, n), "f8")
    rows, columns = shmem.Layout(world, shape, (0, 1, 1)), shmem.Layout(world, shape, (1, 0, 1))
    with shmem.Halo(rows, 1, "f8") as halo, shmem.Transpose(rows, columns, "f8") as transpose:
        a, src, dst = halo.zeros(), upload(world, whole[rows.slices]), columns.empty("f8")
        for name, call in [
            ("update", lambda: halo.update(a)),
            ("accumulate", lambda: halo.accumulate(a)),
            ("__call__", lambda: transpose(dst, src)),
        ]:
            call()
            dst.fill(-1)
            assert functions_entered(call) == [name]
        assert_same(world, dst, whole[columns.slices])


@pytest.mark.parametrize("name", ["update", "accumulate"])
def test_a_halo_s_tuple_of_swapped_or_new_arrays(world, name):
    with shmem.Halo(shmem.Layout(world, (8, 8), (0, 1)), 1, "f8") as halo:
        a, b, c, new = halo.zeros(), halo.zeros(), *(upload(world, np.zeros(halo.shape)) for _ in range(2))
        call = getattr(halo, name)
        call((a, b, c))
        for arrays in (b, c, a), (new, a, b):
            assert functions_entered(lambda arrays=arrays: call(arrays)) == [name]


def test_an_fft_on_the_host_or_on_generated_kernels(world):
    whole = pattern((64, 64, 64), "c16")
    with shmem.fft.Plan(world, whole.shape, "c16") as plan:
        if world.device.backend != "host" and not plan._implementation.recipe.kernels:
            pytest.skip("needs generated kernels")
        u, spectrum = upload(world, whole[plan.input.slices]), plan.output.empty("c16")
        for name, call, result in [
            ("forward", lambda: plan.forward(u, spectrum), spectrum),
            ("backward", lambda: plan.backward(spectrum, u), u),
        ]:
            call()
            result.fill(np.nan)
            assert functions_entered(call) == [name]
        np.testing.assert_allclose(world.device.to_host(u), whole[plan.input.slices], atol=1e-12)


def test_a_sum_of_bfloat16(world):
    src = upload(world, to_bfloat16([1, 2]), symmetric=True)
    dst = world.empty_like(src)
    world.allreduce(dst, src)
    world.device.memset(dst, 0xFF)
    assert functions_entered(lambda: world.allreduce(dst, src)) == []
    assert_same(world, dst, to_bfloat16([world.size, 2 * world.size]))
