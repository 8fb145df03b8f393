import functools
import time

import numpy as np
import pytest
from support import (
    BFLOAT16,
    assert_same,
    from_bfloat16,
    need_ranks,
    pattern,
    poisoned,
    scatter_strides,
    to_bfloat16,
    upload,
)

import shmem

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def check_reduction(team, dst, op, inputs):
    expected, found = functools.reduce(UFUNCS[op], inputs), team.device.to_host(dst)
    if expected.dtype.kind in "fc" and op in ("sum", "prod"):
        np.testing.assert_allclose(found, expected, rtol=4 * team.size * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(found, expected)
    assert len(set(team.comm.allgather(found.tobytes()[:100_000]))) == 1


@pytest.mark.parametrize("count", [0, 1, 5000, 700_001])
@pytest.mark.parametrize("symmetric", [False, True])
def test_broadcast(team, count, symmetric):
    for root in {0, team.size - 1}:
        a = upload(team, pattern(count, "f8", team.rank, root), symmetric=symmetric)
        team.broadcast(a, root)
        assert_same(team, a, pattern(count, "f8", root, root))


def test_the_root_may_broadcast_a_read_only_array(team):
    a = pattern(10, "i4", team.rank)
    a.flags.writeable = team.rank != 0
    team.broadcast(a, 0)
    assert a.tolist() == pattern(10, "i4", 0).tolist()


@pytest.mark.parametrize("count", [0, 1, 5000, 300_001])
@pytest.mark.parametrize("symmetric", [False, True])
def test_allgather(team, count, symmetric):
    dst = poisoned(team, (team.size, count), "i2", symmetric=symmetric)
    team.allgather(dst, upload(team, pattern(count, "i2", team.rank)))
    assert_same(team, dst, np.stack([pattern(count, "i2", rank) for rank in range(team.size)]))


@pytest.mark.parametrize("count", [0, 1, 600, 40_001, 1_500_003])
@pytest.mark.parametrize("in_place", [False, True])
def test_allreduce_sizes(team, count, in_place):
    inputs = [pattern(count, "f4", rank) for rank in range(team.size)]
    src = upload(team, inputs[team.rank], symmetric=True)
    dst = src if in_place else poisoned(team, count, "f4")
    team.allreduce(dst, src)
    check_reduction(team, dst, "sum", inputs)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f8", "c8"])
def test_allreduce_operations(world, dtype):
    inputs = [pattern(301, dtype, rank) for rank in range(world.size)]
    allowed = {"f": 4, "c": 2}.get(np.dtype(dtype).kind, 7)
    src = upload(world, inputs[world.rank])
    for op in list(UFUNCS)[:allowed]:
        dst = poisoned(world, 301, dtype)
        world.allreduce(dst, src, op)
        check_reduction(world, dst, op, inputs)
    for op in list(UFUNCS)[allowed:]:
        with pytest.raises(TypeError, match=f"op '{op}' is not defined for dtype"):
            world.allreduce(dst, src, op)


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_nan_on_any_rank_wins(world, op):
    a = upload(world, np.where(np.arange(world.size + 1) == world.rank, np.nan, 1.0))
    world.allreduce(a, a, op)
    assert np.isnan(world.device.to_host(a)).tolist() == [True] * world.size + [False]


def bfloat16_terms(rank, count, op):
    """Values of bfloat16 whose result is exact in float32, whatever the order. The first few are hard cases."""
    rng, largest = np.random.default_rng([rank, count]), float.fromhex("0x1.fep127")
    if op == "prod":
        return rng.integers(1, 16 if rank < 6 else 2, count) * rng.choice([-1.0, 0.5], count)
    values = rng.integers(-255, 256, count) * 2.0 ** rng.integers(-3, 4, count)
    hard = [[256, 256, 258, np.inf, largest, 1], [1, 1, 1, -np.inf, 2.0**119, np.nan], [1, 0, 0, 0, 0, 0], [0] * 6]
    values[:6] = hard[min(rank, 3)]
    return values


@pytest.mark.parametrize(
    ("count", "op"), [(7, "sum"), (301, "prod"), (301, "min"), (3001, "sum"), (9001, "max"), (150_003, "sum")]
)
def test_bfloat16_is_reduced_in_float32_and_rounded_once(world, count, op):
    size, rank = world.size, world.rank
    terms = [bfloat16_terms(each, size * count, op) for each in range(size)]
    with np.errstate(invalid="ignore"):
        expected = from_bfloat16(to_bfloat16(functools.reduce(UFUNCS[op], terms))).reshape(size, count)
    if op == "sum" and size > 2:
        assert expected[0, :3].tolist() == [258, 256, 260]
    src = upload(world, to_bfloat16(terms[rank]).reshape(size, count), symmetric=True)
    dst = poisoned(world, (size, count, 2), BFLOAT16, symmetric=True)

    def check(result, values):
        found = world.device.to_host(result)
        np.testing.assert_array_equal(from_bfloat16(found), values)
        return found.tobytes()

    world.reduce_scatter(dst[0, :, 0], src, op)
    check(dst[0, :, 0], expected[rank])
    world.iallreduce(dst[..., 1], src, op).wait()
    assert len(set(world.comm.allgather(check(dst[..., 1], expected)[:1000]))) == 1
    world.allreduce(src[-1], src[-1], op)
    check(src[-1], expected[-1])
    world.device.copy(src, to_bfloat16(terms[rank]))
    world.reduce_scatter(src[rank], src, op)
    check(src[rank], expected[rank])


def test_bfloat16_is_no_other_type_and_float8_is_not_reduced(world):
    a, small = world.zeros(4, BFLOAT16), world.zeros(world.size, [("float8_e5m2", "u1")])
    with pytest.raises(TypeError, match="op 'xor' is not defined for dtype bfloat16"):
        world.allreduce(a, a, "xor")
    with pytest.raises(TypeError, match="float8_e5m2 moves, but is not reduced"):
        world.reduce_scatter(small[world.rank, None], small, "max")
    need_ranks(world, 2)
    for other in ("uint16", "float16"):
        own = a.view(other) if world.rank else a
        with pytest.raises(shmem.MismatchError, match=rf"(?s)(?=.* bfloat16)(?=.* {other})"):
            world.allreduce(own, own)
            world.barrier()


@pytest.mark.parametrize("seed", range(12))
def test_random_teams_counts_dtypes_and_strides(world, seed):
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, world.rank])
    colors, keys = common.integers(0, 2, world.size), common.permutation(world.size)
    shape, dtype = tuple(common.integers(1, 70, common.integers(1, 4)).tolist()), common.choice(["u1", "i4", "i8"])

    def array(values):
        return scatter_strides(upload(team, values), own) if own.random() < 0.5 else upload(team, values)

    with world.split(colors[world.rank], keys[world.rank]) as team:
        inputs = [pattern(shape, dtype, seed, rank) for rank in range(team.size)]
        blank = np.zeros((team.size, *shape), dtype)

        a, root = array(inputs[team.rank]), seed % team.size
        team.broadcast(a, root)
        assert_same(team, a, inputs[root])

        dst = array(blank)
        team.allgather(dst, array(inputs[team.rank]))
        assert_same(team, dst, np.stack(inputs))

        dst, op = array(blank[0]), list(UFUNCS)[seed % 7]
        team.allreduce(dst, array(inputs[team.rank]), op)
        check_reduction(team, dst, op, inputs)

        dst = array(blank)
        team.alltoall(dst, array(np.stack([inputs[team.rank] + np.uint8(peer) for peer in range(team.size)])))
        assert_same(team, dst, np.stack(inputs) + np.uint8(team.rank))


