"""What the program, the supervisor and the workers say to each other, and the sockets that carry it."""

import errno
import pickle
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, BinaryIO, NamedTuple

from maskloop import limits
from maskloop.grammar.protocol import GrammarSpec, MaskReply

CONNECT = struct.Struct("16s?H")
"""To the supervisor, with a connection's descriptors: the key of its grammar, whether it is for a compile, and the
number of its vocabulary."""

SERVE = struct.Struct("H")
"""To a worker, with a connection's descriptors: the number of its vocabulary."""

ASSIGNED = struct.Struct("i")
"""The supervisor's answer: the process id of the worker that serves the connection."""

WORKER_BYTES = struct.Struct("q")
"""A datagram that the supervisor keeps sending to the program: the memory that all the workers have added."""

ABANDONED = b"a"
"""To the supervisor, as a connection closes: its worker is still busy with a request that nobody wants."""

REPLIES = struct.Struct("qq")
"""From a worker, for a batch: the offset and the size of a pickled list of replies in the shared memory."""

INLINE = -1
"""The offset of replies for which the shared memory had no room. They follow on the socket."""

RESTING_THREADS = 2
"""A worker has these, one more for each connection, and one for each slow request of a batch."""


class Cause(Enum):
    """Why a worker has gone. The last two are no request's fault."""

    CRASH = auto()
    MEMORY = auto()
    TIME = auto()
    CROWDED = auto()
    """The workers together had too much memory."""
    KILLED = auto()


@dataclass(frozen=True)
class Death:
    """The supervisor sends this to each connection of a worker that has gone."""

    cause: Cause
    shared: bool = False
    """The worker had other work too."""

    @property
    def may_be_innocent(self) -> bool:
        """Whether the request that was in progress deserves another try, in a worker of its own."""
        return self.shared or self.cause in (Cause.CROWDED, Cause.KILLED)


@dataclass(frozen=True)
class BuiltGrammar:
    """A constraint that has been vetted and built. Any worker can load it, mostly in a millisecond."""

    spec: GrammarSpec
    grammar: str
    repairable: bool


class Verify(NamedTuple):
    """Find the faults that need no vocabulary."""

    spec: GrammarSpec


class Build(NamedTuple):
    """Answered with a `BuiltGrammar`."""

    spec: GrammarSpec


class Explain(NamedTuple):
    """A `Build` that is answered with the whole `Lowered`."""

    spec: GrammarSpec


class Admits(NamedTuple):
    built: BuiltGrammar
    text: str


class Check(NamedTuple):
    """The final check. Answered with the calls that the text makes."""

    built: BuiltGrammar
    text: str
    source: str | None = None


class Spans(NamedTuple):
    """Answered with the place of each quote in a text that has passed its check."""

    built: BuiltGrammar
    text: str
    source: str


class CheckPrefill(NamedTuple):
    """See `maskloop.grammar.protocol.Grammar`."""

    built: BuiltGrammar
    prefill: tuple[int, ...]
    source: str | None


class Shortest(NamedTuple):
    """See `maskloop.grammar.protocol.Grammar`."""

    built: BuiltGrammar
    room: int
    source: str | None
    prefill: tuple[int, ...]


class Advance(NamedTuple):
    """One mask request outside a batch, packed by a `ReplicaRecord`. Only a connection's first has the grammar."""

    built: BuiltGrammar | None
    update: tuple[Any, ...]


@dataclass(frozen=True)
class BeforeDraft:
    """A reply without its draft. It stands if the draft, which is only a gain, proves slow or fatal."""

    reply: MaskReply


WorkerRequest = Verify | Build | Explain | Admits | Check | Spans | CheckPrefill | Shortest | Advance
"""Any of them may be answered with a `MaskloopError`."""


NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)
"""A program that has restored SIGPIPE, as commands do, would otherwise die with its worker."""


def send(to: socket.socket, message: object) -> None:
    to.sendall(pickle.dumps(message), NO_SIGNAL)


def receive(source: BinaryIO) -> Any:
    """Raises `EOFError` if the other side has gone, even in mid-message."""
    try:
        return pickle.load(source)
    except (pickle.UnpicklingError, ConnectionError) as error:
        raise EOFError from error


def _reporting_hang_up(name: str) -> Callable[..., Any]:
    def call(self: socket.socket, *arguments: Any) -> Any:
        try:
            return getattr(socket.socket, name)(self, *arguments)
        except OSError as error:
            if error.errno == errno.ENOTCONN:
                raise ConnectionResetError(error.errno, error.strerror) from error
            raise

    return call


class Socket(socket.socket):
    """A peer that has gone is always a `ConnectionError`. macOS may say ENOTCONN, which Python doesn't count as one."""

    send = _reporting_hang_up("send")
    sendall = _reporting_hang_up("sendall")
    sendmsg = _reporting_hang_up("sendmsg")
    recv = _reporting_hang_up("recv")
    recv_into = _reporting_hang_up("recv_into")
    recvmsg = _reporting_hang_up("recvmsg")


def socket_pair() -> tuple[Socket, Socket]:
    """The second is for another process, so it blocks whatever `socket.setdefaulttimeout` says here."""
    near, far = (Socket(fileno=end.detach()) for end in socket.socketpair())
    for end in (near, far):
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, buffer, limits.WORKER_SOCKET_BYTES)
    far.setblocking(True)
    return near, far
