"""The one wait loop, and the queues through which requests advance.

An operation that waits is a generator. It yields whenever it can do no more for now: True if it
got something done since the last time. So the caller's thread and the worker run the same code.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from shmem import _host
from shmem._waiting import clock
from shmem.errors import ClosedError, Error, is_agreed, wrong_thread

T = TypeVar("T")
Steps = Generator[bool | None, None, T]

_POLL_EVERY = 8  # idle rounds
_SPINS = 1000
_NAP = 1e-4  # seconds
_CALLER_PATIENCE = 0.25  # seconds without progress before a waiting caller naps instead of yielding
_WORKER_PATIENCE = 5e-4  # the worker shares its core and the GIL with the caller's computation

pollers: list[Callable[[], object]] = []
"""Called during every wait. Polling MPI also moves the user's messages and peers' one-sided calls."""

on_long_wait: list[Callable[[float], None]] = []
"""Called again and again once a wait naps, with the seconds since its last progress."""


def run(steps: Steps[T], *, worker: bool = False) -> T:
    """Drive an operation to its end. Being Python, the loop lets Ctrl-C through."""
    idle, since = 0, 0.0
    while True:
        try:
            moved = next(steps)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if moved:
            idle = 0
            continue
        idle += 1
        if idle == 1:
            since = clock.now()
        napping = clock.now() - since > (_WORKER_PATIENCE if worker else _CALLER_PATIENCE)
        if napping or idle % _POLL_EVERY == 0:
            poll(worker=worker)
        if napping:
            for callback in list(on_long_wait):
                callback(clock.now() - since)
            time.sleep(_NAP)
        else:
            _host.sched_yield()


def in_worker() -> bool:
    return threading.current_thread().name == _WORKER


def is_alive(thread: int) -> bool:
    """Whether that is the identifier of a thread that Python knows to be running."""
    return any(other.ident == thread for other in threading.enumerate())


def spin(ready: Callable[[], object], crowded: bool) -> bool:
    """A few tight polls ahead of a wait. A round of the loop above is long next to a short message."""
    for _ in range(1 if crowded else _SPINS):  # noqa: SIM110 (a generator would double the time per poll)
        if ready():
            return True
    return False


def until(ready: Callable[[], object]) -> Steps[None]:
    """A wait with no time limit: for this rank's own work, or one that has a limit inside."""
    while not ready():
        yield None


def within(seconds: float, ready: Callable[[], bool] = lambda: False) -> Steps[bool]:
    """A wait that ends quietly when the time is up. Returns whether `ready` holds."""
    deadline = clock.now() + seconds
    yield from until(lambda: ready() or clock.now() > deadline)
    return ready()


def wait(ready: Callable[[], object]) -> None:
    if not ready():
        run(until(ready))


def poll(*, worker: bool = False) -> None:
    for poller in list(pollers):
        poller()
    _advance_all(worker)


def together(*operations: Steps[None]) -> Steps[None]:
    """Run operations side by side."""
    running = list(operations)
    while True:
        moved = False
        for steps in list(running):
            try:
                moved |= bool(next(steps))
            except StopIteration:
                running.remove(steps)
                moved = True
        if not running:
            return
        yield moved


class Task(Generic[T]):
    """An operation in a queue. `settle` is told if it fails. With `only_thread`, no other advances it."""

    def __init__(self, steps: Steps[T], owner: object, settle: Callable[[Task[T]], None], only_thread: int = 0) -> None:
        self.owner, self.only_thread = owner, only_thread
        self._settle: Callable[[Task[T]], None] | None = settle
        self.value: T | None = None
        self.error: Exception | None = None
        self.finished = self.has_outcome = False
        self.driver: Steps[None] = self._drive(steps)

    @classmethod
    def done(cls, value: T) -> Task[T]:
        task: Task[Any] = Task(until(lambda: True), None, lambda _: None)
        task.value, task.finished = value, True
        return task

    @property
    def suits_thread(self) -> bool:
        return not self.only_thread or self.only_thread == threading.get_ident()

    def _drive(self, steps: Steps[T]) -> Steps[None]:
        try:
            self.value = yield from steps
        except Exception as error:
            # The frames of an expected error would only keep the call's arrays alive.
            self.error = error.with_traceback(None) if isinstance(error, Error) or is_agreed(error) else error
        self.has_outcome = True
        self._conclude()  # only one thread can be in here, so none sees the task finished before this is done

    def _conclude(self) -> None:
        settle, self._settle = self._settle, None  # it holds the call's arrays
        if settle and self.error:
            settle(self)

    def finish(self) -> None:
        """Called once its steps have ended, perhaps by several threads."""
        if not self.has_outcome:
            self.has_outcome, self.error = True, ClosedError("the request was interrupted")
        self._conclude()
        self.finished = True


class Queue:
    """Unfinished requests, which run one after the other.

    It has no lock, which Ctrl-C could leave held: a generator refuses to run twice at once.
    """

    def __init__(self, threaded: bool) -> None:
        self.threaded = threaded
        """Whether the worker may advance it."""
        self.tasks: list[Task[Any]] = []

    def submit(self, task: Task[T], *, begin_here: bool) -> Task[T]:
        self.tasks.append(task)
        _busy.add(self)
        if begin_here or not self.threaded:
            self.advance()
        if self.threaded and not task.finished:
            _worker_wakeups().put(None)
        return task

    def advance(self) -> bool:
        """Do what can be done now, unless another thread is doing so. Returns whether anything was done."""
        moved = False
        while first := self.tasks[:1]:
            if not first[0].suits_thread:
                return moved
            try:
                return bool(next(first[0].driver)) or moved
            except ValueError:  # it is running already
                return moved
            except StopIteration:
                moved = True
            first[0].finish()
            with contextlib.suppress(ValueError):  # another thread was quicker
                self.tasks.remove(first[0])
        _busy.discard(self)
        if self.tasks:
            _busy.add(self)
        return moved

    def complete(self, task: Task[Any] | None = None) -> Steps[None]:
        """Advance until the task, or else every task, has finished."""
        while True:
            moved = self.advance()
            if task.finished if task else not self.tasks:
                return
            self.check_thread()
            yield moved

    def check_thread(self) -> None:
        """Raise if this thread would wait in vain, since it may not advance the first task."""
        if not all(task.suits_thread for task in self.tasks[:1]):
            raise wrong_thread("An unfinished request")

    def drain(self) -> None:
        if self.tasks:
            run(self.complete())


_busy: set[Queue] = set()
_WORKER = "shmem-progress"


def _advance_all(worker: bool) -> bool:
    return sum(queue.advance() for queue in list(_busy) if queue.threaded or not worker) > 0


def _work(wakeups: SimpleQueue[None]) -> None:
    def steps() -> Steps[None]:
        while any(queue.threaded for queue in list(_busy)):
            yield _advance_all(worker=True)

    while True:
        wakeups.get()
        run(steps(), worker=True)


@functools.cache
def _worker_wakeups() -> SimpleQueue[None]:
    wakeups: SimpleQueue[None] = SimpleQueue()
    threading.Thread(target=_work, args=(wakeups,), name=_WORKER, daemon=True).start()
    return wakeups


def _forget_worker() -> None:
    _busy.clear()
    _worker_wakeups.cache_clear()


os.register_at_fork(after_in_child=_forget_worker)