@pytest.mark.parametrize("count", [3, 300_001])
def test_allgather_in_place(team, count):
    expected = np.stack([pattern(count, "i4", rank) for rank in range(team.size)])
    for repeat in range(2):
        dst = poisoned(team, expected.shape, "i4", symmetric=bool(repeat))
        dst[team.rank] = upload(team, expected[team.rank])
        team.allgather(dst, [dst, dst[team.rank], dst[team.rank].copy()][(team.rank + repeat) % 3])
        assert_same(team, dst, expected)


@pytest.mark.parametrize("count", [1, 3, 20_001])
def test_a_strided_array_has_a_block_in_place_too(team, count):
    inputs = [pattern((team.size * 2, count), "i4", rank) for rank in range(team.size)]
    rng, own = np.random.default_rng([count, team.rank]), np.s_[2 * team.rank : 2 * team.rank + 2]
    for _ in range(3):
        a = scatter_strides(upload(team, inputs[team.rank]), rng)
        team.reduce_scatter(a[own], a, "xor")
        expected, total = inputs[team.rank].copy(), functools.reduce(np.bitwise_xor, inputs)
        expected[own] = total[own]
        assert_same(team, a, expected)
        team.allgather(a, a[own])
        assert_same(team, a, total)
    with pytest.raises(ValueError, match="overlap"):
        team.reduce_scatter(a[own][::-1], a)


def test_a_call_reads_what_an_earlier_request_wrote(world):
    """NumPy arrays, which a GPU and a strided reduction reach through copies."""
    size, rank = world.size, world.rank
    a, b, c = np.full((size, 2), rank + 1), np.zeros((size, 2), int), np.zeros((size, 2), int)
    time.sleep(0.02 * rank)
    request = world.ialltoall(b, a)
    world.allreduce(c[:, 0], b[:, 0])
    request.wait()
    assert c[:, 0].tolist() == [size * (peer + 1) for peer in range(size)]

    dst, ones = np.zeros(2 * size, int), [1] * size
    halves = np.arange(2 * size).reshape(2, size)
    requests = [world.ialltoallv(dst, a.reshape(-1), ones, ones, recv_offsets=half) for half in halves]
    for request in requests:
        request.wait()
    assert dst.tolist() == [*range(1, size + 1)] * 2
