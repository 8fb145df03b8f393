"""How inductor lowers the operators. The first trace imports this, since inductor takes seconds to load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V


@functools.cache
def register(operators: Iterable[Any]) -> None:
    for operator in operators:
        lowering.lowerings[operator] = functools.partial(_lower_in_order, operator)
    view = torch.ops.aten.view.dtype
    lowering.lowerings[view] = functools.partial(_lower_view, lowering.lowerings[view])


def _lower_in_order(operator: Any, *arguments: Any, **options: Any) -> Any:
    """Makes the call depend on the effect before it, and skip the dispatcher, which costs as much as a small call.

    Inductor means to order effects, but up to 2.13 it files the dependency under a name that its scheduler never reads.
    """
    # Inductor overlooks the tag `cudagraph_unsafe` on an operator that has an effect.
    V.graph.disable_cudagraphs_reason = "calls of shmem, which the host must make"
    first = len(V.graph.operations)
    result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*arguments, **options)
    for step in V.graph.operations[first:]:
        if getattr(step, "op_overload", None) is operator:
            step.python_kernel_name = f"torch.ops.{operator}.shmem_kernel"
        for previous in V.graph.effectful_ops.values():
            V.graph.additional_buffer_deps[step.get_operation_name()].add(previous.get_name())
    return result


def _lower_view(usual: Callable[..., Any], x: Any, dtype: torch.dtype) -> Any:
    """Inductor adds complex tensors as views of real ones, and fails on empty ones: a rank's block of a spectrum."""
    shape, itemsize = x.get_size(), x.get_dtype().itemsize
    if itemsize == dtype.itemsize or 0 not in shape:
        return usual(x, dtype)
    return lowering.empty([*shape[:-1], shape[-1] * itemsize // dtype.itemsize], dtype=dtype, device=x.get_device())
