"""Local transforms on a GPU: generated kernels, or the vendor's FFTs with a gather kernel for what lies between."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shmem.fft._local.generated import check
from shmem.fft._local.generated.generator import Generator
from shmem.fft._local.generated.kernels import Kernel
from shmem.fft._local.generated.launches import GeneratedPass
from shmem.fft._local.generated.tiling import LINE_BYTES
from shmem.fft._local.runtime import Batch, LibraryPlan, Runtime
from shmem.fft._local.vendor import gather, tables
from shmem.fft._local.vendor.fourier import Fourier
from shmem.fft._local.vendor.gather import Gather
from shmem.fft._planning.passes import Library, Pass
from shmem.fft._planning.problem import NOT_WIRED, Transform, Wired, complex_dtype, result_dtype, single_dtype
from shmem.fft._planning.stages import Stage

_sound: set[tuple[int, Kernel]] = set()
"""The kernels that have passed their check, with their device."""


class GpuLibrary(Library):
    """In the library the last two or three axes share a plan, which is fast but transforms dropped modes too.

    An outer axis with a support has a plan of its own, so that no line of zeros is transformed.
    """

    small_bytes = 4 << 20
    slice_bytes = 1 << 40
    row_bytes = LINE_BYTES

    def __init__(self, runtime: Runtime, norm: str, generator: Generator | None = None) -> None:
        self.runtime, self._norm, self.generator = runtime, norm, generator
        self._vendor_library = "hipFFT" if runtime.vendor == "hip" else "cuFFT"
        self.label = self._vendor_library + " or generated kernels" * bool(generator)
        self._plans: weakref.WeakValueDictionary[Batch, LibraryPlan] = weakref.WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self._plans.values()) + (self.generator.nbytes if self.generator else 0)

    def fault(self, passes: Sequence[Pass], turn: int) -> str | None:
        generated = {p.kernel: p for p in passes if isinstance(p, GeneratedPass)}
        new = [work for kernel, work in generated.items() if (self.runtime.index, kernel) not in _sound]
        if not self.generator or not new:
            return None
        for work in new[turn % len(new) :] + new[: turn % len(new)]:  # so that a node's ranks share the compiling
            try:
                self.generator.loaded(work.kernel)
            except MemoryError:
                raise
            except Exception as error:  # CuPy's classes for the compiler's and the driver's errors have no other base
                return f"the kernel for {work.kernel} cannot be loaded: {str(error)[:1000]}"
        reference = GpuLibrary(self.runtime, self._norm)
        for work in new:
            if difference := check.difference(self.runtime, work, reference):
                return f"the kernel for {work.kernel} {difference}"
            _sound.add((self.runtime.index, work.kernel))
        return None

    def name(self, stage: Stage) -> str:
        library = self._vendor_library
        passes = self.passes(stage.transforms, stage.dtype, stage.wired)
        names = [
            library if isinstance(p, Fourier) else "generated" for p in passes if isinstance(p, Fourier | GeneratedPass)
        ]
        return " and ".join(dict.fromkeys(names)) or library

    def missing_scale(self, transforms: Sequence[Transform]) -> float:
        return math.prod(transform.scale(self._norm) for transform in transforms if transform.is_fourier)

    def copy(self) -> Gather:
        return Gather(self.runtime, tables.identity())

    def clear(self, axis: int, indices: range) -> Pass:
        return Gather(self.runtime, tables.zeros(indices), axis)

    def passes(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired = NOT_WIRED, block_bytes: float = 0
    ) -> list[Pass]:
        """The library takes what lies between the generator's transforms."""
        generator = self.generator
        for number in range(len(transforms)):
            head, ends = transforms[:number], Wired(wired.source and number == 0, wired.result)
            work = generator and generator.take(transforms[number:], result_dtype(head, dtype), ends, block_bytes)
            if work:
                done = number + len(work.transforms)
                rest, now = transforms[done:], result_dtype(transforms[:done], dtype)
                before = self._library_passes(head, dtype, Wired(source=wired.source)) if head else []
                after = self.passes(rest, now, Wired(result=wired.result), block_bytes) if rest else []
                return [*before, work, *after]
        return self._library_passes(transforms, dtype, wired)

    def _library_passes(self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired) -> list[Pass]:
        """A gather at either end converts the precision on its way. An FFT there needs a copy that does."""
        passes: list[Pass] = []
        now = dtype
        for group in self._groups(transforms):
            passes += self._fourier_passes(group) if group[0].is_fourier else self._detour(group[0], now)
            now = result_dtype(group, now)
        if not passes and wired.source == wired.result:
            return []
        if wired.source:
            first = self._take_gather(passes, 0)
            passes.insert(0, first.storing(first.result_dtype(dtype)))
        if wired.result:
            passes.append(self._take_gather(passes, -1).storing(single_dtype(now)))
        return passes

    def _take_gather(self, passes: list[Pass], end: int) -> Gather:
        """Removes the gather at that end of the passes. If there is none, a copy stands for it."""
        if passes and isinstance(found := passes[end], Gather):
            del passes[end]
            return found
        return self.copy()

    def _fourier_passes(self, group: Sequence[Transform]) -> list[Pass]:
        pads = [self._gather(tables.pad(transform), transform.axis) for transform in group if transform.pads]
        resizes = [self._resize(transform) for transform in group if transform.truncates]
        before, after = (resizes, pads) if group[0].inverse else (pads, resizes)
        return [*before, *self._fourier(group), *after]

    def _groups(self, transforms: Sequence[Transform]) -> list[list[Transform]]:
        """Joins those of the last two or three axes, which come in order of their axes or in reverse."""
        groups = [[transform] for transform in transforms]
        for number, inner in enumerate(transforms):
            step = -1 if inner.inverse else 1
            for other in range(number + step, number + 3 * step, step) if inner.axis == -1 else ():
                if not (0 <= other < len(transforms) and self._can_join(transforms[other], transforms[other - step])):
                    break
                groups[number] += groups[other]
                groups[other] = []
        return [group for group in groups if group]

    def _can_join(self, outer: Transform, inner: Transform) -> bool:
        return (
            (outer.axis, outer.kind, outer.inverse) == (inner.axis - 1, "fft", inner.inverse)
            and (inner.kind == "fft" or (inner.kind == "rfft" and not self.runtime.quirks.real_plans_in_one_axis))
            and not outer.pads
            and min(outer.length, inner.length) > 1
        )

    def _fourier(self, transforms: Sequence[Transform]) -> list[Pass]:
        if all(transform.kind == "fft" and transform.length == 1 for transform in transforms):
            return []
        return [Fourier(transforms, self.runtime.quirks, self._plan_for, partial(gather.make_hermitian, self.runtime))]

    def _plan_for(self, batch: Batch) -> LibraryPlan:
        return self._plans.get(batch) or self._plans.setdefault(batch, self.runtime.plan(batch))

    def _gather(self, table: tables.Table, axis: int, dtype: np.dtype[Any] | None = None) -> Gather:
        return Gather(self.runtime, table, axis, len(table.to), dtype)

    def _resize(self, transform: Transform) -> Gather:
        work = self._gather(tables.resize(transform), transform.axis)
        work.resizes = transform
        return work

    def _detour(self, transform: Transform, dtype: np.dtype[Any]) -> list[Pass]:
        before, fourier, after = tables.detour(transform, self._norm, real=dtype.kind == "f")
        middle = dtype if fourier.kind == "rfft" and not fourier.inverse else complex_dtype(dtype)
        axis = transform.axis
        return [self._gather(before, axis, middle), *self._fourier([fourier]), self._gather(after, axis, dtype)]
