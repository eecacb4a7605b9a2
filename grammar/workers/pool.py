"""Starts the supervisor, and has it assign connections to workers. Keep calls that block off the model's thread."""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from array import array
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO

from maskloop import limits
from maskloop.errors import NoGrammarEngineError, UnavailableError
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.workers import messages
from maskloop.grammar.workers.messages import receive, send, socket_pair
from maskloop.log import logger
from maskloop.process.threads import Owner

# The supervisor runs no file of the program's, so a script needs no `__main__` guard, and a notebook works.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from maskloop.grammar.workers.boot import main; main(*map(int, sys.argv[1:4]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _SlowStartError(UnavailableError):
    """The supervisor did not start in time. The machine may have been busy, so the next request tries again."""


class WorkerConnection:
    """A socket to a worker, for requests, and one to the supervisor, which says why the worker died if it does. Making
    one never blocks, and requests may be written at once, though they are read only after `Pool.assign`."""

    def __init__(self, memory: FileIO | None = None) -> None:
        """With a file to share as `memory`, the connection is for batches. It closes that file."""
        with ExitStack() as on_failure:
            self.to_worker, for_worker = map(on_failure.enter_context, socket_pair())
            self.to_supervisor, for_supervisor = map(on_failure.enter_context, socket_pair())
            on_failure.pop_all()
        self.far_ends: list[socket.socket | FileIO] = [for_supervisor, for_worker, *([memory] if memory else [])]
        self.worker_pid = 0
        """It is 0 until the connection has been assigned."""

    def hang_up(self, *, abandoned: bool) -> None:
        """The work on an `abandoned` request is stopped. Closing alone would go unheard if the program has forked."""
        if abandoned:
            with suppress(OSError):
                self.to_supervisor.send(messages.ABANDONED, messages.NO_SIGNAL)
        for end in (self.to_worker, self.to_supervisor):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self, *, abandoned: bool) -> None:
        self.hang_up(abandoned=abandoned)
        self.to_worker.close()
        self.to_supervisor.close()


class Pool:
    """Any number of threads may share it. The supervisor starts at once, to load beside the model."""

    def __init__(self) -> None:
        self._owner = Owner()
        self._lock = threading.Lock()
        self._vocabularies: Sequence[Vocabulary]
        self._unavailable: str | None = None
        self._has_worked = False
        self._closed = False
        self._supervisor: _SupervisorProcess | None = None
        with suppress(OSError):  # `start` tries again, and reports it.
            self._supervisor = _SupervisorProcess()

    def start(self, *vocabularies: Vocabulary) -> None:
        """Wait for the supervisor. If xgrammar can't be loaded, every later request raises `UnavailableError`. The
        pool itself serves the first vocabulary, and a `PoolView` serves any of them."""
        self._vocabularies = vocabularies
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

    def assign(self, connection: WorkerConnection, key: bytes, *, compiles: bool = False, vocabulary: int = 0) -> bool:
        """Gives the connection a worker, which those with one `key` share. Returns False if the supervisor had gone.
        The connection is then dead, but a new one gets a new supervisor."""
        self._disown_if_forked()
        try:
            with self._lock:
                with suppress(EOFError, ConnectionError, TimeoutError):
                    connection.worker_pid = self._ready().assign(connection, key, compiles, vocabulary)
                    return True
                if not self._closed:
                    logger().warning("the grammar workers' supervisor has gone, so another will start")
                self._retire()
                return False
        finally:
            # macOS can lose a socket whose sender closes it in flight, so the far ends stay open until here.
            for end in connection.far_ends:
                end.close()

    def _disown_if_forked(self) -> None:
        """A forked child leaves its parent's workers alone, and starts its own if it needs any."""
        if not self._owner.is_here:
            self._lock, self._supervisor, self._owner = threading.Lock(), None, Owner()

    def _ready(self) -> "_SupervisorProcess":
        if self._unavailable:
            raise NoGrammarEngineError(self._unavailable)
        if self._closed:
            raise UnavailableError("the runtime is closed")
        try:
            self._supervisor = self._supervisor or _SupervisorProcess()
        except OSError as error:
            raise UnavailableError(f"constraints need a worker process, which can't be started: {error}") from error
        try:
            if self._closed:
                self._supervisor.hang_up()
            self._supervisor.greet(self._vocabularies)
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

    def _retire(self) -> None:
        if self._supervisor:
            self._supervisor.end()
            self._supervisor = None


@dataclass(frozen=True)
class PoolView:
    """A pool's workers, for the grammars of one of its vocabularies."""

    pool: Pool
    vocabulary: int

    def assign(self, connection: WorkerConnection, key: bytes, *, compiles: bool = False) -> bool:
        return self.pool.assign(connection, key, compiles=compiles, vocabulary=self.vocabulary)


Workers = Pool | PoolView


class _SupervisorProcess:
    """It leads a process group of its own, so Ctrl-C and a notebook's interrupt reach only the program."""

    def __init__(self) -> None:
        self._greeted = False
        self._worker_bytes = 0
        with ExitStack() as on_failure:
            self._control, far = socket_pair()
            on_failure.enter_context(self._control)
            self._reports, far_reports = socket.socketpair(type=socket.SOCK_DGRAM)
            on_failure.enter_context(self._reports).setblocking(False)
            with far, far_reports:
                passed = [far.fileno(), far_reports.fileno()]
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

    def greet(self, vocabularies: Sequence[Vocabulary]) -> None:
        """Sends the vocabularies, once, and waits until the supervisor is ready. Raises `UnavailableError`."""
        if self._greeted:
            return
        with suppress(OSError):  # If it has failed already, it may have said why.
            send(self._control, vocabularies)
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
                (self._worker_bytes,) = messages.WORKER_BYTES.unpack(self._reports.recv(messages.WORKER_BYTES.size))
        return self._worker_bytes

    def assign(self, connection: WorkerConnection, key: bytes, compiles: bool, vocabulary: int) -> int:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [end.fileno() for end in connection.far_ends]))
        # `socket.send_fds` would drop the flag `NO_SIGNAL`, so this calls `sendmsg`.
        self._control.sendmsg([messages.CONNECT.pack(key, compiles, vocabulary)], [rights], messages.NO_SIGNAL)
        if len(answer := self._control.recv(messages.ASSIGNED.size)) < messages.ASSIGNED.size:
            raise EOFError
        return int(messages.ASSIGNED.unpack(answer)[0])

    def hang_up(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        """Once greeted, the supervisor reaps its workers and leaves. The signal is for one that can't."""
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self._greeted else 0)
        if self._process.returncode != 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._control.close()
        self._reports.close()
