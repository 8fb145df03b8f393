"""The arrays of one call on one stream, made reachable for the backend."""

from __future__ import annotations

from typing import NamedTuple

from shmem._device import frameworks
from shmem._device.arrays import Buffer
from shmem._device.backends import Backend, GpuBackend
from shmem._device.backends.base import RawEvent, RawStream
from shmem.errors import UnsupportedError


def torch_stream(backend: Backend) -> RawStream | None:
    """PyTorch's current stream, if the backend can use it."""
    return backend.torch_stream() if isinstance(backend, GpuBackend) else None


def has_two_current_streams(backend: Backend) -> bool:
    """Whether PyTorch's is another than CuPy's."""
    theirs = torch_stream(backend)
    return theirs is not None and theirs.ptr != backend.stream(None).ptr


def torch_is_capturing(backend: Backend) -> bool:
    theirs = torch_stream(backend)
    return theirs is not None and backend.capturing(theirs)


class Followers(NamedTuple):
    """The streams whose work follows a request once it is waited for. It keeps none of the request's arrays alive."""

    backend: Backend
    streams: list[RawStream]
    has_tensors: bool

    def block(self, finished: RawEvent, stream: object) -> None:
        """Makes them wait for the event, and with them what the argument `stream` of `wait` means."""
        theirs = torch_stream(self.backend) if stream is None and self.has_tensors else None
        for ptr in {each.ptr for each in (*self.streams, self.backend.stream(stream), theirs) if each is not None}:
            finished.block(ptr)


