"""Atomic updates of one element of a symmetric array on any rank, and waits for this rank's signals."""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from shmem import _host, _settings
from shmem._arguments import as_int, brief
from shmem._device.arrays import Array, Buffer, dtype_label, host_view
from shmem._device.backends import GpuBackend
from shmem._device.backends.base import Atomic
from shmem._device.operands import Operands
from shmem._engine.entry import run_bare
from shmem._engine.state import TeamState
from shmem._heap import views
from shmem._waiting import progress
from shmem.errors import UnsupportedError

COMPARISONS: dict[str, Callable[[Any, int], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
"""In the order of `Comparison` in shmem_device.h."""

_TAKE_FLOATS = (Atomic.LOAD, Atomic.ADD, Atomic.SWAP)
_MASKS = (Atomic.AND, Atomic.OR, Atomic.XOR)


class _Elements:
    """Aligned 32- or 64-bit numbers of a symmetric array.

    Whatever team makes the call, the allocation decides how they are updated: a CPU's, a GPU's and
    MPI's atomics are not atomic with respect to each other.
    """

    def __init__(self, state: TeamState, operands: Operands, buffer: Buffer, name: str, *, floats: bool) -> None:
        dtype = buffer.dtype
        if dtype.kind not in ("iuf" if floats else "iu") or dtype.itemsize not in (4, 8) or not dtype.isnative:
            allowed = "integer or float" if floats else "integer"
            raise TypeError(f"{name} must be a 32- or 64-bit {allowed}, not {dtype_label(dtype)}")
        if buffer.address % dtype.itemsize or (buffer.size > 1 and buffer.array.strides[0] % dtype.itemsize):
            raise ValueError(f"{name} is not aligned to its {dtype.itemsize} bytes")
        self._state, self._operands, self._view = state, operands, views.locate(state, buffer, name)
        self._width, self._kind, self._on_device = dtype.itemsize, dtype.kind, self._view.on_device
        allocation = self._view.allocation
        self._needs_mpi = not self._on_device and len(allocation.arena.segment.blocks) < allocation.team.size

    def _bits(self, value: object, name: str, op: Atomic = Atomic.SWAP) -> int:
        """The value as an element's bits. A mask may have either sign, and so may what is added to an unsigned one."""
        if self._kind == "f":
            return self._float_bits(value, name)
        number, modulus = as_int(value, name), 1 << 8 * self._width
        low, high = (-modulus // 2, modulus // 2) if self._kind == "i" else (0, modulus)
        if op in _MASKS or (op == Atomic.ADD and self._kind == "u"):
            low, high = -modulus, modulus
        if not low <= number < high:
            raise ValueError(f"{name} {brief(number)} does not fit dtype {self._view.buffer.dtype}")
        return number % modulus

    def _float_bits(self, value: Any, name: str) -> int:
        if getattr(value, "shape", None) == ():  # a reduction gives a scalar in NumPy, and a 0-d array in CuPy
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a real number, not {brief(value)}")
        try:
            return int.from_bytes(struct.pack("<f" if self._width == 4 else "<d", float(value)), "little")
        except OverflowError:
            raise ValueError(f"{name} {brief(value)} does not fit dtype {self._view.buffer.dtype}") from None

    def _number(self, bits: int) -> Any:
        data = bits.to_bytes(self._width, "little")
        if self._kind == "f":
            return struct.unpack("<f" if self._width == 4 else "<d", data)[0]
        return int.from_bytes(data, "little", signed=self._kind == "i")


def _take_one(operands: Operands, array: object, name: str, *, written: bool) -> Buffer:
    buffer = operands.take(array, name, written=written)
    if buffer.size != 1:
        raise ValueError(f"{name} must be one element, such as flags[3:4], but has {buffer.size}")
    return buffer


class AtomicUpdate(_Elements):
    """An atomic operation on one element of one rank, checked before anything is written."""

    def __init__(
        self,
        state: TeamState,
        operands: Operands,
        operation: str,
        array: object,
        rank: int,
        op: Atomic,
        value: object,
        expected: object = 0,
    ) -> None:
        is_signal = operation == "put_signal"
        name = "signal" if is_signal else "a"
        buffer = _take_one(operands, array, name, written=op != Atomic.LOAD)
        super().__init__(state, operands, buffer, name, floats=not is_signal and op in _TAKE_FLOATS)
        view = self._view
        view.check_end(rank)
        view.check_elements(rank, in_c_order=True)
        self._operation, self._owner, self._block = operation, view.owner(rank), view.block(rank)
        self._op = Atomic.ADD_FLOAT if op == Atomic.ADD and self._kind == "f" else op
        self._value = self._bits(value, "value", op)
        self._expected = self._bits(expected, "expected") if op == Atomic.COMPARE_SWAP else 0

        remedy = f"Allocate {name} with kind='pinned'"
        if self._on_device and not self._block:
            raise UnsupportedError(
                f"rank {rank} is reached through MPI, whose atomics are not safe on device memory. {remedy}"
            )
        is_load_or_store = op == Atomic.LOAD or (is_signal and op == Atomic.SWAP)
        if self._on_device and not is_load_or_store and (obstacle := state.world.topology.atomics_obstacle):
            raise UnsupportedError(f"{obstacle}. {remedy}")
        self._window = view.window(rank, captured=operands.captured) if self._needs_mpi else None
        if operands.captured and not (is_signal and self._on_device):
            raise UnsupportedError("only signals in device memory can be captured in a graph")

    def fetch(self) -> Any:
        """Apply it after the stream's work, and return the old value."""
        _finish(self._operands)
        return self._apply()

    def _apply(self) -> Any:
        state, offset = self._state, self._view.offset
        backend, arguments = state.backend, (self._width, self._op, self._value, self._expected)
        if self._on_device:
            assert self._block and isinstance(backend, GpuBackend)
            return self._number(backend.atomic(self._block.address + offset, *arguments, self._operands.stream))
        if self._window:
            steps = self._window.atomic(state.deadlines, self._operation, self._owner, offset, *arguments)
            return self._number(run_bare(state, self._operation, steps))
        assert self._block
        return self._number(_host.atomic(self._block.pointer + offset, *arguments))

    def post(self) -> None:
        """Apply it after the stream's work. In device memory it is queued on the stream, and the host does not wait."""
        backend, stream = self._state.backend, self._operands.stream
        if not self._on_device:
            backend.finish(stream)
            self._apply()
            return
        assert self._block and isinstance(backend, GpuBackend)
        address = self._block.address + self._view.offset
        backend.native.atomic(backend.index, address, self._width, self._op, self._value, 0, 0, 1, stream.ptr)
        backend.hold(stream, self._view.buffer.array)


class SignalCondition(_Elements):
    """A comparison of this rank's signal, or with `several` each of a 1-D array of them, with a value."""

    def __init__(
        self, state: TeamState, operands: Operands, array: object, cmp: object, value: object, *, several: bool = False
    ) -> None:
        name = "signals" if several else "signal"
        buffer = operands.take(array, name) if several else _take_one(operands, array, name, written=False)
        if several and not buffer.copied and (buffer.array.ndim != 1 or not buffer.size):
            raise ValueError(f"signals must be a 1-D array of at least one element, but has shape {buffer.array.shape}")
        super().__init__(state, operands, buffer, name, floats=False)
        self._view.check_end(state.rank)
        self._comparison = _settings.choice("cmp", cmp, list(COMPARISONS))
        self._value = self._number(self._bits(value, "value"))

    def hold_stream(self) -> None:
        """Keep later work on the stream from running until the signal passes."""
        state, stream, buffer = self._state, self._operands.stream, self._view.buffer
        # The data behind a pinned signal may be NumPy's. But beside another stream, this rank may yet send it itself.
        on_host = self._needs_mpi or (self._operands.waits_for(buffer) and not stream.ptr)
        if on_host or not (state.kernel and self._view.allocation.team.kernels_can_wait):
            self.wait("wait_until")
            return
        number, bits = list(COMPARISONS).index(self._comparison), self._value % (1 << 8 * self._width)
        state.kernel.channel.wait_until(buffer.address, self._width, self._kind == "i", number, bits, stream.ptr)
        state.backend.hold(stream, buffer.array)

    def wait(self, operation: str) -> int:
        """Block the host until a signal passes, and return its index."""
        deadlines, found = self._state.deadlines, []

        def passes() -> bool:
            if (index := self._first()) is not None:
                found.append(index)
            return bool(found)

        self._begin(operation)
        run_bare(self._state, operation, deadlines.until(operation, passes, deadlines.signallers))
        return found[0]

    def test(self) -> bool:
        self._begin("test")
        if self._first() is not None:
            return True
        progress.poll()  # a signal that comes through MPI may need this rank's help
        if self._state.crowded:
            _host.sched_yield()
        return self._first() is not None

    def _begin(self, operation: str) -> None:
        if self._operands.captured:
            raise UnsupportedError(f"here {operation} needs the host, so it cannot be captured in a graph")
        _finish(self._operands)

    def _first(self) -> int | None:
        """The lowest index of a signal that passes. A plain read finds candidates, and an atomic load decides."""
        buffer, window, compare = self._view.buffer, self._view.allocation.arena.window, COMPARISONS[self._comparison]
        if window and not self._on_device:
            window.refresh()
        if buffer.size == 1:
            return 0 if compare(self._load(0), self._value) else None
        stride = buffer.array.strides[0]
        candidates = np.flatnonzero(compare(self._read_all(), buffer.dtype.type(self._value))).tolist()
        return next((index for index in candidates if compare(self._load(index * stride), self._value)), None)

    def _load(self, offset: int) -> Any:
        backend, buffer = self._state.backend, self._view.buffer
        if isinstance(backend, GpuBackend) and self._on_device:
            return self._number(backend.atomic(buffer.address + offset, self._width, Atomic.LOAD, 0, 0, backend.side))
        return self._number(_host.atomic(buffer.pointer + offset, self._width, Atomic.LOAD, 0, 0))

    def _read_all(self) -> Array:
        backend, buffer = self._state.backend, self._view.buffer
        if not (isinstance(backend, GpuBackend) and self._on_device):
            return host_view(buffer.pointer, buffer.array.shape, buffer.dtype, buffer.array.strides, buffer.array)
        copy = backend.buffer(backend.pinned_temporary((buffer.size,), buffer.dtype), "the signals")
        Operands(backend, backend.side).copy(copy, buffer)
        backend.finish(backend.side)
        return copy.array


def _finish(operands: Operands) -> None:
    """Wait for the stream. A `wait_until` on it may have run out of time, which must not pass for success."""
    if operands.backend.cupy:
        operands.backend.finish(operands.stream)
        operands.backend.raise_faults()
