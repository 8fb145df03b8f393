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
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shmem import Halo, Team, Transpose, _adjoints, system
from shmem._adjoints import Operation, expect
from shmem.fft import Plan
from shmem.jax._rules import Jax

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


def allreduce(team: Team, x: jax.Array, op: str = "sum") -> jax.Array:
    """Return the sum of all ranks' arrays. Collective and differentiable.

    Parameters
    ----------
    team : shmem.Team
    x : jax.Array
        Of the same size and dtype on every rank.
    op : str, default "sum"
        As for `Team.allreduce`. The others have no derivative, so pass them `jax.lax.stop_gradient(x)`.

    Examples
    --------
    >>> import jax, shmem.jax
    >>> int(shmem.jax.allreduce(world, jax.numpy.int32(1))) == world.size
    True
    """
    return _checked(_adjoints.Allreduce(expect(team, Team), op), x)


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
    with _refusing(operation):
        if is_number and (halo.dtype.kind == "c" or not jnp.iscomplexobj(weights)):
            weights = jnp.asarray(weights, halo.dtype)
        if getattr(weights, "shape", None) == ():
            weights = jnp.broadcast_to(_as_array(weights), getattr(x, "shape", ())[:1])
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
    with _refusing(operation):
        arrays = [_as_array(each) for each in arguments]
        operation.result(Jax(), *arrays)
    return Jax().apply(operation, *arrays)


@contextlib.contextmanager
def _refusing(operation: Operation) -> Iterator[None]:
    """Tells the other ranks of a bad argument. They may be in an earlier call of the function that is being traced."""
    try:
        if not isinstance(subject := operation.subject, Team):
            _check_precision(subject.input_dtype if isinstance(subject, Plan) else subject.dtype)
        yield
    except (TypeError, ValueError, OverflowError) as error:
        with system.refusing_at_once(operation.team):
            operation.refuse(ValueError(error) if isinstance(error, OverflowError) else error)


def _as_array(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
        name = type(value).__name__
        raise TypeError(f"a JAX or NumPy array is expected, not {name}. jax.numpy.from_dlpack makes one")
    if isinstance(value, np.ndarray | np.generic):
        _check_precision(value.dtype)
        value = value.__jax_array__() if hasattr(value, "__jax_array__") else value  # shmem's own bfloat16
    array = jnp.asarray(value)
    if not isinstance(array.dtype, np.dtype):
        raise TypeError(f"an array of {array.dtype} cannot move. For keys, pass jax.random.key_data")
    if array.dtype != bool and jax.dtypes.itemsize_bits(array.dtype) < 8:
        raise TypeError(f"XLA packs several elements of {array.dtype} into a byte. Convert them to a wider type")
    return array


def _check_precision(dtype: Any) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f'JAX has no {dtype} until jax.config.update("jax_enable_x64", True). Nothing is cast')
