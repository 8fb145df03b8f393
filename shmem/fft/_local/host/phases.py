"""The transform along one axis, as the structs of native/fft/phase.h: its loops, and how it should meet the memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmem.fft._local.host.routines import Compiled, End
from shmem.fft._planning.problem import real_dtype
from shmem.fft._planning.views import WORKSPACE, Address, View, aligned

PLANE = -1
"""In place of an area: the plane between two phases."""

CACHE_LINE = 64

_FETCHED_BYTES = 2 << 20  # of an array, below which it is probably in the cache
_STREAMED_BYTES = 8 << 20  # of a result, from which it would only crowd the cache
_LEAST_STREAMED_RUN = 256  # bytes. In shorter ones, streaming is slower than the cache
_ROW_BYTES = 1024  # that the lines of a group should take side by side, for the memory to be fast
_LEAST_GROUP_BYTES, _MOST_GROUP_BYTES = 16 << 10, 2 << 20  # of its tiles
_STAGED_ROWS = 16  # as in phase.cpp


class Piece(NamedTuple):
    """The stretch of every line that lies in one array."""

    view: View
    base: Address | None = None
    """The word with the address that the view's offset counts from, if it lies in a peer's workspace."""


class _Loop(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """Of each piece of the source, and then of the result."""


class _Side(NamedTuple):
    """The source or the result of a phase."""

    pieces: Sequence[Piece]
    strides: Sequence[Sequence[int]]
    """For each piece, those of the loops."""
    end: End
    has_rows: bool
    """The lines lie side by side."""
    is_wide: bool
    """All tiles of a group move together, so that the rows are long."""
    is_fetched: bool
    """Into the cache, ahead of its use."""
    is_streamed: bool
    """Around the cache."""

    def record(self, axis: int, span: Callable[[Address], Any]) -> tuple[Any, ...]:
        pieces = [
            (span(Address(view.area, view.offset)), base and span(base), view.shape[axis], view.strides[axis], strides)
            for (view, base), strides in zip(self.pieces, self.strides, strict=True)
        ]
        dtype, (slots, legs, steps) = self.pieces[0].view.dtype, self.end
        manner = self.has_rows, self.is_wide, self.is_fetched, self.is_streamed
        return pieces, dtype.kind == "c", dtype.char in "fF", slots.ctypes.data, legs.ctypes.data, steps, *manner


class Phase:
    """`block_bytes` is the size of the whole result. All phases of the pass loop over the axes in `shared` together."""

    def __init__(
        self,
        vector_bytes: int,
        routine: Compiled,
        axis: int,
        scale: float,
        source: Sequence[Piece],
        result: Sequence[Piece],
        block_bytes: int,
        shared: Sequence[int] = (),
    ) -> None:
        self.real, self._routine, self._axis, self._scale = routine.real, routine, axis, scale
        self._lanes, self._tile_bytes = vector_bytes // self.real.itemsize, aligned(routine.size * vector_bytes)
        loops = _loops([piece.view for piece in (*source, *result)], axis, shared, self._lanes)
        self._lengths = [loop.length for loop in loops]
        strides = list(zip(*(loop.strides for loop in loops), strict=True))
        self._source = self._side(source, strides[: len(source)], routine.source)
        self._result = self._side(result, strides[len(source) :], routine.result)
        self._tiles = self._tiles_in_group()

        first, last = source[0].view, result[0].view
        self._row_bytes = self._tiles * self._lanes * last.dtype.itemsize
        run = self._row_bytes if self._result.has_rows else last.shape[axis] * last.strides[axis]
        if (first.area, first.offset) == (last.area, last.offset):  # in place, the loads fetch it
            self._result = self._result._replace(is_fetched=False)
        elif self._result.is_fetched and block_bytes >= _STREAMED_BYTES and run >= _LEAST_STREAMED_RUN:
            self._result = self._result._replace(is_fetched=False, is_streamed=True)

    def _side(self, pieces: Sequence[Piece], strides: Sequence[Sequence[int]], end: End) -> _Side:
        view = pieces[0].view
        has_rows = all(each[-1] == view.dtype.itemsize for each in strides)
        has_runs = has_rows or all(piece.view.strides[self._axis] == view.dtype.itemsize for piece in pieces)
        # Workspaces pass from one core's cache to another's, and a fused function's arrays come slice by slice.
        is_far = view.area >= WORKSPACE or (view.area != PLANE and view.end - view.offset >= _FETCHED_BYTES)
        end = end if has_rows and real_dtype(view.dtype) == self.real else end.plain()
        return _Side(pieces, strides, end, has_rows, has_rows and view.area != PLANE, has_runs and is_far, False)

    def _tiles_in_group(self) -> int:
        wanted = max(_LEAST_GROUP_BYTES // self._tile_bytes, 1)
        for side in self._source, self._result:
            if side.is_wide:
                filling = _ROW_BYTES // (self._lanes * side.pieces[0].view.dtype.itemsize)
                wanted = max(wanted, min(filling, _MOST_GROUP_BYTES // self._tile_bytes))
        total = -(-self._lengths[-1] // self._lanes)
        return -(-total // max(round(total / wanted), 1))  # even groups, since each fetches the memory of the next

    @property
    def group_bytes(self) -> int:
        return self._tile_bytes * (self._tiles if self._source.is_wide or self._result.is_wide else 1)

    @property
    def staging_bytes(self) -> int:
        if not self._result.is_streamed:
            return 0
        if self._result.has_rows:
            return _STAGED_ROWS * (self._row_bytes + CACHE_LINE)
        return self._lanes * self._routine.result.slots.size * self.real.itemsize

    def record(self, span: Callable[[Address], Any]) -> tuple[Any, ...]:
        source, result = (side.record(self._axis, span) for side in (self._source, self._result))
        steps = [
            (kind.value, len(slots), slots.ctypes.data, weights.ctypes.data, *butterflies)
            for kind, slots, weights, *butterflies in self._routine.steps
        ]
        return source, result, steps, self._lengths, self._tile_bytes, self._tiles, self._scale


def _loops(views: Sequence[View], axis: int, shared: Sequence[int], lanes: int) -> list[_Loop]:
    """The shared ones, and then the others in the order of the memory. The last runs across the lanes."""
    shape = views[0].shape
    loops = {a: _Loop(shape[a], tuple(view.strides[a] for view in views)) for a in range(-len(shape), 0)}
    own = [loop for a, loop in loops.items() if a != axis and a not in shared and loop.length > 1]
    joined: list[_Loop] = []
    for loop in sorted(own, key=lambda loop: -min(loop.strides[0], loop.strides[-1])):
        if joined and joined[-1].strides == tuple(stride * loop.length for stride in loop.strides):
            loop = loop._replace(length=loop.length * joined.pop().length)
        joined.append(loop)
    joined = joined or [_Loop(1, (0,) * len(views))]
    # The innermost that fills half of a tile, or else the longest.
    across = max(range(len(joined)), key=lambda number: (min(2 * joined[number].length, lanes), number))
    joined.append(joined.pop(across))
    return [*(loops[a] for a in shared), *joined]
