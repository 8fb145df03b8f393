"""A segment: equally large memory on every rank of a team, mapped by the ranks on the direct route."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import dataclass

from shmem import _host
from shmem._comm.group import Group
from shmem._comm.world import World
from shmem._device import machine
from shmem._device.arrays import FLAT
from shmem._device.backends import Backend, GpuBackend
from shmem._device.backends.base import Block
from shmem._device.backends.host import host_block
from shmem._heap import sharing
from shmem._waiting.progress import Steps
from shmem.errors import DeviceError, Error, OutOfMemoryError, agreed, contrast


@dataclass(eq=False)
class Segment:
    """This rank's block of a segment, and the peers' blocks that it has mapped."""

    kind: str
    nbytes: int
    own: Block
    blocks: dict[int, Block]
    """By rank in the team, this one included."""
    placement: _host.Placement

    def forget_peers(self) -> None:
        """Drop the peers' mappings, which close with their last views. All ranks do so before any owner frees."""
        self.blocks = {rank: block for rank, block in self.blocks.items() if block is self.own}


def rounded(world: World, kind: str, nbytes: int) -> int:
    """The size of the smallest segment that holds `nbytes`."""
    grain = sharing.IPC_GRAIN if sharing.is_ipc(world.backend, kind) else 1 << 16
    return -(-max(nbytes, 1) // grain) * grain


def make(world: World, group: Group, operation: str, kind: str, nbytes: int, *, zeroed: int = 0) -> Steps[Segment]:
    """Make a segment whose first `zeroed` bytes are zero. Collective, after a handshake; all fail or none."""
    backend, topology, members = world.backend, world.topology, group.deadlines.members
    direct = group.ranks_of(topology.cliques[world.rank])
    peers = [rank for rank in direct if rank != group.rank and sharing.is_shareable(backend, kind)]
    title = f"{group.deadlines.title(operation)}: {nbytes} bytes of {kind} memory per rank cannot be had"
    # Checked before anyone allocates, since the ranks of a node draw on the same memory. The first check
    # may have come before a slower rank freed its old segments.
    for _ in range(2):
        shortages = yield from group.failures(operation, _shortage(world, group, kind, nbytes, bool(peers)))
        if not shortages:
            break
    else:
        raise _error(title, shortages or [])

    blocks: dict[int, Block] = {}
    with contextlib.ExitStack() as offers:
        handle, failure = None, None
        try:
            if peers:
                blocks[group.rank], handle = offers.enter_context(sharing.offer(backend, kind, nbytes))
            else:
                blocks[group.rank] = host_block(nbytes) if kind == sharing.CONTROL else backend.allocate(kind, nbytes)
            clear(backend, kind, blocks[group.rank], zeroed)
        except (OSError, Error) as error:
            handle, failure = None, _failure(error)
        handles = yield from group.trade(operation, dict.fromkeys(peers, handle))
        try:
            for peer, theirs in handles.items():
                if handle and theirs:
                    blocks[peer] = sharing.attach(backend, kind, theirs, nbytes)
        except (OSError, Error) as error:
            failure = _failure(error)
        if failures := (yield from group.failures(operation, failure)):
            blocks = {rank: block for rank, block in blocks.items() if rank == group.rank}
            yield from group.barrier(operation)  # importers unmap before the owners free
            blocks.clear()
            raise _error(title, failures)

    own = blocks[group.rank]
    own_as_mapped = yield from group.trade(operation, {peer: blocks[peer].address for peer in peers})
    here, there = ([0] * len(topology.cliques[world.rank]) for _ in range(2))
    for rank, block in blocks.items():
        seat = topology.seat(members[rank])
        here[seat], there[seat] = block.address, own_as_mapped.get(rank, own.address)
    return Segment(kind, nbytes, own, blocks, _host.Placement(own.address, here, there))


_Failure = tuple[bool, str]  # whether memory ran out, and the cause


def _failure(error: Exception) -> _Failure:
    return not isinstance(error, DeviceError), str(error)


def _error(title: str, failures: list[_Failure | None]) -> Error:
    causes = contrast([failure and failure[1] for failure in failures], ": ")
    if any(failure and not failure[0] for failure in failures):
        return agreed(DeviceError(f"{title}: {causes}."))
    return agreed(OutOfMemoryError(f"{title}: {causes}. Ask for less, drop other arrays, or use more nodes."))


def _shortage(world: World, group: Group, kind: str, nbytes: int, is_shared: bool) -> _Failure | None:
    """Which memory is too small for all of the team's ranks that draw on it, if any is."""
    backend, topology = world.backend, world.topology
    neighbours = {rank for rank in topology.on_host(world.rank) if rank in group.rank_of}
    if backend.name != "host" and kind in ("device", "managed"):
        free, total = backend.memory_info()
        # Whether device memory suffices shows when it is allocated; too much managed memory hangs the GPU.
        room = free if kind == "managed" else total
        pools = [("device memory", room, len(neighbours.intersection(topology.on_gpu(world.rank))))]
    else:
        pools = [("host memory", machine.available_memory(), len(neighbours))]
        if is_shared:
            cliques = collections.Counter(topology.cliques[rank][0] for rank in neighbours)
            name = f"{machine.SHARED_FOLDER} (in Docker, see --shm-size)"
            pools.append((name, machine.available_shared_memory(), sum(n for n in cliques.values() if n > 1)))
    for name, room, count in pools:
        if count * nbytes > room:
            return True, f"{name} has {room >> 20} MiB left for {count} of the ranks"
    return None


def clear(backend: Backend, kind: str, block: Block, nbytes: int) -> None:
    """Zero the start of device memory. Shared host memory is zero already, and unshared holds no mailbox in use."""
    if nbytes and isinstance(backend, GpuBackend) and sharing.is_ipc(backend, kind):
        backend.native.fill(backend.index, (block.address, FLAT, 0), 0, nbytes, backend.side.ptr)
        backend.finish(backend.side)
