"""The programs of a halo, and the neighbourhood that all halos of a team share."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem._arguments import brief
from shmem._device.arrays import c_strides
from shmem._engine.call import Call
from shmem._engine.program import DST, Program
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import AMONG_NEIGHBOURS, Op, Signature, dtype_code, fingerprint
from shmem._routes.base import Span
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.halo._fields import Fields, Form, Parcel, lay_out
from shmem.halo._geometry import Mirror, Mirrors

_ARRAY = Span(DST)

_halos: weakref.WeakKeyDictionary[TeamState, list[tuple[weakref.ref[Ghosts], set[int]]]] = weakref.WeakKeyDictionary()
"""For each team, in the order of their making: the halos that some rank may have open, with their neighbours."""


class Ghosts:
    """The geometry of an open halo, from which its programs are built."""

    def __init__(self, state: TeamState, mirrors: Mirrors, dtype: np.dtype[Any], name: str) -> None:
        self._state, self._mirrors, self._dtype, self.name = state, mirrors, dtype, name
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

    def program(self, call: Call, op: Op, forms: Sequence[Form]) -> Program:
        """For arrays of these forms: the call's destination, and then its further arrays."""

        def build() -> Program:
            if call.captured:
                raise UnsupportedError("graph capture needs one earlier call with such an array, outside the capture")
            batches = [form.batch for form in forms]
            count, argument = sum(map(math.prod, batches)), fingerprint(self.name, *batches)
            signature = Signature(op, dtype_code(self._dtype), count, argument)
            program = Program(self._state, signature, f"{_in_words(batches)} to {self.name}")
            if op == Op.UPDATE and len(forms) == 1:
                self.add_update(program, forms[0])
            elif len(forms) == 1:
                self.add_accumulate(program, forms[0])
            else:
                self._add_packed(program, op, forms)
            return program

        return call.compiled((int(op), *map(tuple, forms)), build, self.owner)

    def add_update(self, program: Program, form: Form) -> None:
        mirrors, itemsize, (batch, strides, _) = self._mirrors, self._dtype.itemsize, form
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
        program.exchange(_schedule(program, sends, receives, exposed=exposed), _ARRAY, _ARRAY)

    def add_clearing(self, program: Program, form: Form) -> None:
        """Sets all ghosts to zero, those beyond a wall too."""
        itemsize, extents = self._dtype.itemsize, [*form.batch, *self._shape]
        zero, moves = program.fixed(self._state.backend.upload(np.zeros(1, self._dtype))), []
        for axis, width in enumerate(self._mirrors.width, len(form.batch)):
            for start in 0, extents[axis] - width:
                corner = [start if other == axis else 0 for other in range(len(extents))]
                face = [width if other == axis else n for other, n in enumerate(extents)]
                to, source = (Box.within(0, face, itemsize, corner, s) for s in (form.strides, [0] * len(face)))
                moves.append((Span(DST, to.shape), Span(zero.array, source.shape, 0, zero.offset), to.nbytes))
        program.copy_all([move for move in moves if move[2]])

    def add_accumulate(self, program: Program, form: Form) -> None:
        received = _cells(self._mirrors.of_cells)
        fields = Fields(program, self._dtype, self._shape, [form], sum(parcel.cells for parcel in received))
        sends = self._ghost_boxes(self._mirrors.of_ghosts, form.batch, form.strides)
        receives = [fields.run_of([parcel]) for parcel in received]
        program.exchange(_schedule(program, sends, receives), fields.buffer, _ARRAY)
        fields.add(received)

    def _add_packed(self, program: Program, op: Op, forms: Sequence[Form]) -> None:
        """An exchange is between two arrays, so several go through a buffer, with one run of it for each peer."""
        state, mirrors = self._state, self._mirrors
        wraps: list[Mirror] = []
        of_cells, of_ghosts = mirrors.of_cells, mirrors.of_ghosts
        if op == Op.UPDATE and not state.backend.cupy:  # the host pays for each box, and a GPU for each launch
            wraps, of_cells, of_ghosts = mirrors.after_wrapping(state.rank)
        sent = _cells(of_cells) if op == Op.UPDATE else _ghosts(of_ghosts)
        cells = sum(parcel.cells for parcel in sent)
        own = (parcel.at for parcel in sent if parcel.peer == state.rank)
        received = []
        for parcel in _ghosts(of_ghosts) if op == Op.UPDATE else _cells(of_cells):
            if parcel.peer == state.rank:  # it is read where it was packed
                received.append(parcel._replace(at=next(own)))
            else:
                received.append(parcel._replace(at=cells))
                cells += parcel.cells
        fields = Fields(program, self._dtype, self._shape, forms, cells)

        def runs(parcels: Sequence[Parcel]) -> list[Box]:
            groups = itertools.groupby(parcels, lambda parcel: parcel.peer)
            return [fields.run_of(list(group)) for peer, group in groups if peer != state.rank]

        fields.copy(_ghosts(wraps), _cells(wraps))
        fields.pack(sent)
        program.exchange(_schedule(program, runs(sent), runs(received)), fields.buffer, fields.buffer)
        (fields.unpack if op == Op.UPDATE else fields.add)(received)

    def _ghost_boxes(self, mirrors: Sequence[Mirror], batch: tuple[int, ...], strides: tuple[int, ...]) -> list[Box]:
        return [
            Box.within(m.peer, m.extents, self._dtype.itemsize, m.ghosts, strides) for m in _batched(mirrors, batch)
        ]

    def _cell_boxes(self, mirrors: Sequence[Mirror], batch: tuple[int, ...], strides: tuple[int, ...]) -> list[Box]:
        return [Box.within(m.peer, m.extents, self._dtype.itemsize, m.cells, strides) for m in _batched(mirrors, batch)]


def _batched(mirrors: Sequence[Mirror], batch: tuple[int, ...]) -> list[Mirror]:
    zeros = (0,) * len(batch)
    return [Mirror(m.peer, batch + m.extents, zeros + m.cells, zeros + m.ghosts) for m in mirrors]


def _cells(mirrors: Sequence[Mirror]) -> list[Parcel]:
    return lay_out((mirror.peer, mirror.extents, mirror.cells) for mirror in mirrors)


def _ghosts(mirrors: Sequence[Mirror]) -> list[Parcel]:
    return lay_out((mirror.peer, mirror.extents, mirror.ghosts) for mirror in mirrors)


def _schedule(program: Program, sends: Sequence[Box], receives: Sequence[Box], *, exposed: bool = False) -> Schedule:
    among_neighbours = program.account.signature.op in AMONG_NEIGHBOURS
    return Schedule(sends, receives, strided=True, exposed=exposed, among_neighbours=among_neighbours)


def _in_words(batches: Sequence[tuple[int, ...]]) -> str:
    if len(batches) == 1:
        return f"a batch of {batches[0]}" if batches[0] else "one array"
    return f"{len(batches)} arrays" + (f" with leading axes {brief(tuple(batches))}" if any(batches) else "")
