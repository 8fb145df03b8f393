"""What a kernel computes along one axis, and the device that it is made for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmem.fft._local.generated import tiling
from shmem.fft._planning.problem import NOT_WIRED, Transform, Wired, complex_dtype, single_dtype

MAX_LENGTH = 1 << 18


class Target(NamedTuple):
    """What a kernel is made for."""

    vendor: str
    shared_bytes: int
    """The most that one block can have."""
    values: int = 0
    """The most numbers that a thread should hold. With 0 the vendor and the precision decide."""
    cache_bytes: int = 0
    """Of the cache that rings of slices are to stay in. With 0 there are no rings."""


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
        source, result = self.dtype, self.result_dtype
        return single_dtype(source) if self.wired.source else source, (
            single_dtype(result) if self.wired.result else result
        )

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
        wired = Wired(self.wired.source, False), Wired(False, self.wired.result)
        one, two = (dataclasses.replace(self, half=half, wired=own) for half, own in zip(halves, wired, strict=True))
        return one, two
