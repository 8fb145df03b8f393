"""Collecting the blocks that ranks name for themselves, and checking that they tile the array."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shmem._arguments import brief
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import agreed
from shmem.layout._blocks import Block, TableDecomposition, common, name_block
from shmem.layout._slicing import as_ranges


def as_block(slices: object, shape: Sequence[int]) -> Block:
    """The indices of `whole[slices]`."""
    block = as_ranges(slices, shape, "slices")
    for axis, indices in enumerate(block):
        if indices.step != 1:
            raise ValueError(f"the slice for axis {axis} has step {brief(indices.step)}, but a block's step must be 1")
    return tuple(range(r.start, max(r.start, r.stop)) for r in block)


def collect(call: Call, shape: tuple[int, ...], slices: object) -> Steps[TableDecomposition]:
    """Every rank's block. Raises on all ranks unless each cell is in exactly one."""
    state, operation, own = call.state, call.op.label, as_block(slices, shape)

    def steps() -> Steps[TableDecomposition]:
        yield from call.agree(Signature(call.op, argument=fingerprint(shape)), f"shape {shape}")
        rows = yield from state.gather_ints(operation, [*(r.start for r in own), *(r.stop for r in own)])
        table = TableDecomposition(shape, *(half.copy() for half in np.hsplit(rows, 2)))
        # Each rank compares only its own block with the others, and all learn the lowest rank that found an overlap.
        own_finding = state.size if _rival(table, state.rank) is None else state.rank
        lowest = -(yield from state.maximum(operation, [-own_finding]))[0]
        if fault := _fault(table, lowest):
            title = state.deadlines.title(operation)
            raise agreed(ValueError(f"{title}: {fault}. Each cell of shape {shape} must be in exactly one block."))
        return table

    return steps()


def _rival(table: TableDecomposition, rank: int) -> int | None:
    """The lowest other rank whose block overlaps that rank's."""
    return next((other for other, _ in table.overlapping(table.block_of(rank)) if other != rank), None)


def _fault(table: TableDecomposition, overlapping: int) -> str | None:
    if overlapping < len(table.starts) and (rival := _rival(table, overlapping)) is not None:
        a, b = table.block_of(overlapping), table.block_of(rival)
        blocks = f"{name_block(a)} of rank {overlapping} and {name_block(b)} of rank {rival}"
        return f"the blocks {blocks} overlap in {name_block(common(a, b))}"
    hole = table.find_hole()
    return None if hole is None else f"the blocks leave a hole: no rank owns cell {hole}"
