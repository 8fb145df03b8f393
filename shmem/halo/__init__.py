"""Ghost cells around the blocks of a layout."""

from shmem.halo._halo import Halo

__all__ = ["Halo"]
