"""Structured dtypes: whether the gaps between their fields are padding, or fields that a view has left out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np


def _fields(dtype: np.dtype[Any]) -> list[tuple[np.dtype[Any], int]]:
    """The dtype and the offset of each."""
    fields: Any = dtype.fields
    return [fields[name][:2] for name in dtype.names or ()]


def _all_bytes(count: int) -> int:
    return (1 << count) - 1


@functools.lru_cache(maxsize=64)
def gaps(dtype: np.dtype[Any]) -> int:
    """A mask with a bit for each byte of an item that belongs to no field, at any depth."""
    if dtype.subdtype:
        each = gaps(dtype.base)
        return each and each * (_all_bytes(dtype.itemsize) // _all_bytes(dtype.base.itemsize))  # once per element
    mask = 0 if dtype.names is None else _all_bytes(dtype.itemsize)
    for field, offset in _fields(dtype):
        mask &= ~((_all_bytes(field.itemsize) & ~gaps(field)) << offset)
    return mask


def _records_in(dtype: np.dtype[Any]) -> Iterator[np.dtype[Any]]:
    """The dtype itself if it is structured, and all such that are nested in it."""
    if dtype.base.names is not None:
        yield dtype.base
    for field, _ in _fields(dtype.base):
        yield from _records_in(field)


def _is_padded_as_in_c(record: np.dtype[Any]) -> bool:
    """Whether it was made with `align=True`, which then explains all gaps between its own fields.

    A selection may have the same offsets, and inherits `isalignedstruct`. But NumPy gives it an alignment of 1.
    """
    fields = _fields(record)
    if sum(field.itemsize for field, _ in fields) == record.itemsize:
        return True
    twin = np.dtype({"names": list(record.names or ()), "formats": [field for field, _ in fields]}, align=True)
    return (twin.alignment, twin.itemsize, _fields(twin)) == (record.alignment, record.itemsize, fields)


def gaps_are_padding(view: np.dtype[Any], memory: np.dtype[Any]) -> bool:
    """Whether nothing else can be stored in the gaps of a view's dtype. `memory` is the dtype that it was made with."""
    unnamed, names = gaps(view), set(view.names or ())
    records = [record for record in _records_in(memory) if record.itemsize == view.itemsize]
    if not records:
        return all(map(_is_padded_as_in_c, _records_in(view)))
    fuller = [record for record in records if unnamed & ~gaps(record)]
    return len(fuller) < len(records) and not any(names <= set(record.names or ()) for record in fuller)
