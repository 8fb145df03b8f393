"""The examples of halos, particles and checkpoints, run as a user runs them."""

import re

import numpy as np
import pytest
from scipy.special import jv
from support import ROOT, run_job


def output_of(name, ranks, *arguments, nodes=1):
    status, output = run_job(ranks, ROOT / "examples" / f"{name}.py", *arguments, SHMEM_PRETEND_NODES=nodes)
    assert status == 0, output
    return output


def number_after(words, output):
    return float(re.search(rf"{words} (\S+)", output)[1])


def by_id(path):
    rows = np.load(path)
    return rows[np.argsort(rows[:, 1])]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("ranks", "nodes"), [(None, 1), (4, 2)])
def test_heat_decays_as_it_must(ranks, nodes):
    assert number_after("error", output_of("heat", ranks, nodes=nodes)) < 1e-14


def test_particles_converge_to_the_zeldovich_wave(tmp_path):
    errors = []
    for n in 16, 32:
        printed = output_of("particle_mesh", 2, "--points", n, "--save", tmp_path / "end.npy")
        rows = by_id(tmp_path / "end.npy")
        q = np.indices((n, n, n)).reshape(3, -1).T + 0.5
        moved = 0.6 * n / (4 * np.pi) * np.outer(np.cos(2 * np.pi / n * (q[:, 0] + q[:, 1])), [1, 1, 0])
        errors.append(np.linalg.norm(rows[:, 2:5] - q - moved) / np.linalg.norm(moved))
        assert number_after("error", printed) == pytest.approx(errors[-1], abs=1e-8)
    assert errors[1] < min(0.04, errors[0] / 2)
    # The wave's m-th harmonic lies at k = m √2, and has the amplitude J_m(m a).
    assert number_after("k = 1: power", printed) == pytest.approx(2 * jv(1, 0.6) ** 2, rel=0.06)
    assert number_after("k = 2: power", printed) < 1e-20 < number_after("k = 3: power", printed)


@pytest.mark.slow
def test_a_restart_on_other_ranks_continues_the_same_run(tmp_path):
    whole, parts = tmp_path / "whole.npy", tmp_path / "parts.npy"
    output_of("particle_mesh", None, "--points", 14, "--save", whole)
    output_of("particle_mesh", 4, "--points", 14, "--steps", 9, "--save", parts, nodes=2)
    assert (np.load(parts)[:, 0] == 9).all()
    output_of("particle_mesh", 3, "--points", 14, "--restart", parts, "--save", parts)
    np.testing.assert_array_equal(by_id(parts)[:, 1], np.arange(14**3))
    np.testing.assert_allclose(by_id(parts), by_id(whole), rtol=0, atol=1e-11)
