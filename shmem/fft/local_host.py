"""Local transforms by SciPy, tile by tile, so that each tile is transformed while it is in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.fft
import scipy.fftpack

from shmem import _host
from shmem.arrays import Array, Buffer
from shmem.fft.schedule import Transform, scale

TILE_BYTES = 512 << 10
_WHOLE_BYTES = 1280 << 10  # several axes are transformed together up to this size
_STREAMING_BYTES = 8 << 20
_LANES = 8  # lines side by side at least, for the library's vector code


class HostEngine:
    """Applies each axis's share of the norm as it goes."""

    overwrites: tuple[str, ...] = ("c2r",)
    """The kinds of transform that use their input as scratch."""

    def __init__(self, norm: str) -> None:
        self._norm = norm
        self._tile = np.empty(0, np.uint8)

    @property
    def nbytes(self) -> int:
        return self._tile.nbytes

    def padding(self, length: int, itemsize: int) -> int:
        """Elements to add to a row: rows a power of two apart all fall into the same cache sets."""
        return 64 // itemsize if length * itemsize % 512 == 0 else 0

    def normalise(self, out: Array, inverse: bool, points: int) -> None:
        pass

    def run(self, transform: Transform, dst: Array, src: Array, *, rehearsal: bool = False) -> None:
        """`dst` may be `src` for c2c. A rehearsal only reserves memory."""
        if not dst.size:
            return
        kind, axes, inverse = transform
        spectrum = src if kind == "c2r" else dst
        groups = [[axes[-1]]]
        for axis in reversed(axes[:-1]):
            if math.prod(spectrum.shape[a] for a in (axis, *groups[-1])) * spectrum.itemsize > _WHOLE_BYTES:
                groups.append([])
            groups[-1].insert(0, axis)
        first, *others = (tuple(group) for group in groups)
        passes = [(Transform(kind, first, inverse), dst, src)]
        passes += [(Transform("c2c", group, inverse), spectrum, spectrum) for group in others]
        for part, to, source in reversed(passes) if kind == "c2r" else passes:
            self._pass(part, to, source, rehearsal)

    def _pass(self, transform: Transform, dst: Array, src: Array, rehearsal: bool) -> None:
        kind, axes, inverse = transform
        if kind != "c2c" and axes[-1] != dst.ndim - 1:  # real rows must be contiguous in the tile
            order = [axis for axis in range(dst.ndim) if axis != axes[-1]] + [axes[-1]]
            dst, src = dst.transpose(order), src.transpose(order)
            transform = Transform(kind, tuple(map(order.index, axes)), inverse)
        spectrum = src if kind == "c2r" else dst
        if spectrum.nbytes <= _WHOLE_BYTES and spectrum.strides[-1] == spectrum.itemsize and spectrum.flags.aligned:
            if not rehearsal:
                self._transform(transform, dst, src, spectrum)
            return

        steps = _tile_shape(spectrum, transform.axes)
        padded = (*steps[:-1], steps[-1] + self.padding(steps[-1], spectrum.itemsize))
        nbytes = math.prod(padded) * spectrum.itemsize
        if nbytes > self._tile.nbytes:
            self._tile = np.empty(nbytes, np.uint8)
        tile = np.ndarray(padded, spectrum.dtype, self._tile)
        streaming = dst.nbytes >= _STREAMING_BYTES and dst is not src
        for where in () if rehearsal else _tiles(spectrum.shape, steps, transform.axes):
            work = tile[tuple(map(slice, spectrum[where].shape))]
            self._transform(transform, dst[where], src[where], work, streaming)

    def _transform(self, transform: Transform, dst: Array, src: Array, work: Array, streaming: bool = False) -> None:
        """`work` has the complex side's shape, and may be that side itself."""
        kind, axes, inverse = transform
        complex_fft = scipy.fft.ifftn if inverse else scipy.fft.fftn
        if kind == "c2c":
            _copy(work, src)
            _in_place(complex_fft, work, axes=axes, norm=self._norm)
            _copy(dst, work, streaming)
            return

        # scipy.fft's real transforms always allocate. fftpack's work in place, on r0 r1 i1 r2 i2 ...,
        # which is the complex row but for its first number if it starts one place in.
        length = (src if kind == "r2c" else dst).shape[-1]
        row = work.view(work.real.dtype)
        packed, factor = row[..., 1 : length + 1], scale(self._norm, inverse, length)
        if kind == "r2c":
            _copy(packed, src)
            _in_place(scipy.fftpack.rfft, packed)
            row[..., 0], row[..., 1], row[..., length + 1 :] = row[..., 1], 0, 0
        else:
            _copy(work, src)
            factor *= length  # irfft divides by it
        if len(axes) > 1:
            _in_place(complex_fft, work, axes=axes[:-1], norm=self._norm)
        if abs(factor - 1) > 1e-15:
            row *= factor
        if kind == "c2r":
            row[..., 1] = row[..., 0]
            _in_place(scipy.fftpack.irfft, packed)
        _copy(dst, work if kind == "r2c" else packed, streaming)


def _in_place(function: Callable[..., Array], array: Array, **options: Any) -> None:
    result = function(array, overwrite_x=True, **options)
    if not np.may_share_memory(result, array):  # overwrite_x permits, and does not promise
        array[...] = result


def _copy(dst: Array, src: Array, streaming: bool = False) -> None:
    if streaming and dst.strides[-1] == dst.itemsize:
        _host.copy([(Buffer(dst).region(), Buffer(src).region(), src.nbytes)], True)
    elif dst is not src:
        dst[...] = src


def _tile_shape(array: Array, axes: tuple[int, ...]) -> list[int]:
    """Whole along the transformed axes; the room that is left goes to the innermost others."""
    room = max(TILE_BYTES // (array.itemsize * math.prod(array.shape[axis] for axis in axes)), 1)
    room = max(room, _LANES) if len(axes) == 1 else room
    steps = list(array.shape)
    for axis in reversed(range(array.ndim)):
        if axis not in axes:
            steps[axis] = min(steps[axis], room)
            room //= steps[axis]
    return steps


def _tiles(shape: tuple[int, ...], steps: list[int], axes: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    cuts = [
        [slice(None)] if axis in axes else [slice(at, at + step) for at in range(0, length, step)]
        for axis, (length, step) in enumerate(zip(shape, steps, strict=True))
    ]
    return itertools.product(*cuts)
