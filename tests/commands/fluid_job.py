"""`python fluid_job.py FOLDER PART...` runs those parts on shmem's plugins of fluidfft, and leaves results in FOLDER.

fluiddyn ends a failed job with status 0, so each part that passes on all ranks leaves the file `PART.passed`.
"""

import contextlib
import functools
import gc
import io
import sys
import unittest
import warnings
from pathlib import Path

import fluidfft
import fluidsim
import numpy as np
import pytest
from fluidfft.fft2d.operators import OperatorsPseudoSpectral2D
from fluidfft.fft2d.testing import complete_test_class_2d
from fluidfft.fft3d.operators import OperatorsPseudoSpectral3D
from fluidfft.fft3d.testing import complete_test_class_3d
from mpi4py import MPI

import shmem

COMM = MPI.COMM_WORLD
FOLDER = Path(sys.argv[1])
SHAPES = [
    *((16, 24), (11, 13), (9, 10), (7, 8), (5, 6), (2, 4), (3, 5)),
    *((8, 4, 6), (5, 7, 9), (3, 6, 8), (2, 2, 2), (6, 3, 3)),
]
"""Even, odd and uneven. The small ones give pencils, empty ranks, and ranks with one column of the spectrum."""
RUNS = {
    "ns2d-even": (20, 24),
    "ns2d-odd": (20, 21),
    "ns3d-even": (12, 10, 16),
    "ns3d-odd": (11, 14, 9),
    "ns3d-thin": (3, 12, 10),
}
"""With an odd number of points in all, the sequential method would fail."""


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12, strict=True)


def make_operators(shape, method="mpi_with_shmem"):
    kind = OperatorsPseudoSpectral2D if len(shape) == 2 else OperatorsPseudoSpectral3D
    return kind(*shape[::-1], *[2 * np.pi] * len(shape), fft=f"fft{len(shape)}d.{method}")


def block_of(whole, starts, shape):
    return whole[tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))].copy()


def field_block(operators, whole):
    return block_of(whole, operators.seq_indices_first_X, operators.shapeX_loc)


def spectrum_block(operators, whole):
    turned = whole.T if getattr(operators, "is_transposed", False) else whole
    assert turned.shape == operators.shapeK_seq
    return block_of(turned, operators.seq_indices_first_K, operators.shapeK_loc)


def own_tests():
    """Those that fluidfft makes for its plugins."""
    cases = type("Cases", (unittest.TestCase,), {})
    complete_test_class_2d("fft2d.mpi_with_shmem", cases)
    complete_test_class_3d("fft3d.mpi_with_shmem", cases)
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(cases)
    assert tests.countTestCases() == (5 if COMM.size == 1 else 3)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        tests.debug()
    assert not printed.getvalue()  # a test whose operators are refused prints that, and passes


def check_transforms(ours, field):
    spectrum = np.fft.rfftn(field, norm="forward")
    x, k = field_block(ours, field), spectrum_block(ours, spectrum)
    found_x, found_k = ours.create_arrayX(np.nan), ours.create_arrayK(np.nan)
    ours.fft_as_arg(x, found_k)
    ours.ifft_as_arg(k, found_x)
    for found in found_k, ours.fft(x):
        close(found, spectrum_block(ours, spectrum))
        assert found.flags.c_contiguous
    for found in found_x, ours.ifft(k):
        close(found, field_block(ours, field))

    # fluidsim makes a random spectrum that of a real field by a round trip.
    noise = np.random.default_rng(1).normal(size=(*spectrum.shape, 2)) @ [1, 1j]
    real = np.fft.irfftn(noise, field.shape, range(field.ndim), norm="forward")
    close(ours.ifft(spectrum_block(ours, noise)), field_block(ours, real))

    close(ours.compute_energy_from_X(x), (field**2).mean() / 2)
    close(ours.compute_energy_from_K(k), (field**2).mean() / 2)
    close(ours.sum_wavenumbers((1 + 2j) * abs(k) ** 2), (1 + 2j) * (field**2).mean())
    close(ours.oper_fft.scatter_Xspace(field if COMM.rank == 0 else None), x)
    close(ours.oper_fft.gather_Xspace(x, None), field)
    assert (ours.oper_fft.gather_Xspace(x) is None) == (field.ndim == 3 and COMM.rank > 0)
    assert len(set(COMM.allgather(ours.is_sequential))) == 1


def check_spectra(ours, theirs, field):
    for name in ("KX", "KY") if field.ndim == 2 else ("Kx", "Ky", "Kz"):
        close(getattr(ours, name), spectrum_block(ours, getattr(theirs, name)))
    names = ["compute_1dspectra", "compute_2dspectrum", "compute_spectrum_kykx"]
    if field.ndim == 3:
        names = ["compute_1dspectra", "compute_3dspectrum", "compute_spectrum_kzkh"]
    elif any(COMM.allgather(0 in ours.shapeK_loc)):
        names = names[1:]  # the first raises an IndexError on an empty rank
    energy = abs(np.fft.rfftn(field, norm="forward")) ** 2
    for name in names:
        found, expected = getattr(ours, name)(spectrum_block(ours, energy)), getattr(theirs, name)(energy.copy())
        close(np.hstack(found), np.hstack(expected))


