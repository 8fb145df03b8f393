import time

import numpy as np
import pytest
from support import assert_same, delay, need_ranks, pattern, poisoned, scatter_strides, sent_by, upload

import shmem


def received(team, count, dtype, repeat=0):
    return np.stack([pattern(count, dtype, peer, team.rank, repeat) for peer in range(team.size)])


# Around the sizes at which the payload leaves the handshake, and at which chunks begin and are reused.
@pytest.mark.sampled(10)
@pytest.mark.parametrize("count", [0, 1, 3, 512, 513, 2048, 2049, 70_001, 3_300_001])
@pytest.mark.parametrize("where", ["symmetric", "local", "mixed", "in place"])
def test_blocks_arrive(world, count, where):
    symmetric = poisoned(world, (world.size, count), "f4", symmetric=True)
    use_symmetric = where == "symmetric" or (where != "local" and world.rank % 2 == 0)
    dst = symmetric if use_symmetric else poisoned(world, (world.size, count), "f4")
    for repeat in range(3 if count < 1e6 else 1):
        src = upload(world, sent_by(world, world.rank, count, "f4", repeat))
        if where == "in place":
            dst[...] = src
            src = dst
        world.alltoall(dst, src)
        assert_same(world, dst, received(world, count, "f4", repeat))


@pytest.mark.parametrize("shift", [1, 16, 31])
@pytest.mark.parametrize("count", [63, 64, 5003])
def test_a_destination_a_little_further_into_its_page_than_the_source(world, count, shift):
    """The host copies these by a loop of its own."""
    nbytes = world.size * count
    start = nbytes // 4096 * 4096 + 4096 + shift
    memory = world.zeros(start + nbytes + 64, "u1")
    expected = np.zeros(memory.size, "u1")
    expected[:nbytes] = sent_by(world, world.rank, count, "u1").ravel()
    memory[...] = upload(world, expected)
    world.alltoall(memory[start : start + nbytes], memory[:nbytes])
    expected[start : start + nbytes] = received(world, count, "u1").ravel()
    assert_same(world, memory, expected)


def test_only_some_ranks_are_in_place(team):
    dst = poisoned(team, (team.size, 1_200_000), "i8", symmetric=True)
    src = upload(team, sent_by(team, team.rank, 1_200_000, "i8"), symmetric=True)
    dst = src if team.rank % 2 else dst
    team.alltoall(dst, src)
    assert_same(team, dst, received(team, 1_200_000, "i8"))


def test_agrees_with_mpi(team):
    values = pattern((team.size, 777), "f8", team.rank)
    expected = np.empty_like(values)
    team.comm.Alltoall(values, expected)
    dst = poisoned(team, values.shape, "f8", symmetric=True)
    team.alltoall(dst, upload(team, values))
    assert_same(team, dst, expected)


def test_each_rank_may_use_another_allocation(team):
    pool = [poisoned(team, (team.size + 1, 5000), "i4", symmetric=True) for _ in range(2)]
    dst = pool[team.rank % 2][team.rank % 2 :][: team.size]
    team.alltoall(dst, upload(team, sent_by(team, team.rank, 5000, "i4")))
    assert_same(team, dst, received(team, 5000, "i4"))


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">i4", "c16", "S3", "U2", "M8[ms]", "i2,f8"])
def test_any_dtype_moves_in_ordinary_numpy_arrays(world, dtype):
    src = sent_by(world, world.rank, 1001, "u4" if dtype == "U2" else dtype)
    if dtype == "U2":
        src, expected = (src % 100).astype(dtype), (received(world, 1001, "u4") % 100).astype(dtype)
    else:
        expected = received(world, 1001, dtype)
    dst = np.zeros_like(src)
    world.alltoall(dst, src)
    assert dst.tobytes() == expected.tobytes()


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
def test_every_kind(world, kind):
    dst = poisoned(world, (world.size, 20_000), "f4", symmetric=True, kind=kind)
    world.alltoall(dst, upload(world, sent_by(world, world.rank, 20_000, "f4"), symmetric=True, kind=kind))
    assert_same(world, dst, received(world, 20_000, "f4"))


@pytest.mark.parametrize("seed", range(8))
def test_strided_arrays_are_read_in_logical_order(world, seed):
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, world.rank])
    inner = tuple(common.integers(1, 60, 2).tolist())
    dtype = common.choice(["u1", "i2", "f4", "c16"])
    count = inner[0] * inner[1]
    # Blocks need not follow the axes.
    src = scatter_strides(upload(world, sent_by(world, world.rank, count, dtype).reshape(*inner, world.size)), own)
    dst = scatter_strides(poisoned(world, (inner[1], world.size, inner[0]), dtype), own)
    world.alltoall(dst, src)
    assert_same(world, dst, received(world, count, dtype).reshape(dst.shape))


