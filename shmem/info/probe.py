"""Finding out whether MPI takes device buffers by trying it, in a job of its own whose crash is an answer."""

from __future__ import annotations

import contextlib
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import numpy as np

import shmem
from shmem import Array, system
from shmem.info.facts import Record

WORKS, WRONG_DATA, CRASHED, HUNG, INCONCLUSIVE = "works", "wrong data", "crashed", "hung", "inconclusive"
_READY, _RIGHT, _WRONG = "probe: about to send", "probe: right data", "probe: wrong data"
_SIZES = (8, 4 << 20)  # MPIs treat short and long messages differently

# What launchers tell their ranks. A new job that inherited it would try to join this one.
_JOB_VARIABLES = (
    *("PMI_", "HYDI_", "MPI_LOCAL", "PRTE_LAUNCHED"),
    *("OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "OMPI_MCA_num_procs", "OMPI_MCA_initial_wdir"),
)
_JOB_FAMILIES = ("OMPI_", "PMIX_")
_USERS_IN_FAMILIES = ("OMPI_MCA_", "OMPI_ALLOW_", "PMIX_MCA_")
# With these, mpirun would spread the job over the batch system's allocation.
_BATCH_VARIABLES = ("SLURM_", "PBS_", "LSB_", "HYDRA_HOST_FILE")
# This rank may be bound to one core, and Open MPI would refuse two ranks there.
_TWO_RANKS_ANYWHERE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def run(backend: str, launcher: Sequence[str] | None, limit: float) -> Record:
    """Start the probe's job with `launcher`, give it `limit` seconds, and describe how it ended."""
    dropped = _JOB_VARIABLES + (() if launcher else _BATCH_VARIABLES)
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped) and (name.startswith(_USERS_IN_FAMILIES) or not name.startswith(_JOB_FAMILIES))
    }
    if not launcher:
        launcher = [system.describe_mpi().launcher or shutil.which("mpirun") or "mpiexec", "-n", "2"]
    command = [*launcher, sys.executable, "-m", __name__, backend]
    status, output = _launch(command, _TWO_RANKS_ANYWHERE | environment, limit)

    if output.count(_READY) != 2:
        outcome = INCONCLUSIVE
    elif _WRONG in output:
        outcome = WRONG_DATA
    elif output.count(_RIGHT) == 2:
        outcome = WORKS
    else:
        outcome = HUNG if status is None else CRASHED
    lines = [line for line in output.splitlines() if line.strip(" =-") and _READY not in line]
    return {
        "outcome": outcome,
        "meaning": _explain(outcome, backend, command),
        "command": command,
        "status": status,
        "output": [] if outcome == WORKS else (lines if len(lines) < 12 else [*lines[:6], "...", *lines[-4:]]),
    }


def _launch(command: list[str], environment: dict[str, str], limit: float) -> tuple[int | None, str]:
    """Run a job. Return its exit status (None if it had to be stopped or never started) and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            job = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return None, str(error)
        try:
            status = job.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop(job)
        log.seek(0)
        return status, log.read()


def _stop(job: subprocess.Popen[bytes]) -> None:
    job.terminate()  # a launcher passes it on to its ranks
    try:
        job.wait(5)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def _explain(outcome: str, backend: str, command: list[str]) -> str:
    if outcome == INCONCLUSIVE:
        return (
            f"`{shlex.join(command)}` did not get two ranks as far as sending. Name a command that starts two ranks "
            "with --probe-launcher, or allow more time with --probe-limit."
        )
    if backend == "host":
        verb = "moved" if outcome == WORKS else "failed to move"
        return f"MPI {verb} host buffers between two ranks. There is no GPU in use, so no device buffer was tried."
    if outcome == WORKS:
        return (
            f"MPI moved {backend} device buffers between two ranks. If it does so between nodes too, and is not "
            "recognised above as GPU-aware, set SHMEM_GPU_AWARE_MPI=1."
        )
    return (
        f"MPI cannot take {backend} device buffers here. If it is called GPU-aware above, set SHMEM_GPU_AWARE_MPI=0, "
        "and shmem will stage through host memory."
    )


def _say(line: str) -> None:
    os.write(1, f"{line}\n".encode())  # one write, so that the two ranks' lines do not mix


def _payload(rank: int, nbytes: int) -> Array:
    return np.random.default_rng([rank, nbytes]).integers(1, 256, nbytes, np.uint8)


def _try_buffers(backend: str) -> None:
    """What the two ranks of the probe's job run: they hand MPI the addresses of device buffers."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Staged, so that nothing but the calls below gives MPI a device address.
    with shmem.init(backend=backend, transport="staged") as world:
        if world.size != 2:
            sys.exit(f"the probe needs 2 ranks, not {world.size}")
        peer, right = 1 - world.rank, True
        pairs = [(world.zeros(nbytes, np.uint8), world.zeros(nbytes, np.uint8)) for nbytes in _SIZES]
        for _, src in pairs:
            world.device.copy(src, _payload(world.rank, src.nbytes))
        world.device.synchronize()
        _say(_READY)
        world.barrier()
        for dst, src in pairs:
            into, out = (
                system.MPI.buffer.fromaddress(world.peer_pointer(a, world.rank) or 0, a.nbytes) for a in (dst, src)
            )
            world.comm.Sendrecv([out, system.MPI.BYTE], peer, recvbuf=[into, system.MPI.BYTE], source=peer)
            right &= np.array_equal(world.device.to_host(dst), _payload(peer, dst.nbytes))
        _say(_RIGHT if right else _WRONG)


if __name__ == "__main__":
    _try_buffers(sys.argv[1])
