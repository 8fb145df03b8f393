"""One call of a fused function: its trace, its arrays, and the program that the trace looks up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem._device.arrays import Array, Buffer
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature, dtype_code, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import OutOfMemoryError, UnsupportedError
from shmem.fft import _operands
from shmem.fft._fused import functions, host, lowering, visits  # noqa: F401 (`functions` registers itself)
from shmem.fft._fused.graph import graph_of
from shmem.fft._fused.lowering import FIRST_ARRAY, FusedProgram, Given, Operand
from shmem.fft._fused.tape import Entry, Shape
from shmem.fft._fused.trace import Trace, product_shape
from shmem.fft._fused.turns import timetable_of
from shmem.fft._implementation import Implementation, cliques_of
from shmem.fft._local.gpu import GpuLibrary

_WORD = (1 << 64) - 1


class _LacksWorkspace(Exception):
    """All ranks that have made the same call find the same."""

    def __init__(self, nbytes: int, signature: Signature, detail: str) -> None:
        self.nbytes, self.signature, self.detail = nbytes, signature, detail


def _deeds(entries: Sequence[Entry], block_axes: int) -> list[object]:
    """What ranks must agree on: the tape, but for the blocks' shapes and the scalars' values."""
    found: list[object] = []
    for operation, attribute, operands, shape, character in entries:
        if operation == "apply":
            attribute = attribute[0]
        elif operation in ("scalar", "constant"):
            operation, attribute = "scalar", None
        found.append((operation, attribute, operands, shape[:-block_axes], np.dtype(character).str))
    return found


def _build(
    implementation: Implementation, call: Call, trace: Trace, operands: Sequence[Operand], detail: str | None
) -> FusedProgram:
    if call.captured:
        raise UnsupportedError("graph capture needs one earlier call that did the same, outside the capture")
    state, problem, library = call.state, implementation.problem, implementation.library
    results = list(trace.results)
    graph = graph_of(trace.entries, results, trace.block_axes)
    timetable = timetable_of(graph)
    counts = [(sweep.inverse, len(sweep.transforms)) for sweep in timetable.sweeps]
    # Which transforms are merged can depend on constants, and ranks must put the same ones in the same fields.
    fields = {
        node: (number, n) for number, sweep in enumerate(timetable.sweeps) for n, node in enumerate(sweep.transforms)
    }
    places = list(map(fields.get, graph.transforms))
    if detail is None:
        deeds = fingerprint(_deeds(trace.entries, trace.block_axes), results, places)
        transforms = sum(count for _, count in counts)
        detail = f"a function of {len(trace.entries)} operations and {transforms} transforms (variant {deeds:016x})"
    detail += f" to {implementation.name}"
    signature = Signature(
        call.op, dtype_code(problem.dtype), math.prod(problem.shape), fingerprint(detail, counts, graph.batch)
    )

    target = library.generator.target if isinstance(library, GpuLibrary) and library.generator else None
    if target:  # what `tune` has ruled out was slow in the plan's own kernels, which these are not
        target = target._replace(values=0, rings=target.rings or None)
    leading = max((count for _, count in counts), default=0), *graph.batch
    on_gpu = call.backend.cupy is not None
    way = visits.way_of(
        implementation.path, leading, implementation.recipe, problem.norm, target, cliques_of(state), on_gpu
    )
    if (nbytes := way.workspace_bytes) > (total := call.backend.memory_info()[1]):
        raise OutOfMemoryError(f"its fields need {nbytes} bytes of workspace, and the device has only {total}")
    if not implementation.has_room(nbytes):
        raise _LacksWorkspace(nbytes, signature, detail)
    program = FusedProgram(state, signature, detail)
    with call.backend.current(), call.stream:
        lowering.lower(program, implementation, graph, timetable, way, target, operands, len(trace.scalars))
    return program


def _is_usable(call: Call, buffer: Buffer) -> bool:
    """A kernel needs whole, aligned elements in the device's memory."""
    if not (call.backend.cupy and buffer.nbytes):
        return True
    itemsize = buffer.dtype.itemsize
    is_aligned = buffer.shape.contiguous or not any(stride % itemsize for stride in buffer.array.strides)
    return is_aligned and not (buffer.on_host or buffer.pointer % itemsize)


def _check_apart(trace: Trace, buffers: Sequence[Buffer]) -> None:
    for number in trace.written:
        for other, buffer in enumerate(buffers):
            if other != number and buffer is not trace.arrays[other] and buffer.overlaps(buffers[number]):
                raise ValueError(
                    f"{trace.names[number]} is assigned to, and overlaps {trace.names[other]} in memory. "
                    "Pass separate arrays, or one array and take views of it inside the function"
                )


def prepare_function(implementation: Implementation, call: Call, trace: Trace) -> Steps[dict[int, Array]]:
    """Its steps return the trace's results, by their numbers."""
    if trace.results:
        call.stay()
    buffers = [
        array if type(array) is Buffer else call.take(array, trace.names[number], written=number in trace.written)
        for number, array in enumerate(trace.arrays)
    ]
    _check_apart(trace, buffers)
    return _prepare(implementation, call, trace, buffers, lambda results: results)


