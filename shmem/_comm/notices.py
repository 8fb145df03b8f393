"""News between the ranks of a team that no collective could carry: who has left, given up or is stuck in `close`.

Nothing is sent while all goes well, and every wait polls. In a small team a rank tells all others itself. In a large
one it tells about 2 log2(size) neighbours, which merge what they hear and pass it on. There are many paths, so
ranks that compute or sleep do not stop the news.
"""

from __future__ import annotations

import enum
import itertools
import math
import struct
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shmem._comm import abort, mpi
from shmem._waiting import clock, progress

SMALL_TEAM = 32
"""Up to this size, a rank's neighbours are all the others."""

# Team, news, team size, the cause's rank and its length. Then the cause, a bitmap and counts of verdicts.
_HEADER = struct.Struct("5q")
_CAUSE_BYTES = 400


class News(enum.IntEnum):
    """The kinds of message. Each describes the rank that sends it."""

    STALLED = 1
    """It was waiting in this team and gave up."""
    LEFT = 2
    """It will make no more calls on this team."""
    ABORTING = 3
    """It is about to abort the job. Sent to the world."""
    CLOSING = 4
    """It has been waiting in this team's `close` for a while."""
    CLOSE_FAILED = 5
    """Its `close` met another collective. It may or may not try again."""
    BLOCKED = 6
    """It cannot come to `close`, because it waits elsewhere for a rank that is there."""


def neighbours(rank: int, size: int) -> list[int]:
    """The ranks to which this one sends news."""
    steps = range(1, size) if size <= SMALL_TEAM else [1 << bit for bit in range((size - 1).bit_length())]
    return sorted({(rank + sign * step) % size for step in steps for sign in (1, -1)})


class Senders:
    """The other ranks of a team from which one kind of news has come."""

    def __init__(self, size: int) -> None:
        self.times = np.full(size, math.inf)
        """When each rank's news arrived; infinite if it has not."""
        self.count = 0
        self.first = clock.now()
        self.cause: tuple[int, str] | None = None
        """The lowest rank that gave a cause, and that cause."""
        self.verdicts: Counter[int] = Counter()
        """The most verdicts that any of them has finished, by the `key` of a team's board."""


class Board:
    """What this rank has heard and said in one team. Ranks here are the team's."""

    def __init__(self, team: int) -> None:
        self.team, self.rank = team, -1
        self.members: Sequence[int] = ()
        """The world's number for each rank. Empty while news has come for a team that this rank is still making."""
        self.key = 0
        """Names the team among those of all worlds, if it has verdicts over MPI."""
        self.verdicts: Callable[[], int] = lambda: 0
        """How many of those this rank has finished."""
        self.heard: dict[News, Senders] = {}
        self.told: dict[News, str] = {}
        """This rank's own news, each with its cause."""
        self.silent = False
        """The team is being released, so nothing is passed on any more."""
        self.sent: dict[News, tuple[bool, int, float]] = {}
        """Of the latest message: whether it held our own news, how many others', and when it went."""

    def senders(self, news: News, age: float = 0.0) -> NDArray[np.intp]:
        """The other ranks whose news came at least `age` seconds ago."""
        found = self.heard.get(news)
        return np.flatnonzero(found.times <= clock.now() - age if found else [])

    def is_overtaken(self) -> bool:
        """Whether any news shows that another rank has finished more of the team's verdicts than this one."""
        heard = (found for board in all_boards() for found in list(board.heard.values()))
        return max((found.verdicts[self.key] for found in heard), default=0) > self.verdicts()

    def merge(
        self, news: News, ranks: NDArray[np.bool_], cause: tuple[int, str] | None, verdicts: Counter[int]
    ) -> None:
        """Add the contents of a message."""
        if self.members:
            ranks[self.rank] = False  # our own news, passed back by a neighbour
        if not ranks.any():
            return
        found = self.heard.get(news) or Senders(len(ranks))
        found.verdicts |= verdicts
        found.times[ranks & np.isinf(found.times)] = clock.now()
        found.count = int(np.isfinite(found.times).sum())
        if cause and cause[0] != self.rank:
            found.cause = min(cause, found.cause or cause)
        self.heard[news] = found

    def next_message(self, news: News) -> float | None:
        """When to send that news next, or None if the neighbours know all that they need."""
        had_own, count, when = self.sent.get(news, (False, 0, -math.inf))
        if news in self.told and not had_own:
            return -math.inf
        found = self.heard.get(news)
        if not found or found.count == count or self.silent or len(self.members) <= SMALL_TEAM:
            return None
        # The pauses grow, so that ranks which leave one by one do not cost a message each.
        return when + min(max((when - found.first) / 8, 0.02), 1.0)

    def message(self, news: News) -> bytes:
        """Encode the ranks that are known to have sent this news, the lowest one's cause, and their verdicts."""
        found, size = self.heard.get(news), len(self.members)
        ranks = np.isfinite(found.times) if found else np.zeros(size, bool)
        ranks[self.rank] = news in self.told
        own = (self.rank, self.told[news]) if self.told.get(news) else None
        author, cause = min(filter(None, [own, found.cause if found else None]), default=(-1, ""))
        words = cause.encode(errors="replace")[:_CAUSE_BYTES]
        teams = all_boards() if news is News.CLOSING else [self]  # a standoff is between two teams
        verdicts = Counter({team.key: team.verdicts() for team in teams}) | (found.verdicts if found else Counter())
        tables = np.packbits(ranks).tobytes() + np.array(list(verdicts.items()), np.int64).tobytes()
        return _HEADER.pack(self.team, news, size, author, len(words)) + words + zlib.compress(tables)


