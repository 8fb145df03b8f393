"""B-spline clouds as dense matrices, from the definition alone, and particles that are hard to get right."""

import math

import numpy as np


def bspline(x, points, order, derivative=0):
    """Around each point, as a sum of truncated powers. Where it jumps, it has the value from above."""
    degree, x = order - 1 - derivative, x[:, None]
    total = np.zeros((len(x), len(points)))
    for k in range(order + 1 if degree >= 0 else 0):
        knots = points + k - order / 2
        total += (-1) ** k * math.comb(order, k) * (x >= knots) * (x - knots) ** degree
    return np.where(x < points + order / 2, total / math.factorial(max(degree, 0)), 0)


def shares(x, length, is_periodic, order, derivative=0, margin=0):
    """A row for each position, and a column for each point. Between walls, `margin` more points lie beyond each."""
    if not is_periodic:
        return bspline(x, np.arange(-margin, length + margin), order, derivative)
    images = range(-2 - order // length, 3 + order // length)
    return sum(bspline(np.fmod(x, length), np.arange(length) + i * length, order, derivative) for i in images)


def _matrices(x, shape, periodic, order, derivative, along=None, margins=(0, 0, 0)):
    counts = [count + (axis == along) for axis, count in enumerate(derivative or [0] * len(shape))]
    axes = zip(x.T.astype("f8"), shape, periodic, counts, margins, strict=False)
    return [shares(column, n, wraps, order, count, margin) for column, n, wraps, count, margin in axes]


def _subscripts(ndim):
    return ",".join(f"p{axis}" for axis in "ijk"[:ndim]), "..." + "ijk"[:ndim]


def deposited(x, weights, shape, periodic, order, derivative=None):
    rows, field = _subscripts(len(shape))
    return np.einsum(f"{rows},p...->{field}", *_matrices(x, shape, periodic, order, derivative), weights, optimize=True)


def interpolated(x, whole, shape, periodic, order, margins, gradient=False, derivative=None):
    """`whole` has the margins along the axes that have walls."""
    rows, field = _subscripts(len(shape))
    values = [
        np.einsum(f"{rows},{field}->p...", *_matrices(x, shape, periodic, order, derivative, along, margins), whole)
        for along in (range(len(shape)) if gradient else [None])
    ]
    return np.stack(values, axis=-1) if gradient else values[0]


def hard_positions(halo, rank, order, dtype, count, rng):
    """Wherever a cloud fits that rank: at the ends, on cuts, points and midpoints, and in far images."""
    columns = []
    axes = zip(halo.layout.slices_of(rank), halo.width, halo.layout.global_shape, halo.periodic, strict=True)
    for own, width, length, is_periodic in axes:
        low, high = (
            np.dtype(dtype).type(end) for end in (own.start - width + order / 2 - 1, own.stop + width - order / 2)
        )
        if high <= low:
            return np.empty((0, len(halo.width)), dtype)
        ends = np.array([low, high, own.start, own.stop, 0, 0.5, -0.5], dtype)
        special = np.concatenate([ends, np.nextafter(ends, low - 9), np.arange(low, high, 0.5, dtype), [-1e-20]])
        x = rng.uniform(low, high, count).astype(dtype)
        x = np.where(rng.random(count) < 0.4, rng.choice(special, count).astype(dtype), x)
        x[(x < low) | (x >= high) | (abs(x) < 1e-30)] = low
        if is_periodic:  # rounding moves them, and the largest are whole numbers
            periods = rng.choice([1, -1, 7, -1000, 2.0**31, -(3.0**30), 7.0**40], count) * rng.integers(1, 9, count)
            far = (x + periods * length).astype(dtype)
            fits = (np.fmod(far.astype("f8"), length) - low) % length < high - low - 1e-9
            x = np.where(fits & (rng.random(count) < 0.3), far, x)
        columns.append(x)
    return np.stack(columns, axis=1)
