"""What one rank's work may not do as the job grows, counted in the simulation of `shmem.bench scale`."""

import types

import pytest

from shmem.bench import scale
from shmem.bench.report import Report

SMALL, LARGE = 64, 1024
EXIT, FFT = "exit ahead of the others, without close", "a repeated pencil FFT"
MISMATCH = "the report of an alltoallv mismatch"
REPEATED = ["allreduce of 8 bytes", "broadcast of 8 bytes", "barrier", "a Halo update", "a Halo accumulate"]


@pytest.fixture(scope="module")
def report():
    run = types.SimpleNamespace(rank=0, report=Report({}), world=types.SimpleNamespace(barrier=lambda: None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scale, "SIZES", (SMALL, LARGE))
        scale.suite(run)
    return run.report


@pytest.fixture(scope="module")
def cases(report):
    """By case, the figures of the small job and of the large one."""
    pairs = zip(report.rows[::2], report.rows[1::2], strict=True)
    return {small.case: (small.figures, large.figures) for small, large in pairs}


def test_every_figure_is_labelled_as_simulated(report):
    assert {row.contender for row in report.rows} == {f"simulated, {ranks} ranks" for ranks in (SMALL, LARGE)}


def test_only_an_all_to_all_talks_to_every_rank(cases):
    """A verdict's messages grow with the logarithm of the team: 3 each way within a node, and then 4 or 10."""

    def messages(case, verdicts=0):
        return [f["messages"] - verdicts * v["messages"] for f, v in zip(cases[case], cases["barrier"], strict=True)]

    assert messages("barrier") == [2 * (3 + 4), 2 * (3 + 10)]
    assert messages(FFT, 1) == [2 * (7 + 7), 2 * (31 + 31)]  # a row and a column, and no closing verdict
    assert 0 < messages(EXIT, 1)[1] <= 2 * 10  # twice the logarithm
    recovery = 6 * 26  # with each neighbour of the halo
    assert messages(MISMATCH, 2) == [2 * (n - 1) + recovery for n in (SMALL, LARGE)]
    for case in cases.keys() - {FFT, EXIT, MISMATCH}:
        assert any(len(set(messages(case, verdicts))) == 1 for verdicts in range(5)), case


def test_the_number_of_collectives_does_not_grow(cases):
    for case, (small, large) in cases.items():
        assert small["collectives"] + small["messages"] > 0, case
        assert large["collectives"] == small["collectives"], case


def test_nothing_holds_a_table_of_all_pairs(cases):
    """At 32,768 ranks, 2 KiB for each come to 64 MiB. A table of 4 bytes a pair would take twice that here."""
    for case, (small, large) in cases.items():
        assert large["peak_bytes"] - small["peak_bytes"] < 2048 * LARGE, case
        assert large["gathered_bytes"] < 128 * LARGE, case


@pytest.mark.parametrize("case", [*REPEATED, "a new heap segment"])
def test_memory_and_traffic_do_not_grow(cases, case):
    small, large = cases[case]
    assert large["peak_bytes"] - small["peak_bytes"] < 4 * LARGE
    assert large["gathered_bytes"] == small["gathered_bytes"]
