"""`migrate` against what every rank can work out with NumPy."""

import numpy as np
import pytest
from support import assert_same, delay, need_ranks, pattern, scatter_strides, upload

import shmem
from shmem.particles import _migration

KINDS = [("f8", (3,)), ("i8", ()), ("u1", (5,)), ("c8", (2, 2)), ("?", ()), ("f4", (0,)), ("i2", (3, 1)), ("f4", ())]


def destinations(size, rank, count, spread, seed):
    rng = np.random.default_rng([seed, rank])
    return {
        "stay": np.full(count, rank),
        "few": np.where(rng.random(count) < 0.05, (rank + rng.choice([-1, 1], count)) % size, rank),
        "all": rng.integers(size, size=count),
        "next": np.full(count, (rank + 1) % size),
        "last": np.full(count, size - 1),
    }[spread]


def case(team, counts, spread, kinds, seed):
    """This rank's `ranks` and arrays, and the arrays that it must get."""
    ranks = [destinations(team.size, rank, count, spread, seed) for rank, count in enumerate(counts)]
    arrays = [
        [pattern((count, *trailing), dtype, seed, i, rank) for rank, count in enumerate(counts)]
        for i, (dtype, trailing) in enumerate(kinds)
    ]
    arrives = np.concatenate(ranks) == team.rank
    return (
        ranks[team.rank],
        [a[team.rank] for a in arrays],
        [np.concatenate(a, dtype=a[0].dtype)[arrives] for a in arrays],
    )


def assert_all_same(team, found, expected):
    assert isinstance(found, tuple)
    for array, values in zip(found, expected, strict=True):
        assert type(array) is team.device.xp.ndarray and array.flags.c_contiguous
        assert_same(team, array, values)


def check(team, count=50, spread="all", kinds=KINDS[:2]):
    ranks, arrays, expected = case(team, [count] * team.size, spread, kinds, 0)
    assert_all_same(team, team.migrate(upload(team, ranks), *(upload(team, a) for a in arrays)), expected)


@pytest.mark.parametrize("spread", ["stay", "few", "all", "next", "last"])
def test_random_rows_arrive_in_order(team, spread):
    for seed in range(6):
        rng = np.random.default_rng([seed, len(spread)])
        counts = rng.choice([0, 1, 7, 300, 5000], team.size).tolist()
        kinds = [KINDS[i] for i in rng.integers(len(KINDS), size=1 + seed % 4)]
        ranks, arrays, expected = case(team, counts, spread, kinds, seed)
        ranks = ranks.astype(["i8", "i4", "u1", "u8", "i2", "i1"][seed])
        forms = [lambda a: upload(team, a), lambda a, rng=rng: scatter_strides(upload(team, a), rng), np.array]
        given = [forms[(seed + team.rank + i) % 3](a) for i, a in enumerate([ranks, *arrays])]
        found = team.migrate(*given)
        assert_all_same(team, found, expected)
        for array in found:
            array.fill(0)
        for array, values in zip(given, [ranks, *arrays], strict=True):
            assert_same(team, array, values)


@pytest.mark.parametrize(
    ("count", "spread", "kinds"),
    [(150_000, "few", KINDS[:2]), (60_000, "next", KINDS[:3]), (9, "all", [("u1", (10_001,)), ("f8", (4096, 2))])],
)
def test_many_rows_and_long_rows(world, count, spread, kinds):
    check(world, count, spread, kinds)


def test_lists_nothing_and_the_ranks_themselves(world):
    assert world.migrate([0]) == ()
    assert_all_same(world, world.migrate([], np.empty((0, 3), "f4")), [np.empty((0, 3), "f4")])
    ranks = np.arange(world.size, dtype=">i4")
    assert_all_same(world, world.migrate(ranks, ranks.astype("i4")), [np.full(world.size, world.rank, "i4")])
    same = np.broadcast_to(np.float32(world.rank), (world.size, 2))
    expected = np.arange(world.size, dtype="f4").repeat(2).reshape(-1, 2)
    assert_all_same(world, world.migrate(range(world.size), same), [expected])


