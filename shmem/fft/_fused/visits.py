"""The way of a function's fields through the stages of a plan, and what each stage does when they visit it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._fused import tiles
from shmem.fft._fused.landings import Landing, Piece, Reach
from shmem.fft._fused.tape import Shape
from shmem.fft._fused.turns import Box, Sweep, Turn
from shmem.fft._local.generated.lines import Line, Target, lines_of
from shmem.fft._planning import routing, stages
from shmem.fft._planning.problem import NOT_WIRED, RFFT, Form, Transform, Wired, transformed
from shmem.fft._planning.stages import Stage
from shmem.fft._planning.steps import Recipe
from shmem.fft._planning.views import View, equal_parts
from shmem.layout._blocks import extents

_ROUTED_ELEMENTS = 1 << 32  # in a field's block, up to which a kernel's table of pieces can count

Side = View | list[Piece]
"""Where the fields of a block lie. A view's first axis counts them."""


class Leg(NamedTuple):
    """A stage's transforms in one direction. One with no transforms only converts to or from the wire's precision."""

    transforms: Sequence[Transform]
    before: Form
    """Of all fields, which its first axis counts. It has the precision of the arithmetic, as `after` has."""
    wired: Wired = NOT_WIRED
    """The ends at which the fields are stored in single precision. Only the ends of a visit can be."""

    @property
    def inverse(self) -> bool:
        return any(transform.inverse for transform in self.transforms)

    @property
    def after(self) -> Form:
        return transformed(self.before, self.transforms)


class Visit(NamedTuple):
    """Work that a rank does slice by slice. It takes fields from `source`, and leaves fields in `result`."""

    work: list[Leg | Turn]
    source: Side | None = None
    result: Side | None = None
    is_generated: bool = False
    """Whether generated kernels can do all its transforms."""

    @property
    def whole_axes(self) -> set[int]:
        return {t.axis for leg in self.work if isinstance(leg, Leg) for t in leg.transforms}

    @property
    def shapes(self) -> list[Shape]:
        """Of the batch and the block, at each point of the work."""
        forms = [form for each in self.work if isinstance(each, Leg) for form in (each.before, each.after)]
        return [each.shape for each in self.work if isinstance(each, Turn)] + [form.shape[1:] for form in forms]

    @property
    def extent(self) -> Shape:
        return tuple(map(max, zip(*self.shapes, strict=True)))


class Crossing(NamedTuple):
    """Fields pass from one stage to the next."""

    landing: Landing
    fields: int
    inverse: bool


class Way(NamedTuple):
    """The same on all ranks."""

    stages: Sequence[Stage]
    generated: list[bool]
    landings: list[Landing]

    @property
    def workspace_bytes(self) -> int:
        return self.landings[-1].end if self.landings else 0


def _lines(stage: Stage, norm: str) -> list[Line]:
    return lines_of(stage.transforms, stage.dtype, norm, stage.wired)


def _without_nyquist(path: Sequence[Stage]) -> Sequence[Stage]:
    """A halved last axis that no stage splits need not carry its dropped Nyquist mode. Rows then fill their tiles."""
    first = path[0].transforms[0] if path[0].transforms else None
    is_whole = all(isinstance(stage.cut, tuple) and stage.cut[-1] == 1 for stage in path)
    if not (first and (first.kind, first.axis) == (RFFT, -1) and first.nyquist and is_whole and len(path) > 1):
        return path
    shape, shorter = path[0].before.shape, []
    for stage in path:
        transforms = tuple(t._replace(modes=t.modes - 1) if t == first else t for t in stage.transforms)
        before = stage.before._replace(shape=shape)
        shape = transformed(before, transforms).shape
        after = stage.after._replace(shape=shape)
        shorter.append(dataclasses.replace(stage, transforms=transforms, before=before, after=after))
    return shorter


