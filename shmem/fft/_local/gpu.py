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
from shmem.fft._local.generated.launches import GeneratedPass
from shmem.fft._local.generated.source import Kernel
from shmem.fft._local.runtime import Batch, LibraryPlan, Runtime
from shmem.fft._local.vendor import gather, tables
from shmem.fft._local.vendor.fourier import Fourier
from shmem.fft._local.vendor.gather import Gather
from shmem.fft._planning.passes import Library, Pass
from shmem.fft._planning.problem import Transform, complex_dtype, real_dtype
from shmem.fft._planning.stages import Stage

_sound: set[tuple[int, Kernel]] = set()
"""The kernels that have passed their check, with their device."""


class GpuLibrary(Library):
    """In the library the last two or three axes share a plan, which is fast but transforms dropped modes too."""

    small_bytes = 4 << 20
    slice_bytes = 1 << 40

    def __init__(self, runtime: Runtime, norm: str, generator: Generator | None = None) -> None:
        self.runtime, self._norm, self.generator = runtime, norm, generator
        self._vendor_library = "hipFFT" if runtime.vendor == "hip" else "cuFFT"
        self.label = self._vendor_library + " or generated kernels" * bool(generator)
        self._plans: weakref.WeakValueDictionary[Batch, LibraryPlan] = weakref.WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self._plans.values()) + (self.generator.nbytes if self.generator else 0)

    def fault(self, stages: Sequence[Stage], turn: int) -> str | None:
        passes = [work for stage in stages for work in self.passes(stage.transforms, stage.before.dtype)]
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
        passes = self.passes(stage.transforms, stage.before.dtype)
        names = [
            library if isinstance(p, Fourier) else "generated" for p in passes if isinstance(p, Fourier | GeneratedPass)
        ]
        return " and ".join(dict.fromkeys(names)) or library

    def missing_scale(self, transforms: Sequence[Transform]) -> float:
        return math.prod(transform.scale(self._norm) for transform in transforms if transform.is_fourier)

    def copy(self) -> Pass:
        return Gather(self.runtime, tables.identity())

    def clear(self, axis: int, indices: range) -> Pass:
        return Gather(self.runtime, tables.zeros(indices), axis)

    def passes(self, transforms: Sequence[Transform], dtype: np.dtype[Any]) -> list[Pass]:
        """The library takes what lies between the generator's transforms."""
        now = dtype
        for number, transform in enumerate(transforms):
            if self.generator and (work := self.generator.take(transforms[number:], now)):
                rest = self.passes(transforms[number + len(work.kernel.lines) :], work.kernel.lines[-1].result_dtype)
                return [*self._library_passes(transforms[:number], dtype), work, *rest]
            now = transform.result_dtype(now)
        return self._library_passes(transforms, dtype)

    def _library_passes(self, transforms: Sequence[Transform], dtype: np.dtype[Any]) -> list[Pass]:
        passes: list[Pass] = []
        for group in self._groups(transforms):
            if (first := group[0]).is_fourier:
                resizes = [self._resize(transform) for transform in group if transform.truncates]
                passes += [*resizes, *self._fourier(group)] if first.inverse else self._fourier(group) + resizes
                if any(transform.kind == "rfft" for transform in group):
                    dtype = real_dtype(dtype) if first.inverse else complex_dtype(dtype)
            else:
                passes += self._detour(first, dtype)
        return passes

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
            and min(outer.length, inner.length) > 1
        )

    def _fourier(self, transforms: Sequence[Transform]) -> list[Pass]:
        if all(transform.kind == "fft" and transform.length == 1 for transform in transforms):
            return []
        return [Fourier(transforms, self.runtime.quirks, self._plan_for, partial(gather.make_hermitian, self.runtime))]

    def _plan_for(self, batch: Batch) -> LibraryPlan:
        return self._plans.get(batch) or self._plans.setdefault(batch, self.runtime.plan(batch))

    def _resize(self, transform: Transform) -> Pass:
        table = tables.resize(transform)
        work = Gather(self.runtime, table, transform.axis, len(table.to))
        work.resizes = transform
        return work

    def _detour(self, transform: Transform, dtype: np.dtype[Any]) -> list[Pass]:
        before, fourier, after = tables.detour(transform, self._norm, real=dtype.kind == "f")
        middle = dtype if fourier.kind == "rfft" and not fourier.inverse else complex_dtype(dtype)
        return [
            Gather(self.runtime, before, transform.axis, len(before.to), middle),
            *self._fourier([fourier]),
            Gather(self.runtime, after, transform.axis, len(after.to), dtype),
        ]
