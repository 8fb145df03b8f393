"""The page that the check prints."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import shmem
from shmem import system
from shmem.check.runner import FAILED, PASSED, SKIPPED, Result

_MARKS = {PASSED: "ok", FAILED: "FAILED", SKIPPED: "-"}


def describe_job(world: shmem.Team) -> dict[str, Any]:
    """Return what a bug report needs to know of the job. Collective."""
    here, agreed = system.describe_rank(world), system.describe_world(world)
    remarks = [route.reason for route in here.routes if route.reason] + [
        here.why_no_gpu and f"no GPU: {here.why_no_gpu}",
        here.time_slices and "ranks time-slice a GPU, which is slow. Give each its own",
        here.gpu_is_far and "a GPU is far from its rank's cores. Set SHMEM_DEVICE=closest",
        here.crowded and "there are more ranks than cores, so the times say little",
        system.describe_mpi().thread_level_warning,
    ]
    ranks = world.comm.allgather((here.node, here.device_name, [route.route for route in here.routes], remarks))
    nodes, devices, routes, all_remarks = zip(*ranks, strict=True)
    backend = world.device.backend
    return {
        "ranks": world.size,
        "nodes": len(set(nodes)),
        "backend": backend,
        "runtime": None if backend == "host" else world.device.xp.cuda.runtime.runtimeGetVersion(),
        "devices": sorted(set(devices)),
        "mpi": system.describe_mpi().library,
        "mpi_takes_arrays": agreed.mpi_takes_arrays,
        "mpi_evidence": agreed.mpi_evidence,
        "routes": sorted(set().union(*routes)),
        "remarks": list(dict.fromkeys(remark for some in all_remarks for remark in some if remark)),
    }


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=f"{label:<10}", subsequent_indent=" " * 10)


def _seconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def tally(results: Sequence[Result]) -> str:
    """Return how many checks had each outcome."""
    return ", ".join(f"{sum(result.outcome == outcome for result in results)} {outcome}" for outcome in _MARKS)


def render_job(report: dict[str, Any]) -> str:
    """Return the top of the page, which is known before any check runs."""
    lines = [_wrap("versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items()))]
    if settings := report["settings"]:
        lines.append(_wrap("settings", " ".join(f"{name}={value}" for name, value in settings.items())))
    if job := report["job"]:
        runtime = f", runtime {job['runtime']}" if job["runtime"] else ""
        awareness = f"; {'' if job['mpi_takes_arrays'] else 'not '}GPU-aware: {job['mpi_evidence']}"
        lines += [
            _wrap("job", f"ranks: {job['ranks']}, nodes: {job['nodes']}, routes: {' and '.join(job['routes'])}"),
            _wrap("device", f"{job['backend']}{runtime}: {', '.join(job['devices'])}"),
            _wrap("MPI", job["mpi"] + (awareness if runtime else "")),
            *(_wrap("note", remark) for remark in job["remarks"]),
        ]
    return "\n".join(lines)


def render_results(results: Sequence[Result], warnings: Sequence[str], seconds: float) -> str:
    """Return the rest of the page."""
    routes = list(dict.fromkeys(result.route for result in results))
    lines = ["", " " * 26 + "".join(f"{route:<8}" for route in routes).rstrip()]
    for check in dict.fromkeys(result.check for result in results):
        row = {result.route: result for result in results if result.check == check}
        marks = "".join(f"{_MARKS[row[route].outcome] if route in row else '':<8}" for route in routes)
        first = next(iter(row.values()))
        lines.append(f"{check:<26}{marks}{first.detail if first.outcome != FAILED else ''}".rstrip())
    if times := [time for result in results for time in result.times]:
        lines += ["", f"{'':<40}{'shmem':>10}{'plain MPI':>11}{'speed-up':>10}"]
    for time in times:
        ours, theirs = time["seconds"], time["peer_seconds"]
        figures = f"{_seconds(ours):>10}{_seconds(theirs):>11}{theirs / ours:>10.2f}"
        lines.append(f"{time['case']:<40}{figures}  {time['peer']}")
    lines += ["", *(_wrap("warning", warning) for warning in warnings)]
    failures = [result for result in results if result.outcome == FAILED]
    for failure in failures:
        where = f"{failure.check} with transport={failure.route}, on {len(failure.ranks)} of the ranks"
        lines += [_wrap("FAILED", f"{where}; {failure.detail}"), _wrap("", failure.remedy or "")]
    return "\n".join([*lines, f"{'FAILED' if failures else 'PASSED'}: {tally(results)}, in {seconds:.0f} s"])
