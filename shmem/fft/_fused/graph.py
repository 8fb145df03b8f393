"""From a tape to a graph of single fields, in which nothing is repeated and nothing is assigned to.

The tape is played on arrays of node numbers that have only the leading axes, so NumPy itself does the indexing, the
broadcasting and the aliasing of views. A leading axis that the function never looks into stays a batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._fused import tape
from shmem.fft._fused.tape import Entry, Shape
from shmem.fft._planning.problem import real_dtype

MOST_FIELDS = 1024
"""In one array, not counting batch axes."""

_MOST_FACTORS = 32  # of an exponent that is found to be imaginary

TRANSFORMS = ("forward", "backward")
IDENTITIES = {"add": 0, "multiply": 1, "logical_or": False, "logical_and": True}

Cells = NDArray[Any]


class Slot(NamedTuple):
    """One field of one of the call's arrays. The results follow the arrays that the function was given."""

    array: int
    position: Shape
    """Along the leading axes, with 0 for a batch axis."""


class Node(NamedTuple):
    """A field. Its operands have lower numbers, and the dtypes that the operation computes in."""

    operation: str
    """A ufunc's name, or: load, scalar, constant, cast, where, real, imag, pair, phase, forward, backward."""
    dtype: np.dtype[Any]
    operands: tuple[int, ...] = ()
    attribute: Any = None
    """The `Slot` of a load, the number of a scalar, or the bytes of a constant."""


class Sink(NamedTuple):
    """A field that the call must deliver."""

    slot: Slot
    node: int
    shape: Shape
    """Along the batch and the block."""
    fold: str | None = None
    """The ufunc that reduces it to one number."""
    initial: int | None = None


class Graph(NamedTuple):
    nodes: list[Node]
    sinks: list[Sink]
    batch: Shape
    block_axes: int
    transforms: list[int]
    """The node of each field that the function transformed, in its order."""

    def axes_of(self, shape: Shape) -> list[int | None]:
        """For each axis of the batch and the block, that of an array of this shape, if it has it."""
        leading, block = shape[: -self.block_axes], range(len(shape) - self.block_axes, len(shape))
        batched = {n: iter([axis for axis, length in enumerate(leading) if length == n]) for n in self.batch}
        return [*(next(batched[n], None) for n in self.batch), *(axis if axis >= 0 else None for axis in block)]

    def domain_of(self, shape: Shape) -> Shape:
        return tuple(1 if axis is None else shape[axis] for axis in self.axes_of(shape))

    def needed(self, roots: Sequence[int], is_given: Callable[[int], bool] = lambda _: False) -> list[int]:
        """The nodes that the roots depend on, in order, as far as those that are given."""
        found, waiting = set(roots), list(roots)
        while waiting:
            if not is_given(number := waiting.pop()):
                waiting += (new := set(self.nodes[number].operands) - found)
                found |= new
        return sorted(found)


def _batch(entries: Sequence[Entry], block_axes: int) -> Shape:
    """Axes are told apart by their length. All transforms must have a batch axis, and nothing may pick from it."""
    shapes = [entry[3][:-block_axes] for entry in entries]
    touched = {0, 1}
    for (operation, attribute, operands, *_), shape in zip(entries, shapes, strict=True):
        given = [shapes[number] for number in operands]
        if operation in ("index", "assign"):
            parts = [part for part in attribute if part is not None]
            for part, length in zip(parts, given[0], strict=False):
                if part != tape.WHOLE:
                    touched |= {length, np.broadcast_to(0, length)[tape.as_index((part,))].size}
            touched.update(given[0] if any(type(part) is tuple and part[0] == "list" for part in parts) else ())
        elif operation in ("stack", "concatenate", "cross"):
            touched.update(each[attribute] for each in (shape, *given * (operation != "stack")))
        elif operation == "fold":
            touched.update(given[0][axis] for axis in attribute[1])
        elif operation == "total":
            touched.update(n for axis, n in enumerate(given[0]) if axis not in attribute[1])
        elif operation in ("transpose", "reshape"):
            touched.update(given[0], shape)
    transformed = [shape for entry, shape in zip(entries, shapes, strict=True) if entry[0] in TRANSFORMS]
    batch: list[int] = []
    for length in sorted({n for shape in shapes for n in shape} - touched):
        counts = {shape.count(length) for shape in shapes} - {0}
        if len(counts) == 1 and all(length in shape for shape in transformed):
            batch += [length] * counts.pop()
    return tuple(batch)


