"""An error that MPI returns to native code breaks the team, and the other ranks hear of it at once."""

import pytest
from support import run_job

PROGRAM = """
import ctypes, os, sys
import numpy as np
import shmem
from mpi4py import MPI
from shmem._comm import mpi

send, receive, *others = mpi._functions()
word, number = ctypes.c_size_t, ctypes.c_int
post, errors = ctypes.CFUNCTYPE(number, word, number, word, number, number, word, word), []
failing = post(lambda *arguments: errors.pop() if errors else post(receive)(*arguments))
mpi._functions = lambda: [send, ctypes.cast(failing, ctypes.c_void_p).value, *others]

world, a = shmem.init(backend="host", transport="mpi", timeout=1000), np.ones(1 << 17)
for _ in range(int(sys.argv[1])):
    world.alltoall(a, a)
errors += [MPI.ERR_OTHER] * (world.rank == 0)
for _ in range(2):
    try:
        world.alltoall(a, a)
    except Exception as error:
        print(f"rank {world.rank}: {type(error).__name__}\\n", end="", flush=True)
MPI.COMM_WORLD.Barrier()
os._exit(0)  # the team's messages never end
"""


@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_in_a_first_call_and_in_a_repeated_one(earlier_calls):
    _, output = run_job(2, "-c", PROGRAM, earlier_calls)
    for line in "0: Exception", "0: ClosedError", "1: WaitTimeoutError", "1: ClosedError":
        assert f"rank {line}" in output, output
