"""The stand-in for a GPU shows the mistakes that it is there for. The scenarios are in jobs/planted.py."""

import sys

import pytest
from jobs.launch import Job
from support import ROOT

CASES = [
    ("hip", "sending_before_the_packing"),
    ("cuda", "voting_before_the_loading"),
    ("cuda", "computing_before_the_unpacking"),
    ("hip", "freeing_a_temporary_early"),
]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("backend", "fault"), CASES)
def test_a_missing_wait_and_an_early_free_give_wrong_data(backend, fault):
    """Each has a job of its own, since the late work may go on to crash it."""
    outcome = Job(2, "planted.py", fault, wrapper=[sys.executable, ROOT / "tests" / "standin", backend]).run()
    assert outcome.said("outcome") == [f"{fault}: True without the fault, False with it"], outcome.output
