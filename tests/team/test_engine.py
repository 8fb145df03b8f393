"""The engine: its algorithms for large teams, its caches, and whose fault an error is."""

import functools
import gc
import signal
import weakref

import numpy as np
import pytest
from support import assert_same, delay, need_ranks, pattern, poisoned, scatter_strides, upload

import shmem
from shmem._collectives import algorithms
from shmem._device.memory import Room
from shmem._engine import entry, state
from shmem._engine.program import Program
from shmem._protocol import rounds
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Op, Signature
from shmem._routes.batches import WINDOW, make_batches
from shmem._routes.messages import SMALL_BLOCK, chunk_bytes


@pytest.fixture(scope="module", params=["few ranks", "many ranks"])
def sized(request, world):
    """A team whose collectives take the rounds of a small team, or those of one of any size."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "many ranks":
            patch.setattr(algorithms, "FEW_RANKS", 1)
            patch.setattr(algorithms, "FEW_LEADERS", 1)
            patch.setattr(algorithms, "SCATTERED_BROADCAST", 1 << 16)
            patch.setattr(rounds, "NODE_RADIX", 4)  # as between nodes
        with world.split(0, -world.rank) as team:
            yield team


def arranged(team, values, form):
    array = upload(team, values, symmetric=form == "symmetric")
    return scatter_strides(array, np.random.default_rng(team.rank)) if form == "strided" else array


@pytest.mark.sampled(10)
@pytest.mark.parametrize("count", [0, 1, 1023, 9001, 140_001])
@pytest.mark.parametrize("form", ["symmetric", "plain", "strided"])
def test_every_collective_twice(sized, count, form):
    """The second call has new arrays and values, and runs from the cache."""
    team, size, rank = sized, sized.size, sized.rank
    for round_ in range(2):
        inputs = [pattern((size, count), "i4", peer, round_) for peer in range(size)]
        total, blank = functools.reduce(np.add, inputs), np.full((size, count), -1, "i4")
        src, dst = arranged(team, inputs[rank], form), arranged(team, blank, form)

        team.allreduce(dst, src)
        assert_same(team, dst, total)
        team.reduce_scatter(dst[0], src)
        assert_same(team, dst[0], total[rank])
        team.allgather(dst, src[0])
        assert_same(team, dst, np.stack([values[0] for values in inputs]))
        team.alltoall(dst, src)
        assert_same(team, dst, np.stack([values[rank] for values in inputs]))
        assert_same(team, src, inputs[rank])
        for root in {0, size // 2, size - 1}:
            dst[...] = src
            team.broadcast(dst, root)
            assert_same(team, dst, inputs[root])
        team.iallreduce(src, src, "max").wait()
        assert_same(team, src, functools.reduce(np.maximum, inputs))


@pytest.mark.parametrize("count", [5, 20_001])
@pytest.mark.parametrize("dtype", ["f2", "f4", "c16", "?"])
def test_reductions_in_place_give_all_ranks_the_same_bits(sized, count, dtype):
    team = sized
    inputs = [pattern((team.size, count), dtype, rank) for rank in range(team.size)]
    expected = functools.reduce(np.add, inputs)
    tolerance = 0 if dtype == "?" else 4 * team.size * np.finfo(dtype).eps

    a = upload(team, inputs[team.rank])
    team.reduce_scatter(a[team.rank], a)
    np.testing.assert_allclose(team.device.to_host(a[team.rank]), expected[team.rank], rtol=tolerance)
    a = upload(team, inputs[team.rank])
    team.allreduce(a, a)
    np.testing.assert_allclose(team.device.to_host(a), expected, rtol=tolerance)
    assert len(set(team.comm.allgather(team.device.to_host(a).tobytes()))) == 1


def test_bad_reduce_scatter(world):
    a = world.zeros((world.size, 4))
    with pytest.raises(ValueError, match=rf"reduce_scatter .* with 3 each need {3 * world.size}"):
        world.reduce_scatter(world.device.xp.zeros(3), a)
    with pytest.raises(TypeError, match="op 'xor' is not defined for dtype float64"):
        world.reduce_scatter(world.device.xp.zeros(4), a, "xor")
    if world.size > 1:
        with pytest.raises(ValueError, match="overlap"):
            world.reduce_scatter(a[world.rank - 1], a)
        with pytest.raises(shmem.MismatchError, match="with op 'max'"):
            world.reduce_scatter(world.device.xp.zeros(4), a, "max" if world.rank else "sum")
            world.barrier()


@pytest.mark.parametrize("route", ["mpi", "staged"])
def test_blocks_around_the_chunk_size(world, route):
    need_ranks(world, 2)
    if not any(world.route(peer) == route for peer in range(world.size)):
        pytest.skip(f"no peer is on the {route} route")
    for count in (chunk_bytes(world.device.backend, route) // 8 + extra for extra in (-1, 0, 1)):
        ramp = world.device.xp.arange(count)
        ranks = world.device.xp.arange(world.size)[:, None]
        a = ramp + (world.rank << 40) + (ranks << 30)
        world.alltoall(a, a)
        assert bool((a == ramp + (ranks << 40) + (world.rank << 30)).all())


@pytest.mark.parametrize("columns", [2, 70, 9000])
@pytest.mark.parametrize("symmetric", [False, True])
def test_several_boxes_to_a_peer(team, columns, symmetric):
    """Rows 0, 2 and 4 of the block for each peer arrive as its rows 4, 2 and 0, without their first column."""
    state, shape = team._state, (team.size, 5, 7, columns)
    src = upload(team, pattern(shape, "i8", team.rank))
    dst = poisoned(team, shape, "i8", symmetric=symmetric)
    extents, strides = (1, 1, 7, columns - 1), src.strides
    pairs = [(peer, row) for peer in range(team.size) for row in (0, 2, 4)]
    sends = [Box.within(p, extents, 8, (p, r, 0, 1), strides, ((team.rank, 4 - r, 0, 1), strides)) for p, r in pairs]
    receives = [Box.within(p, extents, 8, (p, 4 - r, 0, 1), strides) for p, r in pairs]
    schedule = Schedule(sends, receives, strided=True)

    def prepare(call):
        return call.exchange(schedule, Signature(Op.TRANSPOSE), call.take(dst, "dst"), call.take(src, "src"))

    entry.run(state, Op.TRANSPOSE, None, prepare)
    expected = np.full(shape, -1)
    for peer in range(team.size):
        expected[peer, ::-2, :, 1:] = pattern(shape, "i8", peer)[team.rank, ::2, :, 1:]
    assert_same(team, dst, expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_ranks_with_small_and_large_traffic_meet(world, symmetric):
    """On a GPU, only those whose messages are all small send them through host memory."""
    size, rank = world.size, world.rank
    counts = np.full((size, size), 5)
    counts[0, -1] = SMALL_BLOCK // 4 + 1
    for round_ in range(2):
        sent = np.concatenate([pattern(int(counts[rank, j]), "i4", rank, j, round_) for j in range(size)])
        expected = np.concatenate([pattern(int(counts[i, rank]), "i4", i, rank, round_) for i in range(size)])
        dst = poisoned(world, SMALL_BLOCK, "i4", symmetric=symmetric)[: expected.size]
        world.alltoallv(dst, upload(world, sent), counts[rank], counts[:, rank])
        assert_same(world, dst, expected)


def test_messages_are_posted_in_bounded_windows(comm):
    boxes = [Box(peer, 1000, start=1000 * peer) for peer in range(1, 100)]
    (batch,) = make_batches(Schedule(boxes, boxes), 0, 100, 600, staged=False)
    assert max(len(window.sends) for window in batch.windows) == WINDOW
    sent = [(m.peer, m.offset, m.nbytes) for window in batch.windows for m in window.sends]
    assert sent == [(peer, 1000 * peer + at, n) for at, n in ((0, 600), (600, 400)) for peer in range(1, 100)]


def test_a_cached_call_makes_the_same_checks(open_world):
    with open_world() as world, shmem.Device(world.device.backend, world.device.index) as other:
        a, b, closed = world.zeros(2 * world.size), world.zeros(2 * world.size), other.high
        for _ in range(2):
            world.broadcast(a, 0)
            world.alltoall(b, a)
            world.alltoall(b, a, other.high)
            world.allreduce(b, a)
        other.close()
        with pytest.raises(TypeError, match="root must be an integer"):
            world.broadcast(a, 0.0)
        with pytest.raises(TypeError, match="Nothing is cast"):
            world.alltoall(b.view("i8"), a)
        with pytest.raises(shmem.ClosedError, match="stream's device"):
            world.alltoall(b, a, closed)
        with pytest.raises(TypeError, match="stream must be"):
            world.alltoall(b, a, 0)
        wide = world.zeros(2 * world.size + 1)
        with pytest.raises(ValueError, match="overlap"):
            world.allreduce(wide[1:], wide[:-1])
        world.barrier()
        world.device.close()
        for call in (lambda: world.alltoall(b, a), lambda: world.allreduce(b, a), world.sync):
            with pytest.raises(shmem.ClosedError, match="device has been closed"):
                call()


def test_cached_counts_follow_their_list(world):
    src = world.full(3 * world.size, world.rank + 1)
    counts = [0] * world.size
    for count in (1, 1, 3, 1):
        counts[:] = [count] * world.size
        dst = poisoned(world, src.shape, src.dtype)
        received = world.alltoallv(dst, src, counts, counts)
        assert received.tolist() == counts
        received[...] = -1  # the next call must not return this array
        assert_same(world, dst[: count * world.size], np.arange(1, world.size + 1).repeat(count))


def test_each_operation_keeps_a_bounded_number_of_programs(world, monkeypatch):
    monkeypatch.setattr(state, "_CACHED_PEERS", 10 * world.size)
    made, make = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, *a: made.append(weakref.ref(self)) or make(self, *a))
    with world.split(0) as team:
        a = team.zeros(100, "f4")
        made.clear()
        team.allreduce(a, a)
        for count in range(1, 100):
            team.broadcast(a[:count], 0)
        team.device.synchronize()
        team.allreduce(a, a)
        gc.collect()
        assert len(made) == 100
        assert sum(program() is not None for program in made) == 11


def test_the_cache_keeps_no_array_alive(world):
    for _ in range(2):
        a = world.device.xp.ones(world.size)
        world.allreduce(a, a)
        world.barrier()
        reference = weakref.ref(a)
        del a
        gc.collect()
        assert reference() is None


def fails_on_rank_0(world, error):
    def prepare(call):
        if world.rank == 0:
            error()
        return call.agree()

    entry.run(world._state, Op.GATHER, None, prepare)


def test_a_fault_of_ours_is_called_a_bug(world):
    def break_a_rule():
        raise shmem.errors.InternalError("oops")

    with pytest.raises(shmem.Error) as caught:
        fails_on_rank_0(world, break_a_rule)
    assert "bad argument" not in str(caught.value)
    assert "bug in shmem" in str(caught.value) or (world.rank and world.kernels_can_wait)
    assert world.rank or isinstance(caught.value.__cause__, shmem.errors.InternalError)
    world.barrier()


def test_the_user_s_own_exceptions_keep_their_type(world):
    class Odd:
        def __index__(self):
            raise LookupError("mine")

    def on_alarm(*_):
        raise LookupError("mine")

    previous = signal.signal(signal.SIGUSR1, on_alarm)
    for action in (
        lambda: world.broadcast(np.zeros(1), 0 if world.rank else Odd()),
        lambda: fails_on_rank_0(world, lambda: signal.raise_signal(signal.SIGUSR1)),
    ):
        with pytest.raises(shmem.MismatchError if world.rank else LookupError, match=r"rank 0 failed|^mine$"):
            action()
    signal.signal(signal.SIGUSR1, previous)
    world.barrier()


@pytest.mark.gpu
def test_waiting_for_a_request_orders_the_stream_and_lets_the_host_go_on(world):
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that wait")
    src, dst, device = world.full(world.size, 7), world.zeros(world.size, int), world.device
    reader = device.stream()
    with reader:
        found = dst + 0  # compiles the kernel
        delay(device, 0.001)
    world.barrier()
    delay(device, 0.3)
    request = world.ialltoall(dst, src)
    request.wait(reader)
    assert not request.test()
    with reader._raw:  # not `with reader`, which would order it after the current stream
        device.xp.add(dst, 0, out=found)
    reader.synchronize()
    assert found.tolist() == [7] * world.size


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 300_000])
def test_reductions_replay_in_a_graph(world, count):
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that wait")
    a = world.full(count, 1)
    world.allreduce(a, a)
    world.barrier()
    with world.device.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        world.allreduce(a, a)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
        world.barrier()
    assert_same(world, a, np.full(count, world.size**4))


def test_a_halos_small_messages_can_lie_in_other_memory(comm):
    sizes = {1: [100, 28], 2: [5000], 3: [7]}
    boxes = [Box.within(peer, [n, 1], 1, [0, 0], [2, 1]) for peer, lengths in sizes.items() for n in lengths]
    (batch,) = make_batches(Schedule(boxes, boxes, strided=True), 0, 4, 1 << 20, staged=False)
    batch.move_messages(128, far := -(1 << 40))
    (window,) = batch.windows
    for messages, pieces in (window.sends, batch.packs), (window.receives, batch.unpacks):
        assert [message.offset for message in messages] == [far, 256, far + 5376]
        assert [piece.offset for piece in pieces] == [far, far + 100, 256, far + 5376]


def test_a_team_keeps_one_block_of_scratch_until_it_is_trimmed(world, monkeypatch):
    blocks, reserve = [], Room.reserve
    with world.split(0) as team:

        def noting(room, nbytes):
            block = reserve(room, nbytes)
            blocks.extend([weakref.ref(block)] * (room is team._state.scratch))
            return block

        def kept():
            team.device.synchronize()
            gc.collect()
            return len({id(block()) for block in blocks if block()})

        monkeypatch.setattr(Room, "reserve", noting)
        for count in 20_000, 200_000, 2_000_000, 20_000:
            a = team.device.xp.ones((count, 2), "f4")[:, 0]  # strided, so that every route needs a temporary
            team.allreduce(a, a)
            assert_same(team, a, np.full(count, team.size, "f4"))
        assert kept() == 1
        team.trim()
        assert kept() == 0
