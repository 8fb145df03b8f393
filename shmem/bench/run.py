"""What the suites of one run share: the worlds, the options, and the measuring of a case."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench import data, timing
from shmem.bench.options import Grid
from shmem.bench.report import Report, Row
from shmem.bench.timing import Contender


class Entry(NamedTuple):
    """A contender that is not set up yet. `make` is collective, and is called only if the contender is wanted."""

    name: str
    make: Callable[[], Contender]
    option: str | None = None
    """Its name on the command line; None if it always runs."""
    yardstick: str = ""
    """If set, each row of shmem also gives its time as a multiple of this contender's, under this name."""


def host_bytes() -> int:
    """Return this process's resident memory, with each shared page divided among its users."""
    pages = re.findall(r"^Pss:\s*(\d+)", Path("/proc/self/smaps").read_text(), re.MULTILINE)
    return 1024 * sum(map(int, pages))


class FirstInit(NamedTuple):
    """What the process's first `shmem.init` cost this rank, after MPI had started."""

    seconds: float
    host_bytes: int


class Unavailable(Exception):
    """Raised on every rank by a contender that cannot run here."""


class Run:
    """What a suite is given: the world, the command line's options, and `compare`, which measures a case."""

    def __init__(self, world: shmem.Team, options: argparse.Namespace, report: Report, first_init: FirstInit) -> None:
        self.first_init = first_init
        self.world, self.options, self.report = world, options, report
        self.comm, self.device, self.xp = world.comm, world.device, world.device.xp
        self.rank, self.size = world.rank, world.size
        self.on_gpu = world.device.backend != "host"
        self.mpi_takes_arrays = system.describe_world(world).mpi_takes_arrays
        self.sharing = system.describe_rank(world).gpu_shared_by
        """The ranks on this rank's GPU. A host rank has a core of its own."""
        self.other_routes = ("mpi", "staged") if self.on_gpu else ("mpi",)
        self.budget: float = options.budget or 1.0
        """The seconds for which a case is timed."""
        self.cleanup = contextlib.ExitStack()
        self._forced: dict[str, shmem.Team] = {}

    def shapes(self, defaults: Sequence[Grid]) -> list[Grid]:
        """Return `--shapes` or the defaults, without repeats: on a prime number of ranks, pencils are slabs."""
        return list({grid.label(self.size): grid for grid in self.options.shapes or defaults}.values())

    def forced(self, route: str) -> shmem.Team:
        """Return a world that uses only `route`, or raise `Unavailable`. Collective."""
        if route not in self._forced:
            try:
                team = shmem.init(backend=self.device.backend, transport=route)
            except shmem.UnsupportedError as error:
                raise Unavailable(str(error)) from error
            self._forced[route] = self.cleanup.enter_context(team)
        return self._forced[route]

    def on_each_route(self, make: Callable[[shmem.Team], Contender]) -> list[Entry]:
        """List shmem on the default route and on the forced ones. `make` sets it up for a team."""

        def on(route: str) -> Contender:
            return make(self.forced(route))

        forced = [Entry(f"shmem, {route} route", functools.partial(on, route), "routes") for route in self.other_routes]
        return [Entry("shmem", functools.partial(make, self.world)), *forced]

    def writes(
        self, call: Callable[[], object], dst: Array, expected: Array, tolerance: float = 0, **details: Any
    ) -> Contender:
        """Make the usual contender, whose call must make `dst` equal `expected`."""
        check = functools.partial(data.count_wrong, self.xp, dst, expected, tolerance)
        details.setdefault("poison", functools.partial(dst.fill, np.nan))
        return Contender(call, count_wrong=check, **details)

    def compare(self, suite: str, case: str, nbytes: int, entries: Sequence[Entry]) -> None:
        """Measure one case and report it. Collective. `nbytes` is what a rank sends in a call."""
        for row in self.measure(suite, case, nbytes, entries):
            self.report.add(row)

    def measure(
        self, suite: str, case: str, nbytes: int, entries: Sequence[Entry], budget: float | None = None
    ) -> Iterator[Row]:
        """Like `compare`, but yield the rows unreported. Ratios are to the first entry."""
        wanted = [entry for entry in entries if entry.option is None or entry.option in self.options.contenders]
        with system.progress_bar(self.world, desc=f"{suite}: {case}", unit=" samples", leave=False) as bar:
            made = {entry.name: self._make(entry) for entry in wanted}
            ready = {name: contender for name, contender in made.items() if isinstance(contender, Contender)}
            samples = self.options.samples
            bar.reset(len(ready) * (1 + samples))
            timing.measure(self.world, list(ready.values()), budget or self.budget, samples, bar.update)
        yardsticks = {e.yardstick: ready[e.name].seconds for e in wanted if e.yardstick and e.name in ready}
        for name, contender in made.items():
            row = Row(suite, case, name, nbytes)
            if isinstance(contender, str):
                row.skipped = contender
            else:
                row.samples, row.calls, row.wrong = contender.samples, contender.calls, contender.wrong
                row.seconds, row.ratio = contender.seconds, contender.seconds / ready[wanted[0].name].seconds
                row.note, row.figures = contender.note, contender.figures
                if name.startswith("shmem"):
                    row.figures |= {f"times_{peer}": row.seconds / each for peer, each in yardsticks.items()}
            yield row
        for contender in ready.values():
            if contender.close:
                contender.close()

    def _make(self, entry: Entry) -> Contender | str:
        """Set up a contender and call it once. If a peer fails, return the reason. A failure of ours ends the run."""
        if entry.option is None:
            return entry.make()
        tolerated = Unavailable if entry.name.startswith("shmem,") else Exception
        contender, reason = None, ""
        for step in ("make", "call"):
            try:
                if step == "make":
                    contender = entry.make()
                elif contender and contender.call:
                    contender.call()
                self.device.synchronize()
            except tolerated as error:
                reason = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
            if reasons := [text for text in self.comm.allgather(reason) if text]:
                return str(reasons[0])
        assert contender
        return contender

    def memory_used(self) -> dict[str, float]:
        """Return the bytes in use, as a mean over the ranks. Collective. On a GPU, other programs' count too."""
        self.device.synchronize()
        if self.on_gpu:
            self.xp.get_default_memory_pool().free_all_blocks()
        self.comm.Barrier()
        mine: dict[str, float] = {"host_bytes": host_bytes()}
        if self.on_gpu:
            mine["device_bytes"] = (self.device.total_memory - self.device.free_memory) / len(self.sharing)
        return {name: self.comm.allreduce(value) / self.size for name, value in mine.items()}

    def memory_since(self, before: dict[str, float]) -> dict[str, float]:
        """Return the growth in memory since `memory_used` gave `before`. Collective."""
        return {name: value - before[name] for name, value in self.memory_used().items()}

    def release(self) -> None:
        """Give back the memory of finished cases. Collective."""
        gc.collect()
        for team in (self.world, *self._forced.values()):
            team.barrier()
            team.trim()
        if self.on_gpu:
            self.xp.fft.config.get_plan_cache().clear()
            self.xp.get_default_memory_pool().free_all_blocks()
