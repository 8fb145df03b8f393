"""NumPy's functions and array methods on stand-ins. Each takes the trace, and then NumPy's own parameters."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from shmem.fft._fused import tape
from shmem.fft._fused.refusals import refusal
from shmem.fft._fused.stand_in import FUNCTIONS, StandIn
from shmem.fft._fused.tape import Shape
from shmem.fft._fused.trace import BROADCAST, TOTAL, Trace, checked

Function = TypeVar("Function", bound=Callable[..., Any])


def _numpy(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def checking(name: str, *arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                raise refusal(f"call np.{name} with these arguments: {str(error).partition(' ')[2]}") from None

        FUNCTIONS.update({name: functools.partial(checking, name) for name in names})
        return function

    return register


def _as_shape(value: Any) -> Shape:
    return tuple(map(operator.index, value if np.iterable(value) else (value,)))


def _axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return operator.index(axis) % ndim


def _leading_axis(trace: Trace, axis: int | None, ndim: int, name: str) -> int:
    if axis is None or (found := _axis(axis, ndim)) >= ndim - trace.block_axes:
        raise refusal(f"use {name} along an axis of the block, which is distributed. Name a leading axis")
    return found


def _into(trace: Trace, out: object, value: StandIn) -> Any:
    return value if out is None else trace.store(out, value)


# What describes an array


@_numpy("result_type")
def _result_type(trace: Trace, *values: Any) -> np.dtype[Any]:
    return np.result_type(*(value.dtype if type(value) is StandIn else value for value in values))


FUNCTIONS.update({name: lambda _, a, name=name: getattr(a, name) for name in ("shape", "ndim", "real", "imag")})
FUNCTIONS["size"] = lambda _, a, axis=None: a.size if axis is None else a.shape[axis]
FUNCTIONS["iscomplexobj"] = lambda _, x: x.dtype.kind == "c"
FUNCTIONS["isrealobj"] = lambda _, x: x.dtype.kind != "c"


# New arrays


@_numpy("copy")
def _copy(trace: Trace, a: StandIn, order: str = "K", subok: bool = False) -> StandIn:
    return trace.copy(a)


@_numpy("astype")
def _astype(trace: Trace, x: StandIn, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Any:
    if not np.can_cast(x.dtype, dtype := checked(dtype), casting):
        raise refusal(f"use astype from {x.dtype} to {dtype} under the rule {casting!r}")
    return trace.copy(x, dtype) if copy or dtype != x.dtype else x


@_numpy("full_like")
def _full_like(
    trace: Trace, a: StandIn, fill_value: object, dtype: Any = None, order: str = "K", shape: Any = None
) -> Any:
    dtype = a.dtype if dtype is None else checked(dtype)
    return trace.full(a.shape if shape is None else _as_shape(shape), fill_value, dtype)


@_numpy("zeros_like", "empty_like")
def _zeros_like(trace: Trace, a: StandIn, dtype: Any = None, order: str = "K", shape: Any = None) -> Any:
    return _full_like(trace, a, 0, dtype, order, shape)


@_numpy("ones_like")
def _ones_like(trace: Trace, a: StandIn, dtype: Any = None, order: str = "K", shape: Any = None) -> Any:
    return _full_like(trace, a, 1, dtype, order, shape)


@_numpy("fill")
def _fill(trace: Trace, a: StandIn, value: object) -> None:
    trace.assign(a, ..., value)


@_numpy("copyto")
def _copyto(trace: Trace, dst: object, src: object, casting: str = "same_kind", where: object = True) -> None:
    operands = [trace.stand_in(dst), trace.operand(src)]
    value = operands[1] if type(operands[1]) is StandIn else trace.full((), operands[1], trace.common_dtype(operands))
    trace.store(dst, value, casting, where)


# Pointwise functions that are no ufuncs


@_numpy("where")
def _where(trace: Trace, condition: object, x: object, y: object) -> StandIn:
    return trace.where(condition, x, y)


@_numpy("clip")
def _clip(
    trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    value = trace.copy(trace.stand_in(a))
    for ufunc, bound in (np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max):
        value = value if bound is None else trace.apply(ufunc, value, bound)
    return _into(trace, out, value)


@_numpy("conj", "conjugate")
def _conjugate(trace: Trace, x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


@_numpy("angle")
def _angle(trace: Trace, z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(z.imag, z.real)
    return angle * (180 / math.pi) if deg else angle


@_numpy("sinc")
def _sinc(trace: Trace, x: Any) -> Any:
    turned = math.pi * x
    turned = trace.where(turned, turned, float(np.finfo(turned.dtype).eps))
    return np.sin(turned) / turned


@_numpy("round", "around")
def _round(trace: Trace, a: Any, decimals: int = 0, out: object = None) -> Any:
    if a.dtype.kind not in "fc" and decimals >= 0:
        return _into(trace, out, trace.copy(a))
    power = 10.0 ** abs(decimals)
    rounded = np.rint(a * power) / power if decimals >= 0 else np.rint(a / power) * power
    return _into(trace, out, trace.copy(rounded, a.dtype))


@_numpy("fix")
def _fix(trace: Trace, x: Any, out: object = None) -> Any:
    return _into(trace, out, np.trunc(x))


@_numpy("nan_to_num")
def _nan_to_num(trace: Trace, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = trace.copy(x) if copy else x
    for part in {"f": [x], "c": [x.real, x.imag]}.get(x.dtype.kind, ()):
        most = float(np.finfo(part.dtype).max)
        high, low = most if posinf is None else posinf, -most if neginf is None else neginf
        finite = trace.where(part == math.inf, high, trace.where(part == -math.inf, low, part))
        part[...] = trace.where(np.isnan(part), nan, finite)
    return x


@_numpy("isclose")
def _isclose(trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@_numpy("polyval")
def _polyval(trace: Trace, p: Iterable[Any], x: Any) -> Any:
    return functools.reduce(lambda y, term: y * x + term, np.asarray(p), np.zeros_like(x))


FUNCTIONS["isposinf"] = lambda _, x: x == math.inf
FUNCTIONS["isneginf"] = lambda _, x: x == -math.inf
FUNCTIONS["isreal"] = lambda _, x: x.imag == 0
FUNCTIONS["iscomplex"] = lambda _, x: x.imag != 0
FUNCTIONS["divmod"] = lambda _, a, b: (np.floor_divide(a, b), np.remainder(a, b))


@_numpy("modf")
def _modf(trace: Trace, x: Any) -> tuple[Any, Any]:
    whole = np.trunc(x := np.copysign(x, x))
    return np.copysign(np.fmod(trace.where(np.isinf(x), 0, x), 1), x), whole


# Along leading axes


@functools.lru_cache(maxsize=256)
def _joined(name: str, axis: int, *given: Shape) -> Shape:
    shapes = [(*shape[:axis], 1, *shape[axis:]) if name == "stack" else shape for shape in given]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"np.{name} cannot join arrays of the shapes {list(given)}")
    return *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]


def _join(trace: Trace, name: str, arrays: Iterable[object], axis: int | None, out: object, dtype: Any) -> Any:
    values = list(map(trace.stand_in, arrays))
    axis = _leading_axis(trace, axis, len(values[0].shape) + (name == "stack"), name)
    shape = _joined(name, axis, *[value.shape for value in values])
    dtype = trace.common_dtype(values) if dtype is None else checked(dtype)
    return _into(trace, out, trace.record(name, axis, tuple([value.number for value in values]), shape, dtype))


@_numpy("stack")
def _stack(trace: Trace, arrays: Any, axis: int = 0, out: object = None, *, dtype: Any = None) -> Any:
    return _join(trace, "stack", arrays, axis, out, dtype)


@_numpy("concatenate", "vstack")
def _concatenate(trace: Trace, arrays: Any, axis: int | None = 0, out: object = None, *, dtype: Any = None) -> Any:
    return _join(trace, "concatenate", arrays, axis, out, dtype)


def _split(split: Any, trace: Trace, ary: StandIn, indices_or_sections: Any, axis: int = 0) -> list[StandIn]:
    axis = _leading_axis(trace, axis, ary.ndim, "np.split")
    parts = split(np.arange(ary.shape[axis]), indices_or_sections)
    return [ary[(*[slice(None)] * axis, slice(p[0], p[-1] + 1) if p.size else slice(0))] for p in parts]


FUNCTIONS.update({name: functools.partial(_split, getattr(np, name)) for name in ("split", "array_split")})


@_numpy("unstack")
def _unstack(trace: Trace, x: StandIn, *, axis: int = 0) -> tuple[StandIn, ...]:
    return tuple(_moveaxis(trace, x, axis, 0))


@_numpy("roll")
def _roll(trace: Trace, a: StandIn, shift: int, axis: int | None = None) -> Any:
    axis = _leading_axis(trace, axis, a.ndim, "np.roll")
    return a[(*[slice(None)] * axis, np.roll(np.arange(a.shape[axis]), shift))]


@_numpy("flip")
def _flip(trace: Trace, m: StandIn, axis: int | None = None) -> Any:
    return m[(*[slice(None)] * _leading_axis(trace, axis, m.ndim, "np.flip"), slice(None, None, -1))]


@_numpy("broadcast_to")
def _broadcast_to(trace: Trace, array: object, shape: Any, subok: bool = False) -> StandIn:
    value, shape = trace.stand_in(array), _as_shape(shape)
    if not tape.fits(value.shape, shape):
        raise ValueError(f"could not broadcast an array of shape {value.shape} to shape {shape}")
    return trace.record("broadcast", None, (value.number,), shape, value.dtype, BROADCAST)


@_numpy("broadcast_arrays")
def _broadcast_arrays(trace: Trace, *arrays: object, subok: bool = False) -> tuple[StandIn, ...]:
    """All are read-only, since which of them keep their shape may differ from rank to rank."""
    values = [trace.stand_in(a) for a in arrays]
    shape = trace.shape_of(values)
    return tuple(trace.record("broadcast", None, (v.number,), shape, v.dtype, BROADCAST) for v in values)


@_numpy("transpose", "permute_dims")
def _transpose(trace: Trace, a: StandIn, *order: Any, axes: Any = None) -> StandIn:
    given = axes if axes is not None else order[0] if len(order) == 1 else order
    full = tuple(_axis(axis, a.ndim) for axis in given or reversed(range(a.ndim)))
    leading = full[: -trace.block_axes]
    if sorted(leading) != list(range(len(leading))) or full[len(leading) :] != tuple(range(len(leading), a.ndim)):
        raise refusal("transpose or move an axis of the block, which is distributed")
    shape = tuple(a.shape[axis] for axis in full)
    return trace.record("transpose", leading, (trace.operand(a).number,), shape, a.dtype, a.owner)


@_numpy("moveaxis")
def _moveaxis(trace: Trace, a: StandIn, source: Any, destination: Any) -> StandIn:
    return _transpose(trace, a, np.moveaxis(np.broadcast_to(0, range(a.ndim)), source, destination).shape)


@_numpy("swapaxes")
def _swapaxes(trace: Trace, a: StandIn, axis1: int, axis2: int) -> StandIn:
    return _transpose(trace, a, np.broadcast_to(0, range(a.ndim)).swapaxes(axis1, axis2).shape)


@_numpy("expand_dims")
def _expand_dims(trace: Trace, a: StandIn, axis: int) -> Any:
    return a[(*[slice(None)] * _axis(axis, a.ndim + 1), None)]


@_numpy("squeeze")
def _squeeze(trace: Trace, a: StandIn, axis: int | None = None) -> Any:
    axis = _leading_axis(trace, axis, a.ndim, "squeeze")
    return _reshape(trace, a, (*a.shape[:axis], *a.shape[axis + 1 :]))


@_numpy("reshape")
def _reshape(trace: Trace, a: StandIn, *lengths: Any, shape: Any = None) -> Any:
    """Whether NumPy's result is a view depends on strides, which stand-ins lack. So this one is read-only."""
    given = shape if shape is not None else lengths[0] if len(lengths) == 1 else lengths
    wanted, n = _as_shape(given), trace.block_axes
    if wanted[-n:] != a.shape[-n:]:
        return trace.of_real(a, lambda array: array.reshape(wanted), "reshape")
    leading = np.broadcast_to(False, a.shape[:-n]).reshape(wanted[:-n]).shape
    return trace.record("reshape", None, (trace.operand(a).number,), (*leading, *wanted[-n:]), a.dtype, BROADCAST)


