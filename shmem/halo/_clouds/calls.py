"""The checks and the steps of `deposit` and `interpolate`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmem._arguments import as_int, as_ints, brief, nested_shape
from shmem._device.arrays import Array, Buffer, dtype_label
from shmem._engine.call import Call
from shmem._engine.program import Program
from shmem._protocol.signature import Op
from shmem._routes.base import Context
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.halo._clouds.launches import DeviceSweeper
from shmem.halo._clouds.sweeps import HostSweeper, Reach, Sweeper, describe
from shmem.halo._fields import Form
from shmem.halo._ghosts import Ghosts

_ORDERS = {1: "nearest point", 2: "cloud-in-cell", 3: "triangular cloud", 4: "cubic"}


class Clouds:
    """The particles of one call, and the array of the halo that they lie in.

    Unlike a halo's other calls, these have a verdict of the whole team. The host has to wait for the check of the
    positions anyway, and a deposit that only some ranks had made could not be tried again.
    """

    def __init__(
        self,
        call: Call,
        ghosts: Ghosts,
        reaches: tuple[Reach, ...],
        a: Buffer,
        x: object,
        order: object,
        derivative: object,
    ) -> None:
        if call.captured:
            raise UnsupportedError(
                "the host must learn whether the particles fit, so this cannot be captured in a graph"
            )
        if len(reaches) > 3:
            raise ValueError(f"particles have 1 to 3 dimensions, and the layout has {len(reaches)}")
        if a.dtype.char not in "fdFD" or not a.dtype.isnative:
            raise TypeError(
                f"a has dtype {dtype_label(a.dtype)}, but particles need float32, float64 or a complex of those"
            )
        if a.on_host and not a.array.flags.aligned:
            raise ValueError("a is not aligned. Pass a copy")
        self._call, self._ghosts, self._reaches, self._given = call, ghosts, reaches, a
        self._order, self._batch = as_int(order, "order"), a.array.shape[: -len(reaches)]
        if self._order not in _ORDERS:
            raise ValueError(
                f"order {brief(order)} must be one of {', '.join(f'{k} ({v})' for k, v in _ORDERS.items())}"
            )
        self._derivative = _as_derivative(derivative, len(reaches), self._order)
        self._positions = self._take_positions(x)
        self._rows = len(self._positions.array)
        self._a, self._x = call.reach(a, written=True), self._readable(self._positions, "x")

    def _take_positions(self, x: object) -> Buffer:
        ndim = len(self._reaches)

        def check_shape(shape: tuple[int, ...]) -> None:
            if len(shape) != 2 or shape[1] != ndim:
                raise ValueError(f"x has shape {shape}, but (n, {ndim}) is expected: a row for each particle")

        if isinstance(x, list | tuple):
            check_shape(nested_shape(x) if x else (0, ndim))  # before it is copied
            x = 1.0 * np.asarray(x).reshape(-1, ndim)  # whole numbers too
        given = self._call.take(x, "x")
        if given.dtype.char not in "fd":
            raise TypeError(
                f"x has dtype {dtype_label(given.dtype)}, but float32 or float64 is expected. Nothing is cast"
            )
        check_shape(given.array.shape)
        return given

    def _take_values(self, values: object, name: str, *, written: bool = False) -> Buffer:
        """The particles' weights or results, which have the field's dtype."""
        given, dtype = self._call.take(values, name, written=written), self._a.dtype
        if given.dtype != dtype:
            raise TypeError(f"{name} has dtype {dtype_label(given.dtype)}, but {dtype} is expected. Nothing is cast")
        return given

    def _take_weights(self, weights: Any) -> Buffer:
        call, dtype, shape = self._call, self._a.dtype, (self._rows, *self._batch)
        if isinstance(weights, numbers.Number | np.bool_):
            weights = _as_weight(weights, dtype)
            with call.backend.current(), call.stream:
                weights = call.backend.xp.full((), weights, dtype)
        given = self._take_values(weights, "weights")
        if given.array.shape not in ((), shape):
            raise ValueError(f"weights has shape {given.array.shape}, but a scalar or {shape} is expected: (n, *batch)")
        return self._readable(given, "weights")

    def _take_result(self, out: object, shape: tuple[int, ...]) -> Buffer:
        call, dtype = self._call, self._a.dtype
        if out is None:
            with call.backend.current(), call.stream:
                call.keep(values := Buffer(call.backend.xp.empty(shape, dtype)))
            return values
        given = self._take_values(out, "out", written=True)
        if given.array.shape != shape:
            raise ValueError(f"out has shape {given.array.shape}, but {shape} is expected")
        if given.overlaps(self._given) or given.overlaps(self._positions):
            raise ValueError("out overlaps a or x in memory. Pass a separate array")
        if given.on_host and not given.array.flags.aligned:
            raise ValueError("out is not aligned")
        return call.reach(given, written=True)

    def _readable(self, given: Buffer, name: str) -> Buffer:
        if given.overlaps(self._given):
            raise ValueError(f"{name} and a overlap in memory. Pass a copy")
        if given.on_host and not (given.array.flags.aligned and given.dtype.isnative):
            given = self._call.take(given.array.astype(given.dtype.newbyteorder("=")), name)
        return self._call.reach(given)

    def _sweeper(self, values: Buffer, work: str) -> Sweeper | None:
        """None if there is no particle."""
        if not self._rows:
            return None
        if any(reach.stop - reach.start < self._order for reach in self._reaches):
            raise self._misfit(0)
        call, arrays = self._call, (self._a, self._x, values)
        strides = (each.array.strides for each in arrays)
        cloud = self._reaches, self._order, self._derivative
        sweep = describe(*cloud, self._a.dtype, self._x.dtype.itemsize, self._batch, *strides)
        return DeviceSweeper(sweep, *arrays, work, call) if call.backend.cupy else HostSweeper(sweep, *arrays, work)

    def _program(self, add_steps: Callable[[Program, Form], None], *, gradient: bool = False) -> Program:
        call, ghosts, a = self._call, self._ghosts, self._a
        form = Form.of(a.dtype, self._batch, a.array.strides, a.address)

        def build() -> Program:
            derived = f", derivative={self._derivative}" if any(self._derivative) else ""
            options = f" with order={self._order}{derived}{' and gradient' if gradient else ''}"
            program = ghosts.new_program(call.op, [form], options, continues=call.op == Op.DEPOSIT)
            add_steps(program, form)
            return program

        return call.compiled((int(call.op), tuple(form), self._order, self._derivative, gradient), build, ghosts.owner)

    def _add_deposit(self, program: Program, form: Form) -> None:
        """The steps that follow the verdict. They are given the sweeper."""
        ghosts, axes = self._ghosts, range(len(self._reaches))
        ghosts.add_clearing(program, form, axes)
        program.call(_deposit_given)
        ghosts.add_exchanges(program, Op.ACCUMULATE, [form])
        # No update overwrites the ghosts beyond a wall, so `interpolate` would find the dropped weight there.
        ghosts.add_clearing(program, form, [axis for axis in axes if not self._reaches[axis].period])

    def _add_update(self, program: Program, form: Form) -> None:
        self._ghosts.add_exchanges(program, Op.UPDATE, [form])

    def deposit(self, weights: object) -> Steps[None]:
        """Checks the weights, and returns the steps."""
        call, sweeper = self._call, self._sweeper(self._take_weights(weights), "deposit")
        program = self._program(self._add_deposit)

        def steps() -> Steps[None]:
            if sweeper and (row := (yield from sweeper.check())) is not None:
                raise (yield from call.refuse(self._misfit(row)))
            yield from call.agree(program.account.signature, program.account.detail)
            yield from call.play(program, self._a, None, given=sweeper if self._a.size else None)

        return steps()

    def interpolate(self, gradient: object, out: object) -> Steps[Array]:
        """Allocates or checks the result, and returns the steps."""
        call = self._call
        if not isinstance(gradient, bool | np.bool_):
            raise TypeError(f"gradient must be True or False, not {brief(gradient)}")
        shape = (self._rows, *self._batch, len(self._reaches)) if gradient else (self._rows, *self._batch)
        values = self._take_result(out, shape)
        sweeper = self._sweeper(values, "gradient" if gradient else "interpolate")
        program = self._program(self._add_update, gradient=bool(gradient))

        def steps() -> Steps[Array]:
            yield from call.play(program, self._a, None, awaited=True)
            row = (yield from sweeper.interpolate() if values.size else sweeper.check()) if sweeper else None
            yield from call.conclude(None if row is None else self._misfit(row), checking=True)
            return values.array if out is None else out

        return steps()

    def _misfit(self, row: int) -> ValueError:
        call = self._call
        with call.backend.current(), call.stream:
            position = self._positions.array[row].tolist()
        return ValueError(f"x[{row}] is {position}, {_why_not(position, self._reaches, self._order)}")


def _deposit_given(context: Context) -> None:
    if isinstance(context.given, Sweeper):
        context.given.deposit()


def _as_derivative(given: object, ndim: int, order: int) -> tuple[int, ...]:
    """From the `order`-th on, all derivatives are zero."""
    counts = (0,) * ndim if given is None else as_ints(given, "derivative")
    if len(counts) != ndim or min(counts) < 0:
        raise ValueError(f"derivative {brief(given)} must have a count of 0 or more for each of the {ndim} axes")
    return tuple(min(count, order) for count in counts)


def _as_weight(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "c" and isinstance(value, complex | np.complexfloating):
        raise TypeError(f"weights is complex, but a has dtype {dtype}")
    largest = float(np.finfo(dtype).max)
    if any(largest < abs(part) < math.inf for part in (value.real, value.imag)):
        raise ValueError(f"weights {brief(value)} is too large for {dtype}")
    return dtype.type(value)


def _why_not(position: Sequence[float], reaches: Sequence[Reach], order: int) -> str:
    if not all(map(math.isfinite, position)):
        return "which is not finite"
    for axis, (x, reach) in enumerate(zip(position, reaches, strict=True)):
        low, high = reach.positions(order)
        if high <= low:
            return f"but along axis {axis} this rank's block and ghosts are shorter than a cloud of order {order}"
        if not low <= (low + (math.fmod(x, reach.period) - low) % reach.period if reach.period else x) < high:
            images = f", or by multiples of {reach.period} from there" if reach.period else ""
            return (
                f"where a cloud of order {order} does not fit this rank's block and ghosts. Along axis {axis} it must "
                f"lie in [{low}, {high}){images}. Migrate the particles to layout.locate(x), or widen the halo"
            )
    return f"where a cloud of order {order} does not fit this rank's block and ghosts"
