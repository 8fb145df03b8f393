"""Dense random fields whose products, derivatives and spectra follow from transforms of single lines."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmem import Array
from shmem.bench import data

_PIECE = 1 << 23  # elements at a time, which bounds the temporaries

Slices = Sequence[slice]


@dataclass(frozen=True)
class Box:
    """A periodic box of side 2π: the points of its grid, the modes that it keeps, and the dtype of a field."""

    points: tuple[int, ...]
    modes: tuple[int, ...]
    dtype: str

    @classmethod
    def dealiased(cls, modes: tuple[int, ...], dtype: str) -> Box:
        """Make the box of the 3/2 rule."""
        return cls(tuple(3 * m // 2 for m in modes), modes, dtype)

    @property
    def is_real(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def real_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.finfo(self.dtype).dtype)

    @property
    def complex_dtype(self) -> np.dtype[Any]:
        return np.promote_types(self.dtype, np.complex64)

    @property
    def spectrum_shape(self) -> tuple[int, ...]:
        return (*self.modes[:-1], self.modes[-1] // 2 + 1) if self.is_real else self.modes

    @property
    def rounding(self) -> float:
        """The error that a check allows, relative to a bound on the values."""
        return 20 * float(np.finfo(self.dtype).eps)

    def wavenumber_line(self, axis: int) -> Array:
        """Return the wavenumbers along one axis of the whole spectrum, on the host."""
        length = self.spectrum_shape[axis]
        return np.arange(length) if length < self.modes[axis] else _signed(length)

    def wavenumbers(self, xp: Any, slices: Slices) -> Array:
        """Return the wave vectors of a part of the spectrum, with the components along a leading axis."""
        lines = [self.wavenumber_line(axis)[cut] for axis, cut in enumerate(slices)]
        return xp.stack(xp.broadcast_arrays(*_spread(xp, lines, self.real_dtype)))


def _signed(n: int) -> Array:
    return np.rint(np.fft.fftfreq(n) * n).astype(int)


def _spread(xp: Any, lines: Sequence[Array], dtype: Any) -> list[Array]:
    """Put each line on the device, along an axis of its own."""
    axes = range(len(lines))
    shapes = [[len(line) if other == axis else 1 for other in axes] for axis, line in enumerate(lines)]
    return [xp.asarray(line.astype(dtype).reshape(shape)) for line, shape in zip(lines, shapes, strict=True)]


def pieces(slices: Slices) -> Iterator[tuple[slice, Slices]]:
    """Cut a block into runs of planes. Yield each one's rows in the block, and its slices of the whole array."""
    first, *others = slices
    planes = max(_PIECE // max(math.prod(cut.stop - cut.start for cut in others), 1), 1)
    for start in range(first.start, first.stop, planes):
        stop = min(start + planes, first.stop)
        yield slice(start - first.start, stop - first.start), (slice(start, stop), *others)


@dataclass(frozen=True)
class OuterSum:
    """An array that is a sum of outer products. A term has one line, on the host, for each axis."""

    terms: list[list[Array]]
    dtype: np.dtype[Any]

    @property
    def bound(self) -> float:
        """An upper bound on the magnitude of the elements."""
        return sum(math.prod(float(abs(line).max()) for line in term) for term in self.terms)

    def block(self, xp: Any, slices: Slices) -> Array:
        """Compute a part of the array on the device."""

        def product(term: list[Array]) -> Array:
            lines = [line[cut] for line, cut in zip(term, slices, strict=True)]
            return functools.reduce(operator.mul, _spread(xp, lines, self.dtype))

        return functools.reduce(operator.iadd, map(product, self.terms))

    def write(self, xp: Any, out: Array, slices: Slices) -> None:
        """Like `block`, into `out` and with small temporaries."""
        for rows, piece in pieces(slices):
            out[rows] = self.block(xp, piece)

    def count_wrong(self, xp: Any, found: Array, slices: Slices, rounding: float) -> int:
        """Compare with `block`."""
        tolerance = rounding * self.bound
        return sum(data.count_wrong(xp, found[rows], self.block(xp, at), tolerance) for rows, at in pieces(slices))


@dataclass(frozen=True)
class Separable:
    """A field on a box's grid that is a sum of products of functions of one coordinate each."""

    box: Box
    terms: list[list[Array]]

    @classmethod
    def random(cls, box: Box, seed: int) -> Separable:
        """Make a field of about unit size, which has all the modes that the box keeps and no others."""
        lines = []
        for axis, (n, m) in enumerate(zip(box.points, box.modes, strict=True)):
            spectrum = np.fft.fft(4 * data.noise(np, (n,), "f8" if box.is_real else "c16", seed, axis))
            lines.append(np.fft.ifft(spectrum * _is_kept(_signed(n), n, m)))
        return cls(box, [lines])

    def __add__(self, other: Separable) -> Separable:
        return Separable(self.box, self.terms + other.terms)

    def __sub__(self, other: Separable) -> Separable:
        return self + other.scaled(-1)

    def __mul__(self, other: Separable) -> Separable:
        return Separable(self.box, [list(map(operator.mul, a, b)) for a in self.terms for b in other.terms])

    def scaled(self, factor: float) -> Separable:
        return Separable(self.box, [[factor * first, *others] for first, *others in self.terms])

    def derivative(self, axis: int) -> Separable:
        factor = 1j * _signed(self.box.points[axis])
        terms = [list(term) for term in self.terms]
        for term in terms:
            term[axis] = np.fft.ifft(factor * np.fft.fft(term[axis]))
        return Separable(self.box, terms)

    def laplacian(self) -> Separable:
        parts = [self.derivative(axis).derivative(axis) for axis in range(len(self.box.points))]
        return functools.reduce(operator.add, parts)

    def values(self) -> OuterSum:
        """Return the field on the grid."""
        terms = [[line.real if self.box.is_real else line for line in term] for term in self.terms]
        return OuterSum(terms, np.dtype(self.box.dtype))

    def spectrum(self) -> OuterSum:
        """Return the kept modes, as a plan with `norm="forward"` gives them."""

        def kept(axis: int, line: Array) -> Array:
            k = self.box.wavenumber_line(axis)
            return np.fft.fft(line, norm="forward")[k] * _is_kept(k, len(line), self.box.modes[axis])

        terms = [[kept(axis, line) for axis, line in enumerate(term)] for term in self.terms]
        return OuterSum(terms, self.box.complex_dtype)


def _is_kept(k: Array, points: int, modes: int) -> Array:
    """An axis that drops any modes also drops its Nyquist mode."""
    return (2 * abs(k) < modes) | (modes == points)


def cross(a: Sequence[Separable], b: Sequence[Separable]) -> list[Separable]:
    return [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def curl(a: Sequence[Separable]) -> list[Separable]:
    return [a[j].derivative(i) - a[i].derivative(j) for i, j in ((1, 2), (2, 0), (0, 1))]
