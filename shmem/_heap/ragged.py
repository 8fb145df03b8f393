"""Whether a view of a ragged array means the same elements on a rank where the array has another shape.

A peer's elements are addressed by this rank's byte offsets. Those are right as far as both shapes
give an index the same offset. All that is known of a view is its offset, shape and strides, so
`a[2, :1]` cannot be told from `a.ravel()[8:9]`, and is judged as the former.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shmem._device.arrays import Buffer, c_strides

Shape = tuple[int, ...]


def shared_prefix(own: Shape, theirs: Shape, itemsize: int) -> int:
    """How many bytes at the start hold the same indices under both shapes."""
    own_bytes, their_bytes = _in_bytes(own, theirs, itemsize)
    return min(own_bytes[-1], their_bytes[-1]) if all(own_bytes) and all(their_bytes) else 0


def means_same(view: Buffer, low: int, own: Shape, theirs: Shape, itemsize: int) -> bool:
    """Whether the view, whose lowest byte is `low`, means the same under both shapes. It may pass the peer's end."""
    own, theirs = _in_bytes(own, theirs, itemsize)
    if len(own) == 1 or not view.nbytes or not all(own) or not all(theirs):
        return True
    array = view.array
    steps = [*zip(array.shape, map(abs, array.strides), strict=True), (view.dtype.itemsize, 1)]
    own_strides, their_strides = c_strides(own, 1), c_strides(theirs, 1)
    if highest := _highest_indices(low, steps, own):
        axes = zip(highest, theirs, own_strides, their_strides, strict=True)
        return all(index < length and (not index or ours == other) for index, length, ours, other in axes)
    if array.ndim == 1 and view.span()[1] == view.nbytes:
        return _is_flat(low, low + view.nbytes, own_strides, their_strides)
    return False


def _in_bytes(own: Shape, theirs: Shape, itemsize: int) -> tuple[Shape, Shape]:
    """Both as arrays of bytes, whose last axis takes in the trailing axes on which they agree."""
    ndim = max(len(own), len(theirs), 1)
    if len(own) <= 1:  # a flat array has no indices but flat ones
        own, theirs, ndim = (math.prod(own),), (math.prod(theirs),), 1
    own, theirs = (1,) * (ndim - len(own)) + own, (1,) * (ndim - len(theirs)) + theirs
    last = max((axis for axis in range(ndim) if own[axis] != theirs[axis]), default=0)
    return (*own[:last], math.prod(own[last:]) * itemsize), (*theirs[:last], math.prod(theirs[last:]) * itemsize)


def _highest_indices(low: int, steps: Sequence[tuple[int, int]], shape: Shape) -> list[int] | None:
    """The view's highest index on each axis, or None if it runs over the end of an axis, as a reshaped one does."""
    highest = _unravel(low, shape)
    for count, stride in steps:
        highest = [index + (count - 1) * step for index, step in zip(highest, _unravel(stride, shape), strict=True)]
    return highest if all(index < length for index, length in zip(highest, shape, strict=True)) else None


def _unravel(offset: int, shape: Shape) -> list[int]:
    indices = []
    for stride in c_strides(shape, 1):
        index, offset = divmod(offset, stride)
        indices.append(index)
    return indices


def _is_flat(start: int, stop: int, own_strides: Shape, their_strides: Shape) -> bool:
    """Whether these bytes, which span several rows, stand for a range of the flattened array.

    They may also be `a[i].ravel()` or `a[i:j].ravel()`, which begin or end elsewhere on the peer.
    """
    for ours, theirs in zip(own_strides, their_strides, strict=True):
        index = start // ours
        if (stop - 1) // ours > index:
            return ours == theirs or not start or bool(start % ours or stop % ours)
        start, stop = start - index * ours, stop - index * ours
        if (index and ours != theirs) or stop > theirs:
            return False
    return True
