"""`Plan.resample`, on spectra from SciPy. tests/unit/test_resampling_rule.py tries every kind, norm and length."""

import numpy as np
import pytest
from resampling_reference import spectra
from support import is_poison, need_ranks, poisoned, scatter_strides, upload

import shmem
from shmem.fft import Plan


@pytest.fixture(scope="module")
def plans(world):
    """Up on one axis and down on the other. The target's last rank has nearly all, and those between have nothing."""
    rows = np.s_[1:] if world.rank == world.size - 1 else np.s_[: world.rank == 0]
    uneven = shmem.Layout.from_slices(world, (11, 4), (rows if world.size > 1 else np.s_[:], np.s_[:]))
    with (
        Plan(world, (6, 10), "f8", support=(3, None)) as source,
        Plan(world, (11, 9), "f8", modes=(None, 6), norm="ortho", output_grid=uneven) as target,
    ):
        yield source, target


def blocks(source, target, batch=(), seed=0):
    pair = spectra(source, target, batch, seed)
    return [whole[(..., *plan.output.slices)].copy() for whole, plan in zip(pair, (source, target), strict=True)]


def assert_close(team, found, expected):
    found = team.device.to_host(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e4 * np.finfo(expected.dtype).eps)


@pytest.mark.parametrize("arrays", ["new", "symmetric", "strided", "overlapping", "numpy"])
def test_both_ways_with_any_arrays(world, plans, arrays):
    rng = np.random.default_rng(world.rank)
    for seed, (source, target, batch) in enumerate([(*plans, (2,)), (*plans[::-1], ()), (*plans, (2,))]):
        given, expected = blocks(source, target, batch, seed)
        spectrum, out = upload(world, given), poisoned(world, expected.shape, "c16", symmetric=arrays == "symmetric")
        if arrays == "strided":
            spectrum, out = scatter_strides(spectrum, rng), scatter_strides(out, rng)
        elif arrays == "overlapping":
            memory = poisoned(world, max(given.size, expected.size), "c16", symmetric=True)
            spectrum, out = (memory[: a.size].reshape(a.shape) for a in (given, expected))
            world.device.copy(spectrum, given)
        elif arrays == "numpy":
            spectrum, out = given.copy(), np.full_like(expected, np.nan)
        found = target.resample(spectrum, source, None if arrays == "new" else out)
        assert (found is out) == (arrays != "new")
        assert_close(world, found, expected)
        assert arrays == "overlapping" or np.array_equal(world.device.to_host(spectrum), given)


def test_a_plan_is_its_own_source_in_place(world, plans):
    given, expected = blocks(plans[1], plans[1])
    given[:, 3] = np.nan  # the place of the dropped Nyquist mode
    spectrum = upload(world, given)
    assert_close(world, plans[1].resample(spectrum, plans[1], spectrum), expected)


def test_walls_with_an_untransformed_axis_on_a_stream(world):
    options = {"axes": (0, 2), "kinds": ("dct1", "dst3"), "norm": "ortho"}
    with (
        Plan(world, (5, 2, 6), "f4", **options) as source,
        Plan(world, (7, 2, 4), "f4", **options, output_grid=(0, 1, 1)) as target,
    ):
        given, expected = blocks(source, target, (2,))
        spectrum, stream = upload(world, given), world.device.stream()
        world.device.synchronize()
        found = target.resample(spectrum, source, stream=stream)
        stream.synchronize()
        assert_close(world, found, expected)
        source.close()
        with pytest.raises(shmem.ClosedError, match="source has been closed"):
            target.resample(spectrum, source)
        with pytest.raises(shmem.ClosedError, match="the plan has been closed"):
            source.resample(found, target)
    world.barrier()


def test_a_bad_argument_on_one_rank_raises_on_all(world, plans):
    source, target = plans
    given, expected = blocks(source, target)
    spectrum, out = upload(world, given), poisoned(world, expected.shape, "c16")
    for arguments, kind, words in [
        ((spectrum, source.output), TypeError, "source must be the Plan"),
        ((given.astype("c8"), source), TypeError, "spectrum has dtype complex64.*Nothing is cast"),
        ((spectrum[1:], source), ValueError, "spectrum has shape"),
        ((spectrum, source, out[None]), ValueError, r"out has the leading axes \(1,\)"),
    ]:
        with pytest.raises(kind if world.rank == 0 else shmem.MismatchError, match=words if world.rank == 0 else "bad"):
            target.resample(*(arguments if world.rank == 0 else (spectrum, source)))
            world.barrier()
        world.barrier()
    with pytest.raises(TypeError, match=r"a fused function cannot.*resample"):
        target.fuse(lambda u: target.resample(u, target))(out)
    world.barrier()
    assert_close(world, target.resample(spectrum, source, out), expected)


def test_a_source_of_another_team_is_refused(world, plans):
    with world.split(0) as other, Plan(other, (6, 10), "f8", support=(3, None)) as source:
        with pytest.raises(ValueError, match="another team"):
            plans[1].resample(np.zeros(source.output.shape, "c16"), source)
        world.barrier()


def test_ranks_that_pass_different_sources_all_raise(world, plans):
    need_ranks(world, 2)
    source, target = plans[world.rank == 0], plans[1]
    out = poisoned(world, target.output.shape, "c16")
    with pytest.raises(shmem.MismatchError, match=r"resample.*passed .*(spectrum of Plan|pair of plans)"):
        target.resample(upload(world, np.ones(source.output.shape, "c16")), source, out)
        world.barrier()
    world.barrier()
    assert world.kernels_can_wait or is_poison(world, out)  # queued kernels still write their zeros


@pytest.mark.gpu
def test_a_graph_replays_it(world, plans):
    if not world.kernels_can_wait:
        pytest.skip("needs kernels that can wait")
    source, target = plans
    spectrum, out = source.output.zeros("c16"), target.output.zeros("c16")
    target.resample(spectrum, source, out)
    world.device.synchronize()
    with world.device.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        target.resample(spectrum, source, out)
        graph = stream.end_capture()
        for seed in 1, 2:
            given, expected = blocks(source, target, seed=seed)
            world.device.copy(spectrum, given)
            world.device.memset(out, 0xFF)
            graph.launch(stream)
            assert_close(world, out, expected)
