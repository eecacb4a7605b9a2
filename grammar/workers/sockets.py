"""The sockets between the program, the supervisor and the workers, made to behave alike on Linux and macOS."""

import errno
import socket
from collections.abc import Callable
from typing import Any

from maskloop import limits


def _reporting_hang_up(name: str) -> Callable[..., Any]:
    def call(self: socket.socket, *arguments: Any) -> Any:
        try:
            return getattr(socket.socket, name)(self, *arguments)
        except OSError as error:
            if error.errno == errno.ENOTCONN:
                raise ConnectionResetError(error.errno, error.strerror) from error
            raise

    return call


class End(socket.socket):
    """A peer that has gone is always a `ConnectionError`. macOS may say ENOTCONN, which Python doesn't count as one."""

    send = _reporting_hang_up("send")
    sendall = _reporting_hang_up("sendall")
    sendmsg = _reporting_hang_up("sendmsg")
    recv = _reporting_hang_up("recv")
    recv_into = _reporting_hang_up("recv_into")
    recvmsg = _reporting_hang_up("recvmsg")


def pair() -> tuple[End, End]:
    near, far = (End(fileno=end.detach()) for end in socket.socketpair())
    for end in (near, far):
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, buffer, limits.WORKER_SOCKET_BYTES)
    return near, far
