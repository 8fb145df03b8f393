"""`mpirun -n N python -m shmem.demo`: an all-to-all on every available route, checked and timed beside MPI."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable

import numpy as np

import shmem
from shmem import Array, system
from shmem.bench.timing import Contender, sample
from shmem.check.speed import mpi_alltoall
from shmem.errors import contrast

ROUTES = ("direct", "mpi", "staged")


def block(sender: int, receiver: int, count: int) -> Array:
    """Make the block that one rank sends to another, so that the receiver can check it."""
    return np.random.default_rng([sender, receiver]).random(count, np.float32)


def measure(world: shmem.Team, dst: Array, exchange: Callable[[], object], repeats: int) -> tuple[float, int]:
    """Return the seconds per exchange on the slowest rank, and the number of wrong elements on all ranks."""
    expected = np.stack([block(sender, world.rank, dst.shape[1]) for sender in range(world.size)])
    poison = functools.partial(dst.fill, np.nan)
    contender = Contender(exchange, poison, lambda: int((world.device.to_host(dst) != expected).sum()))
    times = [sample(world, contender, repeats) for _ in range(6)]
    return statistics.median(times[1:]), world.comm.allreduce(contender.count_wrong())


def arrays(world: shmem.Team, count: int) -> tuple[Array, Array]:
    """Allocate a symmetric destination, and a source that holds this rank's blocks."""
    src = world.empty((world.size, count), np.float32)
    world.device.copy(src, np.stack([block(world.rank, receiver, count) for receiver in range(world.size)]))
    return world.empty_like(src), src


def with_shmem(world: shmem.Team, count: int, repeats: int) -> tuple[float, int]:
    """Measure `Team.alltoall` on the high-priority stream."""
    dst, src = arrays(world, count)
    with world.device.high:
        return measure(world, dst, functools.partial(world.alltoall, dst, src), repeats)


def with_plain_mpi(world: shmem.Team, count: int, repeats: int, takes_arrays: bool) -> tuple[float, int]:
    """Measure MPI's `Alltoall`: on the arrays themselves if MPI takes them, otherwise through pinned memory."""
    dst, src = arrays(world, count)
    return measure(world, dst, mpi_alltoall(world, dst, src, takes_arrays), repeats)


def introduce(world: shmem.Team) -> list[str]:
    """Gather a line from each rank about its node, device and routes."""
    device = world.device
    routes = contrast([world.route(rank) for rank in range(world.size)], ": ")
    line = (
        f"rank {world.rank}: node {system.MPI.Get_processor_name()}, {device.backend} device {device.index} "
        f"({device.name}), stream priorities high {device.high.priority} and low {device.low.priority}, "
        f"routes to {routes}"
    )
    return world.comm.allgather(line)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def run(count: int, repeats: int) -> int:
    """Measure each route and plain MPI, print the table, and return the number of wrong elements."""
    results: dict[str, tuple[float, int] | str] = {}
    with shmem.init() as world:
        lines, size, rank = introduce(world), world.size, world.rank
        if rank == 0:
            print("\n".join(lines), flush=True)
        if world.comm.allreduce(len(set(map(world.route, range(size)))), system.MPI.MAX) > 1:
            results["shmem, as routed above"] = with_shmem(world, count, repeats)
        for route in ROUTES:
            try:
                with shmem.init(backend=world.device.backend, transport=route) as forced:
                    results[f"shmem, {route}"] = with_shmem(forced, count, repeats)
            except shmem.UnsupportedError as error:
                results[f"shmem, {route}"] = str(error).removeprefix("init: ")
        takes_arrays = not isinstance(results["shmem, mpi"], str)
        name = "MPI Alltoall" + (", through the host" * (not takes_arrays))
        results[name] = plain = with_plain_mpi(world, count, repeats, takes_arrays)

    if rank == 0:
        library = system.describe_mpi().library
        print(f"\nAll-to-all of {count} float32 ({4 * count} bytes) per peer on {size} ranks, {library}")
        print(f"{'':32}{'time':>13}{'per rank':>14}{'vs MPI':>9}  check")
        for name, result in results.items():
            if isinstance(result, str):
                print(f"{name:32}{result}")
                continue
            seconds, wrong = result
            check = f"{wrong} WRONG elements" if wrong else "all elements correct"
            rate = 4 * count * size / seconds / 1e9
            print(f"{name:32}{seconds * 1e6:10.1f} us{rate:9.2f} GB/s{plain[0] / seconds:8.2f}x  {check}")
    return sum(result[1] for result in results.values() if not isinstance(result, str))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shmem.demo", description=__doc__)
    parser.add_argument("--count", type=positive, default=16384, help="float32 elements per peer (%(default)s)")
    parser.add_argument("--repeats", type=positive, default=10, help="exchanges per timing (%(default)s)")
    arguments = parser.parse_args()
    try:
        sys.exit(1 if run(arguments.count, arguments.repeats) else 0)
    except (shmem.Error, ValueError) as error:
        sys.exit(f"shmem.demo: {error}")


if __name__ == "__main__":
    main()
