"""The pass that a generated kernel runs: its arrays as the structs of memory.h and kernels.h."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem._device.arrays import Buffer
from shmem.fft._local.generated.kernels import Kernel, Pace
from shmem.fft._local.generated.lines import Line
from shmem.fft._local.generated.tiling import LINE_BYTES
from shmem.fft._planning.passes import Pass, Where, narrowed
from shmem.fft._planning.problem import Form, transformed
from shmem.fft._planning.routing import Routing
from shmem.fft._planning.views import PEER_TABLE, VERDICT, Action, Address, Launch, View, equal_parts

if TYPE_CHECKING:
    from shmem.fft._local.generated.generator import Generator

_LOOPS = 3
_WORDS = 41  # of `Launch` in kernels.h
_MAX_THREADS = 1 << 31  # of a launch: HIP counts them in 32 bits, and so do the kernels their lines

_Run = tuple[int, list[int]]
"""The blocks of a launch, and its words from the nests on."""


class _Side(NamedTuple):
    """Strides in the kernel's elements."""

    strides: tuple[int, ...]
    outer: tuple[int, ...]

    def words(self, axis: int, loops: Sequence[int]) -> list[int]:
        rest = [0] * (_LOOPS - len(loops))
        inner, outer = ([numbers[a] for a in loops] + rest for numbers in (self.strides, self.outer))
        return [self.strides[axis], *inner, *outer]


