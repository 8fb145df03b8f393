"""Every kind of transform as steps on a tile of native/fft/tile.h.

A routine says in which slots it wants its input, and in which it leaves its result. So whatever only reorders, pads or
truncates is done by the loads and stores. All kinds come down to one complex forward FFT, in place. The cosine
transforms use the order of Makhoul (1980), and lengths with a large prime factor the convolution of Bluestein (1970).
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._planning.problem import FFT, RFFT, Transform, TransformKind, real_dtype

Slots = NDArray[np.int64]
"""One for each real point. Complex points have a further axis of two."""

_ZERO, _SPARE = 0, 1  # the slot that stays zero, and the one that takes what is not wanted
_LARGEST_PRIME = 127  # as in tile.h. Beyond it, the convolution is faster
_UNROLLED = range(2, 15)  # the radices of steps.h. Larger ones would spill more than they save
_COSTS = dict(zip(_UNROLLED, (15, 17, 17, 22, 19, 33, 25, 29, 31, 48, 33, 53, 37), strict=True))
"""The relative time of a step for each point, as measured with AVX2. Other vectors differ little."""
_PI = 4 * np.arctan(np.longdouble(1))


class Kind(enum.IntEnum):
    """What a step does for each row of its slots."""

    CLEAR = 0
    """Sets one to zero."""
    MIX = 1
    """Multiplies the first two by a real matrix of two by two, and writes the other two."""
    UNTANGLE = 2
    """Turns modes k and -k of n/2 complex points into those of n real points, or back."""
    BUTTERFLIES = 3
    """Transforms `radix` complex points that lie `stride` slots apart. The twiddles repeat after `period` rows."""


class TileStep(NamedTuple):
    kind: Kind
    slots: NDArray[Any]
    weights: NDArray[Any] = np.empty(0)
    radix: int = 0
    stride: int = 0
    period: int = 1


class Routine(NamedTuple):
    inputs: Slots
    outputs: Slots
    steps: Sequence[TileStep] = ()


class End(NamedTuple):
    """How a routine meets its source or its result."""

    slots: NDArray[np.int32]
    legs: NDArray[np.int32]
    """For each point, its place among the legs of the butterflies at that end. Those beyond them are zeros."""
    steps: int = 0
    """How many the moves can apply on their way, as far as those butterflies. With none, `legs` counts the points."""

    def plain(self) -> End:
        return _plain(self.slots) if self.steps else self


class Compiled(NamedTuple):
    """A routine in the types that native code reads."""

    source: End
    result: End
    steps: Sequence[TileStep]
    size: int
    """The slots of its tile."""
    real: np.dtype[Any]
    """The precision that it computes in."""


def unchanged(dtype: np.dtype[Any]) -> Compiled:
    """For lines of one point, by way of double precision."""
    end = _plain(np.array([[0, 1]] if dtype.kind == "c" else [0]))
    return Compiled(end, end, (), 2, np.dtype(np.float64))


@functools.lru_cache(maxsize=16)
def compiled(transform: Transform, dtype: np.dtype[Any], is_ortho: bool) -> Compiled:
    """For a source of that dtype. It leaves out `transform.scale`."""
    tile, n = _Tile(), transform.length
    if transform.kind is FFT:
        whole = tile.inverse_fft(n) if transform.inverse else tile.fft(n)
    elif transform.kind is RFFT:
        whole = tile.inverse_rfft(n) if transform.inverse else tile.rfft(n)
    else:
        kind = transform.kind.inverse if transform.inverse else transform.kind
        whole = tile.cosine_or_sine(kind, n, is_ortho)
        whole = tile.on_both_parts(whole) if dtype.kind == "c" else whole

    inputs, outputs, steps = _stored_part(transform, whole)
    steps = [
        step._replace(slots=_table(step.slots), weights=step.weights.astype(real_dtype(dtype), order="C"))
        for step in steps
        if len(step.slots)
    ]
    source, result, radices = _plain(inputs), _plain(outputs), _radices(n)[1]
    if transform.kind is FFT and radices and radices[0] in _UNROLLED:
        first = len(steps) - len(radices) - (_ZERO in outputs)
        source = _among_legs(inputs, steps[first], first + 1)
    if transform.kind is FFT and len(radices) > 1 and radices[-1] in _UNROLLED:
        result = _among_legs(outputs, steps[-1], 1)
    return Compiled(source, result, steps, tile.size, real_dtype(dtype))


def _table(numbers: NDArray[Any]) -> NDArray[np.int32]:
    return numbers.astype(np.int32, order="C")


def _plain(slots: NDArray[Any]) -> End:
    return End(_table(slots), np.arange(len(slots), dtype=np.int32))


def _among_legs(slots: Slots, butterflies: TileStep, steps: int) -> End:
    legs = np.add.outer(butterflies.slots, butterflies.stride * np.arange(butterflies.radix)).ravel()
    places = np.full(legs.max() + 1, len(legs))
    places[legs] = np.arange(len(legs))
    return End(_table(slots), _table(places[slots[:, 0]]), steps)


def _stored_part(transform: Transform, whole: Routine) -> Routine:
    """From the points of the support to the kept modes, or back."""
    grid, wide = (whole.outputs, whole.inputs) if transform.inverse else (whole.inputs, whole.outputs)
    modes = np.concatenate([wide[indices.start : indices.stop] for _, indices in transform.runs])
    if transform.nyquist is not None:
        modes[transform.nyquist] = _SPARE if transform.inverse else _ZERO
    points, dropped = grid[: transform.support], wide[transform.dropped.start : transform.dropped.stop]
    inputs, outputs, absent = (modes, points, dropped) if transform.inverse else (points, modes, grid[len(points) :])
    if transform.kind is not FFT:
        return Routine(inputs, outputs, [_clear(_ZERO, absent), *whole.steps])
    # Loads that apply the first butterflies pass over all steps before them.
    zero = [_clear(_ZERO)] if _ZERO in outputs else []
    return Routine(inputs, outputs, [_clear(absent), *whole.steps[:1], *zero, *whole.steps[1:]])


def _turns(numerators: Any, denominator: int) -> NDArray[np.complex128]:
    """exp(-2 pi i numerators / denominator), by way of long double."""
    step = math.isqrt(denominator) + 1  # sines of that many digits are slow, so it multiplies two of a few
    angles = np.outer([step, 1], np.arange(step)).astype(np.longdouble) * (-2 * _PI / denominator)
    coarse, fine = np.cos(angles) + 1j * np.sin(angles)
    high, low = np.divmod(np.asarray(numerators) % denominator, step)
    return np.asarray(coarse[high] * fine[low], np.complex128)


@functools.lru_cache(maxsize=2)
def _chirp(n: int, length: int) -> tuple[NDArray[np.complex128], NDArray[np.complex128]]:
    """For n points, and the spectrum of the kernel that they are convolved with."""
    chirp, kernel = _turns(np.arange(n) ** 2, 2 * n), np.zeros(length, np.clongdouble)
    kernel[:n] = kernel[-np.arange(n)] = chirp.conj()
    return chirp, (np.fft.fft(kernel) / length).astype(np.complex128)


def _pairs(first: Any, second: Any) -> NDArray[Any]:
    return np.stack(np.broadcast_arrays(first, second), axis=-1)


def _clear(*slots: Any) -> TileStep:
    return TileStep(Kind.CLEAR, np.concatenate([np.ravel(each) for each in slots]))


def _mix(to: Slots, sources: Slots, *matrix: Any) -> TileStep:
    weights = np.stack([np.broadcast_to(entry, len(to)) for entry in matrix], axis=1)
    return TileStep(Kind.MIX, np.concatenate([sources, to], axis=1), weights)


def _multiply(to: Slots, sources: Slots, factors: NDArray[Any], before: int = 1, after: int = 1) -> TileStep:
    """Of complex numbers. `before` and `after` are further signs for the imaginary parts of the sources and results."""
    re, im = factors.real, factors.imag
    return _mix(to, sources, re, -im * before, im * after, re * before * after)


def _scale(to: Slots, sources: Slots, factor: float) -> TileStep:
    """Of real numbers, two at a time."""
    odd = len(to) % 2
    to, sources = np.append(to, [_SPARE] * odd), np.append(sources, [_ZERO] * odd)
    return _mix(to.reshape(-1, 2), sources.reshape(-1, 2), factor, 0, 0, factor)


@functools.cache
def _radices(n: int) -> tuple[float, tuple[int, ...]]:
    """The cheapest steps for a length, and their cost. There are none if it has too large a prime factor."""
    if n == 1:
        return 0, ()
    choices = [radix for radix in _UNROLLED if n % radix == 0]
    choices = choices or [radix for radix in range(_UNROLLED.stop, _LARGEST_PRIME + 1) if n % radix == 0][:1]
    found: list[tuple[float, tuple[int, ...]]] = [(math.inf, ())]
    for radix in choices:
        cost, others = _radices(n // radix)
        found.append((cost + _COSTS.get(radix, 3 * radix), tuple(sorted((radix, *others), reverse=True))))
    return min(found)


class _Tile:
    """Makes unscaled routines for whole lines, each in slots of its own."""

    def __init__(self) -> None:
        self.size = 2

    def fft(self, n: int) -> Routine:
        """By decimation in time. Each digit of an index has a stride, which is padded to spread over the cache."""
        cost, radices = _radices(n)
        if cost == math.inf:
            return self._convolution(n)
        places, stride, strides = np.array(self.size), 2, []
        for radix in radices:
            places = np.add.outer(stride * np.arange(radix), places)
            strides.append(stride)
            stride = stride * radix + 2 * (stride * radix % 16 == 0)
        self.size += stride
        steps, period = [], 1
        for number, (radix, stride) in enumerate(zip(radices, strides, strict=True)):
            weights = _turns(np.outer(np.arange(period), np.arange(1, radix)), period * radix).ravel()
            if radix not in _UNROLLED:
                half = np.arange(1, radix // 2 + 1)
                weights = np.append(_turns(np.arange(radix), radix)[np.outer(half, half) % radix], weights)
            firsts = places.take(0, -1 - number).ravel()
            steps.append(TileStep(Kind.BUTTERFLIES, firsts, _pairs(weights.real, weights.imag), radix, stride, period))
            period *= radix
        inputs, outputs = places.T.ravel(), places.ravel()
        return Routine(_pairs(inputs, inputs + 1), _pairs(outputs, outputs + 1), steps)

    def inverse_fft(self, n: int) -> Routine:
        routine = self.fft(n)
        return routine._replace(outputs=routine.outputs[-np.arange(n)])

    def _convolution(self, n: int) -> Routine:
        lengths = (odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))
        length = min(lengths, key=lambda length: length * _radices(length)[0])
        there, back = self.fft(length), self.inverse_fft(length)
        chirp, spectrum = _chirp(n, length)
        inputs, outputs = there.inputs[:n], back.outputs[:n]
        steps = [_clear(there.inputs[n:]), _multiply(inputs, inputs, chirp), *there.steps]
        steps += [_multiply(back.inputs, there.outputs, spectrum), *back.steps]
        return Routine(inputs, outputs, [*steps, _multiply(outputs, outputs, chirp)])

    def rfft(self, n: int) -> Routine:
        """An even number of points are half as many complex ones."""
        if n % 2:
            inputs, outputs, steps = self.fft(n)
            outputs[0, 1] = _ZERO
            return Routine(inputs[:, 0], outputs[: n // 2 + 1], [_clear(inputs[:, 1]), *steps])
        inputs, packed, steps = self.fft(n // 2)
        return Routine(inputs.ravel(), _unpacked(packed, _ZERO), [*steps, *_untangle(packed, inverse=False)])

    def inverse_rfft(self, n: int) -> Routine:
        if n % 2:
            inputs, outputs, steps = self.inverse_fft(n)
            half = inputs[: n // 2 + 1].copy()
            half[0, 1], mirror = _SPARE, _mix(inputs[: n // 2 : -1], half[1:], 1, 0, 0, -1)
            return Routine(half, outputs[:, 0], [_clear(inputs[0, 1]), mirror, *steps])
        packed, outputs, steps = self.inverse_fft(n // 2)
        return Routine(_unpacked(packed, _SPARE), outputs.ravel(), [*_untangle(packed, inverse=True), *steps])

    def cosine_or_sine(self, kind: TransformKind, n: int, is_ortho: bool) -> Routine:
        routine = (self._sine if kind.startswith("dst") else self._cosine)(kind.number, n)
        if not is_ortho:
            return routine
        read, written = routine.inputs[kind.inverse.unpaired], routine.outputs[kind.unpaired]
        before, after = _scale(read, read, math.sqrt(2)), _scale(written, written, math.sqrt(0.5))
        return routine._replace(steps=[before, *routine.steps, after])

    def on_both_parts(self, real: Routine) -> Routine:
        """The tile's only routine, for the real parts of complex points, and again for the imaginary ones."""
        shift = self.size - 2
        self.size += shift

        def moved(slots: Slots) -> Slots:
            return np.where(slots > _SPARE, slots + shift, slots)

        steps = [*real.steps, *(step._replace(slots=moved(step.slots)) for step in real.steps)]
        return Routine(_pairs(real.inputs, moved(real.inputs)), _pairs(real.outputs, moved(real.outputs)), steps)

    def _cosine(self, number: int, n: int) -> Routine:
        k, half = np.arange(n), np.arange(n // 2 + 1)
        folded = np.where(k % 2, n - 1 - k // 2, k // 2)  # the even points, and then the odd ones in reverse
        if number == 1:
            inputs, outputs, steps = self.rfft(2 * n - 2)
            return Routine(inputs[:n], outputs[:, 0], [_scale(inputs[: n - 1 : -1], inputs[1 : n - 1], 1), *steps])
        if number == 4:
            inputs, outputs, steps = self.fft(n)
            before = _multiply(inputs, _pairs(inputs[:, 0], _ZERO), _turns(k + n * (2 * k >= n), 2 * n))
            after = _multiply(outputs, outputs, 2 * _turns(2 * k + 1, 8 * n))
            return Routine(inputs[folded, 0], outputs[:, 0], [before, *steps, after])
        # Coefficients k and n - k lie in the two slots of the real FFT's mode k.
        inputs, outputs, steps = self.rfft(n) if number == 2 else self.inverse_rfft(n)
        modes = outputs if number == 2 else inputs
        coefficients = np.append(modes[:, 0], modes[1 : (n + 1) // 2, 1][::-1])
        if number == 2:
            after = _multiply(np.where(modes == _ZERO, _SPARE, modes), modes, 2 * _turns(half, 4 * n), after=-1)
            return Routine(inputs[folded], coefficients, [*steps, after])
        sources = _pairs(modes[:, 0], np.append(coefficients, _ZERO)[n - half])
        before = _multiply(modes, sources, _turns(-half, 4 * n), before=-1)
        return Routine(coefficients, outputs[folded], [before, *steps])

    def _sine(self, number: int, n: int) -> Routine:
        """Types 2 to 4 are cosine transforms with one side reversed, and alternating signs on the other."""
        if number == 1:
            inputs, outputs, steps = self.rfft(2 * n + 2)
            upper = inputs[: n + 1 : -1]
            mirror = [_clear(inputs[[0, n + 1]]), _scale(inputs[1 : n + 1], upper, -1)]
            return Routine(upper, outputs[1:-1, 1], [*mirror, *steps])
        inputs, outputs, steps = self._cosine(number, n)
        if number == 2:
            return Routine(inputs, outputs[::-1], [_scale(inputs[1::2], inputs[1::2], -1), *steps])
        return Routine(inputs[::-1], outputs, [*steps, _scale(outputs[1::2], outputs[1::2], -1)])


def _unpacked(packed: Slots, imaginary: int) -> Slots:
    """The first and the last mode of real points are real, and share the slots of one complex number."""
    return np.concatenate([[[packed[0, 0], imaginary]], packed[1:], [[packed[0, 1], imaginary]]])


def _untangle(packed: Slots, *, inverse: bool) -> list[TileStep]:
    k = np.arange(1, len(packed) // 2 + 1)
    twiddles = -1j * _turns(k, 2 * len(packed))
    share, twiddles = (1.0, twiddles.conj()) if inverse else (0.5, twiddles / 2)
    weights = np.stack([np.full(len(k), share), twiddles.real, twiddles.imag], axis=1)
    ends = _mix(packed[:1], packed[:1], 1, 1, 1, -1)
    return [ends, TileStep(Kind.UNTANGLE, _pairs(packed[k, 0], packed[-k, 0]), weights)]
