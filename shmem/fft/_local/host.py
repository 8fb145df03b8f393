"""Local transforms by SciPy, tile by tile, so that each tile is transformed while it is in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.fft
import scipy.fftpack

from shmem import _host
from shmem._device.arrays import Array
from shmem._device.backends.host import host_array
from shmem.fft._planning.passes import Library, Pass, Start, Where
from shmem.fft._planning.problem import (
    NOT_WIRED,
    Form,
    Transform,
    Wired,
    complex_dtype,
    real_dtype,
    result_dtype,
    single_dtype,
    transformed,
)
from shmem.fft._planning.views import Action, Memory, View, dense

_TILE_BYTES = 1 << 20
_WHOLE_BYTES = 1280 << 10  # several axes are transformed together up to this size
_STREAMING_BYTES = 8 << 20
_LINES = 8  # side by side at least, for SciPy's vector code

Part = tuple[Where, Where]
"""A box of what is stored, and its place in a tile, which has the whole grid or the wide spectrum."""


class HostLibrary(Library):
    """Each transform applies its own share of the norm."""

    label = "SciPy"
    small_bytes = 32 << 10
    slice_bytes = 4 << 20

    def __init__(self, norm: str) -> None:
        self.norm = norm
        self.tile = np.empty(0, np.uint8)

    @property
    def nbytes(self) -> int:
        return self.tile.nbytes

    def padding(self, length: int, itemsize: int) -> int:
        """Rows that lie a power of two apart all fall into the same cache sets."""
        return 64 // itemsize if length * itemsize % 512 == 0 else 0

    def copy(self) -> Pass:
        return _Copy()

    def passes(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired = NOT_WIRED, block_bytes: float = 0
    ) -> list[Pass]:
        return self._passes(transforms, dtype, wired, scales=True, at_home=False)

    def _passes(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired, *, scales: bool, at_home: bool
    ) -> list[Pass]:
        if not transforms:
            return [_Copy(single_dtype(dtype) if wired.result else dtype)] if wired.source != wired.result else []
        groups, halved, inverse = _groups(transforms, dtype), _halved(transforms), transforms[0].inverse
        nearest = groups[-1 if inverse else 0]
        at_home = at_home and (halved is None or (halved.axis == -1 and halved in nearest))
        # A tile has all points of the grid, in full precision.
        at_home = at_home and not (wired.result if inverse else wired.source) and not any(t.pads for t in nearest)
        passes: list[Pass] = []
        for number, group in enumerate(groups):
            ends = wired.of_part(number, len(groups))
            passes.append(_Tiled(self, group, dtype, ends, scales=scales, at_home=at_home and group is nearest))
            dtype = result_dtype(group, dtype)
        return passes

    def home(self, transforms: Sequence[Transform], form: Form, start: Start) -> View:
        """That of a tile: with padded rows, and real rows packed into those of their spectrum."""
        if (halved := _halved(transforms)) is None:
            return dense(*start, form, (), self.padding(form.shape[-1], form.dtype.itemsize))
        if halved.axis != -1:
            return dense(*start, form)
        wide = self.home((), Form((*form.shape[:-1], halved.wide), complex_dtype(form.dtype)), start)
        itemsize = form.dtype.itemsize
        return View(wide.area, wide.offset + itemsize, form.shape, (*wide.strides[:-1], itemsize), form.dtype)

    def fused_passes(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired, *, at_home: bool
    ) -> list[Pass]:
        return self._passes(transforms, dtype, wired, scales=False, at_home=at_home)

    def fused_missing_scale(self, transforms: Sequence[Transform]) -> float:
        """That of the halved axis, for which SciPy takes no `norm`."""
        return _halving_factor(halved, self.norm) if (halved := _halved(transforms)) else 1.0


def _halved(transforms: Sequence[Transform]) -> Transform | None:
    return next((t for t in transforms if t.kind == "rfft"), None)


def _halving_factor(transform: Transform, norm: str) -> float:
    factor = transform.scale(norm) * (transform.length if transform.inverse else 1)  # irfft divides by it
    return factor if abs(factor - 1) > 1e-15 else 1.0


def _groups(transforms: Sequence[Transform], dtype: np.dtype[Any]) -> list[list[Transform]]:
    """Each has as many transforms as fit the cache together."""
    itemsize = (complex_dtype(dtype) if _halved(transforms) else dtype).itemsize
    groups: list[list[Transform]] = []
    for transform in transforms:
        lengths = {t.axis: t.wide for t in (*(groups or [[]])[-1], transform)}
        if not groups or (len(lengths) > 1 and math.prod(lengths.values()) * itemsize > _WHOLE_BYTES):
            groups.append([])
        groups[-1].append(transform)
    return groups


class _Copy(Pass):
    """Converts to the dtype, if there is one."""

    def __init__(self, dtype: np.dtype[Any] | None = None) -> None:
        self._dtype = dtype

    def result(self, form: Form) -> Form:
        return form if self._dtype is None else form._replace(dtype=self._dtype)

    def compile(self, dst: View, src: View, where: Where) -> list[Action]:
        store = _store if self._dtype is None else _convert
        return [lambda memory: store(dst.on_host(memory), src.on_host(memory))]


def _store(dst: Array, src: Array) -> None:
    dst[...] = src


def _convert(dst: Array, src: Array) -> None:
    with np.errstate(all="ignore"):  # as on a GPU. Only some ranks would warn or raise, and underflow is harmless
        dst[...] = src


class _Tiled(Pass):
    """Loads a tile, applies the transforms in place, and stores it.

    The tile holds the whole grid or the wide spectrum. Each transform visits only the lines of it that are kept at
    that point, and are not all zero. With `at_home`, the array on the grid's side lies like such tiles, and serves as
    them. `dtype` is that of the source in full precision.
    """

    def __init__(
        self,
        library: HostLibrary,
        transforms: Sequence[Transform],
        dtype: np.dtype[Any],
        wired: Wired,
        *,
        scales: bool,
        at_home: bool,
    ) -> None:
        self._library, self._transforms, self._scales, self._at_home = library, transforms, scales, at_home
        self._dtype, self._wired, self._halved = dtype, wired, _halved(transforms)
        self.axes = tuple({t.axis for t in self._transforms})
        resizes = any(t.is_partial for t in transforms)
        self.in_place = not (at_home or self._halved or resizes) and wired.source == wired.result
        self.order = ()

    def result(self, form: Form) -> Form:
        return transformed(form._replace(dtype=self._dtype), self._transforms).stored(self._wired.result)

    def compile(self, dst: View, src: View, where: Where) -> list[Action]:
        library, ndim = self._library, len(src.shape)
        axes = list(range(-ndim, 0))
        if self._halved:  # real rows must be contiguous in the tile
            axes.sort(key=self._halved.axis.__eq__)
        dst, src = (_transposed(view, axes) for view in (dst, src))
        transforms = [t._replace(axis=axes.index(t.axis) - ndim) for t in self._transforms]
        lengths = {t.axis % ndim: t.wide for t in transforms}
        shape = tuple(lengths.get(axis, length) for axis, length in enumerate(src.shape))
        wide = Form(shape, complex_dtype(self._dtype) if self._halved else self._dtype)
        transform = _TileTransform(transforms, ndim, self._dtype, library.norm, self._scales)
        steps = _tile_shape(wide, list(lengths))
        tiles = list(_tiles(shape, steps, list(lengths)))
        streaming = dst.form.nbytes >= _STREAMING_BYTES and dst != src and dst.strides[-1] == dst.dtype.itemsize
        store = _convert if self._wired.result else _host.stream_array if streaming else _store

        if self._at_home:
            inverse = transforms[0].inverse
            home = dst if inverse else src
            if self._halved:
                strides = *home.strides[:-1], wide.dtype.itemsize
                home = View(home.area, home.offset - home.dtype.itemsize, shape, strides, wide.dtype)

            def run_at_home(memory: Memory) -> None:
                work, other = home.on_host(memory), (src if inverse else dst).on_host(memory)
                for tile, _ in tiles:
                    transform(None if inverse else other[tile], other[tile] if inverse else None, work[tile], store)

            return [run_at_home]

        fits = wide.nbytes <= _WHOLE_BYTES and dst.form == wide and dst.strides[-1] == wide.dtype.itemsize
        if fits and not any(t.truncates for t in self._transforms):

            def run_in_result(memory: Memory) -> None:
                result = dst.on_host(memory)
                transform(None, None if dst == src else src.on_host(memory), result, store)

            return [run_in_result]

        padded = (*steps[:-1], steps[-1] + library.padding(steps[-1], wide.dtype.itemsize))
        nbytes = math.prod(padded) * wide.dtype.itemsize
        if nbytes > library.tile.nbytes:
            library.tile = host_array((nbytes,), library.tile.dtype)

        def run_in_tiles(memory: Memory) -> None:
            result, source = dst.on_host(memory), src.on_host(memory)
            room = np.ndarray(padded, wide.dtype, library.tile)
            for tile, used in tiles:
                transform(result[tile], source[tile], room[used], store)

        return [run_in_tiles]


class _TileTransform:
    """The transforms of one tile. The halved axis, if any, is the last."""

    def __init__(
        self, transforms: Sequence[Transform], ndim: int, dtype: np.dtype[Any], norm: str, scales: bool
    ) -> None:
        self._norm, self._real, self._halved = norm, real_dtype(dtype), _halved(transforms)
        self._factor = _halving_factor(self._halved, norm) if self._halved and scales else 1.0
        self._starts_packed = self._halved is not None and dtype.kind == "f"
        runs = {t.axis: _runs(t, is_spectrum=t.inverse) for t in transforms}
        self._loads = _parts(runs, ndim)
        self._steps: list[tuple[Transform, list[Part]]] = []
        for transform in transforms:
            del runs[transform.axis]
            self._steps.append((transform, _parts(runs, ndim)))
            runs[transform.axis] = _runs(transform, is_spectrum=not transform.inverse)
        self._stores = _parts(runs, ndim)

    def __call__(
        self, dst: Array | None, src: Array | None, work: Array, store: Callable[[Array, Array], None]
    ) -> None:
        """`work` has the wide spectrum's shape. It stands for `src` or `dst` if that is None."""
        data = self._packed(work) if self._starts_packed else work
        if src is not None:
            for compact, wide in self._loads:
                data[wide] = src[compact]
        for transform, parts in self._steps:
            for _, wide in parts:
                self._transform(transform, (work if transform.kind == "rfft" else data)[wide])
            if transform.kind == "rfft":
                data = self._packed(work) if transform.inverse else work
        if dst is not None:
            for compact, wide in self._stores:
                store(dst[compact], data[wide])

    def _packed(self, work: Array) -> Array:
        """Where the real rows lie.

        scipy.fft's real transforms always allocate. fftpack's work in place, on r0 r1 i1 r2 i2 ..., which is the
        complex row but for its first number if it starts one place in.
        """
        assert self._halved is not None
        return work.view(self._real)[..., 1 : self._halved.length + 1]

    def _transform(self, transform: Transform, data: Array) -> None:
        axis, kind, inverse = transform.axis, transform.kind, transform.inverse
        trailing = (slice(None),) * (-1 - axis)
        if inverse and transform.truncates:
            data[(..., slice(transform.dropped.start, transform.dropped.stop), *trailing)] = 0
        if not inverse and transform.pads:
            (self._packed(data) if kind == "rfft" else data)[(..., slice(transform.support, None), *trailing)] = 0
        if kind == "fft":
            _in_place(scipy.fft.ifft if inverse else scipy.fft.fft, data, axis=axis, norm=self._norm)
        elif kind == "rfft":
            self._halve(transform, data)
        else:
            function = getattr(scipy.fft, "i" * inverse + kind[:3])
            if data.dtype.kind == "f":
                _in_place(function, data, type=int(kind[3]), axis=axis, norm=self._norm)
            else:  # SciPy would make two passes, one for the real parts and one for the imaginary
                _in_place(function, data[..., None].view(self._real), type=int(kind[3]), axis=axis - 1, norm=self._norm)
        if not inverse and transform.nyquist is not None:
            data[(..., transform.nyquist, *trailing)] = 0

    def _halve(self, transform: Transform, data: Array) -> None:
        row, packed = data.view(self._real), self._packed(data)
        if transform.inverse:
            row[..., 1] = row[..., 0]
            _in_place(scipy.fftpack.irfft, packed)
        else:
            _in_place(scipy.fftpack.rfft, packed)
            row[..., 0], row[..., 1], row[..., transform.length + 1 :] = row[..., 1], 0, 0
        if self._factor != 1:  # last, or irfft's sums could overflow
            result = packed if transform.inverse else row
            result *= self._factor


