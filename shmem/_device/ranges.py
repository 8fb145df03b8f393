"""Named ranges for Nsight Systems and rocprof. Until they are switched on, no method is wrapped."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_POLLS = ("test",)  # a loop around one would fill the trace

classes: list[type] = []
"""Those whose public methods become ranges."""

_nvtx: Any = None


def switch_on(nvtx: Any) -> None:
    """For the rest of the process. `nvtx` is `cupy.cuda.nvtx`, which on ROCm calls ROCTx."""
    global _nvtx
    if _nvtx is None:
        _nvtx = nvtx
        for owner in classes:
            for name, method in inspect.getmembers(owner, inspect.isfunction):
                if name == "__call__" or not (name.startswith("_") or name in _POLLS):
                    setattr(owner, name, _in_range(f"shmem.{owner.__name__}.{name}", method))


def _in_range(name: str, method: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(method)
    def call(*arguments: object, **options: object) -> T:
        _nvtx.RangePush(name)
        try:
            return method(*arguments, **options)
        finally:
            _nvtx.RangePop()

    return call


def are_on() -> bool:
    return _nvtx is not None


def each(names: Iterable[str]) -> Generator[None, None, None]:
    """Yields within a range of each name. Ranges must be on."""
    for name in names:
        _nvtx.RangePush(name)
        try:
            yield
        finally:
            _nvtx.RangePop()
