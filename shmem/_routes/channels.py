"""What the two direct routes share: the ranks of a native channel, and schedules in its form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shmem import _host
from shmem._comm.world import Members
from shmem._device.arrays import FLAT, Buffer
from shmem._protocol.schedule import Box, Schedule, by_peer
from shmem._protocol.signature import Flag
from shmem._routes import tiles

DEVICE_SCRATCH = 32 << 20  # bytes per rank and team


def clamp(value: int, low: int, high: int) -> int:
    """Whole 256-byte blocks, which suit any dtype that is reduced and any vector width."""
    return min(max(value // 256 * 256, low), high)


def device_chunk(size: int) -> int:
    return clamp(DEVICE_SCRATCH // (2 * size) - 8192, 256, 4 << 20) if size > 1 else 256


def make_roster(team: Members, inline: int, chunk: int) -> _host.Roster:
    geometry = _host.Geometry(team.direct.index(team.rank), len(team.direct), inline, chunk)
    seats = [team.world.topology.seat(team.deadlines.members[rank]) for rank in team.direct]
    return _host.Roster(geometry, team.direct, seats, team.world.atlas)


def places(team: Members, ranks: Sequence[int]) -> list[int]:
    """The places in the channel of those ranks that have one."""
    wanted = set(ranks)
    return [place for place, rank in enumerate(team.direct) if rank in wanted]


def compile_schedule(team: Members, schedule: Schedule, *, on_device: bool) -> tuple[_host.Exchange, Buffer | None]:
    """The native exchange, and the table of boxes and tiles that it points to."""
    sends, receives = by_peer(schedule.sends), by_peer(schedule.receives)
    rows: list[bytes] = []

    def traffic(boxes: Sequence[Box], there: Sequence[_host.Shape | None]) -> tuple[int, int]:
        if not schedule.strided:
            return (boxes[0].start, boxes[0].nbytes) if boxes else (0, 0)
        first = len(rows)
        for box, remote in zip(boxes, there, strict=True):
            rows.append(box.nbytes.to_bytes(8, "little") + box.shape.tobytes() + (remote or FLAT).tobytes())
        return first, sum(box.nbytes for box in boxes)

    numbers: list[int] = []
    for rank in team.direct:
        sent, received = sends.get(rank, ()), receives.get(rank, ())
        numbers += traffic(sent, [box.shape for box in received] if rank == team.rank else [b.remote for b in sent])
        numbers += traffic(received, [None] * len(received))

    dst, src = (boxes[0].shape if boxes and not rows else FLAT for boxes in (schedule.receives, schedule.sends))
    bounces = schedule.in_place or schedule.reduction or not schedule.exposed or not dst.contiguous
    flags = Flag.BOUNCES * bool(bounces) | Flag.STREAMING * schedule.streaming
    flags |= Flag.AMONG_NEIGHBOURS * schedule.among_neighbours | Flag.AWAITED * schedule.awaited
    flags |= Flag.FOLLOWED * schedule.followed | Flag.OF_HALO * schedule.of_halo
    tiled = _tiles(team, sends) if on_device and schedule.of_halo and not bounces else b""
    table = _table(team, b"".join([tiled, *rows]), on_device) if rows else None
    reduction = (schedule.reduction and schedule.reduction.native) or (0, 0)
    place, address = team.direct.index(team.rank), table.pointer + len(tiled) if table else 0
    native = _host.Exchange(place, numbers, flags, schedule.counted, dst, src, address, len(rows), reduction)
    if tiled:
        native.set_tiles(address - len(tiled), len(tiled) // tiles.TILE.itemsize)
    return native, table


def _tiles(team: Members, sends: Mapping[int, Sequence[Box]]) -> bytes:
    return tiles.table((place, box) for place, rank in enumerate(team.direct) for box in sends.get(rank, ())).tobytes()


def _table(team: Members, rows: bytes, on_device: bool) -> Buffer:
    table = np.frombuffer(rows, np.int64).copy()
    return team.backend.upload(table) if on_device else Buffer(table)
