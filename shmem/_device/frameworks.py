"""What DLPack does not tell of other frameworks' arrays. None of the frameworks is imported here."""

from __future__ import annotations

import functools
import sys
from typing import Any

_IMMUTABLE = {"jax": "JAX", "jaxlib": "JAX", "tensorflow": "TensorFlow", "pyarrow": "Arrow"}
"""By package: frameworks that export writable memory, and then count on its never changing."""


@functools.lru_cache(maxsize=64)
def immutable_in(kind: type) -> str | None:
    """The name of the framework, if its arrays are of this type and immutable."""
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return next((_IMMUTABLE[package] for package in packages if package in _IMMUTABLE), None)


def wait_until_ready(value: Any) -> None:
    """JAX returns an array before it has computed it, on threads and streams of its own."""
    if hasattr(value, "block_until_ready"):
        value.block_until_ready()


def is_tensor(value: object) -> bool:
    """Whether it is PyTorch's."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tracer(value: object) -> bool:
    """Whether it stands for one of JAX's arrays, under `jit` or `grad`."""
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_lazy(value: Any) -> bool:
    """Whether it is a PyTorch tensor whose memory holds the negatives or conjugates of its values, or that has none.

    DLPack has no flag for these. PyTorch exports a negated tensor without a word, and so it does the zeros without
    memory that autograd passes around, as the gradient of `sgn`.
    """
    return hasattr(value, "is_neg") and bool(value.is_neg() or value.is_conj() or value._is_zerotensor())


def mark_overwritten(value: Any) -> None:
    """Makes autograd refuse a tensor's old values, if it has saved them. An inference tensor has no version."""
    if is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def torch_stream(index: int) -> Any:
    """PyTorch's current stream on that device, or None if it has used no GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda.current_stream(index) if cuda is not None and cuda.is_initialized() else None


def torch_bytes(index: int, nbytes: int) -> Any:
    """A new tensor on that device."""
    torch = sys.modules["torch"]
    return torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", index))
