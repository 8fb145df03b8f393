"""The rounds of a verdict over MPI, on many sizes and layouts of nodes."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from shmem._collectives.with_verdict import allgather, alltoall, reduce_scatter
from shmem._engine.program import DST, SRC, STAGING
from shmem._protocol import rounds
from shmem._protocol.rounds import Rounds
from shmem._protocol.schedule import Reduction
from shmem._protocol.verdict import CAPACITY, EAGER_BYTES
from shmem._routes.base import Span


def scattered(seed):
    rng = random.Random(seed)
    numbers = rng.sample(range(100), rng.randint(2, 9))
    return rng.choices(numbers, [rng.random() ** 2 for _ in numbers], k=rng.randint(2, 30))


LAYOUTS = {
    "one node": [[0] * size for size in (*range(2, 19), 27, 65)],
    "a node for each rank": [list(range(size)) for size in (2, 3, 5, 10, 17)],
    "even nodes": [[rank // width for rank in range(width * count)] for width in (2, 5) for count in (2, 3, 5)],
    "one rank apart": [[0] * size + [1] for size in (2, 7, 16)] + [[1] + [0] * 9],
    "scattered": [scattered(seed) for seed in range(10)],
}


@pytest.fixture(
    scope="module", params=[(radix, name) for radix in sorted({2, 3, rounds.RADIX}) for name in LAYOUTS], ids=str
)
def teams(request):
    """For each layout: the nodes, and the rounds of every rank."""
    radix, name = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "RADIX", radix)
        patch.setattr(rounds, "NODE_RADIX", 3 if radix == 3 else 2)
        yield [(nodes, [Rounds(nodes, rank) for rank in range(len(nodes))]) for nodes in LAYOUTS[name]]


def run(team, values, fold):
    """What each rank ends with, if it tells its value in each round and then folds those of the parts."""
    values, sent, done = list(values), {}, [0] * len(team)
    while waiting := [rank for rank, own in enumerate(team) if done[rank] < len(own.each)]:
        for rank in waiting:
            sent |= {(rank, peer): values[rank] for peer in team[rank].each[done[rank]].tells}
        ready = [rank for rank in waiting if all((peer, rank) in sent for peer in team[rank].each[done[rank]].hears)]
        assert ready, "deadlock"
        for rank in ready:
            each = team[rank].each[done[rank]]
            parts = [sent[peer, rank] for peer in each.hears]
            parts.insert(each.parts.index(each.own), values[rank])
            values[rank] = fold(parts)
            done[rank] += 1
    return values


def test_a_rank_tells_those_that_hear_from_it_once_each_and_in_the_same_group(teams):
    for nodes, team in teams:
        told, heard = [], []
        for rank, own in enumerate(team):
            for each in own.each:
                told += [(rank, peer, each.parts) for peer in each.tells]
                heard += [(peer, rank, each.parts) for peer in each.hears]
        assert sorted(told, key=str) == sorted(heard, key=str), nodes
        assert len({(sender, receiver) for sender, receiver, _ in told if sender != receiver}) == len(told), nodes


def test_every_rank_hears_of_all_once_in_the_order_of_the_line(teams):
    for nodes, team in teams:
        line = sorted(range(len(nodes)), key=nodes.__getitem__)
        assert [own.line.tolist() for own in team] == [line] * len(nodes), nodes
        heard = run(team, ([rank] for rank in range(len(nodes))), lambda parts: [r for part in parts for r in part])
        assert heard == [line] * len(nodes), nodes


def test_all_ranks_know_whether_one_round_joins_them_all(teams):
    for nodes, team in teams:
        is_single = all(len(own.each) == 1 and len(own.each[0].hears) == len(nodes) - 1 for own in team)
        assert {own.is_single for own in team} == {is_single}, nodes


def test_all_ranks_fold_the_same_parts_in_the_same_order(teams):
    for nodes, team in teams:
        assert len(set(run(team, range(len(nodes)), tuple))) == 1, nodes


def test_the_fewest_rounds_cross_between_nodes_and_they_come_last(teams):
    for nodes, team in teams:
        counts = []
        for rank, own in enumerate(team):
            crosses = [any(nodes[peer] != nodes[rank] for peer in each.hears) for each in own.each]
            assert crosses == sorted(crosses), nodes
            assert all(2 <= len(each.parts) <= rounds.RADIX for each in own.each), nodes
            assert rounds.NODE_RADIX ** (crosses.count(False) - 1) < nodes.count(nodes[rank]), nodes
            counts.append(crosses.count(True))
        assert rounds.RADIX ** (max(counts) - 1) < len(set(nodes)), nodes


class Scales:
    """Stands for a program, and notes the bytes of its messages."""

    def __init__(self, own, rank):
        verdicts, backend = SimpleNamespace(rounds=own), SimpleNamespace(cupy=None)
        self.state = SimpleNamespace(rank=rank, size=len(own.line), verdicts=verdicts, backend=backend)
        self.rounds, self.messages = iter(own.each), [0]
        self.copy = self.copy_all = self.fold = self.await_stream = lambda *_: None

    def staging(self, nbytes):
        return Span(STAGING)

    def round(self, payloads, own):
        self.messages += [nbytes for _, nbytes in payloads.values()]
        return [own] * len(next(self.rounds).parts)


@pytest.mark.sampled(3)
def test_no_message_has_more_blocks_than_the_heaviest(teams):
    for nodes, team in teams:
        (heaviest,) = {own.heaviest for own in team}
        for rank, own in enumerate(team):
            for collective in (
                alltoall,
                allgather,
                functools.partial(reduce_scatter, reduction=Reduction(np.dtype("u1"), "sum")),
            ):
                collective(scales := Scales(own, rank), dst=Span(DST), src=Span(SRC), block=1)
                assert 1 <= max(scales.messages) <= heaviest, nodes


def test_an_inbox_takes_the_most_that_rides():
    assert EAGER_BYTES <= CAPACITY
