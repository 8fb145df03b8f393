"""Checks of layouts, transposes, halos and FFT plans against NumPy and SciPy."""

from __future__ import annotations

import functools
import os
import tempfile
from typing import Any

import numpy as np
import scipy.fft

import shmem
from shmem import Array, system
from shmem.check.trial import Check, Skipped, Trial, field_of, values

_SHAPE = (30, 21, 16)
_LARGE = (48, 32, 40)  # on a GPU, enough for generated kernels. Smaller plans use the vendor's library
_SLAB, _PENCIL = (0, 1, 1), (0, 0, 1)


def layouts(trial: Trial) -> None:
    world, whole = trial.world, values((2, *_SHAPE))
    source = shmem.Layout(world, _SHAPE, _PENCIL)
    ends = [_SHAPE[2] * rank**2 // world.size**2 for rank in (world.rank, world.rank + 1)]
    target = shmem.Layout.from_slices(world, _SHAPE, (slice(0, _SHAPE[0]), slice(0, _SHAPE[1]), slice(*ends)))
    src = source.scatter(whole if world.rank == 0 else None)
    trial.expect("scatter", src, whole[(..., *source.slices)])
    dst = trial.poison(target.empty(np.int64, batch=2))
    with shmem.Transpose(source, target, np.int64) as transpose:
        transpose(dst, src)
    trial.expect("a transpose from pencils to uneven slabs", dst, whole[(..., *target.slices)])
    trial.expect("gather", target.gather(dst), whole)


def files(trial: Trial) -> None:
    world, whole, folder = trial.world, values(_SHAPE), trial.limits.folder
    if folder is None and len(set(world.comm.allgather(system.describe_rank(world).host))) > 1:
        raise Skipped("on several hosts it needs --folder")
    saved, loaded = shmem.Layout(world, _SHAPE, _PENCIL), shmem.Layout(world, _SHAPE, (1, 0, 0))
    own = tempfile.TemporaryDirectory(prefix="shmem-check-", dir=folder) if world.rank == 0 else None
    path = os.path.join(world.comm.bcast(own and own.name), "field.npy")
    saved.save(path, trial.upload(whole[saved.slices]))
    trial.expect("load", loaded.load(path), whole[loaded.slices])
    world.barrier()
    if own:
        trial.expect("the file", np.load(path), whole)
        own.cleanup()


def halos(trial: Trial) -> None:
    world, whole, width = trial.world, field_of(_SHAPE, np.float64), 2
    layout = shmem.Layout(world, _SHAPE, (0, 0, 0))
    cells = np.pad(np.arange(whole.size).reshape(_SHAPE), width, "wrap")

    def cells_of(rank: int) -> Array:
        """The numbers of the cells that a rank's block and ghosts stand for."""
        return cells[tuple(slice(part.start, part.stop + 2 * width) for part in layout.slices_of(rank))]

    if world.comm.allreduce(0 in layout.shape):
        raise Skipped("there are more ranks than its array has blocks")
    with shmem.Halo(layout, width, np.float64) as halo:
        array, expected = halo.empty(), whole.ravel()[cells_of(world.rank)]
        for name in ("update", "iupdate"):
            world.device.copy(trial.poison(array)[halo.interior], whole[layout.slices])
            if request := getattr(halo, name)(array):
                request.wait()
            trial.expect(name, array, expected)
        halo.accumulate(array)
        copies = np.bincount(np.concatenate([cells_of(rank).ravel() for rank in range(world.size)]))
        trial.expect("accumulate", array[halo.interior], (whole * copies.reshape(_SHAPE))[layout.slices], 1e-12)


def particles(trial: Trial) -> None:
    """Many particles in each cell add to a symmetric array, where some GPUs lose float atomics. All sums are exact."""
    world, xp, copies = trial.world, trial.world.device.xp, 8
    layout = shmem.Layout(world, _SHAPE, (0, 0, 0))
    cells = np.indices(_SHAPE).reshape(3, -1).T
    for dtype in np.float32, np.float64:
        whole: Array = (np.arange(len(cells)) % 61).reshape(_SHAPE).astype(dtype)
        x = xp.asarray(np.tile(cells + np.array([0.25, 0, -_SHAPE[2]]), (copies, 1)), dtype)
        x = x[layout.locate(x) == world.rank]
        own = tuple(world.device.to_host(x).astype(int).T)
        with shmem.Halo(layout, 1, dtype) as halo:
            array = halo.zeros()
            halo.deposit(array, x, xp.asarray(whole[own]))
            mesh = copies * (0.75 * whole + 0.25 * np.roll(whole, 1, 0))
            trial.expect(f"deposit, {array.dtype}", array[halo.interior], mesh[layout.slices])
            values = 0.75 * mesh + 0.25 * np.roll(mesh, -1, 0)
            trial.expect(f"interpolate, {array.dtype}", halo.interpolate(array, x), values[own])


def _both_ways(trial: Trial, plan: shmem.fft.Plan, u: Array, spectrum: Array, back: Array | None = None) -> None:
    """Compare each direction with its own reference, since in a round trip two errors can cancel."""
    tolerance = 300 * float(np.finfo(u.dtype).eps)
    mine, my_modes = (..., *plan.input.slices), (..., *plan.output.slices)
    for _ in range(2):  # a repeated call takes a short cut
        found = plan.forward(trial.upload(u[mine]))
        trial.expect(f"forward, {u.dtype}", found, spectrum[my_modes], tolerance * abs(spectrum).max())
        found = plan.backward(trial.upload(spectrum[my_modes]))
        trial.expect(f"backward, {u.dtype}", found, (u if back is None else back)[mine], tolerance)


def _pencils(trial: Trial, shape: tuple[int, ...]) -> shmem.Layout:
    """A plan that is left to fill in zeros takes slabs, but a layout spreads the ranks over both axes."""
    return shmem.Layout(trial.world, shape, _PENCIL)


def _fourier(
    trial: Trial, dtype: Any, shape: tuple[int, ...], batch: tuple[int, ...] = (), pencils: bool = False, **options: Any
) -> None:
    if pencils:
        options["grid"] = _pencils(trial, shape)
    u = field_of((*batch, *shape), dtype)
    axes = [axis - len(shape) for axis in options.get("axes", range(len(shape)))]
    transform = scipy.fft.fftn if u.dtype.kind == "c" else scipy.fft.rfftn
    with shmem.fft.Plan(trial.world, shape, dtype, **options) as plan:
        spectrum = transform(u, axes=axes, norm=plan.norm)
        _both_ways(trial, plan, u, spectrum)
        if u.dtype.kind == "f":  # as for a derivative, the first and Nyquist modes are then not Hermitian
            found = plan.backward(trial.upload(1j * spectrum[(..., *plan.output.slices)]))
            expected = scipy.fft.irfftn(1j * spectrum, [shape[axis] for axis in axes], axes, plan.norm)
            tolerance = 300 * float(np.finfo(u.dtype).eps)
            trial.expect("backward of i times that", found, expected[(..., *plan.input.slices)], tolerance)


def dealiased(trial: Trial) -> None:
    shape, modes = (24, 18, 12), (16, 12, 8)
    u = field_of(shape, np.float64)
    kept = [np.r_[: m // 2, 1 - m // 2 : 0] for m in modes[:2]] + [np.arange(modes[2] // 2)]
    full, where = scipy.fft.rfftn(u), np.ix_(*kept)
    spectrum, filtered = np.zeros((*modes[:2], modes[2] // 2 + 1), complex), np.zeros_like(full)
    spectrum[where] = filtered[where] = full[where]
    with shmem.fft.Plan(trial.world, shape, np.float64, modes=modes, grid=_pencils(trial, shape)) as plan:
        _both_ways(trial, plan, u, spectrum, scipy.fft.irfftn(filtered, shape))


def cosines_and_sines(trial: Trial) -> None:
    u = field_of(_SHAPE, np.float64)
    for kinds in (("dct2", "dst1", "fft"), ("dst3", "dct1", "dct4"), ("dct3", "dst2", "dst4")):
        spectrum = u
        for axis, kind in enumerate(kinds):
            if kind == "fft":
                spectrum = scipy.fft.rfft(spectrum, axis=axis)
            else:
                spectrum = getattr(scipy.fft, kind[:3])(spectrum, int(kind[3]), axis=axis)
        with shmem.fft.Plan(trial.world, _SHAPE, np.float64, kinds=kinds) as plan:
            _both_ways(trial, plan, u, spectrum)


def in_place_and_convolve(trial: Trial, shape: tuple[int, ...] = _SHAPE) -> None:
    whole = field_of(shape, np.float64)
    modes = scipy.fft.rfftn(whole)
    factor = np.broadcast_to(1 / (1.0 + np.arange(modes.shape[2])), modes.shape)
    with shmem.fft.Plan(trial.world, shape, np.float64) as plan:
        mine, my_modes = plan.input.slices, plan.output.slices
        u, spectrum = plan.empty_in_place()
        trial.world.device.copy(u, whole[mine])
        trial.expect("forward in place", plan.forward(u, spectrum), modes[my_modes], 1e-10)
        trial.expect("backward in place", plan.backward(spectrum, u), whole[mine], 1e-12)
        smooth = plan.convolve(trial.upload(whole[mine]), trial.upload(factor[my_modes].copy()))
        trial.expect("convolve", smooth, scipy.fft.irfftn(modes * factor, shape)[mine], 1e-12)


def _plan(dtype: Any, shape: tuple[int, ...] = _SHAPE, **options: Any) -> Check:
    return functools.partial(_fourier, dtype=dtype, shape=shape, **options)


CHECKS: dict[str, Check] = {
    "layouts, transposes": layouts,
    "save, load": files,
    "halos": halos,
    "deposit, interpolate": particles,
    "FFT: complex slabs": _plan(np.complex64, grid=_SLAB),
    "FFT: complex pencils": _plan(np.complex128, pencils=True, norm="ortho"),
    "FFT: real slabs": _plan(np.float64, grid=_SLAB, output_grid=_SLAB),
    "FFT: real pencils, odd": _plan(np.float32, (17, 22, 15), pencils=True, batch=(3,)),
    "FFT: two axes, tuned": _plan(np.float64, axes=(0, 1), tune=True),
    "FFT: dealiased": dealiased,
    "FFT: cosines, sines": cosines_and_sines,
    "FFT: in place, convolve": in_place_and_convolve,
    "large FFT: pencils": _plan(np.complex64, _LARGE, pencils=True),
    "large FFT: convolve": functools.partial(in_place_and_convolve, shape=_LARGE),
}
