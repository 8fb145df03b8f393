"""Opening a user's path, and replacing a file so that it is never seen incomplete."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import hashlib
import os
import re
import secrets
import socket
import stat
import time
from pathlib import Path
from typing import Any, BinaryIO

_ABANDONED = 3600  # seconds without a write, after which a draft from another host is a leftover

# Not posix_fallocate, which writes to every block where the file system cannot reserve them.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def resolve(path: Any) -> Path:
    """The absolute path with its symbolic links followed, so that all spellings of one file agree."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a str, bytes or Path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or name.endswith(os.sep) or "\0" in name or len(name) > 4096:
        raise ValueError(f"path {shorten(name)!r} cannot name a file")
    return Path(os.path.realpath(name))


def shorten(path: str | Path) -> str:
    """A path for a message."""
    name = str(path)
    return name if len(name) <= 400 else f"{name[:150]}...{name[-150:]}"


def _check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file for reading, and refuse all else: opening a named pipe would wait for a writer."""
    _check_regular(path.stat())
    return path.open("rb")


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=4).hexdigest()


def new_mark() -> str:
    """What tells a draft from others of the same file: its maker's host and process, and a random number."""
    return f"{_digest(socket.gethostname())}-{os.getpid()}-{secrets.token_hex(4)}"


class Draft:
    """A hidden file beside the target, which takes the target's place when it is complete.

    Any rank may `open` or `discard` it. One rank calls `create` and `publish`.
    """

    def __init__(self, target: Path, mark: str) -> None:
        self.target = target
        stem = os.fsencode(target.name)[:64].decode(errors="ignore")
        self._prefix = f".{stem}.{_digest(target.name)}."
        self.path = target.parent / f"{self._prefix}{mark}.part"
        self._old: os.stat_result | None = None

    def create(self, header: bytes, size: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._old = self.target.stat()
        if self._old:
            _check_regular(self._old)
            if not os.access(self.target, os.W_OK):  # a rename would not ask
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        self._remove_leftovers()
        self.path.touch(0o600 if self._old else 0o666, exist_ok=False)
        with self.open() as file:
            file.truncate(size)  # before the header: see `open`
            file.write(header)
            # Reserved blocks are faster to write, and a full disk shows at once.
            if _fallocate(file.fileno(), 0, 0, size) and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(number, os.strerror(number))

    def open(self) -> BinaryIO:
        """Open it for writing only, so that ranks on several NFS clients can write to one page.

        Linux's client sends just the bytes that were written, unless it believes that it knows the whole page. Then it
        sends all of it, over what other clients wrote there. It comes to that belief by reading the page, as it does
        before a partial write to a file that is also open for reading, or by writing to a page past the file's end.
        """
        return open(os.open(self.path, os.O_WRONLY), "wb")

    def publish(self, descriptor: int) -> None:
        """Replace the target, once all ranks have synced. Its owner and permissions carry over where they can."""
        if self._old:
            for owner in (-1, self._old.st_gid), (self._old.st_uid, -1):
                with contextlib.suppress(OSError):
                    os.fchown(descriptor, *owner)
            with contextlib.suppress(OSError):  # some file systems have no permissions
                os.fchmod(descriptor, stat.S_IMODE(self._old.st_mode))
        os.fsync(descriptor)
        self.path.replace(self.target)
        with contextlib.suppress(OSError):  # the file is in place, and not every folder can be opened or synced
            folder = os.open(self.target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _remove_leftovers(self) -> None:
        """Delete this target's drafts that killed jobs left. A lock cannot tell, since it may not reach other nodes."""
        pattern = re.compile(re.escape(self._prefix) + r"(\w{8})-(\d{1,9})-\w{8}\.part")
        host = _digest(socket.gethostname())
        with contextlib.suppress(OSError), os.scandir(self.target.parent) as entries:
            for entry in entries:
                if match := pattern.fullmatch(entry.name):
                    with contextlib.suppress(OSError):
                        dead = match[1] == host and not _is_running(match[2])
                        if dead or time.time() - entry.stat().st_mtime > _ABANDONED:
                            Path(entry).unlink()


def _is_running(process: str) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except FileNotFoundError:
        return False
