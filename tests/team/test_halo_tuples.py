"""Several arrays in one halo call."""

import collections
import contextlib
import gc
import weakref

import numpy as np
import pytest
from support import all_direct, assert_same, need_ranks, pattern, upload
from test_halo import before_and_after_accumulate, before_and_after_update, place, random_halo, ring

import shmem
from shmem._engine.program import Program
from shmem._protocol.schedule import by_peer
from shmem.halo import _packing

CASES = {"update": before_and_after_update, "accumulate": before_and_after_accumulate}
ALL, NONE = 1 << 60, -1


def check(halo, arrays, seed=0, calls=("update", "accumulate")):
    """Ghosts begin with values that differ on each rank and in each array."""
    team, ndim = halo.layout.team, len(halo.shape)
    for call in calls:
        make = CASES[call.removeprefix("i")]
        cases = [make(halo, a.shape[:-ndim], seed, i) for i, a in enumerate(arrays)]
        for a, (before, _) in zip(arrays, cases, strict=True):
            team.device.copy(a, before)
        if request := getattr(halo, call)(arrays):
            request.wait()
        for a, (_, after) in zip(arrays, cases, strict=True):
            assert_same(team, a, after)


def plain(halo, *batches):
    return tuple(upload(halo.layout.team, np.zeros((*batch, *halo.shape), halo.dtype)) for batch in batches)


@pytest.fixture
def exchanges(monkeypatch):
    """The schedules of the programs that are built."""
    schedules, exchange = [], Program.exchange
    monkeypatch.setattr(Program, "exchange", lambda self, s, *a: schedules.append(s) or exchange(self, s, *a))
    return schedules


@pytest.fixture(autouse=True)
def pack_up_to(monkeypatch):
    """Sets the limit, so that small arrays can take either way. Unless a test does, all are packed."""

    def set_limit(nbytes):
        monkeypatch.setattr(_packing, "HOST_BYTES", nbytes)
        monkeypatch.setattr(_packing, "GPU_BYTES", nbytes)

    monkeypatch.setattr(_packing, "FEWEST_IN_A_KERNEL_UPDATE", 2)
    set_limit(ALL)
    return set_limit


@pytest.mark.parametrize(("seed", "limit"), [(0, ALL), (2, ALL), (7, ALL), (30, ALL), (5, NONE), (9, NONE), (30, NONE)])
def test_arrays_of_mixed_kinds_agree_with_numpy(world, pack_up_to, seed, limit):
    pack_up_to(limit)
    halo, _ = random_halo(world, seed)
    zeros = [np.zeros((*batch, *halo.shape), halo.dtype) for batch in ((), (2, 3), (0,), (2,))]
    check(halo, tuple(place(world, each, 2 * i + 1) for i, each in enumerate(zeros)), seed)


def test_more_arrays_than_a_kernel_takes_on_ranks_that_own_nothing(world):
    halo = shmem.Halo(shmem.Layout(world, (1, 3), (0, 1)), 1, "f8")
    check(halo, plain(halo, *[()] * 15, (0,), (2,), ()))


def test_faces_larger_than_the_routes_buffers(world):
    halo = shmem.Halo(shmem.Layout(world, (world.size, 12_000), (0, 1)), 1, "f8")
    check(halo, (halo.zeros(), *plain(halo, (2,))))


def test_the_largest_block_decides_which_arrays_are_packed(world, exchanges, pack_up_to):
    """Rank 0 owns all 50 cells of a row, and any other rank's arrays would be small enough."""
    layout = shmem.Layout.from_slices(world, (1, 50), (slice(0, 1), slice(50 * (world.rank > 0), 50)))
    halo = shmem.Halo(layout, (1, 0), "f8")
    pack_up_to(2 * 50 * 8)
    arrays = plain(halo, (2,), (), (3,), ())
    exchanges.clear()
    check(halo, arrays, calls=["iupdate", "accumulate"])
    followed = [schedule.followed for schedule in exchanges if schedule.among_neighbours]
    is_host_direct = world.device.backend == "host" and all_direct(world)
    update = [True, True, False] if is_host_direct or world.kernels_can_wait else [False]
    assert followed == update + (update if is_host_direct else [False])


