"""Which GPU a rank takes, and what Open MPI's answers are worth. The stand-ins follow the sources named."""

import ctypes
import os
import subprocess
import types

import pytest

from shmem._comm import mpi, open_mpi
from shmem._comm.topology import cliques_of, find_leaders
from shmem._device import machine
from shmem._lifecycle import closest

# Frontier's user guide: the PCI bus and the NUMA domain of GPUs 0 to 7. CUDA spells addresses in capitals.
BUSES = [f"0000:{bus}:00.0" for bus in ("C1", "C6", "C9", "CE", "D1", "D6", "D9", "DE")]
DOMAINS = [3, 3, 1, 1, 0, 0, 2, 2]


@pytest.fixture
def frontier(tmp_path, monkeypatch):
    """Returns the device index of each rank, from the ranks' cores."""
    for bus, domain in zip(BUSES, DOMAINS, strict=True):
        (tmp_path / bus.lower()).mkdir()
        first = 16 * domain
        (tmp_path / bus.lower() / "local_cpulist").write_text(f"{first}-{first + 15},{first + 64}-{first + 79}\n")
    monkeypatch.setattr(machine, "PCI_FOLDER", tmp_path)

    def assign(cores, fixed=None, visible=lambda rank: BUSES):
        wishes = {}
        for rank, own in enumerate(cores):
            monkeypatch.setattr(os, "sched_getaffinity", lambda _, own=own: set(own))
            wishes[rank] = closest.options(visible(rank), (fixed or {}).get(rank))
        chosen = closest.assign(wishes)
        return [chosen[rank] for rank in wishes]

    return assign


def regions(*numbers):
    return [range(8 * number + 1, 8 * number + 8) for number in numbers]


def test_cores_in_order_get_the_gpus_of_the_guide(frontier):
    assert frontier(regions(*range(8))) == [4, 5, 2, 3, 6, 7, 0, 1]
    assert frontier(regions(6, 7, 2, 3, 0, 1, 4, 5)) == list(range(8))  # the masks that LUMI recommends
    assert frontier(regions(1, 0)) == [5, 4]
    assert frontier([[64 + 49]]) == [0]


def test_the_partitions_of_a_gpu_lie_where_its_function_0_does(frontier, tmp_path):
    partitions = [f"{bus[:-1]}{function}" for bus in (BUSES[0], BUSES[4]) for function in range(3)]
    assert frontier([[1], [2], [3], [49], [50]], visible=lambda rank: partitions) == [3, 4, 5, 0, 1]
    (tmp_path / "0000:c1:00.1").mkdir()
    (tmp_path / "0000:c1:00.1" / "local_cpulist").write_text("7\n")
    assert machine.cores_near("0000:C1:00.1") == {7}  # a function that Linux knows speaks for itself


