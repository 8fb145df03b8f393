"""A pretend MPI in one process, and a team on it that has the engine's real executor, verdicts and recovery.

A message can be received as soon as it is sent, but a rank may see it late, as it may the end of a collective. That
changes nothing in a wait for one thing, or for all of several. So a rank runs by itself up to a race: a wait for any
of several things. The choices are which rank goes on from its race, and what it sees first.
"""

import collections
import copy
import ctypes
import functools
import itertools
from types import SimpleNamespace

import numpy as np
from interleavings import try_every_order

from shmem import _host
from shmem._collectives import with_verdict
from shmem._device.memory import Room
from shmem._engine import failures, state
from shmem._engine.call import Call
from shmem._engine.program import DST, SRC, Program
from shmem._protocol import recovery, rounds, verdict
from shmem._protocol.report import Cause, Refusal
from shmem._protocol.schedule import Box, Reduction, Schedule
from shmem._protocol.signature import REQUEST, Op, Signature, fingerprint
from shmem._routes.base import Span
from shmem._routes.messages import MessageRoute
from shmem.errors import MismatchError, agreed

MESSAGES, RECEIPTS, COLLECTIVES, TIME = "messages", "receipts", "collectives", "time"
DATA_TAG, TALLY_TAG, TAIL_TAG = 0, 5, 6  # as in native/engine/verdicts.h
RIDING_WORDS, ROW = 12, 512  # a rank's arrays have one row of 64-bit words for each peer
POISON = -1
_current, _awaited, _unfinished, _kept = SimpleNamespace(member=None), {}, [], []


def all_done(requests):
    return all(request.Test() for request in requests)


def install(monkeypatch):
    """Puts the pretend MPI in the place of the real one, which must not start. Three ranks take two rounds."""
    names = SimpleNamespace(IN_PLACE=None, MAX="max", Status=SimpleNamespace, Request=SimpleNamespace(Testall=all_done))
    mpi = SimpleNamespace(MPI=names, may_call=lambda: True)
    for module in verdict, recovery, state:
        monkeypatch.setattr(module, "mpi", mpi)
    for module in verdict, recovery:
        monkeypatch.setattr(module, "awaited", _awaited)
    for module in verdict, failures:
        monkeypatch.setattr(module, "unfinished", _unfinished)
    monkeypatch.setattr(failures, "kept", _kept)
    monkeypatch.setattr(recovery, "clock", SimpleNamespace(now=lambda: _current.member.now()))
    monkeypatch.setattr(state, "call_site", lambda: _current.member.site)
    monkeypatch.setattr(rounds, "RADIX", 2)
    monkeypatch.setattr(verdict, "Rounds", functools.cache(rounds.Rounds))
    monkeypatch.setattr(verdict, "CAPACITY", 32 << 10)
    for limit in "EAGER_BYTES", "CAPACITY":
        monkeypatch.setattr(f"shmem._engine.program.{limit}", 8 * RIDING_WORDS)


# What native code calls. A handle is a number, and the communicator is that of the rank that is running.

_WORD, _INT = ctypes.c_size_t, ctypes.c_int
_post = ctypes.CFUNCTYPE(_INT, _WORD, _INT, _WORD, _INT, _INT, _WORD, ctypes.POINTER(_WORD))


def _poster(method):
    def post(address, nbytes, _datatype, peer, tag, _comm, handle):
        member, buffer = _current.member, (ctypes.c_char * nbytes).from_address(address)
        handle[0] = next(member.numbers)
        member.handles[handle[0]] = getattr(member, method)(buffer, peer, tag).Test
        return 0

    return _post(post)


@ctypes.CFUNCTYPE(_INT, _WORD, _WORD, _WORD)
def _test(handle, complete, _status):
    handles, number = _current.member.handles, _WORD.from_address(handle).value
    if handles[number]():
        del handles[number]
        _INT.from_address(complete).value = 1
    return 0


_FUNCTIONS = _poster("Isend"), _poster("Irecv"), _test
_NATIVE_COMM = _host.Communicator([*(ctypes.cast(f, ctypes.c_void_p).value for f in _FUNCTIONS), 0], 0, 0)


