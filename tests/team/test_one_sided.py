import numpy as np
import pytest
from support import all_direct, assert_same, delay, is_poison, need_ranks, pattern, poisoned, scatter_strides, upload

import shmem

pytestmark = pytest.mark.sampled(6)


def neighbours(team):
    return (team.rank - 1) % team.size, (team.rank + 1) % team.size


def skip_unless_reachable(team, kind):
    if kind == "device" and team._state.distant and not team._state.world.topology.mpi_takes_arrays:
        pytest.skip("needs a GPU-aware MPI")


def signal_kinds(team):
    """Device memory takes signals only on the direct route, and atomics only if the self-check lost none."""
    on_device = all_direct(team) and not shmem.system.describe_world(team).atomics_obstacle
    return ["pinned", "managed"] + ["device"] * (team.device.backend == "host" or on_device)


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
@pytest.mark.parametrize("count", [0, 1, 100_003])
def test_put_and_get(team, kind, count):
    skip_unless_reachable(team, kind)
    left, right = neighbours(team)
    a = poisoned(team, count + 2, "f4", symmetric=True, kind=kind)
    team.barrier()
    src = upload(team, pattern(count, "f4", team.rank))
    team.put(a[1:-1], src, right)
    src[...] = 0  # reusable in stream order
    team.barrier()
    assert_same(team, a[1:-1], pattern(count, "f4", left))
    assert is_poison(team, a[:: count + 1])

    for fetched in (poisoned(team, count, "f4"), np.zeros(count, "f4")):
        team.get(fetched, a[1:-1], right)
        assert_same(team, fetched, pattern(count, "f4", team.rank))
    team.barrier()


@pytest.mark.parametrize("seed", range(12))
def test_random_strided_views(world, seed):
    rng, kind = np.random.default_rng(seed), ["device", "pinned"][seed % 2]
    skip_unless_reachable(world, kind)
    dtype, shape = rng.choice(["u1", "i2", "f8", "c16"]), tuple(rng.integers(4, 12, 3).tolist())
    where = tuple(slice(None, None, step) for step in rng.choice([1, 1, 2, -1, -3], 3).tolist())
    order = rng.permutation(3).tolist()
    left, right = neighbours(world)

    a = upload(world, pattern(shape, dtype, world.rank, 1), symmetric=True, kind=kind)
    view = a[where].transpose(order)
    world.barrier()
    fetched = scatter_strides(poisoned(world, view.shape, dtype), rng)
    world.get(fetched, view, left)
    assert_same(world, fetched, pattern(shape, dtype, left, 1)[where].transpose(order))

    world.barrier()
    world.put(view, scatter_strides(upload(world, pattern(view.shape, dtype, world.rank, 2)), rng), right)
    world.barrier()
    expected = pattern(shape, dtype, world.rank, 1)
    expected[where].transpose(order)[...] = pattern(view.shape, dtype, left, 2)
    assert_same(world, a, expected)


def test_a_put_to_oneself_may_overlap(world):
    a = upload(world, np.arange(50_000), symmetric=True)
    world.put(a[1:], a[:-1], world.rank)
    world.put(a[::-1], a, world.rank)
    assert_same(world, a, np.maximum(np.arange(50_000) - 1, 0)[::-1])


@pytest.mark.parametrize("complete", ["quiet", "fence"])
def test_quiet_completes_puts_of_any_stream(world, complete):
    left, right = neighbours(world)
    a, src = world.zeros(200_000, "i4", kind="pinned"), upload(world, pattern(200_000, "i4", world.rank))
    world.device.synchronize()
    with world.device.low._raw:
        delay(world.device, 0.02)
    world.put(a, src, right, stream=world.device.low)
    getattr(world, complete)()
    world.comm.Barrier()
    assert a.tolist() == pattern(200_000, "i4", left).tolist()


@pytest.mark.parametrize("op", ["set", "add"])
def test_a_signal_proves_its_data(team, op):
    left, right = neighbours(team)
    for kind in signal_kinds(team):
        data = team.zeros((3, 40_000), "i4", kind="device" if kind == "device" else "pinned")
        flags, seen = team.zeros(4, "u4", kind=kind), poisoned(team, data.shape, "i4")
        for step in range(3):
            src = upload(team, pattern(40_000, "i4", team.rank, step))
            delay(team.device, 0.01 * (team.rank == step % team.size))
            team.put_signal(data[step], src, flags[2:3], 1 if op == "add" else step + 1, right, op)
            team.wait_until(flags[2:3], ">=", step + 1)
            team.device.copy(seen[step], data[step])
        assert_same(team, seen, np.stack([pattern(40_000, "i4", left, step) for step in range(3)]))
        team.barrier()
        assert_same(team, flags, np.array([0, 0, 3, 0], "u4"))


