"""The free ranges of a segment."""

from __future__ import annotations

import bisect


class Gaps:
    """The free ranges of a segment, handed out by best fit in a time that does not depend on their number.

    The same calls in the same order give the same offsets on every rank.
    """

    def __init__(self, nbytes: int) -> None:
        self._total = self._free = nbytes
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._starts_by_size: dict[int, dict[int, None]] = {}
        self._sizes: list[int] = []
        """The gaps' distinct sizes, sorted. They are few: n of them take up at least n² / 2 units."""
        self._add(0, nbytes)

    @property
    def is_all_free(self) -> bool:
        return self._free == self._total

    def take(self, nbytes: int) -> int | None:
        """The offset of that many bytes, or None if no gap holds them."""
        place = bisect.bisect_left(self._sizes, nbytes)
        if place == len(self._sizes):
            return None
        start, _ = self._starts_by_size[self._sizes[place]].popitem()
        stop = self._remove(start)
        if start + nbytes < stop:
            self._add(start + nbytes, stop)
        self._free -= nbytes
        return start

    def give_back(self, offset: int, nbytes: int) -> None:
        """Free a range, and merge it with the gaps on either side."""
        start, stop = self._start_of.get(offset, offset), offset + nbytes
        if start < offset:
            self._remove(start)
        self._add(start, self._remove(stop) if stop in self._stop_of else stop)
        self._free += nbytes

    def _add(self, start: int, stop: int) -> None:
        self._stop_of[start], self._start_of[stop] = stop, start
        if stop - start not in self._starts_by_size:
            bisect.insort(self._sizes, stop - start)
        self._starts_by_size.setdefault(stop - start, {})[start] = None

    def _remove(self, start: int) -> int:
        """Remove the gap that begins at `start`, and return its end."""
        stop = self._stop_of.pop(start)
        del self._start_of[stop]
        starts = self._starts_by_size[stop - start]
        starts.pop(start, None)
        if not starts:
            del self._starts_by_size[stop - start]
            del self._sizes[bisect.bisect_left(self._sizes, stop - start)]
        return stop
