"""The direct route with the handshake on the host: the host backend, and GPUs whose kernels must not wait."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from shmem import _host
from shmem._comm.world import Members
from shmem._heap import segments, sharing
from shmem._heap.segments import Segment
from shmem._protocol import report
from shmem._protocol.schedule import Reduction, Schedule
from shmem._routes import channels
from shmem._routes.base import Compiled, Context, Span
from shmem._routes.channels import clamp
from shmem._waiting.progress import Steps
from shmem.errors import InternalError


def host_inline(size: int) -> int:
    return clamp((32 << 10) // size, 256, 2048)


def host_chunk(size: int) -> int:
    return clamp((256 << 10) // size, 2048, 64 << 10)


def _streaming_bytes(sharers: int) -> int:
    """Beyond a rank's share of the cache, ordinary stores only read what they are about to replace."""
    return clamp(os.sysconf(194) // (4 * sharers), 4 << 20, 16 << 20)  # glibc's _SC_LEVEL3_CACHE_SIZE


class HostRoute:
    def __init__(self, team: Members) -> None:
        self.team = team
        self.segments: list[Segment] = []
        self.mover = _host.StreamMover(team.gpu) if team.gpu else None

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

    def compile(self, schedule: Schedule, dst: Span, src: Span) -> Compiled:
        exchange, table = channels.compile_schedule(self.team, schedule, on_device=False)
        awaits_stream = bool(self.mover and (schedule.sends or schedule.receives or schedule.fences))
        step = _host.steps.host_exchange(self.channel, self.mover, exchange, dst, src, awaits_stream)
        return Compiled(step, functools.partial(self._explain, schedule), table)

    def compile_push(self, schedule: Schedule, dst: Span, src: Span) -> Compiled:
        """Stores into the destinations of the latest exchange, with no handshake. For all-direct host teams."""
        exchange, table = channels.compile_schedule(self.team, schedule, on_device=False)
        return Compiled(_host.steps.push(self.channel, exchange, dst, src), None, table)

    def _explain(self, schedule: Schedule, context: Context) -> Steps[None]:
        team, channel = self.team, self.channel
        if team.distant:
            raise InternalError("the ranks of a node disagree after their team agreed")
        if channel.revoked:
            raise report.explain_envelopes(channel.heard(), team.rank, context.operation, context.account.detail)
        account = context.account._replace(tag=channel.tag)
        raise (yield from report.investigate(team, context.operation, account, schedule))

    def heard(self) -> list[_host.Heard]:
        return self.channel.heard()

    def can_fold(self, reduction: Reduction) -> bool:
        return not self.mover and reduction.native is not None

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        self.channel.set_neighbours(channels.places(self.team, ranks))

    def set_tag(self, tag: int) -> None:
        self.channel.tag = tag

    def revoke(self, op: int, flags: int) -> None:
        self.channel.revoke(op, flags)

    def restore(self) -> None:
        self.channel.restore()

    def raise_stall(self) -> None:
        """Nothing is queued."""

    def close(self) -> None:
        """Its segments are all that it holds."""
