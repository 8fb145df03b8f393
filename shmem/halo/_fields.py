"""The arrays of a halo call as one row of fields, and the steps that move their boxes to and from a buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._device import kernels
from shmem._device.arrays import Buffer
from shmem._engine.program import Program, Word, verdict_words
from shmem._protocol.schedule import Box, Reduction
from shmem._routes.base import Context, Span

_ARRAYS = 16  # in one launch


class Form(NamedTuple):
    """All that a program depends on in one array."""

    batch: tuple[int, ...]
    strides: tuple[int, ...]
    word: int
    """The bytes that a kernel can copy at a time."""

    @classmethod
    def of(cls, dtype: np.dtype[Any], batch: tuple[int, ...], strides: tuple[int, ...], address: int = 0) -> Form:
        return cls(batch, strides, math.gcd(8, _part_bytes(dtype), address, *strides))

    @property
    def fields(self) -> int:
        return math.prod(self.batch)


class Operand(NamedTuple):
    """One array of a halo's program."""

    span: Span
    form: Form


class Parcel(NamedTuple):
    """A box of every field. The buffer has parcel after parcel, and in each of them field after field."""

    peer: int
    extents: tuple[int, ...]
    corner: tuple[int, ...]
    at: int
    """The cells of one field that the buffer has before it."""

    @property
    def cells(self) -> int:
        return math.prod(self.extents)


def lay_out(boxes: Iterable[tuple[int, tuple[int, ...], tuple[int, ...]]]) -> list[Parcel]:
    """Parcels that follow each other, for boxes that are given by their peer, extents and corner."""
    parcels, at = [], 0
    for box in boxes:
        parcels.append(Parcel(*box, at))
        at += parcels[-1].cells
    return parcels


