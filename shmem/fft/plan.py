"""The public plan."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem import _settings
from shmem._arguments import as_ints
from shmem._device.arrays import Array, Buffer
from shmem._device.handles import Handle
from shmem._engine import entry
from shmem._engine.entry import Call
from shmem._protocol.signature import Op
from shmem._protocol.verdict import same_everywhere
from shmem._waiting.progress import Steps
from shmem.errors import ClosedError
from shmem.fft import _operands, _profile, _resample, _tuning
from shmem.fft._fused import calls
from shmem.fft._fused.refusals import refusal
from shmem.fft._fused.trace import Trace
from shmem.fft._implementation import Implementation
from shmem.fft._local.generated.generator import Choices
from shmem.fft._planning import filling, stages
from shmem.fft._planning.problem import Problem, as_problem, real_dtype
from shmem.fft._planning.stages import Cut
from shmem.fft.fused import Fused, Parameters, Result
from shmem.layout._blocks import SelectedGrid, TableDecomposition
from shmem.layout._layout import Layout, as_grid
from shmem.team import Team, _state_of

_Checked = tuple[Problem, Cut | None, Cut | None, Choices | None]
_Lines = Callable[[Problem, Sequence[slice], np.dtype[Any]], list[Array]]


def _as_cut(value: object, name: str, team: Team, shape: tuple[int, ...]) -> Cut | None:
    """A grid keeps its zeros."""
    if value is None:
        return None
    if not isinstance(value, Layout):
        numbers = as_ints(value, name)  # which may run the user's code, whose errors must stay as they are
        try:
            as_grid(numbers, len(shape), team.size)
        except ValueError as error:
            raise ValueError(str(error).replace("grid", name, 1)) from None
        return numbers
    if value.team is not team:
        raise ValueError(f"{name} is a layout of another team")
    if value.global_shape != shape:
        raise ValueError(f"{name} is a layout of shape {value.global_shape}, but {shape} is expected")
    if isinstance(value._blocks, SelectedGrid):
        return value._blocks.as_table()
    return value._blocks if isinstance(value._blocks, TableDecomposition) else value.grid


_FORWARD, _BACKWARD = int(Op.FORWARD), int(Op.BACKWARD)  # plain integers reach native code faster


class Plan(Handle):
    """The Fourier, cosine or sine transform of an array that is distributed over a team.

    By default it is `numpy.fft.fftn`, or for a real dtype `rfftn`. Making, calling and closing a plan are collective,
    and every rank must pass the same arguments. Calls take arrays with any leading axes as a batch.

    Parameters
    ----------
    team : Team
        The ranks that hold the array.
    shape : sequence of int
        The shape of the whole grid, with two or more axes. Without `support` it is the input's.
    dtype : dtype
        The input's: float32, float64, complex64 or complex128. A real one halves the last "fft" axis of `axes` to
        `n // 2 + 1`. Without such an axis the output is real too.
    axes : sequence of int, optional
        The axes to transform. By default all.
    grid : sequence of int or Layout, optional
        The input's ranks per axis, or its layout. Zeros are filled in the way that leaves no rank empty and needs the
        fewest transposes. By default slabs while the ranks fit the axis, then pencils. Only this and `output_grid` can
        split an axis that is not transformed.
    norm : {"backward", "ortho", "forward"}
        As in `scipy.fft`. It scales by the lengths in `shape`, whatever `modes` and `support` are.
    tune : bool
        Time the candidates on this machine, and keep the fastest. `report` shows them. An axis that is whole in
        `input` or `output` without tuning stays whole.
    modes : sequence of int or None, optional
        For each of `axes`, how many modes to keep, or None for all. The output is then that of a plan of this size.
        `forward` drops the other modes, and `backward` takes them as zero. If fewer than all are kept and their number
        is even, the Nyquist mode counts as dropped. A cosine or sine axis keeps its first coefficients.
    kinds : sequence of str, optional
        For each of `axes`: "fft" (the default), "dct1" to "dct4" or "dst1" to "dst4", as `scipy.fft` defines them.
    output_grid : sequence of int or Layout, optional
        Like `grid`, for the output. By default the output stays where the last transform leaves it, unless that
        splits an untransformed axis that is whole in the input.
    support : sequence of int or None, optional
        For each of `axes`, the input's length, or None for all of the axis. Beyond it the field is zero, and is never
        stored, sent or transformed. `forward` is then NumPy's with `s=shape`, and `backward` returns the first points.
        The output has the default layout of the plan without `support`.
    wire : {None, "float32"}
        With "float32", a double-precision plan rounds all that its transposes move to single precision, which halves
        their bytes at a relative error near 3e-8 for each. It still computes in double precision. The largest value
        must lie between 1e-37 * N and 1e38 / N, for a grid of N points. The plan's own precision has no effect.

    Attributes
    ----------
    input, output : Layout
        Which block of the array and of the spectrum each rank holds.
    input_dtype, output_dtype : numpy.dtype
    team, shape, axes, norm, modes, kinds, support
        As given, with the defaults filled in.
    wire : numpy.dtype
        The precision of the transposes: float32 or float64.

    Raises
    ------
    TypeError, ValueError
        On a rank that passes a bad argument. The others raise `MismatchError`, as all do if their arguments differ.
    OutOfMemoryError
        On all ranks, if any has no room for its workspace.

    Examples
    --------
    >>> whole = np.random.default_rng(0).random((8, 6, 10))
    >>> with shmem.fft.Plan(world, whole.shape, "float64") as plan:
    ...     spectrum = plan.forward(world.device.xp.asarray(whole[plan.input.slices]))
    ...     np.allclose(plan.output.gather(spectrum), np.fft.rfftn(whole))
    True

    The 3/2 rule, with a cosine transform along the first axis:

    >>> with shmem.fft.Plan(world, (12, 12, 12), "float64", modes=(8, 8, 8), kinds=("dct2", "fft", "fft")) as plan:
    ...     plan.output.global_shape
    (8, 8, 5)

    A field that is padded with zeros along two axes:

    >>> with shmem.fft.Plan(world, (16, 12, 10), "float64", support=(8, 6, None)) as plan:
    ...     spectrum = plan.forward(world.device.xp.asarray(whole[plan.input.slices]))
    ...     np.allclose(plan.output.gather(spectrum), np.fft.rfftn(whole, plan.shape, plan.axes))
    True
    """

    def __init__(
        self,
        team: Team,
        shape: Sequence[int],
        dtype: Any,
        *,
        axes: Sequence[int] | None = None,
        grid: Sequence[int] | Layout | None = None,
        norm: str = "backward",
        tune: bool = False,
        modes: Sequence[int | None] | None = None,
        kinds: Sequence[str] | None = None,
        output_grid: Sequence[int] | Layout | None = None,
        support: Sequence[int | None] | None = None,
        wire: Any = None,
    ) -> None:
        self.team, self._state = team, _state_of(team)
        self._implementation: Implementation | None = None

        def check(call: Call) -> Steps[_Checked]:
            problem = as_problem(shape, dtype, axes, norm, modes, kinds, support, wire)
            first = _as_cut(grid, "grid", team, problem.field.shape)
            last = _as_cut(output_grid, "output_grid", team, problem.spectrum.shape)
            first, last = filling.filled(problem, team.size, first, last)
            cut = "grid open" if tune and not first else stages.name_cut(first or stages.grids(problem, team.size)[0])
            output = f", output {stages.name_cut(last)}" if last else ""
            setting = _settings.fft_kernels()
            text = f"made Plan({problem}, {cut}{output}, tune {bool(tune)})"
            text += f" with SHMEM_FFT_KERNELS={setting}" * (setting != "auto")

            def steps() -> Steps[_Checked]:
                yield from call.agree()
                yield from same_everywhere(self._state, call.op.label, text, "Every rank must pass the same arguments.")
                return problem, first, last, (yield from _tuning.default_kernels(self._state, problem, setting))

            return steps()

        def make() -> Implementation:
            problem, first, last, kernels = entry.run(self._state, Op.PLAN, None, check)
            self._output_cut, self._chose_grid = last, first is None
            self._tuned: _tuning.Outcome | None = None
            if not tune:
                cut = first or stages.grids(problem, team.size)[0]
                return Implementation(team, problem, _tuning.default_recipe(self._state, problem, cut, kernels), last)
            tuner = _tuning.Tuner(team, problem, first, last, kernels)
            self._tuned = tuner.run()
            tuned = Implementation(team, problem, self._tuned.best, last)
            tuner.workspace.shrink(Op.PLAN)
            return tuned

        implementation = entry.guarded(self._state, Op.PLAN, make)
        self._implementation, self._problem, self._name = implementation, implementation.problem, implementation.name
        self._repeat, self._calls = entry.entry_of(self._state).repeat, implementation.calls
        self.input: Layout = grid if isinstance(grid, Layout) else implementation.input
        self.output: Layout = output_grid if isinstance(output_grid, Layout) else implementation.output
        self.input_dtype: np.dtype[Any] = self._problem.dtype
        self.output_dtype: np.dtype[Any] = self._problem.spectrum.dtype
        self.shape: tuple[int, ...] = self._problem.shape
        self.axes: tuple[int, ...] = self._problem.axes
        self.norm: str = self._problem.norm
        self.modes: tuple[int, ...] = self._problem.modes
        self.kinds: tuple[str, ...] = self._problem.kinds
        self.support: tuple[int, ...] = self._problem.support
        self.wire: np.dtype[Any] = np.dtype(np.float32) if self._problem.is_wired else real_dtype(self.input_dtype)
        self._kept_tables: dict[tuple[_Lines, np.dtype[Any]], list[Buffer]] = {}
        self._state.dependents.add(self)

    def __repr__(self) -> str:
        return self._implementation.name if self._implementation else self._name

    @property
    def workspace_bytes(self) -> int:
        """The symmetric workspace that this rank needs for the largest batch so far; 0 once closed.

        The plans of a team share one workspace, as large as the largest of them needs.
        """
        return self._implementation.workspace_bytes if self._implementation else 0

    @property
    def library_bytes(self) -> int:
        """The work areas of the FFT library and of the generated kernels on this rank; 0 once closed."""
        return self._implementation.library.nbytes if self._implementation else 0

    def report(self) -> str:
        """Describe the plan's choices and memory, and what computes each stage. Not collective.

        It also has the times that tuning measured, and any grid that was faster or would move less data.

        Returns
        -------
        str
        """
        lines = [f"{self}: {self.workspace_bytes} bytes of workspace, {self.library_bytes} for the FFT library"]
        lines += self._implementation.describe() if self._implementation else []
        if self._tuned:
            for recipe, seconds in sorted(self._tuned.seconds.items(), key=lambda trial: trial[1]):
                lines.append(f"  {seconds * 1e3:10.3f} ms forward and back: {recipe}")
            if self._tuned.faster_grid:
                lines.append(
                    f"  grid={self._tuned.faster_grid} was faster, but splits an axis that the default keeps whole"
                )
        problem, output = self._problem, self._output_cut
        if self._chose_grid and self.input.grid:
            own = stages.bytes_moved(stages.stages(problem, self.input.grid, output))
            for grid in stages.thrifty_grids(problem, self.team.size, output)[:1]:
                if (less := stages.bytes_moved(stages.stages(problem, grid, output))) < own:
                    lines.append(
                        f"  grid={grid} splits an untransformed axis: a rank would send {less} bytes, not {own}"
                    )
        return "\n".join(lines)

    def profile(self) -> str:
        """Time each stage and transpose of both directions. Collective.

        It runs on two arrays of its own, and waits after every step, so that nothing overlaps.

        Returns
        -------
        str
            A table, the same on all ranks, of the slowest rank's median time, the most bytes that a rank transforms or
            sends to others, the route, and the slowest rank.

        Raises
        ------
        OutOfMemoryError
            On all ranks, if any has no room for the arrays.
        """
        return entry.guarded(self._state, Op.PROFILE, lambda: _profile.profile(self.team, self._open()))

    def wavenumbers(self, dtype: Any = "int64") -> tuple[Array, ...]:
        """Return the wavenumbers of this rank's output. Not collective.

        Parameters
        ----------
        dtype : dtype
            Of the arrays: signed integers, floats or complex numbers.

        Returns
        -------
        tuple of arrays
            One for each of `axes`, shaped to broadcast against the output: `fftfreq(m) * m` for m modes,
            `rfftfreq(m) * m` on the halved axis, and the coefficient's index on a cosine or sine axis.

        Raises
        ------
        TypeError
            If the dtype cannot hold them.

        Examples
        --------
        >>> with shmem.fft.Plan(world, (4, 6), "complex64") as plan:
        ...     kx, ky = plan.wavenumbers()
        ...     plan.output.gather(kx + 0 * ky)[:, 0].tolist()
        [0, 1, -2, -1]
        """
        return self._tables(Problem.wavenumbers, np.dtype(dtype))

    def weights(self, dtype: Any = None) -> Array:
        """Return how often each mode of this rank's output stands in the full spectrum. Not collective.

        The halved axis counts a mode twice if its conjugate is not stored. A cosine or sine axis counts a mode as it
        stands in the spectrum of the mirrored field: twice, but for the first of "dct1" and "dct2" and the last of
        "dct1" and "dst2". With `norm="ortho"` such an axis is orthogonal, and counts every mode once.

        Over all ranks, the sum of `weights() * abs(forward(u))**2` is then the sum of `abs(u)**2` for "ortho". For
        "forward" it is the mean square of the mirrored field, and for "backward" that times the square of that
        field's number of points. In that mean, points on a wall count half: both ends of "dct1", the first of "dct3",
        the last of "dst3", and the two zeros beyond the ends of "dst1". With `modes` it is the kept modes' share.

        Parameters
        ----------
        dtype : dtype, optional
            Of the array. By default the plan's real dtype.

        Returns
        -------
        array
            The product of the axes' counts, shaped to broadcast against the output.

        Raises
        ------
        TypeError
            If the dtype is not one of numbers, or cannot hold the weights.

        Examples
        --------
        Parseval's theorem:

        >>> whole = np.random.default_rng(0).random((6, 8))
        >>> with shmem.fft.Plan(world, whole.shape, "float64", norm="ortho") as plan:
        ...     energy = plan.weights() * abs(plan.forward(whole[plan.input.slices])) ** 2
        ...     bool(np.isclose(plan.output.gather(energy).sum(), (whole**2).sum()))
        True
        """
        lines = self._tables(Problem.weights, real_dtype(self.input_dtype) if dtype is None else np.dtype(dtype))
        with self._state.backend.current():
            return functools.reduce(operator.mul, lines)

    def _tables(self, lines_of: _Lines, dtype: np.dtype[Any]) -> tuple[Array, ...]:
        """For each of `axes`, a new array along it. A fused function gets stand-ins for arrays that the plan keeps."""
        self._open()
        backend, trace = self._state.backend, self._state.trace()
        if trace is None or (lines_of, dtype) not in self._kept_tables:
            lines = zip(self.axes, lines_of(self._problem, self.output.slices, dtype), strict=True)
            turned = [line[self.output._along(axis)] for axis, line in lines]
            if trace is None:
                with backend.current():
                    return tuple(map(backend.xp.asarray, turned))
            self._kept_tables[lines_of, dtype] = list(map(backend.upload, turned))
        return tuple(map(trace.table, self._kept_tables[lines_of, dtype]))

    def empty_in_place(self, *, batch: int | Sequence[int] = ()) -> tuple[Array, Array]:
        """Allocate an input and an output that share their memory. Collective.

        `forward(u, spectrum)` and `backward(spectrum, u)` then overwrite their input. They take the two arrays whole,
        and raise a `ValueError` for parts such as `u[i]` and `spectrum[i]`, which need not lie in the same bytes.

        Parameters
        ----------
        batch : int or sequence of int
            Leading axes, the same on every rank.

        Returns
        -------
        u, spectrum : array
            Two views of one symmetric allocation, for this rank's blocks of `input` and `output`.

        Raises
        ------
        OutOfMemoryError
            On all ranks, if any has no room.

        Examples
        --------
        >>> with shmem.fft.Plan(world, (4, 6), "float64") as plan:
        ...     u, spectrum = plan.empty_in_place()
        ...     u[...] = 1
        ...     float(plan.output.gather(plan.forward(u, spectrum))[0, 0].real.round())
        24.0
        """
        self._open()
        ends = [(self.input, self.input_dtype), (self.output, self.output_dtype)]
        return entry.guarded(self._state, Op.ALLOCATE, lambda: _operands.empty_in_place(ends, batch))

    def forward(self, u: Array, out: Array | None = None, stream: Any = None) -> Array:
        """Transform from the `input` layout to the `output` layout. Collective.

        Parameters
        ----------
        u : array
            This rank's block, with any leading axes. It stays unchanged, unless the call is in place.
        out : array, optional
            For the result. An overlap with `u` is refused, unless the two are the arrays of `empty_in_place`.
        stream : stream, optional
            Where the work is queued. By default the current stream.

        Returns
        -------
        array
            `out`, or a new local array.

        Raises
        ------
        TypeError, ValueError
            On a rank that passes a wrong dtype or shape; the others raise `MismatchError`. Nothing is cast.
        OutOfMemoryError
            On all ranks, if any has no room for a new batch's workspace or a temporary.
        ClosedError
            If the plan has been closed.
        """
        if self._repeat(_FORWARD, self._calls, out, u, None, stream):
            return out
        return self._call(Op.FORWARD, stream, u, out)

    def backward(self, u: Array, out: Array | None = None, stream: Any = None) -> Array:
        """Transform from the `output` layout back to the `input` layout: the inverse of `forward`. Collective.

        Parameters
        ----------
        u : array
            This rank's block of the spectrum, with any leading axes. It stays unchanged, unless the call is in place.
        out : array, optional
            For the result. An overlap with `u` is refused, unless the two are the arrays of `empty_in_place`.
        stream : stream, optional
            Where the work is queued. By default the current stream.

        Returns
        -------
        array
            `out`, or a new local array.

        Raises
        ------
        TypeError, ValueError, OutOfMemoryError, ClosedError
            As `forward` does.
        """
        if self._repeat(_BACKWARD, self._calls, out, u, None, stream):
            return out
        return self._call(Op.BACKWARD, stream, u, out)

    def convolve(self, u: Array, factor: Array, out: Array | None = None, stream: Any = None) -> Array:
        """Compute `backward(factor * forward(u))` without an array for the spectrum. Collective.

        Parameters
        ----------
        u : array
            This rank's block of `input`, with any leading axes.
        factor : array or number
            It must broadcast to this rank's output, and its product with that must have the `output_dtype`. It may have
            more leading axes than `u`, and so then has the result.
        out : array, optional
            For the result. It may be `u`.
        stream : stream, optional
            Where the work is queued. By default the current stream.

        Returns
        -------
        array
            `out`, or a new local array.

        Raises
        ------
        TypeError, ValueError, OutOfMemoryError, ClosedError
            As `forward` does.

        Examples
        --------
        The derivative of sin(x) along the first axis:

        >>> x = np.arange(8)[:, None] * np.ones(4) * (2 * np.pi / 8)
        >>> with shmem.fft.Plan(world, x.shape, "float64") as plan:
        ...     slope = plan.convolve(np.sin(x)[plan.input.slices], 1j * plan.wavenumbers()[0])
        ...     np.allclose(plan.input.gather(slope), np.cos(x))
        True
        """
        if trace := self._trace("convolve", stream):
            return trace.convolve(u, factor, out)
        return self._run(
            Op.CONVOLVE, stream, lambda call: calls.prepare_convolution(self._open(), call, u, factor, out)
        )

    def resample(self, spectrum: Array, source: Plan, out: Array | None = None, stream: Any = None) -> Array:
        """Return this plan's spectrum of the function whose spectrum another plan has given. Collective.

        Both grids cover the same box, and the plans may differ in `shape`, `modes`, `support`, `norm` and layouts.
        Modes that `source` lacks are zero. Where the numbers of modes differ, the smaller's Nyquist mode is dropped,
        and so is one that either plan counts as dropped. The grid's last mode of "dct1" or "dst2" is a Nyquist mode.

        There is one exception. With "ortho", a "dct1", "dct3" or "dst3" axis has a share of the wall values in every
        coefficient. Where its grid or norm changes, the result has that share as `forward` would give it.

        Parameters
        ----------
        spectrum : array
            This rank's block of `source.output`, with any leading axes. It stays unchanged, unless `out` overlaps it.
        source : Plan
            An open plan on the same team, with the same `axes`, `kinds` and dtype, and the same lengths along the axes
            that are not transformed. It may be this plan.
        out : array, optional
            For the result. It may overlap `spectrum`.
        stream : stream, optional
            Where the work is queued. By default the current stream.

        Returns
        -------
        array
            `out`, or a new local array: this rank's block of `output`.

        Raises
        ------
        TypeError, ValueError
            On a rank that passes a source that does not fit, or a wrong dtype or shape. Nothing is cast.
        MismatchError
            On the other ranks then, and on all if they pass different plans or leading axes.
        OutOfMemoryError
            On all ranks, if any has no room for the result or a temporary.
        ClosedError
            If either plan has been closed.

        Examples
        --------
        A wave that is sampled on 8 points, and then found on 12:

        >>> def wave(n):
        ...     return np.sin(3 * 2 * np.pi / n * np.arange(n))[:, None] * np.ones(4)
        >>> with shmem.fft.Plan(world, (8, 4), "float64") as coarse, shmem.fft.Plan(world, (12, 4), "float64") as fine:
        ...     spectrum = fine.resample(coarse.forward(wave(8)[coarse.input.slices]), coarse)
        ...     np.allclose(fine.input.gather(fine.backward(spectrum)), wave(12))
        True
        """

        def prepare(call: Call) -> Steps[Array]:
            target = self._open()
            if not isinstance(source, Plan):
                raise TypeError(f"source must be the Plan that the spectrum belongs to, not {type(source).__name__}")
            if source.team is not self.team:
                raise ValueError("source is a plan of another team")
            if source._implementation is None:
                raise ClosedError("source has been closed")
            return _resample.prepare(call, target, source._implementation, spectrum, out)

        return entry.run(self._state, Op.RESAMPLE, stream, prepare)

    def fuse(self, function: Callable[Parameters, Result]) -> Fused[Parameters, Result]:
        """Make a function run as a few kernels, with its pointwise work inside this plan's transforms. Not collective.

        The function runs at every call, on stand-ins for its array arguments. On those it may use this plan's
        `forward`, `backward` and `convolve`, NumPy's pointwise functions, anything along leading axes, assignment, and
        `sum`, `min` and `max` over the block as results. New scalars or new values in arrays compile nothing.

        Parameters
        ----------
        function : callable
            Plain array code, with functions spelt `np.`.

        Returns
        -------
        Fused
            Calling it is collective. It returns what `function` would, with new arrays as results, and changes its
            arguments as `function` would. A `TypeError` names anything that cannot be fused, before any has changed.

        Examples
        --------
        A step of the viscous Burgers equation along the first axis:

        >>> with shmem.fft.Plan(world, (12, 12), "float64", modes=(8, 8), norm="forward") as plan:
        ...     @plan.fuse
        ...     def step(u, dt):
        ...         kx, ky = plan.wavenumbers("float64")
        ...         field = plan.backward(u)
        ...         u -= dt * (0.5j * kx * plan.forward(field**2) + 0.01 * (kx**2 + ky**2) * u)
        ...
        ...     u = plan.forward(world.device.xp.ones(plan.input.shape))
        ...     step(u, 0.1)
        ...     float(plan.output.gather(u)[0, 0].real.round(9))
        1.0
        """
        if not callable(function):
            raise TypeError(f"fuse needs a function, not {type(function).__name__}")
        return Fused(self, function)

    def _trace(self, method: str, stream: object) -> Trace | None:
        """That of the fused function which is calling the method, if there is one."""
        trace: Trace | None = self._state.trace()
        if trace and trace.plan is not self:
            raise refusal(f"call the {method} of another plan")
        if trace and stream is not None:
            raise refusal(f"pass stream= to {method}. It runs on the current stream")
        return trace

    def _call(self, op: Op, stream: Any, u: object, out: object) -> Array:
        if trace := self._trace(op.name.lower(), stream):
            return trace.transform(u, out, inverse=op == Op.BACKWARD)
        if out is None and stream is None and self._implementation:
            out = self._implementation.new_result(op, u)
            if out is not None and self._repeat(op, self._calls, out, u, None, None):
                return out
        return self._run(op, stream, lambda call: self._open().prepare(call, op, u, out))

    def _run(self, op: Op, stream: Any, prepare: entry.Prepare[Any]) -> Any:
        implementation = self._implementation
        if implementation is None:
            return entry.run(self._state, op, stream, prepare)  # which tells the other ranks
        return entry.guarded(self._state, op, lambda: implementation.run(op, stream, prepare))

    def _open(self) -> Implementation:
        if self._implementation is None:
            raise ClosedError("the plan has been closed")
        return self._implementation

    def _discard(self) -> None:
        implementation, self._implementation = self._implementation, None
        if implementation is not None:
            implementation.forget_calls()  # now, since a traceback may keep it alive

    def close(self) -> None:
        """Release the workspace, as far as no other plan of the team needs it. Collective and idempotent."""
        implementation, self._implementation = self._implementation, None
        if implementation is not None and self._state.usable:
            entry.guarded(self._state, Op.CLOSE_PLAN, lambda: implementation.release(Op.CLOSE_PLAN))

    def __enter__(self) -> Plan:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            self._discard()  # waits for nobody: the heap takes the workspace back later
