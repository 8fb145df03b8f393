"""Moving the ranks' blocks to or from a file, one piece at a time through one staging buffer."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from shmem import _host
from shmem._device.arrays import FLAT, Array, Buffer, Move
from shmem._device.backends import GpuBackend
from shmem._device.operands import Operands
from shmem._engine.entry import Call
from shmem._protocol.signature import Signature
from shmem._waiting.progress import Steps
from shmem.layout._blocks import Block, Decomposition, extents
from shmem.layout._files import npy
from shmem.layout._files.access import Access, File
from shmem.layout._files.pieces import Pieces, StoredBlocks, first_element, run_length, within
from shmem.layout._redistribution import Redistribution

PIECE_BYTES = 16 << 20
SHORT_RUN_BYTES = 1 << 20
"""If a block lies in the file in shorter runs, ranks first trade data, so that every access is a whole piece."""


def _is_unreachable(buffer: Buffer) -> bool:
    """Whether it is an ordinary NumPy array under a GPU backend."""
    return not buffer.address and buffer.nbytes > 0


class BlockMover:
    """Moves this rank's `array` to a file or from it, for one save or load."""

    def __init__(
        self, access: Access, blocks: Decomposition, header: npy.Header, array: Array, *, saving: bool
    ) -> None:
        self._access, self._call, self._header, self._saving = access, access.call, header, saving
        self._blocks = StoredBlocks(blocks, header.shape[: -len(blocks.shape)], header.fortran_order)
        self._own = self._blocks.block_of(access.state.rank)
        self._array = array.T if header.fortran_order else array
        self._itemsize = header.dtype.itemsize
        self._operands = Operands(self._call.backend, self._call.stream)
        self._staging: Array = None

    def run(self, file: File) -> Steps[None]:
        """Write or read all of the block. Collective."""
        state, shape = self._call.state, self._blocks.shape
        if self._header.end == self._header.offset:
            return
        yield from state.settle(self._call.stream)
        nbytes = PIECE_BYTES if self._saving else PIECE_BYTES // 4  # what is read is passed on from the cache
        limit, run = max(nbytes // self._itemsize, 1), run_length(self._own, shape)
        short = state.size > 1 and 0 < run * self._itemsize < SHORT_RUN_BYTES
        trading = yield from state.anyone(self._call.op.label, short)
        pieces = Pieces(tuple(map(range, shape)) if trading else self._own, shape, limit) if trading or run else None
        self._staging = yield from self._access.attempt(lambda: self._allocate(pieces.largest if pieces else 0))
        if trading and pieces:
            yield from self._in_two_phases(file, pieces)
        else:
            yield from self._access.for_each(functools.partial(self._move_own, file), iter(pieces or ()))

    def _move_own(self, file: File, piece: Block) -> None:
        part = self._array[within(piece, self._own)]
        if isinstance(part, np.ndarray) and part.flags.c_contiguous:
            self._read_or_write(file, piece, part)
            return
        staged = self._stage(piece)
        if self._saving:
            self._copy(staged, part)
        self._read_or_write(file, piece, staged)
        if not self._saving:
            self._copy(part, staged)

    def _in_two_phases(self, file: File, pieces: Pieces) -> Steps[None]:
        """In each round a rank accesses one piece, whose parts come from their owners or go to them."""
        state, attempt = self._call.state, self._access.attempt
        current: list[Call] = []  # each round is a call of its own, so that only the latest exchange is kept
        self._call.keep(current)
        for dealt in pieces.rounds(state.size):
            piece = dealt.block_of(state.rank)
            staged = self._stage(piece)
            if not self._saving:
                yield from attempt(functools.partial(self._read_or_write, file, piece, staged))
            current[:] = [Call(state, self._call.op, self._call.stream)]
            yield from (yield from attempt(functools.partial(self._trade, current[0], dealt, staged)))
            if self._saving:
                yield from attempt(functools.partial(self._read_or_write, file, piece, staged))

    def _trade(self, call: Call, dealt: Decomposition, staged: Array) -> Steps[None]:
        """Compiles one round's exchange between the blocks and the pieces, and returns its steps."""
        block, piece = call.take(self._array, "a"), call.take(staged, "a")
        source, target = (self._blocks, dealt) if self._saving else (dealt, self._blocks)
        dst, src = (piece, block) if self._saving else (block, piece)
        plan = Redistribution(call.state.rank, source, target)
        schedule = plan.schedule(self._itemsize, dst.array.strides, src.array.strides)
        schedule.streaming = not self._saving and block.nbytes > PIECE_BYTES  # so that the piece stays cached
        unpacks: list[Move] = []
        if _is_unreachable(block):  # a stand-in for all of it would be a second copy, so only these boxes get one
            boxes = schedule.sends if self._saving else schedule.receives
            *starts, total = itertools.accumulate((box.nbytes for box in boxes), initial=0)
            packed, flat = call.take(self._allocate(total // self._itemsize), "a"), []
            for box, start in zip(boxes, starts, strict=True):
                flat.append(box._replace(shape=_host.Shape((), (), 1, start)))
                unpacks.append(((block.pointer, box.shape, 0), (packed.pointer, FLAT, start), box.nbytes))
            if self._saving:
                _host.copy([(in_pack, in_block, nbytes) for in_block, in_pack, nbytes in unpacks])
                schedule.sends, src, unpacks = flat, packed, []
            else:
                schedule.receives, schedule.exposed, dst = flat, False, packed
        exchange = call.exchange(schedule, Signature(call.op), dst, src)

        def steps() -> Steps[None]:
            yield from exchange
            yield from call.state.settle(call.stream)
            _host.copy(unpacks)

        return steps()

    def _allocate(self, count: int) -> Array:
        """Host memory that the backend can reach."""
        backend = self._call.backend
        return (backend.pinned_temporary if isinstance(backend, GpuBackend) else np.empty)((count,), self._array.dtype)

    def _stage(self, piece: Block) -> Array:
        """The staging buffer in the shape of a piece."""
        return self._staging[: math.prod(extents(piece))].reshape(extents(piece))

    def _copy(self, dst: Array, src: Array) -> None:
        if isinstance(dst, np.ndarray) and isinstance(src, np.ndarray):
            raw = np.dtype((np.void, self._itemsize))  # with the padding between fields
            dst.view(raw)[...] = src.view(raw)
        else:
            self._operands.copy(self._operands.take(dst, "dst"), self._operands.take(src, "src"))
            self._call.backend.finish(self._call.stream)

    def _read_or_write(self, file: File, piece: Block, data: Array) -> None:
        """`data` is a contiguous NumPy array."""
        if not data.size:
            return
        header, flat = self._header, data.reshape(-1)
        offset = header.offset + first_element(piece, self._blocks.shape) * self._itemsize
        with self._access.time_limit():
            (file.write if self._saving else file.read)(offset, flat.view(np.uint8))
        if not self._saving:
            npy.convert_byte_order(flat, header.dtype)
