"""Labelling a text."""

from collections.abc import Iterable, Mapping
from typing import Any

from maskloop.errors import ArgumentError
from maskloop.runtime.intake.options import Options
from maskloop.runtime.jobs.protocol import Generate
from maskloop.types import Choice, Result

Labels = Iterable[str] | Mapping[str, str | None]
Examples = Iterable[tuple[str, str | Iterable[str]]]


class Classifier:
    def __init__(self, generate: Generate) -> None:
        self._generate = generate

    async def classify(
        self,
        text: str,
        labels: Labels,
        instructions: str | None,
        examples: Examples | None,
        many: bool,
        options: Options,
    ) -> Result[Any]:
        if examples or many:
            raise ArgumentError("classify takes one label, and no examples")
        return await self._generate(
            text, output=Choice(labels), **options | {"system": instructions, "confidence": True}
        )
