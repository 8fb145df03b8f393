"""Symmetric tensors. Each views an array of the heap, whose lease lasts as long as the tensor's storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shmem import Team
from shmem.torch import _tensors


class _Carrier:
    """NumPy asks for `dtype` inside the collective call, so a bad one raises on every rank."""

    def __init__(self, dtype: object) -> None:
        self._dtype = dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        if not isinstance(self._dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, such as torch.float32, not {self._dtype!r}")
        return _tensors.carrier(self._dtype)

    def __repr__(self) -> str:
        return repr(self._dtype)


@torch.compiler.disable
def empty(team: Team, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return _tensors.as_tensor(team.empty(shape, _Carrier(dtype)), dtype)


@torch.compiler.disable
def peer(team: Team, x: torch.Tensor, rank: int) -> torch.Tensor | None:
    _tensors.check(x)
    if not x.numel():  # PyTorch gives it no address
        return x.new_empty(x.shape) if team.route(rank) == "direct" else None
    theirs = team.peer(_tensors.as_carrier(x), rank)
    return None if theirs is None else _tensors.as_tensor(theirs, x.dtype)
