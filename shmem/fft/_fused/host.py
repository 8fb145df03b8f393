"""A turn on the host: NumPy's ufuncs on tiles that stay in the cache, with no array allocated."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmem._device.arrays import Array
from shmem._device.backends.host import host_array
from shmem.fft._fused import visits
from shmem.fft._fused.graph import Graph, Sink, identity
from shmem.fft._fused.tape import Shape
from shmem.fft._fused.turns import Turn
from shmem.fft._planning.problem import Form
from shmem.fft._planning.views import View

_TILE_BYTES = 1 << 20  # of all values that are needed at once
_LEAST_ELEMENTS = 4096  # in a tile, below which calling a ufunc takes longer than its work


@dataclass(slots=True)
class Values:
    """What one call gives to its turns."""

    areas: dict[int, tuple[Array, int]]
    """The bytes of each, and the position in them from which offsets count."""
    scalars: Sequence[np.generic]
    partial: dict[View, list[Any]] = field(default_factory=lambda: collections.defaultdict(list))
    """For each total, those of the tiles so far."""

    def array(self, view: View) -> Array:
        memory, start = self.areas[view.area]
        return np.ndarray(view.shape, view.dtype, memory, start + view.offset, view.strides)

    def scalar(self, graph: Graph, number: int) -> Array:
        _, dtype, _, attribute = graph.nodes[number]
        return np.asarray(np.frombuffer(attribute, dtype)[0] if type(attribute) is bytes else self.scalars[attribute])


def _cast(x: Array, out: Array) -> None:
    np.copyto(out, x, "unsafe")


def _where(condition: Array, x: Array, y: Array, out: Array) -> None:
    np.copyto(out, y)
    np.copyto(out, x, where=condition)


def _pair(real: Array, imag: Array, out: Array) -> None:
    out.real, out.imag = real, imag


def _phase(angle: Array, out: Array) -> None:
    np.cos(angle, out.real)
    np.sin(angle, out.imag)


def _scaled(factor: float, x: Array, out: Array) -> None:
    for part in ("real", "imag")[: 1 + (x.dtype.kind == "c")]:
        np.multiply(getattr(x, part), factor, getattr(out, part))


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "cast": _cast,
    "where": _where,
    "pair": _pair,
    "phase": _phase,
    "real": lambda x, out: _cast(x.real, out),
    "imag": lambda x, out: _cast(x.imag, out),
    "maximum": lambda x, y, out: np.maximum(x, y, out=out),
    "minimum": lambda x, y, out: np.minimum(x, y, out=out),
}


class _Routine:
    """The calls for tiles of one shape. They pick their arguments from a list, which begins with the views' tiles."""

    def __init__(self, graph: Graph, turn: Turn, shapes: Sequence[Shape], direct: Sequence[bool], pool: Pool) -> None:
        given, targets = [*turn.incoming, *turn.loads], [*turn.outgoing, *(node for _, node in turn.stores)]
        self.values: list[Any] = [None] * len(shapes)
        self.calls: list[tuple[Callable[..., object], list[int]]] = []
        self.scalars: list[tuple[int, int]] = []
        """Their places, and their nodes."""
        places, shape_of = {node: at for at, node in enumerate(given)}, dict(zip(given, shapes, strict=False))
        homes = {node: at for at, node in enumerate(targets, len(given)) if direct[at - len(given)]}
        order = graph.needed(turn.roots, turn.is_given)
        last_use = {operand: node for node in order if node not in places for operand in graph.nodes[node].operands}
        spare: dict[Form, list[int]] = collections.defaultdict(list)
        taken: collections.Counter[Form] = collections.Counter()

        def new(form: Form) -> int:
            if not spare[form]:
                spare[form].append(len(self.values))
                self.values.append(pool.array(form, taken[form]))
                taken[form] += 1
            return spare[form].pop()

        roots = set(turn.roots)
        for number in order:
            operation, dtype, operands, _ = graph.nodes[number]
            if number in places:  # scaled, or set aside if a store could overwrite it before its own
                scale = turn.scale if number in turn.incoming else 1.0
                if scale != 1 or (number in roots and not all(direct)):
                    source, places[number] = places[number], new(Form(shape_of[number], dtype))
                    self.calls.append(
                        (functools.partial(_scaled, scale) if scale != 1 else _cast, [source, places[number]])
                    )
            elif not operands:
                places[number], shape_of[number] = len(self.values), ()
                self.scalars.append((len(self.values), number))
                self.values.append(None)
            else:
                shape = shape_of[number] = np.broadcast_shapes(*(shape_of[operand] for operand in operands))
                is_home = number in homes and shapes[homes[number]] == shape
                places[number] = homes[number] if is_home else new(Form(shape, dtype))
                function = _FUNCTIONS.get(operation) or getattr(np, operation)
                self.calls.append((function, [places[each] for each in (*operands, number)]))
                for operand in set(operands) - roots:
                    if last_use[operand] == number and self.values[places[operand]] is not None:
                        spare[Form(shape_of[operand], graph.nodes[operand].dtype)].append(places[operand])
        self.totals = [(view, getattr(np, sink.fold or "").reduce, places[sink.node]) for view, sink in turn.totals]
        self.calls += [(_cast, [places[n], at]) for at, n in enumerate(targets, len(given)) if places[n] != at]
        self.nbytes = sum(form.nbytes * count for form, count in taken.items())


