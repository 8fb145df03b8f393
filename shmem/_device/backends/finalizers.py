"""Keeps the garbage collector from freeing GPU memory while one of our kernels waits for a peer.

A free blocks the host until the device is idle. The collector may run in the middle of any wait, which then no
longer polls MPI, and the peer may need just that to arrive.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any, ClassVar

from shmem._device.backends.base import Backend


class Owner:
    """Holds native objects that own GPU memory, and drops them in their order."""

    _backends: ClassVar[weakref.WeakSet[Backend]] = weakref.WeakSet()
    _postponed: ClassVar[list[Owner]] = []
    _collecting = False

    def __init__(self, *objects: Any) -> None:
        self.objects = list(objects)

    def __del__(self) -> None:
        if self._collecting and not self._all_idle():
            self._postponed.append(self)
        else:
            self._drop()

    def _drop(self) -> None:
        while self.objects:
            del self.objects[0]

    @classmethod
    def _all_idle(cls) -> bool:
        return all(idle() for backend in list(cls._backends) for idle in list(backend.idle_checks))

    @classmethod
    def catch_up(cls, *, even_if_busy: bool = False) -> None:
        """Frees what the collector has had to leave."""
        if cls._postponed and (even_if_busy or cls._all_idle()):
            postponed, cls._postponed = cls._postponed, []
            for owner in postponed:
                owner._drop()

    @classmethod
    def _note_phase(cls, phase: str, details: object) -> None:
        cls._collecting = phase == "start"

    @classmethod
    def watch(cls, backend: Backend) -> None:
        """From now on its teams' kernels count."""
        if cls._note_phase not in gc.callbacks:
            gc.callbacks.append(cls._note_phase)
        cls._backends.add(backend)
