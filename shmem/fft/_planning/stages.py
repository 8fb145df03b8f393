"""Which axes are transformed on which blocks. Pure arithmetic, the same for every backend and route."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmem.fft._planning.problem import FFT, NOT_WIRED, RFFT, Form, Problem, Transform, Wired, transformed
from shmem.layout._blocks import Decomposition, GridDecomposition, TableDecomposition, common, divisors, extents

Grid = tuple[int, ...]
Cut = Grid | TableDecomposition
"""How an array is divided among the ranks."""


@dataclass(frozen=True)
class Stage:
    """Local transforms on one cut. A transpose leads to the next stage. Only the first and the last may have none."""

    cut: Cut
    transforms: tuple[Transform, ...]
    before: Form
    after: Form
    """Both have the dtype that they are stored in."""
    wired: Wired = NOT_WIRED

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of its source, in the precision that it computes in."""
        return np.promote_types(self.before.dtype, np.float64) if self.wired.source else self.before.dtype

    def reversed(self) -> Stage:
        transforms = tuple(t.reversed() for t in reversed(self.transforms))
        return Stage(self.cut, transforms, self.after, self.before, self.wired.reversed())

    def describe(self) -> str:
        ndim = len(self.before.shape)
        return ", ".join(f"{'i' if t.inverse else ''}{t.kind} on axis {t.axis + ndim}" for t in self.transforms)


def blocks_of(cut: Cut, shape: Sequence[int]) -> Decomposition:
    """The cut applied to a shape, which may differ from a table's own only along axes that the table leaves whole."""
    if isinstance(cut, tuple):
        return GridDecomposition(shape, cut)
    if cut.shape == tuple(shape):
        return cut
    stops = np.where(cut.stops - cut.starts == cut.shape, shape, np.minimum(cut.stops, shape))
    return TableDecomposition(shape, np.minimum(cut.starts, shape), stops)


def largest(cut: Cut, form: Form) -> Form:
    """The largest block."""
    shapes = _block_shapes(cut, form.shape)
    return Form(tuple(shapes[shapes.prod(axis=1).argmax()].tolist()), form.dtype)


def smallest(cut: Cut, form: Form) -> Form:
    """The smallest block."""
    shapes = _block_shapes(cut, form.shape)
    return Form(tuple(shapes[shapes.prod(axis=1).argmin()].tolist()), form.dtype)


def longest(cut: Cut, shape: Sequence[int]) -> tuple[int, ...]:
    """For each axis, the greatest length of any block."""
    return tuple(_block_shapes(cut, shape).max(axis=0).tolist())


def _block_shapes(cut: Cut, shape: Sequence[int]) -> NDArray[np.int64]:
    """A row for each rank. Of a grid only the first and the last, whose blocks are the largest and the smallest."""
    blocks = blocks_of(cut, shape)
    if isinstance(blocks, TableDecomposition):
        return blocks.stops - blocks.starts
    return np.array([extents(blocks.block_of(rank)) for rank in (0, ranks_of(cut) - 1)], np.int64)


def ranks_of(cut: Cut) -> int:
    return math.prod(cut) if isinstance(cut, tuple) else len(cut.starts)


def name_cut(cut: Cut) -> str:
    return f"grid {cut}" if isinstance(cut, tuple) else str(cut)


def _whole_axes(cut: Cut) -> set[int]:
    if isinstance(cut, tuple):
        return {axis for axis, parts in enumerate(cut) if parts == 1}
    lengths = cut.stops - cut.starts
    return set(np.flatnonzero((lengths[lengths.all(axis=1)] == cut.shape).all(axis=0)).tolist())


def _grid(ndim: int, parts: dict[int, int]) -> Grid:
    return tuple(parts.get(axis, 1) for axis in range(ndim))


