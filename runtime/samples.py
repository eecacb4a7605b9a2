"""Many answers to one prompt. Reading a request can take long, so they share that as they share the prefill."""

import secrets
from dataclasses import replace

import anyio

from maskloop.errors import MaskloopError
from maskloop.runtime.conversation import snapshot
from maskloop.runtime.job import Job
from maskloop.runtime.options import Options
from maskloop.runtime.runtime import Runtime
from maskloop.types import Prompt


def sampling(runtime: Runtime, prompt: Prompt, output: object, options: Options) -> Runtime:
    """A view of `runtime` in which every request is this one. Only a request's own `seed` and `timeout` count."""
    prompt, first = snapshot(prompt), anyio.Lock()
    read: Job | MaskloopError | None = None

    async def prepare(_prompt: Prompt, _output: object, own: Options) -> Job:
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

    return Runtime(runtime._host, prepare)
