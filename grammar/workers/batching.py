"""A step's mask requests, in one message to each worker. One thread uses all of this, and only `wait` blocks it.

Replies come back in memory that the worker shares, since a socket holds few masks of a large vocabulary, and the worker
would stall on it until the pass had ended. The socket only says where they are. They are copied out as soon as that is
read, and the worker reuses the memory only once a batch tells it that every message has been.
"""

import mmap
import os
import pickle
import select
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO

from maskloop import limits
from maskloop.errors import MaskloopError, UnavailableError
from maskloop.grammar.workers.client import Deadline, OverrunError, key_of
from maskloop.grammar.workers.messages import INLINE, NO_SIGNAL, REPLIES, BeforeDraft, BuiltGrammar, Cause, Death
from maskloop.grammar.workers.pool import WorkerConnection, Workers
from maskloop.grammar.workers.requests import Packed
from maskloop.process.threads import Owner

_READ_BYTES = 64 * limits.KIB


@dataclass(slots=True, eq=False)
class Ticket:
    connection: "BatchConnection"
    sent_at: float = float("inf")
    seconds: float = 0.0
    """From when the request was sent until the worker had its outcome, however much later that was read."""
    outcome: Packed | MaskloopError | Death | None = None
    """None until the request is over. A `Death` says that its time is up, or that its worker has gone."""
    before_draft: BeforeDraft | None = None
    deadline: Deadline | None = None
    checked_at: float = 0.0
    abandoned_at: float | None = None


class Batcher:
    """The connections of one engine: one for each grammar in use, and one for each row that has been isolated."""

    def __init__(self) -> None:
        self.connections: dict[object, BatchConnection] = {}
        self.unsettled: set[BatchConnection] = set()
        """The connections that have something to write, or an abandoned request to watch."""

    def connection(self, pool: Workers, built: BuiltGrammar, private_key: bytes | None) -> "BatchConnection":
        if (name := (pool, private_key or built.spec)) not in self.connections:
            try:
                self.connections[name] = BatchConnection(self, name, built)
            except OSError as error:
                raise UnavailableError(f"a grammar worker can't be reached: {error}") from error
            self.connections[name].assign_soon(pool, private_key)
        return self.connections[name]

    def send(self) -> None:
        for connection in self.unsettled.copy():
            connection.send()

    def wait(self, tickets: Iterable[Ticket], seconds: float) -> None:
        """Blocks until each ticket has its outcome, or for so many seconds."""
        until, poll = time.monotonic() + seconds, select.poll()
        awaited = defaultdict[int, list[Ticket]](list)
        for ticket in tickets:
            if ticket.outcome is None:
                awaited[ticket.connection.socket.fileno()].append(ticket)
        ready = list(awaited)
        while awaited:
            for fd in ready:
                (connection := awaited[fd][0].connection).poll()
                poll.register(fd, select.POLLIN | (select.POLLOUT if connection.unwritten else 0))
                if all(ticket.outcome for ticket in awaited[fd]):
                    poll.unregister(fd)
                    del awaited[fd]
            if not awaited or (left := until - time.monotonic()) <= 0:
                break
            # If no socket has news, all the connections are polled, for their deadlines.
            ready = [fd for fd, _ in poll.poll(1000 * min(left, limits.DEADLINE_POLL_SECONDS))] or list(awaited)

    def close(self) -> None:
        for connection in list(self.connections.values()):
            connection.close()


