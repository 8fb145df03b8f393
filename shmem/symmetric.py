"""Symmetric arrays: allocation, and the same elements on other ranks."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shmem._arguments import as_shape, brief, nested_shape
from shmem._device import dlpack, labelled, memory
from shmem._device.arrays import Array, dtype_label, exposed_behind, is_same_type, is_stand_in, original_dtype
from shmem._device.operands import Operands
from shmem._engine.entry import Call
from shmem._engine.state import TeamState
from shmem._heap.allocator import Heap, Shapes
from shmem._heap.views import find, locate
from shmem._protocol.signature import dtype_name
from shmem._protocol.verdict import require_same
from shmem._waiting.progress import Steps

NO_FILL = object()
ZEROS = object()

T = TypeVar("T")


class _Arguments(NamedTuple):
    """One rank's arguments of an allocation."""

    shape: tuple[int, ...]
    dtype: str
    kind: str
    ragged: bool
    fills: bool

    def __str__(self) -> str:
        """What all ranks must agree on."""
        return f"asked for {'a ragged array' if self.ragged else self.shape} of {self.dtype}, kind {self.kind}"


def allocate(call: Call, heap: Heap, shape: object, dtype: Any, kind: object, ragged: bool, fill: Any) -> Steps[Array]:
    state, backend, operation = call.state, call.backend, call.name
    shape = as_shape(shape)
    values = None if fill is NO_FILL or fill is ZEROS else _fill_values(call, fill, shape, dtype)
    extents, element, where = memory.describe(
        backend, shape, values.dtype if values is not None and not np.dtype(dtype).shape else dtype, kind
    )
    ragged = bool(ragged)
    if values is not None:
        while values.ndim > len(extents) and len(values) == 1:  # as NumPy allows
            values = values[0, ...]
        try:
            np.broadcast_to(values, extents)
        except ValueError:
            raise ValueError(f"a value of shape {values.shape} cannot fill an array of shape {extents}") from None

    def steps() -> Steps[Array]:
        own = _Arguments(extents, dtype_name(element), where, ragged, fill is not NO_FILL)
        everyone = yield from _compare_and_reclaim(call, heap, own)
        distinct = set(everyone or [own])
        if everyone and len(set(map(str, distinct))) > 1:
            remedy = "Every rank must pass the same arguments; ragged=True lets the shapes differ."
            require_same(state, operation, list(map(str, everyone)), remedy)

        by_rank = [arguments.shape for arguments in everyone] if everyone and ragged else None
        shapes = Shapes(extents, element.itemsize, ragged, by_rank)
        allocation, lease = yield from heap.allocate(operation, where, shapes)
        pointer = allocation.arena.segment.own.pointer + allocation.offset
        array = backend.view(where, pointer, extents, element, None, lease)
        if fill is ZEROS:
            memory.memset(backend, array, 0, None)
        elif values is not None:
            _fill(call, array, values)
        if any(arguments.fills for arguments in distinct):
            yield from state.barrier(operation)
        return array

    return steps()


