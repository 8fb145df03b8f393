"""Small collectives on teams that MPI joins. Their data rides in the messages of the verdict, and takes no others.

It travels through host memory: one copy each way costs a GPU less than a few messages from device memory. The host
folds it, since MPI promises neither that all ranks get the same bits, nor NumPy's NaNs.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shmem import _host
from shmem._engine.program import Program
from shmem._engine.state import TeamState
from shmem._protocol.rounds import RADIX, Rounds, partner
from shmem._protocol.schedule import Reduction
from shmem._protocol.verdict import CAPACITY
from shmem._routes.base import Span

Reducing = Callable[[Program, Reduction, Span, Span, int], None]
"""Adds the steps of a reduction, for a destination, a source, and the bytes of the destination."""


def suits(state: TeamState, nbytes: int) -> bool:
    """Whether an array of that size fits the messages. The same on all ranks."""
    return state.verdicts is not None and 0 < nbytes <= CAPACITY


def suits_blocks(state: TeamState, block: int, on_host: int = CAPACITY // 4) -> bool:
    """The same for a block from each rank. Beyond messages of `on_host` bytes, the host's copies cost too much."""
    most = CAPACITY if state.backend.cupy else on_host
    if state.verdicts is None or not 0 < block * state.size <= most * RADIX:  # first, since counting may take long
        return False
    return block * state.verdicts.rounds.heaviest <= most


def widens(state: TeamState, reduction: Reduction) -> bool:
    """Whether bfloat16 would ride as float32, in twice the bytes, because each round folds the one before."""
    return reduction.rounds_once and state.verdicts is not None and not state.verdicts.rounds.is_single


def riding_bytes(state: TeamState, reduction: Reduction, nbytes: int) -> int:
    """What so many bytes of a reduction's operand take in the messages."""
    return 2 * nbytes if widens(state, reduction) else nbytes


def _in_float32(
    method: Reducing, program: Program, reduction: Reduction, dst: Span, src: Span, nbytes: int, src_bytes: int
) -> None:
    given, wide, total = (program.staging(size) for size in (src_bytes, 2 * src_bytes, 2 * nbytes))
    _load(program, given, src, src_bytes)
    program.widen(wide, given, src_bytes)
    method(program, reduction.in_float32(), total, wide, 2 * nbytes)
    program.narrow(given, total, nbytes)
    program.copy(dst, given, nbytes)


def _rounds(program: Program) -> Rounds:
    assert program.state.verdicts is not None
    return program.state.verdicts.rounds


def _load(program: Program, room: Span, src: Span, nbytes: int) -> None:
    """Waits for the stream even with nothing to load, since an earlier call's last copy may still read the room."""
    program.copy(room, src, nbytes)
    program.await_stream()


def _room_for(program: Program, dst: Span, nbytes: int) -> Span:
    """Where the host is to write a result: the destination itself, if it can."""
    return dst if dst.shape.contiguous and not program.state.backend.cupy else program.staging(nbytes)


def broadcast(program: Program, array: Span, nbytes: int, root: int) -> None:
    rounds, room, is_root = _rounds(program), program.staging(nbytes), program.state.rank == root
    origin = int(np.flatnonzero(rounds.line == root)[0])
    _load(program, room, array, nbytes if is_root else 0)
    for each in rounds.each:
        parts = program.round(dict.fromkeys(each.tells if origin in each.own else (), (room, nbytes)), room)
        for part, data in zip(each.parts, parts, strict=True):
            program.copy(room, data, nbytes if origin in part else 0)
    program.copy(array, room, 0 if is_root else nbytes)


def allreduce(program: Program, reduction: Reduction, dst: Span, src: Span, nbytes: int) -> None:
    if widens(program.state, reduction):
        _in_float32(allreduce, program, reduction, dst, src, nbytes, nbytes)
        return
    rounds, total = _rounds(program), program.staging(nbytes)
    _load(program, total, src, nbytes)
    for each in rounds.each:
        parts = program.round(dict.fromkeys(each.tells, (total, nbytes)), total)
        total = _room_for(program, dst, nbytes) if each is rounds.each[-1] else program.staging(nbytes)
        program.fold(reduction, total, parts, nbytes)
    program.copy(dst, total, nbytes)


