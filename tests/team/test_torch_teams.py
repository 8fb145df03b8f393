"""Symmetric tensors, and torch.distributed on a team."""

import datetime
import gc
import sys

import pytest
from support import need_ranks
from torch_support import load_torch, place

import shmem

DTYPES = ["float32", "complex128", "int64", "uint16", "bool", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    torch = load_torch()


def values_of(rank, dtype):
    return ((torch.arange(12) + rank) % 7).reshape(3, 4).to(dtype)


@pytest.mark.parametrize("name", DTYPES)
def test_torch_peer_views_the_same_elements_on_another_rank(team, name):
    dtype, right = getattr(torch, name), (team.rank + 1) % team.size
    x = shmem.torch.empty(team, (3, 4), dtype)
    assert (x.shape, x.dtype, x.device) == ((3, 4), dtype, place(team)) and team.is_symmetric(x[1:])
    x.copy_(values_of(team.rank, dtype))
    team.barrier()
    for view in (lambda a: a, lambda a: a[1:, ::2], lambda a: a.T[1], lambda a: a[2, 3], lambda a: a[:0]):
        theirs = shmem.torch.peer(team, view(x), right)
        assert (theirs is None) == (team.peer(x, right) is None)
        if theirs is not None:
            assert (theirs.dtype, theirs.device) == (dtype, x.device)
            assert theirs.tolist() == view(values_of(right, dtype)).tolist()
    team.barrier()


def test_torch_symmetric_tensors_take_stores_and_puts(world):
    x, right = shmem.torch.empty(world, (2, 3), torch.bfloat16), (world.rank + 1) % world.size
    mine = torch.full((3,), world.rank + 0.5, dtype=x.dtype, device=x.device)
    world.put(x[0], mine, right)
    theirs = shmem.torch.peer(world, x.requires_grad_()[1], right)
    world.put(x.detach()[1], mine, right) if theirs is None else theirs.copy_(mine)
    world.barrier()
    assert x.tolist() == [[(world.rank - 1) % world.size + 0.5] * 3] * 2


@pytest.mark.parametrize("freed", [False, True])
def test_torch_views_keep_symmetric_memory_from_being_reused(world, freed):
    x, right = shmem.torch.empty(world, 64, torch.bfloat16).fill_(world.rank), (world.rank + 1) % world.size
    theirs, owner = shmem.torch.peer(world, x[8:], right), right
    if theirs is None:
        theirs, owner = x[8:], world.rank
    if freed:
        world.free(x)
        with pytest.raises(ValueError, match="not symmetric"):
            shmem.torch.peer(world, x, right)
    address = x.data_ptr()
    del x
    gc.collect()
    others = [shmem.torch.empty(world, 64, torch.bfloat16).fill_(-1) for _ in range(4)]
    world.barrier()
    assert theirs.tolist() == [owner] * 56 and address not in [other.data_ptr() for other in others]
    world.barrier()


def test_torch_symmetric_memory_is_reused_once_it_is_dropped(open_world):
    with open_world() as world:
        assert len({shmem.torch.empty(world, 1 << 16, torch.bfloat16).data_ptr() for _ in range(8)}) <= 2


def test_torch_bad_symmetric_tensors_are_refused(world):
    for bad in ("float32", torch.qint8):
        with pytest.raises(shmem.MismatchError if world.rank else TypeError):
            shmem.torch.empty(world, 4, torch.float32 if world.rank else bad)
    x = shmem.torch.empty(world, 4, torch.complex64)
    for bad, kind, words in [(x + 1, ValueError, "not symmetric"), (x.conj(), TypeError, "lazily"), (0, TypeError, "")]:
        with pytest.raises(kind, match=words or "must be a torch.Tensor"):
            shmem.torch.peer(world, bad, 0)
    assert shmem.torch.empty(world, (0, 3), torch.bfloat16).shape == (0, 3)


def test_torch_dtypes_of_one_size_do_not_match(world):
    need_ranks(world, 2)
    for dtypes in (torch.float8_e4m3fn, torch.float8_e5m2), (torch.bfloat16, torch.uint16):
        dtype = dtypes[world.rank > 0]
        with pytest.raises(shmem.MismatchError):
            shmem.torch.empty(world, 4, dtype)
        with pytest.raises(shmem.MismatchError):
            shmem.torch.migrate(world, [0], torch.empty(1, dtype=dtype, device=place(world)))
        world.barrier()


def check_group(team, world):
    """PyTorch's default group has the team's ranks. It is ended."""
    try:
        total = torch.tensor([1 << world.rank], device=place(team))
        torch.distributed.all_reduce(total)
        assert (torch.distributed.get_rank(), torch.distributed.get_world_size()) == (team.rank, team.size)
        assert total.item() == sum(1 << team.translate(rank, world) for rank in range(team.size))
        team.barrier()
    finally:
        torch.distributed.destroy_process_group()


def test_torch_distributed_starts_on_several_teams_at_once(world):
    hook = sys.excepthook
    with world.split(world.rank % 2, -world.rank) as team:
        shmem.torch.init_process_group(team, timeout=datetime.timedelta(seconds=60))
        is_alone = team.device.backend != "host" and len(shmem.system.describe_rank(team).gpu_shared_by) == 1
        assert torch.distributed.get_backend() == ("nccl" if is_alone else "gloo") and sys.excepthook is hook
        with pytest.raises(ValueError, match="started already"):
            shmem.torch.init_process_group(team)
        check_group(team, world)


@pytest.mark.parametrize("fault", ["keyword", "store", "backend", "timeout", "interface of the first", "interface"])
def test_torch_distributed_fails_on_all_ranks_if_on_one(world, fault, monkeypatch):
    """With a bad interface, the others are by then waiting inside PyTorch."""
    need_ranks(world, 2)
    options = {"keyword": {"colour": 1}, "store": {"store": None}, "backend": {"backend": "mpi"}}
    options["timeout"] = {"timeout": 5}
    is_culprit = world.rank == (0 if "first" in fault else world.size - 1)
    with monkeypatch.context() as patch, pytest.raises((TypeError, RuntimeError, shmem.MismatchError)) as raised:
        if is_culprit and "interface" in fault:
            patch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
        shmem.torch.init_process_group(world, **{"backend": "gloo", **(options.get(fault, {}) if is_culprit else {})})
    assert raised.type is shmem.MismatchError or is_culprit
    assert (
        is_culprit or fault == "backend" or f"on rank {0 if 'first' in fault else world.size - 1} " in str(raised.value)
    )
    assert not torch.distributed.is_initialized()
    shmem.torch.init_process_group(world, backend="gloo")
    check_group(world, world)
