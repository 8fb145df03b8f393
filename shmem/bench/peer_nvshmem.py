"""All-to-alls with NVSHMEM, through nvshmem4py's thin bindings."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from shmem import Array
from shmem.bench.report import MPS_SHARE
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender


class _Library:
    """Started with a unique id, since NVSHMEM's MPI bootstrap fits only the MPI that it was built with."""

    def __init__(self, run: Run) -> None:
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvshmem_host")
        self.api = api = importlib.import_module("nvshmem.bindings")
        self._id, self._attributes = api.uniqueid(), api.InitAttr()  # NVSHMEM keeps their addresses
        if run.rank == 0:
            api.get_uniqueid(self._id.ptr)
        identity = run.comm.bcast(ctypes.string_at(self._id.ptr, api.uniqueid_dtype.itemsize))
        ctypes.memmove(self._id.ptr, identity, len(identity))
        api.set_attr_uniqueid_args(run.rank, run.size, self._id.ptr, self._attributes.ptr)
        api.hostlib_init_attr(api.Flags.INIT_WITH_UNIQUEID, self._attributes.ptr)
        run.cleanup.push(lambda kind, error, trace: None if error else api.hostlib_finalize())
        # The bindings lack the non-blocking put.
        self.put_nbi = ctypes.CDLL("libnvshmem_host.so.3").nvshmemx_putmem_nbi_on_stream
        self.put_nbi.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
        self.put_nbi.restype = None


@functools.cache
def _start(run: Run) -> _Library | str:
    """Start NVSHMEM, or say why not. It is tried once, since a second start after a failed one may hang."""
    if run.device.backend != "cuda":
        return "needs the cuda backend"
    try:
        return _Library(run)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _empty_like(run: Run, api: Any, a: Array) -> Array:
    pointer, cuda = api.malloc(a.nbytes), run.xp.cuda
    if not pointer:
        raise Unavailable(f"nvshmem_malloc refused {a.nbytes} bytes. Raise NVSHMEM_SYMMETRIC_SIZE")
    memory = cuda.UnownedMemory(pointer, a.nbytes, None, run.device.index)
    return run.xp.ndarray(a.shape, np.float32, cuda.MemoryPointer(memory, 0))


def entries(run: Run, values: Array, expected: Array) -> list[Entry]:
    """List NVSHMEM's all-to-alls of `values`, a row for each peer. They share two arrays, to spare its heap."""
    arrays: list[Array] = []

    def free(api: Any) -> None:
        while arrays:
            api.free(arrays.pop().data.ptr)

    def make(way: Callable[[_Library, int, int, int], Callable[[], object]]) -> Contender:
        library = _start(run)
        if isinstance(library, str):
            raise Unavailable(library)
        if not arrays:
            arrays.extend([_empty_like(run, library.api, values) for _ in range(2)])
            arrays[1][...] = values
            run.device.synchronize()
            run.comm.Barrier()
        dst, src = arrays
        call = way(library, dst.data.ptr, src.data.ptr, run.xp.cuda.get_current_stream().ptr)
        return run.writes(call, dst, expected, close=lambda: free(library.api))

    def collective(library: _Library, dst: int, src: int, stream: int) -> Callable[[], object]:
        api = library.api
        if api.init_status() == api.Init_status.STATUS_LIMITED_MPG:  # the call would end the process
            raise Unavailable(f"on a shared GPU this needs MPS, and {MPS_SHARE}={100 // len(run.sharing)} or less")
        team = int(api.Team_id.TEAM_WORLD)
        return functools.partial(api.float_alltoall_on_stream, team, dst, src, values.shape[1], stream)

    def puts(library: _Library, dst: int, src: int, stream: int, *, nbi: bool = False) -> Callable[[], object]:
        api, block = library.api, values.nbytes // run.size
        peers = [(run.rank + step) % run.size for step in range(run.size)]
        moves = [(dst + run.rank * block, src + peer * block, block, peer, stream) for peer in peers]
        sync, barrier = api.sync_all_on_stream, api.barrier_all_on_stream
        put = library.put_nbi if nbi else api.putmem_on_stream

        def call() -> None:
            sync(stream)
            for move in moves:
                put(*move)
            barrier(stream)

        return call

    ways: dict[str, Callable[[_Library, int, int, int], Callable[[], object]]] = {
        "NVSHMEM alltoall": collective,
        "NVSHMEM sync, puts, barrier": puts,
        "NVSHMEM sync, nbi puts, barrier": functools.partial(puts, nbi=True),
    }
    return [Entry(name, functools.partial(make, way), "nvshmem") for name, way in ways.items()]
