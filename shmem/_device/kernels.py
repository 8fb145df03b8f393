"""The one way to compile a kernel at run time. CuPy compiles it, and keeps it on disk."""

from __future__ import annotations

import fcntl
import functools
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from shmem._device.backends import Backend

THREADS = 256
UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
"""By size in bytes."""


def c_type(dtype: np.dtype[Any]) -> str:
    """Of an integer, or of a float in single or double precision."""
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return UNSIGNED[dtype.itemsize].removeprefix("un" if dtype.kind == "i" else "")


@functools.cache
def source(path: str, **macros: object) -> str:
    """The text of a file of the package, behind the definitions of its macros.

    The package's headers are pasted in, since CuPy's cache would not notice a change in one.
    """
    definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    text = (Path(__file__).parents[1] / path).read_text().replace("#pragma once\n", "")
    return definitions + re.sub(r'#include "shmem/(.+)"\n', lambda found: source(found[1]), text)


@functools.lru_cache(maxsize=16)
def _properties(cupy: Any, device: int) -> Any:
    """CuPy's `Device.attributes` has wrong numbers on HIP."""
    return cupy.cuda.runtime.getDeviceProperties(device)


def most_shared_bytes(backend: Backend) -> int:
    """For one block."""
    name = "sharedMemPerBlockOptin" if backend.name == "cuda" else "sharedMemPerBlock"
    return int(_properties(backend.cupy, backend.index)[name])


def cache_bytes(backend: Backend) -> int:
    return max(int(_properties(backend.cupy, backend.index)["l2CacheSize"]), 1)


def load(backend: Backend, text: str, name: str, shared_bytes: int = 0) -> Any:
    """CuPy's function of the grid, the block, the arguments and the bytes of shared memory.

    Call this before queuing an exchange: loading a kernel may wait for those that are running.
    """
    with backend.current():
        return _load(backend.cupy, backend.index, text, name, shared_bytes if backend.name == "cuda" else 0)


@functools.lru_cache(maxsize=512)
def _load(cupy: Any, device: int, text: str, name: str, shared_bytes: int) -> Any:
    """The first process of a node compiles. The others wait for its lock, and then find the kernel on disk."""
    descriptor = os.open(f"/dev/shm/shmem-kernels-{os.getuid()}.lock", os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "wb") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, zlib.crc32(text.encode()))
        kernel = cupy.RawKernel(text, name, options=("--std=c++17",))
        if shared_bytes:
            kernel.max_dynamic_shared_size_bytes = shared_bytes
        return kernel.kernel