def allgather(program: Program, dst: Span, src: Span, block: int) -> None:
    """The header of a message lies over blocks that have yet to arrive."""
    rounds, room = _rounds(program), program.staging(block * program.state.size)
    _load(program, room.after(rounds.position * block), src, block)
    for each in rounds.each:
        own = room.after(each.own.start * block)
        parts = program.round(dict.fromkeys(each.tells, (own, len(each.own) * block)), own)
        for part, data in zip(each.parts, parts, strict=True):
            program.copy(room.after(part.start * block), data, len(part) * block)
    _store_by_rank(program, dst, room, block)


def alltoall(program: Program, dst: Span, src: Span, block: int) -> None:
    _store_by_rank(program, dst, _deliver(program, None, src, block), block)


def reduce_scatter(program: Program, reduction: Reduction, dst: Span, src: Span, block: int) -> None:
    if widens(program.state, reduction):
        _in_float32(reduce_scatter, program, reduction, dst, src, block, block * program.state.size)
    else:
        program.copy(dst, _deliver(program, reduction, src, block), block)


def _store_by_rank(program: Program, dst: Span, blocks: Span, block: int) -> None:
    """For blocks in the order of the line."""
    line = _rounds(program).line
    if (np.diff(line) != 1).any():
        room = _room_for(program, dst, len(line) * block)
        program.copy_all([(room.after(r * block), blocks.after(i * block), block) for i, r in enumerate(line.tolist())])
        blocks = room
    program.copy(dst, blocks, len(line) * block)


def _deliver(program: Program, reduction: Reduction | None, src: Span, block: int) -> Span:
    """Takes block i of every rank to rank i, and returns where this rank's have arrived, or their fold.

    After each round, one rank of a group holds a row for each destination: the group's blocks for it, or their fold.
    """
    rounds, size = _rounds(program), program.state.size
    holders = [np.arange(size)]  # after each round, by the position of the destination
    for each in rounds.each[:0:-1]:
        holders.insert(0, partner(each.own, holders[0]))
    rows = np.lexsort(holders[::-1])  # so that those which travel together always lie together
    if program.state.backend.cupy:
        _load(program, (loaded := program.staging(size * block)), src, size * block)
        src = loaded

    runs, width = _runs(rounds.line[holders[0][rows]]), block
    parcels = {rank: program.staging(len(run) * block) for rank, run in runs.items()}
    places = [parcels[rank].after(i * block) for rank, run in runs.items() for i in range(len(run))]
    sources = [src.after(rank * block) for rank in rounds.line[rows].tolist()]
    program.copy_all([(place, source, block) for place, source in zip(places, sources, strict=True)])

    for each, following in zip(rounds.each, [*holders[1:], holders[-1]], strict=True):
        me = program.state.rank
        parts = program.round({rank: (parcels[rank], len(runs[rank]) * width) for rank in each.tells}, parcels[me])
        rows = rows[runs[me].start : runs[me].stop]
        runs, width = _runs(rounds.line[following[rows]]), block if reduction else block * sum(map(len, each.parts))
        parcels = {rank: program.staging(len(run) * width) for rank, run in runs.items()}
        for rank, run in runs.items():
            if reduction:
                folded = [data.after(run.start * block) for data in parts]
                program.fold(reduction, parcels[rank], folded, len(run) * block)
                continue
            for part, data in zip(each.parts, parts, strict=True):
                nbytes, column = len(part) * block, (part.start - each.parts[0].start) * block
                columns = parcels[rank]._replace(shape=_host.Shape([len(run)], [width], nbytes, column))
                program.copy(columns, data.after(run.start * nbytes), len(run) * nbytes)
    return parcels[program.state.rank]


def _runs(ranks: NDArray[np.intp]) -> dict[int, range]:
    """The indices at which each rank stands. Equal ones stand together."""
    starts = np.flatnonzero(np.diff(ranks, prepend=-1)).tolist()
    return {
        int(ranks[start]): range(start, stop) for start, stop in zip(starts, [*starts[1:], len(ranks)], strict=True)
    }
