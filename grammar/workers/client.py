"""Blocking calls to a worker, to be made off the event loop and the model's thread. A constraint is judged by its
worker's CPU time, so it is never blamed for a machine that is busy or asleep. A far longer limit on the clock ends the
wait for a worker that gets no CPU at all."""

import hashlib
import io
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import psutil

from maskloop import limits
from maskloop.errors import MaskloopError, OverloadedError, UnavailableError
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.workers.messages import RESTING_THREADS, BeforeDraft, Cause, Death, WorkerRequest, receive, send
from maskloop.grammar.workers.pool import WorkerConnection, Workers
from maskloop.process.threads import Owner


class RunawayError(Exception):
    """The request cost too much, or killed its worker. The message completes a sentence: "compiling ..."."""


class OverrunError(Exception):
    """The worker has spent all of the request's CPU time."""


class Deadline:
    """Counting begins when a reply is first found to be late, so the many quick ones cost no reading of CPU time."""

    def __init__(self, worker: int, seconds: float) -> None:
        self.worker = worker
        self.seconds = seconds
        self.clock_seconds = max(seconds * limits.CLOCK_FACTOR, limits.LEAST_CLOCK_SECONDS)
        self._cpu = 0.0
        self.suspended = False
        """The program has stopped the worker, so the clock doesn't count."""
        self._cpu_before: float | None = None
        self._waited = 0.0
        self._checked = time.monotonic()

    @property
    def spent(self) -> float:
        """The request's CPU time, in seconds. For a worker that gets little CPU, a part of the wait counts."""
        return max(self._cpu, self._waited / limits.CLOCK_FACTOR)

    def is_shared(self, own_threads: int) -> bool:
        """Whether other requests have threads in the worker, and so may have spent the time."""
        with suppress(psutil.Error):
            return psutil.Process(self.worker).num_threads() > RESTING_THREADS + own_threads
        return False

    def check(self) -> None:
        """Raises `OverrunError` or `UnavailableError`."""
        before, self._checked = self._checked, time.monotonic()
        if not self.suspended:  # A long gap between checks means that the program was not running either.
            self._waited += min(self._checked - before, limits.LONGEST_GAP_SECONDS)
        with suppress(psutil.Error):  # It has just died, and its socket will say so.
            cpu = sum(psutil.Process(self.worker).cpu_times()[:2])
            self._cpu_before = cpu if self._cpu_before is None else self._cpu_before
            self._cpu = cpu - self._cpu_before
        if self._cpu > self.seconds:
            raise OverrunError
        if self._waited > self.clock_seconds:
            raise UnavailableError(
                f"a grammar worker got only {self._cpu:.1f} s of CPU time in {self.clock_seconds:g} s, "
                "so the machine is too busy; try later"
            )


class _TimedReader(io.RawIOBase):
    def __init__(self, worker: socket.socket, deadline: Deadline) -> None:
        self.deadline = deadline
        self._worker = worker
        worker.settimeout(min(limits.DEADLINE_POLL_SECONDS, deadline.seconds))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with suppress(TimeoutError):
                return self._worker.recv_into(buffer)
            self.deadline.check()


