"""The collectives suite: each collective on float32, beside the MPI call that it replaces."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import data, plain_mpi
from shmem.bench.report import bytes_text
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender

SIZES = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20)
_ROOT = 0
_LATE_SECONDS = 0.005


class Case(NamedTuple):
    """One collective at one size."""

    values: Array
    expected: Array
    ours: Callable[[shmem.Team, Array, Array], Callable[[], object]]
    """Makes our call ready, given the team, the destination and the source."""
    mpi_name: str
    bind: plain_mpi.Bind

    def symmetric(self, team: shmem.Team) -> tuple[Array, Array]:
        """Allocate a destination, and a source that holds the values."""
        if self.mpi_name == "Bcast":
            both = team.empty(self.expected.size + self.values.size, np.float32)
            dst, src = both[: self.expected.size], both[: self.values.size]
        else:
            ragged = self.mpi_name == "Alltoallv"
            dst, src = (team.empty(a.shape, np.float32, ragged=ragged) for a in (self.expected, self.values))
        src[...] = self.values
        return dst, src


def _integers(run: Run, shape: tuple[int, ...], *origin: int) -> Array:
    """Whole numbers as float32, so that a sum is exact in any order."""
    return run.xp.rint(data.noise(run.xp, shape, np.float32, *origin) * 4096)


def _plain_case(run: Run, method: str, mpi_name: str, values: Array, expected: Array) -> Case:
    """A collective whose only arguments are its two arrays."""

    def ours(team: shmem.Team, dst: Array, src: Array) -> Callable[[], object]:
        return functools.partial(getattr(team, method), dst, src)

    def bind(send: Any, receive: Any) -> Callable[[], object]:
        return functools.partial(getattr(run.comm, mpi_name), [send, system.MPI.FLOAT], [receive, system.MPI.FLOAT])

    return Case(values, expected, ours, mpi_name, bind)


def alltoall(run: Run, count: int) -> Case:
    """Both arrays have a row of `count` for each peer."""
    values, expected = (run.xp.empty((run.size, count), np.float32) for _ in range(2))
    for peer in range(run.size):
        values[peer] = data.noise(run.xp, (count,), np.float32, run.rank, peer)
        expected[peer] = data.noise(run.xp, (count,), np.float32, peer, run.rank)
    return _plain_case(run, "alltoall", "Alltoall", values, expected)


def _allreduce(run: Run, count: int) -> Case:
    expected = sum(_integers(run, (count,), rank) for rank in range(run.size))
    return _plain_case(run, "allreduce", "Allreduce", _integers(run, (count,), run.rank), expected)


def _allgather(run: Run, count: int) -> Case:
    expected = run.xp.empty((run.size, count), np.float32)
    for rank in range(run.size):
        expected[rank] = data.noise(run.xp, (count,), np.float32, rank)
    return _plain_case(run, "allgather", "Allgather", expected[run.rank].copy(), expected)


def _reduce_scatter(run: Run, count: int) -> Case:
    values = run.xp.empty((run.size, count), np.float32)
    for peer in range(run.size):
        values[peer] = _integers(run, (count,), run.rank, peer)
    expected = sum(_integers(run, (count,), peer, run.rank) for peer in range(run.size))
    return _plain_case(run, "reduce_scatter", "Reduce_scatter_block", values, expected)


def _broadcast(run: Run, count: int) -> Case:
    """It has one array, which is the source on the root and the destination elsewhere. The other is empty."""
    whole, is_root = data.noise(run.xp, (count,), np.float32), run.rank == _ROOT

    def ours(team: shmem.Team, dst: Array, src: Array) -> Callable[[], object]:
        return functools.partial(team.broadcast, src if is_root else dst, _ROOT)

    def bind(send: Any, receive: Any) -> Callable[[], object]:
        return functools.partial(run.comm.Bcast, [send if is_root else receive, system.MPI.FLOAT], _ROOT)

    return Case(whole if is_root else whole[:0], whole[:0] if is_root else whole, ours, "Bcast", bind)


def _alltoallv(run: Run, count: int) -> Case:
    """Blocks of up to `count` elements, whose counts both sides know."""

    def packed(pairs: list[tuple[int, int]]) -> tuple[Array, list[int], list[int]]:
        counts = [max(count - (sender + 2 * receiver) % 3 * max(count // 8, 1), 1) for sender, receiver in pairs]
        offsets = [sum(counts[:peer]) for peer in range(run.size)]
        array = run.xp.empty(sum(counts), np.float32)
        for pair, n, offset in zip(pairs, counts, offsets, strict=True):
            array[offset : offset + n] = data.noise(run.xp, (n,), np.float32, *pair)
        return array, counts, offsets

    values, send_counts, send_offsets = packed([(run.rank, peer) for peer in range(run.size)])
    expected, recv_counts, recv_offsets = packed([(peer, run.rank) for peer in range(run.size)])

    def ours(team: shmem.Team, dst: Array, src: Array) -> Callable[[], object]:
        return functools.partial(team.alltoallv, dst, src, send_counts, recv_counts)

    def bind(send: Any, receive: Any) -> Callable[[], object]:
        kind = system.MPI.FLOAT
        out, back = [send, send_counts, send_offsets, kind], [receive, recv_counts, recv_offsets, kind]
        return functools.partial(run.comm.Alltoallv, out, back)

    return Case(values, expected, ours, "Alltoallv", bind)


_CASES = {
    "alltoall": alltoall,
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "alltoallv": _alltoallv,
}


def entries(run: Run, case: Case) -> list[Entry]:
    """List shmem's contenders, with the default route first, and MPI's."""

    def ours(team: shmem.Team) -> Contender:
        dst, src = case.symmetric(team)
        return run.writes(case.ours(team, dst, src), dst, case.expected, device=team.device)

    def plain() -> Contender:
        dst = run.xp.empty_like(case.expected)
        return run.writes(case.ours(run.world, dst, case.values), dst, case.expected)

    return [*run.on_each_route(ours), Entry("shmem, plain arrays", plain, "plain"), *_mpi_entries(run, case)]


def _mpi_entries(run: Run, case: Case) -> list[Entry]:
    """List MPI's call on the arrays themselves, and on a GPU through pinned memory too."""

    def make(way: Callable[[Run, plain_mpi.Bind, Array, Array], Callable[[], object]]) -> Contender:
        dst, src = data.aligned_copy(case.expected), data.aligned_copy(case.values)
        return run.writes(way(run, case.bind, dst, src), dst, case.expected, keeps=src)

    pinned = Entry(f"copy out, {case.mpi_name}, copy in", lambda: make(plain_mpi.through_pinned), "pinned")
    bare = Entry(f"MPI {case.mpi_name}", lambda: make(plain_mpi.on_arrays), "mpi", yardstick=case.mpi_name)
    return [bare, pinned] if run.on_gpu else [bare]


