"""A problem and a recipe made ready for calls: the layouts, and a program for each kind of call and batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem._device import ranges
from shmem._device.arrays import Array, Buffer
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._engine.program import Program
from shmem._engine.state import TeamState
from shmem._protocol.signature import Op, Signature, dtype_code, fingerprint
from shmem._waiting.progress import Steps
from shmem.errors import OutOfMemoryError, UnsupportedError
from shmem.fft import _operands
from shmem.fft._local.generated import generator
from shmem.fft._local.gpu import GpuLibrary
from shmem.fft._local.host.library import HostLibrary, instruction_set
from shmem.fft._local.runtime import Runtime
from shmem.fft._lowering import Given, lower
from shmem.fft._planning import stages
from shmem.fft._planning.design import Design, design_of
from shmem.fft._planning.passes import Library, Local
from shmem.fft._planning.problem import Problem
from shmem.fft._planning.stages import Cut, Stage
from shmem.fft._planning.steps import PlannedStep, Recipe, Setting, Task, TransposeChunk
from shmem.fft._workspace import Workspace
from shmem.layout._layout import Layout
from shmem.team import Team, _state_of

_KEPT_DESIGNS = 24  # pairs

Batch = tuple[int, ...]

_Designs = dict[tuple[Op, Batch], tuple[Design, ...]]
"""For each kind of call and batch: the design for separate arrays, and the one for a call in place."""

Watcher = Callable[[Sequence[tuple[int, PlannedStep]]], Generator[object, None, None]]
"""Takes the steps, each with the number of its stage, and yields while one is queued."""


def make_library(state: TeamState, norm: str, recipe: Recipe) -> Library:
    if state.backend.cupy:
        runtime = Runtime(state.backend)
        generated = recipe.kernels and generator.Generator(runtime, norm, recipe.kernels, min(state.direct))
        return GpuLibrary(runtime, norm, generated)
    return HostLibrary(norm, instruction_set(), min(state.direct))


def cliques_of(state: TeamState) -> NDArray[np.int64]:
    """For each rank, the first of those that it is direct with."""
    cliques, firsts = state.cliques(), np.empty(state.size, np.int64)
    ranks = np.fromiter(itertools.chain.from_iterable(cliques), np.int64)
    firsts[ranks] = np.repeat([clique[0] for clique in cliques], list(map(len, cliques)))
    return firsts


def setting_of(state: TeamState, recipe: Recipe) -> Setting:
    uses_mpi = bool(state.distant) or recipe.via is not None
    pushes = not uses_mpi and not state.backend.cupy
    cliques = cliques_of(state) if (recipe.kernels or not state.backend.cupy) and not recipe.via else None
    return Setting(state.rank, state.size, uses_mpi, pushes, state.kernels_can_wait and not uses_mpi, cliques)


class _Arrangement(NamedTuple):
    """New designs that all ranks have agreed on, and the workspace that they still lack."""

    designs: _Designs
    needed: int
    grow_to: int | None
    fault: str | None = None
    """Why the ranks have given up the generated kernels instead."""


class Implementation:
    """One way to compute a plan. Making one is collective, and fails on all ranks or none."""

    def __init__(self, team: Team, problem: Problem, recipe: Recipe, output: Cut | None) -> None:
        self.problem, self._state, self._output_cut = problem, _state_of(team), output
        self.path = stages.stages(problem, recipe.grid, output)
        self.input = Layout._of(team, stages.blocks_of(recipe.grid, problem.field.shape))
        self.output = Layout._of(team, stages.blocks_of(output or self.path[-1].cut, problem.spectrum.shape))
        self.ends = (self.input, problem.dtype), (self.output, problem.spectrum.dtype)
        self._ends = {Op.FORWARD: self.ends, Op.BACKWARD: self.ends[::-1]}
        self.workspace = Workspace.of(team)
        self.workspace_bytes = self._reserved = 0
        """What this rank needs, and what the neediest does."""
        self._designs: _Designs = {}
        self._programs, self.calls, self.fused = (self._state.new_owner(self) for _ in range(3))
        """The owners in the team's cache: of its programs, and of the calls and fused programs on this workspace."""
        self.resamplings = self._state.new_owner(self)
        """The owner of the programs that resample to this plan."""
        self._follow(recipe, Op.PLAN)

    def _follow(self, recipe: Recipe, op: Op) -> None:
        """Collective: starts afresh with that recipe."""
        output = "" if self._output_cut is None else f", output {stages.name_cut(self._output_cut)}"
        self.recipe, self.name = recipe, f"Plan({self.problem}, {recipe}{output})"
        self._forget()

        def arrange(call: Call) -> Steps[_Arrangement]:
            with call.backend.current():
                self.library = make_library(self._state, self.problem.norm, recipe)
            return self._arrange(call, (Op.FORWARD, Op.BACKWARD), ())

        self._adopt(op, entry.run(self._state, op, None, arrange))

    def release(self, op: Op) -> None:
        """Collective."""
        self._forget()
        self.workspace.needs.pop(self, None)
        self.workspace.shrink(op)

    def _forget(self) -> None:
        self._designs.clear()
        self._state.cache.forget(self._programs)
        self._state.cache.forget(self.resamplings)
        self.forget_calls()

    def forget_calls(self) -> None:
        self._state.cache.forget(self.calls)
        self._state.cache.forget(self.fused)

    def stages(self, op: Op) -> Sequence[Stage]:
        return self.path if op == Op.FORWARD else stages.backward(self.path)

    def describe(self) -> list[str]:
        """A line for each stage of `forward`."""
        lines, fused = [], self._designs[Op.FORWARD, ()][False].fused
        for number, stage in enumerate(self.path):
            if stage.transforms:
                text = f"  {stage.describe()}: {self.library.name(stage)}"
                lines.append(text + ", with no pass for the transpose" * (number in fused))
        return lines

    def _signature(self, op: Op, batch: Batch) -> tuple[Signature, str]:
        detail = f"{f'arrays with leading axes {batch}' if batch else 'an array'} to {self.name}"
        problem = self.problem
        return Signature(op, dtype_code(problem.dtype), math.prod(problem.shape), fingerprint(detail)), detail

    def _arrange(self, call: Call, ops: Sequence[Op], batch: Batch) -> Steps[_Arrangement]:
        """Does all that can fail on one rank, before the verdict."""
        if call.captured:
            raise UnsupportedError("graph capture needs one earlier call with these leading axes, outside the capture")
        ends = (self.path[0].cut, self.path[0].before), (self.path[-1].cut, self.path[-1].after)
        nbytes, total = max(stages.largest(*end).nbytes for end in ends), call.backend.memory_info()[1]
        if nbytes * math.prod(batch) > total:
            raise OutOfMemoryError(f"a rank's block has {nbytes * math.prod(batch)} bytes, and its device only {total}")
        designs, setting = {}, setting_of(self._state, self.recipe)
        for op in ops:
            path = self.stages(op)
            tasks = [Task(path, batch, in_place, self.recipe, self.library, setting) for in_place in (False, True)]
            designs[op, batch] = tuple(map(design_of, tasks))
        planned = [step for pair in designs.values() for design in pair for _, step in design.steps]
        with call.backend.current():
            fault = self.library.fault([step.work for step in planned if isinstance(step, Local)], self._state.rank)
        for op in ops if fault is None else ():
            self._program(call, op, batch, designs[op, batch][False], in_place=False, profiled=False)

        def steps() -> Steps[_Arrangement]:
            yield from call.agree(*self._signature(call.op, batch))
            if self.recipe.kernels and (yield from self._state.anyone(call.op.label, fault is not None)):
                return _Arrangement({}, 0, None, fault or "a kernel has failed on another rank")
            return _Arrangement(designs, *(yield from self.workspace.survey(call.op.label, _needs(designs))))

        return steps()

    def has_room(self, nbytes: int) -> bool:
        """Whether the workspace has so many bytes, which the plan then keeps."""
        if self.workspace.buffer.nbytes < max(nbytes, self._reserved):
            return False
        self.workspace.needs[self] = self._reserved = max(nbytes, self._reserved)
        self.workspace_bytes = max(nbytes, self.workspace_bytes)
        return True

    def reserve(self, call: Call, nbytes: int, signature: Signature, detail: str) -> Steps[_Arrangement]:
        """In place of a call's steps: makes `run` enlarge the workspace, and prepare the call again."""
        yield from call.agree(signature, detail)
        return _Arrangement({}, *(yield from self.workspace.survey(call.op.label, nbytes)))

    def _adopt(self, op: Op, arrangement: _Arrangement) -> None:
        designs, needed, grow_to, fault = arrangement
        if fault:
            self._follow(self.recipe._replace(kernels=None), op)
            text = f"{self.name} uses the FFT library, not generated kernels: {fault}. Please report this"
            return warnings.warn(text, RuntimeWarning, stacklevel=2)
        if grow_to is not None:
            self.workspace.resize(op, grow_to)
        self.workspace.needs[self] = self._reserved = max(needed, self._reserved)
        self.workspace_bytes = max(self.workspace_bytes, _needs(designs))
        self._designs |= designs
        if len(self._designs) > _KEPT_DESIGNS:  # the oldest but the plan's own two: the same on all ranks
            del self._designs[list(self._designs)[2]]
            self.forget_calls()

    def _program(self, call: Call, op: Op, batch: Batch, design: Design, *, in_place: bool, profiled: bool) -> Program:
        """While it is profiled, nothing overlaps."""
        watched = profiled or ranges.are_on()

        def build() -> Program:
            if call.captured:
                raise UnsupportedError("graph capture in place needs one earlier call in place, outside the capture")
            program = Program(self._state, *self._signature(op, batch))
            with call.backend.current(), call.stream:
                return lower(program, self.library, design, self.recipe.via, watched=watched, overlaps=not profiled)

        return call.compiled((int(op), batch, in_place, watched, profiled), build, self._programs)

    def new_result(self, op: Op, u: Any) -> Array | None:
        """On a GPU, the result of a call without `out`, so that native code can repeat the call on the current stream.

        None leaves the allocation to `prepare`, where a failure raises on all ranks.
        """
        backend, ((before, _), (after, dtype)) = self._state.backend, self._ends[op]
        if not (backend.cupy and type(u) is backend.cupy.ndarray and self._state.takes_cached_calls):
            return None
        batch = u.shape[: -len(before.shape)]
        with contextlib.suppress(Exception), backend.current():
            if (op, batch) in self._designs and not backend.capturing(backend.stream(None)):
                return backend.xp.empty((*batch, *after.shape), dtype)
        return None

    def run(self, op: Op, stream: Any, prepare: Callable[[Call], Steps[Any]]) -> Array:
        """`prepare` leads to our method of that name. The first call with new leading axes makes its designs."""
        result = entry.run(self._state, op, stream, prepare)
        while type(result) is _Arrangement:
            self._adopt(op, result)
            result = entry.run(self._state, op, stream, prepare)
        return result

    def prepare(self, call: Call, op: Op, u: object, out: object, watch: Watcher | None = None) -> Steps[Array]:
        backend = call.backend
        (before, in_dtype), (after, out_dtype) = self._ends[op]
        if out is None:
            call.stay()
        given = call.take(u, "the input")
        batch = _operands.leading_axes(given, "the input", before, in_dtype)
        designs = self._designs.get((op, batch))
        if designs is None or self.workspace.buffer.nbytes < self._reserved:
            return self._arrange(call, (op,), batch)

        if out is None:
            if call.captured:
                raise UnsupportedError("graph capture needs out=, since a replay cannot return a new array")
            with backend.current(), call.stream:
                out = backend.xp.empty((*batch, *after.shape), out_dtype)
        result = call.take(out, "out", written=True)
        if (found := _operands.leading_axes(result, "out", after, out_dtype)) != batch:
            raise ValueError(f"out has the leading axes {found}, and the input {batch}. They must have the same")
        if overlaps := _operands.check_in_place(self._state, given, result):
            call.take(u, "the input", written=True)  # in place it is a destination too

        loads: list[tuple[Buffer, Buffer]] = []
        source, target = given, result
        if not _operands.is_usable(call, given):
            source = _operands.stand_in(call, given)
            loads.append((source, call.reach(given)))
        if not _operands.is_usable(call, result):
            target, result = _operands.stand_in(call, result), call.reach(result, written=True)
        workspace, peers = self.workspace.buffer, self.workspace.peers
        callbacks = Given()
        is_direct = source is given and target is result
        design = designs[in_place := overlaps and is_direct]
        program = self._program(call, op, batch, design, in_place=in_place, profiled=watch is not None)
        turns = watch(design.steps) if watch else ranges.each(_range_name(design, *step) for step in design.steps)
        callbacks.watch = functools.partial(next, turns, None)
        transform = call.play(program, target, source, workspace, peers, given=callbacks)
        can_fail = self.library.can_fail(list(self.problem.transforms.values()))
        is_repeatable = is_direct and not (can_fail or watch or ranges.are_on())

        def steps() -> Steps[Array]:
            call.keep(source, target, workspace, peers)
            if loads:
                call.ordered()  # after earlier calls on other streams, which may write what these read
            for to, original in loads:
                backend.copy([(to.region(), original.region(), to.nbytes)], call.stream)
            with contextlib.closing(turns):
                yield from transform
            if can_fail:
                yield from call.conclude(callbacks.failure)
            if target is not result:
                backend.copy([(result.region(), target.region(), result.nbytes)], call.stream)
                call.ordered()
            if is_repeatable and not call.captured:
                entry.entry_of(self._state).remember(op, self.calls, out, u, None, program, (program, workspace, peers))
            return out

        return steps()


def _range_name(design: Design, number: int, step: PlannedStep) -> str:
    if isinstance(step, Local):
        return f"stage {number}: {design.stages[number].describe() or 'copy'}"
    return f"stage {number}: {'transpose' if isinstance(step, TransposeChunk) else 'wait'}"


def _needs(designs: _Designs) -> int:
    return max((design.workspace_bytes for pair in designs.values() for design in pair), default=0)