class _Message:
    """A message on its way in or out. It is listed before it is posted, so that no exception can free its buffer."""

    def __init__(self, team: int | None, buffer: bytes | bytearray) -> None:
        self.team, self.buffer = team, buffer
        self.requests: list[mpi.MPI.Request] = []


class Notices:
    """The boards of all teams of a world, and the communicator that carries their news."""

    def __init__(self, comm: mpi.MPI.Intracomm) -> None:
        self.comm = comm
        self.boards: dict[int, Board] = {}
        self._due: set[tuple[Board, News]] = set()
        self._sending: list[_Message] = []
        self._receiving: list[_Message] = []
        self._poller: dict[None, int] = {}  # holds the thread that is polling, if any
        self._open = True
        channels.append(self)
        progress.pollers.append(self.poll)
        abort.errands.append(self._keep_sending)

    def join(self, team: int, rank: int, members: Sequence[int]) -> Board:
        """The board of a new team, with any news that came early."""
        board = self.boards.setdefault(team, Board(team))
        board.rank, board.members = rank, members
        self._due.update([(board, news) for news in list(board.heard)])
        return board

    def forget(self, team: int) -> None:
        """Drop the board of a team that has been released."""
        self.boards.pop(team, None)

    def tell(self, board: Board, news: News, cause: str = "") -> None:
        """Send this rank's own news, once."""
        board.told.setdefault(news, cause)
        if board.next_message(news) is not None:
            self._due.add((board, news))
            self.poll()

    def is_delivered(self, team: int | None = None) -> bool:
        """Whether all that this rank has sent, in that team or in any, has been received.

        A message left in a freed communicator would turn up in the next one that gets its number.
        """
        self.poll()
        waiting = [board.team for board, _ in list(self._due)] + [message.team for message in self._sending]
        return not waiting if team is None else team not in waiting

    def poll(self) -> None:
        """Receive and send what is due, unless another thread is already polling."""
        # Not a lock: if Ctrl-C skips the release, the same thread can still enter next time.
        thread = threading.get_ident()
        if not mpi.may_call() or self._poller.setdefault(None, thread) != thread:
            return
        try:
            if self._open:
                self._receive()
                if self._due or self._sending:
                    self._send()
        finally:
            self._poller.clear()

    def _keep_sending(self) -> None:
        """MPI may move a message only while its sender calls it, and a rank that has left may sleep or compute."""
        if self._due or self._sending:
            self.poll()

    def stop(self) -> None:
        """After this no thread polls."""
        self._open = False
        channels.remove(self)
        progress.pollers.remove(self.poll)
        abort.errands.remove(self._keep_sending)
        progress.wait(lambda: self._poller.setdefault(None, threading.get_ident()) == threading.get_ident())

    def close(self) -> None:
        """Free the communicator. Every rank must have found `is_delivered` true."""
        self.stop()
        for message in self._receiving:
            mpi.MPI.Request.Waitall(message.requests)
        self.comm.Free()

    def _receive(self) -> None:
        comm = self.comm
        # Twice, because a probe may answer first and make progress afterwards.
        while comm.Iprobe() or comm.Iprobe():
            comm.Probe(status=(status := mpi.MPI.Status()))
            self._receiving.append(message := _Message(None, bytearray(status.count)))
            # Through `map`, so that Ctrl-C cannot come between posting the request and storing it.
            message.requests.extend(map(comm.Irecv, [message.buffer], [status.source]))
        for message in self._receiving[:]:
            if mpi.MPI.Request.Testall(message.requests):
                if message.requests:
                    self._read(message.buffer)
                self._receiving.remove(message)

    def _read(self, data: bytes | bytearray) -> None:
        team, number, size, author, length = _HEADER.unpack_from(data)
        words, tables = data[_HEADER.size :][:length], zlib.decompress(data[_HEADER.size + length :])
        ranks = np.unpackbits(np.frombuffer(tables, np.uint8), count=size).view(bool)
        verdicts = Counter(dict(struct.iter_unpack("2q", tables[-(-size // 8) :])))
        board, news = self.boards.setdefault(team, Board(team)), News(number)
        board.merge(news, ranks, (author, words.decode(errors="replace")) if length else None, verdicts)
        self._due.add((board, news))

    def _send(self) -> None:
        for board, news in list(self._due):
            when = board.next_message(news)
            if when is not None and when <= clock.now():
                found = board.heard.get(news)
                state = news in board.told, found.count if found else 0, clock.now()
                peers = [board.members[rank] for rank in neighbours(board.rank, len(board.members))]
                self._sending.append(message := _Message(board.team, board.message(news)))
                message.requests.extend(map(self.comm.Issend, itertools.repeat(message.buffer), peers))
                board.sent[news] = state
            if board.next_message(news) is None:
                self._due.discard((board, news))
                if board.next_message(news) is not None:  # another thread has told it meanwhile
                    self._due.add((board, news))
        # In each team only the oldest is tested, so a neighbour that never answers does not make polls slower.
        blocked: set[int | None] = set()
        for message in self._sending[:]:
            if message.team not in blocked and mpi.MPI.Request.Testall(message.requests):
                self._sending.remove(message)
            else:
                blocked.add(message.team)


channels: list[Notices] = []
"""The `Notices` of every open world."""


def all_boards() -> Iterator[Board]:
    return (board for channel in list(channels) for board in list(channel.boards.values()))
