"""How generated kernels do a visit: each transform is a phase, and a turn joins those beside it if the fields fit.

Pure arithmetic, so it needs no GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shmem.fft._fused import operations
from shmem.fft._fused.graph import Graph
from shmem.fft._fused.turns import Turn
from shmem.fft._fused.visits import Leg, Visit
from shmem.fft._local.generated import source, tiling
from shmem.fft._local.generated.source import Line, Target
from shmem.fft._local.generated.tiling import LINE_BYTES, Tiling
from shmem.fft._planning.problem import Form, complex_dtype

POINTWISE_THREADS = 256
_HELD_BYTES = 384  # of all fields in a thread's registers
_UNROLLED_COST = 2400  # the most instructions of pointwise work that a thread repeats for each of its values
_LOAD_COST = 4
_FEW_THREADS = 64  # of a block whose threads hold several fields: its barriers then stall least
_GROUP_THREADS = 128  # of a block that has threads for each field, at least
_SHARED_VALUES = 0
_FIELD_VALUES = 0
_SPARE_REGISTERS = 32
_TOGETHER = 6
_FEWEST_CONFLICTS = 1

PhaseForm = Literal["pointwise", "by_field", "in_registers", "in_shared_memory"]
"""The templates in phases.h."""


class Move(NamedTuple):
    """The transform of several fields along one axis."""

    line: Line
    before: Form

    @property
    def after(self) -> Form:
        return self.line.transform.result(self.before)

    @property
    def itemsize(self) -> int:
        return complex_dtype(self.line.dtype).itemsize


class Phase(NamedTuple):
    form: PhaseForm
    incoming: Move | None
    turn: Turn | None
    outgoing: Move | None
    tile: Tiling | None = None
    """That of its first move."""
    threads: int = POINTWISE_THREADS
    shared_bytes: int = 0
    registers: int = 64
    """Of a thread, about."""
    together: int = 1
    """The fields that go through shared memory at once."""

    @property
    def move(self) -> Move | None:
        return self.incoming or self.outgoing

    @property
    def outgoing_tile(self) -> Tiling | None:
        if self.move and self.tile and self.form == "in_registers":
            return _reversed(self.move, self.tile)
        return self.tile

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the batch and the block."""
        if self.form == "by_field" and self.outgoing:
            return self.outgoing.before.shape[1:]
        assert self.turn
        return self.turn.shape

    def __str__(self) -> str:
        def named(move: Move | None) -> list[str]:
            t, fields = (move.line.transform, move.before.shape[0]) if move else (None, 0)
            return [f"{'i' * t.inverse}{t.kind} of {t.length} for {fields} field{'s' * (fields > 1)}"] if t else []

        work = {"by_field": "pointwise work in the loads", "in_registers": "pointwise work in registers"}
        work |= {"in_shared_memory": "pointwise work in shared memory", "pointwise": "pointwise work"}
        return ", ".join([*named(self.incoming), *[work[self.form]] * bool(self.turn), *named(self.outgoing)])


def _reversed(move: Move, tile: Tiling) -> Tiling:
    radices = tile.radices[::-1]
    gap = radices[0], int(tile.gaps[0][1] > 0 and radices[0] % 2 == 0)
    return _laid_out(move, tile._replace(radices=radices, gaps=(gap,) * len(radices)))


def _laid_out(move: Move, tile: Tiling) -> Tiling:
    """Lines that share the banks with others keep the gaps that they have."""
    is_alone = not move.line.across and tile.threads * move.itemsize >= LINE_BYTES and _FEWEST_CONFLICTS
    return tiling.with_fewest_conflicts(tile, move.itemsize) if is_alone else tile


def cost_of(graph: Graph, turn: Turn, roots: Sequence[int]) -> int:
    """The instructions for one point, about."""
    nodes = [(number, graph.nodes[number]) for number in graph.needed(roots, turn.is_given)]
    computed = (node for number, node in nodes if node.operands and not turn.is_given(number))
    loads = sum(number in turn.loads for number, _ in nodes)
    return _LOAD_COST * loads + sum(operations.cost(n.operation, graph.nodes[n.operands[0]].dtype) for n in computed)


