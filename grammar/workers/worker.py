"""A worker process. It has a thread for each connection, and rows with one grammar share the masks that any warms."""

import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from cachetools import LRUCache

from maskloop import limits
from maskloop.errors import ConstraintError, MaskloopError, OverloadedError
from maskloop.grammar.compile import lowering
from maskloop.grammar.compile.compiler import Compiler, LoadedGrammar
from maskloop.grammar.compile.rules import Lowered
from maskloop.grammar.protocol import GrammarSpec, MaskReply
from maskloop.grammar.workers import messages
from maskloop.grammar.workers.messages import BeforeDraft, BuiltGrammar, Socket, receive, send
from maskloop.grammar.workers.requests import Packed, Replica


def work(supervisor: socket.socket, compilers: Sequence[Compiler]) -> None:
    """Serves the connections that the supervisor sends, until it has gone. One for batches brings shared memory."""
    threading.stack_size(limits.WORKER_STACK_BYTES)
    sys.setswitchinterval(limits.WORKER_SWITCH_SECONDS)
    by_vocabulary, watchdog = list(map(_Grammars, compilers)), _Watchdog()
    while True:
        message, fds, *_ = socket.recv_fds(supervisor, messages.SERVE.size, 2)
        if not fds:
            return
        grammars = by_vocabulary[messages.SERVE.unpack(message)[0]]
        if len(fds) == 1:
            _start(partial(_serve_calls, Socket(fileno=fds[0]), grammars))
        else:
            _start(_BatchServer(Socket(fileno=fds[0]), fds[1], grammars, watchdog).serve)


def _start(serve: Callable[[], None]) -> None:
    """If one of these threads fails, requests would wait for ever. So the worker ends, and they run again elsewhere."""

    def run() -> None:
        try:
            with suppress(EOFError, ConnectionError):
                serve()
        except Exception:
            os._exit(0)

    threading.Thread(target=run, daemon=True).start()


def _outcome(call: Callable[..., object], *arguments: object) -> object:
    """The call's result, or its failure as an error that the program can raise."""
    try:
        return call(*arguments)
    except MaskloopError as error:
        return error
    except MemoryError:
        return OverloadedError("a grammar worker ran out of memory; try later")
    except Exception as error:
        return ConstraintError(f"the constraint can't be used: {type(error).__name__}: {error!s:.500}")


class _Grammars:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._recent = LRUCache[GrammarSpec, LoadedGrammar](limits.WORKER_GRAMMARS)
        self._lock = threading.Lock()

    def build(self, spec: GrammarSpec) -> tuple[BuiltGrammar, Lowered]:
        """The grammar is loaded too, so that one that xgrammar refuses fails here, and not at its first mask."""
        lowered = self._compiler.build(spec)
        self.load(built := BuiltGrammar(spec, lowered.grammar, lowered.repairable))
        return built, lowered

    def load(self, built: BuiltGrammar) -> LoadedGrammar:
        with self._lock:
            if built.spec not in self._recent:
                self._recent[built.spec] = self._compiler.load(built.spec, built.grammar, repairable=built.repairable)
            return self._recent[built.spec]

    def replica(self, built: BuiltGrammar) -> Replica:
        """Its first request loads the grammar, and so bears the time and any error."""
        return Replica(lambda stop_ids, source: self.load(built).matcher(stop_ids, source))


def _serve_calls(program: socket.socket, grammars: _Grammars) -> None:
    replica: Replica

    def answer(request: messages.WorkerRequest) -> object:
        nonlocal replica
        match request:
            case messages.Verify(spec):
                lowering.vet(spec)
                return None
            case messages.Build(spec):
                return grammars.build(spec)[0]
            case messages.Explain(spec):
                return grammars.build(spec)[1]
            case messages.Admits(built, text):
                return grammars.load(built).admits(text)
            case messages.Check(built, text, source):
                return grammars.load(built).check(text, source)
            case messages.Spans(built, text, source):
                return grammars.load(built).spans(text, source)
            case messages.CheckPrefill(built, prefill, source):
                grammars.load(built).check_prefill(prefill, source)
                return None
            case messages.Shortest(built, room, source, prefill):
                return grammars.load(built).shortest(room, source, prefill)
            case messages.Advance(built, update):
                if built:
                    replica = grammars.replica(built)
                return replica.serve(update, lambda reply: send(program, BeforeDraft(reply)))

    with program, program.makefile("rb") as source:
        while True:
            send(program, _outcome(answer, receive(source)))


