"""What the tests share: data that says where it came from, slow kernels, and jobs under mpirun."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
ON_STANDIN = "STANDIN_BACKEND" in os.environ
BFLOAT16 = np.dtype([("bfloat16", "u2")])
"""The dtype of shmem's results for a tensor of that type."""


def pattern(shape, dtype, *origin):
    """Values that depend on `origin` (say sender, receiver and round) and that any rank can work out."""
    dtype, rng = np.dtype(dtype), np.random.default_rng([int(n) for n in origin] or 0)
    shape = (shape,) if np.isscalar(shape) else tuple(shape)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "fc":
        return np.asarray(rng.random(shape) + (1j * rng.random(shape) if dtype.kind == "c" else 0) + 0.25, dtype)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


def to_bfloat16(values):
    """Rounded to 8 bits, from a tie to the even number. Not for subnormal numbers."""
    fractions, exponents = np.frexp(np.asarray(values, float))
    with np.errstate(over="ignore"):
        rounded = np.ldexp(np.rint(256 * fractions), exponents - 8).astype("f4")
    return (rounded.view("u4") >> 16).astype("u2").view(BFLOAT16)


def from_bfloat16(array):
    return (np.asarray(array).view("u2").astype("u4") << 16).view("f4")


def sent_by(team, rank, count, dtype, repeat=0):
    return np.stack([pattern(count, dtype, rank, peer, repeat) for peer in range(team.size)])


def upload(team, values, *, symmetric=False, kind="device"):
    """An array of the backend with these values. With `symmetric`, collective."""
    if not symmetric:
        return team.device.xp.array(values)
    array = team.empty(values.shape, values.dtype, kind=kind, ragged=True)
    team.device.copy(array, values)
    return array


def poisoned(team, shape, dtype, *, symmetric=False, kind="device"):
    """A destination whose bytes are all 0xFF: NaN for floats."""
    array = team.empty(shape, dtype, kind=kind, ragged=True) if symmetric else team.device.xp.empty(shape, dtype)
    team.device.memset(array, 0xFF)
    return array


def is_poison(team, array):
    return set(team.device.to_host(array).tobytes()) <= {0xFF}


def assert_same(team, array, expected):
    """Bit for bit."""
    found = team.device.to_host(array)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(found, expected)
        pytest.fail("equal values, but different bits")


def scatter_strides(array, rng):
    """A view with the shape of `array`, and odd strides, inside a larger array of the same module."""
    xp = sys.modules[type(array).__module__.partition(".")[0]]
    order = rng.permutation(array.ndim).tolist()
    steps = rng.choice([1, 1, 2, -1, -2], array.ndim).tolist()
    whole = xp.zeros([array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], array.dtype)
    view = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order).tolist())
    view[...] = array
    return view


def random_grid(rng, size, ndim):
    """Deals the prime factors of `size` out to the axes."""
    grid, factor = [1] * ndim, 2
    while size > 1:
        while size % factor:
            factor += 1
        grid[rng.integers(ndim)] *= factor
        size //= factor
    return tuple(grid)


def need_ranks(team, count):
    if team.size < count:
        pytest.skip(f"needs {count} ranks")


def all_direct(team):
    return all(team.route(rank) == "direct" for rank in range(team.size))


@functools.cache
def _delay_kernel(cupy):
    source = 'extern "C" __global__ void delay(long long n) { long long t = clock64(); while (clock64() - t < n); }'
    return cupy.RawKernel(source, "delay")


def delay(device, seconds):
    """Keeps the current stream busy for about that long. On the host, sleeps."""
    if device.backend == "host":
        time.sleep(seconds)
    else:
        _delay_kernel(device.xp)((1,), (1,), (np.int64(seconds * 1.7e9),))


def launcher():
    """The mpirun of the MPI that mpi4py loads: a pip-installed one lies beside Python."""
    beside = Path(sys.executable).with_name("mpirun")
    return str(beside) if beside.exists() else shutil.which("mpirun")


def job_environment(**variables):
    """Unless told, Open MPI refuses root and more ranks than cores, and spins on a busy machine. So does BLAS."""
    allow = {
        "OPENBLAS_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return {**allow, **os.environ, **{name: str(value) for name, value in variables.items()}}


def start_job(ranks, *arguments, cwd=ROOT, **variables):
    """`python *arguments` on that many ranks, or with None, without mpirun."""
    command = [*([launcher(), "-n", str(ranks)] if ranks else []), sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=job_environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish_job(job, limit=120):
    """The exit status and the output. A job that outlasts the limit is killed, and fails the test."""
    try:
        output, _ = job.communicate(timeout=limit)
    except subprocess.TimeoutExpired:
        job.terminate()  # mpirun passes it on to the ranks
        time.sleep(2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        try:
            output, _ = job.communicate(timeout=5)
        except subprocess.TimeoutExpired as stuck:  # a process that cannot be killed holds the pipe
            output = (stuck.output or b"").decode(errors="replace")
        pytest.fail(f"still running after {limit} s:\n{output}")
    return job.returncode, output


def run_job(ranks, *arguments, limit=120, **options):
    return finish_job(start_job(ranks, *arguments, **options), limit)
