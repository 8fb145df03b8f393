"""Kernels that CuPy compiles on their first use, for the types at hand."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from shmem._device.backends import Backend

THREADS = 256
UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
"""By size in bytes."""


def integer(dtype: np.dtype[Any]) -> str:
    return UNSIGNED[dtype.itemsize].removeprefix("un" if dtype.kind == "i" else "")


def source(name: str, **macros: object) -> str:
    definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return definitions + (Path(__file__).parents[1] / f"{name}.hip").read_text()


def load(backend: Backend, name: str, function: str = "", **macros: object) -> Any:
    """Call it before queuing an exchange: loading a kernel may wait for those that are running."""
    with backend.current():
        return _load(backend.cupy, backend.index, name, function or Path(name).name, **macros)


@functools.cache
def _load(cupy: Any, device: int, name: str, function: str, **macros: object) -> Any:
    return cupy.RawModule(code=source(name, **macros)).get_function(function)
