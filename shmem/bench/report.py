"""Results and their setting: as rows, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import shlex
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shmem
from shmem import system

MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


@dataclass
class Row:
    """The result of one contender in one case."""

    suite: str
    case: str
    contender: str
    nbytes: int
    """What a rank sends in a call."""
    seconds: float | None = None
    """The median of the samples."""
    ratio: float | None = None
    """`seconds` over that of the case's first row: above 1, shmem is faster."""
    samples: list[float] = field(default_factory=list)
    calls: int = 0
    wrong: int = 0
    skipped: str = ""
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    details: str = ""
    """Saved, but too long to print."""


def describe_setting(world: shmem.Team) -> dict[str, Any]:
    """Say where a run takes place, so that a reader can judge its figures. Collective; complete on rank 0 only."""
    device, here = world.device, system.describe_rank(world)
    ranks = world.comm.gather(dataclasses.replace(here, routes=[])) or [here]
    setting: dict[str, Any] = {
        "command": shlex.join(["python", "-m", "shmem.bench", *sys.argv[1:]]),
        "versions": f"shmem {shmem.__version__}, Python {platform.python_version()}, "
        f"{device.xp.__name__} {device.xp.__version__}",
        "mpi": system.describe_mpi().library,
        "backend": device.backend,
        "device": device.name,
        "processor": system.processor_name(),
        "ranks": world.size,
        "nodes": len({rank.node for rank in ranks}),
        "cores_in_use": len({(rank.host, core) for rank in ranks for core in rank.cores}),
        "routes": ", ".join(sorted({route.route for route in here.routes})),
    }
    if device.backend != "host":
        setting["gpu_aware_mpi"] = system.describe_world(world).mpi_takes_arrays
        setting["ranks_per_gpu"] = max(len(rank.gpu_shared_by) for rank in ranks)
        setting["side_by_side"] = world.kernels_can_wait
        if MPS_SHARE in os.environ:
            setting["mps_percentage"] = os.environ[MPS_SHARE]
    return setting


def bytes_text(nbytes: float) -> str:
    """Format a size, such as `4 KiB`."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:.4g} {unit}"
    return f"{nbytes:.0f} B"


def _time_text(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:.{3 if seconds * scale < 10 else 1}f} {unit}"


def _line(row: Row) -> str:
    if row.seconds is None:
        return f"  {row.contender:40}skipped: {row.skipped}"
    spread = f"{min(row.samples) / row.seconds - 1:+.0%} {max(row.samples) / row.seconds - 1:+.0%}"
    rate = f"{row.nbytes / row.seconds / 1e9:.2f}" if row.nbytes else ""
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}x"
    check = f"{row.wrong} WRONG" if row.wrong else "ok"
    figures = ", ".join(
        f"{name.removesuffix('_bytes').replace('_', ' ')} "
        + (bytes_text(value) if name.endswith("_bytes") else f"{value:.2f}")
        for name, value in row.figures.items()
    )
    line = f"  {row.contender:40}{_time_text(row.seconds):>11}{spread:>13}{rate:>11}{ratio:>10}  {check}  {figures}"
    return "\n".join([line.rstrip(), *textwrap.indent(row.note, " " * 6).splitlines()])


class Report:
    """Prints and saves each row as it comes, so that a run cut short loses nothing. Only one rank does so."""

    def __init__(self, setting: dict[str, Any], *, speaks: bool = True, path: Path | None = None) -> None:
        self.setting, self._speaks, self._path = setting, speaks, path
        self.rows: list[Row] = []
        for name, value in setting.items():
            self.say(f"{name.replace('_', ' ') + ':':20}{value}")
        self.say(f"\n{'':42}{'median':>11}{'min, max':>13}{'GB/s/rank':>11}{'/ shmem':>10}  check")

    @classmethod
    def load(cls, path: Path) -> Report:
        """Read and print a file that `--json` saved. Any other file is a `ValueError`."""
        try:
            saved = json.loads(path.read_text())
            setting, rows = dict(saved["setting"]), [Row(**row) for row in saved["rows"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file saved by --json: {error}") from error
        report = cls(setting)
        for row in rows:
            report.add(row)
        return report

    def add(self, row: Row) -> None:
        if not self.rows or (self.rows[-1].suite, self.rows[-1].case) != (row.suite, row.case):
            self.say(f"{row.suite}: {row.case}")
        self.rows.append(row)
        self.say(_line(row))
        if self._speaks and self._path:
            saved = {"setting": self.setting, "rows": [vars(row) for row in self.rows]}
            self._path.write_text(json.dumps(saved, indent=1) + "\n")

    def say(self, text: str) -> None:
        """Print a line that is not saved."""
        if self._speaks:
            print(text, flush=True)
