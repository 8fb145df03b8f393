"""`python -m shmem.info`: real jobs, and made-up clusters for what one machine cannot show."""

import itertools
import json
import sys

import numpy as np
import pytest
from support import ROOT, run_job

import shmem
from shmem import system
from shmem._comm.topology import Place, Topology
from shmem.info import facts, text


def info(ranks, *arguments, status=0, **variables):
    found, output = run_job(ranks, "-m", "shmem.info", "--json", *arguments, **variables)
    assert found == status, output
    (report,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return report


def routes_of(rank):
    ways = {peer: way for way in rank["routes"] for run in way["peers"] for peer in range(*run)}
    assert sorted(ways) == list(range(sum(stop - start for way in rank["routes"] for start, stop in way["peers"])))
    return [(ways[peer]["route"], ways[peer]["reason"]) for peer in sorted(ways)]


def flowing(report):
    return " ".join(text.render(report).split())


def test_it_reports_the_routes_that_the_team_takes(world):
    report = facts.gather(world)
    taken = world.comm.gather([world.route(peer) for peer in range(world.size)])
    if world.rank == 0:
        assert [[route for route, _ in routes_of(rank)] for rank in report["ranks"]] == taken
        assert report["backend"]["name"] == world.device.backend
    else:
        assert report == {}


def test_alone():
    status, output = run_job(None, "-m", "shmem.info", SHMEM_BAKEND="host")
    output = " ".join(output.split())
    assert status == 0, output
    for part in (f"shmem {shmem.__version__}", f"numpy {np.__version__}", "GPU-aware for", "1 rank on 1 node"):
        assert part in output
    assert "Warnings SHMEM_BAKEND is not a setting" in output


def test_two_nodes():
    report = info(3, SHMEM_PRETEND_NODES=2, SHMEM_BACKEND="host")
    near, far = ("direct", None), ("mpi", "not direct: the ranks are on different nodes")
    assert [routes_of(rank) for rank in report["ranks"]] == [[near, near, far], [near, near, far], [far, far, near]]
    assert [rank["node"] for rank in report["ranks"]] == [0, 0, 2]
    assert report["settings"]["SHMEM_PRETEND_NODES"] == "2"
    assert "libmpi" in report["mpi"]["path"]
    assert "from \\ to 0 1 2 (d direct, m mpi, s staged) 0 d d m 1 d d m 2 m m d" in flowing(report)


def test_a_world_that_cannot_open_is_reported_once():
    report = info(2, status=1, SHMEM_PRETEND_NODES=2, SHMEM_TRANSPORT="direct")
    assert "between ranks 0 and 1, the ranks are on different nodes" in report["error"]
    assert "Error init: transport 'direct' is not available" in flowing(report)


def cluster(places, cliques, obstacles, gpu_aware):
    evidence = f"MPIX_Query_rocm_support answers {gpu_aware:d}"
    topology = Topology("auto", places, cliques, obstacles, gpu_aware, evidence)
    everyone = range(len(places))
    report = {
        "versions": facts.versions(),
        "settings": {},
        "mpi": {
            "library": "Open MPI v5.0.0",
            "path": None,
            "thread_multiple": True,
            "thread_level_warning": None,
            "gpu_aware": {"hip": {"answer": gpu_aware, "evidence": evidence}},
        },
        "backend": {"name": "hip", "asked_for": "auto", "gpu_module": "hip"},
        "atomics_obstacle": None,
        "ranks": [
            facts.as_record(system._describe_rank(topology, everyone, rank, "MI250X", None)) for rank in everyone
        ],
        "warnings": [],
    }
    assert len(text.render(report).splitlines()) <= 30
    assert max(map(len, text.render(report).splitlines())) <= 120
    return topology, report


def placed(nodes, gpus=8):
    """One rank per entry of `nodes`, which names its node."""
    places = []
    for rank, node in enumerate(nodes):
        gpu = nodes[:rank].count(node) % gpus
        places.append(Place(f"n{node:03}", nodes.index(node), gpu, f"0000:c{gpu}:00.0", False, frozenset(range(64))))
    return places, [[peer for peer, other in enumerate(nodes) if other == node] for node in nodes]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("nodes", [[r // 8 for r in range(512)], [r % 64 for r in range(512)]], ids=["block", "cyclic"])
def test_512_ranks_fit_on_a_screen(nodes):
    _, report = cluster(*placed(nodes), [None] * 512, gpu_aware=True)
    shown = flowing(report)
    assert "512 ranks on 64 nodes" in shown
    assert "each 8 ranks on 8 GPUs (MI250X), device index by rank: 0 1 2 3 4 5 6 7" in shown
    assert "direct: 4096 of 262144 pairs" in shown
    assert "mpi: 258048 of 262144 pairs" in shown


def test_one_bad_node_among_64_stands_out():
    places, cliques = placed([rank // 8 for rank in range(512)])
    obstacles = [None] * 512
    for rank in range(296, 304):
        cliques[rank], obstacles[rank] = [rank], f"rank {rank} cannot share memory (hipErrorInvalidValue)"
    topology, report = cluster(places, cliques, obstacles, gpu_aware=False)
    shown = flowing(report)
    assert "such as rank 296 to ranks 297-303; not direct: rank 296 cannot share memory (hipErrorInvalidValue)" in shown
    assert "MPI is not GPU-aware (MPIX_Query_rocm_support answers 0)" in shown
    assert "and 5 more reasons: see --json" in shown
    for rank in json.loads(json.dumps(report))["ranks"][::37]:
        expected = [(topology.route(rank["rank"], peer), topology.reason(rank["rank"], peer)) for peer in range(512)]
        assert routes_of(rank) == expected


def test_512_ranks_on_nodes_that_all_differ_still_fit():
    nodes = list(itertools.chain.from_iterable([node] * node for node in range(1, 33)))[:512]
    _, report = cluster(*placed(nodes), [None] * 512, gpu_aware=True)
    assert "and 27 more kinds: see --json" in flowing(report)
    assert "Time-slicing a GPU" in flowing(report)


def test_far_gpus_and_a_costly_thread_level_are_noted():
    places, cliques = placed([0] * 4)
    _, report = cluster(places, cliques, [None] * 4, gpu_aware=True)
    assert "far from" not in flowing(report)
    places[2] = places[2]._replace(gpu_is_far=True)
    _, report = cluster(places, cliques, [None] * 4, gpu_aware=True)
    report["mpi"]["thread_level_warning"] = "Open MPI cannot use UCX"
    assert "far from their cores: rank 2." in flowing(report)
    assert "SHMEM_DEVICE=closest" in flowing(report)
    assert "Open MPI cannot use UCX" in flowing(report)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("ranks", [None, 2])
def test_the_probe_starts_its_own_job_from_inside_another(ranks):
    probe = info(ranks, "--probe", SHMEM_BACKEND="host")["probe"]
    assert (probe["outcome"], probe["status"]) == ("works", 0), probe
    assert "no device buffer was tried" in probe["meaning"]


@pytest.mark.gpu
def test_the_probe_agrees_with_an_mpi_that_says_it_is_gpu_aware():
    report = info(None, "--probe")
    aware = report["mpi"]["gpu_aware"][report["backend"]["name"]]["answer"]
    assert report["probe"]["outcome"] in (["works"] if aware else ["works", "crashed", "wrong data"]), report["probe"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("outcome", "address"),
    [
        ("crashed", "4096"),  # what a device address is to an MPI that knows nothing of GPUs
        ("wrong data", "kept.append(numpy.zeros_like(a)) or kept[-1].ctypes.data"),
        ("hung", "time.sleep(300)"),
    ],
)
def test_what_goes_wrong_in_the_probe_becomes_its_answer(tmp_path, outcome, address):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import numpy, shmem, time\n"
        f"kept = []; shmem.Team.peer_pointer = lambda team, a, rank: {address}\n"
    )
    path = ":".join([str(tmp_path), *filter(None, sys.path)])
    limit = 12 if outcome == "hung" else 60
    report = info(None, "--probe", "--probe-limit", limit, PYTHONPATH=path, SHMEM_BACKEND="host")
    assert report["probe"]["outcome"] == outcome
    assert f"Probe {outcome}: MPI failed to move" in flowing(report)


@pytest.mark.parametrize(("launcher", "cause"), [("no-such-launcher -n 2", "No such file"), ("env", "needs 2 ranks")])
def test_a_probe_that_never_sends_blames_nobody(launcher, cause):
    probe = info(None, "--probe-launcher", launcher, status=1, SHMEM_BACKEND="host")["probe"]
    assert probe["outcome"] == "inconclusive"
    assert cause in "\n".join(probe["output"])
