"""Arrays by their place in the memory of a call, so that steps can be planned before the arrays exist."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmem._device.arrays import Array, host_view
from shmem.fft._planning.problem import Form

INPUT, OUTPUT, WORKSPACE, PEERS, PEER_TABLE, VERDICT = range(6)
"""The areas of memory that a call has.

`PEERS` stands for the peers' workspaces, which only a `Routing` reaches, and has the address 0. `PEER_TABLE` has the
address of each direct rank's workspace. `VERDICT` has two words, of which one is set if the call must not go on; its
address is 0 if the host would know.
"""

Order = tuple[int, ...]
"""The axes that lie outermost in memory. The others follow in C order."""


@dataclass(slots=True)
class Memory:
    """The arrays of one call."""

    addresses: Sequence[int]
    """Of the areas, which are contiguous."""


Action = Callable[[Memory], None]
"""Local work, which runs on the current stream."""


class Address(NamedTuple):
    area: int
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """An action that launches a kernel, and that native code can therefore repeat."""

    function: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: Sequence[Sequence[int | float | Address]]
    """Each is one word of 64 bits, or a struct of several integers."""
    held: object = None
    """The tables that the arguments point to."""
    shared_bytes: int = 0
    early: bool = False
    """As in `Program.launch`."""

    def __call__(self, memory: Memory) -> None:
        values: list[object] = []
        for argument in self.arguments:
            words = [memory.addresses[w.area] + w.offset if isinstance(w, Address) else w for w in argument]
            # CuPy is slow to pass a dtype with fields.
            values.append(np.array(words, np.int64).view(f"V{8 * len(words)}") if len(words) > 1 else words[0])
        self.function(self.grid, self.block, tuple(values), self.shared_bytes)


class View(NamedTuple):
    """An array in one of the areas. The offset and the strides are in bytes."""

    area: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def form(self) -> Form:
        return Form(self.shape, self.dtype)

    @property
    def end(self) -> int:
        """The offset just past the last element."""
        if 0 in self.shape:
            return self.offset
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + self.dtype.itemsize

    def part(self, axis: int, indices: range) -> View:
        """A slice along one axis. Indices beyond the array's end are left out."""
        kept = range(self.shape[axis])[indices.start : indices.stop]
        offset = self.offset + kept.start * self.strides[axis] if kept else self.offset
        return self._replace(offset=offset, shape=self.form.with_length(axis, len(kept)).shape)

    def overlaps(self, other: View) -> bool:
        return self.area == other.area and max(self.offset, other.offset) < min(self.end, other.end)

    def lies_like(self, other: View) -> bool:
        """Whether two views of one shape have the same strides, where those matter."""
        return all(a == b for a, b, n in zip(self.strides, other.strides, self.shape, strict=True) if n > 1)

    def on_host(self, memory: Memory) -> Array:
        return host_view(memory.addresses[self.area] + self.offset, self.shape, self.dtype, self.strides, None)


class Copy(NamedTuple):
    """An action of the engine itself."""

    dst: View
    src: View


class NativeStep(NamedTuple):
    """An action of native code on the host."""

    make: Callable[[Callable[[Address], Any]], Any]
    """Makes the engine's step, given a function that finds the program's span for an address."""
    held: object
    """The tables and the memory that the step points to."""


def memory_order(ndim: int, order: Order) -> list[int]:
    """All axes, the outermost first."""
    first = [axis % ndim for axis in order]
    return [*first, *(axis for axis in range(ndim) if axis not in first)]


def dense_strides(form: Form, order: Order = (), padding: int = 0) -> tuple[int, ...]:
    """`padding` is a number of unused elements after each row."""
    ndim = len(form.shape)
    strides, step = [0] * ndim, form.dtype.itemsize
    for axis in reversed(memory_order(ndim, order)):
        strides[axis], step, padding = step, step * (form.shape[axis] + padding), 0
    return tuple(strides)


def dense(area: int, offset: int, form: Form, order: Order = (), padding: int = 0) -> View:
    return View(area, offset, form.shape, dense_strides(form, order, padding), form.dtype)


def aligned(offset: int) -> int:
    return -(-offset // 256) * 256


def equal_parts(length: int, count: int) -> list[range]:
    """At most `count` stretches that cover a length. None is longer than the first."""
    step = max(math.ceil(length / count), 1)
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def axis_to_cut(shape: Sequence[int], taken: Sequence[int], count: int) -> int | None:
    """The outermost axis that is not taken and yields that many parts, or else the longest."""
    free = [axis for axis in range(-len(shape), 0) if axis not in taken]
    return max(free, key=lambda axis: min(shape[axis], count), default=None)
