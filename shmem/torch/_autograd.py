"""The rules for gradients, tangents and `vmap`. `torch.compile` traces the same ones that run without it."""

from __future__ import annotations

import numbers
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch._dynamo import trace_rules
from torch.autograd import forward_ad

import shmem
from shmem import Halo, Team, _adjoints
from shmem._adjoints import Operation
from shmem.torch import _operators, _tensors
from shmem.torch._operators import Origin
from shmem.torch._tensors import Tensors

# Dynamo cannot follow a plain call, such as `Layout.locate`, into native code. This way it ends its graph there.
for _module in pkgutil.iter_modules(shmem.__path__):
    if _module.name not in ("torch", "_adjoints", "bench"):
        trace_rules.add(f"shmem.{_module.name}")


def call(function: str, subject: Any, *tensors: Any, **options: Any) -> Any:
    """Runs the public function of that name. Dynamo records it as one node, and looks no further."""
    if torch.compiler.is_dynamo_compiling() and all(isinstance(x, torch.Tensor) and not x.is_meta for x in tensors):
        return _node(function, _operators.name_at(id(subject)), *tensors, **options)
    return _eagerly(function, subject, *tensors, **options)


@torch.compiler.allow_in_graph
def _node(function: str, subject: str, *tensors: torch.Tensor, **options: Any) -> Any:
    return _eagerly(function, _operators.named(subject), *tensors, **options)


@torch.compiler.disable
def _eagerly(function: str, subject: Any, *tensors: Any, **options: Any) -> Any:
    return _FUNCTIONS[function](subject, *tensors, **options)


def _may_have_tangents() -> bool:
    return bool(forward_ad._current_level >= 0)


def _needs_rules(arrays: Sequence[Any]) -> bool:
    """Entering a `Function` costs more than a small call does."""
    if not all(isinstance(x, torch.Tensor) for x in arrays):
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in arrays):
        return True
    return _may_have_tangents() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


# Operations


@dataclass(frozen=True)
class _Apply:
    """The `Apply` of `_adjoints`, for a plain call or for the derivatives of one."""

    origin: Origin | None = None

    def __call__(self, operation: Operation, *arrays: torch.Tensor) -> torch.Tensor:
        if not _needs_rules(arrays):
            return _operators.run(operation, self.origin, *arrays)
        if _operators.is_traced(arrays[0]) and not _fits(operation, *arrays):  # its gradient could not be traced
            return _operators.run(operation, self.origin, *(x.detach() for x in arrays))
        return _Operation.apply(self, operation, *arrays)


def _fits(operation: Operation, *arrays: torch.Tensor) -> bool:
    try:
        operation.result(Tensors(arrays[0].device), *arrays)
    except (TypeError, ValueError):
        return False
    return True


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(apply: _Apply, operation: Operation, *arrays: torch.Tensor) -> torch.Tensor:
        return _operators.run(operation, apply.origin, *arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _, ctx.operation, x, *positions = inputs
        ctx.call = _operators.latest_call(ctx.operation.team, output)
        if positions:
            ctx.save_for_backward(*positions, *([x] if ctx.needs_input_grad[3] else []))
            ctx.save_for_forward(*positions, x)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, g: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        operation, apply, saved = ctx.operation, _Apply(Origin(ctx.call, False)), ctx.saved_tensors
        by_x = apply(operation.adjoint, g, *saved[:1]) if ctx.needs_input_grad[2] else None
        if len(saved) < 2:
            return None, None, by_x, *[None] * len(saved)
        positions, x = saved
        return None, None, by_x, operation.by_positions(Tensors(g.device), apply, x, positions, g)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, tangent: torch.Tensor, *shifts: torch.Tensor) -> torch.Tensor:
        operation, apply = ctx.operation, _Apply(Origin(ctx.call, True))
        if not shifts:
            return apply(operation.linearized, tangent)
        with forward_ad._set_fwd_grad_enabled(True):  # or the sums and products would lose the tangents of outer levels
            positions, x = (forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors)
            moved = operation.tangent(Tensors(x.device), apply, x, positions, *shifts)
            return apply(operation, tangent, positions) + moved

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], apply: _Apply, operation: Operation, *arrays: Any) -> tuple[Any, int]:
        batches = [
            each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(arrays, axes[2:], strict=True)
        ]
        x = batches[0]
        sample = torch.empty(x.shape[1:], dtype=x.dtype, device="meta")
        if all(axis is None for axis in axes[3:]) and _fits(operation, sample, *arrays[1:]):
            return operation.batched(Tensors(x.device), apply, x, *arrays[1:]), 0
        return torch.stack([apply(operation, *each) for each in zip(*batches, strict=True)]), 0


_apply = _Apply()


def _clouds(kind: type[_adjoints.Clouds], halo: Halo, order: Any) -> Operation:
    return kind.plain(halo, int(order) if isinstance(order, torch.SymInt | np.integer) else order)


