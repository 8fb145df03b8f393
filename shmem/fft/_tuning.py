"""The recipe of a plan: by rule of thumb, or by timing the candidates on this machine."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from shmem._comm import mpi
from shmem._device.arrays import Array
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._engine.state import TeamState
from shmem._protocol.signature import Op
from shmem._waiting.progress import Steps
from shmem.errors import OutOfMemoryError
from shmem.fft._implementation import Implementation
from shmem.fft._local import runtime
from shmem.fft._local.generated.generator import Choices
from shmem.fft._local.generated.source import Line, usual_values
from shmem.fft._planning import stages
from shmem.fft._planning.problem import Form, Problem
from shmem.fft._planning.stages import Cut
from shmem.fft._planning.steps import Recipe
from shmem.fft._workspace import Workspace, maximum
from shmem.system import progress_bar
from shmem.team import Team, _state_of

_CACHED_CHUNK = 1 << 20  # bytes that a core's cache holds between a transform and its exchange
_CHUNKS = (1, 2, 4, 8, 32, 128)
_GPU_CHUNK_MEGABYTES = 128  # a smaller chunk's waits take longer than the transforms that it hides
_GENERATED_ELEMENTS = 1 << 15  # in the whole array, below which compiling would never pay
_MAX_GRIDS = 4
_ROUNDS = 5
_TRIAL_SECONDS = 1.0  # after which a slow candidate gets no further round


class Outcome(NamedTuple):
    """What tuning has found."""

    best: Recipe
    seconds: dict[Recipe, float]
    """The slowest rank's median for a forward and a backward transform; infinite if memory ran out."""
    faster_grid: Cut | None
    """A grid that beat the others, but splits an axis that the default keeps whole."""


def _megabytes(problem: Problem, size: int) -> int:
    return max(problem.field.nbytes, problem.spectrum.nbytes) // size // _CACHED_CHUNK


def default_kernels(state: TeamState, problem: Problem, setting: str) -> Steps[Choices | None]:
    """Collective. None for the FFT library alone."""
    is_small = math.prod(problem.shape) < _GENERATED_ELEMENTS
    if not state.backend.cupy or setting == "library" or (setting == "auto" and is_small):
        return None
    (negative,) = yield from state.maximum(Op.PLAN.label, [-runtime.shared_bytes(state.backend)])
    return Choices(-negative)


def default_recipe(
    state: TeamState, problem: Problem, grid: Cut, kernels: Choices | None, via: str | None = None
) -> Recipe:
    megabytes = _megabytes(problem, state.size)
    if kernels and not any(Line(t, problem.dtype, problem.norm).is_supported for t in problem.transforms.values()):
        kernels = None
    if state.distant or via:
        chunks = megabytes // (_GPU_CHUNK_MEGABYTES if state.backend.cupy else 4)
        return Recipe(grid, min(max(chunks, 1), 4), via, kernels=kernels)
    return Recipe(grid, 1 if state.backend.cupy else min(max(megabytes, 1), 256), kernels=kernels)


