"""`python -m shmem.bench._simulation RANKS`: measure each case, and print a line of JSON for it."""

from __future__ import annotations

import atexit
import dataclasses
import json
import math
import os
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import TypeVar

import numpy as np

import shmem
from shmem import _settings
from shmem._lifecycle import shutdown
from shmem._lifecycle.survey import Hardware
from shmem._protocol.report import Unmatched
from shmem.bench._simulation import stub
from shmem.bench._simulation.stub import RANKS_PER_NODE, Job, Traffic

T = TypeVar("T")

_REPEATS = 20
_MARK = 10**9  # makes the colours and keys differ from every other number that is gathered


def _seconds(call: Callable[[], object], repeats: int) -> float:
    """Processor time, which other programs on the machine disturb less than the clock's."""
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def _measure(job: Job, case: str, call: Callable[[], T], samples: int = 3, repeats: int = 1, **more: float) -> T:
    """Time `call`, then count the traffic and Python's and NumPy's peak memory in one more, and return its result."""
    if repeats > 1:
        call()
    times = [_seconds(call, repeats) for _ in range(samples)]
    job.traffic, job.native_messages.value = Traffic(), 0
    tracemalloc.start()
    start = time.process_time()
    result = call()
    traced, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    job.traffic.messages += job.native_messages.value
    figures = {"peak_bytes": peak, **dataclasses.asdict(job.traffic), **more}
    print(json.dumps({"case": case, "samples": times or [traced], "figures": figures}), flush=True)
    return result


def _script_start(job: Job) -> None:
    """What the others report in `init`: full nodes, whose ranks have cores of their own and map each other."""
    cores = frozenset(os.sched_getaffinity(0))

    def hardware(rank: int) -> Hardware:
        seat = (job.rank - rank) % RANKS_PER_NODE
        return Hardware(0, "", False, frozenset([max(cores) + seat]) if seat else cores, False)

    job.script(lambda rank: (stub.host_of(rank), rank - rank % RANKS_PER_NODE))
    job.script(hardware)
    job.script(lambda rank: (rank - rank % RANKS_PER_NODE, None, False))


def _setting_up(job: Job) -> None:
    """With the direct route: this rank maps its own memory in place of each neighbour's."""
    world = _measure(job, "init", lambda: shmem.init(backend="host"))
    assert [world.route(job.rank - distance) for distance in (1, RANKS_PER_NODE)] == ["direct", "mpi"]
    sizes, held = iter((1 << 20, 16 << 20)), []  # the second outgrows the first one's segment
    _measure(job, "a new heap segment", lambda: held.append(world.empty(next(sizes), "u1")), samples=1)


def _splitting(job: Job, world: shmem.Team, width: int) -> None:
    row, column = _measure(job, "split_2d", lambda: world.split_2d(width))
    assert (row.size, column.size) == (width, job.size // width)
    job.script(lambda rank: _MARK + rank % width)
    job.script(lambda rank: 2 * _MARK + rank)
    team = _measure(job, "split by colour", lambda: world.split(_MARK + width - 1, 2 * _MARK + job.rank))
    assert team
    assert team.size == column.size


def _transforming(job: Job, world: shmem.Team, width: int) -> None:
    """The smallest cube that gives every rank of a row or column something, so that local work hides little."""
    n = job.size // width
    shape, grid = (n, n, n), (n, width, 1)
    plan = _measure(job, "making a pencil Plan", lambda: shmem.fft.Plan(world, shape, "complex64", grid=grid))
    u, spectrum = plan.input.zeros("complex64"), plan.output.zeros("complex64")
    copies = _seconds(lambda: [u.copy() for _ in range(4)], _REPEATS)
    _measure(job, "a repeated pencil FFT", lambda: plan.forward(u, spectrum), 5, _REPEATS, local_copies_us=copies * 1e6)


def _halo(job: Job, world: shmem.Team) -> None:
    """Blocks of 8 cells a side, on a periodic grid of ranks in three dimensions: 26 neighbours."""
    bits = job.size.bit_length() - 1
    grid = [1 << (bits + axis) // 3 for axis in range(3)]
    layout = shmem.Layout(world, [8 * ranks for ranks in grid], grid)
    halo = _measure(job, "making a Halo", lambda: shmem.Halo(layout, 1, "float64"))
    field = halo.zeros()
    _measure(job, "a Halo update", lambda: halo.update(field), 5, _REPEATS)
    _measure(job, "a Halo accumulate", lambda: halo.accumulate(field), 5, _REPEATS)


def _migration(job: Job, world: shmem.Team) -> None:
    ranks, rows = job.rank - np.arange(700) % 7, np.zeros((700, 3))
    (arrived,) = _measure(job, "migrate, 100 rows to each of 6 peers", lambda: world.migrate(ranks, rows), 5, _REPEATS)
    assert arrived.shape == rows.shape


def _small_collectives(job: Job, world: shmem.Team) -> None:
    source, result = np.ones(1), np.zeros(1)
    _measure(job, "allreduce of 8 bytes", lambda: world.allreduce(result, source), 5, _REPEATS)
    _measure(job, "broadcast of 8 bytes", lambda: world.broadcast(result, job.rank), 5, _REPEATS)
    _measure(job, "barrier", world.barrier, 5, _REPEATS)


def _mismatch(job: Job, world: shmem.Team) -> None:
    """The worst case: all pairs exchange something, and each rank expects too much from the one before it."""
    sends = np.ones(job.size, int)
    receives = sends + (np.arange(job.size) == job.rank - 1)
    source, result = np.zeros(job.size), np.zeros(job.size + 1)
    job.script(lambda rank: Unmatched(1, [((rank - 1) % job.size, 8, 16)]))
    messages = []

    def fail() -> None:
        receives[job.rank] = sends[job.rank] = 1 - sends[job.rank]  # so that no call finds a cached schedule
        try:
            world.alltoallv(result, source, sends, receives)
        except shmem.MismatchError as error:
            messages.append(str(error))

    job.imbalance.value = 1
    _measure(job, "the report of an alltoallv mismatch", fail, samples=1)
    job.imbalance.value = 0
    assert len(messages) == 2
    assert "rank 0 sends 1 float64 to rank 1, which expects 2; rank 1 sends" in messages[-1]


def _ending(job: Job) -> None:
    worlds = [shmem.init(backend="host", transport="mpi") for _ in range(3)]
    _measure(job, "close", lambda: worlds.pop().close(), samples=1)
    shutdown._TOGETHER, job.late_polls = 0.0, 10  # a rank that has waited that long at exit tells the others
    _measure(job, "exit ahead of the others, without close", atexit._run_exitfuncs, samples=0)


def main(size: int) -> None:
    for name in _settings.VARIABLES:
        os.environ.pop(name, None)
    job, width = stub.install(size), 1 << int(math.log2(size)) // 2
    _script_start(job)
    _setting_up(job)
    # The stub cannot play neighbours in shared memory, so from here on they too are reached by messages.
    world = shmem.init(backend="host", transport="mpi")
    _splitting(job, world, width)
    _transforming(job, world, width)
    _halo(job, world)
    _migration(job, world)
    _small_collectives(job, world)
    _mismatch(job, world)
    world.close()
    _ending(job)


if __name__ == "__main__":
    main(int(sys.argv[1]))
