"""From an answer's text to the caller's own types, whether the model is in this process or behind a server."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from maskloop.grammar.match.answers.partial import Partials
from maskloop.grammar.protocol import Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools.declarations import Tool
from maskloop.runtime.threads import run_apart
from maskloop.types import ToolCall

T = TypeVar("T")


class ValueReader:
    constraint: Constraint | Unconstrained
    tools: Mapping[str, Tool]
    prefill: str
    """The start of the answer, which the caller wrote. It is in the value, though not in the text."""

    async def value(self, text: str, calls: Sequence[ToolCall]) -> Any:
        """Raises `AnswerError` if the caller's types reject the answer, or the arguments of a call."""
        for call in calls:
            await self._read(self.tools[call.name].parameters, json.dumps(call.arguments))
        text = self.prefill + text
        return text if calls or isinstance(self.constraint, Unconstrained) else await self._read(self.constraint, text)

    def partials(self) -> Callable[[str], Callable[[], Any]]:
        values = Partials(is_json=isinstance(self.constraint, Constraint) and self.constraint.spec.kind == "schema")
        values.add(self.prefill)
        return values.add

    async def _read(self, constraint: Constraint, text: str) -> Any:
        if constraint.adapter is None:
            return constraint.value(text)
        # The caller's own validators may block.
        return await self._apart(partial(copy_context().run, constraint.value, text))

    async def _apart(self, call: Callable[[], T]) -> T:
        return await run_apart(call)