def test_large_faces_of_a_batch_travel_field_by_field(world, exchanges):
    halo = shmem.Halo(shmem.Layout(world, (world.size, 8200), (0, 1)), 1, "f8")
    before, after = before_and_after_update(halo, (2,), 0)
    a = upload(world, before if world.rank else np.asfortranarray(before))
    halo.update(a)
    assert_same(world, a, after)
    if world.size > 1 and world.route((world.rank + 1) % world.size) != "direct" and world.device.xp is np:
        assert len(by_peer(exchanges[-1].sends)[(world.rank + 1) % world.size]) == (4 if world.size == 2 else 2)


@pytest.mark.parametrize("call", CASES)
@pytest.mark.parametrize("count", [1, 4])
def test_neighbours_that_agree_get_all_arrays_beside_a_dispute(world, pack_up_to, call, count):
    """The last rank of a line has fewer or more exchanges. Only its neighbour may hear of that in this call."""
    need_ranks(world, 2)
    halo = shmem.Halo(shmem.Layout(world, (2 * world.size, 5), (0, 1)), 1, "f8", periodic=(False, True))
    pack_up_to(30 * 8)
    batches = [(3,), (), (4,), ()]
    if world.rank == world.size - 1:
        batches = [(3,)] * count
    arrays = plain(halo, *batches)
    cases = [CASES[call](halo, batch, 0, i) for i, batch in enumerate(batches)]
    for a, (before, _) in zip(arrays, cases, strict=True):
        world.device.copy(a, before)
    is_near = world.rank >= world.size - 2
    with pytest.raises(shmem.MismatchError) if is_near else contextlib.nullcontext():
        getattr(halo, call)(arrays)
        world.device.synchronize()
        world.barrier() if is_near else None
    if not is_near:
        for a, (_, after) in zip(arrays, cases, strict=True):
            assert_same(world, a, after)
        with pytest.raises(shmem.MismatchError):
            world.barrier()
    world.barrier()
    check(halo, plain(halo, (3,), (), ()), calls=[call])


def test_unaligned_records(world):
    halo = shmem.Halo(shmem.Layout(world, (9, 4), (0, 1)), 1, [("id", "i2"), ("tag", "S3")])
    arrays, expected = zip(*(before_and_after_update(halo, (), seed) for seed in range(2)), strict=True)
    halo.update(arrays)
    assert [a.tobytes() for a in arrays] == [a.tobytes() for a in expected]


def test_sums_have_the_bits_of_single_calls(world):
    halo = shmem.Halo(shmem.Layout(world, (5, 3), (0, 0)), (3, 4), "f8")
    values = [pattern((*batch, *halo.shape), "f8", world.rank, len(batch)) / 7 for batch in ((), (2,))]
    together, apart = (tuple(upload(world, each) for each in values) for _ in range(2))
    halo.accumulate(together)
    for a, b in zip(together, apart, strict=True):
        halo.accumulate(b)
        assert world.device.to_host(a).tobytes() == world.device.to_host(b).tobytes()


def test_one_exchange_serves_arrays_that_are_swapped_or_new(world, exchanges):
    halo = ring(world)
    (a, b), c, calls = plain(halo, (), ()), halo.zeros(), ("update", "iupdate", "accumulate")
    exchanges.clear()
    for seed, arrays in enumerate([(a, b, c), (c, a, b), plain(halo, (), (), ())]):
        check(halo, arrays, seed, calls)
    check(halo, collections.namedtuple("State", "u v w")(b, c, a), 3, calls)
    schedules = [schedule for schedule in exchanges if schedule.among_neighbours]
    assert len(schedules) == 2
    assert all(len(boxes) == 1 for schedule in schedules for boxes in by_peer(schedule.sends).values())


def test_a_tuple_of_one_matches_the_array_and_an_empty_one_does_nothing(world):
    halo = ring(world)
    for seed in range(2):
        before, after = before_and_after_update(halo, (), seed)
        a = upload(world, before)
        halo.update((a,) if world.rank % 2 == seed else a)
        assert_same(world, a, after)
        check(halo, (), calls=("update", "iupdate", "accumulate"))


