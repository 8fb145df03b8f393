"""The copy limit: no exchange can beat one plain copy of its bytes."""

from __future__ import annotations

import functools
import os

import numpy as np

from shmem.bench import data
from shmem.bench.report import MPS_SHARE
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender


def idle() -> Contender:
    """Make the contender for a rank that does nothing while another has the device to itself."""
    return Contender(None, lambda: None, lambda: 0)


def handicap(run: Run) -> str:
    """Return a warning if MPS keeps one process from using the whole GPU, and otherwise an empty string."""
    share = os.environ.get(MPS_SHARE, "100")
    return f"NOT A FAIR LIMIT: {MPS_SHARE} gives one process {share}% of the GPU" * (run.on_gpu and share != "100")


def copy(run: Run, nbytes: int) -> Entry:
    """One process on each GPU copies for all that share it. On the host each rank copies its own `nbytes`."""

    def make() -> Contender:
        each = run.comm.allgather(nbytes)
        if run.rank != run.sharing[0]:
            return idle()
        values = data.noise(run.xp, (sum(each[rank] for rank in run.sharing) // 4,), np.float32)
        dst, src = data.aligned_copy(values), data.aligned_copy(values)
        if run.on_gpu:
            call = functools.partial(dst.data.copy_from_device_async, src.data, src.nbytes)
        else:
            call = functools.partial(dst.data.__setitem__, slice(None), src.data)
        return run.writes(call, dst, src, note=handicap(run))

    return Entry("copy limit", make, "limit")
