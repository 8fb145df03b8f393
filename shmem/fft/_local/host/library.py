"""Which passes the host makes of a stage's transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmem import _host, _settings
from shmem.errors import UnsupportedError
from shmem.fft._local.host.passes import Conversion, NativePass, StepMaker
from shmem.fft._planning.passes import Library, Pass, Where
from shmem.fft._planning.problem import NOT_WIRED, Transform, Wired, complex_dtype, result_dtype, single_dtype
from shmem.fft._planning.stages import Stage
from shmem.fft._planning.views import Copy, View

LONGEST = 1 << 15
"""Of the lines that native code transforms. The tiles of longer ones would be far beyond the cache."""

INSTRUCTION_SETS = {"avx512": 64, "avx2": 32, "portable": 16}
"""With the bytes of their vectors."""

_PLANE_BYTES = 5 << 20  # up to which two axes are transformed in one pass
_LEAST_SIDE = 16  # of such a plane. Shorter ones would leave lanes empty


def instruction_set() -> str:
    """The widest that this processor has, unless the environment names another."""
    available = [name for name, nbytes in INSTRUCTION_SETS.items() if nbytes in _host.vector_sizes()]
    wanted = _settings.fft_vectors(tuple(INSTRUCTION_SETS))
    if wanted not in (*available, "auto"):
        raise UnsupportedError(f"SHMEM_FFT_VECTORS is {wanted}, but this processor has only {' and '.join(available)}")
    return available[0] if wanted == "auto" else wanted


class HostLibrary(Library):
    """Each transform applies its own share of the norm."""

    small_bytes = 32 << 10
    slice_bytes = 4 << 20
    row_bytes = 0

    def __init__(self, norm: str, instruction_set: str, first_peer: int) -> None:
        self._norm, self._maker = norm, StepMaker(INSTRUCTION_SETS[instruction_set], first_peer)
        self.label = f"native {instruction_set} kernels"

    @property
    def nbytes(self) -> int:
        return self._maker.nbytes

    def name(self, stage: Stage) -> str:
        return " and ".join(dict.fromkeys(self.label if t.length <= LONGEST else "SciPy" for t in stage.transforms))

    def can_fail(self, transforms: Sequence[Transform]) -> bool:
        return any(transform.length > LONGEST for transform in transforms)

    def padding(self, length: int, itemsize: int) -> int:
        """Rows that lie a power of two apart all fall into the same cache sets."""
        return 64 // itemsize if length * itemsize % 512 == 0 else 0

    def copy(self) -> Pass:
        return _Copy()

    def passes(
        self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired = NOT_WIRED, block_bytes: float = 0
    ) -> list[Pass]:
        if not transforms and wired.source != wired.result:
            return [Conversion(self._maker, single_dtype(dtype) if wired.result else dtype)]
        least_side = 1 if block_bytes == math.inf else _LEAST_SIDE
        groups: list[list[Transform]] = []
        for transform in transforms:
            if groups and len(groups[-1]) == 1 and _fit_a_plane(groups[-1][0], transform, dtype, least_side):
                groups[-1].append(transform)
            else:
                groups.append([transform])
        passes = []
        for number, group in enumerate(groups):
            passes.append(self._pass(group, dtype, wired.of_part(number, len(groups))))
            dtype = result_dtype(group, dtype)
        return passes

    def _pass(self, transforms: Sequence[Transform], dtype: np.dtype[Any], wired: Wired) -> Pass:
        if transforms[0].length <= LONGEST:
            return NativePass(self._maker, transforms, dtype, wired, self._norm)
        from shmem.fft._local.host.long_lines import LongLines  # SciPy takes longer to load than a plan to make

        return LongLines(transforms[0], dtype, wired, self._norm)


def _fit_a_plane(first: Transform, second: Transform, dtype: np.dtype[Any], least_side: int) -> bool:
    sides = first.support if first.inverse else first.compact, second.compact if second.inverse else second.support
    return (
        -1 in (first.axis, second.axis)
        and max(first.length, second.length) <= LONGEST
        and min(sides) >= least_side
        and sides[0] * sides[1] * complex_dtype(dtype).itemsize <= _PLANE_BYTES
    )


class _Copy(Pass):
    def compile(self, dst: View, src: View, where: Where) -> list[Copy]:
        return [Copy(dst, src)]
