"""Cutting boxes into tiles, each of which a block of the exchange kernel copies in one go."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmem._protocol.schedule import Axis, Box

WORDS = 2048  # in a tile, as native/kernels/device_copy.h has them in flight
_REACH = 1 << 29  # bytes along each axis of a tile, so that its offsets fit in 32 bits
TILE = np.dtype(
    [(name, "i8") for name in ("to", "from")]
    + [(name, "i4") for name in ("to_row", "to_plane", "from_row", "from_plane", "run", "rows", "bytes")]
    + [(name, "u2") for name in ("word", "place")]
)
"""As in native/common/protocol.h."""


def table(sends: Iterable[tuple[int, Box]]) -> NDArray[Any]:
    """For boxes with the places of their peers. Full tiles come first, and the boxes take turns among them."""
    turns = itertools.zip_longest(*(_cut(place, box) for place, box in sends))
    tiles = np.array([tile for turn in turns for tile in turn if tile], TILE)
    return np.take(tiles, np.argsort(-tiles["bytes"] // tiles["word"], kind="stable"))


def _cut(place: int, box: Box) -> Iterator[tuple[int, ...]]:
    """A tile has runs of contiguous bytes, in rows and planes along the box's two longest other axes."""
    assert box.remote is not None
    axes = [axis for axis in box.axes if axis.length > 1]
    run = box.nbytes // math.prod(axis.length for axis in axes)
    while axes and axes[-1].step == axes[-1].remote_step == run:
        run *= axes.pop().length
    word = math.gcd(16, run, box.shape.origin, box.remote.origin, *(step for axis in axes for step in axis[1:]))
    *outer, planes, rows = [Axis(1, 0, 0)] * 2 + sorted(axes, key=lambda axis: axis.length)
    if abs(planes.step) < abs(rows.step):
        planes, rows = rows, planes

    room, cuts = WORDS, []
    for length, step, remote_step in Axis(run // word, word, word), rows, planes:
        most = min(length, room, _REACH // max(abs(step), abs(remote_step), 1) or 1)
        room //= most
        cuts.append([(min(most, length - i), i * step, i * remote_step) for i in range(0, length, most)])
    cuts += [[(1, i * step, i * remote_step) for i in range(length)] for length, step, remote_step in outer]

    for pieces in itertools.product(*cuts[::-1]):
        counts, offsets, remote_offsets = zip(*pieces[::-1], strict=True)
        row, plane = (axis if n > 1 else Axis(1, 0, 0) for axis, n in zip((rows, planes), counts[1:], strict=False))
        corners = box.remote.origin + sum(remote_offsets), box.shape.origin + sum(offsets)
        steps = row.remote_step, plane.remote_step, row.step, plane.step
        yield *corners, *steps, counts[0] * word, counts[1], math.prod(counts) * word, word, place
