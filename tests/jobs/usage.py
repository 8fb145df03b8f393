"""What this process holds of everything that can leak."""

import gc
import os
import re
from pathlib import Path

from mpi4py import MPI


def _free_communicator_number():
    """MPI libraries hand out the lowest free number, or the last one freed; leaks push both up.

    Takes more than were ever freed at once, or the answer would depend on the order in which they were.
    """
    comms = [MPI.COMM_SELF.Dup() for _ in range(64)]
    highest = max(comm.py2f() & 0xFFFFFF for comm in comms)
    for comm in comms:
        comm.Free()
    return highest


def measure(device):
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    shared = [line.split()[0].split("-") for line in maps if "/dev/shm/#" in line]
    return {
        "private bytes": int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10,
        "shared bytes": sum(int(end, 16) - int(start, 16) for start, end in shared),
        "device bytes": 0 if device.backend == "host" else device.total_memory - device.free_memory,
        "mappings": len(maps),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "communicators": _free_communicator_number(),
        "objects": len(gc.get_objects()),
    }


# Well below one per round of any loop, and above what allocators keep in hand.
SLACK = {
    "private bytes": 8 << 20,
    "shared bytes": 0,
    "device bytes": 16 << 20,
    "mappings": 12,
    "descriptors": 2,
    "threads": 1,
    "communicators": 10,
    "objects": 40,
}


def assert_flat(before, after):
    grown = {name: after[name] - before[name] for name in SLACK if after[name] - before[name] > SLACK[name]}
    assert not grown, f"grown: {grown}"
