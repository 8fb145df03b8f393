"""The status with which the process is ending.

Exit handlers need it, to choose between waiting for the other ranks and aborting the job. Python does not pass it to
them, and calls no hook for `SystemExit`. glibc's `on_exit` is told, but only after mpi4py has finalised MPI, which
waits for all ranks.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import traceback
from types import CodeType, FrameType, TracebackType

from shmem import _host

_recorded: int | None = None


def start_recording() -> None:
    """Record the status of the `SystemExit` that ends the program, should one do so."""
    if sys.flags.inspect or not sys.orig_argv:  # no exception ends `python -i`, or a program that embeds Python
        return
    if sys.version_info >= (3, 12):
        _monitor_outermost_frame()
    elif not os.isatty(0):
        _host.divert_exits(_record_and_report)


def known() -> int:
    """The exit status, or 0 while the program runs."""
    if _recorded is not None:
        return _recorded
    # An uncaught exception that went to another hook than ours. pytest and IPython leave caught ones here too.
    trace = getattr(sys, "last_traceback", None)
    uncaught = trace is not None and _is_outermost(trace.tb_frame) and not is_interactive(trace)
    return of(getattr(sys, "last_value", None)) if uncaught else 0


def _is_outermost(frame: FrameType) -> bool:
    """Whether it is the program's first frame. A finished coroutine, such as an IPython cell, has no caller either."""
    resumable = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    return frame.f_back is None and not frame.f_code.co_flags & resumable


def of(error: BaseException | None) -> int:
    """The status with which that exception would end the program."""
    if isinstance(error, SystemExit):
        code = error.code
        return 0 if code is None else int(code) if isinstance(code, int) else 1
    return 0 if error is None else 130 if isinstance(error, KeyboardInterrupt) else 1


def is_interactive(trace: TracebackType | None) -> bool:
    """Whether a prompt follows the exception with this traceback.

    `sys.ps1` alone does not tell, since it outlives a console. A console catches its exceptions in a frame of its
    own, and Python's prompt compiles from stdin.
    """
    if sys.flags.inspect or not hasattr(sys, "ps1"):
        return bool(sys.flags.inspect)
    return trace is None or trace.tb_frame.f_back is not None or trace.tb_frame.f_code.co_filename.startswith("<stdin")


def is_at_prompt() -> bool:
    """Whether the main thread belongs to a prompt or a console, which a failed thread should not end."""
    if sys.flags.inspect or not hasattr(sys, "ps1"):
        return bool(sys.flags.inspect)
    frames = _main_frames()
    consoles = ("code", "IPython", "_pyrepl", "ipykernel")
    return sys.argv[0] == "" or any(str(frame.f_globals.get("__name__")).split(".")[0] in consoles for frame in frames)


def _main_frames() -> list[FrameType]:
    """The main thread's stack, the outermost frame last."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


if sys.version_info >= (3, 12):

    def _monitor_outermost_frame() -> None:
        outermost = next((frame.f_code for frame in reversed(_main_frames())), None)

        def on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
            global _recorded
            if code is outermost and isinstance(error, SystemExit):
                _recorded = of(error)

        monitoring = sys.monitoring
        for tool in (4, 3):  # the numbers that are not reserved for a kind of tool
            if monitoring.get_tool(tool) is None:
                monitoring.use_tool_id(tool, "shmem")
                monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
                monitoring.set_events(tool, monitoring.events.PY_UNWIND)
                return


def _record_and_report(error: SystemExit) -> int:
    """Record the status, and do what Python does with an uncaught `SystemExit`."""
    global _recorded
    _recorded = of(error)
    for name in ("last_type", "last_value", "last_traceback"):  # they would keep the program's open files alive
        vars(sys).pop(name, None)
    if error.code is not None and not isinstance(error.code, int):
        with contextlib.suppress(OSError, ValueError):
            print(error.code, file=sys.stderr)
    return _recorded
