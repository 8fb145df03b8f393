"""MPI one-sided calls on a heap segment, for peers that loads and stores do not reach.

Ctrl-C can land between any two lines. So nothing here takes a lock, and whatever MPI may touch is
recorded before the call is posted and forgotten only after it has completed.
"""

from __future__ import annotations

import math
import random
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from shmem import _host
from shmem._comm import mpi
from shmem._comm.deadlines import Deadlines, Missing
from shmem._comm.group import Group
from shmem._device import machine
from shmem._device.arrays import Array, Buffer
from shmem._device.backends.base import Atomic, Block
from shmem._waiting import progress
from shmem._waiting.progress import Steps
from shmem.errors import contrast

# MPICH has 2,048 context ids for windows and communicators together. This many leave enough for 500 teams
# with two communicators each, so that allocations never use up what later splits need.
MAX_MPICH_WINDOWS = 1000
# Open MPI on UCX takes three of the process's 1,024 thread-local keys for a window, and crashes later if it got none.
_SPARE_THREAD_KEYS = 32
_LARGEST_CALL = 1 << 30  # bytes: counts are 32-bit before MPI 4
_NATIVE = (Atomic.LOAD, Atomic.ADD, Atomic.SWAP, Atomic.COMPARE_SWAP)

T = TypeVar("T")

Dirty = dict[tuple["Window", int, object], None]
"""For a whole world: the windows and ranks with puts that may not have arrived.

The third item is None, or the token of a flush that has begun since.
"""

_in_use: dict[object, object] = {}
"""The buffers of posted calls. Those of an interrupted call stay until exit."""

_open: set[Window] = set()

_creator: dict[str, object] = {}
"""Holds the token of the thread that may make a window."""


