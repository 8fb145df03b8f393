"""Differentiable transforms, transposes, collectives, halos and particles for JAX.

Each function takes this rank's block and returns a new array, alone or under `jit`, `grad`, `jvp`, `vmap`, `scan` and
`checkpoint`. It runs on XLA's own buffers and stream, in the order of the program.

Every function is collective, and so is its derivative: all ranks must differentiate the same calls, those that own
nothing included. The gradient is that of the sum of all ranks' losses.

A bad argument raises while JAX traces. An error of a running call, such as another rank's `MismatchError`, arrives as a
`jax.errors.JaxRuntimeError` with its text.

Examples
--------
>>> import jax, shmem.jax
>>> with shmem.fft.Plan(world, (8, 6), "complex64", norm="ortho") as plan:
...     x = jax.numpy.ones(plan.input.shape, "complex64")
...     gradient = jax.jit(jax.grad(lambda x: (abs(shmem.jax.forward(plan, x)) ** 2).sum()))(x)
>>> bool(jax.numpy.allclose(gradient, 2 * x))
True
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dispatch, effects
from jax._src.interpreters import ad, batching, mlir

from shmem import Halo, Team, Transpose, _adjoints, system
from shmem._adjoints import Clouds, Operation, expect
from shmem.fft import Plan

__all__ = ["allreduce", "alltoall", "backward", "deposit", "device", "forward", "interpolate", "pad", "transpose"]


def device(team: Team) -> Any:
    """Return JAX's name for this rank's device, where its arrays belong. By itself, JAX takes the first GPU.

    Parameters
    ----------
    team : shmem.Team

    Examples
    --------
    >>> import jax, shmem.jax
    >>> with jax.default_device(shmem.jax.device(world)):
    ...     x = jax.numpy.zeros(3)
    """
    own = expect(team, Team).device
    if own.backend == "host":
        return jax.local_devices(backend="cpu")[0]
    for each in jax.local_devices(backend="gpu"):
        if each.local_hardware_id == own.index:
            return each
    raise ValueError(f"this rank uses GPU {own.index}, but JAX has only {jax.local_devices(backend='gpu')}")


def forward(plan: Plan, x: jax.Array) -> jax.Array:
    """Transform from the plan's `input` layout to its `output` layout. Collective and differentiable.

    Parameters
    ----------
    plan : shmem.fft.Plan
        Any plan. It must be open whenever a function that uses it runs.
    x : jax.Array
        This rank's block, of the plan's `input_dtype`, with any leading axes.

    Returns
    -------
    jax.Array
        This rank's block of the spectrum.

    Raises
    ------
    TypeError, ValueError
        On a rank whose `x` is no array, or has another dtype or shape. Nothing is cast.
    jax.errors.JaxRuntimeError
        On the other ranks then, and on all if their leading axes differ.
    """
    return _checked(_adjoints.Transform(expect(plan, Plan), inverse=False), x)


def backward(plan: Plan, x: jax.Array) -> jax.Array:
    """Transform from the plan's `output` layout back to its `input` layout. Collective and differentiable.

    Parameters
    ----------
    plan : shmem.fft.Plan
        As for `forward`, which also lists the errors.
    x : jax.Array
        This rank's block of the spectrum, of the plan's `output_dtype`, with any leading axes.
    """
    return _checked(_adjoints.Transform(expect(plan, Plan), inverse=True), x)


def transpose(transpose: Transpose, x: jax.Array) -> jax.Array:
    """Move an array from one layout to another. Collective and differentiable.

    Parameters
    ----------
    transpose : shmem.Transpose
        The first gradient makes its reverse, which is kept for as long as it lives.
    x : jax.Array
        This rank's block of `transpose.source`, with any leading axes. `forward` lists the errors.
    """
    return _checked(_adjoints.Move(expect(transpose, Transpose)), x)


def alltoall(team: Team, x: jax.Array) -> jax.Array:
    """Send block j of this rank's array to rank j. Block i of the result is rank i's. Collective and differentiable.

    Parameters
    ----------
    team : shmem.Team
    x : jax.Array
        Of any dtype, and the same size on every rank. A block is 1/`team.size` of the flattened array.
    """
    return _checked(_adjoints.Alltoall(expect(team, Team)), x)


def allreduce(team: Team, x: jax.Array) -> jax.Array:
    """Return the sum of all ranks' arrays. Collective and differentiable.

    Parameters
    ----------
    team : shmem.Team
    x : jax.Array
        Of the same size and dtype on every rank.

    Examples
    --------
    >>> import jax, shmem.jax
    >>> int(shmem.jax.allreduce(world, jax.numpy.int32(1))) == world.size
    True
    """
    return _checked(_adjoints.Allreduce(expect(team, Team)), x)


def pad(halo: Halo, x: jax.Array) -> jax.Array:
    """Surround this rank's block with its ghost cells, which are zero beyond a wall. Collective and differentiable.

    Parameters
    ----------
    halo : shmem.Halo
    x : jax.Array
        This rank's block of `halo.layout`, without ghosts, with any leading axes. `forward` lists the errors.
    """
    return _checked(_adjoints.Pad(expect(halo, Halo)), x)


def deposit(halo: Halo, x: jax.Array, weights: Any = 1, order: int = 2) -> jax.Array:
    """Spread the particles of all ranks over the mesh. Collective, and differentiable in `x` and `weights`.

    Parameters
    ----------
    halo : shmem.Halo
    x, weights, order
        As for `Halo.deposit`: positions of shape `(n, ndim)`, and a scalar or an array of shape `(n, *batch)`.

    Returns
    -------
    jax.Array
        This rank's block of `halo.layout`, without ghosts, after the axes of `batch`.
    """
    operation = _adjoints.Deposit.plain(halo, order)
    is_number = isinstance(weights, numbers.Number) or getattr(weights, "weak_type", False)
    if is_number and (halo.dtype.kind == "c" or not jnp.iscomplexobj(weights)):
        weights = jnp.asarray(weights).astype(jax.dtypes.canonicalize_dtype(halo.dtype))
    if getattr(weights, "shape", None) == ():
        weights = jnp.broadcast_to(weights, getattr(x, "shape", ())[:1])
    return _checked(operation, weights, x)


def interpolate(halo: Halo, field: jax.Array, x: jax.Array, order: int = 2) -> jax.Array:
    """Return a field's values at this rank's particles. Collective, and differentiable in `field` and `x`.

    Parameters
    ----------
    halo : shmem.Halo
    field : jax.Array
        This rank's block of `halo.layout`, without ghosts, with any leading axes. It is zero beyond a wall.
    x, order
        As for `deposit`.

    Returns
    -------
    jax.Array
        Of shape `(n, *batch)`.
    """
    return _checked(_adjoints.Interpolate.plain(halo, order), field, x)


def _checked(operation: Operation, *arguments: Any) -> jax.Array:
    try:
        arrays = [_as_array(each) for each in arguments]
        _check_precision(getattr(operation.subject, "input_dtype", None) or getattr(operation.subject, "dtype", "f4"))
        operation.result(_Jax(), *arrays)
    except (TypeError, ValueError) as error:
        operation.refuse(error)
    return _Jax().apply(operation, *arrays)


def _as_array(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
        raise TypeError(
            f"a JAX or NumPy array is expected, not {type(value).__name__}. jax.numpy.from_dlpack makes one"
        )
    if isinstance(value, np.ndarray | np.generic):
        _check_precision(value.dtype)
    return jnp.asarray(value)


def _check_precision(dtype: Any) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f'JAX has no {dtype} until jax.config.update("jax_enable_x64", True). Nothing is cast')


# Order


class _Order(effects.Effect):
    """Makes JAX pass a token from each call to the next, within a computation and from one to another."""

    def __str__(self) -> str:
        return "shmem"


_ORDER = _Order()
for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(_Order)


class _Thread(threading.local):
    is_in_call = False
    awaited: object = None


_thread = _Thread()


def _await_computations() -> None:
    """A jitted function may return before XLA's threads have made its calls, and no plain call may overtake those."""
    tokens = dispatch.runtime_tokens.current_tokens
    token = None if _thread.is_in_call else tokens.get(_ORDER)
    if token is not None and token is not _thread.awaited:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError:
            del tokens[_ORDER]  # the results have the error, and the token would pass it to every later computation
        _thread.awaited = token


