"""The device of a rank: its properties, streams, events and local memory."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from shmem import _settings
from shmem._arguments import as_int
from shmem._device import backends, memory
from shmem._device.arrays import Array
from shmem._device.backends import Backend, runtime
from shmem._device.backends.base import RawStream
from shmem._device.handles import Handle
from shmem.errors import OutOfMemoryError, UnsupportedError
from shmem.mapping import Mapping
from shmem.streams import Event, Stream


class Device(Handle):
    """One GPU, or the host: its properties, streams, events and local memory.

    `team.device` is the rank's own, and `Device()` opens one without MPI. No method is collective.
    After `close`, they raise `ClosedError`.

    Parameters
    ----------
    backend : {"auto", "hip", "cuda", "host"}, optional
        By default `SHMEM_BACKEND`, or else "auto", which takes a GPU if one can be used.
    index : int
        Among the devices that this process sees.

    Attributes
    ----------
    backend : str
        "hip", "cuda" or "host".
    index, count : int
        This device's number, and how many this process sees.
    xp : module
        The array module: `cupy` or `numpy`.
    name : str
        The model of the GPU or processor.
    total_memory : int
        In bytes.
    multiprocessors : int
        Compute units, or on the host the cores that this process may use.
    supports_double : bool
        Whether it computes in float64.
    integrated : bool
        Whether it shares its memory with the host.
    priority_range : tuple of int
        The lowest and the highest stream priority. A higher priority is a lower number.
    low, high : Stream
        Two ready streams with those priorities.

    Raises
    ------
    UnsupportedError
        If the backend that was asked for cannot be used. The message says why.
    ValueError
        If there is no device with that index.

    Examples
    --------
    >>> device = world.device
    >>> a = device.empty(3, "int32")
    >>> device.copy(a, np.array([1, 2, 3], "int32"))
    >>> device.to_host(a * 2).tolist()
    [2, 4, 6]
    """

    def __init__(self, backend: str | None = None, index: int = 0) -> None:
        wanted = _settings.choose_backend(backend)
        name, count, reason = backends.examine(wanted)
        if reason and wanted != "auto":
            raise UnsupportedError(f"backend {wanted!r} is not available: {reason}")
        if reason and runtime.installed_gpus():
            backends.warn_passed_over(reason)
        self._attach(backends.open_backend(name, as_int(index, "index"), count, make_current=False))

    @classmethod
    def _of(cls, backend: Backend) -> Device:
        device = cls.__new__(cls)
        device._attach(backend)
        return device

    def _attach(self, backend: Backend) -> None:
        self._backend = backend
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        properties = backend.properties
        self.backend: str = backend.name
        self.index: int = backend.index
        self.count: int = backend.count
        self.xp: Any = backend.xp
        self.name: str = properties.name
        self.total_memory: int = backend.memory_info()[1]
        self.multiprocessors: int = properties.multiprocessors
        self.supports_double: bool = properties.supports_double
        self.integrated: bool = properties.integrated
        self.priority_range: tuple[int, int] = properties.priority_range
        self.low: Stream = self._stream(backend.low, self.priority_range[0])
        self.high: Stream = self._stream(backend.high, self.priority_range[1])

    def __repr__(self) -> str:
        return f"<shmem.Device {self.backend}:{self.index}, {self.name}>"

    @contextlib.contextmanager
    def _call(self, method: str) -> Iterator[Backend]:
        """The open backend. Errors about the arguments get the method's name."""
        self._backend.check_open(f"Device.{method}")
        try:
            yield self._backend
        except (TypeError, ValueError, OutOfMemoryError, UnsupportedError) as error:
            if error.args and isinstance(error.args[0], str) and " on a team of " not in error.args[0]:
                error.args = (f"Device.{method}: {error.args[0]}", *error.args[1:])
            raise

    def _stream(self, raw: RawStream, priority: int) -> Stream:
        stream = Stream(self._backend, raw, priority)
        self._streams.add(stream)
        return stream

    @property
    def free_memory(self) -> int:
        """The bytes that can be allocated now. Other processes on the device draw on them too."""
        with self._call("free_memory") as backend:
            return backend.memory_info()[0]

    def stream(self, priority: int = 0, *, non_blocking: bool = True) -> Stream:
        """Make a stream.

        Parameters
        ----------
        priority : int
            Lower numbers run first. As in HIP and CUDA, it is clamped to `priority_range`.
        non_blocking : bool
            If false, the stream's work is ordered with that of the default stream.

        Returns
        -------
        Stream
        """
        with self._call("stream") as backend:
            low, high = self.priority_range
            priority = min(max(as_int(priority, "priority"), high), low)
            return self._stream(backend.new_stream(priority, bool(non_blocking)), priority)

    def event(self, timing: bool = False, *, blocking: bool = False) -> Event:
        """Make an event, not yet recorded.

        Parameters
        ----------
        timing : bool
            Lets `Event.elapsed` use it.
        blocking : bool
            Makes `Event.synchronize` sleep instead of spin.

        Returns
        -------
        Event
        """
        with self._call("event") as backend:
            return Event(backend, bool(timing), bool(blocking))

    def empty(self, shape: Any, dtype: Any = float, *, kind: str = "device") -> Array:
        """Allocate a local array, which other ranks cannot address.

        Parameters
        ----------
        shape : int or sequence of int
        dtype : dtype
            Any without Python objects. GPU memory takes only CuPy's dtypes, bfloat16 and the float8 types.
        kind : {"device", "pinned", "managed"}
            GPU memory, host memory that the GPU reaches, or memory that migrates between the two.

        Returns
        -------
        array
            Uninitialised and at least 128-byte aligned. NumPy for "pinned", otherwise of `xp`.

        Raises
        ------
        OutOfMemoryError
            If it does not fit.
        """
        with self._call("empty") as backend:
            return memory.empty(backend, shape, dtype, kind)

    def resize(self, a: Array, shape: Any) -> Array:
        """Copy an array into a new one of another shape, with the same dtype and kind of memory.

        Parameters
        ----------
        a : array
            Stays as it is.
        shape : int or sequence of int

        Returns
        -------
        array
            Begins with as many elements of `a` as fit, in C order. Any others are uninitialised.

        Raises
        ------
        OutOfMemoryError
            If it does not fit.
        """
        with self._call("resize") as backend:
            return memory.resize(backend, a, shape)

    def kind_of(self, a: Array) -> str:
        """Tell what memory an array lies in.

        Parameters
        ----------
        a : array

        Returns
        -------
        str
            "device", "pinned" or "managed"; "host" for an ordinary NumPy array.
        """
        with self._call("kind_of") as backend:
            return backend.kind_of(backend.buffer(a, "a"))

    def copy(self, dst: Array, src: Array, stream: Any = None) -> None:
        """Copy between arrays in any kinds of memory, in C order.

        Parameters
        ----------
        dst, src : array
            Of one size and dtype, with any shapes and strides. They may overlap.
        stream : stream, optional
            The copy is queued on it. Without one the call blocks, and follows the work on the current stream:
            PyTorch's for a tensor, and otherwise CuPy's.

        Raises
        ------
        TypeError
            If the dtypes differ.
        ValueError
            If the sizes differ, or `dst` is read-only.
        """
        with self._call("copy") as backend:
            memory.copy(backend, dst, src, stream)

    def memset(self, a: Array, byte: int, stream: Any = None) -> None:
        """Set every byte of an array's elements.

        Parameters
        ----------
        a : array
            In any kind of memory, with any strides.
        byte : int
            From 0 to 255.
        stream : stream, optional
            As for `copy`.

        Raises
        ------
        ValueError
            If the byte is out of range, or `a` is read-only.
        """
        with self._call("memset") as backend:
            memory.memset(backend, a, byte, stream)

    def to_host(self, a: Array) -> Array:
        """Wait for the current stream's work, and copy an array to the host.

        For a tensor that stream is PyTorch's. It also raises any error that queued collectives have met.

        Parameters
        ----------
        a : array

        Returns
        -------
        numpy.ndarray
            A new one in C order. A type that NumPy lacks, such as bfloat16, comes as a record of its bits,
            which `from_dlpack` of PyTorch or JAX takes as that type.
        """
        with self._call("to_host") as backend:
            return memory.to_host(backend, a)

    def map(self, host_array: Array, *, zero_copy: bool | None = None) -> Mapping:
        """Give the device a NumPy array: in place if that is asked for and possible, or else as a replica.

        Parameters
        ----------
        host_array : numpy.ndarray
        zero_copy : bool, optional
            Asks to use the array's own memory, by default as `SHMEM_ZERO_COPY` says. That needs an
            integrated GPU that reaches pageable memory; elsewhere there is a warning and a replica.

        Returns
        -------
        Mapping
        """
        with self._call("map") as backend:
            return Mapping(backend, host_array, zero_copy)

    def synchronize(self) -> None:
        """Wait for all work on the device, and raise any error that queued collectives have met."""
        self._backend.check_open("Device.synchronize")
        self._backend.synchronize()
        self._backend.raise_faults()

    def close(self) -> None:
        """Wait for the device and release its streams. Arrays stay valid, and the device is never reset."""
        self._backend.close()
        self._retire_streams()

    def _retire_streams(self) -> None:
        for stream in self._streams:
            stream._raw = None

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
