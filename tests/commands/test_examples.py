"""The examples, run as a user runs them."""

import re

import numpy as np
import pytest
from scipy import ndimage
from support import ROOT, run_job

pytestmark = pytest.mark.sampled(1)

NAS_CHECKSUMS = [
    (554.6087004964, 484.5363331978),
    (554.6385409189, 486.5304269511),
    (554.6148406171, 488.3910722336),
    (554.5423607415, 490.1273169046),
    (554.4255039624, 491.7475857993),
    (554.2683411902, 493.2597244941),
]
# At t = 0.1, from the 512³ spectral run distributed with cuDecomp. Any grid from 16³ up gives them.
VORTEX_ENERGY, VORTEX_ENSTROPHY = 0.124953117517, 0.375249931114


def run(name, ranks, *arguments, nodes=1):
    status, output = run_job(ranks, ROOT / "examples" / f"{name}.py", *arguments, SHMEM_PRETEND_NODES=nodes)
    assert status == 0, output
    return output


def number_after(words, output):
    return float(re.findall(rf"{words} ([-+.\de]+|nan)", output)[-1])


@pytest.mark.parametrize(("ranks", "nodes"), [(None, 1), (3, 2)])
def test_nas_ft_gives_the_published_checksums(ranks, nodes):
    found = re.findall(r"checksum (\S+) (\S+)", run("nas_ft", ranks, nodes=nodes))
    np.testing.assert_allclose(np.array(found, float), NAS_CHECKSUMS, rtol=1e-12)


@pytest.mark.parametrize(("ranks", "points"), [(2, 16), (3, 17)])
def test_taylor_green_gives_the_published_energy_and_enstrophy(ranks, points):
    output = run("taylor_green", ranks, "--points", points, "--end", 0.1)
    assert number_after("t = 0.1: energy", output) == pytest.approx(VORTEX_ENERGY, abs=1e-11)
    assert number_after("enstrophy", output) == pytest.approx(VORTEX_ENSTROPHY, abs=1e-11)


def test_taylor_green_restarts_on_a_finer_grid_and_other_ranks(tmp_path):
    """The grids are those of the test above, so that a GPU has their kernels."""
    path = tmp_path / "vortex.npy"
    run("taylor_green", 2, "--points", 16, "--end", 0.07, "--save", path)
    output = run("taylor_green", 3, "--points", 17, "--end", 0.1, "--restart", path, "--save", path)
    assert number_after("t = 0.1: energy", output) == pytest.approx(VORTEX_ENERGY, abs=1e-11)
    assert number_after("enstrophy", output) == pytest.approx(VORTEX_ENSTROPHY, abs=1e-11)
    assert np.load(path).shape == (3, 17, 17, 9)
    np.testing.assert_allclose(np.load(path)[:, 0, 0, 0], 0.1j, atol=1e-14)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (np.zeros((3, 4, 4, 4)), "is not a checkpoint from --save: it holds float64 of shape (3, 4, 4, 4)"),
        (np.zeros((3, 4, 4, 3), complex), "is not a checkpoint from --save: it holds no time"),
        (np.full((3, 4, 4, 3), 5j), "beyond the checkpoint's time, 5"),
    ],
    ids=["field", "spectrum", "later"],
)
def test_taylor_green_refuses_a_file_that_it_cannot_go_on_from(tmp_path, content, words):
    np.save(tmp_path / "other.npy", content)
    status, output = run_job(None, ROOT / "examples" / "taylor_green.py", "--restart", tmp_path / "other.npy")
    assert status == 2 and words in output, output


@pytest.mark.slow
def test_taylor_green_draws_a_curve_and_a_slice(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    run("taylor_green", 2, "--points", 16, "--end", 0.05, "--plot", tmp_path / "vortex.png")
    coloured = np.ptp(image.imread(tmp_path / "vortex.png")[..., :3], axis=2) > 0.1
    curve, plane = (half.mean() for half in np.array_split(coloured, 2, axis=1))
    assert 0.001 < curve < 0.05 and plane > 0.3


@pytest.mark.parametrize("ranks", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_poisson_finds_the_exact_solution(ranks):
    assert number_after("error", run("poisson", ranks)) < 1e-13


def test_free_space_finds_the_potential_of_a_gaussian():
    assert number_after("error", run("free_space", 3, nodes=2)) < 1e-12


@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (3, 2)])
def test_gross_pitaevskii_follows_the_exact_soliton(ranks, nodes):
    assert number_after("t = 1: root mean square error", run("gross_pitaevskii", ranks, nodes=nodes)) < 1e-5


@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (3, 2)])
def test_slab_fft_agrees_with_numpy(ranks, nodes):
    assert number_after("fftn", run("slab_fft", ranks, nodes=nodes)) < 1e-10


@pytest.mark.parametrize(("ranks", "nodes"), [(None, 1), (3, 1), (3, 2)])
def test_jacobi_agrees_with_a_serial_run(ranks, nodes):
    f = np.random.default_rng(0).random((301, 301))
    u = np.zeros_like(f)
    for _ in range(100):
        u = (ndimage.convolve(u, [[0, 1, 0], [1, 0, 1], [0, 1, 0]], mode="constant") + f) / 4
    output = run("jacobi", ranks, nodes=nodes)
    assert number_after("serial run", output) < 1e-12
    assert number_after("mean", output) == pytest.approx(u.mean(), abs=1e-11)


@pytest.mark.gpu
def test_jacobi_writes_its_halos_from_the_kernel():
    status, output = run_job(2, ROOT / "examples" / "jacobi.py", SHMEM_TRANSPORT="direct", SHMEM_PRETEND_NODES=1)
    assert status == 0 and "solve_in_kernel" in output, output
