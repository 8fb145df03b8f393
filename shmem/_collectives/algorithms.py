"""Broadcast, allgather and the reductions as rounds of schedules.

Within a node, and in small teams, a rank talks to all its peers at once. Beyond that it sends a number of messages
that grows with the logarithm of the team. Every slice of a reduction is either folded by one rank alone, or by all
in the same order, so all ranks get the same bits. A sum of bfloat16 that takes several folds travels as float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from shmem._engine.program import Program
from shmem._engine.state import TeamState
from shmem._protocol.schedule import ANY_MPI_ROUTE, Box, Reduction, Schedule
from shmem._routes.base import Span

FEW_RANKS = 8  # up to here, one round with every peer beats several rounds
FEW_LEADERS = 4  # up to here, a tree of whole arrays beats a scatter and a ring
SCATTERED_BROADCAST = 1 << 20  # bytes from which the root's one link is the bottleneck
WHOLE_FOLD = 256 << 10  # bytes from all ranks, up to which each folds the whole array rather than a slice
HOST_WHOLE_FOLD = 16 << 10  # the same where a further handshake costs less
KERNEL_SOURCES = 16  # that one launch folds, as in native/unified.hip

Bounds = Sequence[int]
"""Slice i runs from byte `bounds[i]` to `bounds[i + 1]`."""


def _cut(start: int, stop: int, parts: int, itemsize: int = 1) -> Bounds:
    """Whole 256-byte blocks where the dtype allows. The last slices may be empty."""
    grain = math.lcm(itemsize or 1, 256)
    step = -(-(stop - start) // (parts * grain)) * grain
    return [min(start + i * step, stop) for i in range(parts + 1)]


def _box(peer: int, span: Span, start: int, stop: int) -> Box:
    return Box(peer, stop - start, span.shape, span.start + start)


def _is_one_round(state: TeamState) -> bool:
    return not state.distant or state.size <= FEW_RANKS


def _spread(program: Program, ranks: Sequence[int], array: Span, bounds: Bounds, has_all: int | None = None) -> None:
    """The i-th of `ranks` sends slice i to the same place on the others. There may be fewer slices than ranks."""
    rank = program.state.rank
    slices = dict(zip(ranks, pairwise(bounds), strict=False))
    sends = [_box(peer, array, *slices[rank]) for peer in ranks if rank in slices and peer not in (rank, has_all)]
    receives = [_box(peer, array, *part) for peer, part in slices.items() if rank not in (peer, has_all)]
    program.exchange(Schedule(sends, receives), array, array)


# Rings: any number of ranks, the fewest rounds, and no byte sent twice.


class _Halving(NamedTuple):
    """A round of a reduce-scatter, and in reverse one of an allgather. Ranks and slices count around the ring."""

    receiver: int
    sender: int
    first_sent: int
    first_kept: int
    slices: int
    """How many are sent, and how many received."""
    idle: int
    """1 if the slice after the received ones is kept too."""


def _halvings(index: int, size: int) -> Iterator[_Halving]:
    """The circulant pattern, or for a power of two pairs of ranks, whose slices never wrap around."""
    held = size
    while held > 1:
        skip = -(-held // 2)
        if size.bit_count() == 1:
            yield _Halving(index ^ skip, index ^ skip, (index ^ skip) & -skip, index & -skip, skip, 0)
        else:
            yield _Halving((index + skip) % size, (index - skip) % size, index + skip, index, held - skip, held % 2)
        held = skip


def _run_of(bounds: Bounds, first: int, count: int) -> list[tuple[int, int]]:
    """The bytes of `count` slices from `first` on, around the ring."""
    size = len(bounds) - 1
    first %= size
    runs = [(bounds[first], bounds[min(first + count, size)]), (bounds[0], bounds[max(first + count - size, 0)])]
    return [(start, stop) for start, stop in runs if start < stop]


def _ring_allgather(
    program: Program, ranks: Sequence[int], array: Span, bounds: Bounds, has_all: int | None = None
) -> None:
    rank, index = program.state.rank, ranks.index(program.state.rank)
    for step in reversed(list(_halvings(index, len(ranks)))):
        receiver, sender = ranks[step.sender], ranks[step.receiver]
        given, taken = (_run_of(bounds, first, step.slices) for first in (step.first_kept, step.first_sent))
        sends = [_box(receiver, array, *run) for run in given if receiver != has_all]
        receives = [_box(sender, array, *run) for run in taken if rank != has_all]
        program.exchange(Schedule(sends, receives, via=ANY_MPI_ROUTE), array, array)


def _ring_reduce(
    program: Program, reduction: Reduction, ranks: Sequence[int], out: Span, source: Span, bounds: Bounds
) -> None:
    """Leaves the i-th rank with slice i of the result in `out`, whose other slices are scratch."""
    steps = list(_halvings(ranks.index(program.state.rank), len(ranks)))
    kept = [_run_of(bounds, step.first_kept, step.slices) for step in steps]
    incoming = program.temporary(max((sum(stop - start for start, stop in runs) for runs in kept), default=0))
    for step, runs in zip(steps, kept, strict=True):
        sends = [_box(ranks[step.receiver], source, *run) for run in _run_of(bounds, step.first_sent, step.slices)]
        rooms = [incoming.after(at) for at in accumulate((stop - start for start, stop in runs[:-1]), initial=0)]
        folds = [(room, start, stop - start) for room, (start, stop) in zip(rooms, runs, strict=False)]
        receives = [_box(ranks[step.sender], room, 0, nbytes) for room, _, nbytes in folds]
        program.exchange(Schedule(sends, receives, via=ANY_MPI_ROUTE), incoming, source)
        for room, start, nbytes in folds:
            program.fold(reduction, out.after(start), [source.after(start), room], nbytes)
        for start, stop in _run_of(bounds, step.first_kept + step.slices, step.idle):
            program.copy(out.after(start), source.after(start), stop - start)
        source = out


# The collectives


def broadcast(program: Program, array: Span, nbytes: int, root: int) -> None:
    """Between the nodes' leaders, and then within each node."""
    state = program.state
    leader = root if root in state.direct else state.direct[0]
    program.vote()
    last_send: Sequence[Box] = ()
    if state.distant and state.rank == leader:
        leaders = [root, *(clique[0] for clique in state.cliques() if root not in clique)]
        last_send = _broadcast_tree(program, leaders, array, nbytes)
    ranks = state.direct
    scatters = len(ranks) > 2 and nbytes >= SCATTERED_BROADCAST
    bounds = _cut(0, nbytes, len(ranks))
    parts = {peer: (bounds[i], bounds[i + 1]) if scatters else (0, nbytes) for i, peer in enumerate(ranks)}
    if state.rank == leader:
        schedule = Schedule([*last_send, *(_box(peer, array, *part) for peer, part in parts.items() if peer != leader)])
    else:
        schedule = Schedule([], [_box(leader, array, *parts[state.rank])])
    program.exchange(schedule, array, array)
    if scatters:
        _spread(program, ranks, array, bounds, has_all=leader)


