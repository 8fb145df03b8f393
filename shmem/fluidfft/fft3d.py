"""fluidfft's method "fft3d.mpi_with_shmem"."""

from __future__ import annotations

from typing import Any

import numpy as np

import shmem
from shmem import Array
from shmem.fluidfft._base import BaseFFT, Shape, world

__all__ = ["FFT3DMPIWithShmem", "FFTclass"]


def _ranks_per_axis(size: int, nz: int, ny: int, nx: int) -> tuple[int, int]:
    """Return (p, q), which cut the field along z and y, and the spectrum along ky and kx.

    They give slabs while the ranks fit, and then the pencils that leave the fewest ranks empty. On several ranks ky is
    always cut, or fluidsim would look for its modes along kz. Every rank has some kx, as fluidfft's spectra need.
    """
    columns = nx // 2 + 1

    def merit(q: int) -> tuple[int, int]:
        return min(size // q, nz, ny) * min(q, ny), -q

    q = max((q for q in range(1, min(size // 2, columns) + 1) if size % q == 0), key=merit, default=1)
    return size // q, q


class FFT3DMPIWithShmem(BaseFFT):
    """The transform of a field with the axes (z, y, x) to a spectrum with (kz, ky, kx). Making it is collective.

    The field is cut along z and the spectrum along ky. With more ranks than planes, they are also cut along y and kx.

    Parameters
    ----------
    n0, n1, n2 : int
        The numbers of points along z, y and x.

    Raises
    ------
    ValueError
        On several ranks, if any of these is less than 2.
    """

    def __init__(self, n0: int, n1: int, n2: int) -> None:
        team, shape = world(), (n0, n1, n2)
        # A rank whose block spans an axis would take another path through fluidsim than the others.
        if team.size > 1 and min(shape) < 2:
            raise ValueError(f"on several ranks fluidfft needs at least 2 points along each axis, not {shape}")
        p, q = _ranks_per_axis(team.size, *shape)
        plan = shmem.fft.Plan(team, shape, "float64", norm="forward", grid=(p, q, 1), output_grid=(1, p, q))
        super().__init__(plan, (0, 1, 2))

    def get_dimX_K(self) -> Shape:
        """Return the field's axis for each axis of the spectrum."""
        return self._order

    def get_dim_first_fft(self) -> int:
        """Return the axis that is halved."""
        return 2

    def gather_Xspace(self, ff_loc: Array, root: int | None = 0) -> Array | None:
        """Return the whole field of the blocks `ff_loc` on `root`, or with None on all ranks. Collective."""
        return super().gather_Xspace(ff_loc, root)

    def build_invariant_arrayX_from_2d_indices12X(self, o2d: Any, arr2d: Array) -> Array:
        """Return this rank's block of the field that is `arr2d`, a whole plane of the operator `o2d`, at every z."""
        block = self.create_arrayX()
        block[...] = _part_of_plane(arr2d, self.plan.input)
        return block

    def build_invariant_arrayK_from_2d_indices12X(self, o2d: Any, arr2d: Array) -> Array:
        """Likewise for a spectrum, which is `arr2d` at kz = 0, and zero elsewhere. `o2d` must not be transposed."""
        block = self.create_arrayK(0)
        block[0] = _part_of_plane(arr2d, self.plan.output)
        return block


def _part_of_plane(plane: Array, layout: shmem.Layout) -> Array:
    if np.shape(plane) != layout.global_shape[1:]:
        raise ValueError(
            f"arr2d has shape {np.shape(plane)}, but a whole plane has {layout.global_shape[1:]}. "
            "The operator in two dimensions must be sequential, with the same ny and nx"
        )
    return plane[layout.slices[1:]]


FFTclass = FFT3DMPIWithShmem