def way_of(
    path: Sequence[Stage],
    leading: Shape,
    recipe: Recipe,
    norm: str,
    target: Target | None,
    cliques: NDArray[np.int64],
    on_gpu: bool,
) -> Way:
    """`leading` has the most fields of any sweep, and the batch. Without a `target` no kernels are generated."""
    if len(path) == 1 and len(path[0].transforms) == len(path[0].before.shape):
        path = stages.halves(path[0])
    library_axes = recipe.kernels.library_axes if recipe.kernels else ()

    def has_kernel(line: Line) -> bool:
        return bool(target and line.transform.axis not in library_axes and tiles.passes_of(line, target))

    def has_kernels(stage: Stage) -> bool:
        only_converts = any(stage.wired) and not stage.transforms
        return target is not None and not only_converts and all(map(has_kernel, _lines(stage, norm)))

    generated = list(map(has_kernels, path))
    path = _without_nyquist(path) if all(generated) else path
    way = Way(path, generated, [])
    for before, after, is_generated in zip(path, path[1:], generated[1:], strict=False) if leading[0] else ():
        reach: Reach
        if before.cut is after.cut:
            reach, turned = "own" if all(generated) else "none", None
        elif on_gpu:
            reach, turned = _reach_of_kernels(before, after, leading[1:], norm, target if is_generated else None)
        else:
            reach, turned = "direct", None
        reach = "own" if reach == "direct" and recipe.via else reach
        way.landings.append(Landing(before, after, leading, way.workspace_bytes, reach, turned, cliques))
    return way


def _reach_of_kernels(
    before: Stage, after: Stage, batch: Shape, norm: str, target: Target | None
) -> tuple[Reach, tuple[int, int] | None]:
    """With the `turned` axes of the landing. There is a `target` if the stage after it has generated kernels."""
    turned, line = routing.turned_axes(before.cut, after.cut), next(iter(_lines(after, norm)), None)
    if not (target and turned and line) or line.transform.axis != turned[1] or line.is_halved:
        return "none", None
    largest = max(math.prod(stages.largest(stage.cut, before.after).shape) for stage in (before, after))
    if 2 * math.prod(batch) * largest >= _ROUTED_ELEMENTS:  # with room for padding
        return "none", None
    first = tiles.passes_of(line, target)[0]
    is_wide = tiles.is_wide(first, tiles.plain_tile(first, target))
    return "direct" if is_wide else "own", turned  # links are slow for less than a cache line


def itinerary(
    way: Way, rank: int, batch: Shape, sweeps: Sequence[Sweep], turns: Sequence[Turn]
) -> Iterator[Visit | Crossing | None]:
    """All that this rank does, in order. None is a fence, in place of a sweep with no fields."""
    visit = Visit(list(turns[:1]))
    for (inverse, transforms), turn in zip(sweeps, turns[1:], strict=False):
        numbers = range(len(way.stages))[:: -1 if inverse else 1]
        for number, following in itertools.zip_longest(numbers, numbers[1:]) if transforms else ():
            stage = way.stages[number].reversed() if inverse else way.stages[number]
            block = extents(stages.blocks_of(stage.cut, stage.before.shape).block_of(rank))
            if stage.transforms or any(stage.wired):
                visit.work.append(
                    Leg(stage.transforms, Form((len(transforms), *batch, *block), stage.dtype), stage.wired)
                )
            visit = visit._replace(is_generated=way.generated[number])
            if following is not None:
                landing = way.landings[min(number, following)]
                sides = landing.view(rank), landing.other_side(rank)
                yield visit._replace(result=sides[inverse])
                yield Crossing(landing, len(transforms), inverse)
                visit = Visit([], sides[not inverse])
        if not transforms:
            yield from (visit, None)
            visit = Visit([])
        visit.work.append(turn)
    yield visit
    yield from (Visit([turn]) for turn in turns[len(sweeps) + 1 :])


def slice_steps(shape: Shape, whole_axes: set[int], elements: int, row_multiple: int = 1) -> Shape:
    """The shape of slices of about so many elements. What the whole axes leave goes to the innermost others."""
    steps = list(shape)
    room = max(elements // math.prod(shape[axis] for axis in whole_axes), 1)
    for axis in range(-1, -len(shape) - 1, -1):
        if axis not in whole_axes:
            step = len(equal_parts(shape[axis], max(round(shape[axis] / room), 1))[0])
            multiple = row_multiple if axis == -1 else 1
            steps[axis] = min(-(-step // multiple) * multiple, shape[axis])
            room = max(room // steps[axis], 1)
    return tuple(steps)


def boxes(shape: Shape, steps: Shape) -> Iterator[Box]:
    cuts = [[range(at, min(at + step, n)) for at in range(0, n, step)] for n, step in zip(shape, steps, strict=True)]
    return itertools.product(*cuts)
