"""The steps of one call and the memory that they use, worked out before anything is allocated.

Every transpose lands at the start of the workspace. What it sends lies in the caller's result array, which is idle
until the last stage, or in a small room behind the landing. That is how the workspace stays near one block.

Among direct ranks a generated kernel is its own transpose: it stores into the peers' workspaces. A second such
transpose would need a second block to land in. So the stage before it works in place, and the next loads from peers.

The transposes and their chunks are the same on all ranks. Where a rank keeps a chunk is its own affair.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shmem.fft._local.generated.tiling import LINE_BYTES
from shmem.fft._planning import routing
from shmem.fft._planning.passes import Library, Local, Pass, chain, narrowed, result_order, wanted_order
from shmem.fft._planning.problem import Form, Transform
from shmem.fft._planning.stages import Cut, Stage, blocks_of, largest, longest, smallest
from shmem.fft._planning.steps import Fence, Finish, Recipe, Setting, Step, Transfer
from shmem.fft._planning.transposes import Storage, Transposition
from shmem.fft._planning.views import (
    INPUT,
    OUTPUT,
    PEERS,
    WORKSPACE,
    Order,
    View,
    aligned,
    axis_to_cut,
    dense,
    equal_parts,
)
from shmem.layout._blocks import extents

_WORKSPACE_BLOCKS = 1.09
_TEMPORARY_BLOCKS = 0.04  # at least, and more if the landing and the chunks leave room
_SMALLEST_MESSAGE = 32 << 10  # over MPI, that a chunk is made for
_PADDING_BLOCKS = 0.06  # that may go into beginning each row at a cache line
_ROUTED_ELEMENTS = 1 << 32  # in a block, up to which a kernel's strides fit
_ALL = range(sys.maxsize)


class _Chunks(NamedTuple):
    axis: int
    parts: list[range]
    rooms: int
    """The number of rooms that they take turns at, or 0 if each has a place of its own."""


@dataclass
class _Work:
    """The passes of a stage, and the wide spectra that it leaves to the transposes on either side."""

    stage: Stage
    passes: list[Pass]
    wide_before: list[Transform]
    wide_after: list[Transform]
    transit_scale: float = 1.0


class Design:
    """With `in_place`, the input and the output begin at one address."""

    def __init__(
        self,
        stages: Sequence[Stage],
        batch: tuple[int, ...],
        in_place: bool,
        recipe: Recipe,
        library: Library,
        setting: Setting,
    ) -> None:
        self._batch, self._in_place, self._recipe = batch, in_place, recipe
        self._library, self._setting, self._last = library, setting, stages[-1]
        self._output = dense(OUTPUT, 0, self._own(stages[-1].cut, stages[-1].after))
        forms = [largest(stage.cut, form) for stage in stages for form in (stage.before, stage.after)]
        self._block = max(self._batched(form).nbytes for form in forms)
        self._everything = (slice(None),) * len(self._output.shape)
        self.stages = stages
        self.steps: list[tuple[int, Step]] = []
        """Each with the number of its stage."""
        self.fused: set[int] = set()
        """The numbers of the stages whose transpose has no step of its own."""
        self._landed: Storage | None = None  # by the latest transpose, if at the start of every workspace
        self._lent = 0  # the end of what peers read in the workspace
        self.verdict_first = len(stages) == 1 or setting.size == 1 or recipe.via is not None
        """Whether the verdict needs a handshake of its own, before any of the caller's memory is written."""

        works = [self._work(number, stage) for number, stage in enumerate(stages)]
        scale = self._fold_scale(works)
        source, order = dense(INPUT, 0, self._own(stages[0].cut, stages[0].before)), wanted_order([])
        for self._number, (work, following) in enumerate(itertools.pairwise(works)):
            fused = self._store_to_peers(work, following, source) or self._load_from_peers(work, following, source)
            source, order = fused or self._transpose(work, following, source, order)
        self._number = len(works) - 1
        self._finish(works[-1], source, order, scale)

    @property
    def workspace_bytes(self) -> int:
        views = (view for _, step in self.steps if isinstance(step, Local | Transfer) for view in (step.dst, step.src))
        return max((view.end for view in views if view.area == WORKSPACE and all(view.shape)), default=0)

    def _batched(self, form: Form) -> Form:
        return Form((*self._batch, *form.shape), form.dtype)

    def _own(self, cut: Cut, form: Form) -> Form:
        return self._batched(Form(extents(blocks_of(cut, form.shape).block_of(self._setting.rank)), form.dtype))

    def _add(self, *steps: Step) -> None:
        self.steps += [(self._number, step) for step in steps if not isinstance(step, Local) or all(step.dst.shape)]

    def _work(self, number: int, stage: Stage) -> _Work:
        """A transpose picks the kept modes out of a wide spectrum, or puts them into one, at no cost."""
        work = _Work(stage, self._library.passes(stage.operations, stage.before.dtype), [], [])
        passes = work.passes if self._setting.size > 1 else []
        while number and passes and (transform := passes[0].resizes) and transform.inverse:
            work.wide_before.append(transform)
            del passes[0]
        while stage is not self._last and passes and (transform := passes[-1].resizes) and not transform.inverse:
            work.wide_after.append(transform)
            del passes[-1]
        return work

    def _fold_scale(self, works: Sequence[_Work]) -> float:
        """Gives the norm's factor to a pass or a transpose. Returns it if none can take it."""
        scale = self._library.missing_scale([transform for work in works for transform in work.stage.transforms])
        if scale == 1:
            return 1.0
        for work in works:
            for number, plain in enumerate(work.passes):
                if scaled := plain.scaled(scale):
                    work.passes[number] = scaled
                    return 1.0
        if self._setting.queues and self._setting.size > 1 and self._block > self._library.small_bytes:
            for work, following in itertools.pairwise(works):
                if following.passes:
                    work.transit_scale = scale
                    return 1.0
        return scale

    def _chain(self, work: _Work, dst: View, src: View, order: Order, start: int, axis: int = 0, at: int = 0) -> None:
        """The stage's passes, on the chunk that begins at that index of the axis."""
        library, start = self._library, aligned(start)
        room = max(self._block * _WORKSPACE_BLOCKS - start, self._block * _TEMPORARY_BLOCKS, library.small_bytes)
        where = narrowed(self._everything, axis, range(at, at + src.shape[axis]))
        if dst.area == PEERS and not self._in_place and self._output.end > room:  # the idle output has more room
            steps = chain(library, work.passes, dst, src, order, where, (OUTPUT, 0), self._output.end)
            if all(step.dst.end <= self._output.end for step in steps if step.dst.area == OUTPUT):
                return self._add(*steps)
        room = min(int(room), library.slice_bytes)
        self._add(*chain(library, work.passes, dst, src, order, where, (WORKSPACE, start), room))

    def _clear(self, view: View, axis: int, indices: range) -> None:
        self._add(Local(self._library.clear(axis, indices), view, view, self._everything))

    def _set_aside(self, work: _Work, source: View) -> View:
        """The source of a call in place, where the stage may use it and write the output."""
        if all(plain.in_place for plain in work.passes) and source.form.nbytes <= self._output.end:
            return source._replace(area=OUTPUT)
        spare = source._replace(area=WORKSPACE)
        self._add(Local(self._library.copy(), spare, source, self._everything))
        return spare

    def _finish(self, work: _Work, source: View, order: Order, scale: float) -> None:
        if self._in_place and source.area == INPUT:
            source = self._set_aside(work, source)
        if work.passes or source != self._output:
            self._chain(work, self._output, source, order, max(_end_in_workspace(source), self._lent))
        if source.area == PEERS:  # the next call may write the workspace before any handshake
            self._add(Fence())
        if scale != 1 and (scaling := self._library.copy().scaled(scale)):
            self._add(Local(scaling, self._output, self._output, self._everything))

    def _landing_order(self, work: _Work, following: _Work) -> Order:
        turned = routing.turned_axes(work.stage.cut, following.stage.cut)
        if turned and following.passes and following.passes[0].load_axis is not None:
            return () if turned[1] == -1 else (turned[1],)  # what a peer sends is then contiguous here
        # A single last pass writes the output, and is fastest if both sides are in C order.
        if (following.stage is self._last and len(following.passes) == 1) or self._setting.size == 1:
            return ()
        return wanted_order(following.passes)

    def _can_route(self, work: _Work, following: _Work) -> bool:
        fits = self._block < _ROUTED_ELEMENTS * work.stage.after.dtype.itemsize
        return fits and bool(work.passes) and not work.wide_after and not following.wide_before

    def _direct_turn(self, work: _Work, following: _Work) -> tuple[int, int] | None:
        """The axes that the transpose splits and joins, if kernels could do it."""
        cuts, cliques = (work.stage.cut, following.stage.cut), self._setting.cliques
        turned = routing.turned_axes(*cuts) if cliques is not None and self._can_route(work, following) else None
        return turned if turned and cliques is not None and routing.stays_within(cliques, *cuts, turned) else None

    def _stored(self, storage: Storage, block: Form) -> View:
        return storage.view(block)

    def _with_peers(self, cut: Cut, form: Form, theirs: Storage, axis: int) -> tuple[View, routing.Routing]:
        """This rank's block under that cut, where it lies in the peers' workspaces."""
        own, mine = self._own(cut, form), Storage(blocks_of(cut, form.shape), (), ())
        parts = list(Transposition(self._setting.rank, self._batch, form.dtype, mine, theirs).sends(-1, _ALL))
        self.fused.add(self._number)
        return dense(PEERS, 0, own), routing.to_peers(parts, axis, own, theirs.order)

    def _store_to_peers(self, work: _Work, following: _Work, source: View) -> tuple[View, Order] | None:
        """The first stage, if its last kernel can store into the peers. Returns the same as `_transpose`."""
        turned, form, cut = self._direct_turn(work, following), work.stage.after, following.stage.cut
        if not turned or source.area != INPUT or work.passes[-1].store_axis != turned[0]:
            return None
        row, multiple = longest(cut, form.shape)[-1], LINE_BYTES // form.dtype.itemsize
        padding = self._block * (-row % multiple) / row
        pads = padding <= max(self._block * _PADDING_BLOCKS, self._library.small_bytes) and row > multiple
        pads = pads and bool(following.passes) and following.passes[0].load_axis is not None
        order = self._landing_order(work, following)
        self._landed = receiver = Storage(blocks_of(cut, form.shape), (), order, multiple if pads else 1)
        landing = self._stored(receiver, self._own(cut, form))

        peers, places = self._with_peers(work.stage.cut, form, receiver, turned[0])
        *earlier, last = work.passes
        if self._in_place and all(plain.in_place for plain in earlier):
            source = source._replace(area=OUTPUT)
        self._add(Fence())
        self._chain(replace(work, passes=[*earlier, last.routed(stores=places)]), peers, source, (), landing.end)
        self._add(Fence())
        return landing, order

    def _load_from_peers(self, work: _Work, following: _Work, source: View) -> tuple[View, Order] | None:
        """The last stage but one, if it can work in place and the last can load from the peers."""
        turned, landed, stage = self._direct_turn(work, following), self._landed, work.stage
        if not turned or not landed or following.stage is not self._last or not following.passes:
            return None
        (split, joined), (only, *others), first = turned, work.passes, following.passes[0]
        # The lines' axis lies outermost, so the array can grow or shrink along it.
        keeps_lines = (
            not others and only.axes == landed.order == (split,) and only.load_axis == only.store_axis == split
        )
        if not keeps_lines or first.load_axis != joined:
            return None
        holder = landed._replace(blocks=blocks_of(stage.cut, stage.after.shape))
        result = self._stored(holder, self._own(stage.cut, stage.after))
        self._add(Local(only, result, source, self._everything), Fence())
        peers, places = self._with_peers(following.stage.cut, stage.after, holder, joined)
        following.passes[0], self._lent = first.routed(loads=places), result.end
        return peers, ()

    def _transpose(self, work: _Work, following: _Work, source: View, order: Order) -> tuple[View, Order]:
        """A stage and the transpose after it. Returns where the data has landed, and in which order."""
        stage, setting, form = work.stage, self._setting, work.stage.after
        landing_order = self._landing_order(work, following)
        sender = Storage(blocks_of(stage.cut, form.shape), tuple(work.wide_after), result_order(work.passes, order))
        receiver = Storage(blocks_of(following.stage.cut, form.shape), tuple(following.wide_before), landing_order)
        landing = receiver.view(self._own(following.stage.cut, form))
        is_at_start = self._recipe.landings == 1 or not self._number
        self._landed = receiver if is_at_start and not following.wide_before else None
        if setting.size == 1 and source.area == INPUT:
            self._chain(work, landing, source, order, landing.end)
            return landing, landing_order

        chunks = self._chunks(work, following, sender, receiver)
        several = len(chunks.parts) > 1
        overlaps = setting.uses_mpi and several
        if source.area == INPUT and (overlaps or (work.passes and not chunks.rooms and not setting.queues)):
            self.verdict_first = True
        if self._in_place and source.area == INPUT and work.passes and not chunks.rooms:
            source = self._set_aside(work, source)

        changes_shape = not all(plain.in_place for plain in work.passes)
        reads_output = source.area == OUTPUT or (self._in_place and source.area == INPUT)
        is_end = following.stage is self._last and not following.passes
        if is_end and not reads_output and (source.area == INPUT or not changes_shape):
            landing = landing._replace(area=OUTPUT)
        elif self._recipe.landings == 2 and source.area == WORKSPACE and source.offset == 0:
            landing = landing._replace(offset=aligned(source.end))

        # A transfer must not land on what this rank has yet to transform.
        waits = source.overlaps(landing)
        stays = not waits and not changes_shape and (source.area != INPUT or not work.passes)
        sources = [source.part(chunks.axis, indices) for indices in chunks.parts]
        results = sources if stays else self._places(sender, self._own(stage.cut, form), chunks, source, landing)
        start = _end_in_workspace(source, landing, *results)

        transposition = Transposition(setting.rank, self._batch, form.dtype, sender, receiver)
        last_axis = work.passes[-1].store_axis if setting.uses_mpi and self._can_route(work, following) else None
        travel_order = () if last_axis is None else landing_order
        held: list[Step] = []
        for number, (indices, part, result) in enumerate(zip(chunks.parts, sources, results, strict=True)):
            if overlaps and chunks.rooms:
                self._add(Finish(chunks.rooms - 1))
            packing = None
            if last_axis is not None and not stays:
                packing = _packing(transposition, chunks.axis, indices, last_axis, result, travel_order)
            if packing:
                packer = replace(work, passes=[*work.passes[:-1], work.passes[-1].routed(stores=packing)])
                self._chain(packer, result, part, order, start, chunks.axis, indices.start)
            elif work.passes or not stays:
                self._chain(work, result, part, order, start, chunks.axis, indices.start)
            for transform in work.wide_after:
                if transform.nyquist is not None:
                    self._clear(result, transform.axis, range(transform.nyquist, transform.nyquist + 1))

            # The first chunk's handshake shows that all ranks are ready, and the last one's that the data is there.
            pushes = setting.pushes and bool(following.passes) and 0 < number < len(chunks.parts) - 1
            manner: Literal["exchange", "begin", "push"] = "begin" if overlaps else "push" if pushes else "exchange"
            transfer = Transfer(transposition, chunks.axis, indices, landing, result, manner, work.transit_scale)
            transfer = transfer._replace(order=travel_order, packed=bool(packing))
            held += [Fence(), transfer] if work.transit_scale != 1 and not number else [transfer]
            if not waits:
                self._add(*held)
                held = []
        self._add(*held, *[Finish(0)] * overlaps, *[Fence()] * (work.transit_scale != 1))
        for transform in following.wide_before:
            self._clear(landing, transform.axis, transform.dropped)
        return landing, landing_order

    def _chunks(self, work: _Work, following: _Work, sender: Storage, receiver: Storage) -> _Chunks:
        """From the largest and the smallest blocks, so that all ranks choose the same."""
        stage, setting, first = work.stage, self._setting, self._number == 0
        result = sender.view(self._batched(largest(stage.cut, stage.after))).form.nbytes
        landing = receiver.view(self._batched(largest(following.stage.cut, stage.after))).form.nbytes
        source = self._batched(largest(stage.cut, stage.before)).nbytes
        output = self._batched(smallest(self._last.cut, self._last.after)).nbytes

        streams = first or self._recipe.landings == 2 or not following.passes
        wanted, small = self._recipe.chunks if work.passes and streams else 1, self._library.small_bytes
        if setting.uses_mpi:
            peers = _peers(sender, receiver)
            wanted, small = (
                min(wanted, max(result // peers // _SMALLEST_MESSAGE, 1)),
                max(small, peers * _SMALLEST_MESSAGE),
            )
        shape = (*self._batch, *longest(stage.cut, stage.after.shape))
        axis = axis_to_cut(shape, [transform.axis for transform in stage.transforms], max(wanted, 32))
        if axis is None or not work.passes or not result:
            return _Chunks(-1, [_ALL], 1)

        length, rooms = shape[axis], 2 if setting.uses_mpi else 1
        plane, budget = result / length, self._block * (_WORKSPACE_BLOCKS - _TEMPORARY_BLOCKS * (len(work.passes) > 1))
        free = max(budget - (landing if first else max(landing, source)), small)
        parts = equal_parts(length, wanted)
        if (first or len(parts) == 1) and len(parts[0]) * plane * min(rooms, len(parts)) <= free:
            return _Chunks(axis, parts, rooms)

        fitting = min(int(output / plane * (1 + 1e-12)), length)
        if not first or (length - fitting) * plane <= max(budget - max(landing, source), 0):
            return _Chunks(axis, [*equal_parts(fitting, wanted), *[range(fitting, length)] * (fitting < length)], 0)
        return _Chunks(axis, equal_parts(length, math.ceil(length / max(free // (plane * rooms), 1))), rooms)

    def _places(self, sender: Storage, block: Form, chunks: _Chunks, source: View, landing: View) -> list[View]:
        """Where each chunk's result lies until it is sent."""
        whole = sender.view(block)
        forms = [whole.part(chunks.axis, indices).form for indices in chunks.parts]
        start = aligned(_end_in_workspace(source, landing))
        if chunks.rooms:
            padding = self._library.padding(forms[0].shape[-1], block.dtype.itemsize) if len(forms) >= 16 else 0
            size = aligned(dense(WORKSPACE, 0, forms[0], sender.order, padding).end)
            offsets = itertools.cycle(range(start, start + chunks.rooms * size + 1, size or 1)[: chunks.rooms])
            return [dense(WORKSPACE, next(offsets), form, sender.order, padding) for form in forms]

        places, used = [], 0
        idle = self._output.end if OUTPUT not in (source.area, landing.area) else 0
        for form in forms:
            if used + form.nbytes <= idle:
                places.append(dense(OUTPUT, used, form, sender.order))
                used += form.nbytes
            else:
                places.append(dense(WORKSPACE, start, form, sender.order))
                start = aligned(places[-1].end)
        return places


def _packing(
    transposition: Transposition, chunk_axis: int, indices: range, axis: int, result: View, order: Order
) -> routing.Routing | None:
    """How a kernel along `axis` stores a chunk as the messages that it becomes, if only that axis is cut."""
    parts, origin = list(transposition.sends(chunk_axis, indices)), [0] * len(result.shape)
    if not parts or any(Form(p.shape, result.dtype) != result.form.with_length(axis, p.shape[axis]) for p in parts):
        return None
    origin[chunk_axis] = indices.start
    return routing.to_send_buffer(parts, axis, result, order, tuple(origin))


def _end_in_workspace(*views: View) -> int:
    return max((view.end for view in views if view.area == WORKSPACE), default=0)


def _peers(sender: Storage, receiver: Storage) -> int:
    """How many ranks the first one sends to."""
    return max(sum(1 for _ in receiver.blocks.overlapping(sender.blocks.block_of(0))), 1)