def _spread(shape: Sequence[int], axes: Sequence[int], size: int) -> list[Grid]:
    """Grids over the first two of these axes, the best first: slabs while the ranks fit the first, then pencils."""
    slab = _grid(len(shape), {axes[0]: size})
    if len(axes) < 2:
        return [slab]

    def cost(p: int) -> tuple[int, int, int]:
        q = size // p
        return math.ceil(shape[axes[0]] / p) * math.ceil(shape[axes[1]] / q), abs(p - q), q

    pencils = [_grid(len(shape), {axes[0]: p, axes[1]: size // p}) for p in sorted(divisors(size), key=cost)]
    return list(dict.fromkeys([slab, *pencils] if size <= shape[axes[0]] else pencils))


def grids(problem: Problem, size: int) -> list[Grid]:
    """The input grids that split only transformed axes, the default first.

    The kept modes decide, so that plans with the same spectrum have the same output layout, whatever their padding.
    """
    free = sorted(axis for axis in problem.axes if axis != problem.halved) or list(problem.axes)
    return _spread(problem.unpadded.shape, free if len(problem.axes) >= 3 else free[:1], size)


def keeps_whole(problem: Problem, cut: Cut, usual: Cut, output: Cut | None) -> bool:
    """Whether the input and the output of `cut` have every axis whole that those of `usual` have."""
    path, usual_path = stages(problem, cut, output), stages(problem, usual, output)
    return all(_whole_axes(usual_path[end].cut) <= _whole_axes(path[end].cut) for end in (0, -1))


def thrifty_grids(problem: Problem, size: int, output: Cut | None) -> list[Grid]:
    """The input grids that move fewer bytes than the default by splitting an untransformed axis, the best first."""
    found = []
    for axis, length in enumerate(problem.shape):
        if axis not in problem.axes:
            parts = max(p for p in divisors(size) if math.ceil(length / p) * p <= 1.25 * length)
            rest = grids(problem, size // parts)[0]
            found.append((*rest[:axis], parts, *rest[axis + 1 :]))
    moved = {grid: bytes_moved(stages(problem, grid, output)) for grid in (grids(problem, size)[0], *found)}
    default = next(iter(moved.values()))
    return sorted((grid for grid in moved if moved[grid] < default), key=moved.__getitem__)


def bytes_moved(path: Sequence[Stage]) -> int:
    """What the first rank sends to others in all transposes."""
    total = 0
    for stage, following in itertools.pairwise(path):
        old, new = (blocks_of(cut, stage.after.shape).block_of(0) for cut in (stage.cut, following.cut))
        total += (math.prod(extents(old)) - math.prod(extents(common(old, new)))) * stage.after.dtype.itemsize
    return total


def stages(problem: Problem, cut: Cut, output: Cut | None = None) -> list[Stage]:
    """Forward: transform the axes that are whole, hand one split axis's ranks to another axis, and repeat.

    Unless `output` is given, an untransformed axis that is whole in the input is whole in the output.
    """
    halved, form, left = problem.halved, problem.field, sorted(problem.axes)
    untouched = _whole_axes(cut) - set(problem.axes)
    path: list[Stage] = []
    while True:
        whole = _whole_axes(cut)
        # The halved axis comes before all other Fourier axes, while the data is real.
        axes = [axis for axis in left if axis in whole] if halved in whole or halved not in left else []
        transforms = _in_order([problem.transforms[axis] for axis in axes])
        path.append(Stage(cut, transforms, form, transformed(form, transforms)))
        form, left = path[-1].after, [axis for axis in left if axis not in axes]
        if not left:
            break
        cut = output if output is not None and _whole_axes(output) >= set(left) else _next_grid(problem, cut, left)
    if ranks_of(cut) == 1:
        return halves(path[0]) if _needs_room(path[0]) else path
    if output is None and not untouched <= _whole_axes(cut):  # a single transformed axis has lent its ranks
        output = path[0].cut if isinstance(path[0].cut, tuple) else grids(problem, ranks_of(cut))[0]
    if output is not None and name_cut(_fitted(cut, form)) != name_cut(output):
        path.append(Stage(output, (), form, form))
    return _on_the_wire(path) if problem.is_wired else path


def _on_the_wire(path: Sequence[Stage]) -> list[Stage]:
    """The same stages, with single precision on both sides of each transpose."""
    found = []
    for number, stage in enumerate(path):
        wired = Wired(number > 0, number < len(path) - 1)
        before, after = stage.before.stored(wired.source), stage.after.stored(wired.result)
        found.append(replace(stage, before=before, after=after, wired=wired))
    return found


def _fitted(cut: Cut, form: Form) -> Cut:
    blocks = blocks_of(cut, form.shape)
    return blocks if isinstance(blocks, TableDecomposition) else cut


def _in_order(transforms: Sequence[Transform]) -> tuple[Transform, ...]:
    """The halved axis, then the others from the innermost out.

    Cosine and sine axes go before a halved axis that is not the last: on a GPU their reordering can then put that axis
    where the FFT library wants it.
    """
    strided = any(t.kind is RFFT and t.axis != -1 for t in transforms)
    return tuple(sorted(transforms, key=lambda t: (t.is_fourier or not strided, t.kind is not RFFT, -t.axis)))


def _needs_room(stage: Stage) -> bool:
    """Whether it needs temporaries, and has no untransformed axis along which to keep them small."""
    plain = all(t.kind is FFT and not t.is_partial for t in stage.transforms)
    return len(stage.transforms) == len(stage.before.shape) and not plain


def halves(stage: Stage) -> list[Stage]:
    """A stage along all axes as two. Each has an axis left to be sliced along, so its temporaries are small."""
    *first, last = stage.transforms
    middle = transformed(stage.before, first)
    return [Stage(stage.cut, tuple(first), stage.before, middle), Stage(stage.cut, (last,), middle, stage.after)]


def _next_grid(problem: Problem, cut: Cut, left: Sequence[int]) -> Grid:
    """A grid in which one more of the axes that are left to transform is whole."""
    plain = problem.unpadded
    done = [axis for axis in problem.axes if axis not in left]
    shape = plain.spectrum.shape if done else plain.shape
    if not isinstance(cut, tuple) and len(problem.axes) == 1:
        cut = grids(problem, ranks_of(cut))[0]
    if not isinstance(cut, tuple):
        return _spread(shape, sorted(done), ranks_of(cut))[0] if done else grids(problem, ranks_of(cut))[0]

    freed = problem.halved if problem.halved is not None and problem.halved in left else left[-1]
    takers = done or [axis for axis in left if axis != freed] or [a for a in range(len(cut)) if a != freed]

    def merit(axis: int) -> tuple[float, bool, int, int]:
        """Leaves no rank empty; then keeps the exchange within a row of the grid, or saves transposing back."""
        is_cheap = cut[axis] == 1 if axis in problem.axes else cut[axis] > 1
        return min(shape[axis] / (cut[axis] * cut[freed]), 1), is_cheap, -abs(axis - freed), -axis

    taker = max(takers, key=merit)
    return _grid(len(cut), dict(enumerate(cut)) | {freed: 1, taker: cut[taker] * cut[freed]})


def backward(path: Sequence[Stage]) -> list[Stage]:
    return [stage.reversed() for stage in reversed(path)]
