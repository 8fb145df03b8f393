"""The direct route with the handshake on the host: the host backend, and GPUs whose kernels must not wait."""

from __future__ import annotations

import os
from collections.abc import Sequence

from shmem import _host
from shmem._comm.world import Members
from shmem._device.backends import GpuBackend
from shmem._device.backends.base import RawStream
from shmem._heap import segments, sharing
from shmem._heap.segments import Segment
from shmem._protocol import report
from shmem._protocol.schedule import Reduction, Schedule
from shmem._protocol.signature import Flag
from shmem._routes import channels
from shmem._routes.base import Context, Place
from shmem._routes.channels import clamp
from shmem._waiting import progress
from shmem._waiting.progress import Steps
from shmem.errors import InternalError

DONE, WAITING, FAILED = range(3)  # as in native/common/exchange.h
_SPINS = 2000  # polls in native code, some tens of microseconds, before the wait loop takes over
_CROWDED_SPINS = 10  # each gives up the core
_DEVICE_SPINS = 20  # a poll of the GPU is slow in itself


def host_inline(size: int) -> int:
    return clamp((32 << 10) // size, 256, 2048)


def host_chunk(size: int) -> int:
    return clamp((256 << 10) // size, 2048, 64 << 10)


def _streaming_bytes(sharers: int) -> int:
    """Beyond a rank's share of the cache, ordinary stores only read what they are about to replace."""
    return clamp(os.sysconf(194) // (4 * sharers), 4 << 20, 16 << 20)  # glibc's _SC_LEVEL3_CACHE_SIZE


class HostRoute:
    queues = False

    def __init__(self, team: Members) -> None:
        backend = team.backend
        self.team = team
        self.segments: list[Segment] = []
        self.launcher: _host.Launcher | None = None
        self.mover = backend.native.Mover(backend.index) if isinstance(backend, GpuBackend) else None
        self.spins = _CROWDED_SPINS if team.crowded else _DEVICE_SPINS if self.mover else _SPINS

    def open(self, operation: str, widest: int) -> Steps[None]:
        team, world = self.team, self.team.world
        inline, chunk = (0, channels.device_chunk(widest)) if self.mover else (host_inline(widest), host_chunk(widest))
        geometry = _host.Geometry(0, widest, inline, chunk)
        behind = 0 if self.mover else geometry.mailbox_bytes
        needs = {sharing.CONTROL: geometry.mailbox_bytes}
        needs["device" if self.mover else sharing.CONTROL] = behind + geometry.scratch_bytes
        for kind, nbytes in needs.items():
            nbytes = segments.rounded(world, kind, nbytes)
            self.segments.append((yield from segments.make(world, team, operation, kind, nbytes)))
        self.channel = _host.Channel(
            channels.make_roster(team, inline, chunk),
            [self.segments[0].blocks[rank].address for rank in team.direct],
            [self.segments[-1].blocks[rank].address + behind for rank in team.direct],
            self.mover,
            _streaming_bytes(len(world.topology.on_host(world.rank))),
        )
        if not self.mover:
            self.launcher = _host.HostLauncher(self.channel, self.spins, team.crowded)

    def compile(self, schedule: Schedule) -> HostPart:
        return HostPart(self, schedule)

    def can_fold(self, reduction: Reduction) -> bool:
        return not self.mover and reduction.native is not None

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        self.channel.set_neighbours(channels.places(self.team, ranks))

    def order(self, stream: RawStream, held: object) -> None:
        """Nothing to do: calls on this route wait for their own work."""

    def set_tag(self, tag: int) -> None:
        self.channel.tag = tag

    def revoke(self, op: int, flags: int) -> None:
        self.channel.revoke(op, flags)

    def restore(self) -> None:
        self.channel.restore()

    def raise_stall(self) -> None:
        """Nothing is queued."""

    def close(self) -> None:
        self.launcher = None


class HostPart:
    def __init__(self, route: HostRoute, schedule: Schedule) -> None:
        self._route, self._schedule = route, schedule
        self.native, self._table = channels.compile_schedule(route.team, schedule, on_device=False)
        self._needs_stream = bool(route.mover and (schedule.sends or schedule.receives or schedule.fences))

    def start(self, context: Context, flags: int, dst: Place, src: Place) -> Steps[list[_host.Heard] | None]:
        route = self._route
        if self._needs_stream and not flags & Flag.ASKS:
            assert route.mover is not None
            route.mover.stream = context.stream.ptr
            if idle := route.team.backend.when_idle(context.stream):
                yield from progress.until(idle)
        self.native.bind(context.account.signature, flags, dst[0], src[0])
        route.channel.start(self.native)
        if status := route.channel.advance(route.spins, route.team.crowded):
            yield from self.resume(context, status)
        return route.channel.heard() if flags & Flag.ASKS else None

    def push(self, dst: Place, src: Place) -> None:
        """Stores into the destinations of the latest exchange, with no handshake."""
        self.native.bind((0, 0, 0, 0), 0, dst[0], src[0])
        self._route.channel.push(self.native)

    def resume(self, context: Context, status: int) -> Steps[None]:
        route, team, channel = self._route, self._route.team, self._route.channel

        def advance() -> bool:
            nonlocal status
            status = channel.advance(route.spins, team.crowded)
            return status != WAITING

        if status == WAITING:
            yield from team.deadlines.until(context.operation, advance, channel.missing)
        if status == FAILED and team.distant:
            raise InternalError("the ranks of a node disagree after their team agreed")
        if status == FAILED and channel.revoked:
            raise report.explain_envelopes(channel.heard(), team.rank, context.operation, context.account.detail)
        if status == FAILED:
            account = context.account._replace(tag=channel.tag)
            raise (yield from report.investigate(team, context.operation, account, self._schedule))
