"""The arrays of a plan's call: their checks, and stand-ins for those that the steps cannot use as they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shmem._device.arrays import Array, Buffer, owner_of
from shmem._engine.entry import Call
from shmem._engine.state import TeamState
from shmem._heap.allocator import Allocation, Lease
from shmem._heap.views import declare_carved
from shmem.fft._planning.problem import Form
from shmem.layout._blocks import Decomposition, extents
from shmem.layout._layout import Layout, agree_on_batch
from shmem.team import _state_of


@dataclass(frozen=True)
class _InPlace:
    """The two arrays of `empty_in_place`. The heap keeps this with their allocation, and calls it for their shapes."""

    blocks: list[Decomposition]
    forms: list[Form]
    """Of either array on this rank."""

    def __call__(self, rank: int) -> tuple[tuple[int, ...], ...]:
        return tuple(extents(each.block_of(rank)) for each in self.blocks)

    def is_whole(self, array: Array, offset: int) -> bool:
        """Whether a view at that offset is one of the two arrays, perhaps with other leading axes."""
        block = slice(-len(self.blocks[0].shape), None)
        fits = any((array.nbytes, array.shape[block]) == (form.nbytes, form.shape[block]) for form in self.forms)
        return fits and array.flags.c_contiguous and not (offset and array.size)


def empty_in_place(ends: list[tuple[Layout, np.dtype[Any]]], batch: object) -> tuple[Array, Array]:
    team = ends[0][0].team
    leading = agree_on_batch(team, batch)
    forms = [Form((*leading, *layout.shape), dtype) for layout, dtype in ends]
    memory = team.empty(max(form.nbytes for form in forms), np.uint8, ragged=True)
    declare_carved(_state_of(team), memory, _InPlace([layout._blocks for layout, _ in ends], forms))
    u, spectrum = (memory[: form.nbytes].view(form.dtype).reshape(form.shape) for form in forms)
    return u, spectrum


def _allocation_of(state: TeamState, buffer: Buffer) -> Allocation | None:
    """The symmetric allocation that holds the array, whichever team made it."""
    world = state.world
    if buffer.size:
        return world.allocations.get(world.atlas.find(buffer.pointer, 1))
    lease = owner_of(buffer.array)  # an empty view may point anywhere
    return world.allocations.get(lease.address) if isinstance(lease, Lease) else None


def _in_place_extent(state: TeamState, given: Buffer, result: Buffer) -> Literal["whole", "part"] | None:
    """Whether a call is between the whole arrays of one `empty_in_place`, or writes a part."""
    allocation = _allocation_of(state, result)
    if allocation is None or not isinstance(pair := allocation.carved, _InPlace):
        return None
    if not pair.is_whole(result.array, result.pointer - allocation.address):
        return "part"
    if _allocation_of(state, given) is not allocation:
        return None
    return "whole" if pair.is_whole(given.array, given.pointer - allocation.address) else "part"


def leading_axes(buffer: Buffer, name: str, layout: Layout, dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Checks that the array is a block of the layout, or a batch of them."""
    if buffer.dtype != dtype:
        raise TypeError(f"{name} has dtype {buffer.dtype}, but {dtype} is expected. Nothing is cast")
    return layout._leading_axes(buffer, name)


def check_in_place(state: TeamState, given: Buffer, result: Buffer) -> bool:
    """Whether the call is in place. Raises if writing the result could spoil data that is to stay."""
    overlaps = result.overlaps(given)
    extent = _in_place_extent(state, given, result)
    # Both arrays are contiguous, so their fields line up only if they are equally large. That depends on the number
    # of ranks, so we refuse then too.
    if extent == "part":
        raise ValueError(
            "the call takes a part of an in-place pair, where one field's result can lie over other fields. "
            "Pass the two whole arrays of empty_in_place(), or make a pair for each field"
        )
    if overlaps and extent is None:
        raise ValueError(
            "out overlaps the input, which is to stay unchanged. Pass separate arrays, or the two whole arrays "
            "of empty_in_place()"
        )
    return overlaps


def is_usable(call: Call, buffer: Buffer) -> bool:
    """Whether steps can work on the array: it is contiguous, and on a GPU also in its memory and aligned."""
    if not buffer.shape.contiguous:
        return False
    return not call.backend.cupy or not (buffer.on_host or buffer.pointer % 16) or not buffer.nbytes


def stand_in(call: Call, buffer: Buffer) -> Buffer:
    """An array like it, which lives as long as the call's queued work or its captured graph."""
    return Buffer(call.temporary(buffer.nbytes).array.view(buffer.dtype).reshape(buffer.array.shape))