class _BatchServer:
    """Serves a `BatchConnection`. One thread reads a batch, serves its requests in turn, and sends one reply. If a
    request proves slow, that thread is left to it, and a new one takes over the connection."""

    def __init__(self, program: socket.socket, memory: int, grammars: _Grammars, watchdog: "_Watchdog") -> None:
        self._program, self._source = program, program.makefile("rb")
        self._memory = mmap.mmap(memory, 0)
        os.close(memory)
        self._grammars = grammars
        self._watchdog = watchdog
        self._replicas: dict[int, Replica] = {}
        self._queue: list[tuple[int, Replica, Packed]] = []
        self._lock = threading.Lock()
        """Guards the fields below, the shared memory, and writing to the socket."""
        self._running: Packed | None = None
        self._last_checked: Packed | None = None
        """The request that the connection's own thread is serving, and the one that it was at the last check."""
        self._replies: dict[int, tuple[float, object]] = {}
        """For each replica, when its unsent reply was ready, and that reply."""
        self._messages_sent = 0

    def serve(self) -> None:
        try:
            self._serve_until_replaced()
        except EOFError:
            with self._lock:
                self._source.close()
                self._program.close()
                self._memory.close()
            self._replicas.clear()

    def _serve_until_replaced(self) -> None:
        while True:
            while not self._queue:
                self._watchdog.ignore(self)
                self._flush()
                self._read_batch()
            id_, replica, update = self._queue.pop()
            self._running, started = update, time.monotonic()
            outcome = _outcome(replica.serve, update, partial(self._before_draft, id_, update))
            finished = time.monotonic()
            replica.last_seconds = finished - started
            if isinstance(outcome, MaskloopError):
                self._flush()  # The error may be the draft's, and must not replace the reply before it.
            with self._lock:
                self._replies[id_] = finished, outcome
                if self._running is not update:
                    break
                self._running = None
        self._flush()

    def check(self) -> None:
        """While a batch takes long, the watchdog calls this to get past a slow request and to send what is ready."""
        with self._lock:
            if self._running and self._running is self._last_checked:
                self._running = None
                _start(self.serve)
            self._last_checked = self._running
        self._flush()

    def _read_batch(self) -> None:
        built, messages_read, closed, updates = receive(self._source)
        self._watchdog.watch(self)
        if built:
            self._replicas = defaultdict(partial(self._grammars.replica, built))
        for id_ in closed:
            self._replicas.pop(id_, None)
        with self._lock:
            if messages_read == self._messages_sent:  # Only then is nothing in the shared memory still to be read.
                self._memory.seek(0)
        self._queue = [(id_, self._replicas[id_], update) for id_, update in updates.items()]
        # The queue is served from its end, so the replicas that were quickest last time go first.
        self._queue.sort(key=lambda item: -item[1].last_seconds)

    def _before_draft(self, id_: int, update: Packed, reply: MaskReply) -> None:
        """Stores the reply without its draft. The whole reply mostly replaces it before it is sent."""
        with self._lock:
            self._replies[id_] = time.monotonic(), BeforeDraft(reply)
        if self._running is not update:
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            if not self._replies or self._memory.closed:
                return
            replies, self._replies, start = self._replies, {}, self._memory.tell()
            try:
                pickle.dump(replies, self._memory)
                message = messages.REPLIES.pack(start, self._memory.tell() - start)
            except ValueError:  # The shared memory is full.
                pickled = pickle.dumps(replies)
                message = messages.REPLIES.pack(messages.INLINE, len(pickled)) + pickled
            self._messages_sent += 1
            with suppress(ConnectionError):  # The connection's thread will find that out when it reads.
                self._program.sendall(message, messages.NO_SIGNAL)


class _Watchdog:
    """Checks on the batches in progress. It sleeps on a timer's signal, so a quick batch wakes no second thread."""

    def __init__(self) -> None:
        self._servers: set[_BatchServer] = set()
        self._lock = threading.Lock()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # Every later thread inherits this.
        _start(self._run)

    def watch(self, server: _BatchServer) -> None:
        with self._lock:
            if not self._servers:
                signal.setitimer(signal.ITIMER_REAL, limits.WATCHDOG_SECONDS, limits.WATCHDOG_SECONDS)
            self._servers.add(server)

    def ignore(self, server: _BatchServer) -> None:
        with self._lock:
            self._servers.discard(server)
            if not self._servers:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def _run(self) -> None:
        while signal.sigwait([signal.SIGALRM]):
            for server in self._servers.copy():
                server.check()