class Pool:
    """The tiles of one program. Its routines run one after another, and so share them."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[Form, int], Array] = {}
        self.routines: dict[object, _Routine] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def array(self, form: Form, number: int) -> Array:
        if (form, number) not in self._arrays:
            self._arrays[form, number] = host_array(*form)
        return self._arrays[form, number]


def _fields(view: View | None, count: int) -> list[View]:
    if view is None:
        return []
    return [
        View(view.area, view.offset + n * view.strides[0], view.shape[1:], view.strides[1:], view.dtype)
        for n in range(count)
    ]


def pointwise(
    graph: Graph, turn: Turn, source: View | None, result: View | None, pool: Pool
) -> Callable[[Values], None]:
    """`source` holds the incoming fields, and `result` takes the outgoing ones."""
    read = [*_fields(source, len(turn.incoming)), *turn.loads.values()]
    written = [*_fields(result, len(turn.outgoing)), *(view for view, _ in turn.stores)]
    views, direct = read + written, tuple(view not in read for view in written)
    spans = [tuple(n != 1 for n in view.shape) for view in views]
    kinds = sorted(set(spans))
    kind_of = list(map(kinds.index, spans))

    # Most values live briefly, so that the arrays and a few more are all that a tile holds.
    point_bytes = sum(view.dtype.itemsize for view in views if view.shape == turn.shape) + 64
    steps = visits.slice_steps(turn.shape, set(), max(_TILE_BYTES // point_bytes, _LEAST_ELEMENTS))
    tiles = []
    for box in visits.boxes(turn.shape, steps):
        shape = tuple(map(len, box))
        shapes = tuple(tuple(n if spans else 1 for n, spans in zip(shape, each, strict=True)) for each in spans)
        key = tuple(turn.incoming), tuple(turn.loads), tuple(turn.roots), tuple(turn.totals), shapes, direct
        if key not in pool.routines:
            pool.routines[key] = _Routine(graph, turn, shapes, direct, pool)
        cuts = [slice(indices.start, indices.stop) for indices in box]
        indices = [
            tuple(cut if spans else slice(None) for cut, spans in zip(cuts, kind, strict=True)) for kind in kinds
        ]
        tiles.append((pool.routines[key], shape, indices))

    def run(call: Values) -> None:
        arrays, latest = [call.array(view) for view in views], None
        for routine, shape, indices in tiles:
            if routine is not latest:
                values, latest = routine.values.copy(), routine
                for place, node in routine.scalars:
                    values[place] = call.scalar(graph, node)
            values[: len(arrays)] = [array[indices[kind]] for array, kind in zip(arrays, kind_of, strict=True)]
            for function, places in routine.calls:
                function(*[values[place] for place in places])
            for view, reduce, place in routine.totals:
                call.partial[view].append(reduce(np.broadcast_to(values[place], shape), None, values[place].dtype))

    return run


def conclude(graph: Graph, view: View, sink: Sink, call: Values) -> None:
    """Folds the tiles' totals into the result."""
    assert sink.fold
    dtype = graph.nodes[sink.node].dtype
    first = identity(sink.fold, dtype) if sink.initial is None else call.scalar(graph, sink.initial)
    call.array(view)[...] = getattr(np, sink.fold).reduce(np.array([first, *call.partial[view]], dtype), dtype=dtype)
