"""The recipe of a plan: by rule of thumb, or by timing the candidates on this machine."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from shmem.fft._local.generated.lines import Line
from shmem.fft._planning import stages
from shmem.fft._planning.problem import Form, Problem, complex_dtype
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
_ROUND_SECONDS = 0.004  # of calls back to back, as a solver makes them
_MARGIN = 0.98  # of the best time so far, which a candidate must beat: less may be chance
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
    own = runtime.target_of(state.backend)
    sizes = own.shared_bytes, own.cache_bytes, own.multiprocessors
    shared, cache, count = yield from state.maximum(Op.PLAN.label, [-size for size in sizes])
    return Choices(own._replace(shared_bytes=-shared, cache_bytes=-cache, multiprocessors=-count))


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
        self._best: Recipe | None = None
        self._arrays: list[Array] = []
        self.workspace = Workspace.of(team)

    def run(self) -> Outcome:
        """Tries grids, then the other choices in turn on the best so far."""
        state, problem = self._state, self._problem
        with contextlib.suppress(OutOfMemoryError):  # then each candidate finds out for itself
            self._reserve()
        default = default_recipe(state, problem, self._grids[0], self._kernels)
        best = self._best_of([default_recipe(state, problem, grid, self._kernels) for grid in self._grids])
        fastest = min(self._seconds, key=self._seconds.__getitem__)
        faster_grid = fastest.grid if self._seconds[fastest] < _MARGIN * self._seconds[best] else None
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
        if best != default and math.isfinite(self._seconds[default]):
            # The least of many times is partly luck, and the machine may have warmed up since the first.
            self._seconds.update(zip((default, best), self._time(default, best), strict=True))
            best = best if self._seconds[best] < _MARGIN * self._seconds[default] else default
        self._arrays.clear()
        return Outcome(best, self._seconds, faster_grid)

    def _best_kernels(self, best: Recipe, usual: Choices) -> Recipe:
        """Other shapes of the kernels; then the FFT library for each stage, and for all."""

        def varied(**choices: Any) -> Recipe:
            return best._replace(kernels=Choices((best.kernels or usual).target._replace(**choices)))

        most = usual.target.most_values(complex_dtype(self._problem.dtype).itemsize)
        best = self._best_of([varied(rings=False), varied(rings=True)])
        best = self._best_of([varied(values=most * 3 // 4), varied(values=most // 2)])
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
            (seconds,) = self._time(recipe)
            self._seconds[recipe] = seconds
            if recipe.grid in self._eligible and (not self._best or seconds < _MARGIN * self._seconds[self._best]):
                self._best = recipe
        assert self._best
        return self._best

    def _other_routes(self) -> list[str]:
        """Empty if the user fixed the route. The worker may run the transposes, so MPI must allow threads."""
        world = self._state.world
        if maximum(self._state, Op.PLAN, int(not mpi.has_threads()))[0] or world.settings.transport != "auto":
            return []
        routes = {"mpi": world.topology.mpi_takes_arrays, "staged": world.backend.name != "host"}
        return [route for route, works in routes.items() if works]

    def _time(self, *recipes: Recipe) -> list[float]:
        """Each one's median, from rounds in which they take turns. Infinite if memory ran out."""
        implementations: list[Implementation] = []
        try:
            for recipe in recipes if self._arrays else ():
                implementations.append(Implementation(self._team, self._problem, recipe, self._output))
            calls = list(map(self._there_and_back, implementations))
            for call in calls:  # which warms up, and leaves the calls for native code to repeat
                self._round(call, 1)
            counts = [math.ceil(_ROUND_SECONDS / self._round(call, 1)) for call in calls]
            rounds: list[list[float]] = []
            while calls and len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _TRIAL_SECONDS * len(calls):
                rounds.append(list(map(self._round, calls, counts)))
            return list(map(statistics.median, zip(*rounds, strict=True))) or [math.inf] * len(recipes)
        except OutOfMemoryError:
            return [math.inf] * len(recipes)
        finally:
            for implementation in implementations:
                implementation.forget_calls()
                del self.workspace.needs[implementation]

    def _there_and_back(self, implementation: Implementation) -> Callable[[], None]:
        state, repeat = self._state, entry.entry_of(self._state).repeat
        forms = [Form(layout.shape, dtype) for layout, dtype in implementation.ends]
        with state.backend.current():
            u, spectrum = (
                a[: f.nbytes].view(f.dtype).reshape(f.shape) for a, f in zip(self._arrays, forms, strict=True)
            )
            u.fill(1)

        def transform(op: Op, source: Array, target: Array) -> None:
            if not repeat(int(op), implementation.calls, target, source, None, None):
                implementation.run(op, None, lambda call: implementation.prepare(call, op, source, target))

        def call() -> None:
            transform(Op.FORWARD, u, spectrum)
            transform(Op.BACKWARD, spectrum, u)

        return call

    def _round(self, call: Callable[[], None], count: int) -> float:
        """The slowest rank's seconds for each call."""
        state = self._state
        self._team.barrier()
        start = time.perf_counter_ns()
        for _ in range(count):
            call()
        state.backend.finish(state.backend.stream(None))
        return maximum(state, Op.PLAN, time.perf_counter_ns() - start)[0] / 1e9 / count
