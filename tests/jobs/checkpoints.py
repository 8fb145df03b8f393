"""Saves that are cut short, and folders that differ. Arguments: the scenario, and the path of a checkpoint of ones."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import shmem
from shmem._comm import abort
from shmem.layout._files import access, streaming

SHAPE, PATH = (8, 64), Path(sys.argv[2])
WATCHED = {"_layout.py", "storage.py", "streaming.py", "access.py", "paths.py"}
streaming.PIECE_BYTES = 512


def save(world, value):
    layout = shmem.Layout(world, SHAPE, (1, 0))
    layout.save(PATH, np.full(layout.shape, value, "f8"))


def after_a_write_on_the_last_rank(world, action):
    write = access.File.write
    if world.rank == world.size - 1:
        access.File.write = lambda *arguments: (write(*arguments), action())
    save(world, 2)


def killed():
    with shmem.init() as world:
        after_a_write_on_the_last_rank(world, lambda: os.kill(os.getpid(), signal.SIGKILL))


def interrupted():
    with shmem.init() as world:
        after_a_write_on_the_last_rank(world, lambda: signal.raise_signal(signal.SIGINT))


def stuck():
    abort.PATIENCE = 0.5
    with shmem.init(timeout=1) as world:
        after_a_write_on_the_last_rank(world, lambda: time.sleep(60))


def restarted():
    with shmem.init() as world:
        save(world, 3)


def refused():
    with shmem.init() as world:
        try:
            save(world, 2)
        except OSError as error:
            os.write(1, f"refused: {error}\n".encode())


def loaded():
    with shmem.init() as world:
        try:
            found = np.unique(world.device.to_host(shmem.Layout(world, SHAPE, (1, 0)).load(PATH)))
        except shmem.MismatchError as error:
            found = error
        os.write(1, f"found: {found}\n".encode())


def interrupted_on_every_line():
    """On one rank. Afterwards the file is the old one or the new one, and the team works or says that it is closed."""
    tried, outcomes = set(), set()

    def trace(frame, event, _):
        name = Path(frame.f_code.co_filename).name
        if name not in WATCHED:
            return None
        if event == "line" and (name, frame.f_lineno) not in tried:
            tried.add((name, frame.f_lineno))
            raise KeyboardInterrupt
        return trace

    while True:
        np.save(PATH, np.ones(SHAPE))
        with shmem.init() as world:
            layout = shmem.Layout(world, SHAPE, (1, 0))
            sys.settrace(trace)
            try:
                save(world, 2)
                layout.load(PATH)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            (value,) = np.unique(np.load(PATH))
            outcomes.add(value)
            try:
                assert (world.device.to_host(layout.load(PATH)) == value).all()
            except shmem.ClosedError:
                outcomes.add("closed")
        assert os.listdir(PATH.parent) == [PATH.name], sorted(tried)
    assert outcomes == {1, 2, "closed"}
    assert len(tried) > 100


globals()[sys.argv[1]]()
