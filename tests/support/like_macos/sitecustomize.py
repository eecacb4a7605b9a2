"""With this folder on its path, a Python process has sockets that behave as macOS's may."""

import errno
import socket

BUFFER_BYTES = 8192


def small_buffers(end, level, option, value, set_option=socket.socket.setsockopt):
    """Linux doubles what it is given."""
    is_buffer = level == socket.SOL_SOCKET and option in (socket.SO_SNDBUF, socket.SO_RCVBUF)
    set_option(end, level, option, BUFFER_BYTES // 2 if is_buffer else value)


def not_connected(method):
    def call(end, *arguments):
        try:
            result = method(end, *arguments)
        except ConnectionError:
            result = 0
        if result in (0, b"") or (isinstance(result, tuple) and not result[0]):
            raise OSError(errno.ENOTCONN, "Socket is not connected")
        return result

    return call


def imitate(replace):
    replace(socket.socket, "setsockopt", small_buffers)
    for name in ("send", "sendall", "sendmsg", "recv", "recv_into", "recvmsg"):
        replace(socket.socket, name, not_connected(getattr(socket.socket, name)))


if __name__ == "sitecustomize":
    imitate(setattr)
