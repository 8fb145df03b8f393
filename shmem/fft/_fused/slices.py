"""A visit slice by slice: the plan's own transforms, with each turn as a step of its own between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shmem.fft._fused import visits
from shmem.fft._fused.landings import Piece, within
from shmem.fft._fused.turns import Box, Turn, part_of
from shmem.fft._fused.visits import Leg, Side, Visit
from shmem.fft._planning.passes import Library, Local, Parts, chain
from shmem.fft._planning.problem import Form
from shmem.fft._planning.views import OUTPUT, PEERS, WORKSPACE, View, aligned, dense
from shmem.layout._blocks import common

ROOM = OUTPUT
"""The area of the temporaries that last for one visit."""

_LEAST_ROW = 16  # elements


AddressOf = Callable[[int], int]
"""Of a direct rank's workspace."""

Shared = tuple[View, Piece]
"""What a slice and a piece have in common, in each of them."""


class Pointwise(NamedTuple):
    turn: Turn
    source: View | None
    result: View | None


class Copies(NamedTuple):
    """Between a slice and the pieces that it meets."""

    parts: list[Shared]
    to_pieces: bool


Step = Local | Pointwise | Copies


def room_bytes(step: Step) -> int:
    """How far into `ROOM` it writes."""
    if isinstance(step, Copies):
        views: list[View | None] = [view for view, _ in step.parts]
    else:
        views = [step.dst if isinstance(step, Local) else step.result]
    return max((view.end for view in views if view and view.area == ROOM), default=0)


def without_copies(visit: Visit) -> Visit:
    """Leaves out a first or last turn that only copies fields. The leg beside it then reaches the array itself."""
    if visit.source is None and visit.work[1:] and isinstance(turn := visit.work[0], Turn):
        leg = visit.work[1]
        assert isinstance(leg, Leg)
        source = _stacked([turn.loads.get(node) for node in turn.outgoing], leg.before.stored(leg.wired.source))
        if source and not (turn.stores or turn.totals):
            visit = visit._replace(work=visit.work[1:], source=source)
    if visit.result is None and visit.work[1:] and isinstance(turn := visit.work[-1], Turn):
        leg, views = visit.work[-2], {node: view for view, node in turn.stores}
        assert isinstance(leg, Leg)
        result = _stacked([views.get(node) for node in turn.incoming], leg.after.stored(leg.wired.result))
        # A single leg could write fields of its source that it has yet to read.
        is_single = len(visit.work) == 2 and isinstance(visit.source, View) and visit.source.area != WORKSPACE
        if result and len(turn.roots) == len(turn.incoming) and not is_single:
            visit = visit._replace(work=visit.work[:-1], result=result)
    return visit


def _stacked(fields: Sequence[View | None], form: Form) -> View | None:
    """Them as one array, if they are evenly spaced and make that form."""
    if not (fields and fields[0] and fields[-1]):
        return None
    area, offset, shape, strides, dtype = fields[0]
    step = (fields[-1].offset - offset) // max(len(fields) - 1, 1)
    is_even = all(view == fields[0]._replace(offset=offset + n * step) for n, view in enumerate(fields))
    whole = View(area, offset, (len(fields), *shape), (step, *strides), dtype)
    return whole if is_even and whole.form == form else None


def steps_of(visit: Visit, library: Library, slice_bytes: int, address_of: AddressOf) -> Iterator[Step]:
    """The temporaries lie in `ROOM`. A slice's fields take about `slice_bytes` at their largest."""
    extent, whole = visit.extent, visit.whole_axes
    forms = [form for work in visit.work if isinstance(work, Leg) for form in (work.before, work.after)]
    for side in visit.source, visit.result:
        if isinstance(side, list):
            forms += [Form((piece.view.shape[0], *extent), piece.view.dtype) for piece in side[:1]]
    most = max((form.nbytes for form in forms), default=0)
    steps = visits.slice_steps(extent, whole, math.prod(extent) * slice_bytes // most, _LEAST_ROW) if most else extent
    for box in visits.boxes(extent, steps):
        yield from _slice(visit, library, box, most * math.prod(steps) // math.prod(extent), address_of)


def _slice(visit: Visit, library: Library, box: Box, dense_bytes: int, address_of: AddressOf) -> Iterator[Step]:
    """The fields go back and forth between the first two rooms. The third is for the library's passes."""
    whole, size = visit.whole_axes, aligned(dense_bytes)

    def cut(shape: tuple[int, ...]) -> Box:
        return tuple(range(shape[axis]) if axis in whole else box[axis] for axis in range(-len(box), 0))

    def place(side: Side | None, form: Form, other: View | None) -> tuple[View, list[Shared]]:
        """Where the slice lies, in a room that the other view leaves free unless the side is an array."""
        mine, fields = cut(form.shape), range(form.shape[0])
        if isinstance(side, View):
            return part_of(side.part(0, fields), mine), []
        offset = size * bool(other and other.area == ROOM and other.offset < size)
        view, parts = dense(ROOM, offset, Form((len(fields), *map(len, mine)), form.dtype)), []
        for piece in side or ():
            if all(shared := common(mine, piece.box)):
                there = within(piece.view.part(0, fields), piece.box, shared)
                parts.append((within(view, mine, shared), piece._replace(view=there)))
        return view, parts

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

    def parts_along(axis: int | None, view: View, parts: Sequence[Shared], side: Side | None) -> Parts | None:
        """None unless the pieces cut the slice along that axis alone."""
        if axis is None or not parts or any(p.form != view.form.with_length(axis, p.shape[axis]) for p, _ in parts):
            return None
        assert isinstance(side, list)
        pieces = (piece for _, piece in sorted(parts, key=lambda part: part[0].offset))
        views = [p.view._replace(area=PEERS, offset=address_of(p.holder) + p.view.offset) for p in pieces]
        return Parts(views, sum(piece.view.form.nbytes for piece in side))

    fields, loads = None, list[Shared]()
    if visit.source is not None:
        fields, loads = place(visit.source, form_at(0, visit.source, after=False), None)
    for position, work in enumerate(visit.work):
        result, stores = None, list[Shared]()
        side = visit.result if position == len(visit.work) - 1 else None
        if side is not None or position < len(visit.work) - 1:
            result, stores = place(side, form_at(position, side, after=True), fields)
        if isinstance(work, Turn):
            steps: Sequence[Step] = [Pointwise(work.part(cut(work.shape)), fields, result)]
        else:
            assert fields and result
            passes = library.passes(work.transforms, work.before.dtype, work.wired) or [library.copy()]
            parts = parts_along(passes[0].load_axis, fields, loads, visit.source)
            if first := parts and passes[0].in_parts(loads=parts):
                passes[0], loads = first, []
            parts = parts_along(passes[-1].store_axis, result, stores, side)
            if last := parts and passes[-1].in_parts(stores=parts):
                passes[-1], stores = last, []
            steps = chain(
                library, passes, result, fields, (), (slice(None),) * (1 + len(box)), (ROOM, 2 * size), 1 << 62
            )
        if loads:
            yield Copies(loads, to_pieces=False)
        yield from steps
        if stores:
            yield Copies(stores, to_pieces=True)
        fields, loads = result, []
