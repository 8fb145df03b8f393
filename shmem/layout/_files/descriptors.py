"""One rank's reads and writes of a file, and their time limit."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct

import numpy as np
from numpy.typing import NDArray

from shmem._comm.abort import Blocking
from shmem._comm.deadlines import Deadlines

_LOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length and process
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint


def time_limit(deadlines: Deadlines, operation: str) -> Blocking:
    """The time limit for one access to a file system, which can hang and cannot be interrupted."""
    return Blocking(
        deadlines.timeout,
        lambda: (
            f"is stuck in the file system: {deadlines.title(operation)} waited over {deadlines.timeout:g} s for one "
            "access. If the file system is merely slow, raise SHMEM_TIMEOUT or init(timeout=...)"
        ),
    )


class File:
    """Whole reads and writes through a descriptor that the caller keeps open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.sample: tuple[int, int] | None = None
        """The offset and value of the first byte written that is not zero, as a byte that was lost would be."""

    def read(self, offset: int, data: NDArray[np.uint8]) -> None:
        """Fill all of `data`."""
        done = 0
        while done < data.size:
            if not (count := os.preadv(self.descriptor, [data[done:].data], offset + done)):
                raise OSError(errno.EIO, "The file became shorter while it was read")
            done += count

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        """Write all of `data`."""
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
