"""The program's side of the workers. Calls block, so make them off the event loop and the model's thread."""

import hashlib
import io
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, NamedTuple

from maskloop import limits
from maskloop.errors import MaskloopError, NoGrammarEngineError, OverloadedError, UnavailableError
from maskloop.grammar.protocol import GrammarSpec, Vocabulary
from maskloop.grammar.workers.deadline import Deadline, OverrunError, Replies
from maskloop.grammar.workers.messages import (
    ABANDONED,
    NEW_JOB,
    NO_SIGNAL,
    TAKEN,
    WORKER_BYTES,
    Death,
    Interim,
    Request,
    receive,
    send,
)
from maskloop.grammar.workers.sockets import pair
from maskloop.log import logger
from maskloop.process.owner import Owner

# It names no file of the program's, so a script needs no `__main__` guard, and a notebook works.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from maskloop.grammar.workers.boot import main; main(*map(int, sys.argv[1:4]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class RunawayError(Exception):
    """The job cost too much, or killed its worker. The message completes a sentence: "compiling ..."."""


class _SlowStartError(UnavailableError):
    """The supervisor did not start in time. The machine may have been busy, so the next job tries again."""


class Ends(NamedTuple):
    line: socket.socket
    leash: socket.socket
    worker: int
    """Its process id."""


class Pool:
    """Any number of threads may share it. The supervisor starts at once, to load beside the model."""

    def __init__(self) -> None:
        self._owner = Owner()
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary
        self._unavailable: str | None = None
        self._has_worked = False
        self._closed = False
        self._supervisor: _Supervisor | None = None
        with suppress(OSError):  # `start` tries again, and reports it.
            self._supervisor = _Supervisor()

    def start(self, vocabulary: Vocabulary) -> None:
        """Wait for the supervisor. If xgrammar can't be loaded, every job raises `UnavailableError`."""
        self._vocabulary = vocabulary
        with self._lock, suppress(UnavailableError):
            self._ready()

    def close(self) -> None:
        """Ends the supervisor and every worker, and so every call in progress."""
        self._disown_if_forked()
        self._closed = True
        if supervisor := self._supervisor:
            supervisor.hang_up()
        with self._lock:
            self._retire()

    def worker_bytes(self) -> int:
        """The memory that the workers have added to the supervisor's, as it last reported. Never blocks."""
        return supervisor.worker_bytes() if (supervisor := self._supervisor) else 0

    def connect(self, key: bytes, *, compiles: bool) -> Ends:
        self._disown_if_forked()
        with self._lock:
            for _ in range(2):
                with suppress(EOFError, ConnectionError, TimeoutError):
                    return self._ready().connect(key, compiles=compiles)
                if not self._closed:
                    logger().warning("the grammar workers' supervisor has gone, so another will start")
                self._retire()
        raise UnavailableError("the grammar workers keep ending as soon as they start")

    def _disown_if_forked(self) -> None:
        """A forked child leaves its parent's workers alone, and starts its own if it needs any."""
        if not self._owner.is_here:
            self._lock, self._supervisor, self._owner = threading.Lock(), None, Owner()

    def _ready(self) -> "_Supervisor":
        if self._unavailable:
            raise NoGrammarEngineError(self._unavailable)
        if self._closed:
            raise UnavailableError("the runtime is closed")
        self._supervisor = self._supervisor or self._launch()
        try:
            if self._closed:
                self._supervisor.hang_up()
            self._supervisor.greet(self._vocabulary)
        except UnavailableError as error:
            self._retire()
            if self._has_worked or isinstance(error, _SlowStartError):
                raise UnavailableError("the grammar workers could not be started; try later") from error
            if not self._closed:
                self._unavailable = str(error)
                logger().warning("only plain requests will work", reason=self._unavailable)
                raise NoGrammarEngineError(self._unavailable) from None
            raise
        self._has_worked = True
        return self._supervisor

    def _launch(self) -> "_Supervisor":
        try:
            return _Supervisor()
        except OSError as error:
            raise UnavailableError(f"constraints need a worker process, which can't be started: {error}") from error

    def _retire(self) -> None:
        if self._supervisor:
            self._supervisor.end()
            self._supervisor = None


