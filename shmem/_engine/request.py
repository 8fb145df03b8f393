"""Collective calls that run while the program goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from shmem._device.backends.base import RawEvent
from shmem._device.operands import Followers
from shmem._engine import entry
from shmem._engine.call import Call
from shmem._engine.late import Ticket
from shmem._engine.state import TeamState
from shmem._protocol.signature import REQUEST, Op
from shmem._waiting import progress
from shmem._waiting.progress import Steps, Task

T = TypeVar("T")


def start(
    state: TeamState,
    op: Op,
    owner: int,
    dst: object,
    src: object,
    argument: object,
    stream: object,
    prepare: Callable[..., Steps[T]],
) -> Request[T]:
    """Makes a collective call without waiting for any rank. The arguments are those of the entry's `run`."""
    native = entry.entry_of(state)

    def prepare_once(call: Call) -> Steps[T]:
        if not call.captured and (found := native.find(op, owner, dst, src, argument)):
            call.keep(dst, src)
            return call.repeat(*found)
        return entry.remembering(owner, dst, src, argument, prepare)(call)

    def begin() -> Request[T]:
        call, steps = entry.prepared(state, op + REQUEST, stream, prepare_once)
        issued = call.followers()
        if call.captured:  # a graph has no threads: the request becomes part of its stream
            return Request(state, Ticket(Task.done(call.run(steps)), []), None, issued, False)
        finished = state.backend.event(False, False) if state.kernels_can_wait else None
        ticket = Ticket(call.submit(steps, finished), call.exchanges)
        state.late.tickets.add(ticket)
        return Request(state, ticket, finished, issued, call.touches_host)

    return native.guard(op + REQUEST, begin, False)


class Request(Generic[T]):
    """A collective call in progress, as `ialltoall`, `ialltoallv`, `iallreduce` and `Halo.iupdate` return it.

    Leave its arrays alone until `wait` has returned or `test` is true. Neither method is collective.

    Examples
    --------
    >>> src = world.full((world.size, 4), 7)
    >>> dst = world.empty_like(src)
    >>> request = world.ialltoall(dst, src)
    >>> request.wait()
    >>> world.device.to_host(dst[0])
    array([7, 7, 7, 7])
    """

    def __init__(
        self, state: TeamState, ticket: Ticket, finished: RawEvent | None, issued: Followers, touches_host: bool
    ) -> None:
        self._state, self._ticket, self._task, self._finished = state, ticket, ticket.task, finished
        self._issued, self._touches_host = issued, touches_host

    def test(self) -> bool:
        """Whether the call is over, and has succeeded.

        Raises
        ------
        MismatchError, WaitTimeoutError
            What `wait` would, once the call is over.
        """
        if not self._task.finished:
            self._state.queue.check_thread()
            self._state.queue.advance()
        over = self._task.finished and bool(self._task.error or self._finished is None or self._finished.done())
        if over:
            self._raise_errors(ended=True)
        else:
            progress.poll()
        return over

    def wait(self, stream: Any = None) -> T:
        """Let later work see the result.

        Where `team.kernels_can_wait` and the arrays are in GPU memory, this only orders streams, and the host goes
        on. Otherwise it blocks until the call is over.

        Parameters
        ----------
        stream : Stream, optional
            Its later work follows the call, as does that of the stream on which the request was made. By default
            the current stream, and PyTorch's too if the request took a tensor.

        Returns
        -------
        What the blocking form of the call returns.

        Raises
        ------
        MismatchError, WaitTimeoutError
            As the blocking form would, and for an earlier call whose error nothing has raised yet. What a kernel has
            yet to find is raised by the first call after its end.
        """
        state, finished = self._state, self._finished
        if stream is not None:
            state.backend.stream(stream)  # raises if it is none
        if not self._task.finished:
            progress.run(state.queue.complete(self._task))
        if finished and self._touches_host:
            progress.wait(finished.done)
        ended = finished is None or finished.done()
        self._raise_errors(ended=ended)
        if finished and not ended:
            self._issued.block(finished, stream)
        return self._task.value  # type: ignore[return-value]

    def _raise_errors(self, *, ended: bool) -> None:
        try:
            self._raise_first_error(ended=ended)
        except Exception:
            if self._state.recovery:
                self._state.recovery.has_waited = True
            raise

    def _raise_first_error(self, *, ended: bool) -> None:
        """Its own error comes first. Those of later requests are left to their `wait`."""
        state, ticket = self._state, self._ticket
        if self._task.owner is None:  # it is captured
            return
        ticket.awaited = True
        later = ticket.serial + 1
        try:
            is_due = state.backend.alarm.rings() and state.late.exist(later) and not entry.entry_of(state).busy
            if is_due and (error := state.late.raised_now()):
                raise error
            if ended and self._finished:
                state.backend.raise_faults(later)
            else:
                state.backend.raise_late_error(later, reads=True)
        except Exception:
            if self._task.error is None:
                raise
        if self._task.error is not None:
            if not entry.entry_of(state).busy:  # if the team has recovered since, the others must hear of this too
                state.late.take()
                state.revoke()
            raise self._task.error
