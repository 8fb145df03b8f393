"""Rank 1 fails, with the user's own cleanup, hooks or threads in the way. Argument: which."""

import atexit
import sys
import threading
import time
import traceback

from harness import MPI, RANK, meet, say

import shmem


def fail(status=None):
    """Rank 0 goes on, to wait in MPI."""
    if RANK == 1:
        say("failing", time.monotonic())
        raise RuntimeError("this rank's own mistake") if status is None else SystemExit(status)
    meet()
    say("survived")


def status_returned_to_sys_exit():
    def main():
        shmem.init()
        if RANK == 0:
            fail()
        say("failing", time.monotonic())
        return 3

    sys.exit(main())


def exit_between_worlds():
    shmem.init().close()
    fail(3)


def close_in_finally():
    world = shmem.init()
    try:
        fail()
    finally:
        world.close()


def close_at_exit():
    atexit.register(shmem.init().close)
    fail(3)


def finalize_in_finally():
    shmem.init()
    try:
        fail()
    finally:
        MPI.Finalize()


def collective_in_finally():
    """Only the time limit can end this wait, but the cause is shown long before."""
    shmem.shutdown._CLEANING_UP = 1
    world = shmem.init()
    world.barrier()
    if RANK == 0:
        time.sleep(5)
        sys.exit(3)
    try:
        fail()
    finally:
        world.barrier()


def slow_cleanup():
    try:
        with shmem.init() as world:
            fail() if RANK == 1 else world.barrier()
    finally:
        time.sleep(1000 * RANK)


def later_excepthook():
    shmem.init()
    sys.excepthook = traceback.print_exception
    fail()


def exception_in_a_thread():
    shmem.init()
    (thread := threading.Thread(target=fail)).start()
    thread.join()
    time.sleep(1000)


def exit_while_a_thread_waits():
    world = shmem.init()
    if RANK == 1:
        threading.Thread(target=world.barrier).start()
    fail(3)


globals()[sys.argv[1]]()
