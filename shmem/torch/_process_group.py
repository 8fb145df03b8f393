"""Starting `torch.distributed` on a team. The ranks agree after each step, so that none waits for one that failed."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shmem import MismatchError, Team, system

_LOOPBACK = "127.0.0.1"
_PATIENCE = 30
"""Seconds for rank 0's port to answer."""
_FAILED = "shmem/failed"
_OURS = {"init_method", "store", "rank", "world_size"}

_server: list[Any] = []
"""On rank 0, the store that the ranks meet at. Only this list holds it, so clearing the list hangs up on them."""


class _HungUp(ConnectionError):
    """The store has gone, which says only that another rank has failed."""


def start(team: Team, options: dict[str, Any]) -> None:
    dist, here = torch.distributed, system.describe_rank(team)
    asked = _each(team, lambda: _check(options))
    if len(set(asked)) > 1:
        raise MismatchError(f"init_process_group: the ranks ask for different backends: {', '.join(asked)}")
    can_use_nccl = _each(team, lambda: _choose_gpu(team) and len(here.gpu_shared_by) == 1 and dist.is_nccl_available())
    options = {**options, "backend": options.get("backend") or ("gloo" if "False" in can_use_nccl else "nccl")}
    on_one_host = len(set(_each(team, lambda: here.host))) == 1
    limit = options.get("timeout") or dist.default_pg_timeout
    hook, stores = sys.excepthook, []
    try:
        host, port = _each(team, lambda: "" if team.rank else _serve(on_one_host))[0].split()
        _each(team, lambda: stores.append(_connect(host, port, limit)))
        with _hanging_up_on_failure():
            _each(team, lambda: _join(team, stores[0], options))
    except BaseException:
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.distributed_c10d._world.group_count = 0  # it names the next group's keys, and ranks got unequally far
        _server.clear()
        raise
    finally:
        sys.excepthook = hook  # PyTorch's holds the traceback back until shmem's returns, and that may end the job


def _each(team: Team, step: Callable[[], object]) -> list[str]:
    """What the step returns on each rank, as text. If it raises on any, all raise."""
    try:
        text = f"+{step()}"
    except _HungUp as error:
        text = f"?{error}"
    except Exception as error:
        _allgather(team, f"-{type(error).__name__}: {error}")
        raise
    texts = _allgather(team, text)
    for mark in "-?":
        if failures := [f"on rank {rank} with {text[1:]}" for rank, text in enumerate(texts) if text[0] == mark]:
            raise MismatchError(f"init_process_group failed {'; '.join(failures[:4])}")
    return [text[1:] for text in texts]


def _allgather(team: Team, text: str) -> list[str]:
    """Through shmem, whose waits have a time limit."""
    own = np.array([text.encode(errors="replace")], "S512")
    texts = np.empty(team.size, own.dtype)
    team.allgather(texts.view("u1"), own.view("u1"))
    return [each.decode(errors="replace") for each in texts]


def _check(options: dict[str, Any]) -> str:
    """Returns the backend that was asked for."""
    if given := sorted(_OURS & set(options)):
        raise TypeError(f"init_process_group takes no {', '.join(given)}: the team says who meets, and where")
    inspect.signature(torch.distributed.init_process_group).bind(**options)
    if torch.distributed.is_initialized():
        raise ValueError("torch.distributed has been started already. Call its destroy_process_group() first")
    return str(options.get("backend"))


def _choose_gpu(team: Team) -> bool:
    """Makes the team's GPU current in PyTorch, if there is one that PyTorch can use."""
    if team.device.backend == "host" or not torch.cuda.is_available():
        return False
    torch.cuda.set_device(team.device.index)
    return True


def _serve(on_one_host: bool) -> str:
    """Opens the store on a free port. Returns the host and the port."""
    port, descriptor = 0, None
    if on_one_host:  # PyTorch would listen on every interface
        listener = socket.create_server((_LOOPBACK, 0))
        port, descriptor = listener.getsockname()[1], listener.detach()
    store = torch.distributed.TCPStore(_LOOPBACK, port, None, True, wait_for_workers=False, master_listen_fd=descriptor)
    _server[:] = [store]
    return f"{_LOOPBACK if on_one_host else socket.gethostname()} {store.port}"


def _connect(host: str, port: str, limit: datetime.timedelta) -> Any:
    try:
        socket.create_connection((host, int(port)), _PATIENCE).close()  # PyTorch would retry until its time limit
    except OSError as error:
        raise ConnectionError(f"the team's rank 0 cannot be reached at {host}:{port}: {error}") from error
    return torch.distributed.TCPStore(host, int(port), timeout=limit)


def _join(team: Team, store: Any, options: dict[str, Any]) -> None:
    try:
        torch.distributed.init_process_group(store=store, rank=team.rank, world_size=team.size, **options)
    except Exception as error:
        try:
            store.add(_FAILED, 1)
        except RuntimeError:
            raise _HungUp(error) from error
        raise


@contextlib.contextmanager
def _hanging_up_on_failure() -> Iterator[None]:
    """Closes the store once a rank has failed. The others, rank 0 too, are waiting in it for that rank's address."""
    is_over = threading.Event()

    def watch() -> None:
        while _server and not is_over.wait(0.05):
            if _server[0].check([_FAILED]):
                _server.clear()

    watcher = threading.Thread(target=watch, name="shmem.torch store", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
