"""The differentiable operations, with their checks, adjoints and batching rules, written once for all frameworks.

An operation that has a derivative is linear over the real numbers in its first array. So it is its own derivative, and
its adjoint, for the inner product Re Σ conj(a) b over all ranks, carries gradients. Those on particles also take the
positions.
"""

from __future__ import annotations

import abc
import math
import numbers
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

import numpy as np

from shmem import Halo, Layout, Team, Transpose
from shmem.fft import Plan

T = TypeVar("T")

Array = Any
"""An array of the framework's."""

Form = tuple[tuple[int, ...], Any]
"""A shape, and one of the framework's dtypes."""

Apply = Callable[..., Array]
"""`apply(operation, *arrays)` is the operation as a function that the framework can differentiate in turn."""


class Framework(Protocol):
    """What the operations need of a framework, besides operators, indexing and the methods that all arrays share."""

    @property
    def place(self) -> Hashable:
        """Constants are kept for each place."""

    def dtype(self, dtype: np.dtype[Any]) -> Any: ...

    def constant(self, values: Any) -> Array:
        """From a NumPy array."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def copy(self, x: Array) -> Array: ...

    def pad(self, halo: Halo, x: Array) -> Array:
        """A new array with ghosts. Those beyond a wall are zero, and the others may hold anything."""

    def cast(self, x: Array, dtype: Any) -> Array: ...

    def stack(self, arrays: Sequence[Array], axis: int) -> Array: ...

    def call(self, operation: Operation, written: Sequence[Array], read: Sequence[Array]) -> Array:
        """Runs `operation.collective(stream, *written, *read)`, and returns the first array as that leaves it.

        The written arrays come straight from `empty`, `zeros`, `copy` or `pad`.
        """


def expect(value: T, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"the first argument must be a {kind.__name__}, not {type(value).__name__}")
    return value


class Refused:
    """Takes the place of an array, and raises inside the collective call, which then tells the other ranks."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getitem__(self, index: object) -> Refused:
        return self

    def __dlpack__(self, **options: object) -> NoReturn:
        raise self._error

    __dlpack_device__ = __dlpack__


@dataclass(frozen=True)
class Operation(abc.ABC):
    """One collective call, as a function from this rank's arrays to a new one. It is a hashable value."""

    subject: Any
    """The plan, transpose, halo or team."""

    is_real: ClassVar[bool] = True
    """Whether its coefficients are, so that its adjoint is also its transpose."""

    @property
    @abc.abstractmethod
    def team(self) -> Team: ...

    @property
    @abc.abstractmethod
    def adjoint(self) -> Operation: ...

    @property
    def linearized(self) -> Operation:
        """What carries a tangent of the first array."""
        return self

    @abc.abstractmethod
    def result(self, framework: Framework, *arrays: Array) -> Form:
        """Checks the arrays by their shapes and dtypes alone."""

    @abc.abstractmethod
    def collective(self, stream: Any, /, *arrays: Any) -> None:
        """Makes shmem's call, on arrays that it takes."""

    def run(self, framework: Framework, *arrays: Array) -> Array:
        """Checks the arrays, and returns the result through one `framework.call`."""
        return framework.call(self, [framework.empty(*self.result(framework, *arrays))], arrays)

    def batched(self, framework: Framework, apply: Apply, x: Array, *positions: Array) -> Array:
        """The results for all samples along the first axis of `x`, along their own first axis, from one call."""
        return apply(self, x)

    def refuse(self, error: Exception, stream: Any = None) -> NoReturn:
        """Raises in place of the call, so that the other ranks raise in theirs."""
        refused = Refused(error)
        self.collective(stream, refused, refused, refused)  # as many arrays as any call takes
        raise error


def _leading_axes(
    framework: Framework, x: Array, shape: tuple[int, ...], dtype: np.dtype[Any], name: str = "x"
) -> tuple[int, ...]:
    _check_dtype(framework, x, dtype, name)
    if tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must end in {shape}, the shape of this rank's block")
    return tuple(x.shape[: -len(shape)])


def _check_dtype(framework: Framework, x: Array, dtype: np.dtype[Any], name: str) -> None:
    if x.dtype != (expected := framework.dtype(dtype)):
        raise TypeError(f"{name} has dtype {x.dtype}, but {expected} is expected. Nothing is cast")


# Teams


@dataclass(frozen=True)
class _OfTeam(Operation):
    subject: Team

    @property
    def team(self) -> Team:
        return self.subject

    @property
    def adjoint(self) -> Operation:
        return self.linearized

    def result(self, framework: Framework, *arrays: Array) -> Form:
        return tuple(arrays[0].shape), arrays[0].dtype


