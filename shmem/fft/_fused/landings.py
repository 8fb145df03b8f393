"""Where the fields lie between two stages, and how they get from one to the other.

They land in the workspace on the side that is nearer the grid. Where it can, the other stage reaches straight into
the landings of its direct peers, in both directions. Only what is left travels in an exchange, all fields at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._protocol.schedule import Box as Sent
from shmem._protocol.schedule import Schedule
from shmem.fft._fused.tape import Shape
from shmem.fft._fused.turns import Box
from shmem.fft._local.generated.tiling import LINE_BYTES
from shmem.fft._planning import stages
from shmem.fft._planning.problem import Form
from shmem.fft._planning.stages import Cut, Stage
from shmem.fft._planning.views import WORKSPACE, Order, View, aligned, dense, memory_order
from shmem.layout._blocks import Block, common, extents

_STREAMING_BYTES = 8 << 20

Reach = Literal["none", "own", "direct"]
"""Whose landings a stage reaches itself: nobody's, its own rank's, or those of all direct ranks."""


class Piece(NamedTuple):
    """The part of a stage's block that belongs to one peer."""

    peer: int
    box: Box
    view: View
    """Of all fields, in the workspace of `holder`."""
    holder: int
    outside: Shape
    """For a kernel that reaches it: the axes that lie further out in memory than its lines, the outermost first."""


