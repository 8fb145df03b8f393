"""The end of the process: one rank's failure ends the job, and an orderly exit never hangs."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import math
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from shmem import calls, lifecycle, mpi, progress
from shmem.abort import abort, preparations
from shmem.errors import Error
from shmem.notices import EVERY_TEAM, News
from shmem.watch import unfinished

_COMPANY = 1.0  # seconds that an exiting rank waits for the others before it tells them
_WARNING = 0.5  # seconds that an aborting rank waits for the others to hear of it
_STRAGGLERS = 10.0  # seconds that it waits for them after a timeout

_status = 0


def _note_exit(code: object) -> None:
    """Remembers that the process is ending with this argument of `sys.exit`."""
    global _status
    _status = 0 if code is None else code if isinstance(code, int) else 1


def _learn_exit_status() -> None:
    """Python hands exit handlers no status, and calls no hook for `SystemExit`.

    It does read `code`, from no frame, of the one that ends the program. So that attribute is
    wrapped, in the class itself: a subclass would miss `raise SystemExit(3)`.
    """
    slot, plain_exit = vars(SystemExit)["code"], sys.exit

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            _note_exit(code)
        return code

    @functools.wraps(plain_exit)
    def exit_with_instance(code: object = None, /) -> NoReturn:
        raise SystemExit() if code is None else SystemExit(code)

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):  # whose own `exit` makes no instance unless something catches it
        sys.exit = exit_with_instance


@functools.cache
def install() -> None:
    MPI = mpi.MPI
    # MPI deletes COMM_SELF's attributes first when it is finalised, by the user or by mpi4py.
    MPI.COMM_SELF.Set_attr(key := MPI.Comm.Create_keyval(delete_fn=lambda *_: _finish()), True)
    atexit.register(lambda: None if MPI.Is_finalized() else MPI.COMM_SELF.Delete_attr(key))
    preparations.append(_end_kernels)
    if MPI.COMM_WORLD.size == 1:
        return
    print_exception = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print_exception(kind, error, trace)
        if not MPI.Is_finalized() and not sys.flags.inspect and not hasattr(sys, "ps1"):
            abort(130 if issubclass(kind, KeyboardInterrupt) else 1, f"has an uncaught {kind.__name__}")

    sys.excepthook = on_exception
    _learn_exit_status()


def _end_kernels() -> None:
    """Here and on the ranks that listen: a process that is killed while a kernel runs can harm an MPS server."""
    for unit in lifecycle.all_units():
        unit.core.watch.mark_closed()
    notices = [world.core.world.notices for world in lifecycle.worlds]
    for channel in notices:
        channel.send(EVERY_TEAM, News.ABORTING, range(channel.size))
    # Not our wait loop, which would also run requests, and those may block.
    deadline = time.monotonic() + _WARNING
    while not all(channel.is_delivered(EVERY_TEAM) for channel in notices) and time.monotonic() < deadline:
        time.sleep(0.001)


def _within(seconds: float, ready: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    progress.wait(lambda: ready() or time.monotonic() > deadline)
    return ready()


def _finish() -> None:
    """MPI's own finalisation would wait for all ranks, without limit and without a word."""
    if not _status:
        _complete_queued_work()
    units, Request = lifecycle.all_units(), mpi.MPI.Request
    for world in lifecycle.worlds:
        lifecycle.abandon(world, quietly=True)
    notices = [world.core.world.notices for world in lifecycle.worlds]
    barriers = [channel.comm.Ibarrier() for channel in notices]

    if not _within(_COMPANY, lambda: Request.Testall(barriers)):
        if _status:
            abort(_status, f"exits with status {_status} while others go on")
        for channel in notices:
            channel.send(EVERY_TEAM, News.LEFT, range(channel.size))
        timed_out = any(unit.core.watch.timed_out for unit in units)
        if not _within(_STRAGGLERS if timed_out else math.inf, lambda: Request.Testall(barriers)):
            abort(1, "exits after a failed wait, and other ranks do not follow")
    for unit in units:
        unit.core.queue.drain()  # what is left in it fails at once
    if not _within(_COMPANY, lambda: Request.Testall([request for request, _ in unfinished])):
        abort(_status, "exits while MPI holds unfinished work of a failed wait")

    progress.wait(lambda: all(channel.is_delivered() for channel in notices))
    barriers = [channel.comm.Ibarrier() for channel in notices]
    progress.wait(lambda: Request.Testall(barriers))
    for unit in sorted(units, key=lambda unit: unit.key):
        unit.heap.free_windows()
    for channel in notices:
        channel.close()


def _complete_queued_work() -> None:
    """Peers rely on it, and an error in it must not pass unseen."""
    try:
        for unit in lifecycle.all_units():
            core = unit.core
            if core.watch.usable:
                core.queue.drain()
                core.backend.synchronize()
                calls.raise_unclaimed(core)
                core.backend.raise_faults()
    except Error:
        traceback.print_exc()
        abort(1, "exits with an error that no call had reported")