@dataclass(frozen=True)
class Allreduce(_OfTeam):
    op: str = "sum"

    @property
    def linearized(self) -> Operation:
        if self.op != "sum":
            raise TypeError(
                f"allreduce with op={self.op!r} has no derivative. Detach its argument, or stop its gradient"
            )
        return self

    def result(self, framework: Framework, *arrays: Array) -> Form:
        if not isinstance(self.op, str):
            raise TypeError(f"op must be a name such as 'sum' or 'max', not {type(self.op).__name__}")
        return super().result(framework, *arrays)

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        self.subject.allreduce(arrays[0], arrays[1], self.op, stream)


class Alltoall(_OfTeam):
    def result(self, framework: Framework, *arrays: Array) -> Form:
        if (size := math.prod(arrays[0].shape)) % self.subject.size:
            raise ValueError(f"x has {size} elements, which do not make {self.subject.size} equal blocks")
        return super().result(framework, *arrays)

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        self.subject.alltoall(arrays[0], arrays[1], stream)

    def batched(self, framework: Framework, apply: Apply, x: Array, *positions: Array) -> Array:
        blocks = x.reshape(x.shape[0], self.subject.size, math.prod(x.shape[1:]) // self.subject.size)
        return apply(self, blocks.swapaxes(0, 1)).swapaxes(0, 1).reshape(x.shape)


# Layouts

_reverses: weakref.WeakKeyDictionary[Transpose, Transpose] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Move(Operation):
    """A transpose, or its reverse."""

    subject: Transpose
    reverse: bool = False

    @property
    def team(self) -> Team:
        return self.subject.source.team

    @property
    def adjoint(self) -> Operation:
        return Move(self.subject, not self.reverse)

    def result(self, framework: Framework, *arrays: Array) -> Form:
        ends, (x,) = (self.subject.source.shape, self.subject.target.shape), arrays
        return (*_leading_axes(framework, x, ends[self.reverse], self.subject.dtype), *ends[not self.reverse]), x.dtype

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        transpose = self.subject
        if self.reverse and transpose not in _reverses:
            _reverses[transpose] = Transpose(transpose.target, transpose.source, transpose.dtype)
        (_reverses[transpose] if self.reverse else transpose)(arrays[0], arrays[1], stream)


@dataclass(frozen=True)
class _OfHalo(Operation):
    subject: Halo

    @property
    def team(self) -> Team:
        return self.subject.layout.team


class Pad(_OfHalo):
    @property
    def adjoint(self) -> Operation:
        return Fold(self.subject)

    def result(self, framework: Framework, *arrays: Array) -> Form:
        halo, (x,) = self.subject, arrays
        return (*_leading_axes(framework, x, halo.layout.shape, halo.dtype), *halo.shape), x.dtype

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        self.subject.update(arrays[0], stream)

    def run(self, framework: Framework, *arrays: Array) -> Array:
        self.result(framework, *arrays)
        return framework.call(self, [framework.pad(self.subject, *arrays)], [])


class Fold(_OfHalo):
    """Adds the ghosts to the cells that they mirror, and drops them."""

    @property
    def adjoint(self) -> Operation:
        return Pad(self.subject)

    def result(self, framework: Framework, *arrays: Array) -> Form:
        halo, (x,) = self.subject, arrays
        return (*_leading_axes(framework, x, halo.shape, halo.dtype), *halo.layout.shape), x.dtype

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        self.subject.accumulate(arrays[0], stream)

    def run(self, framework: Framework, *arrays: Array) -> Array:
        self.result(framework, *arrays)
        return framework.copy(framework.call(self, [framework.copy(*arrays)], [])[self.subject.interior])


# Particles


@dataclass(frozen=True)
class Clouds(_OfHalo):
    """Takes a field or the particles' values, and then the positions. Derivatives by those are of this kind again."""

    order: int
    derivative: tuple[int, ...]
    """How often the clouds are differentiated along each axis."""
    gradient: bool = False
    """Whether the values have a last axis more, along which the clouds are differentiated once more by each axis."""

    @classmethod
    def plain(cls, halo: Halo, order: Any) -> Clouds:
        return cls(halo, order, (0,) * len(expect(halo, Halo).shape))

    @abc.abstractmethod
    def tangent(self, framework: Framework, apply: Apply, x: Array, positions: Array, shift: Array) -> Array:
        """The change of the result when the positions change by `shift`."""

    @abc.abstractmethod
    def by_positions(self, framework: Framework, apply: Apply, x: Array, positions: Array, g: Array) -> Array:
        """The gradient by the positions, given `g`, the gradient by the result."""

    def _check(self, framework: Framework, positions: Array) -> None:
        ndim = len(self.derivative)
        if isinstance(self.order, bool) or not isinstance(self.order, numbers.Integral):
            raise TypeError(f"order must be an integer, not {type(self.order).__name__}")
        if self.order not in (1, 2, 3, 4):
            raise ValueError(f"order {self.order} must be 1, 2, 3 or 4")
        if len(positions.shape) != 2 or positions.shape[1] != ndim:
            raise ValueError(
                f"x has shape {tuple(positions.shape)}, but (n, {ndim}) is expected: a row for each particle"
            )
        if not any(positions.dtype == framework.dtype(np.dtype(name)) for name in ("float32", "float64")):
            raise TypeError(f"x has dtype {positions.dtype}, but float32 or float64 is expected. Nothing is cast")

    def _once_more(self) -> list[Clouds]:
        """The same operation, with the clouds differentiated once more by each axis."""
        steps = range(len(self.derivative))
        return [replace(self, derivative=tuple(n + (i == k) for i, n in enumerate(self.derivative))) for k in steps]


def _per_row(column: Array, like: Array) -> Array:
    return column.reshape(like.shape[0], *[1] * (len(like.shape) - 1))


class Interpolate(Clouds):
    @property
    def adjoint(self) -> Deposit:
        return Deposit(self.subject, self.order, self.derivative, self.gradient)

    def result(self, framework: Framework, *arrays: Array) -> Form:
        halo, (field, positions) = self.subject, arrays
        self._check(framework, positions)
        batch = _leading_axes(framework, field, halo.layout.shape, halo.dtype, "field")
        return (positions.shape[0], *batch, *([len(halo.shape)] if self.gradient else [])), field.dtype

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        values, padded, positions = arrays
        options = {"order": self.order, "derivative": self.derivative, "gradient": self.gradient}
        self.subject.interpolate(padded, positions, out=values, stream=stream, **options)  # type: ignore[arg-type]

    def run(self, framework: Framework, *arrays: Array) -> Array:
        values, padded = framework.empty(*self.result(framework, *arrays)), framework.pad(self.subject, arrays[0])
        return framework.call(self, [values, padded], arrays[1:])

    def batched(self, framework: Framework, apply: Apply, x: Array, *positions: Array) -> Array:
        return apply(self, x, *positions).swapaxes(0, 1)

    def _slopes(self, apply: Apply, field: Array, positions: Array) -> list[Array]:
        """The result's derivatives by each coordinate of its own particle."""
        if self.gradient:
            return [apply(operation, field, positions) for operation in self._once_more()]
        slopes = apply(replace(self, gradient=True), field, positions)
        return [slopes[..., axis] for axis in range(len(self.derivative))]

    def tangent(self, framework: Framework, apply: Apply, x: Array, positions: Array, shift: Array) -> Array:
        shift = framework.cast(shift, x.dtype)
        terms = [slope * _per_row(shift[:, k], slope) for k, slope in enumerate(self._slopes(apply, x, positions))]
        return sum(terms[1:], terms[0])

    def by_positions(self, framework: Framework, apply: Apply, x: Array, positions: Array, g: Array) -> Array:
        rows = positions.shape[0], math.prod(g.shape[1:])
        columns = [(g.conj() * slope).real.reshape(rows).sum(1) for slope in self._slopes(apply, x, positions)]
        return framework.cast(framework.stack(columns, 1), positions.dtype)


class Deposit(Clouds):
    @property
    def adjoint(self) -> Interpolate:
        return Interpolate(self.subject, self.order, self.derivative, self.gradient)

    def result(self, framework: Framework, *arrays: Array) -> Form:
        halo, (weights, positions) = self.subject, arrays
        self._check(framework, positions)
        _check_dtype(framework, weights, halo.dtype, "weights")
        if not weights.shape or weights.shape[0] != positions.shape[0]:
            rows = positions.shape[0]
            raise ValueError(f"weights has shape {tuple(weights.shape)}, but a scalar or ({rows}, *batch) is expected")
        return (*weights.shape[1 : -1 if self.gradient else None], *halo.layout.shape), weights.dtype

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        padded, weights, positions = arrays
        for axis, operation in enumerate(self._once_more() if self.gradient else [self]):
            part = weights[..., axis] if self.gradient else weights
            self.subject.deposit(
                padded, positions, part, order=self.order, derivative=operation.derivative, stream=stream
            )

    def run(self, framework: Framework, *arrays: Array) -> Array:
        halo, (shape, dtype) = self.subject, self.result(framework, *arrays)
        padded = framework.zeros((*shape[: -len(halo.shape)], *halo.shape), dtype)
        return framework.copy(framework.call(self, [padded], arrays)[halo.interior])

    def batched(self, framework: Framework, apply: Apply, x: Array, *positions: Array) -> Array:
        return apply(self, x.swapaxes(0, 1), *positions)

    def tangent(self, framework: Framework, apply: Apply, x: Array, positions: Array, shift: Array) -> Array:
        shift = framework.cast(shift, x.dtype)
        moments = [x * _per_row(shift[:, axis], x) for axis in range(len(self.derivative))]
        if not self.gradient:
            return apply(replace(self, gradient=True), framework.stack(moments, -1), positions)
        terms = [apply(operation, each, positions) for operation, each in zip(self._once_more(), moments, strict=True)]
        return sum(terms[1:], terms[0])

    def by_positions(self, framework: Framework, apply: Apply, x: Array, positions: Array, g: Array) -> Array:
        return self.adjoint.by_positions(framework, apply, g, positions, x)


# Transforms
#
# The adjoint of a plan's forward transform F is P B S, where B is the backward transform, and P and S are real diagonal
# matrices on the physical and the spectral side. That of B is then S⁻¹ F P⁻¹. Truncation commutes with S,
# and padding with P: the adjoint of padding is cropping, which B does. Rounding on the wire counts as the identity.

_HALVED_POINTS = {"dct1": (0, -1), "dct3": (0,), "dst3": (-1,)}
"""Where P differs from 1: the points on a wall, which a mirrored field has only once."""

_Factors = Sequence[Array]
"""A diagonal matrix, as lines that broadcast against a block."""

_diagonals: weakref.WeakKeyDictionary[Plan, dict[object, tuple[_Factors, _Factors]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Transform(Operation):
    """One direction of a plan."""

    subject: Plan
    inverse: bool
    scaled: bool = False
    """Whether it is scaled to be the adjoint of the other direction."""

    is_real = False

    @property
    def team(self) -> Team:
        return self.subject.team

    @property
    def adjoint(self) -> Operation:
        return Transform(self.subject, not self.inverse, not self.scaled)

    def result(self, framework: Framework, *arrays: Array) -> Form:
        plan = self.subject
        ends = (plan.input.shape, plan.input_dtype), (plan.output.shape, plan.output_dtype)
        shape, dtype = ends[not self.inverse]
        return (*_leading_axes(framework, arrays[0], *ends[self.inverse]), *shape), framework.dtype(dtype)

    def collective(self, stream: Any, /, *arrays: Any) -> None:
        (self.subject.backward if self.inverse else self.subject.forward)(arrays[1], arrays[0], stream)

    def run(self, framework: Framework, *arrays: Array) -> Array:
        (x,), (before, after) = arrays, self._factors(framework) if self.scaled else ((), ())
        for factor in before:
            x = x * factor
        result = super().run(framework, x)
        for factor in after:
            result *= factor
        return result

    def _factors(self, framework: Framework) -> tuple[_Factors, _Factors]:
        """What comes before and after the transform: S and P, or P⁻¹ and S⁻¹."""
        plan, inverse = self.subject, self.inverse
        known = _diagonals.setdefault(plan, {})
        if (inverse, framework.place) not in known:
            dtype = np.finfo(plan.input_dtype).dtype
            physical, spectral = (
                [framework.constant((line if inverse else 1 / line).astype(dtype)) for line in lines]
                for lines in _diagonal_lines(plan)
            )
            known[inverse, framework.place] = (spectral, physical) if inverse else (physical, spectral)
        return known[inverse, framework.place]


def _diagonal_lines(plan: Plan) -> tuple[list[Any], list[Any]]:
    """P and S, without the lines that are all 1 on this rank."""
    gain, physical = 1.0, []
    for axis, kind in zip(plan.axes, plan.kinds, strict=True) if plan.norm != "ortho" else ():
        n = plan.shape[axis]
        period = n if kind == "fft" else 2 * (n + {"dct1": -1, "dst1": 1}.get(kind, 0))
        gain *= period if plan.norm == "backward" else 1 / period
        physical.append(_line(plan.input, axis, [end % n for end in _HALVED_POINTS.get(kind, ())], 0.5))
        if kind != "fft":
            gain *= 2  # the weights count the mirrored field, which has each point twice
    spectral = [gain / plan.team.device.to_host(plan.weights("float64"))]
    return [line for line in physical if (line != 1).any()], [line for line in spectral if (line != 1).any()]


def _line(layout: Layout, axis: int, indices: list[int], value: float) -> Any:
    """`value` at these global indices along an axis of this rank's block, and 1 elsewhere."""
    own = np.arange(layout.slices[axis].start, layout.slices[axis].stop)
    return np.where(np.isin(own, indices), value, 1.0).reshape(own.size, *[1] * (len(layout.shape) - axis - 1))
