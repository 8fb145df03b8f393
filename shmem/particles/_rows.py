"""Local copies between chosen rows of an array and packed ones, by a kernel or on the host."""

from __future__ import annotations

import math

import numpy as np

from shmem import _host
from shmem._device import kernels
from shmem._device.backends import Backend

_TILE_ROWS, _TILE_WORDS, _TILE_BYTES = 2048, 8192, 32 << 10  # the most that a block of the kernel takes
_WORDS = {**kernels.UNSIGNED, 16: "uint4"}


class Rows:
    """Rows of `width` bytes that lie `pitch` apart, from `address` on. They are taken, or with `filled` put in place.

    `alignment` is a number that divides the address of all packed rows. Once this is made, a move needs no memory.
    """

    def __init__(self, backend: Backend, address: int, pitch: int, width: int, alignment: int, *, filled: bool) -> None:
        self._address, self._filled, self._kernel, word = address, filled, None, 1
        if backend.cupy and width:
            word = math.gcd(address, pitch, width, alignment, 16)
            text = kernels.source(
                "particles/rows.hip", WORD=_WORDS[word], THREADS=kernels.THREADS, TILE_ROWS=_TILE_ROWS
            )
            self._kernel = kernels.load(backend, text, "put_rows" if filled else "take_rows")
        self._pitch, self._width = pitch // word, width // word
        self._tile = min(_TILE_ROWS * self._width, _TILE_WORDS, _TILE_BYTES // word)

    def move(self, packed: int, count: int, index: int, skipped: int = -1) -> None:
        """Moves `count` rows, on the current stream. `packed` and `index` are addresses, the latter of int64 rows.

        They are the rows that the index lists, or else all but its `skipped` ones, which are in rising order.
        """
        if not (total := count * self._width):
            return
        to, source = (self._address, packed) if self._filled else (packed, self._address)
        if self._kernel is None:
            move = _host.put_rows if self._filled else _host.take_rows
            move(to, source, self._pitch, self._width, count, index, skipped)
            return
        numbers = map(np.int64, (self._pitch, self._width, total, self._tile))
        arguments = np.uint64(to), np.uint64(source), *numbers, np.uint64(index), np.int64(skipped)
        self._kernel((-(-total // self._tile),), (kernels.THREADS,), arguments)
