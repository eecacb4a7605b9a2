"""A line of a file for OpenAI's Batch API. Its body means what it does to the daemon, whose own code reads it."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import anyio

from maskloop.errors import ArgumentError, MaskloopError
from maskloop.runtime.api import Runtime
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.samples import one_call, sampling
from maskloop.server.bodies import Json, given
from maskloop.server.faults import HttpError
from maskloop.server.openai.requests import TOKEN_LIMITS, Request
from maskloop.server.openai.routes import ROUTES
from maskloop.server.service import Service
from maskloop.server.translation import Ask
from maskloop.server.writing import parts
from maskloop.types import Result

_NOT_READ = ("model", "stream", "stream_options")
"""A batch has one model, and its records are whole."""


@dataclass(frozen=True)
class Body:
    url: str
    fields: Json
    """The line's own, over those that the flags give."""
    request: Request
    output: object
    options: Json
    """From the flags that no field stands for."""

    @classmethod
    def read(cls, members: Mapping[str, Any], flags: Options) -> "Body":
        """Raises `ArgumentError`."""
        if str(members.get("method", "POST")).upper() != "POST":
            raise ArgumentError(f'"method" must be "POST", not {members["method"]!r:.60}')
        if not isinstance(body := members.get("body"), dict):
            raise ArgumentError(f'"body" must be a JSON object, the request that the "url" takes, not {body!r:.60}')
        url = _route(members.get("url", "/v1/chat/completions" if "messages" in body else None))
        kind, _ = ROUTES[url]
        # The limit goes under the name that gives way to all its others.
        named = {TOKEN_LIMITS[-1] if name == "max_tokens" else name: value for name, value in flags.items()}
        fields = {name: value for name, value in named.items() if name in kind.model_fields}
        options = {name: value for name, value in named.items() if name not in fields}
        fields |= {name: value for name, value in body.items() if value is not None or name not in fields}
        fields = {name: value for name, value in fields.items() if name not in _NOT_READ}
        try:
            request = kind.read(json.dumps(fields).encode())
            return cls(url, fields, request, request.output(), options)
        except (HttpError, MaskloopError) as error:
            raise _of_the_body(error) from None

    @property
    def count(self) -> int:
        """Of its answers."""
        prompts = self.fields.get("prompt")
        return (self.request.n or 1) * (len(prompts) if isinstance(prompts, list) and prompts else 1)

    @property
    def has_tools(self) -> bool:
        return bool(self.fields.get("tools") or self.fields.get("functions"))

    async def answer(self, service: Service, output: object) -> tuple[list[Result[Any]], bytes]:
        """Its answers, and the daemon's reply. `output` serves a body with no constraint. Raises `MaskloopError`."""
        try:
            translation = ROUTES[self.url][1](self.request, service)
        except HttpError as error:
            raise _of_the_body(error) from None
        results: dict[int, Result[Any]] = {}
        numbers = itertools.count()

        async def one(index: int, runtime: Runtime, seed: int | None) -> None:
            results[index] = await runtime.generate("", seed=seed, timeout=self.options.get("timeout"))

        try:
            with one_call(service.runtime, (), translation.count) as call:
                async with anyio.create_task_group() as tasks:
                    for ask in translation.asks:
                        runtime = self._sampling(call, ask, output)
                        for seed in ask.seeds:
                            tasks.start_soon(one, next(numbers), runtime, seed)
        except* MaskloopError as errors:
            raise errors.exceptions[0] from None
        ordered = [results[index] for index in range(translation.count)]
        return ordered, b"".join(parts(translation.whole(ordered)))

    def _sampling(self, runtime: Runtime, ask: Ask, output: object) -> Runtime:
        """A body's constraint is described to the model as the daemon would, and the flags' as on any other line."""
        options = self.options | given(**ask.options)
        if ask.output is None:
            return sampling(runtime, ask.prompt, output, validate(options))
        return sampling(runtime, ask.prompt, ask.output, validate({"describe": False, **options}))


def _route(url: object) -> str:
    """Azure's files leave out the version."""
    for route in ROUTES:
        if url in (route, route.removeprefix("/v1")):
            return route
    raise ArgumentError(f'"url" must be one of {", ".join(ROUTES)}, not {url!r:.60}')


def _of_the_body(error: Exception) -> ArgumentError:
    return ArgumentError(f'in "body": {error}')
