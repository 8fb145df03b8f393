"""The stated limits. Arguments: the route, then the scenarios."""

import os
import stat
import sys

import harness
import numpy as np
from harness import RANK, SIZE, exchange, raises

import shmem
from shmem._device import machine
from shmem._heap import sharing
from shmem._lifecycle import closing, startup


def live_teams():
    """Rank 0 alone reaches the limit, and all ranks are told."""
    with shmem.init() as world:
        teams = [world.split(0 if RANK == 0 else None) for _ in range(closing.MAX_TEAMS - 1)]
        for attempt in (lambda: world.split(0), shmem.init):
            with raises(shmem.UnsupportedError, "rank 0", f"{closing.MAX_TEAMS} live teams"):
                attempt()
        exchange(world)
        teams.pop()
        exchange(world.split(0))


def hold(team):
    """An array of two kinds on the team. Each takes a window where the route needs one."""
    return team, team.full(1, RANK, "i8", kind="pinned"), team.empty(1)


def teams_with_arrays():
    with shmem.init(backend="host") as world:
        held = [hold(world.split(0)) for _ in range(closing.MAX_TEAMS - 1)]
        with raises(shmem.UnsupportedError, f"{closing.MAX_TEAMS} live teams"):
            world.split(0)
        last = held[-1]
        if not all(world.comm.allgather(machine.has_thread_keys(64))):  # Open MPI on UCX
            with raises(shmem.UnsupportedError, "thread-local keys"):
                last[0].fetch_add(last[1], 0, (RANK + 1) % SIZE)
            exchange(last[0])
            last = held[100]
        for team, array, _ in (held[0], last):
            assert team.fetch_add(array, 0, (RANK + 1) % SIZE) == (RANK + 1) % SIZE
            team.barrier()


def worlds_with_arrays():
    """With two windows each, MPICH has room for fewer worlds, and says so."""
    held = []
    with raises(shmem.UnsupportedError, "Close or drop some"):
        while True:
            held.append(hold(shmem.init(backend="host")))
    assert len(held) > 400 if harness.MPI.get_vendor()[0] == "MPICH" else len(held) == closing.MAX_TEAMS
    exchange(held[0][0])
    for world, *_ in held:
        world.close()


def ranks_per_node():
    limit, startup.MAX_RANKS_PER_NODE = startup.MAX_RANKS_PER_NODE, SIZE - 1
    with raises(shmem.UnsupportedError, f"{SIZE} ranks are on one node", f"limit is {SIZE - 1}"):
        shmem.init()
    startup.MAX_RANKS_PER_NODE = limit


def private_segments():
    """Looks at each file while it is on offer, under the most generous umask."""
    attach, seen = sharing.attach, []

    def inspect(backend, kind, handle, nbytes):
        if not sharing.is_ipc(backend, kind):
            seen.append(os.stat("/proc/{}/fd/{}".format(*handle)))
        return attach(backend, kind, handle, nbytes)

    umask, sharing.attach = os.umask(0), inspect
    with shmem.init() as world:
        before = len(seen)
        world.empty(10, kind="pinned")
    os.umask(umask)
    sharing.attach = attach
    assert len(seen) == before + SIZE - 1
    assert {(stat.S_IMODE(file.st_mode), file.st_uid, file.st_nlink) for file in seen} == {(0o600, os.geteuid(), 0)}


def many_ranks():
    with shmem.init(backend="host", timeout=300) as world:
        assert {world.route(rank) for rank in range(SIZE)} == {"direct"}
        for count in (1, 1500):
            exchange(world, count)
        counter = world.zeros(1, "i8")
        tickets = np.empty(SIZE, "i8")
        world.allgather(tickets, np.array([world.fetch_add(counter, 1, SIZE - 1)]))
        assert sorted(tickets) == list(range(SIZE))
        _, column = world.split_2d(8)
        exchange(column)


if "many_ranks" not in sys.argv:  # which must not start a GPU in each
    harness.choose_route(sys.argv[1])
harness.run(globals()[name] for name in sys.argv[2:])
