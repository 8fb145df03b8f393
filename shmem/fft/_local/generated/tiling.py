"""How a block's threads share a tile of lines: radices, threads, registers and shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LINE_BYTES = 128
"""A cache line, which a tile of strided lines should span."""

_PRIMES = (2, 3, 5, 7, 11, 13)
MAX_THREADS = 1024
_BLOCKS = (64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 1024)  # threads
_FEWEST_VALUES = 4  # of a thread
_LEAST_HALVED_BYTES = 12 << 10  # of a tile in halves: a smaller one has no memory to save


class Tiling(NamedTuple):
    radices: tuple[int, ...]
    threads: int
    """Of each line."""
    lines: int
    gaps: tuple[tuple[int, int], ...]
    """For the results of each stage in shared memory: after how many slots some stay unused, and how many do."""
    in_halves: bool
    """Real and imaginary parts pass through shared memory in turn."""
    turns: bool = False
    """The lines are read across and written along."""

    @property
    def values(self) -> int:
        """The most that a thread holds."""
        length = math.prod(self.radices)
        return max(math.ceil(length / radix / self.threads) * radix for radix in self.radices)

    @property
    def slots(self) -> int:
        """Of each line in shared memory. Their number is odd if it turns, so that lines begin at different banks."""
        length = math.prod(self.radices)
        return (length + max(length // every * gap for every, gap in self.gaps)) | self.turns

    def shared_bytes(self, itemsize: int) -> int:
        return self.lines * self.slots * itemsize // (1 + self.in_halves)


def is_smooth(length: int) -> bool:
    for prime in _PRIMES:
        while length % prime == 0:
            length //= prime
    return length == 1


def _factorings(length: int, largest: int) -> Iterator[tuple[int, ...]]:
    if length <= largest:
        yield (length,)
    for radix in range(min(largest, length - 1), 1, -1):
        if length % radix == 0:
            yield from ((radix, *rest) for rest in _factorings(length // radix, radix))


@functools.cache
def stages(length: int, values: int) -> tuple[tuple[int, ...], int]:
    """The radices, and the threads of a line, that do least work with at most so many values in a thread."""

    def threads(radices: tuple[int, ...]) -> int:
        return max(math.ceil(length / radix / (values // radix)) for radix in radices)

    def work(radices: tuple[int, ...]) -> tuple[int, int, int]:
        count = threads(radices)
        return len(radices), sum(count * math.ceil(length / radix / count) * radix for radix in radices), radices[0]

    best = min(_factorings(length, values), key=work)
    return best, threads(best)


def largest_prime(length: int) -> int:
    return max(prime for prime in _PRIMES if length % prime == 0)


def laid_out(radices: tuple[int, ...], threads: int, lines: int, row_bytes: int, *, in_halves: bool) -> Tiling:
    """With the usual gaps. `row_bytes` are those of one point of all lines, if they lie side by side.

    The first stage writes with its radix as the stride. A row of 128 bytes uses every bank anyway.
    """
    gap = radices[0], int(radices[0] % 2 == 0 and row_bytes // (1 + in_halves) < LINE_BYTES)
    return Tiling(radices, threads, lines, (gap,) * len(radices), in_halves)


@functools.lru_cache(maxsize=1024)
def candidates(length: int, itemsize: int, most_values: int, width: int, turns: bool) -> list[Tiling]:
    """The tiles that are worth a look. Strided lines come in multiples of `width`."""
    fewest, found = max(largest_prime(length), _FEWEST_VALUES), []
    if length * width > MAX_THREADS * max(most_values, fewest):
        return []
    for radices, threads in dict.fromkeys(stages(length, n) for n in range(fewest, max(most_values, fewest) + 1)):
        sizes = dict.fromkeys(max(block // (threads * width), 1) * width for block in _BLOCKS)
        for lines, in_halves in itertools.product(sizes, (False, True)):
            row_bytes = LINE_BYTES if turns else lines * itemsize * (width > 1)
            tile = laid_out(radices, threads, lines, row_bytes, in_halves=in_halves)._replace(turns=turns)
            is_useful = len(radices) > 1 and not turns and tile.shared_bytes(itemsize) >= _LEAST_HALVED_BYTES
            can_turn = len(radices) > 1  # between two stages
            if threads * lines <= MAX_THREADS and (is_useful or not in_halves) and (can_turn or not turns):
                found.append(tile)
    return found


@functools.lru_cache(maxsize=256)
def with_fewest_conflicts(tiling: Tiling, itemsize: int) -> Tiling:
    """For contiguous lines: gaps of its own for each stage, so that threads meet at the fewest banks.

    Lines that share the banks with others keep the gaps that they have.
    """
    if tiling.threads * itemsize < LINE_BYTES:
        return tiling
    length, banks = math.prod(tiling.radices), LINE_BYTES * (1 + tiling.in_halves) // itemsize
    threads = np.arange(-(-tiling.threads // banks) * banks)

    def indices(stage: int, *, written: bool) -> NDArray[np.int64]:
        """A row for each access of as many threads as there are banks, with -1 for those that are idle."""
        radix, span = tiling.radices[stage], math.prod(tiling.radices[:stage])
        count, legs = length // radix, np.arange(radix)[:, None, None]
        butterflies = np.arange(0, count, tiling.threads)[:, None] + threads
        found = (
            butterflies // span * span * radix + butterflies % span + legs * span
            if written
            else butterflies + legs * count
        )
        return np.where((threads < tiling.threads) & (butterflies < count), found, -1).reshape(-1, banks)

    def passes(accesses: NDArray[np.int64], every: int, gap: int) -> int:
        bank = np.where(accesses < 0, -1, (accesses + accesses // every * gap) % banks)
        return int((bank[:, :, None] == np.arange(banks)).sum(axis=1).max(axis=1).sum())

    gaps = []
    for stage in range(len(tiling.radices) - 1):
        accesses = np.concatenate([indices(stage, written=True), indices(stage + 1, written=False)])
        block = math.prod(tiling.radices[: stage + 1])
        choices = [
            (every, gap) for every in (block, math.lcm(block, banks)) for gap in range(min(every // 6 + 1, banks))
        ]
        gaps.append(min(choices, key=lambda choice: (passes(accesses, *choice), choice[1] / choice[0])))
    return tiling._replace(gaps=(*gaps, (1, 0)))  # the last stage writes its results in a row
