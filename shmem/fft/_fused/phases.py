"""How generated kernels do a visit: each transform is a phase, and a turn joins those beside it if the fields fit.

Pure arithmetic, so it needs no GPU.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shmem.fft._fused import operations, tiles
from shmem.fft._fused.graph import Graph
from shmem.fft._fused.turns import Turn
from shmem.fft._fused.visits import Visit
from shmem.fft._local.generated import tiling
from shmem.fft._local.generated.lines import Line, Target, lines_of
from shmem.fft._local.generated.tiling import LINE_BYTES, Tiling
from shmem.fft._planning.problem import Form, complex_dtype

_POINTWISE_THREADS = 256
_HELD_BYTES = 384  # of all fields in a thread's registers
_SPARE_REGISTERS = 32  # beside them
_TOGETHER = 3  # fields that share twiddles and barriers: more would leave less of the L1 cache
_FEW_THREADS = 64  # of a block whose threads hold several fields: its barriers then stall least
_GROUP_THREADS = 128  # of a block that has threads for each field, about
_GROUP_VALUES = 16  # of such a thread
_LOAD_COST = 4
_UNROLLED_COST = {"by_field": 5000, "in_registers": 1500}
"""The most instructions of pointwise work that a thread's text may have for all its values together."""
_BUSY_THREADS = 384  # on a multiprocessor, below which it cannot hide the time that memory takes
_ROUNDS_PER_DOUBLING = 24  # of the time for a field in shared memory
_MOST_GROUPS = 16

PhaseForm = Literal["pointwise", "by_field", "in_registers", "in_shared_memory"]
"""The templates in phases.h."""


class Move(NamedTuple):
    """The transform of several fields along one axis, or one of its two passes."""

    line: Line
    before: Form

    @property
    def after(self) -> Form:
        transform, half = self.line.transform, self.line.half
        if half and not half.is_second:
            return Form(self.before.shape, complex_dtype(self.line.dtype)).with_length(transform.axis, self.line.whole)
        return transform.result(self.before)

    @property
    def itemsize(self) -> int:
        return self.line.itemsize

    @property
    def loads_plainly(self) -> bool:
        """Whether each value that goes into the FFT is one point, or zero."""
        return self.line.mappings[0] == "kPlain"

    @property
    def stores_plainly(self) -> bool:
        return not self.line.combines


class Phase(NamedTuple):
    form: PhaseForm
    incoming: Move | None
    turn: Turn | None
    outgoing: Move | None
    tile: Tiling | None
    """That of its first move."""
    threads: int
    shared_bytes: int = 0
    registers: int = 64
    """Of a thread, about."""
    together: int = 1
    """The fields that go through shared memory at once."""

    @property
    def move(self) -> Move | None:
        return self.incoming or self.outgoing

    @property
    def parts(self) -> int:
        """Of each line, if it is split."""
        return self.move.line.parts if self.move else 1

    @property
    def stages(self) -> int:
        return len(self.tile.radices) if self.tile else 0

    @property
    def holds_all_fields(self) -> bool:
        """Whether one block has all fields of its lines."""
        return self.form in ("in_registers", "in_shared_memory")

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

    @property
    def is_paired(self) -> bool:
        """Whether two real points of its turn pass as one complex number."""
        move = self.move
        return bool(self.turn and move and move.line.is_halved and move.line.transform.inverse == bool(self.incoming))

    @property
    def points(self) -> int:
        """Of a line of its turn, where a pair counts as one."""
        assert self.move
        return self.shape[self.move.line.transform.axis] // (1 + self.is_paired)

    @property
    def pitch(self) -> int:
        """The same with a gap, if several contiguous lines would meet at the same banks."""
        assert self.move and self.tile
        return self.points | (not self.move.line.across and self.tile.threads * self.move.itemsize < LINE_BYTES)

    def __str__(self) -> str:
        def named(move: Move | None) -> list[str]:
            if move is None:
                return []
            t, half, fields = move.line.transform, move.line.half, move.before.shape[0]
            text = f"{'i' * t.inverse}{t.kind} of {t.length} for {fields} field{'s' * (fields > 1)}"
            return [f"{'second' if half.is_second else 'first'} pass of {text}" if half else text]

        work = {"by_field": "pointwise work in the loads", "in_registers": "pointwise work in registers"}
        work |= {"in_shared_memory": "pointwise work in shared memory", "pointwise": "pointwise work"}
        return ", ".join([*named(self.incoming), *[work[self.form]] * bool(self.turn), *named(self.outgoing)])


