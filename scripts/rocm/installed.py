"""Checks the installed shmem beside a real ROCm and CuPy, on a machine that has no GPU."""

from __future__ import annotations

import re
from pathlib import Path

import cupy
import cupy.cuda.cufft

import shmem
from shmem import _gpu
from shmem._device.backends import runtime


def scratch_bytes(binary: bytes) -> int:
    """The most that a lane of any kernel needs, from the MessagePack in the code objects' notes."""
    sizes = re.findall(rb"\.private_segment_fixed_size([\0-\x7f]|\xcc.|\xcd..|\xce....)", binary, re.DOTALL)
    return max(int.from_bytes(size[1:] or size, "big") for size in sizes)


def main() -> None:
    assert _gpu.BACKEND == "hip" and cupy.cuda.runtime.is_hip
    assert not runtime.two_runtimes(), runtime.two_runtimes()
    binary = Path(_gpu.__file__).read_bytes()
    targets = sorted({name.decode() for name in re.findall(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]+)", binary)})
    print(f"  CuPy {cupy.__version__} and shmem, built for {', '.join(targets)}, share one HIP runtime")
    assert not scratch_bytes(binary), f"a kernel needs {scratch_bytes(binary)} bytes of scratch a lane"
    try:
        shmem.Device("hip").close()
    except shmem.UnsupportedError as error:
        assert "the hip runtime finds no device" in str(error), error


if __name__ == "__main__":
    main()
