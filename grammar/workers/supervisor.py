"""The supervisor forks workers, assigns connections to them, and kills those that run away. It has one thread. A worker
serves one grammar at a time, so what a constraint does to its worker reaches no other constraint."""

import os
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from typing import NoReturn

import psutil

from maskloop import limits
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.workers import messages
from maskloop.grammar.workers.footprint import footprint
from maskloop.grammar.workers.messages import Cause, Death, Socket, send, socket_pair
from maskloop.grammar.workers.worker import work

_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.5

_Key = tuple[int, bytes]
"""A vocabulary's number, and a grammar's key. The same constraint is another grammar under another vocabulary."""


@dataclass(eq=False)
class _Client:
    program: socket.socket
    ends: list[socket.socket | FileIO]
    """`program`, and the ends that the worker is sent. They stay open here, as macOS can lose one closed in flight."""
    compiles: bool


@dataclass(eq=False)
class _Worker:
    process: psutil.Process
    control: socket.socket
    keys: deque[_Key] = field(default_factory=lambda: deque(maxlen=limits.WORKER_GRAMMARS))
    """The keys of the grammars that the worker is likely to hold. The last is the one that it serves."""
    clients: list[_Client] = field(default_factory=list)
    abandoned_at: float | None = None
    """While this is set, it may still be busy with an abandoned request, so it takes no new connection."""
    idle_since: float = 0.0
    demoted: bool = False
    """A worker that has lost priority can't get it back, so it is kept for its own grammar alone."""
    nbytes: int = 0
    cpu_seconds: float = 0.0
    cpu_debt: float = 0.0
    """The CPU time that it has lately taken beyond its share."""


