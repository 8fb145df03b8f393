"""What a plan computes: its checked arguments, and the transform along each axis."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem import _settings
from shmem._arguments import as_ints, as_items, as_shape, brief
from shmem.layout._layout import check_addressable

DTYPES = ("float32", "float64", "complex64", "complex128")


class TransformKind(str, enum.Enum):
    """A kind of transform under SciPy's name, with the rules that hold for it on every backend."""

    FFT, RFFT = "fft", "rfft"
    DCT1, DCT2, DCT3, DCT4 = "dct1", "dct2", "dct3", "dct4"
    DST1, DST2, DST3, DST4 = "dst1", "dst2", "dst3", "dst4"

    def __str__(self) -> str:
        return self.value

    @property
    def number(self) -> int:
        """The type of a cosine or sine transform, from 1 to 4. It is 0 for a Fourier transform."""
        return 0 if self in (FFT, RFFT) else int(self[3])

    @property
    def inverse(self) -> TransformKind:
        """The cosine or sine transform that undoes this one, but for the scale."""
        return TransformKind(f"{self[:3]}{5 - self.number}") if self.number in (2, 3) else self

    @property
    def unpaired(self) -> list[int]:
        """The modes that stand only once in the spectrum of the mirrored field: the first, the last, or both."""
        return {TransformKind.DCT1: [0, -1], TransformKind.DCT2: [0], TransformKind.DST2: [-1]}.get(self, [])

    def period(self, length: int) -> int:
        """The number of points after which the field repeats. A cosine or sine transform mirrors it."""
        return 2 * (length + {TransformKind.DCT1: -1, TransformKind.DST1: 1}.get(self, 0)) if self.number else length


FFT, RFFT = TransformKind.FFT, TransformKind.RFFT
KINDS = tuple(kind.value for kind in TransformKind if kind is not RFFT)
"""The names that a user may give. A plan itself chooses the axis that it halves."""


