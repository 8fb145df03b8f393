"""Kernels for the tests of shmem.triton, which both run them and read their machine code.

They call none of the functions that Triton writes in Triton, such as `tl.max`. Those cannot be interpreted in a
process where PyTorch has imported Triton before `TRITON_INTERPRET` was set.
"""

import triton
import triton.language as tl

import shmem.triton
from shmem.triton import EQ, GE, GT, LE, LT, NE, peer, signal_add, signal_set, wait_until


def first_cause(error):
    """Triton wraps an error once for each function that it passes through."""
    return first_cause(error.__cause__) if error.__cause__ else str(error)


@triton.jit
def addresses(found, table, like, size, RANKS: tl.constexpr):
    """found[spelling, rank] is the address of that rank's second element."""
    rank, ranks = tl.program_id(0), tl.arange(0, RANKS) % size
    tl.store(found + rank, (shmem.triton.peer(table, rank, tl.int16) + 1).to(tl.int64))
    tl.store(found + size + rank, (peer(table, rank, like) + 1).to(tl.int64))
    tl.store(found + 2 * size + rank, (peer(table, rank, like.dtype) + 1).to(tl.int64))
    tl.store(found + 3 * size + rank, (peer(table, rank, dtype=like.dtype.element_ty) + 1).to(tl.int64))
    tl.store(found + 4 * size + ranks, (peer(table, ranks, tl.int16) + 1).to(tl.int64))


@triton.jit(do_not_specialize=["rank", "turn"])
def send(boxes, flags, src, rank, turn, WORD: tl.constexpr, ADD: tl.constexpr, COUNT: tl.constexpr):
    """Program p stores row p of `src` in this rank's row on rank p, if it can reach that."""
    target, i = tl.program_id(0), tl.arange(0, COUNT)
    box, flag = peer(boxes, target, src), peer(flags, target, WORD) + rank
    if box.to(tl.int64) != 0:
        tl.store(box + rank * COUNT + i, tl.load(src + target * COUNT + i))
        if ADD:
            signal_add(flag, 1)
        else:
            signal_set(flag, turn)


@triton.jit(do_not_specialize=["rank", "turn"])
def receive(dst, boxes, flags, rank, turn, seconds, WORD: tl.constexpr, COUNT: tl.constexpr):
    """Program p copies what rank p has sent, if it can have."""
    source = tl.program_id(0)
    i = source * COUNT + tl.arange(0, COUNT)
    if tl.load(boxes + source) != 0:  # noqa: SIM102  (`and` evaluates both sides in Triton)
        if wait_until(peer(flags, rank, WORD) + source, EQ, turn, seconds):
            tl.store(dst + i, tl.load(peer(boxes, rank, dst) + i))


@triton.jit
def draw(tickets, counters, step, COUNT: tl.constexpr):
    """Every thread of a program stores the old value of rank 0's counter."""
    old = signal_add(peer(counters, 0, tickets), step)
    tl.store(tickets + tl.program_id(0) * COUNT + tl.arange(0, COUNT), old)


@triton.jit
def compare(passed, word, values):
    """Sets the signal to values[0], and compares it with each of the three others, by constants and by strings."""
    signal_set(word, tl.load(values))
    for n in range(3):
        value, row = tl.load(values + 1 + n), passed + 12 * n
        tl.store(row + 0, wait_until(word, EQ, value, 0))
        tl.store(row + 1, wait_until(word, NE, value, 0))
        tl.store(row + 2, wait_until(word, LT, value, 0))
        tl.store(row + 3, wait_until(word, LE, value, 0))
        tl.store(row + 4, wait_until(word, GT, value, 0))
        tl.store(row + 5, wait_until(word, shmem.triton.GE, value, 0))
        tl.store(row + 6, wait_until(word, "==", value, 0.0))
        tl.store(row + 7, wait_until(word, "!=", value, 0.0))
        tl.store(row + 8, wait_until(word, "<", value, 0.0))
        tl.store(row + 9, wait_until(word, "<=", value, 0.0))
        tl.store(row + 10, wait_until(word, ">", value, 0.0))
        tl.store(row + 11, wait_until(word, ">=", value, 0.0))


@triton.jit
def wait(passed, word, cmp: tl.constexpr, value, seconds, COUNT: tl.constexpr):
    """Every thread stores the outcome."""
    tl.store(passed + tl.arange(0, COUNT), wait_until(word, cmp, value, seconds))


@triton.jit(do_not_specialize=["rank", "size"])
def relay(late, boxes, flags, rank, size, laps, seconds, COUNT: tl.constexpr):
    """Passes a row round all programs of all ranks. Each reverses it, so that its threads read what others wrote.

    Each has a box and a flag. It adds its number to the row, counting from 1.
    """
    program, programs, i = tl.program_id(0), tl.num_programs(0), tl.arange(0, COUNT)
    me = rank * programs + program
    following = (me + 1) % (size * programs)
    box, flag = peer(boxes, rank, tl.int32) + program * COUNT, peer(flags, rank, tl.int32) + program
    next_box = peer(boxes, following // programs, tl.int32) + following % programs * COUNT
    next_flag = peer(flags, following // programs, tl.int32) + following % programs
    lap = 0
    while lap < laps:
        if wait_until(flag, GE, lap + (me > 0), seconds):
            tl.store(next_box + i, tl.load(box + COUNT - 1 - i) + me + 1)
            signal_set(next_flag, lap + 1)
            lap += 1
        else:
            tl.store(late, 1)
            lap = laps


@triton.jit
def release_by_triton(data, flag):
    """What one would write without shmem.triton."""
    tl.store(data + tl.arange(0, 1024), 1)
    tl.atomic_xchg(flag, 1, sem="release", scope="sys")


@triton.jit
def point(table, dtype: tl.constexpr):
    tl.store(peer(table, 0, dtype), 0)


@triton.jit
def signal_each(words):
    signal_add(words + tl.arange(0, 2), 1)
