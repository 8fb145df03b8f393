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

Selection = tuple[range, ...]
"""The same, with any positive steps."""


def extents(block: Block) -> tuple[int, ...]:
    return tuple(map(len, block))


def common(a: Block, b: Block) -> Block:
    """The intersection of two blocks."""
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def name_block(block: Block) -> str:
    """'[0:4, 2:6]'."""
    return f"[{', '.join(f'{r.start}:{r.stop}' for r in block)}]"


def count_below(indices: range, bound: int) -> int:
    """How many of the rising indices are less than the bound."""
    return len(range(indices.start, min(indices.stop, bound), indices.step))


def tidy(indices: range) -> range:
    """The same rising indices, in the one spelling that equal ranges share."""
    return range(indices[0], indices[-1] + 1, indices.step if len(indices) > 1 else 1) if indices else range(0)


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


def _digest(content: bytes) -> str:
    """A short name, the same in every process."""
    return hashlib.blake2b(content, digest_size=8).hexdigest()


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
            cuts = list(self._cuts_over(axis, indices))
            found = [(rank * self.grid[axis] + coord, (*block, cut)) for rank, block in found for coord, cut in cuts]
        yield from found

    def _cuts_over(self, axis: int, indices: range) -> Iterator[tuple[int, range]]:
        """Each coordinate that holds some of the indices, with its cut."""
        index = indices.start
        while index < indices.stop:
            coord = self._coord(axis, index)
            cut = self.cut(axis, coord)
            yield coord, cut
            index = cut.stop

    def origins(self) -> tuple[tuple[int, range], ...]:
        """For each axis, the length of an evenly cut axis, and the indices of it that this one has."""
        return tuple((length, range(length)) for length in self.shape)

    def select(self, kept: Selection) -> GridDecomposition:
        """The blocks of the array that has only those indices. Each rank keeps its own."""
        origins = []
        for (length, own), indices, parts in zip(self.origins(), kept, self.grid, strict=True):
            left = tidy(own[indices.start : indices.stop : indices.step])
            is_even = parts == 1 or not left or (len(left) * left.step == length and len(left) % parts == 0)
            origins.append((len(left), range(len(left))) if is_even else (length, left))
        if all(length == len(left) for length, left in origins):
            return GridDecomposition(extents(kept), self.grid)
        return SelectedGrid(origins, self.grid)


class SelectedGrid(GridDecomposition):
    """Some indices of an evenly cut grid. The ranks keep their places, but any cut may be short or empty."""

    def __init__(self, origins: Sequence[tuple[int, range]], grid: Sequence[int]) -> None:
        lengths, self._kept = zip(*origins, strict=True)
        super().__init__(extents(self._kept), grid)
        self._even = GridDecomposition(lengths, grid)

    def __str__(self) -> str:
        return f"selection {_digest(repr((self.origins(), self.grid)).encode())}"

    def origins(self) -> tuple[tuple[int, range], ...]:
        return tuple(zip(self._even.shape, self._kept, strict=True))

    def cut(self, axis: int, coord: int) -> range:
        kept, cut = self._kept[axis], self._even.cut(axis, coord)
        return range(count_below(kept, cut.start), count_below(kept, cut.stop))

    def _coord(self, axis: int, index: int) -> int:
        return self._even._coord(axis, self._kept[axis][index])

    def as_table(self) -> TableDecomposition:
        """The same blocks, at a cost in proportion to the number of ranks."""
        coords = np.array(np.unravel_index(np.arange(math.prod(self.grid)), self.grid))
        starts, stops = np.empty((2, *coords.T.shape), np.int64)
        for axis, parts in enumerate(self.grid):
            edges = np.array([0, *(self.cut(axis, coord).stop for coord in range(parts))])
            starts[:, axis], stops[:, axis] = edges[coords[axis]], edges[coords[axis] + 1]
        return TableDecomposition(self.shape, starts, stops)


class TableDecomposition(Decomposition):
    """Any blocks. `starts` and `stops` have a row for each rank, and a column for each axis."""

    def __init__(self, shape: Sequence[int], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        self.shape, self.starts, self.stops = tuple(shape), starts, stops

    def __str__(self) -> str:
        return self._label

    @functools.cached_property
    def _label(self) -> str:
        return f"slices {_digest(np.stack([self.starts, self.stops]).astype('<i8').tobytes())}"

    def block_of(self, rank: int) -> Block:
        return tuple(map(range, self.starts[rank].tolist(), self.stops[rank].tolist()))

    def overlapping(self, region: Block) -> Iterator[tuple[int, Block]]:
        low, high = np.maximum(self.starts, [r.start for r in region]), np.minimum(self.stops, [r.stop for r in region])
        return ((rank, self.block_of(rank)) for rank in np.flatnonzero((low < high).all(axis=1)).tolist())

    def select(self, kept: Selection) -> TableDecomposition:
        """The blocks of the array that has only those indices. Each rank keeps its own."""
        first, step = np.array([(r.start, r.step) for r in map(tidy, kept)], np.int64).T
        starts, stops = (np.clip(-((first - ends) // step), 0, extents(kept)) for ends in (self.starts, self.stops))
        return TableDecomposition(extents(kept), starts, stops)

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
