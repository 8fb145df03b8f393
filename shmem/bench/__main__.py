"""Runs the suites that were asked for."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys
import time
from pathlib import Path

import shmem
from shmem import system
from shmem.bench import options, ratios
from shmem.bench.report import Report, describe_setting
from shmem.bench.run import FirstInit, Run, host_bytes


def _measure(chosen: argparse.Namespace) -> tuple[Report, bool]:
    """Run the suites. Return the results, and whether this rank is the one that prints them."""
    system.MPI.COMM_WORLD.Barrier()
    memory, start = host_bytes(), time.perf_counter()
    with shmem.init() as world:
        first_init = FirstInit(time.perf_counter() - start, host_bytes() - memory)
        report = Report(describe_setting(world), speaks=world.rank == 0, path=chosen.json)
        run = Run(world, chosen, report, first_init)
        with run.cleanup, world.device.high:
            for name in chosen.suites:
                importlib.import_module(f"shmem.bench.{name.replace('-', '_')}").suite(run)
                run.release()
        return report, world.rank == 0


def _load(path: Path) -> Report:
    report = Report.load(path)
    ratios.summarize(report)
    return report


def main(arguments: list[str] | None = None) -> None:
    chosen = options.parse(arguments)
    if chosen.plot and not importlib.util.find_spec("matplotlib"):
        sys.exit("shmem.bench: --plot needs matplotlib: pip install 'shmem[plot]'. Or save --json, and --load it later")
    if chosen.load:
        try:
            reports, speaks = [_load(path) for path in chosen.load], True
        except ValueError as error:
            sys.exit(f"shmem.bench: {error}")
    else:
        try:
            report, speaks = _measure(chosen)
        except shmem.UnsupportedError as error:
            sys.exit(f"shmem.bench: {error}")
        reports = [report]
    if chosen.plot and speaks:
        importlib.import_module("shmem.bench.plot").draw(reports, chosen.plot)
    wrong = [f"{row.contender} in {row.suite}, {row.case}" for report in reports for row in report.rows if row.wrong]
    if wrong and speaks:
        sys.exit(f"shmem.bench: wrong results from {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
