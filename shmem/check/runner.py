"""Running checks on one route, so that every rank learns every outcome and no fault hangs the job."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import shmem
from shmem import system
from shmem.check.trial import Check, Limits, Skipped, Trial

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_MOST_RESTARTS = 3  # each may have cost a whole wait


@dataclass
class Result:
    """The outcome of one check on one route, the same on every rank."""

    check: str
    route: str
    outcome: str
    detail: str = ""
    ranks: list[int] = field(default_factory=list)
    """The ranks on which it failed."""
    remedy: str | None = None
    times: list[dict[str, Any]] = field(default_factory=list)


class _Broken(Exception):
    """Leaves a world that an error on another rank has spoilt, without waiting for that rank."""


class Runner:
    """Runs checks on all ranks of `COMM_WORLD`.

    `on_hang` gets the result of a step that is stuck inside MPI or the driver, just before this process ends.
    """

    def __init__(self, limits: Limits, on_hang: Callable[[Result], None]) -> None:
        self._limits, self._on_hang = limits, on_hang

    @contextlib.contextmanager
    def bounded(self, step: str, route: str) -> Iterator[None]:
        """End the process if the block outlasts shmem's own time limit by far. Its launcher then ends the job."""
        rank = system.MPI.COMM_WORLD.rank
        seconds = 3 * self._limits.wait + 3 * bool(rank)  # rank 0 prints the page, so it goes first

        def give_up() -> None:
            self._on_hang(Result(step, route, FAILED, f"still running after {seconds:g} s", [rank]))
            faulthandler.dump_traceback()
            sys.stderr.flush()
            os._exit(1)

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        faulthandler.dump_traceback_later(seconds + 5, exit=True)  # should the stuck call hold the GIL
        try:
            yield
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def run(self, route: str, checks: dict[str, Check]) -> Iterator[Result]:
        """Yield a result for each check. After an error the next one gets a new world."""
        pending = dict(checks)
        for _ in range(_MOST_RESTARTS):
            if pending:
                yield from self._run_in_one_world(route, pending)
        for name in pending:
            yield Result(name, route, SKIPPED, "too many errors came before it")

    def _run_in_one_world(self, route: str, pending: dict[str, Check]) -> Iterator[Result]:
        with contextlib.ExitStack() as stack:
            worlds: list[shmem.Team] = []

            def start() -> None:
                worlds.append(stack.enter_context(shmem.init(transport=route, timeout=self._limits.wait)))

            result, broken = self._step("init", route, start, stack)
            if broken:
                pending.clear()
                yield result
            while pending and not broken:
                name = next(iter(pending))
                attempt = functools.partial(_attempt, name, route, pending.pop(name), Trial(worlds[0], self._limits))
                result, broken = self._step(name, route, attempt, stack)
                yield result
            result, broken = self._step("close", route, stack.close, stack)
            if broken:
                yield result

    def _step(
        self, name: str, route: str, work: Callable[[], Result | None], stack: contextlib.ExitStack
    ) -> tuple[Result, bool]:
        """Return the ranks' common result, and whether an error has closed the world."""
        with self.bounded(name, route):
            report = None  # the lowest comes first: an error of its own, a wait for such a rank, wrong data
            try:
                result = work() or Result(name, route, PASSED)
                report = (2, result.detail) if result.outcome == FAILED else None
            except Exception as error:
                report = int(isinstance(error, shmem.WaitTimeoutError)), f"{type(error).__name__}: {error}"
                stack.__exit__(type(error), error, None)  # tells the ranks that wait for this one
            reports = {rank: found for rank, found in enumerate(system.MPI.COMM_WORLD.allgather(report)) if found}
            if not reports:
                return result, False
            first = min(reports, key=lambda rank: reports[rank][0])
            grade, detail = reports[first]
            if grade < 2:
                with contextlib.suppress(_Broken), stack:
                    raise _Broken(detail)
            return Result(name, route, FAILED, f"rank {first}: {detail}", list(reports)), grade < 2


def _attempt(name: str, route: str, check: Check, trial: Trial) -> Result:
    try:
        check(trial)
    except Skipped as reason:
        return Result(name, route, SKIPPED, str(reason))
    trial.world.barrier()  # raises what queued work has found
    if trial.problems:
        more = f" (and {len(trial.problems) - 1} more)" if len(trial.problems) > 1 else ""
        return Result(name, route, FAILED, trial.problems[0] + more)
    return Result(name, route, PASSED, trial.note, times=trial.times)
