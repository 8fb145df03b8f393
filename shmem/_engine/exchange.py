"""An exchange: a schedule, compiled once by the routes of its peers, and its verdict."""

from __future__ import annotations

import dataclasses
from typing import Any

from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Flag
from shmem._protocol.verdict import Ballot
from shmem._routes.base import NOWHERE, Context, DirectPart, Part, Place, Route
from shmem._waiting import progress
from shmem._waiting.progress import Steps


class Exchange:
    """Making one is local, and may raise `OutOfMemoryError`. A call then only binds addresses."""

    def __init__(self, state: TeamState, schedule: Schedule) -> None:
        self._state, self.schedule = state, schedule
        self.carries_verdict = state.verdicts is None and not schedule.via
        """Whether its own handshake is the verdict."""
        shares: dict[Route, tuple[list[Box], list[Box]]] = {}
        if not self.carries_verdict:
            for side, boxes in enumerate((schedule.sends, schedule.receives)):
                for box in boxes:
                    shares.setdefault(state.route_to(box.peer, schedule.via), ([], []))[side].append(box)

        def share(route: Route) -> Schedule:
            sends, receives = shares.pop(route, ((), ()))
            return dataclasses.replace(schedule, sends=sends, receives=receives)

        self.direct: DirectPart | None = None
        own = state.route_to(state.rank, schedule.via)
        last: list[Part] = []
        if state.near is own:
            self.direct = state.near.compile(schedule if self.carries_verdict else share(own))
            last = [self.direct]
        elif own in shares:
            last = [own.compile(share(own))]
        # Messages first: they take longest, and on the host a copy occupies the thread.
        self._parts = [route.compile(share(route)) for route in list(shares)] + last
        self._ballot: Ballot | None = None
        self._leaves_kernels = bool(schedule.via and state.kernel)

    def start(self, context: Context, flags: int, dst: Place, src: Place) -> Steps[Any] | None:
        """Moves the data. Unless the exchange carries it, the verdict is in."""
        if len(self._parts) == 1 and not self._leaves_kernels:
            return self._parts[0].start(context, flags, dst, src)
        waits = [wait for part in self._parts if (wait := part.start(context, flags, dst, src))]
        wait = progress.together(*waits) if len(waits) > 1 else waits[0] if waits else None
        return self._settled(wait, context) if self._leaves_kernels else wait

    def _settled(self, wait: Steps[Any] | None, context: Context) -> Steps[None]:
        """A team of kernels keeps no `tail`, so nothing on another stream would follow the last copies."""
        yield from wait or ()
        yield from self._state.settle(context.stream)

    def open(self, context: Context, flags: int, dst: Place, src: Place) -> Steps[Any] | None:
        """As the first exchange of a call: the verdict, and then the data."""
        if self.carries_verdict:
            return self._parts[0].start(context, flags, dst, src)
        return (self._among_neighbours if self.schedule.among_neighbours else self._in_team)(context, dst, src)

    def _in_team(self, context: Context, dst: Place, src: Place) -> Steps[None]:
        if verdicts := self._state.verdicts:
            if self._ballot is None or self._ballot.account != context.account:
                self._ballot = verdicts.ballot(context.account, self.schedule)
            yield from verdicts.vote(context.operation, self._ballot) or ()
        else:
            yield from agree(self._state, context, Flag.AWAITED)
        if wait := self.start(context, Flag.CONTINUES, dst, src):
            yield from wait

    def _among_neighbours(self, context: Context, dst: Place, src: Place) -> Steps[None]:
        """Pairs that agree exchange their data whatever the others do, since each knows only of its own neighbours."""
        state, schedule, verdicts = self._state, self.schedule, self._state.verdicts
        assert verdicts is not None
        dispute = yield from verdicts.poll_neighbours(context.operation, context.account)
        if dispute is None:
            yield from self.start(context, 0, dst, src) or ()
            return
        disputed, error = dispute
        sends, receives = (
            [b for b in boxes if b.peer not in disputed] for boxes in (schedule.sends, schedule.receives)
        )
        context.held = (
            context.held,
            (rest := Exchange(state, dataclasses.replace(schedule, sends=sends, receives=receives))),
        )
        if state.near:
            state.near.set_neighbours([rank for rank in state.neighbours if rank not in disputed])
        yield from rest.start(context, 0, dst, src) or ()
        yield from state.settle(context.stream)
        state.set_neighbours(state.neighbours)
        verdicts.revoke(context.account.signature.op, 0)
        raise error


def agree(state: TeamState, context: Context, flags: int) -> Steps[None]:
    """A verdict of the team that moves nothing. Over MPI it is always awaited."""
    account = context.account
    if state.verdicts:
        yield from state.verdicts.vote(context.operation, state.verdicts.ballot(account, _NOTHING)) or ()
        return
    if (empty := state.empty_exchange) is None:
        empty = state.empty_exchange = Exchange(state, _NOTHING)
    flags |= account.refusal.flags if account.refusal else 0
    yield from empty.start(context, flags, NOWHERE, NOWHERE) or ()


_NOTHING = Schedule()
