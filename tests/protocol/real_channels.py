"""Real host channels in one process, which run a script one step of one rank at a time."""

import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scenarios import ASK, DONE, EXCHANGE, RESTORE, REVOKE, REVOKED, STAY_AWAY

from shmem import _host
from shmem._protocol.schedule import Box, Reduction, Schedule
from shmem._protocol.signature import Flag, Op, dtype_code
from shmem._routes.channels import compile_schedule

INLINE, CHUNK, ROW = 16, 32, 160  # bytes; a rank's arrays have one row per peer
POISON = 0xFF
BYTE = np.dtype("u1")
SUCCEEDED, WAITING, FAILED = range(3)  # as `Status` in native/common/exchange.h


class Planned(NamedTuple):
    """An exchange of one rank, and what must come of it."""

    exchange: _host.Exchange
    table: Any
    before: np.ndarray
    after: np.ndarray
    counts: list | None = None


def cut(row, nbytes, *, shuffled):
    """Three boxes in a row, as their extents, strides and offsets. They end inside chunks."""
    half = (nbytes - 5) // 4
    rest, at = nbytes - 5 - 2 * half, row * ROW
    if shuffled:
        return [((5,), (1,), at + nbytes - 5), ((2, half), (1, 2), at + rest), ((rest,), (-1,), at + rest - 1)]
    return [((5,), (1,), at), ((2, half), (half, 1), at + 5), ((rest,), (1,), at + 5 + 2 * half)]


def shape_of(extents, strides, offset):
    return _host.Shape(extents, strides, 1, offset)


def positions(boxes):
    return [offset + np.dot(index, strides) for extents, strides, offset in boxes for index in np.ndindex(*extents)]


