"""A visit as launches of fused kernels: its slices, the slots between its phases, and whether they form a ring.

Pure arithmetic, so it needs no GPU.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shmem.fft._fused import visits
from shmem.fft._fused.graph import Graph
from shmem.fft._fused.kernel_text import Access, KernelText, Placed, Route
from shmem.fft._fused.landings import Piece, padded
from shmem.fft._fused.phases import Phase, phases_of
from shmem.fft._fused.slices import ROOM
from shmem.fft._fused.tape import Shape
from shmem.fft._fused.tiles import resident_blocks
from shmem.fft._fused.visits import Side, Visit
from shmem.fft._local.generated.lines import Target
from shmem.fft._local.generated.tiling import LINE_BYTES
from shmem.fft._planning.problem import Form
from shmem.fft._planning.views import Address, View, aligned

_EXACT_POINTS = 1 << 20  # of a block, from which a kernel is worth compiling for its sizes
_SLICE_BYTES = 1 << 20
_ROW_SLICE_BYTES = 9 << 19  # up to which a slice keeps its rows whole
_CACHED_SHARE = 0.48  # of the cache, up to which all slices stay in it, and need no ring
_RING_SHARE, _MOST_RING_SHARE = 0.48, 0.72  # at which a longer lag no longer pays, and a ring no longer does
_RING_FIELDS = 2  # beyond which a block that holds them all needs a launch shape of its own
_LEAST_LAG, _LAG_FACTOR = 2, 1.5  # in slices, and beside those that run at once
_LAUNCH_POINTS = 1 << 28  # HIP counts a launch's threads in 32 bits, and so do the kernels their lines


class Kernel(NamedTuple):
    code: KernelText
    phases: Sequence[Placed]
    shared_bytes: int


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    given: dict[str, int]
    """The words of that name, but for the ring's tickets."""
    share: float = 1.0
    """Of its visit's slices."""


def _between(first: Phase, second: Phase) -> Form:
    """The fields that one phase leaves to the next."""
    if first.outgoing:
        return first.outgoing.after
    assert second.move
    return second.move.before