class _Supervisor:
    """It leads a process group of its own, so Ctrl-C and a notebook's interrupt reach only the program."""

    def __init__(self) -> None:
        self._greeted = False
        self._worker_bytes = 0
        with ExitStack() as on_failure:
            self._control, far = pair()
            on_failure.enter_context(self._control)
            self._reports, far_reports = socket.socketpair(type=socket.SOCK_DGRAM)
            on_failure.enter_context(self._reports).setblocking(False)
            with far, far_reports:
                passed = [far.fileno(), far_reports.fileno()]
                far.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, *map(str, [*passed, os.getpid(), *sys.path])],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=passed,
                    env=os.environ | _ONE_THREAD,
                    process_group=0,
                )
            on_failure.pop_all()
        self._control.settimeout(limits.WORKER_START_SECONDS)

    def greet(self, vocabulary: Vocabulary) -> None:
        """Raises `UnavailableError`."""
        if self._greeted:
            return
        with suppress(OSError):  # If it has failed already, it may have said why.
            send(self._control, vocabulary)
        try:
            with self._control.makefile("rb") as source:
                refusal = receive(source)
        except TimeoutError:
            raise _SlowStartError from None
        except EOFError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(limits.RUNAWAY_SECONDS)
            if self._process.returncode in (-signal.SIGALRM, -signal.SIGKILL):
                raise _SlowStartError from None
            refusal = UnavailableError(
                "constraints need xgrammar, but the process that loads it crashed; "
                f"try `{sys.executable} -c 'import xgrammar'`"
            )
        if refusal:
            raise refusal
        self._greeted = True

    def worker_bytes(self) -> int:
        with suppress(OSError, struct.error):
            while True:
                (self._worker_bytes,) = WORKER_BYTES.unpack(self._reports.recv(WORKER_BYTES.size))
        return self._worker_bytes

    def connect(self, key: bytes, *, compiles: bool) -> Ends:
        with ExitStack() as far_ends, ExitStack() as on_failure:
            near, far = [], []
            for _ in range(2):
                ours, theirs = pair()
                near.append(on_failure.enter_context(ours))
                far.append(far_ends.enter_context(theirs).fileno())
                theirs.setblocking(True)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", far))
            self._control.sendmsg([NEW_JOB.pack(key, compiles)], [rights], NO_SIGNAL)  # `send_fds` drops its flags.
            # macOS can lose a socket whose sender closes it in flight, so the far ends stay open until here.
            if len(taken := self._control.recv(TAKEN.size)) < TAKEN.size:
                raise EOFError
            on_failure.pop_all()
        return Ends(near[0], near[1], *TAKEN.unpack(taken))

    def hang_up(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        """Once greeted, it reaps its workers and leaves. The signal is for a supervisor that can't."""
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self._greeted else 0)
        if self._process.returncode != 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._control.close()
        self._reports.close()


