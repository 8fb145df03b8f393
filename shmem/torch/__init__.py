"""Differentiable collectives for PyTorch, symmetric tensors, and `torch.distributed` on a team.

Each differentiable function takes this rank's block as a tensor, and returns a new tensor on the same device. On a GPU
the work is queued on PyTorch's current stream. `torch.compile` takes them without a break in its graph.

Each of them is collective, and so is its gradient: all ranks must backpropagate through the same calls, those that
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

from collections.abc import Sequence
from typing import Any

import torch

from shmem import Halo, Team, Transpose
from shmem._adjoints import expect
from shmem.fft import Plan
from shmem.torch import _process_group, _symmetric
from shmem.torch._autograd import call

__all__ = [
    "allreduce",
    "alltoall",
    "backward",
    "deposit",
    "empty",
    "forward",
    "init_process_group",
    "interpolate",
    "migrate",
    "pad",
    "peer",
    "transpose",
]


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
    return call("forward", expect(plan, Plan), x)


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
    return call("backward", expect(plan, Plan), x)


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
    return call("transpose", expect(transpose, Transpose), x)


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
    return call("alltoall", expect(team, Team), x)


def allreduce(team: Team, x: torch.Tensor, op: str = "sum") -> torch.Tensor:
    """Sum all ranks' tensors, element by element. Collective and differentiable.

    Parameters
    ----------
    team : shmem.Team
    x : torch.Tensor
        Of the same size and dtype on every rank. `forward` lists the errors.
    op : str, default "sum"
        As for `Team.allreduce`. The others have no derivative, so pass them `x.detach()`.

    Returns
    -------
    torch.Tensor
        With the same bits on every rank. A loss that every rank computes from it counts `team.size` times.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> shmem.torch.allreduce(world, torch.tensor(1.0)).item() == world.size
    True
    """
    return call("allreduce", expect(team, Team), x, op=op)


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
    return call("pad", expect(halo, Halo), x)


def deposit(halo: Halo, x: torch.Tensor, weights: torch.Tensor | complex = 1, order: int = 2) -> torch.Tensor:
    """Spread the particles of all ranks over the mesh. Collective, and differentiable in `x` and `weights`.

    Parameters
    ----------
    halo : shmem.Halo
        It must stay open until the gradients have been computed.
    x : torch.Tensor
        This rank's positions, of shape `(n, ndim)`, as for `Halo.deposit`, which also lists the errors.
    weights : scalar or torch.Tensor, default 1
        A tensor has the halo's dtype. It has no axes, or the shape `(n, *batch)` and the device of `x`.
    order : int, default 2
        1 is the nearest point, 2 cloud-in-cell, 3 the triangular cloud and 4 the cubic B-spline.

    Returns
    -------
    torch.Tensor
        This rank's block of `halo.layout`, without ghosts, after the axes of the batch.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> layout = shmem.Layout(world, (4,), (0,))
    >>> x = torch.full((int(world.rank == 0), 1), 2.25)
    >>> with shmem.Halo(layout, 1, "float32") as halo:
    ...     density = shmem.torch.deposit(halo, *shmem.torch.migrate(world, layout.locate(x), x))
    >>> layout.gather(density).tolist()
    [0.0, 0.0, 0.75, 0.25]
    """
    return call("deposit", expect(halo, Halo), x, weights=weights, order=order)


def interpolate(halo: Halo, field: torch.Tensor, x: torch.Tensor, order: int = 2) -> torch.Tensor:
    """Read a field at the particles. Collective, differentiable in `field` and `x`, and the adjoint of `deposit`.

    Parameters
    ----------
    halo, x, order
        As for `deposit`.
    field : torch.Tensor
        This rank's block of `halo.layout`, without ghosts, with any leading axes. It is zero beyond a non-periodic end.

    Returns
    -------
    torch.Tensor
        Of shape `(n, *batch)`, for the leading axes of `field`.
    """
    return call("interpolate", expect(halo, Halo), field, x, order=order)


def migrate(team: Team, ranks: Any, *xs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Send row i of each tensor to `ranks[i]`. Collective and differentiable: gradients travel back.

    Parameters
    ----------
    team : shmem.Team
    ranks : torch.Tensor, array or sequence of int
        One for each row, such as `Layout.locate` returns.
    *xs : torch.Tensor
        Each with `len(ranks)` rows, as for `Team.migrate`, which also lists the errors. They may have any dtypes. The
        same ones must require a gradient on every rank.

    Returns
    -------
    tuple of torch.Tensor
        For each of `xs` the rows that arrived, by source rank, and then in their old order.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> x = torch.ones(world.size, requires_grad=True)
    >>> (arrived,) = shmem.torch.migrate(world, torch.arange(world.size), x)
    >>> (world.rank * arrived).sum().backward()
    >>> x.grad.tolist() == list(range(world.size))
    True
    """
    if torch.compiler.is_dynamo_compiling():
        ranks = torch.as_tensor(list(ranks) if isinstance(ranks, range) else ranks)
    return tuple(call("migrate", expect(team, Team), ranks, *xs))