system.before_every_call(_await_computations)


# The operations, as JAX's transformations see them


@dataclass(frozen=True)
class _Jax:
    """The `Framework` of `_adjoints`."""

    history: str = ""
    """The differentiations that have led to the calls. These pair only with calls of the same history."""

    place = "jax"

    def apply(self, operation: Operation, *arrays: jax.Array) -> jax.Array:
        return _operation_p.bind(*arrays, operation=operation, framework=self)

    def after(self, step: str) -> _Jax:
        return _Jax(self.history + step)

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
        return _call_p.bind(*changed, *read, operation=operation, tag=tag, forms=forms, changed=len(changed))[0]


def _result(*arrays: Any, operation: Operation, framework: _Jax) -> tuple[Any, set[_Order]]:
    return core.ShapedArray(*operation.result(framework, *arrays)), {_ORDER}


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, framework: _Jax) -> tuple[Any, Any]:
    moves = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    # The value's history says what is differentiated, so ranks that differ in that fail here, before any gradient.
    result = framework.after(f"value {moves}" * any(moves)).apply(operation, *arrays)
    apply, terms = framework.after("tangent").apply, []
    if moves[0]:
        terms.append(apply(operation, tangents[0], *arrays[1:]))
    if isinstance(operation, Clouds) and moves[1]:
        terms.append(operation.tangent(framework, apply, arrays[0], arrays[1], tangents[1]))
    return result, sum(terms[1:], terms[0]) if terms else ad.Zero(core.typeof(result).to_tangent_aval())