def test_a_strided_symmetric_destination_leaves_its_gaps_alone(world):
    whole = world.zeros((world.size, 9000, 2), "i4")
    world.alltoall(whole[..., 1], upload(world, sent_by(world, world.rank, 9000, "i4")))
    assert_same(world, whole, np.stack([np.zeros((world.size, 9000), "i4"), received(world, 9000, "i4")], -1))


def test_interleaved_views_of_one_array_do_not_count_as_overlapping(world):
    whole = world.zeros((world.size, 50, 2), "i4")
    whole[..., 0] = upload(world, sent_by(world, world.rank, 50, "i4"))
    world.alltoall(whole[..., 1], whole[..., 0])
    assert_same(world, whole[..., 1], received(world, 50, "i4"))


@pytest.mark.parametrize("count", [16, 300_000])
@pytest.mark.parametrize("as_request", [False, True])
def test_slow_producer_and_consumer_need_no_sync(world, count, as_request):
    device = world.device
    src, dst = (poisoned(world, (world.size, count), "f4", symmetric=True) for _ in range(2))
    rounds = [upload(world, sent_by(world, world.rank, count, "f4", repeat)) for repeat in range(3)]
    seen = []
    with device.low:
        for repeat, values in enumerate(rounds):
            delay(device, 0.02 * (world.rank == repeat % world.size))
            src[...] = values
            if as_request:
                world.ialltoall(dst, src).wait()
            else:
                world.alltoall(dst, src)
            src[...] = 0
            delay(device, 0.01 * (world.rank != repeat % world.size))  # peers must not overwrite dst meanwhile
            seen.append(dst.copy())
    for repeat, result in enumerate(seen):
        assert_same(world, result, received(world, count, "f4", repeat))


def test_collectives_keep_their_order_across_streams(world):
    device = world.device
    values = sent_by(world, world.rank, 10_000, "i4")
    a = upload(world, values, symmetric=True)
    b, c = (poisoned(world, a.shape, "i4", symmetric=True) for _ in range(2))
    slow = device.stream()
    with slow._raw:  # `with slow` would order the other streams after it
        delay(device, 0.05)
    world.alltoall(b, a, stream=slow)
    world.alltoall(c, b, stream=device.high)
    device.high.synchronize()
    assert_same(world, c, values)


def test_the_kernel_route_does_not_block_the_host(world):
    """Rank 0 would never get to its message if its call waited for the others."""
    if not world.kernels_can_wait:
        pytest.skip("needs GPU kernels that run side by side")
    dst = poisoned(world, (world.size, 50_000), "f4", symmetric=True)
    src = upload(world, sent_by(world, world.rank, 50_000, "f4"))
    if world.rank == 0:
        world.alltoall(dst, src)
    world.comm.bcast("go")
    if world.rank:
        world.alltoall(dst, src)
    assert_same(world, dst, received(world, 50_000, "f4"))


def counts_between(size, seed, most):
    rng = np.random.default_rng(seed)
    return rng.integers(0, most, (size, size)) * (rng.random((size, size)) < 0.75)


@pytest.mark.parametrize("most", [5, 3000, 2_500_000])
@pytest.mark.parametrize("knows", ["all", "none", "some"])
def test_alltoallv(team, most, knows):
    counts, me = counts_between(team.size, most, most), team.rank
    src = upload(team, np.concatenate([pattern(counts[me, j], "f4", me, j) for j in range(team.size)]))
    expected = np.concatenate([pattern(counts[i, me], "f4", i, me) for i in range(team.size)])
    dst = poisoned(team, expected.size + 2, "f4", symmetric=True)
    dst = dst if me % 3 else poisoned(team, expected.size + 2, "f4")
    given = counts[:, me] if knows == "all" or (knows == "some" and me % 2) else None

    result = team.alltoallv(dst, src, counts[me].tolist(), given)

    assert result.dtype == np.int64
    assert result.tolist() == counts[:, me].tolist()
    assert_same(team, dst[:-2], expected)
    assert np.isnan(team.device.to_host(dst[-2:])).all()


