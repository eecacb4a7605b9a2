"""Filling a schema from a document."""

from typing import Any

from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.jobs.protocol import Generate
from maskloop.types import Result


class ExtractOptions(Options, total=False):
    instructions: str | None


async def extract(generate: Generate, text: str, output: object, options: ExtractOptions) -> Result[Any]:
    rest: dict[str, Any] = dict(options)
    instructions = rest.pop("instructions", None)
    return await generate(text, output=output, **validate({"system": instructions} | rest))