def padded(area: int, offset: int, form: Form, order: Order = ()) -> View:
    """Rows begin at cache lines, if that takes little memory."""
    padding = -form.shape[-1] % (LINE_BYTES // form.dtype.itemsize)
    return dense(area, offset, form, order, padding if 8 * padding <= form.shape[-1] else 0)


def within(view: View, block: Block, box: Block) -> View:
    """A part of the block that the view holds along its last axes."""
    for axis, (whole, part) in enumerate(zip(block, box, strict=True), -len(box)):
        view = view.part(axis, range(part.start - whole.start, part.stop - whole.start))
    return view


@dataclass
class Landing:
    """Between a stage and the one that follows it in a forward transform. It is the same on all ranks."""

    before: Stage
    after: Stage
    leading: Shape
    """The most fields that any sweep has, and the batch."""
    offset: int
    reach: Reach
    turned: tuple[int, int] | None
    """For a kernel that reaches the landings: the axis that is whole in them, and the one along its own lines."""
    cliques: NDArray[np.int64]

    @property
    def stays(self) -> bool:
        """Whether both stages have the same blocks, so that nothing moves."""
        return self.before.cut is self.after.cut

    @functools.cached_property
    def _order(self) -> Order:
        """A piece for a distant peer is then one message for each field, with nothing to pack on either side."""
        if self.turned is None:
            return ()
        axes, (split, joined) = range(-len(self.leading) - len(self.before.after.shape), 0), self.turned
        return (axes[0], split) if split != -1 else tuple(axis for axis in axes[:-1] if axis != joined)

    def _form(self, shape: Shape) -> Form:
        return Form((*self.leading, *shape), self.before.after.dtype)

    def _laid_out(self, offset: int, shape: Shape) -> View:
        is_padded = self.turned or (self.stays and self.reach == "own")
        return (padded if is_padded else dense)(WORKSPACE, offset, self._form(shape), self._order)

    def _block(self, cut: Cut, rank: int) -> Block:
        return stages.blocks_of(cut, self.before.after.shape).block_of(rank)

    def _room(self, cut: Cut) -> int:
        """The bytes that any rank's block fits in."""
        shape = stages.largest(cut, self.before.after).shape
        row = shape[-1] + min(shape[-1] // 8, -shape[-1] % (LINE_BYTES // self.before.after.dtype.itemsize))
        return aligned(self._form((*shape[:-1], row)).nbytes)

    @functools.cached_property
    def exchanges(self) -> bool:
        is_direct = self.reach == "direct" and bool((self.cliques == self.cliques[0]).all())
        return not (self.stays or is_direct)

    @functools.cached_property
    def end(self) -> int:
        return self.offset + self._room(self.before.cut) + self.exchanges * self._room(self.after.cut)

    def view(self, rank: int) -> View:
        """That rank's landing, which is the block of the stage before."""
        return self._laid_out(self.offset, extents(self._block(self.before.cut, rank)))

    def other_side(self, rank: int) -> View | list[Piece]:
        """Where that rank's block of the stage after it lies."""
        if self.stays:
            return self.view(rank)
        return self._buffer(rank) if self.reach == "none" else self._pieces(rank)

    def _buffer(self, rank: int) -> View:
        return self._laid_out(self.offset + self._room(self.before.cut), extents(self._block(self.after.cut, rank)))

    def _reaches(self, rank: int, peer: int) -> bool:
        return self.reach != "none" and (
            peer == rank or (self.reach == "direct" and self.cliques[peer] == self.cliques[rank])
        )

    def _meeting(self, rank: int, own: Cut, other: Cut) -> Sequence[tuple[int, Block, Block]]:
        """Each peer with its block, and the box that it shares with this rank's."""
        mine = self._block(own, rank)
        found = stages.blocks_of(other, self.before.after.shape).overlapping(mine)
        return [(peer, theirs, box) for peer, theirs in found if all(box := common(mine, theirs))]

    def _pieces(self, rank: int) -> list[Piece]:
        mine, pieces, buffer = self._block(self.after.cut, rank), [], self._buffer(rank)
        offset, ndim = buffer.offset, len(buffer.shape)
        axes = [axis - ndim for axis in memory_order(ndim, self._order)]
        outside = tuple(axes[1 : axes.index(self.turned[1])]) if self.turned else ()
        for peer, theirs, box in self._meeting(rank, self.after.cut, self.before.cut):
            if self._reaches(rank, peer):
                view, holder = within(self.view(peer), theirs, box), peer
            elif self.reach == "none":
                view, holder = within(buffer, mine, box), rank
            else:
                pads = self.turned is not None and -1 not in self.turned
                view = (padded if pads else dense)(WORKSPACE, offset, self._form(extents(box)), self._order)
                offset, holder = offset + view.shape[0] * view.strides[0], rank
            local = (range(b.start - m.start, b.stop - m.start) for b, m in zip(box, mine, strict=True))
            pieces.append(Piece(peer, (*map(range, self.leading[1:]), *local), view, holder, outside))
        return pieces

    def schedule(self, rank: int, fields: int, *, inverse: bool, via: str | None) -> Schedule:
        """Moves the first fields of the pieces that no stage reaches, and is the fence for the others."""
        ends: list[list[Sent]] = [[], []]
        can_store = self.reach != "direct" and via is None
        for peer, _, box in self._meeting(rank, self.before.cut, self.after.cut):
            if not self._reaches(peer, rank):
                there = None
                if can_store and not inverse and self.cliques[peer] == self.cliques[rank]:
                    there = next(piece.view for piece in self._pieces(peer) if piece.peer == rank)
                here = within(self.view(rank), self._block(self.before.cut, rank), box)
                ends[0] += self._boxes(peer, fields, here, there)
        if self.exchanges:
            pieces = {piece.peer: piece.view for piece in self._pieces(rank)}
            for peer, theirs, box in self._meeting(rank, self.after.cut, self.before.cut):
                if not self._reaches(rank, peer):
                    ends[1] += self._boxes(peer, fields, pieces[peer], within(self.view(peer), theirs, box))
        streaming = self.view(rank).form.nbytes >= _STREAMING_BYTES
        strided, fences = self.exchanges, self.reach == "direct"
        return Schedule(ends[inverse], ends[not inverse], strided, fences=fences, via=via, streaming=streaming)

    def _boxes(self, peer: int, fields: int, here: View, there: View | None) -> list[Sent]:
        """One for each field if that makes them contiguous. Padding travels too, unless rows are cut."""
        shape, itemsize, is_apart = [fields, *here.shape[1:]], here.dtype.itemsize, False
        if self.turned and -1 not in self.turned:
            shape[0], shape[-1], is_apart = 1, min(filter(None, here.strides[:-1])) // itemsize, True
        axes = memory_order(len(shape), self._order)

        def laid(view: View, field: int) -> _host.Shape:
            lengths, strides = ([numbers[axis] for axis in axes] for numbers in (shape, view.strides))
            return _host.Shape(lengths, strides, itemsize, view.offset + field * view.strides[0])

        nbytes = math.prod(shape) * itemsize
        numbers = range(fields if is_apart else 1)
        return [Sent(peer, nbytes, laid(here, n), 0, there and laid(there, n)) for n in numbers]