def _broadcast_tree(program: Program, ranks: Sequence[int], array: Span, nbytes: int) -> Sequence[Box]:
    """From the first of `ranks`. A large array is scattered down the tree, and then gathered around the ring.

    A send that ends this rank's part is returned instead, to travel beside the copies within its node.
    """
    index, low, high = ranks.index(program.state.rank), 0, len(ranks)
    scatters = len(ranks) > FEW_LEADERS and nbytes >= SCATTERED_BROADCAST
    bounds = _cut(0, nbytes, len(ranks))
    while high - low > 1:
        middle = (low + high + 1) // 2
        part = (bounds[middle], bounds[high]) if scatters else (0, nbytes)
        if index in (low, middle):
            box = [_box(ranks[low + middle - index], array, *part)]
            if index == low and middle == low + 1 and not scatters:
                return box
            sends, receives = (box, []) if index == low else ([], box)
            program.exchange(Schedule(sends, receives, via=ANY_MPI_ROUTE), array, array)
        low, high = (low, middle) if index < middle else (middle, high)
    if scatters:
        _ring_allgather(program, ranks, array, bounds, has_all=ranks[0])
    return ()


def allgather(program: Program, dst: Span, src: Span, block: int) -> None:
    """In place, `src` is this rank's block of `dst`."""
    state = program.state
    ranks, bounds = range(state.size), [block * i for i in range(state.size + 1)]
    if not _is_one_round(state):
        program.vote()
        program.copy(dst.after(bounds[state.rank]), src, block)
        _ring_allgather(program, ranks, dst, bounds)
    elif src.array == dst.array:
        _spread(program, ranks, dst, bounds)
    else:
        receives = [_box(peer, dst, bounds[peer], bounds[peer + 1]) for peer in ranks]
        program.exchange(Schedule([_box(peer, src, 0, block) for peer in ranks], receives), dst, src)


