"""Prints a row of the table of `test-across-hosts --delay`: what a small allreduce costs, in one-way delays.

    mpirun ... python delays.py MILLISECONDS LABEL

The hosts must be one machine, so that their ranks share a clock.
"""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

import shmem

DELAY = float(sys.argv[1]) / 1e3
SAMPLES = 3
IN_A_ROW = 4
comm = MPI.COMM_WORLD


def delays(call: Callable[[], object], calls: int) -> float:
    """The delays per call, from a start that all ranks share to the end of the last rank.

    A barrier would let the ranks go some delays apart. A busy machine only adds time, so the least sample counts.
    """
    samples = []
    for _ in range(SAMPLES):
        start = comm.allreduce(time.monotonic(), MPI.MAX) + (4 + comm.size.bit_length()) * DELAY
        time.sleep(max(start - time.monotonic(), 0))
        for _ in range(calls):
            call()
        end = time.monotonic()
        time.sleep(DELAY)  # leaves the cores to the ranks that have not finished
        samples.append(comm.allreduce(end, MPI.MAX) - start)
    return min(samples) / calls / DELAY


def main() -> None:
    word, total = np.full(1, comm.rank + 1.0), np.zeros(1)

    def one_message() -> None:
        if comm.rank == 0:
            comm.Send(word, comm.size - 1)
        elif comm.rank == comm.size - 1:
            comm.Recv(total, 0)

    one_message()
    row = f"{sys.argv[2]:14}{delays(one_message, 1):9.1f}"
    with shmem.init(backend="host") as world:
        contenders = functools.partial(comm.Allreduce, word, total), functools.partial(world.allreduce, total, word)
        for calls in (1, IN_A_ROW):
            for call in contenders:
                call()  # connects the ranks, and plans the call
                total[:] = np.nan
                row += f"{delays(call, calls):9.1f}"
                assert total == comm.size * (comm.size + 1) / 2
    if comm.rank == 0:
        print(row, flush=True)


if __name__ == "__main__":
    main()