class Window:
    """An MPI window on one segment. Ranks here are those of the team that made the segment."""

    def __init__(self, win: mpi.MPI.Win, group: Group, block: Block, dirty: Dirty) -> None:
        _open.add(self)
        self._win = win
        self._deadlines, self._dirty, self._block = group.deadlines, dirty, block
        self._flushing: dict[object, int] = {}
        """The threads that are flushing it. Any thread flushes all windows, those of other threads' teams too."""

    def free(self) -> None:
        """Collective and blocking."""
        for key in list(self._dirty):
            if key[0] is self:
                self._dirty.pop(key, None)
        _blocking(self._deadlines, "freeing a window", None, self._free)

    def _free(self) -> None:
        while set(self._flushing.values()) - {threading.get_ident()}:
            time.sleep(1e-4)
        self._win.Unlock_all()
        self._win.Free()
        _open.discard(self)

    def refresh(self) -> None:
        """Makes what peers have written visible to loads."""
        self._deadlines.check_thread("reading a signal")
        self._win.Sync()

    def put(
        self, deadlines: Deadlines, operation: str, local: Buffer, rank: int, offset: int, remote: Array
    ) -> Steps[None]:
        """Copy from contiguous `local` to elements laid out like `remote`'s, whose strides are not negative."""
        self._dirty[self, rank, None] = None  # in case the put is interrupted
        yield from self._move(self._win.Rput, deadlines, operation, local, rank, offset, remote)
        self._dirty[self, rank, None] = None  # in case another thread has flushed meanwhile

    def get(
        self, deadlines: Deadlines, operation: str, local: Buffer, rank: int, offset: int, remote: Array
    ) -> Steps[None]:
        """The reverse of `put`."""
        return self._move(self._win.Rget, deadlines, operation, local, rank, offset, remote)

    def _move(
        self,
        post: Callable[..., mpi.MPI.Request],
        deadlines: Deadlines,
        operation: str,
        local: Buffer,
        rank: int,
        offset: int,
        remote: Array,
    ) -> Steps[None]:
        MPI, missing, done = mpi.MPI, self._naming(deadlines, rank), 0
        _in_use[token := object()] = local
        for start, nbytes, datatype in _cut_into_calls(offset, (*remote.shape, remote.itemsize), (*remote.strides, 1)):
            origin = [MPI.buffer.fromaddress(local.pointer + done, nbytes), MPI.BYTE]
            target = (start, nbytes, MPI.BYTE) if datatype is None else (start, 1, datatype)
            request = _blocking(deadlines, operation, missing, post, origin, rank, target)
            if datatype is not None:
                datatype.Free()
            yield from deadlines.until_done(operation, [request], local, missing)
            done += nbytes
        del _in_use[token]

    def atomic(
        self,
        deadlines: Deadlines,
        operation: str,
        rank: int,
        offset: int,
        width: int,
        op: Atomic,
        value: int,
        expected: int,
    ) -> Steps[int]:
        """Apply an atomic operation to an element on that rank, and return its old bits.

        MPI is asked only for what networks do in hardware on unsigned integers. The rest goes by
        compare-and-swap: under `acc_single_intrinsic`, Open MPI on UCX adds floats as integers in
        some versions, and does the bitwise operations under a lock that its other atomics ignore.
        """
        missing = self._naming(deadlines, rank)
        old = yield from self._read(deadlines, operation, rank, offset, width)

        # Open MPI may get without the target's help and still need it here, in Rget_accumulate too.
        def apply(op: Atomic, value: int, expected: int) -> int:
            return _blocking(deadlines, operation, missing, self._apply, rank, offset, width, op, value, expected)

        if op in _NATIVE:
            return apply(op, value, expected)

        def succeeds() -> bool:
            nonlocal old
            guess, wanted = old, np.array([old], f"u{width}")
            _host.atomic(wanted.ctypes.data, width, op, value, 0)
            old = apply(Atomic.COMPARE_SWAP, int(wanted[0]), guess)
            return old == guess

        yield from deadlines.until(operation, succeeds, missing)
        return old

    def _apply(self, rank: int, offset: int, width: int, op: Atomic, value: int, expected: int) -> int:
        MPI = mpi.MPI
        operand, comparand, old = words = np.array([[value], [expected], [0]], f"u{width}")
        _in_use[token := object()] = words
        if op == Atomic.COMPARE_SWAP:
            self._win.Compare_and_swap(operand, comparand, old, rank, offset)
        else:
            how = MPI.SUM if op == Atomic.ADD else MPI.REPLACE if op == Atomic.SWAP else MPI.NO_OP
            self._win.Fetch_and_op(operand, old, rank, offset, how)
        self._win.Flush(rank)
        del _in_use[token]
        return int(old[0])

    def flush(self, deadlines: Deadlines, operation: str) -> Steps[None]:
        """Complete this window's puts. A rank stays in `dirty` until then, so other threads cannot skip it."""
        dirty, token = self._dirty, object()
        try:
            self._flushing[token] = threading.get_ident()
            due: dict[int, list[object]] = {}
            for window, rank, flush in list(dirty):
                if window is self:
                    due.setdefault(rank, []).append(flush)
            for rank, flushes in due.items():
                dirty[self, rank, token] = None
                dirty.pop((self, rank, None), None)  # a put from now on is listed anew
                yield from self._read(deadlines, operation, rank, 0, 1)
                _blocking(deadlines, operation, self._naming(deadlines, rank), self._win.Flush, rank)
                for flush in filter(None, (*flushes, token)):
                    dirty.pop((self, rank, flush), None)
            del self._flushing[token]
        except BaseException:  # unlike `finally`, this also covers the line above
            self._flushing.pop(token, None)
            raise

    def _read(self, deadlines: Deadlines, operation: str, rank: int, offset: int, width: int) -> Steps[int]:
        """Read a word. Ahead of a blocking call this shows that the rank answers, in a wait that can time out."""
        word, missing = np.empty(width, np.uint8), self._naming(deadlines, rank)
        _in_use[token := object()] = word
        request = _blocking(deadlines, operation, missing, self._win.Rget, word, rank, offset)
        yield from deadlines.until_done(operation, [request], word, missing)
        del _in_use[token]
        return int.from_bytes(word.tobytes(), "little")

    def _naming(self, deadlines: Deadlines, rank: int) -> Missing:
        """For error messages: the number of the window's `rank` in the calling team."""
        return lambda: [r for r, member in enumerate(deadlines.members) if member == self._deadlines.members[rank]]


