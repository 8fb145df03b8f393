"""The passes over a rank's particles, described for `clouds.h`, and run on the host."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._device.arrays import Buffer
from shmem._engine.call import Call
from shmem._waiting import progress
from shmem._waiting.progress import Steps

# The structs of clouds.h.
_AXIS = np.dtype([*((name, "i8") for name in ("origin", "places", "period", "stride")), ("low", "f4"), ("high", "f4")])
_NUMBERS = "rows components x_row x_axis values_row values_component values_axis field_component".split()  # noqa: SIM905
_SWEEP = np.dtype([*((name, "i8") for name in _NUMBERS), ("axes", _AXIS, (3,))])

_HOST_VALUES = 1 << 20  # between two polls of MPI, and two chances for Ctrl-C


class Reach(NamedTuple):
    """Along one axis: the padded block, in global cells, and the period, which is 0 between walls."""

    start: int
    stop: int
    period: int

    def positions(self, order: int) -> tuple[float, float]:
        """The cloud of a particle fits from the first of these on, and below the second."""
        return self.start + order / 2 - 1, self.stop - order / 2


@functools.lru_cache(maxsize=64)
def _blank(reaches: tuple[Reach, ...], order: int, strides: tuple[int, ...]) -> NDArray[Any]:
    sweep = np.zeros(1, _SWEEP)
    for i, (reach, stride) in enumerate(zip(reaches, strides, strict=True)):
        low, high = reach.positions(order)
        if max(-low, high) > 1 << 22:  # float32 may round them, and must not widen the range
            low, high = low + abs(low) / 2**22, high - abs(high) / 2**22
        origin, places = reach.start + (order - 1) // 2, reach.stop - reach.start - order + 1
        sweep["axes"][0, i] = origin, places, reach.period, stride, low, high
    return sweep


def _batch_axes(shape: Sequence[int], field: Sequence[int], values: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each with its length and its two strides, as few as can be, and the longest last."""
    axes = [(1, 0, 0)]
    for length, *strides in zip(shape, field, values, strict=True):
        if [length * stride for stride in strides] == list(axes[-1][1:]):
            length *= axes.pop()[0]
        axes.append((length, *strides))  # type: ignore[arg-type]
    return sorted(axes, key=lambda axis: axis[0])


class Sweeps(abc.ABC):
    """For a field, positions and values that the backend reaches, all aligned. There is a particle, and room for it.

    `values` is a scalar or has shape `(rows, *batch)`, with a last axis more for a gradient.
    """

    def __init__(self, call: Call, reaches: tuple[Reach, ...], order: int, field: Buffer, x: Buffer, values: Buffer):
        self._call, self._order, self._ndim = call, order, len(reaches)
        self._field, self._x, self._values = field, x, values
        self._real = np.dtype(field.dtype.char.lower())
        size, leading, ndim = self._real.itemsize, field.array.ndim - len(reaches), len(reaches)
        self._gradient = values.array.ndim > leading + 1
        of_field, of_values = ([stride // size for stride in each.array.strides] for each in (field, values))
        of_values = of_values or [0] * (leading + 1)
        parts = field.dtype.itemsize // size  # those of a complex number are one more axis of the batch
        *self._outer, (components, field_component, values_component) = _batch_axes(
            [*field.array.shape[:leading], parts], [*of_field[:leading], 1], [*of_values[1 : leading + 1], 1]
        )
        self._numbers = dict(
            zip(
                _NUMBERS,
                (
                    *(len(x.array), components),
                    *(stride // x.dtype.itemsize for stride in x.array.strides),
                    *(of_values[0], values_component, of_values[-1] * self._gradient, field_component),
                ),
                strict=True,
            )
        )
        self._reaches, self._strides = reaches, tuple(of_field[-ndim:])
        self._sweep = _blank(reaches, order, self._strides).copy()
        self._sweep.view(np.int64)[: len(_NUMBERS)] = list(self._numbers.values())

    def _addresses(self) -> Iterator[tuple[int, int]]:
        """Of the field and the values, for each sweep. Several take a batch whose axes do not merge."""
        for index in itertools.product(*(range(length) for length, _, _ in self._outer)):
            field, values = (sum(i * axis[k] for i, axis in zip(index, self._outer, strict=True)) for k in (1, 2))
            yield self._field.address + field * self._real.itemsize, self._values.address + values * self._real.itemsize

    def prepare(self, *, deposits: bool) -> None:  # noqa: B027 (the host needs nothing)
        """Takes the memory and loads the kernels, which could fail."""

    @abc.abstractmethod
    def check(self) -> Steps[int | None]:
        """The first row whose cloud does not fit, if any."""

    @abc.abstractmethod
    def deposit(self) -> None: ...

    @abc.abstractmethod
    def interpolate(self) -> Steps[int | None]:
        """Returns what `check` would."""


class HostSweeps(Sweeps):
    def _run(self, work: str) -> int | None:
        numbers, sweep = self._numbers, self._sweep.copy()
        kinds = self._real.itemsize, self._x.dtype.itemsize, self._ndim, self._order
        piece = -(-_HOST_VALUES // max(numbers["components"], 1))
        for first in range(0, numbers["rows"], piece):
            sweep["rows"] = min(piece, numbers["rows"] - first)
            x = self._x.address + first * self._x.array.strides[0]
            for field, values in [(0, 0)] if work == "check" else self._addresses():
                values += first * numbers["values_row"] * self._real.itemsize
                if (misfit := _host.sweep_clouds(work, *kinds, sweep.ctypes.data, field, x, values)) >= 0:
                    return first + misfit
                progress.poll()
        return None

    def check(self) -> Steps[int | None]:
        yield from ()
        return self._run("check")

    def deposit(self) -> None:
        self._run("deposit")

    def interpolate(self) -> Steps[int | None]:
        yield from ()
        return self._run("gradient" if self._gradient else "interpolate")
