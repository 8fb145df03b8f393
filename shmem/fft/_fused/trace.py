"""Runs a function on stand-ins, and writes its tape. This happens at every call, so it does as little as it can."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._device.arrays import Buffer
from shmem._device.backends import Backend
from shmem.fft._fused import tape
from shmem.fft._fused.operations import C_TYPES, UFUNCS
from shmem.fft._fused.refusals import Locks, refusal
from shmem.fft._fused.stand_in import StandIn
from shmem.fft._fused.tape import Entry, Shape
from shmem.fft._planning.problem import real_dtype
from shmem.layout._layout import Layout

End = tuple[Layout, np.dtype[Any]]
"""The layout and the dtype on one side of a transform."""

TOTAL, CLOSED_OVER, BROADCAST = "a reduction over the block", "a closed-over array", "a read-only view"
"""Owners of stand-ins that cannot be assigned to."""

WEAK = (int, float, complex)
"""Python's numbers, which take the precision of the arrays that they meet."""

_EXPONENTS = frozenset(range(-8, 17)) - {0}  # which become products
_BOOL = np.dtype(bool)
_COMPLEX = (complex, np.complexfloating)


class _Loop(NamedTuple):
    """What NumPy 2 makes of a ufunc's operands."""

    inputs: tuple[np.dtype[Any], ...]
    attribute: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype[Any]
    character: str


@functools.lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, *operands: Any) -> _Loop:
    """Each operand is a weak type, or a shape and a dtype character."""
    if ufunc.__name__ not in UFUNCS:
        raise refusal(f"use np.{ufunc.__name__}")
    *inputs, result = ufunc.resolve_dtypes((*(x if x in WEAK else np.dtype(x[1]) for x in operands), None))
    shape = np.broadcast_shapes(*(x[0] for x in operands if x not in WEAK))
    return _Loop(tuple(inputs), (ufunc.__name__, "".join(dtype.char for dtype in inputs)), shape, result, result.char)