def _transposed(cotangent: Any, _: object, *positions: Any, operation: Operation, framework: _Jax) -> list[Any]:
    """A rank whose loss ignores the result still has to make the call. JAX transposes without conjugating."""
    conjugate: Callable[[Any], Any] = (lambda x: x) if operation.is_real else jnp.conj
    gradient = conjugate(ad.instantiate_zeros(cotangent))
    return [conjugate(framework.after("adjoint").apply(operation.adjoint, gradient, *positions))] + [None] * len(
        positions
    )


def _batched(
    mapped: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, framework: _Jax
) -> tuple[Any, int | None]:
    if all(axis is None for axis in axes):
        return framework.apply(operation, *arrays), None
    if all(axis is None for axis in axes[1:]):
        return operation.batched(framework, framework.apply, jnp.moveaxis(arrays[0], axes[0], 0), *arrays[1:]), 0
    samples = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(arrays, axes, strict=True)]
    if axes[0] is None:
        return jax.lax.map(functools.partial(framework.apply, operation, samples[0]), samples[1]), 0
    return jax.lax.map(lambda sample: framework.apply(operation, *sample), samples), 0


def _composed(*arrays: Any, operation: Operation, framework: _Jax) -> Any:
    return operation.run(framework, *arrays)


_operation_p = core.Primitive("shmem")
_operation_p.def_impl(functools.partial(dispatch.apply_primitive, _operation_p))
_operation_p.def_effectful_abstract_eval(_result)
ad.primitive_jvps[_operation_p] = _jvp
ad.primitive_transposes[_operation_p] = _transposed
batching.fancy_primitive_batchers[_operation_p] = _batched
mlir.register_lowering(_operation_p, mlir.lower_fun(_composed, multiple_results=False))


# The calls, as XLA makes them


def _lower_call(ctx: Any, *operands: Any, operation: Operation, tag: int, forms: Sequence[Any], changed: int) -> Any:
    """What `jax.experimental.buffer_callback` emits, and the token, which that cannot take."""
    on_gpu = ctx.module_context.platforms[0] != "cpu"
    ctx.module_context.add_host_callback(functools.partial(_call, operation, tag, on_gpu, changed, len(operands)))
    first = len(forms) - changed
    rule = jax.ffi.ffi_lowering(
        f"xla_buffer_python_{'gpu' if on_gpu else 'cpu'}_callback",
        has_side_effect=True,
        operand_output_aliases={1 + i: 1 + first + i for i in range(changed)},
    )
    with_token = ctx.replace(
        avals_in=[core.abstract_token, *ctx.avals_in], avals_out=[core.abstract_token, *ctx.avals_out]
    )
    index = np.uint64(len(ctx.module_context.host_callbacks) - 1)
    token, *results = rule(with_token, ctx.tokens_in.get(_ORDER), *operands, index=index)
    ctx.set_tokens_out(mlir.TokenSet({_ORDER: token}))
    return results


def _call(operation: Operation, tag: int, on_gpu: bool, changed: int, count: int, context: Any, *buffers: Any) -> None:
    """The buffers are a token and `count` operands, and then a token and the results."""
    team, buffers = operation.team, (*buffers[count + 2 :], *buffers[1 + changed : count + 1])
    _thread.is_in_call = True
    try:
        try:
            arrays, stream = _on_gpu(team, context, buffers) if on_gpu else (list(map(np.asarray, buffers)), None)
        except ValueError as error:
            operation.refuse(error)
        with system.derivative_of(team, tag) if tag else contextlib.nullcontext():
            operation.collective(stream, *arrays)
    finally:
        _thread.is_in_call = False


class _Writable:
    """One of XLA's buffers, under a name that shmem does not know as that of an immutable array."""

    def __init__(self, buffer: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = buffer.__dlpack__, buffer.__dlpack_device__


def _on_gpu(team: Team, context: Any, buffers: Sequence[Any]) -> tuple[list[Any], Any]:
    """Only calls on CuPy's arrays are repeated by native code, but it lacks some dtypes."""
    own, index = team.device, buffers[0].__dlpack_device__()[1]
    if own.backend == "host" or index != own.index:
        raise ValueError(
            f"JAX computes on GPU {index}, but this rank uses {'the host' if own.backend == 'host' else own.index}. "
            'Call jax.config.update("jax_default_device", shmem.jax.device(team)) before making arrays'
        )
    arrays = [own.xp.from_dlpack(each) if each.dtype.isbuiltin == 1 else _Writable(each) for each in buffers]
    return arrays, system.external_stream(team, context.stream)


_call_p = core.Primitive("shmem_call")
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(lambda *_, forms, **__: (forms, {_ORDER}))
mlir.register_lowering(_call_p, _lower_call)
