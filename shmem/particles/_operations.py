"""Sending the rows of arrays to the ranks that they name, and back. Only rows that leave are sorted and packed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shmem._arguments import nested_shape
from shmem._device import memory
from shmem._device.arrays import Array, Buffer
from shmem._engine.call import Call
from shmem._engine.program import Program
from shmem._protocol.signature import Op, Signature, dtype_code, dtype_name, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.particles._departures import Departures, DeviceDepartures, HostDepartures
from shmem.particles._trip import Cargo, Trip


def migrate(call: Call, ranks: object, arrays: Sequence[object]) -> Steps[tuple[Array, ...]]:
    """A trip that is made once. Like `make_trip` and `travel`, it checks the arguments, and returns the steps."""
    targets = _take_ranks(call, ranks, arrays)
    sources = _take_arrays(call, arrays, targets.size, "ranks")
    signature, detail = _sign(Op.MIGRATE, sources, len(sources))

    def steps() -> Steps[tuple[Array, ...]]:
        trip = yield from _count(call, targets, signature, detail, sort=False)
        try:
            with call.backend.current(), call.stream:
                cargo = Cargo(call, trip, sources)
                trip.departures.list_rows()
                cargo.move_staying()  # most of a GPU's work, which hides what follows
                cargo.add_joint_exchange(program := Program(call.state, signature, continues=True))
                exchange = cargo.play(program.seal())
                trip.departures.sort()
                cargo.move_leaving()
        except Exception as error:
            yield from call.conclude(error)
        yield from call.conclude(None)
        yield from exchange
        return cargo.results

    return steps()


def make_trip(call: Call, ranks: object) -> Steps[Trip]:
    """A trip that no longer depends on `ranks`."""
    targets = _take_ranks(call, ranks, ())

    def steps() -> Steps[Trip]:
        trip = yield from _count(call, targets, Signature(call.op), "", sort=True)
        call.ordered()  # so that calls on other streams follow the sort
        return trip

    return steps()


def travel(call: Call, trip: Trip, number: int, owner: int, arrays: Sequence[object]) -> Steps[tuple[Array, ...]]:
    """Forward or backward, as the call says. `number` is the trip's on all ranks, and `owner` keeps its programs."""
    if call.captured:
        raise UnsupportedError("a replay cannot return new arrays, so this cannot be captured in a graph")
    call.stay()
    state, backend, back = call.state, call.backend, call.op == Op.MIGRATE_BACKWARD
    count, counted = (trip.count, "rows that arrived") if back else (trip.departures.size, "ranks")
    sources = _take_arrays(call, arrays, count, counted)
    with backend.current(), call.stream:
        cargo = Cargo(call, trip, sources, back=back)
    apart = bool(state.kernel and sources)  # the host would have to wait for a table of boxes to reach the GPU

    def build() -> Program:
        signature, detail = _sign(call.op, sources, number)
        program = Program(state, signature, f"{detail} to migration {number}")
        (cargo.add_exchange_for_each if apart else cargo.add_joint_exchange)(program)
        return program

    kinds = [(dtype_code(source.dtype), source.array.shape[1:]) for source in sources]
    exchange = cargo.play(call.compiled((back, kinds, [] if apart else cargo.addresses()), build, owner))

    def steps() -> Steps[tuple[Array, ...]]:
        if state.gpu:
            state.gpu.precede(call.stream.ptr)
        with backend.current(), call.stream:
            cargo.move_staying()
            if not back:
                cargo.move_leaving()
        yield from exchange
        if back:
            with backend.current(), call.stream:
                cargo.move_leaving()
        call.ordered()
        return cargo.results

    return steps()


def _take_ranks(call: Call, ranks: object, arrays: Sequence[object]) -> Buffer:
    if call.captured:
        raise UnsupportedError("the host must learn how many rows arrive, so this cannot be captured in a graph")
    call.stay()
    if isinstance(ranks, list | tuple | range):  # check them before they are copied
        listed = nested_shape(ranks)
        if len(listed) > 1:
            raise ValueError(f"ranks has shape {listed}, but must have one axis: a rank for each row")
        if arrays and (rows := call.take(arrays[0], "arrays[0]").array.shape)[:1] != listed:
            raise ValueError(f"arrays[0] has shape {rows}, but must have a row for each of the {listed[0]} ranks")
        ranks = np.asarray(ranks)
    buffer = call.take(ranks, "ranks")
    if buffer.dtype.kind not in "iu" and buffer.size:
        raise TypeError(f"ranks has dtype {buffer.dtype}, but integers are expected")
    if buffer.array.ndim != 1:
        raise ValueError(f"ranks has shape {buffer.array.shape}, but must have one axis: a rank for each row")
    return buffer


def _take_arrays(call: Call, arrays: Sequence[object], count: int, counted: str) -> list[Buffer]:
    buffers = []
    for i, array in enumerate(arrays):
        buffer = call.take(array, f"arrays[{i}]")
        if (shape := buffer.array.shape)[:1] != (count,):
            raise ValueError(f"arrays[{i}] has shape {shape}, but must have a row for each of the {count} {counted}")
        if call.backend.cupy and buffer.on_host:
            memory.describe(call.backend, (), buffer.dtype, "device")  # raises unless CuPy has the dtype
        buffers.append(call.reach(buffer))
    return buffers


def _sign(op: Op, sources: Sequence[Buffer], number: int) -> tuple[Signature, str]:
    """The signature, and the arrays in words. `number` is the migration's, or else that of the arrays."""
    kinds = ", ".join(f"{dtype_name(source.dtype)} {source.array.shape[1:]}" for source in sources)
    signature = Signature(op, dtype_code(sources[0].dtype) if sources else 0, number, fingerprint(kinds))
    return signature, f"rows of {kinds}" if sources else "no arrays"


def _count(call: Call, ranks: Buffer, signature: Signature, detail: str, *, sort: bool) -> Steps[Trip]:
    """With `sort`, the departures are listed and sorted before the verdict, so that no second one is needed."""
    state, backend = call.state, call.backend
    kind: type[Departures] = DeviceDepartures if backend.cupy else HostDepartures
    yield from state.settle(call.stream)  # CuPy's own wait would neither poll MPI nor let Ctrl-C through
    try:
        with backend.current(), call.stream:
            departures = kind(backend, ranks.array, state.rank, state.size)
            if sort:
                departures.list_rows()
                departures.sort()
    except Exception as error:
        raise (yield from call.refuse(error)) from None
    call.keep(departures)
    return Trip(state.rank, departures, (yield from call.announce(signature, departures.counts, detail)))