@pytest.mark.parametrize("call", ["update", "iupdate", "accumulate"])
def test_overlap_is_refused_after_calls_on_arrays_of_the_same_forms(world, call):
    halo = ring(world)
    (block,) = plain(halo, (4,))
    woven = upload(world, np.zeros((*halo.shape, 3)))
    for good, bad in [
        ((block[0], block[1], block[2]), (block[0], block[1], block[1])),
        ((block[0], block[2:], block[1]), (block[0], block[2:], block[3])),
        ((woven[..., 0], woven[..., 1], woven[..., 2]), (woven[..., 0], woven[..., 2], woven[..., 2])),
    ]:
        check(halo, good, calls=[call])
        with pytest.raises(ValueError, match=r"a\[1\] and a\[2\] overlap"):
            getattr(halo, call)(bad)
        world.barrier()


MISTAKES = {
    "dtype": (lambda a, b, pair: (a, b.view("i8")), TypeError, r"a\[1\] has dtype int64"),
    "shape": (lambda a, b, pair: (a[1:], b), ValueError, r"a\[0\] has shape"),
    "no array": (lambda a, b, pair: (a, (b,)), TypeError, r"a\[1\] must be a NumPy"),
    "list": (lambda a, b, pair: [a, b], TypeError, r"not a list. Pass tuple\(a\)"),
    "empty": (lambda a, b, pair: (), shmem.MismatchError, "passed 0 arrays to Halo"),
    "as many fields": (lambda a, b, pair: pair, shmem.MismatchError, r"passed a batch of \(2,\) to Halo"),
    "axes": (lambda a, b, pair: (a, b[None]), shmem.MismatchError, r"2 arrays with leading axes \(\(\), \(1,\)\)"),
}


@pytest.mark.parametrize(("mistake", "limit"), [*((each, ALL) for each in MISTAKES), ("dtype", NONE), ("empty", NONE)])
def test_a_mistake_raises_on_every_rank_and_leaves_no_stale_ghosts(world, pack_up_to, mistake, limit):
    need_ranks(world, 2)
    pack_up_to(limit)
    halo, (wrong, kind, words) = ring(world), MISTAKES[mistake]
    a, b, pair = plain(halo, (), (), (2,))
    check(halo, (a, b), calls=["update"])
    a[...] = b[...] = 0
    with pytest.raises(shmem.MismatchError if world.rank else kind) as caught:
        halo.update((a, b) if world.rank else wrong(a, b, pair))
        world.device.synchronize()
        world.barrier()
    world.barrier()
    if world.rank == 0 and not (kind is shmem.MismatchError and world.kernels_can_wait):  # a kernel keeps no words
        caught.match(words)
    assert_same(world, b, np.zeros(halo.shape))
    check(halo, (a, b), 1, ["update"])


@pytest.mark.gpu
def test_numpy_arrays_on_a_gpu_raise_at_once_and_get_nothing_back(world, pack_up_to):
    need_ranks(world, 2)
    halo = ring(world)
    pack_up_to(NONE)
    arrays = tuple(np.full(halo.shape, 1.0 + world.rank) for _ in range(2 + world.rank))
    with pytest.raises(shmem.MismatchError):
        halo.update(arrays)
    world.barrier()
    assert all((a == 1 + world.rank).all() for a in arrays)


def test_a_request_keeps_its_arrays_alive(world):
    need_ranks(world, 2)
    halo = ring(world)
    for _ in range(2):
        arrays = plain(halo, (), ())
        last = weakref.ref(arrays[-1])
        if world.rank:
            world.comm.Barrier()
        request = halo.iupdate(arrays)
        del arrays
        if world.rank == 0:
            gc.collect(0)
            is_alive = last() is not None
            world.comm.Barrier()
            assert is_alive
        request.wait()


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [ALL, NONE])
def test_a_graph_replays_tuples(world, pack_up_to, limit):
    pack_up_to(limit)
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that run side by side")
    halo, batches = ring(world), [(), (2,)]
    arrays = {call: tuple(halo.zeros(batch=batch) for batch in batches) for call in CASES}
    for call in CASES:
        check(halo, plain(halo, *batches), calls=[call])
    world.barrier()
    with world.device.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for call in CASES:
            getattr(halo, call)(arrays[call])
        graph = stream.end_capture()
        halo.close()
        for repeat in range(2):
            cases = [
                (a, *make(halo, batch, repeat, len(batch)))
                for call, make in CASES.items()
                for a, batch in zip(arrays[call], batches, strict=True)
            ]
            for a, before, _ in cases:
                world.device.copy(a, before)
            graph.launch(stream)
            for a, _, after in cases:
                assert_same(world, a, after)
