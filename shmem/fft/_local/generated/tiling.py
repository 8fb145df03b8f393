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
_USUAL_THREADS = 256
_FEWEST_VALUES = 8  # of a thread
_SECTOR_THREADS = 16  # that a contiguous line needs to read memory well
REGISTERS = 1 << 16  # of an NVIDIA multiprocessor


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
        """Of each line in shared memory."""
        length = math.prod(self.radices)
        return length + max(length // every * gap for every, gap in self.gaps) | self.turns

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
def _stages(length: int, values: int) -> tuple[tuple[int, ...], int]:
    """The radices, and the threads of a line, that do least work with at most so many values in a thread."""

    def threads(radices: tuple[int, ...]) -> int:
        return max(math.ceil(length / radix / (values // radix)) for radix in radices)

    def work(radices: tuple[int, ...]) -> tuple[int, int, int]:
        count = threads(radices)
        return len(radices), sum(count * math.ceil(length / radix / count) * radix for radix in radices), radices[0]

    best = min(_factorings(length, values), key=work)
    return best, threads(best)


def choose(
    length: int, itemsize: int, values: int, shared_bytes: int, *, across: bool, can_halve: bool, threads: int = 0
) -> Tiling | None:
    """The widest tile that is worth having and fits, or None.

    `values` is the most that a thread should hold; it takes more if the tile needs that. `across` is for strided lines.
    `threads` is the size of the block, if that is given.
    """
    width = LINE_BYTES // itemsize if across else 1
    while width:
        if found := _threads_of_line(length, itemsize, values, width, threads):
            radices, per_line = found
            lines = max((threads or _USUAL_THREADS) // (per_line * width), 1) * width
            for tiling in _layouts(Tiling(radices, per_line, lines, (), False), width, itemsize, across, can_halve):
                if tiling.shared_bytes(itemsize) <= shared_bytes:
                    return tiling
        width //= 2
    return None


def _threads_of_line(
    length: int, itemsize: int, values: int, width: int, threads: int
) -> tuple[tuple[int, ...], int] | None:
    """The fewest stages, and then as many threads as fill a usual block, for a tile of so many lines."""

    def merit(choice: tuple[tuple[int, ...], int]) -> tuple[bool, int, int, int]:
        radices, per_line = choice
        reads_sectors = width > 1 or per_line >= min(length // _FEWEST_VALUES, _SECTOR_THREADS)
        excess = max(per_line * width - (threads or _USUAL_THREADS), 0) if width > 1 else 0
        return not reads_sectors, len(radices), excess, -per_line

    fewest = max(_FEWEST_VALUES, *(prime for prime in _PRIMES if length % prime == 0))
    values = max(values, fewest)
    most = max(values, 20 if itemsize == 8 else 12)
    for counts in range(fewest, values + 1), range(values + 1, most + 1):
        choices = (_stages(length, count) for count in counts)
        if fitting := [choice for choice in choices if choice[1] * width <= (threads or MAX_THREADS)]:
            return min(fitting, key=merit)
    return None


def _layouts(tiling: Tiling, width: int, itemsize: int, across: bool, can_halve: bool) -> Iterator[Tiling]:
    """The ways to lay it out in shared memory, the fastest first."""
    first = tiling.radices[0]
    for lines in range(tiling.lines, 0, -width):
        for has_gaps, in_halves in itertools.product((True, False), (False, True)[: 1 + can_halve]):
            # The first stage writes with its radix as the stride. A row of 128 bytes uses every bank anyway.
            spans_banks = across and lines * itemsize // (1 + in_halves) >= LINE_BYTES
            gap = first, int(has_gaps and not spans_banks and first % 2 == 0)
            yield tiling._replace(lines=lines, gaps=(gap,) * len(tiling.radices), in_halves=in_halves)


@functools.lru_cache(maxsize=256)
def with_fewest_conflicts(tiling: Tiling, itemsize: int) -> Tiling:
    """For contiguous lines: gaps of its own for each stage, so that threads meet at the fewest banks."""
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


def registers(values: int, itemsize: int) -> int:
    """About those of a thread that holds so many values."""
    return values * itemsize * 3 // 8 + 32


def resident_blocks(threads: int, registers: int, shared_bytes: int, available: int) -> int:
    """How many blocks an NVIDIA multiprocessor should hold. That caps their registers."""
    registers, threads = min(-(-registers // 8) * 8, 255), -(-threads // 32) * 32
    return max(min(REGISTERS // (threads * registers), available // max(shared_bytes, 1), 1536 // threads, 8), 1)