class _Builder:
    """Makes each node once, in its simplest form."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.transformed: set[int] = set()
        """The nodes that depend on a transform."""
        self._numbers: dict[Node, int] = {}

    def add(self, operation: str, dtype: np.dtype[Any], *operands: int, attribute: object = None) -> int:
        node = Node(operation, dtype, tuple(map(int, operands)), attribute)
        if node not in self._numbers:
            if operation in TRANSFORMS or not self.transformed.isdisjoint(operands):
                self.transformed.add(len(self.nodes))
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def constant(self, value: object, dtype: np.dtype[Any]) -> int:
        return self.add("constant", dtype, attribute=np.array(value, dtype).tobytes())

    def cast(self, number: int, dtype: np.dtype[Any]) -> int:
        if self.nodes[number].dtype.kind == "c" and dtype.kind not in "cb":
            number = self.part(number, "real")
        return number if self.nodes[number].dtype == dtype else self.add("cast", dtype, number)

    def part(self, number: int, name: str) -> int:
        node = self.nodes[number]
        if node.operation == "pair":
            return node.operands[name == "imag"]
        if node.operation == "cast" and name == "real" and self.nodes[node.operands[0]].dtype.kind != "c":
            return self.cast(node.operands[0], real_dtype(node.dtype))
        return self.add(name, real_dtype(node.dtype), number)

    def with_part(self, number: int, name: str, value: int) -> int:
        parts = (value if name == each else self.part(number, each) for each in ("real", "imag"))
        return self.add("pair", self.nodes[number].dtype, *parts)

    def apply(self, name: str, dtype: np.dtype[Any], *operands: int) -> int:
        last = self.nodes[operands[-1]]
        inner = self.nodes[last.operands[0]] if last.operands else last
        if name == "power" and last.operation == "constant":
            exponent = np.frombuffer(last.attribute, last.dtype)[0]
            if exponent == (whole := int(exponent.real)):
                return self._power(operands[0], whole, dtype)
        if name == "square" and last.operation == "absolute" and inner.dtype.kind == "c":
            squares = (self.add("square", dtype, self.part(last.operands[0], part)) for part in ("real", "imag"))
            return self.add("add", dtype, *squares)
        if name == "divide" and last.operation == "cast" and dtype.kind == "c" and inner.dtype.kind != "c":
            real = real_dtype(dtype)  # NumPy takes the reciprocal too, and drops the sign of a zero
            divisor = self.add("add", real, self.cast(last.operands[0], real), self.constant(0, real))
            return self.add("multiply", dtype, operands[0], self.cast(self.add("reciprocal", real, divisor), dtype))
        return self.add(name, dtype, *operands)

    def exponential(self, only_parts: Mapping[int, str], dtype: np.dtype[Any], number: int) -> int:
        """Of a complex number. A product of real numbers and an imaginary one needs only a sine and a cosine."""

        def only_part(number: int) -> str | None:
            operation, dtype, operands, attribute = self.nodes[number]
            if operation == "constant":
                return "imag" if np.frombuffer(attribute, dtype)[0].real == 0 else None
            if operation == "cast" and self.nodes[operands[0]].dtype.kind != "c":
                return "real"
            return only_parts.get(attribute) if operation == "scalar" else None

        def angle_of(number: int, depth: int) -> int | None:
            operation, dtype, operands, _ = self.nodes[number]
            if (part := only_part(number)) or not depth:
                return self.part(number, part) if part == "imag" else None
            if operation in ("negative", "cast") and (inner := angle_of(operands[0], depth - 1)) is not None:
                return self.add(operation, real_dtype(dtype), inner)
            for factor, other in (operands, operands[::-1]) if operation == "multiply" else ():
                if only_part(factor) == "real" and (inner := angle_of(other, depth - 1)) is not None:
                    return self.add("multiply", real_dtype(dtype), inner, self.part(factor, "real"))
            return None

        angle = angle_of(number, _MOST_FACTORS)
        return self.add("exp", dtype, number) if angle is None else self.add("phase", dtype, angle)

    def _power(self, base: int, exponent: int, dtype: np.dtype[Any]) -> int:
        if exponent < 0:
            return self._power(self.add("reciprocal", dtype, base), -exponent, dtype)
        if exponent == 1:
            return base
        square = self.apply("square", dtype, self._power(base, exponent // 2, dtype))
        return self.add("multiply", dtype, square, base) if exponent % 2 else square


def _each(function: Callable[..., int], *cells: Cells) -> Cells:
    """A new array of the function's values, with broadcasting."""
    return np.array(np.frompyfunc(function, len(cells), 1)(*cells), np.int64)


