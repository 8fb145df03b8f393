"""The passes that native code runs.

One along two axes has a phase for each. They take turns, and the plane between them stays in the cache.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem import _host
from shmem._device.arrays import Array
from shmem._device.backends.host import host_array
from shmem.fft._local.host import routines
from shmem.fft._local.host.phases import CACHE_LINE, PLANE, Phase, Piece
from shmem.fft._planning.passes import Parts, Pass, Where
from shmem.fft._planning.problem import Form, Transform, Wired, keeps_form, transformed
from shmem.fft._planning.routing import Routing
from shmem.fft._planning.views import PEER_TABLE, PEERS, Address, NativeStep, View, aligned


class StepMaker:
    """Makes the engine's steps, and holds their memory. `PEER_TABLE` begins with the rank `first_peer`."""

    def __init__(self, vector_bytes: int, first_peer: int) -> None:
        self.vector_bytes, self.first_peer = vector_bytes, first_peer
        self._rooms: list[Array] = []

    @property
    def nbytes(self) -> int:
        return sum(room.nbytes for room in self._rooms)

    def step(self, phases: Sequence[Phase], shared: int = 0, plane_bytes: int = 0) -> NativeStep:
        """The phases have so many loops in common."""
        group_bytes = max(phase.group_bytes for phase in phases)
        room = self._room(plane_bytes + group_bytes + phases[-1].staging_bytes)
        plane, is_single = room.ctypes.data, phases[0].real == np.float32

        def make(span: Callable[[Address], Any]) -> _host.steps.Step:
            def placed(address: Address) -> Any:
                return span(Address(PEERS, plane) if address.area == PLANE else address)  # PEERS is at 0

            records, tiles = [phase.record(placed) for phase in phases], plane + plane_bytes
            return _host.steps.transform(self.vector_bytes, is_single, records, shared, tiles, tiles + group_bytes)

        return NativeStep(make, (room, phases))

    def _room(self, nbytes: int) -> Array:
        """Steps run one after another, so they share it. What is outgrown stays with its users, so sizes double."""
        if (largest := self._rooms[-1].nbytes if self._rooms else 0) < nbytes:
            self._rooms.append(host_array((max(nbytes, 2 * largest),), np.dtype(np.uint8)))
        return self._rooms[-1]


class Conversion(Pass):
    """Between double and single precision."""

    def __init__(self, maker: StepMaker, dtype: np.dtype[Any]) -> None:
        self._maker, self._dtype = maker, dtype

    def result(self, form: Form) -> Form:
        return form._replace(dtype=self._dtype)

    def compile(self, dst: View, src: View, where: Where) -> list[NativeStep]:
        source, result = ([Piece(v._replace(shape=(*v.shape, 1), strides=(*v.strides, 0)))] for v in (src, dst))
        phase = Phase(self._maker.vector_bytes, routines.unchanged(dst.dtype), -1, 1.0, source, result, dst.form.nbytes)
        return [self._maker.step([phase])]


class NativePass(Pass):
    """One transform, or two. `dtype` is that of the source in full precision."""

    def __init__(
        self, maker: StepMaker, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired, norm: str
    ) -> None:
        self._maker, self._transforms, self._dtype, self._wired, self._norm = maker, transforms, dtype, wired, norm
        self._loads: Routing | Parts | None = None
        self._stores: Routing | Parts | None = None
        self.axes = tuple(transform.axis for transform in transforms)
        self.in_place = keeps_form(transforms, wired)
        self.load_axis, self.store_axis = self.axes[0], self.axes[-1]

    def result(self, form: Form) -> Form:
        return transformed(form._replace(dtype=self._dtype), self._transforms).stored(self._wired.result)

    def routed(self, loads: Routing | Parts | None = None, stores: Routing | Parts | None = None) -> Pass:
        twin = copy.copy(self)
        twin._loads, twin._stores, twin.in_place = loads or self._loads, stores or self._stores, False
        return twin

    in_parts = routed

    def compile(self, dst: View, src: View, where: Where) -> list[NativeStep]:
        maker, dtype = self._maker, self._dtype
        ends, plane_bytes = [self._pieces(src, self._loads, where), self._pieces(dst, self._stores, where)], 0
        shared: list[int] = []
        if len(self.axes) == 2:
            plane = _plane(self._transforms[0].result(Form(src.shape, dtype)), self.axes)
            ends.insert(1, [Piece(plane)])
            shared, plane_bytes = [a for a in range(-len(src.shape), 0) if a not in self.axes], aligned(plane.end)
        phases, block_bytes = [], self._stores.block_bytes if isinstance(self._stores, Parts) else dst.form.nbytes
        for transform, source, result in zip(self._transforms, ends, ends[1:], strict=False):
            routine = routines.compiled(transform._replace(axis=-1), dtype, self._norm == "ortho")
            scale, dtype = transform.scale(self._norm), transform.result_dtype(dtype)
            phases.append(
                Phase(maker.vector_bytes, routine, transform.axis, scale, source, result, block_bytes, shared)
            )
        return [maker.step(phases, len(shared), plane_bytes)]

    def _pieces(self, view: View, routing: Routing | Parts | None, where: Where) -> list[Piece]:
        if routing is None:
            return [Piece(view)]
        if isinstance(routing, Parts):
            return list(map(Piece, routing.views))
        corner = [(part.start or 0) - first for part, first in zip(where, routing.origin, strict=True)]
        pieces = []
        for indices, peer, offset, width in routing.pieces:
            elements = (inner + outer * width for inner, outer in zip(routing.strides, routing.outer, strict=True))
            strides = tuple(count * view.dtype.itemsize for count in elements)
            offset += sum(index * stride for index, stride in zip(corner, strides, strict=True))
            shape = view.form.with_length(routing.axis, len(indices)).shape
            base = Address(PEER_TABLE, 8 * (peer - self._maker.first_peer)) if routing.remote else None
            pieces.append(Piece(View(view.area, offset, shape, strides, view.dtype), base))
        return pieces


def _plane(form: Form, axes: Sequence[int]) -> View:
    """One plane along those axes, which stands for all. Its rows take an odd number of cache lines."""
    outer, inner = sorted(axes)
    row = (math.ceil(form.shape[inner] * form.dtype.itemsize / CACHE_LINE) | 1) * CACHE_LINE
    steps = {outer: row, inner: form.dtype.itemsize}
    return View(PLANE, 0, form.shape, tuple(steps.get(a, 0) for a in range(-len(form.shape), 0)), form.dtype)
