"""The page that the check prints: the job, the results, and a remedy for each failure."""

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


def remedy(failure: Result, results: Sequence[Result], report: dict[str, Any]) -> str:
    """Name the setting that avoids a failure, going by where else the same check failed or passed."""
    if (job := report["job"]) is None:
        return "`python -m shmem.info` says more. If the GPU is the cause, SHMEM_BACKEND=host avoids it."
    on_gpu = job["backend"] != "host"
    failures = {result.route: 0 for result in results}
    for result in results:
        failures[result.route] += result.outcome == FAILED
    outcomes = {result.route: result.outcome for result in results if result.check == failure.check}
    sound = [route for route in sorted(failures, key=failures.__getitem__) if outcomes.get(route) == PASSED]
    sound = sound or [route for route, count in failures.items() if not count]  # some checks run on one route only

    if on_gpu and not sound and "FFT" in failure.check and (kernels := _other_kernels(failure, results, report)):
        return kernels
    used = job["routes"] if failure.route == "auto" else [failure.route]
    if on_gpu and "mpi" in used and "mpi" not in sound and ("staged" in sound or "staged" not in failures):
        return "Set SHMEM_GPU_AWARE_MPI=0, so that MPI gets no device memory."
    if sound:
        return f"Set SHMEM_TRANSPORT={sound[0]}, on which this did not fail."
    if job["ranks"] > 1 and "staged" not in [*failures, *used]:
        return "Try SHMEM_TRANSPORT=staged, which asks the least of the machine."
    if on_gpu:
        return "No route avoids it. SHMEM_BACKEND=host avoids the GPU."
    return "No route avoids it, and so no setting does. Try another MPI, and report this page."


def _other_kernels(failure: Result, results: Sequence[Result], report: dict[str, Any]) -> str | None:
    """Suggest the FFT kernels that did not fail. Small plans use the vendor's library, large ones generated code."""
    setting = "".join(report["settings"].get("SHMEM_FFT_KERNELS", "").split()).lower()
    if setting == "generated" or (setting != "library" and not failure.check.startswith("FFT")):
        return "Set SHMEM_FFT_KERNELS=library, so that hipFFT or cuFFT does the local transforms."
    if setting == "library" or {r.outcome for r in results if r.check.startswith("large FFT")} == {PASSED}:
        return "Set SHMEM_FFT_KERNELS=generated, which avoids the FFT library at lengths with no prime factor above 7."
    return None
