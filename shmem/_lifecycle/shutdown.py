"""The end of the process: one rank's failure ends the job, an orderly exit never hangs, and a child does neither."""

from __future__ import annotations

import atexit
import ctypes
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType

from shmem import _host
from shmem._comm import abort, mpi, notices
from shmem._comm.deadlines import awaited, kept, unfinished
from shmem._comm.notices import News
from shmem._lifecycle import closing, exit_status
from shmem._waiting import clock, progress
from shmem.errors import UnsupportedError

# How many seconds a rank waits for the other ranks:
_WARNING = 0.5  # before it aborts, until they have received that news
_TOGETHER = 1.0  # at exit, before it tells them that it has left, or aborts over a non-zero status
_FAILING = 5.0  # in any other wait, once it is known to be exiting with a non-zero status
_STRAGGLERS = 10.0  # at exit, if a wait has timed out
_CLEANING_UP = 10.0  # in an exception handler, before it prints the exception


def install() -> None:
    """Set up the exit handlers and hooks, once. Raises `UnsupportedError` in a forked child."""
    abort.claim_process()
    if abort.in_child():
        raise UnsupportedError(f"init: {abort.FORKED}")
    _install_once()


@functools.cache
def _install_once() -> None:
    MPI, exiting = mpi.MPI, False
    # MPI deletes COMM_SELF's attributes first when it is finalised, by the user or by mpi4py.
    MPI.COMM_SELF.Set_attr(key := MPI.Comm.Create_keyval(delete_fn=lambda *_: _finish(exiting)), True)
    has_peers = MPI.COMM_WORLD.size > 1

    def at_exit() -> None:
        nonlocal exiting
        exiting = True
        if abort.in_child():
            if has_peers:  # finalising MPI here would close the parent's connections
                _host.exit_before_mpi(exit_status.known())
        elif not MPI.Is_finalized():
            MPI.COMM_SELF.Delete_attr(key)

    atexit.register(at_exit)
    os.register_at_fork(after_in_child=_disown_teams)
    abort.preparations.append(_end_kernels)
    if has_peers:
        _wrap_hooks()
        progress.on_long_wait.append(_check_cleanup)
        exit_status.start_recording()


def _disown_teams() -> None:
    """In a forked child, mark the teams closed without telling other ranks, and stop waits from polling MPI."""
    progress.pollers.clear()
    progress.on_long_wait.clear()
    for resources in closing.all_teams():
        resources.state.deadlines.mark_closed()


def _wrap_hooks() -> None:
    print_exception, print_thread_exception = sys.excepthook, threading.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            print_exception(kind, error, trace)
        finally:
            _abort_over(error, trace)

    def on_thread_exception(report: threading.ExceptHookArgs) -> None:
        print_thread_exception(report)
        error, thread = report.exc_value, report.thread
        if error is not None and not isinstance(error, SystemExit) and thread and not thread.daemon:
            _abort_over(error, report.exc_traceback, in_thread=True)

    sys.excepthook, threading.excepthook = on_exception, on_thread_exception


def _abort_over(error: BaseException, trace: TracebackType | None, *, in_thread: bool = False) -> None:
    if abort.in_child() or mpi.MPI.Is_finalized():
        return
    if not (exit_status.is_at_prompt() if in_thread else exit_status.is_interactive(trace)):
        abort.job(exit_status.of(error), f"has an uncaught {type(error).__name__}")


def _check_cleanup(seconds: float) -> None:
    """In a long wait, abort or print this rank's failure. Its cleanup may wait for ranks that know nothing of it."""
    if mpi.MPI.Is_finalized():
        return
    if seconds > _FAILING and (status := exit_status.known()):
        abort.job(status, f"exits with status {status} while others go on")
    error = sys.exc_info()[1]
    if seconds > _CLEANING_UP and error is not None and not vars(error).get("_shown"):
        vars(error)["_shown"] = True
        print(abort.line(f"has waited {_CLEANING_UP:g} s while it handles this exception:"), file=sys.stderr)
        traceback.print_exception(error)


def _end_kernels() -> None:
    """End waiting kernels here and on the ranks that hear of it. Killing a process in one can harm an MPS server."""
    for resources in closing.all_teams():
        resources.state.deadlines.mark_closed()
    worlds = [world.state for world in closing.worlds]
    for state in worlds:
        state.deadlines.tell(News.ABORTING)
    # Not our wait loop, which would also run requests, and those may block.
    deadline = clock.now() + _WARNING
    while not all(state.deadlines.is_heard() for state in worlds) and clock.now() < deadline:
        time.sleep(0.001)


