"""Plugins of fluidfft, with which fluidsim runs on shmem's FFT.

Set `params.oper.type_fft` to "fft3d.mpi_with_shmem" or "fft2d.mpi_with_shmem". fluidfft then imports the module
`fft3d` or `fft2d` of this package, and makes an object of its `FFTclass`.
"""
