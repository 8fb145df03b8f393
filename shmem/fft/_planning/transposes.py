"""The transpose between two stages: a redistribution whose arrays may hold wide spectra, in any order of axes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmem.fft._planning.problem import Form, Transform
from shmem.fft._planning.views import WORKSPACE, Order, View, dense
from shmem.layout._blocks import Block, Decomposition, common, extents
from shmem.layout._redistribution import Redistribution, corner_in


class Storage(NamedTuple):
    """How every rank keeps its block on one side of a transpose."""

    blocks: Decomposition
    wide: tuple[Transform, ...]
    """The axes that hold a wide spectrum, of which only the kept modes travel."""
    order: Order
    row_multiple: int = 1
    """Rows are padded to a multiple of so many elements."""

    def view(self, block: Form) -> View:
        """The array that holds a block, at the start of the workspace."""
        for transform in self.wide:
            block = block.with_length(transform.axis, transform.wide if block.shape[transform.axis] else 0)
        return dense(WORKSPACE, 0, block, self.order, -block.shape[-1] % self.row_multiple)

    def corner(self, block: Block, box: Block) -> tuple[int, ...]:
        """The index in that array of the first element of a box."""
        corner = corner_in(block, box)
        for transform in self.wide:
            start = box[transform.axis].start
            corner[transform.axis] = next(wide[start - kept.start] for kept, wide in transform.runs if start in kept)
        return tuple(corner)


class Parcel(NamedTuple):
    """A box that goes to a peer or comes from one. It has the leading axes too."""

    peer: int
    shape: tuple[int, ...]
    corner: tuple[int, ...]
    """In this rank's array. For a send, that array is the chunk."""
    remote: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For a send, the corner in the peer's array and that array's strides."""


class Transposition:
    """The parcels that one rank sends and receives for each chunk."""

    def __init__(self, rank: int, batch: tuple[int, ...], dtype: np.dtype[Any], source: Storage, target: Storage):
        self._source, self._target, self._dtype, self._wide = source, target, dtype, (*source.wide, *target.wide)
        self._boxes = Redistribution(rank, source.blocks, target.blocks, batch)

    def sends(self, axis: int, indices: range) -> Iterator[Parcel]:
        strides = functools.cache(lambda shape: self._target.view(Form(shape, self._dtype)).strides)
        for peer, shared, chunk, theirs in self._boxes.sends(axis, indices):
            for box in self._split(shared):
                remote = self._target.corner(theirs, box), strides(extents(theirs))
                yield Parcel(peer, extents(box), self._source.corner(chunk, box), remote)

    def receives(self, axis: int, indices: range) -> Iterator[Parcel]:
        for peer, shared, mine in self._boxes.receives(axis, indices):
            for box in self._split(shared):
                yield Parcel(peer, extents(box), self._target.corner(mine, box))

    def _split(self, box: Block) -> Iterator[Block]:
        """Cuts a box wherever the gap of a wide spectrum runs through it, and drops what is empty."""
        if not self._wide:
            return filter(all, [box])
        choices = [[indices] for indices in box]
        for transform in self._wide:
            pairs = itertools.product(choices[transform.axis], transform.runs)
            choices[transform.axis] = [common((indices,), (kept,))[0] for indices, (kept, _) in pairs]
        return filter(all, itertools.product(*choices))
