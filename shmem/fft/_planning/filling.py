"""Fills the zeros of a plan's grids in the way that needs the fewest transposes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from shmem.fft._planning import stages
from shmem.fft._planning.problem import Problem
from shmem.fft._planning.stages import Cut, Grid, Stage
from shmem.layout._blocks import divisors

_MOST_FILLS = 1000  # that are compared. Only many zeros and thousands of ranks have more


def filled(problem: Problem, size: int, first: Cut | None, last: Cut | None) -> tuple[Cut | None, Cut | None]:
    """The cuts of the input and the output without zeros. None, for the default, stays.

    As for the default grid, the kept modes decide, so that plans with the same spectrum get the same layouts.
    """
    plain = problem.unpadded

    def best_input(output: Cut | None) -> Cut:
        if first is None:
            return stages.grids(plain, size)[0]
        return _best(plain, size, first, lambda cut: stages.stages(plain, cut, output))

    if last is None or not _has_zeros(last):
        return first and best_input(last), last
    # One after the other, since all pairs would be too many.
    start = best_input(None)
    output = _best(plain, size, last, lambda cut: stages.stages(plain, start, cut))
    return first and best_input(output), output


def _has_zeros(cut: Cut) -> bool:
    return isinstance(cut, tuple) and 0 in cut


def _best(problem: Problem, size: int, cut: Cut, path_of: Callable[[Grid], Sequence[Stage]]) -> Cut:
    if not isinstance(cut, tuple) or not _has_zeros(cut):
        return cut
    zeros = [axis for axis, parts in enumerate(cut) if not parts]
    untransformed = len(set(zeros) - set(problem.axes))
    ranks, most_axes = size // math.prod(filter(None, cut)), len(zeros)
    costs: dict[Grid, tuple[int, ...]] = {}
    for count in range(len(zeros) + 1):
        for split in itertools.islice(_splits(ranks, zeros, count), _MOST_FILLS - len(costs)):
            grid = tuple(parts or split.get(axis, 1) for axis, parts in enumerate(cut))
            costs[grid] = _cost(path_of(grid), size)
            if not costs[grid][0]:  # once all ranks have work, splitting a further transformed axis only costs
                most_axes = min(most_axes, count + untransformed)
        if count >= min(most_axes, ranks.bit_length() - 1):
            break
    # Among equals the squarest has the fewest peers, and outer axes keep the rows long.
    return min(costs, key=lambda grid: (costs[grid], max(grid), [-parts for parts in grid]))


def _splits(ranks: int, axes: Sequence[int], count: int) -> Iterator[dict[int, int]]:
    """The ways to deal the ranks out to so many of the axes, with two or more for each."""
    if count == 0:
        if ranks == 1:
            yield {}
        return
    choices = divisors(ranks)[1:]
    for position, axis in enumerate(axes):
        for parts in choices if count > 1 else choices[-1:]:
            yield from ({axis: parts, **rest} for rest in _splits(ranks // parts, axes[position + 1 :], count - 1))


def _cost(path: Sequence[Stage], size: int) -> tuple[int, ...]:
    """The most ranks that a stage leaves empty, the number of transposes, and the bytes of the largest block."""
    empty = nbytes = 0
    for stage in path:
        for shape, dtype in stage.before, stage.after:
            if isinstance(stage.cut, tuple):
                longest = (-(-length // parts) for length, parts in zip(shape, stage.cut, strict=True))
                empty = max(empty, size - math.prod(map(min, shape, stage.cut)))
                nbytes = max(nbytes, math.prod(longest) * dtype.itemsize)
    return empty, len(path) - 1, nbytes
