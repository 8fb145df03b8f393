"""The clock of every time limit on the host. It stands still while the process is suspended."""

from __future__ import annotations

import time

LONGEST_GAP = 0.5
"""Seconds. Waits and the watchdog thread read the clock more often, so a longer gap is a suspension."""

_latest = (time.monotonic(), 0.0)  # the real and the counted time, in one object so that threads need no lock


def now() -> float:
    """Seconds since an arbitrary start, in which a gap between two readings counts as `LONGEST_GAP` at most."""
    global _latest
    before, counted = _latest
    real = time.monotonic()
    gap = real - before
    counted += gap if gap < LONGEST_GAP else LONGEST_GAP
    _latest = real, counted
    return counted