class Job:
    """Ranks on the pretend MPI. A subclass has `run`, which gives the steps of one rank and returns its result.

    `nodes` has each rank's node. With `rendezvous`, no send of native code is complete before it has been received.
    """

    every_wait_races = False
    """Slower, and needed where the code polls for something else between the steps of a wait."""
    time_passes = False

    def __init__(self, size, *, nodes=None, rendezvous=False):
        self.size, self.nodes, self.rendezvous = size, nodes or (0,) * size, rendezvous
        self.running, self.teams, self.tags, self._endings = {}, [], set(), set()

    def endings(self):
        """Tries every order, and returns each way in which the job can end, as the results by rank."""
        try:
            try_every_order(self)
        finally:
            self.clear()
        return self._endings

    def clear(self):
        """The garbage collector cannot see what an executor or a cache holds."""
        for steps in self.running.values():
            steps.close()
        for team in self.teams:
            team.executor.stop()
            team.cache.clear()
        for each in self.teams, _awaited, _unfinished, _kept:
            each.clear()

    def reset(self):
        self.clear()
        self.results, self.misuses = [None] * self.size, []
        self.collectives = collections.defaultdict(dict)
        self.members = [Member(self, rank) for rank in range(self.size)]
        self.running = {member: self.run(member) for member in self.members}
        self.settle()

    def choices(self):
        racing = [member for member in self.running if member.races]
        return sorted({(member.rank, kind) for member in racing for kind in member.news()})

    def step(self, choice):
        rank, kind = choice
        self.members[rank].sees = (kind,)
        self.advance(self.members[rank])
        self.settle()

    def state(self):
        logs = (frozenset(collections.Counter(member.log).items()) for member in self.members)
        return *map(hash, logs), len(self.running)

    def advance(self, member):
        _current.member = member
        _unfinished.clear()  # it has the requests of other ranks
        try:
            next(self.running[member])
        except StopIteration as end:
            self.results[member.rank] = end.value
            del self.running[member]
        finally:
            assert not self.misuses, self.misuses[0]  # an exception cannot pass through native code

    def settle(self):
        """Runs every rank up to a race, or to a wait that cannot end yet."""
        before = None
        while before != (before := [len(member.log) for member in self.members]):
            for member in [member for member in self.running if not member.races]:
                self.advance(member)
        if not self.running:
            self.require_silence()
            self._endings.add(tuple(self.results))
        elif not self.choices():
            self.on_standstill()

    def on_standstill(self):
        raise AssertionError(f"deadlock of ranks {[member.rank for member in self.running]}")

    def require_silence(self):
        """A message that outlives its team would reach the next one that gets the communicator's number."""
        assert not any(member.unexpected or member.receives for member in self.members), "a message is left over"
        assert not any(member.handles for member in self.members), "a request is left over"
        assert all(len(shares) == self.size for shares in self.collectives.values()), "a collective is left over"


class Message:
    """A send, or a receive. `data` is what travels."""

    def __init__(self, source, tag, data=None):
        self.source, self.tag, self.data, self.matched = source, tag, data, False


