"""The `mpi` and `staged` routes: point-to-point messages, pipelined through buffers where needed.

No stream ever waits for MPI, which can stall both ranks. The host waits for a copy, then calls MPI.
"""

from __future__ import annotations

from shmem import _host
from shmem._comm.world import Members
from shmem._device.memory import Room
from shmem._protocol.schedule import Schedule, bytes_by_peer
from shmem._routes.base import Compiled, Span
from shmem._routes.batches import make_batches

SLOTS = 4  # batches and windows in flight, as in native/engine/mpi_steps.h: 32 messages each way, like MPICH
SMALL_BLOCK, SMALL_TOTAL = 32 << 10, 256 << 10  # bytes for one peer and for all, up to which host memory is faster
_MIRRORED_BYTES = 4 << 20  # of a batch, beyond which its small messages make no difference


def chunk_bytes(backend: str, route: str, strided: bool = False) -> int:
    """Of a message and of a batch: the faster the route, the more it takes to outlast a batch's fixed costs."""
    if backend == "host":  # what is sure to be packed should stay in the cache
        return 512 << 10 if strided or route == "staged" else 4 << 20
    return 4 << 20 if route == "staged" else 16 << 20


def _is_small(schedule: Schedule) -> bool:
    """Then one copy each way through pinned memory beats MPI's copy for each message.

    Each rank decides for itself: a peer's bytes are one message on either route.
    """
    sizes = [bytes_by_peer(boxes).values() for boxes in (schedule.sends, schedule.receives)]
    return all(max(side, default=0) <= SMALL_BLOCK and sum(side) <= SMALL_TOTAL for side in sizes)


class MessageRoute:
    def __init__(self, team: Members, name: str) -> None:
        self._team, self._name, self._staged = team, name, name == "staged"
        self._room = Room(team.backend, "pinned" if self._staged else "device")
        self._for_small = MessageRoute(team, "staged") if team.backend.cupy and not self._staged else None

    def compile(self, schedule: Schedule, dst: Span, src: Span) -> Compiled:
        if self._for_small and _is_small(schedule):
            return self._for_small.compile(schedule, dst, src)
        team = self._team
        chunk = chunk_bytes(team.backend.name, self._name, schedule.strided)
        apart = not schedule.strided or (schedule.of_halo and not team.backend.cupy)
        batches = make_batches(schedule, team.rank, team.size, chunk, staged=self._staged, apart=apart)
        slot = max(batch.used for batch in batches)
        buffer = self._room.reserve(2 * slot * min(len(batches), SLOTS)) if slot else None
        address, mirror = buffer.address if buffer else 0, None
        if self._for_small and schedule.of_halo and 0 < slot <= _MIRRORED_BYTES and len(batches) == 1:
            mirror = self._for_small._room.reserve(2 * slot)  # for the edges and corners
            batches[0].move_messages(SMALL_BLOCK, mirror.address - address)
        step = _host.steps.messages(team.native_comm, batches, dst, src, address, slot, self._staged)
        return Compiled(step, None, (buffer, mirror))

    def close(self) -> None:
        self._room.close()
        self._for_small = None
