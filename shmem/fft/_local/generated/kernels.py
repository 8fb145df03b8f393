"""The kernel for one or two transforms: its phases and their tiles. Pure arithmetic, so it needs no GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shmem.fft._local.generated import costs, tiling
from shmem.fft._local.generated.costs import Load
from shmem.fft._local.generated.lines import Line, Target
from shmem.fft._local.generated.tiling import LINE_BYTES, Tiling
from shmem.fft._planning.problem import Transform, complex_dtype

Kind = Literal["one_axis", "two_axes", "split"]
"""The templates in kernels.h."""

_MANY_LINES = 1 << 12  # for which one axis is estimated, so that the last tile does not count
_RESIDENT = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16])
_FAST_ENOUGH = 1.4  # times a copy's time, which no split axis beats
_SPLIT_WITHOUT_RING = 1.5  # times its time with one
_MOST_UNEVEN = 64  # the ratio of the lengths of a split axis's two passes
_SLICE_BYTES = 1 << 20  # of a split axis in a ring, about
_LAUNCH_BYTES = 64 << 20  # of a slice that has launches of its own


class Pace(NamedTuple):
    """How the slices of a kernel with several phases pass through its slots."""

    lag: int
    """The slices that each phase is behind the one before it, in a ring. With 0 each has launches of its own."""
    width: int = 1
    """The lines in a slice of a split axis."""


class Kernel(NamedTuple):
    kind: Kind
    lines: tuple[Line, ...]
    tilings: tuple[Tiling, ...]
    vendor: str
    resident: int
    """The blocks that a multiprocessor should hold."""
    pieces: tuple[int, int] = (0, 0)
    """Into how many its source's and its result's lines are cut, if they are routed."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return complex_dtype(self.lines[0].dtype)

    @property
    def threads(self) -> int:
        return max(tile.threads * tile.lines for tile in self.tilings)

    @property
    def shared_bytes(self) -> int:
        return max(16, *(tile.shared_bytes(self.dtype.itemsize) for tile in self.tilings))  # a ring needs a word

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return tuple(dict.fromkeys(line.transform for line in self.lines))

    def tiles(self, width: int) -> list[int]:
        """For each phase of a split axis, those in a slice of so many lines."""
        tiles = [-(-width * line.parts // tile.lines) for line, tile in zip(self.lines, self.tilings, strict=True)]
        return tiles + tiles[1:] * self.lines[1].combines

    def __str__(self) -> str:
        names = (f"{'i' * t.inverse}{t.kind} of {t.length}" for t in self.transforms)
        return f"{' and '.join(names)} in {self.lines[0].dtype}"


class Choice(NamedTuple):
    kernel: Kernel
    time: float
    """As `costs` estimates it, for one line or plane."""
    pace: Pace = Pace(0)


def _tilings(line: Line, target: Target) -> Sequence[Tiling]:
    found = tiling.candidates(line.length, line.itemsize, target.most_values(line.itemsize), line.width, line.turns)
    can_halve = line.half is not None or not (line.combines or line.mappings[0] == "kHalf")
    return [tile for tile in found if can_halve or not tile.in_halves]


def _fastest(kind: Kind, lines: Sequence[Line], counts: Sequence[int], cached: float, target: Target) -> Choice | None:
    """Among all tiles for each phase, which transforms so many lines, and all numbers of resident blocks."""
    choices, phases = [_tilings(line, target) for line in lines], []
    if not all(choices):
        return None
    for axis, (line, count, tilings) in enumerate(zip(lines, counts, choices, strict=True)):
        load = costs.load_of(line, tilings, count, target)
        phases.append(Load(*(member.reshape(-1, *[1] * (len(lines) - axis)) for member in load)))
    (first, last), itemsize = (lines[0], lines[-1]), lines[0].itemsize
    moved = counts[0] / first.parts * first.stored_bytes[0] + counts[-1] / last.parts * last.stored_bytes[1]
    times = costs.time_of(phases, _RESIDENT, moved / itemsize, cached, itemsize, target)
    *numbers, resident = np.unravel_index(times.argmin(), times.shape)
    if math.isinf(times.min()):
        return None
    tilings = tuple(each[number] for each, number in zip(choices, numbers, strict=True))
    kernel = Kernel(kind, tuple(lines), tilings, target.vendor, int(_RESIDENT[resident]))
    return Choice(kernel, float(times.min()))


def with_fewest_conflicts(kernel: Kernel, target: Target) -> Kernel:
    """This takes longer than choosing the kernel, so it is for the one that is to run."""
    tilings = (
        tile if line.across else tiling.with_fewest_conflicts(tile, line.itemsize)
        for line, tile in zip(kernel.lines, kernel.tilings, strict=True)
    )
    better = kernel._replace(tilings=tuple(tilings))
    return better if target.holds(better.threads, better.shared_bytes, better.resident) else kernel


@functools.lru_cache(maxsize=256)
def for_axis(line: Line, target: Target) -> Choice | None:
    """In one pass or in two. Its tiles span whole cache lines. None if the generator has no kernel for that length."""
    if not line.is_supported:
        return None
    whole = _fastest("one_axis", [line], [_MANY_LINES], 0, target)
    whole = whole and whole._replace(time=whole.time / _MANY_LINES)
    if whole and whole.time <= _FAST_ENOUGH * line.whole:
        return whole
    return min(filter(None, (whole, for_split(line, target))), key=lambda choice: choice.time, default=None)


@functools.lru_cache(maxsize=256)
def for_split(line: Line, target: Target) -> Choice | None:
    """The fastest way in two passes."""
    length, step, nbytes = line.whole, line.width, line.whole * line.itemsize
    width = max(_SLICE_BYTES // nbytes // step, 1) * step
    if line.is_strided and step * nbytes <= _SLICE_BYTES:
        width = max(width, 2 * step)  # memory is faster in longer pieces
    firsts = [n for n in range(2, length // 2 + 1) if length % n == 0]
    found = []
    for first in (n for n in firsts if length / _MOST_UNEVEN <= n * n <= length * _MOST_UNEVEN):
        halves = line.split(first)
        if choice := _fastest("split", halves, [width * half.parts for half in halves], width * length, target):
            # The rows of a contiguous line's two passes should begin at cache lines.
            strays = sum(half.parts * half.itemsize % LINE_BYTES > 0 for half in halves) * (not line.is_strided)
            found.append(choice._replace(time=choice.time * (1 + 0.05 * strays)))
    if not found:
        return None
    kernel, time, _ = min(found, key=lambda choice: choice.time)
    time *= len(kernel.tiles(width)) / 2 / width
    lag, slowing = costs.lag_of(kernel.resident, kernel.tiles(width), width * nbytes, target)
    if lag and target.takes_ring(slowing < _SPLIT_WITHOUT_RING):
        return Choice(kernel, time * slowing, Pace(lag, width))
    return Choice(kernel, time * _SPLIT_WITHOUT_RING, Pace(0, max(_LAUNCH_BYTES // nbytes // step, 1) * step))


@functools.lru_cache(maxsize=256)
def for_plane(first: Line, second: Line, target: Target) -> Choice | None:
    """Both of the last two axes in one launch. None if a launch for each is faster."""
    one, two = first.transform, second.transform
    if {one.axis, two.axis} != {-1, -2} or second.dtype.kind != "c" or not target.takes_ring(True):
        return None
    counts = two.compact if two.inverse else two.support, one.support if one.inverse else one.compact
    nbytes, singles = math.prod(counts) * second.itemsize, [for_axis(line, target) for line in (first, second)]
    if not all(singles) or 4 * nbytes > target.cache_bytes:
        return None
    if (choice := _fastest("two_axes", (first, second), counts, math.prod(counts), target)) is None:
        return None
    tiles = [-(-count // tile.lines) for count, tile in zip(counts, choice.kernel.tilings, strict=True)]
    lag, slowing = costs.lag_of(choice.kernel.resident, tiles, nbytes, target)
    apart = sum(single.time * count for single, count in zip(singles, counts, strict=True) if single)
    time = choice.time * slowing
    return Choice(choice.kernel, time, Pace(lag)) if target.takes_ring(time < apart) else None
