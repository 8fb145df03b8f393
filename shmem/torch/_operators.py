"""The custom operators that stand for shmem's calls in a compiled graph.

A graph holds only tensors and constants, so it knows a plan and an operation by their names. The operators have an
ordered effect: the compiler may not drop, merge, repeat or swap them, whatever the shapes on its rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import proxy_tensor

from shmem import ClosedError, Team, system
from shmem._adjoints import Deposit, Form, Interpolate, Move, Operation, Pad, Transform
from shmem.torch import _tensors
from shmem.torch._tensors import Tensors

# Names

_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_subjects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_operations: dict[str, Callable[[Any], Operation]] = {}
"""By name, what makes the operation of a subject."""


def name_of(subject: Any) -> str:
    """No other process has this name, so a cache on disk holds no graph of another rank or run under it."""
    if subject not in _names:
        _names[subject] = f"{type(subject).__name__} {uuid.uuid4().hex}"
        _subjects[_names[subject]] = subject
    return _names[subject]


@torch.compiler.assume_constant_result
def name_at(address: int) -> str:
    """`name_of` for Dynamo, which passes only constants, and guards the `id` of the object that its caller holds."""
    return name_of(ctypes.cast(address, ctypes.py_object).value)


def named(name: str) -> Any:
    try:
        return _subjects[name]
    except KeyError:
        raise ClosedError(f"the {name.split()[0]} of this compiled function has been dropped") from None


def _name_operation(operation: Operation) -> str:
    options = {field.name: getattr(operation, field.name) for field in dataclasses.fields(operation)[1:]}
    name = f"{type(operation).__name__} {options}"
    _operations[name] = functools.partial(type(operation), **options)
    return name


# Calls, which are made at once on real tensors, and recorded on those of a trace


class Origin(NamedTuple):
    """The call to which a derivative belongs."""

    call: int | torch.Tensor
    """From `latest_call`. In a graph it is a tensor, since it differs from run to run."""
    forward: bool = False
    part: int = 0
    """For a call of several tensors, a bit for each that is differentiated."""


def is_traced(x: object) -> bool:
    """By the compiler, whose tensors are fake, or by `make_fx`, which would see only the allocation of the result."""
    if type(x) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(x):
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and proxy_tensor.get_proxy_mode() is not None


def latest_call(team: Team, result: torch.Tensor) -> int | torch.Tensor:
    return _record("latest_call", name_of(team)) if is_traced(result) else system.latest_call(team)


def run(operation: Operation, origin: Origin | None, *arrays: torch.Tensor) -> torch.Tensor:
    if any(map(is_traced, arrays)):
        names = name_of(operation.subject), _name_operation(operation)
        return _record("run", *names, list(arrays), *_arguments(origin))
    with _marked(operation.team, origin):
        return _tensors.run(operation, *map(_unwrapped, arrays))


def _unwrapped(x: Any) -> Any:
    """A tensor that has outlived a transform of `torch.func` has no address of its own."""
    return torch._C._functorch.unwrap_if_dead(x) if isinstance(x, torch.Tensor) else x


def migrate(team: Team, back: bool, origin: Origin | None, ranks: torch.Tensor, *xs: torch.Tensor) -> Sequence[Any]:
    if any(map(is_traced, (ranks, *xs))):
        return list(_record("migrate", name_of(team), back, ranks, list(xs), *_arguments(origin)))
    with _marked(team, origin):
        return _tensors.migrate(team, back, _unwrapped(ranks), [_unwrapped(x) for x in xs])


def _record(operator: str, *arguments: Any) -> Any:
    """Adds a call to the trace. Within a checkpoint its results are saved, since an effect cannot be recomputed."""
    mode = proxy_tensor.get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    before = len(nodes)
    result = getattr(torch.ops.shmem, operator).default(*arguments)
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        node.meta.pop("recompute", None)
    return result


def _arguments(origin: Origin | None) -> tuple[Any, ...]:
    return () if origin is None else (torch.as_tensor(origin.call), origin.forward, origin.part)


def _marked(team: Team, origin: Origin | None) -> contextlib.AbstractContextManager[None]:
    if origin is None:
        return contextlib.nullcontext()
    return system.derivative_of(team, origin.part << 64 | int(origin.call), forward=origin.forward)


# What a graph runs


def _run(subject: str, name: str, arrays: list[torch.Tensor], call: Any = None, *details: Any) -> torch.Tensor:
    operation = _operations[name](named(subject))
    if call is None:
        return _tensors.run(operation, *arrays)
    with _marked(operation.team, Origin(call, *details)):
        return _tensors.run(operation, *arrays)


def _migrate(team: str, back: bool, ranks: torch.Tensor, xs: list[Any], call: Any = None, *details: Any) -> list[Any]:
    with _marked(named(team), None if call is None else Origin(call, *details)):
        return _tensors.migrate(named(team), back, ranks, xs)


def _latest_call(team: str) -> torch.Tensor:
    return torch.full((), system.latest_call(named(team)), dtype=torch.int64, device="cpu")


# What the compiler is told of the results


def _fake_run(subject: str, name: str, arrays: list[torch.Tensor], *origin: Any) -> torch.Tensor:
    _prepare_inductor()
    operation, framework = _operations[name](named(subject)), Tensors(arrays[0].device)
    try:
        return framework.empty(*operation.result(framework, *arrays))
    except (TypeError, ValueError):
        return framework.empty(*_intended_result(operation, *arrays))


def _intended_result(operation: Operation, x: torch.Tensor, *positions: torch.Tensor) -> Form:
    """For a bad argument. The trace goes on, so that the graph raises in that call and the other ranks hear of it."""
    subject = operation.subject
    if isinstance(operation, Transform):
        end = (subject.input, subject.input_dtype) if operation.inverse else (subject.output, subject.output_dtype)
        return (*x.shape[: -len(end[0].shape)], *end[0].shape), Tensors.dtype(end[1])
    if isinstance(operation, Move | Pad):
        block = subject.target.shape if isinstance(operation, Move) else subject.shape
        return (*x.shape[: -len(block)], *block), Tensors.dtype(subject.dtype)
    if isinstance(operation, Deposit):
        return (*x.shape[1:], *subject.layout.shape), Tensors.dtype(subject.dtype)
    if isinstance(operation, Interpolate):
        return (*positions[0].shape[:1], *x.shape[: -len(subject.shape)]), Tensors.dtype(subject.dtype)
    return x.shape, x.dtype


def _fake_migrate(team: str, back: bool, ranks: torch.Tensor, xs: list[torch.Tensor], *origin: Any) -> list[Any]:
    _prepare_inductor()
    rows = ranks.numel() if back or not xs else torch.library.get_ctx().new_dynamic_size()
    return [x.new_empty((rows, *x.shape[1:])) for x in xs]


def _fake_latest_call(team: str) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def _prepare_inductor() -> None:
    from shmem.torch import _inductor

    _inductor.register(_OPERATORS)


_library = torch.library.Library("shmem", "DEF")


def _define(name: str, signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Without the first tag, a trace would make the call for real where the tensors are constants.
    tags = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout
    _library.define(name + signature, tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # `_autograd` is traced around the operators
    torch.library.register_fake(f"shmem::{name}", fake, lib=_library)
    torch.library._register_effectful_op(f"shmem::{name}", torch.library.EffectType.ORDERED, lib=_library)
    operator = getattr(torch.ops.shmem, name).default
    operator.shmem_kernel = real  # for `_inductor`
    return operator


_ORIGIN = "Tensor? call=None, bool forward=False, int part=0"
_OPERATORS = (
    _define("run", f"(str subject, str operation, Tensor[] arrays, {_ORIGIN}) -> Tensor", _run, _fake_run),
    _define(
        "migrate", f"(str team, bool back, Tensor ranks, Tensor[] xs, {_ORIGIN}) -> Tensor[]", _migrate, _fake_migrate
    ),
    _define("latest_call", "(str team) -> Tensor", _latest_call, _fake_latest_call),
)
