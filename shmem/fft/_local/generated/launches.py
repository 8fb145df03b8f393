"""The pass that a generated kernel runs: its arrays as the structs of memory.h and kernels.h."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from shmem._device.arrays import Buffer
from shmem.fft._local.generated.source import Kernel, Line
from shmem.fft._local.generated.tiling import LINE_BYTES
from shmem.fft._planning.passes import Pass, Where, narrowed
from shmem.fft._planning.problem import Form, transformed
from shmem.fft._planning.routing import Routing
from shmem.fft._planning.views import PEER_TABLE, VERDICT, Action, Address, Launch, View, equal_parts

if TYPE_CHECKING:
    from shmem.fft._local.generated.generator import Generator

_LOOPS = 3
_MAX_THREADS = 1 << 31  # of a launch: HIP counts them in 32 bits, and so do the kernels their lines


class _Side(NamedTuple):
    """Strides in the kernel's elements."""

    strides: tuple[int, ...]
    outer: tuple[int, ...]
    is_routed: bool = False

    def words(self, axis: int, loops: Sequence[int]) -> list[int]:
        rest = [0] * (_LOOPS - len(loops))
        inner, outer = ([numbers[a] for a in loops] + rest for numbers in (self.strides, self.outer))
        return [self.strides[axis], *inner, *outer, self.is_routed]


