"""The pass that native code runs: its arrays and loops as the structs of native/fft/transform.h.

A pass along two axes has a phase for each. They take turns, plane by plane, and the plane between them stays in the cache.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._device.arrays import Array
from shmem._device.backends.host import host_array
from shmem.fft._local.host import routines
from shmem.fft._local.host.routines import Compiled, End
from shmem.fft._planning.passes import Parts, Pass, Where
from shmem.fft._planning.problem import Form, Transform, Wired, real_dtype, result_dtype, transformed
from shmem.fft._planning.routing import Routing
from shmem.fft._planning.views import PEERS, PEER_TABLE, Address, NativeStep, View, aligned, dense

_PLANE = -1  # in place of an area
_CACHE_LINE = 64
_STREAMING_BYTES = 8 << 20  # of a result, from which it would only crowd the cache
_FETCHED_BYTES = 2 << 20
_LEAST_STREAMED_RUN = 256
_RUN_BYTES = 1024  # that the lines of a group should take side by side, for the memory to be fast
_GROUP_BYTES = 2600 << 10  # of tiles, that the second-level cache holds
_LEAST_GROUP_BYTES = 16 << 10
_STAGED_ROWS = 16  # as in phase.cpp
X = dict(fuse=True, fuse_streamed=True, wide_source=True, wide_result=True, fetch_source=True, fetch_result=True)


class Core:
    """What the passes of a plan share on this rank. `PEER_TABLE` begins with the rank `first_peer`."""

    def __init__(self, vector_bytes: int, first_peer: int) -> None:
        self.vector_bytes, self.first_peer = vector_bytes, first_peer
        self._rooms: list[Array] = []

    @property
    def nbytes(self) -> int:
        return sum(room.nbytes for room in self._rooms)

    def room(self, nbytes: int) -> Array:
        """For tiles and planes. What is outgrown stays with its users, so sizes at least double."""
        if (largest := self._rooms[-1].nbytes if self._rooms else 0) < nbytes:
            self._rooms.append(host_array((max(nbytes, 2 * largest),), np.dtype(np.uint8)))
        return self._rooms[-1]


class _Piece(NamedTuple):
    view: View
    base: Address | None = None
    """The word with the address that the view's offset counts from, if it lies in a peer's workspace."""


class _Loop(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """Of each piece of the source, and then of the result."""


class _Side(NamedTuple):
    """The source or the result of a phase."""

    pieces: Sequence[_Piece]
    strides: Sequence[Sequence[int]]
    """For each piece, those of the loops."""
    end: End
    has_rows: bool
    """The lines lie side by side."""
    is_wide: bool
    """All tiles of a group move together, so that the rows are long."""
    is_fetched: bool
    """Into the cache, ahead of its use."""
    is_streamed: bool = False
    """Around the cache."""

    def record(self, axis: int, span: Callable[[Address], Any]) -> tuple[Any, ...]:
        pieces = [
            (span(Address(view.area, view.offset)), base and span(base), view.shape[axis], view.strides[axis], strides)
            for (view, base), strides in zip(self.pieces, self.strides, strict=True)
        ]
        dtype, (slots, legs, steps) = self.pieces[0].view.dtype, self.end
        return pieces, dtype.kind == "c", dtype.char in "fF", slots.ctypes.data, legs.ctypes.data, steps, *self[3:]


class _Phase:
    """The transform along one axis. The axes in `shared` are those that all phases of the pass loop over."""

    def __init__(
        self,
        core: Core,
        real: np.dtype[Any],
        routine: Compiled,
        axis: int,
        scale: float,
        source: Sequence[_Piece],
        result: Sequence[_Piece],
        block_bytes: int,
        shared: Sequence[int] = (),
    ) -> None:
        self._routine, self._axis, self._scale = routine, axis, scale
        views, lanes = [piece.view for piece in (*source, *result)], core.vector_bytes // real.itemsize
        shape = views[0].shape
        loops = {a: _Loop(shape[a], tuple(view.strides[a] for view in views)) for a in range(-len(shape), 0)}
        own = [loop for a, loop in loops.items() if a != axis and a not in shared and loop.length > 1]
        nest = [*(loops[a] for a in shared), *_nest(own or [_Loop(1, (0,) * len(views))], lanes)]
        self._lengths, strides = [loop.length for loop in nest], list(zip(*(loop.strides for loop in nest), strict=True))

        def side(pieces: Sequence[_Piece], strides: Sequence[Sequence[int]], end: End) -> _Side:
            dtype, is_far = pieces[0].view.dtype, pieces[0].view.area != _PLANE
            has_rows = all(each[-1] == dtype.itemsize for each in strides)
            has_runs = has_rows or all(piece.view.strides[axis] == dtype.itemsize for piece in pieces)
            end = end if has_rows and real_dtype(dtype) == real and X["fuse"] else end.plain()
            return _Side(pieces, strides, end, has_rows, has_rows and is_far, has_runs and is_far and (pieces[0].view.area == PEERS or pieces[0].view.end - pieces[0].view.offset >= _FETCHED_BYTES))

        self._source = side(source, strides[: len(source)], routine.source)
        self._result = side(result, strides[len(source) :], routine.result)
        self._tile_bytes = aligned(routine.size * core.vector_bytes)
        tiles = max(_LEAST_GROUP_BYTES // self._tile_bytes, 1)
        for each in self._source, self._result:
            if each.is_wide:
                wanted = _RUN_BYTES // (lanes * each.pieces[0].view.dtype.itemsize)
                tiles = max(tiles, min(wanted, _GROUP_BYTES // self._tile_bytes))
        total = -(-self._lengths[-1] // lanes)
        self._tiles = -(-total // max(round(total / tiles), 1))  # even groups: each fetches the memory of the next

        first, last = views[0], views[-1]
        self._row_bytes = self._tiles * lanes * last.dtype.itemsize
        run = self._row_bytes if self._result.has_rows else last.shape[axis] * last.dtype.itemsize
        if first[:2] == last[:2] and not result[0].base:  # in place
            self._result = self._result._replace(is_fetched=False)
        elif self._result.is_fetched and block_bytes >= _STREAMING_BYTES and run >= _LEAST_STREAMED_RUN:
            self._result = self._result._replace(is_fetched=False, is_streamed=True)
        if not X["fetch_source"]: self._source = self._source._replace(is_fetched=False)
        if not X["fetch_result"]: self._result = self._result._replace(is_fetched=False)
        if not X["wide_source"]: self._source = self._source._replace(is_wide=False)
        if not X["wide_result"] and not self._result.is_streamed: self._result = self._result._replace(is_wide=False)
        if not X["fuse_streamed"] and self._result.is_streamed: self._result = self._result._replace(end=routine.result.plain())

    @property
    def group_bytes(self) -> int:
        return self._tile_bytes * (self._tiles if self._source.is_wide or self._result.is_wide else 1)

    @property
    def staging_bytes(self) -> int:
        if not self._result.is_streamed:
            return 0
        return _STAGED_ROWS * (self._row_bytes + _CACHE_LINE) if self._result.has_rows else 2 * self._tile_bytes

    def record(self, span: Callable[[Address], Any]) -> tuple[Any, ...]:
        sides = (side.record(self._axis, span) for side in (self._source, self._result))
        steps = [(s.kind.value, len(s.slots), s.slots.ctypes.data, s.weights.ctypes.data, *s[3:]) for s in self._routine.steps]
        return *sides, steps, self._lengths, self._tile_bytes, self._tiles, self._scale


def _nest(loops: Sequence[_Loop], lanes: int) -> list[_Loop]:
    """The loops in the order of the memory, joined where they can be. The last is the one to run across the lanes."""
    nest: list[_Loop] = []
    for loop in sorted(loops, key=lambda loop: -min(loop.strides[0], loop.strides[-1])):
        if nest and nest[-1].strides == tuple(stride * loop.length for stride in loop.strides):
            loop = loop._replace(length=loop.length * nest.pop().length)
        nest.append(loop)
    filling = [number for number, loop in enumerate(nest) if 2 * loop.length >= lanes]
    nest.append(nest.pop(filling[-1] if filling else max(range(len(nest)), key=lambda number: nest[number].length)))
    return nest


def _step(core: Core, real: np.dtype[Any], phases: Sequence[_Phase], shared: int, plane_bytes: int) -> NativeStep:
    group_bytes = max(phase.group_bytes for phase in phases)
    room = core.room(plane_bytes + group_bytes + phases[-1].staging_bytes)
    plane = room.ctypes.data

    def make(span: Callable[[Address], Any]) -> _host.steps.Step:
        def placed(address: Address) -> Any:
            return span(Address(PEERS, plane + address.offset) if address.area == _PLANE else address)

        records, tiles = [phase.record(placed) for phase in phases], plane + plane_bytes
        return _host.steps.transform(core.vector_bytes, real.itemsize == 4, records, shared, tiles, tiles + group_bytes)

    return NativeStep(make, (room, phases))


class Conversion(Pass):
    """Between double and single precision."""

    def __init__(self, core: Core, dtype: np.dtype[Any]) -> None:
        self._core, self._dtype = core, dtype

    def result(self, form: Form) -> Form:
        return form._replace(dtype=self._dtype)

    def compile(self, dst: View, src: View, where: Where) -> list[NativeStep]:
        real = np.dtype(np.float64)
        source, result = ([_Piece(v._replace(shape=(*v.shape, 1), strides=(*v.strides, 0)))] for v in (src, dst))
        phase = _Phase(self._core, real, routines.unchanged(dst.dtype), -1, 1.0, source, result, dst.form.nbytes)
        return [_step(self._core, real, [phase], 0, 0)]


class NativePass(Pass):
    """One transform, or two. `dtype` is that of the source in full precision."""

    def __init__(
        self, core: Core, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired, norm: str
    ) -> None:
        self._core, self._transforms, self._dtype, self._wired, self._norm = core, transforms, dtype, wired, norm
        self._loads: Routing | Parts | None = None
        self._stores: Routing | Parts | None = None
        self.axes = tuple(transform.axis for transform in transforms)
        keeps_form = result_dtype(transforms, dtype) == dtype and not any(t.is_partial for t in transforms)
        self.in_place = keeps_form and wired.source == wired.result
        self.load_axis, self.store_axis = self.axes[0], self.axes[-1]

    def result(self, form: Form) -> Form:
        return transformed(form._replace(dtype=self._dtype), self._transforms).stored(self._wired.result)

    def routed(self, loads: Routing | Parts | None = None, stores: Routing | Parts | None = None) -> Pass:
        twin = copy.copy(self)
        twin._loads, twin._stores, twin.in_place = loads or self._loads, stores or self._stores, False
        return twin

    in_parts = routed

    def compile(self, dst: View, src: View, where: Where) -> list[NativeStep]:
        core, real, dtype = self._core, real_dtype(self._dtype), self._dtype
        ends, plane_bytes = [self._pieces(src, self._loads, where), self._pieces(dst, self._stores, where)], 0
        shared: list[int] = []
        if len(self.axes) == 2:
            plane = _plane(self._transforms[0].result(Form(src.shape, dtype)), self.axes)
            ends.insert(1, [_Piece(plane)])
            shared, plane_bytes = [a for a in range(-len(src.shape), 0) if a not in self.axes], aligned(plane.end)
        phases, block_bytes = [], self._stores.block_bytes if isinstance(self._stores, Parts) else dst.form.nbytes
        for transform, source, result in zip(self._transforms, ends, ends[1:], strict=False):
            routine = routines.compiled(transform._replace(axis=-1), dtype, self._norm == "ortho")
            scale, dtype = transform.scale(self._norm), transform.result_dtype(dtype)
            phases.append(_Phase(core, real, routine, transform.axis, scale, source, result, block_bytes, shared))
        return [_step(core, real, phases, len(shared), plane_bytes)]

    def _pieces(self, view: View, routing: Routing | Parts | None, where: Where) -> list[_Piece]:
        if routing is None:
            return [_Piece(view)]
        if isinstance(routing, Parts):
            return list(map(_Piece, routing.views))
        corner = [(part.start or 0) - first for part, first in zip(where, routing.origin, strict=True)]
        pieces = []
        for indices, peer, offset, width in routing.pieces:
            elements = (inner + outer * width for inner, outer in zip(routing.strides, routing.outer, strict=True))
            strides = tuple(count * view.dtype.itemsize for count in elements)
            offset += sum(index * stride for index, stride in zip(corner, strides, strict=True))
            shape = view.form.with_length(routing.axis, len(indices)).shape
            base = Address(PEER_TABLE, 8 * (peer - self._core.first_peer)) if routing.remote else None
            pieces.append(_Piece(View(view.area, offset, shape, strides, view.dtype), base))
        return pieces


def _plane(form: Form, axes: Sequence[int]) -> View:
    """One plane along those axes, which stands for all. Its rows take an odd number of cache lines."""
    outer, inner = sorted(axes)
    row = (math.ceil(form.shape[inner] * form.dtype.itemsize / _CACHE_LINE) | 1) * _CACHE_LINE
    steps = {outer: row, inner: form.dtype.itemsize}
    return dense(_PLANE, 0, form)._replace(strides=tuple(steps.get(a, 0) for a in range(-len(form.shape), 0)))
