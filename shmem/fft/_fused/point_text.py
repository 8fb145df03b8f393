"""A turn's work for one point as C++ statements, with the functions of numbers.h and complex.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from shmem.fft._fused.graph import Graph
from shmem.fft._fused.operations import C_TYPES
from shmem.fft._fused.turns import Turn
from shmem.fft._planning.views import View

_MOST_FETCHED = 32  # for one point. More are loaded as they are needed
_MOST_FIXED = 12  # for one line, likewise
_TABLE_SHARE = 16  # an array with a smaller share of the points stays in the cache


def c_type(dtype: np.dtype[Any]) -> str:
    return C_TYPES[dtype.str[1:]]


def literal(value: object, dtype: np.dtype[Any]) -> str:
    """By its bits, which spell NaN and the infinities too."""
    number = np.array(value, dtype)
    if dtype.kind == "c":
        return f"np::pair_({literal(number.real, number.real.dtype)}, {literal(number.imag, number.real.dtype)})"
    unsigned = np.dtype(f"u{dtype.itemsize}")
    return f"np::reinterpret<{c_type(dtype)}>(({c_type(unsigned)}){int(number.view(unsigned)):#x}ull)"


class Site(Protocol):
    """Where a phase finds what a point needs."""

    is_paired: bool
    """Two real points pass as one complex number."""

    def scalar(self, number: int, dtype: np.dtype[Any]) -> str: ...

    def element(self, view: View, half: int | None) -> str:
        """A pointer to the point, or to one of a pair. With no half, to a `Pair`."""

    def lies_in_pairs(self, view: View) -> bool: ...

    def streams(self, view: View) -> bool:
        """Whether each element is touched once."""


def fixed_along(turn: Turn, axis: int | None) -> list[int]:
    """The loads that are the same for all points of a line, such as the other axes' wavenumbers."""
    found = [node for node, view in turn.loads.items() if axis is not None and view.shape[axis] == 1]
    return found if len(found) <= _MOST_FIXED else []


def fetched_early(graph: Graph, turn: Turn, roots: Sequence[int], axis: int | None) -> list[int]:
    """The loads that a thread issues for several points before it works on any. With no `axis`, fields are loads too.

    Small tables stay in the cache, and can be loaded when they are needed if no store is in the way.
    """
    least, fixed = math.prod(turn.shape) // _TABLE_SHARE, fixed_along(turn, axis)

    def is_early(node: int) -> bool:
        if node not in turn.loads:
            return axis is None and node in turn.incoming
        return node not in fixed and (
            math.prod(turn.loads[node].shape) >= least or bool(turn.stores and axis is not None)
        )

    found = list(filter(is_early, graph.needed(roots, turn.is_given)))
    return found if len(found) <= _MOST_FETCHED else []


def _only_summed(graph: Graph, turn: Turn) -> set[int]:
    """The nodes that go nowhere but through sums and products into a transform, which tells no infinity from NaN."""
    order = graph.needed(turn.roots, turn.is_given)
    others = {node for _, node in turn.stores} | {sink.node for _, sink in turn.totals}
    for number in reversed(order):
        if number in others or graph.nodes[number].operation not in ("add", "subtract", "negative", "multiply"):
            others.update(graph.nodes[number].operands)
    return set(order) - others


