"""`migrate` and `Migration` against what every rank can work out with NumPy."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_same, delay, need_ranks, pattern, scatter_strides, upload

import shmem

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
    found = team.migrate(upload(team, ranks), *(upload(team, a) for a in arrays))
    assert_all_same(team, found, expected)
    assert_all_same(team, shmem.Migration(team, ranks).backward(*found), arrays)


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
        migration = shmem.Migration(team, given[0])
        returning = [forms[(seed + team.rank + i) % 3](a) for i, a in enumerate(expected)]
        assert_all_same(team, migration.backward(*returning), arrays)
        for array, values in zip([*given, *returning], [ranks, *arrays, *expected], strict=True):
            assert_same(team, array, values)
        given[0].fill(0)
        assert migration.count == len(expected[0])
        assert_all_same(team, migration.forward(*given[1:]), expected)


def test_a_trip_is_repeated_with_other_arrays(team):
    counts = [0 if rank == 1 else 700 + rank for rank in range(team.size)]
    ranks, arrays, expected = case(team, counts, "all", [KINDS[0], KINDS[0], KINDS[1], KINDS[1], ("f8", (5,))], 2)
    with shmem.Migration(team, ranks) as migration:
        assert migration.team is team and f"{len(ranks)} rows start here and {migration.count} arrive" in repr(
            migration
        )
        choices = [[0], [1], [4], [0, 2], [1, 3], [2, 0], []]
        there = [migration.forward(*(upload(team, arrays[i]) for i in chosen)) for chosen in choices]
        back = [migration.backward(*found) for found in there]
    for chosen, found, returned in zip(choices, there, back, strict=True):
        assert_all_same(team, found, [expected[i] for i in chosen])
        assert_all_same(team, returned, [arrays[i] for i in chosen])
    with pytest.raises(shmem.ClosedError, match="migration has been closed"):
        migration.forward()


def test_a_migration_keeps_no_arrays_and_ends_with_its_team(world):
    with world.split(0) as team:
        ranks, rows = np.arange(team.size), np.ones(team.size)
        gc.disable()
        try:
            migration, dropped = shmem.Migration(team, ranks), shmem.Migration(team, ranks)
            dropped.backward(*dropped.forward(rows))
            references = [weakref.ref(each) for each in (ranks, rows, dropped, dropped._trip)]
            team.device.synchronize()
            del ranks, rows, dropped
            assert [reference() for reference in references] == [None] * 4
        finally:
            gc.enable()
    for call in migration.forward, migration.backward, lambda: shmem.Migration(team, []):
        with pytest.raises(shmem.ClosedError):
            call()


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


@pytest.mark.gpu
def test_a_trip_is_only_queued_on_any_stream(world):
    ranks, arrays, expected = case(world, [4000] * world.size, "all", KINDS[:2], 3)
    device, sources = world.device, [upload(world, a) for a in arrays]
    late, stream = [device.xp.zeros_like(a) for a in sources], device.stream()
    warm = shmem.Migration(world, ranks)
    warm.backward(*warm.forward(*sources))  # loads the kernels
    migration = shmem.Migration(world, ranks, device.low)
    device.synchronize()
    with stream:
        delay(device, 0.2 if world.kernels_can_wait else 0.01)
        delayed = stream.record()
        for to, source in zip(late, sources, strict=True):
            device.copy(to, source, stream)
        there = migration.forward(*late)
        back = migration.backward(*there, stream=device.low)
        migration.close()
        assert not (world.kernels_can_wait and delayed.done)
    device.synchronize()
    assert_all_same(world, there, expected)
    assert_all_same(world, back, arrays)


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
    odd = world.rank == 0
    with pytest.raises(ValueError if odd else shmem.MismatchError, match=f"is {world.size}, outside the team"):
        shmem.Migration(world, [0, world.size * odd])
    check(world)


@pytest.mark.parametrize("others", [[np.ones((2, 3), "i8")], [np.ones((2, 3, 1))], [], [np.ones((2, 3))] * 2])
def test_ranks_that_disagree(world, others):
    need_ranks(world, 2)
    with pytest.raises(shmem.MismatchError, match="migrate on a team of"):
        world.migrate([0, 0], np.ones(2), *([np.ones((2, 3))] if world.rank else others))
    check(world)


def test_ranks_that_disagree_on_a_trip(world):
    need_ranks(world, 2)
    first, second = (shmem.Migration(world, range(world.size)) for _ in range(2))
    rows, odd = world.device.xp.ones((world.size, 3)), world.rank == 0
    for call, kind, words in [
        (lambda: first.forward(rows.view("i8")), shmem.MismatchError, "int64"),
        (lambda: first.forward(rows[:, :, None]), shmem.MismatchError, "same arguments"),
        (lambda: first.forward(rows, rows), shmem.MismatchError, "same arguments"),
        (lambda: first.forward(), shmem.MismatchError, "no arrays"),
        (lambda: first.backward(rows), shmem.MismatchError, "called backward migration"),
        (lambda: second.forward(rows), shmem.MismatchError, r"to migration \d+.* to migration \d+"),
        (lambda: first.forward(rows[1:]), ValueError, f"each of the {world.size} ranks|passed a bad argument"),
    ]:
        with pytest.raises(kind if odd else shmem.MismatchError, match=words):
            call() if odd else first.forward(rows)
            world.device.synchronize()
    with pytest.raises(ValueError, match=f"each of the {world.size} rows that arrived"):
        first.backward(rows[1:])
    assert_all_same(world, second.forward(rows * world.rank), [np.arange(world.size)[:, None] * np.ones(3)])


def test_a_rank_without_room_tells_the_others(world):
    xp, ranks = world.device.xp, [0] * (world.rank == 0)
    rows, migration = xp.broadcast_to(xp.ones(1), (len(ranks), 1 << 47)), shmem.Migration(world, ranks)
    for call in lambda rows: world.migrate(ranks, rows), migration.forward, migration.backward:
        with pytest.raises(shmem.OutOfMemoryError):
            call(rows)
            world.device.synchronize()
    check(world)