def _part_bytes(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


def allocate_buffer(program: Program, nbytes: int) -> Buffer:
    """It is not symmetric, since allocating such a one for new arrays would wait for the whole team."""
    backend = program.state.backend
    with backend.current(), backend.side:
        memory = Buffer(backend.xp.empty(nbytes, "u1"))
    backend.finish(backend.side)
    return memory


class Fields:
    """Some arrays of one program, and the buffer that their parcels pass through."""

    def __init__(
        self, program: Program, dtype: np.dtype[Any], shape: tuple[int, ...], arrays: Sequence[Operand], memory: Buffer
    ) -> None:
        self._program, self._dtype, self._shape, self._memory = program, dtype, shape, memory
        self._backend = program.state.backend
        self._arrays, self._forms = [each.span for each in arrays], [each.form for each in arrays]
        *self._firsts, self._count = itertools.accumulate((form.fields for form in self._forms), initial=0)
        self.buffer = program.fixed(memory)

    def run_of(self, parcels: Sequence[Parcel]) -> Box:
        """The bytes of the buffer that hold parcels of one peer, which follow each other."""
        size, first = self._count * self._dtype.itemsize, parcels[0]
        return Box.within(first.peer, [size * sum(parcel.cells for parcel in parcels)], 1, [size * first.at], [1])

    def copy(self, to: Sequence[Parcel], source: Sequence[Parcel]) -> None:
        """Within each array."""
        pairs = zip(self._pieces(to), self._pieces(source), strict=True)
        self._program.copy_all([(ghosts, cells, nbytes) for (ghosts, _, nbytes), (cells, _, _) in pairs])

    def pack(self, parcels: Sequence[Parcel]) -> None:
        if self._backend.cupy:
            self._launch("pack_boxes", parcels, self._word)
        else:
            self._program.copy_all([(packed, box, nbytes) for box, packed, nbytes in self._pieces(parcels)])

    def unpack(self, parcels: Sequence[Parcel]) -> None:
        if self._backend.cupy:
            self._launch("unpack_boxes", parcels, self._word, verdict_words(self._program.state))
        else:
            self._program.copy_all(self._pieces(parcels))

    def add(self, parcels: Sequence[Parcel]) -> None:
        """Adds them to their cells, in their order."""
        if not (parcels and self._count):
            return
        native_sum = Reduction(self._dtype, "sum").native
        if native_sum and not self._backend.cupy:
            self._program.add(_host.steps.add_boxes(native_sum, self._pieces(parcels)))
        elif native_sum and self._dtype.kind != "b":
            self._launch("add_boxes", parcels, _part_bytes(self._dtype))
        else:
            self._add_by_ufunc(parcels)

    @property
    def _word(self) -> int:
        return min((form.word for form in self._forms), default=1)

    def _offset(self, parcel: Parcel, field: int) -> int:
        return (parcel.at * self._count + field * parcel.cells) * self._dtype.itemsize

    def _pieces(self, parcels: Sequence[Parcel]) -> list[tuple[Span, Span, int]]:
        """Each array's part of each parcel: where it lies in the array and in the buffer, and its bytes."""
        pieces = []
        for array, (batch, strides, _), first in zip(self._arrays, self._forms, self._firsts, strict=True):
            for parcel in parcels if all(batch) else ():
                corner = (0,) * len(batch) + parcel.corner
                box = Box.within(parcel.peer, batch + parcel.extents, self._dtype.itemsize, corner, strides)
                pieces.append(
                    (Span(array.array, box.shape), self.buffer.after(self._offset(parcel, first)), box.nbytes)
                )
        return pieces

    def _launch(self, name: str, parcels: Sequence[Parcel], word: int, *further: Word) -> None:
        """A kernel of fields.hip, on numbers of `word` bytes. Several in an element are one more axis."""
        if not (parcels and self._count):
            return
        program, backend, ndim = self._program, self._backend, len(self._shape)
        parts, leading = self._dtype.itemsize // word, max(len(form.batch) for form in self._forms)
        inner = parts > 1
        table, per_field = [], 0
        for parcel in parcels:
            table += [per_field, parts * parcel.at, *parcel.corner, *[0] * inner, *parcel.extents, *[parts] * inner]
            per_field += parts * parcel.cells
        rows = []
        for batch, strides, _ in self._forms:
            rows.append(8 * len(table))
            table += [*strides[-ndim:], *[word] * inner]
            table += itertools.chain(*zip(batch[::-1], strides[:-ndim][::-1], strict=True))
            table += [1, 0] * (leading - len(batch))
        uploaded = program.fixed(backend.upload(np.array(table, np.int64)))

        is_float = self._dtype.kind in "fc" and word >= 4
        number = kernels.c_type(np.dtype(f"f{word}" if is_float else f"u{word}"))
        text = kernels.source("halo/fields.hip", NUMBER=number, AXES=ndim + inner, ARRAYS=_ARRAYS)
        kernel = kernels.load(backend, text, name)
        for start in range(0, len(self._arrays), _ARRAYS):
            arrays = self._arrays[start : start + _ARRAYS]
            *firsts, end = [*self._firsts, *[self._count] * _ARRAYS][start : start + _ARRAYS + 1]
            total = (end - firsts[0]) * per_field
            launch: list[Word] = [self.buffer, uploaded, uploaded.after(rows[start]), len(parcels), leading]
            launch += [per_field, total, self._count, *arrays, *[0] * (_ARRAYS - len(arrays)), *firsts]
            if total:
                grid = (-(-total // kernels.THREADS),)
                program.launch(kernel, grid, (kernels.THREADS,), [launch, *([each] for each in further)])

    def _add_by_ufunc(self, parcels: Sequence[Parcel]) -> None:
        """Box after box, for the dtypes that native code leaves to NumPy or CuPy."""
        backend, executor, dtype, shape = self._backend, self._program.state.executor, self._dtype, self._shape
        arrays = []
        for span, form, first in zip(self._arrays, self._forms, self._firsts, strict=True):
            terms = []
            for parcel in parcels:
                index = (..., *(slice(i, i + n) for i, n in zip(parcel.corner, parcel.extents, strict=True)))
                start, stop = (self._offset(parcel, field) for field in (first, first + form.fields))
                terms.append((index, self._memory.array[start:stop].view(dtype).reshape(form.batch + parcel.extents)))
            if all(form.batch):
                arrays.append((span.array, form, terms))

        def add(context: Context) -> None:
            addresses = executor.addresses()
            for place, form, terms in arrays:
                array = backend.view("device", addresses[place], form.batch + shape, dtype, form.strides, None)
                with np.errstate(all="ignore"):
                    for index, term in terms:
                        backend.xp.add(array[index], term, array[index])

        self._program.call(add)
