"""Part of `test-across-hosts`: the bytes that an FFT sends between two hosts, with and without `wire="float32"`.

    mpirun ... python wire.py INTERFACE

They are counted by the hosts' network interfaces, and so include the headers and all of shmem's own messages.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from mpi4py import MPI

import shmem

COUNTER = Path("/sys/class/net", sys.argv[1], "statistics/rx_bytes")
SHAPE = (128, 64, 64)
SAMPLES = 3
MOST = 0.51
comm = MPI.COMM_WORLD
host = comm.Split_type(MPI.COMM_TYPE_SHARED)


def crossing(call: Callable[[], object]) -> int:
    """The bytes that both hosts receive during a call. TCP resends on a busy machine, so the least sample counts."""
    samples = []
    for _ in range(SAMPLES):
        before = int(COUNTER.read_text())
        comm.Barrier()
        call()
        comm.Barrier()
        samples.append(comm.allreduce(int(COUNTER.read_text()) - before if host.rank == 0 else 0))
    return int(min(samples))


def measure(world: shmem.Team, wire: str | None) -> dict[str, int]:
    """Check each kind of call, and count its bytes."""
    field = np.random.default_rng(0).standard_normal(SHAPE)
    modes, tolerance = np.fft.rfftn(field), 10 * np.finfo(wire or field.dtype).eps
    with shmem.fft.Plan(world, SHAPE, field.dtype, wire=wire) as plan:
        u, spectrum = field[plan.input.slices].copy(), modes[plan.output.slices].copy()
        factor = np.full(spectrum.shape, 2.0)
        fused = plan.fuse(lambda u, factor: plan.convolve(u, factor) + u)
        calls = {
            "forward": (functools.partial(plan.forward, u), spectrum),
            "backward": (functools.partial(plan.backward, spectrum), u),
            "fused convolve": (functools.partial(fused, u, factor), 3 * u),
        }
        for name, (call, expected) in calls.items():
            error = np.linalg.norm(call() - expected) / np.linalg.norm(expected)
            assert error < tolerance, f"{name} with wire={wire} has a relative error of {error:.1e}"
        counts = {name: crossing(call) for name, (call, _) in calls.items()}
    # Half of the spectrum changes hosts in a transpose. Less means that the data took another way.
    assert min(counts.values()) >= modes.nbytes // (4 if wire else 2), counts
    return counts


def main() -> None:
    with shmem.init(backend="host") as world:
        double, single = measure(world, None), measure(world, "float32")
    if comm.rank == 0:
        print(f"{'bytes between the hosts':24}{'float64':>10}{'wire':>10}{'ratio':>8}")
        for name in double:
            print(f"{name:24}{double[name]:10}{single[name]:10}{single[name] / double[name]:8.3f}", flush=True)
        if any(single[name] > MOST * double[name] for name in double):
            sys.exit(f'wire="float32" should leave at most {MOST} of the bytes')


if __name__ == "__main__":
    main()
