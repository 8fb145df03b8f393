"""The geometry of ghost cells: which cells of which rank they mirror."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shmem.errors import UnsupportedError
from shmem.layout._blocks import Block, Decomposition, GridDecomposition, TableDecomposition

_MOST_MIRRORS = 1 << 17  # between two ranks


class Mirror(NamedTuple):
    """A box of one rank's cells, and the ghosts that mirror it. Corners are indices into the padded arrays."""

    peer: int
    extents: tuple[int, ...]
    cells: tuple[int, ...]
    ghosts: tuple[int, ...]


class Mirrors:
    """All that concerns one rank, in an order on which both ends agree. On a grid, the work is per neighbour."""

    def __init__(self, blocks: Decomposition, rank: int, width: Sequence[int], periodic: Sequence[bool]) -> None:
        self._blocks, self.width, self._periodic = blocks, width, periodic
        self.of_cells: list[Mirror] = []
        """This rank's cells, and the peers' ghosts."""
        self.of_ghosts: list[Mirror] = []
        """This rank's ghosts, and the peers' cells."""
        own = blocks.block_of(rank)
        for peer in self._nearby(own) if all(blocks.shape) else ():
            theirs = blocks.block_of(peer)
            self.of_cells += self._between(own, theirs, peer, peer == rank)
            self.of_ghosts += self._between(theirs, own, peer, peer == rank)
        self.neighbours = {mirror.peer for mirror in (*self.of_cells, *self.of_ghosts)} - {rank}
        """Each of them names this rank in turn."""

    def padded_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(len(r) + 2 * w for r, w in zip(self._blocks.block_of(rank), self.width, strict=True))

    def after_wrapping(self, rank: int) -> tuple[list[Mirror], list[Mirror], list[Mirror]]:
        """An update in two steps: the rank's own copies along the periodic axes that are not cut, and then the rest.

        Those are `of_cells` and `of_ghosts` anew. They take in the ghosts of such axes, and so are fewer and longer.
        """
        grid = self._blocks.grid if isinstance(self._blocks, GridDecomposition) else ()
        whole = {axis for axis, parts in enumerate(grid) if parts == 1 and self._periodic[axis]}
        padded = self.padded_shape(rank)

        def shifted(mirror: Mirror) -> set[int]:
            return {axis for axis in range(len(padded)) if mirror.cells[axis] != mirror.ghosts[axis]}

        def widened(mirror: Mirror) -> Mirror:
            axes = enumerate(zip(mirror.extents, mirror.cells, mirror.ghosts, strict=True))
            return Mirror(
                mirror.peer, *zip(*((padded[i], 0, 0) if i in whole else axis for i, axis in axes), strict=True)
            )

        wraps = [mirror for mirror in self.of_cells if mirror.peer == rank and shifted(mirror) <= whole]
        of_cells, of_ghosts = (
            [widened(m) for m in side if not shifted(m) & whole] for side in (self.of_cells, self.of_ghosts)
        )
        return wraps, of_cells, of_ghosts

    def _nearby(self, own: Block) -> Iterable[int]:
        """In order, the ranks within the width of a block. Empty blocks count, since they have ghosts too."""
        blocks = self._blocks
        reaches = [self._reach(axis, indices) for axis, indices in enumerate(own)]
        if isinstance(blocks, GridDecomposition):
            ranks = [0]
            for axis, parts in enumerate(blocks.grid):
                coords = sorted({coord for reach in reaches[axis] for coord in _coords_within(blocks, axis, reach)})
                ranks = [rank * parts + coord for rank in ranks for coord in coords]
            return ranks
        assert isinstance(blocks, TableDecomposition)
        near = np.ones(len(blocks.starts), bool)
        for starts, stops, spans in zip(blocks.starts.T, blocks.stops.T, reaches, strict=True):
            near &= np.any([(starts < reach.stop) & (stops > reach.start) for reach in spans], axis=0)
        return list(np.flatnonzero(near).tolist())

    def _reach(self, axis: int, indices: range) -> list[range]:
        """The widened indices, and their nearest periodic images. One that is further away meets no further block."""
        length, width = self._blocks.shape[axis], self.width[axis]
        shifts = (-length, 0, length) if self._periodic[axis] else (0,)
        return [range(indices.start - width + shift, indices.stop + width + shift) for shift in shifts]

    def _between(self, owner: Block, viewer: Block, peer: int, same_rank: bool) -> list[Mirror]:
        if not all(owner):
            return []
        images = [self._images(axis, *pair) for axis, pair in enumerate(zip(owner, viewer, strict=True))]
        if (count := math.prod(map(len, images))) > _MOST_MIRRORS:
            raise UnsupportedError(
                f"width {tuple(self.width)} wraps around an array of shape {self._blocks.shape} so often that a block "
                f"would be mirrored {count} times, and the limit is {_MOST_MIRRORS}. Use a smaller width"
            )
        mirrors = []
        for shifts in itertools.product(*images) if count else ():
            if same_rank and not any(shifts):
                continue  # the interior itself
            axes = map(_overlap, owner, viewer, self.width, shifts)
            mirrors.append(Mirror(peer, *zip(*axes, strict=True)))
        return mirrors

    def _images(self, axis: int, owner: range, viewer: range) -> range:
        """The shifts, in whole periods, that bring some of the owner's indices into the viewer's padded block."""
        length, width = self._blocks.shape[axis], self.width[axis]
        low, high = viewer.start - width - owner.stop + 1, viewer.stop + width - owner.start
        if not (viewer or width):
            return range(0)
        return range(low + -low % length, high, length) if self._periodic[axis] else range(low <= 0 < high)


def _overlap(owner: range, viewer: range, width: int, shift: int) -> tuple[int, int, int]:
    """Along one axis: its length, and where it begins in the owner's padded array and in the viewer's."""
    start, stop = max(owner.start + shift, viewer.start - width), min(owner.stop + shift, viewer.stop + width)
    return stop - start, start - shift - owner.start + width, start - viewer.start + width


def _coords_within(blocks: GridDecomposition, axis: int, reach: range) -> range:
    coords = range(blocks.grid[axis])
    first = bisect.bisect_right(coords, reach.start, key=lambda coord: blocks.cut(axis, coord).stop)
    return range(first, bisect.bisect_left(coords, reach.stop, key=lambda coord: blocks.cut(axis, coord).start))
