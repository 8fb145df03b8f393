"""What a fused function gets for its arguments, and how its changes to them reach the caller."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shmem.fft._fused.refusals import refusal
from shmem.fft._fused.stand_in import StandIn
from shmem.fft._fused.trace import WEAK, Trace

_CONTAINERS = (tuple, list, dict)


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _fill(container: Any, keys: Iterable[object], items: list[Any]) -> Any:
    if isinstance(container, dict):
        pairs = list(zip(keys, items, strict=True))
        container.clear()
        container.update(dict(pairs))
    else:
        container[:] = items
    return container


def _with_items(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(items)
    return _fill(copy.copy(container), container, items)


def rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The value with each of its items converted, through tuples, lists and dicts."""
    if not isinstance(value, _CONTAINERS):
        return convert(value)
    items = [rebuilt(item, convert) for item in _items(value)]
    return value if _are_same(items, _items(value)) else _with_items(value, items)


def _has_stand_in(value: object) -> bool:
    return any(type(item) is StandIn for item in getattr(value, "__dict__", {}).values())


class Arguments:
    """Arrays become stand-ins. A list or dict becomes a copy, whose changes are written back."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._taken: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        """Both go by the `id`: of a container of the caller's, and of what stands for an array or a container."""
        self._copies: list[tuple[Any, list[object], list[Any]]] = []
        """With the keys and the items that they had at first."""
        self._changed: list[Any] = []
        self._objects: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """The attributes of all else, and what they were at first."""

    def take(self, value: Any, name: object) -> Any:
        kind = type(value)
        if kind in WEAK or issubclass(kind, np.generic):
            return value
        if kind is StandIn:
            return self._trace.operand(value)
        if hasattr(kind, "__dlpack__"):
            taken: Any = self._trace.array(value, f"argument {name}")
        elif not issubclass(kind, _CONTAINERS):
            self.watch(value)
            return value
        elif (taken := self._taken.get(id(value))) is None:
            items = [self.take(item, name) for item in _items(value)]
            is_kept = issubclass(kind, tuple) and _are_same(items, _items(value))
            taken = self._taken[id(value)] = value if is_kept else _with_items(value, items)
            if not issubclass(kind, tuple):
                self._copies.append((taken, list(taken), items))
        self._originals[id(taken)] = value
        return taken

    def watch(self, value: object) -> None:
        if type(attributes := getattr(value, "__dict__", None)) is dict:
            self._objects.append((attributes, attributes.copy()))

    def deliver(self, returned: object) -> None:
        """Makes results of the stand-ins that the function has returned, or has put into its lists and dicts."""

        def note(item: Any) -> Any:
            if type(item) is StandIn:
                self._trace.deliver(item)
            elif _has_stand_in(item):
                raise refusal(f"return arrays in a {type(item).__name__}. Use a tuple, a list or a dict")
            return item

        rebuilt(returned, note)
        for taken, keys, items in self._copies:
            if not (_are_same(_items(taken), items) and _are_same(list(taken), keys)):
                self._changed.append(taken)
                rebuilt([item for item in _items(taken) if id(item) not in self._originals], note)

    def check_attributes(self) -> None:
        """No stand-in may be left as an attribute. The old values are put back."""
        for attributes, before in self._objects:
            if names := [name for name, value in attributes.items() if type(value) is StandIn]:
                _fill(attributes, before, list(before.values()))
                raise refusal(f"set the attribute {names[0]}. Pass the array, and assign with [...] =, or return it")

    def conclude(self, returned: object, arrays: dict[int, Any]) -> Any:
        """`arrays` has the results by the numbers of their stand-ins."""

        def real(item: Any) -> Any:
            return arrays[item.number] if type(item) is StandIn else item

        for taken in self._changed:
            items = [self._originals[id(x)] if id(x) in self._originals else rebuilt(x, real) for x in _items(taken)]
            _fill(self._originals[id(taken)], taken, items)
        return rebuilt(returned, real)
