"""Fails unless mpi4py loads the MPI that the argument names, and no other."""

import re
import sys
from pathlib import Path

import mpi4py

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

EXPECTED = {  # the start of the library's version, and its file
    "mpich": ("MPICH", "libmpi"),
    "openmpi5": ("Open MPI v5.", "libmpi"),
    "openmpi4": ("Open MPI v4.", "libmpi"),
    "abi": ("MPICH", "libmpi_abi"),
}

start, file = EXPECTED[sys.argv[1]]
version = " ".join(re.split("[,\n]", MPI.Get_library_version())[0].split())
files = set(re.findall(r"/(libmpi(?:_abi)?)\.so", Path("/proc/self/maps").read_text()))
print(f"mpi4py has loaded {version} from {' and '.join(sorted(files))}")
if not version.startswith(start) or files != {file}:
    sys.exit(f"{sys.argv[1]} should be {start} from {file}")
