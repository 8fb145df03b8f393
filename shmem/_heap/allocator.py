"""The allocator of a team's symmetric heap. All ranks make the same calls on it, so offsets agree."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from shmem._comm.deadlines import kept
from shmem._comm.world import Members
from shmem._device.backends.base import ALIGNMENT
from shmem._heap import forks, ragged, segments, sharing, windows
from shmem._heap.gaps import Gaps
from shmem._heap.segments import Segment
from shmem._heap.windows import Window
from shmem._waiting.progress import Steps
from shmem.errors import OutOfMemoryError, is_agreed

_SMALLEST_ARENA = 1 << 20


@dataclass(eq=False)
class Arena:
    """A segment and its free ranges."""

    number: int
    segment: Segment
    gaps: Gaps
    window: Window | None = None
    why_no_window: str = ""
    views: weakref.WeakSet[PeerLease] = field(default_factory=weakref.WeakSet)


class Lease:
    """The object that this rank's views of an allocation keep alive. The next allocation reports that it has gone."""

    def __init__(self, memory: object, address: int) -> None:
        self.memory, self.address = memory, address


class PeerLease:
    """The object that a view of a peer's memory keeps alive. It holds the mapping and this rank's own lease."""

    def __init__(self, lease: Lease, memory: object) -> None:
        self.lease, self.memory = lease, memory


@dataclass(frozen=True)
class Shapes:
    """What the ranks of a team have asked for in one allocation."""

    own: tuple[int, ...]
    itemsize: int
    ragged: bool
    by_rank: Sequence[tuple[int, ...]] | None
    """Each rank's shape, or None if all are equal."""

    def on(self, rank: int) -> tuple[int, ...]:
        return self.own if self.by_rank is None else self.by_rank[rank]

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.itemsize

    @property
    def distinct(self) -> set[tuple[int, ...]]:
        return set(self.by_rank or [self.own])


@dataclass(eq=False)
class Allocation:
    """One collective allocation. Its offset is the same on every rank."""

    number: int
    team: Members
    arena: Arena
    offset: int
    reserved: int
    shapes: Shapes
    common: int
    """The bytes at the start that hold the same elements on every rank."""
    holders: int
    """Ranks that have not yet reported their last view gone."""
    lease: weakref.ref[Lease]
    claim: weakref.ref[forks.Claim]
    """Its callback notes that this rank, and the children that it forked, have dropped the array."""
    carved: Callable[[int], object] | None = None
    """For a flat allocation that the user sees as arrays of other shapes: their shapes on a given rank."""

    @property
    def address(self) -> int:
        return self.arena.segment.own.address + self.offset

    def publish(self, common: int) -> None:
        """Enter it in the atlas. Native one-sided calls serve only the first `common` bytes."""
        team, placement = self.team, self.arena.segment.placement
        team.world.atlas.add(self.address, self.reserved, common, team.deadlines.team, not team.distant, placement)

    def lend(self, memory: object) -> PeerLease:
        lease = self.lease()
        if lease is None:
            raise ValueError("the array was made from the raw address of an allocation that has been dropped")
        lent = PeerLease(lease, memory)
        self.arena.views.add(lent)
        return lent