def _within(seconds: float, ready: Callable[[], bool]) -> bool:
    deadline = clock.now() + seconds
    progress.wait(lambda: ready() or clock.now() > deadline)
    return ready()


def _finish(exiting: bool) -> None:
    """Runs ahead of MPI's finalisation, which would wait for all ranks, without limit and without a message.

    `exiting` is false if the program itself has called `MPI.Finalize`.
    """
    if abort.in_child():
        return
    unwinding = sys.exc_info()[1]  # if the user finalises MPI in `finally`
    status = exit_status.known() or exit_status.of(unwinding)
    _report_unseen_errors(status)
    worlds = sorted(closing.worlds, key=lambda world: world.key)
    for world in worlds:
        closing.abandon(world, quietly=True)
    if status:
        _fail_together(status, unwinding)
    else:
        _wait_for_the_others()

    for resources in closing.all_teams():
        resources.state.queue.drain()  # what is left in it fails at once
        resources.state.deadlines.fall_silent()
    _leave_unfinished_requests(status, exiting)
    channels = [world.state.world.notices for world in worlds]
    progress.wait(lambda: all(channel.is_delivered() for channel in channels))
    for world, channel in zip(worlds, channels, strict=True):
        progress.wait(channel.comm.Ibarrier().Test)  # world by world: a peer may have others to wait for first
        for resources in sorted(world.family(), key=lambda resources: resources.key):
            resources.heap.free_windows()
        channel.close()
    for channel in notices.channels[:]:  # of an `init` that failed half-way
        channel.stop()


def _leave_unfinished_requests(status: int, exiting: bool) -> None:
    """Handle collectives that some rank never joined. MPI cannot cancel them, but MPICH and Open MPI can finalise."""
    requests = [request for request, _ in unfinished]
    requests += [request for several, _ in list(awaited.values()) for request in several]
    if _within(_TOGETHER, lambda: all(request.Test() for request in requests)):
        return
    reason = "exits while MPI holds unfinished work of a failed call"
    if not exiting:  # nothing could end a finalisation that hangs
        abort.job(status, reason)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((unfinished, awaited, kept)))  # MPI outlives the interpreter
    abort.if_finalising_lasts(_STRAGGLERS, status, reason)


def _all_exiting() -> Callable[[], bool]:
    """Say that this rank is exiting. The result tells whether all ranks of its worlds are."""
    barriers = [world.state.world.notices.comm.Ibarrier() for world in closing.worlds]
    return lambda: mpi.MPI.Request.Testall(barriers)


def _fail_together(status: int, unwinding: BaseException | None) -> None:
    """Abort the job, unless the other ranks are exiting too."""
    reason = f"exits with status {status} while others go on"
    if not _within(_FAILING if unwinding else _TOGETHER, _all_exiting()):
        if unwinding and not isinstance(unwinding, SystemExit):
            traceback.print_exception(unwinding)
        abort.job(status, reason)
    if not unwinding and max((world.state.size for world in closing.worlds), default=1) < mpi.MPI.COMM_WORLD.size:
        abort.if_finalising_lasts(_FAILING, status, reason)  # we have no way to ask the other ranks


def _wait_for_the_others() -> None:
    """Wait until all ranks are exiting. That has no time limit, unless an earlier wait has failed."""
    all_exiting = _all_exiting()
    if _within(_TOGETHER, all_exiting):
        return
    teams = closing.all_teams()
    for resources in teams:
        resources.state.deadlines.tell(News.LEFT)
    failed = any(resources.state.deadlines.timed_out or resources.half_released for resources in teams)
    if not _within(_STRAGGLERS if failed else math.inf, all_exiting):
        abort.job(1, "exits after a failed wait, and other ranks do not follow")


def _report_unseen_errors(status: int) -> None:
    """Print the errors of requests that nobody waited for. A healthy exit completes its queued work first."""
    teams = closing.all_teams()
    errors = closing.unseen_errors(teams) if status else closing.complete_queued_work(teams)
    for error in errors:
        traceback.print_exception(error)
    if errors and not status:
        abort.job(1, "exits with an error that no call had reported")
