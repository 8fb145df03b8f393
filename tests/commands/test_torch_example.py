"""The neural operator, run as a user runs it."""

import importlib.util
import re

import pytest
from support import ROOT, run_job


@pytest.mark.parametrize(("ranks", "space"), [(4, 2), pytest.param(3, 3, marks=pytest.mark.slow)])
def test_torch_neural_operator_learns_the_same_however_it_is_split(ranks, space):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    status, output = run_job(ranks, ROOT / "examples" / "neural_operator.py", "--space", space, OMP_NUM_THREADS=1)
    assert status == 0, output
    line = rf"{space} ranks to a field, {ranks // space} replicas: loss (\S+) -> (\S+)"
    first, last = map(float, re.search(line, output).groups())
    assert last < first / 10
    assert float(re.search(r"difference from one rank (\S+)", output)[1]) < 1e-9