@dataclass
class Launcher:
    """A visit's slots lie in `ROOM` from 0 on."""

    graph: Graph
    dtype: np.dtype[Any]
    """The plan's complex one."""
    norm: str
    target: Target
    alignment: Callable[[int], int]
    workspace_of: Callable[[int], int]
    room_bytes: int
    """What slots may take if they form no ring."""
    used_bytes: int = 0
    partials: dict[View, tuple[int, int]] = field(default_factory=dict)
    """For each total, the area in which the blocks leave theirs, counted from the last, and how many they are."""

    def launches(self, visit: Visit) -> Iterator[Launch]:
        phases = phases_of(self.graph, visit, self.norm, self.target)
        if len(phases) > 1 and self.target.takes_ring(True) and (ring := self._ring(visit, phases)):
            yield ring
            return
        placed, slices, slot_bytes = self._place(visit, phases)
        self._take_partials(placed, slices)
        fitting = min(_LAUNCH_POINTS // self._points(visit, placed[0].steps), self.room_bytes // max(slot_bytes, 1))
        count = math.ceil(slices / math.ceil(slices / max(fitting, 1)))
        self.used_bytes = max(self.used_bytes, count * slot_bytes)
        kernels = [self._kernel(visit, [each]) for each in placed]
        for first, kernel in itertools.product(range(0, slices, count), kernels):
            taken = min(count, slices - first)
            yield Launch(kernel, taken * kernel.code.tiles[0], {"first": first}, taken / slices)

    def _ring(self, visit: Visit, apart: Sequence[Phase]) -> Launch | None:
        """One launch for all phases, if that is faster than launches of their own."""
        threads, turns = max(phase.threads for phase in apart), [phase.turn for phase in apart if phase.turn]
        phases = phases_of(self.graph, visit, self.norm, self.target, threads)
        is_heavy = any(phase.turn.fields > _RING_FIELDS for phase in apart if phase.turn and phase.holds_all_fields)
        written = {view for turn in turns[:-1] for view, _ in turn.stores}
        may_be_stale = any(view in written for turn in turns[1:] for view in turn.loads.values())
        if is_heavy or may_be_stale or [phase.form for phase in phases] != [phase.form for phase in apart]:
            return None
        placed, slices, slot_bytes = self._place(visit, phases)
        tiles = sum(each.tiles(self.graph) for each in placed)
        running = self.target.multiprocessors * self._resident(phases) / tiles
        share = slot_bytes / self.target.cache_bytes
        fitting = int(_RING_SHARE / (len(phases) * share))
        lag = min(max(min(round(running * _LAG_FACTOR), fitting), math.ceil(running), _LEAST_LAG), slices)
        slots, blocks = min(len(phases) * lag, slices), (slices + (len(phases) - 1) * lag) * tiles
        if slices * share <= _CACHED_SHARE or slots * share > _MOST_RING_SHARE or blocks * threads >= 1 << 31:
            return None
        self._take_partials(placed, slices)
        self.used_bytes = max(self.used_bytes, slots * slot_bytes)
        return Launch(self._kernel(visit, placed), blocks, {"slices": slices, "lag": lag, "slots": slots})

    @staticmethod
    def _points(visit: Visit, steps: Shape) -> int:
        """Of a slice with all its fields, at most."""
        fields = [work.before.shape[0] for work in visit.work if isinstance(work, visits.Leg)]
        whole = [visit.extent[axis] if axis in visit.whole_axes else steps[axis] for axis in range(-len(steps), 0)]
        return math.prod(whole) * max(fields, default=1)

    def _place(self, visit: Visit, phases: Sequence[Phase]) -> tuple[list[Placed], int, int]:
        """The phases, the number of slices, and the bytes of a slot."""
        extent, whole = visit.extent, visit.whole_axes
        links = list(itertools.starmap(_between, itertools.pairwise(phases)))
        homes = list(range(len(links)))
        for number in homes[1:]:  # a block that holds all fields of its lines can leave the new ones in their place
            if phases[number].holds_all_fields and phases[number].parts == 1:
                homes[number] = homes[number - 1]
        forms = {
            home: max((f for f, h in zip(links, homes, strict=True) if h == home), key=lambda f: f.shape[0])
            for home in homes
        }

        widths = [move.line.width for phase in phases for move in (phase.incoming, phase.outgoing) if move]
        nbytes, size = sum(form.nbytes for form in forms.values()), math.prod(extent)
        points = size * _SLICE_BYTES // nbytes if nbytes else _LAUNCH_POINTS * size // self._points(visit, extent)
        steps = visits.slice_steps(extent, whole | {-1}, points)
        if nbytes * math.prod(steps) // size > _ROW_SLICE_BYTES or math.prod(steps) > _LAUNCH_POINTS:
            steps = visits.slice_steps(extent, whole, points, max([LINE_BYTES // self.dtype.itemsize, *widths]))

        def sliced(shape: Shape) -> Shape:
            return tuple(shape[a] if steps[a] == extent[a] else steps[a] for a in range(-len(steps), 0))

        rooms, slot_bytes = {}, 0
        for home, form in forms.items():
            rooms[home] = padded(ROOM, slot_bytes, Form((form.shape[0], *sliced(form.shape)), form.dtype))
            slot_bytes = aligned(rooms[home].end)
        slots = [Access(rooms[home], forms[home].shape[-1], slot_bytes) for home in homes]
        accesses = [self._access(visit.source, phases[0]), *slots, self._access(visit.result, phases[-1])]
        counts = tuple(-(-n // step) for n, step in zip(extent, steps, strict=True))
        placed = [
            Placed(phase, source, result, sliced(phase.shape), counts, [])
            for phase, (source, result) in zip(phases, itertools.pairwise(accesses), strict=True)
        ]
        return placed, math.prod(counts), slot_bytes

    def _take_partials(self, phases: Sequence[Placed], slices: int) -> None:
        for placed in phases:
            for view, sink in placed.phase.turn.totals if placed.phase.turn else ():
                area, count = self.partials.get(view, (-1 - len(self.partials), 0))
                self.partials[view] = area, count + slices * placed.tiles(self.graph)
                placed.partials.append(Address(area, count * self.graph.nodes[sink.node].dtype.itemsize))

    def _access(self, side: Side | None, phase: Phase) -> Access | None:
        if not isinstance(side, list):
            return side and Access(side, side.shape[-1])
        assert phase.move
        return Access(side[0].view, side[-1].box[-1].stop, 0, self._route(side, phase.move.line.transform.axis))

    def _route(self, pieces: Sequence[Piece], axis: int) -> Route:
        table = np.zeros((max(piece.box[axis].stop for piece in pieces), 2), np.int64)
        inner: Shape = ()
        outer: Shape = ()
        for piece in pieces:
            field, *strides = (stride // piece.view.dtype.itemsize for stride in piece.view.strides)
            outside = piece.outside
            width, indices = strides[outside[-1]] if outside else 0, piece.box[axis]
            inner = tuple(0 if a in outside else strides[a] for a in range(-len(strides), 0))
            outer = tuple(strides[a] // width if a in outside else 0 for a in range(-len(strides), 0))
            start = self.workspace_of(piece.holder) + piece.view.offset
            table[indices, 0] = start + np.arange(len(indices)) * piece.view.strides[axis]
            table[indices, 1] = np.array([width, field], np.uint32).view(np.int64)[0]
        views = [piece.view for piece in pieces]
        leads = {view.offset % LINE_BYTES // view.dtype.itemsize for view in views}
        is_even = len(leads) == 1 and not any(n % LINE_BYTES for view in views for n in view.strides[:-1])
        return Route(table, inner, outer, leads.pop() if is_even else 0)

    def _shared_bytes(self, phases: Sequence[Phase]) -> int:
        threads = max(phase.threads for phase in phases)
        totals = [sink for phase in phases if phase.turn for _, sink in phase.turn.totals]
        folding = [threads * self.graph.nodes[sink.node].dtype.itemsize for sink in totals]
        return max(16, *folding, *(phase.shared_bytes for phase in phases))

    def _resident(self, phases: Sequence[Phase]) -> int:
        threads, registers = max(phase.threads for phase in phases), max(phase.registers for phase in phases)
        return resident_blocks(threads, registers, self._shared_bytes(phases), self.target.shared_bytes)

    def _kernel(self, visit: Visit, placed: Sequence[Placed]) -> Kernel:
        phases = [each.phase for each in placed]
        shared_bytes, has_lines = self._shared_bytes(phases), any(phase.tile for phase in phases)
        resident = self._resident(phases) if self.target.vendor == "cuda" and has_lines else 0
        is_exact = visit.is_generated and math.prod(visit.extent) >= _EXACT_POINTS
        code = KernelText(
            self.graph, placed, self.dtype, self.alignment, self.target.vendor, resident=resident, is_exact=is_exact
        )
        return Kernel(code, placed, shared_bytes)
