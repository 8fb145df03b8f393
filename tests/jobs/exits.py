"""One rank fails. Arguments: the route, how it fails, `with` or `bare`, and what the others are doing."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import harness
from harness import RANK, meet, say

import shmem
from shmem._waiting import progress


def mapped_files():
    lines = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return {line[5] for line in lines if line[1].endswith("s") and line[-1].startswith(("/dev/shm", "/tmp"))}


def fail(world, how):
    say("failing", time.monotonic())
    if how == "exception":
        raise RuntimeError("this rank's own mistake")
    if how == "sys.exit":
        sys.exit(3)
    if how == "SystemExit":
        raise SystemExit(3)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        world.barrier()


def carry_on(world, doing):
    if doing == "shmem":
        world.barrier()
    elif doing == "mpi":
        world.comm.Barrier()
    elif doing == "listening":
        progress.wait(lambda: world._state.deadlines.job_is_ending)
        say("warned", RANK)
        world.barrier()
    else:
        time.sleep(1000)
    say("survived", RANK)


route, how, style, doing = sys.argv[1:]
harness.choose_route(route)
files_of_mpi = mapped_files()
world = shmem.init()
with world if style == "with" else contextlib.nullcontext():
    array = world.zeros(1000, kind="pinned")
    for path in mapped_files() - files_of_mpi:
        say("mapped", path)
    meet()
    if RANK == 1:
        fail(world, how)
    carry_on(world, doing)