class Job:
    """Calls to one worker, from one thread at a time. Any thread may `close` it, which never waits for a call."""

    def __init__(self, pool: Pool, spec: GrammarSpec, *, compiles: bool = False) -> None:
        self._pool = pool
        self._spec = spec
        self._compiles = compiles
        self._owner = Owner()
        self._lock = threading.Lock()
        self._ends: Ends | None = None
        self._deadline: Deadline | None = None
        """Of the call in progress."""
        self._closed = False

    @property
    def spent(self) -> float:
        """See `Deadline.spent`, for the call in progress."""
        return deadline.spent if (deadline := self._deadline) else 0

    def call(self, request: Callable[[bool], Request], seconds: float) -> Any:
        """`request` is told whether the line is new, and may take `seconds` of CPU time.

        Raises `RunawayError` only for the job's own fault, and otherwise a `MaskloopError`.

        If the worker dies and this job may not be the cause, it runs once more, in a worker of its own.
        If all that came was an `Interim`, that is returned, and the worker's work is stopped.
        """
        try:
            reply = self._exchange(request, seconds, alone=False)
            if isinstance(reply, Death) and (reply.shared or reply.cause in ("crowded", "killed")):
                reply = self._exchange(request, seconds, alone=True)
        except OSError as error:
            raise UnavailableError(f"a grammar worker can't be reached: {error}") from error
        match reply:
            case Death("crash"):
                raise RunawayError("crashed the grammar engine")
            case Death("memory"):
                raise RunawayError(f"took too much memory (a worker may have {limits.WORKER_BYTES >> 20:,} MiB)")
            case Death("time"):
                raise RunawayError(f"took over {seconds:g} s")
            case Death("crowded"):
                raise OverloadedError(
                    f"the grammar workers hold their limit of {limits.WORKERS_BYTES >> 20:,} MiB; try later"
                )
            case Death():
                raise UnavailableError("something outside the runtime keeps killing its grammar workers")
            case MaskloopError():
                raise reply
        return reply

    def suspend(self) -> None:
        """Stops a compile's worker where it is, until `resume` or the end of the call."""
        with self._lock:
            self._set_suspended(True)

    def resume(self) -> None:
        with self._lock:
            self._set_suspended(False)

    def _set_suspended(self, suspended: bool) -> None:
        if self._deadline and self._deadline.suspended != suspended:
            self._deadline.suspended = suspended
            with suppress(ProcessLookupError):
                os.kill(self._deadline.worker, signal.SIGSTOP if suspended else signal.SIGCONT)

    def close(self) -> None:
        """A call in progress raises `UnavailableError`, and its work is stopped."""
        if not self._owner.is_here:
            return
        with self._lock:
            self._closed = True
            if self._ends and self._deadline:
                # The calling thread closes the sockets itself, lest their numbers be reused under it.
                _hang_up(self._ends, abandoned=True)
            else:
                self._disconnect(abandoned=False)

    def _exchange(self, request: Callable[[bool], Request], seconds: float, *, alone: bool) -> Any:
        ends = self._ends
        message = request(ends is None)
        if ends is None and not self._closed:
            ends = self._pool.connect(secrets.token_bytes(16) if alone else _key(self._spec), compiles=self._compiles)
        with self._lock:
            self._ends = ends
            if ends is None or self._closed:
                self._disconnect(abandoned=False)
                raise UnavailableError("the job was closed")
            deadline = self._deadline = Deadline(ends.worker, seconds)
        answered = False
        try:
            reply = _ask(ends, message, deadline)
            answered = not isinstance(reply, Death | Interim)
            if isinstance(reply, Interim) and self._closed:
                raise UnavailableError("the job was closed")
            return reply
        except OverrunError:
            return Death("time", shared=not self._compiles and deadline.is_shared)
        finally:
            with self._lock:
                self._set_suspended(False)
                self._deadline = None
                if self._closed or not answered:
                    self._disconnect(abandoned=not answered)

    def _disconnect(self, *, abandoned: bool) -> None:
        if self._ends:
            _hang_up(self._ends, abandoned=abandoned)
            self._ends.line.close()
            self._ends.leash.close()
            self._ends = None


def _hang_up(ends: Ends, *, abandoned: bool) -> None:
    """Closing alone would go unheard if the program has forked."""
    if abandoned:
        with suppress(OSError):
            ends.leash.send(ABANDONED, NO_SIGNAL)
    for end in (ends.line, ends.leash):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _ask(ends: Ends, request: Request, deadline: Deadline) -> Any:
    """The worker's reply, or its `Death`."""
    line, leash, worker = ends
    line.settimeout(deadline.clock_seconds)
    with suppress(EOFError, ConnectionError):
        send(line, request)
        source: BinaryIO = io.BufferedReader(replies := Replies(line, deadline))
        if not isinstance(reply := receive(source), Interim):
            return reply
        replies.deadline = Deadline(worker, limits.DRAFT_DEADLINE_SECONDS)
        with suppress(EOFError, OverrunError):
            if not isinstance(rest := receive(source), MaskloopError):
                return rest
        return reply
    leash.settimeout(limits.WORKER_START_SECONDS)
    with suppress(EOFError), leash.makefile("rb") as source:
        return receive(source)
    return Death("killed")  # With its supervisor.


def _key(spec: GrammarSpec) -> bytes:
    settings = f"{spec.kind} {spec.extra_keys} {spec.whitespace} {spec.typed} {spec.scope} "
    return hashlib.blake2b((settings + spec.text).encode(), digest_size=16).digest()
