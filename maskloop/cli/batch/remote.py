"""A batch's model, when `--url` names a daemon or a router that serves it."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio

from maskloop.cli.batch.lines import Answers, Line, OpenAiLine, ValidLine
from maskloop.cli.batch.records import Origin
from maskloop.cli.server import connected
from maskloop.cli.text import say
from maskloop.client.address import Address
from maskloop.client.api import Client
from maskloop.errors import ArgumentError, DeadlineError, OverloadedError, UnavailableError
from maskloop.runtime.bulk import BulkRunner
from maskloop.wire.answers import ServedModel


@dataclass
class ConnectedModel:
    runtime: Client
    origin: Origin

    @property
    def is_lost(self) -> bool:
        return self.runtime.is_lost

    def runner(self) -> BulkRunner[Any]:
        return self.runtime.bulk_runner()

    async def answer(self, line: ValidLine) -> Answers:
        """A line whose time ran out while the server was away has not failed, so it is left for the next run."""
        assert not isinstance(line, OpenAiLine), "`RemoteModel.check` has refused it"
        drops = self.runtime.drops
        try:
            return await line.answer(self.runtime)
        except DeadlineError:
            await self.runtime.model()  # A server that has gone silent shows only when a reply is due at once.
            if self.runtime.drops > drops:
                raise UnavailableError("their time ran out while the server was dropping requests") from None
            raise


class RemoteModel:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._origin: Origin | None = None
        """The model that the server had when it was last asked."""

    def check(self, line: Line) -> None:
        """OpenAI's replies don't say which files answered, and routers drop some of its constraints in silence."""
        if isinstance(line, OpenAiLine):
            raise ArgumentError(
                f"line {line.number} is in the form of OpenAI's Batch API, which --url can't take; "
                'run the file without --url, or write each line as {"id", "messages", ...}'
            )

    def sees_images(self) -> bool:
        async def ask() -> bool:
            async with connected(self._address) as (_, served):
                return served.sees_images

        return anyio.run(ask)

    def others(self, origins: Collection[Origin], *, to_prune: bool) -> set[Origin]:
        """A finished job can be scored with no server. One with lines left is compared again in `open`."""

        async def compare() -> set[Origin]:
            async with connected(self._address, patient=to_prune) as (_, served):
                return self._compare(origins, served)

        try:
            return anyio.run(compare) if origins else set()
        except (UnavailableError, OverloadedError):
            if to_prune:
                raise
            say(f"Note: {self._address.url} doesn't answer, so its model was not compared with that of the records.")
            return set()

    def difference(self, other: Origin) -> str:
        served = "other files of that name" if str(other) == str(self._origin) else self._origin
        return f"but {self._address.url} serves {served}; serve the model that it was written with, or give --model"

    @asynccontextmanager
    async def open(
        self, origins: Collection[Origin], refusal: Callable[[set[Origin]], Exception]
    ) -> AsyncIterator[ConnectedModel]:
        say(f"Connecting to {self._address.url} ...")
        async with connected(self._address) as (client, served):
            if others := self._compare(origins, served):
                raise refusal(others)
            say(f"It serves {self._origin}.")
            yield ConnectedModel(client, _origin(served))

    def _compare(self, origins: Collection[Origin], served: ServedModel) -> set[Origin]:
        """Names differ from one machine to the next, so they count only in records that have no fingerprint."""
        self._origin = _origin(served)
        return {
            each
            for each in origins
            if each.quantize != served.quantize
            or (each.fingerprint != served.fingerprint if each.fingerprint else each.model != served.name)
        }


def _origin(served: ServedModel) -> Origin:
    """A server doesn't name its revision or its adapter, but its fingerprint covers both."""
    return Origin(served.name, None, None, served.fingerprint, served.quantize)
