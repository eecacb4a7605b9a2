"""The supervisor: forks workers, gives each job one, and kills those that run away. It has one thread.

A worker serves one grammar at a time, so what a constraint does to its worker reaches no other constraint.
"""

import os
import selectors
import signal
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NoReturn

import psutil

from maskloop import limits
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.workers.footprint import footprint
from maskloop.grammar.workers.messages import ABANDONED, NEW_JOB, TAKEN, WORKER_BYTES, Death, send
from maskloop.grammar.workers.sockets import End, pair
from maskloop.grammar.workers.worker import work

_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.5


@dataclass(eq=False)
class _Job:
    line: socket.socket
    leash: socket.socket
    compiles: bool


@dataclass(eq=False)
class _Worker:
    process: psutil.Process
    control: socket.socket
    keys: deque[bytes] = field(default_factory=lambda: deque(maxlen=limits.WORKER_GRAMMARS))
    """The grammars that it is likely to hold. The last is the one that it serves."""
    jobs: list[_Job] = field(default_factory=list)
    abandoned_at: float | None = None
    """It may still work on a job that was abandoned, so it takes no more."""
    idle_since: float = 0.0
    demoted: bool = False
    """It has lost priority, which can't be given back. So it is kept for its own grammar alone."""
    nbytes: int = 0
    cpu_seconds: float = 0.0
    cpu_debt: float = 0.0


