"""News in large teams, over a stand-in for MPI and on a clock of the test's."""

import collections
import types

import pytest

from shmem._comm import mpi, notices
from shmem._comm.deadlines import Deadlines
from shmem._comm.notices import News
from shmem._waiting import clock, progress


class Comm:
    def __init__(self, rank, inboxes):
        self.rank, self.inboxes, self.sent = rank, inboxes, 0

    def Issend(self, message, rank):
        self.sent += 1
        self.inboxes[rank].append((self.rank, message))

    def Iprobe(self):
        return bool(self.inboxes[self.rank])

    def Probe(self, status):
        status.source, message = self.inboxes[self.rank][0]
        status.count = len(message)

    def Irecv(self, buffer, source):
        buffer[:] = self.inboxes[self.rank].popleft()[1]


@pytest.fixture
def job(monkeypatch):
    """Makes the given ranks of a team, and lets them poll for some seconds."""
    time = [0.0]
    fake = types.SimpleNamespace(Status=types.SimpleNamespace, Request=types.SimpleNamespace(Testall=lambda _: True))
    monkeypatch.setitem(vars(mpi), "MPI", fake)
    monkeypatch.setattr(mpi, "may_call", lambda: True)
    monkeypatch.setattr(clock, "now", lambda: time[0])
    monkeypatch.setattr(progress, "pollers", [])
    monkeypatch.setattr(notices, "channels", [])
    monkeypatch.setattr(notices, "abort", types.SimpleNamespace(errands=[]))
    inboxes = collections.defaultdict(collections.deque)

    def make(size, ranks):
        return {rank: Deadlines(0, rank, range(size), 60, notices.Notices(Comm(rank, inboxes))) for rank in ranks}

    def poll(seconds):
        for _ in range(round(seconds / 0.02)):
            time[0] += 0.02
            for channel in notices.channels:
                channel.poll()

    return types.SimpleNamespace(make=make, poll=poll, sent=lambda: [channel.comm.sent for channel in notices.channels])


def test_a_rank_of_32768_tells_only_its_neighbours(job):
    job.make(32768, [5])[5].tell(News.LEFT)
    job.poll(1)
    assert job.sent() == [29]


def test_news_and_its_cause_get_past_ranks_that_never_poll(job):
    ranks = job.make(200, [rank for rank in range(200) if rank % 3])
    ranks[7].tell(News.LEFT, KeyError("no input"))
    job.poll(2.5)
    del ranks[7]
    for deadlines in ranks.values():
        assert deadlines.heard(News.LEFT) == [7]
        assert deadlines.is_hopeless() and deadlines.is_hopeless(lambda: [3, 7]) and not deadlines.is_hopeless(list)
    assert "Rank 7 had KeyError: 'no input'" in str(ranks[100].timeout_error("sync", [7], late=False))


@pytest.mark.parametrize("news", [News.LEFT, News.CLOSING])
def test_news_says_how_far_its_sender_has_come(job, monkeypatch, news):
    ranks, counts = job.make(203, range(203)), {7: 5, 100: 5}
    for rank, deadlines in ranks.items():
        deadlines.count_verdicts("7" * 32, lambda rank=rank: counts.get(rank, 4))
    channels = notices.channels[:]
    ranks[7].tell(news)
    for _ in range(40):
        for channel in channels:  # each as if in a process of its own
            monkeypatch.setattr(notices, "channels", [channel])
            channel.poll()
        job.poll(0.02)
    for (rank, deadlines), channel in zip(ranks.items(), channels, strict=True):
        monkeypatch.setattr(notices, "channels", [channel])
        assert deadlines.is_overtaken() == (rank not in counts)


def test_a_timeout_names_the_absent_without_a_message_per_pair(job):
    size, absent = 256, [0, 100, 101]
    ranks = job.make(size, [rank for rank in range(size) if rank not in absent])
    waits = [deadlines.give_up("sync", None, late=True) for deadlines in ranks.values()]
    for wait in waits:
        next(wait)
    job.poll(1.1)
    for wait in waits:
        with pytest.raises(TimeoutError) as caught:
            next(wait)
        assert caught.value.missing == absent
    assert max(job.sent()) < size / 3


def test_a_suspension_counts_as_a_short_gap(monkeypatch):
    real = clock.time.monotonic()
    monkeypatch.setattr(clock, "_latest", (real, 0.0))
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(monotonic=lambda: real + 3600))
    assert clock.now() == clock.LONGEST_GAP
