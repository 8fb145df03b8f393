"""The programs of a halo, and the neighbourhood that all halos of a team share."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._arguments import brief
from shmem._device.arrays import c_strides
from shmem._engine.call import Call
from shmem._engine.exchange import span_of
from shmem._engine.program import DST, Program
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import AMONG_NEIGHBOURS, Op, Signature, dtype_code, fingerprint
from shmem._routes.base import Span
from shmem._routes.batches import LONE_BYTES
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.halo._fields import Fields, Form, Operand, Parcel, allocate_buffer, lay_out
from shmem.halo._geometry import Mirror, Mirrors
from shmem.halo._packing import choose_packed

_ARRAY = Span(DST)

_halos: weakref.WeakKeyDictionary[TeamState, list[tuple[weakref.ref[Ghosts], set[int]]]] = weakref.WeakKeyDictionary()
"""For each team, in the order of their making: the halos that some rank may have open, with their neighbours."""


class _Exchange(NamedTuple):
    """One that has yet to be added to its program, where the steps that prepare it are already."""

    schedule: Schedule
    dst: Span
    src: Span
    finish: Callable[[], None] | None = None
    """Adds the steps that follow it."""


class Ghosts:
    """The geometry of an open halo, from which its programs are built."""

    def __init__(self, state: TeamState, mirrors: Mirrors, dtype: np.dtype[Any], name: str) -> None:
        self._state, self._mirrors, self._dtype, self._name = state, mirrors, dtype, name
        self._shape = mirrors.padded_shape(state.rank)
        self._most_ghosts = 0
        """Of one field on any rank of the team, or of cells that a rank sends."""
        self.owner = state.new_owner(self)

    def join_neighbourhood(self, operation: str) -> Steps[None]:
        """Collective: makes the team's neighbourhood that of all its halos, so that ranks in different ones meet."""
        state = self._state
        halos = [*_halos.get(state, ()), (weakref.ref(self), self._mirrors.neighbours)]
        # A halo connects the team if every rank but the first has a neighbour below it.
        is_apart = [state.rank > 0 and min(neighbours, default=state.rank) >= state.rank for _, neighbours in halos]
        is_open = [ghosts() is not None for ghosts, _ in halos]
        sides = self._mirrors.of_cells, self._mirrors.of_ghosts
        own_ghosts = max(sum(math.prod(mirror.extents) for mirror in side) for side in sides)
        self._most_ghosts, *found = yield from state.maximum(operation, [own_ghosts, *is_open, *is_apart])
        _halos[state] = list(itertools.compress(halos, found))
        state.set_neighbours([rank for _, neighbours in _halos[state] for rank in neighbours])
        state.connected = not all(itertools.compress(found[len(halos) :], found))

    def program(self, call: Call, op: Op, forms: Sequence[Form]) -> Program:
        """For arrays of these forms: the call's destination, and then its further arrays."""

        def build() -> Program:
            if call.captured:
                raise UnsupportedError("graph capture needs one earlier call with such an array, outside the capture")
            program = self.new_program(op, forms)
            self.add_exchanges(program, op, forms)
            return program

        return call.compiled((int(op), *map(tuple, forms)), build, self.owner)

    def new_program(self, op: Op, forms: Sequence[Form], options: str = "", *, continues: bool = False) -> Program:
        """One with no steps yet. The ranks must agree on the arrays' leading axes and on `options`, given in words."""
        batches = [form.batch for form in forms]
        count, argument = sum(form.fields for form in forms), fingerprint(self._name, options, *batches)
        signature = Signature(op, dtype_code(self._dtype), count, argument)
        return Program(self._state, signature, f"{_in_words(batches)}{options} to {self._name}", continues=continues)

    def add_exchanges(self, program: Program, op: Op, forms: Sequence[Form]) -> None:
        """The steps of an update or an accumulation."""
        sizes = [form.fields * self._most_ghosts * self._dtype.itemsize for form in forms]
        packed = choose_packed(self._state, op, sizes)
        arrays = [Operand(program.further() if i else _ARRAY, form) for i, form in enumerate(forms)]
        alone = [array for i, array in enumerate(arrays) if i not in packed]
        exchanges = (self._updates if op == Op.UPDATE else self._accumulations)(program, alone)
        if packed or not arrays:  # last, since only then does its unpacking know of a dispute
            exchanges.append(self._packed(program, op, [arrays[i] for i in packed]))
        for number, (schedule, dst, src, finish) in enumerate(exchanges, 1):
            program.exchange(dataclasses.replace(schedule, followed=number < len(exchanges)), dst, src)
            if finish:
                finish()

    def add_clearing(self, program: Program, form: Form, axes: Iterable[int]) -> None:
        """Sets the ghosts to zero that lie on both sides of the block along those axes."""
        itemsize, extents = self._dtype.itemsize, [*form.batch, *self._shape]
        zero, moves = program.fixed(self._state.backend.upload(np.zeros(1, self._dtype))), []
        for axis, width in ((len(form.batch) + axis, self._mirrors.width[axis]) for axis in axes):
            for start in 0, extents[axis] - width:
                corner = [start if other == axis else 0 for other in range(len(extents))]
                face = [width if other == axis else n for other, n in enumerate(extents)]
                to, source = (Box.within(0, face, itemsize, corner, s) for s in (form.strides, [0] * len(face)))
                moves.append((Span(DST, to.shape), Span(zero.array, source.shape, 0, zero.offset), to.nbytes))
        program.copy_all([move for move in moves if move[2]])

    def _updates(self, program: Program, arrays: Sequence[Operand]) -> list[_Exchange]:
        """An exchange for each array, with no buffer of the halo's."""
        state, mirrors, itemsize = self._state, self._mirrors, self._dtype.itemsize
        wraps: list[Mirror] = []
        of_cells, of_ghosts = mirrors.of_cells, mirrors.of_ghosts
        if state.distant and not state.backend.cupy:  # MPI can then send a face from where it lies
            wraps, of_cells, of_ghosts = mirrors.after_wrapping(state.rank)
        exchanges = []
        for array, (batch, strides, _) in arrays:
            own = _batched(wraps, batch)
            boxes = zip(self._ghost_boxes(own, strides), self._cell_boxes(own, strides), strict=True)
            program.copy_all([(span_of(array, to), span_of(array, box), box.nbytes) for to, box in boxes])
            sends = []
            for peer, extents, cells, ghosts in self._in_runs(of_cells, batch):
                remote = ghosts, c_strides(batch + mirrors.padded_shape(peer), itemsize)
                sends.append(Box.within(peer, extents, itemsize, cells, strides, remote))
            shape = batch + self._shape
            exposed = all(a == b for a, b, n in zip(strides, c_strides(shape, itemsize), shape, strict=True) if n > 1)
            receives = self._ghost_boxes(self._in_runs(of_ghosts, batch), strides)
            exchanges.append(_Exchange(_schedule(program, sends, receives, exposed=exposed), array, array))
        return exchanges

    def _in_runs(self, mirrors: Sequence[Mirror], batch: tuple[int, ...]) -> list[Mirror]:
        """The mirrors with the leading axes, but field by field where that lets the host's MPI skip the packing.

        Both ends must cut alike, so it goes by the shapes of the arrays and not by their strides.
        """
        state, ones, cut = self._state, (1,) * len(batch), []
        for mirror in mirrors:
            peer, extents, cells, ghosts = mirror
            is_large = math.prod(extents) * self._dtype.itemsize >= LONE_BYTES
            uses_host_mpi = not state.backend.cupy and peer not in state.direct
            if is_large and uses_host_mpi and _is_run(extents, self._shape, self._mirrors.padded_shape(peer)):
                cut += [Mirror(peer, ones + extents, field + cells, field + ghosts) for field in np.ndindex(batch)]
            else:
                cut += _batched([mirror], batch)
        return cut

    def _accumulations(self, program: Program, arrays: Sequence[Operand]) -> list[_Exchange]:
        """An exchange for each array. They take turns in one buffer."""
        if not arrays:
            return []
        received, exchanges = _cells(self._mirrors.of_cells), []
        cells = sum(parcel.cells for parcel in received) * max(array.form.fields for array in arrays)
        memory = allocate_buffer(program, cells * self._dtype.itemsize)
        for array in arrays:
            fields = Fields(program, self._dtype, self._shape, [array], memory)
            sends = self._ghost_boxes(_batched(self._mirrors.of_ghosts, array.form.batch), array.form.strides)
            schedule = _schedule(program, sends, [fields.run_of([parcel]) for parcel in received])
            exchanges.append(_Exchange(schedule, fields.buffer, array.span, functools.partial(fields.add, received)))
        return exchanges

    def _packed(self, program: Program, op: Op, arrays: Sequence[Operand]) -> _Exchange:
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
        memory = allocate_buffer(program, cells * sum(array.form.fields for array in arrays) * self._dtype.itemsize)
        fields = Fields(program, self._dtype, self._shape, arrays, memory)

        def runs(parcels: Sequence[Parcel]) -> list[Box]:
            groups = itertools.groupby(parcels, lambda parcel: parcel.peer)
            return [fields.run_of(list(group)) for peer, group in groups if peer != state.rank]

        fields.copy(_ghosts(wraps), _cells(wraps))
        fields.pack(sent)
        finish = functools.partial(fields.unpack if op == Op.UPDATE else fields.add, received)
        return _Exchange(_schedule(program, runs(sent), runs(received)), fields.buffer, fields.buffer, finish)

    def _ghost_boxes(self, mirrors: Sequence[Mirror], strides: tuple[int, ...]) -> list[Box]:
        return [Box.within(m.peer, m.extents, self._dtype.itemsize, m.ghosts, strides) for m in mirrors]

    def _cell_boxes(self, mirrors: Sequence[Mirror], strides: tuple[int, ...]) -> list[Box]:
        return [Box.within(m.peer, m.extents, self._dtype.itemsize, m.cells, strides) for m in mirrors]