def check_invariant_arrays(ours, field):
    plugin, plane, o2d = ours.oper_fft, field[0], make_operators(field.shape[1:], "with_pyfftw")
    invariant = np.broadcast_to(plane, field.shape)
    close(plugin.build_invariant_arrayX_from_2d_indices12X(o2d, plane), field_block(ours, invariant))
    found = plugin.build_invariant_arrayK_from_2d_indices12X(o2d, np.fft.rfft2(plane, norm="forward"))
    close(found, spectrum_block(ours, np.fft.rfftn(invariant, norm="forward")))
    with pytest.raises(ValueError, match="whole plane"):
        plugin.build_invariant_arrayX_from_2d_indices12X(o2d, plane[:1])


def shapes():
    """Many objects live at once, before, during and after a world of the program's own."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = [make_operators(shape) for shape in SHAPES[::2]]
        with shmem.init(backend="host") as world:
            made += [make_operators(shape) for shape in SHAPES[1::2]]
            world.barrier()
    empty = [ours for ours in made if 0 in (*ours.shapeX_loc, *ours.shapeK_loc)]
    assert sum("has an empty block" in str(warning.message) for warning in caught) == len(empty)
    assert any(COMM.allgather(bool(empty))) == (COMM.size > 2)
    while made:
        ours = made.pop()
        field = np.random.default_rng(0).normal(size=ours.shapeX_seq)
        check_transforms(ours, field)
        check_spectra(ours, make_operators(field.shape, "with_pyfftw"), field)
        if field.ndim == 3:
            check_invariant_arrays(ours, field)
        if len(made) == 2 * COMM.rank + 1:  # ranks drop their plans at different times
            gc.collect()
    assert min(ours.oper_fft.run_benchs(1)) > 0


def refusals():
    """A bad array on the last rank raises on all, and the object stays usable."""
    is_last = COMM.rank == COMM.size - 1
    for shape in (8, 16), (8, 8, 8):
        plugin = fluidfft.create_fft_object(f"fft{len(shape)}d.mpi_with_shmem", *shape)
        x, k = plugin.create_arrayX(1), plugin.create_arrayK(0)
        for bad in k[:1], k.astype(np.complex64):
            with pytest.raises((TypeError, ValueError) if is_last else shmem.MismatchError):
                plugin.fft_as_arg(x, bad if is_last else k)
            with pytest.raises((TypeError, ValueError) if is_last else shmem.MismatchError):
                plugin.ifft_as_arg(bad if is_last else k, x)
        with pytest.raises(ValueError if is_last else shmem.MismatchError, match="shape"):
            plugin.sum_wavenumbers(k[:1] if is_last else k)
        close(plugin.compute_energy_from_K(plugin.fft(x)), 0.5)
    for shape in [(1, 8), (8, 3), (1, 8, 8), (8, 1, 8)] if COMM.size > 1 else []:
        with pytest.raises(ValueError, match="on several ranks"):
            make_operators(shape)


def start_simulation(name, shape, method):
    solver = fluidsim.import_simul_class_from_key(name.partition("-")[0])
    params = solver.create_default_params()
    params.short_name_type_run = name + method
    params.oper.type_fft = f"fft{len(shape)}d.{method}"
    for axis, n in zip("xyz", shape[::-1], strict=False):
        params.oper["n" + axis], params.oper["L" + axis] = n, 2 * np.pi
    params.nu_2 = 0.01
    params.init_fields.type = "in_script"
    params.forcing.enable = min(shape) >= 8  # its coarse grid must fit
    params.forcing.type, params.forcing.nkmin_forcing, params.forcing.nkmax_forcing = "tcrandom", 1, 2
    params.forcing.key_forced = "rot_fft" if len(shape) == 2 else "vx_fft"
    params.time_stepping.USE_T_END, params.time_stepping.it_end = False, 2
    # The time step that fluidsim would choose depends on the blocks.
    params.time_stepping.USE_CFL, params.time_stepping.deltat0 = False, 0.05
    params.output.periods_print.print_stdout = 0
    for output in "spectra", "spect_energy_budg", "spatial_means":
        params.output.periods_save[output] = 1e-3

    np.random.seed(0)  # for the forcing
    simulation = solver(params)
    operators, spectra = simulation.oper, simulation.state.state_spect
    for number, spectrum in enumerate(spectra):
        spectrum[...] = operators.fft(field_block(operators, np.random.default_rng(number).normal(size=shape)))
    if len(shape) == 3:
        operators.project_perpk3d(*np.asarray(spectra))
    operators.dealiasing(spectra)
    simulation.state.statephys_from_statespect()
    return simulation


def simulate(name, method="mpi_with_shmem"):
    """Run a simulation, restart it from its last file, and move its folder to FOLDER/method/name."""
    simulation = start_simulation(name, RUNS[name], method)
    simulation.time_stepping.start()
    COMM.Barrier()
    params, solver = fluidsim.load_for_restart(simulation.output.path_run)
    params.time_stepping.it_end += 2
    simulation = solver(params)
    assert simulation.oper.type_fft.startswith("shmem.") == (method == "mpi_with_shmem")
    simulation.time_stepping.start()
    assert simulation.time_stepping.it == 4
    COMM.Barrier()
    if COMM.rank == 0:
        (FOLDER / method).mkdir(exist_ok=True)
        Path(simulation.output.path_run).rename(FOLDER / method / name)


def sequential():
    for name in RUNS:
        simulate(name, "with_pyfftw")


PARTS = {part.__name__: part for part in (own_tests, shapes, refusals, sequential)}
PARTS |= {name: functools.partial(simulate, name) for name in RUNS}

if __name__ == "__main__":
    for part in sys.argv[2:]:
        PARTS[part]()
        COMM.Barrier()
        (FOLDER / f"{part}.passed").touch()
