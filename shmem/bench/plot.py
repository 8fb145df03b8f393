"""Results as a picture: a panel for each suite of each run."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from shmem.bench import ratios
from shmem.bench.options import DTYPES
from shmem.bench.report import Report, Row

_BY_SIZE = ("alltoall", "collectives")
_COLOURS = (*(f"C{i}" for i in range(10)), "indigo", "gold", "lightgreen", "salmon", "teal", "tan", "magenta")


def _subject(row: Row) -> str:
    """Rows with one subject share a panel. Each collective has its own."""
    return row.case.partition(",")[0] if row.suite == "collectives" else row.suite


def _title(subject: str, setting: dict[str, Any]) -> str:
    title = f"{subject}: {setting['ranks']} ranks, {setting['device']}\n{setting['mpi']}"
    if setting.get("ranks_per_gpu", 1) > 1:
        how = "side by side" if setting["side_by_side"] else "time-sliced"
        title += f"; {setting['ranks_per_gpu']} ranks share one GPU, {how}"
    return title


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _times(rows: Sequence[Row], scale: float) -> tuple[list[float], list[list[float]]]:
    """Medians, and their distances to the fastest and the slowest sample."""
    medians = [(row.seconds or 0) * scale for row in rows]
    ends = [[end(row.samples) * scale for row in rows] for end in (min, max)]
    return medians, [[abs(time - median) for time, median in zip(end, medians, strict=True)] for end in ends]


def _curves(rows: list[Row], title: str, colours: dict[str, str], axes: Any) -> None:
    for name in _unique(row.contender for row in rows):
        own = sorted((row for row in rows if row.contender == name), key=lambda row: row.nbytes)
        width = 2.5 if name == "shmem" else 1.2
        sizes = [row.nbytes for row in own]
        axes.errorbar(sizes, *_times(own, 1e6), label=name, color=colours[name], marker="o", ms=3, lw=width, capsize=2)
    axes.set(xscale="log", yscale="log", ylabel="µs per call", title=title)
    ticks = {row.nbytes: row.case for row in rows}
    axes.set_xticks(list(ticks), [case.removesuffix(" per peer").rpartition(", ")[2] for case in ticks.values()])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("size" if _subject(rows[0]) in ("allreduce", "broadcast") else "size per peer")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _bars(rows: list[Row], title: str, colours: dict[str, str], axes: Any) -> None:
    cases = _unique(row.case for row in rows)
    places = [i + 1.5 * cases.index(row.case) for i, row in enumerate(rows)]
    scale, unit = (1e3, "ms") if max(row.seconds or 0 for row in rows) > 1e-3 else (1e6, "µs")
    medians, spread = _times(rows, scale)
    bars = axes.barh(places, medians, xerr=spread, color=[colours[row.contender] for row in rows])
    axes.bar_label(bars, [f"{median:.3g}" for median in medians], padding=3, fontsize="small")
    axes.set_yticks(places, [row.contender for row in rows], fontsize="small")
    for case in cases:
        top = min(place for place, row in zip(places, rows, strict=True) if row.case == case)
        axes.text(0.01, top - 0.6, case, transform=axes.get_yaxis_transform(), fontsize="small", weight="bold")
    axes.set(xlabel=f"{unit} per call", title=title, ylim=(places[-1] + 1, -1.8))
    axes.margins(x=0.12)
    if max(medians) > 20 * min(medians):
        axes.set_xscale("log")


def _shapes(rows: list[Row], title: str, colours: dict[str, str], axes: Any) -> None:
    """Each shape of the sweep as a point: its time as a multiple of the library's, forward and backward together."""
    library = ratios.library(rows)
    found = ratios.by_shape(rows, ratios.DEFAULT, library)
    for (i, dtype), (ndim, marker) in itertools.product(enumerate(DTYPES), [(2, "s"), (3, "o")]):
        own = [shape for shape in found if shape.dtype == dtype and len(shape.lengths) == ndim]
        if own:
            points = [math.prod(shape.lengths) for shape in own]
            style = {"marker": marker, "edgecolors": f"C{i}", "facecolors": f"C{i}" if ndim == 3 else "none"}
            axes.scatter(points, [found[shape] for shape in own], label=f"{ndim}-D {dtype}", linewidths=1.5, **style)
    mean, worst = statistics.geometric_mean(found.values()), max(found, key=found.__getitem__)
    axes.axhline(1, color="black", lw=1)
    axes.axhline(mean, color="grey", lw=1, ls="--", label=f"geometric mean {mean:.2f}")
    axes.set_xscale("log", base=2)
    axes.set(ylabel=f"shmem / {library.partition(',')[0]}, forward and backward", title=title)
    axes.set(xlabel=f"points; the worst of {len(found)} shapes is {worst}, at {found[worst]:.2f}")
    axes.set_ylim(0, 1.1 * max(found[worst], 1))
    axes.grid(alpha=0.3)
    axes.legend(
        fontsize="small",
        ncols=5,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.14),
        columnspacing=0.6,
        handletextpad=0.2,
        frameon=False,
    )


def _startup(reports: Sequence[Report], value: Callable[[Row], float], label: str, axes: Any) -> None:
    lines: dict[str, list[tuple[int, float]]] = {}
    for report in reports:
        for row in report.rows:
            if row.suite == "startup":
                name = f"{row.contender}, {report.setting['backend']}"
                lines.setdefault(name, []).append((report.setting["ranks"], value(row)))
    for name, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=name)
    axes.set(xlabel="ranks", ylabel=label, title="startup")
    axes.legend(fontsize="small")


def draw(reports: Sequence[Report], path: Path) -> None:
    """Contenders with a wrong result are left out. The start-up of all runs goes into one pair of panels."""
    names = _unique(row.contender for report in reports for row in report.rows if row.samples)
    colours = dict(zip(names, itertools.cycle(_COLOURS), strict=False))
    panels: list[Callable[[Any], None]] = []
    for report in reports:
        right = [row for row in report.rows if row.samples and not row.wrong and row.suite != "startup"]
        for subject in _unique(map(_subject, right)):
            rows = [row for row in right if _subject(row) == subject]
            kind = _curves if rows[0].suite in _BY_SIZE and len({row.case for row in rows}) > 1 else _bars
            if ratios.by_shape(rows, ratios.DEFAULT, ratios.library(rows)):
                kind = _shapes
            panels.append(functools.partial(kind, rows, _title(subject, report.setting), colours))
    if any(row.suite == "startup" for report in reports for row in report.rows):
        panels += [
            functools.partial(_startup, reports, lambda row: row.seconds or 0, "seconds"),
            functools.partial(_startup, reports, lambda row: row.figures["host_bytes"] / 2**20, "host MiB per rank"),
        ]
    columns = 2 if len(panels) > 1 else 1
    lines = max(math.ceil(len(panels) / columns), 1)
    figure = Figure(figsize=(7 * columns, 5 * lines), layout="constrained")
    for i, panel in enumerate(panels):
        axes = figure.add_subplot(lines, columns, i + 1)
        panel(axes)
        axes.title.set_fontsize("medium")
    figure.savefig(path, dpi=120)
