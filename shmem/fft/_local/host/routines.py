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

from shmem.fft._planning.problem import FFT, RFFT, Transform, TransformKind

Slots = NDArray[np.int64]
"""One for each real point. Complex points have a further axis of two."""

_ZERO, _SPARE = 0, 1  # the slot that stays zero, and the one that takes what is not wanted
_LARGEST_PRIME = 127  # as in tile.h. Beyond it, the convolution is faster
_UNROLLED = range(2, 17)  # the radices of steps.h
_PI = 4 * np.arctan(np.longdouble(1))


X = {}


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
    inputs: NDArray[Any]
    outputs: NDArray[Any]
    steps: Sequence[TileStep] = ()

    @property
    def size(self) -> int:
        """The slots of its tile."""
        reaches = (step.slots.max() + (step.radix - 1) * step.stride + 1 for step in self.steps)
        return int(max(self.inputs.max(), self.outputs.max(), *reaches)) + 1

    def between(self, before: Sequence[TileStep] = (), after: Sequence[TileStep] = ()) -> Routine:
        return self._replace(steps=[*before, *self.steps, *after])


def unchanged(dtype: np.dtype[Any]) -> Routine:
    """For lines of one point."""
    slots = np.array([[0, 1]] if dtype.kind == "c" else [0], np.int32)
    return Routine(slots, slots)


@functools.lru_cache(maxsize=64)
def routine_of(transform: Transform, dtype: np.dtype[Any], is_ortho: bool, registers: int) -> Routine:
    """For a source of that dtype, in the types that native code reads. It leaves out `transform.scale`."""
    tile, n = _Tile(registers), transform.length
    if transform.kind is FFT:
        whole = tile.inverse_fft(n) if transform.inverse else tile.fft(n)
    elif transform.kind is RFFT:
        whole = tile.inverse_rfft(n) if transform.inverse else tile.rfft(n)
    else:
        kind = transform.kind.inverse if transform.inverse else transform.kind
        parts = [tile.cosine_or_sine(kind, n, is_ortho) for _ in range(2 if dtype.kind == "c" else 1)]
        inputs, outputs = (np.stack([part[side] for part in parts], axis=1) for side in (0, 1))
        whole = Routine(inputs, outputs, [step for part in parts for step in part.steps])

    inputs, outputs, steps = _stored_part(transform, whole)
    real = np.dtype(dtype.char.lower())
    steps = [
        step._replace(slots=step.slots.astype(np.int32, order="C"), weights=step.weights.astype(real, order="C"))
        for step in steps
        if len(step.slots)
    ]
    return Routine(inputs.astype(np.int32, order="C"), outputs.astype(np.int32, order="C"), steps)


def _stored_part(transform: Transform, whole: Routine) -> Routine:
    """From the points of the support to the kept modes, or back."""
    grid, wide = (whole.outputs, whole.inputs) if transform.inverse else (whole.inputs, whole.outputs)
    modes = np.concatenate([wide[indices.start : indices.stop] for _, indices in transform.runs])
    if transform.nyquist is not None:
        modes[transform.nyquist] = _SPARE if transform.inverse else _ZERO
    points, dropped = grid[: transform.support], wide[transform.dropped.start : transform.dropped.stop]
    if transform.inverse:
        return Routine(modes, points, [_clear(_ZERO, dropped), *whole.steps])
    return Routine(points, modes, [_clear(_ZERO, grid[transform.support :]), *whole.steps])


def _turns(numerators: Any, denominator: int) -> NDArray[np.clongdouble]:
    """exp(-2 pi i numerators / denominator), with more digits than a double has."""
    angles = (np.asarray(numerators) % denominator).astype(np.longdouble) * (-2 * _PI / denominator)
    return np.asarray(np.cos(angles) + 1j * np.sin(angles))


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


def _step_cost(radix: int, registers: int) -> float:
    """Roughly in cycles for each point. A butterfly takes two registers for each, and spills what does not fit."""
    if X.get(0): return X[0](radix)
    arithmetic = math.log2(radix) if radix in (2, 4, 8, 16) else 1.25 * math.log2(radix) if radix < 11 else radix / 2.6
    return 2 + arithmetic + 3 * max(1 - registers / (2 * radix), 0)


@functools.cache
def _radices(n: int, registers: int) -> tuple[float, tuple[int, ...]]:
    """The cheapest steps for a length, and their cost. That is infinite if it has too large a prime factor."""
    if n == 1:
        return 0, ()
    choices = [radix for radix in _UNROLLED if n % radix == 0]
    choices = choices or [radix for radix in range(_UNROLLED.stop, _LARGEST_PRIME + 1) if n % radix == 0][:1]
    found = [(math.inf, (n,))]
    for radix in choices:
        cost, others = _radices(n // radix, registers)
        found.append((cost + _step_cost(radix, registers), tuple(sorted((radix, *others), reverse=True))))
    return min(found)


class _Tile:
    """Makes unscaled routines for whole lines, each in slots of its own."""

    def __init__(self, registers: int) -> None:
        self._registers, self._used = registers, 2

    def fft(self, n: int) -> Routine:
        """By decimation in time. Each digit of an index has a stride, which is padded to spread over the cache."""
        cost, radices = _radices(n, self._registers)
        if cost == math.inf:
            return self._convolution(n)
        places, stride, strides = np.array(self._used), 2, []
        for radix in radices:
            places = np.add.outer(stride * np.arange(radix), places)
            strides.append(stride)
            stride = stride * radix + 2 * (stride * radix % 16 == 0)
        self._used += stride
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
        length = min(lengths, key=lambda length: length * _radices(length, self._registers)[0])
        there, back = self.fft(length), self.inverse_fft(length)
        chirp, kernel = _turns(np.arange(n) ** 2, 2 * n), np.zeros(length, np.clongdouble)
        kernel[:n] = kernel[-np.arange(n)] = chirp.conj()
        inputs, outputs = there.inputs[:n], back.outputs[:n]
        steps = [_clear(there.inputs[n:]), _multiply(inputs, inputs, chirp), *there.steps]
        steps += [_multiply(back.inputs, there.outputs, np.fft.fft(kernel) / length), *back.steps]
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
        return routine.between([_scale(read, read, math.sqrt(2))], [_scale(written, written, math.sqrt(0.5))])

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
