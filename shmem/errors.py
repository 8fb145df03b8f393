"""The exceptions of shmem, and the wording that their messages share."""

from __future__ import annotations

import textwrap
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

E = TypeVar("E", bound=BaseException)


class Error(Exception):
    """The base of all of shmem's own exceptions."""


class MismatchError(Error, ValueError):
    """The ranks of a team disagree on a collective call. The team stays usable."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed. A collective one fails on every rank and leaks nothing."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait for other ranks ran out of time. The team can now only be closed.

    It is made from a `message` and the ranks that are `missing`.
    """

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing: list[int] = sorted(missing)
        """The ranks known not to have arrived."""


class DeviceError(Error, RuntimeError):
    """A call of the HIP or CUDA runtime failed."""


class UnsupportedError(Error, RuntimeError):
    """What was asked for is not available here."""


class ClosedError(Error, RuntimeError):
    """Something was used after it was closed."""


class InternalError(Exception):
    """shmem has broken one of its own rules. Users see it as the cause of an `Error` that asks for a report."""


def agreed(error: E) -> E:
    """Mark an error with which every rank ends the call together, so that the team stays usable."""
    error.__dict__["_agreed"] = True
    return error


def is_agreed(error: BaseException) -> bool:
    return "_agreed" in error.__dict__


def uncounted(error: E) -> E:
    """Mark an error of a call that takes no place in the team's order, so that no other rank waits for it."""
    error.__dict__["_uncounted"] = True
    return agreed(error)


def is_uncounted(error: BaseException) -> bool:
    return "_uncounted" in error.__dict__


def wrong_thread(subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} needs MPI, which was started without support for this thread. Call it from the thread that "
        "started MPI, or leave mpi4py's thread level at `multiple`"
    )


def summary(error: BaseException) -> str:
    """'KeyError: 3 (solver.py:12)'."""
    text = textwrap.shorten("".join(traceback.format_exception_only(error)), 300)
    places = [(Path(frame.f_code.co_filename).name, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return text + "".join(f" ({name}:{line})" for name, line in places[-1:])


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', 'ranks 0, 1 and 3' or 'ranks 0-63 and 70', short for any number of them."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [part for run in runs for part in ([f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run))]
    if len(parts) > 9:
        return f"{len(ordered)} ranks ({', '.join(parts[:6])}, ..., {parts[-1]})"
    listed = f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def contrast(texts: Sequence[str | None], separator: str = " ") -> str:
    """'rank 2 passed 8 float64, ranks 0 and 1 passed 8 float32' from one text per rank, the smallest group first."""
    groups: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        if text is not None:
            groups.setdefault(text, []).append(rank)
    smallest = sorted(groups, key=lambda text: len(groups[text]))[:6]
    shown = [f"{name_ranks(groups[text])}{separator}{text}" for text in smallest]
    return ", ".join(shown + ([f"and {len(groups) - 6} more variants"] if len(groups) > 6 else []))