class GeneratedPass(Pass):
    def __init__(self, generator: Generator, kernel: Kernel) -> None:
        self._generator, self.kernel, self._scale = generator, kernel, 1.0
        self._first, self._last = kernel.lines[0], kernel.lines[-1]
        self._loads: Routing | None = None
        self._stores: Routing | None = None
        self._lag: int | None = None
        self.axes = tuple(dict.fromkeys(line.transform.axis for line in kernel.lines))
        self.in_place = not any(line.transform.truncates or line.transform.kind == "rfft" for line in kernel.lines)
        self.load_axis = self._routable(0, self._first.dtype)
        self.store_axis = self._routable(-1, self._last.result_dtype)

    def _routable(self, number: int, dtype: np.dtype[Any]) -> int | None:
        """Links are slow for less than a cache line."""
        line, tile = self.kernel.lines[number], self.kernel.tilings[number]
        is_wide = not line.across or tile.lines * dtype.itemsize >= LINE_BYTES
        return line.transform.axis if dtype.kind == "c" and is_wide else None

    def result(self, form: Form) -> Form:
        return transformed(form, (line.transform for line in self.kernel.lines))

    def scaled(self, factor: float) -> Pass:
        twin = copy.copy(self)
        twin._scale *= factor
        return twin

    def routed(self, loads: Routing | None = None, stores: Routing | None = None) -> Pass:
        twin = copy.copy(self)
        twin._loads, twin._stores, twin.in_place = loads, stores, False
        return twin

    def with_lag(self, planes: int) -> GeneratedPass:
        """The same pass with its second axis so many planes behind the first. The ring holds twice as many."""
        twin = copy.copy(self)
        twin._lag = planes
        return twin

    def objection(self, dst: View, src: View) -> Literal["source", "result"] | None:
        if not _can_pair(self._first, src):
            return "source"
        return None if _can_pair(self._last, dst) else "result"

    def compile(self, dst: View, src: View, where: Where) -> list[Action]:
        loops = [a for a in range(-1, -len(dst.shape) - 1, -1) if a not in self.axes and dst.shape[a] > 1]
        is_deep = len(loops) + len(self.axes) - 1 > _LOOPS
        if not is_deep and (not loops or self._blocks(dst, src) * self.kernel.threads < _MAX_THREADS):
            return [self._launch(dst, src, where, loops)]
        axis = (min if is_deep else max)(loops, key=dst.shape.__getitem__)
        return [
            action
            for indices in equal_parts(dst.shape[axis], dst.shape[axis] if is_deep else 2)
            for action in self.compile(dst.part(axis, indices), src.part(axis, indices), narrowed(where, axis, indices))
        ]

    def _blocks(self, dst: View, src: View) -> int:
        """An upper bound on the number of blocks that this pass launches."""
        planes = math.prod(n for axis, n in enumerate(dst.shape, -len(dst.shape)) if axis not in self.axes)
        if self.kernel.kind != "two_axes":
            return 2 * planes // self.kernel.tilings[0].lines + 1
        return 4 * planes * (max(*dst.shape[-2:], *src.shape[-2:]) // min(t.lines for t in self.kernel.tilings) + 1)

    def _launch(self, dst: View, src: View, where: Where, loops: Sequence[int]) -> Action:
        kernel, routing = self.kernel, self._loads or self._stores
        source, result = _side(self._first, src, self._loads), _side(self._last, dst, self._stores)
        held: list[Buffer] = []
        if kernel.kind == "two_axes":
            phases, ring, blocks = self._two_phases(dst, src, loops, source, result, held)
        else:
            lengths, lines = [dst.shape[axis] for axis in loops] or [1], kernel.tilings[0].lines
            pitch = self._pitch(lengths[0], result, loops)
            phases = [*_phase(pitch, lengths, self.axes[0], loops, source, result), *[0] * 20]
            ring, blocks = [0] * 6, -(-pitch * math.prod(lengths[1:]) // lines)
        function, constants = self._generator.loaded(kernel)
        if routing:
            held.append(self._generator.upload(self._routes(routing, where)))
        tables = constants.address, held[-1].address if routing else 0
        arrays = Address(dst.area, 0 if self._stores else dst.offset), Address(src.area, src.offset)
        head = [*arrays, Address(VERDICT), Address(PEER_TABLE) if routing and routing.remote else 0]
        words: list[Any] = [*head, *tables, int(np.float64(self._scale).view(np.int64)), *phases, *ring]
        return Launch(function, (blocks, 1, 1), (kernel.threads, 1, 1), [words], (constants, held), kernel.shared_bytes)

    def _pitch(self, length: int, result: _Side, loops: Sequence[int]) -> int:
        """Where the result's rows begin at cache lines, so do the tiles."""
        step = LINE_BYTES // self.kernel.dtype.itemsize
        strides = [result.strides[axis] for axis in (self.axes[0], *loops[1:])]
        strides += [piece.width for piece in self._stores.pieces] if self._stores else []
        is_aligned = self._last.across and length > step and not any(stride % step for stride in strides)
        return _round_up(length, step) if is_aligned else length

    def _two_phases(
        self, dst: View, src: View, loops: Sequence[int], source: _Side, result: _Side, held: list[Buffer]
    ) -> tuple[list[int], list[int], int]:
        kernel, (early, late) = self.kernel, self.axes
        plane = self._first.transform.result(src.form).shape[-2:]
        row = _round_up(plane[1], LINE_BYTES // kernel.dtype.itemsize)
        zeros, lengths = (0,) * len(dst.shape), [dst.shape[axis] for axis in loops]
        middle = _Side((*zeros[2:], row, 1), zeros)
        tiles = [-(-plane[axis] // tile.lines) for axis, tile in zip((late, early), kernel.tilings, strict=True)]
        pitches = [count * tile.lines for count, tile in zip(tiles, kernel.tilings, strict=True)]
        phases = _phase(pitches[0], [plane[late], *lengths], early, [late, *loops], source, middle)
        phases += _phase(pitches[1], [plane[early], *lengths], late, [early, *loops], middle, result)

        planes, slot = math.prod(lengths), plane[0] * row
        lag = min(self._lag or self._generator.lag(kernel, sum(tiles), slot * kernel.dtype.itemsize), planes)
        slots = min(2 * lag, planes)
        tickets = self._generator.upload(np.zeros(1 + planes, np.int64))
        ring = self._generator.ring(slots * slot * kernel.dtype.itemsize)
        held += tickets, ring
        return phases, [planes, lag, slots, tickets.address, slot, ring.address], (planes + lag) * sum(tiles)

    def _routes(self, routing: Routing, where: Where) -> Any:
        """`Routes::table`, for the lines from the start of `where` on."""
        corner = [(part.start or 0) - first for part, first in zip(where, routing.origin, strict=True)]
        inner, outer = (int(np.dot(corner, numbers)) for numbers in (routing.strides, routing.outer))
        table = np.zeros((max(piece.indices.stop for piece in routing.pieces), 2), np.int64)
        for indices, peer, offset, width in routing.pieces:
            elements = inner + outer * width + np.arange(len(indices)) * routing.strides[routing.axis]
            table[indices, 0] = offset + elements * self.kernel.dtype.itemsize
            table[indices, 1] = (self._generator.place(peer) if routing.remote else 0) << 32 | width
        return table


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _is_paired(line: Line, view: View) -> bool:
    return line.is_halved and view.dtype.kind == "f"


def _can_pair(line: Line, view: View) -> bool:
    """Whether its real numbers lie like complex ones, if the kernel takes them so."""
    steps = (stride for stride, n in zip(view.strides[:-1], view.shape, strict=False) if n > 1)
    itemsize = view.dtype.itemsize
    return not _is_paired(line, view) or (
        view.strides[-1] == itemsize and not any(n % (2 * itemsize) for n in (view.offset, *steps))
    )


def _side(line: Line, view: View, routing: Routing | None) -> _Side:
    if routing:
        return _Side(routing.strides, routing.outer, True)
    strides = [stride // view.dtype.itemsize for stride in view.strides]
    if _is_paired(line, view):
        strides = [*(stride // 2 for stride in strides[:-1]), 1]
    return _Side(tuple(strides), (0,) * len(strides))


def _phase(pitch: int, lengths: Sequence[int], axis: int, loops: Sequence[int], *sides: _Side) -> list[int]:
    return [pitch, *lengths, *[1] * (_LOOPS - len(lengths)), *(n for side in sides for n in side.words(axis, loops))]
