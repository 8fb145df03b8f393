"""`device="closest"`: give each rank of a node a GPU next to its cores, and spread the ranks over the GPUs."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shmem._device import machine


class Options(NamedTuple):
    """The GPUs that one rank may take."""

    first_core: int
    gpus: dict[int, tuple[str, int]]
    """By device index: the PCI address, and how many of the rank's cores lie next to it."""


def options(buses: Sequence[str], fixed: int | None) -> Options:
    """This process's options, from the PCI addresses of the GPUs that it sees. A `fixed` index leaves only one."""
    cores = os.sched_getaffinity(0)
    gpus = {index: (bus, len(machine.cores_near(bus) & cores)) for index, bus in enumerate(buses)}
    return Options(min(cores), {index: gpu for index, gpu in gpus.items() if fixed in (None, index)})


def assign(wishes: Mapping[int, Options]) -> dict[int, int]:
    """The device index of each rank that has any option.

    A far GPU costs less than a shared one, so in each round a GPU takes one more rank: a near one if
    there is any. Linux places GPUs by NUMA domain only. Within one, cores and GPUs are paired in order.
    """
    waiting = [rank for rank, wish in wishes.items() if wish.gpus]
    waiting.sort(key=lambda rank: (len(wishes[rank].gpus) > 1, wishes[rank].first_core, rank))
    chosen: dict[int, int] = {}
    load: collections.Counter[str] = collections.Counter()
    for limit in itertools.count(1):
        for near_only, rank in itertools.product((True, False), waiting):
            gpus = wishes[rank].gpus
            has_choice = len(gpus) > 1
            free = [i for i, (bus, near) in gpus.items() if load[bus] < limit and (near or not near_only)]
            if rank not in chosen and (free or not has_choice):
                chosen[rank] = max(free or gpus, key=lambda index: (gpus[index][1], -index))
                load[gpus[chosen[rank]][0]] += 1
        if not (waiting := [rank for rank in waiting if rank not in chosen]):
            break
    return chosen
