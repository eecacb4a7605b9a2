"""One model's files, and the thread that runs it while it is loaded.

The model is looked for, and perhaps downloaded, only once. Every load reads that folder and keeps to the first plan.
The tokenizer stays between loads: it is small beside the weights, requests are checked with it before they cost a load,
and reading it again would hold the GIL long enough to stall other models' streams.
"""

import atexit
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from maskloop.actors.batch import RunnableModel
from maskloop.engine.model import files
from maskloop.engine.model.files import Source
from maskloop.engine.model.fingerprint import fingerprint
from maskloop.errors import ModelError, UnavailableError, fork_fault
from maskloop.images.vision import Blind, Vision
from maskloop.process.threads import Owner, SerialThread
from maskloop.runtime.threads import ThreadedEngine, finish, run_apart, run_on
from maskloop.sizing.cost import Budget
from maskloop.sizing.device import Memory
from maskloop.sizing.several import Candidate
from maskloop.types import BackendName

if TYPE_CHECKING:
    from maskloop.engine.model.tokenizer import Tokenizer

T = TypeVar("T")
Location = str | os.PathLike[str]

_loaders: list[Owner] = []
"""The process that first loaded a model. MLX reads weights on threads that it starts only once, so its forks can't."""


@dataclass(frozen=True)
class ModelChoice:
    """A model, as its operator names it. The fields are those of `Runtime.open`."""

    model: Location | None
    revision: str | None = None
    adapter: Location | None = None
    context: int | None = None
    quantize: int | None = None
    name: str | None = None
    """What the logs call it."""


