"""The collectives suite: each collective on float32, beside the MPI call that it replaces."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import alltoall, data, plain_mpi
from shmem.bench.report import Row, bytes_text
from shmem.bench.run import Entry, Run
from shmem.bench.timing import Contender

SIZES = alltoall.HOST_SIZES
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


def _integers(run: Run, shape: tuple[int, ...], *origin: int) -> Array:
    """Whole numbers as float32, so that a sum is exact in any order."""
    return run.xp.rint(data.noise(run.xp, shape, np.float32, *origin) * 4096)


def _plain_case(run: Run, method: str, mpi_name: str, values: Array, expected: Array) -> Case:
    """A collective whose only arguments are its two arrays."""

    def ours(team: shmem.Team, dst: Array, src: Array) -> Callable[[], object]:
        return functools.partial(getattr(team, method), dst, src)

    return Case(values, expected, ours, mpi_name, plain_mpi.on_floats(getattr(run.comm, mpi_name)))


def _alltoall(run: Run, count: int) -> Case:
    return _plain_case(run, "alltoall", "Alltoall", *alltoall.blocks(run, 4 * count))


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
    "alltoall": _alltoall,
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "alltoallv": _alltoallv,
}


def measure(run: Run, suite: str, label: str, operation: str, nbytes: int) -> Iterator[Row]:
    """`nbytes` is the whole array of an allreduce or a broadcast, and otherwise the block for one peer."""
    case = _CASES[operation](run, nbytes // 4)
    values, expected = case.values, case.expected

    def ours(team: shmem.Team) -> Contender:
        if operation == "broadcast":
            both = team.empty(nbytes // 4, np.float32)
            dst, src = both[: expected.size], both[: values.size]
        else:
            dst, src = (team.empty(a.shape, np.float32, ragged=operation == "alltoallv") for a in (expected, values))
        src[...] = values
        return run.writes(case.ours(team, dst, src), dst, expected, device=team.device)

    def plain() -> Contender:
        dst = run.xp.empty_like(expected)
        return run.writes(case.ours(run.world, dst, values), dst, expected)

    entries = [
        *run.on_each_route(ours),
        Entry("shmem, plain arrays", plain, "plain"),
        *plain_mpi.entries(run, case.mpi_name, case.bind, values, expected),
    ]
    if operation == "broadcast":  # ours must hear from every rank, as an allreduce does
        summed = _allreduce(run, nbytes // 4)
        entries.append(plain_mpi.entries(run, summed.mpi_name, summed.bind, summed.values, summed.expected)[0])
    return run.measure(suite, label, run.comm.bcast(values.nbytes, _ROOT), entries)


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
            for row in measure(run, "collectives", f"{operation}, {bytes_text(nbytes)}", operation, nbytes):
                run.report.add(row)
