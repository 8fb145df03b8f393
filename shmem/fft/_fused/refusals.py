"""What a fused function may not do, and the user's line that did it."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

_LIBRARIES = ("shmem", "numpy", "cupy")
_WRITEABLE = 0x400
_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_CHANGE = "change a real array after it has been an operand, since that is read only when the function returns"


def refusal(action: str, frames: Iterable[tuple[FrameType, int]] | None = None) -> TypeError:
    """`frames` go from the innermost out. By default they are the callers."""
    place = ""
    for frame, line in frames or traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _LIBRARIES or module.startswith(("shmem.bench", "shmem.check")):
            place = f" ({Path(frame.f_code.co_filename).name}:{line})"
            break
    return TypeError(f"a fused function cannot {action}{place}")


class Locks:
    """Keeps the real arrays that a function has used from changing until it returns."""

    def __init__(self, device_class: Any) -> None:
        self._device_class = device_class
        self._arrays: list[Any] = []

    def add(self, array: Any) -> None:
        for each in array, getattr(array, "base", array):
            if type(each) is self._device_class:
                each.__class__ = _locked(each.__class__)
            elif isinstance(each, np.ndarray) and _is_writeable(each) and self._can_unlock(each):
                each.flags.writeable = False
            else:
                continue
            self._arrays.append(each)

    def _can_unlock(self, array: Any) -> bool:
        base = array.base
        is_ours = isinstance(base, np.ndarray) and (_is_writeable(base) or any(base is a for a in self._arrays))
        return bool(array.flags.owndata or is_ours)

    def release(self) -> None:
        for each in sorted(self._arrays, key=lambda array: array.base is not None):  # NumPy wants the owners first
            if isinstance(each, np.ndarray):
                each.flags.writeable = True
            else:
                each.__class__ = type(each).__base__

    def explain(self, error: Exception) -> Exception:
        """The refusal behind NumPy's complaint about a locked array, or else the error itself."""
        if not (self._arrays and type(error) is ValueError and str(error).endswith("read-only")):
            return error
        return refusal(_CHANGE, reversed(list(traceback.walk_tb(error.__traceback__))))


def _is_writeable(array: Any) -> bool:
    """By its bit, since the flag's name warns for what `np.broadcast_arrays` returns."""
    return bool(array.flags.num & _WRITEABLE)


@functools.cache
def _locked(plain: Any) -> type:
    """CuPy's arrays have no read-only flag."""

    def change(*_: object) -> None:
        raise refusal(_CHANGE)

    def apply_ufunc(self: object, *arguments: Any, **options: Any) -> Any:
        if any(type(out) is locked for out in options.get("out", ())):
            change()
        return plain.__array_ufunc__(self, *arguments, **options)

    def finalize(self: Any, _: object) -> None:
        self.__class__ = plain  # what is computed from a locked array is not locked

    members = dict.fromkeys(("__setitem__", "fill", *(f"__i{name}__" for name in _IN_PLACE)), change)
    hooks = {"__slots__": (), "__array_ufunc__": apply_ufunc, "__array_finalize__": finalize}
    locked = type(plain.__name__, (plain,), members | hooks)
    return locked