class Tuner:
    """Times the candidate recipes, all with one workspace and one pair of arrays.

    MPI caches its mappings of memory that it has seen, so what a candidate freed might stay in use.
    """

    def __init__(
        self, team: Team, problem: Problem, cut: Cut | None, output: Cut | None, kernels: Choices | None
    ) -> None:
        self._kernels = kernels
        self._team, self._state, self._problem, self._output = team, _state_of(team), problem, output
        self._grids: list[Cut] = [*stages.grids(problem, team.size)[:_MAX_GRIDS]] if cut is None else [cut]
        # A program may work along any axis that the default keeps whole. Other grids are timed only for the report.
        self._eligible = [grid for grid in self._grids if stages.keeps_whole(problem, grid, self._grids[0], output)]
        self._seconds: dict[Recipe, float] = {}
        self._arrays: list[Array] = []
        self.workspace = Workspace.of(team)

    def run(self) -> Outcome:
        """Tries grids, then the other choices in turn on the best so far."""
        state, problem = self._state, self._problem
        with contextlib.suppress(OutOfMemoryError):  # then each candidate finds out for itself
            self._reserve()
        best = self._best_of([default_recipe(state, problem, grid, self._kernels) for grid in self._grids])
        fastest = min(self._seconds, key=self._seconds.__getitem__)
        faster_grid = None if fastest.grid in self._eligible else fastest.grid
        if best.kernels:
            best = self._best_kernels(best, best.kernels)
        if state.size > 1:
            best = self._best_of(
                [default_recipe(state, problem, best.grid, best.kernels, via) for via in self._other_routes()]
            )
            most = max(_megabytes(problem, state.size), 1)
            best = self._best_of([best._replace(chunks=chunks) for chunks in _CHUNKS if chunks <= most])
        uses_mpi = state.distant or best.via
        if uses_mpi and best.chunks > 1 and len(stages.stages(problem, best.grid, self._output)) > 2:
            best = self._best_of([best._replace(landings=2)])
        self._arrays.clear()
        return Outcome(best, self._seconds, faster_grid)

    def _best_kernels(self, best: Recipe, usual: Choices) -> Recipe:
        """Other shapes of the kernels; then the FFT library for each stage, and for all."""
        values = usual_values(self._state.backend.name, self._problem.dtype)
        others = [n for n in (max(values // 2, 8), min(values * 2, 32)) if n != values]
        best = self._best_of([best._replace(kernels=usual._replace(values=n)) for n in others])
        best = self._best_of([best._replace(kernels=(best.kernels or usual)._replace(two_axes=False))])
        working = [stage for stage in stages.stages(self._problem, best.grid, self._output) if stage.transforms]
        for stage in working if len(working) > 1 else ():
            kernels = best.kernels or usual
            axes = (*kernels.library_axes, *(t.axis for t in stage.transforms))
            if len(axes) < len(self._problem.axes):
                best = self._best_of([best._replace(kernels=kernels._replace(library_axes=axes))])
        return self._best_of([default_recipe(self._state, self._problem, best.grid, None)])

    def _reserve(self) -> None:
        paths = [stages.stages(self._problem, grid, self._output) for grid in self._grids]
        forms = [stages.largest(s.cut, form) for path in paths for s in path for form in (s.before, s.after)]
        nbytes = max(form.nbytes for form in forms)

        def allocate(call: Call) -> Steps[tuple[int, int | None]]:
            with call.backend.current():
                arrays = [call.backend.xp.empty(nbytes, "u1") for _ in range(2)]

            def steps() -> Steps[tuple[int, int | None]]:
                yield from call.agree()
                self._arrays = arrays
                return (yield from self.workspace.survey(call.op.label, int(1.1 * nbytes)))

            return steps()

        _, grow_to = entry.run(self._state, Op.PLAN, None, allocate)
        if grow_to is not None:
            self.workspace.resize(Op.PLAN, grow_to)

    def _best_of(self, recipes: Sequence[Recipe]) -> Recipe:
        untried = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self._seconds]
        for recipe in progress_bar(self._team, untried, desc="tuning", leave=False, unit="plan"):
            self._seconds[recipe] = self._time(recipe)
        return min((recipe for recipe in self._seconds if recipe.grid in self._eligible), key=self._seconds.__getitem__)

    def _other_routes(self) -> list[str]:
        """Empty if the user fixed the route. The worker may run the transposes, so MPI must allow threads."""
        world = self._state.world
        if maximum(self._state, Op.PLAN, int(not mpi.has_threads()))[0] or world.settings.transport != "auto":
            return []
        routes = {"mpi": world.topology.mpi_takes_arrays, "staged": world.backend.name != "host"}
        return [route for route, works in routes.items() if works]

    def _time(self, recipe: Recipe) -> float:
        state, problem = self._state, self._problem
        if not self._arrays:
            return math.inf
        try:
            implementation = Implementation(self._team, problem, recipe, self._output)
        except OutOfMemoryError:
            return math.inf
        forms = (
            Form(implementation.input.shape, problem.dtype),
            Form(implementation.output.shape, problem.spectrum.dtype),
        )
        with state.backend.current():
            u, spectrum = (
                a[: f.nbytes].view(f.dtype).reshape(f.shape) for a, f in zip(self._arrays, forms, strict=True)
            )
            u.fill(1)
        times: list[float] = []
        while len(times) < 2 or (len(times) <= _ROUNDS and sum(times) < _TRIAL_SECONDS):
            self._team.barrier()
            start = time.perf_counter_ns()
            entry.run(state, Op.FORWARD, None, lambda call: implementation.prepare(call, Op.FORWARD, u, spectrum))
            entry.run(state, Op.BACKWARD, None, lambda call: implementation.prepare(call, Op.BACKWARD, spectrum, u))
            state.backend.finish(state.backend.stream(None))
            times.append(maximum(state, Op.PLAN, time.perf_counter_ns() - start)[0] / 1e9)
        del self.workspace.needs[implementation]
        return statistics.median(times[1:])  # the first round warms up
