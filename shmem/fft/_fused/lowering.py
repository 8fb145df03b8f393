"""From a graph to the engine's program."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._device import kernels
from shmem._device.arrays import c_strides
from shmem._engine.program import ANYWHERE, Program, verdict_words
from shmem._protocol.schedule import Schedule
from shmem._routes.base import Context, Span
from shmem.fft import _lowering
from shmem.fft._fused import host, kernel_text, slices, visits
from shmem.fft._fused.graph import Graph, Sink, Slot
from shmem.fft._fused.kernel_text import Scalar
from shmem.fft._fused.launches import Launch, Launcher
from shmem.fft._fused.report import Report
from shmem.fft._fused.slices import ROOM, Copies, Pointwise
from shmem.fft._fused.tape import Shape
from shmem.fft._fused.turns import Timetable, Turn, turns_of
from shmem.fft._fused.visits import Crossing, Visit, Way
from shmem.fft._implementation import Implementation
from shmem.fft._local import runtime
from shmem.fft._local.generated.lines import Target
from shmem.fft._local.host.library import HostLibrary
from shmem.fft._planning.passes import Local
from shmem.fft._planning.problem import Form, complex_dtype
from shmem.fft._planning.views import VERDICT, WORKSPACE, Address, View, aligned, dense

KEPT = VERDICT + 1
"""The area of the temporaries that last from one visit to a later one."""
FIRST_ARRAY = KEPT + 1
"""The call's arrays are the areas from here on."""

_HOST_SLICE_BYTES = 2 << 20
_LEAST_ROOM_BYTES = 48 << 20  # on a GPU
_ROOM_SHARE = 5  # of the workspace, that slices may take beside it


class Operand(NamedTuple):
    """What a program depends on in one of the call's arrays."""

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    alignment: int = 16

    @staticmethod
    def new(shape: Shape, dtype: np.dtype[Any]) -> Operand:
        return Operand(shape, c_strides(shape, dtype.itemsize), dtype)


def view_of(graph: Graph, operands: Sequence[Operand], slot: Slot) -> View:
    shape, strides, dtype, _ = operands[slot.array]
    steps = tuple(0 if axis is None or shape[axis] == 1 else strides[axis] for axis in graph.axes_of(shape))
    offset = sum(index * stride for index, stride in zip(slot.position, strides, strict=False))
    return View(FIRST_ARRAY + slot.array, offset, graph.domain_of(shape), steps, dtype)


class FusedProgram(Program):
    """Its further arrays are the call's, and then the words of the call's scalars in place of addresses."""

    report: Report
    pool: host.Pool


@dataclass(slots=True)
class Given(_lowering.Given):
    values: host.Values | None = None


