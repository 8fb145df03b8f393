"""Arrays of the types that NumPy lacks, such as bfloat16, which other frameworks can take back.

The label is the dtype itself: a stand-in, or one of ml_dtypes. So views keep it or lose it as they do any dtype, and
nothing computes on the bits as if they were integers. NumPy and CuPy refuse to export such a dtype, and that is
what the subclasses here add.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from shmem._device import dlpack


class _Exports:
    """What the two subclasses share. An array of either may have an ordinary dtype, as a view or a sum."""

    __slots__ = ()

    dtype: Any

    def __dlpack__(self, **options: Any) -> Any:
        capsule = bits_of(self).__dlpack__(**options)
        if name := dlpack.lacking_name(self.dtype):
            dlpack.relabel(capsule, name)
        return capsule


class LabelledArray(_Exports, np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """A NumPy array that `from_dlpack` of PyTorch or JAX takes as bfloat16, or as another type that NumPy lacks."""

    _plain = np.ndarray

    def __jax_array__(self) -> Any:
        """Given a dtype, JAX would otherwise convert a record's bits as integers."""
        array = sys.modules["jax"].numpy.asarray(bits_of(self).copy())
        return array.view(dlpack.lacking_name(self.dtype) or array.dtype)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        """A sum is a scalar, as that of a plain array is."""
        return array[()] if return_scalar else super().__array_wrap__(array, context)


@functools.cache
def cupy_class(cupy: Any) -> type:
    """The same for CuPy, which is not imported here."""

    class LabelledArray(_Exports, cupy.ndarray):  # type: ignore[misc]
        """CuPy has no kernels for most of these types, so copies are made of the bits. `reshape` may call `copy`."""

        _plain = cupy.ndarray

        def copy(self, order: str = "C") -> Any:
            return label(bits_of(self).copy(order), self.dtype, cupy)

        def __getitem__(self, key: Any) -> Any:
            return label(bits_of(self)[key], self.dtype, cupy)

        def __jax_array__(self) -> Any:
            return sys.modules["jax"].numpy.from_dlpack(self.copy())

    return LabelledArray


def unsigned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The integers of the same size if NumPy lacks the type, and otherwise the dtype itself."""
    return np.dtype(f"u{dtype.itemsize}") if dlpack.lacking_name(dtype) else dtype


def bits_of(array: Any) -> Any:
    """A view with the `unsigned` dtype, and of neither class above."""
    return array.view(unsigned(array.dtype), getattr(array, "_plain", type(array)))


def label(array: Any, dtype: np.dtype[Any], cupy: Any = None) -> Any:
    """An array of that dtype or its `unsigned` one, as the user gets it. `cupy` is needed if it is CuPy's."""
    if not dlpack.lacking_name(dtype):
        return array
    return array.view(dtype, LabelledArray if isinstance(array, np.ndarray) else cupy_class(cupy))
