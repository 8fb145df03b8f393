"""The direct route as one kernel per exchange, for ranks whose kernels run side by side."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shmem import _host
from shmem._comm import abort
from shmem._comm.deadlines import LEAVER_GRACE, ROLL_CALL
from shmem._comm.world import Members
from shmem._device.backends import GpuBackend
from shmem._device.backends.finalizers import Owner
from shmem._heap import segments
from shmem._heap.segments import Segment
from shmem._protocol.report import explain_envelopes, investigate
from shmem._protocol.schedule import Reduction, Schedule
from shmem._protocol.signature import Flag, Op
from shmem._routes import channels
from shmem._routes.base import Compiled, Context, Span
from shmem._waiting import clock, progress
from shmem._waiting.progress import Steps
from shmem.errors import Error

if TYPE_CHECKING:
    from shmem import _gpu


_UNGATED_BLOCKS = 16
_PERCENT_BESIDE_MESSAGES = 80  # of the multiprocessors, with a block each: still far faster than a network


def is_possible(team: Members, widest: int) -> bool:
    """The same on all ranks of the team, whose largest clique has `widest` ranks."""
    backend = team.backend
    if not isinstance(backend, GpuBackend) or widest > backend.native.MAX_KERNEL_RANKS:
        return False
    return team.size == 1 or not any(map(team.world.topology.time_slices, team.deadlines.members))


def _block_limits(backend: GpuBackend, sharers: int) -> tuple[int, int, int]:
    """The widest grid that may wait for peers to arrive, the widest of all, and the widest beside MPI's own copies.

    The first leaves multiprocessors wholly free when two exchanges of every rank wait. With the
    second, two exchanges of every rank are resident at once, with room to spare for narrow ones.
    """
    visible = backend.properties.multiprocessors
    percent = os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") if backend.properties.shareable else None
    physical = visible * 100 / float(percent or 100)  # under such a limit the runtime reports only the share
    share = min(visible, physical / sharers)
    widest = max(int(share * backend.resident_blocks * 0.45), 1)
    ungated, beside_messages = min(share / 2, _UNGATED_BLOCKS), min(share * _PERCENT_BESIDE_MESSAGES / 100, widest)
    return max(int(ungated), 1), widest, max(int(beside_messages), 1)


def _can_be_asked(entry: _host.Heard) -> bool:
    """Whether that rank's host waits for this verdict of the team, and so can tell more than an envelope holds."""
    flags = entry.flags & (Flag.AWAITED | Flag.REVOKES | Flag.AMONG_NEIGHBOURS)
    return flags == Flag.AWAITED and entry.signature[0] != Op.CLOSE


