"""Along one axis: how a function's spectrum on one grid becomes its spectrum on another."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._planning.problem import FFT, Problem, Transform, TransformKind

Run = tuple[range, range]
"""Indices of the source, and their places in the target."""

_WALL_EXCESS = math.sqrt(2) - 1


class WallTerms(NamedTuple):
    """Changes a whole line `y` of a spectrum into `y + written.T @ (read @ y)`.

    With "ortho", "dct1", "dct3" and "dst3" multiply the points on a wall by √2 before they transform. So each wall
    value leaves a term in every coefficient, which depends on the grid and is no part of the function's waves.
    The rows are orthogonal, and so may be applied one after another.
    """

    read: NDArray[np.float64]
    written: NDArray[np.float64]


class AxisRule(NamedTuple):
    """The steps, in their order. Indices of the target that are in no run become zero."""

    remove: WallTerms | None
    runs: list[Run]
    scale: float
    ends: dict[int, float]
    """Further factors for single indices of the target."""
    restore: WallTerms | None

    @classmethod
    def unchanged(cls, length: int) -> AxisRule:
        return cls(None, [(range(length), range(length))], 1.0, {}, None)


def check_alike(source: Problem, target: Problem) -> None:
    """Raises unless the two can hold the same function."""
    if source.dtype != target.dtype:
        raise TypeError(f"source has dtype {source.dtype}, but this plan has {target.dtype}. Nothing is cast")
    if len(source.shape) != len(target.shape):
        raise ValueError(f"source has shape {source.shape} and this plan {target.shape}, with another number of axes")
    kinds = [{axis: transform.kind for axis, transform in each.transforms.items()} for each in (source, target)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"source has axes {source.axes} of kinds {source.kinds}, and this plan {target.axes} of {target.kinds}. "
            "They must have the same kind along each axis, and a real plan must halve the same one"
        )
    for axis, (old, new) in enumerate(zip(source.shape, target.shape, strict=True)):
        if axis not in target.transforms and old != new:
            raise ValueError(
                f"axis {axis} is not transformed, so its length must be the same: source has {old}, and this plan {new}"
            )


def rules_between(source: Problem, target: Problem) -> list[AxisRule]:
    """One for each axis."""
    return [
        _rule(source.transforms[axis], source.norm, target.transforms[axis], target.norm)
        if axis in target.transforms
        else AxisRule.unchanged(length)
        for axis, length in enumerate(target.shape)
    ]


def _rule(source: Transform, source_norm: str, target: Transform, target_norm: str) -> AxisRule:
    runs = _runs(source, target)
    if (source.length, source_norm) == (target.length, target_norm):  # one transform, however much of it is kept
        return AxisRule(None, runs, 1.0, {}, None)
    ends = {
        index: factor
        for index in sorted({*_unpaired(source), *_unpaired(target)})
        if runs and index in runs[0][1]
        if (factor := _end_gain(target, target_norm, index) / _end_gain(source, source_norm, index)) != 1
    }
    scale = _gain(target, target_norm) / _gain(source, source_norm)
    remove, restore = _wall_terms(source, source_norm, inverse=True), _wall_terms(target, target_norm, inverse=False)
    return AxisRule(remove, runs, scale, ends, restore)


def _runs(source: Transform, target: Transform) -> list[Run]:
    """The modes that both have. An index means the same wave on every grid, but for the negative wavenumbers."""
    smaller = min(source, target, key=lambda transform: transform.modes)
    if not smaller.is_fourier:
        drops_nyquist = source.modes != target.modes and -1 in smaller.kind.unpaired and not smaller.truncates
        runs = [(range(smaller.modes - drops_nyquist),) * 2]
    elif source.modes == target.modes and source.nyquist is None and target.nyquist is None:
        runs = [(range(smaller.compact),) * 2]
    else:  # also for equally many modes, if one plan truncates: it takes its Nyquist mode as zero
        highest = (smaller.modes - 1) // 2
        runs = [(range(highest + 1),) * 2]
        if smaller.kind is FFT:
            runs.append((range(source.modes - highest, source.modes), range(target.modes - highest, target.modes)))
    return [run for run in runs if run[0]]


def _gain(transform: Transform, norm: str) -> float:
    """The coefficient of a complex wave of amplitude 1."""
    period = transform.kind.period(transform.length)
    return {"backward": period, "ortho": math.sqrt(period), "forward": 1}[norm]


def _unpaired(transform: Transform) -> list[int]:
    return [mode % transform.length for mode in transform.kind.unpaired]


def _end_gain(transform: Transform, norm: str, index: int) -> float:
    """A cosine or sine is two complex waves. They fall on one coefficient for the constant and the Nyquist mode."""
    if index not in _unpaired(transform):
        return 1.0
    return math.sqrt(2) if norm == "ortho" else 2.0


def _wall_terms(transform: Transform, norm: str, *, inverse: bool) -> WallTerms | None:
    """Puts the terms into the kept coefficients, or with `inverse` takes them out."""
    kind = transform.kind
    if norm != "ortho" or not kind.inverse.unpaired:
        return None
    k = np.arange(transform.modes)
    if kind is TransformKind.DCT1:  # the sum and the difference of the two walls
        waves = np.array([k % 2 == 0, k % 2 == 1]) * np.where(np.isin(k, _unpaired(transform)), 1, math.sqrt(2))
    else:
        waves = np.array([(-1.0 if kind is TransformKind.DST3 else 1.0) ** k])
    read = waves * math.sqrt(2 / kind.period(transform.length))  # the orthogonal matrix's columns at the walls
    squares = (read**2).sum(axis=1, keepdims=True)
    return WallTerms(read, read * (-_WALL_EXCESS / (1 + _WALL_EXCESS * squares) if inverse else _WALL_EXCESS))
