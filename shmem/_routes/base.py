"""What every route offers, so that the engine never asks which one it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shmem import _host
from shmem._device.arrays import FLAT
from shmem._device.backends.base import RawStream
from shmem._heap.segments import Segment
from shmem._protocol.report import Account
from shmem._protocol.schedule import Reduction, Schedule
from shmem._waiting.progress import Steps


class Span(NamedTuple):
    """Bytes of one of a program's arrays: those of a shape that begins at `offset`, from `start` on."""

    array: int
    shape: _host.Shape = FLAT
    start: int = 0
    offset: int = 0

    def after(self, nbytes: int) -> Span:
        return Span(self.array, self.shape, self.start + nbytes, self.offset)


@dataclass(slots=True)
class Context:
    """What Python needs to know of the call whose program has come back to it."""

    operation: str
    account: Account
    stream: RawStream
    given: Any = None
    """What the call has for the program's callbacks."""
    asks: bool = False
    """Whether this rank needs the others' counts, which are then the result."""
    result: Any = None


Handler = Callable[[Context], Steps[bool | None] | None]
"""Finishes a step that native code could not, or raises. Its steps return True to run the program anew."""


class Compiled(NamedTuple):
    """A native step, with what Python adds to it."""

    step: _host.steps.Step
    handler: Handler | None = None
    held: object = None
    """The memory that the step points to."""


class Route(Protocol):
    def compile(self, schedule: Schedule, dst: Span, src: Span) -> Compiled:
        """Local. The schedule has only this route's peers. Takes all memory that running it needs."""


class DirectRoute(Route, Protocol):
    """Serves ranks that map each other's memory. All of them take part in each exchange, which is a verdict too."""

    segments: list[Segment]

    def open(self, operation: str, widest: int) -> Steps[None]:
        """Collective over the whole team, whose largest clique has `widest` ranks."""

    def close(self) -> None: ...

    def can_fold(self, reduction: Reduction) -> bool: ...

    def heard(self) -> list[_host.Heard]:
        """The envelopes of the latest exchange that the host has waited for."""

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        """Which ranks of the team, direct or not, take part in exchanges among neighbours."""

    def set_tag(self, tag: int) -> None:
        """Later exchanges agree only with those that have the same tag."""

    def revoke(self, op: int, flags: int) -> None:
        """Fails the exchanges that peers make with this rank from now on, and waits for none of them. Idempotent."""

    def restore(self) -> None:
        """Once every rank has revoked."""

    def raise_stall(self) -> None:
        """Raises if a queued exchange has given up waiting."""
