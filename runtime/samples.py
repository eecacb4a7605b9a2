"""Views of a runtime, for a call that asks for many answers."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import anyio

from maskloop.errors import MaskloopError
from maskloop.runtime.api import Runtime
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.request import PreparedRequest
from maskloop.types import Prompt


@contextmanager
def one_call(runtime: Runtime, caller: tuple[str, ...], answers: int) -> Iterator[Runtime]:
    """Its requests share one call's part of the seats, and their logprobs count in the budget until the block ends."""
    with runtime._host.call(caller, answers) as party:
        view = copy(runtime)
        view._party = party
        yield view


def sampling(runtime: Runtime, prompt: Prompt, output: object, options: Options) -> Runtime:
    """Every request is this one, which is read once. Only a request's own `seed` and `timeout` count."""
    prompt, first = snapshot(prompt), anyio.Lock()
    read: PreparedRequest | MaskloopError | None = None

    async def prepare(_prompt: Prompt, _output: object, own: Options) -> PreparedRequest:
        nonlocal read
        async with first:
            try:
                read = read or await runtime._prepare(prompt, output, options)
            except MaskloopError as error:
                read = error
        if isinstance(read, MaskloopError):
            raise read
        seed = secrets.randbits(64) if (given := own.get("seed")) is None else given % 2**64
        return replace(read, row=replace(read.row, sampling=replace(read.row.sampling, seed=seed)))

    view = copy(runtime)
    view._prepare = prepare
    return view