class Member:
    """One rank's communicator, and with it its group and deadlines.

    `log` has all that the rank has said, heard and done. Its future depends on that, though not on the order.
    """

    usable, broken, closing = True, False, False
    site = 0
    """Stands for the program's line, since the real stack is that of the search."""

    def __init__(self, job, rank):
        self.job, self.rank, self.size = job, rank, job.size
        self.comm = self.deadlines = self
        self.log, self.receives, self.unexpected = [], [], []
        self.collectives, self.races = 0, False
        self.numbers, self.handles = itertools.count(1), {}
        self.round_of = {}
        """By the rank that this one hears from."""
        self.tallies = collections.defaultdict(list)
        """Their sends and receives, by kind. A rank does nothing on seeing only some, so it sees all or none."""
        self.sees = ()
        """The kinds of news that a poll can find. Receipts are always found."""
        self.polled = {}
        """What the current wait asks for: the kind of each test."""

    def check_thread(self, operation):
        """Any thread may call this MPI."""

    def poll(self, kind, is_done):
        if (kind in self.sees or kind is RECEIPTS) and is_done():
            return True
        self.polled[is_done] = kind
        return False

    def news(self):
        return [kind for is_done, kind in self.polled.items() if is_done()]

    def now(self):
        return 1e9 * self.poll(TIME, lambda: self.job.time_passes)

    def request(self, kind, name, is_done, finish=lambda: None):
        self.log.append(name)
        over = []

        def test():
            if not over and self.poll(kind, is_done):
                over.append(finish())
                self.log.append(("ended", name, *over))
            return bool(over)

        return SimpleNamespace(Test=test)

    # Messages

    def send(self, words, peer, tag):
        message = Message(self.rank, tag, bytes(words))
        self.log.append(("send", peer, tag, message.data))
        self.job.tags.add(tag)
        self.job.members[peer].unexpected.append(message)
        self.job.members[peer].match()
        return message

    def matching(self, kind, message):
        """The test of its request."""
        if message.tag != TALLY_TAG:
            return lambda: message.matched
        together = self.tallies[kind] = [other for other in self.tallies[kind] if not other.matched]
        together.append(message)
        return lambda: all(other.matched for other in (message, *self.tallies[kind]))

    def send_synchronously(self, words, peer, tag):
        message = self.send(words, peer, tag)

        def check():
            if bytes(words) != message.data:
                self.job.misuses.append(f"a buffer has changed while rank {self.rank} was sending it to {peer}")

        return self.request(RECEIPTS, ("receipt", peer, tag), self.matching(RECEIPTS, message), check)

    Issend = send_synchronously

    def Isend(self, words, peer, tag):
        """MPI may or may not wait for the receive. Data always does here."""
        if tag == DATA_TAG or (self.job.rendezvous and isinstance(words, ctypes.Array)):
            return self.send_synchronously(words, peer, tag)
        self.send(words, peer, tag)
        return SimpleNamespace(Test=lambda: True)

    def Irecv(self, words, peer, tag):
        """The buffer holds poison until the rank has seen the message."""
        receive, buffer = Message(peer, tag), memoryview(words).cast("B")
        buffer[:] = b"\xff" * len(buffer)
        self.receives.append(receive)
        self.match()

        def deliver():
            if len(receive.data) > len(buffer):
                self.job.misuses.append(f"a message from rank {peer} to {self.rank} is truncated")
            buffer[: len(receive.data)] = receive.data[: len(buffer)]
            return receive.data

        kind = self.round_of[peer] if tag in (TALLY_TAG, TAIL_TAG) else MESSAGES
        return self.request(kind, ("receive", peer, tag), self.matching(kind, receive), deliver)

    def match(self):
        for receive in self.receives[:]:
            for message in self.unexpected:
                if message.source == receive.source and message.tag == receive.tag:
                    receive.data, receive.matched, message.matched = message.data, True, True
                    self.receives.remove(receive)
                    self.unexpected.remove(message)
                    break

    def Recv(self, words, peer, tag):
        sees, self.sees = self.sees, (MESSAGES,)
        assert self.Irecv(words, peer, tag).Test(), "a blocking receive waits"
        self.sees = sees

    def Iprobe(self, tag, status):
        def waiting():
            return [message for message in self.unexpected if message.tag == tag]

        if found := self.poll(MESSAGES, waiting):
            status.source, status.count = waiting()[0].source, len(waiting()[0].data)
        return found

    # Collectives

    def collective(self, name, share, finish):
        shares = self.job.collectives[self.collectives]
        self.collectives += 1
        if not self.job.every_wait_races:
            self.sees = ()  # or the poll ahead of a wait would decide a race
        assert all(other == name for other, _ in shares.values()), "different MPI collectives meet"
        shares[self.rank] = name, share
        return self.request(
            COLLECTIVES,
            name,
            lambda: len(shares) == self.size,
            lambda: finish([shares[rank][1] for rank in range(self.size)]),
        )

    def Iallreduce(self, _, words, op):
        share = copy.copy(words)
        self.log.append((self.collectives, share.tobytes()))

        def reduce(shares):
            assert words.tobytes() == share.tobytes(), "a buffer has changed while it was being reduced"
            words[:] = functools.reduce(np.maximum, shares)
            return words.tobytes()

        return self.collective((op, len(words)), share, reduce)

    def Ialltoall(self, sent, received):
        return self.collective(
            "alltoall", sent, lambda rows: received.put(range(self.size), [r[self.rank] for r in rows])
        )

    def Ibarrier(self):
        return self.collective("barrier", None, len)

    # As a group and its deadlines

    def title(self, operation):
        return operation

    def check_open(self, operation):
        pass

    def mark_broken(self, *_):
        self.usable, self.broken = False, True

    def until(self, operation, ready, *_, may_race=True):
        while True:
            self.sees, self.polled = (), {}
            if ready():
                return
            if may_race and len(self.polled) >= (1 if self.job.every_wait_races else 2):
                self.races = True
                yield
                self.races = False
                if ready():
                    return
                if self.job.every_wait_races:
                    yield  # the caller's own polls see the same
                continue
            if not self.polled:
                yield
            while self.polled and not set(self.news()) - {TIME}:
                yield
            self.sees = MESSAGES, COLLECTIVES, *self.round_of.values()
            if ready():
                return

    def until_done(self, operation, requests, *_):
        return self.until(operation, lambda: all_done(requests))

    def call(self, operation, function, *arguments):
        return self.until_done(operation, [function(*arguments)])

    def gather(self, operation, value):
        values = []
        yield from self.call(operation, self.collective, "gather", value, values.extend)
        return values


def _allocate(kind, nbytes):
    memory = np.empty(nbytes, np.uint8)
    return SimpleNamespace(address=memory.ctypes.data, pointer=memory.ctypes.data, memory=memory)


