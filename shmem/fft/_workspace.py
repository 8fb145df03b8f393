"""The symmetric workspace that all plans of a team share. Their calls run one after another."""

from __future__ import annotations

import contextlib
import weakref
from typing import ClassVar, Protocol

import numpy as np

from shmem._device.arrays import Buffer
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._engine.state import TeamState
from shmem._protocol.signature import Op
from shmem._waiting.progress import Steps
from shmem.errors import OutOfMemoryError, agreed
from shmem.team import Team, _state_of

_SLACK = 1.15  # a workspace that is at most this much too large is not worth replacing


def maximum(state: TeamState, op: Op, *numbers: int) -> list[int]:
    """A collective call that finds the largest of each number over the ranks."""

    def steps(call: Call) -> Steps[list[int]]:
        yield from call.agree()
        return (yield from state.maximum(op.label, numbers))

    return entry.run(state, op, None, steps)


class User(Protocol):
    def forget_calls(self) -> None: ...


class Workspace:
    """It lives as long as any user does. Ranks may drop theirs at different times, so sizes are always agreed on."""

    _of_team: ClassVar[weakref.WeakValueDictionary[int, Workspace]] = weakref.WeakValueDictionary()

    def __init__(self, team: Team) -> None:
        self._team, self._state = team, _state_of(team)
        self.needs: weakref.WeakKeyDictionary[User, int] = weakref.WeakKeyDictionary()
        """The bytes that each user needs on the rank that needs most."""
        self.addresses: dict[int, int] = {}
        """Of each direct rank's workspace."""
        self.peers: Buffer | None = None
        """The same as a table for kernels, by rank from the first of them on."""
        self.buffer = self._nothing = Buffer(np.empty(0, np.uint8))

    @classmethod
    def of(cls, team: Team) -> Workspace:
        return cls._of_team.get(id(team)) or cls._of_team.setdefault(id(team), cls(team))

    def survey(self, operation: str, nbytes: int) -> Steps[tuple[int, int | None]]:
        """Collective. The most that any rank asks for, and the size to grow to, if that is necessary."""
        mine = nbytes, max(self.needs.values(), default=0), -self.buffer.nbytes
        most, others, negative_size = yield from self._state.maximum(operation, mine)
        return most, max(most, others) if -negative_size < max(most, others) else None

    def resize(self, op: Op, nbytes: int) -> None:
        """Collective. The old workspace goes first, to make room. Captured graphs keep it alive.

        If this fails there is none, until the next call of a plan makes one.
        """
        team = self._team
        for user in list(self.needs):
            user.forget_calls()  # they have its address
        if entry.run(self._state, op, None, self._anyone_has_one):
            self.buffer, self.peers = self._nothing, None
            team.trim()
        if not nbytes:
            return
        try:
            buffer = Buffer(team.empty(nbytes, np.uint8))
        except OutOfMemoryError as error:
            raise agreed(OutOfMemoryError(f"{op.label} needs {nbytes} bytes of workspace: {error}")) from None
        self.addresses = {rank: team.peer_pointer(buffer.array, rank) or 0 for rank in self._state.direct}
        table = [self.addresses.get(rank, 0) for rank in range(min(self.addresses), max(self.addresses) + 1)]
        self.peers, self.buffer = self._state.backend.upload(np.array(table, np.uint64)), buffer

    def _anyone_has_one(self, call: Call) -> Steps[bool]:
        yield from call.agree()
        yield from self._state.settle(call.stream)  # which follows the team's queued calls
        return (yield from self._state.anyone(call.op.label, self.buffer.nbytes))

    def shrink(self, op: Op) -> None:
        """Collective: gives back what the remaining users do not need."""
        needed, size = maximum(self._state, op, max(self.needs.values(), default=0), self.buffer.nbytes)
        if size > needed * _SLACK:
            with contextlib.suppress(OutOfMemoryError):  # a close has nobody to tell
                self.resize(op, needed)