def _deposit(halo: Halo, x: torch.Tensor, weights: Any, order: int) -> torch.Tensor:
    operation = _clouds(_adjoints.Deposit, halo, order)
    try:
        _tensors.check(x)
        if isinstance(weights, numbers.Number | torch.SymInt | torch.SymFloat):
            if isinstance(weights, complex | np.complexfloating) and halo.dtype.kind != "c":
                raise TypeError(f"weights is complex, but the halo has dtype {halo.dtype}. Nothing is cast")
            weights = torch.ones((), dtype=Tensors.dtype(halo.dtype), device=x.device) * weights
        _tensors.check(weights, "weights")
    except TypeError as error:
        operation.refuse(error)
    return _apply(operation, weights if weights.ndim else weights.to(x.device).expand(x.shape[:1]), x)


# Migrations


@dataclass(frozen=True)
class _Trip:
    """Rows move to their ranks, or back. Each is the other's adjoint."""

    team: Team
    back: bool = False
    origin: Origin | None = None

    def __call__(self, ranks: torch.Tensor, *xs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not _needs_rules([ranks, *xs]):
            return tuple(self.run(ranks, *xs))
        if any(_operators.is_traced(x) and x.shape[:1] != ranks.shape for x in xs):  # its gradient could not be traced
            return tuple(self.run(ranks, *(x.detach() for x in xs)))
        return tuple(_Migrate.apply(self, ranks, *xs))

    def run(self, ranks: torch.Tensor, *xs: torch.Tensor) -> Sequence[torch.Tensor]:
        return _operators.migrate(self.team, self.back, self.origin, ranks, *xs)


class _Migrate(torch.autograd.Function):
    @staticmethod
    def forward(trip: _Trip, ranks: torch.Tensor, *xs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(trip.run(ranks, *xs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.trip, ranks, *xs = inputs
        ctx.call = _operators.latest_call(ctx.trip.team, ranks if not output else output[0])
        ctx.floats = [x.is_floating_point() or x.is_complex() for x in xs]
        followed = ctx.floats if _may_have_tangents() else ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*(y for y, is_followed in zip(output, followed, strict=True) if not is_followed))
        ranks = ranks.clone()  # it may view an array that autograd does not watch
        ctx.save_for_backward(ranks)
        ctx.save_for_forward(ranks)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *_carry(ctx, gradients, ctx.needs_input_grad[2:], forward=False)

    @staticmethod
    def jvp(ctx: Any, _: None, __: object, *tangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _carry(ctx, tangents, ctx.floats, forward=True)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], trip: _Trip, ranks: torch.Tensor, *xs: torch.Tensor) -> tuple[Any, Any]:
        pairs = list(zip(xs, axes[2:], strict=True))
        if axes[1] is not None or any(axis is not None and x.ndim < 2 for x, axis in pairs):
            problem = "under vmap all samples must share ranks, and have a row for each: their results are stacked"
            _tensors.refuse_migration(trip.team, ValueError(problem))
        results = trip(ranks, *(x if axis is None else x.movedim(axis, 1) for x, axis in pairs))
        return results, tuple(None if axis is None else 1 for _, axis in pairs)


def _carry(ctx: Any, values: Sequence[Any], wanted: Sequence[bool], *, forward: bool) -> tuple[Any, ...]:
    """Moves the wanted derivatives in one trip, and gives None for the others."""
    chosen = [i for i, is_wanted in enumerate(wanted) if is_wanted]
    origin = Origin(ctx.call, forward, sum(1 << i for i in chosen) % (2**63 - 1))  # an operator takes 64 bits
    trip = replace(ctx.trip, back=ctx.trip.back == forward, origin=origin)
    moved = dict(zip(chosen, trip(*ctx.saved_tensors, *(values[i] for i in chosen)), strict=True))
    return tuple(moved.get(i) for i in range(len(values)))


def _migrate(team: Team, ranks: Any, *xs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    try:
        if not isinstance(ranks, torch.Tensor):
            array = ranks if hasattr(ranks, "__cuda_array_interface__") else np.array(ranks)
            ranks = _tensors.as_tensor(array, Tensors.dtype(array.dtype))
    except (TypeError, ValueError, RuntimeError) as error:
        _tensors.refuse_migration(team, TypeError(f"ranks must be a tensor, array or sequence of integers: {error}"))
    return _Trip(team)(ranks, *xs)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "forward": lambda plan, x: _apply(_adjoints.Transform(plan, inverse=False), x),
    "backward": lambda plan, x: _apply(_adjoints.Transform(plan, inverse=True), x),
    "transpose": lambda transpose, x: _apply(_adjoints.Move(transpose), x),
    "pad": lambda halo, x: _apply(_adjoints.Pad(halo), x),
    "alltoall": lambda team, x: _apply(_adjoints.Alltoall(team), x),
    "allreduce": lambda team, x, op: _apply(_adjoints.Allreduce(team, op), x),
    "deposit": _deposit,
    "interpolate": lambda halo, field, x, order: _apply(_clouds(_adjoints.Interpolate, halo, order), field, x),
    "migrate": _migrate,
}
