"""Differentiable transforms, transposes, all-to-alls and halos for PyTorch.

Each function takes this rank's block as a tensor, and returns a new tensor on the same device. On a GPU the work is
queued on PyTorch's current stream.

Every function is collective, and so is its gradient: all ranks must backpropagate through the same calls, those that
own nothing included, or they get a `MismatchError`. The gradient is that of the sum of all ranks' losses.

Examples
--------
>>> import torch, shmem.torch
>>> with shmem.fft.Plan(world, (8, 6), "complex128", norm="ortho") as plan:
...     x = torch.ones(plan.input.shape, dtype=torch.complex128, requires_grad=True)
...     shmem.torch.forward(plan, x).abs().square().sum().backward()
>>> torch.allclose(x.grad, 2 * x)
True
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from shmem import Halo, Layout, Team, Transpose, system
from shmem.fft import Plan

__all__ = ["alltoall", "backward", "forward", "pad", "transpose"]

T = TypeVar("T")
Operator = Callable[[torch.Tensor], torch.Tensor]


def forward(plan: Plan, x: torch.Tensor) -> torch.Tensor:
    """Transform from the plan's `input` layout to its `output` layout. Collective and differentiable.

    Parameters
    ----------
    plan : shmem.fft.Plan
        Any plan. It must stay open until the gradients have been computed.
    x : torch.Tensor
        This rank's block, of the plan's `input_dtype`, with any leading axes and strides.

    Returns
    -------
    torch.Tensor
        This rank's block of the spectrum.

    Raises
    ------
    TypeError, ValueError
        On a rank whose `x` is no tensor, or has another dtype or shape. Nothing is cast.
    MismatchError
        On the other ranks then, and on all if their leading axes differ.
    OutOfMemoryError
        On all ranks, if one has no room for its result.
    """
    return _apply(_fourier_map(_expect(plan, Plan), inverse=False), x)


def backward(plan: Plan, x: torch.Tensor) -> torch.Tensor:
    """Transform from the plan's `output` layout back to its `input` layout. Collective and differentiable.

    Parameters
    ----------
    plan : shmem.fft.Plan
        As for `forward`, which also lists the errors.
    x : torch.Tensor
        This rank's block of the spectrum, of the plan's `output_dtype`, with any leading axes and strides.

    Returns
    -------
    torch.Tensor
    """
    return _apply(_fourier_map(_expect(plan, Plan), inverse=True), x)


def transpose(transpose: Transpose, x: torch.Tensor) -> torch.Tensor:
    """Move a tensor from one layout to another. Collective and differentiable.

    Parameters
    ----------
    transpose : shmem.Transpose
        The first gradient makes its reverse, which is kept for as long as it lives.
    x : torch.Tensor
        This rank's block of `transpose.source`, with any leading axes. `forward` lists the errors.

    Returns
    -------
    torch.Tensor
        This rank's block of `transpose.target`.
    """
    ndim = len(_expect(transpose, Transpose).source.shape)
    apply, adjoint = functools.partial(_move, transpose), lambda g: _move(_reverse_of(transpose), g)
    return _apply(_Map(transpose.source.team, apply, adjoint, ndim), x)


def alltoall(team: Team, x: torch.Tensor) -> torch.Tensor:
    """Send block j of this rank's tensor to rank j. Collective and differentiable.

    Parameters
    ----------
    team : shmem.Team
    x : torch.Tensor
        Of any dtype, and the same size on every rank. A block is 1/`team.size` of the flattened tensor. `forward`
        lists the errors.

    Returns
    -------
    torch.Tensor
        Of the shape of `x`. Its block i came from rank i.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> shmem.torch.alltoall(world, torch.full((world.size,), world.rank)).tolist() == list(range(world.size))
    True
    """
    exchange = functools.partial(_exchange, _expect(team, Team))
    return _apply(_Map(team, exchange, exchange, math.inf), x)


def pad(halo: Halo, x: torch.Tensor) -> torch.Tensor:
    """Surround this rank's block with its ghost cells. Collective and differentiable.

    Parameters
    ----------
    halo : shmem.Halo
        It must stay open until the gradients have been computed.
    x : torch.Tensor
        This rank's block of `halo.layout`, without ghosts, with any leading axes. `forward` lists the errors.

    Returns
    -------
    torch.Tensor
        It ends in `halo.shape`. Ghosts beyond a non-periodic end are zero.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> layout = shmem.Layout(world, (8,), (0,))
    >>> with shmem.Halo(layout, 1, "float32", periodic=False) as halo:
    ...     padded = shmem.torch.pad(halo, torch.ones(layout.shape))
    >>> layout.gather(padded[2:] + padded[:-2]).tolist()
    [1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 1.0]
    """
    ndim = len(_expect(halo, Halo).shape)
    return _apply(_Map(halo.layout.team, functools.partial(_pad, halo), functools.partial(_fold, halo), ndim), x)


def _expect(value: T, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"the first argument must be a {kind.__name__}, not {type(value).__name__}")
    return value


# Autograd


@dataclass(frozen=True)
class _Map:
    """A map that is linear over the real numbers. So it is its own derivative, and its adjoint carries gradients."""

    team: Team
    apply: Operator
    adjoint: Operator
    ndim: float
    """How many trailing axes it acts on. Those before them are a batch."""
    origin: tuple[int, bool] | None = None
    """For a derivative: the call that it belongs to, and whether it runs forward."""

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.origin is None:
            return self.apply(x)
        with system.derivative_of(self.team, self.origin[0], forward=self.origin[1]):
            return self.apply(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor, linear: _Map) -> torch.Tensor:
        return linear(x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, _Map], output: torch.Tensor) -> None:
        ctx.linear, ctx.call = inputs[1], system.latest_call(inputs[1].team)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        linear = ctx.linear
        adjoint = replace(linear, apply=linear.adjoint, adjoint=linear.apply, origin=(ctx.call, False))
        return _Linear.apply(gradient, adjoint), None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: object) -> torch.Tensor:
        return _Linear.apply(tangent, replace(ctx.linear, origin=(ctx.call, True)))

    @staticmethod
    def vmap(info: object, axes: tuple[int, object], x: torch.Tensor, linear: _Map) -> tuple[torch.Tensor, int]:
        x = x.movedim(axes[0], 0)
        if x.ndim > linear.ndim:
            return _Linear.apply(x, linear), 0
        return torch.stack([_Linear.apply(sample, linear) for sample in x]), 0


@torch.compiler.disable
def _apply(linear: _Map, x: torch.Tensor) -> torch.Tensor:
    return _Linear.apply(x, linear) if isinstance(x, torch.Tensor) else linear.apply(x)  # which refuses it


# Calls

_COMMON_DTYPES = (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)


class _Refused:
    """Takes the place of an array that could not be made.

    It raises inside the collective call, which then tells the other ranks, as it does for any bad argument.
    """

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __dlpack__(self, **options: object) -> NoReturn:
        raise self._error

    __dlpack_device__ = __dlpack__


def _call(
    team: Team,
    collective: Callable[[Any, Any, Any], object],
    x: torch.Tensor,
    operands: Callable[[], tuple[torch.Tensor, torch.Tensor]],
) -> torch.Tensor:
    """Runs `collective(dst, src, stream)` on the two tensors that `operands` makes of `x`, and returns the first."""
    stream = None
    try:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}. torch.from_dlpack wraps an array")
        if x.layout != torch.strided or not (x.is_cpu or x.is_cuda):
            raise TypeError(f"x must be dense and on the CPU or a GPU, but is {x.layout} on {x.device}")
        if x.is_cuda and team.device.backend != "host":
            stream = torch.cuda.current_stream(x.device)
        result, source = operands()
        dst, src = _as_array(team, result), _as_array(team, source)
    except (TypeError, ValueError) as error:
        dst = src = _Refused(error)
    except RuntimeError as error:  # PyTorch's class for a failed allocation, on the CPU without a subclass
        dst = src = _Refused(MemoryError(error) if "allocate" in str(error) else ValueError(error))
    collective(dst, src, stream)
    return result


def _as_array(team: Team, x: torch.Tensor) -> Any:
    """An `xp` view of a plain tensor, since only calls on those are repeated by native code. Otherwise the tensor."""
    if x.dtype not in _COMMON_DTYPES or x.is_conj() or x.is_neg() or not x.data_ptr():
        return x
    if x.is_cpu:
        return x.numpy()
    # The export orders CuPy's current stream after PyTorch's, which would draw it into a capture. On ROCm, shmem
    # must first see the tensor, to refuse it if PyTorch has loaded a second runtime.
    plain = team.device.backend == "cuda" and not torch.cuda.is_current_stream_capturing()
    return team.device.xp.from_dlpack(x) if plain else x


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _leading_axes(x: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    if x.dtype != _torch_dtype(dtype):
        raise TypeError(f"x has dtype {x.dtype}, but {_torch_dtype(dtype)} is expected. Nothing is cast")
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must end in {shape}, the shape of this rank's block")
    return tuple(x.shape[: -len(shape)])


def _exchange(team: Team, x: torch.Tensor) -> torch.Tensor:
    return _call(team, team.alltoall, x, lambda: (x.new_empty(x.shape), x))


_reverses: weakref.WeakKeyDictionary[Transpose, Transpose] = weakref.WeakKeyDictionary()


def _reverse_of(transpose: Transpose) -> Transpose:
    if transpose not in _reverses:
        _reverses[transpose] = Transpose(transpose.target, transpose.source, transpose.dtype)
    return _reverses[transpose]


def _move(transpose: Transpose, x: torch.Tensor) -> torch.Tensor:
    def operands() -> tuple[torch.Tensor, torch.Tensor]:
        return x.new_empty((*_leading_axes(x, transpose.source.shape, transpose.dtype), *transpose.target.shape)), x

    return _call(transpose.source.team, transpose, x, operands)


def _pad(halo: Halo, x: torch.Tensor) -> torch.Tensor:
    def operands() -> tuple[torch.Tensor, torch.Tensor]:
        new = x.new_empty if all(halo.periodic) else x.new_zeros
        padded = new((*_leading_axes(x, halo.layout.shape, halo.dtype), *halo.shape))
        padded[halo.interior] = x
        return padded, x

    return _call(halo.layout.team, lambda padded, _, stream: halo.update(padded, stream), x, operands)


def _fold(halo: Halo, x: torch.Tensor) -> torch.Tensor:
    """The adjoint of `_pad`."""

    def operands() -> tuple[torch.Tensor, torch.Tensor]:
        return x.new_empty(x.shape).copy_(x), x

    sums = _call(halo.layout.team, lambda padded, _, stream: halo.accumulate(padded, stream), x, operands)
    return sums[halo.interior].clone()  # autograd forbids in-place changes to a view that a Function returns


# Transforms
#
# The adjoint of a plan's forward transform F is P B S, where B is the backward transform, and P and S are real diagonal
# matrices on the physical and the spectral side. That of B is then S⁻¹ F P⁻¹. Truncation commutes with S,
# and padding with P: the adjoint of padding is cropping, which B does. Rounding on the wire counts as the identity.

_HALVED_POINTS = {"dct1": (0, -1), "dct3": (0,), "dst3": (-1,)}
"""Where P differs from 1: the points on a wall, which a mirrored field has only once."""

_Factors = Sequence[torch.Tensor]
"""A diagonal matrix, as lines that broadcast against a block."""

_diagonals: weakref.WeakKeyDictionary[Plan, dict[object, tuple[_Factors, _Factors]]] = weakref.WeakKeyDictionary()


def _fourier_map(plan: Plan, inverse: bool) -> _Map:
    return _Map(
        plan.team,
        functools.partial(_transform, plan, inverse, False),
        functools.partial(_transform, plan, not inverse, True),
        len(plan.input.shape),
    )


def _transform(plan: Plan, inverse: bool, as_adjoint: bool, x: torch.Tensor) -> torch.Tensor:
    """One direction of the plan. With `as_adjoint` it is scaled to be the adjoint of the other direction."""
    ends = (plan.input.shape, plan.input_dtype), (plan.output.shape, plan.output_dtype)
    source, (shape, dtype) = ends[inverse], ends[not inverse]

    def operands() -> tuple[torch.Tensor, torch.Tensor]:
        dst = x.new_empty((*_leading_axes(x, *source), *shape), dtype=_torch_dtype(dtype))
        before = _factors(plan, inverse, x.device)[0] if as_adjoint else ()
        return dst, functools.reduce(torch.mul, before, x)

    direction = plan.backward if inverse else plan.forward
    result = _call(plan.team, lambda dst, src, stream: direction(src, dst, stream), x, operands)
    for factor in _factors(plan, inverse, x.device)[1] if as_adjoint else ():
        result *= factor
    return result


def _factors(plan: Plan, inverse: bool, device: torch.device) -> tuple[_Factors, _Factors]:
    """What comes before and after that direction of the plan in an adjoint: S and P, or P⁻¹ and S⁻¹."""
    known = _diagonals.setdefault(plan, {})
    if (inverse, device) not in known:
        dtype = _torch_dtype(np.finfo(plan.input_dtype).dtype)
        physical, spectral = (
            [torch.tensor(line if inverse else 1 / line, dtype=dtype, device=device) for line in lines]
            for lines in _diagonal_lines(plan)
        )
        known[inverse, device] = (spectral, physical) if inverse else (physical, spectral)
    return known[inverse, device]


def _diagonal_lines(plan: Plan) -> tuple[list[Any], list[Any]]:
    """P and S, without the lines that are all 1 on this rank."""
    gain, physical = 1.0, []
    for axis, kind in zip(plan.axes, plan.kinds, strict=True) if plan.norm != "ortho" else ():
        n = plan.shape[axis]
        period = n if kind == "fft" else 2 * (n + {"dct1": -1, "dst1": 1}.get(kind, 0))
        gain *= period if plan.norm == "backward" else 1 / period
        physical.append(_line(plan.input, axis, [end % n for end in _HALVED_POINTS.get(kind, ())], 0.5))
        if kind != "fft":
            gain *= 2  # the weights count the mirrored field, which has each point twice
    spectral = [gain / plan.team.device.to_host(plan.weights("float64"))]
    return [line for line in physical if (line != 1).any()], [line for line in spectral if (line != 1).any()]


def _line(layout: Layout, axis: int, indices: list[int], value: float) -> Any:
    """`value` at these global indices along an axis of this rank's block, and 1 elsewhere."""
    own = np.arange(layout.slices[axis].start, layout.slices[axis].stop)
    return np.where(np.isin(own, indices), value, 1.0).reshape(own.size, *[1] * (len(layout.shape) - axis - 1))
