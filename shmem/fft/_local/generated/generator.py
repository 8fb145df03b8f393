"""Which transforms get a generated kernel, and the device memory and modules that those share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._device.arrays import Buffer
from shmem.fft._local.generated import source
from shmem.fft._local.generated.kernels import Kernel
from shmem.fft._local.generated.launches import GeneratedPass, Pace
from shmem.fft._local.generated.lines import Line, Target
from shmem.fft._local.runtime import Runtime
from shmem.fft._planning.problem import NOT_WIRED, Transform, Wired

_LEAST_LAG = 3  # planes
_RING_BYTES = 17 << 20  # beyond which the misses of an H100's cache cost more than a longer lag saves
_PLANE_BYTES = 9 << 19  # the largest of which enough stay in the cache


class Choices(NamedTuple):
    """The same on all ranks."""

    shared_bytes: int
    """The most that a block can have on every rank."""
    cache_bytes: int = 0
    """Of the smallest L2 cache."""
    values: int = 0
    """As in `Target`."""
    two_axes: bool = True
    """Whether the last two axes may share a kernel."""
    library_axes: tuple[int, ...] = ()
    """Negative. These are left to the FFT library."""

    def __str__(self) -> str:
        text = "generated kernels" + f" of {self.values} values a thread" * bool(self.values)
        text += ", each for one axis" * (not self.two_axes)
        return text + f", except for axes {self.library_axes}" * bool(self.library_axes)


class Generator:
    """Makes generated passes, and holds what they share. `direct` are the ranks in `PEER_TABLE`, in order."""

    def __init__(self, runtime: Runtime, norm: str, choices: Choices, direct: Sequence[int]) -> None:
        self._runtime, self._norm, self._choices = runtime, norm, choices
        self.target = Target(runtime.vendor, choices.shared_bytes, choices.values)
        self.place, self.upload = list(direct).index, runtime.upload
        self._loaded: dict[Kernel, tuple[Any, Buffer]] = {}
        self._ring: Buffer | None = None

    @property
    def nbytes(self) -> int:
        return self._ring.nbytes if self._ring else 0

    def take(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired = NOT_WIRED
    ) -> GeneratedPass | None:
        """A pass for the first of these transforms, or the first two."""
        lines: list[Line] = []
        for transform in itertools.takewhile(lambda t: t.axis not in self._choices.library_axes, transforms[:2]):
            lines.append(Line(transform, lines[0].result_dtype if lines else dtype, self._norm))
        kernel = source.design("two_axes", tuple(lines), self.target) if lines[1:] and self._is_plane(*lines) else None
        kernel = kernel or (source.design("one_axis", (lines[0],), self.target) if lines else None)
        if lines and not kernel:
            kernel = source.design("split", (lines[0],), self.target)
        return kernel and GeneratedPass(self, kernel)

    def _is_plane(self, first: Line, second: Line) -> bool:
        one, two = first.transform, second.transform
        elements = (one.length if one.inverse else one.compact) * (two.compact if two.inverse else two.length)
        fits = elements * second.dtype.itemsize <= _PLANE_BYTES
        return self._choices.two_axes and {one.axis, two.axis} == {-1, -2} and second.dtype.kind == "c" and fits

    def loaded(self, kernel: Kernel) -> tuple[Any, Buffer]:
        """The kernel on the device, and its constants."""
        if kernel not in self._loaded:
            text, constants = _generate(kernel)
            function = self._runtime.load(text, source.ENTRY, kernel.shared_bytes)
            self._loaded[kernel] = function, self.upload(constants)
        return self._loaded[kernel]

    def slots(self, nbytes: int) -> Buffer:
        """Launches run one after another, so they can share it. An outgrown one stays with its users."""
        if self._ring is None or self._ring.nbytes < nbytes:
            self._ring = self._runtime.allocate(nbytes)
        return self._ring

    def pace_of_lines(self, kernel: Kernel, lines: int) -> Pace:
        return Pace(2, 16)

    def pace_of_planes(self, kernel: Kernel, tiles: int, plane_bytes: int) -> Pace:
        """How many planes of so many tiles the second axis must be behind the first, not to wait for it.

        Those whose tiles run at once, and half as many again if the ring still stays in the cache.
        """
        running = max(round(self._runtime.multiprocessors * max(kernel.resident, 1) / tiles), _LEAST_LAG)
        return Pace(max(min(running * 3 // 2, round(_RING_BYTES / 2 / plane_bytes)), running))


_generate = functools.lru_cache(maxsize=256)(source.generate)