def _cut_into_calls(
    offset: int, extents: Sequence[int], strides: Sequence[int]
) -> Iterator[tuple[int, int, mpi.MPI.Datatype | None]]:
    """The offset, bytes and datatype (None if contiguous) of each MPI call that moves a strided array of bytes."""
    nbytes = math.prod(extents)
    if nbytes > _LARGEST_CALL:
        rows = max(_LARGEST_CALL // (nbytes // extents[0]), 1)
        for row in range(0, extents[0], rows):
            count = min(rows, extents[0] - row)
            part = (extents[1:], strides[1:]) if count == 1 else ((count, *extents[1:]), strides)
            yield from _cut_into_calls(offset + row * strides[0], *part)
        return
    run, datatype = 1, None
    for extent, stride in zip(reversed(extents), reversed(strides), strict=True):
        if extent == 1 or (datatype is None and stride == run):
            run *= extent
        elif datatype is None:
            datatype = mpi.MPI.BYTE.Create_hvector(extent, run, stride)
        else:
            inner, datatype = datatype, datatype.Create_hvector(extent, 1, stride)
            inner.Free()
    yield offset, nbytes, datatype and datatype.Commit()


def make(
    group: Group, operation: str, block: Block, nbytes: int, dirty: Dirty, obstacle: str | None
) -> Steps[Window | str]:
    """Collective. Make a window. If any rank has an `obstacle` or fails, all ranks return the reason instead."""
    if len(_open) >= MAX_MPICH_WINDOWS and "Open MPI" not in mpi.library():
        obstacle = obstacle or (
            f"this MPI has room for only {MAX_MPICH_WINDOWS} windows beside the teams' communicators. Close teams "
            "or call trim(), and allocate again"
        )
    if not machine.has_thread_keys(_SPARE_THREAD_KEYS):
        obstacle = obstacle or (
            "the process has run out of thread-local keys, of which Open MPI on UCX takes three for each window. Close "
            "teams or call trim(), and allocate again"
        )
    if obstacles := (yield from group.failures(operation, obstacle)):
        return next(filter(None, obstacles))
    outcome = yield from _exclusively(group, operation, lambda: _create(group, operation, block, nbytes))
    failure = outcome if isinstance(outcome, str) else None
    window = None if isinstance(outcome, str) else Window(outcome, group, block, dirty)
    if failures := (yield from group.failures(operation, failure)):
        # Freeing is collective, so a window that only some ranks have stays open, and keeps its memory.
        return f"MPI_Win_create failed ({contrast(failures, ': ')}). Use the collectives, or another MPI"
    assert window
    return window


def _create(group: Group, operation: str, block: Block, nbytes: int) -> mpi.MPI.Win | str:
    """Collective and blocking. Create and lock an MPI window, or return MPI's error as text."""
    MPI = mpi.MPI
    # Our atomics are on single integers. Unless told, Open MPI wraps each in a lock and a fence, in
    # which two ranks on UCX can wait for each other for ever.
    hints = MPI.Info.Create({"acc_single_intrinsic": "true"})
    memory, purpose = MPI.buffer.fromaddress(block.pointer, nbytes), f"making a window for {operation}"
    _in_use[token := object()] = block
    try:
        win = _blocking(group.deadlines, purpose, None, MPI.Win.Create, memory, 1, hints, group.comm)
    except MPI.Exception as error:
        del _in_use[token]
        return textwrap.shorten(str(error), 200)
    finally:
        hints.Free()
    try:
        _blocking(group.deadlines, purpose, None, win.Lock_all, MPI.MODE_NOCHECK)
    except MPI.Exception as error:
        return textwrap.shorten(str(error), 200)
    del _in_use[token]
    return win


def _exclusively(group: Group, operation: str, action: Callable[[], T]) -> Steps[T]:
    """Collective. Run `action` in one thread at a time: Open MPI corrupts its heap when two make windows at once.

    If the ranks have let different threads in, all release the claim and try again a little later.
    """
    token = object()

    def release() -> None:
        if _creator.get("token") is token:
            del _creator["token"]

    while True:
        try:
            refused = yield from group.anyone(operation, _creator.setdefault("token", token) is not token)
            if not refused:
                result = action()
                release()
                return result
            release()
        except BaseException:  # unlike `finally`, this also covers Ctrl-C within `release`
            release()
            raise
        yield from progress.within(random.SystemRandom().uniform(0, 0.01))  # the user's generator may be seeded alike


def flush_all(dirty: Dirty, deadlines: Deadlines, operation: str) -> Steps[None]:
    """Wait until all of this rank's puts through MPI have arrived."""
    for window in dict.fromkeys(key[0] for key in list(dirty)):
        yield from window.flush(deadlines, operation)


def _blocking(
    deadlines: Deadlines, operation: str, missing: Missing | None, function: Callable[..., T], *arguments: Any
) -> T:
    """Make an MPI call that may block, under the watchdog."""
    deadlines.check_thread(operation)
    with deadlines.blocking(operation, missing):
        return function(*arguments)
