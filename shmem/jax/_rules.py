"""The operations as one primitive, with its rules for JAX's transformations."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dispatch
from jax._src.interpreters import ad, batching, mlir

from shmem import Halo
from shmem._adjoints import Clouds, Operation
from shmem.jax._calls import call_p
from shmem.jax._order import ORDER


@dataclass(frozen=True)
class Jax:
    """The `Framework` of `_adjoints`."""

    history: str = ""
    """The transformations that have led to the calls. These pair only with calls of the same history."""

    place = "jax"

    def apply(self, operation: Operation, *arrays: jax.Array) -> jax.Array:
        return _operation_p.bind(*arrays, operation=operation, framework=self)

    def after(self, step: str) -> Jax:
        return Jax(self.history + step)

    def dtype(self, dtype: np.dtype[Any]) -> Any:
        return dtype

    def constant(self, values: Any) -> Any:
        return values

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return core.ShapedArray(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def copy(self, x: jax.Array) -> jax.Array:
        return x  # XLA copies an array that a call overwrites, if that is still needed

    def pad(self, halo: Halo, x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - len(halo.width)) + [(width, width) for width in halo.width])

    def cast(self, x: jax.Array, dtype: Any) -> jax.Array:
        return x.astype(dtype)

    def stack(self, arrays: Sequence[jax.Array], axis: int) -> jax.Array:
        return jnp.stack(arrays, axis)

    def call(self, operation: Operation, written: Sequence[Any], read: Sequence[jax.Array]) -> jax.Array:
        new = tuple(each for each in written if isinstance(each, core.ShapedArray))
        changed = written[len(new) :]
        forms = (*new, *(core.ShapedArray(each.shape, each.dtype) for each in changed))
        tag = zlib.crc32(self.history.encode())
        # XLA's GPU compiler fuses a call with a slice before or after it, and then aborts over the token. It sees
        # through a barrier on several arrays, so each has its own.
        operands = map(jax.lax.optimization_barrier, (*changed, *read))
        result = call_p.bind(*operands, operation=operation, tag=tag, forms=forms, changed=len(changed))[0]
        return jax.lax.optimization_barrier(result)


def _result(*arrays: Any, operation: Operation, framework: Jax) -> tuple[Any, set[Any]]:
    return core.ShapedArray(*operation.result(framework, *arrays)), {ORDER}


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, framework: Jax) -> tuple[Any, Any]:
    moves = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    # The value's history says what is differentiated, so ranks that differ in that fail here, before any gradient.
    result = (framework.after(f"value {moves}") if any(moves) else framework).apply(operation, *arrays)
    apply, terms = framework.after("tangent").apply, []
    if moves[0]:
        terms.append(apply(operation.linearized, tangents[0], *arrays[1:]))
    if isinstance(operation, Clouds) and moves[1]:
        terms.append(operation.tangent(framework, apply, arrays[0], arrays[1], tangents[1]))
    return result, sum(terms[1:], terms[0]) if terms else ad.Zero(core.typeof(result).to_tangent_aval())


def _transposed(cotangent: Any, _: object, *positions: Any, operation: Operation, framework: Jax) -> list[Any]:
    """A rank whose loss ignores the result still has to make the call. JAX transposes without conjugating."""
    conjugate: Callable[[Any], Any] = (lambda x: x) if operation.is_real else jnp.conj
    by_result = conjugate(ad.instantiate_zeros(cotangent))
    by_argument = framework.after("adjoint").apply(operation.adjoint, by_result, *positions)
    return [conjugate(by_argument), *(None for _ in positions)]


def _batched(
    mapped: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, framework: Jax
) -> tuple[Any, int | None]:
    if all(axis is None for axis in axes):
        return framework.apply(operation, *arrays), None
    if all(axis is None for axis in axes[1:]):
        return operation.batched(framework, framework.apply, jnp.moveaxis(arrays[0], axes[0], 0), *arrays[1:]), 0
    samples = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(arrays, axes, strict=True)]
    # JAX may have lost the axis on a rank with no particles, whose one call must not match the first of these.
    framework = framework.after(f"one of {mapped.size} samples")
    if axes[0] is None:
        return jax.lax.map(functools.partial(framework.apply, operation, samples[0]), samples[1]), 0
    return jax.lax.map(lambda sample: framework.apply(operation, *sample), samples), 0


def _composed(*arrays: Any, operation: Operation, framework: Jax) -> Any:
    return operation.run(framework, *arrays)


_operation_p = core.Primitive("shmem")
_operation_p.def_impl(functools.partial(dispatch.apply_primitive, _operation_p))
_operation_p.def_effectful_abstract_eval(_result)
ad.primitive_jvps[_operation_p] = _jvp
ad.primitive_transposes[_operation_p] = _transposed
batching.fancy_primitive_batchers[_operation_p] = _batched
mlir.register_lowering(_operation_p, mlir.lower_fun(_composed, multiple_results=False))
