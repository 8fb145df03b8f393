"""Gathering the ranks' blocks into a whole array, and scattering one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shmem._device import labelled
from shmem._device.arrays import Array, Buffer
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature, dtype_code, dtype_name, fingerprint
from shmem._waiting.progress import Steps
from shmem.layout._blocks import Decomposition, TableDecomposition, extents
from shmem.layout._redistribution import Redistribution


def _whole_on(root: int | None, shape: tuple[int, ...], size: int) -> TableDecomposition:
    """The whole array on one rank, or on all."""
    stops = np.zeros((size, len(shape)), np.int64)
    stops[slice(None) if root is None else root] = shape
    return TableDecomposition(shape, np.zeros_like(stops), stops)


def _describe(call: Call, blocks: Decomposition, root: int | None, local: Buffer | None) -> tuple[Signature, str]:
    detail = f"{blocks.name} with root {root}"
    if local:
        batch = local.array.shape[: -len(blocks.shape)]
        detail += f" and {dtype_name(local.dtype)}" + (f" with leading axes {batch}" if batch else "")
    code = dtype_code(local.dtype) if local else 0
    return Signature(call.op, code, math.prod(blocks.shape), fingerprint(detail)), detail


def gather(call: Call, blocks: Decomposition, local: Buffer, root: int | None) -> Steps[Array | None]:
    """`local` is this rank's block, after any leading axes."""
    state, batch = call.state, local.array.shape[: -len(blocks.shape)]
    targets = _whole_on(root, blocks.shape, state.size)
    whole = np.empty((*batch, *extents(targets.block_of(state.rank))), local.dtype)
    signature, detail = _describe(call, blocks, root, local)
    dst, src = call.reach(call.take(whole, "the result"), written=True), call.reach(local)
    boxes = Redistribution(state.rank, blocks, targets, batch)
    schedule = boxes.schedule(local.dtype.itemsize, dst.array.strides, src.array.strides)
    exchange = call.exchange(schedule, signature, dst, src, detail, awaited=True)

    def steps() -> Steps[Array | None]:
        yield from exchange
        return labelled.label(whole, local.dtype) if root in (None, state.rank) else None

    return steps()


def announce(
    call: Call, blocks: Decomposition, whole: Array | None, root: int
) -> Steps[tuple[np.dtype[Any], tuple[int, ...]]]:
    """The first call of a scatter: every rank learns the dtype and the leading axes of the root's array."""
    facts = None
    if root == call.state.rank:
        given, ndim = call.take(whole, "whole"), len(blocks.shape)
        if (shape := given.array.shape)[-ndim:] != blocks.shape:
            raise ValueError(f"whole has shape {shape}, but {blocks.shape} is expected, after any leading axes")
        facts = given.dtype, shape[:-ndim]

    def steps() -> Steps[tuple[np.dtype[Any], tuple[int, ...]]]:
        yield from call.agree(*_describe(call, blocks, root, None))
        told = (yield from call.state.gather(call.op.label, facts))[root]
        assert told is not None
        return told

    return steps()


def scatter(call: Call, blocks: Decomposition, local: Array, whole: Array | None, root: int) -> Steps[None]:
    """After `announce`: fills `local` from the root's array."""
    state, ndim = call.state, len(blocks.shape)
    given = whole if root == state.rank else np.empty((*local.shape[:-ndim], *[0] * ndim), local.dtype)
    dst, src = call.take(local, "a"), call.reach(call.take(given, "whole"))
    boxes = Redistribution(state.rank, _whole_on(root, blocks.shape, state.size), blocks, local.shape[:-ndim])
    schedule = boxes.schedule(local.dtype.itemsize, dst.array.strides, src.array.strides)
    signature, detail = _describe(call, blocks, root, dst)
    return call.exchange(schedule, signature, dst, src, detail)
