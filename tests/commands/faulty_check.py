"""`python faulty_check.py FAULT [OPTION...]` is `python -m shmem.check` with that fault planted on the last rank."""

import contextlib
import itertools
import sys
import time

import numpy as np

import shmem
from shmem import system
from shmem.check.__main__ import main


def wrap(kind, name, wrapper):
    """`wrapper` gets the method, and then its arguments."""
    method = getattr(kind, name)
    setattr(kind, name, lambda *arguments, **options: wrapper(method, *arguments, **options))


def spoil(kind, name, which=None, when=lambda self: True):
    """After the method, the last element is wrong: of the argument with that number, or else of the result."""

    def spoilt(method, self, *arguments, **options):
        result = method(self, *arguments, **options)
        array = result if which is None else arguments[which]
        array = array[0] if isinstance(array, tuple) else array
        if array.size and when(self):
            array[(-1,) * array.ndim] += 100
        return result

    wrap(kind, name, spoilt)


def takes(route):
    return lambda team: team.route(0) == route


def everything():
    """One wrong element in each operation."""
    for name in ("alltoall", "alltoallv", "broadcast", "reduce_scatter", "get"):
        spoil(shmem.Team, name, 0)
    spoil(shmem.Team, "migrate")
    spoil(shmem.Transpose, "__call__", 0)
    spoil(shmem.Layout, "load")
    spoil(shmem.Halo, "update", 0)
    spoil(shmem.Halo, "interpolate")
    spoil(shmem.fft.Plan, "forward")
    wrap(shmem.Team, "fetch_xor", lambda method, *arguments: method(*arguments) ^ 1)

    def silent(method, *arguments):
        with contextlib.suppress(shmem.MismatchError):
            method(*arguments)

    wrap(shmem.Team, "alltoall", silent)
    flag_without_data()


def flag_without_data():
    """Now and then a flag arrives and its data does not, as from a stale cache."""
    calls = itertools.count(1)

    def put_signal(method, team, dst, src, *rest):
        count = len(src) - (next(calls) % 37 == 0)
        method(team, dst[:count], src[:count], *rest)

    wrap(shmem.Team, "put_signal", put_signal)


def errors_that_cancel():
    """A round trip gives the right values."""
    wrap(shmem.fft.Plan, "forward", lambda method, plan, u: -method(plan, u))
    wrap(shmem.fft.Plan, "backward", lambda method, plan, spectrum: method(plan, -spectrum))


def direct_route():
    spoil(shmem.Team, "alltoallv", 0, takes("direct"))
    spoil(shmem.Team, "migrate")


def gpu_aware_mpi():
    spoil(shmem.Team, "migrate", when=takes("mpi"))


def generated_kernels():
    spoil(shmem.fft.Plan, "forward", when=lambda plan: "generated kernels" in repr(plan))


def fft_library():
    spoil(shmem.fft.Plan, "forward", when=lambda plan: "generated kernels" not in repr(plan))


def kernel_reads_early():
    import cupy

    wait = "in_time = shmem::wait_until(mine, shmem::GE, number, seconds)"
    wrap(
        cupy.RawKernel,
        "__init__",
        lambda method, self, code, *rest, **options: method(
            self, code.replace(wait, "in_time = true"), *rest, **options
        ),
    )


def error():
    def fail(method, *arguments):
        raise np.linalg.LinAlgError("planted")

    wrap(shmem.Team, "migrate", fail)


def hang():
    wrap(shmem.Team, "migrate", lambda *arguments: time.sleep(1000))


if __name__ == "__main__":
    plant = globals()[sys.argv.pop(1)]
    if system.MPI.COMM_WORLD.rank == system.MPI.COMM_WORLD.size - 1:
        plant()
    sys.exit(main())
