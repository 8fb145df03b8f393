"""What keeps the calls in the program's order: within a computation, between computations, and with plain calls.

XLA would reorder independent calls, or run them at once, and differently on ranks whose shapes differ. An ordered
effect prevents that, but is not enough. JAX has no public way to the rest, so four of its functions are wrapped here.
They treat computations without shmem's calls as before.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core, dispatch, effects, util
from jax._src.interpreters import mlir, partial_eval, pxla
from jax._src.lax.control_flow import loops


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


def _wrapping(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in the place of JAX's own, which becomes its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        usual = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(usual)(lambda *arguments, **options: wrapper(usual, *arguments, **options))
        )

    return replace


def _jaxpr(inputs: list[Any], outputs: list[Any], equations: list[Any], debug_info: Any) -> Any:
    kinds = set().union(*(equation.effects for equation in equations))
    return core.ClosedJaxpr(core.Jaxpr([], inputs, outputs, equations, kinds, debug_info), ())


# A jitted function has made all its calls when it returns, so nothing that follows it can overtake them.
#
# On a GPU that holds by itself, since the caller's own thread queues a computation. The token then need not leave the
# computation. If it did, JAX would dispatch from Python and wait for the computation before, which takes several times
# as long as a transform of 256³ points. On the CPU, XLA's threads may make the calls, and the caller awaits the token.

_GPU_HAS_A_THREAD = os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH") == "1"


def runs_in_caller(platform: str) -> bool:
    return platform != "cpu" and not _GPU_HAS_A_THREAD


@_wrapping(dispatch.RuntimeTokenSet, "set_token_result")
def _await_token(usual: Callable[..., None], tokens: Any, effect: Any, token: Any) -> None:
    usual(tokens, effect, token)
    if effect is ORDER:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError:
            del tokens.current_tokens[ORDER]  # or it would fail every later computation
            raise


@_wrapping(pxla, "_cached_lowering_to_hlo")
def _lower_computation(
    usual: Callable[..., Any], jaxpr: Any, name: str, backend: Any, *rest: Any, **options: Any
) -> Any:
    if ORDER in jaxpr.effects and runs_in_caller(backend.platform):
        jaxpr = _with_own_token(jaxpr)
    return usual(jaxpr, name, backend, *rest, **options)


@util.weakref_lru_cache
def _with_own_token(jaxpr: Any) -> Any:
    """The same computation as one equation that has no `ORDER`. It holds a copy, so that the cache's key can die."""
    inputs, outputs = ([core.Var(aval) for aval in avals] for avals in (jaxpr.in_avals, jaxpr.out_avals))
    others = set(jaxpr.effects) - {ORDER}
    equation = core.new_jaxpr_eqn(inputs, outputs, _own_token_p, {"jaxpr": jaxpr.replace()}, others)
    return _jaxpr(inputs, outputs, [equation], jaxpr.jaxpr.debug_info)


def _lower_with_own_token(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    tokens = mlir.TokenSet({**dict(ctx.tokens_in.items()), ORDER: mlir.create_token()})
    inner = ctx.replace(tokens_in=tokens, tokens_out=None)
    results = mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out.subset(list(ctx.tokens_in.effects())))
    return results


_own_token_p = core.Primitive("shmem_own_token")
_own_token_p.multiple_results = True
mlir.register_lowering(_own_token_p, _lower_with_own_token)


# To differentiate a `scan`, JAX moves what is the same in every turn ahead of the loop, whatever its effects. A call's
# argument may be the same on some ranks only, so nothing may be moved out of a loop that has calls.


@_wrapping(loops, "_scan_known_hoisting")
def _hoist_for_gradient(usual: Callable[..., Any], jaxpr: Any, constants: Any, residuals: int, *rest: Any) -> Any:
    if ORDER in jaxpr.effects:
        return jaxpr, constants, [False] * residuals, []
    return usual(jaxpr, constants, residuals, *rest)


@_wrapping(partial_eval, "partial_eval_jaxpr_nounits")
def _hoist_for_checkpoint(
    usual: Callable[..., Any], jaxpr: Any, unknowns: Sequence[bool], *rest: Any, **options: Any
) -> Any:
    """Of the many callers, one uses this function to hoist. What it moves ahead then only passes the constants on."""
    if ORDER not in jaxpr.effects or sys._getframe(2).f_code.co_name != "_scan_partial_eval_custom":
        return usual(jaxpr, unknowns, *rest, **options)
    known = [not unknown for unknown in unknowns]
    constants = [core.Var(aval) for aval, is_known in zip(jaxpr.in_avals, known, strict=True) if is_known]
    ahead = _jaxpr(constants, constants, [], jaxpr.jaxpr.debug_info.with_unknown_names())
    loop = partial_eval.move_binders_to_front(jaxpr, known)
    return ahead, loop, [True] * len(jaxpr.out_avals), [constant.aval for constant in constants]