class _Designer(NamedTuple):
    graph: Graph
    target: Target
    threads: int
    """Of the block, or 0 if each phase may choose."""

    def _values(self, move: Move) -> int:
        return self.target.values or source.usual_values(self.target.vendor, move.line.dtype)

    def _tile(self, move: Move, values: int, shared_bytes: int, threads: int, can_halve: bool) -> Tiling | None:
        line = move.line
        tile = tiling.choose(
            line.length, move.itemsize, values, shared_bytes, across=line.across, can_halve=can_halve, threads=threads
        )
        better = tile and _laid_out(move, tile)
        return better if better and better.shared_bytes(move.itemsize) <= shared_bytes else tile

    def _is_narrower(self, move: Move, tile: Tiling) -> bool:
        """Than it need be, so that it would move parts of cache lines."""
        plain = self._tile(move, self._values(move), self.target.shared_bytes, 0, move.line.mappings[1] == "kPlain")
        assert plain
        return move.line.across and tile.lines < min(plain.lines, LINE_BYTES // move.itemsize)

    def by_field(self, turn: Turn | None, move: Move) -> Phase | None:
        can_halve = move.line.mappings[1] == "kPlain"
        tile = self._tile(move, _FIELD_VALUES or self._values(move), self.target.shared_bytes, self.threads, can_halve)
        if tile is None or self._is_narrower(move, tile):
            return None
        if turn:
            costs = [
                cost_of(self.graph, turn, [node]) * tile.values * (1 + move.line.is_halved) for node in turn.outgoing
            ]
            if move.line.mappings[0] != "kPlain" or max(costs) > _UNROLLED_COST or sum(costs) > 8 * _UNROLLED_COST:
                return None
        registers = tile.values * move.itemsize * 3 // 8 + 32
        return Phase(
            "by_field", None, turn, move, tile, tile.threads * tile.lines, tile.shared_bytes(move.itemsize), registers
        )

    def in_registers(self, move: Move, turn: Turn, following: Move | None) -> Phase | None:
        if move.line.mappings[1] != "kPlain" or (following and following.line.mappings[0] != "kPlain"):
            return None
        fields, itemsize = max(len(turn.incoming), len(turn.outgoing)), move.itemsize
        cost = cost_of(self.graph, turn, turn.roots) * (1 + move.line.is_halved)
        values = min(self._values(move), _HELD_BYTES // (fields * itemsize), _UNROLLED_COST // max(cost, 1))
        can_halve = not following or following.line.mappings[1] == "kPlain"
        threads = self.threads or (_FEW_THREADS if fields > 1 and not move.line.across else 0)
        room = self.target.shared_bytes
        tile = self._tile(move, values, room, threads, can_halve) or self._tile(
            move, values, room, self.threads, can_halve
        )
        if tile is None or self._is_narrower(move, tile):
            return None
        held, threads = tile.values * fields * itemsize, tile.threads * tile.lines
        registers = held // 4 + max(tile.values * itemsize // 8 * (fields == 1), 0) + _SPARE_REGISTERS
        one = max(each.shared_bytes(itemsize) for each in (tile, _reversed(move, tile))[: 1 + bool(following)])
        blocks = tiling.REGISTERS // (registers * max(threads, self.threads))
        if (
            held > _HELD_BYTES
            or cost * tile.values > _UNROLLED_COST
            or one > room
            or blocks < 1 + (fields > 1 and move.line.across)
        ):
            return None
        together = min(max(room // blocks // one, 1), fields, _TOGETHER)
        together = math.ceil(fields / math.ceil(fields / together))
        return Phase("in_registers", move, turn, following, tile, threads, one * together, registers, together)

    def in_shared_memory(self, incoming: Move | None, turn: Turn, outgoing: Move | None) -> Phase | None:
        move, fields = incoming or outgoing, max(len(turn.incoming), len(turn.outgoing))
        assert move
        line, itemsize = move.line, move.itemsize
        if line.is_halved and line.transform.inverse != (move is incoming):  # its spectrum is longer than the tile
            return None
        tiles = fields * (2 if incoming and line.mappings[1] != "kPlain" else 1)
        room, values = self.target.shared_bytes // tiles, _SHARED_VALUES or self._values(move)
        most = (self.threads or tiling.MAX_THREADS) // fields
        wanted = self.threads // fields or (0 if line.across else max(_GROUP_THREADS // fields, 1))
        tile = None
        while tile is None and wanted <= most:
            tile, wanted = self._tile(move, values, room, wanted, False), 2 * wanted or most + 1
        if tile is None or self._is_narrower(move, tile):
            return None
        threads, registers = fields * tile.threads * tile.lines, tile.values * itemsize * 3 // 8 + 32
        shared_bytes = tiles * tile.shared_bytes(itemsize)
        is_alone = 2 * shared_bytes > self.target.shared_bytes and line.across and fields > 1
        if threads > most * fields or threads * registers > tiling.REGISTERS or is_alone:
            return None
        return Phase("in_shared_memory", incoming, turn, outgoing, tile, threads, shared_bytes, registers)

    def joined(self, incoming: Move | None, turn: Turn, outgoing: Move | None) -> Phase | None:
        if incoming:
            return self.in_registers(incoming, turn, outgoing) or self.in_shared_memory(incoming, turn, outgoing)
        return outgoing and (self.by_field(turn, outgoing) or self.in_shared_memory(None, turn, outgoing))


def phases_of(graph: Graph, visit: Visit, norm: str, target: Target, threads: int = 0) -> list[Phase] | None:
    """With `threads`, all phases fit a block of that size, or there are none."""
    designer = _Designer(graph, target, threads)
    items: list[Move | Turn | Phase] = []
    for work in visit.work:
        if isinstance(work, Leg):
            form = work.before
            for transform in work.transforms:
                items.append(move := Move(Line(transform, form.dtype, norm), form))
                form = move.after
        else:
            items.append(work)

    phases: list[Phase | None] = []
    at = 0
    while at < len(items):
        incoming = item if isinstance(item := items[at], Move) else None
        turn, following = [*items[at + bool(incoming) :], None, None][:2]
        outgoing = following if isinstance(following, Move) else None
        is_whole = isinstance(turn, Turn) and (bool(incoming), bool(outgoing)) == (
            bool(turn.incoming),
            bool(turn.outgoing),
        )
        if is_whole and isinstance(turn, Turn) and (phase := designer.joined(incoming, turn, outgoing)):
            phases.append(phase)
            at += 1 + bool(incoming) + bool(outgoing)
        else:
            alone = (
                Phase("pointwise", None, item, None, threads=threads or POINTWISE_THREADS)
                if isinstance(item, Turn)
                else None
            )
            phases.append(designer.by_field(None, incoming) if incoming else alone)
            at += 1
    return None if None in phases else list(filter(None, phases))
