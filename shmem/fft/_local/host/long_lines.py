"""The transform of lines that are too long for a tile, by SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft

from shmem._device.arrays import Array
from shmem.fft._planning.passes import Pass, Where
from shmem.fft._planning.problem import Form, Transform, Wired, keeps_form
from shmem.fft._planning.views import Action, Memory, View

_LINES = 4  # at a time, for SciPy's vector code. It allocates its results


class LongLines(Pass):
    """`dtype` is that of the source in full precision."""

    def __init__(self, transform: Transform, dtype: np.dtype[Any], wired: Wired, norm: str) -> None:
        self._transform, self._dtype, self._wired, self._norm = transform, dtype, wired, norm
        self.axes = (transform.axis,)
        self.in_place = keeps_form([transform], wired)

    def result(self, form: Form) -> Form:
        return self._transform.result(form._replace(dtype=self._dtype)).stored(self._wired.result)

    def compile(self, dst: View, src: View, where: Where) -> list[Action]:
        def run(memory: Memory) -> None:
            result, source = (np.moveaxis(view.on_host(memory), self.axes[0], -1) for view in (dst, src))
            with np.errstate(all="ignore"):  # as native code does. Only some ranks would warn or raise
                for index in np.ndindex(source.shape[:-2]):
                    for first in range(0, source.shape[-2], _LINES):
                        lines = (*index, slice(first, first + _LINES))
                        self._apply(result[lines], source[lines])

        return [run]

    def _apply(self, result: Array, source: Array) -> None:
        transform = self._transform
        runs = [(slice(a.start, a.stop), slice(b.start, b.stop)) for a, b in transform.runs]
        if transform.inverse and transform.truncates:
            source, compact = np.zeros((len(source), transform.wide), self._dtype), source
            for kept, wide in runs:
                source[:, wide] = compact[:, kept]
            source[:, transform.dropped.start : transform.dropped.stop] = 0
        function = getattr(scipy.fft, "i" * transform.inverse + transform.kind.rstrip("1234"))
        options = {"type": transform.kind.number} if transform.kind.number else {}
        if self.in_place and not any(self._wired):  # new arrays would cost their page faults
            result[...] = source
            result[...] = function(result, norm=self._norm, overwrite_x=True, **options)
            return
        whole = function(source.astype(self._dtype, copy=False), n=transform.length, norm=self._norm, **options)
        if transform.inverse:
            result[...] = whole[:, : transform.support]
            return
        for kept, wide in runs:
            result[:, kept] = whole[:, wide]
        if transform.nyquist is not None:
            result[:, transform.nyquist] = 0
