"""The passes over a rank's particles, as `clouds.h` wants them described, and their loops on the host."""

from __future__ import annotations

import abc
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._device.arrays import Buffer, span
from shmem._waiting import progress
from shmem._waiting.progress import Steps

_AXIS = "5q2f"
_NARROW = 1 << 29  # cells and offsets below this take 32-bit arithmetic
_HOST_VALUES = 1 << 20  # between two polls of MPI, and two chances for Ctrl-C


class Reach(NamedTuple):
    """Along one axis: the padded block, in global cells, and the period, which is 0 between walls."""

    start: int
    stop: int
    period: int

    def positions(self, order: int) -> tuple[float, float]:
        """The cloud of a particle fits from the first of these on, and below the second."""
        return self.start + order / 2 - 1, self.stop - order / 2

    def packed(self, order: int, stride: int, derivative: int) -> bytes:
        """As `CloudAxis`."""
        low, high = self.positions(order)
        if max(-low, high) > 1 << 22:  # float32 may round them, and must not widen the range
            low, high = low + abs(low) / 2**22, high - abs(high) / 2**22
        origin, places = self.start + (order - 1) // 2, self.stop - self.start - order + 1
        return struct.pack(_AXIS, origin, places, self.period, stride, derivative, low, high)


class Kind(NamedTuple):
    """What a loop or a kernel is compiled for."""

    real_bytes: int
    position_bytes: int
    index_bytes: int
    ndim: int
    order: int
    derived: bool = False
    """Whether the clouds are differentiated by the positions."""


class Sweep(NamedTuple):
    """All that does not depend on the addresses or on the number of rows."""

    kind: Kind
    strides: tuple[int, ...]
    """Of the field's own axes, in real numbers."""
    components: int
    """Real ones, that one pass takes."""
    outer: tuple[tuple[int, int, int], ...]
    """The axes of the batch that need a pass for each index. Each has a length, and its strides in bytes."""
    numbers: bytes

    def packed(self, rows: int) -> bytes:
        """As the struct of this name."""
        return struct.pack("q", rows) + self.numbers


@functools.lru_cache(maxsize=64)
def describe(
    reaches: tuple[Reach, ...],
    order: int,
    derivative: tuple[int, ...],
    dtype: np.dtype[Any],
    position_bytes: int,
    batch: tuple[int, ...],
    *strides: tuple[int, ...],
) -> Sweep:
    """For the strides of the field, the positions and the values, which are all aligned.

    The values are a scalar or have shape `(rows, *batch)`, with a last axis more for a gradient.
    """
    size, leading = np.finfo(dtype).dtype.itemsize, len(batch)
    field, x, values = ([s // n for s in each] for each, n in zip(strides, (size, position_bytes, size), strict=True))
    values += [0] * (leading + 2 - len(values))
    parts = dtype.itemsize // size  # those of a complex number are one more axis of the batch
    *outer, inner = _batch_axes([*batch, parts], [*field[:leading], 1], [*values[1:-1], 1])
    own = tuple(field[leading:])
    axes = b"".join(map(Reach.packed, reaches, itertools.repeat(order), own, derivative))
    extent = span([reach.stop - reach.start for reach in reaches], own, 1)[1]
    is_narrow = max(extent, *map(abs, itertools.chain(*reaches))) < _NARROW
    return Sweep(
        Kind(size, position_bytes, 4 if is_narrow else 8, len(reaches), order, any(derivative)),
        own,
        inner[0],
        tuple((length, size * of_field, size * of_values) for length, of_field, of_values in outer if length != 1),
        struct.pack("7q", *inner, *x, values[0], values[-1]) + axes.ljust(3 * struct.calcsize(_AXIS), b"\0"),
    )


def _batch_axes(shape: Sequence[int], field: Sequence[int], values: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each with its length and its two strides, as few as can be, and the longest last."""
    axes: list[tuple[int, int, int]] = []
    for length, of_field, of_values in zip(shape, field, values, strict=True):
        merges = axes and axes[-1][1:] == (length * of_field, length * of_values)
        axes.append((length * axes.pop()[0] if merges else length, of_field, of_values))
    return sorted(axes, key=lambda axis: axis[0])


class Sweeper(abc.ABC):
    """The arrays of one call, which the backend reaches. There is at least one particle, and room for its cloud."""

    def __init__(self, sweep: Sweep, field: Buffer, x: Buffer, values: Buffer) -> None:
        self._sweep, self._field, self._x, self._values, self._rows = sweep, field, x, values, len(x.array)

    def _addresses(self) -> Iterator[tuple[int, int]]:
        """Of the field and the values, for each pass."""
        outer = self._sweep.outer
        for index in itertools.product(*(range(length) for length, _, _ in outer)):
            field, values = self._field.address, self._values.address
            for i, (_, of_field, of_values) in zip(index, outer, strict=True):
                field, values = field + i * of_field, values + i * of_values
            yield field, values

    @abc.abstractmethod
    def check(self) -> Steps[int | None]:
        """The first row whose cloud does not fit, if any."""

    @abc.abstractmethod
    def deposit(self) -> None: ...

    @abc.abstractmethod
    def interpolate(self) -> Steps[int | None]:
        """Returns what `check` would."""


class HostSweeper(Sweeper):
    def __init__(self, sweep: Sweep, field: Buffer, x: Buffer, values: Buffer, work: str) -> None:
        super().__init__(sweep, field, x, values)
        self._work = work

    def _run(self, work: str) -> int | None:
        sweep, x_row, values_row = self._sweep, self._x.array.strides[0], (*self._values.array.strides, 0)[0]
        piece = -(-_HOST_VALUES // max(sweep.components, 1))
        for first in range(0, self._rows, piece):
            packed, x = sweep.packed(min(piece, self._rows - first)), self._x.address + first * x_row
            if first:
                progress.poll()
            for field, values in [(0, 0)] if work == "check" else self._addresses():
                if (row := _host.sweep_clouds(work, sweep.kind, packed, field, x, values + first * values_row)) >= 0:
                    return first + row
        return None

    def check(self) -> Steps[int | None]:
        yield from ()
        return self._run("check")

    def deposit(self) -> None:
        self._run(self._work)

    def interpolate(self) -> Steps[int | None]:
        yield from ()
        return self._run(self._work)
