"""Reading the slices that users pass, and selecting part of a distributed array with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem._arguments import as_items, brief
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature, fingerprint
from shmem._waiting.progress import Steps
from shmem.layout._blocks import Decomposition, GridDecomposition, Selection, TableDecomposition, tidy


def as_ranges(index: object, shape: Sequence[int], name: str) -> tuple[range, ...]:
    """The indices of `whole[index]` along each axis. The caller checks the steps."""
    given: list[Any] = list(as_items(index, name)) if isinstance(index, tuple | list) else [index]
    for entry in given:
        if not (isinstance(entry, slice) or entry is ...):
            expected = f"{name} must be one slice for each axis, such as np.s_[2:4, :], not {brief(index)}"
            if isinstance(entry, int | np.integer):
                stop = "" if entry == -1 else brief(int(entry) + 1)
                expected += f". An integer would drop its axis: write {brief(int(entry))}:{stop}"
            raise TypeError(expected)
    if given.count(...) == 1 and len(given) <= len(shape) + 1:
        at = given.index(...)
        given[at : at + 1] = [slice(None)] * (len(shape) + 1 - len(given))
    if len(given) != len(shape) or ... in given:
        raise ValueError(f"{name} must be {len(shape)} slices, one for each axis, not {brief(index)}")
    found = []
    for axis, (entry, length) in enumerate(zip(given, shape, strict=True)):
        try:
            found.append(range(length)[entry])
        except TypeError:
            raise TypeError(f"the slice for axis {axis} must have integer bounds, not {brief(entry)}") from None
        except ValueError:
            raise ValueError(f"the slice for axis {axis} has step 0") from None
    return tuple(found)


def as_selection(index: object, shape: Sequence[int]) -> Selection:
    kept = as_ranges(index, shape, "index")
    for axis, indices in enumerate(kept):
        if indices.step < 0:
            raise ValueError(f"the slice for axis {axis} has step {brief(indices.step)}, but steps must be positive")
    return tuple(map(tidy, kept))


def restrict(blocks: Decomposition, rank: int, kept: Selection) -> tuple[Decomposition, tuple[slice, ...]]:
    """The blocks of the selection, and the index of that rank's in its block of the whole array."""
    assert isinstance(blocks, GridDecomposition | TableDecomposition)
    part, where = blocks.select(kept), []
    for indices, new, old in zip(kept, part.block_of(rank), blocks.block_of(rank), strict=True):
        own = tidy(indices[new.start : new.stop])
        where.append(slice(own.start - old.start, own.stop - old.start, own.step) if own else slice(0, 0, 1))
    return part, tuple(where)


def select(call: Call, blocks: Decomposition, index: object) -> Steps[tuple[Decomposition, tuple[slice, ...]]]:
    """`restrict`, once the ranks have agreed on the layout and the index. They tell each other nothing else."""
    kept = as_selection(index, blocks.shape)
    spelt = ", ".join(f"{r.start}:{r.stop}" + (f":{r.step}" if r.step > 1 else "") for r in kept)
    detail = f"[{spelt}] of {blocks.name}"

    def steps() -> Steps[tuple[Decomposition, tuple[slice, ...]]]:
        yield from call.agree(Signature(call.op, argument=fingerprint(detail)), detail)
        return restrict(blocks, call.state.rank, kept)

    return steps()