def prepare_convolution(
    implementation: Implementation, call: Call, u: object, factor: object, out: object
) -> Steps[Any]:
    """Ranks may differ in the kind of their factor, as long as their results have the same leading axes."""
    trace, (layout, dtype) = Trace(call.backend, implementation.ends), implementation.ends[0]
    if out is None:
        call.stay()
        if call.captured:
            raise UnsupportedError("graph capture needs out=, since a replay cannot return a new array")
    buffers = [call.take(u, "the input")]
    batch = leading = _operands.leading_axes(buffers[0], "the input", layout, dtype)
    given, operand, target = trace.new_array(u, "the input", buffers[0].array.shape, dtype), factor, None
    if out is not None:
        result = call.take(out, "out", written=True)
        if result.overlaps(buffers[0]) and not result.is_same(buffers[0]):
            raise ValueError("out overlaps the input without being it. Pass the same array, or separate ones")
    if not isinstance(factor, int | float | complex | np.generic):
        buffers.append(values := call.take(factor, "factor"))
        shape = values.array.shape
        leading = product_shape((*batch, *implementation.output.shape), shape, trace.block_axes)[: -trace.block_axes]
        block = (*[1] * trace.block_axes, *shape)[-trace.block_axes :]
        operand = trace.new_array(factor, "factor", (*leading, *block), values.dtype)
    copied = {1} if out is not None and buffers[1:] and buffers[1].overlaps(result) else set()
    if out is not None:
        if (found := _operands.leading_axes(result, "out", layout, dtype)) != leading:
            raise ValueError(f"out has the leading axes {found}, and the result {leading}. They must have the same")
        buffers.append(result)
        target = trace.new_array(out, "out", result.array.shape, dtype)
    returned = trace.convolve(given, operand, target)
    detail = f"arrays with leading axes {batch}" if batch else "an array"
    detail += f" and a factor with leading axes {leading}" * (leading != batch)
    if out is None:
        trace.deliver(returned)
    return _prepare(implementation, call, trace, buffers, lambda new: next(iter(new.values()), out), copied, detail)


def _prepare(
    implementation: Implementation,
    call: Call,
    trace: Trace,
    given: Sequence[Buffer],
    finish: Callable[[dict[int, Array]], Any],
    copied: frozenset[int] | set[int] = frozenset(),
    detail: str | None = None,
) -> Steps[Any]:
    """The arrays whose numbers are in `copied` are read before anything is written."""
    backend, buffers = call.backend, list(given)
    originals: dict[int, Buffer] = {}
    for number, buffer in enumerate(given):
        if number in copied or not _is_usable(call, buffer):
            originals[number] = call.reach(buffer, written=number in trace.written)
            buffers[number] = _operands.stand_in(call, buffer)
    new: dict[int, Array] = {}
    if trace.results:
        with backend.current(), call.stream:
            new = {number: backend.xp.empty(*form) for number, form in trace.results.items()}
        buffers += map(Buffer, new.values())

    layouts = [(None if b.shape.contiguous else b.array.strides, b.array.shape, b.pointer % 16) for b in buffers]

    def build() -> FusedProgram:
        shapes = [entry[3] for entry in trace.entries if entry[0] == "array"] + [a.shape for a in new.values()]
        return _build(implementation, call, trace, list(map(_operand, buffers, shapes)), detail)

    try:
        key = int(call.op), trace.entries, list(new), layouts
        program = call.compiled(key, build, implementation.fused)
    except _LacksWorkspace as lack:
        return implementation.reserve(call, lack.nbytes, lack.signature, lack.detail)
    assert isinstance(program, FusedProgram)
    trace.report, context = program.report, Given()
    places = [(0, 0), (0, 0), *((buffer.address, buffer.pointer) for buffer in buffers)]
    if backend.cupy:
        for scalar in trace.scalars:
            bits = int.from_bytes(scalar.tobytes(), "little")
            places += (bits & _WORD, 0), (bits >> 64, 0)
    else:
        context.values = host.Values({area: buffer.pointer for area, buffer in enumerate(buffers, FIRST_ARRAY)})
        context.values.set_scalars(trace.scalars)
    work = call.play_at(program, places, given=context)

    def steps() -> Steps[Any]:
        call.keep(buffers, originals)
        if originals:
            call.ordered()  # after earlier calls on other streams, which may write what these read
            for number, original in originals.items():
                backend.copy([(buffers[number].region(), original.region(), original.nbytes)], call.stream)
        yield from work
        if not backend.cupy:  # on a GPU the steps only launch kernels
            yield from call.conclude(context.failure)
        for number in trace.written.intersection(originals):
            backend.copy([(originals[number].region(), buffers[number].region(), given[number].nbytes)], call.stream)
            call.ordered()
        return finish(new)

    return steps()


def _operand(buffer: Buffer, shape: Shape) -> Operand:
    """`shape` may broadcast the array."""
    own = Operand.new(buffer.array.shape, buffer.dtype)
    strides = own.strides if buffer.shape.contiguous else buffer.array.strides
    steps = [0] * (len(shape) - len(strides)) + [
        stride * (n != 1) for n, stride in zip(own.shape, strides, strict=True)
    ]
    return Operand(shape, tuple(steps), buffer.dtype, math.gcd(buffer.pointer, 16))
