"""The tools of a request, and what it allows the model to do with them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from maskloop import limits
from maskloop.errors import ArgumentError, ConstraintError
from maskloop.grammar import bounds
from maskloop.grammar.calls.formats import FORMATS, NAME, Format
from maskloop.grammar.constraint import Constraint, resolve
from maskloop.grammar.schema import documents
from maskloop.grammar.schema.nulls import without_nulls
from maskloop.protocols import GrammarSpec
from maskloop.types import JsonSchema

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_NEAR_MISSES = ("schema", "json_schema", "properties", "params", "parameter", "arguments", "args", "args_schema")
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Constraint

    def declaration(self) -> dict[str, Any]:
        """As chat templates take it."""
        schema = json.loads(self.parameters.spec.text)
        for node in documents.walk(schema) if self.parameters.spec.typed else ():
            node.pop(documents.EXTENSION, None)
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Offer:
    """All that the grammar of a reply depends on."""

    format: str
    tools: Mapping[str, GrammarSpec]
    required: bool
    most: int
    output: GrammarSpec | None = None
    """What a reply that calls nothing must fit."""
    markers: Mapping[str, int] = field(default_factory=dict)
    """The format's special tokens."""

    @property
    def form(self) -> Format:
        return FORMATS[self.format]

    @property
    def talks_first(self) -> bool:
        """Whether text may come before the calls."""
        return not (self.form.leads or self.required or self.output)

    def spec(self) -> GrammarSpec:
        return GrammarSpec("tools", json.dumps(asdict(self), ensure_ascii=False))

    @classmethod
    def of(cls, spec: GrammarSpec) -> "Offer":
        fields = json.loads(spec.text)
        fields["tools"] = {name: GrammarSpec(**each) for name, each in fields["tools"].items()}
        fields["output"] = fields["output"] and GrammarSpec(**fields["output"])
        return cls(**fields)


def read_tools(given: Sequence[object]) -> dict[str, Tool]:
    """Raises `ArgumentError` or `ConstraintError`."""
    tools: dict[str, Tool] = {}
    size = 0
    for index, each in enumerate(given):
        tool = _tool(index, _tidied(each))
        if tools.setdefault(tool.name, tool) is not tool:
            raise ArgumentError(f"two tools are named {tool.name!r}; rename one")
        if (size := size + len(tool.parameters.spec.text)) > limits.CONSTRAINT_BYTES:
            raise ConstraintError("the tools' schemas together are larger than the limit of 1 MiB; offer fewer")
    return tools


def chosen(tools: Mapping[str, Tool], choice: object) -> tuple[dict[str, Tool], bool, bool]:
    """The tools that may be called, whether one must be, and whether it was named. Raises `ArgumentError`."""
    if choice in ("auto", "none"):
        return dict(tools) if choice == "auto" else {}, False, False
    if not tools:
        raise ArgumentError(f"tool_choice is {choice!r:.80}, but there are no tools")
    if choice == "required":
        return dict(tools), True, False
    name = _function(choice).get("name") if isinstance(choice, Mapping) else getattr(choice, "__name__", choice)
    if not isinstance(name, str) or name not in tools:
        raise ArgumentError(
            f'tool_choice must be "auto", "none", "required" or one of the tools ({", ".join(tools):.200}), '
            f"not {choice!r:.80}"
        )
    return {name: tools[name]}, True, True


def _tidied(given: object) -> object:
    """A tool without the keys that its client wrote only because it can't leave them out."""
    if not isinstance(given, Mapping) or given.get("type") not in (None, "", "function"):
        return given
    function = dict(_function(given))
    for key in _SCHEMA_KEYS:
        if isinstance(function.get(key), Mapping):
            with suppress(ConstraintError):  # Reading the tool raises it again, with the tool's name.
                function[key] = json.loads(without_nulls(bounds.written(function[key], "schema"), of_tool=True))
    return {"function": function}


def _function(given: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = given.get("function")
    return inner if isinstance(inner, Mapping) else given


def _tool(index: int, given: object) -> Tool:
    if isinstance(given, type):
        given = {"name": given.__name__, "parameters": given}
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        raise ArgumentError(
            f'tool {index} must be a class, or a dict of the type "function" with a "name" and "parameters", '
            f"not {given!r:.80}"
        )
    function = _function(given)
    name, description = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise ArgumentError(
            f'the "name" of tool {index} must be 1 to 128 letters, digits, spaces or _ . : / -, not {name!r:.80}'
        )
    if not isinstance(description, str):
        raise ArgumentError(f'the "description" of the tool {name!r} must be a string')
    if not function.keys() & _SCHEMA_KEYS and (near := next((key for key in _NEAR_MISSES if key in function), None)):
        raise ArgumentError(f'the tool {name!r} has "{near}", which is not read; its schema goes in "parameters"')
    schemas = (function.get(key) for key in _SCHEMA_KEYS)
    schema = next((each for each in schemas if each is not None and each != {}), _NO_ARGUMENTS)
    try:
        parameters = resolve(schema if isinstance(schema, JsonSchema) else JsonSchema(schema))
    except ConstraintError as error:
        raise ConstraintError(f"tool {name!r}: {error}") from None
    if parameters.adapter and not description:
        description = json.loads(parameters.spec.text).get("description", "")
    return Tool(name, bounds.bounded_text(description, f"description of the tool {name!r}"), parameters)
