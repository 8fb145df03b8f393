"""The calls of shmem, as XLA makes them on its own buffers and stream."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import mlir

from shmem import Array, Team, system
from shmem._adjoints import Operation
from shmem.jax._order import ORDER, runs_in_caller


class _Writable:
    """One of XLA's buffers, under a name that shmem does not know as that of an immutable array."""

    def __init__(self, buffer: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = buffer.__dlpack__, buffer.__dlpack_device__


def _view(team: Team, buffer: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """CuPy's array, since native code repeats only calls on those. But CuPy lacks some dtypes."""
    if dtype.isbuiltin != 1:
        return _Writable(buffer)
    if 0 in shape:  # it may have no address
        return team.device.xp.empty(shape, dtype)
    return system.external_array(team, buffer.__cuda_array_interface__["data"][0], shape, dtype)


@dataclass(frozen=True)
class _Callback:
    """One call of a computation."""

    operation: Operation
    tag: int
    """0 for a call that is no derivative."""
    arrays: Sequence[tuple[int, tuple[int, ...], np.dtype[Any]]]
    """For each array of the operation: its place among the buffers, its shape and its dtype."""

    def on_cpu(self, context: Any, *buffers: Any) -> None:
        self._call(None, [np.asarray(buffers[place]) for place, _, _ in self.arrays])

    def on_gpu(self, context: Any, *buffers: Any) -> None:
        team, index = self.operation.team, buffers[-1].__dlpack_device__()[1]
        if team.device.backend == "host" or index != team.device.index:
            own = "the host" if team.device.backend == "host" else f"GPU {team.device.index}"
            remedy = 'Call jax.config.update("jax_default_device", shmem.jax.device(team)) before making arrays'
            self.operation.refuse(ValueError(f"JAX computes on GPU {index}, but this rank uses {own}. {remedy}"))
        if runs_in_caller("gpu") and not getattr(inspect.currentframe(), "f_back", None):
            remedy = "Set PJRT_GPU_ENABLE_ASYNC_DISPATCH=1, so that shmem keeps the order of its calls there"
            self.operation.refuse(ValueError(f"JAX queues its computations from a thread of its own. {remedy}"))
        arrays = [_view(team, buffers[place], shape, dtype) for place, shape, dtype in self.arrays]
        self._call(system.external_stream(team, context.stream), arrays)

    def _call(self, stream: Any, arrays: Sequence[Array]) -> None:
        if not self.tag:
            return self.operation.collective(stream, *arrays)
        with system.derivative_of(self.operation.team, self.tag):
            self.operation.collective(stream, *arrays)


def _lower(ctx: Any, *operands: Any, operation: Operation, tag: int, forms: Sequence[Any], changed: int) -> Any:
    """What `jax.experimental.buffer_callback` emits, and the token, which that cannot take.

    The first `changed` operands become the last results. Operands and results each begin with a token.
    """
    if (devices := getattr(ctx.module_context.axis_context, "num_devices", None)) != 1:
        raise ValueError(f"a rank of shmem has one device, but JAX shards this function over {devices or 'several'}")
    inputs, outputs = ([core.abstract_token, *avals] for avals in (ctx.avals_in, ctx.avals_out))
    buffers = list(enumerate(inputs + outputs))
    arrays = [
        (i, aval.shape, aval.dtype) for i, aval in buffers[len(inputs) + 1 :] + buffers[1 + changed : len(inputs)]
    ]
    callback, place = _Callback(operation, tag, arrays), "cpu" if ctx.module_context.platforms[0] == "cpu" else "gpu"
    ctx.module_context.add_host_callback(callback.on_cpu if place == "cpu" else callback.on_gpu)
    rule = jax.ffi.ffi_lowering(
        f"xla_buffer_python_{place}_callback",
        has_side_effect=True,
        operand_output_aliases={1 + i: len(outputs) - changed + i for i in range(changed)},
    )
    index = np.uint64(len(ctx.module_context.host_callbacks) - 1)
    with_token = ctx.replace(avals_in=inputs, avals_out=outputs)
    token, *results = rule(with_token, ctx.tokens_in.get(ORDER), *operands, index=index)
    ctx.set_tokens_out(mlir.TokenSet({ORDER: token}))
    return results


call_p = core.Primitive("shmem_call")
call_p.multiple_results = True
call_p.def_effectful_abstract_eval(lambda *_, forms, **__: (forms, {ORDER}))
mlir.register_lowering(call_p, _lower)
