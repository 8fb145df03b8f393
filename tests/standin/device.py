"""Streams that run their work as late as they can.

Work runs when the host keeps asking for it, and then only with what it depends on. A thread runs all that is older
than `lag`, since a GPU also goes on while the host blocks in MPI.
"""

import collections
import itertools
import os
import threading
import time
import traceback
import types

import numpy as np

from shmem.errors import DeviceError

lag = 0.02  # seconds
_POLLS = 3  # a question or two do not make a wait
_lock = threading.RLock()
_numbers = itertools.count(0x1000, 0x10)
_busy = {}  # the streams that have work, as an ordered set
_running = False
_fault = None
streams = {}
kernels = {}
"""By their address."""


class Work:
    """A function, or a generator that yields while it waits for other processes."""

    def __init__(self, stream, action, after, eager):
        self.stream, self.action, self.after, self.eager = stream, action, after, eager
        self.queued, self.finished, self.polls = time.monotonic(), None, 0

    def step(self):
        global _fault
        try:
            with np.errstate(all="ignore"):
                if callable(self.action):
                    self.action = self.action()
                if isinstance(self.action, types.GeneratorType) and next(self.action, self) is not self:
                    return False
        except Exception:
            _fault = _fault or traceback.format_exc()
        self.action, self.after, self.finished = None, (), time.monotonic()
        return True


class Captured(list):
    """The actions of a graph."""

    def __init__(self):
        self.number = next(_numbers)


class Stream:
    def __init__(self, priority=0, blocking=True, ptr=None):
        self.ptr = next(_numbers) if ptr is None else ptr
        self.priority, self.blocking = priority, blocking
        self.queue = collections.deque()
        self.graph = None
        """Under capture, the actions so far."""
        streams[self.ptr] = self

    def add(self, action=None, after=(), eager=False):
        """Queue work. If `eager`, it runs as early as it can."""
        if self.graph is not None and not eager:
            self.graph.append(action)
            return None
        with _lock:
            # The default stream and the blocking ones wait for each other.
            others = [s for s in list(_busy) if s is not self and s.blocking and self.blocking and NULL in (s, self)]
            work = Work(self, action, [*filter(None, after), *(s.queue[-1] for s in others if s.queue)], eager)
            self.queue.append(work)
            _busy[self] = None
            if eager:
                _exclusively(_run_eager)
        return work

    def last(self):
        """The work whose end makes the stream idle."""
        if self.graph is not None:
            raise DeviceError("operation not permitted when stream is capturing")
        with _lock:
            return self.queue[-1] if self.queue else None

    def synchronize(self):
        self.last()
        wait(self.add())


NULL = Stream(ptr=0)


def stream_at(ptr):
    if ptr not in streams:
        raise DeviceError(f"invalid resource handle: stream {ptr:#x} has been destroyed")
    return streams[ptr]


def _finish_first(stream):
    if not stream.queue[0].step():
        return False
    stream.queue.popleft()
    if not stream.queue:
        _busy.pop(stream, None)
    return True


def _run_eager():
    for stream in list(_busy):
        while stream.queue and stream.queue[0].eager and all(work.finished for work in stream.queue[0].after):
            _finish_first(stream)


def _run_through(goal):
    """Run the work and what it depends on. False if something waits for another process."""
    goals = [goal]
    while goals:
        if goals[-1].finished:
            goals.pop()
        elif needed := [work for work in goals[-1].stream.queue[0].after if not work.finished]:
            goals.append(needed[0])
        elif _finish_first(goals[-1].stream):
            _run_eager()
        else:
            return False
    return True


def _exclusively(function, *arguments):
    """Does nothing inside other work, where the garbage collector can bring us."""
    global _running
    with _lock:
        if not _running:
            try:
                _running = True
                function(*arguments)
            finally:
                _running = False


def is_inside_work():
    with _lock:
        return _running


def is_done(work):
    if work and not work.finished:
        work.polls += 1
        if work.polls >= _POLLS:
            _exclusively(_run_through, work)
    if _fault:
        raise DeviceError(f"an earlier launch failed:\n{_fault}")
    return not work or bool(work.finished)


def wait(work):
    while not is_done(work):
        if work.polls >= _POLLS:
            os.sched_yield()


def synchronize():
    with _lock:
        last = [stream.queue[-1] for stream in list(_busy) if stream.queue]
    while not all([is_done(work) for work in last]):  # noqa: C419 (every stream must go on)
        os.sched_yield()


def _run_overdue():
    for stream in reversed(list(_busy)):
        while stream.queue and stream.queue[0].queued < time.monotonic() - lag and _run_through(stream.queue[0]):
            pass


def _keep_going():
    while True:
        time.sleep(0.002)
        if _busy:
            _exclusively(_run_overdue)


threading.Thread(target=_keep_going, name="stand-in GPU", daemon=True).start()
