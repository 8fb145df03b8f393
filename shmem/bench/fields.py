"""Random fields whose transforms any rank can work out block by block, and the FFT library on a whole one."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.fft

from shmem import Array
from shmem.bench import data, limit
from shmem.bench.options import Grid
from shmem.bench.run import Entry, Run, Unavailable
from shmem.bench.timing import Contender

_TERMS = 2
_ELEMENTS = 1 << 22  # at a time, which bounds the temporaries
_ROUNDINGS = {2: 40, 3: 20}
"""The tolerance, in roundings of the largest value. With two axes that stands less far above the typical value."""


class Field:
    """A sum of outer products of random lines, so that its spectrum is the same sum of the lines' spectra.

    With `modes` it has no others, so that a round trip gives it back. With `cosine` the first axis has a DCT.
    With `support` it is zero beyond those lengths.
    With `remember` each block is computed once, and stays in memory. Whoever asks for one must then not change it.
    """

    def __init__(
        self,
        run: Run,
        grid: Grid,
        modes: Sequence[int] | None = None,
        *,
        cosine: bool = False,
        support: Sequence[int] | None = None,
        remember: bool = False,
    ) -> None:
        self._run, self.grid, self._remember = run, grid, remember
        self._blocks: dict[tuple[str, tuple[range, ...]], Array] = {}
        self.dtype, self.complex_dtype = np.dtype(grid.dtype), np.promote_types(grid.dtype, np.complex64)
        self._dtypes = {
            "field": self.dtype,
            "full": self.complex_dtype,
            "kept": self.complex_dtype,
            "factor": np.finfo(self.dtype).dtype,
            "convolved": self.dtype,
        }
        self._lines: dict[str, list[Array]] = {name: [] for name in self._dtypes}
        is_real = self.dtype.kind == "f"
        for axis, (n, m) in enumerate(zip(grid.shape, modes or grid.shape, strict=True)):
            line = data.noise(np, (_TERMS, n), "f8" if is_real else "c16", axis)
            if support:
                line[:, support[axis] :] = 0
            full = np.fft.fft(line)
            if m < n:
                full[:, (m + 1) // 2 : n - (m - 1) // 2] = 0
            line = np.fft.ifft(full).real if is_real else np.fft.ifft(full)
            # The factor is one outer product, which keeps the terms apart, and even, which keeps a field real.
            factor = np.zeros((_TERMS, n))
            factor[0] = 1 + data.noise(np, (n,), "f8", axis, 1)[np.minimum(np.arange(n), n - np.arange(n))]
            convolved = np.fft.ifft(factor[0] * full)
            self._lines["convolved"].append(convolved.real if is_real else convolved)
            k = np.rint(np.fft.fftfreq(m) * m).astype(int)
            if is_real and axis == len(grid.shape) - 1:
                full, k = full[:, : n // 2 + 1], np.arange(m // 2 + 1)
            elif cosine and axis == 0:
                full = scipy.fft.dct(line)
            for name, values in ("field", line), ("full", full), ("kept", full[:, k]), ("factor", factor[:, k]):
                self._lines[name].append(values)
        self.spectrum_shape = tuple(lines.shape[1] for lines in self._lines["kept"])
        self._full_shape = tuple(lines.shape[1] for lines in self._lines["full"])
        self.nbytes = math.prod(self.spectrum_shape) * self.complex_dtype.itemsize // run.size

    def block(self, what: str, slices: Sequence[slice] | None = None) -> Array:
        """Compute all or part of the "field", of its "kept" modes, or of its "full" spectrum.

        There is also a real "factor" for the kept modes and, without a cosine axis, the field "convolved" with it.
        """
        ranges = self._ranges(what, slices)
        if not self._remember:
            return self._compute(what, ranges)
        if (what, ranges) not in self._blocks:
            self._blocks[what, ranges] = self._compute(what, ranges)
        return self._blocks[what, ranges]

    def _ranges(self, what: str, slices: Sequence[slice] | None) -> tuple[range, ...]:
        cuts = slices or [slice(None)] * len(self.grid.shape)
        return tuple(range(lines.shape[1])[cut] for lines, cut in zip(self._lines[what], cuts, strict=True))

    def _compute(self, what: str, ranges: Sequence[range]) -> Array:
        xp, dtype = self._run.xp, self._dtypes[what]
        x, *others = (
            xp.asarray(lines[:, own.start : own.stop], dtype)
            for lines, own in zip(self._lines[what], ranges, strict=True)
        )
        result = xp.zeros(tuple(map(len, ranges)), dtype)
        for term in range(_TERMS):
            first = x[term].reshape(-1, *[1] * len(others))
            rest = others[0][term] if len(others) == 1 else others[0][term, :, None] * others[1][term]
            for rows in _pieces(result.shape):
                result[rows] += first[rows] * rest
        return result

    def count_wrong(
        self,
        found: Array,
        what: str,
        slices: Sequence[slice] | None = None,
        rounds: float = 1,
        precision: str | None = None,
    ) -> int:
        """Compare with `block`. Rounding errors grow with the `rounds` that the data has been through.

        `precision` is the coarsest dtype that the data has passed through, if that is not its own.
        """
        size = math.prod(float(abs(lines).max()) for lines in self._lines[what])
        tolerance = _ROUNDINGS[len(self.grid.shape)] * rounds * float(np.finfo(precision or self.dtype).eps) * size
        ranges = self._ranges(what, slices)
        if found.shape != tuple(map(len, ranges)):
            return max(int(found.size), 1)
        wrong = 0
        for rows in _pieces(found.shape):
            if self._remember:
                expected = self.block(what, slices)[rows]
            else:
                expected = self._compute(what, (ranges[0][rows], *ranges[1:]))
            wrong += data.count_wrong(self._run.xp, found[rows], expected, tolerance)
        return wrong

    def alone(self, work: str = "forward") -> list[Entry]:
        """List hipFFT or cuFFT on the whole array in one process, for "forward", "backward" or "convolve"."""
        library = "hipFFT" if self._run.device.backend == "hip" else "cuFFT"
        name = f"{library}, one process" + f", {work}" * (work != "forward")
        return [Entry(name, functools.partial(self._alone, work), "limit")] * self._run.on_gpu

    def _library_plan(self, *, inverse: bool) -> Callable[[Array, Array], object]:
        """Plan as CuPy does. The result takes a source and a target, and only executes the plan."""
        cufft = importlib.import_module("cupy.cuda.cufft")
        letters = [{"f": "R", "d": "D", "F": "C", "D": "Z"}[dtype.char] for dtype in (self.dtype, self.complex_dtype)]
        sides = [(self.grid.shape, 1, 1), (self._full_shape, 1, 1)]
        if inverse:
            letters.reverse()
            sides.reverse()
        kind = getattr(cufft, "CUFFT_" + "2".join(letters))
        execute = cufft.PlanNd(self.grid.shape, *sides[0], *sides[1], kind, 1, "C", -1, None).fft
        direction = cufft.CUFFT_INVERSE if inverse else cufft.CUFFT_FORWARD
        return lambda source, target: execute(source, target, direction)

    def _alone(self, work: str) -> Contender:
        """At its best: planned, into arrays that exist, and with no pass for scaling."""
        run, xp, points = self._run, self._run.xp, math.prod(self.grid.shape)
        if self.dtype.kind == "f" and run.device.backend == "hip":
            raise Unavailable("its real plans overwrite their input, and in several axes some give wrong results")
        if run.rank:
            return limit.idle()
        if work == "backward":
            return self._backward_alone()

        u, spectrum = self.block("field"), xp.empty(self._full_shape, self.complex_dtype)
        call = functools.partial(self._library_plan(inverse=False), u, spectrum)
        if work == "forward":
            check = functools.partial(self.count_wrong, spectrum, "full")
            return Contender(call, lambda: spectrum.fill(np.nan), check, note=limit.handicap(run))

        back = self._library_plan(inverse=True)
        factor, result = xp.full(spectrum.shape, 1 / points, np.finfo(self.dtype).dtype), xp.empty_like(u)

        def convolve() -> None:
            call()
            back(xp.multiply(spectrum, factor, out=spectrum), result)

        return Contender(convolve, lambda: result.fill(np.nan), lambda: self.count_wrong(result, "field"))

    def _backward_alone(self) -> Contender:
        """A transform to real numbers overwrites its input. That costs the next call no time, but spoils its result."""
        xp, given = self._run.xp, self.block("full")
        spectrum, u = xp.empty_like(given), xp.empty(self.grid.shape, self.dtype)
        call = functools.partial(self._library_plan(inverse=True), spectrum, u)

        def poison() -> None:
            xp.multiply(given, 1 / math.prod(self.grid.shape), out=spectrum)
            u.fill(np.nan)

        def count_wrong() -> int:
            if self.dtype.kind == "f":
                poison()
                call()
            return self.count_wrong(u, "field", rounds=2)  # a less exact library must not drop out of a comparison

        poison()
        return Contender(call, poison, count_wrong, note=limit.handicap(self._run))


def _pieces(shape: Sequence[int]) -> list[slice]:
    """Cut the first axis into pieces of about `_ELEMENTS`."""
    rows = max(_ELEMENTS // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, start + rows) for start in range(0, shape[0], rows)]
