"""What an exception in a call means: whose fault it is, and whether the team survives it."""

from __future__ import annotations

from typing import Any

from shmem._comm.deadlines import kept, unfinished
from shmem._comm.notices import News
from shmem._engine.state import TeamState
from shmem._protocol.report import Cause, Refusal
from shmem._waiting.progress import Task
from shmem.errors import ClosedError, DeviceError, Error, InternalError, OutOfMemoryError, is_agreed, summary


def titled(state: TeamState, operation: str, error: Exception) -> Exception:
    """The error of a bad argument, saying where it was passed."""
    title = f"{state.deadlines.title(operation)}, rank {state.rank}"
    if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
        return OutOfMemoryError(f"{title}: {error}")
    if error.args and isinstance(error.args[0], str) and " on a team of " not in error.args[0]:
        error.args = (f"{title}: {error.args[0]}", *error.args[1:])
    return error


def _cause(error: Exception, checking: bool) -> Cause:
    """The user's code runs inside calls too, in arguments and signal handlers, and may raise any built-in type."""
    if isinstance(error, InternalError):
        return Cause.BUG
    if isinstance(error, MemoryError):
        return Cause.MEMORY
    if isinstance(error, FloatingPointError):
        return Cause.ARITHMETIC
    if isinstance(error, DeviceError | OSError | Warning) or type(error).__module__.startswith(("cupy", "mpi4py")):
        return Cause.OTHER
    if isinstance(error, Error) or (checking and isinstance(error, TypeError | ValueError | OverflowError)):
        return Cause.ARGUMENT
    return Cause.OTHER


def judge(state: TeamState, operation: str, error: Exception, *, checking: bool) -> tuple[Refusal, Exception]:
    """What the other ranks are told, and what is raised here. `checking`: the call was checking its arguments."""
    cause = _cause(error, checking)
    refusal = Refusal.of(cause, error)
    if cause is Cause.BUG:
        return refusal, as_bug(state, operation, error)
    return refusal, error if cause is Cause.OTHER and not isinstance(error, Error) else titled(state, operation, error)


def as_bug(state: TeamState, operation: str, error: Exception) -> Error:
    bug = Error(
        f"{state.deadlines.title(operation)}, rank {state.rank}: this is a bug in shmem, not in your program: "
        f"{summary(error)}. Please report it with this traceback."
    )
    bug.__cause__ = error
    return bug


def is_bug(error: BaseException) -> bool:
    """For an exception that has stopped a call half-way."""
    return isinstance(error, InternalError)


def give_up(state: TeamState, operation: str, error: BaseException, *buffers: object) -> None:
    """Unless all ranks end with this error, peers may still write to our buffers and wait for us."""
    deadlines = state.deadlines
    if is_agreed(error) and state.verdicts and deadlines.usable:
        state.verdicts.native.mid_call = False
    if is_agreed(error) or (deadlines.closing and deadlines.gave_up_early):
        return
    unfinished.append((state.executor, state))
    kept.append(buffers)
    if deadlines.usable:
        deadlines.mark_broken(f"{type(error).__name__} in {operation}", News.LEFT, error)


def settle_request(state: TeamState, operation: str, task: Task[Any], call: object) -> None:
    """Remembers a failed request until somebody has seen its error."""
    assert task.error is not None
    if state.usable:
        give_up(state, operation, task.error, call)
    if not isinstance(task.error, ClosedError):
        state.backend.failed_requests.append(task)
