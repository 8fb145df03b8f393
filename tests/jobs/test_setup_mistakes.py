"""Each common mistake in setting up ends in a message with the remedy. GPU ones are in test_backend_choice.py."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from support import ROOT, job_environment, launcher, run_job

from shmem import _settings

INIT = "import shmem; shmem.init(backend='host').close(); print('opened')"


def is_open_mpi(mpirun):
    return "open-mpi" in subprocess.run([mpirun, "--version"], capture_output=True, text=True, timeout=60).stdout


@pytest.fixture(scope="module")
def foreign_launcher():
    names = ("mpirun", "mpirun.openmpi", "mpirun.mpich")
    found = (shutil.which(name, path=folder) for folder in os.get_exec_path() for name in names)
    for candidate in filter(None, found):
        if is_open_mpi(candidate) != is_open_mpi(launcher()):
            return candidate
    pytest.skip("needs both Open MPI and MPICH on PATH")


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "arguments", [("-c", INIT), ("-m", "shmem.info"), ("-m", "shmem.demo")], ids=lambda a: a[1][:12]
)
def test_a_launcher_from_another_mpi(foreign_launcher, arguments):
    command = [foreign_launcher, "-n", "2", sys.executable, *arguments]
    job = subprocess.run(
        command, cwd=ROOT, env=job_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )
    output = " ".join((job.stdout + job.stderr).split())
    assert job.returncode != 0
    assert "the launcher does not belong to the MPI that mpi4py loaded" in output
    remedy = output.split("). Use ")[1].split()[0].rstrip(".,")
    assert Path(remedy).samefile(launcher())


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_ranks_that_are_each_alone_may_be_so_on_purpose(variable):
    program = f"""
import os, shmem
from mpi4py import MPI
os.environ["{variable}"] = "4"
shmem.init(MPI.COMM_SELF).close()
print("opened")
shmem.init()
"""
    status, output = run_job(None, "-c", program)
    assert status == 1
    assert "opened\n" in output
    assert f"started 4 processes ({variable}=4), but each is alone" in output
    assert "comm=MPI.COMM_SELF" in output


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "LOCAL_RANK": "1"}
DEEPSPEED = {"CROSS_SIZE": "1", "RANK": "1", "LOCAL_RANK": "1"}


def try_environments(ranks, cases):
    """Each case is a dictionary of variables, and the words of `init`'s refusal or None."""
    program = f"""
import os, shmem
from unittest import mock
from mpi4py import MPI
for variables, words in {cases!r}:
    with mock.patch.dict(os.environ, variables):
        shmem.init(MPI.COMM_SELF, backend="host").close()
        for comm in None, MPI.COMM_WORLD, *[MPI.COMM_WORLD.Dup()] * (MPI.COMM_WORLD.size == 1):
            try:
                shmem.init(comm, backend="host").close()
                assert words is None, variables
            except shmem.UnsupportedError as error:
                assert words and words in str(error) and "comm=MPI.COMM_SELF" in str(error), (variables, error)
"""
    status, output = run_job(ranks, "-c", program)
    assert status == 0, output