def test_alltoallv_with_offsets(team):
    size, me = team.size, team.rank
    counts = counts_between(size, 1, 4000)
    dst = team.zeros((size, 4001), "i2")
    src = upload(team, pattern(4100, "i2", me))
    reversed_rows = 4001 * np.arange(size)[::-1] + 1
    team.alltoallv(dst, src, counts[me], send_offsets=np.arange(size), recv_offsets=reversed_rows)
    expected = np.zeros((size, 4001), "i2")
    for i in range(size):
        expected[size - 1 - i, 1 : 1 + counts[i, me]] = pattern(4100, "i2", i)[me : me + counts[i, me]]
    assert_same(team, dst, expected)


def test_receive_counts_are_64_bit(team):
    found = team.receive_counts([2**40 * team.rank + peer for peer in range(team.size)])
    assert found.dtype == np.int64
    assert found.tolist() == [2**40 * peer + team.rank for peer in range(team.size)]


def test_requests_run_in_call_order_with_plain_calls(team):
    values = sent_by(team, team.rank, 40_000, "i4")
    a = upload(team, values, symmetric=True)
    b, c, d = (poisoned(team, a.shape, "i4", symmetric=True) for _ in range(3))
    first = team.ialltoall(b, a)
    second = team.ialltoallv(c, b, [40_000] * team.size)
    team.alltoall(d, c)
    assert second.wait().tolist() == [40_000] * team.size
    assert first.test()
    assert first.wait() is None
    assert_same(team, c, values)
    assert_same(team, d, received(team, 40_000, "i4"))


@pytest.mark.parametrize("counted", [False, True])
def test_a_request_starts_without_the_other_ranks(world, counted):
    need_ranks(world, 2)
    dst = poisoned(world, (world.size, 9000), "f4", symmetric=True)
    src = upload(world, sent_by(world, world.rank, 9000, "f4"))

    def start():
        return world.ialltoallv(dst, src, [9000] * world.size) if counted else world.ialltoall(dst, src)

    if world.rank == 0:
        request = start()
        assert not request.test()
    world.comm.bcast("go")
    if world.rank:
        request = start()
    request.wait()
    assert_same(world, dst, received(world, 9000, "f4"))


def test_a_request_advances_while_its_caller_is_elsewhere(world):
    """Rank 0 calls neither shmem nor MPI until the others have finished, which needs its data."""
    if not shmem._comm.mpi.has_threads():
        pytest.skip("needs MPI_THREAD_MULTIPLE")
    dst = poisoned(world, (world.size, 400_000), "f4")
    request = world.ialltoall(dst, upload(world, sent_by(world, world.rank, 400_000, "f4")))
    deadline = time.monotonic() + 60
    while world.rank == 0 and not request._task.finished:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    request.wait()
    assert_same(world, dst, received(world, 400_000, "f4"))


def test_an_exchange_keeps_its_arrays_alive(world):
    xp = world.device.xp
    dst = poisoned(world, (world.size, 100_000), "f4", symmetric=True)
    src = upload(world, sent_by(world, world.rank, 100_000, "f4"))
    delay(world.device, 0.02 * world.rank)
    request = world.ialltoall(dst, src)
    del src
    decoys = [xp.zeros((world.size, 100_000), "f4") for _ in range(4)]
    request.wait()
    assert_same(world, dst, received(world, 100_000, "f4"))
    assert not any(decoy.any() for decoy in decoys)


def test_barrier_shows_every_rank_s_earlier_stores(team):
    a = team.zeros(1, "i8")
    for repeat in range(1, 4):
        delay(team.device, 0.01 * (team.rank == repeat % team.size))
        a[...] = repeat
        team.barrier()
        views = [team.peer(a, rank) for rank in range(team.size)]
        assert {int(view[0]) for view in views if view is not None} == {repeat}
        team.barrier()


@pytest.mark.parametrize("count", [3, 200_000])
def test_a_repeated_call_meets_ranks_that_pass_other_arrays(team, count):
    """Most ranks repeat one call, with new data behind a slow kernel. One rank passes a strided array at times."""
    device, shape = team.device, (team.size, count)
    src, dst = team.zeros(shape, "i4"), team.zeros(shape, "i4")
    strided = device.xp.zeros((team.size, 2 * count), "i4")[:, ::2]
    for repeat in range(5):
        to = strided if repeat % 2 and team.rank == 0 else dst
        delay(device, 0.002)
        src[...] = 100 * repeat + team.rank
        team.alltoall(to, src)
        assert_same(team, to, np.broadcast_to(100 * repeat + np.arange(team.size, dtype="i4")[:, None], shape))
