"""Sync, broadcast, allgather and the reductions. Each function checks its arguments and returns the steps."""

from __future__ import annotations

from shmem import _settings
from shmem._arguments import as_rank
from shmem._collectives import algorithms, with_verdict
from shmem._collectives.with_verdict import Reducing
from shmem._device.arrays import Buffer, check_alike, check_apart, check_same_dtype, dtype_label
from shmem._device.dlpack import lacking_name
from shmem._engine.call import Call
from shmem._engine.program import DST, SRC, Program, describe, spans
from shmem._heap import windows
from shmem._protocol.schedule import Reduction, Schedule
from shmem._protocol.signature import REDUCTIONS, Op, Signature, dtype_code
from shmem._routes.base import Span
from shmem._waiting.progress import Steps

_KINDS = {"sum": "biufc", "prod": "biufc", "min": "biuf", "max": "biuf", "and": "biu", "or": "biu", "xor": "biu"}


def sync(call: Call, *_: object) -> Steps[None]:
    state = call.state

    def build() -> Program:
        program = Program(state, Signature(Op.SYNC))
        if state.verdicts:
            program.await_stream()
            program.vote()
        else:
            program.exchange(Schedule(fences=True))
        return program

    call.follow_torch()
    meeting = call.play(call.compiled((), build), None, None)

    def steps() -> Steps[None]:
        yield from windows.flush_all(state.world.dirty, state.deadlines, call.op.label)
        yield from meeting

    return steps()


def broadcast(call: Call, array: object, _: object, root: object) -> Steps[None]:
    state = call.state
    sender = as_rank(root, state.size, "root")
    buffer = call.reach(call.take(array, "a", written=state.rank != sender), written=state.rank != sender)

    def build() -> Program:
        program = Program(state, Signature(Op.BROADCAST, dtype_code(buffer.dtype), buffer.size, sender))
        method = with_verdict if with_verdict.suits(state, buffer.nbytes) else algorithms
        method.broadcast(program, Span(DST, buffer.shape), buffer.nbytes, sender)
        return program

    return call.play(call.compiled((describe(buffer), sender), build), buffer, None)


def _is_own_block(part: Buffer, whole: Buffer, call: Call) -> bool:
    return part.size * call.state.size == whole.size and part.is_run_of(whole, call.state.rank * part.size)


def allgather(call: Call, dst: object, src: object, _: object) -> Steps[None]:
    state, size = call.state, call.state.size
    to, source = call.take(dst, "dst", written=True), call.take(src, "src")
    check_same_dtype(to, source)
    in_place = to.size % size == 0 and (to.is_same(source) or _is_own_block(source, to, call))
    if not in_place and to.size != size * source.size:
        raise ValueError(
            f"dst has {to.size} elements, but {size} ranks with {source.size} each need {size * source.size}"
        )
    if not in_place:
        check_apart(to, source)
    to = call.reach(to, written=True)
    source = to if in_place else call.reach(source)

    def build() -> Program:
        program, block = (
            Program(state, Signature(Op.ALLGATHER, dtype_code(to.dtype), to.size // size)),
            to.nbytes // size,
        )
        whole, part = spans(to, source)
        method = with_verdict if with_verdict.suits_blocks(state, block) else algorithms
        method.allgather(program, whole, whole.after(state.rank * block) if in_place else part, block)
        return program

    return call.play(call.compiled((describe(to, source), in_place), build), to, source)


def allreduce(call: Call, dst: object, src: object, op: object) -> Steps[None]:
    name = _settings.choice("op", op, list(REDUCTIONS))
    to, source = call.take(dst, "dst", written=True), call.take(src, "src")
    check_alike(to, source)
    reduction = _reduction(call, source, name)
    riding = with_verdict.riding_bytes(call.state, reduction, to.nbytes)
    method = with_verdict.allreduce if with_verdict.suits(call.state, riding) else None
    return _reduce(call, reduction, to, source, to.is_same(source), method, algorithms.allreduce)


def reduce_scatter(call: Call, dst: object, src: object, op: object) -> Steps[None]:
    name, size = _settings.choice("op", op, list(REDUCTIONS)), call.state.size
    to, source = call.take(dst, "dst", written=True), call.take(src, "src")
    check_same_dtype(to, source)
    if source.size != size * to.size:
        raise ValueError(f"src has {source.size} elements, but {size} ranks with {to.size} each need {size * to.size}")
    reduction = _reduction(call, source, name)
    riding = with_verdict.riding_bytes(call.state, reduction, to.nbytes)
    method = with_verdict.reduce_scatter if with_verdict.suits_blocks(call.state, riding) else None
    return _reduce(call, reduction, to, source, _is_own_block(to, source, call), method, algorithms.reduce_scatter)


def _reduction(call: Call, src: Buffer, op: str) -> Reduction:
    """Raises unless the backend has it."""
    dtype, backend, lacking = src.dtype, call.backend, lacking_name(src.dtype)
    if lacking not in (None, "bfloat16"):
        raise TypeError(f"dtype {lacking} moves, but is not reduced. Convert it to a wider type first")
    kind = "f" if lacking else dtype.kind
    if kind not in _KINDS[op] or (backend.cupy and (not dtype.isnative or dtype.char in "gG")):
        raise TypeError(f"op {op!r} is not defined for dtype {dtype_label(dtype)} on the {backend.name} backend")
    return Reduction(dtype, op)


def _reduce(
    call: Call,
    reduction: Reduction,
    dst: Buffer,
    src: Buffer,
    in_place: bool,
    on_host: Reducing | None,
    in_rounds: Reducing,
) -> Steps[None]:
    dtype, op = reduction
    if not in_place:
        check_apart(dst, src)
    to, source = call.reach(dst, written=True), call.reach(src)
    same = to.is_same(source)

    def build() -> Program:
        program = Program(call.state, Signature(call.op, dtype_code(dtype), source.size, REDUCTIONS[op]))
        result, given = Span(DST, to.shape), Span(DST if same else SRC, source.shape)
        if on_host:
            on_host(program, reduction, result, given, to.nbytes)
            return program
        flat_source = given if source.shape.contiguous else program.temporary(source.nbytes)
        flat_result = flat_source if same else result if to.shape.contiguous else program.temporary(to.nbytes)
        program.copy(flat_source, given, source.nbytes)
        if call.state.kernel and not same:  # the copy back is queued whatever the verdict, and must then change nothing
            program.copy(flat_result, result, to.nbytes)
        in_rounds(program, reduction, flat_result, flat_source, to.nbytes)
        program.copy(result, flat_result, to.nbytes)
        return program

    return call.play(call.compiled((describe(to, source), op, same, call.captured), build), to, source)
