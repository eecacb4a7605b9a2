"""The model's thread, from loading to leaving. MLX is imported only when a model is asked for."""

import atexit
import os
from collections.abc import AsyncIterator
from concurrent.futures import wait
from contextlib import asynccontextmanager, closing
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from maskloop.engine.files import Source, find
from maskloop.errors import UnavailableError
from maskloop.lane import Lane
from maskloop.runtime.threads import finish, run_on

if TYPE_CHECKING:
    from maskloop.engine.loading import Loaded

Location = str | os.PathLike[str]


@asynccontextmanager
async def model_thread(
    model: Location | None, revision: str | None, adapter: Location | None, memory: int | None
) -> AsyncIterator[tuple["Loaded", Lane]]:
    """Cancelling a load returns at once. The program's exit waits for that load, but not for a download."""
    with closing(Lane("model")) as lane:
        source = await run_on(lane, lambda: _find(model, revision, memory))
        from maskloop.engine.loading import leave_thread, load

        try:
            loaded = await run_on(lane, lambda: load(source, adapter))
        except BaseException:
            leaving = lane.submit(leave_thread)
            hold_exit = atexit.register(partial(wait, [leaving]))
            leaving.add_done_callback(lambda _: atexit.unregister(hold_exit))
            raise

        def unload() -> None:
            loaded.engine.close()
            leave_thread()

        try:
            yield loaded, lane
        finally:
            await finish(unload, lane)


def _find(model: Location | None, revision: str | None, memory: int | None) -> Source:
    try:
        import_module("maskloop.engine.loading")  # Here, where it holds up no event loop.
    except ImportError as error:
        raise UnavailableError(f"MLX can't be loaded; it needs Apple silicon or Linux: {error}") from error
    return find(model, revision, memory)
