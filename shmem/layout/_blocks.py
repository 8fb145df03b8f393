"""The geometry of an array that is cut into one block per rank."""

from __future__ import annotations

import abc
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Block = tuple[range, ...]
"""Indices of the global array, by axis."""


def extents(block: Block) -> tuple[int, ...]:
    return tuple(map(len, block))


def common(a: Block, b: Block) -> Block:
    """The intersection of two blocks."""
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def name_block(block: Block) -> str:
    """'[0:4, 2:6]'."""
    return f"[{', '.join(f'{r.start}:{r.stop}' for r in block)}]"


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


@functools.lru_cache(maxsize=64)
def balanced_factors(number: int, count: int) -> tuple[int, ...]:
    """The `count` factors of a number that lie closest together, largest first, as `MPI_Dims_create` specifies.

    MPI libraries differ in what they return, and a layout must be the same on all of them.
    """
    candidates = divisors(number)

    def factorings(rest: int, slots: int, largest: int) -> Iterator[tuple[int, ...]]:
        if rest == 1:
            yield (1,) * slots
            return
        for factor in candidates:
            if factor <= largest and rest % factor == 0 and factor**slots >= rest:
                yield from ((factor, *tail) for tail in factorings(rest // factor, slots - 1, factor))

    return min(factorings(number, count, number), key=lambda factors: (factors[0] - factors[-1], -factors[-1], factors))


class Decomposition(abc.ABC):
    """Which rank holds which block."""

    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        """How a layout of these blocks prints. It is short, and the same in every process exactly if they are equal."""
        return f"Layout(shape={self.shape}, {str(self).replace(' ', '=', 1)})"

    @abc.abstractmethod
    def block_of(self, rank: int) -> Block:
        """The block of that rank, which may be empty."""

    @abc.abstractmethod
    def overlapping(self, region: Block) -> Iterator[tuple[int, Block]]:
        """Each rank that holds part of the region, in order, with its whole block."""


class GridDecomposition(Decomposition):
    """Ranks are numbered through the grid in C order, and remainders go to the lowest.

    Nothing here takes time or memory in proportion to the number of ranks.
    """

    def __init__(self, shape: Sequence[int], grid: Sequence[int]) -> None:
        self.shape, self.grid = tuple(shape), tuple(grid)

    def __str__(self) -> str:
        return f"grid {self.grid}"

    def coords_of(self, rank: int) -> tuple[int, ...]:
        coords = []
        for parts in reversed(self.grid):
            rank, coord = divmod(rank, parts)
            coords.append(coord)
        return tuple(reversed(coords))

    def cut(self, axis: int, coord: int) -> range:
        """The indices along that axis of the ranks with that coordinate."""
        share, rest = divmod(self.shape[axis], self.grid[axis])
        return range(coord * share + min(coord, rest), (coord + 1) * share + min(coord + 1, rest))

    def _coord(self, axis: int, index: int) -> int:
        share, rest = divmod(self.shape[axis], self.grid[axis])
        return index // (share + 1) if index < rest * (share + 1) else (index - rest) // share

    def block_of(self, rank: int) -> Block:
        return tuple(itertools.starmap(self.cut, enumerate(self.coords_of(rank))))

    def overlapping(self, region: Block) -> Iterator[tuple[int, Block]]:
        region = common(region, tuple(map(range, self.shape)))
        if not all(region):
            return
        found: list[tuple[int, Block]] = [(0, ())]
        for axis, indices in enumerate(region):
            coords = range(self._coord(axis, indices[0]), self._coord(axis, indices[-1]) + 1)
            cuts = [(coord, self.cut(axis, coord)) for coord in coords]
            found = [(rank * self.grid[axis] + coord, (*block, cut)) for rank, block in found for coord, cut in cuts]
        yield from found


class TableDecomposition(Decomposition):
    """Any blocks. `starts` and `stops` have a row for each rank, and a column for each axis."""

    def __init__(self, shape: Sequence[int], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        self.shape, self.starts, self.stops = tuple(shape), starts, stops

    def __str__(self) -> str:
        return f"slices {self._digest}"

    @functools.cached_property
    def _digest(self) -> str:
        """A short name for the table, the same in every process."""
        return hashlib.blake2b(np.stack([self.starts, self.stops]).astype("<i8").tobytes(), digest_size=8).hexdigest()

    def block_of(self, rank: int) -> Block:
        return tuple(map(range, self.starts[rank].tolist(), self.stops[rank].tolist()))

    def overlapping(self, region: Block) -> Iterator[tuple[int, Block]]:
        low, high = np.maximum(self.starts, [r.start for r in region]), np.minimum(self.stops, [r.stop for r in region])
        return ((rank, self.block_of(rank)) for rank in np.flatnonzero((low < high).all(axis=1)).tolist())

    def find_hole(self) -> tuple[int, ...] | None:
        """A cell that no rank holds, if there is one. The blocks must not overlap.

        A region has a hole exactly if the blocks' parts in it add up to less than its volume, so bisection finds one.
        """

        def has_hole(low: list[int], high: list[int]) -> bool:
            parts = np.maximum(np.minimum(self.stops, high) - np.maximum(self.starts, low), 0)
            return int(parts.prod(axis=1).sum()) < math.prod(b - a for a, b in zip(low, high, strict=True))

        low, high = [0] * len(self.shape), list(self.shape)
        if not has_hole(low, high):
            return None
        for axis in range(len(self.shape)):
            while (stop := high[axis]) - low[axis] > 1:
                high[axis] = (low[axis] + stop) // 2
                if not has_hole(low, high):
                    low[axis], high[axis] = high[axis], stop
        return tuple(low)
