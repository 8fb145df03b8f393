"""Jobs of many nodes. Arguments: the scenarios.

With MPICH, every rank can be a node of its own:

    MPIR_CVAR_NOLOCAL=1 mpirun -n 64 python tests/jobs/networks.py every_collective
"""

import sys
import time

import harness
import numpy as np
from harness import EVERYONE, RANK, SIZE

import shmem


def every_collective():
    start = time.perf_counter()
    with shmem.init(backend="host") as world:
        opened = time.perf_counter()
        nodes = len(set(EVERYONE.allgather(shmem.system.describe_rank(world).node)))
        ranks = np.arange(SIZE)
        for count in (1, 3000):
            sent, expected = harness.blocks(world, count)
            received = np.full_like(sent, -1)
            world.alltoall(received, sent)
            assert np.array_equal(received, expected)
            world.allgather(received, sent[0])
            assert np.array_equal(received, expected - RANK)
            part = np.full(count, -1)
            world.reduce_scatter(part, sent)
            assert np.array_equal(part, expected.sum(0))
            world.allreduce(part, sent[0])
            assert np.array_equal(part, (expected - RANK).sum(0))
            part[:] = sent[0]
            world.broadcast(part, SIZE - 1)
            assert np.array_equal(part, expected[-1] - RANK)
        counts, received = (ranks + RANK) % 3, np.full(2 * SIZE, -1)
        assert list(world.alltoallv(received, np.repeat(RANK * SIZE + ranks, counts), counts)) == list(counts)
        assert np.array_equal(received[: counts.sum()], np.repeat(ranks * SIZE + RANK, counts))
        with harness.raises(shmem.MismatchError, f"rank {SIZE - 1}"):
            world.broadcast(np.zeros(2 if RANK == SIZE - 1 else 1), 0)
        world.barrier()
        closing = time.perf_counter()
    if RANK == 0:
        times = (
            f"init {opened - start:.2f} s, calls {closing - opened:.2f} s, close {time.perf_counter() - closing:.2f} s"
        )
        harness.say("figures", f"{SIZE} ranks on {nodes} nodes: {times}")


harness.run(globals()[name] for name in sys.argv[1:])