class Form(NamedTuple):
    """The shape and dtype of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_length(self, axis: int, length: int) -> Form:
        axis %= len(self.shape)
        return Form((*self.shape[:axis], length, *self.shape[axis + 1 :]), self.dtype)

    def stored(self, is_wired: bool) -> Form:
        """The same in single precision, if it is wired."""
        return Form(self.shape, single_dtype(self.dtype)) if is_wired else self


def complex_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.complex64)


def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(dtype.char.lower())


class Wired(NamedTuple):
    """Whether the source and the result of some transforms in double precision are stored in single, as they travel."""

    source: bool = False
    result: bool = False

    def reversed(self) -> Wired:
        return Wired(self.result, self.source)

    def of_part(self, number: int, count: int) -> Wired:
        """For one of so many pieces of work that follow each other."""
        return Wired(self.source and number == 0, self.result and number == count - 1)


NOT_WIRED = Wired()


def single_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.complex64 if dtype.kind == "c" else np.float32)


class Transform(NamedTuple):
    """The transform along one axis, with its padding and its truncation.

    The spectrum is *wide* while it has all the modes that the transform yields, and *compact* with only the kept ones.
    """

    axis: int
    """Negative, so that it is the same with any leading axes."""
    kind: TransformKind
    length: int
    modes: int
    support: int
    """The first points of the grid, beyond which the field is zero. Only these are stored."""
    inverse: bool = False

    @property
    def is_fourier(self) -> bool:
        return self.kind in (FFT, RFFT)

    @property
    def truncates(self) -> bool:
        return self.modes < self.length

    @property
    def pads(self) -> bool:
        return self.support < self.length

    @property
    def is_partial(self) -> bool:
        """Whether it leaves out modes or points."""
        return self.truncates or self.pads

    @property
    def wide(self) -> int:
        return self.length // 2 + 1 if self.kind is RFFT else self.length

    @property
    def compact(self) -> int:
        return self.modes // 2 + 1 if self.kind is RFFT else self.modes

    @property
    def nyquist(self) -> int | None:
        """The index, in both forms, of the mode that has a place in the output but counts as dropped."""
        return self.modes // 2 if self.is_fourier and self.truncates and self.modes % 2 == 0 else None

    @property
    def runs(self) -> list[tuple[range, range]]:
        """The stretches of the compact spectrum, each with its place in the wide one."""
        if self.kind is not FFT or not self.truncates:
            return [(range(self.compact), range(self.compact))]
        head, shift = self.modes // 2 + 1, self.length - self.modes
        runs = [(range(head), range(head)), (range(head, self.modes), range(head + shift, self.length))]
        return [run for run in runs if run[0]]

    @property
    def dropped(self) -> range:
        """The indices of the wide spectrum that count as zero."""
        if not self.is_fourier or not self.truncates:
            return range(self.compact, self.wide)
        return range((self.modes + 1) // 2, self.length - (self.modes - 1) // 2 if self.kind is FFT else self.wide)

    def scale(self, norm: str) -> float:
        """The factor by which the norm multiplies the plain sums."""
        size = self.kind.period(self.length)
        if norm == "ortho":
            return 1 / math.sqrt(size)
        return 1 / size if self.inverse == (norm == "backward") else 1.0

    def reversed(self) -> Transform:
        return self._replace(inverse=not self.inverse)

    def result_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return (real_dtype if self.inverse else complex_dtype)(dtype) if self.kind is RFFT else dtype

    def result(self, form: Form) -> Form:
        form = form._replace(dtype=self.result_dtype(form.dtype))
        return form.with_length(self.axis, self.support if self.inverse else self.compact)

    def wavenumbers(self, indices: slice) -> NDArray[np.int64]:
        k = np.arange(indices.start, indices.stop, dtype=np.int64)
        if self.kind is FFT:
            k[k >= (self.modes + 1) // 2] -= self.modes
        return k

    def weights(self, indices: slice, norm: str) -> NDArray[np.int64]:
        """How often each of these modes stands in the full spectrum. One number if that is the same for all modes.

        The full spectrum of a cosine or sine axis is that of the mirrored field. It has each mode twice, but for the
        constant and the Nyquist mode. "ortho" has already scaled that into the coefficients.
        """
        if self.kind is FFT or (norm == "ortho" and not self.is_fourier):
            return np.array([1])
        single = [mode % self.length for mode in self.kind.unpaired]
        if self.kind is RFFT:
            single = [0] if self.modes % 2 else [0, self.modes // 2]
        return np.where(np.isin(self.wavenumbers(indices), single), 1, 2) if single else np.array([2])


def transformed(form: Form, transforms: Iterable[Transform]) -> Form:
    for transform in transforms:
        form = transform.result(form)
    return form


def result_dtype(transforms: Iterable[Transform], dtype: np.dtype[Any]) -> np.dtype[Any]:
    for transform in transforms:
        dtype = transform.result_dtype(dtype)
    return dtype


def keeps_form(transforms: Iterable[Transform], wired: Wired) -> bool:
    """Whether their result has the shape and the dtype of their source."""
    return wired.source == wired.result and not any(t.kind is RFFT or t.is_partial for t in transforms)


def _largest_value(dtype: np.dtype[Any]) -> float:
    return float(np.iinfo(dtype).max if dtype.kind in "iu" else np.finfo(dtype).max)


@dataclass(frozen=True)
class Problem:
    """The arguments of `Plan` that decide its result, with the defaults filled in."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...]
    norm: str
    modes: tuple[int, ...]
    kinds: tuple[str, ...]
    support: tuple[int, ...]
    is_wired: bool
    """Whether it computes in double precision, and its transposes send single."""

    @functools.cached_property
    def halved(self) -> int | None:
        periodic = [axis for axis, kind in zip(self.axes, self.kinds, strict=True) if kind == "fft"]
        return periodic[-1] if periodic and self.dtype.kind == "f" else None

    @functools.cached_property
    def transforms(self) -> dict[int, Transform]:
        """The forward transforms, by axis."""
        found = {}
        for axis, name, modes, support in zip(self.axes, self.kinds, self.modes, self.support, strict=True):
            kind = RFFT if axis == self.halved else TransformKind(name)
            found[axis] = Transform(axis - len(self.shape), kind, self.shape[axis], modes, support)
        return found

    def _with_lengths(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """The shape, with those lengths along `axes`."""
        given = dict(zip(self.axes, lengths, strict=True))
        return tuple(given.get(axis, length) for axis, length in enumerate(self.shape))

    @functools.cached_property
    def field(self) -> Form:
        """The input, without the zeros beyond its support."""
        return Form(self._with_lengths(self.support), self.dtype)

    @functools.cached_property
    def spectrum(self) -> Form:
        return transformed(self.field, self.transforms.values())

    @functools.cached_property
    def unpadded(self) -> Problem:
        """The plain problem of the size of the kept modes, which has the same spectrum."""
        shape = self._with_lengths(self.modes)
        return Problem(shape, self.dtype, self.axes, self.norm, self.modes, self.kinds, self.modes, is_wired=False)

    def wavenumbers(self, block: Sequence[slice], dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        """For each of `axes`, those of a block of the spectrum."""
        largest = max(t.modes // 2 if t.is_fourier else t.modes - 1 for t in self.transforms.values())
        if dtype.kind not in "ifc" or largest > _largest_value(dtype):
            raise TypeError(f"dtype {dtype} cannot hold signed wavenumbers up to {largest}")
        return [t.wavenumbers(block[axis]).astype(dtype) for axis, t in self.transforms.items()]

    def weights(self, block: Sequence[slice], dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        """For each of `axes`, those of a block of the spectrum."""
        if dtype.kind not in "iufc":
            raise TypeError(f"dtype {dtype} must be one of numbers")
        firsts = (t.weights(slice(0, min(t.compact, 2)), self.norm) for t in self.transforms.values())
        if (largest := math.prod(int(first.max()) for first in firsts)) > _largest_value(dtype):
            raise TypeError(f"dtype {dtype} cannot hold weights up to {largest}")
        return [t.weights(block[axis], self.norm).astype(dtype) for axis, t in self.transforms.items()]

    def __str__(self) -> str:
        modes = f", modes {self.modes}" if self.unpadded.shape != self.shape else ""
        kinds = f", kinds {self.kinds}" if set(self.kinds) != {"fft"} else ""
        support = f", support {self.support}" if self.field.shape != self.shape else ""
        wire = ", wire float32" if self.is_wired else ""
        return f"{self.shape} of {self.dtype}, axes {self.axes}, norm {self.norm!r}{modes}{kinds}{support}{wire}"


def as_problem(
    shape: object,
    dtype: Any,
    axes: object,
    norm: object,
    modes: object,
    kinds: Any,
    support: object = None,
    wire: object = None,
) -> Problem:
    """Checks the arguments of `Plan`."""
    extents, element = as_shape(shape), np.dtype(dtype)
    ndim = len(extents)
    if ndim < 2 or min(extents) < 1:
        raise ValueError(f"shape {brief(extents)} must have two or more axes, each of length 1 or more")
    check_addressable(extents)
    if element.name not in DTYPES or not element.isnative:
        raise TypeError(f"dtype {element} must be one of {', '.join(DTYPES)}")
    given = tuple(range(ndim)) if axes is None else as_ints(axes, "axes")
    chosen = tuple(axis % ndim for axis in given if -ndim <= axis < ndim)
    if not given or len(set(chosen)) != len(given):
        raise ValueError(f"axes {brief(given)} must be one or more different axes from {-ndim} to {ndim - 1}")
    norm = _settings.choice("norm", "backward" if norm is None else norm, ("backward", "ortho", "forward"))
    lengths = tuple(extents[axis] for axis in chosen)
    kept, names = _as_counts(modes, "modes", "modes", chosen, lengths), _as_kinds(kinds, chosen, lengths)
    points = _as_counts(support, "support", "points", chosen, lengths)
    return Problem(extents, element, chosen, norm, kept, names, points, _is_wired(wire, element))


def _as_counts(value: Any, name: str, unit: str, axes: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[int, ...]:
    """How much of each axis to keep. None stands for all, of one axis or of every one."""
    items = lengths if value is None else as_items(value, name)
    try:
        given = tuple(None if item is None else operator.index(item) for item in items)
    except TypeError:
        raise TypeError(
            f"{name} must be a sequence with an integer or None for each axis, not {brief(value)}"
        ) from None
    if len(given) != len(axes):
        raise ValueError(
            f"{name} {brief(given)} must have one number for each of the axes {axes}, or None for all of one"
        )
    for axis, count, length in zip(axes, given, lengths, strict=True):
        if count is not None and not 1 <= count <= length:
            raise ValueError(f"{name} {brief(given)} must keep from 1 to {length} {unit} of axis {axis}, its length")
    return tuple(count or length for count, length in zip(given, lengths, strict=True))


def _is_wired(value: object, dtype: np.dtype[Any]) -> bool:
    own, single = real_dtype(dtype), np.dtype(np.float32)
    if value is None:
        return False
    with contextlib.suppress(TypeError, ValueError, SyntaxError):  # NumPy's for a text that names no dtype
        if isinstance(value, str | type | np.dtype) and np.dtype(value) in (own, single):
            return bool(np.dtype(value) != own)
    choices = "None or 'float32'" if own == single else "None, 'float32' or 'float64'"
    raise ValueError(f"wire is the precision of the transposes: for {dtype} it must be {choices}, not {brief(value)}")


def _as_kinds(value: Any, axes: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[str, ...]:
    if value is None:
        return ("fft",) * len(axes)
    if not np.iterable(value):
        raise TypeError(f"kinds must be a sequence of names, one for each of the axes, not {brief(value)}")
    kinds = as_items(value, "kinds")
    if len(kinds) != len(axes):
        raise ValueError(f"kinds {brief(value)} must have one name for each of the axes {axes}")
    for axis, kind, length in zip(axes, kinds, lengths, strict=True):
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"kinds has {brief(kind)} for axis {axis}, but must choose from {', '.join(KINDS)}")
        if kind == "dct1" and length < 2:
            raise ValueError(f"kinds has 'dct1' for axis {axis}, which needs a length of 2 or more")
    return tuple(map(str, kinds))
