"""A valid request, ready to run. See `maskloop.protocols.Job`."""

import json
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from maskloop.grammar.calls.offer import Offer, Tool
from maskloop.grammar.calls.reader import Reader
from maskloop.grammar.constraint import Constraint
from maskloop.protocols import GrammarSpec, RowSpec, Unconstrained
from maskloop.runtime.threads import run_apart
from maskloop.types import ToolCall


@dataclass(frozen=True)
class Job:
    row: RowSpec
    grammar: GrammarSpec | Unconstrained
    constraint: Constraint | Unconstrained
    """For an answer that calls no tool."""
    offer: Offer | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)

    def call_reader(self) -> Reader | None:
        return Reader(self.offer) if self.offer else None

    async def value(self, text: str, calls: Sequence[ToolCall]) -> Any:
        for call in calls:
            await self._read(self.tools[call.name].parameters, json.dumps(call.arguments))
        return text if calls or isinstance(self.constraint, Unconstrained) else await self._read(self.constraint, text)

    async def _read(self, constraint: Constraint, text: str) -> Any:
        if constraint.adapter is None:
            return constraint.value(text)
        # The caller's own validators may block.
        return await run_apart(partial(copy_context().run, constraint.value, text))
