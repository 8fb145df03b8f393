"""`Plan.resample`: the modes that two plans share go straight from block to block, and are scaled where they land."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmem._device.arrays import Array, Buffer, c_strides
from shmem._device.backends import Backend
from shmem._engine.entry import Call
from shmem._engine.program import DST, SRC, Program
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem._protocol.signature import Op, Signature, dtype_code, fingerprint
from shmem._routes.base import Context, Span
from shmem._waiting.progress import Steps
from shmem.errors import UnsupportedError
from shmem.fft import _operands
from shmem.fft._implementation import Batch, Implementation
from shmem.fft._planning.problem import real_dtype
from shmem.fft._planning.resampling import AxisRule, Run, WallTerms, check_alike, rules_between
from shmem.layout._blocks import Block, Decomposition, GridDecomposition, balanced_factors, common, extents
from shmem.layout._redistribution import corner_in

_Edit = tuple[tuple[object, ...], float]
"""An index into this rank's block, and its factor. With 0, what was there is not read."""


class _Hop(NamedTuple):
    """An exchange into these blocks, and the work on what has arrived."""

    blocks: Decomposition
    rules: Sequence[AxisRule]
    walls: tuple[int, WallTerms] | None = None
    """An axis that is whole in the blocks, and its terms."""


class _Resampling(Program):
    """Its further arrays are temporaries of a call. Its steps are given those, and then the result."""

    temporaries: list[int]
    """Their lengths in bytes."""


def prepare(call: Call, target: Implementation, source: Implementation, spectrum: object, out: object) -> Steps[Array]:
    backend, dtype = call.backend, target.problem.spectrum.dtype
    check_alike(source.problem, target.problem)
    if out is None:
        call.stay()
    given = call.take(spectrum, "spectrum")
    batch = _operands.leading_axes(given, "spectrum", source.output, dtype)
    if out is None:
        if call.captured:
            raise UnsupportedError("graph capture needs out=, since a replay cannot return a new array")
        with backend.current(), call.stream:
            out = backend.xp.empty((*batch, *target.output.shape), dtype)
    result = call.take(out, "out", written=True)
    if (found := _operands.leading_axes(result, "out", target.output, dtype)) != batch:
        raise ValueError(f"out has the leading axes {found}, and spectrum {batch}. They must have the same")
    is_direct = _operands.is_usable(call, result) and not result.overlaps(given)
    given, result = call.reach(given), call.reach(result, written=True)

    key = source.name, batch, given.array.strides, result.array.strides, is_direct
    program = call.compiled(
        key, lambda: _build(call, target, source, batch, result, given, is_direct=is_direct), target.resamplings
    )
    assert isinstance(program, _Resampling)
    if call.captured and program.temporaries:
        raise UnsupportedError("graph capture needs a call without temporaries, with a contiguous out of its own")
    temporaries = [call.temporary(nbytes) for nbytes in program.temporaries]
    arrays = [*(each.array.view(dtype) for each in temporaries), result.array]
    work = call.play(program, result, given, *temporaries, given=arrays)

    def steps() -> Steps[Array]:
        yield from work
        return out

    return steps()


def _build(
    call: Call,
    target: Implementation,
    source: Implementation,
    batch: Batch,
    result: Buffer,
    given: Buffer,
    *,
    is_direct: bool,
) -> Program:
    """Unless it `is_direct`, the result is made in a temporary and then copied."""
    state, form = call.state, target.problem.spectrum
    detail = f"{f'spectra with leading axes {batch}' if batch else 'a spectrum'} of {source.name} to {target.name}"
    signature = Signature(Op.RESAMPLE, dtype_code(form.dtype), math.prod(form.shape), fingerprint(detail))
    program = _Resampling(state, signature, detail)

    blocks, at, strides = source.output._blocks, Span(SRC), given.array.strides
    hops = _hops(state, blocks, target.output._blocks, rules_between(source.problem, target.problem))
    shapes = [(*batch, *extents(hop.blocks.block_of(state.rank))) for hop in hops]
    count = 2 if len(hops) > 1 else 0 if is_direct else 1  # hops take turns with two
    program.temporaries = [max(map(math.prod, shapes)) * form.dtype.itemsize] * count
    areas = [*(program.further() for _ in range(count)), Span(DST)]
    for number, (hop, shape) in enumerate(zip(hops, shapes, strict=True)):
        area = -1 if is_direct and hop is hops[-1] else number % 2
        program.exchange(_schedule(state.rank, blocks, hop, batch, form.dtype.itemsize, strides), areas[area], at)
        _add_local_work(program, hop, shape, area, form.dtype)
        blocks, at, strides = hop.blocks, areas[area], c_strides(shape, form.dtype.itemsize)
    if not is_direct:
        program.copy(Span(DST, result.shape), at, result.nbytes)
    return program


def _hops(state: TeamState, source: Decomposition, target: Decomposition, rules: Sequence[AxisRule]) -> list[_Hop]:
    """The hop between the two outputs, and a further hop for each axis of either plan that has wall terms."""
    before = [
        _Hop(_with_whole_axis(source, axis, state.size), list(map(AxisRule.unchanged, source.shape)), (axis, terms))
        for axis, rule in enumerate(rules)
        if (terms := rule.remove)
    ]
    unchanged = list(map(AxisRule.unchanged, target.shape))
    after = [
        _Hop(_with_whole_axis(target, axis, state.size), unchanged, (axis, terms))
        for axis, rule in enumerate(rules)
        if (terms := rule.restore)
    ]
    first, *others = *after, _Hop(target, unchanged)
    return [*before, first._replace(rules=rules), *others]


