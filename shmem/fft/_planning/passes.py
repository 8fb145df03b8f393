"""The interface of the local transforms, and the memory for the results in between.

A library turns the transforms of a stage into passes.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shmem.fft._planning.problem import NOT_WIRED, Form, Transform, Wired
from shmem.fft._planning.routing import Routing
from shmem.fft._planning.stages import Stage
from shmem.fft._planning.views import (
    INPUT,
    VERDICT,
    Action,
    Copy,
    NativeStep,
    Order,
    View,
    aligned,
    axis_to_cut,
    dense,
    equal_parts,
)

Where = tuple[slice, ...]
"""The part of this rank's block that a pass works on."""

Start = tuple[int, int]
"""An area, and an offset in it."""


class Parts(NamedTuple):
    """A slice that is cut along the `load_axis` or the `store_axis`."""

    views: Sequence[View]
    """In the order of that axis."""
    block_bytes: int
    """Of all slices together."""


class Pass(abc.ABC):
    """Local work that reads an array once and writes one."""

    axes: tuple[int, ...] = ()
    """The axes that it needs whole."""
    in_place: bool = False
    """Whether the result may be the source itself."""
    order: Order | None = None
    """The order in memory in which it is fastest. None if it reads and writes any order equally well."""
    resizes: Transform | None = None
    """Set if it only goes between that transform's wide and compact spectrum, which a transpose can do instead."""
    load_axis: int | None = None
    store_axis: int | None = None
    """The axes along which `routed` can cut its source and its result."""

    def result(self, form: Form) -> Form:
        return form

    def routed(self, loads: Routing | None = None, stores: Routing | None = None) -> Pass:
        """The same pass, with its source or its result in pieces. Of that side's view it then uses only the area."""
        raise NotImplementedError

    def in_parts(self, loads: Parts | None = None, stores: Parts | None = None) -> Pass | None:
        """As `routed`, for arrays of any layout. None if it cannot reach those."""
        return None

    def objection(self, dst: View, src: View) -> Literal["source", "result"] | None:
        """The array that it cannot work on, if any. It must accept a dense temporary in its own order."""
        return None

    def scaled(self, factor: float) -> Pass | None:
        """The same pass with its result multiplied by the factor, if that comes free."""
        return None

    @abc.abstractmethod
    def compile(self, dst: View, src: View, where: Where) -> Sequence[Action | Copy | NativeStep]:
        """Makes all plans and tables, so that the actions allocate nothing."""


class Library(abc.ABC):
    """The local transforms of one backend. Their passes must be the same on every rank."""

    label: str
    """For reports."""
    small_bytes: int
    """Memory that is not worth further steps to save."""
    slice_bytes: int
    """The most that temporaries should take, however large the block."""
    row_bytes: int
    """Its passes like the rows of a landing to begin at multiples of this. With 0 they like it dense and in C order."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that it holds itself."""

    @abc.abstractmethod
    def passes(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired = NOT_WIRED, block_bytes: float = 0
    ) -> list[Pass]:
        """The passes, possibly none, that apply the transforms to an array of that dtype.

        They compute in its precision, but read and write single precision at the ends that are `wired`.
        `block_bytes` is the size of the largest array that they will work on, if that may be beyond the cache. It is
        infinite over MPI, where the send buffer leaves no room between two passes.
        """

    @abc.abstractmethod
    def copy(self) -> Pass: ...

    def fault(self, passes: Sequence[Pass], turn: int) -> str | None:
        """Builds and tries the code for these passes, and says what is wrong with it. Ranks differ in `turn`."""
        return None

    def name(self, stage: Stage) -> str:
        """The name, for the report, of the code that computes the stage."""
        return self.label

    def missing_scale(self, transforms: Sequence[Transform]) -> float:
        """The part of the norm that the passes of these transforms leave out."""
        return 1.0

    def can_fail(self, transforms: Sequence[Transform]) -> bool:
        """Whether the passes of these transforms can raise an error on one rank, in the middle of a call."""
        return False

    def clear(self, axis: int, indices: range) -> Pass:
        """Sets these indices to zero, in place. Needed only if passes resize."""
        raise NotImplementedError

    def padding(self, length: int, itemsize: int) -> int:
        """The elements to leave unused after a row that is to stay in the cache."""
        return 0