class Point:
    """The statements so far. `field` reads an incoming one as a `Complex`, and `scale` is its factor or None."""

    def __init__(self, graph: Graph, turn: Turn, site: Site, field: Callable[[int], str], scale: str | None) -> None:
        self._graph, self._turn, self._site, self._field, self._scale = graph, turn, site, field, scale
        self._halves = range(1 + site.is_paired)
        self._known: set[int] = set()
        self._linear = _only_summed(graph, turn)
        self.lines: list[str] = []

    def fetch(self, nodes: Sequence[int], struct: str) -> tuple[list[str], list[str]]:
        """The members of that struct, and the statements that fill it. The point then takes them from there."""
        earlier, self.lines = self.lines, []
        values = [(c_type(self._graph.nodes[node].dtype), name) for node in nodes for name in self.names(node)]
        filling = [*self.lines, *(f"{struct}.{name} = {name};" for _, name in values)]
        self.lines = earlier + [f"[[maybe_unused]] const {kind} {name} = {struct}.{name};" for kind, name in values]
        return [f"{kind} {name};" for kind, name in values], filling

    def names(self, node: int) -> list[str]:
        """Its value at each point, which is computed now if that has not been done."""
        for number in self._graph.needed([node], lambda n: n in self._known or self._turn.is_given(n)):
            if number not in self._known:
                self._known.add(number)
                kind, values = c_type(self._graph.nodes[number].dtype), self._values(number)
                mark = "[[maybe_unused]] " * (self._graph.nodes[number].operation in ("constant", "cast"))
                self.lines += (f"{mark}const {kind} v{number}_{half} = {values[half]};" for half in self._halves)
        return [f"v{node}_{half}" for half in self._halves]

    def _values(self, number: int) -> list[str]:
        (operation, dtype, operands, attribute), site = self._graph.nodes[number], self._site
        if number in self._turn.loads:
            view = self._turn.loads[number]
            load = "load_once({})" if site.streams(view) else "*{}"
            if not site.lies_in_pairs(view):
                return [load.format(site.element(view, half)) for half in self._halves]
            self.lines.append(f"const Pair<{c_type(dtype)}> p{number} = {load.format(site.element(view, None))};")
            return [f"p{number}.at[{half}]" for half in self._halves]
        if number in self._turn.incoming:
            value = self._field(self._turn.incoming.index(number))
            self.lines.append(f"const Complex z{number} = {value}{f' * {self._scale}' if self._scale else ''};")
            return (
                [f"np::pair_(z{number}.re, z{number}.im)"] if dtype.kind == "c" else [f"z{number}.re", f"z{number}.im"]
            )
        if operation == "scalar":
            return [site.scalar(attribute, dtype)] * 2
        if operation == "constant":
            return [literal(np.frombuffer(attribute, dtype)[0], dtype)] * 2
        if operation == "multiply" and number in self._linear and (shorter := self._product(*operands)):
            return [shorter.format(half=half) for half in self._halves]
        function = f"np::cast<{c_type(dtype)}>" if operation == "cast" else f"np::{operation}_"
        return [f"{function}({', '.join(f'v{each}_{half}' for each in operands)})" for half in self._halves]

    def _product(self, *operands: int) -> str | None:
        """With a real factor or with i, it leaves out the terms with zero. They could only turn infinity into NaN."""
        for factor, other in operands, operands[::-1]:
            operation, dtype, inner, attribute = self._graph.nodes[factor]
            z = f"v{other}_{{half}}"
            if self._turn.is_given(factor) or dtype.kind != "c":
                continue
            if operation == "cast" and self._graph.nodes[inner[0]].dtype.kind != "c":
                return f"np::scaled({z}, v{factor}_{{half}}.re)"
            if operation == "constant" and (value := np.frombuffer(attribute, dtype)[0]) in (1j, -1j):
                return f"np::pair_(-{z}.im, {z}.re)" if value == 1j else f"np::pair_({z}.im, -{z}.re)"
        return None

    def as_field(self, node: int) -> str:
        first, *second = self.names(node)
        if self._graph.nodes[node].dtype.kind == "c":
            return f"Complex{{{first}.re, {first}.im}}"
        return f"Complex{{{first}, {second[0] if second else 0}}}"

    def store(self, view: View, node: int) -> None:
        site, names = self._site, self.names(node)
        for old in (number for number, source in self._turn.loads.items() if source == view):
            self.names(old)
        store = "store_once({}, {});" if site.streams(view) else "*{} = {};"
        if site.lies_in_pairs(view):
            self.lines.append(
                store.format(site.element(view, None), f"Pair<{c_type(view.dtype)}>{{{{{', '.join(names)}}}}}")
            )
        else:
            self.lines += (store.format(site.element(view, half), name) for half, name in enumerate(names))