def _with_whole_axis(blocks: Decomposition, axis: int, size: int) -> Decomposition:
    """Those blocks, or if they cut the axis, a grid over the longest of the other axes."""
    if isinstance(blocks, GridDecomposition) and blocks.grid[axis] == 1:
        return blocks
    grid = [1] * len(blocks.shape)
    others = [other for other in range(len(grid)) if other != axis]
    for factor in balanced_factors(size, size.bit_length()):
        grid[max(others, key=lambda other: blocks.shape[other] / grid[other])] *= factor
    return GridDecomposition(blocks.shape, grid)


# The exchange


def _schedule(
    rank: int, source: Decomposition, hop: _Hop, batch: Batch, itemsize: int, strides: Sequence[int]
) -> Schedule:
    """From an array with those strides to a contiguous one."""

    def place(block: Block, box: Block) -> list[int]:
        return [0] * len(batch) + corner_in(block, box)

    def strides_of(block: Block) -> tuple[int, ...]:
        return c_strides((*batch, *extents(block)), itemsize)

    sends, receives = [], []
    old, new = source.block_of(rank), hop.blocks.block_of(rank)
    for runs in itertools.product(*(rule.runs for rule in hop.rules)):
        for peer, here, there, theirs in _meetings(old, hop.blocks, runs):
            remote = place(theirs, there), strides_of(theirs)
            sends.append(Box.within(peer, (*batch, *extents(here)), itemsize, place(old, here), strides, remote))
        for peer, here, _, _ in _meetings(new, source, [(to, origin) for origin, to in runs]):
            receives.append(Box.within(peer, (*batch, *extents(here)), itemsize, place(new, here), strides_of(new)))
    return Schedule(sends, receives, strided=True)


def _meetings(mine: Block, others: Decomposition, runs: Sequence[Run]) -> Iterator[tuple[int, Block, Block, Block]]:
    """Each peer that has modes of this rank's block, their box here and there, and the peer's block."""

    def shifted(box: Block, sign: int) -> Block:
        shifts = (sign * (there.start - here.start) for here, there in runs)
        return tuple(range(r.start + shift, r.stop + shift) for r, shift in zip(box, shifts, strict=True))

    region = shifted(common(mine, tuple(here for here, _ in runs)), 1)
    for peer, theirs in others.overlapping(region):
        box = common(region, theirs)
        yield peer, shifted(box, -1), box, theirs


# The work on what has arrived


def _add_local_work(program: Program, hop: _Hop, shape: tuple[int, ...], area: int, dtype: np.dtype[Any]) -> None:
    """`area` is the number of the array that the hop has filled, among those that the steps are given."""
    backend, edits = program.state.backend, _edits(hop.blocks.block_of(program.state.rank), hop.rules)
    axis, rows = 0, []
    if hop.walls:
        axis, terms = hop.walls[0] - len(hop.rules), hop.walls[1]
        rows = [
            [_line(backend, row.astype(real_dtype(dtype)), axis) for row in pair] for pair in zip(*terms, strict=True)
        ]

    def view(array: Array) -> Array:
        return array.reshape(-1)[: math.prod(shape)].reshape(shape)

    def work(context: Context) -> None:
        block, multiply = view(context.given[area]), backend.xp.multiply
        with np.errstate(all="ignore"):  # an error on one rank would come after the verdict
            for index, factor in edits:
                part = block[index]
                if factor:
                    part *= factor
                else:
                    part[...] = 0
            for read, written in rows:
                spare = view(context.given[0 if area else 1])  # the temporary that does not hold the block
                block += multiply(multiply(block, read, out=spare).sum(axis=axis, keepdims=True), written, out=spare)

    if math.prod(shape) and (edits or rows):
        program.call(work)


def _line(backend: Backend, values: Array, axis: int) -> Array:
    """An array of the backend that lies along that negative axis."""
    return backend.upload(values.reshape(-1, *[1] * (-1 - axis))).array


def _edits(block: Block, rules: Sequence[AxisRule]) -> list[_Edit]:
    """Zeros where nothing has arrived, and the factors for the rest."""
    kept = [[to for _, to in rule.runs] for rule in rules]
    found: list[tuple[Block, float]] = []
    for axis, runs in enumerate(kept):
        gaps = map(range, [0, *(run.stop for run in runs)], [*(run.start for run in runs), block[axis].stop])
        found += [((*box, *block[axis + 1 :]), 0.0) for box in itertools.product(*kept[:axis], gaps)]
    if (scale := math.prod(rule.scale for rule in rules)) != 1:
        found += [(box, scale) for box in itertools.product(*kept)]
    for axis, rule in enumerate(rules):
        found += [((*block[:axis], range(i, i + 1), *block[axis + 1 :]), factor) for i, factor in rule.ends.items()]

    edits: list[_Edit] = []
    for box, factor in found:
        if all(part := common(box, block)):
            slices = (slice(first, first + len(r)) for first, r in zip(corner_in(block, part), part, strict=True))
            edits.append(((..., *slices), factor))
    return edits
