"""Checks on the plain arguments of public calls, and how messages quote them."""

from __future__ import annotations

import itertools
import math
import operator
import reprlib
import sys
from collections.abc import Mapping, Set
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_LARGEST_EMPTY = 1 << 48  # leaves room for any sensible item size
_MAX_DIMENSIONS = 32
_LONGEST_SHOWN = 1000  # items


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        # All others would be sorted or printed whole first.
        if type(x) not in (tuple, list, range, str) and (length := known_length(x) or 0) > _LONGEST_SHOWN:
            return f"<{type(x).__name__} of length {length}>"
        return super().repr1(x, level)

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an integer of thousands of digits.
        return repr(x) if x.bit_length() <= 80 else f"about {'-' * (x < 0)}10**{math.log10(abs(x)):.0f}"


def brief(value: object) -> str:
    """A `repr` for messages, which stays short and quick for any argument."""
    printer = _Brief()
    printer.maxlevel, printer.maxtuple, printer.maxother = 2, 8, 60
    return printer.repr(value)


def as_int(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {brief(value)}") from None


def as_rank(value: object, size: int, name: str = "rank") -> int:
    rank = as_int(value, name)
    if not 0 <= rank < size:
        raise ValueError(f"{name} {brief(rank)} is outside the team, whose ranks are 0 to {size - 1}")
    return rank


def known_length(values: Any) -> int | None:
    """None for what has none, such as a generator or a 0-d array."""
    try:
        return len(values)
    except TypeError:
        return None
    except OverflowError:  # a range
        return sys.maxsize


def nested_shape(values: Any) -> tuple[int, ...]:
    """The shape that NumPy would find in an array or in nested sequences, going by their first items alone."""
    lengths: list[int] = []
    while len(lengths) <= _MAX_DIMENSIONS and not isinstance(values, str | bytes | Mapping | Set):
        if isinstance(getattr(values, "shape", None), tuple):
            return (*lengths, *values.shape)
        if not hasattr(values, "__getitem__") or (length := known_length(values)) is None:
            break
        lengths.append(length)
        values = next(iter(values), None)
    return tuple(lengths)


def as_items(values: Any, name: str) -> tuple[Any, ...]:
    """The items of an argument that has at most one for each axis, or a single value as one item.

    Data passed by mistake may be huge or endless, so little of it is read. A tensor makes all items for `iter`.
    """
    if isinstance(values, str):
        return (values,)
    if isinstance(values, Set | Mapping):  # one has an order of its own, and the other would give only its keys
        raise TypeError(f"{name} must be a sequence, not a {type(values).__name__}. Pass a tuple or a list")
    if (known_length(values) or 0) <= _MAX_DIMENSIONS:
        items = tuple(itertools.islice(values, _MAX_DIMENSIONS + 1)) if np.iterable(values) else (values,)
        if len(items) <= _MAX_DIMENSIONS:
            return items
    raise ValueError(f"{name} {brief(values)} has too many dimensions: the limit is {_MAX_DIMENSIONS}")


def as_ints(values: Any, name: str) -> tuple[int, ...]:
    """`as_items`, for integers."""
    items = as_items(values, name)
    try:
        return tuple(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, not {brief(values)}") from None


def as_shape(value: Any) -> tuple[int, ...]:
    shape = as_ints(value, "shape")
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {brief(shape)} has a negative length")
    if 0 in shape and math.prod(min(n, _LARGEST_EMPTY) for n in shape if n) >= _LARGEST_EMPTY:
        raise ValueError(f"shape {brief(shape)} has no elements, but its strides would pass 64 bits")
    return shape


def per_axis(values: tuple[T, ...], given: object, name: str, ndim: int) -> tuple[T, ...]:
    """The `values` that were read from `given`, which is one for all axes or one for each."""
    if not np.iterable(given):
        return values * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} {brief(given)} must be one value, or one for each of the {ndim} axes")
    return values


def as_periodic(given: Any, ndim: int) -> tuple[bool, ...]:
    flags = as_items(given, "periodic")
    if not all(isinstance(flag, int | np.integer | np.bool_) and flag in (0, 1) for flag in flags):
        raise TypeError(f"periodic must be True or False, or one of them for each axis, not {brief(given)}")
    return per_axis(tuple(map(bool, flags)), given, "periodic", ndim)
