"""The setting that avoids a failure, going by where else the same check failed or passed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shmem.check.runner import FAILED, PASSED, Result


def remedy(failure: Result, results: Sequence[Result], report: dict[str, Any]) -> str:
    """Return a sentence that names the setting."""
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
