"""A turn on the host, tile by tile. What broadcasts within a tile is computed ahead, at its own size."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shmem._device.arrays import Array, c_strides, host_view
from shmem.fft._fused import visits
from shmem.fft._fused.graph import Graph, Sink, identity
from shmem.fft._fused.strips import Job, Routine
from shmem.fft._fused.tape import Shape, broadcast_shapes
from shmem.fft._fused.turns import Turn, part_of
from shmem.fft._planning.views import View

_TILE_POINTS = 1 << 16
_OWN, _SCALARS = -1, -2  # areas: the program's own arrays, whose offsets are their addresses, and the call's scalars
_SCALAR_BYTES = 16


@dataclass(slots=True)
class Values:
    """What one call gives to its turns."""

    addresses: dict[int, int]
    """Of the areas."""
    scalars: Array = None
    partial: dict[View, list[Array]] = field(default_factory=lambda: collections.defaultdict(list))
    """For each total, those of the strips so far."""

    def set_scalars(self, scalars: Sequence[np.generic]) -> None:
        self.scalars = np.frombuffer(b"".join(each.tobytes().ljust(_SCALAR_BYTES) for each in scalars), np.uint8)
        self.addresses |= {_OWN: 0, _SCALARS: self.scalars.ctypes.data}

    def array(self, view: View) -> Array:
        return host_view(self.addresses[view.area] + view.offset, view.shape, view.dtype, view.strides, None)


class _Stage(NamedTuple):
    """The nodes of a turn that have one shape."""

    routine: Routine
    job: Job
    shape: Shape


class Pool:
    """What the tiles of one program share, since they run one after another."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._routines: dict[Job, Routine] = {}
        self._stages: dict[object, tuple[list[_Stage], dict[int, Shape]]] = {}
        self._arrays: dict[tuple[int, Shape], Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self._arrays.values(), *self._routines.values()))

    def view(self, node: int, shape: Shape) -> View:
        """Of a scalar, a constant, or a node that one stage leaves to another."""
        operation, dtype, _, attribute = self.graph.nodes[node]
        strides = c_strides(shape, dtype.itemsize)
        if operation == "scalar":
            return View(_SCALARS, attribute * _SCALAR_BYTES, shape, strides, dtype)
        if (node, shape) not in self._arrays:
            is_constant = operation == "constant"
            self._arrays[node, shape] = np.frombuffer(attribute, dtype) if is_constant else np.empty(shape, dtype)
        return View(_OWN, self._arrays[node, shape].ctypes.data, shape, strides, dtype)

    def stages(self, turn: Turn, given: dict[int, Shape], whole: Shape) -> tuple[list[_Stage], dict[int, Shape]]:
        """In their order, and the shapes of all nodes. The last stage has the whole tile, and the turn's results."""
        key = tuple(given.items()), tuple(turn.roots), tuple(turn.totals), whole
        if key not in self._stages:
            self._stages[key] = self._new_stages(turn, dict(given), whole)
        return self._stages[key]

    def _new_stages(self, turn: Turn, shapes: dict[int, Shape], whole: Shape) -> tuple[list[_Stage], dict[int, Shape]]:
        nodes, groups = self.graph.nodes, collections.defaultdict[Shape, list[int]](list)
        for node in self.graph.needed(turn.roots, turn.is_given):
            if node not in shapes:
                shapes[node] = broadcast_shapes((1,) * len(whole), *(shapes[each] for each in nodes[node].operands))
                groups[shapes[node]] += [node] * bool(nodes[node].operands)
        stores = [*turn.outgoing, *(node for _, node in turn.stores)]
        totals = tuple((sink.node, sink.fold or "") for _, sink in turn.totals)
        stages: list[_Stage] = []
        wanted = set(turn.roots)
        for shape in sorted({whole, *groups}, key=math.prod, reverse=True):
            own = groups[shape]
            stores = [node for node in own if node in wanted] if stages else stores
            loads = {each for node in own for each in nodes[node].operands}.union(() if stages else wanted) - set(own)
            singles = frozenset(node for node in loads if math.prod(shapes[node]) == 1 and node not in turn.incoming)
            job = Job(tuple(sorted(loads)), tuple(stores), () if stages else totals, singles)
            if own or not stages:
                if job not in self._routines:
                    self._routines[job] = Routine(self.graph, job)
                stages.append(_Stage(self._routines[job], job, shape))
            wanted |= loads
        return stages[::-1], shapes


