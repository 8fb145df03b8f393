"""Flag-then-data rounds under load.

Every round sends new values to the same addresses, and reads them as soon as the flag says so. A stale cache or a
flag that overtakes its data leaves an earlier round's values in the log.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import shmem
from shmem import Array
from shmem.check.trial import Check, Skipped, Trial, labels

_QUEUED = 100  # rounds that are queued before the host looks
_WORDS = 1500
_SECONDS = 1.5  # slow routes stop early

Rounds = Callable[[Array, Array, int], None]
"""Runs a round for each row of what is sent, and fills the same row of the log. The number is the first round's."""


def _repeat(trial: Trial, run_rounds: Rounds, to: Array, senders: Array, me: int, words: int) -> int:
    """Run rounds beside large copies, on all ranks of the world, and return the number of rounds."""
    world, device = trial.world, trial.world.device
    load = device.xp.empty((2, 1 << (20 if device.backend == "host" else 24)), np.uint8)
    log = device.xp.empty((min(_QUEUED, trial.limits.rounds), len(senders), words), np.int64)
    done, deadline = 0, None
    while done < trial.limits.rounds:
        steps = np.arange(done, done + len(log))[:, None]
        sent = trial.upload(labels(me, to, words, steps))
        trial.poison(log)
        for _ in range(16):
            device.copy(load[0], load[1], device.low)
        run_rounds(sent, log, done)
        trial.expect(f"rounds from {done} on", log, labels(senders, me, words, steps))
        device.low.synchronize()
        done, deadline = done + len(log), deadline or time.monotonic() + _SECONDS
        if world.comm.allreduce(bool(trial.problems) or time.monotonic() > deadline):
            break
    return done


def _stream(device: shmem.Device) -> object:
    """The current stream, by name: `Device.copy` blocks without one."""
    return None if device.backend == "host" else device.xp.cuda.get_current_stream()


def exchanges(trial: Trial) -> None:
    world, device = trial.world, trial.world.device
    ranks, rounds = np.arange(world.size), 0
    for words in (2, max(min(_WORDS, 4 * _WORDS // world.size), 1)):  # inside the envelope, and behind a flag
        inbox = world.empty((world.size, words), np.int64)

        def run_rounds(sent: Array, log: Array, first: int, inbox: Array = inbox) -> None:
            for src, entry in zip(sent, log, strict=True):
                world.alltoall(inbox, src)
                device.copy(entry, inbox, _stream(device))

        rounds += _repeat(trial, run_rounds, ranks, ranks, world.rank, words)
    trial.note = f"{rounds} rounds"


def _signal_rounds(trial: Trial, team: shmem.Team, kind: str) -> int:
    """Each rank sends to both neighbours, so none gets more than a round ahead, and two inboxes a side suffice."""
    device, peers = team.device, [(team.rank + 1) % team.size, (team.rank - 1) % team.size]
    inboxes, flags = team.empty((2, 2, _WORDS), np.int64, kind=kind), team.zeros((2, 1), np.int64, kind=kind)

    def run_rounds(sent: Array, log: Array, first: int) -> None:
        for number, (src, entry) in enumerate(zip(sent, log, strict=True), first + 1):
            inbox = inboxes[number % 2]
            for side, peer in enumerate(peers):
                team.put_signal(inbox[side], src[side], flags[side], number, peer)
            for side in range(2):
                team.wait_until(flags[side], ">=", number)
            device.copy(entry, inbox, _stream(device))

    rounds = _repeat(trial, run_rounds, np.array(peers), np.array(peers[::-1]), team.rank, _WORDS)
    team.barrier()
    return rounds


def signals(trial: Trial) -> None:
    world = trial.world
    trial.note = f"{_signal_rounds(trial, world, 'pinned')} rounds"
    with world.split_shared() as team:
        if world.device.backend != "host" and world.comm.allreduce(team.size > 1):
            trial.note += f" in pinned and {_signal_rounds(trial, team, 'device')} in device memory"


def kernels(trial: Trial) -> None:
    world = trial.world
    with world.split_shared() as team:
        applies = not world.comm.allreduce(not team.kernels_can_wait) and world.comm.allreduce(team.size > 1)
        if applies:
            _kernel_rounds(trial, team)
    if not applies:
        raise Skipped("it needs GPU kernels that can wait for a peer's")


def _kernel_rounds(trial: Trial, team: shmem.Team) -> None:
    source = Path(__file__).with_name("rounds.hip").read_text()
    # CuPy's cache goes by the source and the options, and would miss a change to the header.
    header = zlib.crc32(Path(shmem.get_include(), "shmem_device.h").read_bytes())
    kernel = team.device.xp.RawKernel(source, "pass_rounds", options=(f"-I{shmem.get_include()}", f"-DHEADER={header}"))
    kernel.compile()  # loading it may wait for running kernels
    inbox, flags = team.empty(_WORDS, np.int64), team.zeros(2, np.int64)
    tables = team.peer_table(inbox), team.peer_table(flags)
    left, right = (team.rank - 1) % team.size, (team.rank + 1) % team.size

    def run_rounds(sent: Array, log: Array, first: int) -> None:
        numbers = map(np.int64, (_WORDS, first, len(log), left, team.rank, right))
        kernel((1,), (256,), (*tables, sent, log, *numbers, np.float64(trial.limits.wait)))

    trial.note = f"{_repeat(trial, run_rounds, np.array([right]), np.array([left]), team.rank, _WORDS)} rounds"


CHECKS: dict[str, Check] = {
    "coherence: exchanges": exchanges,
    "coherence: signals": signals,
    "coherence: kernels": kernels,
}