class Local(NamedTuple):
    """A pass with its arrays."""

    work: Pass
    dst: View
    src: View
    where: Where


def wanted_order(passes: Sequence[Pass]) -> Order:
    """The best order for the source of these passes."""
    return (passes[0].order or ()) if passes else ()


def result_order(passes: Sequence[Pass], order: Order) -> Order:
    """The best order for the result of these passes, given that of their source."""
    for number, work in enumerate(passes):
        if work.order is None:
            order = wanted_order(passes[number + 1 :])
    return order


def chain(
    library: Library, passes: Sequence[Pass], dst: View, src: View, order: Order, where: Where, start: Start, room: int
) -> list[Local]:
    """Runs the passes from `src`, which lies in that order, to `dst`.

    Temporaries lie from `start` on. Slices keep them within `room` bytes, as far as an axis is free.
    """
    if 0 in src.shape:
        return []
    steps = _assign(library, passes, dst, src, order, where, start)
    count = math.ceil(_reach(steps, start) / room)
    axis = axis_to_cut(src.shape, [axis for work in passes for axis in work.axes], count)
    if axis is None:
        return steps
    length = step = src.shape[axis]
    while step > 1 and (needed := _reach(steps, start)) > room:  # a slice may need copies that the whole does not
        step, steps = max(step * room // needed, 1), []
        for indices in equal_parts(length, math.ceil(length / step)):
            part = narrowed(where, axis, indices)
            steps += _assign(library, passes, dst.part(axis, indices), src.part(axis, indices), order, part, start)
    return steps


def narrowed(where: Where, axis: int, indices: range) -> Where:
    parts, first = list(where), where[axis].start or 0
    parts[axis] = slice(first + indices.start, first + indices.stop)
    return tuple(parts)


def _reach(steps: Sequence[Local], start: Start) -> int:
    """The bytes that the temporaries of these steps take."""
    return max((step.dst.end - start[1] for step in steps if step.dst.area == start[0]), default=0)


def _assign(
    library: Library, passes: Sequence[Pass], dst: View, src: View, order: Order, where: Where, start: Start
) -> list[Local]:
    """Adds a copy wherever a pass objects to an array."""
    passes = list(passes) or [library.copy()]
    while True:
        steps = _place(passes, dst, src, order, where, start)
        objections = ((number, step.work.objection(step.dst, step.src)) for number, step in enumerate(steps))
        number, objection = next((found for found in objections if found[1]), (0, None))
        if objection is None:
            return steps
        assert len(passes) < 1000, "a pass objects to a temporary"
        in_place = steps[number].dst == steps[number].src
        if objection == "result" or in_place:
            passes.insert(number + 1, library.copy())
        if objection == "source" or in_place:
            passes.insert(number, library.copy())


def _place(passes: Sequence[Pass], dst: View, src: View, order: Order, where: Where, start: Start) -> list[Local]:
    """Gives each pass its arrays. The last that cannot work in place writes `dst`, and earlier ones temporaries."""
    last = max((number for number, work in enumerate(passes) if not work.in_place), default=0)
    temporaries: dict[int, tuple[int, View]] = {}
    form, writable = src.form, INPUT < src.area <= VERDICT  # further areas are a fused function's arrays
    for number, work in enumerate(passes[:last]):
        form = work.result(form)
        if not (work.in_place and writable):
            order = wanted_order(passes[number + 1 :]) if work.order is None else order
            temporaries[number], writable = (len(temporaries) % 2, dense(*start, form, order)), True
    second = aligned(max((view.end for turn, view in temporaries.values() if turn == 0), default=start[1]))

    steps = []
    for number, work in enumerate(passes):
        result = dst if number >= last else src
        if number in temporaries:
            turn, result = temporaries[number]
            result = result._replace(offset=second if turn else start[1])
        steps.append(Local(work, result, src, where))
        src = result
    return steps
