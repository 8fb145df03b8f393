"""What a careful mpi4py user writes without shmem."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from shmem import Array, system
from shmem.bench.data import address
from shmem.bench.run import Run, Unavailable

Bind = Callable[[Any, Any], Callable[[], object]]
"""Makes an MPI call ready, given its send and its receive buffer."""


def buffer(array: Array) -> Any:
    """Wrap an array by its address. That is faster than mpi4py's own intake, and works on ROCm too."""
    return system.MPI.buffer.fromaddress(address(array), array.nbytes)


def on_arrays(run: Run, bind: Bind, dst: Array, src: Array) -> Callable[[], object]:
    """Prepare an MPI call on the arrays themselves. The caller keeps both alive."""
    if not run.mpi_takes_arrays:
        raise Unavailable("this MPI is not GPU-aware")
    return bind(buffer(src), buffer(dst))


def through_pinned(run: Run, bind: Bind, dst: Array, src: Array) -> Callable[[], object]:
    """Prepare a copy to pinned memory, an MPI call there, and a copy back to the GPU."""
    host_dst, host_src = (run.device.empty(a.shape, a.dtype, kind="pinned") for a in (dst, src))
    exchange, stream = bind(buffer(host_src), buffer(host_dst)), run.xp.cuda.get_current_stream()

    def call() -> None:
        src.data.copy_to_host_async(host_src.ctypes.data, src.nbytes, stream)
        stream.synchronize()
        exchange()
        dst.data.copy_from_host_async(host_dst.ctypes.data, dst.nbytes, stream)

    return call


def _cuts(length: int, parts: int) -> list[slice]:
    ends = [part * (length // parts) + min(part, length % parts) for part in range(parts + 1)]
    return [slice(*pair) for pair in itertools.pairwise(ends)]


class Swap:
    """Pack, `Alltoall` or `Alltoallv`, unpack: cuts axis `split` of a local array, and makes axis `join` whole.

    Buffers and views are made once, equal blocks are packed by one copy, and axis 0 needs no unpack.
    """

    def __init__(self, run: Run, comm: Any, shape: tuple[int, ...], dtype: Any, split: int, join: int) -> None:
        xp, self._parts, self._split = run.xp, comm.size, split
        self._xp = xp
        lengths = comm.allgather(shape[join])
        self._cuts = _cuts(shape[split], comm.size)
        self._even = shape[split] % comm.size == 0 and len(set(lengths)) == 1

        def block(to: int, length: int) -> tuple[int, ...]:
            changed = {split: self._cuts[to].stop - self._cuts[to].start, join: length}
            return tuple(changed.get(axis, n) for axis, n in enumerate(shape))

        sent = [block(to, shape[join]) for to in range(comm.size)]
        received = [block(comm.rank, length) for length in lengths]
        self.result = xp.empty(block(comm.rank, sum(lengths)), dtype)
        self._send = xp.empty(math.prod(shape), dtype)
        self._receive = xp.empty(self.result.size, dtype) if join else self.result.reshape(-1)
        self._outgoing = self._blocks(self._send, sent)
        if not join:
            self._unpack = []
        elif self._even:
            self._unpack = [(self._by_peer(self.result, join), self._receive.reshape(comm.size, *received[0]))]
        else:
            places = [self.result[(slice(None),) * join + (cut,)] for cut in _cuts(sum(lengths), comm.size)]
            self._unpack = list(zip(places, self._blocks(self._receive, received), strict=True))

        def bind(send: Any, receive: Any) -> Callable[[], object]:
            kind = system.MPI.Datatype.fromcode(self.result.dtype.char)
            if self._even:
                return functools.partial(comm.Alltoall, [send, kind], [receive, kind])
            out, back = ([math.prod(block) for block in blocks] for blocks in (sent, received))
            return functools.partial(comm.Alltoallv, [send, out, kind], [receive, back, kind])

        self._exchange = (on_arrays if run.mpi_takes_arrays else through_pinned)(run, bind, self._receive, self._send)
        self._stream = xp.cuda.get_current_stream() if run.on_gpu else None

    @staticmethod
    def _blocks(flat: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
        ends = itertools.accumulate(map(math.prod, shapes))
        return [flat[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(shapes, ends, strict=True)]

    def _by_peer(self, a: Array, axis: int) -> Array:
        cut = a.reshape(*a.shape[:axis], self._parts, a.shape[axis] // self._parts, *a.shape[axis + 1 :])
        return self._xp.moveaxis(cut, axis, 0)

    def __call__(self, src: Array) -> Array:
        if self._even:
            blocks = self._by_peer(src, self._split)
            self._send.reshape(blocks.shape)[...] = blocks
        else:
            for block, cut in zip(self._outgoing, self._cuts, strict=True):
                block[...] = src[(slice(None),) * self._split + (cut,)]
        if self._stream is not None:
            self._stream.synchronize()
        self._exchange()
        for place, block in self._unpack:
            place[...] = block
        return self.result

    def poison(self) -> None:
        for array in (self._send, self._receive, self.result):
            array.fill(math.nan)
