"""Moving an array between two ways of cutting it into blocks, as one exchange."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shmem._device.arrays import Buffer, c_strides
from shmem._engine.exchange import Exchange
from shmem._engine.state import TeamState
from shmem._protocol.schedule import Box, Schedule
from shmem.layout._blocks import Block, Decomposition, common, extents

_CACHED = 8  # exchanges, for arrays of different strides or leading axes


def _corner(part: Block, whole: Block) -> list[int]:
    return [p.start - w.start for p, w in zip(part, whole, strict=True)]


class Redistribution:
    """Names only the ranks whose blocks meet this rank's. Arrays may have further leading axes."""

    def __init__(self, state: TeamState, source: Decomposition, target: Decomposition, itemsize: int) -> None:
        self._state, self._itemsize = state, itemsize
        self._source, self._target = source.block_of(state.rank), target.block_of(state.rank)
        self._receivers, self._senders = list(target.overlapping(self._source)), list(source.overlapping(self._target))
        self._exchanges: dict[object, Exchange] = {}

    def schedule(
        self,
        batch: Sequence[int],
        dst_strides: Sequence[int],
        src_strides: Sequence[int],
        strides_of: Callable[[Block], Sequence[int]] | None = None,
    ) -> Schedule:
        """`strides_of` gives the strides that senders expect of a rank's destination: by default, C order."""
        itemsize, leading = self._itemsize, tuple(map(range, batch))
        source, target = leading + self._source, leading + self._target
        expected = strides_of or (lambda block: c_strides(extents(block), itemsize))
        sends, receives = [], []
        for peer, block in self._receivers:
            part = common(source, theirs := leading + block)
            remote = _corner(part, theirs), expected(theirs)
            sends.append(Box.within(peer, extents(part), itemsize, _corner(part, source), src_strides, remote))
        for peer, block in self._senders:
            part = common(target, leading + block)
            receives.append(Box.within(peer, extents(part), itemsize, _corner(part, target), dst_strides))
        exposed = all(a == b for a, b, n in zip(dst_strides, expected(target), target, strict=True) if len(n) > 1)
        return Schedule(sends, receives, strided=True, exposed=exposed)

    def exchange(self, dst: Buffer, src: Buffer) -> Exchange:
        """`compile` for two arrays, whose shapes the caller has checked."""
        return self.compile(src.array.shape[: -len(self._source)], dst.array.strides, src.array.strides)

    def compile(self, batch: tuple[int, ...], dst_strides: tuple[int, ...], src_strides: tuple[int, ...]) -> Exchange:
        """The exchange for arrays with these leading axes and strides. The latest few are kept."""
        key = batch, dst_strides, src_strides
        if key not in self._exchanges:
            if len(self._exchanges) >= _CACHED:
                self._exchanges.clear()
            self._exchanges[key] = Exchange(self._state, self.schedule(*key))
        return self._exchanges[key]
