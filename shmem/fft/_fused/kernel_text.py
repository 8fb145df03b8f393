"""The text of a fused kernel and the words of its argument. Pure arithmetic, so it needs no GPU.

For each phase it writes the struct that the templates of phases.h take.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmem.fft._fused.graph import Graph, identity
from shmem.fft._fused.phases import Move, Phase, cost_of
from shmem.fft._fused.point_text import Point, c_type, fetched_early, fixed_along, literal
from shmem.fft._fused.tape import Shape
from shmem.fft._local.generated import source
from shmem.fft._local.generated.lines import Line
from shmem.fft._local.generated.tiling import Tiling
from shmem.fft._planning.views import VERDICT, Address, View

ENTRY, TOTAL_ENTRY = "shmem_fused", "shmem_total"
TOTAL_THREADS = 1024

_MOST_WORDS = 500  # of the 4 KiB that a kernel's arguments may take
_SPARE_WORDS = 250  # up to which sizes and strides are arguments
_FETCHED_BYTES = {"pointwise": 192, "by_field": 384, "in_registers": 64, "in_shared_memory": 128}  # in a thread
_ROUNDS_COST, _MOST_ROUNDS = 800, 8
_CHEAP_COST = 64


class Scalar(NamedTuple):
    """A word of one of the call's scalars."""

    number: int
    word: int = 0


class Given(NamedTuple):
    """A word that the launch fills in: "first" slice, or a member of `Ring`."""

    name: str


Word = int | Address | Scalar | Given


class Route(NamedTuple):
    """Where the lines of fields lie that are cut into pieces, some of them with the peers.

    Index i has a row of `Piece`s: its address, and in elements a width and the fields' stride. Pieces differ in their
    length along the lines, and so in the strides of all axes further out, which therefore count in widths.
    """

    table: NDArray[np.int64]
    inner: Shape
    outer: Shape
    lead: int
    """If all rows begin equally far into a cache line, by how many elements."""


class Access(NamedTuple):
    """The fields that a phase reads or writes."""

    view: View
    row: int
    """Their length along the last axis. A turn may have a further point there, at which they count as zero."""
    slot_bytes: int = 0
    """If it is not 0, the view is that of one slice in a slot of the temporaries."""
    route: Route | None = None
    """If there is one, the view gives only the dtype."""


