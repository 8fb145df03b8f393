"""What a kernel computes along one axis, and the device that it is made for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmem.fft._local.generated import tiling
from shmem.fft._planning.problem import NOT_WIRED, Transform, Wired, complex_dtype, single_dtype

MAX_LENGTH = 1 << 18


class Target(NamedTuple):
    """What a kernel is made for: the least that any rank's device has, and the choices that `tune` varies."""

    vendor: str
    shared_bytes: int
    """The most that one block can have."""
    cache_bytes: int
    """Of the L2 cache."""
    multiprocessors: int
    values: int = 0
    """The most numbers that a thread should hold. With 0 the vendor and the precision decide."""
    rings: bool | None = None
    """Whether phases share a launch wherever a ring of slices fits the cache. None leaves it to an estimate."""

    @property
    def wavefront(self) -> int:
        return 32 if self.vendor == "cuda" else 64

    def most_values(self, itemsize: int) -> int:
        """AMD's shared memory holds fewer tiles, so each needs more threads."""
        return self.values or {8: (32, 20), 16: (22, 13)}[itemsize][self.vendor != "cuda"]

    def takes_ring(self, seems_faster: bool) -> bool:
        """AMD's cards have small caches or several, so there only a measurement can be for a ring."""
        return seems_faster and self.vendor == "cuda" if self.rings is None else self.rings

    def launches_early(self, threads: int) -> bool:
        """A long launch gains nothing, and its waiting blocks would keep other work off the GPU."""
        return threads <= 1024 * self.multiprocessors

    def registers_for(self, threads: Any, blocks: Any) -> Any:
        """Of a thread, in so many blocks. Each quarter of a multiprocessor has 512 for each lane of a wavefront."""
        wavefronts = -(-threads // self.wavefront) * blocks
        return np.minimum(512 // -(-wavefronts // 4) // 8 * 8, 255)

    def holds(self, threads: Any, shared_bytes: Any, blocks: Any) -> Any:
        """Whether a multiprocessor has room for so many blocks. NVIDIA's keep a KiB for each, beyond `shared_bytes`."""
        reserved = 1024 * (self.vendor == "cuda") * (blocks - 1)
        return (blocks * shared_bytes + reserved <= self.shared_bytes) & (blocks * threads <= 1536)


class Half(NamedTuple):
    """One of the two passes of a split line."""

    length: int
    is_second: bool


@dataclass(frozen=True)
class Line:
    """One transform as an FFT, with the mappings of transform.h on either side."""

    transform: Transform
    dtype: np.dtype[Any]
    """Of its input, in the precision that it computes in."""
    norm: str
    wired: Wired = NOT_WIRED
    half: Half | None = None

    @property
    def is_strided(self) -> bool:
        return self.transform.axis != -1

    @property
    def across(self) -> bool:
        """Whether neighbouring threads take neighbouring lines, or parts of lines."""
        return self.is_strided or self.half is not None

    @property
    def turns(self) -> bool:
        """Whether it is read across and written along."""
        return not self.is_strided and self.half is not None and not self.half.is_second

    @property
    def is_halved(self) -> bool:
        """Whether pairs of real numbers pass as complex ones."""
        transform = self.transform
        return transform.kind == "rfft" and not self.is_strided and transform.length % 2 == transform.support % 2 == 0

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return self.transform.result_dtype(self.dtype)

    @property
    def itemsize(self) -> int:
        """Of the complex numbers that it computes with."""
        return complex_dtype(self.dtype).itemsize

    @property
    def stored(self) -> tuple[np.dtype[Any], np.dtype[Any]]:
        """The dtypes of its source and its result in memory."""
        source = single_dtype(self.dtype) if self.wired.source else self.dtype
        return source, single_dtype(self.result_dtype) if self.wired.result else self.result_dtype

    @property
    def stored_bytes(self) -> tuple[int, int]:
        """Those of a whole line in its source and in its result."""
        counts = (self.transform.support, self.transform.compact)[:: -1 if self.transform.inverse else 1]
        return counts[0] * self.stored[0].itemsize, counts[1] * self.stored[1].itemsize

    @property
    def width(self) -> int:
        """The lines that a tile needs, to read and write complex numbers in whole cache lines."""
        return tiling.LINE_BYTES // (self.itemsize // (1 + any(self.wired))) if self.across else 1

    @property
    def whole(self) -> int:
        """The length of the transform's FFT."""
        kind, length = self.transform.kind, self.transform.length
        return kind.period(length) if kind.number == 1 else length // (1 + self.is_halved)

    @property
    def length(self) -> int:
        """That of the FFT which a tile computes."""
        return self.half.length if self.half else self.whole

    @property
    def parts(self) -> int:
        """The FFTs of a tile's length that make a whole line."""
        return self.whole // self.length

    @property
    def is_supported(self) -> bool:
        return 1 < self.whole <= MAX_LENGTH and tiling.is_smooth(self.whole)

    @property
    def mappings(self) -> tuple[str, str]:
        """Before the FFT and after it."""
        transform, load, store = self.transform, "kPlain", "kPlain"
        if not transform.is_fourier:
            load = store = "kTable"
        elif transform.kind == "rfft" and transform.inverse:
            load = "kHalf" if self.is_halved else "kHermitian"
        elif self.is_halved:
            store = "kHalf"
        if self.half:
            return ("kBetween", store) if self.half.is_second else (load, "kBetween")
        return load, store

    @property
    def combines(self) -> bool:
        """Whether a result is a sum of several of the FFT's."""
        return self.mappings[1] in ("kHalf", "kTable")

    def split(self, first: int) -> tuple[Line, Line]:
        """As two passes, of which the first has that length."""
        halves = Half(first, False), Half(self.whole // first, True)
        one, two = (
            dataclasses.replace(self, half=half, wired=self.wired.of_part(n, 2)) for n, half in enumerate(halves)
        )
        return one, two


def lines_of(transforms: Sequence[Transform], dtype: np.dtype[Any], norm: str, wired: Wired) -> list[Line]:
    """For transforms that follow each other. `wired` is about the first one's source and the last one's result."""
    lines: list[Line] = []
    for number, transform in enumerate(transforms):
        own = wired.of_part(number, len(transforms))
        lines.append(Line(transform, lines[-1].result_dtype if lines else dtype, norm, own))
    return lines
