"""The daemon's life: bind, load, serve, drain, exit."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import anyio
import uvicorn
from prometheus_client import disable_created_metrics
from uvicorn.protocols.http.h11_impl import H11Protocol

from maskloop import limits
from maskloop.engine.model.files import default_model
from maskloop.errors import ArgumentError, UnavailableError
from maskloop.log import logger
from maskloop.process import open_files
from maskloop.runtime.api import Runtime
from maskloop.runtime.loader import ModelChoice
from maskloop.runtime.open import start
from maskloop.server import app, monitoring
from maskloop.server.names import Names
from maskloop.server.settings import Settings
from maskloop.server.state import ServerState


class Connection(H11Protocol):
    """Drops a client that never sends a request, or stops reading; uvicorn times a client only between requests. It is
    built on h11, which bounds a request's headers as httptools does not."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_later((None, 0))

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _check_later(self, seen: tuple[object, int]) -> None:
        self._watch: asyncio.TimerHandle = self.loop.call_later(limits.IDLE_CONNECTION_SECONDS, self._check, seen)

    def _check(self, before: tuple[object, int]) -> None:
        unsent = self.transport.get_write_buffer_size()
        waits_for_us = self.cycle and not self.cycle.response_complete and not unsent
        seen = ("busy" if waits_for_us else self.cycle, unsent)
        if seen == before and not waits_for_us:
            self.transport.abort()  # Closing would wait until the buffer had been sent.
        else:
            self._check_later(seen)


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to us. uvicorn would close the port at once, and end streams without an error."""
        yield


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT. Raises `MaskloopError` if it can't start, or if the runtime fails."""
    with _bind(settings) as port:
        monitoring.configure_logs(settings.log_level)
        open_files.allow(limits.OPEN_FILES)  # Each client takes one, and macOS starts a process with 256.
        _prepare_libraries()
        asyncio.run(_serve(settings, port))


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[ServerState]:
    """Finds and checks every model, and loads the model if there is only one."""
    models = settings.models
    found_by = [default_model(settings.backend) if each.model is None else each.model for each in models]
    names = Names([(name, each.aliases) for name, each in zip(found_by, models, strict=True)])
    choices = []
    for each, (name, *_) in zip(models, names.listed, strict=True):
        logger().info("loading" if len(models) == 1 else "checking", model=each.model)
        choices.append(ModelChoice(each.model, each.revision, each.adapter, each.context, each.quantize, name))
    async with start(choices, settings.memory, settings.backend, keep_alive=settings.idle_seconds) as parts:
        yield ServerState([Runtime(*each) for each in parts], settings, names)


async def _serve(settings: Settings, port: socket.socket) -> None:
    log = logger()
    async with AsyncExitStack() as models:
        state = await models.enter_async_context(opened(settings))
        if len(settings.models) > 1:  # Each unload collects garbage. A loaded model must never be frozen with the rest.
            gc.freeze()
        address, number = port.getsockname()[:2]
        on_loopback = ipaddress.ip_address(address).is_loopback
        if not on_loopback and not settings.keys:
            log.warning("anyone who can reach this address can use the model; set MASKLOOP_API_KEY")
        server = _server(state, on_loopback=on_loopback)
        with _refusing(settings):
            port.listen(limits.BACKLOG)
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            serving = asyncio.create_task(server.serve([port]))
            url = f"http://[{address}]:{number}" if ":" in address else f"http://{address}:{number}"
            log.info("listening", url=url, model=state.service(None).names[0])
            await _first(anext(signals), state.device.closed.wait(), asyncio.shield(serving))
            failed = not state.device.is_open or serving.done()
            log.info("draining", requests=state.open_requests, grace_seconds=settings.grace)
            state.drain()
            await _first(_finish(state, server, serving), anext(signals), anyio.sleep(settings.grace))
            server.should_exit = True
            await models.aclose()  # What is still open ends with an error.
            await asyncio.wait([serving], timeout=limits.FAREWELL_SECONDS)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([serving], timeout=limits.FAREWELL_SECONDS)
    if failed:
        raise UnavailableError("the daemon stopped because a part of it failed; its log has the cause")
    log.info("stopped")


async def _finish(state: ServerState, server: _UvicornServer, serving: asyncio.Task[None]) -> None:
    """An answer that has ended may still be on its way to a slow reader, for which uvicorn waits."""
    await state.drained.wait()
    server.should_exit = True
    await asyncio.wait([serving])


async def _first(*waits: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def _server(state: ServerState, *, on_loopback: bool) -> _UvicornServer:
    config = uvicorn.Config(
        app.build(state, on_loopback=on_loopback),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=limits.BACKLOG,
        timeout_keep_alive=limits.IDLE_CONNECTION_SECONDS,
    )
    return _UvicornServer(config)


def _bind(settings: Settings) -> socket.socket:
    """The port is bound before the model loads, so one in use is reported at once. It refuses callers until then."""
    with _refusing(settings):
        found = socket.getaddrinfo(settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        port = socket.socket(family, kind, protocol)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        port.bind(address)
        return port


@contextmanager
def _refusing(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        problem = f"can't listen on {settings.host!r}, port {settings.port}: {reason}; change --host or --port"
        raise ArgumentError(problem) from None


def _prepare_libraries() -> None:
    """A full garbage collection stops every thread. Freezing what the imports made removes most of its work."""
    with suppress(ImportError):  # Loading the model reports it.
        import maskloop.engine.model.loading  # noqa: F401
    for library in map(logging.getLogger, ("transformers", "huggingface_hub")):
        library.handlers.clear()  # They set up handlers of their own as they are imported. Send their logs to ours.
        library.propagate = True
    disable_created_metrics()  # type: ignore[no-untyped-call]
    if not sys.stderr.isatty():
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    gc.freeze()
