"""What keeps the calls in the program's order: within a computation, between computations, and with plain calls.

XLA would reorder independent calls, or run them at once, and differently on ranks whose shapes differ.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import jax
from jax._src import core, dispatch, effects, util
from jax._src.interpreters import mlir, pxla

from shmem import system


class _Order(effects.Effect):
    """Makes JAX keep every call, and pass a token from each to the next."""

    def __str__(self) -> str:
        return "shmem"


ORDER = _Order()
for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(_Order)


# On the CPU, a jitted function may return before XLA's threads have made its calls. JAX passes the token on to the next
# computation, and a plain call waits for it.


class _Thread(threading.local):
    awaited: object = None


_thread = _Thread()


def _await_computations() -> None:
    tokens = dispatch.runtime_tokens.current_tokens
    token = tokens.get(ORDER)
    if token is not None and token is not _thread.awaited:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError:
            del tokens[ORDER]  # the results have the error, and the token would pass it to every later computation
        _thread.awaited = token


system.before_every_call(_await_computations)


# On a GPU, the caller's own thread queues a computation, and so has made all its calls when the function returns. The
# token then need not leave the computation. If it did, JAX would dispatch from Python and wait for the computation
# before, which takes several times as long as a transform of 256³ points. JAX has no public way to keep a token inside.

_GPU_HAS_A_THREAD = os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH") == "1"


def runs_in_caller(platform: str) -> bool:
    return platform != "cpu" and not _GPU_HAS_A_THREAD


_in_order_p = core.Primitive("shmem_in_order")
_in_order_p.multiple_results = True


def _lower_in_order(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    tokens = mlir.TokenSet({**dict(ctx.tokens_in.items()), ORDER: mlir.create_token()})
    inner = ctx.replace(tokens_in=tokens, tokens_out=None)
    results = mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out.subset(list(ctx.tokens_in.effects())))
    return results


mlir.register_lowering(_in_order_p, _lower_in_order)


@util.weakref_lru_cache
def _with_own_token(jaxpr: Any) -> Any:
    """The same computation as one equation that has no `ORDER`. It holds a copy, so that the cache's key can die."""
    inputs, outputs = ([core.Var(aval) for aval in avals] for avals in (jaxpr.in_avals, jaxpr.out_avals))
    others = set(jaxpr.effects) - {ORDER}
    equation = core.new_jaxpr_eqn(inputs, outputs, _in_order_p, {"jaxpr": jaxpr.replace()}, others)
    return core.ClosedJaxpr(core.Jaxpr([], inputs, outputs, [equation], others, jaxpr.jaxpr.debug_info), ())


def _lower_computation(jaxpr: Any, name: str, backend: Any, *arguments: Any, **options: Any) -> Any:
    """Stands in for JAX's function, and leaves computations without shmem's calls to it as they are."""
    if ORDER in jaxpr.effects and runs_in_caller(backend.platform):
        jaxpr = _with_own_token(jaxpr)
    return _lower_as_usual(jaxpr, name, backend, *arguments, **options)


_lower_as_usual, pxla._cached_lowering_to_hlo = pxla._cached_lowering_to_hlo, _lower_computation