def _fill_values(call: Call, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """The value cast on the host before anything is allocated, so that a bad one is a bad argument."""
    if value is None:
        raise TypeError("the value to fill with is None")
    given, element = nested_shape(value), np.dtype(dtype)
    inner = element.itemsize if element.kind == "V" else 1  # a value may list the fields or elements of an item
    if math.prod(given) > math.prod(n or 1 for n in shape) * (inner or 1):  # before it is copied
        raise ValueError(f"a value of shape {given} cannot fill an array of shape {brief(shape + element.shape)}")
    if hasattr(value, "__dlpack__"):
        value = memory.to_host(call.backend, value)
        if dtype is not None and is_same_type(value.dtype, element):
            return value.view(element)
        if is_stand_in(value.dtype) and dtype is not None:
            raise TypeError(f"NumPy cannot convert a value of dtype {dtype_label(value.dtype)}. Convert it first")
    if is_stand_in(element) and getattr(value, "dtype", None) != element:  # it would take the value for the bits
        raise TypeError(f"NumPy cannot convert a value to dtype {dtype_label(element)}. Pass an array of that dtype")
    try:
        return np.array(value, None if dtype is None else np.dtype(dtype).base)
    except OverflowError as error:
        raise ValueError(f"{brief(value)} does not fit dtype {dtype}") from error


def _fill(call: Call, array: Array, values: Array) -> None:
    backend = call.backend
    if dlpack.lacking_name(array.dtype):
        array, values = labelled.bits_of(array), labelled.bits_of(values)
    with backend.current(), call.stream:
        array[...] = values if isinstance(array, np.ndarray) else backend.xp.asarray(values)
    backend.finish(call.stream)


def allocate_like(
    call: Call, heap: Heap, model: object, dtype: Any, kind: object, ragged: bool | None, fill: object
) -> Steps[Array]:
    call.stay()
    buffer = call.take(model, "a")
    view = find(call.state, buffer)
    if kind is None:
        kind = view.allocation.arena.segment.kind if view else call.backend.kind_of(buffer).replace("host", "device")
    if ragged is None:
        ragged = view is not None and view.allocation.shapes.ragged
    return allocate(call, heap, buffer.array.shape, buffer.dtype if dtype is None else dtype, kind, ragged, fill)


def free(call: Call, heap: Heap, array: object) -> Steps[None]:
    state = call.state
    call.stay()
    allocation = locate(state, call.take(array, "a"), "a").allocation
    if allocation.team is not state:
        raise ValueError("the array belongs to a team that this one was split from. Free it there")
    name = f"freed allocation number {allocation.number} ({allocation.reserved} bytes)"

    def steps() -> Steps[None]:
        if names := (yield from _compare_and_reclaim(call, heap, name)):
            require_same(state, "free", names, "Every rank must free the same array.")
        heap.delist(allocation)

    return steps()


def trim(call: Call, heap: Heap) -> Steps[None]:
    yield from _compare_and_reclaim(call, heap, None)
    call.state.drop_scratch()
    yield from heap.trim(call.name)


def _compare_and_reclaim(call: Call, heap: Heap, value: T) -> Steps[list[T] | None]:
    """Agree on the call, and reuse what every rank has dropped.

    Returns each rank's `value`, or None in the usual case, which costs one allreduce: all ranks have
    equal values and have dropped the same arrays.
    """
    yield from call.agree()
    dropped = yield from heap.report_dropped(call.name)
    reports = yield from call.state.differing(call.name, (value, dropped))
    if reports is None:
        heap.reclaim(dropped, call.state.size)
        return None
    for numbers, ranks in collections.Counter(numbers for _, numbers in reports).items():
        heap.reclaim(numbers, ranks)
    return [value for value, _ in reports]


def is_symmetric(state: TeamState, array: object) -> bool:
    try:
        return find(state, state.backend.buffer(array, "a")) is not None
    except (TypeError, ValueError):
        return False


def peer(state: TeamState, array: object, rank: int) -> Array | None:
    view = locate(state, state.backend.buffer(array, "a"), "a")
    view.check_end(rank)
    view.check_elements(rank)
    block = view.block(rank)
    if block is None:
        return None
    theirs = view.in_block(block)
    if view.buffer.dtype.names and (exposed := exposed_behind(theirs)):  # some fields are no destination there either
        exposed.dtype = original_dtype(view.buffer.array)
    return theirs


def peer_pointer(state: TeamState, array: object, rank: int) -> int | None:
    view = locate(state, state.backend.buffer(array, "a"), "a")
    view.check_end(rank)
    if not view.is_whole:  # an array begins at the same place whatever its shape
        view.check_elements(rank)
    block = view.block(rank)
    return None if block is None else block.pointer + view.offset


def peer_table(state: TeamState, array: object) -> Array:
    """Ragged arrays are not checked against the peers' ends: a kernel works out its own lengths."""
    backend = state.backend
    view = locate(state, backend.buffer(array, "a"), "a")
    allocation = view.allocation
    if (allocation.shapes.by_rank or allocation.carved) and not view.is_whole:
        shape_on = allocation.carved or allocation.shapes.on
        for rank in {shape_on(view.owner(rank)): rank for rank in range(state.size)}.values():
            view.check_elements(rank)
    blocks = {rank: block for rank in {state.rank, *state.direct} if (block := view.block(rank))}
    addresses = np.zeros(state.size, np.uint64)
    for rank, block in blocks.items():
        addresses[rank] = block.address + view.offset
    storage = Operands(backend, backend.stream(None)).temporary(addresses.nbytes)
    lease = view.allocation.lend((blocks, storage))
    table = backend.view("device", storage.pointer, addresses.shape, addresses.dtype, None, lease)
    memory.copy(backend, table, addresses, None)
    return table
