"""The program's side of the workers. Calls block, so make them off the event loop and the model's thread."""

import hashlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from maskloop import limits
from maskloop.errors import MaskloopError, NoGrammarEngineError, UnavailableError
from maskloop.grammar.workers.messages import (
    ABANDONED,
    NEW_JOB,
    NO_SIGNAL,
    TAKEN,
    Death,
    Interim,
    Request,
    receive,
    send,
)
from maskloop.grammar.workers.sockets import pair
from maskloop.log import logger
from maskloop.owner import Owner
from maskloop.protocols import GrammarSpec, Vocabulary

# It names no file of the program's, so a script needs no `__main__` guard, and a notebook works.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from maskloop.grammar.workers.boot import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class RunawayError(Exception):
    """The job cost too much, or killed its worker. The message completes a sentence: "compiling ..."."""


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

    def connect(self, key: bytes, *, compiles: bool) -> tuple[socket.socket, socket.socket]:
        """A new job's line and leash."""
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
            if self._has_worked:
                raise UnavailableError("the grammar workers could not be started again; try later") from error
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
        with ExitStack() as on_failure:
            self._control, far = pair()
            on_failure.enter_context(self._control)
            with far:
                far.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, str(far.fileno()), str(os.getpid()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[far.fileno()],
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
        except (EOFError, TimeoutError):
            refusal = UnavailableError(
                "constraints need xgrammar, but the process that loads it crashed or hung; "
                f"try `{sys.executable} -c 'import xgrammar'`"
            )
        if refusal:
            raise refusal
        self._greeted = True

    def connect(self, key: bytes, *, compiles: bool) -> tuple[socket.socket, socket.socket]:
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
            if self._control.recv(1) != TAKEN:
                raise EOFError
            on_failure.pop_all()
        return near[0], near[1]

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


class Job:
    """Calls to one worker, from one thread at a time. Any thread may `close` it, which never waits for a call."""

    def __init__(self, pool: Pool, spec: GrammarSpec, *, compiles: bool = False) -> None:
        self._pool = pool
        self._spec = spec
        self._compiles = compiles
        self._owner = Owner()
        self._lock = threading.Lock()
        self._ends: tuple[socket.socket, socket.socket] | None = None
        self._calling = False
        self._closed = False

    def call(self, request: Callable[[bool], Request], seconds: float | None) -> Any:
        """`request` is told whether the line is new. Raises `RunawayError`, or the worker's `MaskloopError`.

        If the worker dies and this job may not be the cause, it runs once more, in a worker of its own.
        If all that came was an `Interim`, that is returned, and the worker's work is stopped.
        """
        try:
            reply = self._exchange(request, seconds, alone=False)
            if isinstance(reply, Death) and (reply.shared or reply.cause == "killed"):
                reply = self._exchange(request, seconds, alone=True)
        except TimeoutError:
            raise RunawayError(f"took over {seconds:g} s") from None
        except OSError as error:
            raise UnavailableError(f"a grammar worker can't be reached: {error}") from error
        match reply:
            case Death("crash"):
                raise RunawayError("crashed the grammar engine")
            case Death("memory"):
                raise RunawayError(f"took too much memory (a worker may have {limits.WORKER_BYTES >> 20:,} MiB)")
            case Death():
                raise UnavailableError("something outside the runtime keeps killing its grammar workers")
            case MaskloopError():
                raise reply
        return reply

    def close(self) -> None:
        """A call in progress raises `UnavailableError`, and its work is stopped."""
        if not self._owner.is_here:
            return
        with self._lock:
            self._closed = True
            if self._ends and self._calling:
                # The calling thread closes the sockets itself, lest their numbers be reused under it.
                _hang_up(*self._ends, abandoned=True)
            else:
                self._disconnect(abandoned=False)

    def _exchange(self, request: Callable[[bool], Request], seconds: float | None, *, alone: bool) -> Any:
        ends = self._ends
        message = request(ends is None)
        if ends is None and not self._closed:
            ends = self._pool.connect(secrets.token_bytes(16) if alone else _key(self._spec), compiles=self._compiles)
        with self._lock:
            self._ends = ends
            if ends is None or self._closed:
                self._disconnect(abandoned=False)
                raise UnavailableError("the job was closed")
            self._calling = True
        answered = False
        try:
            reply = _ask(*ends, message, seconds)
            answered = not isinstance(reply, Death | Interim)
            if isinstance(reply, Interim) and self._closed:
                raise UnavailableError("the job was closed")
            return reply
        finally:
            with self._lock:
                self._calling = False
                if self._closed or not answered:
                    self._disconnect(abandoned=not answered)

    def _disconnect(self, *, abandoned: bool) -> None:
        if self._ends:
            _hang_up(*self._ends, abandoned=abandoned)
            for end in self._ends:
                end.close()
            self._ends = None


def _hang_up(line: socket.socket, leash: socket.socket, *, abandoned: bool) -> None:
    """Closing alone would go unheard if the program has forked."""
    if abandoned:
        with suppress(OSError):
            leash.send(ABANDONED, NO_SIGNAL)
    for end in (line, leash):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _ask(line: socket.socket, leash: socket.socket, request: Request, seconds: float | None) -> Any:
    """The worker's reply, or its `Death`."""
    line.settimeout(seconds)
    with suppress(EOFError, ConnectionError), line.makefile("rb") as source:
        send(line, request)
        if not isinstance(reply := receive(source), Interim):
            return reply
        line.settimeout(limits.DRAFT_DEADLINE_SECONDS)
        with suppress(EOFError, TimeoutError):
            if not isinstance(rest := receive(source), MaskloopError):
                return rest
        return reply
    leash.settimeout(limits.WORKER_START_SECONDS)
    with suppress(EOFError), leash.makefile("rb") as source:
        return receive(source)
    return Death("killed")  # With its supervisor.


def _key(spec: GrammarSpec) -> bytes:
    settings = f"{spec.kind} {spec.extra_keys} {spec.whitespace} {spec.typed} "
    return hashlib.blake2b((settings + spec.text).encode(), digest_size=16).digest()
