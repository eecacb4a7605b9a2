"""One call of `extract`: its arguments, the order of its work, and its result. `extraction/` has the parts."""

from collections.abc import Mapping
from typing import Any

import anyio

from maskloop.errors import ArgumentError, ConstraintError, DeadlineError
from maskloop.grammar.spec.constraint import resolve
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.intake.prompt import check_utf8
from maskloop.runtime.jobs.protocol import Means
from maskloop.types import Result


class ExtractOptions(Options, total=False):
    instructions: str | None
    piece_tokens: int | None
    progress: bool | None


_KINDS = {"instructions": (str, "a string"), "piece_tokens": (int, "1 or more"), "progress": (bool, "True or False")}
_REFUSED = ("source", "images", "raw", "stop", "logprobs", "tools", "tool_choice", "parallel_tool_calls")


async def extract(means: Means, text: str, output: object, given: ExtractOptions) -> Result[Any]:
    from maskloop.runtime.jobs.extraction.job import Job  # Most programs never extract, and need not load its parts.

    options = validate({name: value for name, value in given.items() if name not in _KINDS}, others=_KINDS)
    _check(text, given, options)
    constraint = resolve(output) if output is not None else None
    if constraint is None or constraint.spec.kind != "schema":
        raise ConstraintError("extract fills a Python type or a JSON Schema; for another kind of output, use generate")
    job = Job(means, text, constraint, given.get("instructions"), options)
    with anyio.move_on_after(timeout := options.get("timeout")):
        return await job.run(given.get("piece_tokens"), progress=given.get("progress") is not False)
    raise DeadlineError(f"the extraction did not end within its timeout of {timeout:g} s")


def _check(text: object, given: Mapping[str, Any], options: Options) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"extract takes the document as a str, not {type(text).__name__}; read the file first")
    if not text or text.isspace():
        raise ArgumentError("the document is empty")
    check_utf8(text, "the document")
    for name, (kind, words) in _KINDS.items():
        value: Any = given.get(name)
        if value is not None and (type(value) is not kind or (type(value) is int and value < 1)):
            raise ArgumentError(f"{name} can't be {value!r:.60}: it must be {words}")
    if refused := next((name for name in _REFUSED if options.get(name, False) is not False), None):
        raise ArgumentError(f"extract makes a request for each piece of the document, so it can't take {refused}")
    if options.get("on_limit") == "close":
        raise ArgumentError('on_limit="close" would leave gaps; extract cuts a piece smaller if its answer is cut off')