def test_a_world_of_one_in_a_larger_job():
    training = "2 processes (WORLD_SIZE=2), but MPI knows of 1"
    cases = [
        (TORCHRUN | {"WORLD_SIZE": "2"}, training),
        (TORCHRUN | {"WORLD_SIZE": "2", "SLURM_STEP_NUM_TASKS": "1"}, training),
        (DEEPSPEED | {"WORLD_SIZE": "2", "PMI_SIZE": "1"}, training),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "`mpirun -n 2 python program.py`"),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2"}, training),
        ({"HOROVOD_SIZE": "3"}, "(HOROVOD_SIZE=3)"),
        ({"FLUX_JOB_SIZE": "3"}, "Flux started 3 processes"),
        ({"MV2_COMM_WORLD_SIZE": "3"}, "started 3 processes"),
        *(({name: "1"}, f"several processes ({name}=1)") for name in ("PALS_RANKID", "ALPS_APP_PE", "PMIX_RANK")),
        (TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"WORLD_SIZE": "100"}, None),
        ({"RANK": "first", "WORLD_SIZE": "large"}, None),
        ({"PMI_SIZE": "1", "SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "3"}, None),
        ({"PALS_RANKID": "0"}, None),
    ]
    try_environments(None, cases)


def test_ranks_of_mpirun_may_have_pytorch_s_variables():
    cases = [
        ({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}, None),
        ({"RANK": "0", "WORLD_SIZE": "8"}, None),  # a container's own, which mpirun passes on
        (TORCHRUN | {"WORLD_SIZE": "2"}, None),  # one worker for each rank
        (TORCHRUN | {"WORLD_SIZE": "4"}, "4 processes (WORLD_SIZE=4), but MPI knows of 2"),
        (DEEPSPEED | {"WORLD_SIZE": "4"}, "4 processes (WORLD_SIZE=4), but MPI knows of 2"),
    ]
    try_environments(2, cases)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("starter", "ranks"),
    [("torchrun", None), ("torchrun", 1), ("multiprocessing", 1), ("torch's group", None), ("torch's spawn", None)],
)
def test_workers_that_mpi_did_not_start(tmp_path, starter, ranks):
    if starter != "multiprocessing" and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    (script := tmp_path / "train.py").write_text(f"""
import multiprocessing, os, shmem

def work(rank):
    if {starter!r} == "multiprocessing":
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    if {starter!r} == "torch's group":
        import torch.distributed
        torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    try:
        shmem.init(backend="host").close()
    except shmem.UnsupportedError as error:
        os.write(1, f"{{error}}\\n".encode())

if __name__ == "__main__" and {starter!r} == "torchrun":
    work(None)
elif __name__ == "__main__" and {starter!r} == "torch's spawn":
    import torch.multiprocessing
    torch.multiprocessing.spawn(work, nprocs=2)
elif __name__ == "__main__":
    for rank in range(2):
        multiprocessing.get_context("spawn").Process(target=work, args=(rank,)).start()
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *address] if starter == "torchrun" else []
    status, output = run_job(ranks, *torchrun, script, GLOO_SOCKET_IFNAME="lo")
    assert status == 0, output
    assert output.count("but MPI knows of 1") == 2, output


@pytest.mark.parametrize("level", ["funneled", "multiple"])
def test_the_thread_level_that_mpi4py_was_given_is_kept(level):
    program = f"""
import mpi4py, shmem
mpi4py.rc.thread_level = "{level}"
shmem.init(backend="host").close()
assert mpi4py.MPI.Query_thread() == mpi4py.MPI.THREAD_{level.upper()}
"""
    status, output = run_job(2, "-c", program, MPICH_GPU_SUPPORT_ENABLED=1)  # makes shmem call MPI_Init itself
    assert status == 0, output


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "arguments", [("-c", INIT), ("-m", "shmem.info"), ("-m", "shmem.demo")], ids=lambda a: a[1][:12]
)
def test_no_mpi(tmp_path, arguments):
    mpi4py = pytest.importorskip("mpi4py")
    if not list(Path(mpi4py.__file__).parent.glob("MPI.mpich.*")):
        pytest.skip("needs the mpi4py wheel, which looks for MPI when it is imported")
    status, output = run_job(None, *arguments, MPI4PY_LIBMPI=tmp_path / "libmpi.so")
    output = " ".join(output.split())
    assert status == 1
    assert "found no MPI library" in output
    assert "`pip install mpich`" in output
    assert f"{tmp_path}/libmpi.so" in output


def test_a_checkout_that_was_never_built(tmp_path):
    shutil.copytree(ROOT / "shmem", tmp_path / "shmem", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    status, output = run_job(None, "-S", "-E", "-m", "shmem.demo", cwd=tmp_path)  # sees no installed package
    assert status == 1
    assert f"has not been built for this Python (the sources are in {tmp_path}/shmem)" in output
    assert "`pip install .`, or scripts/demo" in output


# As Cray's MPI behaves. Like mpi4py's own module, it starts MPI on import unless told not to.
CRAY = """
import os, mpi4py

THREAD_MULTIPLE = 3
started = False

def Get_library_version():
    return "MPI VERSION    : CRAY MPICH version 8.1.28.15 (ANL base 3.4a2)\\nMPI BUILD INFO : none\\n"

def Init_thread(required=THREAD_MULTIPLE):
    global started
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1" and "libmpi_gtl" not in open("/proc/self/maps").read():
        os._exit(255)
    started = True

def Is_initialized():
    return started

def Is_finalized():
    return False

if mpi4py.rc.initialize:
    Init_thread()
"""


@pytest.fixture
def on_cray(tmp_path):
    (tmp_path / "MPI.py").write_text(CRAY)
    (tmp_path / "libmpi_gtl_hsa.so").write_bytes(b"mapped, as a library would be")

    def run(statement, enabled, gtl):
        program = f"""
import mmap, os, sys, mpi4py, shmem
mpi4py.__path__[:] = ["{tmp_path}"]
if {gtl}:
    gtl = mmap.mmap(os.open("{tmp_path}/libmpi_gtl_hsa.so", os.O_RDWR), 0)
{statement}
"""
        return run_job(None, "-c", program, MPICH_GPU_SUPPORT_ENABLED=enabled, MPI4PY_MPIABI="fake")

    return run


def test_crays_gpu_setting_without_its_gtl_library(on_cray):
    assert on_cray("import mpi4py.MPI", enabled=1, gtl=False)[0] == 255
    status, output = on_cray("shmem.init()", enabled=1, gtl=False)
    assert status == 1
    assert "UnsupportedError: MPICH_GPU_SUPPORT_ENABLED=1 is set, but Cray's GTL library is not loaded" in output
    assert "LD_PRELOAD=" in output


@pytest.mark.parametrize(("enabled", "gtl", "aware"), [(1, True, True), (0, True, False), (0, False, False)])
def test_cray_is_gpu_aware_only_with_both(on_cray, enabled, gtl, aware):
    status, output = on_cray("print('answer', *shmem._comm.mpi.gpu_awareness('hip'))", enabled, gtl)
    assert status == 0, output
    assert f"answer {aware} " in output
    assert "GTL library" in output


@pytest.fixture
def environment(monkeypatch):
    for name in _settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


def test_letter_case_and_spaces_do_not_matter(environment):
    for name, value in {"BACKEND": " Host ", "TRANSPORT": "STA GED", "TIMEOUT": " Inf", "GPU_AWARE_MPI": "No "}.items():
        environment.setenv(f"SHMEM_{name}", value)
    environment.setenv("SHMEM_PRETEND_NODES", " ")
    assert _settings.read(None, None, None) == _settings.Settings("host", "staged", float("inf"), False, 1)
    assert _settings.read("HIP", " Mpi", 2) == _settings.Settings("hip", "mpi", 2.0, False, 1)


def test_the_device_comes_from_the_argument_or_the_variable(environment):
    assert _settings.read(None, None, None).device is None
    environment.setenv("SHMEM_DEVICE", "3")
    assert [_settings.read(None, None, None, device).device for device in (None, 0, "Closest")] == [3, 0, "closest"]
    environment.setenv("SHMEM_DEVICE", "closest")
    assert _settings.read(None, None, None).device == "closest"


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("SHMEM_BACKEND", "cdua", "Did you mean 'cuda'?"),
        ("SHMEM_BACKEND", "rocm", "auto, hip, cuda, host"),
        ("SHMEM_TRANSPORT", "stage", "Did you mean 'staged'?"),
        ("SHMEM_TIMEOUT", "30s", "positive number of seconds"),
        ("SHMEM_TIMEOUT", "0", "or inf for no limit"),
        ("SHMEM_TIMEOUT", "nan", "or inf for no limit"),
        ("SHMEM_DEVICE", "nearest", "neither 'closest' nor an integer"),
        ("SHMEM_DEVICE", "-1", "neither 'closest' nor an integer"),
        ("SHMEM_GPU_AWARE_MPI", "2", "not one of 0, "),
        ("SHMEM_PRETEND_NODES", "-1", "positive whole number"),
    ],
)
def test_a_bad_value(environment, name, value, remedy):
    environment.setenv(name, value)
    with pytest.raises(ValueError, match=f"^{name}='{value}' ") as raised:
        _settings.read(None, None, None)
    assert remedy in str(raised.value)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("SHMEM_BAKEND", "SHMEM_BACKEND"),
        ("shmem_transport", "SHMEM_TRANSPORT"),
        ("SHEM_TIMEOUT", "SHMEM_TIMEOUT"),
        ("SHMEM_GPU_AWARE", "SHMEM_GPU_AWARE_MPI"),
    ],
)
def test_a_misspelt_name(environment, name, meant):
    environment.setenv(name, "1")
    with pytest.warns(UserWarning, match=f"{name} is not a setting of shmem and is ignored. Did you mean {meant}"):
        _settings.read(None, None, None)


def test_the_variables_of_openshmem_are_left_alone(environment):
    for name in ("SYMMETRIC_SIZE", "DEBUG", "INFO", "VERSION", "OFI_PROVIDER", "ROOT"):
        environment.setenv(f"SHMEM_{name}", "1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _settings.read(None, None, None)
    assert [str(warning.message) for warning in caught] == []


def test_init_reports_misspelt_settings_at_the_users_line():
    status, output = run_job(2, "-c", INIT, SHMEM_TRANSPORT="dirct", SHMEM_TIMOUT=5)
    assert status != 0
    assert "<string>:1: UserWarning: SHMEM_TIMOUT is not a setting" in output
    assert (
        "ValueError: SHMEM_TRANSPORT='dirct' is not one of auto, direct, mpi, staged. Did you mean 'direct'?" in output
    )
