"""Errors that a team's requests and kernels have found, on their way to the call that raises them."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shmem._waiting import progress
from shmem._waiting.progress import Task
from shmem.errors import Error

if TYPE_CHECKING:
    from shmem._engine.state import TeamState

_serials = itertools.count()


@dataclass(eq=False)
class Ticket:
    """A request for which the program can still wait."""

    task: Task[Any]
    exchanges: list[range]
    """The numbers of its kernels, once they are launched."""
    serial: int = field(default_factory=_serials.__next__)
    awaited: bool = False
    """Its `wait` has returned, so the program may be using the result."""


class LateErrors:
    """The errors of one team that no call has raised yet."""

    def __init__(self, state: TeamState) -> None:
        self._state = state
        self.tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()

    def exist(self, spared_from: float = math.inf) -> bool:
        """Whether there is any, other than those of requests from that serial on whose `wait` has yet to be called."""
        spared = [ticket for ticket in list(self.tickets) if ticket.serial >= spared_from and not ticket.awaited]
        if any(all(task is not ticket.task for ticket in spared) for task in self._failed_requests()):
            return True
        kernel = self._state.kernel
        if kernel and self._state.usable and kernel.channel.stall():
            return True
        first = kernel.first_fault() if kernel else None
        return first is not None and not any(first in numbers for ticket in spared for numbers in ticket.exchanges)

    def claim(self, spared_from: float, reads: bool) -> Exception | None:
        """The error that this thread's call is to raise, if any. `reads` says that the call hands data to the host.

        The errors of a team that another thread uses are left for that thread, which must hear of them too.
        """
        if not self.exist(spared_from):
            return None
        owner = self._state.entry.caller if self._state.entry else 0
        if owner == threading.get_ident() or not progress.is_alive(owner):
            return self.raised_now()
        return next(iter(self._list()), None) if reads else None

    def raised_now(self) -> Exception | None:
        """Takes all errors, and returns the first, which stands for the others."""
        errors = self.take()
        if errors:
            self._state.revoke()
        return next(iter(errors), None)

    def take(self, *, waits: bool = True) -> list[Exception]:
        """Completes the team's queued calls, unless told not to wait, and takes the errors of all that have failed."""
        state = self._state
        if waits:
            self.complete_queued_calls()
        errors, kernel = self._list(), state.kernel
        for task in self._failed_requests():
            state.backend.failed_requests.remove(task)
        if kernel:
            for ticket in list(self.tickets) if errors else ():
                if any(map(kernel.channel.has_failed, itertools.chain(*ticket.exchanges))):
                    ticket.task.error = ticket.task.error or errors[0]
            kernel.channel.take_faults()
        return errors

    def complete_queued_calls(self) -> None:
        state = self._state
        if state.usable:
            state.queue.drain()
        if state.usable and state.kernel:
            progress.run(state.kernel.drain())

    def close(self) -> None:
        """Keeps what nobody has seen for the next wait."""
        state = self._state
        if state.kernel and (fault := state.kernel.fault()):
            task = Task.done(None)
            task.owner, task.error = state, fault
            state.backend.failed_requests.append(task)
        if not self._failed_requests():
            state.backend.claims.remove(self.claim)

    def _failed_requests(self) -> list[Task[Any]]:
        return [task for task in self._state.backend.failed_requests[:] if task.owner is self._state]

    def _list(self) -> list[Exception]:
        fault: Error | None = self._state.kernel.fault() if self._state.kernel else None
        failed = [task.error for task in self._failed_requests() if task.error]
        return [*filter(None, [fault]), *failed]