@functools.lru_cache(maxsize=256)
def _common_dtype(*kinds: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.result_type(*[kind for kind in kinds if kind not in WEAK] or kinds)
    for kind in kinds:
        dtype = _loop(np.multiply, ((), dtype.char), kind).dtype if kind in WEAK else dtype
    return dtype


@functools.lru_cache(maxsize=64)
def checked(dtype: Any, owner: str = "") -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(dtype)
    if not found.isnative or found.str[1:] not in C_TYPES:
        raise refusal(f"compute with the dtype {found}" + f" of {owner}" * bool(owner))
    return found


class _Over(list[Entry]):
    """The tape of a call that is over."""

    def append(self, _: Entry) -> None:
        raise refusal("keep a stand-in beyond its call. Return it as a result instead")


_OVER = _Over()


class Trace:
    """`ends` are those of the plan's input and output."""

    def __init__(self, backend: Backend, ends: tuple[End, End], plan: object = None) -> None:
        self.backend, self.ends, self.plan = backend, ends, plan
        self.block_axes = len(ends[0][0].shape)
        self.thread = threading.get_ident()
        self.tape: list[Entry] = []
        self.entries = self.tape
        """The same list, which stays once the function has returned."""
        self.arrays: list[Any] = []
        self.names: list[str] = []
        """Of the arrays, for messages."""
        self.written: set[int] = set()
        """The numbers of the arrays that are assigned to."""
        self.scalars: list[np.generic] = []
        self._only_parts: dict[int, str] = {}
        """For the complex scalars that have only a real or only an imaginary part, its name."""
        self.results: dict[int, tuple[Shape, np.dtype[Any]]] = {}
        """By the numbers of their entries."""
        self._device_class = backend.cupy and backend.cupy.ndarray
        self.locks = Locks(self._device_class)
        self.report: object = None
        self._known: dict[int, StandIn] = {}

    def record(
        self,
        operation: str,
        attribute: object,
        operands: tuple[int, ...],
        shape: Shape,
        dtype: np.dtype[Any],
        owner: int | str | None = None,
    ) -> StandIn:
        self.tape.append((operation, attribute, operands, shape, dtype.char))
        return StandIn(self, len(self.tape) - 1, shape, dtype, owner)

    def close(self) -> None:
        """Once the function has returned. No cycle is left, so its arrays go as soon as the call is over."""
        self.tape = _OVER
        self._known.clear()
        self.locks.release()

    def indices(self, layout: Layout) -> tuple[StandIn, ...]:
        return tuple(map(self.table, layout._kept_indices))

    def refusal(self, operation: str) -> TypeError:
        return refusal(f"make another call of the team, such as {operation}")

    def deliver(self, value: StandIn) -> None:
        if value.trace is not self:
            raise refusal("return a stand-in of another call")
        self.results[value.number] = value.shape, value.dtype

    # Operands

    def array(self, value: Any, name: str, owner: str | None = None) -> StandIn:
        """A real array, which has one stand-in however often it is met. With no owner it is an argument."""
        if (found := self._known.get(id(value))) is None:
            is_plain = type(value) is np.ndarray or type(value) is self._device_class
            buffer = None if is_plain else self.backend.buffer(value, name)
            shape = (buffer.array if buffer else value).shape
            found = self._known[id(value)] = self.new_array(value, name, shape, (buffer or value).dtype, owner)
        return found

    def new_array(self, value: Any, name: str, shape: Shape, dtype: np.dtype[Any], owner: str | None = None) -> StandIn:
        number = len(self.arrays)
        self.arrays.append(value)
        self.names.append(name)
        return self.record("array", number, (), shape, checked(dtype, name), owner or number)

    def table(self, line: Buffer) -> StandIn:
        """An array of the plan's own. The function gets a copy, which it may change."""
        if (found := self._known.get(id(line))) is None:
            found = self._known[id(line)] = self.new_array(line, "a table", line.array.shape, line.dtype, CLOSED_OVER)
        return self.record("copy", None, (found.number,), found.shape, found.dtype)

    def operand(self, value: Any) -> Any:
        """A stand-in, a weak number, or a NumPy scalar."""
        kind = type(value)
        if kind is StandIn:
            if value.trace is not self:
                raise refusal("use a stand-in of another call. Return it as a result instead")
            if value.owner is TOTAL:
                raise refusal("compute with a sum, min or max over the block. Return it as a result")
            return value
        if kind in WEAK:
            return value
        if isinstance(value, (np.generic, *WEAK)):
            value = np.asarray(value)[()]
            checked(value.dtype)
            return value
        if isinstance(value, list | tuple):
            value = np.asarray(value)
        elif not hasattr(value, "__dlpack__"):
            raise refusal(f"compute with a {kind.__name__}")
        found = self.array(value, CLOSED_OVER, CLOSED_OVER)
        self.locks.add(value)
        return found

    def number(self, operand: Any, dtype: np.dtype[Any], *, constant: bool = False) -> int:
        """Of the operand's entry. A number becomes a scalar of that dtype: a parameter, unless it is `constant`."""
        if type(operand) is StandIn:
            return operand.number
        if constant or (type(operand) is complex and operand in (1j, -1j)):  # so that repeated derivatives are equal
            self.tape.append(("constant", operand, (), (), dtype.char))
        else:
            if dtype.kind == "c" and not ((is_complex := isinstance(operand, _COMPLEX)) and operand.real):
                self._only_parts[len(self.scalars)] = "imag" if is_complex else "real"
            self.scalars.append(dtype.type(operand))
            self.tape.append(("scalar", len(self.scalars) - 1, (), (), dtype.char))
        return len(self.tape) - 1

    def stand_in(self, value: object) -> StandIn:
        """An operand as `np.asarray` would take it."""
        if type(operand := self.operand(value)) is StandIn:
            return operand
        dtype = checked(np.asarray(operand).dtype)
        return StandIn(self, self.number(operand, dtype), (), dtype, BROADCAST)

    # Pointwise work

    def apply(self, ufunc: np.ufunc, *values: Any) -> StandIn:
        operands: list[Any] = []
        forms: list[Any] = []
        for value in values:
            if type(value) is not StandIn or value.trace is not self or value.owner is TOTAL:
                value = self.operand(value)
            operands.append(value)
            forms.append(type(value) if type(value) in WEAK else (value.shape, value.dtype.char))
        inputs, attribute, shape, dtype, character = _loop(ufunc, *forms)
        is_product = False
        if ufunc is np.power and type(exponent := operands[1]) is not StandIn:
            if dtype.kind == "i" and exponent < 0:
                raise ValueError("integers to negative integer powers are not allowed")
            is_product = type(exponent) is int and exponent in _EXPONENTS
        for n, value in enumerate(operands):
            operands[n] = value.number if type(value) is StandIn else self.number(value, inputs[n], constant=is_product)
        if ufunc is np.exp and dtype.kind == "c":
            attribute = *attribute, tuple(self._only_parts.items())
        self.tape.append(("apply", attribute, tuple(operands), shape, character))
        return StandIn(self, len(self.tape) - 1, shape, dtype, None)

    def apply_to_two(self, ufunc: np.ufunc, a: StandIn, b: Any) -> StandIn:
        """The same, but faster for what a function does most: an operator on two stand-ins."""
        if type(b) is not StandIn or b.trace is not self or a.owner is TOTAL or b.owner is TOTAL:
            return self.apply(ufunc, a, b)
        _, attribute, shape, dtype, character = _loop(ufunc, (a.shape, a.dtype.char), (b.shape, b.dtype.char))
        self.tape.append(("apply", attribute, (a.number, b.number), shape, character))
        return StandIn(self, len(self.tape) - 1, shape, dtype, None)

    def where(self, condition: object, x: object, y: object) -> StandIn:
        operands = [self.operand(value) for value in (condition, x, y)]
        dtype = self.common_dtype(operands[1:])
        numbers = tuple(self.number(value, to) for value, to in zip(operands, (_BOOL, dtype, dtype), strict=True))
        return self.record("apply", ("where", f"?{dtype.char * 2}"), numbers, self.shape_of(operands), dtype)

    def call_ufunc(self, ufunc: np.ufunc, values: Sequence[object], out: Any = None, **options: Any) -> StandIn:
        """With NumPy's keywords."""
        where, casting = options.pop("where", True), options.pop("casting", "same_kind")
        if (dtype := options.pop("dtype", None)) is not None:
            given: list[Any] = [x if type(x) in WEAK else self.stand_in(x) for x in values]
            kinds: Any = (*(type(x) if type(x) in WEAK else x.dtype for x in given), None)
            loop = ufunc.resolve_dtypes(kinds, signature=(*[None] * len(given), checked(dtype)), casting=casting)
            values = [x if type(x) in WEAK else self.copy(x, to) for x, to in zip(given, loop, strict=False)]
        if options or (where is not True and not out):
            raise refusal(f"pass {next(iter(options), 'where= without out')}= to np.{ufunc.__name__}")
        result = self.apply(ufunc, *values)
        return self.store(out[0], result, casting, where) if out else result

    def store(self, out: Any, value: StandIn, casting: Any = "same_kind", where: object = True) -> Any:
        """As a function's `out=`."""
        target = self.stand_in(out)
        if value.dtype != target.dtype and not np.can_cast(value.dtype, target.dtype, casting):
            raise refusal(f"cast a result from {value.dtype} to {target.dtype} under the rule {casting!r}")
        self.assign(target, ..., value if where is True else self.where(where, self.copy(value, target.dtype), target))
        return out

    def copy(self, value: StandIn, dtype: np.dtype[Any] | None = None, shape: Shape | None = None) -> StandIn:
        dtype, shape = value.dtype if dtype is None else dtype, value.shape if shape is None else shape
        return self.record("copy", None, (self.operand(value).number,), shape, dtype)

    def full(self, shape: Shape, value: object, dtype: np.dtype[Any]) -> StandIn:
        operand = self.operand(value)
        self._check_fits(self.shape_of([operand]), shape)
        return self.record("copy", None, (self.number(operand, dtype),), shape, dtype)

    @staticmethod
    def shape_of(operands: Sequence[Any]) -> Shape:
        shapes = [x.shape for x in operands if type(x) is StandIn]
        return tape.broadcast_shapes(*shapes)

    @staticmethod
    def common_dtype(operands: Sequence[Any]) -> np.dtype[Any]:
        """`np.result_type` of NumPy 2."""
        kinds: list[Any] = [type(x) if type(x) in WEAK else x.dtype.char for x in operands]
        return _common_dtype(*kinds)

    # Views and assignment

    def part(self, value: StandIn, name: str) -> StandIn:
        number = self.operand(value).number
        if value.dtype.kind == "c":
            return self.record("part", name, (number,), value.shape, real_dtype(value.dtype), value.owner)
        if name == "real":
            return value
        return self.record("copy", None, (self.number(0, value.dtype),), value.shape, value.dtype, BROADCAST)

    def index(self, value: StandIn, index: object, action: str = "index or slice") -> Any:
        number = self.operand(value).number
        if selection := tape.select(value.shape, tape.as_key(index), self.block_axes):
            owner = value.owner if selection.is_view else None
            return self.record("index", selection.key, (number,), selection.shape, value.dtype, owner)
        return self.of_real(value, lambda array: array[index], action)

    def of_real(self, value: StandIn, view: Callable[[Any], Any], action: str) -> Any:
        """A view of an argument that is no block, such as a table of coefficients."""
        operation, number, *_ = self.entries[value.number]
        block = value.shape[-self.block_axes :]
        is_block = len(block) == self.block_axes and any(tape.fits(block, layout.shape) for layout, _ in self.ends)
        if operation != "array" or is_block or number in self.written:
            raise refusal(f"{action} an axis of the block, which is distributed. Only leading axes can be")
        found = view(self.arrays[number])
        return found if isinstance(found, np.generic) else self.array(found, self.names[number], BROADCAST)

    def assign(self, target: StandIn, index: object, value: object) -> None:
        self.operand(target)
        if isinstance(target.owner, str):
            raise refusal(f"assign to {target.owner}. Only arguments and what is computed from them can change")
        selection = tape.select(target.shape, tape.as_key(index), self.block_axes)
        if selection is None:
            raise refusal("assign to an index or slice of the block, which is distributed. Use np.where")
        operand = self.operand(value)
        shape = operand.shape if type(operand) is StandIn else ()
        while len(shape) > len(selection.shape) and shape[0] == 1:
            shape = shape[1:]
        if shape != selection.shape:
            self._check_fits(shape, selection.shape)
        if target.owner is not None:
            self.written.add(target.owner)
        numbers = target.number, self.number(operand, target.dtype)
        self.record("assign", selection.key, numbers, selection.shape, target.dtype)

    @staticmethod
    def _check_fits(shape: Shape, target: Shape) -> None:
        if not tape.fits(shape, target):
            raise ValueError(f"could not broadcast an array of shape {shape} into shape {target}")

    # The plan's methods

    def transform(self, u: object, out: object, *, inverse: bool) -> Any:
        value, (after, dtype) = self._block(u, "the input", self.ends[inverse]), self.ends[not inverse]
        shape = *value.shape[: -self.block_axes], *after.shape
        result = self.record("backward" if inverse else "forward", None, (value.number,), shape, dtype)
        if out is None:
            return result
        if (target := self._block(out, "out", self.ends[not inverse])).shape != shape:
            raise ValueError(f"out has the shape {target.shape}, but {shape} is expected: the result's leading axes")
        return self.store(out, result)

    def _block(self, value: object, name: str, end: End) -> StandIn:
        found, (layout, dtype) = self.stand_in(value), end
        if found.dtype != dtype:
            raise TypeError(f"{name} has dtype {found.dtype}, but {dtype} is expected. Nothing is cast")
        layout._check_shape(found.shape, name)
        return found

    def convolve(self, u: object, factor: object, out: object) -> Any:
        spectrum, operand = self.transform(u, None, inverse=False), self.operand(factor)
        if self.common_dtype([spectrum, operand]) != spectrum.dtype:
            if type(operand) is complex:
                raise TypeError(f"factor is complex, but the spectrum has dtype {spectrum.dtype}. Nothing is cast")
            raise TypeError(
                f"factor has dtype {operand.dtype}, so its product with the spectrum would not be {spectrum.dtype}. "
                "Nothing is cast"
            )
        product_shape(spectrum.shape, self.shape_of([operand]), self.block_axes)
        return self.transform(self.apply(np.multiply, spectrum, operand), out, inverse=True)


def product_shape(spectrum: Shape, factor: Shape, block_axes: int) -> Shape:
    """Checks the factor of `convolve`, which may add leading axes."""
    pairs = zip(reversed(spectrum[:-block_axes]), reversed(factor[:-block_axes]), strict=False)
    if not tape.fits(factor[-block_axes:], spectrum[-block_axes:]) or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"factor has shape {factor}, which does not broadcast to this rank's spectrum, {spectrum}")
    return tape.broadcast_shapes(spectrum, factor)
