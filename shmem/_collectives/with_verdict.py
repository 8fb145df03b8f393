"""Small collectives on teams that MPI joins: MPI's own, on host memory.

One copy each way through pinned memory costs a GPU less than a few messages from device memory, and MPI
promises its nonblocking collectives for host memory only.
"""

from __future__ import annotations

from collections.abc import Sequence

from shmem._engine.program import Program, Span
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Reduction
from shmem._protocol.verdict import DATA_TAG
from shmem._routes.messages import SMALL_BLOCK, SMALL_TOTAL

RADIX = 8  # parts that one rank folds


def suits(state: TeamState, block: int, blocks: int = 1) -> bool:
    """The same on all ranks."""
    return state.verdicts is not None and 0 < block <= SMALL_BLOCK and block * blocks <= SMALL_TOTAL


def _room(program: Program, span: Span, nbytes: int, *, apart: bool = False) -> Span:
    """The span itself if MPI can use that."""
    usable = not program.state.backend.cupy and span.shape.contiguous and not apart
    return span if usable else program.staging(nbytes)


def _loaded(program: Program, span: Span, nbytes: int, *, apart: bool = False) -> Span:
    """The copy runs while the verdict is under way."""
    room = _room(program, span, nbytes, apart=apart)
    program.copy(room, span, nbytes)
    return room


def broadcast(program: Program, array: Span, nbytes: int, root: int) -> None:
    sends = program.state.rank == root
    room = (_loaded if sends else _room)(program, array, nbytes)
    program.call_mpi(program.state.comm.Ibcast, [(room, nbytes), root])
    program.copy(array, room, 0 if sends else nbytes)


def allgather(program: Program, dst: Span, src: Span, block: int) -> None:
    total = block * program.state.size
    source, room = _loaded(program, src, block, apart=src.array == dst.array), _room(program, dst, total)
    program.call_mpi(program.state.comm.Iallgather, [(source, block), (room, total)])
    program.copy(dst, room, total)


def alltoall(program: Program, dst: Span, src: Span, block: int) -> None:
    total = block * program.state.size
    source, room = _loaded(program, src, total, apart=src.array == dst.array), _room(program, dst, total)
    program.call_mpi(program.state.comm.Ialltoall, [(source, total), (room, total)])
    program.copy(dst, room, total)


def reduce_scatter(program: Program, reduction: Reduction, dst: Span, src: Span, block: int) -> None:
    total = block * program.state.size
    source, parts = _loaded(program, src, total), program.staging(total)
    program.call_mpi(program.state.comm.Ialltoall, [(source, total), (parts, total)])
    _fold_into(program, reduction, dst, parts, block)


def allreduce(program: Program, reduction: Reduction, dst: Span, src: Span, nbytes: int) -> None:
    """MPI does not promise that all ranks get the same bits, nor NumPy's NaNs. So it only moves the data."""
    state = program.state
    if state.size <= RADIX:
        source, parts = _loaded(program, src, nbytes), program.staging(nbytes * state.size)
        program.call_mpi(state.comm.Iallgather, [(source, nbytes), (parts, nbytes * state.size)])
        _fold_into(program, reduction, dst, parts, nbytes)
        return
    total, parts = _loaded(program, src, nbytes, apart=True), program.staging(nbytes * (RADIX - 1))
    program.vote()
    if _reduce_to_first(program, reduction, state.direct, total, parts, nbytes):
        _reduce_to_first(program, reduction, [clique[0] for clique in state.cliques()], total, parts, nbytes)
    program.call_mpi(state.comm.Ibcast, [(total, nbytes), 0])
    program.copy(dst, total, nbytes)


def _fold_into(program: Program, reduction: Reduction, dst: Span, parts: Span, nbytes: int) -> None:
    room = _room(program, dst, nbytes)
    program.fold(reduction, room, [parts.after(rank * nbytes) for rank in range(program.state.size)], nbytes)
    program.copy(dst, room, nbytes)


def _reduce_to_first(
    program: Program, reduction: Reduction, ranks: Sequence[int], total: Span, parts: Span, nbytes: int
) -> bool:
    """Folds every rank's `total` into the first one's, along a tree. Returns whether that is this rank."""
    state = program.state
    while len(ranks) > 1:
        index = ranks.index(state.rank)
        leader, *others = ranks[index // RADIX * RADIX :][:RADIX]
        if leader != state.rank:
            program.call_mpi(state.comm.Isend, [(total, nbytes), leader, DATA_TAG])
            return False
        rooms = [parts.after(i * nbytes) for i in range(len(others))]
        receives = (((room, nbytes), peer, DATA_TAG) for room, peer in zip(rooms, others, strict=True))
        program.call_mpi(state.comm.Irecv, *receives)
        program.fold(reduction, total, [total, *rooms], nbytes if others else 0)
        ranks = ranks[::RADIX]
    return True
