"""Distributed FFTs: local transforms by CuPy or SciPy, with shmem's transposes in between."""

from shmem.fft.fused import Fused
from shmem.fft.plan import Plan

__all__ = ["Fused", "Plan"]