class Placed(NamedTuple):
    phase: Phase
    source: Access | None
    result: Access | None
    steps: Shape
    """The shape of a slice."""
    counts: Shape
    """Of the slices along each axis."""
    partials: list[Address]
    """For each of its totals, where the blocks leave theirs."""

    @property
    def axis(self) -> int | None:
        """Of its lines."""
        return self.phase.move and self.phase.move.line.transform.axis % len(self.steps)

    @property
    def padding(self) -> tuple[int, int]:
        """Idle lines before and after a row. They let tiles store whole cache lines, if few are needed for that."""
        tile, row, route = self.phase.tile, self.steps[-1], self.result and self.result.route
        if not tile or self.axis == len(self.steps) - 1:
            return 0, 0
        for before in (route.lead % tile.lines if route and self.counts[-1] == 1 else 0), 0:
            if (4 if before else 8) * (before + (after := -(before + row) % tile.lines)) <= row:
                return before, after
        return 0, 0

    @property
    def pitch(self) -> int:
        """The lines of a row."""
        return self.steps[-1] + sum(self.padding)

    def lines(self, graph: Graph) -> int:
        """Of a tile. Each point of a pointwise phase counts as one."""
        if self.phase.tile:
            return self.phase.tile.lines
        assert self.phase.turn
        return self.phase.threads * rounds_of(graph, self.phase, self.phase.turn.roots)

    def tiles(self, graph: Graph) -> int:
        """In one slice."""
        lengths = [n for axis, n in enumerate((*self.steps[:-1], self.pitch)) if axis != self.axis]
        fields = self.phase.outgoing.before.shape[0] if self.phase.form == "by_field" and self.phase.outgoing else 1
        return -(-math.prod(lengths) * self.phase.parts // self.lines(graph)) * fields


@functools.cache
def _template(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _preamble(dtype: np.dtype[Any], lines: Sequence[tuple[Line, Tiling, bool]]) -> tuple[str, NDArray[Any]]:
    text, constants = source.preamble(dtype, lines)
    return text + "".join(map(_template, ("numbers.h", "complex.h", "phases.h"))), constants


def total_text(fold: str, partial: np.dtype[Any], result: np.dtype[Any]) -> str:
    wide = np.promote_types(partial, "f8") if partial.kind in "fc" else partial
    text = f"typedef {c_type(partial)} Partial;\ntypedef {c_type(wide)} Wide;\ntypedef {c_type(result)} Result;\n"
    text += f"#define THREADS {TOTAL_THREADS}\n#define FOLD np::{fold}_\n"
    text += f"#define IDENTITY {literal(identity(fold, partial), partial)}\n"
    return _preamble(np.dtype("c16"), ())[0] + text + _template("total.hip")


class KernelText:
    """With `is_exact` sizes and strides are constants. Otherwise the text serves arrays of other shapes too.

    `alignment` gives the largest power of two that divides the address of an area, as far as it matters.
    """

    def __init__(
        self,
        graph: Graph,
        phases: Sequence[Placed],
        dtype: np.dtype[Any],
        alignment: Callable[[int], int],
        vendor: str,
        *,
        resident: int,
        is_exact: bool,
    ) -> None:
        self.graph, self.alignment, self._is_exact, self.real = graph, alignment, is_exact, np.finfo(dtype).dtype
        self.threads, self.is_ring = max(placed.phase.threads for placed in phases), len(phases) > 1
        self.has_one_queue = vendor == "hip"
        self.words: list[Word] = []
        self._members: dict[Hashable, str] = {}
        self._declarations: list[str] = []
        self.lines: list[tuple[Line, Tiling, bool]] = []
        self.routes = np.zeros((0, 2), np.int64)
        structs = [_PhaseText(self, number, placed) for number, placed in enumerate(phases)]
        self.tiles = [struct.tiles for struct in structs]
        """Of each phase in a slice."""
        body = "".join(struct.text() for struct in structs) + self._entry(structs, resident)
        if len(self.words) > _MOST_WORDS:
            raise ValueError(f"pointwise work between two transforms can take about {_SPARE_WORDS} scalars and arrays")
        text, self.constants = _preamble(dtype, self.lines)
        text += "struct Arguments {\n" + "".join(f"  alignas(8) {each};\n" for each in self._declarations) + "};\n"
        text += "struct Context {\n  const Arguments& a;\n  const Complex* constants;\n  const Piece* pieces;\n};\n"
        self.text = text + body

    def member(self, key: Hashable, kind: str, word: Word) -> str:
        if key not in self._members:
            self._members[key] = f"c.a.w{len(self.words)}"
            self._declarations.append(f"{kind} w{len(self.words)}")
            self.words.append(word)
        return self._members[key]

    def number(self, key: Hashable, value: int, kind: str = "unsigned") -> str:
        is_full = len(self.words) > _SPARE_WORDS and (key, value) not in self._members
        return f"{kind}({value})" if self._is_exact or is_full else self.member((key, value), kind, value)

    def address(self, area: int, offset: int) -> str:
        if (area, offset) in self._members or len(self.words) <= _SPARE_WORDS:
            return self.member((area, offset), "char*", Address(area, offset))
        return f"({self.member((area, 0), 'char*', Address(area))} + Index({offset}))"

    def _entry(self, structs: Sequence[_PhaseText], resident: int) -> str:
        calls = [f"{s.placed.phase.form}<Phase{number}>(c, task);" for number, s in enumerate(structs)]
        verdict = self.member("verdict", "const unsigned*", Address(VERDICT))
        lines = ["take_turn();", f"if (!may_run({verdict})) return;"]
        if self.is_ring:
            members = [self.member(name, "Index", Given(name)) for name in ("slices", "lag", "slots")]
            members.append(self.member("tickets", "unsigned long long*", Given("tickets")))
            lines.append(f"const Ring ring = {{{', '.join(members)}}};")
            lines.append(f"const unsigned tiles[] = {{{', '.join(struct.count for struct in structs)}}};")
            lines.append("const Task task = draw_task(ring, tiles);")
            lines += (f"if (task.exists && task.phase == {number}) {call}" for number, call in enumerate(calls))
            lines.append(f"finish_task<{len(calls)}>(ring, task);")
        else:
            first, count = self.member("first", "unsigned", Given("first")), structs[0].count
            lines.append(f"const unsigned slot = blockIdx.x / {count};")
            lines += f"const Task task = {{0, {first} + slot, slot, blockIdx.x % {count}, true}};", *calls
        bounds = f"{self.threads}, {resident}" if resident else self.threads
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}(const Arguments arguments, '
        head += "const Complex* __restrict__ constants, const Piece* __restrict__ pieces)"
        return _block(head, ["const Context c = {arguments, constants, pieces};", *lines])


def _block(head: str, lines: Sequence[str], end: str = "") -> str:
    body = "".join(f"  {line}\n" for each in lines for line in each.splitlines())
    return f"{head} {{\n{body}}}{end}\n"


def rounds_of(graph: Graph, phase: Phase, roots: Sequence[int]) -> int:
    """The points that a thread fetches for at once."""
    assert phase.turn
    early = fetched_early(graph, phase.turn, roots, phase.move and phase.move.line.transform.axis)
    nbytes = sum(graph.nodes[node].dtype.itemsize for node in early) * (1 + phase.is_paired)
    if phase.form == "by_field" and cost_of(graph, phase.turn, roots) > _CHEAP_COST:
        nbytes *= 3  # its work needs registers too
    rounds = min(_FETCHED_BYTES[phase.form] // max(nbytes, 1), 32)
    if phase.form in ("pointwise", "in_shared_memory"):  # which repeat their text for each
        rounds = min(rounds, _ROUNDS_COST // (cost_of(graph, phase.turn, roots) + 16), _MOST_ROUNDS)
    return max(rounds, 1)


class _PhaseText:
    """In its methods `i` is the index along the line. `at0`... are those in the block, and `in0`... in the slice."""

    def __init__(self, kernel: KernelText, number: int, placed: Placed) -> None:
        self._kernel, self._number, self.placed, self._graph = kernel, number, placed, kernel.graph
        self._phase, self._turn, self._axis = placed.phase, placed.phase.turn, placed.axis
        self._axes = [axis for axis in range(len(placed.steps)) if axis != self._axis]
        self.is_paired = placed.phase.is_paired
        self.tiles = placed.tiles(kernel.graph)
        self.count = self._size("tiles", self.tiles)

    def _size(self, name: Hashable, value: int, kind: str = "unsigned") -> str:
        return self._kernel.number((self._number, name), value, kind)

    def text(self) -> str:
        phase, turn = self._phase, self._turn
        counts = (len(turn.incoming), len(turn.outgoing)) if turn else (0, 0)
        numbers = {"kIn": counts[0], "kOut": counts[1], "kThreads": self._kernel.threads}
        numbers |= {"kTogether": phase.together, "kBusy": self._kernel.is_ring}
        numbers["kHasSinks"] = bool(turn and (turn.stores or turn.totals))
        numbers["kLocatesFirst"] = bool(self._kernel.has_one_queue and self.placed.result and self.placed.result.route)
        members = []
        if phase.tile:
            sides = [(phase.incoming, phase.tile), (phase.outgoing, phase.outgoing_tile)]
            names = [self._line(m, tile, n) for (m, tile), n in zip(sides, counts, strict=True) if m and tile]
            members.append(f"typedef {names[0]} In;\ntypedef {names[-1]} Out;")
        if phase.form == "in_shared_memory":
            numbers |= {"kPoints": phase.points, "kPitch": phase.pitch}
        members += (f"static constexpr int {name} = {int(value)};" for name, value in numbers.items())
        members += self._place(), self._access("read", self.placed.source), self._access("write", self.placed.result)
        members += [self._totals(), *self._works()] if turn else []
        return _block(f"struct Phase{self._number}", members, ";")

    def _line(self, move: Move, tile: Tiling, fields: int) -> str:
        groups = self._phase.together if self._phase.form == "in_shared_memory" else 1
        has_idle_threads = tile.threads * tile.lines * groups < self._kernel.threads or fields % groups > 0
        self._kernel.lines.append((move.line, tile, has_idle_threads))
        return f"Line{len(self._kernel.lines) - 1}"

    def _place(self) -> str:
        """The members that say where a thread is, and the constructor."""
        phase, placed = self._phase, self.placed
        lines = ["[[maybe_unused]] unsigned rest = task.number, slice = task.slice;"]
        if phase.form == "by_field" and phase.outgoing:
            fields = phase.outgoing.before.shape[0]
            if self._turn:  # the blocks of one tile run together, and find each other's arrays in the cache
                lines.append(f"field = rest % {fields}, rest /= {fields};")
            else:
                each = self._size("tiles of a field", self.tiles // fields)
                lines.append(f"field = rest / {each}, rest %= {each};")
        lines.append(f"unsigned number = rest * {placed.lines(self._graph)} + line;")
        for axis in reversed(self._axes):
            length, step, last = phase.shape[axis], placed.steps[axis], axis == len(placed.steps) - 1
            pitch = self._size(("pitch", axis), placed.pitch if last else step)
            lead = f" - {self._size('lead', placed.padding[0])}" if last and placed.padding[0] else ""
            lines.append(f"in{axis} = number % {pitch}{lead}, number /= {pitch};")
            size, start = self._size(("step", axis), step), "0"
            if placed.counts[axis] > 1:
                count = self._size(("slices", axis), placed.counts[axis])
                lines.append(f"const unsigned start{axis} = slice % {count} * {size};\nslice /= {count};")
                start = f"start{axis}"
            lines.append(f"at{axis} = {start} + in{axis};")
            check = f"in{axis} >= {size} || at{axis} >= {self._size(('length', axis), length)}"
            lines.append(f"if ({check}) exists = false, in{axis} = at{axis} = 0;")
        if phase.parts > 1:
            lines.append(f"part = number % {phase.parts}, number /= {phase.parts};")
        lines.append("exists &= number == 0;")
        indices = "".join(f", in{axis}, at{axis}" for axis in self._axes)
        members = f"const Context& c;\nunsigned slot, field = 0, part = 0{indices};\nbool exists = true;\n"
        head = f"DEVICE Phase{self._number}(const Context& c, const Task& task, unsigned line) : c(c), slot(task.slot)"
        return members + _block(head, lines)

    def _dot(self, key: Hashable, strides: Sequence[int], index: str = "at", kind: str = "Index") -> str:
        """The offset of this thread's line."""
        terms = [self._times(f"{index}{axis}", (key, axis), strides[axis], kind) for axis in self._axes]
        return " + ".join(term for term in terms if term != "0") or "0"

    def _times(self, index: str, key: Hashable, stride: int, kind: str = "Index") -> str:
        if stride in (0, 1):
            return f"{kind}({index})" if stride else "0"
        return f"{kind}({index}) * {self._kernel.number(key, stride, kind)}"

    def _access(self, name: str, access: Access | None) -> str:
        """The methods that read or write index `i` of a field."""
        if access is None:
            return ""
        view, key, kernel = access.view, (self._number, name), self._kernel
        move = self._phase.move if name == "read" else self._phase.outgoing
        is_pair = bool(move and move.line.is_halved and view.dtype.kind == "f")
        is_wired, lines = np.finfo(view.dtype).dtype != kernel.real, []
        kind = source.element_type(view.dtype.kind == "f" and not is_pair, is_wired)
        if route := access.route:
            start, kernel.routes = len(kernel.routes), np.concatenate([kernel.routes, route.table])
            lines.append(f"const Piece piece = read_table(c.pieces + {self._size((name, 'table'), start)} + i);")
            offset = f"Index(unsigned({self._dot((key, 'outer'), route.outer, kind='unsigned')})) * piece.width"
            pointer = f"({kind}*)piece.address + ({self._dot(key, route.inner)} + {offset} + Index(f) * piece.field)"
        else:
            itemsize = view.dtype.itemsize * (1 + is_pair)
            field, *strides = (stride // itemsize for stride in view.strides)
            step = 0 if self._axis is None else 1 if is_pair else strides[self._axis]
            offset = f"{self._dot(key, strides, 'in' if access.slot_bytes else 'at')}"
            offset += f" + {self._times('slot', (key, 'slot'), access.slot_bytes // itemsize)}"
            pointer = f"({kind}*){kernel.address(view.area, view.offset)} + ({offset})"
            pointer += f" + {self._times('f', (key, 'field'), field)} + {self._times('i', (key, 'step'), step)}"
        manner, last = "cached" if access.slot_bytes else "once", len(view.shape) - 2
        if access.slot_bytes and kernel.is_ring and name == "read":
            manner = "shared"
        is_short = last != self._axis and access.row < self._phase.shape[-1]
        guard = f"if (at{last} < {self._size((name, 'row'), access.row)}) " if is_short else ""
        if name == "read":
            lines += [f"{guard}return read_{manner}({pointer});", *["return {};"] * is_short]
            return _block("DEVICE Complex read(unsigned f, unsigned i) const", lines)
        text = _block(f"DEVICE {kind}* locate(unsigned f, unsigned i) const", [*lines, f"return {pointer};"])
        return text + _block(
            f"DEVICE void write({kind}* place, Complex z) const", [f"{guard}write_{manner}(place, z);"]
        )

    # As a `Site`

    def scalar(self, number: int, dtype: np.dtype[Any]) -> str:
        if dtype.itemsize <= 8:
            return self._kernel.member(("scalar", number), c_type(dtype), Scalar(number))
        parts = (self._kernel.member(("scalar", number, word), "double", Scalar(number, word)) for word in (0, 1))
        return f"np::pair_({', '.join(parts)})"

    def element(self, view: View, half: int | None) -> str:
        kind, key = c_type(view.dtype), (view.area, view.shape, view.strides)
        strides = [stride // view.dtype.itemsize * (n > 1) for n, stride in zip(view.shape, view.strides, strict=True)]
        index = f"2 * i + {half or 0}" if self.is_paired else "i"
        step = "0" if self._axis is None else self._times(index, (key, self._axis), strides[self._axis])
        pointer = f"(({kind}*){self._kernel.address(view.area, view.offset)} + ({self._dot(key, strides)}) + {step})"
        return f"(Pair<{kind}>*){pointer}" if half is None else pointer

    def lies_in_pairs(self, view: View) -> bool:
        pair = 2 * view.dtype.itemsize
        steps = (stride for n, stride in zip(view.shape[:-1], view.strides, strict=False) if n > 1)
        is_aligned = pair <= 16 and not any(n % pair for n in (self._kernel.alignment(view.area), view.offset, *steps))
        return self.is_paired and is_aligned and view.shape[-1] > 1 and view.strides[-1] == view.dtype.itemsize

    def streams(self, view: View) -> bool:
        is_shared = self._phase.form == "by_field" and self._turn is not None and len(self._turn.outgoing) > 1
        return (
            self._turn is not None
            and view.shape == self._turn.shape
            and not is_shared
            and self.is_paired == self.lies_in_pairs(view)
        )

    # The pointwise work

    def _new_point(self) -> Point:
        assert self._turn
        scale, is_alone = None, self._phase.form == "pointwise"
        if self._turn.incoming and self._turn.scale != 1:
            bits = int.from_bytes(self._kernel.real.type(self._turn.scale).tobytes(), "little")
            scale = self._kernel.member((self._number, "scale"), "Real", bits)
        return Point(self._graph, self._turn, self, ("read({}, 0)" if is_alone else "in[{}]").format, scale)

    def _works(self) -> list[str]:
        """For each `Work`, its struct with what is fixed along the line, and `begin`, `fetch` and `point`."""
        assert self._turn
        if self._phase.form != "by_field":
            return [self._work(0, self._turn.outgoing)]
        works = [self._work(field, [node]) for field, node in enumerate(self._turn.outgoing)]
        choices = [f"if (field == {field}) return with(Work{field}());" for field in range(1, len(works))]
        return [
            *works,
            _block("template <class With>\nDEVICE void choose(With with) const", [*choices, "with(Work0());"]),
        ]

    def _work(self, number: int, outgoing: Sequence[int]) -> str:
        turn, point, is_alone = self._turn, self._new_point(), self._phase.form == "pointwise"
        assert turn
        roots = outgoing if self._phase.form == "by_field" else turn.roots
        needed = self._graph.needed(roots, turn.is_given)
        fixed, beginning = point.fetch([node for node in fixed_along(turn, self._axis) if node in needed], "fixed")
        members, filling = point.fetch(fetched_early(self._graph, turn, roots, self._axis), "fetched")
        for field, node in enumerate(outgoing):
            value = point.as_field(node)
            for old in turn.incoming[field : field + 1] if is_alone else ():  # which may lie in the same place
                point.names(old)
            point.lines.append(f"write(locate({field}, 0), {value});" if is_alone else f"out[{field}] = {value};")
        for view, node in turn.stores:
            point.store(view, node)
        for total, (_, sink) in enumerate(turn.totals):
            names = point.names(sink.node)
            point.lines += (f"totals.t{total} = np::{sink.fold}_(totals.t{total}, {name});" for name in names)
        rounds = f"static constexpr int kRounds = {rounds_of(self._graph, self._phase, roots)};"
        text = _block(f"struct Work{number}", [rounds, *fixed, _block("struct Fetched", members, ";")], ";")
        work, fetched = f"Work{number}& fixed", f"Work{number}::Fetched& fetched"
        text += _block(f"DEVICE void begin({work}) const", beginning)
        text += _block(f"DEVICE void fetch(unsigned i, {fetched}) const", filling)
        parameters = f"unsigned i, const {work}, const {fetched}, const Complex* in, Complex* out, Totals& totals"
        return text + _block(f"DEVICE void point({parameters}) const", point.lines)

    def _totals(self) -> str:
        assert self._turn
        members, lines = [], []
        for number, ((_, sink), partials) in enumerate(zip(self._turn.totals, self.placed.partials, strict=True)):
            dtype = self._graph.nodes[sink.node].dtype
            kind, name = c_type(dtype), f"t{number}"
            members.append(f"{kind} {name} = {literal(identity(sink.fold or '', dtype), dtype)};")
            lines.append(
                f"{name} = fold_block<kThreads>({name}, []({kind} a, {kind} b) {{ return np::{sink.fold}_(a, b); }});"
            )
            place = f"(({kind}*){self._kernel.address(*partials)})[Index(task.slice) * {self.count} + task.number]"
            lines.append(f"if (threadIdx.x == 0) {place} = {name};")
        return _block(
            "struct Totals", [*members, _block("DEVICE void store(const Context& c, const Task& task)", lines)], ";"
        )