def _runs(transform: Transform, *, is_spectrum: bool) -> list[tuple[slice, slice]]:
    """The stretches of an axis that are stored, each with its place in a tile."""
    runs = transform.runs if is_spectrum else [(range(transform.support), range(transform.support))]
    return [(slice(a.start, a.stop), slice(b.start, b.stop)) for a, b in runs]


def _parts(by_axis: Mapping[int, list[tuple[slice, slice]]], ndim: int) -> list[Part]:
    """The boxes that these stretches make, with all of the other axes."""
    runs = [by_axis.get(axis, [(slice(None), slice(None))]) for axis in range(-ndim, 0)]
    return [(tuple(a for a, _ in box), tuple(b for _, b in box)) for box in itertools.product(*runs)]


def _transposed(view: View, axes: Sequence[int]) -> View:
    return view._replace(shape=tuple(view.shape[a] for a in axes), strides=tuple(view.strides[a] for a in axes))


def _in_place(function: Callable[..., Array], array: Array, **options: Any) -> None:
    result = function(array, overwrite_x=True, **options)
    if not np.may_share_memory(result, array):  # overwrite_x permits, and does not promise
        array[...] = result


def _tile_shape(form: Form, axes: Sequence[int]) -> list[int]:
    """Whole along the transformed axes; the room that is left goes to the innermost others."""
    room = max(_TILE_BYTES // (form.dtype.itemsize * math.prod(form.shape[axis] for axis in axes)), 1)
    room = max(room, _LINES) if len(axes) == 1 else room
    steps = list(form.shape)
    for axis in reversed(range(len(steps))):
        if axis not in axes:
            tiles = max(round(steps[axis] / room), 1)  # even ones: 129 is not cut into 128 and 1
            steps[axis] = -(-steps[axis] // tiles) if room > 1 else 1
            room = max(room // steps[axis], 1)
    return steps


def _tiles(shape: Sequence[int], steps: Sequence[int], axes: Sequence[int]) -> Iterator[tuple[Where, Where]]:
    """Each tile's place in the array, and the part of the room that it fills."""
    cuts = [
        [(slice(None), slice(length))]
        if axis in axes
        else [(slice(at, at + step), slice(min(step, length - at))) for at in range(0, length, step)]
        for axis, (length, step) in enumerate(zip(shape, steps, strict=True))
    ]
    return ((tuple(a for a, _ in tile), tuple(b for _, b in tile)) for tile in itertools.product(*cuts))