class Supervisor:
    def __init__(self, program: socket.socket, reports: socket.socket, compiler: Compiler) -> None:
        self._program = program
        self._reports = reports
        reports.setblocking(False)
        self._compiler = compiler
        self._workers: list[_Worker] = []
        """The least recently used comes first."""
        self._selector = selectors.PollSelector()
        self._selector.register(program, selectors.EVENT_READ, self._take_job)

    def run(self, parent: int) -> None:
        """Returns when the program has gone. Its socket isn't enough to tell: a fork of it may hold that open."""
        polled = time.monotonic()
        with suppress(EOFError, ConnectionError):
            while os.getppid() == parent:
                busy = any(worker.jobs for worker in self._workers)
                # One event at a time, since handling it may close the sockets of others.
                # A new job comes last, so that it finds its worker free of the compile that has just ended.
                events = self._selector.select(_POLL_SECONDS if busy else _IDLE_POLL_SECONDS)
                for key, _ in sorted(events, key=lambda event: event[0].fileobj is self._program)[:1]:
                    key.data()
                if (elapsed := time.monotonic() - polled) >= _POLL_SECONDS:
                    polled += elapsed
                    self._poll(elapsed)
        for worker in list(self._workers):
            self._kill(worker)

    def _take_job(self) -> None:
        message, fds, *_ = socket.recv_fds(self._program, NEW_JOB.size, 2)
        if not message:
            raise EOFError
        key, compiles = NEW_JOB.unpack(message)
        job = _Job(End(fileno=fds[0]), End(fileno=fds[1]), compiles)
        worker = self._choose(key, job) or self._fork(job)
        self._workers.remove(worker)
        self._workers.append(worker)
        with suppress(ValueError):
            worker.keys.remove(key)
        worker.keys.append(key)
        worker.jobs.append(job)
        self._selector.register(job.leash, selectors.EVENT_READ, partial(self._end_job, worker, job))
        with suppress(ConnectionError):  # It has just died, and its socket will say so.
            socket.send_fds(worker.control, [b"j"], [job.line.fileno()])
        self._program.send(TAKEN.pack(worker.process.pid))

    def _choose(self, key: bytes, job: _Job) -> _Worker | None:
        """The worker that serves this grammar, or else an idle one: at best, one that has served it.

        A compile has its worker to itself, since the program may suspend it.
        """
        usable = [
            worker
            for worker in reversed(self._workers)
            if worker.abandoned_at is None and not any(job.compiles or other.compiles for other in worker.jobs)
        ]
        serving = [worker for worker in usable if worker.keys[-1] == key]
        idle = [worker for worker in usable if not worker.jobs and not worker.demoted]
        return next(iter(serving + [worker for worker in idle if key in worker.keys] + idle), None)

    def _fork(self, job: _Job) -> _Worker:
        near, far = pair()
        if not (pid := os.fork()):
            self._become_worker(far, [near, job.line, job.leash])
        far.close()
        worker = _Worker(psutil.Process(pid), near)
        self._workers.append(worker)
        self._selector.register(near, selectors.EVENT_READ, partial(self._bury, worker))
        return worker

    def _become_worker(self, control: socket.socket, others: list[socket.socket]) -> NoReturn:
        """A copy of another's socket would hide that its owner has gone."""
        try:
            for worker in self._workers:
                others += [worker.control, *(end for job in worker.jobs for end in (job.line, job.leash))]
            for other in [self._program, self._reports, *others]:
                other.close()
            work(control, self._compiler)
        finally:
            os._exit(0)

    def _end_job(self, worker: _Worker, job: _Job) -> None:
        with suppress(ConnectionError):
            if job.leash.recv(1) == ABANDONED:
                worker.abandoned_at = worker.abandoned_at or time.monotonic()
        worker.jobs.remove(job)
        self._close(job)
        worker.idle_since = time.monotonic()
        if worker.abandoned_at and not worker.jobs:
            self._kill(worker)

    def _poll(self, elapsed: float) -> None:
        for worker in list(self._workers):
            with suppress(psutil.Error):  # It has just died, and its socket will say so.
                self._measure(worker, elapsed)
                self._stop_abandoned(worker)
        self._trim_idle()
        for worker in sorted(self._workers, key=lambda worker: (bool(worker.jobs), -worker.nbytes)):
            total = sum(other.nbytes for other in self._workers)
            if worker.nbytes > limits.WORKER_BYTES:
                self._kill(worker, "memory")
            elif total > limits.WORKERS_BYTES:
                self._kill(worker, "crowded")
        with suppress(OSError):  # A program that has no budget never reads these.
            self._reports.send(WORKER_BYTES.pack(sum(worker.nbytes for worker in self._workers)))

    def _stop_abandoned(self, worker: _Worker) -> None:
        """Each job has a thread, so one too many is still at abandoned work."""
        if worker.abandoned_at and time.monotonic() > worker.abandoned_at + limits.RUNAWAY_SECONDS:
            if worker.process.num_threads() > 1 + len(worker.jobs):
                self._kill(worker)
            worker.abandoned_at = None

    def _trim_idle(self) -> None:
        idle = sorted((worker for worker in self._workers if not worker.jobs), key=lambda worker: worker.idle_since)
        while len(idle) > limits.IDLE_WORKERS:
            self._kill(idle.pop(0))
        if idle and time.monotonic() < idle[-1].idle_since + limits.IDLE_SECONDS:
            idle.pop()
        idle.sort(key=lambda worker: worker.nbytes <= limits.IDLE_WORKERS_BYTES)  # One too large goes first.
        while sum(worker.nbytes for worker in idle) > limits.IDLE_WORKERS_BYTES:
            self._kill(idle.pop(0))

    def _measure(self, worker: _Worker, elapsed: float) -> None:
        """Demotes a worker whose masks or checks keep a core busy. The one compile is left its share."""
        worker.nbytes = footprint(worker.process.pid)
        before, worker.cpu_seconds = worker.cpu_seconds, sum(worker.process.cpu_times()[:2])
        used = worker.cpu_seconds - before if worker.jobs and not worker.jobs[0].compiles else 0
        worker.cpu_debt = max(worker.cpu_debt + used - elapsed * limits.WORKER_CPU_SHARE, 0)
        if worker.cpu_debt > limits.SLOW_SECONDS and not worker.demoted:
            worker.demoted = True
            _demote(worker.process)

    def _kill(self, worker: _Worker, cause: Literal["memory", "crowded"] | None = None) -> None:
        os.kill(worker.process.pid, signal.SIGKILL)
        self._bury(worker, cause)

    def _bury(self, worker: _Worker, cause: Literal["memory", "crowded"] | None = None) -> None:
        status = os.waitstatus_to_exitcode(os.waitpid(worker.process.pid, 0)[1])
        # A worker exits of its own accord only if it can't start a thread, which is no fault of its job's.
        by_another = -status in (0, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
        shared = len(worker.jobs) > 1 or worker.abandoned_at is not None
        death = Death(cause or ("killed" if by_another else "crash"), shared)
        for job in worker.jobs:
            with suppress(ConnectionError):
                send(job.leash, death)
            self._close(job)
        self._selector.unregister(worker.control)
        worker.control.close()
        self._workers.remove(worker)

    def _close(self, job: _Job) -> None:
        self._selector.unregister(job.leash)
        job.leash.close()
        job.line.close()


def _demote(process: psutil.Process) -> None:
    """Linux has a priority for each thread, and macOS one for the process."""
    niceness = process.nice() + limits.SLOW_WORKER_NICENESS
    for id_ in [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, id_, niceness)
