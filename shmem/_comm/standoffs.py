"""Finding two ranks that wait for each other: one in a team's `close`, the other in a call that is not.

A rank that has waited in `close` for a while says so. Another member of that team, which finds that it is waiting
for that rank somewhere else, answers. The closing rank then stops waiting and raises.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np

from shmem._comm import mpi
from shmem._comm.notices import Board, News, channels

ANNOUNCE_AFTER = 1.0
"""Seconds in `close` after which a rank says so."""

GRACE = 3.0
"""Seconds for a closing rank's last messages to arrive. Only a wait that outlasts them is a standoff."""

_SAMPLE = 16  # ranks; translating between communicators is slow


def is_only_thread() -> bool:
    """Whether nothing else in this process could make the call that its peers are waiting for."""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return threads == [threading.current_thread()]


def closers(board: Board) -> list[int]:
    """The ranks that have been known to wait in this team's `close` for `GRACE` seconds."""
    return list(np.setdiff1d(board.senders(News.CLOSING, GRACE), board.senders(News.CLOSE_FAILED)).tolist())


def report(
    title: str, comm: mpi.MPI.Intracomm, awaited: Callable[[], Sequence[int]] | None = None, own: Board | None = None
) -> None:
    """Answer the closing ranks that a long wait depends on.

    `title` names the wait. `awaited` gives the ranks of `comm` that it misses, by default all. `own` is the board
    of its team, whose own `close` meets the wait in the ordinary way.
    """
    if not mpi.may_call() or not is_only_thread():
        return
    for channel in list(channels):
        for board in list(channel.boards.values()):
            if News.CLOSING not in board.heard or board is own or board.silent or not board.members:
                continue
            ranks = [board.members[rank] for rank in closers(board)]
            if ranks and channel.comm is not comm:
                ranks = mpi.translate_ranks(ranks[:_SAMPLE], channel.comm, comm)
            if ranks and (awaited is None or not set(ranks).isdisjoint(awaited())):
                channel.tell(board, News.BLOCKED, title)
