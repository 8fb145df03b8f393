"""The small exchanges on which set-up and error reports are built."""

import gc
import weakref

import numpy as np
import pytest

from shmem._comm import group as groups
from shmem._waiting.progress import run
from shmem.team import _state_of


@pytest.fixture
def group(team):
    return _state_of(team)


def test_numbers(group):
    rank, size = group.rank, group.size
    assert run(group.maximum("test", [rank, -rank - 5, (1 << 62) + rank])) == [size - 1, -5, (1 << 62) + size - 1]
    assert run(group.anyone("test", rank == size - 1))
    assert not run(group.anyone("test", None))
    assert run(group.gather_ints("test", [rank, -7])).tolist() == [[r, -7] for r in range(size)]


@pytest.mark.parametrize(
    "value_of",
    [lambda r: None, lambda r: [r % 2], lambda r: "x" * (50_000 * r), lambda r: {"rank": r}],
    ids=["same", "two", "uneven", "distinct"],
)
def test_values(group, value_of):
    expected = [value_of(rank) for rank in range(group.size)]
    own, distinct = expected[group.rank], len(set(map(repr, expected)))
    gathered = run(group.gather("test", own))
    assert gathered == expected
    assert len(set(map(id, gathered))) == distinct
    assert run(group.differing("test", own)) == (expected if distinct > 1 else None)
    assert run(group.failures("test", own)) == (None if own is None else expected)


def test_equal_values_with_different_pickles_do_not_differ(group):
    assert run(group.differing("test", {1: 1, 2: 2} if group.rank else {2: 2, 1: 1})) is None


def test_trade_involves_only_the_ranks_named(group):
    peers = [peer for peer in (group.rank - 1, group.rank + 1) if 0 <= peer < group.size]
    for length in (1, 100_000):
        received = run(group.trade("test", {peer: (group.rank, peer, bytes(length)) for peer in peers}))
        assert received == {peer: (peer, group.rank, bytes(length)) for peer in peers}


def test_a_buffer_outlives_an_interrupt_during_the_post(group, monkeypatch):
    def post(buffer):
        raise KeyboardInterrupt

    monkeypatch.setattr(groups, "_in_flight", set())
    buffer = np.zeros(1)
    reference = weakref.ref(buffer)
    with pytest.raises(KeyboardInterrupt):
        run(group.call("test", post, buffer))
    del buffer
    gc.collect()
    assert reference() is not None
