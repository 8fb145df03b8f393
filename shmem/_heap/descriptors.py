"""Handing an open file to the other ranks of a node, although it has no name.

They open it through /proc where they may. From another user or process namespace, as under
Apptainer, they may not, and ask for it over a Unix socket, which needs a common network namespace.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

_PATIENCE = 60.0  # seconds for the owner's thread to answer; it does nothing else


class Ticket(NamedTuple):
    """What another process needs to open the file."""

    process: int
    descriptor: int
    identity: tuple[int, int]
    """The file's device and inode."""
    address: bytes
    secret: bytes
    """Anyone can send to the socket, so it answers only to this."""


@contextlib.contextmanager
def offer(descriptor: int) -> Iterator[Ticket]:
    """A ticket that is good during the `with` block."""
    secret, address = secrets.token_bytes(16), b""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError):  # without a socket or a thread, /proc may still serve
            address = stack.enter_context(_serve(descriptor, secret))
        yield Ticket(os.getpid(), descriptor, _identity(os.fstat(descriptor)), address, secret)


def redeem(ticket: Ticket) -> int:
    """A new descriptor of the file, which the caller closes."""
    try:
        return _open_through_proc(ticket)
    except OSError as refusal:
        try:
            return _ask(ticket)
        except OSError as error:
            raise OSError(f"{refusal}; and its socket does not serve ({error})") from error


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _open_through_proc(ticket: Ticket) -> int:
    path = f"/proc/{ticket.process}/fd/{ticket.descriptor}"
    if _identity(os.stat(path)) != ticket.identity:
        raise OSError(f"{path} is another file: the ranks are in different process namespaces")
    return os.open(path, os.O_RDWR)


def _ask(ticket: Ticket) -> int:
    with _new_socket() as client:
        client.settimeout(_PATIENCE)
        client.connect(ticket.address)
        client.send(ticket.secret)
        _, descriptors, _, _ = socket.recv_fds(client, 1, 1)
    if not descriptors:
        raise OSError("this process has too many open files")
    if _identity(os.fstat(descriptors[0])) != ticket.identity:
        os.close(descriptors[0])
        raise OSError("it sent another file")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]


def _new_socket() -> socket.socket:
    """A socket with an abstract address, so that not even a killed job leaves anything behind."""
    new = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    new.settimeout(None)  # whatever `socket.setdefaulttimeout` says
    new.bind(b"\0shmem-" + secrets.token_hex(12).encode())
    return new


@contextlib.contextmanager
def _serve(descriptor: int, secret: bytes) -> Iterator[bytes]:
    """Serve the descriptor, and yield the address. A thread answers, since ranks ask each other at the same time."""
    stop, rights = secrets.token_bytes(len(secret)), descriptor.to_bytes(4, sys.byteorder)

    def answer() -> None:
        while True:
            request, sender = server.recvfrom(len(secret))
            if hmac.compare_digest(request, stop):
                return
            if hmac.compare_digest(request, secret):
                with contextlib.suppress(OSError):  # the peer has gone
                    server.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], 0, sender)

    with _new_socket() as server:
        thread = threading.Thread(target=answer, name="shmem-sharing", daemon=True)
        thread.start()
        try:
            yield server.getsockname()
        finally:
            server.sendto(stop, server.getsockname())
            thread.join(_PATIENCE)
