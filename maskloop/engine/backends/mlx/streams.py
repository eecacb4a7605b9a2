"""A model thread's MLX streams, from its first use of MLX to its last.

MLX starts a thread for each CPU stream and never ends it. So a model's thread borrows a stream that an earlier one
has given back, and the process has only as many as it has had models open at once.
"""

import threading
from contextlib import suppress

import mlx.core as mx

_spare: list[mx.Stream] = []
_borrowed: dict[int, mx.Stream] = {}


def enter_thread() -> None:
    try:
        stream = _spare.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.cpu)  # "Unsafe" means that threads must take turns with it.
    _borrowed[threading.get_ident()] = stream
    mx.set_default_stream(stream)


def leave_thread() -> None:
    """MLX aborts the process if the interpreter exits while a thread is inside it or holds its compiled functions."""
    stream = _borrowed.pop(threading.get_ident(), None)
    if stream is not None:
        with suppress(RuntimeError):  # An error that the stream still holds must not reach the next model.
            mx.synchronize(stream)
        _spare.append(stream)
    mx.clear_streams()
