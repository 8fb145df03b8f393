"""What every route offers, so that the engine never asks which one it has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shmem import _host
from shmem._device.backends.base import RawStream
from shmem._heap.segments import Segment
from shmem._protocol.report import Account
from shmem._protocol.schedule import Reduction, Schedule
from shmem._waiting.progress import Steps

Place = tuple[int, int]
"""Where an array begins: for the backend's copies, and for MPI."""

NOWHERE: Place = (0, 0)


@dataclass(slots=True)
class Context:
    """What a route needs to know of the call that it serves."""

    operation: str
    account: Account
    stream: RawStream
    captured: bool = False
    held: object = None
    """Stays alive while queued work of the call runs."""
    orders_itself: bool = False
    """The call ends with `KernelRoute.order`, which spares its exchanges an event each."""


class Part(Protocol):
    """One route's share of a schedule, compiled."""

    def start(self, context: Context, flags: int, dst: Place, src: Place) -> Steps[Any] | None:
        """Does what can be done at once, and returns the progress of the rest, if any.

        Once that has ended, later work on the stream sees the data.
        """


class Route(Protocol):
    def compile(self, schedule: Schedule) -> Part:
        """Local. The schedule has only this route's peers. Takes all memory that running it needs."""

    def close(self) -> None: ...


class DirectPart(Part, Protocol):
    """Its handshake is a verdict among the route's ranks. With `Flag.ASKS` its progress returns their envelopes."""

    native: _host.Exchange

    def resume(self, context: Context, status: int) -> Steps[Any]:
        """The progress of an exchange that native code has begun and not finished."""


class DirectRoute(Route, Protocol):
    """Serves ranks that map each other's memory. All of them take part in each exchange."""

    segments: list[Segment]
    launcher: _host.Launcher | None
    """Lets cached calls run without Python."""
    queues: bool
    """Whether exchanges run on the stream while the host goes on."""

    def open(self, operation: str, widest: int) -> Steps[None]:
        """Collective over the whole team, whose largest clique has `widest` ranks."""

    def compile(self, schedule: Schedule) -> DirectPart: ...

    def can_fold(self, reduction: Reduction) -> bool: ...

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        """Which ranks of the team, direct or not, take part in exchanges among neighbours."""

    def order(self, stream: RawStream, held: object) -> None:
        """Puts the work now on the stream into the order of the route's exchanges, and holds `held` meanwhile."""

    def set_tag(self, tag: int) -> None:
        """Later exchanges agree only with those that have the same tag."""

    def revoke(self, op: int, flags: int) -> None:
        """Fails the exchanges that peers make with this rank from now on, and waits for none of them. Idempotent."""

    def restore(self) -> None:
        """Once every rank has revoked."""

    def raise_stall(self) -> None:
        """Raises if a queued exchange has given up waiting."""
