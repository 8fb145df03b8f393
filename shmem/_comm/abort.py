"""Ending the whole job from one rank, also while that rank is stuck in a blocking MPI call."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from shmem import _host
from shmem._comm import mpi
from shmem._waiting import clock

PATIENCE = 10
"""Seconds past the time limit, for a blocking call's own work, such as registering memory."""

preparations: list[Callable[[], None]] = []
"""Run before the job is aborted."""

errands: list[Callable[[], None]] = []
"""The watchdog thread runs them a few times a second, unless it has a blocking call to watch."""

FORKED = (
    "this process was forked from a rank, and a child cannot use shmem's teams or MPI. Make the call in the parent, "
    "and hand the child its results"
)

_owner: int | None = None


def claim_process() -> None:
    """Note that this process is a rank, unless it was forked from one."""
    global _owner
    _owner = _owner or os.getpid()


def in_child() -> bool:
    """Whether this process was forked from a rank. It shares the rank's MPI connections, and must not use them."""
    return _owner is not None and _owner != os.getpid()


@functools.cache
def _world_rank() -> int:
    return mpi.MPI.COMM_WORLD.rank


def line(text: str) -> str:
    """A message for stderr about this rank."""
    return f"shmem: rank {_world_rank()} {text}"


def if_finalising_lasts(seconds: float, status: int, reason: str) -> None:
    """End the process should MPI's finalisation, after the interpreter's, take that long."""
    _host.exit_after(seconds, status % 256 or 1, line(f"{reason}; aborting the job\n"), from_finalisation=True)


def job(status: int, reason: str) -> NoReturn:
    """Print the reason and end every rank."""
    status = status % 256 or 1
    _host.exit_after(PATIENCE, status, "")  # should another thread hold a lock of MPI's for good
    try:
        with contextlib.suppress(OSError, ValueError):  # closed, or a broken pipe
            sys.stdout.flush()
        print(line(f"{reason}; aborting the job"), file=sys.stderr, flush=True)
        for prepare in preparations:
            prepare()
        time.sleep(0.2)  # a launcher drops the output that it has not yet forwarded
    finally:
        if mpi.may_call():
            mpi.MPI.COMM_WORLD.Abort(status)
        os._exit(status)  # a launcher ends the job over this too


class Blocking:
    """A context manager around an MPI call that may wait for other ranks.

    Nothing can interrupt such a call, so when it outlasts the time limit, the watchdog thread aborts the job.
    """

    __slots__ = ("_caller", "_deadline", "_explain", "_line", "_seconds")

    def __init__(self, timeout: float, explain: Callable[[], str]) -> None:
        self._seconds, self._explain = timeout + PATIENCE, explain

    def __enter__(self) -> None:
        _start_watchdog()
        self._deadline = clock.now() + self._seconds
        caller = sys._getframe(1)
        self._caller, self._line = caller.f_code, caller.f_lineno
        _blocked[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        _blocked.pop(threading.get_ident(), None)

    def is_running(self, thread: int) -> bool:
        """Whether the thread is still in the function that entered the block. Ctrl-C can skip `__exit__`."""
        frame = sys._current_frames().get(thread)
        return frame is not None and any(
            caller.f_code is self._caller and (line or 0) >= self._line for caller, line in traceback.walk_stack(frame)
        )


_blocked: dict[int, Blocking] = {}
"""The blocking call that each thread is in."""


@functools.cache
def _start_watchdog() -> None:
    mpi.has_threads()  # both are cached, so that the thread need not ask MPI
    _world_rank()
    threading.Thread(target=_watchdog, name="shmem-watchdog", daemon=True).start()


def _watchdog() -> None:
    """Abort over overdue calls. Reading the clock here also keeps idle time from being taken for a suspension."""
    while True:
        time.sleep(0.8 * clock.LONGEST_GAP)
        _abort_if_overdue(clock.now())  # a function, so that no variable keeps a finished call's team alive
        _run_errands()


def _run_errands() -> None:
    for errand in errands[:]:
        if not _blocked:  # such a call may hold a lock of MPI's
            errand()


def _abort_if_overdue(now: float) -> None:
    for thread, call in list(_blocked.items()):
        if now > call._deadline and call.is_running(thread):
            job(1, call._explain())