def _fields(view: View | None, count: int) -> list[View]:
    if view is None:
        return []
    return [
        View(view.area, view.offset + n * view.strides[0], view.shape[1:], view.strides[1:], view.dtype)
        for n in range(count)
    ]


class _Run(NamedTuple):
    """A routine on one tile."""

    routine: Routine
    shape: Shape
    places: list[tuple[int, int]]
    """The area and the offset of each array."""
    strides: list[int]
    totals: list[tuple[View, Array]]
    """With what the strips' totals begin as."""


def _runs(turn: Turn, source: View | None, result: View | None, pool: Pool) -> Iterator[_Run]:
    read = dict(zip(turn.incoming, _fields(source, len(turn.incoming)), strict=True)) | turn.loads
    written = [*_fields(result, len(turn.outgoing)), *(view for view, _ in turn.stores)]
    for box in visits.boxes(turn.shape, visits.slice_steps(turn.shape, set(), _TILE_POINTS)):
        given = {node: part_of(view, box) for node, view in read.items()}
        stages, shapes = pool.stages(turn, {node: view.shape for node, view in given.items()}, tuple(map(len, box)))
        for stage in stages:
            routine, job, shape = stage
            views = [given.get(node) or pool.view(node, shapes[node]) for node in job.loads]
            if stage is stages[-1]:
                views += (part_of(view, box) for view in written)
            else:
                views += (pool.view(node, shape) for node in job.stores)
            axes = [axis for axis, length in enumerate(shape) if length > 1] or [0]
            strides = [view.strides[axis] * (view.shape[axis] > 1) for view in views for axis in axes]
            count, totals = -(-math.prod(shape) // routine.length), []
            for (view, _), (node, fold) in zip(turn.totals, job.totals, strict=False):
                dtype: np.dtype[Any] = pool.graph.nodes[node].dtype
                totals.append((view, np.broadcast_to(np.array(identity(fold, dtype), dtype), count)))
            places = [(view.area, view.offset) for view in views]
            yield _Run(routine, tuple(shape[axis] for axis in axes), places, strides, totals)


def pointwise(turn: Turn, source: View | None, result: View | None, pool: Pool) -> Callable[[Values], None]:
    """`source` holds the incoming fields, and `result` takes the outgoing ones."""
    runs = list(_runs(turn, source, result, pool))

    def run(call: Values) -> None:
        with np.errstate(all="ignore"):  # as on a GPU. Casts also see what is left beyond the end of a strip
            for routine, shape, places, strides, totals in runs:
                addresses = [call.addresses[area] + offset for area, offset in places]
                for view, first in totals:
                    call.partial[view].append(partial := first.copy())
                    addresses.append(partial.ctypes.data)
                routine.steps.run(shape, addresses, strides)

    return run


def conclude(view: View, sink: Sink, pool: Pool) -> Callable[[Values], None]:
    """Folds the strips' totals into the result."""
    assert sink.fold
    dtype, fold = pool.graph.nodes[sink.node].dtype, getattr(np, sink.fold)
    none, initial = identity(sink.fold, dtype), None if sink.initial is None else pool.view(sink.initial, (1,))

    def run(call: Values) -> None:
        first = np.array([none], dtype) if initial is None else call.array(initial)
        with np.errstate(all="ignore"):
            call.array(view)[...] = fold.reduce(np.concatenate([first, *call.partial[view]], dtype=dtype), dtype=dtype)

    return run