class Operands:
    """The arrays of one call, and the stream that it runs on.

    A GPU cannot reach an ordinary NumPy array, so that travels through a pinned stand-in.

    With `by_default`, the user has named no stream, and `stream` is CuPy's current one. The call is then ordered,
    before and after, on the current stream of each framework whose arrays it takes. It moves to PyTorch's if that is
    being captured, or if its first array is a tensor and CuPy is on its default stream. So read `stream` and
    `captured` only after `take`, and end with `rejoin` unless the host has waited for the stream.
    """

    def __init__(self, backend: Backend, stream: RawStream, by_default: bool = False) -> None:
        self.backend, self.stream = backend, stream
        self.captured = backend.capturing(stream)
        self._returns: list[tuple[Buffer, Buffer]] = []
        self._by_default = self._may_move = by_default
        self._stays = self._has_tensors = False
        self._left: RawStream | None = None
        """CuPy's current stream, if the call has moved from it and is not yet ordered with it."""
        self._others: tuple[RawStream, ...] = ()
        """The further streams whose later work follows the call."""

    @staticmethod
    def on(backend: Backend, stream: object) -> Operands:
        """For the user's argument `stream`."""
        return Operands(backend, backend.stream(stream), stream is None)

    def take(self, value: object, name: str, *, written: bool = False) -> Buffer:
        """The argument as it is, for checks."""
        backend = self.backend
        if backend.cupy is None:
            return backend.buffer(value, name, written=written)
        assert isinstance(backend, GpuBackend)
        is_cupy = type(value) is backend.cupy.ndarray
        if not is_cupy and (theirs := backend.stream_of(value)) is not None:
            self._has_tensors = True
            self._follow(theirs)
        elif self._left is not None:
            self._join(self._left)
            self._left = None
        self._may_move = False
        if is_cupy:
            return backend.buffer(value, name, written=written)
        if self.captured and frameworks.is_lazy(value):
            raise UnsupportedError(f"{name} is lazily negated or conjugated, so it cannot be captured in a graph")
        with backend.current(), self.stream:  # taking an array orders the current stream after its producer's
            return backend.buffer(value, name, written=written)

    # Streams

    def stay(self) -> None:
        """Keeps the call on CuPy's current stream. Before `take`, in a call that makes or frees the user's arrays.

        CuPy's pool reuses an array's memory in the order of the stream on which it was allocated.
        """
        self._stays = True

    def follow_torch(self, *, on_default_stream: bool = True) -> None:
        """Orders the call on PyTorch's current stream too. For a call that guards arrays which it does not take."""
        theirs = torch_stream(self.backend) if self._by_default else None
        if theirs is not None and (theirs.ptr or on_default_stream):
            self._may_move = False
            self._follow(theirs)

    def precede_cupy(self) -> None:
        """Makes later work on CuPy's current stream follow the call, even if that has taken only tensors."""
        if self._left is not None:
            self._others += (self._left,)

    def _follow(self, theirs: RawStream) -> None:
        if not self._by_default or theirs.ptr == self.stream.ptr:
            return
        if not self.captured and self.backend.capturing(theirs):
            self.stream, self.captured = theirs, True
            if self._stays:
                raise UnsupportedError("the call needs a new array, so it cannot be captured in PyTorch's graph")
            self._check_capture()
        elif self._may_move and not self._stays and not self.stream.ptr:
            self._left, self.stream = self.stream, theirs
        else:
            self._join(theirs)

    def _join(self, other: RawStream) -> None:
        assert isinstance(self.backend, GpuBackend)
        if self.backend.capturing(other) == self.captured and all(other.ptr != each.ptr for each in self._others):
            self.backend.order(other, self.stream)
            self._others += (other,)

    def _check_capture(self) -> None:
        """Raises if the call, with the arrays that it has taken so far, cannot be captured."""

    def rejoin(self) -> None:
        """Makes later work on the other frameworks' streams follow the call."""
        for other in self._others:
            self.backend.record(self.stream).block(other.ptr)

    def followers(self) -> Followers:
        """For a request, in place of `rejoin`."""
        return Followers(self.backend, [self.stream, *self._others], self._has_tensors)

    # Stand-ins and copies

    def reach(self, buffer: Buffer, *, written: bool = False) -> Buffer:
        """The buffer or its stand-in."""
        if buffer.address or not buffer.nbytes:
            return buffer
        assert isinstance(self.backend, GpuBackend)
        if self.captured:
            raise UnsupportedError("an ordinary NumPy array cannot be captured in a graph. Use a symmetric one")
        self.stay()
        stand_in = Buffer(self.backend.pinned_temporary(buffer.array.shape, buffer.dtype))
        self._load(buffer, stand_in)
        if written:
            self._returns.append((buffer, stand_in))
        return stand_in

    def _load(self, buffer: Buffer, stand_in: Buffer) -> None:
        stand_in.array[...] = buffer.array

    @property
    def has_returns(self) -> bool:
        """Whether the host must wait for the stream, and then call `copy_back`."""
        return bool(self._returns)

    def waits_for(self, buffer: Buffer) -> bool:
        """Whether the call must be over when it returns: NumPy knows no streams, unless the user has named one."""
        return bool(self.backend.cupy) and buffer.on_host and self._by_default and not self.captured

    def copy_back(self) -> None:
        for buffer, stand_in in self._returns:
            buffer.array[...] = stand_in.array

    def copy(self, dst: Buffer, src: Buffer) -> None:
        """Copies on the stream, as if through a temporary where the two overlap."""
        backend = self.backend
        if dst.is_same(src):
            return
        if dst.overlaps(src):
            temporary = self.temporary(src.nbytes)
            self.copy(temporary, src)
            src = temporary
        dst, src = self.reach(dst, written=True), self.reach(src)
        move = backend.transfer if dst.on_host != src.on_host else backend.copy
        try:
            move([(dst.region(), src.region(), src.nbytes)], self.stream)
            backend.hold(self.stream, dst.array, src.array)
        except BaseException:  # Ctrl-C between the two must not return a stand-in to its pool
            backend.hold(self.stream, dst.array, src.array)
            raise
        self.finish()

    def finish(self) -> None:
        if self.has_returns:
            self.backend.finish(self.stream)
            self.copy_back()
            self._returns.clear()

    def temporary(self, nbytes: int) -> Buffer:
        """Bytes for use on this stream, and under capture for every replay."""
        backend, theirs = self.backend, torch_stream(self.backend) if self.captured else None
        self.stay()
        with backend.current(), self.stream:
            if theirs is not None and theirs.ptr == self.stream.ptr:  # PyTorch's capture forbids CuPy's pool to grow
                buffer = backend.buffer(frameworks.torch_bytes(backend.index, nbytes), "a temporary")
            else:
                buffer = Buffer(backend.xp.empty(nbytes, "u1"))
        if self.captured:
            backend.hold(self.stream, buffer)
        return buffer