class _Builder:
    """Plans all steps first, since the temporaries get their places only once their sizes are known."""

    def __init__(
        self, program: FusedProgram, implementation: Implementation, graph: Graph, operands: Sequence[Operand]
    ):
        self._program, self._state, self._implementation = program, program.state, implementation
        self._graph, self._operands, self._library = graph, operands, implementation.library
        self._backend, self._workspace = program.state.backend, implementation.workspace
        self._kept_bytes = self._room_bytes = 0
        self._pool = program.pool = host.Pool(graph)
        self._loaded: dict[int, tuple[Any, list[Any]]] = {}
        self._areas: list[Span] = []
        self._scalars: list[Span] = []
        self.launcher: Launcher | None = None
        self.steps: list[Crossing | Launch | slices.Step | None] = []

    def temporary(self, form: Form) -> View:
        view = dense(KEPT, self._kept_bytes, form)
        self._kept_bytes = aligned(view.end + 1)
        return view

    def plan(self, timetable: Timetable, way: Way, target: Target | None) -> list[Turn]:
        implementation, graph, backend = self._implementation, self._graph, self._backend
        problem, room_bytes = implementation.problem, max(way.workspace_bytes // _ROOM_SHARE, _LEAST_ROOM_BYTES)
        forward = list(problem.transforms.values())
        shapes = {
            False: (*graph.batch, *implementation.output.shape),
            True: (*graph.batch, *implementation.input.shape),
        }
        scales = {
            inverse: self._library.missing_scale([t._replace(inverse=inverse) for t in forward]) for inverse in shapes
        }
        turns = turns_of(
            graph, timetable, shapes, scales, functools.partial(view_of, graph, self._operands), self.temporary
        )
        if backend.cupy:
            self.launcher = Launcher(
                graph,
                complex_dtype(problem.dtype),
                problem.norm,
                target or runtime.target_of(backend),
                [*[16] * FIRST_ARRAY, *(operand.alignment for operand in self._operands)].__getitem__,
                self._workspace.addresses.__getitem__,
                room_bytes,
            )
        for stop in visits.itinerary(way, self._state.rank, graph.batch, timetable.sweeps, turns):
            if not isinstance(stop, Visit):
                self.steps.append(stop)
            elif stop.work and all(map(all, stop.shapes)):
                self.steps += self._visit(stop, room_bytes // 2 if backend.cupy else _HOST_SLICE_BYTES)
        return turns

    def _visit(self, visit: Visit, slice_bytes: int) -> Iterator[Launch | slices.Step]:
        if self.launcher and visit.is_generated:
            yield from self.launcher.launches(visit)
            return
        if isinstance(self._library, HostLibrary):  # a vendor's FFT may overwrite its source
            visit = slices.without_copies(visit)
        for step in slices.steps_of(visit, self._library, slice_bytes, self._workspace.addresses.__getitem__):
            self._room_bytes = max(self._room_bytes, slices.room_bytes(step))
            if self.launcher and isinstance(step, Pointwise):
                yield from self.launcher.launches(Visit([step.turn], step.source, step.result))
            else:
                yield step

    def emit(self, turns: Sequence[Turn], way: Way, scalars: int) -> None:
        program, state, via = self._program, self._state, self._implementation.recipe.via
        sizes = max(self._room_bytes, self.launcher.used_bytes if self.launcher else 0), self._kept_bytes
        room, kept = map(program.temporary, sizes)
        program.report = Report(state.rank, way.workspace_bytes)
        nowhere, workspace = Span(ANYWHERE), program.fixed(self._workspace.buffer)
        self._areas = [nowhere, room, workspace, nowhere, nowhere, verdict_words(state), kept]
        self._areas += [program.further() for _ in self._operands]
        self._scalars = [program.further() for _ in range(2 * scalars * bool(self.launcher))]
        if self.launcher:
            totals = {view: self._graph.nodes[sink.node].dtype for turn in turns for view, sink in turn.totals}
            partials = [count * totals[view].itemsize for view, (_, count) in self.launcher.partials.items()]
            self._areas += map(program.temporary, reversed(partials))
            self._load_kernels()
        else:
            program.call(functools.partial(_find_areas, state.executor, {ROOM: room, KEPT: kept, WORKSPACE: workspace}))

        # The verdict comes before anything is written. It is also the fence after the workspace's earlier use.
        fences = any(landing.reach == "direct" and not landing.stays for landing in way.landings)

        def fence() -> None:
            if fences:
                program.exchange(Schedule(fences=True))

        fence()
        if not fences:
            program.agree(awaited=via is not None)
        is_lent = False
        for step in self.steps:
            if step is None:
                fence()
            elif isinstance(step, Crossing) and not step.landing.stays:
                schedule = step.landing.schedule(state.rank, step.fields, inverse=step.inverse, via=via)
                program.exchange(schedule, workspace, workspace)
                program.report.add_exchange(step, schedule)
                is_lent = not step.inverse
            elif not isinstance(step, Crossing):
                self._add(step)
        for view, sink in itertools.chain.from_iterable(turn.totals for turn in turns):
            self._conclude(view, sink)
        if is_lent:  # the next call may write the workspace before any handshake
            fence()
        program.report.temporary_bytes = sum(sizes) + self._pool.nbytes

    def _span(self, address: Address) -> Span:
        area = self._areas[address.area]
        return area._replace(offset=area.offset + address.offset)

    def _load_kernels(self) -> None:
        """Ranks begin with different ones, so that those of a node share the compiling."""
        found = list({id(step.kernel): step.kernel for step in self.steps if isinstance(step, Launch)}.values())
        turn, tables = self._state.rank % max(len(found), 1), {}
        for kernel in found[turn:] + found[:turn]:
            code = kernel.code
            function = kernels.load(self._backend, code.text, kernel_text.ENTRY, kernel.shared_bytes)
            for table in code.constants, code.routes:
                if table.size and table.tobytes() not in tables:
                    tables[table.tobytes()] = self._backend.upload(table)
            uploaded = [tables.get(table.tobytes()) for table in (code.constants, code.routes)]
            self._loaded[id(kernel)] = function, uploaded

    def _add(self, step: Launch | slices.Step) -> None:
        program = self._program
        program.report.add(step, self._implementation.library.label)
        if isinstance(step, Launch):
            self._launch(step)
        elif isinstance(step, Local):
            _lowering.add_actions(program, self._areas, step.work.compile(step.dst, step.src, step.where))
        elif isinstance(step, Copies):
            moves = []
            for view, piece in step.parts:
                workspace = Span(ANYWHERE, offset=self._workspace.addresses[piece.holder])
                ends = _lowering.region(self._areas[view.area], view), _lowering.region(workspace, piece.view)
                moves.append((ends[step.to_pieces], ends[not step.to_pieces], view.form.nbytes))
            program.copy_all(moves)
        else:
            self._on_host(host.pointwise(*step, self._pool))

    def _launch(self, launch: Launch) -> None:
        code, (function, tables) = launch.kernel.code, self._loaded[id(launch.kernel)]
        given, held = dict(launch.given), list(tables)
        if code.is_ring:
            held.append(self._backend.upload(np.zeros(1 + len(code.tiles) * given["slices"], np.int64)))
            given["tickets"] = held[-1].address

        def word(word: kernel_text.Word) -> int | Span:
            if isinstance(word, Address):
                return self._span(word)
            if isinstance(word, Scalar):
                return self._scalars[2 * word.number + word.word]
            return given[word.name] if isinstance(word, kernel_text.Given) else word

        arguments = [list(map(word, code.words)), *([table.address if table else 0] for table in tables)]
        assert self.launcher
        early = self.launcher.target.launches_early(launch.blocks * code.threads)
        grid, block = [launch.blocks], [code.threads]
        self._program.launch(function, grid, block, arguments, launch.kernel.shared_bytes, held, early=early)

    def _on_host(self, work: Callable[[host.Values], None]) -> None:
        def call_back(context: Context) -> None:
            given = context.given
            try:
                if given.failure is None:
                    work(given.values)
            except Exception as error:
                given.failure = error

        self._program.call(call_back)

    def _conclude(self, view: View, sink: Sink) -> None:
        if not self.launcher:
            return self._on_host(host.conclude(view, sink, self._pool))
        assert sink.fold
        dtype = self._graph.nodes[sink.node].dtype
        shared_bytes = 16 * kernel_text.TOTAL_THREADS
        text = kernel_text.total_text(sink.fold, dtype, view.dtype)
        function = kernels.load(self._backend, text, kernel_text.TOTAL_ENTRY, shared_bytes)
        initial: list[Any] = [0, 0, 0]
        if sink.initial is not None:
            value = self._graph.nodes[sink.initial].attribute
            if type(value) is bytes:
                initial = [1, *np.frombuffer(value.ljust(16, b"\0"), np.int64).tolist()]
            else:
                initial = [1, *self._scalars[2 * value : 2 * value + 2]]
        area, count = self.launcher.partials.get(view, (KEPT, 0))
        places = (self._span(address) for address in (Address(view.area, view.offset), Address(area), Address(VERDICT)))
        result, partials, verdict = places
        arguments: list[list[Any]] = [[word] for word in (result, partials, count, verdict, *initial)]
        self._program.launch(function, [1], [kernel_text.TOTAL_THREADS], arguments, shared_bytes)


def _find_areas(executor: _host.Executor, spans: Mapping[int, Span], context: Context) -> None:
    """On the host, where each call may have its temporaries elsewhere."""
    addresses = executor.addresses()
    context.given.values.addresses |= {area: addresses[span.array] + span.offset for area, span in spans.items()}


def lower(
    program: FusedProgram,
    implementation: Implementation,
    graph: Graph,
    timetable: Timetable,
    way: Way,
    target: Target | None,
    operands: Sequence[Operand],
    scalars: int,
) -> None:
    """Adds all steps. The program has the workspace's address, and so lasts only as long as that."""
    builder = _Builder(program, implementation, graph, operands)
    builder.emit(builder.plan(timetable, way, target), way, scalars)
