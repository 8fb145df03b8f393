"""The part of CuPy that shmem, its examples and its tests use. List here only names that CuPy has."""

import types

import numpy as np
from standin import memory

from cupy import _core, cuda
from cupy._core import from_dlpack, ndarray
from cupy._kernels import ElementwiseKernel, RawKernel

__all__ = ["ElementwiseKernel", "RawKernel", "cuda", "from_dlpack", "ndarray"]
__version__ = "14.0.0"

_QUEUED = """all allclose amax amin any arange argmax argmin argsort array_equal clip concatenate copy copyto
    count_nonzero cross cumsum diff dot einsum full full_like indices isclose linspace max mean meshgrid min ones
    ones_like outer pad prod roll round searchsorted sort stack sum take tile vdot where zeros zeros_like"""
_SYNCHRONOUS = "argwhere bincount flatnonzero nonzero repeat unique"
_VIEWING = "broadcast_to expand_dims flip imag moveaxis ravel real reshape squeeze swapaxes transpose"
_PLAIN = """bool_ complex64 complex128 dtype e finfo float16 float32 float64 iinfo inf int8 int16 int32 int64 intp nan
    newaxis pi uint8 uint16 uint32 uint64"""

globals().update({name: _core.queued(getattr(np, name)) for name in _QUEUED.split()})
globals().update({name: _core.synchronous(getattr(np, name)) for name in _SYNCHRONOUS.split()})
globals().update({name: _core.viewing(getattr(np, name)) for name in _VIEWING.split()})
globals().update({name: getattr(np, name) for name in _PLAIN.split()})


def _ufunc(ufunc):
    launch = _core.queued(ufunc)
    launch.at = _core.queued(ufunc.at)
    return launch


globals().update({name: _ufunc(value) for name, value in vars(np).items() if isinstance(value, np.ufunc)})

fft = types.SimpleNamespace(
    config=types.SimpleNamespace(get_plan_cache=dict),
    **{name: _core.queued(getattr(np.fft, name)) for name in np.fft.__all__},
)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(a, dtype=None, order="K", shape=None):
    return ndarray(a.shape if shape is None else shape, dtype or a.dtype)


def array(values, dtype=None, copy=True, order="K"):
    if isinstance(values, ndarray):
        return values.astype(dtype or values.dtype, order, copy)
    if isinstance(values, list | tuple) and values and isinstance(values[0], ndarray):
        return _core.queued(np.array)(values, dtype)
    return _core.upload(np.asarray(values, dtype), order)


def asarray(values, dtype=None, order="K"):
    return array(values, dtype, False, order)


def ascontiguousarray(a, dtype=None):
    return a.astype(dtype or a.dtype, "C", not a.flags.c_contiguous)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def broadcast_arrays(*arrays):
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return [a.on(np.broadcast_to(a.raw, shape)) for a in arrays]


def get_default_memory_pool():
    return memory.device_pool


def get_default_pinned_memory_pool():
    return memory.pinned_pool
