"""The programs of a halo, and the neighbourhood that all halos of a team share."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem._device import kernels
from shmem._device.arrays import Buffer, c_strides
from shmem._device.backends import Backend
from shmem._engine.exchange import Exchange
from shmem._engine.program import DST, Program
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Op, Signature, dtype_code, fingerprint
from shmem._routes.base import Context, Place
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.halo._geometry import Mirror, Mirrors

_CACHED = 16  # programs of a halo, for arrays of different strides or leading axes

_halos: weakref.WeakKeyDictionary[TeamState, list[tuple[weakref.ref[Ghosts], set[int]]]] = weakref.WeakKeyDictionary()
"""For each team, in the order of their making: the halos that some rank may have open, with their neighbours."""


class Ghosts:
    """What an open halo consists of. Its programs do not refer to it, so the team's call cache lets it die."""

    def __init__(self, state: TeamState, mirrors: Mirrors, dtype: np.dtype[Any], name: str) -> None:
        self._state, self._mirrors, self._dtype, self._name = state, mirrors, dtype, name
        self._shape = mirrors.padded_shape(state.rank)
        self._programs: dict[object, Program] = {}
        self.program(Op.UPDATE, (), c_strides(self._shape, dtype.itemsize))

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

    def program(self, op: Op, batch: tuple[int, ...], strides: tuple[int, ...], captured: bool = False) -> Program:
        """For an array of these leading axes and strides, which is the call's destination."""
        key = op, batch, strides
        if (program := self._programs.pop(key, None)) is None:
            if captured:
                raise UnsupportedError("graph capture needs one earlier call with such an array, outside the capture")
            signature = Signature(op, dtype_code(self._dtype), math.prod(batch), fingerprint(self._name, batch))
            program = Program(
                self._state, signature, f"{f'a batch of {batch}' if batch else 'one array'} to {self._name}"
            )
            (self._add_update if op == Op.UPDATE else self._add_accumulate)(program, batch, strides)
            if len(self._programs) >= _CACHED:
                del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program

    def _add_update(self, program: Program, batch: tuple[int, ...], strides: tuple[int, ...]) -> None:
        mirrors, itemsize = self._mirrors, self._dtype.itemsize
        sends = []
        for peer, extents, cells, ghosts in _batched(mirrors.of_cells, batch):
            remote = ghosts, c_strides(batch + mirrors.padded_shape(peer), itemsize)
            sends.append(Box.within(peer, extents, itemsize, cells, strides, remote))
        shape = batch + self._shape
        exposed = all(a == b for a, b, n in zip(strides, c_strides(shape, itemsize), shape, strict=True) if n > 1)
        receives = self._ghost_boxes(batch, strides)
        program.exchange(Schedule(sends, receives, strided=True, exposed=exposed, among_neighbours=True), DST, DST)

    def _add_accumulate(self, program: Program, batch: tuple[int, ...], strides: tuple[int, ...]) -> None:
        """The buffer is not symmetric, since allocating such a one for a new batch would wait for the whole team."""
        state, itemsize = self._state, self._dtype.itemsize
        mirrors = _batched(self._mirrors.of_cells, batch)
        adder = _Adder(state.backend, mirrors, batch + self._shape, self._dtype, strides)
        receives = [
            Box.within(mirror.peer, [math.prod(mirror.extents)], itemsize, [start], [itemsize])
            for mirror, start in zip(mirrors, adder.starts, strict=False)
        ]
        sends = self._ghost_boxes(batch, strides)
        exchange = Exchange(state, Schedule(sends, receives, strided=True, exposed=False, among_neighbours=True))
        received = adder.received.address, adder.received.pointer
        program.add(lambda context, flags, places: exchange.open(context, flags, received, places[DST]))
        if adder.received.size:
            program.add(lambda context, flags, places: adder.add(context, places[DST]))

    def _ghost_boxes(self, batch: tuple[int, ...], strides: tuple[int, ...]) -> list[Box]:
        mirrors = _batched(self._mirrors.of_ghosts, batch)
        return [Box.within(m.peer, m.extents, self._dtype.itemsize, m.ghosts, strides) for m in mirrors]


def _batched(mirrors: Sequence[Mirror], batch: tuple[int, ...]) -> list[Mirror]:
    zeros = (0,) * len(batch)
    return [Mirror(m.peer, batch + m.extents, zeros + m.cells, zeros + m.ghosts) for m in mirrors]


class _Adder:
    """A buffer for the ghosts that mirror this rank's cells, and the means to add it to them, box after box."""

    def __init__(
        self,
        backend: Backend,
        mirrors: Sequence[Mirror],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...],
    ) -> None:
        self._backend, self._form, self._kernel = backend, (shape, dtype, strides), None
        self.starts = [0, *itertools.accumulate(math.prod(mirror.extents) for mirror in mirrors)]
        with backend.current(), backend.side:
            self.received = Buffer(backend.xp.empty(self.starts[-1], dtype))
            self._boxes = [
                (
                    tuple(slice(i, i + n) for i, n in zip(mirror.cells, mirror.extents, strict=True)),
                    self.received.array[start:stop].reshape(mirror.extents),
                )
                for mirror, (start, stop) in zip(mirrors, itertools.pairwise(self.starts), strict=True)
            ]
            if backend.cupy and self.received.size and dtype.kind != "b" and dtype != np.float16:
                self._load_kernel(mirrors, dtype, strides)
        backend.finish(backend.side)

    def _load_kernel(self, mirrors: Sequence[Mirror], dtype: np.dtype[Any], strides: tuple[int, ...]) -> None:
        """The two parts of a complex number are one more axis."""
        parts = 2 if dtype.kind == "c" else 1
        size, inner = dtype.itemsize // parts, parts - 1
        table = [*strides, *[size] * inner]
        for mirror, start in zip(mirrors, self.starts, strict=False):
            table += [parts * start, *mirror.cells, *[0] * inner, *mirror.extents, *[2] * inner]
        number = kernels.UNSIGNED[size] if dtype.kind in "iu" else "float" if size == 4 else "double"
        self._kernel = kernels.load(self._backend, "halo/add_ghosts", NUMBER=number, AXES=len(strides) + inner)
        total = parts * self.received.size
        self._grid = (-(-total // kernels.THREADS),)
        uploaded = self._backend.xp.asarray(np.array(table, np.int64))
        self._arguments = self.received.array, uploaded, np.int64(len(mirrors)), np.int64(total)

    def add(self, context: Context, place: Place) -> None:
        backend = self._backend
        with backend.current(), context.stream, np.errstate(all="ignore"):
            if self._kernel:
                self._kernel(self._grid, (kernels.THREADS,), (np.uint64(place[0]), *self._arguments))
            else:
                array, add = backend.view("device", place[0], *self._form, None), backend.xp.add
                for index, received in self._boxes:
                    cells = array[index]
                    add(cells, received, cells)
        backend.hold(context.stream, self, context.held)