def _compare(run: Run, operation: str, nbytes: int) -> None:
    """`nbytes` is the whole array of an allreduce or a broadcast, and otherwise the block for one peer."""
    case = _CASES[operation](run, nbytes // 4)
    listed = entries(run, case)
    if operation == "broadcast":  # ours must hear from every rank, as an allreduce does
        listed.append(_mpi_entries(run, _allreduce(run, nbytes // 4))[0])
    run.compare("collectives", f"{operation}, {bytes_text(nbytes)}", run.comm.bcast(case.values.nbytes, _ROOT), listed)


def _count_early_leavers(run: Run, barrier: Callable[[], object]) -> int:
    """The root comes late. No rank may report that it has passed the barrier before the root has entered it."""
    if run.rank != _ROOT:
        barrier()
        run.comm.send(None, _ROOT)
        return 0
    others = [rank for rank in range(run.size) if rank != _ROOT]
    deadline = time.perf_counter() + _LATE_SECONDS
    while time.perf_counter() < deadline:
        run.comm.Iprobe()  # lets MPI take in messages
        time.sleep(_LATE_SECONDS / 10)
    early = sum(run.comm.Iprobe(rank) for rank in others)
    barrier()
    for rank in others:
        run.comm.recv(source=rank)
    return early


def _barriers(run: Run) -> list[Entry]:
    def contender(barrier: Callable[[], object], device: shmem.Device | None = None) -> Contender:
        return Contender(barrier, lambda: None, functools.partial(_count_early_leavers, run, barrier), device)

    return [
        *run.on_each_route(lambda team: contender(team.barrier, team.device)),
        Entry("MPI Barrier", lambda: contender(run.comm.Barrier), "mpi", yardstick="Barrier"),
    ]


def suite(run: Run) -> None:
    if "barrier" in run.options.operations:
        run.compare("collectives", "barrier", 0, _barriers(run))
    for nbytes in run.options.sizes or SIZES:
        for operation in (name for name in _CASES if name in run.options.operations):
            _compare(run, operation, nbytes)
