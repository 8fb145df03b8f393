"""The programs of a halo, and the neighbourhood that all halos of a team share."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import _host
from shmem._device import kernels
from shmem._device.arrays import Buffer, c_strides
from shmem._engine.call import Call
from shmem._engine.program import DST, Program, Word
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Reduction, Schedule
from shmem._protocol.signature import Op, Signature, dtype_code, fingerprint
from shmem._routes.base import Context, Span
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.halo._geometry import Mirror, Mirrors

_ARRAY = Span(DST)

_halos: weakref.WeakKeyDictionary[TeamState, list[tuple[weakref.ref[Ghosts], set[int]]]] = weakref.WeakKeyDictionary()
"""For each team, in the order of their making: the halos that some rank may have open, with their neighbours."""


class Ghosts:
    """The geometry of an open halo, from which its programs are built."""

    def __init__(self, state: TeamState, mirrors: Mirrors, dtype: np.dtype[Any], name: str) -> None:
        self._state, self._mirrors, self._dtype, self._name = state, mirrors, dtype, name
        self._shape = mirrors.padded_shape(state.rank)
        self.owner = state.new_owner(self)

    def join_neighbourhood(self, operation: str) -> Steps[None]:
        """Collective: makes the team's neighbourhood that of all its halos, so that ranks in different ones meet."""
        state = self._state
        halos = [*_halos.get(state, ()), (weakref.ref(self), self._mirrors.neighbours)]
        # A halo connects the team if every rank but the first has a neighbour below it.
        is_apart = [state.rank > 0 and min(neighbours, default=state.rank) >= state.rank for _, neighbours in halos]
        found = yield from state.maximum(operation, [*(ghosts() is not None for ghosts, _ in halos), *is_apart])
        _halos[state] = list(itertools.compress(halos, found))
        state.set_neighbours([rank for _, neighbours in _halos[state] for rank in neighbours])
        state.connected = not all(itertools.compress(found[len(halos) :], found))

    def program(self, call: Call, op: Op, batch: tuple[int, ...], strides: tuple[int, ...]) -> Program:
        """For an array of these leading axes and strides, which is the call's destination."""

        def build() -> Program:
            if call.captured:
                raise UnsupportedError("graph capture needs one earlier call with such an array, outside the capture")
            signature = Signature(op, dtype_code(self._dtype), math.prod(batch), fingerprint(self._name, batch))
            detail = f"{f'a batch of {batch}' if batch else 'one array'} to {self._name}"
            program = Program(self._state, signature, detail)
            (self._add_update if op == Op.UPDATE else self._add_accumulate)(program, batch, strides)
            return program

        return call.compiled((int(op), batch, strides), build, self.owner)

    def _add_update(self, program: Program, batch: tuple[int, ...], strides: tuple[int, ...]) -> None:
        mirrors, itemsize = self._mirrors, self._dtype.itemsize
        of_cells, of_ghosts = mirrors.of_cells, mirrors.of_ghosts
        if self._state.distant and not self._state.backend.cupy:  # MPI can then send a face from where it lies
            wraps, of_cells, of_ghosts = mirrors.after_wrapping(self._state.rank)
            boxes = zip(self._ghost_boxes(wraps, batch, strides), self._cell_boxes(wraps, batch, strides), strict=True)
            program.copy_all([(Span(DST, to.shape), Span(DST, box.shape), box.nbytes) for to, box in boxes])
        sends = []
        for peer, extents, cells, ghosts in _batched(of_cells, batch):
            remote = ghosts, c_strides(batch + mirrors.padded_shape(peer), itemsize)
            sends.append(Box.within(peer, extents, itemsize, cells, strides, remote))
        shape = batch + self._shape
        exposed = all(a == b for a, b, n in zip(strides, c_strides(shape, itemsize), shape, strict=True) if n > 1)
        receives = self._ghost_boxes(of_ghosts, batch, strides)
        program.exchange(
            Schedule(sends, receives, strided=True, exposed=exposed, among_neighbours=True), _ARRAY, _ARRAY
        )

    def _add_accumulate(self, program: Program, batch: tuple[int, ...], strides: tuple[int, ...]) -> None:
        """The buffer is not symmetric, since allocating such a one for a new batch would wait for the whole team."""
        backend, dtype, mirrors = self._state.backend, self._dtype, _batched(self._mirrors.of_cells, batch)
        starts = [0, *itertools.accumulate(math.prod(mirror.extents) for mirror in mirrors)]
        with backend.current(), backend.side:
            received = Buffer(backend.xp.empty(starts[-1], dtype))
        backend.finish(backend.side)
        receives = [
            Box.within(mirror.peer, [math.prod(mirror.extents)], dtype.itemsize, [start], [dtype.itemsize])
            for mirror, start in zip(mirrors, starts, strict=False)
        ]
        sends, room = self._ghost_boxes(self._mirrors.of_ghosts, batch, strides), program.fixed(received)
        program.exchange(Schedule(sends, receives, strided=True, exposed=False, among_neighbours=True), room, _ARRAY)

        native_sum = Reduction(dtype, "sum").native
        if not received.size:
            return
        if native_sum and not backend.cupy:
            pairs = zip(self._cell_boxes(self._mirrors.of_cells, batch, strides), receives, strict=True)
            sums = [(Span(DST, to.shape), room.after(box.shape.origin), box.nbytes) for to, box in pairs]
            program.add(_host.steps.add_boxes(native_sum, sums))
        elif native_sum and dtype.kind != "b":
            _add_by_kernel(program, mirrors, starts, received, strides)
        else:
            _add_by_ufunc(program, mirrors, starts, received, batch + self._shape, strides)

    def _ghost_boxes(self, mirrors: Sequence[Mirror], batch: tuple[int, ...], strides: tuple[int, ...]) -> list[Box]:
        return [
            Box.within(m.peer, m.extents, self._dtype.itemsize, m.ghosts, strides) for m in _batched(mirrors, batch)
        ]

    def _cell_boxes(self, mirrors: Sequence[Mirror], batch: tuple[int, ...], strides: tuple[int, ...]) -> list[Box]:
        return [Box.within(m.peer, m.extents, self._dtype.itemsize, m.cells, strides) for m in _batched(mirrors, batch)]


