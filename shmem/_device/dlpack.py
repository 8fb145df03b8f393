"""Other libraries' arrays as NumPy or CuPy arrays on the same memory, whatever their element type."""

from __future__ import annotations

import ctypes
from ctypes import PYFUNCTYPE, c_char_p, c_int32, c_uint8, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

_HOST_DEVICES = (1, 3, 11)
"""DLPack's numbers for CPU memory, and for memory that CUDA or ROCm has pinned."""

_UNSIGNED = 1
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NAMES = {(4, 16): "bfloat16", (5, 32): "complex32"} | {(7 + i, 8): f"float8_{n}" for i, n in enumerate(_FLOAT8)}

STAND_INS: dict[tuple[int, int], np.dtype[Any]] = {
    (code, bits): np.dtype([(name, f"u{bits // 8}")]) for (code, bits), name in _NAMES.items()
}
"""By DLPack's type code and width, for the types that NumPy lacks: a record that equals no other dtype."""

_CODES = {name: code for (code, _), name in _NAMES.items()}
_STAND_IN_NAMES = {STAND_INS[key]: name for key, name in _NAMES.items()}


def lacking_name(dtype: np.dtype[Any]) -> str | None:
    """The name of the type that NumPy lacks, for its stand-in and for the dtype that ml_dtypes has under that name."""
    if dtype.names:
        return _STAND_IN_NAMES.get(dtype)
    name = dtype.type.__name__
    return name if name in _CODES and dtype.isnative else None


class _Tensor(ctypes.Structure):
    """The start of `DLTensor`, and so of `DLManagedTensor`, which a capsule named `dltensor` holds."""

    _fields_ = (("data", c_void_p), ("device", c_int32 * 2), ("ndim", c_int32), ("code", c_uint8), ("bits", c_uint8))


class _Versioned(ctypes.Structure):
    """The start of `DLManagedTensorVersioned`, which a capsule named `dltensor_versioned` holds."""

    _fields_ = (
        ("version", c_int32 * 2),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", _Tensor),
    )


_READ_ONLY, _IS_COPIED = 1, 2  # bits of `flags`
_capsule_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _open(capsule: object) -> tuple[_Tensor | None, int]:
    """The tensor in a capsule, unless it holds none that is unused, and its flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        return managed.dl_tensor, managed.flags
    return _Tensor.from_address(_capsule_pointer(capsule, name)) if name == b"dltensor" else None, 0


def relabel(capsule: object, name: str) -> None:
    """Makes the unsigned integers in a new capsule the type with that `lacking_name`."""
    tensor, _ = _open(capsule)
    assert tensor is not None
    tensor.code = _CODES[name]


class Export:
    """Passes a producer's array on to `from_dlpack`, with a type that NumPy lacks relabelled as unsigned."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.stand_in: np.dtype[Any] | None = None
        """The dtype that stands for the elements' true type, if they were relabelled."""
        self.read_only = self.copied = False
        """What the producer has said of the memory. Before DLPack 1.0 it could say neither."""

    def __dlpack_device__(self) -> Any:
        return self._producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        tensor, flags = _open(capsule)
        if tensor is None:
            return capsule  # `from_dlpack` refuses it
        self.read_only |= bool(flags & _READ_ONLY)  # a later export by the older protocol takes nothing back
        self.copied |= bool(flags & _IS_COPIED)
        self.stand_in = STAND_INS.get((tensor.code, tensor.bits))
        if self.stand_in is not None:
            tensor.code = _UNSIGNED
        return capsule


def on_gpu(value: Any) -> bool:
    """Whether it is a DLPack array outside host memory."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES
