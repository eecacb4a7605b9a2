"""What a model takes from MLX and gives back: a device, a stream, wired memory, and the buffers of freed arrays.

MLX keeps freed buffers for reuse, and on a CPU so does glibc. A cache that grows never reuses its old buffers.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import mlx.core as mx
import psutil

from maskloop import limits
from maskloop.process import memory
from maskloop.sizing import device

_spare_streams: list[mx.Stream] = []
_borrowed_streams: dict[int, mx.Stream] = {}


def give_all_back() -> None:
    """Call it when a model has gone. A model and its wrappers refer to each other, so only a collection frees them."""
    gc.collect()
    mx.clear_cache()
    memory.trim()


class _DefaultDevice:
    """MLX's default device belongs to the process. The first thread that needs the CPU sets it, and the last to leave
    puts it back, so one model's load never keeps another's pass waiting."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A collection may free a cache while this thread has the lock.
        self._holders = 0
        self._before: mx.Device

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._before = mx.default_device()
                mx.set_default_device(mx.Device(mx.cpu))
        try:
            yield
        finally:
            with self._lock:
                if self._holders == 1:
                    mx.set_default_device(self._before)
                self._holders -= 1


_default_device = _DefaultDevice()


def placement(*, on_host: bool) -> AbstractContextManager[None]:
    """With `on_host`, MLX computes on the CPU inside the block, even if it has a GPU."""
    return _default_device.on_cpu() if on_host and mx.is_available(mx.Device(mx.gpu)) else nullcontext()


class Allocator:
    """Keeps freed buffers under `allowance` bytes. It changes no allocator's settings: those belong to the program."""

    def __init__(self, *, on_host: bool = False) -> None:
        self.on_host = on_host
        self.allowance = limits.SLACK_BYTES // 2
        self._trims = memory.CAN_TRIM and (on_host or not device.on_gpu())
        self._process = psutil.Process()
        self._least = self._beside_arrays()

    def give_back(self) -> None:
        if not self._trims:
            if mx.get_cache_memory() > self.allowance:
                mx.clear_cache()
            return
        beside = self._beside_arrays()
        self._least = min(self._least, beside)
        if beside - self._least > self.allowance:
            mx.clear_cache()
            memory.trim()
            self._least = self._beside_arrays()

    def _beside_arrays(self) -> int:
        return self._process.memory_info().rss - mx.get_active_memory()


class _WiredLimit:
    """Metal's limit on the memory that can't be paged out. At its default of 0, macOS pages a large model's weights. It
    belongs to the process, so the first model to open raises it, and the last to close restores it. MLX ignores it
    before macOS 15, and forbids a change during an evaluation."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A collection may release one model while this thread holds for another.
        self._holders = 0
        self._before = 0

    def hold(self, nbytes: int | None) -> Callable[[], None]:
        """Returns what undoes it. Without `nbytes`, as on any other device, it does nothing."""
        if nbytes is None:
            return lambda: None
        with self._lock:
            if not self._holders:
                mx.synchronize()
                self._before = mx.set_wired_limit(nbytes)
            self._holders += 1
        return self._release

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                with suppress(RuntimeError):  # A failed pass has been reported already, and must not keep the limit up.
                    mx.synchronize()
                mx.set_wired_limit(self._before)


wired_limit = _WiredLimit()


def enter_thread() -> None:
    """MLX starts a thread for each CPU stream and never ends it. So a model's thread borrows a stream that an earlier
    one has given back, and the process has only as many as it has had models open at once."""
    try:
        stream = _spare_streams.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.cpu)  # "Unsafe" means that threads must take turns with it.
    _borrowed_streams[threading.get_ident()] = stream
    mx.set_default_stream(stream)


def leave_thread() -> None:
    """MLX aborts the process if the interpreter exits while a thread is inside it or holds its compiled functions."""
    stream = _borrowed_streams.pop(threading.get_ident(), None)
    if stream is not None:
        with suppress(RuntimeError):  # An error that the stream still holds must not reach the next model.
            mx.synchronize(stream)
        _spare_streams.append(stream)
    mx.clear_streams()