def empty(team: Team, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a symmetric tensor: one on every rank, which the other ranks can address. Collective.

    It and its views serve in all calls of the team. Its memory is reused once no rank views it any more, so
    `team.free` is optional.

    Parameters
    ----------
    team : shmem.Team
    shape : int or sequence of int
        The same on every rank, as for `Team.empty`, which also lists the errors.
    dtype : torch.dtype
        Any that is not quantized.

    Returns
    -------
    torch.Tensor
        Uninitialised, on the team's device.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> x = shmem.torch.empty(world, (4, 3), torch.bfloat16)
    >>> x.dtype, world.is_symmetric(x[1:])
    (torch.bfloat16, True)
    """
    return _symmetric.empty(expect(team, Team), shape, dtype)


def peer(team: Team, x: torch.Tensor, rank: int) -> torch.Tensor | None:
    """View another rank's part of a symmetric tensor, for loads and stores. Not collective, and not differentiable.

    Nothing orders your accesses with the owner's: use `team.barrier` or signals.

    Parameters
    ----------
    team : shmem.Team
    x : torch.Tensor
        This rank's view of the elements, as for `Team.peer`, which also lists the errors.
    rank : int

    Returns
    -------
    torch.Tensor or None
        The same view on that rank, which keeps the allocation alive. None where loads and stores cannot reach it.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> x = shmem.torch.empty(world, 4, torch.bfloat16).fill_(7)
    >>> shmem.torch.peer(world, x[:2], world.rank).tolist()
    [7.0, 7.0]
    """
    return _symmetric.peer(expect(team, Team), x, rank)


def init_process_group(team: Team, **options: Any) -> None:
    """Start `torch.distributed` on the team's ranks, so that DDP works in a job from mpirun or srun. Collective.

    The team becomes PyTorch's default group, with the same ranks, and its GPU becomes PyTorch's current one. The ranks
    meet at a free port of the team's rank 0, so teams that share no rank may each call this at the same time.

    Parameters
    ----------
    team : shmem.Team
    **options
        Go to `torch.distributed.init_process_group`, other than `init_method`, `store`, `rank` and `world_size`. By
        default `backend` is `"nccl"`, which on ROCm means RCCL, if each rank has a GPU that no other rank of the team
        uses, and otherwise `"gloo"`.

    Raises
    ------
    Exception
        On a rank where a step fails, that step's error: a `ValueError` if `torch.distributed` is running, say.
    MismatchError
        On the other ranks then, and on all if they ask for different backends. The call may be made again.

    Examples
    --------
    >>> import torch, shmem.torch
    >>> shmem.torch.init_process_group(world)
    >>> torch.distributed.get_rank() == world.rank
    True
    >>> torch.distributed.destroy_process_group()
    """
    _process_group.start(expect(team, Team), options)
