"""Other libraries' arrays as NumPy or CuPy arrays on the same memory, whatever their element type."""

from __future__ import annotations

import ctypes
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

# Where the type code lies in a DLManagedTensor and in a DLManagedTensorVersioned. Bits and lanes follow it.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_FLAGS_OFFSET, _READ_ONLY, _IS_COPIED = 24, 1, 2  # in a DLManagedTensorVersioned
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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
        name = _capsule_name(capsule)
        if name == b"dltensor_versioned":
            flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET).value
            self.read_only, self.copied = bool(flags & _READ_ONLY), bool(flags & _IS_COPIED)
        if name in _TYPE_OFFSETS:
            code_and_bits = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + _TYPE_OFFSETS[name])
            self.stand_in = STAND_INS.get((code_and_bits[0], code_and_bits[1]))
            if self.stand_in is not None:
                code_and_bits[0] = _UNSIGNED
        return capsule


def on_gpu(value: Any) -> bool:
    """Whether it is a DLPack array outside host memory."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES


def is_lazy(value: Any) -> bool:
    """Whether it is a PyTorch tensor whose memory holds the negatives or conjugates of its values, or that has none.

    DLPack has no flag for these. PyTorch exports a negated tensor without a word, and so it does the zeros without
    memory that autograd passes around, as the gradient of `sgn`.
    """
    return hasattr(value, "is_neg") and bool(value.is_neg() or value.is_conj() or value._is_zerotensor())