@_numpy("cross", "linalg.cross")
def _cross(trace: Trace, a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    vectors = []
    for value, own in (trace.stand_in(a), axisa), (trace.stand_in(b), axisb):
        own = _leading_axis(trace, own if axis is None else axis, value.ndim, "np.cross")
        vectors.append(_moveaxis(trace, value, own, 0) if own else value)
        if len(vectors[-1]) != 3:
            raise ValueError(f"np.cross needs 3 components, not {len(vectors[-1])}")
    a, b = vectors
    shape = 3, *tape.broadcast_shapes(a.shape[1:], b.shape[1:])
    result = trace.record("cross", 0, (a.number, b.number), shape, trace.common_dtype(vectors))
    to = _leading_axis(trace, axisc if axis is None else axis, result.ndim, "np.cross")
    return _moveaxis(trace, result, 0, to) if to else result


# Reductions


@functools.lru_cache(maxsize=256)
def _reduced(shape: Shape, axis: Any, keepdims: bool, block_axes: int) -> tuple[Shape, Shape, int, bool]:
    """The result's shape, the leading axes that are folded, the number of the others, and whether any is empty."""
    axes = range(len(shape)) if axis is None else sorted({_axis(n, len(shape)) for n in _as_shape(axis)})
    result = tuple(1 if n in axes else length for n, length in enumerate(shape) if keepdims or n not in axes)
    leading = tuple(n for n in axes if n < len(shape) - block_axes)
    return result, leading, len(axes) - len(leading), any(shape[n] == 0 for n in axes)


def _reduce(
    trace: Trace, name: str, ufunc: str, a: StandIn, axis: Any, out: Any, keepdims: bool, initial: Any, dtype: Any
) -> Any:
    numbers = [trace.operand(a).number]
    shape, leading, others, is_empty = _reduced(a.shape, axis, keepdims, trace.block_axes)
    if initial is not None:
        numbers.append(trace.number(initial := trace.operand(initial), dtype))
    elif is_empty and ufunc in ("maximum", "minimum"):
        raise ValueError(f"{name} of an empty array needs initial=, and this rank's has the shape {a.shape}")
    if a.shape and not others:
        return _into(trace, out, trace.record("fold", (ufunc, leading), tuple(numbers), shape, dtype))
    if others < min(a.ndim, trace.block_axes) or name == "mean":
        raise refusal(f"take a {name} along axes of the block, which is distributed. It can return the sum over all")
    if out is not None or type(initial) is StandIn:
        raise refusal(f"pass an array as out= or initial= of a {name} over the block. Return it as a result")
    return trace.record("total", (ufunc, leading), tuple(numbers), shape, dtype, TOTAL)


def _add_reductions() -> None:
    def accumulating(name: str, ufunc: str) -> None:
        @_numpy(name)
        def reduce(
            trace: Trace,
            a: StandIn,
            axis: Any = None,
            dtype: Any = None,
            out: object = None,
            keepdims: bool = False,
            initial: object = None,
        ) -> Any:
            wide = {"b": "i8", "i": "i8", "u": "u8"}.get(a.dtype.kind, a.dtype) if dtype is None else dtype
            return _reduce(trace, name, ufunc, a, axis, out, keepdims, initial, checked(wide))

    def choosing(ufunc: str, *names: str, dtype: Any = None) -> None:
        @_numpy(*names)
        def reduce(
            trace: Trace, a: StandIn, axis: Any = None, out: object = None, keepdims: bool = False, initial: Any = None
        ) -> Any:
            return _reduce(trace, names[0], ufunc, a, axis, out, keepdims, initial, np.dtype(dtype or a.dtype))

    accumulating("sum", "add")
    accumulating("prod", "multiply")
    choosing("maximum", "max", "amax")
    choosing("minimum", "min", "amin")
    choosing("logical_or", "any", dtype=bool)
    choosing("logical_and", "all", dtype=bool)


_add_reductions()


@_numpy("mean")
def _mean(trace: Trace, a: StandIn, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    dtype = checked(dtype or (a.dtype if a.dtype.kind in "fc" else float))
    total = _reduce(trace, "mean", "add", a, axis, None, keepdims, None, dtype)
    return total / math.prod(a.shape[n] for n in _as_shape(axis))


@_numpy("linalg.norm")
def _norm(trace: Trace, x: Any, *, axis: int | None = None, keepdims: bool = False) -> Any:
    axis = _leading_axis(trace, axis, x.ndim, "np.linalg.norm")
    return np.sqrt((abs(x if x.dtype.kind in "fc" else x.astype(float)) ** 2).sum(axis, keepdims=keepdims))
