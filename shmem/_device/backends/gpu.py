"""The HIP and CUDA backend. Native code owns streams, events and memory; CuPy wraps them."""

from __future__ import annotations

import contextlib
import enum
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shmem._arguments import brief
from shmem._device import dlpack, frameworks, labelled, machine
from shmem._device.arrays import Array, Buffer, Move, host_view, span
from shmem._device.backends import runtime
from shmem._device.backends.base import Atomic, Backend, Block, HasStream, Properties, RawEvent, RawStream
from shmem._device.backends.finalizers import Owner
from shmem._waiting import progress
from shmem.errors import ClosedError, OutOfMemoryError

if TYPE_CHECKING:
    from shmem import _gpu, _host


class Origin(enum.IntEnum):
    """As in native/gpu/unified.h."""

    DEVICE = 0
    PINNED = 1
    MANAGED = 2
    EXPORTABLE = 3


class GpuBackend(Backend):
    def __init__(self, name: str, index: int, make_current: bool) -> None:
        super().__init__()
        self.native, self.cupy = runtime.load(name)
        self.name, self.index, self.count = name, index, self.native.device_count()
        self.xp, self.current_stream = self.cupy, runtime.current_stream_finder(self.cupy)
        if self.name == "hip" and (problem := runtime.two_runtimes()):
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
        if make_current:
            self.cupy.cuda.Device(index).use()
        self.properties = Properties(**self.native.properties(index))
        self.resident_blocks: int = self.native.load_kernels(index)
        self._holds: _host.Device = self.native.Device(index)
        self._graphs: dict[int, tuple[_gpu.GraphLife, list[object]]] = {}
        """What captured graphs use, by the number of their capture."""
        self._streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._external_streams: dict[int, RawStream] = {}
        low, high = self.properties.priority_range
        self.high, self.low, self.side = (self.new_stream(priority, True) for priority in (high, low, high))
        self._cupy_streams = (self.cupy.cuda.Stream, self.cupy.cuda.ExternalStream)
        self._latest_foreign: tuple[object, RawStream] | None = None
        """PyTorch's stream that was passed last, and CuPy's view of it, which is slow to make."""
        self._spare_answers = [self._new_answer()]
        Owner.watch(self)
        self.fault_checks.append(Owner.catch_up)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return self.cupy.cuda.Device(self.index)  # type: ignore[no-any-return]

    def enter_thread(self) -> None:
        if progress.in_worker():
            self.native.set_device(self.index)

    def memory_info(self) -> tuple[int, int]:
        return self.native.memory_info(self.index)  # type: ignore[no-any-return]

    def buffer(self, value: Any, name: str, *, written: bool = False) -> Buffer:
        if self.name == "hip" and not isinstance(value, (self.cupy.ndarray, np.ndarray)) and dlpack.on_gpu(value):
            runtime.check_same_runtime(type(value))
        owner = None if type(value) is self.cupy.ndarray else self.stream_of(value)
        if owner is None:
            buffer = super().buffer(value, name, written=written)
        else:  # DLPack would order the streams too, but not for pinned memory, and even across the edge of a capture
            with self.current(), owner:
                buffer = super().buffer(value, name, written=written)
            self.order(owner, self.stream(None))
        if buffer.on_host:
            buffer.address = self._mapped_address(buffer)
        elif buffer.array.data.device_id != self.index:
            raise ValueError(f"{name} is on device {buffer.array.device.id}, but this rank uses {self.index}")
        return buffer

    def _mapped_address(self, buffer: Buffer) -> int:
        """0 unless both ends are pinned: an array may begin in a registered range and run past it."""
        low, nbytes = buffer.span()
        ends = low, low + max(nbytes - 1, 0)
        first, last = (self.native.locate(self.index, buffer.pointer + end)[1] for end in ends)
        return int(first - low) if first and last - first == ends[1] - low else 0

    def stream(self, stream: Any) -> RawStream:
        if stream is None:
            return self.current_stream(self.index)  # type: ignore[no-any-return]
        if (latest := self._latest_foreign) and stream is latest[0]:
            return latest[1]
        if isinstance(stream, HasStream) and stream._backend.name == self.name:
            if stream._raw is None:
                raise ClosedError("the stream's device has been closed")
            device, raw = stream._backend.index, stream._raw
        elif isinstance(stream, self._cupy_streams):
            device, raw = stream.device_id, stream
        elif isinstance(getattr(stream, "cuda_stream", None), int):  # PyTorch, on ROCm too
            runtime.check_same_runtime(type(stream))
            device, raw = (stream.device.index, runtime.cupy_stream(self.cupy, stream.cuda_stream, self.index, stream))
            if device == self.index:
                self._latest_foreign = stream, raw
        else:
            raise TypeError(f"stream must be a {self.name} stream of shmem, CuPy or PyTorch, not {brief(stream)}")
        if device not in (self.index, -1):
            raise ValueError(f"the stream is on device {device}, but this rank uses {self.index}")
        return raw

    def external_stream(self, pointer: int) -> RawStream:
        if pointer not in self._external_streams:
            self._external_streams[pointer] = runtime.cupy_stream(self.cupy, pointer, self.index, None)
        return self._external_streams[pointer]

    def torch_stream(self) -> RawStream | None:
        """PyTorch's current stream, if it has begun to use our GPU runtime."""
        theirs = frameworks.torch_stream(self.index)
        if theirs is None or not self._has_one_runtime:
            return None
        ours = self.stream(None)
        return ours if ours.ptr == theirs.cuda_stream else self.stream(theirs)

    @functools.cached_property
    def _has_one_runtime(self) -> bool:
        """First asked once PyTorch has loaded its own."""
        return self.name != "hip" or not runtime.two_runtimes()

    def stream_of(self, value: Any) -> RawStream | None:
        """`torch_stream`, if the value is a tensor that work on a stream can reach."""
        stream = self.torch_stream() if frameworks.is_tensor(value) else None
        return stream if stream is not None and (value.is_cuda or value.is_pinned()) else None

    def order(self, first: RawStream, then: RawStream) -> None:
        """Makes later work on one stream follow that now on another. No edge leads into a capture, or out of one."""
        if first.ptr != then.ptr and self.capturing(first) == self.capturing(then):
            self.record(first).block(then.ptr)

    def new_stream(self, priority: int, non_blocking: bool) -> RawStream:
        stream = self.native.Stream(self.index, priority, non_blocking)
        raw = self._streams[stream.ptr] = runtime.cupy_stream(self.cupy, stream.ptr, self.index, stream)
        return raw  # type: ignore[no-any-return]

    def event(self, timing: bool, blocking: bool) -> RawEvent:
        return self.native.Event(self.index, timing, blocking)  # type: ignore[no-any-return]

    def when_idle(self, stream: RawStream) -> Callable[[], bool] | None:
        return None if self.native.is_idle(self.index, stream.ptr) else self.record(stream).done

    def capturing(self, stream: RawStream) -> bool:
        return self.native.is_capturing(self.index, stream.ptr)  # type: ignore[no-any-return]

    def hold(self, stream: RawStream, first: object, second: object = None) -> None:
        if not self.capturing(stream):
            self._holds.hold(stream.ptr, stream, first, second)
            return
        number = self.native.capture_number(self.index, stream.ptr)
        if number not in self._graphs:
            self._graphs[number] = self.native.GraphLife(self.index, stream.ptr), []
        self._graphs[number][1].append((first, second))

    def reap(self) -> bool:
        for number, (life, _) in list(self._graphs.items()):
            if life.ended():
                self._graphs.pop(number, None)
        return self._holds.reap()

    def synchronize(self) -> None:
        # The runtime's own wait neither polls MPI nor lets Ctrl-C through, so ours goes first.
        progress.wait(lambda: self.reap() and all(idle() for idle in list(self.idle_checks)))
        self.native.synchronize(self.index)
        Owner.catch_up(even_if_busy=True)

    def free_caches(self) -> None:
        with self.current():
            for stream in list(self._streams.values()):
                self.cupy.get_default_memory_pool().free_all_blocks(stream)

    def close(self) -> None:
        if self.closed:
            return
        self.synchronize()
        self.free_caches()
        self.high = self.low = self.side = self.cupy.cuda.Stream.null
        super().close()

    def allocate(self, kind: str, nbytes: int, origin: Origin | None = None) -> Block:
        # Past these limits the runtime does not fail: it hangs the GPU, or Linux kills the process.
        room = machine.available_memory() if kind == "pinned" else self.memory_info()[1]
        if kind == "managed":
            room = self.memory_info()[0]
        if nbytes > room:
            raise OutOfMemoryError(f"{nbytes} bytes of {kind} memory were asked for, and there are only {room}")
        origin = origin or Origin[kind.upper()]
        try:
            memory = self.native.Memory.allocate(self.index, origin, max(nbytes, 1))
        except OutOfMemoryError:
            Owner.catch_up(even_if_busy=True)
            with self.current():
                self.cupy.get_default_memory_pool().free_all_blocks()
            memory = self.native.Memory.allocate(self.index, origin, max(nbytes, 1))
        return Block(memory.address, memory.address, Owner(memory))

    def pinned_temporary(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """From CuPy's pool: allocating pinned memory is slow, and freeing it waits for the device."""
        with self.current():
            memory = self.cupy.cuda.alloc_pinned_memory(max(span(shape, None, dtype.itemsize)[1], 1))
        return host_view(memory.ptr, shape, dtype, None, memory)

    def view(
        self,
        kind: str,
        pointer: int,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        strides: Sequence[int] | None,
        owner: object,
    ) -> Array:
        if kind == "pinned":
            return labelled.label(host_view(pointer, shape, dtype, strides, owner), dtype)
        cuda = self.cupy.cuda
        low, nbytes = span(shape, strides, dtype.itemsize)
        memory = cuda.UnownedMemory(pointer + low, nbytes, owner, self.index)
        start = cuda.MemoryPointer(memory, -low)
        array = self.cupy.ndarray(shape, labelled.unsigned(dtype), start, strides if nbytes else None)
        return labelled.label(array, dtype, self.cupy)

    def kind_of(self, buffer: Buffer) -> str:
        if not buffer.pointer:  # an empty array of CuPy's
            return "device"
        return self.native.locate(self.index, buffer.pointer)[0]  # type: ignore[no-any-return]

    def copy(self, moves: list[Move], stream: RawStream) -> None:
        self.native.copy(self.index, moves, stream.ptr)

    def transfer(self, moves: list[Move], stream: RawStream) -> None:
        self.native.transfer(self.index, moves, stream.ptr)

    def fill(self, buffer: Buffer, byte: int, stream: RawStream) -> None:
        self.native.fill(self.index, buffer.region(), byte, buffer.nbytes, stream.ptr)

    def atomic(self, address: int, width: int, op: Atomic, value: int, expected: int, stream: RawStream) -> int:
        """One atomic operation on device memory, after the stream's work. Returns the old bits."""
        try:
            answer = self._spare_answers.pop()
        except IndexError:  # another thread has it
            answer = self._new_answer()
        try:
            self.native.atomic(self.index, address, width, op, value, expected, answer.ctypes.data, 1, stream.ptr)
            self.finish(stream)
        except BaseException:
            self.hold(stream, answer)  # after Ctrl-C the kernel still writes to it
            raise
        bits = int(answer[0])
        self._spare_answers.append(answer)
        return bits

    def _new_answer(self) -> Array:
        return self.pinned_temporary((1,), np.dtype(np.uint64))
