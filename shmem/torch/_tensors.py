"""shmem's calls on real tensors, with no autograd and no tracing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from shmem import Array, Halo, Migration, Team, system
from shmem._adjoints import Operation, Refused

_SHARED = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, name): np.dtype(name) for name in _SHARED.split()}
_TORCH_DTYPES = {theirs: ours for ours, theirs in _NUMPY_DTYPES.items()}
_LABELLED = "torch.bfloat16", "torch.complex32", "torch.float8_"
"""What NumPy lacks and DLPack has. shmem keeps these apart, as records with one field of that name."""

_MISTAKES = TypeError, ValueError, OverflowError, RuntimeError


class Tensors:
    """The `Framework` of one operation, whose results go to the device `place`."""

    def __init__(self, place: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.place, self._stream = place, stream
        self.has_called = False

    @staticmethod
    def dtype(dtype: np.dtype[Any]) -> torch.dtype:
        if dtype in _TORCH_DTYPES:
            return _TORCH_DTYPES[dtype]
        name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
        if f"torch.{name}".startswith(_LABELLED) and hasattr(torch, name):
            return getattr(torch, name)
        raise TypeError(f"PyTorch has no dtype {dtype}")

    def constant(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.place)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return self.empty(x.shape, x.dtype).copy_(x)

    def pad(self, halo: Halo, x: torch.Tensor) -> torch.Tensor:
        new = self.empty if all(halo.periodic) else self.zeros
        padded = new((*x.shape[: -len(halo.shape)], *halo.shape), x.dtype)
        padded[halo.interior] = x
        return padded

    def cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return x.to(dtype)

    def stack(self, arrays: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        return torch.stack(list(arrays), axis)

    def call(self, operation: Operation, written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> torch.Tensor:
        team = operation.team
        arrays = [as_array(team, x) for x in (*written, *read)]
        self.has_called = True
        operation.collective(self._stream, *arrays)
        return written[0]


# Views


def as_array(team: Team, x: torch.Tensor) -> Array:
    """A NumPy or CuPy view of a plain tensor, since native code repeats only calls on those. Otherwise the tensor.

    Unlike DLPack's, the view orders no streams.
    """
    if x.requires_grad:
        x = x.detach()
    dtype = _NUMPY_DTYPES.get(x.dtype)
    if dtype is None or x.is_conj() or x.is_neg() or not (pointer := x.data_ptr()):
        return x
    if x.is_cpu:
        return x.numpy()
    if team.device.backend == "host" or x.get_device() != team.device.index:
        return x
    strides = None if x.is_contiguous() else tuple(step * dtype.itemsize for step in x.stride())
    return system.external_array(team, pointer, tuple(x.shape), dtype, strides, x.untyped_storage())


def carrier(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's dtype in which these elements move: their own, a record, or else unsigned integers of their size."""
    if str(dtype).startswith("torch.q"):
        raise TypeError(f"{dtype} is quantized, so its elements alone mean nothing. Pass the tensor's int_repr()")
    if str(dtype).startswith(_LABELLED):
        return np.dtype([(str(dtype).removeprefix("torch."), f"u{dtype.itemsize}")])
    return _NUMPY_DTYPES[dtype] if dtype in _NUMPY_DTYPES else np.dtype(f"u{dtype.itemsize}")


def as_carrier(x: torch.Tensor) -> torch.Tensor:
    x, dtype = x.detach(), carrier(x.dtype)
    return x if x.dtype in _NUMPY_DTYPES or dtype.names else x.view(Tensors.dtype(dtype))


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A view of an array of `carrier(dtype)`, which keeps that alive."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array.view(array.dtype[0], np.ndarray) if array.dtype.names else array).view(dtype)
    if not array.size:  # it may have no address, from which DLPack would find its device
        return torch.empty(array.shape, dtype=dtype, device=torch.device("cuda", array.device.id))
    return torch.from_dlpack(array).view(dtype)


# Calls


def check(x: object, name: str = "x") -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}. torch.from_dlpack wraps an array")
    if x.layout is not torch.strided or x.is_nested or not (x.is_cpu or x.is_cuda):
        raise TypeError(f"{name} must be dense and on the CPU or a GPU, but is {x.layout} on {x.device}")


def _stream_for(team: Team, x: torch.Tensor) -> torch.cuda.Stream | None:
    if not x.is_cuda or team.device.backend == "host":
        return None
    index = x.get_device()
    return _current_stream(index, torch._C._cuda_getCurrentRawStream(index))


@functools.lru_cache(maxsize=64)
def _current_stream(index: int, address: int) -> torch.cuda.Stream:
    """One object for each stream: making it is slow, and so is shmem's first look at it."""
    return torch.cuda.current_stream(index)


def _as_refusal(error: Exception) -> Exception:
    if isinstance(error, TypeError | ValueError):
        return error
    # RuntimeError is PyTorch's class for a failed allocation, on the CPU without a subclass.
    return MemoryError(error) if "allocate" in str(error) else ValueError(error)


def run(operation: Operation, *arrays: torch.Tensor) -> torch.Tensor:
    """The operation's result. If this rank cannot make the call, all ranks raise. Autograd must not be recording."""
    framework = stream = None
    try:
        x = arrays[0]
        check(x, "x" if len(arrays) == 1 else "the field or weights")
        stream = _stream_for(operation.team, x)
        framework = Tensors(x.device, stream)
        for positions in arrays[1:]:
            check(positions)
            if positions.device != x.device:
                raise ValueError(f"x is on {positions.device}, but the field or weights are on {x.device}")
        return operation.run(framework, *arrays)
    except _MISTAKES as error:
        if framework is not None and framework.has_called:
            raise
        refusal = _as_refusal(error)
    try:
        operation.refuse(refusal, stream)
    finally:
        del refusal  # its traceback holds this frame, and the cycle would keep the tensors alive


def migrate(team: Team, back: bool, ranks: torch.Tensor, xs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The rows that arrive, or with `back` those that return to where `ranks` had sent them from."""
    try:
        for i, x in enumerate(xs):
            check(x, f"xs[{i}]")
        check(ranks, "ranks")
        stream = _stream_for(team, next((x for x in (*xs, ranks) if x.is_cuda), ranks))
        targets = as_array(team, ranks)
        arrays = [as_array(team, as_carrier(x.resolve_conj().resolve_neg())) for x in xs]
    except _MISTAKES as error:
        refuse_migration(team, _as_refusal(error))
    if back:
        with Migration(team, targets, stream) as migration:
            results = migration.backward(*arrays, stream=stream)
    else:
        results = team.migrate(targets, *arrays, stream=stream)
    return [as_tensor(result, x.dtype).to(x.device) for result, x in zip(results, xs, strict=True)]


def refuse_migration(team: Team, error: Exception) -> NoReturn:
    team.migrate(Refused(error))
    raise error