class GeneratedPass(Pass):
    def __init__(self, generator: Generator, kernel: Kernel, pace: Pace) -> None:
        self._generator, self.kernel, self.transforms, self._scale = generator, kernel, kernel.transforms, 1.0
        self._first, self._last = kernel.lines[0], kernel.lines[-1]
        self._source, self._result = self._first.stored[0], self._last.stored[1]
        self._loads: Routing | None = None
        self._stores: Routing | None = None
        self._pace = pace
        self.axes = tuple(transform.axis for transform in self.transforms)
        resizes = any(transform.is_partial for transform in self.transforms)
        self.in_place = self._source == self._result and not resizes
        self.load_axis = self.axes[0] if self._source.kind == "c" else None
        self.store_axis = self.axes[-1] if self._result.kind == "c" else None

    def result(self, form: Form) -> Form:
        return Form(transformed(form, self.transforms).shape, self._result)

    def scaled(self, factor: float) -> Pass:
        twin = copy.copy(self)
        twin._scale *= factor
        return twin

    def routed(self, loads: Routing | None = None, stores: Routing | None = None) -> Pass:
        twin = copy.copy(self)
        twin._loads, twin._stores, twin.in_place = loads, stores, False
        source, result = (len(routing.pieces) if routing else 0 for routing in (loads, stores))
        twin.kernel = self.kernel._replace(pieces=(source, result))
        return twin

    def anew(self, pace: Pace) -> GeneratedPass:
        """A pass of the same kernel with that pace, and with no scale."""
        return GeneratedPass(self._generator, self.kernel, pace)

    def objection(self, dst: View, src: View) -> Literal["source", "result"] | None:
        if not (self._loads or _suits(self._first, src)):
            return "source"
        return None if self._stores or _suits(self._last, dst) else "result"

    def compile(self, dst: View, src: View, where: Where) -> list[Action]:
        loops = [a for a in range(-1, -len(dst.shape) - 1, -1) if a not in self.axes and dst.shape[a] > 1]
        is_deep = len(loops) + len(self.axes) - 1 > _LOOPS
        if not is_deep and (not loops or self._blocks(dst) * self.kernel.threads < _MAX_THREADS):
            return self._launches(dst, src, where, loops)
        axis = (min if is_deep else max)(loops, key=dst.shape.__getitem__)
        return [
            action
            for indices in equal_parts(dst.shape[axis], dst.shape[axis] if is_deep else 2)
            for action in self.compile(dst.part(axis, indices), src.part(axis, indices), narrowed(where, axis, indices))
        ]

    def _blocks(self, dst: View) -> int:
        """An upper bound on the number of blocks in a launch."""
        kernel, narrowest = self.kernel, min(tile.lines for tile in self.kernel.tilings)
        planes = math.prod(n for axis, n in enumerate(dst.shape, -len(dst.shape)) if axis not in self.axes)
        if kernel.kind == "two_axes":
            return 4 * planes * (max(transform.length for transform in self.transforms) // narrowest + 1)
        parts = sum(line.parts for line in kernel.lines)
        return (3 if kernel.kind == "one_axis" else 16) * planes * parts // narrowest + 1

    def _launches(self, dst: View, src: View, where: Where, loops: Sequence[int]) -> list[Action]:
        kernel, routing = self.kernel, self._loads or self._stores
        function, constants = self._generator.loaded(kernel)
        held, routes, places = [constants], [0, 0, 0], [dst.offset]
        if routing:
            table = self._table(routing, where)
            routes, places = self._routes(routing, table, held), table[:-1, 0].tolist() if self._stores else places
        ends = (dst, self._stores), (src, self._loads)  # the table of a routed one has its offset
        words: list[Any] = [Address(view.area, 0 if routed else view.offset) for view, routed in ends]
        words += Address(VERDICT), constants.address, *routes, int(np.float64(self._scale).view(np.int64))
        result = _side(self._last, dst, self._stores)
        words += _side(self._first, src, self._loads).words(self.axes[0], [*self.axes[1:], *loops])
        words += result.words(self.axes[-1], [*self.axes[:-1], *loops])

        lead, lengths = self._lead(dst, result, places, loops), [dst.shape[axis] for axis in loops]
        runs = self._planes(src, lengths, lead, held) if kernel.kind == "two_axes" else self._lines(lengths, lead, held)
        block, shared_bytes = (kernel.threads, 1, 1), kernel.shared_bytes
        early = self._generator.target.launches_early(runs[0][0] * kernel.threads)
        return [
            Launch(function, (blocks, 1, 1), block, [_filled(words + rest)], held, shared_bytes, early)
            for blocks, rest in runs
        ]

    def _lead(self, dst: View, result: _Side, places: Sequence[int], loops: Sequence[int]) -> int | None:
        """How many elements into a cache line all rows of the result begin, if they do, and if tiles should mind it."""
        itemsize = self._result.itemsize
        if not self._last.is_strided or self._result.kind != "c" or dst.shape[-1] * itemsize <= 2 * LINE_BYTES:
            return None
        strides = [result.strides[axis] for axis in (*self.axes, *loops) if axis != -1]
        strides += [piece.width for piece in self._stores.pieces] if self._stores else []
        leads = {place % LINE_BYTES // itemsize for place in places}
        return leads.pop() if len(leads) == 1 and not any(n * itemsize % LINE_BYTES for n in strides) else None

    def _planes(self, src: View, lengths: Sequence[int], lead: int | None, held: list[Buffer]) -> list[_Run]:
        kernel, (early, late) = self.kernel, self.axes
        plane = self._first.transform.result(src.form).shape[-2:]
        row, tiles, nests = _round_up(plane[1], LINE_BYTES // kernel.dtype.itemsize), [], []
        for count, before, tile in zip((plane[late], plane[early]), (0, lead or 0), kernel.tilings, strict=True):
            tiles.append(-(-(before + count) // tile.lines))
            nests += _nest(tiles[-1] * tile.lines, before, [count, *lengths])
        blocks, ring = self._ring(tiles, math.prod(lengths), self._pace.lag, plane[0] * row, held)
        return [(blocks, [*nests, *ring, row])]

    def _lines(self, lengths: Sequence[int], lead: int | None, held: list[Buffer]) -> list[_Run]:
        inner, *outer = lengths or [1]
        pitch = inner if lead is None else _round_up(lead + inner, LINE_BYTES // self._result.itemsize)
        nest, lines = _nest(pitch, lead or 0, [inner, *outer]), pitch * math.prod(outer)
        if self.kernel.kind == "one_axis":
            return [(-(-lines // self.kernel.tilings[0].lines), nest)]
        return [(blocks, [*nest, *[0] * len(nest), *words]) for blocks, words in self._split(lines, held)]

    def _split(self, lines: int, held: list[Buffer]) -> list[_Run]:
        """Their words begin with the ring."""
        kernel, (lag, widest), step = self.kernel, self._pace, self._first.width
        width = min(widest, _round_up(len(equal_parts(lines, -(-lines // widest))[0]), step))
        tiles, slices, slot = kernel.tiles(width), -(-lines // width), width * self._first.whole
        if lag:
            blocks, ring = self._ring(tiles, slices, lag, slot, held)
            return [(blocks, [*ring, width])]
        held.append(self._generator.slots(slot * kernel.dtype.itemsize))
        return [
            (blocks, [0, 0, 0, 0, slot, held[-1].address, width, phase, number])
            for number in range(slices)
            for phase, blocks in enumerate(tiles)
        ]

    def _ring(
        self, tiles: Sequence[int], slices: int, lag: int, slot: int, held: list[Buffer]
    ) -> tuple[int, list[int]]:
        """Its blocks, and its words as far as the slots. `tiles` are those of each phase in a slice."""
        lag = min(lag, slices)
        slots = min(len(tiles) * lag, slices)
        tickets = self._generator.upload(np.zeros(1 + len(tiles) * slices, np.int64))
        memory = self._generator.slots(slots * slot * self.kernel.dtype.itemsize)
        held += tickets, memory
        blocks = (slices + (len(tiles) - 1) * lag) * sum(tiles)
        return blocks, [slices, lag, slots, tickets.address, slot, memory.address]

    def _table(self, routing: Routing, where: Where) -> NDArray[np.int64]:
        """`Routes::table`, for the lines from the start of `where` on. A row of zeros follows, as a base."""
        corner = [(part.start or 0) - first for part, first in zip(where, routing.origin, strict=True)]
        inner, outer = (int(np.dot(corner, numbers)) for numbers in (routing.strides, routing.outer))
        itemsize, step = (self._source if self._loads else self._result).itemsize, routing.strides[routing.axis]
        rows = [
            (offset + (inner + outer * width - indices.start * step) * itemsize, width)
            for indices, _, offset, width in routing.pieces
        ]
        return np.array([*rows, (0, 0)], np.int64)

    def _routes(self, routing: Routing, table: NDArray[np.int64], held: list[Buffer]) -> list[Any]:
        """The words of `Routes`. The ranks along one axis of a grid are evenly spaced."""
        held.append(self._generator.upload(table))
        if not routing.remote:
            return [held[-1].address, held[-1].address + table[:-1].nbytes, 0]
        first, *others = (piece.peer - self._generator.first_peer for piece in routing.pieces)
        return [held[-1].address, Address(PEER_TABLE, 8 * first), others[0] - first if others else 0]


def _filled(words: list[Any]) -> list[Any]:
    return words + [0] * (_WORDS - len(words))


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _is_paired(line: Line, view: View) -> bool:
    return line.is_halved and view.dtype.kind == "f"


def _suits(line: Line, view: View) -> bool:
    """Whether a line along the last axis is contiguous, and its real numbers lie like complex ones if it pairs them."""
    itemsize, steps = view.dtype.itemsize, (s for s, n in zip(view.strides[:-1], view.shape, strict=False) if n > 1)
    if not line.is_strided and view.shape[-1] > 1 and view.strides[-1] != itemsize:
        return False
    return not (_is_paired(line, view) and any(n % (2 * itemsize) for n in (view.offset, *steps)))


def _side(line: Line, view: View, routing: Routing | None) -> _Side:
    if routing:
        return _Side(routing.strides, routing.outer)
    strides = [stride // view.dtype.itemsize for stride in view.strides]
    if _is_paired(line, view):
        strides = [*(stride // 2 for stride in strides[:-1]), 1]
    return _Side(tuple(strides), (0,) * len(strides))


def _nest(pitch: int, lead: int, lengths: Sequence[int]) -> list[int]:
    return [pitch, lead, *lengths, *[1] * (_LOOPS - len(lengths))]
