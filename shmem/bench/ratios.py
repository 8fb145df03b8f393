"""The sweep's rows as ratios between contenders, and their summary."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from shmem.bench.report import Report, Row

DEFAULT, TUNED = "shmem", "shmem, tuned"
DIRECTIONS = ("forward", "backward")
_NAMED = 5  # of the worst shapes


class Shape(NamedTuple):
    """An array of the sweep, as its rows name it."""

    lengths: tuple[int, ...]
    dtype: str
    pencils: bool

    def __str__(self) -> str:
        """As `--shapes` takes it."""
        return f"{'x'.join(map(str, self.lengths))}:{self.dtype}" + ":pencils" * self.pencils


def library(rows: Sequence[Row]) -> str:
    """Return the name of the sweep's contender that is not shmem, or an empty string."""
    return next((row.contender for row in rows if row.suite == "sweep" and row.contender not in (DEFAULT, TUNED)), "")


def by_shape(rows: Sequence[Row], ours: str, theirs: str, directions: Sequence[str] = DIRECTIONS) -> dict[Shape, float]:
    """Return one contender's time over another's, each summed over `directions`.

    A shape is left out unless all of those times were measured, with right results.
    """
    seconds: dict[Shape, dict[tuple[str, str], float]] = {}
    for row in rows:
        if row.suite == "sweep" and row.seconds and not row.wrong:
            array, cut, direction = row.case.split(", ")
            lengths, dtype = array.split()
            shape = Shape(tuple(map(int, lengths.split("x"))), dtype, cut.endswith("pencils"))
            seconds.setdefault(shape, {})[row.contender, direction] = row.seconds
    return {
        shape: sum(own[ours, way] for way in directions) / sum(own[theirs, way] for way in directions)
        for shape, own in seconds.items()
        if all((name, way) in own for name in (ours, theirs) for way in directions)
    }


def summarize(report: Report) -> None:
    """Print the geometric mean and the worst of each ratio, and name the worst shapes. Nothing without a sweep."""
    peer = library(report.rows)
    name = peer.partition(",")[0]
    ratios = {
        f"shmem / {name}": by_shape(report.rows, DEFAULT, peer),
        **{f"shmem / {name}, {way}": by_shape(report.rows, DEFAULT, peer, [way]) for way in DIRECTIONS},
        "default / tuned": by_shape(report.rows, DEFAULT, TUNED),
        "tuned / default": by_shape(report.rows, TUNED, DEFAULT),
    }
    ratios = {title: found for title, found in ratios.items() if found}
    if not ratios:
        return
    report.say(f"\n{'sweep: forward and backward':32}{'shapes':>7}{'geometric mean':>16}{'worst':>8}")
    for title, found in ratios.items():
        mean, worst = statistics.geometric_mean(found.values()), max(found, key=found.__getitem__)
        report.say(f"  {title:30}{len(found):7}{mean:16.2f}{found[worst]:8.2f}  {worst}")
    for title in (f"shmem / {name}", "default / tuned"):
        if found := ratios.get(title, {}):
            report.say(f"the worst of {title}:")
            for shape in sorted(found, key=found.__getitem__, reverse=True)[:_NAMED]:
                report.say(f"  {found[shape]:6.2f}  {shape}")
