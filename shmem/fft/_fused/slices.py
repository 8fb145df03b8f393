"""A visit slice by slice: the plan's own transforms, with each turn as a step of its own between them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from shmem.fft._fused import visits
from shmem.fft._fused.landings import Piece, within
from shmem.fft._fused.turns import Box, Turn, part_of
from shmem.fft._fused.visits import Leg, Side, Visit
from shmem.fft._planning.passes import Library, Local, chain
from shmem.fft._planning.problem import Form
from shmem.fft._planning.views import OUTPUT, View, aligned, dense
from shmem.layout._blocks import common

ROOM = OUTPUT
"""The area of the temporaries that last for one visit."""

_LEAST_ROW = 16  # elements


class Pointwise(NamedTuple):
    turn: Turn
    source: View | None
    result: View | None


class Copies(NamedTuple):
    """Between a slice and the pieces that it meets."""

    parts: list[tuple[View, Piece]]
    to_pieces: bool


Step = Local | Pointwise | Copies


def room_bytes(step: Step) -> int:
    """How far into `ROOM` it writes."""
    if isinstance(step, Copies):
        views: list[View | None] = [view for view, _ in step.parts]
    else:
        views = [step.dst if isinstance(step, Local) else step.result]
    return max((view.end for view in views if view and view.area == ROOM), default=0)


def steps_of(visit: Visit, library: Library, slice_bytes: int) -> Iterator[Step]:
    """The temporaries lie in `ROOM`. A slice's fields take about `slice_bytes` at their largest."""
    extent, whole = visit.extent, visit.whole_axes
    forms = [form for work in visit.work if isinstance(work, Leg) for form in (work.before, work.after)]
    for side in visit.source, visit.result:
        if isinstance(side, list):
            forms += [Form((piece.view.shape[0], *extent), piece.view.dtype) for piece in side[:1]]
    most = max((form.nbytes for form in forms), default=0)
    steps = visits.slice_steps(extent, whole, math.prod(extent) * slice_bytes // most, _LEAST_ROW) if most else extent
    for box in visits.boxes(extent, steps):
        yield from _slice(visit, library, box, most * math.prod(steps) // math.prod(extent))


def _slice(visit: Visit, library: Library, box: Box, dense_bytes: int) -> Iterator[Step]:
    """The fields go back and forth between the first two rooms. The third is for the library's passes."""
    whole = visit.whole_axes

    def cut(shape: tuple[int, ...]) -> Box:
        return tuple(range(shape[axis]) if axis in whole else box[axis] for axis in range(-len(box), 0))

    size = aligned(dense_bytes)

    def room(form: Form, other: View | None) -> View:
        form = Form((form.shape[0], *map(len, cut(form.shape))), form.dtype)
        return dense(ROOM, size * bool(other and other.area == ROOM and other.offset < size), form)

    def beside(side: Side, form: Form, other: View | None) -> View:
        if isinstance(side, View):
            return part_of(side.part(0, range(form.shape[0])), cut(form.shape))
        return room(form, other)

    def copies(side: Side | None, view: View | None, form: Form, to_pieces: bool) -> Iterator[Copies]:
        if isinstance(side, list) and view:
            mine, parts = cut(form.shape), []
            for piece in side:
                if all(shared := common(mine, piece.box)):
                    there = within(piece.view.part(0, range(form.shape[0])), piece.box, shared)
                    parts.append((within(view, mine, shared), piece._replace(view=there)))
            yield Copies(parts, to_pieces)

    def form_at(position: int, side: Side | None, *, after: bool) -> Form:
        """Of the fields before or after a piece of work, as they are stored."""
        work = visit.work[position]
        if isinstance(work, Leg):
            return work.after.stored(work.wired.result) if after else work.before.stored(work.wired.source)
        if after and position + 1 < len(visit.work):
            return form_at(position + 1, None, after=False)
        assert side is not None
        dtype = side.dtype if isinstance(side, View) else side[0].view.dtype
        return Form((len(work.outgoing if after else work.incoming), *work.shape), dtype)

    fields = None
    if visit.source is not None:
        form = form_at(0, visit.source, after=False)
        fields = beside(visit.source, form, None)
        yield from copies(visit.source, fields, form, False)
    for position, work in enumerate(visit.work):
        is_last, result = position == len(visit.work) - 1, None
        if not is_last:
            result = room(form_at(position, None, after=True), fields)
        elif visit.result is not None:
            form = form_at(position, visit.result, after=True)
            result = beside(visit.result, form, fields)
        if isinstance(work, Turn):
            yield Pointwise(work.part(cut(work.shape)), fields, result)
        else:
            assert fields and result
            passes, where = library.passes(work.transforms, work.before.dtype, work.wired), (slice(None),) * len(box)
            yield from chain(library, passes, result, fields, (), (slice(None), *where), (ROOM, 2 * size), 1 << 62)
        fields = result
    if visit.result is not None:
        yield from copies(visit.result, fields, form, True)
