"""`record_kernels.py FILE`, on the stand-in: writes to FILE the run-time kernels that shmem hands to CuPy."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import cupy
from unit.test_fft_generator import spread

import shmem
from shmem.check import arrays, coherence, operations
from shmem.check.trial import Limits, Trial
from shmem.fft._local.generated import source

kernels: dict[str, dict[str, Any]] = {}


class Recorded:
    """Takes the place of a kernel. It never runs, so the checks find wrong data, which does not matter here."""

    def __init__(self, code: str, name: str, options: tuple[str, ...] = (), **others: Any) -> None:
        kernels.setdefault(code, {"name": name, "code": code, "options": options})
        self.kernel, self.ptr = self, id(self)

    def compile(self) -> None:
        pass

    def __call__(self, *arguments: Any, **options: Any) -> None:
        pass


def main() -> None:
    os.environ["SHMEM_FFT_KERNELS"] = "library"  # a plan would try its generated kernels, and drop them
    cupy.RawKernel = Recorded
    with shmem.init(timeout=100) as world:
        for check in (operations.migrate, coherence.kernels, *arrays.CHECKS.values()):
            check(Trial(world, Limits(100, 1, None)))
        for kernel in spread()[1::2]:
            Recorded(source.generate(kernel)[0], f"{kernel.kind}: {kernel}", ("--std=c++17",))
        if world.rank == 0:
            Path(sys.argv[1]).write_text(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main()
