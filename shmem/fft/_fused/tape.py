"""The record of one call of a fused function: what it did to its arrays, as plain values."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from shmem.fft._fused.refusals import refusal

Shape = tuple[int, ...]

Entry = tuple[str, Any, tuple[int, ...], Shape, str]
"""An operation, its attribute, the numbers of its operands' entries, and its result's shape and dtype character.

| operation | attribute | operands |
|---|---|---|
| array, scalar | its number among the call's | |
| constant | its value | |
| apply | a ufunc's name or "where", its loop's dtypes, and for a complex exp the scalars' parts | its own |
| copy | | a value, which is cast and broadcast |
| part | "real" or "imag" | the value that it is a view of |
| index, assign | a `Key` | a value, and what is assigned |
| transpose, reshape, broadcast | for the first, the order of the leading axes | the value that it is a view of |
| stack, concatenate, cross | the leading axis | its own |
| fold | a ufunc's name, and the leading axes that it folds | a value |
| total | the same, and it folds the block too | a value, and the initial one |
| forward, backward | | a value |
"""

Key = tuple[Any, ...]
"""An index for each leading axis: an integer, None, ("slice", start, stop, step) or ("list", integers)."""

WHOLE = ("slice", None, None, None)


class Selection(NamedTuple):
    key: Key
    shape: Shape
    is_view: bool


def as_key(index: object) -> Key:
    """A hashable form of the user's index, which may still have an ellipsis and reach into the block."""
    key: list[Any] = []
    for part in index if type(index) is tuple else (index,):
        if part is ... or part is None or type(part) is int:
            key.append(part)
        elif type(part) is slice:
            key.append(("slice", *(n if n is None else operator.index(n) for n in (part.start, part.stop, part.step))))
        elif isinstance(part, np.integer):
            key.append(int(part))
        elif isinstance(part, list | range | np.ndarray) and (a := np.asarray(part)).ndim == 1 and a.dtype.kind in "iu":
            key.append(("list", tuple(a.tolist())))
        else:
            raise refusal("index with a mask or with other values than integers and slices. Use np.where")
    return tuple(key)


def as_index(key: Key) -> tuple[Any, ...]:
    """For NumPy. The ellipsis keeps a single element an array."""
    parts = (p if type(p) is not tuple else slice(*p[1:]) if p[0] == "slice" else list(p[1]) for p in key)
    return *parts, ...


@functools.lru_cache(maxsize=1024)
def select(shape: Shape, key: Key, block_axes: int) -> Selection | None:
    """None if the index picks from the block."""
    named = sum(part is not None and part is not ... for part in key)
    if named > len(shape) or key.count(...) > 1:
        raise IndexError(f"too many indices or ellipses for an array with {len(shape)} axes")
    at = key.index(...) if ... in key else len(key)
    key = *key[:at], *[WHOLE] * (len(shape) - named), *key[at + 1 :]
    block = shape[-block_axes:]
    leading = key[: len(key) - len(block)]
    if any(part != WHOLE for part in key[len(leading) :]):
        return None
    picked = np.broadcast_to(False, shape[:-block_axes])[as_index(leading)].shape
    return Selection(leading, (*picked, *block), not any(type(p) is tuple and p[0] == "list" for p in leading))


@functools.lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def fits(shape: Shape, target: Shape) -> bool:
    """Whether it broadcasts to the target."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return shape == target or (len(shape) <= len(target) and all(n in (1, wanted) for n, wanted in pairs))