class ModelLoader:
    """A `Loader`. It has its `tokenizer` and its `vision` after the first `load`, or after `survey`."""

    def __init__(self, choice: ModelChoice, source: Source, backend: BackendName | None) -> None:
        self.choice = choice
        self.source = source
        self.room: int | None = None
        """Its budget, where that is less than all that its weights leave."""
        self.loaded: RunnableModel | None = None
        self.vision: Vision | Blind = Blind()
        self._backend = backend
        self._tokenizer: Tokenizer | None = None
        self._adapter: Path | None = None
        self._fingerprint: str | None = None
        self._files: dict[str, tuple[int, int]] = {}
        """The size and time of each file. While these stay the same, the fingerprint is taken to."""
        self._open = AsyncExitStack()

    @classmethod
    async def find(cls, choice: ModelChoice, memory: int | None, backend: BackendName | None) -> "ModelLoader":
        """Cancelling returns at once, and the program's exit doesn't wait for a download."""
        if _loaders and not _loaders[0].is_here:
            raise fork_fault("MLX loaded a model")

        def find() -> "ModelLoader":
            try:
                import_module("maskloop.engine.model.loading")  # The import is slow, so it is kept off the event loop.
            except ImportError as error:
                raise UnavailableError(f"MLX can't be loaded; it needs Apple silicon or Linux: {error}") from error
            # A wrong adapter is reported before the model's download.
            adapter = None if choice.adapter is None else files.locate_adapter(choice.adapter)
            loader = cls(choice, files.find(choice.model, choice.revision, memory, backend, choice.quantize), backend)
            loader._adapter = adapter
            return loader

        return await run_apart(find)

    @property
    def tokenizer(self) -> "Tokenizer":
        assert self._tokenizer is not None, "the model has been loaded or surveyed"
        return self._tokenizer

    @property
    def fingerprint(self) -> str:
        """It is worked out at its first use. From then on, only the files that it describes are loaded."""
        if self._fingerprint is None:
            self._files, self._fingerprint = self._listing(), fingerprint(self.source.folder, self._adapter)
        return self._fingerprint

    def plan_for(self, memory: Memory) -> None:
        """Raises `ModelTooLargeError`."""
        self.source = replace(self.source, plan=replace(self.source.plan, memory=memory))
        self.source.plan.check_fit(self.source.name)

    async def survey(self) -> Candidate:
        """Finds what faults it can without reading the weights. Raises `ModelError`."""
        from maskloop.engine.backends.mlx.allocator import give_all_back
        from maskloop.engine.model.loading import survey

        surveying = _model_thread(partial(survey, self.source, self.choice.adapter), lambda _: give_all_back())
        async with surveying as (found, _):
            self._tokenizer, self.vision = found.tokenizer, found.vision
            images = found.vision.photo_bytes if isinstance(found.vision, Vision) else 0
            logits = len(found.tokenizer.vocabulary.tokens)
            return Candidate(found.plan, found.weights, found.loading, logits, self.choice.context, images)

    async def check(self) -> None:
        await run_apart(self._check_files)

    async def load(self) -> RunnableModel:
        from maskloop.engine.backends.mlx.forward import MlxForward
        from maskloop.engine.model.loading import Loaded, load

        def check_and_load() -> Loaded:
            self._check_files()
            known = self._tokenizer
            return load(self.source, self.choice.adapter, backend=self._backend, tokenizer=known, room=self.room)

        def keep_within(budget: Budget) -> None:
            if isinstance(backend := loaded.engine.backend, MlxForward):
                thread.submit(partial(backend.keep_within, budget))

        opening = _model_thread(check_and_load, lambda made: made.engine.close())
        loaded, thread = await self._open.enter_async_context(opening)
        self.source, self._tokenizer = replace(loaded.source, plan=loaded.plan), loaded.tokenizer
        self.vision = loaded.vision
        engine, weights = ThreadedEngine(loaded.engine, thread), loaded.plan.weights.bytes if loaded.plan.weights else 0
        self.loaded = RunnableModel(engine, loaded.budget, loaded.prefill_tokens, loaded.seats, weights, keep_within)
        return self.loaded

    async def unload(self) -> None:
        """It does nothing to a model that isn't loaded."""
        self.loaded = None
        await self._open.aclose()

    def _check_files(self) -> None:
        """Other files would not go with the tokenizer, the context, or what clients have been told of the model."""
        if self._fingerprint is None or (listing := self._listing()) == self._files:
            return
        if fingerprint(self.source.folder, self._adapter) != self._fingerprint:
            gone = sorted(self._files.keys() - listing.keys())
            cause = f"its {gone[0]} has gone" if gone else "its files have changed since the server started"
            raise ModelError(f"model {self.source.name!r} can't be loaded: {cause}; undo that, or restart the server")
        self._files = listing

    def _listing(self) -> dict[str, tuple[int, int]]:
        listing = {}
        for folder in filter(None, (self.source.folder, self._adapter)):
            for file in folder.glob("*"):
                with suppress(OSError):
                    listing[file.name] = (stat := file.stat()).st_size, stat.st_mtime_ns
        return listing


@asynccontextmanager
async def _model_thread(make: Callable[[], T], close: Callable[[T], None]) -> AsyncIterator[tuple[T, SerialThread]]:
    """What `make` makes with MLX, and the one thread that may use it. Cancelling returns at once, but the program's
    exit waits for `make`."""
    from maskloop.engine.backends.mlx.allocator import enter_thread, give_all_back, leave_thread
    from maskloop.engine.backends.mlx.measure import using_mlx

    owner = Owner()
    made: list[T] = []  # If the call returned the model, its future would keep it after a cancellation.

    def enter_and_make() -> None:
        with using_mlx():
            enter_thread()
            made.append(make())

    def abandon() -> None:
        with using_mlx():
            made.clear()
            give_all_back()
            leave_thread()

    def close_and_leave() -> None:
        with using_mlx():
            close(made[0])
            leave_thread()

    with closing(SerialThread("model")) as thread:
        _loaders[:] = [owner]
        try:
            await run_on(thread, enter_and_make)
        except BaseException as error:
            leaving = thread.submit(abandon)
            hold_exit = atexit.register(lambda: owner.is_here and wait([leaving]))
            leaving.add_done_callback(lambda _: atexit.unregister(hold_exit))
            if isinstance(error, Exception):  # The load is over, so its memory is free before the caller tries another.
                await run_on(thread, leaving.result)
            raise
        try:
            yield made[0], thread
        finally:
            if owner.is_here:
                await finish(close_and_leave, thread)