def test_two_ranks_to_a_gpu(frontier):
    chosen = frontier([[4 * rank + 1] for rank in range(16)])
    assert sorted(chosen) == sorted(2 * list(range(8)))
    assert [DOMAINS[index] for index in chosen] == [rank // 4 for rank in range(16)]


def test_a_far_gpu_is_better_than_a_shared_one(frontier):
    assert frontier([[1], [2], [3], [49]]) == [4, 5, 1, 0]


def test_without_binding_or_facts_the_default_order_holds(frontier):
    assert frontier([range(128)] * 10) == [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]
    assert frontier(regions(0, 1, 2), visible=lambda rank: ["0000:01:00.0", "0000:02:00.0"]) == [0, 1, 0]


def test_ranks_with_a_fixed_device_or_hidden_ones_are_allowed_for(frontier):
    assert frontier(regions(0, 7), fixed={1: 4}) == [5, 4]
    assert frontier(regions(0, 1, 2), visible=lambda rank: BUSES[rank // 2 :][:1]) == [0, 0, 0]


def test_a_clique_needs_every_mapping_both_ways():
    leaders = find_leaders({0: [1, 2, 3], 1: [0, 3], 2: [0, 1, 3], 3: [1, 2]})
    assert leaders == {0: 0, 1: 0, 2: 2, 3: 2}
    assert cliques_of([0, 1, 0]) == [[0, 2], [1], [0, 2]]


# The query is a build constant, as in Open MPI 4.1's mpiext_cuda.c. The structure is mca_base_component_t.
LIBRARY = """
struct { int a[3]; char project[16]; int b[3]; char type[32]; int c[3]; char name[64]; }
  mca_pml_base_selected_component = {.project = "ompi", .type = "pml"};
_Bool opal_cuda_support = 1;
int MPIX_Query_cuda_support(void) { return 1; }
int max_thread_level;
int ucp_lib_query(struct { unsigned long mask; int level; } *attr) { attr->level = max_thread_level; return 0; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("open-mpi") / "libucp.so.0"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-o", path, "-xc", "-"], input=LIBRARY, text=True, check=True)
    return str(path)


@pytest.fixture
def running(library, monkeypatch):
    def start(version, pml, loaded, cuda=True, threads=True, ucx_threads=True):
        symbols = ctypes.CDLL(library)
        (ctypes.c_char * 148).in_dll(symbols, "mca_pml_base_selected_component")[84:] = pml.encode().ljust(64, b"\0")
        ctypes.c_bool.in_dll(symbols, "opal_cuda_support").value = cuda
        ctypes.c_int.in_dll(symbols, "max_thread_level").value = 2 if ucx_threads else 1
        module = types.SimpleNamespace(__file__=library, Get_library_version=lambda: f"Open MPI v{version}, package")
        monkeypatch.setattr(mpi, "start", lambda: module)
        monkeypatch.setattr(mpi, "has_threads", lambda: threads)
        monkeypatch.setattr(mpi, "_loaded_files", lambda: [os.path.join(os.path.dirname(library), f) for f in loaded])

    monkeypatch.delenv("UCX_TLS", raising=False)
    return start


@pytest.mark.parametrize(
    ("version", "pml", "loaded", "cuda", "doubt"),
    [
        ("4.1.5", "ob1", ["mca_btl_smcuda.so"], True, None),
        ("4.1.5", "ucx", ["libuct_cuda.so.0"], True, None),
        ("4.1.5", "ob1", ["mca_btl_vader.so"], True, "build constant"),
        ("4.1.5", "cm", ["mca_btl_smcuda.so", "libuct_cuda.so.0"], True, "the cm PML"),
        ("4.1.5", "ucx", ["mca_btl_smcuda.so", "libuct_ib.so.0"], True, "not loaded its cuda module"),
        ("4.1.5", "ucx", ["libuct_cuda.so.0"], False, "opal_cuda_support is off"),
        ("5.0.3", "ob1", [], False, None),
        ("5.0.3", "ucx", ["libuct_cuda.so.0"], False, None),
        ("5.0.3", "ucx", ["libuct_ib.so.0"], False, "not loaded its cuda module"),
    ],
)
def test_open_mpis_yes_is_checked_against_its_components(running, version, pml, loaded, cuda, doubt):
    running(version, pml, loaded, cuda)
    answer, evidence = mpi.gpu_awareness("cuda")
    assert answer == (doubt is None)
    assert (doubt or "MPIX_Query_cuda_support answers 1") in evidence


@pytest.mark.parametrize(
    ("setting", "aware"), [("rc", False), ("rc,cuda_copy", True), ("^cuda", False), ("^cuda_ipc", True), ("all", True)]
)
def test_ucx_may_be_told_to_leave_cuda_out(running, monkeypatch, setting, aware):
    running("4.1.5", "ucx", ["libuct_cuda.so.0"])
    monkeypatch.setenv("UCX_TLS", setting)
    assert mpi.gpu_awareness("cuda")[0] == aware


def test_a_ucx_that_threads_rule_out_is_reported(running):
    running("4.1.5", "ob1", ["libucm.so.0"], ucx_threads=False)
    assert "--enable-mt" in mpi.thread_level_warning()
    assert "the ob1 PML" in mpi.thread_level_warning()
    assert "MPI4PY_RC_THREAD_LEVEL=serialized" in mpi.thread_level_warning()
    for harmless in ({"ucx_threads": True}, {"threads": False}, {"pml": "ucx"}, {"loaded": []}):
        running(**{"version": "4.1.5", "pml": "ob1", "loaded": ["libucm.so.0"], "ucx_threads": False} | harmless)
        assert mpi.thread_level_warning() is None


def test_other_mpis_are_not_taken_for_open_mpi():
    assert open_mpi.major_version("Open MPI v4.1.4, package: Debian") == 4
    assert open_mpi.major_version("MPICH Version: 4.2") is None
