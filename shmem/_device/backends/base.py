"""The interface of a backend."""

from __future__ import annotations

import abc
import contextlib
import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from shmem import _host
from shmem._device.arrays import Array, Buffer, Move, take_in
from shmem._waiting import progress
from shmem._waiting.progress import Task
from shmem.errors import ClosedError

KINDS = ("device", "pinned", "managed")
ALIGNMENT = 256


class Atomic(enum.IntEnum):
    """As in native/common/atomics.h."""

    LOAD = 0
    ADD = 1
    SWAP = 2
    COMPARE_SWAP = 3
    AND = 4
    OR = 5
    XOR = 6
    ADD_FLOAT = 7


class RawStream(Protocol):
    """A stream as the inside of shmem passes it around. Entering makes it CuPy's current one."""

    @property
    def ptr(self) -> int: ...
    def __enter__(self) -> object: ...
    def __exit__(self, *details: object) -> object: ...


class RawEvent(Protocol):
    """An event as the inside of shmem passes it around. `block` makes a stream wait for it."""

    def record(self, stream: int, /) -> None: ...
    def block(self, stream: int, /) -> None: ...
    def done(self) -> bool: ...
    def seconds_until(self, later: Any, /) -> float: ...


class HasStream:
    """What a backend sees of a `shmem.Stream`."""

    _backend: Backend
    _raw: RawStream | None


@dataclass(frozen=True)
class Block:
    """Raw memory, which lives as long as `owner`."""

    address: int
    """For the backend's copies."""
    pointer: int
    """For the host and MPI. On AMD the two differ for registered memory."""
    owner: object


@dataclass(frozen=True)
class Properties:
    """What the runtime says of a device."""

    name: str
    multiprocessors: int
    supports_double: bool
    integrated: bool
    pageable_access: bool
    priority_range: tuple[int, int]
    bus: str = ""
    shareable: bool = False
    """Kernels of different processes run side by side (MPS)."""


class Backend(abc.ABC):
    """One device's memory, streams and copies. The host and the GPUs each implement it."""

    name: str
    index: int
    count: int
    xp: Any
    cupy: Any = None
    properties: Properties
    high: RawStream
    low: RawStream
    side: RawStream
    """shmem's own stream, for copies and polling while the user's streams are busy."""

    def __init__(self) -> None:
        self._closed = False
        self.on_close: list[Callable[[], None]] = []
        """Each runs once, when `closed` becomes true. Native calls that skip `check_open` shut themselves here."""
        self.fault_checks: list[Callable[[], None]] = []
        """Run after a wait for the device. Each raises if a team's kernels have given up waiting."""
        self.failed_requests: list[Task[Any]] = []
        """Those of all teams whose error no call has raised yet."""
        self.claims: list[Callable[[float, bool], Exception | None]] = []
        """Each team's `LateErrors.claim`."""
        self.alarm = _host.Alarm(self.failed_requests)
        self.idle_checks: list[Callable[[], bool]] = []
        """Each says whether a team's kernels have all finished."""

    @property
    def closed(self) -> bool:
        return self._closed

    @closed.setter
    def closed(self, closed: bool) -> None:
        self._closed = closed
        while closed and self.on_close:
            self.on_close.pop()()

    def check_open(self, operation: str) -> None:
        if self.closed:
            raise ClosedError(f"{operation}: the device has been closed")

    def buffer(self, value: object, name: str, *, written: bool = False) -> Buffer:
        """A user's array argument, checked. `name` is the parameter, for messages."""
        return take_in(value, name, self.cupy, written=written)

    def record(self, stream: RawStream) -> RawEvent:
        event = self.event(False, False)
        event.record(stream.ptr)
        return event

    def upload(self, table: Array) -> Buffer:
        """A copy of a NumPy array in the backend's memory, ready for use on any stream."""
        with self.current(), self.side:
            array = self.xp.array(table)
        self.finish(self.side)
        return Buffer(array)

    def when_idle(self, stream: RawStream) -> Callable[[], bool] | None:
        """A function that tells whether the work now on the stream is done, or None if it is already."""
        return None

    def finish(self, stream: RawStream) -> None:
        """Wait for the stream's work."""
        if done := self.when_idle(stream):
            progress.wait(done)

    def raise_faults(self, spared_from: float = math.inf) -> None:
        """For a call that has waited for the device: raises what requests and kernels have found so far."""
        self.reap()
        for check in list(self.fault_checks):
            check()
        self.raise_late_error(spared_from, reads=True)

    def raise_late_error(self, spared_from: float = math.inf, *, reads: bool = False) -> None:
        """One error stands for those of all teams. `LateErrors` explains the arguments."""
        if self.alarm.rings():
            errors = [claim(spared_from, reads) for claim in list(self.claims)]
            if error := next(filter(None, errors), None):
                raise error

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Makes this the current device for a `with` block."""
        return contextlib.nullcontext()

    def enter_thread(self) -> None:  # noqa: B027 (nothing to do on the host)
        """Makes this the current device of the worker thread."""

    def capturing(self, stream: RawStream) -> bool:
        return False

    def hold(self, stream: RawStream, first: object, second: object = None) -> None:  # noqa: B027
        """Keeps the objects alive until the work now on the stream is done, or for as long as a captured graph."""

    def reap(self) -> bool:
        """Lets go of held objects whose work is done. True if that was all of them."""
        return True

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work on the device, the user's too."""

    def free_caches(self) -> None:  # noqa: B027
        """Returns the memory that the array module keeps for our streams."""

    def close(self) -> None:
        self.closed = True

    @abc.abstractmethod
    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abc.abstractmethod
    def stream(self, stream: object) -> RawStream:
        """The stream that a `stream=` argument means."""

    @abc.abstractmethod
    def new_stream(self, priority: int, non_blocking: bool) -> RawStream: ...

    @abc.abstractmethod
    def event(self, timing: bool, blocking: bool) -> RawEvent: ...

    @abc.abstractmethod
    def allocate(self, kind: str, nbytes: int) -> Block: ...

    @abc.abstractmethod
    def view(
        self,
        kind: str,
        pointer: int,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        strides: Sequence[int] | None,
        owner: object,
    ) -> Array: ...

    @abc.abstractmethod
    def kind_of(self, buffer: Buffer) -> str: ...

    @abc.abstractmethod
    def copy(self, moves: list[Move], stream: RawStream) -> None:
        """Copies strided regions on the stream."""

    def transfer(self, moves: list[Move], stream: RawStream) -> None:
        """Like `copy`, through the copy engines where those suit: across the bus, or beside MPI's own copies."""
        self.copy(moves, stream)

    @abc.abstractmethod
    def fill(self, buffer: Buffer, byte: int, stream: RawStream) -> None: ...