class BatchConnection:
    """A connection to the worker of one grammar. It closes when its last replica is released, or the worker dies."""

    def __init__(self, batcher: Batcher, name: object, built: BuiltGrammar) -> None:
        with ExitStack() as on_failure:
            file = on_failure.enter_context(_anonymous_file())
            file.truncate(limits.SHARED_REPLY_BYTES)
            self._memory = on_failure.enter_context(mmap.mmap(file.fileno(), 0))
            self._connection = WorkerConnection(file)
            on_failure.pop_all()
        self.socket = self._connection.to_worker
        self.socket.setblocking(False)
        self.closed = False
        self.unwritten = bytearray()
        """What the socket has had no room for."""
        self._batcher, self._name, self._built = batcher, name, built
        self._owner = Owner()
        self._replicas: set[int] = set()
        self._tickets: dict[int, Ticket] = {}
        """By replica, the requests that the worker has yet to answer, with those that have been abandoned."""
        self._updates: dict[int, Packed] = {}
        self._released: list[int] = []
        """The next batch has these updates, and tells the worker to forget these replicas."""
        self._writing: list[Ticket] = []
        """The requests that are not yet wholly written."""
        self._abandoned: list[Ticket] = []
        self._unread = bytearray()
        self._messages_read = 0
        self._has_sent_grammar = False
        self._checked_at = 0.0

    def assign_soon(self, pool: Workers, private_key: bytes | None) -> None:
        """Gets a worker in the background. On failure the socket reads as closed, and retries meet the error."""

        def assign() -> None:
            with suppress(MaskloopError, OSError):
                pool.assign(self._connection, private_key or key_of(self._built.spec))

        try:
            threading.Thread(target=assign, name="maskloop-connect", daemon=True).start()
        except RuntimeError:
            for end in self._connection.far_ends:
                end.close()

    def add(self, replica: int, update: Packed) -> Ticket:
        """The request goes with the next `send`. A replica has one at a time."""
        self._replicas.add(replica)
        self._updates[replica] = update
        self._batcher.unsettled.add(self)
        ticket = self._tickets[replica] = Ticket(self)
        return ticket

    def release(self, replica: int) -> None:
        """Frees the replica, and abandons its request if it has one."""
        if self._updates.pop(replica, None):
            del self._tickets[replica]
        self._replicas.discard(replica)
        self._released.append(replica)
        if not self._replicas:
            self.close()
        elif ticket := self._tickets.get(replica):
            ticket.abandoned_at = time.monotonic()
            self._abandoned.append(ticket)
            self._batcher.unsettled.add(self)

    def send(self) -> None:
        if self._updates:
            built = None if self._has_sent_grammar else self._built
            self.unwritten += pickle.dumps((built, self._messages_read, self._released, self._updates))
            self._writing += map(self._tickets.__getitem__, self._updates)
            self._has_sent_grammar, self._released, self._updates = True, [], {}
        self._write()
        if self._abandoned:
            self.poll()
        if not (self.unwritten or self._abandoned):
            self._batcher.unsettled.discard(self)

    def poll(self) -> None:
        """Gives each ticket its outcome, if that has come or its time is up."""
        self._write()
        if not self._read():
            self.close()
        elif self._tickets and (now := time.monotonic()) - self._checked_at >= limits.DEADLINE_POLL_SECONDS:
            self._checked_at = now
            # Reading a worker's CPU time is slow beside a step, so the late requests take turns.
            late = [each for each in self._tickets.values() if now - each.sent_at >= limits.DEADLINE_POLL_SECONDS]
            if late and self._connection.worker_pid:
                self._check_deadline(min(late, key=lambda ticket: ticket.checked_at))
            if any(now - (ticket.abandoned_at or now) > limits.RUNAWAY_SECONDS for ticket in self._abandoned):
                self.close()

    def close(self) -> None:
        """The worker is killed if it goes on with a request. Those that are still wanted can be tried again."""
        if self.closed or not self._owner.is_here:
            return
        if self._tickets:
            self._read()
        self._connection.close(abandoned=len(self._tickets) > len(self._updates))
        self._memory.close()
        for ticket in self._tickets.values():
            ticket.outcome = ticket.outcome or Death(Cause.KILLED)
        self.closed, self._tickets, self._updates, self._abandoned = True, {}, {}, []
        self.unwritten.clear()
        self._batcher.unsettled.discard(self)
        del self._batcher.connections[self._name]

    def _write(self) -> None:
        """A request's time starts again with each part that is written, since the worker is not to blame until then."""
        if not self.unwritten:
            return
        now, written = time.monotonic(), 0
        with suppress(OSError):  # The socket is full, or else reading will show that the worker has gone.
            written = self.socket.send(self.unwritten, NO_SIGNAL)
        del self.unwritten[:written]
        for ticket in self._writing:
            ticket.sent_at = now if written else min(now, ticket.sent_at)
        if not self.unwritten:
            self._writing.clear()

    def _read(self) -> bool:
        """Returns whether the worker is still there."""
        while True:
            try:
                data = self.socket.recv(_READ_BYTES)
            except OSError as error:
                return isinstance(error, BlockingIOError)
            self._unread += data
            self._take_messages()
            if not (data and self._tickets):
                return bool(data)

    def _take_messages(self) -> None:
        unread = self._unread
        while len(unread) >= REPLIES.size:
            start, size = REPLIES.unpack_from(unread)
            if len(unread) < (end := REPLIES.size + (size if start == INLINE else 0)):
                return
            replies = pickle.loads(unread[REPLIES.size : end] if start == INLINE else memoryview(self._memory)[start:])
            del unread[:end]
            self._messages_read += 1
            for replica, (finished_at, outcome) in replies.items():
                if isinstance(outcome, BeforeDraft):
                    ticket = self._tickets[replica]
                    ticket.before_draft, ticket.deadline = outcome, None
                    continue
                ticket = self._tickets.pop(replica)
                ticket.outcome, ticket.seconds = outcome, max(finished_at - ticket.sent_at, 0)
                if ticket.abandoned_at:
                    self._abandoned.remove(ticket)

    def _check_deadline(self, ticket: Ticket) -> None:
        seconds = limits.DRAFT_DEADLINE_SECONDS if ticket.before_draft else limits.MASK_SECONDS
        ticket.deadline = ticket.deadline or Deadline(self._connection.worker_pid, seconds)
        try:
            ticket.deadline.check()
        except OverrunError:
            # A slow request has its own thread, and another has taken over its connection.
            ticket.outcome = Death(Cause.TIME, len(self._replicas) > 1 or ticket.deadline.is_shared(own_threads=2))
        except UnavailableError as error:
            ticket.outcome = error
        ticket.checked_at = time.monotonic()
        ticket.seconds = ticket.checked_at - ticket.sent_at


def _anonymous_file() -> FileIO:
    """It has no name, so nothing is left of it however its processes end. macOS has no `memfd_create`."""
    if sys.platform == "linux":
        return FileIO(os.memfd_create("maskloop-masks"), "r+")
    return tempfile.TemporaryFile(buffering=0)
