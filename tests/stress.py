"""Seeded mixed operations with random delays and deliberate errors, each checked against NumPy.

    mpirun -n 4 python tests/stress.py --seed 1 --operations 1000000

SHMEM_BACKEND and SHMEM_TRANSPORT choose the backend and the route. A wrong value aborts the job.
With SHMEM_PRETEND_NODES=2 and --radix 2, five ranks have uneven nodes, and verdicts of three rounds.

Sources are slices of a random tape, of which every rank knows every row. Results go to fresh slices
of a poisoned log, which is compared with its NumPy twin once per batch. So checking launches nothing,
a GPU's queue stays deep, and a store beside a destination shows too.
"""

import argparse
import bisect
import collections
import contextlib
import itertools
import math
import random
import time
from typing import Any, NamedTuple

import numpy as np
from support import delay

import shmem
from shmem._engine import program
from shmem._protocol import rounds
from shmem._protocol.verdict import CAPACITY
from shmem._routes.channels import device_chunk
from shmem._routes.host import host_chunk, host_inline

RIDING_BYTES = 16 << 10  # to a neighbour: lowered, so that small halos lie on both sides of it
BATCH = 1000  # steps between comparisons
OPENING = 3  # steps of each kind with which a run begins, so that a short one has the rare kinds too
POISON = -1
SLACK = 1 << 16  # elements by which a source may be shifted along the tape
EAGER_BYTES = 3968  # as in native/engine/verdicts.h
SYMMETRIC, LOCAL = 0, 1
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

# Shares of a long run. The calls that never leave native code dominate, since they race the hardest.
MIX = {
    "alltoall": 6000,
    "sync": 900,
    "reused": 400,
    "in_place": 150,
    "strided": 80,
    "odd_bytes": 150,
    "alltoallv": 80,
    "requests": 30,
    "crossed": 10,
    "broadcast": 80,
    "allgather": 80,
    "allreduce": 60,
    "reduce_scatter": 60,
    "riding": 100,
    "transpose": 40,
    "halo": 80,
    "accumulate": 20,
    "put": 40,
    "get": 40,
    "put_signal": 25,
    "atomics": 10,
    "mismatch": 5,
    "riding_mismatch": 5,
    "queued_mismatch": 3,
    "halo_mismatch": 3,
    "halo_caught": 3,
    "allocation": 4,
    "split": 0.1,
    "large": 0.5,
}


class Party(NamedTuple):
    """A team, and its members' rows of the tape."""

    team: shmem.Team
    rows: Any


class Log:
    """Two arrays of results, one symmetric and one local, and what they should hold."""

    def __init__(self, world, length):
        self.device, self.rank = world.device, world.rank
        self.arrays = [world.full(length, POISON, "i4"), world.device.xp.full(length, POISON, "i4")]
        self.expected = [np.full(length, POISON, "i4") for _ in self.arrays]
        self.used, self.starts, self.labels = 0, [], []

    def take(self, where, count, room, label):
        """`room` is the same on all ranks, so their slices stay symmetric."""
        start = self.used
        self.used += (room + 7) // 4 * 4
        self.starts.append(start)
        self.labels.append(label)
        return self.arrays[where][start : start + count], self.expected[where][start : start + count]

    def check(self):
        self.device.synchronize()
        for array, expected in zip(self.arrays, self.expected, strict=True) if self.used else ():
            found, wanted = self.device.to_host(array[: self.used]), expected[: self.used]
            if not np.array_equal(found, wanted):
                wrong = np.flatnonzero(found != wanted)
                first, entry = wrong[0], bisect.bisect(self.starts, wrong[0]) - 1
                step, name = self.labels[entry]
                raise AssertionError(
                    f"rank {self.rank}, step {step} ({name}): element {first - self.starts[entry]} is {found[first]}, "
                    f"not {wanted[first]}. {wrong.size} elements of this batch are wrong; poison is {POISON}."
                )
            array[: self.used] = POISON
            wanted[:] = POISON
        self.device.synchronize()
        self.used, self.starts, self.labels = 0, [], []