class WorkerClient:
    """Calls to one worker, from one thread at a time. Any thread may `close` it, which never waits for a call."""

    def __init__(self, pool: Workers, spec: GrammarSpec, *, compiles: bool = False) -> None:
        self.private_key: bytes | None = None
        """`isolate` sets this, and it takes the place of the grammar's key."""
        self._pool = pool
        self._spec = spec
        self._compiles = compiles
        self._owner = Owner()
        self._lock = threading.Lock()
        self._connection: WorkerConnection | None = None
        self._deadline: Deadline | None = None
        """It is set only while a call is in progress."""
        self._closed = False

    @property
    def spent(self) -> float:
        return deadline.spent if (deadline := self._deadline) else 0

    def call(self, request: WorkerRequest | Callable[[bool], WorkerRequest], seconds: float) -> Any:
        """The request may take `seconds` of CPU time. A function that makes it is told whether the connection is new.
        If the worker dies and this request may not be the cause, it runs once more, in a worker of its own. If all that
        came was a `BeforeDraft`, that is returned, and the worker's work is stopped. Raises `RunawayError` only for the
        request's own fault, and otherwise a `MaskloopError`."""
        try:
            reply = self._exchange(request, seconds)
            if isinstance(reply, Death) and reply.may_be_innocent:
                self.isolate()
                reply = self._exchange(request, seconds)
        except OSError as error:
            raise UnavailableError(f"a grammar worker can't be reached: {error}") from error
        raise_if_failed(reply, seconds)
        return reply

    def isolate(self) -> None:
        """Later calls go to a worker of their own."""
        self.private_key = secrets.token_bytes(16)
        self.disconnect()

    def disconnect(self) -> None:
        """Between calls, frees what the worker holds for this client. The next call connects again."""
        with self._lock:
            self._disconnect(abandoned=False)

    def suspend(self) -> None:
        """Stops a compile's worker where it is, until `resume` or the end of the call."""
        with self._lock:
            self._set_suspended(True)

    def resume(self) -> None:
        with self._lock:
            self._set_suspended(False)

    def close(self) -> None:
        """A call in progress raises `UnavailableError`, and its work is stopped."""
        if not self._owner.is_here:
            return
        with self._lock:
            self._closed = True
            if self._connection and self._deadline:
                # The calling thread closes the sockets itself, lest their numbers be reused under it.
                self._connection.hang_up(abandoned=True)
            else:
                self._disconnect(abandoned=False)

    def _set_suspended(self, suspended: bool) -> None:
        if self._deadline and self._deadline.suspended != suspended:
            self._deadline.suspended = suspended
            with suppress(ProcessLookupError):
                os.kill(self._deadline.worker, signal.SIGSTOP if suspended else signal.SIGCONT)

    def _exchange(self, request: WorkerRequest | Callable[[bool], WorkerRequest], seconds: float) -> Any:
        connection = self._connection
        message = request(connection is None) if callable(request) else request
        if connection is None and not self._closed:
            connection = self._connect()
        with self._lock:
            self._connection = connection
            if connection is None or self._closed:
                self._disconnect(abandoned=False)
                raise UnavailableError("the request was cancelled")
            deadline = self._deadline = Deadline(connection.worker_pid, seconds)
        answered = False
        try:
            reply = _ask(connection, message, deadline)
            answered = not isinstance(reply, Death | BeforeDraft)
            if isinstance(reply, BeforeDraft) and self._closed:
                raise UnavailableError("the request was cancelled")
            return reply
        except OverrunError:
            return Death(Cause.TIME, shared=not self._compiles and deadline.is_shared(own_threads=1))
        finally:
            with self._lock:
                self._set_suspended(False)
                self._deadline = None
                if self._closed or not answered:
                    self._disconnect(abandoned=not answered)

    def _connect(self) -> WorkerConnection:
        for _ in range(2):
            with ExitStack() as on_failure:
                on_failure.callback((connection := WorkerConnection()).close, abandoned=False)
                if self._pool.assign(connection, self.private_key or key_of(self._spec), compiles=self._compiles):
                    on_failure.pop_all()
                    return connection
        raise UnavailableError("the grammar workers keep ending as soon as they start")

    def _disconnect(self, *, abandoned: bool) -> None:
        if self._connection:
            self._connection.close(abandoned=abandoned)
            self._connection = None


def raise_if_failed(reply: object, seconds: float) -> None:
    """Raises the error that a reply stands for, if any. `seconds` was the request's deadline."""
    match reply:
        case Death(Cause.CRASH):
            raise RunawayError("crashed the grammar engine")
        case Death(Cause.MEMORY):
            raise RunawayError(f"took too much memory (a worker may have {limits.WORKER_BYTES >> 20:,} MiB)")
        case Death(Cause.TIME):
            raise RunawayError(f"took over {seconds:g} s")
        case Death(Cause.CROWDED):
            raise OverloadedError(
                f"the grammar workers hold their limit of {limits.WORKERS_BYTES >> 20:,} MiB; try later"
            )
        case Death():
            raise UnavailableError("something outside the runtime keeps killing its grammar workers")
        case MaskloopError():
            raise reply


def key_of(spec: GrammarSpec) -> bytes:
    """The supervisor knows a grammar by this."""
    settings = f"{spec.kind} {spec.extra_keys} {spec.whitespace} {spec.typed} {spec.scope} "
    return hashlib.blake2b((settings + spec.text).encode(), digest_size=16).digest()


def _ask(connection: WorkerConnection, request: WorkerRequest, deadline: Deadline) -> Any:
    """The worker's reply, or its `Death`."""
    connection.to_worker.settimeout(deadline.clock_seconds)
    with suppress(EOFError, ConnectionError):
        send(connection.to_worker, request)
        source: BinaryIO = io.BufferedReader(reader := _TimedReader(connection.to_worker, deadline))
        if not isinstance(reply := receive(source), BeforeDraft):
            return reply
        reader.deadline = Deadline(connection.worker_pid, limits.DRAFT_DEADLINE_SECONDS)
        with suppress(EOFError, OverrunError):
            if not isinstance(whole := receive(source), MaskloopError):
                return whole
        return reply
    connection.to_supervisor.settimeout(limits.WORKER_START_SECONDS)
    with suppress(EOFError), connection.to_supervisor.makefile("rb") as source:
        return receive(source)
    return Death(Cause.KILLED)  # The supervisor has gone too.
