"""Arrays that are cut into a block for each rank: their layouts, transposes and files."""

from shmem.layout._layout import Layout
from shmem.layout._transpose import Transpose

__all__ = ["Layout", "Transpose"]