def test_records(world):
    if world.device.backend != "host":
        pytest.skip("CuPy has few structured dtypes")
    check(world, kinds=[([("x", ">f4", 3), ("id", "u2")], ()), ("S3", (2,))])


def test_it_follows_its_stream_and_earlier_requests(world):
    ranks, arrays, expected = case(world, [4000] * world.size, "all", KINDS[:1], 1)
    sources = upload(world, ranks), upload(world, arrays[0] * (world.rank == 0))
    late, summed = world.zeros(ranks.shape, "i8"), world.zeros(arrays[0].shape)
    with world.device.low as stream:
        delay(world.device, 0.01)
        late[...] = sources[0]
    found = world.migrate(late, arrays[0], stream=stream)
    stream.synchronize()
    assert_all_same(world, found, expected)
    request = world.iallreduce(summed, sources[1])
    if world.device.backend != "host":
        request.wait()
    found = world.migrate(np.full(4000, world.rank), summed)
    request.wait()
    assert_all_same(world, found, [pattern((4000, 3), "f8", 1, 0, 0)])


@pytest.mark.parametrize(
    ("ranks", "rows", "kind", "words"),
    [
        (np.array([0, -1, 0]), np.ones(3), ValueError, r"ranks\[1\] is -1, outside the team"),
        (np.array([0, 0, 256]), np.ones(3), ValueError, r"ranks\[2\] is 256, outside the team"),
        (np.array([2**32, 0, 0]), np.ones(3), ValueError, r"ranks\[0\] is 4294967296"),
        (np.array([0, 2**64 - 1, 0], "u8"), np.ones(3), ValueError, "is 18446744073709551615"),
        (np.zeros(3), np.ones(3), TypeError, "integers"),
        (np.zeros((3, 1), int), np.ones(3), ValueError, "one axis"),
        (0, np.ones(3), TypeError, "ranks must be"),
        ([0, 0, 0], np.ones(4), ValueError, r"arrays\[0\] has shape \(4,\)"),
        ([0], np.float64(1), ValueError, r"arrays\[0\] has shape \(\)"),
        ([0], np.array([None]), TypeError, "Python objects"),
    ],
)
def test_a_bad_argument_raises_on_every_rank(world, ranks, rows, kind, words):
    odd = world.rank == world.size - 1
    with pytest.raises(kind if odd else shmem.MismatchError, match=words if odd else "passed a bad argument"):
        world.migrate(ranks, rows) if odd else world.migrate([0, 0], np.ones(2))
    check(world)


def test_the_size_of_the_team_is_no_rank(world):
    with pytest.raises(ValueError, match=f"is {world.size}, outside the team"):
        world.migrate([0, world.size], np.ones(2))
    check(world)


@pytest.mark.parametrize("others", [[np.ones((2, 3), "i8")], [np.ones((2, 3, 1))], [], [np.ones((2, 3))] * 2])
def test_ranks_that_disagree(world, others):
    need_ranks(world, 2)
    with pytest.raises(shmem.MismatchError, match="migrate on a team of"):
        world.migrate([0, 0], np.ones(2), *([np.ones((2, 3))] if world.rank else others))
    check(world)


@pytest.mark.parametrize("failing", [0, 1], ids=["receiving", "packing"])
def test_a_rank_without_room_tells_the_others(world, monkeypatch, failing):
    rows = _migration._HostRows if world.device.backend == "host" else _migration._DeviceRows
    empty, attempts = rows.empty, iter(range(2))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        if world.rank == 0:
            patch.setattr(
                rows, "empty", lambda self, count: empty(self, 1 << 50 if next(attempts) == failing else count)
            )
        world.migrate([0, 0], np.ones(2))
    check(world)
