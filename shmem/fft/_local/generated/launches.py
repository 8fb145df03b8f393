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
_WORDS = 55  # of `Launch` in kernels.h
_MAX_THREADS = 1 << 31  # of a launch: HIP counts them in 32 bits, and so do the kernels their lines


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
        resizes = any(transform.truncates or transform.pads for transform in self.transforms)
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
        sides = _side(self._first, src, self._loads), _side(self._last, dst, self._stores)
        function, constants = self._generator.loaded(kernel)
        held = [constants]
        routes: list[Any] = [0, 0, 0]
        places = [dst.offset]
        if routing:
            table = self._routes(routing, where)
            held.append(self._generator.upload(table))
            routes = [held[-1].address, held[-1].address + table[:-1].nbytes, 0]
            if routing.remote:
                first, *others = (piece.peer - self._generator.first_peer for piece in routing.pieces)
                routes[1:] = Address(PEER_TABLE, 8 * first), others[0] - first if others else 0
            places = table[:-1, 0].tolist() if self._stores else places
        arrays = (Address(view.area, 0 if r else view.offset) for view, r in ((dst, self._stores), (src, self._loads)))
        scale = int(np.float64(self._scale).view(np.int64))
        head = [*arrays, Address(VERDICT), constants.address, *routes, scale]

        lead = self._lead(sides[1], places, loops) if dst.shape[-1] * self._result.itemsize > 2 * LINE_BYTES else None
        if kernel.kind == "two_axes":
            runs = self._two_axes(dst, src, loops, *sides, lead, held)
        else:
            lengths = [dst.shape[axis] for axis in loops] or [1]
            pitch = lengths[0] if lead is None else _round_up(lead + lengths[0], LINE_BYTES // self._result.itemsize)
            phases, lines = _phase(pitch, lead, lengths, self.axes[0], loops, *sides), pitch * math.prod(lengths[1:])
            runs = self._split(lines, held) if kernel.kind == "split" else [(-(-lines // kernel.tilings[0].lines), [])]
            runs = [(blocks, [*phases, *[0] * len(phases), *words]) for blocks, words in runs]
        block, shared_bytes = (kernel.threads, 1, 1), kernel.shared_bytes
        return [
            Launch(function, (blocks, 1, 1), block, [_filled([*head, *words])], held, shared_bytes, early=True)
            for blocks, words in runs
        ]

    def _lead(self, result: _Side, places: Sequence[int], loops: Sequence[int]) -> int | None:
        """How many elements into a cache line all rows of the result begin, if they do, and if tiles should mind it."""
        itemsize = self._result.itemsize
        strides = [result.strides[axis] for axis in (*self.axes, *loops) if axis != -1]
        strides += [piece.width for piece in self._stores.pieces] if self._stores else []
        leads = {place % LINE_BYTES // itemsize for place in places}
        is_even = len(leads) == 1 and not any(stride * itemsize % LINE_BYTES for stride in strides)
        return leads.pop() if is_even and self._last.is_strided and self._result.kind == "c" else None

    def _two_axes(
        self,
        dst: View,
        src: View,
        loops: Sequence[int],
        source: _Side,
        result: _Side,
        lead: int | None,
        held: list[Buffer],
    ) -> list[tuple[int, list[int]]]:
        """The launch's blocks, and its words from the phases on."""
        kernel, (early, late) = self.kernel, self.axes
        plane = self._first.transform.result(src.form).shape[-2:]
        row = _round_up(plane[1], LINE_BYTES // kernel.dtype.itemsize)
        zeros, lengths = (0,) * len(dst.shape), [dst.shape[axis] for axis in loops]
        middle = _Side((*zeros[2:], row, 1), zeros)
        lines = plane[late], (lead or 0) + plane[early]
        tiles = [-(-count // tile.lines) for count, tile in zip(lines, kernel.tilings, strict=True)]
        pitches = [count * tile.lines for count, tile in zip(tiles, kernel.tilings, strict=True)]
        phases = _phase(pitches[0], 0, [plane[late], *lengths], early, [late, *loops], source, middle)
        phases += _phase(pitches[1], lead, [plane[early], *lengths], late, [early, *loops], middle, result)
        planes, slot = math.prod(lengths), plane[0] * row
        blocks, ring = self._ring(tiles, planes, self._pace.lag, slot, held)
        return [(blocks, phases + ring)]

    def _split(self, lines: int, held: list[Buffer]) -> list[tuple[int, list[int]]]:
        """For each launch its blocks, and its words from the ring on."""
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

    def _routes(self, routing: Routing, where: Where) -> NDArray[np.int64]:
        """`Routes::table`, for the lines from the start of `where` on. A row of zeros follows, as a base."""
        corner = [(part.start or 0) - first for part, first in zip(where, routing.origin, strict=True)]
        inner, outer = (int(np.dot(corner, numbers)) for numbers in (routing.strides, routing.outer))
        itemsize, step = (self._source if self._loads else self._result).itemsize, routing.strides[routing.axis]
        rows = [
            (offset + (inner + outer * width - indices.start * step) * itemsize, width)
            for indices, _, offset, width in routing.pieces
        ]
        return np.array([*rows, (0, 0)], np.int64)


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


def _phase(
    pitch: int, lead: int | None, lengths: Sequence[int], axis: int, loops: Sequence[int], *sides: _Side
) -> list[int]:
    return [
        pitch,
        lead or 0,
        *lengths,
        *[1] * (_LOOPS - len(lengths)),
        *(n for side in sides for n in side.words(axis, loops)),
    ]
