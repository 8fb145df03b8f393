"""`record_kernels.py FILE`, on the stand-in: writes to FILE the run-time kernels that shmem hands to CuPy."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import cupy
import fused_offline
import numpy as np
from unit.test_fft_generator import spread
from unit.test_fused_kernels import AMD

import shmem
from shmem.check import arrays, coherence, operations
from shmem.check.trial import Limits, Trial
from shmem.fft._fused import kernel_text
from shmem.fft._local.generated import source

kernels: dict[str, dict[str, Any]] = {}


def record(code: str, name: str, options: tuple[str, ...] = ("--std=c++17",)) -> None:
    kernels.setdefault(code, {"name": name, "code": code, "options": options})


class Recorded(cupy.RawKernel):
    def __init__(self, code: str, name: str, options: tuple[str, ...] = (), **others: Any) -> None:
        record(code, name, options)
        super().__init__(code, name, options, **others)


def main() -> None:
    os.environ["SHMEM_FFT_KERNELS"] = "library"  # the spreads below have the generated kernels, at real sizes
    cupy.RawKernel = Recorded
    with shmem.init(timeout=100) as world:
        for check in (operations.migrate, coherence.kernels, *arrays.CHECKS.values()):
            check(Trial(world, Limits(100, 1, None)))
        for kernel in spread()[1::2]:
            record(source.generate(kernel)[0], f"{kernel.kind}: {kernel}")
        for name, fused in fused_offline.spread(AMD).items():  # each solver's are variants of one kernel
            record(fused.code.text, f"fused: {name.rpartition('_')[0]}")
        record(kernel_text.total_text("add", np.dtype("c8"), np.dtype("c8")), "fused: total")
        if world.rank == 0:
            Path(sys.argv[1]).write_text(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main()
