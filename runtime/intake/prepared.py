"""A valid request, ready to run. See `maskloop.actors.request.ValidRequest`."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from maskloop.engine.protocol import Progress
from maskloop.grammar.match.answers.confidence import by_option, by_pointer
from maskloop.grammar.match.answers.partial import Partials
from maskloop.grammar.protocol import GrammarSpec, SequenceSpec, Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools.offer import Offer, Tool
from maskloop.grammar.tools.reader import Reader
from maskloop.runtime.threads import run_apart
from maskloop.types import Confidence, ToolCall

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    row: SequenceSpec
    grammar: GrammarSpec | Unconstrained
    constraint: Constraint | Unconstrained
    """For an answer that calls no tool."""
    offer: Offer | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    """Those that the row chooses among, by their text in an answer."""

    def call_reader(self) -> Reader | None:
        return Reader(self.offer) if self.offer else None

    async def value(self, text: str, calls: Sequence[ToolCall]) -> Any:
        for call in calls:
            await self._read(self.tools[call.name].parameters, json.dumps(call.arguments))
        return text if calls or isinstance(self.constraint, Unconstrained) else await self._read(self.constraint, text)

    def partials(self) -> Callable[[str], Callable[[], Any]]:
        return Partials(is_json=isinstance(self.constraint, Constraint) and self.constraint.spec.kind == "schema").add

    async def confidence(self, text: str, last: Progress) -> tuple[dict[str, Confidence], dict[str, float] | None]:
        fields = await self._apart(
            partial(by_pointer, self.grammar, text, last.weights, last.wanted, finished=last.finish == "stop")
        )
        if not last.scores:
            return fields, None
        probabilities = by_option(list(self.options.values()), last.scores)
        if text in self.options and "" in fields:
            fields[""] = replace(fields[""], probability=probabilities[self.options[text]])
        return fields, probabilities

    async def _read(self, constraint: Constraint, text: str) -> Any:
        if constraint.adapter is None:
            return constraint.value(text)
        # The caller's own validators may block.
        return await self._apart(partial(copy_context().run, constraint.value, text))

    async def _apart(self, call: Callable[[], T]) -> T:
        return await run_apart(call)
