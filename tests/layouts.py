"""Layouts for the tests."""

import numpy as np

import shmem
from shmem.layout._blocks import TableDecomposition


def uneven(team, shape):
    """No grid gives these blocks: the ranks run backwards, each taking a third of what is left along the next axis."""
    rest = [slice(0, n) for n in shape]
    for step in range(team.size - team.rank):
        axis, own = step % len(shape), list(rest)
        cut = rest[axis].start + (rest[axis].stop - rest[axis].start) // 3
        if step < team.size - 1:
            own[axis], rest[axis] = slice(rest[axis].start, cut), slice(cut, rest[axis].stop)
    return shmem.Layout.from_slices(team, shape, own)


def bisected(shape, count, rng):
    """Blocks from random cuts of the largest block, in random order."""
    boxes = [np.array([[0] * len(shape), shape])]
    while len(boxes) < count:
        boxes.sort(key=lambda box: (box[1] - box[0]).prod())
        left, right, axis = boxes[-1], boxes[-1].copy(), rng.integers(len(shape))
        left[1, axis] = right[0, axis] = rng.integers(left[0, axis], left[1, axis] + 1)
        boxes.append(right)
    table = rng.permutation(np.array(boxes, np.int64))
    return TableDecomposition(shape, table[:, 0], table[:, 1])
