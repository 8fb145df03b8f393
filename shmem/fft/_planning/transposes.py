"""The boxes of the transpose between two stages. Only the peers that share data with this rank are looked at."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shmem.fft._planning.problem import Form, Transform
from shmem.fft._planning.views import Order, dense_strides
from shmem.layout._blocks import Block, Decomposition, common, extents


class Storage(NamedTuple):
    """How every rank keeps its block on one side of a transpose."""

    blocks: Decomposition
    wide: Sequence[Transform]
    """The axes that hold a wide spectrum, of which only the kept modes travel."""
    order: Order
    row_multiple: int = 1
    """Rows are padded to a multiple of so many elements."""

    def strides(self, block: Form) -> tuple[int, ...]:
        return dense_strides(self.form(block), self.order, -self.form(block).shape[-1] % self.row_multiple)

    def form(self, block: Form) -> Form:
        """That of the array which holds a block."""
        return functools.reduce(_widened, self.wide, block)

    def corner(self, box: Block, block: Block) -> tuple[int, ...]:
        """The index in that array of the first element of a box."""
        corner = [part.start - whole.start for part, whole in zip(box, block, strict=True)]
        for transform in self.wide:
            start = box[transform.axis].start
            corner[transform.axis] = next(wide[start - kept.start] for kept, wide in transform.runs if start in kept)
        return tuple(corner)


def _widened(form: Form, transform: Transform) -> Form:
    shape = list(form.shape)
    shape[transform.axis] = transform.wide if shape[transform.axis] else 0
    return Form(tuple(shape), form.dtype)


class Part(NamedTuple):
    """A box that goes to a peer or comes from one. It has the leading axes too."""

    peer: int
    shape: tuple[int, ...]
    corner: tuple[int, ...]
    """In this rank's array."""
    remote: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For a send, the corner in the peer's array and that array's strides."""


class Transposition:
    """Each rank sends its block in chunks: the same stretches of local indices along one axis."""

    def __init__(self, rank: int, batch: tuple[int, ...], form: Form, source: Storage, target: Storage) -> None:
        self._rank, self._batch, self._dtype = rank, tuple(map(range, batch)), form.dtype
        self.source, self.target = source, target

    def _whole(self, block: Block) -> Block:
        return (*self._batch, *block)

    @functools.cached_property
    def _receivers(self) -> list[tuple[int, Block, tuple[int, ...]]]:
        target, found = self.target, []
        strides = functools.cache(lambda shape: target.strides(Form(shape, self._dtype)))
        for peer, block in target.blocks.overlapping(self.source.blocks.block_of(self._rank)):
            found.append((peer, self._whole(block), strides(extents(self._whole(block)))))
        return found

    @functools.cached_property
    def _senders(self) -> list[tuple[int, Block]]:
        mine = self.target.blocks.block_of(self._rank)
        return [(peer, self._whole(block)) for peer, block in self.source.blocks.overlapping(mine)]

    def sends(self, axis: int, indices: range) -> Iterator[Part]:
        """Corners are those in the chunk."""
        chunk = _chunk(self._whole(self.source.blocks.block_of(self._rank)), axis, indices)
        for peer, block, strides in self._receivers:
            for box in self._boxes(chunk, block):
                yield Part(
                    peer, extents(box), self.source.corner(box, chunk), (self.target.corner(box, block), strides)
                )

    def receives(self, axis: int, indices: range) -> Iterator[Part]:
        mine = self._whole(self.target.blocks.block_of(self._rank))
        for peer, block in self._senders:
            for box in self._boxes(_chunk(block, axis, indices), mine):
                yield Part(peer, extents(box), self.target.corner(box, mine))

    def _boxes(self, chunk: Block, block: Block) -> Iterator[Block]:
        """What the two share, in boxes that no gap of a wide spectrum runs through."""
        choices = [[indices] for indices in common(chunk, block)]
        for transform in (*self.source.wide, *self.target.wide):
            pairs = itertools.product(choices[transform.axis], transform.runs)
            choices[transform.axis] = [common((indices,), (kept,))[0] for indices, (kept, _) in pairs]
        return (box for box in itertools.product(*choices) if all(box))


def _chunk(block: Block, axis: int, indices: range) -> Block:
    chunk = list(block)
    chunk[axis] = block[axis][indices.start : indices.stop]
    return tuple(chunk)
