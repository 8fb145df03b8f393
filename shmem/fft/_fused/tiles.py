"""The tiles of fused kernels, whose phases may be given the size of their block, and the lines that are split."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from shmem.fft._local.generated import kernels, tiling
from shmem.fft._local.generated.lines import Line, Target
from shmem.fft._local.generated.tiling import MAX_THREADS, Tiling

REGISTERS = 1 << 16  # of an NVIDIA multiprocessor

_USUAL_THREADS = 256
_FEWEST_VALUES = 8  # of a thread
_SECTOR_THREADS = 16  # that a contiguous line needs to read memory well
_LONGEST_NARROW = 4096  # of the strided lines that cannot be split


def usual_values(line: Line, target: Target) -> int:
    """As many as fill 64 registers. AMD's shared memory holds fewer tiles, so each needs more threads."""
    return (256 if target.vendor == "cuda" else 128) // line.itemsize


def choose(line: Line, values: int, shared_bytes: int, *, can_halve: bool, threads: int = 0) -> Tiling | None:
    """The widest tile that is worth having and fits, or None.

    `values` is the most that a thread should hold; it takes more if the tile needs that. `threads` is the size of the
    block, if that is given.
    """
    width = line.width
    while width:
        if found := _threads_of_line(line.length, line.itemsize, values, width, threads):
            most = max((threads or _USUAL_THREADS) // (found[1] * width), 1) * width
            for tile in _layouts(line, *found, range(most, 0, -width), can_halve):
                if tile.shared_bytes(line.itemsize) <= shared_bytes:
                    return tile
        width //= 2
    return None


def plain_tile(line: Line, target: Target, values: int = 0) -> Tiling | None:
    """That of a phase with no pointwise work."""
    return choose(line, values or usual_values(line, target), target.shared_bytes, can_halve=not line.combines)


def _threads_of_line(
    length: int, itemsize: int, values: int, width: int, threads: int
) -> tuple[tuple[int, ...], int] | None:
    """The fewest stages, and then as many threads as fill a usual block, for a tile of so many lines."""

    def merit(choice: tuple[tuple[int, ...], int]) -> tuple[bool, int, int, int]:
        radices, per_line = choice
        reads_sectors = width > 1 or per_line >= min(length // _FEWEST_VALUES, _SECTOR_THREADS)
        excess = max(per_line * width - (threads or _USUAL_THREADS), 0) if width > 1 else 0
        return not reads_sectors, len(radices), excess, -per_line

    fewest = max(_FEWEST_VALUES, tiling.largest_prime(length))
    values = max(values, fewest)
    most = max(values, 20 if itemsize == 8 else 12)
    for counts in range(fewest, values + 1), range(values + 1, most + 1):
        choices = (tiling.stages(length, count) for count in counts)
        if fitting := [choice for choice in choices if choice[1] * width <= (threads or MAX_THREADS)]:
            return min(fitting, key=merit)
    return None


def _layouts(line: Line, radices: tuple[int, ...], threads: int, sizes: range, can_halve: bool) -> Iterator[Tiling]:
    """The ways to lay so many lines out in shared memory, the fastest first."""
    for lines, has_gaps, in_halves in itertools.product(sizes, (True, False), (False, True)[: 1 + can_halve]):
        tile = tiling.laid_out(radices, threads, lines, lines * line.itemsize * line.across, in_halves=in_halves)
        yield tile if has_gaps else tile._replace(gaps=((radices[0], 0),) * len(radices))


def registers(values: int, itemsize: int) -> int:
    """About those of a thread that holds so many values."""
    return values * itemsize * 3 // 8 + 32


def resident_blocks(threads: int, registers: int, shared_bytes: int, available: int) -> int:
    """How many blocks an NVIDIA multiprocessor should hold. That caps their registers."""
    registers, threads = min(-(-registers // 8) * 8, 255), -(-threads // 32) * 32
    return max(min(REGISTERS // (threads * registers), available // max(shared_bytes, 1), 1536 // threads, 8), 1)


def is_wide(line: Line, tile: Tiling | None) -> bool:
    """Whether the tile reads and writes whole cache lines."""
    return tile is not None and tile.lines >= line.width


@functools.lru_cache(maxsize=256)
def passes_of(line: Line, target: Target) -> tuple[Line, ...]:
    """The line itself, or its two halves if it is long and strided. Nothing if fused kernels cannot transform it.

    The halves of an inverse transform are those of the forward one in reverse. So the two beside a turn have the same
    points, and can share a phase.
    """
    forward = line
    if line.transform.inverse:
        forward = Line(line.transform.reversed(), line.result_dtype, line.norm, line.wired.reversed())
    if (choice := kernels.for_axis(forward, target)) is None:
        return ()
    tile, is_short = plain_tile(forward, target), choice.kernel.kind == "one_axis"
    if is_short and is_wide(forward, tile):
        return (line,)
    if line.is_strided and not forward.combines and (split := kernels.for_split(forward, target)):
        halves = line.split(split.kernel.lines[line.transform.inverse].length)
        if all(is_wide(half, plain_tile(half, target)) for half in halves):
            return halves
    return (line,) if tile and line.length <= _LONGEST_NARROW else ()
