"""Cutting a stored array into pieces that are contiguous in the file and small enough to stage."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from shmem._device.arrays import c_strides
from shmem.layout._blocks import Block, Decomposition, TableDecomposition, extents


class StoredBlocks(Decomposition):
    """A layout's blocks on the axes of a file: after the leading axes, and all reversed in Fortran order."""

    def __init__(self, blocks: Decomposition, batch: Sequence[int], fortran_order: bool) -> None:
        self._blocks, self._batch, self._step = blocks, tuple(map(range, batch)), -1 if fortran_order else 1
        self.shape = (*batch, *blocks.shape)[:: self._step]

    def block_of(self, rank: int) -> Block:
        return (*self._batch, *self._blocks.block_of(rank))[:: self._step]

    def overlapping(self, region: Block) -> Iterator[tuple[int, Block]]:
        if all(region):
            for rank, block in self._blocks.overlapping(region[:: self._step][len(self._batch) :]):
                yield rank, (*self._batch, *block)[:: self._step]


def _last_cut_axis(block: Block, shape: Sequence[int]) -> int:
    return max((axis for axis, length in enumerate(shape) if len(block[axis]) < length), default=0)


def run_length(block: Block, shape: Sequence[int]) -> int:
    """How many elements of a block follow each other in the file."""
    return math.prod(extents(block)[_last_cut_axis(block, shape) :]) if all(block) else 0


def first_element(block: Block, shape: Sequence[int]) -> int:
    """The position in the file of a block's first element."""
    return sum(indices.start * stride for indices, stride in zip(block, c_strides(shape, 1), strict=True))


def within(part: Block, block: Block) -> tuple[slice, ...]:
    """The index of a part in the array that holds the block."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, block, strict=True))


class Pieces:
    """A block that is not empty, as contiguous pieces of at most `limit` elements, in the order of the file.

    A piece has one index on each axis before `_axis`, a range on that one, and all indices on the later ones.
    """

    def __init__(self, block: Block, shape: Sequence[int], limit: int) -> None:
        self._block, self._shape, self._axis = block, shape, _last_cut_axis(block, shape)
        while (row := math.prod(shape[self._axis + 1 :])) > limit:
            self._axis += 1
        length = len(block[self._axis])
        cuts = -(-length // (limit // row))
        self._step = -(-length // cuts)
        self._counts = (*extents(block[: self._axis]), -(-length // self._step))
        self.count = math.prod(self._counts)
        self.largest = self._step * row
        """The elements in the largest piece."""

    def __iter__(self) -> Iterator[Block]:
        cut, rest = self._block[self._axis], self._block[self._axis + 1 :]
        for *outer, start in itertools.product(*self._block[: self._axis], cut[:: self._step]):
            yield (*(range(i, i + 1) for i in outer), range(start, min(start + self._step, cut.stop)), *rest)

    def rounds(self, size: int) -> Iterator[TableDecomposition]:
        """Deal the pieces out to `size` ranks, at most one each in a round.

        Each rank gets a stretch of the file, and begins at another place in it. So the pieces of one round are
        spread over all ranks' blocks, where neighbouring pieces would lie in a few.
        """
        share, rest = divmod(self.count, size)
        ranks = np.arange(size + 1)
        bounds = ranks * share - (-ranks * rest // size)
        counts = np.diff(bounds)
        low, high = (np.array(ends) for ends in zip(*((r.start, r.stop) for r in self._block), strict=True))
        cut = slice(self._axis + 1)
        steps = np.array([1] * self._axis + [self._step])
        for number in range(share + bool(rest)):
            busy = number < counts
            pieces = bounds[:-1] + (number + ranks[:-1]) % np.maximum(counts, 1)
            starts, stops = np.tile(low, (size, 1)), np.tile(high, (size, 1))
            starts[:, cut] += np.transpose(np.unravel_index(pieces * busy, self._counts)) * steps
            stops[:, cut] = np.minimum(starts[:, cut] + steps, high[cut])
            stops[~busy] = starts[~busy]
            yield TableDecomposition(self._shape, starts, stops)