def _registers(move: Move, tile: Tiling) -> int:
    return tiles.registers(tile.values, move.itemsize)


def _reversed(move: Move, tile: Tiling) -> Tiling:
    radices = tile.radices[::-1]
    gap = radices[0], int(tile.gaps[0][1] > 0 and radices[0] % 2 == 0)
    return _laid_out(move, tile._replace(radices=radices, gaps=(gap,) * len(radices)))


def _laid_out(move: Move, tile: Tiling) -> Tiling:
    return tile if move.line.across else tiling.with_fewest_conflicts(tile, move.itemsize)


def cost_of(graph: Graph, turn: Turn, roots: Sequence[int]) -> int:
    """The instructions for one point, about."""
    nodes = [(number, graph.nodes[number]) for number in graph.needed(roots, turn.is_given)]
    computed = (node for number, node in nodes if node.operands and not turn.is_given(number))
    loads = sum(number in turn.loads for number, _ in nodes)
    return _LOAD_COST * loads + sum(operations.cost(n.operation, graph.nodes[n.operands[0]].dtype) for n in computed)


class _Designer(NamedTuple):
    """Each form's method gives None if the work does not fit that form."""

    graph: Graph
    target: Target
    threads: int
    """Of the block, or 0 if each phase may choose."""

    def _values(self, move: Move, turn: Turn | None) -> int:
        """Those of a plain transform, or half as many for work beside a long strided line that leaves no registers."""
        values = tiles.usual_values(move.line, self.target)
        tile = tiles.plain_tile(move.line, self.target)
        if turn and tile and not tiles.is_wide(move.line, tile):
            return values // (1 + (tile.threads * tile.lines * _registers(move, tile) > tiles.REGISTERS))
        return values

    def _tile(
        self, move: Move, turn: Turn | None, most_values: int, shared_bytes: int, threads: int, can_halve: bool
    ) -> Tiling | None:
        """None too if it is narrower than a plain transform's, so that it would move parts of cache lines."""
        values = self._values(move, turn)
        tile = tiles.choose(
            move.line, min(values, most_values or values), shared_bytes, can_halve=can_halve, threads=threads
        )
        plain = tiles.plain_tile(move.line, self.target, values)
        if not (tile and plain) or tile.lines < min(plain.lines, move.line.width):
            return None
        better = _laid_out(move, tile)
        return better if better.shared_bytes(move.itemsize) <= shared_bytes else tile

    def _cost(self, move: Move, turn: Turn, roots: Sequence[int]) -> int:
        """For one of the FFT's values."""
        return cost_of(self.graph, turn, roots) * (1 + move.line.is_halved)

    def pointwise(self, turn: Turn) -> Phase:
        return Phase("pointwise", None, turn, None, None, self.threads or _POINTWISE_THREADS)

    def by_field(self, turn: Turn | None, move: Move) -> Phase | None:
        tile = self._tile(move, turn, 0, self.target.shared_bytes, self.threads, move.stores_plainly)
        if tile is None:
            return None
        if turn:
            costs, most = [self._cost(move, turn, [n]) * tile.values for n in turn.outgoing], _UNROLLED_COST["by_field"]
            if not move.loads_plainly or max(costs) > most or sum(costs) > 4 * most:
                return None
        sizes = tile.threads * tile.lines, tile.shared_bytes(move.itemsize), _registers(move, tile)
        return Phase("by_field", None, turn, move, tile, *sizes)

    def in_registers(self, move: Move, turn: Turn, following: Move | None) -> Phase | None:
        fields, itemsize, room = turn.fields, move.itemsize, self.target.shared_bytes
        values = max(_HELD_BYTES // (fields * itemsize), 1)
        can_halve = not following or following.stores_plainly
        few = _FEW_THREADS if fields > 1 and not move.line.across else 0
        choices = (self._tile(move, turn, values, room, n, can_halve) for n in (self.threads or few, self.threads))
        tile = next(filter(None, choices), None)
        if tile is None or not move.stores_plainly or (following and not following.loads_plainly):
            return None
        held, threads = tile.values * fields * itemsize, tile.threads * tile.lines
        registers = held // 4 + _SPARE_REGISTERS if fields > 1 else _registers(move, tile)
        one = max(each.shared_bytes(itemsize) for each in (tile, _reversed(move, tile))[: 1 + bool(following)])
        blocks = tiles.REGISTERS // (registers * max(threads, self.threads))
        is_long = self._cost(move, turn, turn.roots) * tile.values > _UNROLLED_COST["in_registers"]
        least = 2 if fields > 1 and move.line.across else 1  # or nothing would hide the long loads
        if is_long or held > _HELD_BYTES or one > room or blocks < least:
            return None
        together = math.ceil(fields / math.ceil(fields / min(max(room // blocks // one, 1), _TOGETHER)))
        return Phase("in_registers", move, turn, following, tile, threads, one * together, registers, together)

    def in_shared_memory(self, incoming: Move | None, turn: Turn, outgoing: Move | None) -> Phase | None:
        """Strided lines have phases of their own to fall back on cheaply."""
        move = incoming or outgoing
        assert move
        if move.line.half:
            return None

        def duration(together: int) -> int:
            """The threads of a field are idle in a round that lacks it, and each round costs a little."""
            rounds = [math.ceil(len(fields) / together) for fields in (turn.incoming, turn.outgoing)]
            return sum(rounds) * together * (_ROUNDS_PER_DOUBLING + max(rounds))

        for together in sorted(range(1, min(turn.fields, _MOST_GROUPS) + 1), key=duration):
            phase = self._in_groups(incoming, turn, outgoing, together)
            if phase is None or phase.shared_bytes > self.target.shared_bytes:
                continue
            blocks = tiles.resident_blocks(phase.threads, phase.registers, phase.shared_bytes, self.target.shared_bytes)
            if turn.fields == 1 or not move.line.across or blocks * phase.threads >= _BUSY_THREADS:
                return phase
        return None

    def _in_groups(self, incoming: Move | None, turn: Turn, outgoing: Move | None, together: int) -> Phase | None:
        move, most = incoming or outgoing, (self.threads or tiling.MAX_THREADS) // together
        assert move
        values, room = _GROUP_VALUES * (turn.fields > 1 and not move.line.across), self.target.shared_bytes // together
        wanted = most if self.threads else 0 if move.line.across else max(_GROUP_THREADS // together, 1)
        choices = (self._tile(move, turn, values, room, wanted << n, False) for n in range(10) if wanted << n <= most)
        if not most or (tile := next(filter(None, choices), None)) is None:
            return None
        threads, registers = together * tile.threads * tile.lines, _registers(move, tile)
        if threads > most * together or (together > 1 and threads * registers > tiles.REGISTERS):
            return None
        phase = Phase("in_shared_memory", incoming, turn, outgoing, tile, threads, 0, registers, together)
        before = turn.fields if incoming and not move.stores_plainly else (turn.fields - 1) // together * together
        field = tile.lines * phase.pitch * move.itemsize
        rooms = together * tile.shared_bytes(move.itemsize)
        return phase._replace(shared_bytes=max(before * field + rooms, turn.fields * field))

    def joined(self, incoming: Move | None, turn: Turn, outgoing: Move | None) -> Phase | None:
        if (bool(incoming), bool(outgoing)) != (bool(turn.incoming), bool(turn.outgoing)):
            return None
        if incoming:
            forms = self.in_registers(incoming, turn, outgoing), self.in_shared_memory(incoming, turn, outgoing)
            return min(filter(None, forms), key=lambda phase: phase.stages, default=None)
        return outgoing and (self.by_field(turn, outgoing) or self.in_shared_memory(None, turn, outgoing))


def phases_of(graph: Graph, visit: Visit, norm: str, target: Target, threads: int = 0) -> list[Phase]:
    """With `threads`, all phases fit a block of that size, or there are none."""
    designer, items = _Designer(graph, target, threads), collections.deque[Move | Turn]()
    for work in visit.work:
        if isinstance(work, Turn):
            items.append(work)
            continue
        form = work.before
        for line in lines_of(work.transforms, form.dtype, norm, work.wired):
            for each in tiles.passes_of(line, target):
                items.append(move := Move(each, form))
                form = move.after

    phases = []
    while items:
        first = items.popleft()
        incoming, turn = (first, items[0] if items else None) if isinstance(first, Move) else (None, first)
        following = items[bool(incoming)] if len(items) > bool(incoming) else None
        outgoing = following if isinstance(following, Move) else None
        if isinstance(turn, Turn) and (phase := designer.joined(incoming, turn, outgoing)):
            for _ in filter(None, (incoming, outgoing)):
                items.popleft()
        elif not (phase := designer.by_field(None, first) if isinstance(first, Move) else designer.pointwise(first)):
            return []
        phases.append(phase)
    return phases
