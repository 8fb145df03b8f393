"""Memory that another process of this node can map: shared host memory, and device memory by IPC."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

from shmem import _host
from shmem._device import machine
from shmem._device.backends import Backend, GpuBackend
from shmem._device.backends.base import Block
from shmem._device.backends.finalizers import Owner
from shmem._device.backends.gpu import Origin
from shmem._heap import descriptors

Handle = descriptors.Ticket | bytes
"""For a file of shared host memory, or an IPC handle for device memory."""

CONTROL = "control"
"""A kind beside the users' three: host memory that no GPU touches."""

IPC_GRAIN = 2 << 20  # the runtimes pack smaller allocations together, and would export the neighbours
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_libc = ctypes.CDLL(None)


def is_ipc(backend: Backend, kind: str) -> bool:
    """Whether that kind is GPU memory, which the runtime shares."""
    return backend.name != "host" and kind == "device"


def is_shareable(backend: Backend, kind: str) -> bool:
    return backend.name == "host" or kind != "managed"


@contextlib.contextmanager
def offer(backend: Backend, kind: str, nbytes: int) -> Iterator[tuple[Block, Handle]]:
    """New memory, with a handle that peers can `attach` during the `with` block."""
    if is_ipc(backend, kind):
        assert isinstance(backend, GpuBackend)
        block = backend.allocate(kind, nbytes, Origin.EXPORTABLE)
        assert isinstance(block.owner, Owner)
        yield block, block.owner.objects[0].export()
        return
    # The file never has a name, so not even a killed job leaves it behind.
    descriptor = os.open(machine.SHARED_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
    try:
        block = _reachable(backend, kind, _fill(descriptor, nbytes), nbytes)
        with descriptors.offer(descriptor) as ticket:
            yield block, ticket
    finally:
        os.close(descriptor)


def attach(backend: Backend, kind: str, handle: Handle, nbytes: int) -> Block:
    """Map what a peer offers."""
    if isinstance(handle, bytes):
        assert isinstance(backend, GpuBackend)
        memory = backend.native.Memory.open(backend.index, handle)
        return Block(memory.address, memory.address, Owner(memory))
    descriptor = descriptors.redeem(handle)
    try:
        return _reachable(backend, kind, _host.SharedMemory(descriptor, nbytes), nbytes)
    finally:
        os.close(descriptor)


def _fill(descriptor: int, nbytes: int) -> _host.SharedMemory:
    """Give an empty file its pages, and map it.

    Most systems deny huge pages to /dev/shm, and small ones take several times as long to allocate and
    touch. MADV_COLLAPSE makes them regardless, from Linux 6.1 on, in each range that has a page already.
    """
    os.ftruncate(descriptor, nbytes)
    memory, whole = _host.SharedMemory(descriptor, nbytes), nbytes - nbytes % _HUGE_PAGE
    for offset in range(0, whole, _HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
    _libc.madvise(ctypes.c_void_p(memory.address), ctypes.c_size_t(whole), _MADV_COLLAPSE)  # a hint
    os.posix_fallocate(descriptor, 0, nbytes)  # fails now, where a sparse file would bus-error later
    return memory


def _reachable(backend: Backend, kind: str, memory: _host.SharedMemory, nbytes: int) -> Block:
    """The mapping as a block, registered with the GPU if there is one."""
    if kind == CONTROL or not isinstance(backend, GpuBackend):
        return Block(memory.address, memory.address, memory)
    owner = Owner(backend.native.Memory.register(backend.index, memory.address, nbytes), memory)  # unmapped last
    return Block(backend.native.locate(backend.index, memory.address)[1], memory.address, owner)
