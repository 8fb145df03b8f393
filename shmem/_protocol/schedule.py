"""A schedule: the boxes that this rank sends and receives in one exchange. Every collective is made of these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._device.arrays import FLAT
from shmem._device.dlpack import lacking_name
from shmem._protocol.signature import REDUCTIONS, dtype_code

ANY_MPI_ROUTE = "messages"
"""For `Schedule.via`: each peer's own MPI route, and the team's usual one for direct peers."""

BFLOAT16 = int.from_bytes(b"bf16", "little")
"""As in native/common/reduction.h."""

_ON_BYTES = {"sum": "or", "max": "or", "prod": "and", "min": "and"}  # what these come to for booleans


class Axis(NamedTuple):
    """Of a box that is sent, with its strides in bytes here and at the peer."""

    length: int
    step: int
    remote_step: int


class Box(NamedTuple):
    """Part of this rank's source or destination, and the peer at its other end."""

    peer: int
    nbytes: int
    shape: _host.Shape = FLAT
    start: int = 0
    """Where it begins among the bytes of `shape`."""
    remote: _host.Shape | None = None
    """For a send of a strided schedule: where the box lies in the peer's destination."""
    axes: tuple[Axis, ...] = ()
    """With `remote`: the axes that the two shapes had before each was simplified."""

    @classmethod
    def within(
        cls,
        peer: int,
        extents: Sequence[int],
        itemsize: int,
        corner: Sequence[int],
        strides: Sequence[int],
        remote: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> Box:
        """The elements from index `corner` on, in an array with those strides. `remote` has the peer's two."""

        def shape(index: Sequence[int], steps: Sequence[int]) -> _host.Shape:
            return _host.Shape(extents, steps, itemsize, sum(i * step for i, step in zip(index, steps, strict=True)))

        axes = tuple(map(Axis, extents, strides, remote[1])) if remote else ()
        return cls(peer, math.prod(extents) * itemsize, shape(corner, strides), 0, remote and shape(*remote), axes)


class Reduction(NamedTuple):
    dtype: np.dtype[Any]
    op: str

    @property
    def native(self) -> tuple[int, int] | None:
        """As native code names it, or None if that is left to NumPy or CuPy."""
        dtype, op = (np.dtype("u1"), _ON_BYTES.get(self.op, self.op)) if self.dtype.kind == "b" else self
        pair = BFLOAT16 if self.is_bfloat16 else dtype_code(dtype), REDUCTIONS[op]
        return pair if _host.can_reduce(*pair) else None

    @property
    def is_bfloat16(self) -> bool:
        return lacking_name(self.dtype) == "bfloat16"

    @property
    def rounds_once(self) -> bool:
        """Whether the result of one fold must not be folded again, since that would round it to bfloat16 twice."""
        return self.is_bfloat16 and self.op in ("sum", "prod")

    def in_float32(self) -> Reduction:
        return Reduction(np.dtype(np.float32), self.op)


@dataclass(slots=True)
class Schedule:
    """Names only the peers that this rank talks to, itself included. The boxes of a peer travel in their order.

    Every rank of the team runs a schedule of its own in each exchange, be it empty.
    """

    sends: Sequence[Box] = ()
    receives: Sequence[Box] = ()
    strided: bool = False
    """Each box has a shape of its own, and each send a `remote`.

    Otherwise all sends share one shape, all receives another, and a direct peer has one box each way at most.
    Over MPI, both ends must then cut their traffic into the same boxes.
    """
    exposed: bool = True
    """Peers may store into the destination. Not so if it has other strides than they expect."""
    in_place: bool = False
    """What arrives from a peer overwrites what goes to it."""
    counted: bool = False
    """The call's signature does not fix the sizes, so the verdict compares them pair by pair."""
    reduction: Reduction | None = None
    """All receives lie in one place, and are folded there. Only among ranks whose direct route `can_fold`."""
    of_halo: bool = False
    """It has many boxes, most of them small, and both ends have the same."""
    among_neighbours: bool = False
    """The verdict, and so the wait, involves only the team's neighbours of this rank."""
    followed: bool = False
    """By another exchange among neighbours in the same call, of which only the last fails over a dispute.

    So neighbours that agree get the data of all. Only on an all-direct team, whose ranks must all have as many.
    """
    fences: bool = False
    """Waits for the stream's earlier work although it moves nothing."""
    awaited: bool = False
    """The host waits for its verdict, even if a kernel finds that."""
    via: str | None = None
    """An MPI route for all peers, in place of the team's routes. Ranks with no boxes need not run it."""
    streaming: bool = False
    """Part of a transfer that is too large for the host's cache."""
    beside_messages: bool = False
    """The direct route's share of an exchange in which this rank also uses MPI."""

    def __post_init__(self) -> None:
        self.sends = [box for box in self.sends if box.nbytes]
        self.receives = [box for box in self.receives if box.nbytes]


def by_peer(boxes: Sequence[Box]) -> dict[int, list[Box]]:
    groups: dict[int, list[Box]] = {}
    for box in boxes:
        groups.setdefault(box.peer, []).append(box)
    return groups


def bytes_by_peer(boxes: Sequence[Box]) -> dict[int, int]:
    totals: dict[int, int] = {}
    for box in boxes:
        totals[box.peer] = totals.get(box.peer, 0) + box.nbytes
    return totals