class KernelRoute:
    channel: _gpu.Channel

    def __init__(self, team: Members) -> None:
        assert isinstance(team.backend, GpuBackend) and team.gpu
        self.segments: list[Segment] = []
        self.team, self._backend, self._gpu = team, team.backend, team.gpu

    def open(self, operation: str, widest: int) -> Steps[None]:
        team, world, backend = self.team, self.team.world, self._backend
        inline, chunk = min((32 << 10) // widest // 16 * 16, 8192), channels.device_chunk(widest)
        geometry = _host.Geometry(0, widest, inline, chunk)
        mailbox = backend.native.STATE_BYTES  # the state comes first
        nbytes = segments.rounded(world, "device", mailbox + geometry.mailbox_bytes + geometry.scratch_bytes)
        segment = yield from segments.make(
            world, team, operation, "device", nbytes, zeroed=mailbox + geometry.mailbox_bytes
        )
        self.segments.append(segment)
        sharers = world.topology.on_gpu(world.rank)
        ungated_blocks, max_blocks, self._blocks_beside_messages = _block_limits(backend, len(sharers))
        self.channel = backend.native.Channel(
            backend.index,
            channels.make_roster(team, inline, chunk),
            [segment.blocks[rank].address + mailbox for rank in team.direct],
            segment.own.address,
            ungated_blocks,
            max_blocks,
            {team.deadlines.members[rank] for rank in team.direct} <= set(sharers),
            team.deadlines.timeout,
        )
        self._owner = Owner(self.channel)  # which has pinned memory
        backend.alarm.watch(self.channel.alarm)
        backend.fault_checks.append(self.raise_stall)
        progress.pollers.append(self._poll)
        progress.on_long_wait.append(self._check_standoff)
        team.deadlines.on_change.append(self._poll)

    @property
    def verdict_address(self) -> int:
        """That of `failed` and `broken` in the channel's state, for kernels that follow an exchange."""
        return self.segments[0].own.address + 4

    def compile(self, schedule: Schedule, dst: Span, src: Span) -> Compiled:
        exchange, table = channels.compile_schedule(self.team, schedule, on_device=True)
        exchange.flat_blocks = self._blocks_beside_messages * schedule.beside_messages
        step = _host.steps.kernel_exchange(self.channel, exchange, dst, src)
        return Compiled(step, functools.partial(self._await_answer, schedule), table)

    def heard(self) -> list[_host.Heard]:
        return self.channel.answer()[1]

    def can_fold(self, reduction: Reduction) -> bool:
        return reduction.native is not None

    def set_neighbours(self, ranks: Sequence[int]) -> None:
        self.channel.set_neighbours(channels.places(self.team, ranks))

    def set_tag(self, tag: int) -> None:
        self.channel.tag = tag

    def revoke(self, op: int, flags: int) -> None:
        """Waits for its own kernel, so that a graph's replay cannot overtake that."""
        stream = self._backend.side
        self._gpu.precede(stream.ptr)
        self.channel.revoke(op, flags, stream.ptr)
        self._gpu.hold(stream.ptr, stream, None)
        progress.wait(self.is_idle)

    def restore(self) -> None:
        self.channel.restore()

    def close(self) -> None:
        """The device is idle."""
        self._backend.alarm.unwatch(self.channel.alarm)
        self._backend.fault_checks.remove(self.raise_stall)
        progress.pollers.remove(self._poll)
        progress.on_long_wait.remove(self._check_standoff)
        self.team.deadlines.on_change.remove(self._poll)

    def is_idle(self) -> bool:
        return self._gpu.reap()

    def drain(self, awaited: Context | None = None) -> Steps[None]:
        """Waits for the queued exchanges, and raises if one has given up."""
        deadlines, start = self.team.deadlines, clock.now()
        while not self._gpu.reap():
            if awaited or deadlines.closing:
                deadlines.check_standoff(awaited.operation if awaited else Op.CLOSE.label, clock.now() - start)
            yield None
        self.raise_stall(awaited)

    def _await_answer(self, schedule: Schedule, context: Context) -> Steps[None]:
        """Waits for an exchange launched with `Flag.AWAITED`, and raises if it failed."""
        deadlines, operation = self.team.deadlines, context.operation
        yield from self.drain(context)
        deadlines.check_open(operation)
        failed, heard = self.channel.answer()
        # The envelope may be what a peer left behind when it ran out of time. Then its notice is on the way.
        if failed and deadlines.closing and (yield from progress.within(ROLL_CALL, lambda: deadlines.timed_out)):
            yield from deadlines.until(operation, lambda: False)
        if failed and all(map(_can_be_asked, heard)):
            account = context.account._replace(tag=self.channel.tag)
            raise (yield from investigate(self.team, operation, account, schedule))
        if failed:
            raise explain_envelopes(heard, self.team.rank, operation, context.account.detail)

    def first_fault(self) -> int | None:
        """The number of the first failed exchange that the host has neither waited for nor taken."""
        count, number, _ = self.channel.faults()
        return number if count else None

    def fault(self) -> Error | None:
        """Its error, which stands for the exchanges behind it too."""
        count, _, heard = self.channel.faults()
        return explain_envelopes(heard, self.team.rank) if count else None

    def _poll(self) -> None:
        """Kernels cannot hear notices, so the host ends their waits for them."""
        if not self.team.usable and abort.in_child():  # the channel's memory is the parent's
            return
        deadlines = self.team.deadlines
        # An exchange needs every rank, whereas any rank that remains might send a signal.
        hopeless = deadlines.is_hopeless() and (not self.is_idle() or deadlines.is_hopeless(deadlines.signallers))
        if hopeless or not deadlines.usable or deadlines.job_is_ending:
            self.channel.abort()

    def _check_standoff(self, waited: float) -> None:
        """Whatever the host waits for may be behind a kernel that waits for a closing rank."""
        op, ranks = self.channel.waiting()
        if ranks and self.team.usable:
            self.team.deadlines.check_standoff(Op(op).label, waited, lambda: ranks)

    def raise_stall(self, awaited: Context | None = None) -> None:
        self._gpu.reap()
        deadlines = self.team.deadlines
        if deadlines.usable and (stall := self.channel.stall()):
            progress.wait(self.is_idle)  # other threads of the kernel have yet to name their peers
            if deadlines.job_is_ending:
                time.sleep(LEAVER_GRACE)  # so that the job ends with the first rank's message and status
            late, op, missing = self.channel.stall() or stall
            name = Op(op).label if op else "wait_until"
            if awaited and awaited.account.signature.op == op:  # several calls may be one operation
                name = awaited.operation
            raise deadlines.timeout_error(name, missing, late)
