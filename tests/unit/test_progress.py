"""The queue through which two threads advance requests."""

import threading

from shmem._waiting import progress
from shmem.errors import MismatchError


def test_a_failed_task_is_not_finished_while_another_thread_settles_it():
    """Or `wait` would raise its error, and a later barrier the same error again, as one that nobody had seen."""
    settling, go_on = threading.Event(), threading.Event()

    def steps():
        yield from ()
        raise MismatchError("as planned")

    def settle(task):
        settling.set()
        go_on.wait(60)

    queue, task = progress.Queue(threaded=False), progress.Task(steps(), None, settle)
    queue.tasks.append(task)
    other = threading.Thread(target=queue.advance)
    other.start()
    assert settling.wait(60)
    queue.advance()
    finished_early = task.finished
    go_on.set()
    other.join()
    assert (finished_early, task.finished, queue.tasks) == (False, True, [])
