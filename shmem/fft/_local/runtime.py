"""All that the GPU's local transforms ask of CuPy, and where rocFFT differs from cuFFT."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmem._device import kernels
from shmem._device.arrays import Array, Buffer
from shmem._device.backends import Backend
from shmem.errors import DeviceError, OutOfMemoryError
from shmem.fft._local.generated.lines import Target
from shmem.fft._planning.problem import complex_dtype

_TYPES = {"FF": "C2C", "fF": "R2C", "Ff": "C2R", "DD": "Z2Z", "dD": "D2Z", "Dd": "Z2D"}


class Quirks(NamedTuple):
    """The limits of an FFT library. The defaults are those of cuFFT."""

    overwrites_real_input: bool = False
    """Both libraries overwrite the input of a complex-to-real transform. This is about real-to-complex."""
    fills_gaps: bool = False
    """It may put temporary data between the elements of a view that it writes."""
    real_plans_in_one_axis: bool = False
    has_64_bit_plans: bool = True


ROCM_QUIRKS = Quirks(overwrites_real_input=True, fills_gaps=True, real_plans_in_one_axis=True, has_64_bit_plans=False)
"""For every version: real plans in several axes give wrong results in some cases on ROCm 6.0, 6.1 and 7 too."""


class Side(NamedTuple):
    """One array of a batch of FFTs, as `cufftPlanMany` describes it."""

    embed: tuple[int, ...]
    stride: int
    distance: int
    dtype: np.dtype[Any]


class Batch(NamedTuple):
    """The arguments of a library plan."""

    lengths: tuple[int, ...]
    repeats: int
    src: Side
    dst: Side

    def span(self, side: Side) -> int:
        """The elements from the first of that side to the last."""
        return (self.repeats - 1) * side.distance + (int(np.prod(side.embed)) - 1) * side.stride + 1


class _Address:
    """All that a CuPy plan reads of an array is `data.ptr`."""

    __slots__ = ("ptr",)
    ptr: int

    @property
    def data(self) -> _Address:
        return self


class LibraryPlan:
    """A plan of hipFFT or cuFFT, with its work area."""

    def __init__(self, plan: Any) -> None:
        self._fft, self._src, self._dst = plan.fft, _Address(), _Address()
        self.nbytes: int = plan.work_area.mem.size

    def __call__(self, dst: int, src: int, inverse: bool) -> None:
        self._dst.ptr, self._src.ptr = dst, src
        self._fft(self._src, self._dst, 1 if inverse else -1)


class Runtime:
    """Works on CuPy's current device and stream."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._cupy = backend, backend.cupy
        self._cufft = importlib.import_module("cupy.cuda.cufft")
        self.vendor, self.index = backend.name, backend.index
        self.load = functools.partial(kernels.load, backend)
        self.quirks = ROCM_QUIRKS if backend.name == "hip" else Quirks()

    def plan(self, batch: Batch) -> LibraryPlan:
        lengths, count, src, dst = batch
        try:
            if self.quirks.has_64_bit_plans and max(map(batch.span, (src, dst))) >= 1 << 31:
                options = {"order": "C", "last_axis": -1, "last_size": None}
                return LibraryPlan(
                    self._cufft.XtPlanNd(lengths, *src, *dst, count, complex_dtype(src.dtype), **options)
                )
            code = getattr(self._cufft, f"CUFFT_{_TYPES[src.dtype.char + dst.dtype.char]}")
            return LibraryPlan(self._cufft.PlanNd(lengths, *src[:3], *dst[:3], code, count, "C", -1, None))
        except MemoryError as error:
            raise OutOfMemoryError(f"the FFT library's work area: {error}") from None
        except (self._cufft.CuFFTError, OverflowError) as error:
            raise DeviceError(f"the FFT library made no plan for {count} transforms of {lengths}: {error}") from None

    def upload(self, table: Array) -> Buffer:
        """The bytes of a NumPy array, whatever its dtype."""
        return self._backend.upload(np.frombuffer(table.tobytes(), np.uint8))

    def allocate(self, nbytes: int) -> Buffer:
        with self._backend.side:
            return Buffer(self._cupy.empty(nbytes, np.uint8))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Runs the block's work on a stream of our own, and waits for it."""
        with self._backend.side:
            yield
        self._backend.finish(self._backend.side)

    def download(self, buffer: Buffer) -> Array:
        with self._backend.side:
            return buffer.array.get()


def target_of(backend: Backend) -> Target:
    sizes = kernels.most_shared_bytes(backend), kernels.cache_bytes(backend)
    return Target(backend.name, *sizes, backend.properties.multiprocessors)