class Node:
    """With `strided`, a pair trades several boxes, unless the call is in place or folds."""

    def __init__(self, script, *, strided=False):
        self.script, self.size, self.strided = script, script.size, strided
        size, geometry = script.size, _host.Geometry(0, script.size, INLINE, CHUNK)
        self.mailboxes = np.zeros((size, geometry.mailbox_bytes), BYTE)
        self.scratches = np.zeros((size, geometry.scratch_bytes), BYTE)
        self.dst = np.zeros((size, size, ROW), BYTE)
        self.src = np.random.default_rng(size).integers(POISON, size=(len(script.calls), size, size, ROW), dtype=BYTE)
        self.rosters = [self.roster(rank) for rank in range(size)]
        self.plans = [
            {step: self.plan(rank, step) for step in steps if step.action in (ASK, EXCHANGE)}
            for rank, steps in enumerate(script.steps)
        ]
        self.steps = [  # the host leaves out the rest of a call that has failed
            [step for step in steps if step.outcome == DONE or not script.calls[step.call].continues]
            for steps in script.steps
        ]
        self.addresses = [[row.ctypes.data for row in array] for array in (self.mailboxes, self.scratches)]
        self.neighbours = [script.neighbours(rank) for rank in range(size)]

    def roster(self, rank):
        atlas, dst, ranks = _host.Atlas(), self.dst[rank], list(range(self.size))
        placement = _host.Placement(dst.ctypes.data, [d.ctypes.data for d in self.dst], [dst.ctypes.data] * self.size)
        atlas.add(dst.ctypes.data, dst.nbytes, dst.nbytes, 0, True, placement)
        return _host.Roster(_host.Geometry(rank, self.size, INLINE, CHUNK), ranks, ranks, atlas)

    def plan(self, rank, step):
        call, src, ranks = self.script.calls[step.call], self.src[step.call], range(self.size)
        among_neighbours = self.script.is_among_neighbours(call, rank)
        in_place, strided = rank in call.in_place, self.strided and not call.in_place and not call.folds
        table = np.array([[call.length(i, j) * CHUNK - 3 for j in ranks] for i in ranks]).clip(INLINE)
        if call.folds:
            table[:] = table.max(0)
        peers = self.script.peers(call, rank) + [rank] * (call.folds or not in_place)
        sends = {j: [Box(j, int(table[rank, j]), start=0 if call.folds and call.in_place else j * ROW)] for j in peers}
        receives = {j: [Box(j, int(table[j, rank]), start=0 if call.folds else j * ROW)] for j in peers}
        for j in peers if strided else ():
            here, there = cut(j, table[rank, j], shuffled=False), cut(rank, table[rank, j], shuffled=True)
            sends[j] = [
                Box(j, int(np.prod(a[0])), shape_of(*a), 0, shape_of(*b)) for a, b in zip(here, there, strict=True)
            ]
            receives[j] = [Box(j, int(np.prod(a[0])), shape_of(*a)) for a in cut(j, table[j, rank], shuffled=True)]

        before = src[rank].copy() if in_place else np.full_like(src[rank], POISON)
        after, moved = before.copy(), step.moved
        copies_own = step.outcome == DONE or (among_neighbours and not self.was_revoked(rank, step))
        senders = [j for j in peers if (j, rank) in moved or (j == rank and copies_own)]
        for j in senders:
            nbytes = table[j, rank]
            if call.folds:
                after[0, :nbytes] = src[:, 0 if call.in_place else rank, :nbytes].sum(0, dtype=BYTE)
            else:
                places = positions(cut(j, nbytes, shuffled=True)) if strided else j * ROW + np.arange(nbytes)
                after.flat[places] = src[j, rank, :nbytes]

        boxes = (list(itertools.chain(*side.values())) for side in (sends, receives))
        reduction = Reduction(BYTE, "sum") if call.folds else None
        schedule = Schedule(
            *boxes, strided, rank in call.direct, in_place, True, reduction, among_neighbours=among_neighbours
        )
        flags, counts = 0, None
        if rank in call.refuses:
            schedule, flags, after = Schedule(), Flag.BAD, before
        elif step.action == ASK:
            schedule, flags, after = (
                Schedule([Box(j, int(table[rank, j])) for j in peers], counted=True),
                Flag.ASKS,
                before,
            )
            counts = [table[j, rank] * (j in peers) for j in ranks] if step.outcome == DONE else None
        team = SimpleNamespace(rank=rank, direct=list(ranks), backend=None)
        exchange, boxes = compile_schedule(team, schedule, on_device=False)
        signature = Op.UPDATE if among_neighbours else Op.ALLTOALLV, dtype_code(BYTE), int(rank in call.differs), 0
        exchange.bind(signature, flags, self.dst[rank].ctypes.data, (self.dst if in_place else src)[rank].ctypes.data)
        return Planned(exchange, boxes, before, after, counts)

    def was_revoked(self, rank, step):
        steps = self.script.steps[rank]
        earlier = steps[: steps.index(step)]
        return bool(earlier) and earlier[-1].outcome == REVOKED and earlier[-1].action != RESTORE

    def reset(self, sequence=2**32 - 3):
        """`sequence` is at most 2**32 - 3: fresh mailboxes would pass for number 0."""
        self.mailboxes[...] = self.scratches[...] = self.dst[...] = 0
        self.channels = [_host.Channel(roster, *self.addresses, None, 1 << 30, sequence) for roster in self.rosters]
        for channel, neighbours in zip(self.channels, self.neighbours, strict=True):
            channel.set_neighbours(neighbours)
        self.stage = [0] * self.size  # twice the steps finished, plus one during an exchange
        self.left = [bytes(self.dst[0].size)] * self.size
        self.resuming = [-1] * self.size

    def choices(self):
        return [rank for rank in range(self.size) if self.stage[rank] < 2 * len(self.steps[rank])]

    def step(self, rank):
        channel, (index, running) = self.channels[rank], divmod(self.stage[rank], 2)
        step = self.steps[rank][index]
        if not running:
            assert self.dst[rank].tobytes() == self.left[rank], "written outside the call"
        if step.action == REVOKE:
            channel.revoke(Op.SYNC, 0)
            self.resuming[rank] = step.call if step.call in self.script.awaited else self.resuming[rank]
            self.stage[rank] += 2
        elif step.action in (STAY_AWAY, RESTORE):
            if all(self.resuming[j] >= step.call for j in self.awaited(step)):
                if step.action == RESTORE:
                    channel.restore()
                self.stage[rank] += 2
        elif not running:
            self.dst[rank] = self.plans[rank][step].before
            channel.start(self.plans[rank][step].exchange)
            self.stage[rank] += 1
        elif (status := channel.advance()) != WAITING:
            planned, self.left[rank] = self.plans[rank][step], self.dst[rank].tobytes()
            expected = SUCCEEDED if step.outcome == DONE else FAILED, step.outcome == REVOKED
            assert (status, channel.revoked) == expected, "wrong verdict"
            assert self.left[rank] == planned.after.tobytes(), "wrong data"
            assert planned.counts is None or [heard.sent for heard in channel.heard()] == planned.counts
            self.stage[rank] += 1

    def awaited(self, step):
        return range(self.size) if step.action == RESTORE else self.script.awaited[step.call]

    def state(self):
        """A channel publishes its counters at every step, so this says all that matters of it."""
        waits = [tuple(c.missing()) if stage % 2 else () for c, stage in zip(self.channels, self.stage, strict=True)]
        return *self.stage, *waits, self.mailboxes.tobytes(), self.scratches.tobytes(), self.dst.tobytes()
