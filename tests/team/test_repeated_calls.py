"""Compiled calls are cached. Two calls that differ in one respect must never be taken for each other."""

import copy
import inspect
import pickle
import weakref

import numpy as np
import pytest
from support import assert_same, need_ranks, pattern, poisoned, upload

import shmem
from shmem._engine import state

COUNTS = [3, 70_001]  # between nodes, with the verdict and after it


def received(team, count, seed):
    return np.stack([pattern((team.size, count), "i4", peer, seed)[team.rank] for peer in range(team.size)])


@pytest.mark.parametrize("count", COUNTS)
def test_in_place_and_apart_alternate(world, count):
    shape = (world.size, count)
    a, b = (poisoned(world, shape, "i4", symmetric=True) for _ in range(2))
    for seed, dst in enumerate([b, a, b, a]):
        inputs = [pattern(shape, "i4", peer, seed) for peer in range(world.size)]
        for collective, expected in [(world.alltoall, received(world, count, seed)), (world.allreduce, sum(inputs))]:
            world.device.copy(a, inputs[world.rank])
            collective(dst, a)
            assert_same(world, dst, expected)


@pytest.mark.parametrize("count", COUNTS)
def test_one_array_stays_while_the_other_changes(world, count):
    shape, seeds = (world.size, count), range(4)
    sources = [upload(world, pattern(shape, "i4", world.rank, seed)) for seed in seeds]
    destinations = [poisoned(world, shape, "i4") for _ in seeds]
    for seed in [*seeds, 0]:
        world.alltoall(destinations[0], sources[seed])
        assert_same(world, destinations[0], received(world, count, seed))
    for dst in destinations:
        world.alltoall(dst, sources[1])
        assert_same(world, dst, received(world, count, 1))


@pytest.mark.parametrize("count", COUNTS)
def test_requests_in_flight_and_blocking_calls_share_programs(world, count):
    shape, counts, seeds = (world.size, count), [count] * world.size, range(3)
    with world.split(0) as team:
        for call, arguments, result in [
            ("alltoall", (), lambda seed: received(team, count, seed)),
            ("alltoallv", (counts, counts), lambda seed: received(team, count, seed)),
            ("allreduce", ("sum",), lambda seed: sum(pattern(shape, "i4", r, seed) for r in range(team.size))),
            ("allreduce", ("max",), lambda seed: np.max([pattern(shape, "i4", r, seed) for r in range(team.size)], 0)),
        ]:
            pairs = [(poisoned(team, shape, "i4"), upload(team, pattern(shape, "i4", team.rank, s))) for s in seeds]
            requests = [getattr(team, f"i{call}")(*pair, *arguments) for pair in pairs[:2]]
            values = [getattr(team, call)(*pairs[2], *arguments), *(request.wait() for request in requests)]
            for seed, (dst, _) in enumerate(pairs):
                assert_same(team, dst, result(seed))
            if call == "alltoallv":
                values[1][:] = 0  # each caller has its own copy
                assert list(values[0]) == list(values[2]) == counts


def test_the_same_counts_with_other_offsets(world):
    size, counts = world.size, [2] * world.size
    src, dst = upload(world, pattern((size, 5), "i4", world.rank, 0)), poisoned(world, (size, 5), "i4")
    for out, back in [(0, 0), (3, 0), (3, 2), (0, 0)]:
        dst.fill(-1)
        offsets = {"send_offsets": list(range(out, 5 * size, 5)), "recv_offsets": list(range(back, 5 * size, 5))}
        world.alltoallv(dst, src, counts, counts, **offsets)
        expected = np.full((size, 5), -1, "i4")
        expected[:, back : back + 2] = received(world, 5, 0)[:, out : out + 2]
        assert_same(world, dst, expected)


def test_counts_that_are_asked_for_are_asked_for_each_time(world):
    """Only the last rank changes its arguments, so to the others the call is a repeat."""
    need_ranks(world, 2)
    src, dst = upload(world, np.full(4 * world.size, world.rank, "i4")), poisoned(world, 4 * world.size, "i4")
    for last in (1, 1, 4, 1):
        counts = [1] * (world.size - 1) + [last]
        assert list(world.alltoallv(dst, src, [counts[world.rank]] * world.size)) == counts
        assert_same(world, dst[: sum(counts)], np.repeat(np.arange(world.size, dtype="i4"), counts))


def test_more_kinds_of_call_than_are_kept(world, monkeypatch):
    monkeypatch.setattr(state, "_CACHED_PEERS", 0)
    with world.split(0) as team:
        for count in [*range(1, 21)] * 2:
            dst = poisoned(team, (team.size, count), "i4")
            team.alltoall(dst, upload(team, pattern(dst.shape, "i4", team.rank, count)))
            assert_same(team, dst, received(team, count, count))


def test_a_transpose_of_sources_with_ever_new_strides(world):
    shape = (2 * world.size + 1, world.size + 2)
    rows, columns = shmem.Layout(world, shape, (0, 1)), shmem.Layout(world, shape, (1, 0))
    dst = columns.empty("f4")
    with shmem.Transpose(rows, columns, "f4") as transpose:
        for seed, step in enumerate([*range(1, 11), 1]):
            whole = pattern(shape, "f4", seed)
            src = world.device.xp.zeros((*rows.shape, step), "f4")[..., 0]
            world.device.copy(src, whole[rows.slices])
            transpose(dst, src)
            assert_same(world, dst, whole[columns.slices])
    with pytest.raises(shmem.ClosedError):
        transpose(dst, src)


def test_defaults_positions_and_keywords_name_the_same_calls(world):
    """Native code reads a repeated call's arguments by itself."""
    size, stream = world.size, world.device.high
    src, dst = upload(world, np.full(3, world.rank + 2)), poisoned(world, 3, int)
    total, largest = sum(range(2, size + 2)), size + 1
    world.device.synchronize()
    for arguments, keywords, expected in 2 * [
        ((), {}, total),
        (("max",), {}, largest),
        (("min", stream), {}, 2),
        ((), {"op": "max"}, largest),
        (("sum",), {"stream": stream}, total),
    ]:
        world.allreduce(dst, src, *arguments, **keywords)
        world.device.synchronize()
        assert_same(world, dst, np.full(3, expected))
    world.broadcast(src, 0)
    for method, arguments in (world.broadcast, (src,)), (world.allreduce, (dst, src, "sum", None, None)):
        with pytest.raises(TypeError, match="positional argument"):
            method(*arguments)
    assert inspect.isfunction(shmem.Team.allreduce)
    assert pickle.loads(pickle.dumps(shmem.Team.allreduce)) is copy.deepcopy(shmem.Team.allreduce)
    assert weakref.WeakMethod(world.allreduce)() == world.allreduce
    assert list(inspect.signature(world.allreduce).parameters) == ["dst", "src", "op", "stream"]
