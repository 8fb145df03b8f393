import copy
import pickle

import numpy as np
import pytest
from support import assert_same, need_ranks, pattern, poisoned, run_job, upload

import shmem


def members(team, world):
    return [team.translate(rank, world) for rank in range(team.size)]


def test_strided(world):
    last = world.size - 1
    for start, stride, size in [(0, 1, world.size), (last, -1, world.size), (last % 2, 2, last // 2 + 1), (last, 0, 1)]:
        expected = [start + stride * i for i in range(size)]
        team = world.split_strided(start, stride, size)
        assert (team is None) == (world.rank not in expected)
        if team:
            assert members(team, world) == expected == team.comm.allgather(world.rank)
            assert [world.translate(r, team) for r in range(world.size)] == [
                expected.index(r) if r in expected else None for r in range(world.size)
            ]
            team.close()


def test_strided_must_stay_inside(world):
    for arguments in [(0, 1, world.size + 1), (0, -1, 2), (-1, 1, 1), (world.size, 1, 1), (0, 0, 2), (0, 1, 0)]:
        with pytest.raises(ValueError, match="split on a team of"):
            world.split_strided(*arguments)


@pytest.mark.parametrize("xrange", [1, 2, 3, 100])
def test_2d(world, xrange):
    row, column = world.split_2d(xrange)
    with row, column:
        assert members(row, world) == [r for r in range(world.size) if r // xrange == world.rank // xrange]
        assert members(column, world) == [r for r in range(world.size) if r % xrange == world.rank % xrange]


SPECIFICATION = """
import shmem
with shmem.init(backend="host") as world:
    teams = world.split_2d(3)
    found = world.comm.gather([tuple(t.translate(r, world) for r in range(t.size)) for t in teams])
    eight = world.split_strided(0, 1, 8)
    try:
        eight and eight.split_strided(3, 3, 3)
    except ValueError as error:
        if found:
            print(sorted({row for row, _ in found}), sorted({column for _, column in found}), error)
"""


@pytest.mark.slow
def test_the_cases_of_the_openshmem_specification():
    status, output = run_job(10, "-c", SPECIFICATION)
    assert status == 0, output
    assert "[(0, 1, 2), (3, 4, 5), (6, 7, 8), (9,)] [(0, 3, 6, 9), (1, 4, 7), (2, 5, 8)]" in output
    assert "run from rank 3 to 9, but the team's ranks are 0 to 7" in output


def test_by_color_with_keys_and_none(world):
    team = world.split(None if world.rank == 1 else 10**12 * (world.rank % 2), key=-world.rank)
    assert (team is None) == (world.rank == 1)
    if team:
        with team:
            assert members(team, world) == [r for r in range(world.size)[::-1] if r % 2 == world.rank % 2 and r != 1]


def test_equal_keys_keep_the_old_order(world):
    with world.split(0, key=-(world.rank // 2)) as team:
        assert members(team, world) == sorted(range(world.size), key=lambda rank: -(rank // 2))


def test_shared_is_the_ranks_with_peer_views(world):
    a = world.empty(1)
    with world.split_shared() as team:
        assert members(team, world) == [r for r in range(world.size) if world.peer(a, r) is not None]


def test_nested_teams_see_their_ancestors_arrays(world):
    a = world.full(4, world.rank)
    with world.split_strided(world.size - 1, -1, world.size) as backwards:
        inner = backwards.split(backwards.rank % 2)
        b = inner.zeros(4)
        assert inner.is_symmetric(a[1:])
        assert not backwards.is_symmetric(b)
        for rank in range(inner.size):
            view = inner.peer(a, rank)
            assert view is None or int(view[0]) == inner.translate(rank, world)
        with pytest.raises(ValueError, match="Free it there"):
            inner.free(a)
    with pytest.raises(shmem.ClosedError):
        inner.barrier()
    assert_same(world, b, np.zeros(4))


def test_a_row_s_array_serves_in_a_wider_exchange(world):
    with world.split(world.rank // 2) as row:
        dst = poisoned(row, (world.size, 30_000), "i4", symmetric=True)
        world.alltoall(dst, upload(world, np.stack([pattern(30_000, "i4", world.rank, j) for j in range(world.size)])))
        assert_same(world, dst, np.stack([pattern(30_000, "i4", i, world.rank) for i in range(world.size)]))


@pytest.mark.parametrize("as_requests", [False, True])
def test_row_and_column_exchanges_are_in_flight_together(world, as_requests):
    count, device = 600_000, world.device
    teams = (*world.split_2d(2), world)
    sources = [upload(t, np.stack([pattern(count, "i4", world.rank, j) for j in members(t, world)])) for t in teams]
    results = [poisoned(world, (team.size, count), "i4", symmetric=True) for team in teams]
    device.synchronize()
    streams = device.high, device.low, device.stream()
    started = [
        (team.ialltoall if as_requests else team.alltoall)(dst, src, stream=stream)
        for team, dst, src, stream in zip(teams, results, sources, streams, strict=True)
    ]
    for request in started[::-1] if as_requests else ():
        request.wait()
    device.synchronize()
    for team, dst in zip(teams, results, strict=True):
        assert_same(team, dst, np.stack([pattern(count, "i4", i, world.rank) for i in members(team, world)]))


def test_disjoint_teams_do_not_wait_for_each_other(world):
    need_ranks(world, 2)
    with world.split(world.rank % 2) as half:
        a = half.full(3, 1)
        if world.rank % 2:
            world.comm.recv(source=world.rank - 1)
        for _ in range(1 + world.rank % 2):
            half.allreduce(a, a)
        half.barrier()
        if world.rank % 2 == 0 and world.rank + 1 < world.size:
            world.comm.send("done", world.rank + 1)
        assert_same(half, a, np.full(3, half.size ** (1 + world.rank % 2)))


def test_several_worlds_and_translation_between_them(world, open_world, comm):
    backwards = comm.Split(0, -comm.rank)
    with open_world(comm=backwards) as other:
        assert members(other, world) == list(range(world.size))[::-1]
        assert not other.is_symmetric(world.empty(1))
    other.close()
    backwards.Free()
    assert shmem.is_initialized()
    for use in (other.barrier, lambda: other.empty(1), lambda: other.route(0), other.device.synchronize):
        with pytest.raises(shmem.ClosedError):
            use()


def test_routes_follow_the_transport(world, transport):
    routes = [world.route(rank) for rank in range(world.size)]
    if transport != "auto":
        assert routes == [transport] * world.size
        return
    places = world._state.world.topology.places
    for rank, route in enumerate(routes):
        assert (route == "direct") == (places[rank].node == places[world.rank].node), world.route_reason(rank)
        assert (world.route_reason(rank) is None) == (route == "direct")


@pytest.mark.any_route
def test_a_copy_of_a_handle_is_the_handle_and_none_is_pickled(world):
    class Model:
        def __init__(self, plan):
            self.factor, self.step = 2, plan.fuse(self.scale)

        def scale(self, u):
            return self.factor * u

    layout = shmem.Layout(world, (4, 4), (0, 1))
    with (
        shmem.fft.Plan(world, (4, 4), "f8") as plan,
        shmem.Transpose(layout, layout, "f4") as transpose,
        shmem.Halo(layout, 1, "f4") as halo,
        shmem.Migration(world, [0]) as migration,
    ):
        fused = plan.fuse(lambda u: u)
        for handle in (world, world.device, world.device.high, layout, plan, transpose, halo, migration, fused):
            assert copy.copy(handle) is copy.deepcopy([handle])[0] is handle
            with pytest.raises(TypeError, match=f"{type(handle).__name__} cannot be pickled"):
                pickle.dumps(handle)
        twin = copy.deepcopy(Model(plan))
        twin.factor = 3
        assert_same(world, twin.step(world.device.xp.ones(plan.input.shape)), np.full(plan.input.shape, 3.0))
