"""Where a view lies in the symmetric heap, and the same elements on another rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from shmem._comm.world import Members
from shmem._device.arrays import Array, Buffer, owner_of
from shmem._device.backends.base import Block
from shmem._heap import ragged, sharing
from shmem._heap.allocator import Allocation, Lease
from shmem._heap.windows import Window
from shmem.errors import UnsupportedError


@dataclass(slots=True)
class SymmetricView:
    """A view of a symmetric array, as seen by the team that makes a call."""

    team: Members
    allocation: Allocation
    buffer: Buffer
    name: str
    offset: int
    """The bytes from the start of the segment to its first element."""
    low: int
    end: int
    """The bytes that it spans, from the start of the allocation."""

    @property
    def on_device(self) -> bool:
        """Whether only a GPU can load and store it."""
        return sharing.is_ipc(self.team.backend, self.allocation.arena.segment.kind)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of this rank's array, in C order."""
        shapes = self.allocation.shapes
        return self.buffer.shape.contiguous and (self.low, self.end) == (0, shapes.nbytes(shapes.own))

    def owner(self, rank: int) -> int:
        """That rank's number in the team that allocated the array."""
        return self.allocation.team.rank_of[self.team.deadlines.members[rank]]

    def check_end(self, rank: int) -> None:
        """Raise if the view passes the end of that rank's array."""
        shapes = self.allocation.shapes
        if self.end <= self.allocation.common:
            return
        theirs = shapes.on(self.owner(rank))
        nbytes = shapes.nbytes(theirs)
        if self.buffer.nbytes and self.end > nbytes:
            both = "" if theirs == shapes.own else f": {self._shapes(rank, theirs)}"
            raise ValueError(
                f"{self.name} ends at byte {self.end} of its allocation, which has {nbytes} bytes on rank {rank}{both}"
            )

    def check_elements(self, rank: int, *, in_c_order: bool = False) -> None:
        """Raise if that rank's shape makes the view mean other elements there.

        With `in_c_order` the caller copies a sequence of elements, so a whole array may stand for a
        whole array of another shape.
        """
        shapes = self.allocation.shapes
        if (carved := self.allocation.carved) and self.buffer.nbytes:
            ours, others = carved(self.allocation.team.rank), carved(self.owner(rank))
            if ours != others:
                raise ValueError(
                    f"{self.name} may mean other elements on rank {rank}: its memory holds arrays of shapes {ours} on "
                    f"rank {self.team.rank} and {others} on rank {rank}. Use an array from a layout's empty()"
                )
        if shapes.by_rank is None:
            return
        own, theirs = shapes.own, shapes.on(self.owner(rank))
        if own == theirs or (in_c_order and self.is_whole and shapes.nbytes(own) == shapes.nbytes(theirs)):
            return
        if not ragged.means_same(self.buffer, self.low, own, theirs, shapes.itemsize):
            raise ValueError(
                f"{self.name} would mean other elements on rank {rank}: {self._shapes(rank, theirs)}. Allocate one "
                "shape on all ranks, or a 1-D ragged array in which you work out the peer's offsets"
            )

    def _shapes(self, rank: int, theirs: tuple[int, ...]) -> str:
        own = self.allocation.shapes.own
        return f"the ragged array has shape {own} on rank {self.team.rank} and {theirs} on rank {rank}"

    def block(self, rank: int) -> Block | None:
        """That rank's segment, if loads and stores reach it."""
        return self.allocation.arena.segment.blocks.get(self.owner(rank))

    def window(self, rank: int, *, captured: bool) -> Window:
        """The MPI window that reaches the view on that rank. Raises if there is none, or a graph is being captured."""
        arena = self.allocation.arena
        if captured:
            raise UnsupportedError(f"rank {rank} is reached through MPI, which cannot be captured in a graph")
        if arena.window is None:
            remedy = ". kind='pinned' needs no GPU-aware MPI" if self.on_device else ""
            raise UnsupportedError(
                f"rank {rank}'s {arena.segment.kind} memory is reached through MPI, but {arena.why_no_window}{remedy}"
            )
        return arena.window

    def in_block(self, block: Block) -> Array:
        """An array of the same offsets in that block."""
        allocation, array, backend = self.allocation, self.buffer.array, self.team.backend
        segment = allocation.arena.segment
        lease = allocation.lease() if block is segment.own else allocation.lend(block)
        kind = "pinned" if self.buffer.on_host and backend.cupy else segment.kind
        return backend.view(kind, block.pointer + self.offset, array.shape, self.buffer.dtype, array.strides, lease)


def find(team: Members, buffer: Buffer, name: str = "a") -> SymmetricView | None:
    """Where the buffer lies, or None if not in a symmetric array of this team or of one that it was split from."""
    low, nbytes = buffer.span()
    # An empty view may point anywhere, even into the next allocation.
    lease = None if nbytes else owner_of(buffer.array)
    start = lease.address if isinstance(lease, Lease) else team.world.atlas.find(buffer.address + low, nbytes)
    allocation: Allocation | None = team.world.allocations.get(start)
    if allocation is None or allocation.team.deadlines.team not in team.lineage:
        return None
    inside = buffer.address - start
    low += inside
    return SymmetricView(team, allocation, buffer, name, allocation.offset + inside, low, low + nbytes)


def declare_carved(team: Members, flat: Array, shapes_on: Callable[[int], object]) -> None:
    """Note that a flat ragged array reaches the user as views whose shapes on a rank are `shapes_on(rank)`.

    One-sided calls on it are then refused between ranks on which those differ. Not collective.
    """
    allocation = locate(team, team.backend.buffer(flat, "flat"), "flat").allocation
    allocation.carved = shapes_on
    allocation.publish(0)
    team.world.atlas.set_carved(allocation.address)


def locate(team: Members, buffer: Buffer, name: str) -> SymmetricView:
    """Like `find`, for an argument that must be symmetric."""
    if buffer.copied:
        raise TypeError(f"{name} must be a view of a symmetric array, but {buffer.copied}")
    view = find(team, buffer, name)
    if view is None:
        raise ValueError(
            f"{name} is not symmetric on this team: it must be a view of an array from empty(), zeros() or full() "
            "of this team or one that it was split from, and not freed"
        )
    return view
