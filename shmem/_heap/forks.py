"""Keeps the allocations that a forked child can see from being reused while it lives.

A child shares the parent's symmetric host memory, but its references are invisible to the parent.
So each fork holds on to every allocation that is viewed at that moment.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import weakref

from shmem import _host
from shmem._device import machine


class Claim:
    """An allocation is in use on this rank for as long as this object lives."""


class _Fork:
    """The claims of one forked child, and a way to tell when it has ended.

    It inherits the only mapping of a locked file, so Linux drops the lock when it and its own forks have exited or
    called `exec`. Unlike a pipe, a mapping also outlasts a daemon that closes all its descriptors.
    """

    def __init__(self, claims: list[Claim]) -> None:
        self.claims = claims
        self.mapping: _host.SharedMemory | None = None
        self._probe: int | None = None
        with contextlib.suppress(OSError), contextlib.ExitStack() as files:  # on failure the claims stay for good
            locked = os.open(machine.SHARED_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
            files.callback(os.close, locked)
            os.ftruncate(locked, 1)
            fcntl.flock(locked, fcntl.LOCK_EX)
            self.mapping = _host.SharedMemory(locked, 1)
            self._probe = os.open(f"/proc/self/fd/{locked}", os.O_RDONLY)  # opened anew, it does not share the lock
            weakref.finalize(self, os.close, self._probe).atexit = False

    def has_ended(self) -> bool:
        if self._probe is None:
            return False
        try:
            fcntl.flock(self._probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True


_viewed: dict[weakref.ref[object], Claim] = {}
"""The claims of this process's own views. Those that only an earlier child holds must not pass to the next."""
_forks: set[_Fork] = set()
_starting: dict[int, _Fork] = {}
"""By thread, between the hooks before and after a fork."""
_inherited: list[_Fork] = []
"""In a child, keeps the mapping alive."""


def claim(holder: object) -> Claim:
    """A claim that lasts while `holder` lives, here or in a child that is forked meanwhile."""
    new = _viewed[weakref.ref(holder, _forget)] = Claim()
    return new


def _forget(holder: weakref.ref[object], viewed: dict[weakref.ref[object], Claim] = _viewed) -> None:
    viewed.pop(holder, None)  # bound early, since this also runs while the interpreter shuts down


def release_ended() -> None:
    """Drop the claims of children that have ended."""
    _forks.difference_update([fork for fork in list(_forks) if fork.has_ended()])


def _before_fork() -> None:
    release_ended()
    if claims := list(_viewed.copy().values()):
        _forks.add(fork := _Fork(claims))
        _starting[threading.get_ident()] = fork


def _in_parent() -> None:
    if fork := _starting.pop(threading.get_ident(), None):
        fork.mapping = None


def _in_child() -> None:
    """Keep the inherited mappings, but never probe them again: the child may close their descriptors."""
    _viewed.clear()
    _inherited.extend([*_forks, *_starting.values()])
    _forks.clear()
    _starting.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
