"""Whether shmem is right and fast on this machine. Start it as you start your program, under mpirun or srun.

It runs every operation on every route that the job has, or only on the one that SHMEM_TRANSPORT names. The exit
status is 1 if a check fails.
"""

from __future__ import annotations

import argparse
import dataclasses
import faulthandler
import json
import math
import os
import sys
import time
import warnings
from typing import Any

import shmem
from shmem import system
from shmem.check import arrays, coherence, operations, page, speed
from shmem.check.runner import FAILED, Result, Runner
from shmem.check.trial import Limits, Trial
from shmem.info import facts

_CHECKS = operations.CHECKS | arrays.CHECKS | coherence.CHECKS | speed.CHECKS


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m shmem.check", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run the checks whose names hold one of these words")
    parser.add_argument("--rounds", type=int, default=2000, help="at most, in each check of coherence (%(default)s)")
    parser.add_argument("--limit", type=float, default=40, metavar="SECONDS", help="of each wait (%(default)s)")
    parser.add_argument("--folder", help="one that all hosts share, in which save and load are tried")
    options = parser.parse_args()
    if not 0 < options.limit < math.inf or options.rounds < 1:
        parser.error("--limit and --rounds must be positive numbers")
    if options.folder is not None and not os.path.isdir(options.folder):
        parser.error(f"--folder: {options.folder} is no folder")
    for word in options.only or ():
        if not any(word.lower() in name.lower() for name in _CHECKS):
            parser.error(f"--only: no check has {word!r} in its name. They are: {'; '.join(_CHECKS)}")
    return options


def _other_routes(job: dict[str, Any]) -> list[str]:
    """Return the routes that a job could be told to take, beyond the one that it takes anyway."""
    possible = ["mpi", "staged"] if job["mpi_takes_arrays"] else ["staged"]
    return [route for route in possible if job["ranks"] > 1 and job["routes"] != [route]]


def _check(options: argparse.Namespace, caught: list[warnings.WarningMessage]) -> bool:
    began, prints = time.monotonic(), system.MPI.COMM_WORLD.rank == 0
    report: dict[str, Any] = {"versions": facts.versions(), "settings": system.variables(), "job": None}
    results: list[Result] = []

    def finish() -> bool:
        failures = [result for result in results if result.outcome == FAILED]
        for failure in failures:
            failure.remedy = page.remedy(failure, results, report)
        texts, seconds = list(dict.fromkeys(str(warning.message) for warning in caught)), time.monotonic() - began
        report.update(results=[*map(dataclasses.asdict, results)], warnings=texts, seconds=seconds, passed=not failures)
        if prints:
            print(json.dumps(report) if options.json else page.render_results(results, texts, seconds), flush=True)
        return not failures

    def on_hang(result: Result) -> None:
        results.append(result)
        finish()

    def describe(trial: Trial) -> None:
        report["job"] = page.describe_job(trial.world)

    runner = Runner(Limits(options.limit, options.rounds, options.folder), on_hang)
    first = "".join(report["settings"].get("SHMEM_TRANSPORT", "").split()).lower() or "auto"
    results += [result for result in runner.run(first, {"init": describe}) if result.outcome == FAILED]
    if prints and not options.json:
        print(page.render_job(report), flush=True)  # now, since a faulty MPI or driver may crash the job
    if results:
        return finish()

    words = [word.lower() for word in options.only or [""]]
    chosen = {name: check for name, check in _CHECKS.items() if any(word in name.lower() for word in words)}
    for route in [first, *(_other_routes(report["job"]) if first == "auto" else ())]:
        taken = report["job"]["routes"] if route == first else [route]
        if prints and report["job"]["backend"] != "host" and "mpi" in taken:
            print("MPI now gets device memory. If the job crashes, set SHMEM_GPU_AWARE_MPI=0.", file=sys.stderr)
        checks = {name: check for name, check in chosen.items() if route == first or name not in speed.CHECKS}
        for result in runner.run(route, checks):
            results.append(result)  # one by one, so that a hang finds them
        if prints:  # a crash on the next route leaves no page
            print(f"transport={route}: {page.tally([r for r in results if r.route == route])}", file=sys.stderr)
    return finish()


def main() -> int:
    options = _parse()
    faulthandler.enable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            return int(not _check(options, caught))
        except shmem.UnsupportedError as error:  # MPI does not start
            print(json.dumps({"passed": False, "error": str(error)}) if options.json else f"FAILED: {error}")
            return 1


if __name__ == "__main__":
    sys.exit(main())
