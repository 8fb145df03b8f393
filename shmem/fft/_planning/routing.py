"""Where the elements of a transformed line lie, when a kernel's own loads or stores are the transpose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._planning.problem import Form
from shmem.fft._planning.stages import Cut
from shmem.fft._planning.transposes import Parcel
from shmem.fft._planning.views import Order, View, dense_strides, memory_order


class Stretch(NamedTuple):
    """The indices of every line that belong to one peer, and where they lie."""

    indices: range
    peer: int
    offset: int
    """Of its first element, in bytes."""
    width: int
    """The stride, in elements, of the axis just outside the lines' own."""


class Routing(NamedTuple):
    """An array that is cut along an axis into pieces, which lie in one order and differ only in that axis's length."""

    axis: int
    pieces: list[Stretch]
    strides: tuple[int, ...]
    """In elements, of that axis and those inside it. The others have 0."""
    outer: tuple[int, ...]
    """The strides of those others, in a piece's width."""
    origin: tuple[int, ...]
    """The index of the first element in this rank's block."""
    remote: bool
    """The pieces lie in the peers' workspaces. Otherwise they lie in a send buffer."""


def turned_axes(old: Cut, new: Cut) -> tuple[int, int] | None:
    """The axis that a transpose splits and the one that it joins, if it does nothing else."""
    if not (isinstance(old, tuple) and isinstance(new, tuple)):
        return None
    changed = sorted((a for a in range(-len(old), 0) if old[a] != new[a]), key=old.__getitem__)
    if len(changed) != 2 or old[changed[0]] != 1 or new[changed[1]] != 1:
        return None
    return changed[0], changed[1]


def stays_within(cliques: NDArray[np.int64] | None, old: Cut, new: Cut, turned: tuple[int, int]) -> bool:
    """Whether all ranks that exchange data in that transpose have the same entry in `cliques`."""
    if cliques is None or not (isinstance(old, tuple) and isinstance(new, tuple)):
        return False
    rows = [np.moveaxis(cliques.reshape(grid), turned, (-2, -1)).reshape(-1, old[turned[1]]) for grid in (old, new)]
    return all((row == rows[0][:, :1]).all() for row in rows)


def to_peers(parcels: Sequence[Parcel], axis: int, form: Form, order: Order) -> Routing:
    """Sends each parcel of this rank's whole block to its place in a peer's workspace."""
    places = [parcel.remote for parcel in parcels if parcel.remote]
    offsets = [int(np.dot(corner, strides)) for corner, strides in places]
    origin = (0,) * len(form.shape)
    return _routing(parcels, axis, form, order, offsets, [strides for _, strides in places], origin, remote=True)


def to_send_buffer(
    parcels: Sequence[Parcel], axis: int, buffer: View, order: Order, origin: tuple[int, ...]
) -> Routing | None:
    """Lays a chunk's parcels one after another, each dense in that order.

    None if they cut any other axis, or cut this one otherwise than a grid does.
    """
    forms = [Form(parcel.shape, buffer.dtype) for parcel in parcels]
    if not forms or any(form != buffer.form.with_length(axis, form.shape[axis]) for form in forms):
        return None
    share, rest = divmod(buffer.shape[axis], len(forms))
    if any(parcel.corner[axis] != n * share + min(n, rest) for n, parcel in enumerate(parcels)):
        return None
    strides = [dense_strides(form, order) for form in forms]
    return _routing(parcels, axis, buffer.form, order, packed_offsets(parcels, buffer), strides, origin, False)


def packed_offsets(parcels: Sequence[Parcel], buffer: View) -> list[int]:
    sizes = (math.prod(parcel.shape) * buffer.dtype.itemsize for parcel in parcels)
    return list(itertools.accumulate(sizes, initial=buffer.offset))[:-1]


def _routing(
    parcels: Sequence[Parcel],
    axis: int,
    form: Form,
    order: Order,
    offsets: Sequence[int],
    strides: Sequence[tuple[int, ...]],
    origin: tuple[int, ...],
    remote: bool,
) -> Routing:
    ndim, itemsize = len(form.shape), form.dtype.itemsize
    axes = memory_order(ndim, order)
    outside = axes[: axes.index(axis % ndim)]
    pieces = []
    for parcel, offset, steps in zip(parcels, offsets, strides, strict=True):
        indices = range(parcel.corner[axis], parcel.corner[axis] + parcel.shape[axis])
        pieces.append(Stretch(indices, parcel.peer, offset, steps[outside[-1]] // itemsize if outside else 0))
    steps = strides[0] if strides else (1,) * ndim
    inner = tuple(0 if a in outside else steps[a] // itemsize for a in range(ndim))
    outer = tuple(steps[a] // steps[outside[-1]] if a in outside else 0 for a in range(ndim))
    return Routing(axis, pieces, inner, outer, origin, remote)