@pytest.mark.parametrize(
    ("cmp", "before", "value", "after"),
    [("==", 0, -2, -2), ("!=", 5, 5, 6), ("<", 0, 0, -1), ("<=", 1, 0, 0), (">", -1, -1, 0), (">=", -3, 2, 2)],
)
def test_wait_until_holds_the_stream_until_the_comparison_is_true(world, cmp, before, value, after):
    need_ranks(world, 2)
    flag = world.full(1, before, "i4", kind=signal_kinds(world)[-1] if all_direct(world) else "pinned")
    if world.rank == 1:
        delay(world.device, 0.02)
        world.swap(flag, after, 0)
    if world.rank == 0:
        world.wait_until(flag, cmp, value)
        assert_same(world, flag, np.array([after], "i4"))
    world.barrier()


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_atomics_return_the_old_value(team, dtype):
    limits, (_, right) = np.iinfo(dtype), neighbours(team)
    for kind in signal_kinds(team):
        a = team.full(3, 7, dtype, kind=kind)
        word = a[1:2]
        assert team.fetch_add(word, -2, right) == 7
        assert team.swap(word, limits.max, right) == 5
        assert team.compare_swap(word, 1, 2, right) == limits.max
        assert team.fetch_add(word, 1, right) == limits.max
        old = team.compare_swap(word, limits.min, 9, right)
        assert (type(old), old) == (int, limits.min)
        team.barrier()
        assert_same(team, a, np.array([7, 9, 7], dtype))


def test_atomics_lose_nothing_whatever_team_makes_them(world):
    with world.split_shared() as node:
        for kind in signal_kinds(world):
            counter = world.zeros(1, "i8", kind=kind)
            team = node if world.rank % 2 and node.translate(0, world) == 0 else world
            tickets = [team.fetch_add(counter, 1, 0) for _ in range(25)]
            world.barrier()
            assert sorted(world.comm.allreduce(tickets)) == list(range(25 * world.size))


def test_bad_arguments_write_nothing(world):
    a, flag = poisoned(world, 8, "i4", symmetric=True, kind="pinned"), world.zeros(2, "i4", kind="pinned")
    src, (_, right) = np.ones(8, "i4"), neighbours(world)
    beyond = np.lib.stride_tricks.as_strided(a, (9,))
    cases = [
        (ValueError, "outside the team", lambda: world.put(a, src, world.size)),
        (ValueError, "outside the team", lambda: world.put(a, src, -1)),
        (ValueError, "dst is not symmetric", lambda: world.put(src.copy(), src, right)),
        (ValueError, "src is not symmetric", lambda: world.get(a, src, right)),
        (ValueError, "which has 32 bytes", lambda: world.put(beyond, np.ones(9, "i4"), right)),
        (ValueError, "8 elements and src has 7", lambda: world.put(a, src[1:], right)),
        (TypeError, "Nothing is cast", lambda: world.put(a, src.astype("f4"), right)),
        (TypeError, "rank must be an integer", lambda: world.put(a, src, 0.0)),
        (ValueError, "one element", lambda: world.put_signal(a, src, flag, 1, right)),
        (ValueError, "does not fit", lambda: world.put_signal(a, src, flag[:1], 2**31, right)),
        (ValueError, "set, add", lambda: world.put_signal(a, src, flag[:1], 1, right, "xor")),
        (ValueError, "does not fit", lambda: world.swap(a[:1], 2**31, right)),
        (TypeError, "32- or 64-bit integer", lambda: world.fetch_add(a.view("i2")[:1], 1, right)),
        (TypeError, "value must be an integer", lambda: world.fetch_add(a[:1], 1.5, right)),
        (ValueError, "not aligned", lambda: world.fetch_add(a[1:3].view("i8"), 1, right)),
        (ValueError, r"cmp='=>' is not one of [^D]*$", lambda: world.wait_until(flag[:1], "=>", 0)),
    ]
    for kind, text, call in cases:
        with pytest.raises(kind, match=text):
            call()
    world.barrier()
    assert is_poison(world, a)


def test_a_put_past_a_ragged_peer_s_end_is_refused(world):
    need_ranks(world, 2)
    a = world.zeros(4 + 4 * world.rank, "i8", kind="pinned", ragged=True)
    if world.rank == 1:
        with pytest.raises(ValueError, match="has 32 bytes on rank 0"):
            world.put(a, np.ones(8, "i8"), 0)
        with pytest.raises(ValueError, match="has 32 bytes on rank 0"):
            world.fetch_add(a[4:5], 1, 0)
    world.barrier()
    assert not a.any()


@pytest.mark.gpu
def test_what_mpi_cannot_do_on_device_memory_names_the_remedy(open_world, monkeypatch):
    with open_world() as world:
        if all_direct(world) or world.size == 1:
            pytest.skip("needs a peer on an MPI route")
        a, peer = world.zeros(2, "i8"), world._state.distant[0]
        with pytest.raises(shmem.UnsupportedError, match="kind='pinned'"):
            world.fetch_add(a[:1], 1, peer)
        with pytest.raises(shmem.UnsupportedError, match="kind='pinned'"):
            world.put_signal(a[1:], np.ones(1, "i8"), a[:1], 1, peer)
        world.barrier()
        assert not a.any()
    monkeypatch.setenv("SHMEM_GPU_AWARE_MPI", "0")
    with open_world(transport="staged") as world, pytest.raises(shmem.UnsupportedError, match="not GPU-aware"):
        world.put(world.zeros(2), np.ones(2), peer)