class Supervisor:
    def __init__(self, program: socket.socket, reports: socket.socket, compilers: Sequence[Compiler]) -> None:
        self._program = program
        self._reports = reports
        reports.setblocking(False)
        self._compilers = compilers
        self._workers: list[_Worker] = []
        """The worker that was least recently used comes first."""
        self._selector = selectors.PollSelector()
        self._selector.register(program, selectors.EVENT_READ, self._assign)

    def run(self, parent: int) -> None:
        """Returns when the program has gone. Its socket isn't enough to tell: a fork of it may hold that open."""
        polled = time.monotonic()
        with suppress(EOFError, ConnectionError):
            while os.getppid() == parent:
                busy = any(worker.clients for worker in self._workers)
                # One event at a time, since handling it may close the sockets of others.
                # A new connection comes last, so that it finds its worker free of the compile that has just ended.
                events = self._selector.select(_POLL_SECONDS if busy else _IDLE_POLL_SECONDS)
                for key, _ in sorted(events, key=lambda event: event[0].fileobj is self._program)[:1]:
                    key.data()
                if (elapsed := time.monotonic() - polled) >= _POLL_SECONDS:
                    polled += elapsed
                    self._poll(elapsed)
        for worker in list(self._workers):
            self._kill(worker)

    def _assign(self) -> None:
        message, fds, *_ = socket.recv_fds(self._program, messages.CONNECT.size, 3)
        if not message:
            raise EOFError
        grammar, compiles, vocabulary = messages.CONNECT.unpack(message)
        key = vocabulary, grammar
        program = Socket(fileno=fds[0])
        client = _Client(program, [program, Socket(fileno=fds[1]), *map(FileIO, fds[2:])], compiles)
        worker = self._choose(key, client) or self._fork(client)
        self._workers.remove(worker)
        self._workers.append(worker)
        with suppress(ValueError):
            worker.keys.remove(key)
        worker.keys.append(key)
        worker.clients.append(client)
        self._selector.register(client.program, selectors.EVENT_READ, partial(self._disconnect, worker, client))
        with suppress(ConnectionError):  # It has just died, and its socket will say so.
            socket.send_fds(worker.control, [messages.SERVE.pack(vocabulary)], fds[1:])
        self._program.send(messages.ASSIGNED.pack(worker.process.pid))

    def _choose(self, key: _Key, client: _Client) -> _Worker | None:
        """The worker that serves this grammar, or else an idle one: at best, one that has served it. A compile has its
        worker to itself, since the program may suspend it."""
        usable = [
            worker
            for worker in reversed(self._workers)
            if worker.abandoned_at is None and not any(client.compiles or other.compiles for other in worker.clients)
        ]
        serving = [worker for worker in usable if worker.keys[-1] == key]
        idle = [worker for worker in usable if not worker.clients and not worker.demoted]
        return next(iter(serving + [worker for worker in idle if key in worker.keys] + idle), None)

    def _fork(self, client: _Client) -> _Worker:
        near, far = socket_pair()
        if not (pid := os.fork()):
            self._become_worker(far, [near, *client.ends])
        far.close()
        worker = _Worker(psutil.Process(pid), near)
        self._workers.append(worker)
        self._selector.register(near, selectors.EVENT_READ, partial(self._bury, worker))
        return worker

    def _become_worker(self, control: socket.socket, others: list[socket.socket | FileIO]) -> NoReturn:
        """The fork closes every socket but its own, since a copy would hide that the socket's owner has gone."""
        try:
            for worker in self._workers:
                others += [worker.control, *(end for client in worker.clients for end in client.ends)]
            for other in [self._program, self._reports, *others]:
                other.close()
            work(control, self._compilers)
        finally:
            os._exit(0)

    def _disconnect(self, worker: _Worker, client: _Client) -> None:
        with suppress(ConnectionError):
            if client.program.recv(1) == messages.ABANDONED:
                worker.abandoned_at = worker.abandoned_at or time.monotonic()
        worker.clients.remove(client)
        self._close(client)
        worker.idle_since = time.monotonic()
        if worker.abandoned_at and not worker.clients:
            self._kill(worker)

    def _poll(self, elapsed: float) -> None:
        for worker in list(self._workers):
            with suppress(psutil.Error):  # It has just died, and its socket will say so.
                self._measure(worker, elapsed)
                self._stop_abandoned(worker)
        self._trim_idle()
        total = sum(worker.nbytes for worker in self._workers)
        for worker in sorted(self._workers, key=lambda worker: (bool(worker.clients), -worker.nbytes)):
            if worker.nbytes > limits.WORKER_BYTES or total > limits.WORKERS_BYTES:
                self._kill(worker, Cause.MEMORY if worker.nbytes > limits.WORKER_BYTES else Cause.CROWDED)
                total -= worker.nbytes
        with suppress(OSError):  # A program that has no budget never reads these.
            self._reports.send(messages.WORKER_BYTES.pack(total))

    def _stop_abandoned(self, worker: _Worker) -> None:
        """Each connection has a thread, so a thread too many is taken to be still at the abandoned request."""
        if worker.abandoned_at and time.monotonic() > worker.abandoned_at + limits.RUNAWAY_SECONDS:
            if worker.process.num_threads() > messages.RESTING_THREADS + len(worker.clients):
                self._kill(worker)
            worker.abandoned_at = None

    def _trim_idle(self) -> None:
        idle = sorted((worker for worker in self._workers if not worker.clients), key=lambda worker: worker.idle_since)
        while len(idle) > limits.IDLE_WORKERS:
            self._kill(idle.pop(0))
        if idle and time.monotonic() < idle[-1].idle_since + limits.IDLE_SECONDS:
            idle.pop()
        # A worker that is too large goes first.
        idle.sort(key=lambda worker: worker.nbytes <= limits.IDLE_WORKERS_BYTES)
        while sum(worker.nbytes for worker in idle) > limits.IDLE_WORKERS_BYTES:
            self._kill(idle.pop(0))

    def _measure(self, worker: _Worker, elapsed: float) -> None:
        """Reads a worker's memory and CPU time, and demotes it if it keeps a core busy, unless it is compiling."""
        before, worker.cpu_seconds = worker.cpu_seconds, sum(worker.process.cpu_times()[:2])
        if worker.cpu_seconds > before or not worker.nbytes:  # Memory can't grow by much without using CPU time.
            worker.nbytes = footprint(worker.process.pid)
        used = worker.cpu_seconds - before if worker.clients and not worker.clients[0].compiles else 0
        worker.cpu_debt = max(worker.cpu_debt + used - elapsed * limits.WORKER_CPU_SHARE, 0)
        if worker.cpu_debt > limits.SLOW_SECONDS and not worker.demoted:
            worker.demoted = True
            _demote(worker.process)

    def _kill(self, worker: _Worker, cause: Cause | None = None) -> None:
        os.kill(worker.process.pid, signal.SIGKILL)
        self._bury(worker, cause)

    def _bury(self, worker: _Worker, cause: Cause | None = None) -> None:
        status = os.waitstatus_to_exitcode(os.waitpid(worker.process.pid, 0)[1])
        # A worker exits of its own accord only if it runs short of threads or the like, which is no request's fault.
        by_another = -status in (0, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
        shared = len(worker.clients) > 1 or worker.abandoned_at is not None
        death = Death(cause or (Cause.KILLED if by_another else Cause.CRASH), shared)
        for client in worker.clients:
            with suppress(ConnectionError):
                send(client.program, death)
            self._close(client)
        self._selector.unregister(worker.control)
        worker.control.close()
        self._workers.remove(worker)

    def _close(self, client: _Client) -> None:
        self._selector.unregister(client.program)
        for end in client.ends:
            end.close()


def _demote(process: psutil.Process) -> None:
    """Linux has a priority for each thread, and macOS one for the process."""
    niceness = process.nice() + limits.SLOW_WORKER_NICENESS
    for id_ in [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, id_, niceness)
