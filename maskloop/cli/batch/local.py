"""A batch's model, when it is loaded in this process."""

import argparse
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from maskloop.cli import flags
from maskloop.cli.batch.lines import Answers, Line, OpenAiLine, ValidLine
from maskloop.cli.batch.records import Origin
from maskloop.cli.batch.resuming import ChosenModel
from maskloop.engine.model.files import default_model, find, locate_config
from maskloop.errors import ArgumentError
from maskloop.images.vision import family_of
from maskloop.runtime.api import Runtime
from maskloop.runtime.bulk import BulkRunner
from maskloop.server.names import Names
from maskloop.server.settings import Settings
from maskloop.server.state import ServerState


@dataclass
class LoadedModel:
    runtime: Runtime
    origin: Origin
    is_lost = False

    def runner(self) -> BulkRunner[Any]:
        return BulkRunner(self.runtime._host)

    async def answer(self, line: ValidLine) -> Answers:
        if not isinstance(line, OpenAiLine):
            return await line.answer(self.runtime)
        return await line.answer(self._state.service(None))

    @cached_property
    def _state(self) -> ServerState:
        return ServerState([self.runtime], Settings.model_construct(), Names([(self.origin.model, ())]))


class LocalModel:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._memory = flags.memory(arguments)

    @cached_property
    def _chosen(self) -> ChosenModel:
        """The default model depends on the device, which is not probed until the input has been checked."""
        given = self._arguments
        name = default_model(given.backend) if given.model is None else given.model
        return ChosenModel(name, given.revision, given.adapter, given.quantize)

    def check(self, line: Line) -> None:
        """It answers every kind of line."""

    def sees_images(self) -> bool:
        given = self._arguments
        name = default_model(given.backend) if given.model is None else given.model
        return family_of(locate_config(name, given.revision)) is not None

    def others(self, origins: Collection[Origin], *, to_prune: bool) -> set[Origin]:
        given, others = self._arguments, self._chosen.others(origins)
        # Nothing is deleted for a name that is misspelt, and nothing is refused for a download that was cut short.
        if others and (to_prune or any(map(self._chosen.may_be, others))):
            found = find(given.model, given.revision, self._memory, given.backend, given.quantize)
            if not self._chosen.has_its_adapter():
                raise ArgumentError(f"the adapter {given.adapter!r} is not a folder that holds an mlx-lm adapter")
            return self._chosen.others(origins, found.folder)
        return others

    def difference(self, other: Origin) -> str:
        if not self._chosen.is_named_as(other):
            return f"but these flags name {self._chosen}; give the flags that it was written with"
        if other.revision:
            return f"and the files have changed since; give --revision {other.revision} if the hub's have"
        return "and the files there have changed since; put them back"

    @asynccontextmanager
    async def open(
        self, origins: Collection[Origin], refusal: Callable[[set[Origin]], Exception]
    ) -> AsyncIterator[LoadedModel]:
        found = flags.find_model(self._arguments)
        origin = self._chosen.origin(found["model"])
        # Finding the model may have brought a later commit from the hub.
        if others := {each for each in origins if each.fingerprint not in (None, origin.fingerprint)}:
            raise refusal(others)
        async with Runtime.open(**found) as runtime:
            yield LoadedModel(runtime, origin)
