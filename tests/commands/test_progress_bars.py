"""Long work draws a bar from rank 0, on a terminal or where SHMEM_PROGRESS asks for it."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios

import pytest
from support import ROOT, job_environment, launcher, run_job

pytestmark = pytest.mark.sampled(1)

VORTEX = [ROOT / "examples" / "taylor_green.py", "--points", 4, "--end", 0.03]
BENCH = ["-m", "shmem.bench", "alltoall", "--sizes", 8, "--only", "mpi", "--budget", 0.002, "--samples", 2]


def on_a_terminal(ranks, *arguments, redirection="", **variables):
    """What a terminal shows as the job's stderr."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [*([launcher(), "-n", ranks] if ranks else []), sys.executable, *arguments]
    shell = ["bash", "-o", "pipefail", "-c", f'timeout 120 "$@" {redirection}', "-", *map(str, command)]
    nothing, shown = subprocess.DEVNULL, b""
    with subprocess.Popen(shell, stdin=nothing, stdout=nothing, stderr=theirs, env=job_environment(**variables)) as job:
        os.close(theirs)
        with contextlib.suppress(OSError):  # the last writer has gone
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert job.returncode == 0, shown
    return shown.decode(errors="replace")


def test_a_solver_draws_one_bar_on_a_terminal():
    shown = on_a_terminal(None, *VORTEX)
    assert shown.count("0/3 [00:00<?") == 1 and "3/3" in shown


def test_only_rank_0_draws_a_forced_bar():
    status, output = run_job(2, *VORTEX, SHMEM_PROGRESS=1)
    assert status == 0 and output.count("0/3 [00:00<?") == 1 and "3/3" in output, output


def test_tuning_draws_a_bar():
    program = "import shmem; shmem.fft.Plan(shmem.init(), (8, 8, 8), 'complex64', tune=True)"
    assert "tuning:   0%" in on_a_terminal(2, "-c", program, SHMEM_PROGRESS=1)


def test_the_benchmarks_draw_a_bar_for_each_case():
    shown = on_a_terminal(None, *BENCH)
    assert shown.count("0/6 [00:00<?") == 1 and "alltoall: 8 B" in shown


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_log_gets_no_bar(ranks, tmp_path):
    log = tmp_path / "log"
    assert on_a_terminal(ranks, *VORTEX, redirection=f"2>&1 | cat >{log}") == ""
    assert "energy" in log.read_text() and "0/3" not in log.read_text()


def test_the_setting_forbids_a_bar_on_a_terminal():
    assert "0/3" not in on_a_terminal(None, *VORTEX, SHMEM_PROGRESS=0)
