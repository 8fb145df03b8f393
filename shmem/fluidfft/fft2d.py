"""fluidfft's method "fft2d.mpi_with_shmem"."""

from __future__ import annotations

import numpy as np

import shmem
from shmem import Array
from shmem.fluidfft._base import BaseFFT, plain, world

__all__ = ["FFT2DMPIWithShmem", "FFTclass"]


def _spectrum_layout(team: shmem.Team, ny: int, nx: int) -> shmem.Layout:
    """Cut the spectrum along kx, so that the first rank has kx = 0 and the last at least two columns.

    With any other cut, fluidfft's spectra would count the Nyquist column twice.
    """
    columns = nx // 2 + 1
    if team.size == 1 or columns >= 2 * team.size:
        return shmem.Layout(team, (ny, columns), (1, team.size))
    bounds = [-(-rank * (columns - 2) // (team.size - 1)) for rank in range(team.size)] + [columns]
    return shmem.Layout.from_slices(team, (ny, columns), np.s_[:, bounds[team.rank] : bounds[team.rank + 1]])


class FFT2DMPIWithShmem(BaseFFT):
    """The transform of a field with the axes (y, x), which is cut along y. Making it is collective.

    On several ranks the spectrum has the axes (kx, ky) and is cut along kx, and on one rank it has (ky, kx). fluidsim
    takes both for granted.

    Parameters
    ----------
    n0, n1 : int
        The numbers of points along y and x.

    Raises
    ------
    ValueError
        On several ranks, if `n0` is less than 2 or `n1` less than 4.
    """

    def __init__(self, n0: int, n1: int) -> None:
        team = world()
        if team.size > 1 and (n0 < 2 or n1 < 4):
            raise ValueError(f"on several ranks fluidfft needs ny >= 2 and nx >= 4, not ny = {n0} and nx = {n1}")
        output = _spectrum_layout(team, n0, n1)
        plan = shmem.fft.Plan(team, (n0, n1), "float64", norm="forward", grid=(team.size, 1), output_grid=output)
        super().__init__(plan, (1, 0) if team.size > 1 else (0, 1))
        # NumPy transposes to and from this faster than a plan takes a transposed view.
        self._scratch = self.create_arrayK(shape=plan.output.shape) if team.size > 1 else None

    def get_is_transposed(self) -> bool:
        """Return whether the spectrum has the axes (kx, ky)."""
        return self.nb_proc > 1

    def get_x_adim_loc(self) -> tuple[Array, ...]:
        """Return the indices of this rank's points along y and x."""
        return tuple(line.ravel() for line in self.plan.input.indices())

    def _is_spectrum(self, array: object) -> bool:
        """Whether NumPy can copy it without a cast or a broadcast. The plan refuses other arrays, on all ranks."""
        return isinstance(array, np.ndarray) and array.dtype == np.complex128 and array.shape == self.get_shapeK_loc()

    def fft_as_arg(self, fieldX: Array, fieldK: Array) -> None:
        """Write the spectrum of `fieldX`, divided by the number of points, to `fieldK`. Collective."""
        if self._scratch is None:
            super().fft_as_arg(fieldX, fieldK)
        elif self._is_spectrum(fieldK) and fieldK.flags.writeable:
            np.copyto(fieldK, self.plan.forward(plain(fieldX), self._scratch).T)
        else:
            self.plan.forward(fieldX, np.transpose(fieldK))

    def ifft_as_arg(self, fieldK: Array, fieldX: Array) -> None:
        """Write the field whose spectrum is `fieldK` to `fieldX`. Collective."""
        if self._scratch is None:
            super().ifft_as_arg(fieldK, fieldX)
        elif self._is_spectrum(fieldK):
            np.copyto(self._scratch, fieldK.T)
            self.plan.backward(self._scratch, plain(fieldX))
        else:
            self.plan.backward(np.transpose(fieldK), fieldX)


FFTclass = FFT2DMPIWithShmem