_STREAM = SimpleNamespace(ptr=0)
_BACKEND = SimpleNamespace(name="host", cupy=None, allocate=_allocate, capturing=lambda stream: False)
_SUM = Reduction(np.dtype(np.int64), "sum")


@functools.cache
def sources(label, size):
    """Every rank's source in the call with that label."""
    return np.random.default_rng(fingerprint(label)).integers(1 << 60, size=(size, size * ROW))


class Team(state.TeamState):
    """As much of a team's state as programs and errors use. MPI is the route to every peer."""

    near = kernel = gpu = entry = recovery = None
    kernels_can_wait = False
    has_graphs = has_requests = False
    recoveries = 0
    backend, native_comm = _BACKEND, _NATIVE_COMM

    def __init__(self, member, neighbours):
        self.comm = self.deadlines = self.member = member
        self.rank, self.size, self.direct = member.rank, member.size, [member.rank]
        self.verdicts = verdict.Verdicts(member, _NATIVE_COMM, member.job.nodes)
        self.executor = _host.Executor(None, self.verdicts.native, None, 0, 0, False)
        self.cache, self.counts = _host.ProgramCache(8, 8), np.zeros(2 * REQUEST, np.int64)
        self.staging, self.scratch = Room(_BACKEND, "pinned"), Room(_BACKEND, "device")
        self.routes, self._message_routes = ["mpi"] * self.size, {"mpi": MessageRoute(self, "mpi")}
        self.set_neighbours(neighbours)
        self.dst = np.full(self.size * ROW, POISON)
        member.round_of = {j: f"round {n}" for n, each in enumerate(self.verdicts.rounds.each) for j in each.hears}
        member.job.teams.append(self)

    def settle(self, stream):
        return ()

    def perform(self, op, prepare):
        """The steps of a call, which `prepare` makes from its `Call`."""
        call, self.member.sees = Call(self, op, _STREAM), ()
        self.dst.fill(POISON)
        return call.guarded(prepare(call))

    def refuse(self, op):
        def prepare(call):
            yield from call.tell(Refusal(Cause.ARGUMENT, ""))
            raise agreed(MismatchError("a bad argument"))

        return self.perform(op, prepare)

    def play(self, signature, label, add_steps, *arguments):
        """Runs the program that `add_steps(program, *arguments)` builds, from this rank's source to `dst`."""

        def build():
            add_steps(program := Program(self, signature), *arguments)
            return program

        def prepare(call):
            program = call.compiled((*map(int, signature), add_steps.__name__, arguments), build)
            return call.repeat(program, [self.dst.ctypes.data, sources(label, self.size)[self.rank].ctypes.data])

        return self.perform(signature.op, prepare)


def signature_of(op, *, differs=False):
    return Signature(op, 0, int(differs))


def trade(program, sends, receives):
    """Both have the words for each peer, which lie in that peer's row."""
    boxes = ([Box(peer, 8 * words, start=8 * ROW * peer) for peer, words in side.items()] for side in (sends, receives))
    program.exchange(Schedule(*boxes, counted=True, among_neighbours=program.account.signature.op == Op.UPDATE))


def traded(label, size, rank, receives):
    """What `trade` must leave in that rank's destination."""
    expected = np.full(size * ROW, POISON)
    for peer, words in receives.items():
        expected[peer * ROW :][:words] = sources(label, size)[peer, rank * ROW :][:words]
    return expected


def collect(program, op, words):
    """A collective whose data rides with the verdict. A broadcast comes from the last rank."""
    dst, src, nbytes, root = Span(DST), Span(SRC), 8 * words, program.state.size - 1
    if op == Op.BROADCAST:
        with_verdict.broadcast(program, src if program.state.rank == root else dst, nbytes, root)
    elif op in (Op.ALLREDUCE, Op.REDUCE_SCATTER):
        getattr(with_verdict, Op(op).label)(program, _SUM, dst, src, nbytes)
    else:
        getattr(with_verdict, Op(op).label)(program, dst, src, nbytes)


@functools.cache
def collected(label, size, rank, op, words):
    """What `collect` must leave in that rank's destination."""
    first, own = sources(label, size)[:, :words], sources(label, size)[:, rank * words :][:, :words]
    result = {
        Op.BROADCAST: first[-1] if rank < size - 1 else [],
        Op.ALLREDUCE: first.sum(0),
        Op.ALLGATHER: first.ravel(),
        Op.ALLTOALL: own.ravel(),
        Op.REDUCE_SCATTER: own.sum(0),
    }[op]
    return np.array([*result, *[POISON] * (size * ROW - len(result))])
