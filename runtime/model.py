"""The model's thread, from loading to leaving. MLX is imported only when a model is asked for."""

import atexit
import os
from collections.abc import AsyncIterator
from concurrent.futures import wait
from contextlib import asynccontextmanager, closing
from importlib import import_module
from typing import TYPE_CHECKING

from maskloop.engine.model.files import Source, find, locate_adapter
from maskloop.errors import UnavailableError, fork_fault
from maskloop.process.owner import Owner
from maskloop.process.threads import SerialThread
from maskloop.runtime.threads import finish, run_on

if TYPE_CHECKING:
    from maskloop.engine.model.loading import Loaded

Location = str | os.PathLike[str]

_loaders: list[Owner] = []
"""The process that first loaded a model. MLX reads weights on threads that it starts only once, so its forks can't."""


@asynccontextmanager
async def model_thread(
    model: Location | None, revision: str | None, adapter: Location | None, memory: int | None
) -> AsyncIterator[tuple["Loaded", SerialThread]]:
    """Cancelling a load returns at once. The program's exit waits for that load, but not for a download."""
    if _loaders and not _loaders[0].is_here:
        raise fork_fault("MLX loaded a model")
    owner = Owner()
    with closing(SerialThread("model")) as lane:
        source = await run_on(lane, lambda: _find(model, revision, adapter, memory))
        from maskloop.engine.backends.mlx.allocator import give_all_back
        from maskloop.engine.backends.mlx.streams import enter_thread, leave_thread
        from maskloop.engine.model.loading import load

        made: list[Loaded] = []  # As the call's result, a model would outlive a cancelled wait for it.

        def enter_and_load() -> None:
            enter_thread()
            made.append(load(source, adapter))

        def abandon() -> None:
            made.clear()
            give_all_back()
            leave_thread()

        _loaders[:] = [owner]
        try:
            await run_on(lane, enter_and_load)
        except BaseException as error:
            leaving = lane.submit(abandon)
            hold_exit = atexit.register(lambda: owner.is_here and wait([leaving]))
            leaving.add_done_callback(lambda _: atexit.unregister(hold_exit))
            if isinstance(error, Exception):  # The load is over, so its memory is free before the caller tries another.
                await run_on(lane, leaving.result)
            raise
        (loaded,) = made

        def unload() -> None:
            loaded.engine.close()
            leave_thread()

        try:
            yield loaded, lane
        finally:
            if owner.is_here:
                await finish(unload, lane)


def _find(model: Location | None, revision: str | None, adapter: Location | None, memory: int | None) -> Source:
    try:
        import_module("maskloop.engine.model.loading")  # Here, where it holds up no event loop.
    except ImportError as error:
        raise UnavailableError(f"MLX can't be loaded; it needs Apple silicon or Linux: {error}") from error
    if adapter is not None:
        locate_adapter(adapter)  # A mistake in it is reported before the model's download.
    return find(model, revision, memory)
