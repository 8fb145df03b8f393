"""Nodes of a graph as steps on strips, which are a few hundred points that stay in the host's first-level cache."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem import _host
from shmem._device.arrays import Array
from shmem.fft._fused.graph import Graph

_CACHE_BYTES = 24 << 10
_LEAST_LENGTH, _MOST_LENGTH = 384, 2048  # below the first, calling a loop takes longer than its work
_LINE_BYTES = 64


class Job(NamedTuple):
    """Its arrays are those of the loads, then those of the stores, and then a row of results for each total."""

    loads: tuple[int, ...]
    stores: tuple[int, ...]
    totals: tuple[tuple[int, str], ...]
    """Each has a node, and the ufunc that folds it."""
    singles: frozenset[int]
    """The loads that are one number."""


@functools.cache
def _loop(name: str, *dtypes: np.dtype[Any]) -> tuple[np.ufunc, int]:
    ufunc = getattr(np, name)
    signatures = [tuple(map(np.dtype, types.replace("->", ""))) for types in ufunc.types]
    return ufunc, signatures.index(dtypes)


def _calls_back(graph: Graph, node: int) -> bool:
    return graph.nodes[node].operation in ("cast", "where")


def _where(out: Array, condition: Array, x: Array, y: Array) -> None:
    np.copyto(out, y)
    np.copyto(out, x, where=condition)


def _slots(graph: Graph, order: Sequence[int], job: Job) -> tuple[dict[int, int], list[int]]:
    """For each node that is no single its slot, which it leaves to later ones once it is used up. And their sizes."""
    last_use = {operand: node for node in order if node not in job.loads for operand in graph.nodes[node].operands}
    kept = {*job.stores, *(node for node, _ in job.totals), *job.singles}
    slots: dict[int, int] = {}
    sizes: list[int] = []
    spare: Mapping[int, list[int]] = collections.defaultdict(list)
    for node in order:
        if node in job.singles:
            continue
        if not spare[itemsize := graph.nodes[node].dtype.itemsize]:
            spare[itemsize].append(len(sizes))
            sizes.append(itemsize)
        slots[node] = spare[itemsize].pop()
        for operand in set(graph.nodes[node].operands) - kept if node not in job.loads else ():
            if last_use[operand] == node:
                spare[sizes[slots[operand]]].append(slots[operand])
    return slots, sizes


def _in_order_of_use(graph: Graph, roots: Sequence[int], loads: Collection[int]) -> list[int]:
    """A load comes just before the first node that needs it."""
    computed = [node for node in graph.needed(roots, loads.__contains__) if node not in loads]
    return list(dict.fromkeys([*(each for node in computed for each in (*graph.nodes[node].operands, node)), *roots]))


class Routine:
    """All loads of a strip come before its stores."""

    def __init__(self, graph: Graph, job: Job) -> None:
        loads = {node: array for array, node in enumerate(job.loads)}
        order = _in_order_of_use(graph, [*job.stores, *(node for node, _ in job.totals)], loads)
        slots, sizes = _slots(graph, order, job)
        fitting = _CACHE_BYTES // max(sum(sizes), 1) // _LINE_BYTES * _LINE_BYTES
        self.length = min(max(fitting, _LEAST_LENGTH), _MOST_LENGTH)
        starts = np.cumsum([0, *(size * self.length + _LINE_BYTES for size in sizes)])
        memory = np.zeros(starts[-1] + _LINE_BYTES, np.uint8)
        self.nbytes, starts = memory.nbytes, starts + -memory.ctypes.data % _LINE_BYTES
        self.steps = _host.Strips(self.length)
        self._held: list[Array] = [memory]

        # The other loads may stay where they lie. These are read after a store, or by Python.
        copied = {*job.stores, *(node for node, _ in job.totals)}
        copied.update(*(graph.nodes[node].operands for node in order if node not in loads and _calls_back(graph, node)))
        self._stand_ins: dict[int, int] = {}
        strips: dict[int, Array] = {}
        for node in order:
            operation, dtype, operands, _ = graph.nodes[node]
            is_single = node in job.singles
            out = self._single(0, dtype) if is_single else np.ndarray(self.length, dtype, memory, starts[slots[node]])
            self._stand_ins[out.ctypes.data // _LINE_BYTES] = -1 if is_single or node in copied else loads.get(node, -1)
            if node in loads:
                self.steps.load(self._place(out), loads[node], dtype.itemsize)
            else:
                self._compute(operation, [strips[operand] for operand in operands], out)
            strips[node] = out
        for array, node in enumerate(job.stores, len(loads)):
            self.steps.store(array, self._place(strips[node]), strips[node].itemsize)
        for array, (node, fold) in enumerate(job.totals, len(loads) + len(job.stores)):
            strip = strips[node]
            self.steps.fold(*_loop(fold, *[strip.dtype] * 3), array, self._place(strip), strip.itemsize)

    def _place(self, strip: Array) -> tuple[int, int, int]:
        """As `Place` in host_strips.cpp."""
        address = strip.ctypes.data
        return (address, strip.strides[0], self._stand_ins[address // _LINE_BYTES]) if strip.ndim else (address, 0, -1)

    def _single(self, value: float, dtype: np.dtype[Any]) -> Array:
        self._held.append(np.array(value, dtype))
        return self._held[-1]

    def _apply(self, name: str, *strips: Array) -> None:
        self.steps.apply(*_loop(name, *(strip.dtype for strip in strips)), list(map(self._place, strips)))

    def _copy(self, to: Array, source: Array) -> None:
        self.steps.copy(self._place(to), self._place(source), to.itemsize)

    def _compute(self, operation: str, operands: Sequence[Array], out: Array) -> None:
        first = operands[0]
        if operation == "cast" and out.dtype.kind == "c" and first.dtype == out.real.dtype:
            operation, operands = "pair", [first, self._single(0, first.dtype)]
        if operation in ("real", "imag"):
            self._copy(out, getattr(first, operation))
        elif operation == "pair":
            self._copy(out.real, first)
            self._copy(out.imag, operands[1])
        elif operation == "phase":
            self._apply("cos", first, out.real)
            self._apply("sin", first, out.imag)
        elif operation == "cast":
            self.steps.call(functools.partial(np.copyto, out, first, "unsafe"))
        elif operation == "where":
            self.steps.call(functools.partial(_where, out, *operands))
        else:
            self._apply(operation, *operands, out)