class Heap:
    """The segments of one team, and the allocations in them."""

    def __init__(self, team: Members) -> None:
        self.team = team
        self.arenas: list[Arena] = []
        self._allocations: dict[int, Allocation] = {}
        self._dropped: list[int] = []
        self._numbers = itertools.count()

    def report_dropped(self, operation: str) -> Steps[tuple[int, ...]]:
        """The allocations that this rank has dropped since its last report, once nothing here uses them."""
        team, backend = self.team, self.team.backend
        forks.release_ended()
        backend.reap()
        for idle in list(backend.idle_checks):
            idle()
        dropped = self._dropped[:]
        if dropped:
            del self._dropped[: len(dropped)]
            yield from windows.flush_all(team.world.dirty, team.deadlines, operation)
            backend.synchronize()  # the user's own kernels hold no reference
        return tuple(sorted(dropped))

    def reclaim(self, dropped: Sequence[int], ranks: int) -> None:
        """Note that this many ranks have reported these allocations, and reuse those that all have."""
        for number in dropped:
            allocation = self._allocations[number]
            allocation.holders -= ranks
            if not allocation.holders:
                del self._allocations[number]
                self.delist(allocation)
                allocation.arena.gaps.give_back(allocation.offset, allocation.reserved)

    def delist(self, allocation: Allocation) -> None:
        """The memory stops being symmetric, and stays reserved until every rank has dropped it."""
        world = self.team.world
        if world.allocations.get(allocation.address) is allocation:
            del world.allocations[allocation.address]
            world.atlas.remove(allocation.address)

    def allocate(self, operation: str, kind: str, shapes: Shapes) -> Steps[tuple[Allocation, Lease]]:
        """Reserve room for an array, growing if need be. Collective, after a handshake and `reclaim`."""
        team = self.team
        distinct = shapes.distinct
        common = min(ragged.shared_prefix(shapes.own, shape, shapes.itemsize) for shape in distinct)
        reserved = -(-max(*map(shapes.nbytes, distinct), 1) // ALIGNMENT) * ALIGNMENT
        while (room := self._take_room(kind, reserved)) is None:
            yield from self._grow(operation, kind, reserved)
        arena, offset = room

        number, dropped = next(self._numbers), self._dropped
        lease = Lease(arena.segment.own, arena.segment.own.address + offset)
        claim = weakref.ref(forks.claim(lease), lambda _: dropped.append(number))
        allocation = Allocation(
            number, team, arena, offset, reserved, shapes, common, team.size, weakref.ref(lease), claim
        )
        self._allocations[number] = team.world.allocations[allocation.address] = allocation
        allocation.publish(common)
        return allocation, lease

    def _take_room(self, kind: str, reserved: int) -> tuple[Arena, int] | None:
        for arena in self.arenas:
            if arena.segment.kind == kind and (offset := arena.gaps.take(reserved)) is not None:
                return arena, offset
        return None

    def _grow(self, operation: str, kind: str, reserved: int) -> Steps[None]:
        """Add an arena. The heap grows by a quarter at least, so that segments, mappings and MPI windows stay few."""
        team, world = self.team, self.team.world
        yield from self.trim(operation, kind)  # its unused segments are too small; other kinds' may serve again
        total = sum(arena.segment.nbytes for arena in self.arenas if arena.segment.kind == kind)
        exact, ample = (
            segments.rounded(world, kind, n) for n in (reserved, max(reserved, total // 4, _SMALLEST_ARENA))
        )
        try:
            segment = yield from segments.make(world, team, operation, kind, ample)
        except OutOfMemoryError as error:
            if not is_agreed(error) or (ample == exact and not any(arena.gaps.is_all_free for arena in self.arenas)):
                raise
            yield from self.trim(operation)
            segment = yield from segments.make(world, team, operation, kind, exact)
        arena = Arena(next(self._numbers), segment, Gaps(segment.nbytes))
        yield from self._open_window(operation, arena)
        self.arenas.append(arena)

    def _open_window(self, operation: str, arena: Arena) -> Steps[None]:
        """Make an MPI window if some peer cannot be mapped. That is collective, so the first put cannot do it."""
        team, world, segment = self.team, self.team.world, arena.segment
        if team.size == 1 or (not team.distant and sharing.is_shareable(team.backend, segment.kind)):
            return
        obstacle = None
        if sharing.is_ipc(team.backend, segment.kind) and not world.topology.mpi_takes_arrays:
            obstacle = f"MPI is not GPU-aware here ({world.topology.mpi_evidence})"
        outcome = yield from windows.make(team, operation, segment.own, segment.nbytes, world.dirty, obstacle)
        if isinstance(outcome, str):
            arena.why_no_window = outcome
        else:
            arena.window = outcome

    def trim(self, operation: str, kind: str | None = None) -> Steps[None]:
        """Return unused segments to the system. Collective, after `reclaim`."""
        unused = [arena for arena in self.arenas if arena.gaps.is_all_free and kind in (None, arena.segment.kind)]
        if unused:
            self.arenas = [arena for arena in self.arenas if arena not in unused]
            for arena in unused:
                _disconnect(arena)
            yield from self.team.barrier(operation)  # importers unmap before the owners free

    def viewed(self) -> list[int]:
        """The arenas of which this rank holds peer views."""
        return [arena.number for arena in self.arenas if arena.views]

    def delist_all(self) -> None:
        for allocation in self._allocations.values():
            self.delist(allocation)

    def disconnect(self, viewed: Iterable[int]) -> None:
        """Collective: the first half of closing. `viewed` is all ranks' answer to `viewed()`."""
        self.delist_all()
        numbers = set(viewed)
        for arena in self.arenas:
            # A host mapping outlives its owner's; imported device memory does not.
            if arena.number in numbers and sharing.is_ipc(self.team.backend, arena.segment.kind):
                kept.append(arena.segment.own)
            _disconnect(arena)

    def release(self) -> None:
        """The second half, once all ranks have disconnected. Memory with live views stays with them."""
        self.arenas.clear()
        self._allocations.clear()
        forks.release_ended()

    def free_windows(self) -> None:
        for arena in self.arenas:
            _free_window(arena)


def _free_window(arena: Arena) -> None:
    if arena.window:
        arena.window.free()
        arena.window = None


def _disconnect(arena: Arena) -> None:
    _free_window(arena)
    arena.segment.forget_peers()
