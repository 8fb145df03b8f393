"""Streams and events."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from shmem._arguments import brief
from shmem._device.backends import Backend
from shmem._device.backends.base import HasStream, RawStream
from shmem._device.handles import Handle
from shmem._waiting import progress

_BLOCKING_NAP = 2e-4  # seconds


class Event:
    """A point in a stream's work, to wait for or to time. Made by `Device.event` or `Stream.record`.

    No method is collective.

    Examples
    --------
    >>> start, stop = world.device.event(timing=True), world.device.event(timing=True)
    >>> start.record().elapsed(stop.record()) >= 0
    True
    """

    def __init__(self, backend: Backend, timing: bool, blocking: bool) -> None:
        self._backend, self._timing, self._blocking = backend, timing, blocking
        self._event = backend.event(timing, blocking)
        self._recorded = False

    def record(self, stream: Any = None) -> Event:
        """Move the event to the end of the work now queued on a stream.

        Parameters
        ----------
        stream : stream, optional
            Of shmem, CuPy or PyTorch. By default CuPy's current one.

        Returns
        -------
        Event
            This one.
        """
        self._backend.check_open("Event.record")
        self._event.record(self._backend.stream(stream).ptr)
        self._recorded = True
        return self

    @property
    def done(self) -> bool:
        """Whether the work before the event has finished. True if it was never recorded."""
        return self._event.done()

    def synchronize(self) -> None:
        """Wait for the work before the event, and raise any error that queued collectives have met.

        MPI keeps making progress meanwhile. A blocking event sleeps, and leaves the processor to others.
        """
        self._backend.check_open("Event.synchronize")
        while self._blocking and not self.done:
            progress.poll()
            time.sleep(_BLOCKING_NAP)
        progress.wait(self._event.done)
        self._backend.raise_faults()

    def elapsed(self, later: Event) -> float:
        """Wait for this event and a later one, and measure the time between them.

        Parameters
        ----------
        later : Event

        Returns
        -------
        float
            Seconds.

        Raises
        ------
        ValueError
            Unless both were made with ``timing=True`` and have been recorded.
        """
        if not isinstance(later, Event) or later._backend.name != self._backend.name:
            raise TypeError(f"Event.elapsed: later must be an Event of the same backend, not {brief(later)}")
        if not (self._timing and later._timing):
            raise ValueError("Event.elapsed needs two events made with device.event(timing=True)")
        if not (self._recorded and later._recorded):
            raise ValueError("Event.elapsed needs two events that have been recorded")
        self.synchronize()
        later.synchronize()
        return self._event.seconds_until(later._event)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[contextlib.ExitStack] = []


_entered = _Entered()


class Stream(HasStream, Handle):
    """A queue of device work. Made by `Device.stream`; `Device.high` and `Device.low` are ready.

    Entering `with` makes it current and orders it after the stream that was; leaving orders that
    one after it. On the host backend, work runs at once. No method is collective, and all raise
    `ClosedError` once the device is closed.

    Attributes
    ----------
    priority : int
        Lower numbers run first.

    Examples
    --------
    >>> a = world.device.xp.zeros(3)
    >>> with world.device.stream():
    ...     a += 1
    >>> world.device.to_host(a).tolist()
    [1.0, 1.0, 1.0]
    """

    def __init__(self, backend: Backend, stream: RawStream, priority: int) -> None:
        self._backend, self._raw = backend, stream
        self.priority = priority

    def __repr__(self) -> str:
        return f"<shmem.Stream of priority {self.priority} on {self._backend.name}:{self._backend.index}>"

    @property
    def ptr(self) -> int:
        """The `hipStream_t` or `cudaStream_t`; 0 on the host."""
        return self._backend.stream(self).ptr

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def synchronize(self) -> None:
        """Wait for the work queued so far, and raise any error that queued collectives have met."""
        self._backend.finish(self._backend.stream(self))
        self._backend.raise_faults()

    def record(self) -> Event:
        """Mark the end of the work queued so far.

        Returns
        -------
        Event
            A new one, without timing.
        """
        return Event(self._backend, False, False).record(self)

    def wait(self, event: Event) -> None:
        """Order later work on this stream after an event. The host does not block.

        Parameters
        ----------
        event : Event
        """
        if not isinstance(event, Event) or event._backend.name != self._backend.name:
            raise TypeError(f"Stream.wait: event must be an Event of the same backend, not {brief(event)}")
        event._event.block(self.ptr)

    def __enter__(self) -> Stream:
        backend = self._backend
        stream, previous = backend.stream(self), backend.stream(None)
        with contextlib.ExitStack() as stack:
            stack.enter_context(backend.current())
            stack.enter_context(stream)  # type: ignore[arg-type]
            if stream.ptr != previous.ptr:
                backend.record(previous).block(stream.ptr)
                stack.callback(lambda: backend.record(stream).block(previous.ptr))
            _entered.stack.append(stack.pop_all())
        return self

    def __exit__(self, *details: object) -> None:
        _entered.stack.pop().close()
