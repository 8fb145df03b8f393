"""The ranks' reads and writes of a file, under a time limit. A failure on one rank is the same error on all."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmem._comm.abort import Blocking
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import MismatchError, OutOfMemoryError, agreed, name_ranks
from shmem.layout._blocks import Decomposition
from shmem.layout._files import paths

T = TypeVar("T")

_ERRORS = (MismatchError, MemoryError, OSError, TypeError, ValueError)
_MEETING_SECONDS = 0.5
_LOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length and process
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint


class Access:
    """One collective call's work on one path."""

    def __init__(self, call: Call, path: Path) -> None:
        self.call, self.path = call, path
        self.state, self.operation = call.state, call.op.label

    def agree(self, blocks: Decomposition, arguments: str) -> Steps[None]:
        rest = f"{arguments} on {blocks.name}"
        signature = Signature(self.call.op, argument=fingerprint(os.fsencode(self.path), rest))
        return self.call.agree(signature, f"path {paths.shorten(self.path)!r} with {rest}")

    def time_limit(self) -> Blocking:
        """The time limit for one access to a file system, which can hang and cannot be interrupted."""
        deadlines = self.state.deadlines
        return Blocking(
            deadlines.timeout,
            lambda: (
                f"is stuck in the file system: {deadlines.title(self.operation)} waited over {deadlines.timeout:g} s "
                "for one access. If the file system is merely slow, raise SHMEM_TIMEOUT or init(timeout=...)"
            ),
        )

    def attempt(self, action: Callable[[], T]) -> Steps[T]:
        """Run a local action on every rank. If it fails on any, all raise the error of the lowest."""
        failure, result = None, None
        try:
            result = action()
        except _ERRORS as error:
            if not self.state.usable:
                raise
            kind = next(kind for kind in _ERRORS if isinstance(error, kind))
            failure = kind, getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)
        if failures := (yield from self.state.failures(self.operation, failure)):
            first = next(filter(None, failures))
            raise agreed(self._error(*first, [rank for rank, other in enumerate(failures) if other == first]))
        return result  # type: ignore[return-value]

    def step(self, action: Callable[[], T], *, only_first: bool = False) -> Steps[T]:
        """`attempt` under the time limit, on every rank or only on rank 0."""

        def limited() -> Any:
            with self.time_limit():
                return None if only_first and self.state.rank else action()

        return self.attempt(limited)

    def for_each(self, action: Callable[[T], None], pieces: Iterator[T]) -> Steps[None]:
        """Each rank works through its own pieces of the file.

        The ranks meet now and then. So a failure soon stops all, and the time limit on a rank that waits for the
        others does not depend on the size of the file.
        """

        def work() -> bool:
            until = time.monotonic() + _MEETING_SECONDS
            for piece in pieces:
                action(piece)
                if time.monotonic() > until:
                    return True
            return False

        while (yield from self.state.anyone(self.operation, (yield from self.attempt(work)))):
            pass

    def _error(self, kind: type[Exception], number: int | None, text: str, ranks: list[int]) -> Exception:
        title, name = self.state.deadlines.title(self.operation), paths.shorten(self.path)
        title += "" if len(ranks) == self.state.size else f", {name_ranks(ranks)}"
        if kind is OSError:
            return OSError(number or errno.EIO, f"{title}: {text}", name)
        return (OutOfMemoryError if kind is MemoryError else kind)(f"{title}: {text}")

    @contextlib.contextmanager
    def closing(self) -> Iterator[contextlib.ExitStack]:
        """Closes files at the end. By then success is settled, or another error is on its way."""
        stack = contextlib.ExitStack()
        try:
            yield stack
        finally:
            with contextlib.suppress(OSError), self.time_limit():
                stack.close()


class File:
    """Whole reads and writes through a descriptor that the caller keeps open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.sample: tuple[int, int] | None = None
        """The offset and value of the first byte written that is not zero, as a byte that was lost would be."""

    def read(self, offset: int, data: NDArray[np.uint8]) -> None:
        done = 0
        while done < data.size:
            if not (count := os.preadv(self.descriptor, [data[done:].data], offset + done)):
                raise OSError(errno.EIO, "The file became shorter while it was read")
            done += count

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        done = 0
        while done < data.size:
            if not (count := os.pwrite(self.descriptor, data[done:].data, offset + done)):
                raise OSError(errno.EIO, f"The file system took only {done} of {data.size} bytes")
            done += count
        if self.sample is None and data.size and data[first := int(data.view(np.bool_).argmax())]:
            self.sample = offset + first, int(data[first])
        # Only a hint: the disk works while we do, and little is left for `sync`.
        _sync_file_range(self.descriptor, offset, data.size, _SYNC_FILE_RANGE_WRITE)

    def sync(self) -> None:
        """Return once this rank's writes are on the disk."""
        os.fsync(self.descriptor)

    def try_to_lock(self, byte: int) -> None:
        """Hold a shared lock on one byte until the file is closed, if it can be had at once."""
        with contextlib.suppress(OSError):
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)

    def is_locked_by_another(self, byte: int) -> bool:
        """Whether the file system reports another process's shared lock on that byte and no others."""
        try:
            found = fcntl.fcntl(self.descriptor, fcntl.F_GETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
        except OSError:
            return False
        return _LOCK.unpack(found)[:4] == (fcntl.F_RDLCK, os.SEEK_SET, byte, 1)
