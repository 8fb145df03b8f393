"""All-to-all, with equal blocks or with counts. Each function checks its arguments and returns the steps."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem._arguments import brief, nested_shape
from shmem._collectives import with_verdict
from shmem._device import dlpack
from shmem._device.arrays import Buffer, check_alike, check_apart, check_same_dtype
from shmem._engine.call import Call, Counts
from shmem._engine.program import Program, describe, spans
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Op, Signature, dtype_code
from shmem._protocol.verdict import EAGER_BYTES
from shmem._waiting.progress import Steps


def alltoall(call: Call, dst: object, src: object, _: object = None) -> Steps[None]:
    state, size = call.state, call.state.size
    to, source = call.take(dst, "dst", written=True), call.take(src, "src")
    check_alike(to, source)
    if source.size % size:
        raise ValueError(f"{source.size} elements do not divide into {size} blocks. Pad the arrays, or use alltoallv")
    in_place = to.is_same(source)
    if not in_place:
        check_apart(to, source)
    to = call.reach(to, written=True)
    source = to if in_place else call.reach(source)

    def build() -> Program:
        program, block = Program(state, Signature(Op.ALLTOALL, dtype_code(to.dtype), to.size)), to.nbytes // size
        result, given = spans(to, source)
        if with_verdict.suits_blocks(state, block, EAGER_BYTES):  # less, since each round copies every block anew
            with_verdict.alltoall(program, result, result if in_place else given, block)
            return program
        peers = [peer for peer in range(size) if peer != state.rank or not in_place]
        sends, receives = ([Box(peer, block, side.shape, peer * block) for peer in peers] for side in (source, to))
        program.exchange(Schedule(sends, receives, in_place=in_place))
        return program

    return call.play(call.compiled((describe(to, source), in_place), build), to, source)


def receive_counts(call: Call, send_counts: object) -> Steps[Counts]:
    counts = _numbers(call, send_counts, "send_counts")
    return call.ask(Signature(Op.RECEIVE_COUNTS), dict(enumerate(counts.tolist())))


def alltoallv(call: Call, dst: object, src: object, numbers: Sequence[object]) -> Steps[Counts]:
    """`numbers` has the send and receive counts, and then their offsets."""
    send_counts, recv_counts, send_offsets, recv_offsets = numbers
    given_dst, given_src = call.take(dst, "dst", written=True), call.take(src, "src")
    check_same_dtype(given_dst, given_src)
    check_apart(given_dst, given_src)
    width = given_src.dtype.itemsize
    if not width:
        raise TypeError(f"dtype {given_src.dtype} has no bytes to count")
    sends = _numbers(call, send_counts, "send_counts")
    given_starts = _optional(call, send_offsets, "send_offsets")
    send_starts = _starts(given_src, "src", sends, given_starts)
    offsets, known = _optional(call, recv_offsets, "recv_offsets"), _optional(call, recv_counts, "recv_counts")
    known_starts = None if known is None else _starts(given_dst, "dst", known, offsets)
    if given_starts is None:
        _check_not_rows(given_src, "src", sends)

    def check_receives(receives: Counts) -> None:
        if offsets is None and not _are_whole_rows(given_dst, sends, receives):
            _check_not_rows(given_dst, "dst", receives)

    if known is not None:
        check_receives(known)
    to, source = call.reach(given_dst, written=True), call.reach(given_src)
    signature = Signature(Op.ALLTOALLV, dtype_code(source.dtype))

    def boxes(buffer: Buffer, counts: Counts, starts: Counts) -> list[Box]:
        peers = np.flatnonzero(counts)
        rows = zip(peers.tolist(), counts[peers].tolist(), starts[peers].tolist(), strict=True)
        return [Box(peer, count * width, buffer.shape, start * width) for peer, count, start in rows]

    def exchange(receives: Counts, starts: Counts) -> Steps[Counts]:
        def build() -> Program:
            program = Program(call.state, signature)
            program.exchange(Schedule(boxes(source, sends, send_starts), boxes(to, receives, starts), counted=True))
            program.result = receives.copy()
            return program

        key = describe(to, source), np.array([sends, send_starts, receives, starts]).tobytes()
        # Having waited once, wait for the verdict too: a short dst then raises here on every rank.
        return call.play(call.compiled(key, build), to, source, awaited=known is None)

    def asking() -> Steps[Counts]:
        receives = (yield from call.ask(signature, dict(enumerate((sends * width).tolist())))) // width
        try:
            check_receives(receives)
            steps = exchange(receives, _starts(to, "dst", receives, offsets))
        except (ValueError, MemoryError) as error:
            raise (yield from call.refuse(error)) from None
        return (yield from steps)

    return asking() if known is None or known_starts is None else exchange(known, known_starts)


def _optional(call: Call, values: object, name: str) -> Counts | None:
    return None if values is None else _numbers(call, values, name)


def _numbers(call: Call, values: Any, name: str) -> Counts:
    """One whole number per rank, as a copy that the caller cannot change under a request."""
    if dlpack.on_gpu(values):
        values = call.take(values, name).array
    elif hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        values = call.backend.buffer(values, name).array
    shape = nested_shape(values)
    if shape and shape != (call.state.size,):
        raise ValueError(f"{name} must have one entry per rank, {call.state.size}, but has shape {shape}")
    if isinstance(values, list | tuple) and any(issubclass(kind, Sequence) for kind in set(map(type, values))):
        raise TypeError(f"{name} must be 64-bit integers, not {brief(values)}")
    numbers = values.get(call.stream) if dlpack.on_gpu(values) else np.asarray(values)
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"{name} must be 64-bit integers, not {brief(values)}")
    if not shape:
        raise ValueError(f"{name} must have one entry per rank, {call.state.size}, but is the single {brief(values)}")
    wrong = np.flatnonzero((numbers < 0) | (numbers > np.iinfo(np.int64).max))
    if wrong.size:
        raise ValueError(f"{name}[{wrong[0]}] is {numbers[wrong[0]]}: it must not be negative or beyond 64 bits")
    return numbers.astype(np.int64)


def _check_not_rows(buffer: Buffer, name: str, counts: Counts) -> None:
    """Packed counts that add up to the rows of an array were most likely meant as rows, and would scramble it."""
    shape, total = buffer.array.shape, sum(counts.tolist())
    if 0 < total < buffer.size and total in itertools.accumulate(shape, operator.mul):
        side = "send" if name == "src" else "recv"
        raise ValueError(
            f"the {side}_counts add up to {total}, the rows of {name} with shape {shape}, but they count elements. "
            f"To move rows, multiply the counts by {buffer.size // total}. If elements are meant, pass {side}_offsets "
            f"or a flat view such as {name}.reshape(-1)"
        )


def _are_whole_rows(dst: Buffer, sends: Counts, receives: Counts) -> bool:
    """Whether the counts seem to be in elements. Others choose what arrives, which may fit the spare rows by chance."""
    row = math.prod(dst.array.shape[1:])
    return row > 1 and not (sends % row).any() and not (receives % row).any()


def _starts(buffer: Buffer, name: str, counts: Counts, offsets: Counts | None) -> Counts:
    """Where each block starts, once it is certain that all lie inside the array."""
    if offsets is None:
        needed = sum(counts.tolist())  # in Python, where a sum cannot wrap
    else:
        needed = max((o + c for o, c in zip(offsets.tolist(), counts.tolist(), strict=True) if c), default=0)
    if needed > buffer.size:
        remedy = " receive_counts() gives the size that it needs" if name == "dst" else " Correct the counts"
        raise ValueError(f"{name} has {buffer.size} elements, but the counts and offsets need {needed}.{remedy}")
    if offsets is None:
        return np.asarray(counts.cumsum() - counts)
    if name == "dst":
        order = [peer for peer in offsets.argsort().tolist() if counts[peer]]
        for first, second in itertools.pairwise(order):
            if offsets[first] + counts[first] > offsets[second]:
                raise ValueError(f"recv_offsets make the blocks from ranks {first} and {second} overlap in dst")
    return np.where(counts > 0, offsets, 0)