def block_sizes(world):
    """Elements per peer at which a route changes its ways: the payload's limit, small chunks or tiles, large chunks."""
    if world.device.backend == "host":
        inline, chunks, largest = [host_inline(world.size)], [host_chunk(world.size)], [512 << 10]
    else:
        inline, chunks, largest = [min((32 << 10) // world.size // 16 * 16, 8192)], [32 << 10], [4 << 20]
        largest.append(device_chunk(world.size))
    return (
        [nbytes // 4 for nbytes in inline],
        [k * nbytes // 4 for nbytes in chunks for k in (1, 2, 3, 4)],
        [k * nbytes // 4 for nbytes in largest for k in (1, 2, 3, 5)],
    )


def riding_sizes(world, teams):
    """Elements per peer at which data stops riding with a verdict over MPI, or takes a second message."""
    own = [team._state.verdicts.rounds.heaviest for team in teams if team._state.verdicts]
    blocks = {1, 2}.union(*world.comm.allgather(own))  # in one message
    return sorted({n // 4 // k for n in (EAGER_BYTES, 2 * EAGER_BYTES, CAPACITY // 4, CAPACITY) for k in blocks})


class Stress:
    """`common` draws what all ranks must agree on, and `own` what each may choose for itself."""

    def __init__(self, world, seed):
        self.world, self.device, self.xp = world, world.device, world.device.xp
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {world.rank}")
        self.counts = collections.Counter()
        self.label = (0, "start")
        self.inline, self.chunks, self.largest = block_sizes(world)
        self.forced = None

        widest = world.size * (max(self.largest) + 1)
        self.rows = np.random.default_rng(seed).integers(1 << 31, size=(world.size, widest + SLACK), dtype="i4")
        self.tapes = [world.empty(widest + SLACK, "i4"), self.xp.array(self.rows[world.rank])]
        self.tapes[SYMMETRIC][...] = self.tapes[LOCAL]
        usual = world.size * (max(*self.inline, *self.chunks, CAPACITY // 4, EAGER_BYTES // 2) + 1)
        self.full = 8 * usual + (1 << 18)  # a batch ends here, and leaves room for any one step
        self.log = Log(world, self.full + max(widest, 8 * usual) + SLACK)
        self.hot = [world.empty(usual, "i4"), self.xp.empty(usual, "i4")]
        self.streams = [self.device.high, self.device.low, self.device.stream()]

        self.everyone = Party(world, self.rows)
        shuffled = self.common.sample(range(world.size), world.size)  # so that a node's ranks need not be adjacent
        self.parties = [
            Party(world.split(0, -world.rank), self.rows[::-1]),
            Party(world.split(world.rank % 2, world.rank), self.rows[world.rank % 2 :: 2]),
            Party(world.split(0, shuffled.index(world.rank)), self.rows[shuffled]),
        ]
        self.riders = riding_sizes(world, [world, *(party.team for party in self.parties)])
        self.transposes = [self.make_transpose(shape) for shape in [(3, 2, 5), (17, 13, 3), (61, 67, 7)]]
        # With few ranks one neighbour is on several sides, and gets a box for each.
        riding = RIDING_BYTES // 4 // (2 if world.size == 2 else 1) - 2  # the longest row whose ghosts ride
        self.halos = [
            shmem.Halo(shmem.Layout(world, shape, grid), width, "i4")
            for shape, grid, width in [
                ((2 * world.size, 3), (world.size, 1), 1),
                ((5 * world.size + 1, 700), (world.size, 1), (4, 2)),
                ((world.size, riding), (world.size, 1), 1),
                ((world.size, riding + 1), (world.size, 1), 1),
            ]
        ]
        self.ring = shmem.Halo(shmem.Layout(self.parties[0].team, (2 * world.size,), (world.size,)), 1, "i4")
        self.kept = []

        self.left, self.right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
        self.has_put = False
        self.signals = self.word = self.tickets = self.ticket_sum = 0
        world.barrier()
        self.unsupported = set()
        if not self.works(lambda rank: world.get(self.hot[LOCAL][:1], self.tapes[SYMMETRIC][:1], rank)):
            self.unsupported |= {"put", "get", "put_signal"}
        for kind in ("device", "pinned"):
            self.flags = world.zeros(3, "i8", kind=kind)
            if self.works(lambda rank: world.fetch_add(self.flags[:1], 0, rank)):
                break
        else:
            self.unsupported |= {"put_signal", "atomics"}

    def total(self, number):
        value = np.array([number], np.int64)
        self.world.allreduce(value, value)
        return int(value[0])

    def works(self, attempt):
        try:
            for rank in range(self.world.size):
                attempt(rank)
        except shmem.UnsupportedError:
            return not self.total(1)
        return not self.total(0)

    def make_transpose(self, shape):
        size = self.world.size
        source, target = shmem.Layout(self.world, shape, (size, 1, 1)), shmem.Layout(self.world, shape, (1, size, 1))
        return shmem.Transpose(source, target, "i4"), shmem.Transpose(target, source, "i4")

    # Choices

    def draw(self):
        """A team, the elements per peer, and a place on the tape."""
        common = self.common.random
        party = self.everyone if common() < 0.85 else self.common.choice(self.parties)
        luck = common()
        if self.forced or luck > 0.95:
            limits = self.forced or (self.chunks if luck > 0.994 else self.inline)
            count = self.common.choice(limits) + self.common.randint(-1, 1)
        else:
            count = int(common() * 48)
        return party, count, int(common() * SLACK)

    def where(self):
        return SYMMETRIC if self.own.random() < 0.65 else LOCAL

    def stream(self):
        return None if self.own.random() < 0.9 else self.own.choice(self.streams)

    def source(self, at, count):
        return self.tapes[self.where()][at : at + count]

    def result(self, blocks, count, where=None):
        where = self.where() if where is None else where
        return self.log.take(where, blocks * count, self.world.size * count, self.label)

    def dawdle(self, chance):
        if self.own.random() < chance:
            seconds = self.own.random() ** 3 * 3e-4
            delay(self.device, seconds) if self.own.random() < 0.5 else time.sleep(seconds)

    def expect_blocks(self, expected, party, count, at):
        at += party.team.rank * count
        expected.reshape(party.team.size, count)[...] = party.rows[:, at : at + count]

    def prepare_alltoall(self, party, count, at):
        dst, expected = self.result(party.team.size, count)
        self.expect_blocks(expected, party, count, at)
        return dst, self.source(at, party.team.size * count)

    def prepare_alltoallv(self, party=None):
        """Some ranks know their receive counts while others ask for them."""
        drawn, most, at = self.draw()
        team, rows = party or drawn
        ranks = range(self.world.size)
        table = np.array([[self.common.choice([0, most // 3, most, most]) for _ in ranks] for _ in ranks])
        table = table[: team.size, : team.size]
        sends, receives = table[team.rank], table[:, team.rank]
        dst, expected = self.result(team.size, most)
        packed = self.own.random() < 0.5
        offsets = receives.cumsum() - receives if packed else most * np.arange(team.size)[::-1]
        for peer, (offset, count) in enumerate(zip(offsets, receives, strict=True)):
            start = at + table[peer, : team.rank].sum()
            expected[offset : offset + count] = rows[peer, start : start + count]
        known = receives if self.own.random() < 0.6 else None
        arguments = dst, self.source(at, int(sends.sum())), sends, known
        return team, arguments, {"recv_offsets": None if packed else offsets, "stream": self.stream()}, receives

    def prepare_reduction(self, party, blocks):
        """Returns a destination and its source, and the op. Of several blocks, each rank gets its own."""
        (team, rows), (_, count, at) = party, self.draw()
        op, start = self.common.choice(list(UFUNCS)), at + (blocks > 1) * team.rank * count
        dst, expected = self.result(1, count)
        expected[...] = UFUNCS[op].reduce(rows[:, start : start + count], dtype="i4")
        return dst, self.source(at, blocks * count), op

    def prepare_halo(self):
        """A halo, an array for it, what that should hold, and each rank's cells and their indices in the whole."""
        halo, at = self.common.choice(self.halos), self.common.randrange(SLACK)
        layout, padded = halo.layout, []
        for rank in range(self.world.size):
            axes = zip(layout.slices_of(rank), halo.width, layout.global_shape, strict=True)
            indices = [np.arange(part.start - width, part.stop + width) % n for part, width, n in axes]
            shape = tuple(map(len, indices))
            padded.append((self.rows[rank, at : at + math.prod(shape)].reshape(shape), np.ix_(*indices)))
        size, room = math.prod(halo.shape), max(cells.size for cells, _ in padded)
        dst, expected = self.log.take(self.where(), size, room, self.label)
        dst[...] = self.source(at, size)
        return halo, dst.reshape(halo.shape), expected.reshape(halo.shape), padded

    def require(self, found, expected):
        if not np.array_equal(found, expected):
            raise AssertionError(
                f"rank {self.world.rank}, step {self.label[0]} ({self.label[1]}): {found}, not {expected}"
            )

    # Steps

    def alltoall(self):
        party, count, at = self.draw()
        dst, src = self.prepare_alltoall(party, count, at)
        party.team.alltoall(dst, src, stream=self.stream())

    def sync(self):
        self.draw()[0].team.sync(stream=self.stream())

    def reused(self):
        """One buffer, filled or read just beside the call: a peer that is early or late shows."""
        party, count, at = self.draw()
        dst, src = self.prepare_alltoall(party, count, at)
        hot = self.hot[self.where()][: src.size]
        if self.own.random() < 0.7:
            party.team.alltoall(hot, src)
            self.dawdle(0.05)
            dst[...] = hot
        else:
            hot[...] = src
            party.team.alltoall(dst, hot)
            hot[...] = POISON

    def in_place(self):
        party, count, at = self.draw()
        dst, src = self.prepare_alltoall(party, count, at)
        with self.stream() or contextlib.nullcontext():
            if self.own.random() < 0.8:
                dst[...] = src
                src = dst
            party.team.alltoall(dst, src)

    def strided(self):
        party, count, at = self.draw()
        size = party.team.size
        dst, expected = self.result(size, 2 * count)
        view = self.own.choice([lambda a: a[::2], lambda a: a[::-2], lambda a: a.reshape(count, 2 * size).T[:size]])
        blocks = np.empty(size * count, "i4")
        backwards = party.rows[:, at : at + size * count][:, ::-1]
        self.expect_blocks(blocks, Party(party.team, backwards), count, 0)
        view(expected).flat = blocks
        target = view(dst)
        src = self.source(at, size * count).reshape(target.shape)[(slice(None, None, -1),) * target.ndim]
        party.team.alltoall(target, src, stream=self.stream())

    def odd_bytes(self):
        (team, rows), count, at = self.draw()
        dst, expected = self.result(team.size, count + 2)
        block, shift = 4 * count + self.common.randrange(4), self.own.randrange(4)
        span = slice(shift, shift + team.size * block)
        sent = rows[:, at : at + team.size * (count + 1)].view("u1")
        expected.view("u1")[span] = sent[:, team.rank * block : (team.rank + 1) * block].ravel()
        src = self.source(at, team.size * (count + 1)).view("u1")[: team.size * block]
        team.alltoall(dst.view("u1")[span], src, stream=self.stream())

    def alltoallv(self):
        team, arguments, options, receives = self.prepare_alltoallv()
        self.require(team.alltoallv(*arguments, **options), receives)

    def requests(self):
        """Several at once on one team, with a plain call behind them, awaited in any order."""
        team, arguments, options, receives = self.prepare_alltoallv()
        pending = [(team.ialltoallv(*arguments, **options), receives)]
        party = next(party for party in [self.everyone, *self.parties] if party.team is team)
        for _ in range(self.common.randrange(3)):
            dst, src = self.prepare_alltoall(party, *self.draw()[1:])
            pending.append((team.ialltoall(dst, src, stream=self.stream()), None))
        if self.common.random() < 0.5:
            pending.append((team.iallreduce(*self.prepare_reduction(party, 1), stream=self.stream()), None))
        self.dawdle(0.1)
        if self.common.random() < 0.5:
            team.alltoall(*self.prepare_alltoall(party, *self.draw()[1:]))
        self.own.shuffle(pending)
        for request, expected in pending:
            request.test()
            self.require(request.wait(), expected)

    def crossed(self):
        """Requests of overlapping teams, which some ranks await at once and others leave pending."""
        pending = []
        for party in self.common.choices([self.everyone, *self.parties], k=3):
            team, arguments, options, receives = self.prepare_alltoallv(party)
            request = team.ialltoallv(*arguments, **options)
            pending.append((request, receives))
            if self.own.random() < 0.3:
                request.wait()
            self.dawdle(0.1)
        self.own.shuffle(pending)
        for request, receives in pending:
            self.require(request.wait(), receives)

    def broadcast(self):
        (team, rows), count, at = self.draw()
        root = self.common.randrange(1 << 16) % team.size
        if team.rank == root:
            self.result(0, count)
            array = self.source(at, count)
        else:
            array, expected = self.result(1, count)
            expected[...] = rows[root, at : at + count]
        team.broadcast(array, root, stream=self.stream())

    def allgather(self):
        (team, rows), count, at = self.draw()
        dst, expected = self.result(team.size, count)
        expected[...] = rows[:, at : at + count].ravel()
        team.allgather(dst, self.source(at, count), stream=self.stream())

    def allreduce(self):
        party = self.draw()[0]
        dst, src, op = self.prepare_reduction(party, 1)
        with self.stream() or contextlib.nullcontext():
            if self.own.random() < 0.3:
                dst[...] = src
                src = dst
            party.team.allreduce(dst, src, op)

    def reduce_scatter(self):
        party = self.draw()[0]
        party.team.reduce_scatter(*self.prepare_reduction(party, party.team.size), stream=self.stream())

    def riding(self):
        self.forced = self.riders
        steps = [self.alltoall, self.in_place, self.strided, self.odd_bytes, self.alltoallv, self.requests]
        self.common.choice([*steps, self.broadcast, self.allgather, self.allreduce, self.reduce_scatter])()
        self.forced = None

    def transpose(self):
        transpose = self.common.choice(self.common.choice(self.transposes))
        source, target, at = transpose.source, transpose.target, self.common.randrange(SLACK)
        whole = np.empty(source.global_shape, "i4")
        for rank in range(self.world.size):
            part = whole[source.slices_of(rank)]
            part[...] = self.rows[rank, at : at + part.size].reshape(part.shape)
        mine = whole[target.slices]
        dst, expected = self.log.take(self.where(), mine.size, whole.size, self.label)
        expected[...] = mine.ravel()
        src = self.source(at, whole[source.slices].size).reshape(source.shape)
        transpose(dst.reshape(target.shape), src, stream=self.stream())

    def halo(self):
        """Several in a row, in which a rank can run ahead of those that are not its neighbours."""
        for _ in range(self.common.randint(1, 3)):
            halo, array, expected, padded = self.prepare_halo()
            whole = np.empty(halo.layout.global_shape, "i4")
            for rank, (cells, _) in enumerate(padded):
                whole[halo.layout.slices_of(rank)] = cells[tuple(slice(w, -w) for w in halo.width)]
            expected[...] = whole[padded[self.world.rank][1]]
            self.dawdle(0.05)
            with self.stream() or contextlib.nullcontext():
                halo.update(array) if self.own.random() < 0.8 else halo.iupdate(array).wait()

    def accumulate(self):
        halo, array, expected, padded = self.prepare_halo()
        whole = np.zeros(halo.layout.global_shape, "i4")
        for cells, indices in padded:
            np.add.at(whole, indices, cells)
        expected[...] = padded[self.world.rank][0]
        expected[halo.interior] = whole[halo.layout.slices]
        with self.stream() or contextlib.nullcontext():
            halo.accumulate(array)

    def prepare_put(self):
        if not self.has_put:
            self.world.sync()  # the target has poisoned its log
            self.has_put = True
        _, count, at = self.draw()
        dst, expected = self.result(1, count, SYMMETRIC)
        expected[...] = self.rows[self.left, at : at + count]
        return dst, self.source(at, count), expected

    def put(self):
        dst, src, _ = self.prepare_put()
        self.world.put(dst, src, self.right)
        if self.own.random() < 0.1:
            self.world.quiet()

    def get(self):
        _, count, at = self.draw()
        rank = self.own.randrange(self.world.size)
        dst, expected = self.result(1, count)
        expected[...] = self.rows[rank, at : at + count]
        self.world.get(dst, self.tapes[SYMMETRIC][at : at + count], rank, stream=self.stream())

    def put_signal(self):
        """The data is copied as soon as the signal shows, and that copy is checked too."""
        dst, src, expected = self.prepare_put()
        self.signals += 1
        op, value = self.own.choice([("set", self.signals), ("add", 1)])
        self.world.put_signal(dst, src, self.flags[:1], value, self.right, op)
        self.world.wait_until(self.flags[:1], ">=", self.signals)
        seen, expected_seen = self.result(1, dst.size)
        seen[...], expected_seen[...] = dst, expected

    def atomics(self):
        """One word that only this rank changes, and one from which all ranks draw tickets."""
        world, word, value = self.world, self.flags[1:2], self.own.randrange(-1 << 40, 1 << 40)
        match self.own.randrange(4):
            case 0:
                old, new = world.fetch_add(word, value, self.right), self.word + value
            case 1:
                old, new = world.swap(word, value, self.right), value
            case 2:
                old, new = world.compare_swap(word, self.word, value, self.right), value
            case _:
                old, new = world.compare_swap(word, self.word + 1, value, self.right), self.word
        self.require(old, self.word)
        self.word = new
        self.ticket_sum += world.fetch_add(self.flags[2:], 1, 0)
        self.tickets += world.size

    def require_error(self, attempt, *, refused):
        """`attempt` must raise. With `refused`, this rank has passed the bad argument."""
        raised = None
        try:
            attempt()
        except (TypeError, shmem.MismatchError) as error:
            raised = type(error).__name__
        self.require(raised, "TypeError" if refused else "MismatchError")

    def call_wrongly(self, fault, odd, dst, src):
        world, size = self.world, self.world.size
        if fault == "counts":
            count = src.size // size
            world.alltoallv(dst, src, [count] * size, [count - odd] * size)
        elif fault == "reduction":
            world.allreduce(dst, src, "max" if odd else "sum")
        elif fault == "root":
            world.broadcast(dst, int(odd))
        elif fault == "length":
            world.allreduce(*(array[: src.size // size - odd] for array in (dst, src)))
        elif fault == "gathering":
            count = src.size // size - odd
            world.allgather(dst[: size * count], src[:count])
        elif not odd:
            world.alltoall(dst, src)
        elif fault == "argument":
            world.alltoall(None, src)
        elif fault == "size":
            world.alltoall(dst[size:], src[size:])
        elif fault == "dtype":
            world.alltoall(dst.view("f4"), src.view("f4"))
        else:
            world.sync()

    def mismatch(self):
        """Ranks that raise in the same call go on at once. With calls queued behind it, they resume with a barrier.

        A verdict over MPI that fails must leave the destination as it was, whatever data has ridden with it.
        """
        world, size = self.world, self.world.size
        _, count, at = self.draw()
        count, odd = max(count, 2), self.common.randrange(size) == world.rank
        hot, src = self.hot[self.where()][: size * count], self.source(at, size * count)
        dst = self.result(size, count)[0] if world._state.verdicts else hot
        faults = ["argument", "size", "dtype", "operation", "counts", "reduction", "root", "length", "gathering"]
        fault, further = self.common.choice(faults if size > 1 else faults[:1]), self.common.choice([0, 0, 1, 3])

        def attempt():
            self.call_wrongly(fault, odd, dst, src)
            for _ in range(further):
                self.dawdle(0.3)
                world.alltoall(hot, src)
            self.device.synchronize()

        self.require_error(attempt, refused=odd and fault == "argument")
        if further:
            world.barrier()
        world.alltoall(*self.prepare_alltoall(self.everyone, count, at))

    def riding_mismatch(self):
        """Where the sizes differ, the data of some ranks may ride and that of others not."""
        self.forced = self.riders
        self.mismatch()
        self.forced = None

    def queued_mismatch(self):
        """Requests behind one that fails, whose messages may still be under way when their turn comes."""
        world, halos = self.world, self.common.choices(self.halos, k=3)
        odd, count = self.common.randrange(world.size) == world.rank, self.common.choice(self.riders)
        arrays = [self.xp.full((2, *halo.shape), POISON, "i4") for halo in halos]
        pending = [halos[0].iupdate(arrays[0] if odd else arrays[0][0])]
        pending += [halo.iupdate(array[0]) for halo, array in zip(halos[1:], arrays[1:], strict=True)]
        pending.append(world.iallreduce(self.hot[LOCAL][:count], self.source(0, count)))
        errors = 0
        for wait in *(request.wait for request in pending), self.device.synchronize:
            self.dawdle(0.3)
            try:
                wait()
            except shmem.MismatchError:
                errors += 1
        self.require(errors > 0, world.size > 1)
        world.barrier()
        self.halo()

    def halo_mismatch(self):
        """Ranks far from the fault raise in a later call, and a barrier in the handler brings all into step again."""
        world, halo = self.world, self.common.choice(self.halos)
        odd = self.common.randrange(world.size) == world.rank
        fault = self.common.choice(["argument", "batch", "operation"] if world.size > 1 else ["argument"])
        count, further = self.common.choice([1, *self.riders]), self.common.randrange(3)
        array = self.xp.zeros((2, *halo.shape), "i4")

        def attempt():
            if odd and fault == "operation":
                world.allreduce(self.hot[LOCAL][:count], self.source(0, count))
            else:
                halo.update(array[0] if not odd else None if fault == "argument" else array)
            for _ in range(further):
                self.dawdle(0.3)
                halo.update(array[0])
            world.barrier()

        self.require_error(attempt, refused=odd and fault == "argument")
        world.barrier()
        self.halo()

    def halo_caught(self):
        """With a `try` around each call, ranks may be lost. Still no call gets the ghosts of another."""
        party, halo = self.parties[0], self.ring
        team, errors = party.team, 0
        odd = self.common.randrange(team.size) == team.rank
        for value in range(self.common.randint(1, 4)):
            array = self.xp.full(halo.shape, POISON, "i4")
            array[halo.interior] = value
            self.dawdle(0.3)
            try:
                halo.update(None if odd and value == 0 else array)
                self.require(self.device.to_host(array), np.full(halo.shape, value))
            except (TypeError, shmem.MismatchError):
                errors += 1
        try:
            team.barrier()
        except shmem.MismatchError:  # this rank had not heard of the error, or others have raised here
            errors += 1
            team.barrier()
        self.require(errors > 0, True)
        team.alltoall(*self.prepare_alltoall(party, *self.draw()[1:]))

    def allocation(self):
        """Each rank drops arrays when it likes, and what it still holds must keep its values."""
        world, (_, count, at) = self.world, self.draw()
        array = world.empty(world.size * count, "i4")
        world.alltoall(array, self.source(at, array.size))
        if self.common.random() < 0.3:
            world.free(array)
        self.kept.append((array, count, at))
        dst, expected = self.log.take(LOCAL, self.hot[LOCAL].size, self.hot[LOCAL].size, self.label)
        if len(self.kept) > self.own.randrange(8):
            array, count, at = self.kept.pop(self.own.randrange(len(self.kept)))
            dst[: array.size] = array
            self.expect_blocks(expected[: array.size], self.everyone, count, at)

    def split(self):
        world, colors = self.world, self.common.randint(1, 3)
        color, order = world.rank % colors, self.common.choice([1, -1])
        with world.split(color, order * world.rank) as team:
            party = Party(team, self.rows[color::colors][::order])
            team.alltoall(*self.prepare_alltoall(party, *self.draw()[1:]))

    def large(self):
        self.forced = self.largest
        steps = [self.alltoall, self.in_place, self.alltoallv, self.broadcast, self.allreduce, self.reduce_scatter]
        self.common.choice(steps)()
        self.forced = None

    # The run

    def check(self):
        if self.has_put:
            self.world.barrier()
            self.has_put = False
        self.log.check()

    def schedule(self):
        names = [name for name in MIX if name not in self.unsupported]
        yield from self.common.sample(OPENING * names, OPENING * len(names))
        while True:
            yield from self.common.choices(names, [MIX[name] for name in names], k=BATCH)

    def run(self, operations, seconds=None):
        """Returns how many steps of each kind were checked. A step is one operation or a few."""
        deadline = time.monotonic() + (seconds or 0)
        for step, name in enumerate(itertools.islice(self.schedule(), operations), 1):
            self.label = step, name
            self.dawdle(0.004)
            getattr(self, name)()
            self.counts[name] += 1
            if step % BATCH == 0 or self.log.used > self.full:
                self.check()
                if seconds and step >= OPENING * len(MIX) and self.total(time.monotonic() > deadline):
                    break
        self.check()
        self.require(self.total(self.ticket_sum), self.tickets * (self.tickets - 1) // 2)
        return self.counts

    def close(self):
        for party in self.parties:
            party.team.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, help="stop after about this long")
    parser.add_argument("--timeout", type=float, default=60, help="seconds after which a wait is taken to hang")
    parser.add_argument("--radix", type=int, help="the most ranks that meet in a verdict's round, in place of shmem's")
    options = parser.parse_args()
    if options.radix:
        rounds.RADIX = rounds.NODE_RADIX = options.radix
    program.CAPACITY = RIDING_BYTES
    with shmem.init(timeout=options.timeout) as world:
        stress = Stress(world, options.seed)
        start = time.monotonic()
        counts = stress.run(options.operations, options.seconds)
        if world.rank == 0:
            routes = ", ".join(sorted({world.route(rank) for rank in range(world.size)}))
            print(f"{world.size} ranks on {world.device.name} ({world.device.backend}; {routes}), seed {options.seed}")
            for name in MIX:
                print(f"  {name:<16}{'unsupported' if name in stress.unsupported else counts[name]:>12}")
            print(f"{counts.total()} operations checked in {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    main()