def _fold_slices(
    program: Program, reduction: Reduction, ranks: Sequence[int], out: Span, src: Span, parts: Sequence[tuple[int, int]]
) -> None:
    """The i-th of `ranks`, if there are that many parts, folds everyone's bytes `parts[i]` into `out`."""
    state, wanted = program.state, dict(zip(ranks, parts, strict=False))
    start, stop = wanted.get(state.rank, (0, 0))
    sends, nbytes = [_box(peer, src, *part) for peer, part in wanted.items()], stop - start
    if len(ranks) == 1 or (ranks == state.direct and _can_fold(state, reduction)):
        receives = [_box(peer, out, 0, nbytes) for peer in ranks]
        if len(ranks) == 1 and out == src.after(start):
            sends = receives = []
        program.exchange(Schedule(sends, receives, reduction=reduction if len(ranks) > 1 else None), out, src)
        return
    others = [peer for peer in ranks if peer != state.rank]
    incoming = program.temporary(nbytes * len(others))
    rooms = [incoming.after(i * nbytes) for i in range(len(others))]
    receives = [_box(peer, room, 0, nbytes) for peer, room in zip(others, rooms, strict=True)]
    program.exchange(Schedule([box for box in sends if box.peer != state.rank], receives), incoming, src)
    program.fold(reduction, incoming if state.kernel else out, [src.after(start), *rooms], nbytes)
    if state.kernel:  # the fold is queued whatever the verdict, but an exchange is skipped after a mismatch
        copy = Schedule([_box(state.rank, incoming, 0, nbytes)], [_box(state.rank, out, 0, nbytes)])
        program.exchange(copy, out, incoming)


def _can_fold(state: TeamState, reduction: Reduction) -> bool:
    return state.near is not None and state.near.can_fold(reduction)


def _slices_take_one_fold(state: TeamState, reduction: Reduction) -> bool:
    """Whether `_fold_slices` over the whole team keeps no partial result in memory."""
    return not state.backend.cupy or state.size <= KERNEL_SOURCES or _can_fold(state, reduction)


def reduce_scatter(program: Program, reduction: Reduction, dst: Span, src: Span, block: int) -> None:
    """Both arrays are contiguous."""
    state = program.state
    ranks, bounds = list(range(state.size)), [block * i for i in range(state.size + 1)]
    if reduction.rounds_once and not (_is_one_round(state) and _slices_take_one_fold(state, reduction)):
        wide, total = program.temporary(2 * bounds[-1]), program.temporary(2 * block)
        program.widen(wide, src, bounds[-1])
        reduce_scatter(program, reduction.in_float32(), total, wide, 2 * block)
        program.narrow(dst, total, block)
    elif _is_one_round(state):
        _fold_slices(program, reduction, ranks, dst, src, list(pairwise(bounds)))
    else:
        partial = program.temporary(bounds[-1])
        program.vote()
        _ring_reduce(program, reduction, ranks, partial, src, bounds)
        program.copy(dst, partial.after(bounds[state.rank]), block)


def allreduce(program: Program, reduction: Reduction, dst: Span, src: Span, nbytes: int) -> None:
    """Both arrays are contiguous. Each node folds its slices, their leaders reduce them, and the nodes spread them."""
    state, itemsize, ranks = program.state, reduction.dtype.itemsize, program.state.direct
    if reduction.rounds_once and state.size > 2 and (state.distant or not _slices_take_one_fold(state, reduction)):
        wide = program.temporary(2 * nbytes)
        program.widen(wide, src, nbytes)
        allreduce(program, reduction.in_float32(), wide, wide, 2 * nbytes)
        program.narrow(dst, wide, nbytes)
        return
    total = nbytes * state.size
    is_small = (state.size <= 2 or total <= WHOLE_FOLD) if state.backend.cupy else total <= HOST_WHOLE_FOLD
    if state.size == 1 or (not state.distant and is_small and _can_fold(state, reduction)):
        _fold_slices(program, reduction, ranks, dst, src, [(0, nbytes)] * state.size)
        return
    cliques, place = state.cliques(), ranks.index(state.rank)
    slices = min(map(len, cliques))  # each slice has a leader on every node, so that all their links are used
    bounds = _cut(0, nbytes, slices, itemsize)
    program.vote()
    if len(ranks) > 1:
        out = dst.after(bounds[min(place, slices)])
        _fold_slices(program, reduction, ranks, out, src, list(pairwise(bounds)))
    if state.distant and place < slices:
        leaders = [clique[place] for clique in cliques]
        pieces = _cut(bounds[place], bounds[place + 1], len(leaders), itemsize)
        _ring_reduce(program, reduction, leaders, dst, dst if len(ranks) > 1 else src, pieces)
        _ring_allgather(program, leaders, dst, pieces)
    if len(ranks) > 1:
        _spread(program, ranks, dst, bounds)
