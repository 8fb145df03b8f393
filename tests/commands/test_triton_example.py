"""The Jacobi example in Triton, run as a user runs it."""

import importlib.util
import re

import numpy as np
import pytest
from scipy import ndimage
from support import ROOT, run_job


@pytest.mark.slow
def test_jacobi_in_triton_agrees_with_a_serial_run():
    if not all(map(importlib.util.find_spec, ["torch", "triton"])):
        pytest.skip("needs PyTorch and Triton")
    f = np.random.default_rng(0).random((301, 301))
    u = np.zeros_like(f)
    for _ in range(20):
        u = (ndimage.convolve(u, [[0, 1, 0], [1, 0, 1], [0, 1, 0]], mode="constant") + f) / 4
    example = ROOT / "examples" / "jacobi_triton.py"
    status, output = run_job(2, example, SHMEM_TRANSPORT="direct", SHMEM_PRETEND_NODES=1)
    assert status == 0, output
    (mean,) = re.findall(r"solve_in_triton: mean ([\d.]+)", output)
    assert float(mean) == pytest.approx(u.mean(), abs=1e-11)
