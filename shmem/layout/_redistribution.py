"""Which boxes go to which peer when an array changes from one way of cutting it into blocks to another."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shmem._device.arrays import c_strides
from shmem._protocol.schedule import Box, Schedule
from shmem.layout._blocks import Block, Decomposition, common, extents

EVERY_INDEX = range(sys.maxsize)


def corner_in(block: Block, box: Block) -> list[int]:
    """The index of a box's first element in the array that holds the block."""
    return [part.start - whole.start for part, whole in zip(box, block, strict=True)]


@dataclass(frozen=True)
class Redistribution:
    """One rank's share of the change. It looks only at the ranks whose blocks meet its own.

    The blocks may travel in chunks: every rank then sends the same stretch of its local `indices` along one `axis`.
    """

    rank: int
    source: Decomposition
    target: Decomposition
    batch: tuple[int, ...] = ()
    """The lengths of further leading axes, which all blocks and boxes get."""

    def _own(self, blocks: Decomposition) -> Block:
        return (*map(range, self.batch), *blocks.block_of(self.rank))

    def _peers(self, mine: Decomposition, theirs: Decomposition) -> list[tuple[int, Block]]:
        leading = tuple(map(range, self.batch))
        return [(peer, leading + block) for peer, block in theirs.overlapping(mine.block_of(self.rank))]

    @functools.cached_property
    def _receivers(self) -> list[tuple[int, Block]]:
        return self._peers(self.source, self.target)

    @functools.cached_property
    def _senders(self) -> list[tuple[int, Block]]:
        return self._peers(self.target, self.source)

    def sends(self, axis: int = -1, indices: range = EVERY_INDEX) -> Iterator[tuple[int, Block, Block, Block]]:
        """Each peer, the box that goes to it, this rank's chunk and the peer's block. A box may be empty."""
        chunk = _chunk(self._own(self.source), axis, indices)
        return ((peer, common(chunk, block), chunk, block) for peer, block in self._receivers)

    def receives(self, axis: int = -1, indices: range = EVERY_INDEX) -> Iterator[tuple[int, Block, Block]]:
        """Each peer, the box that comes from it, and this rank's block. A box may be empty."""
        mine = self._own(self.target)
        return ((peer, common(_chunk(block, axis, indices), mine), mine) for peer, block in self._senders)

    def schedule(self, itemsize: int, dst_strides: Sequence[int], src_strides: Sequence[int]) -> Schedule:
        """The exchange of whole blocks. Peers may store into the destination only if it is in C order."""
        sends, receives = [], []
        for peer, box, mine, theirs in self.sends():
            remote = corner_in(theirs, box), c_strides(extents(theirs), itemsize)
            sends.append(Box.within(peer, extents(box), itemsize, corner_in(mine, box), src_strides, remote))
        for peer, box, mine in self.receives():
            receives.append(Box.within(peer, extents(box), itemsize, corner_in(mine, box), dst_strides))
        shape = extents(self._own(self.target))
        exposed = all(a == b for a, b, n in zip(dst_strides, c_strides(shape, itemsize), shape, strict=True) if n > 1)
        return Schedule(sends, receives, strided=True, exposed=exposed)


def _chunk(block: Block, axis: int, indices: range) -> Block:
    chunk = list(block)
    chunk[axis] = block[axis][indices.start : indices.stop]
    return tuple(chunk)
