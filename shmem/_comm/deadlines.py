"""Whether a team is still usable, and the time limit on its waits for other ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from shmem._comm import abort, mpi, standoffs
from shmem._comm.notices import News, Notices
from shmem._waiting import clock
from shmem._waiting.progress import Steps
from shmem.errors import ClosedError, WaitTimeoutError, name_ranks, summary, wrong_thread

Missing = Callable[[], Sequence[int] | None]
"""Gives the ranks that a wait still depends on, or None if that may be any."""

LEAVER_GRACE = 2.0
"""Seconds for a rank that leaves over an exception to print it, before a peer's error ends the job."""

ROLL_CALL = 1.0
"""Seconds for the waiting ranks to say that they are there."""

_STANDOFF_CHECKS = 0.25  # seconds between two

kept: list[object] = []
"""Memory that a peer or MPI may still touch, and so stays until exit."""


class Pending(Protocol):
    """An MPI request, or a native object that has some."""

    def Test(self) -> bool: ...


unfinished: list[tuple[Pending, object]] = []
"""MPI requests that were given up and cannot be cancelled, each with the buffers that mpi4py does not hold."""

awaited: dict[object, tuple[Sequence[Pending], object]] = {}
"""The same for the requests in `until_done`. A wait that ends in any exception leaves its entry here."""


def _ask(missing: Missing | None) -> Sequence[int] | None:
    return missing() if missing else None