class _Player:
    """Has a method for each operation of a tape. Each value is its cells, and the part of them that it views."""

    def __init__(self, entries: Sequence[Entry], block_axes: int) -> None:
        self.builder, self._entries = _Builder(), entries
        self.graph = Graph(self.builder.nodes, [], _batch(entries, block_axes), block_axes, [])
        self._values: list[tuple[Cells, str | None]] = []
        for operation, attribute, operands, shape, character in entries:
            self._shape, self._dtype, self._leading = shape, np.dtype(character), self.leading_of(shape)
            if (count := math.prod(self._leading)) > MOST_FIELDS:
                raise ValueError(
                    f"an array of shape {shape} has {count} fields, and a fused function can tell {MOST_FIELDS} apart. "
                    "More must be a batch: an axis that all transforms have, and that nothing indexes or sums"
                )
            if operation not in (*TRANSFORMS, "total"):
                self._check_block(operands)
            value = getattr(self, f"_{operation}")(attribute, *operands)
            self._values.append(value if isinstance(value, tuple) else (value, None))

    def leading_of(self, shape: Shape) -> Shape:
        return tuple(1 if n in self.graph.batch else n for n in shape[: -self.graph.block_axes])

    def read(self, number: int, dtype: np.dtype[Any] | None = None) -> Cells:
        cells, part = self._values[number]
        cells = _each(lambda node: self.builder.part(node, part), cells) if part else cells
        return cells if dtype is None else _each(lambda node: self.builder.cast(node, dtype), cells)

    def _check_block(self, numbers: Sequence[int]) -> None:
        """What a transform yields exists only point by point, so it cannot be broadcast within the block."""
        block = self._shape[-self.graph.block_axes :]
        for number in numbers:
            own = self._entries[number][3][-len(block) :] if block else ()
            if own != block and any(map(self.builder.transformed.__contains__, self._values[number][0].flat)):
                raise ValueError(f"a transform's block of shape {own} cannot be broadcast to {block}")

    def _array(self, number: int) -> Cells:
        slots = (Slot(number, position) for position in np.ndindex(self._leading))
        loads = [self.builder.add("load", self._dtype, attribute=slot) for slot in slots]
        return np.array(loads, np.int64).reshape(self._leading)

    def _scalar(self, number: int) -> Cells:
        return np.array(self.builder.add("scalar", self._dtype, attribute=number))

    def _constant(self, value: object) -> Cells:
        return np.array(self.builder.constant(value, self._dtype))

    def _apply(self, attribute: tuple[Any, ...], *operands: int) -> Cells:
        cells = (self.read(number, np.dtype(to)) for number, to in zip(operands, attribute[1], strict=True))
        if attribute[2:]:
            return _each(functools.partial(self.builder.exponential, dict(attribute[2]), self._dtype), *cells)
        return _each(functools.partial(self.builder.apply, attribute[0], self._dtype), *cells)

    def _copy(self, _: None, number: int) -> Cells:
        return np.broadcast_to(self.read(number, self._dtype), self._leading).copy()

    def _part(self, name: str, number: int) -> tuple[Cells, str]:
        return self._values[number][0], name

    def _index(self, key: tape.Key, number: int) -> tuple[Cells, str | None]:
        cells, part = self._values[number]
        return cells[tape.as_index(key)].reshape(self._leading), part

    def _assign(self, key: tape.Key, target: int, source: int) -> Cells:
        (cells, part), index, new = self._values[target], tape.as_index(key), self.read(source, self._dtype)
        new = new.reshape(new.shape[max(new.ndim - len(self._leading), 0) :])
        cells[index] = _each(lambda old, n: self.builder.with_part(old, part, n), cells[index], new) if part else new
        return new

    def _transpose(self, order: Shape, number: int) -> tuple[Cells, str | None]:
        cells, part = self._values[number]
        return cells.transpose(order), part

    def _reshape(self, _: None, number: int) -> tuple[Cells, str | None]:
        cells, part = self._values[number]
        return cells.reshape(self._leading), part

    def _broadcast(self, _: None, number: int) -> tuple[Cells, str | None]:
        cells, part = self._values[number]
        return np.broadcast_to(cells, self._leading), part

    def _stack(self, axis: int, *operands: int) -> Cells:
        return np.stack([self.read(number, self._dtype) for number in operands], axis)

    def _concatenate(self, axis: int, *operands: int) -> Cells:
        return np.concatenate([self.read(number, self._dtype) for number in operands], axis)

    def _cross(self, _: int, *operands: int) -> Cells:
        a, b = (self.read(number, self._dtype) for number in operands)
        times, minus = (functools.partial(self.builder.apply, name, self._dtype) for name in ("multiply", "subtract"))
        pairs = (1, 2), (2, 0), (0, 1)
        return np.stack([_each(minus, _each(times, a[i], b[j]), _each(times, a[j], b[i])) for i, j in pairs])

    def _fold(self, attribute: tuple[str, Shape], number: int, initial: int | None = None) -> Cells:
        return self._folded(attribute, number, initial, self._dtype).reshape(self._leading)

    def _folded(self, attribute: tuple[str, Shape], number: int, initial: int | None, dtype: np.dtype[Any]) -> Cells:
        (name, axes), cells = attribute, self.read(number, dtype)
        cells = np.moveaxis(cells, axes, range(len(axes)))
        kept = cells.shape[len(axes) :]
        terms = [] if initial is None else [np.broadcast_to(self.read(initial, dtype), kept)]
        terms += [cells[(*position, ...)] for position in np.ndindex(cells.shape[: len(axes)])]
        fold = functools.partial(_each, functools.partial(self.builder.apply, name, dtype))
        return functools.reduce(
            fold, terms or [np.full(kept, self.builder.constant(identity(name, dtype), dtype))]
        ).copy()

    def _total(self, attribute: tuple[str, Shape], number: int, initial: int | None = None) -> Cells:
        """Its cells are the fields that are left to reduce over the block and the batch."""
        return self._folded(attribute, number, None, np.dtype("f4") if self._dtype == "f2" else self._dtype)

    def _forward(self, _: None, number: int, name: str = "forward") -> Cells:
        cells = _each(functools.partial(self.builder.add, name, self._dtype), self.read(number))
        self.graph.transforms.extend(cells.ravel().tolist())
        return cells

    def _backward(self, _: None, number: int) -> Cells:
        return self._forward(None, number, "backward")

    def deliver(self, number: int, array: int) -> None:
        """Adds the sinks that put a value into an array. An argument keeps the fields that have not changed."""
        operation, attribute, operands, shape, _ = self._entries[number]
        cells, fold, initial = self.read(number), None, None
        if operation == "total":
            fold, initial = attribute[0], int(self.read(operands[1])) if operands[1:] else None
            cells, shape = cells.reshape(shape), self._entries[operands[0]][3]
        for position, node in np.ndenumerate(cells):
            if self.graph.nodes[node].attribute != (slot := Slot(array, position)) or fold:
                self.graph.sinks.append(Sink(slot, int(node), self.graph.domain_of(shape), fold, initial))


def identity(fold: str, dtype: np.dtype[Any]) -> Any:
    """The value that a reduction begins with."""
    if fold in IDENTITIES:
        return IDENTITIES[fold]
    is_max = fold == "maximum"
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if is_max else np.iinfo(dtype).max
    bound = -math.inf if is_max else math.inf
    return {"b": not is_max, "f": bound, "c": complex(bound, bound)}[dtype.kind]


def graph_of(entries: Sequence[Entry], results: Sequence[int], block_axes: int) -> Graph:
    """`results` are the numbers of the entries that the function has returned."""
    player = _Player(entries, block_axes)
    arrays = [number for number, entry in enumerate(entries) if entry[0] == "array"]
    for array, number in enumerate([*arrays, *results]):
        player.deliver(number, array)
    return player.graph