def _is_run(extents: tuple[int, ...], *shapes: tuple[int, ...]) -> bool:
    """Whether such a box is contiguous in C arrays of all those shapes."""
    inner = next((axis + 1 for axis, n in enumerate(extents) if n > 1), len(extents))
    return all(extents[inner:] == shape[inner:] for shape in shapes)


def _batched(mirrors: Sequence[Mirror], batch: tuple[int, ...]) -> list[Mirror]:
    zeros = (0,) * len(batch)
    return [Mirror(m.peer, batch + m.extents, zeros + m.cells, zeros + m.ghosts) for m in mirrors]


def _cells(mirrors: Sequence[Mirror]) -> list[Parcel]:
    return lay_out((mirror.peer, mirror.extents, mirror.cells) for mirror in mirrors)


def _ghosts(mirrors: Sequence[Mirror]) -> list[Parcel]:
    return lay_out((mirror.peer, mirror.extents, mirror.ghosts) for mirror in mirrors)


def _schedule(program: Program, sends: Sequence[Box], receives: Sequence[Box], *, exposed: bool = False) -> Schedule:
    among_neighbours = program.account.signature.op in AMONG_NEIGHBOURS
    return Schedule(sends, receives, strided=True, exposed=exposed, of_halo=True, among_neighbours=among_neighbours)


def _in_words(batches: Sequence[tuple[int, ...]]) -> str:
    if len(batches) == 1:
        return f"a batch of {batches[0]}" if batches[0] else "one array"
    return f"{len(batches)} arrays" + (f" with leading axes {brief(tuple(batches))}" if any(batches) else "")