class Deadlines:
    """One rank's view of a team's health. Ranks in arguments and results are the team's."""

    def __init__(self, team: int, rank: int, members: Sequence[int], timeout: float, notices: Notices) -> None:
        self.team, self.rank, self.timeout = team, rank, timeout
        self.members = members
        """The world's number for each rank."""
        self.closing = False
        """This rank is in the team's `close`."""
        self.closed = False
        self.broken: str | None = None
        """Why the team can only be closed, if so."""
        self.gave_up_early = False
        """The latest failed wait ended on a peer's news, not at this rank's own deadline."""
        self.on_change: list[Callable[[], None]] = []
        """Called when the team is closed or broken."""
        self._notices = notices
        self._board = notices.join(team, rank, members)
        self._heard = self._board.heard
        self._world_board = notices.boards[0]
        self._next_check = 0.0
        self._close_is_futile = False

    @property
    def usable(self) -> bool:
        return not self.closed and self.broken is None

    @property
    def timed_out(self) -> bool:
        """Whether a wait in this team has failed, here or on another rank."""
        return News.STALLED in self._board.told or News.STALLED in self._heard

    @property
    def job_is_ending(self) -> bool:
        """Whether another rank is about to abort the job."""
        return News.ABORTING in self._world_board.heard

    @property
    def had_standoff(self) -> bool:
        """Whether ranks have been told to stop waiting in this team's `close`."""
        return News.BLOCKED in self._board.told or News.BLOCKED in self._heard

    def title(self, operation: str) -> str:
        """The start of an error message."""
        return f"{operation} on a team of {len(self.members)}"

    def check_open(self, operation: str) -> None:
        """Raise `ClosedError` unless the team is usable."""
        if self.closed:
            why = abort.FORKED if abort.in_child() else f"rank {self.rank} has closed this team"
            raise ClosedError(f"{self.title(operation)}: {why}")
        if self.broken is not None:
            raise ClosedError(f"{self.title(operation)}: the team can only be closed, after {self.broken}")

    def check_thread(self, operation: str) -> None:
        """Raise if MPI forbids calls from this thread."""
        if mpi.is_funneled() and not mpi.may_call():
            raise wrong_thread(self.title(operation))

    def mark_closed(self) -> None:
        """Refuse all further calls on this rank."""
        try:
            self.closed = True
            self._changed()
        except BaseException:  # Ctrl-C must not leave a native short cut open on a team that is then released
            self._changed()
            raise

    def mark_broken(self, cause: str, news: News, error: BaseException | None = None) -> None:
        """Refuse all further calls but `close`, and tell the other ranks."""
        try:
            self.broken = self.broken or cause
            self._changed()
        except BaseException:
            self._changed()
            raise
        finally:
            self.tell(news, error)

    def tell(self, news: News, error: BaseException | None = None) -> None:
        """Send news to the team, once. It quotes `error`, as peers may end the job before this rank prints it."""
        self._notices.tell(self._board, news, summary(error) if error else "")

    def heard(self, news: News) -> list[int]:
        """The other ranks that have sent this news."""
        return list(self._board.senders(news).tolist()) if news in self._heard else []

    def count_verdicts(self, world: str, count: Callable[[], int]) -> None:
        """From now on, this rank's news says how many verdicts it has finished. `world` is that one's token."""
        self._board.key, self._board.verdicts = int(world[:16], 16) ^ self.team, count

    def is_overtaken(self) -> bool:
        """Whether another rank is known to have finished the verdict that this one is in."""
        return self._board.is_overtaken()

    def hear_news(self) -> None:
        self._notices.poll()

    def fall_silent(self) -> None:
        """Stop forwarding other ranks' news, because the team is about to be released."""
        self._board.silent = True

    def is_heard(self) -> bool:
        """Whether all that this rank has sent to the team has arrived."""
        return not (self._board.told or self._board.sent) or self._notices.is_delivered(self.team)

    def is_hopeless(self, missing: Missing | None = None) -> bool:
        """Whether news from a peer shows that a wait for `missing` (by default, all ranks) can never end."""
        heard = self._heard
        if not heard:
            return False
        if News.STALLED in heard or (self.closing and self._close_is_futile):
            return True
        left, before = heard.get(News.LEFT), clock.now() - (0.0 if self.closing else LEAVER_GRACE)
        if left is None or left.first > before:
            return False
        ranks = _ask(missing)
        return ranks is None or any(left.times[rank] <= before for rank in ranks)

    def signallers(self) -> list[int]:
        """The ranks that a wait for a signal misses. They are unknown, unless all the others have left."""
        left = self._heard.get(News.LEFT)
        return self.heard(News.LEFT) if left and left.count == len(self.members) - 1 else []

    def until(
        self, operation: str, ready: Callable[[], object], missing: Missing | None = None, since: float | None = None
    ) -> Steps[None]:
        """Wait for other ranks until `ready()`, or raise `WaitTimeoutError`. By default the time counts from now."""
        if ready():
            return
        start = clock.now() if since is None else since
        waited = 0.0
        while True:
            if self.closed or self.broken is not None:
                self.check_open(operation)
            if waited > self.timeout or (self._heard and self.is_hopeless(missing)):
                yield from self.give_up(operation, missing, waited > self.timeout)
            if waited > standoffs.ANNOUNCE_AFTER:
                self.check_standoff(operation, waited, missing)
            yield None
            if ready():
                return
            waited = clock.now() - start

    def until_done(
        self, operation: str, requests: Sequence[mpi.MPI.Request], buffers: object, missing: Missing | None = None
    ) -> Steps[None]:
        """Wait for MPI requests. From this call on, not its first step, `buffers` outlive any exception."""
        awaited[key := object()] = requests, buffers

        def steps() -> Steps[None]:
            yield from self.until(operation, lambda: mpi.MPI.Request.Testall(requests), missing)
            del awaited[key]

        return steps()

    def blocking(self, operation: str, missing: Missing | None = None) -> abort.Blocking:
        """The time limit for an MPI call that has no request, or blocks before it returns one."""

        def explain() -> str:
            whom = name_ranks(ranks) if (ranks := _ask(missing)) else "the other ranks"
            return (
                f"is stuck in MPI: {self.title(operation)} waited over {self.timeout:g} s for {whom}, in a call "
                "that cannot be interrupted. Check that every rank keeps entering shmem or MPI; if one is merely "
                "slow, raise SHMEM_TIMEOUT or init(timeout=...)"
            )

        return abort.Blocking(self.timeout, explain)

    def check_standoff(self, operation: str, waited: float, missing: Missing | None = None) -> None:
        """For a wait that has lasted `waited` seconds: look for ranks that wait for each other over a `close`."""
        if waited <= standoffs.ANNOUNCE_AFTER or clock.now() < self._next_check:
            return
        self._next_check = clock.now() + _STANDOFF_CHECKS
        board, members = self._board, self.members
        if self.closing and not board.silent:
            if standoffs.is_only_thread():
                self.tell(News.CLOSING)
            self._close_is_futile = News.CLOSE_FAILED in self._heard or self.blocked_peer() is not None
        if waited <= standoffs.GRACE:
            return
        if missing == self.signallers and News.CLOSING in self._heard and standoffs.is_only_thread():
            closers = standoffs.closers(board)
            if closers and len({*closers, *self.heard(News.LEFT)}) == len(members) - 1:
                error = WaitTimeoutError(
                    f"{self.title(operation)}: rank {self.rank} cannot finish, because no rank is left to send the "
                    f"signal: {name_ranks(closers)} called close instead.",
                    closers,
                )
                self.mark_broken(f"a timeout in {operation}", News.STALLED)
                raise error

        def in_world() -> Sequence[int]:
            ranks = _ask(missing)
            return members if ranks is None else [members[rank] for rank in ranks]

        standoffs.report(self.title(operation), self._notices.comm, in_world, board)

    def blocked_peer(self) -> tuple[int, str] | None:
        """A rank that cannot come to this rank's `close`, and the call in which it waits."""
        blocked = self._heard.get(News.BLOCKED)
        return blocked.cause if blocked and News.CLOSING in self._board.told else None

    def give_up(self, operation: str, missing: Missing | None, late: bool) -> Steps[None]:
        """Break the team and raise. Unless `missing` knows, the absent ranks are those that report no timeout."""
        known = _ask(missing)
        absent = self.heard(News.LEFT) if known is None else known
        if known is None and not absent and (late or not self.closing):
            self.tell(News.STALLED)
            end, others = clock.now() + ROLL_CALL, len(self.members) - 1
            while clock.now() < end and getattr(self._heard.get(News.STALLED), "count", 0) < others:
                yield None
            silent = np.delete(np.arange(others + 1), [self.rank, *self.heard(News.STALLED)]).tolist()
            absent = _ask(missing) or silent
        raise self.timeout_error(operation, absent, late)

    def timeout_error(self, operation: str, absent: Sequence[int], late: bool) -> WaitTimeoutError:
        """The error of a failed wait. It breaks the team, unless that is closing and a peer has merely gone first."""
        stalled = self.heard(News.STALLED)
        if late or stalled or not self.closing:
            self.mark_broken(f"a timeout in {operation}", News.STALLED)
        whom = f" for {name_ranks(absent)}" if absent else ""
        start = f"{self.title(operation)}: rank {self.rank}"
        leavers = self._heard.get(News.LEFT)
        cause = f"Rank {leavers.cause[0]} had {leavers.cause[1]}" if leavers and leavers.cause else ""
        if late or stalled:
            how = f"waited {self.timeout:g} s{whom}"
            if not late:
                how = f"stopped waiting{whom}, as {name_ranks(stalled)} ran out of time"
            text = (
                f"{start} {how}. Check that every rank makes the same calls in the same order; if one is "
                f"merely slow, raise SHMEM_TIMEOUT or init(timeout=...). {cause}"
            ).rstrip()
        else:
            aborting = np.isin(self.members, self._world_board.senders(News.ABORTING))
            left = self.heard(News.LEFT) or np.flatnonzero(aborting).tolist()
            text = f"{start} cannot finish, because {name_ranks(left)} exited or left the team over an exception. "
            text += cause or "Look for the cause in that rank's output."
        self.gave_up_early = not late
        return WaitTimeoutError(text, absent)

    def _changed(self) -> None:
        for callback in list(self.on_change):
            callback()