def _batched(mirrors: Sequence[Mirror], batch: tuple[int, ...]) -> list[Mirror]:
    zeros = (0,) * len(batch)
    return [Mirror(m.peer, batch + m.extents, zeros + m.cells, zeros + m.ghosts) for m in mirrors]


def _add_by_kernel(
    program: Program, mirrors: Sequence[Mirror], starts: Sequence[int], received: Buffer, strides: tuple[int, ...]
) -> None:
    """Adds the received boxes to their cells in one launch. The two parts of a complex number are one more axis."""
    backend, dtype = program.state.backend, received.dtype
    parts = 2 if dtype.kind == "c" else 1
    size, inner = dtype.itemsize // parts, parts - 1
    table = [*strides, *[size] * inner]
    for mirror, start in zip(mirrors, starts, strict=False):
        table += [parts * start, *mirror.cells, *[0] * inner, *mirror.extents, *[2] * inner]
    number = kernels.UNSIGNED[size] if dtype.kind in "iu" else "float" if size == 4 else "double"
    text = kernels.source("halo/add_ghosts.hip", NUMBER=number, AXES=len(strides) + inner)
    total, uploaded = parts * received.size, program.fixed(backend.upload(np.array(table, np.int64)))
    arguments: list[Word] = [_ARRAY, program.fixed(received), uploaded, len(mirrors), total]
    grid, block = (-(-total // kernels.THREADS),), (kernels.THREADS,)
    program.launch(kernels.load(backend, text, "add_ghosts"), grid, block, [[word] for word in arguments])


def _add_by_ufunc(
    program: Program,
    mirrors: Sequence[Mirror],
    starts: Sequence[int],
    received: Buffer,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> None:
    """The same box after box, for the dtypes that native code leaves to NumPy or CuPy."""
    backend, executor = program.state.backend, program.state.executor

    def add(context: Context) -> None:
        array = backend.view("device", executor.addresses()[DST], shape, received.dtype, strides, None)
        for mirror, (start, stop) in zip(mirrors, itertools.pairwise(starts), strict=True):
            cells = array[tuple(slice(i, i + n) for i, n in zip(mirror.cells, mirror.extents, strict=True))]
            with np.errstate(all="ignore"):
                backend.xp.add(cells, received.array[start:stop].reshape(mirror.extents), cells)

    program.call(add)
