"""The server that `--url` names, for commands that would otherwise load a model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from maskloop.client.address import Address
from maskloop.client.api import Client
from maskloop.client.replies import WrongServerError
from maskloop.errors import ArgumentError
from maskloop.wire.answers import ServedModel


@asynccontextmanager
async def connected(address: Address, *, patient: bool = True) -> AsyncIterator[tuple[Client, ServedModel]]:
    """The model that is served now, and a client that takes no other model's answers.

    Raises `ArgumentError` for a wrong key or a server of another kind, since running the command again won't help.
    """
    async with Client.open(address.url, address.model, address.key) as opened:
        client = opened.patient() if patient else opened
        try:
            model = await client.model()
        except WrongServerError as error:
            raise ArgumentError(str(error)) from None
        yield client.keeping_to(model), model
