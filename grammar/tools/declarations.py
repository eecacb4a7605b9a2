"""The tools of a request, as its caller declares them."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from maskloop import limits
from maskloop.errors import ArgumentError, ConstraintError
from maskloop.grammar.compile.schema.documents import EXTENSION, LARK, REGEX, walk, without_nulls
from maskloop.grammar.spec import bounds
from maskloop.grammar.spec.constraint import Constraint, resolve
from maskloop.grammar.spec.pytypes import functions
from maskloop.grammar.spec.pytypes.pydantic_internals import generic_parts
from maskloop.grammar.tools.formats import NAME
from maskloop.types import JsonSchema

INPUT = "input"
"""A custom tool is a function with one argument of this name, a string."""

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_NEAR_MISSES = ("schema", "json_schema", "properties", "params", "parameter", "arguments", "args", "args_schema")
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_SYNTAXES = {"lark": LARK, "regex": REGEX}
_GRAMMAR_WORDS = {LARK: "Text that fits this Lark grammar:", REGEX: "Text that matches this regex:"}
_LONGEST_NAME = 120
"""The longest name made for a generic. A name may have 128 characters, and may need a number after it."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Constraint
    source: object = field(default=None, compare=False)
    """The class or function that the tool was made from."""

    def declaration(self) -> dict[str, Any]:
        schema = _schema(self.parameters)
        for node in walk(schema) if any(key in self.parameters.spec.text for key in (EXTENSION, LARK, REGEX)) else ():
            if self.parameters.spec.typed:
                node.pop(EXTENSION, None)
            _describe_grammar(node)
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


def read_tools(given: Sequence[object]) -> dict[str, Tool]:
    """Raises `ArgumentError` or `ConstraintError`."""
    tools: dict[str, Tool] = {}
    size = 0
    for index, (each, own) in enumerate(zip(given, _tool_names(given), strict=True)):
        tool = _tool(index, _tidied(each) if own is None else {"name": own, "parameters": each})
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
    if isinstance(choice, Mapping | str):
        name = _function(choice).get("name") if isinstance(choice, Mapping) else choice
    else:
        name = next((tool.name for tool in tools.values() if tool.source == choice), None) or _tool_name(choice)
    if not isinstance(name, str) or name not in tools:
        raise ArgumentError(
            f'tool_choice must be "auto", "none", "required" or one of the tools ({", ".join(tools):.200}), '
            f"not {choice!r:.80}"
        )
    return {name: tools[name]}, True, True


def _tidied(given: object) -> object:
    """A tool without the keys that its client wrote only because it can't leave them out."""
    if isinstance(given, Mapping) and given.get("type") == "custom":
        given = _from_custom(given)
    if not isinstance(given, Mapping) or given.get("type") not in (None, "", "function"):
        return given
    function = dict(_function(given))
    for key in _SCHEMA_KEYS:
        if isinstance(function.get(key), Mapping):
            with suppress(ConstraintError):  # Reading the tool raises it again, with the tool's name.
                function[key] = json.loads(without_nulls(bounds.written(function[key], "schema"), of_tool=True))
    return {"function": function}


def _from_custom(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The function for a custom tool. Anthropic's API gives that type to an ordinary function, which has a schema."""
    if "custom" in given:
        raise ArgumentError('a custom tool must have the Responses API\'s form, with its "name" beside its "type"')
    if any(given.get(key) is not None for key in _SCHEMA_KEYS) and not given.get("format"):
        return {**given, "type": "function"}
    match given.get("format"):
        case None | {"type": "text"}:
            rules = {}
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            rules = {_SYNTAXES[syntax]: definition}
        case other:
            raise ArgumentError(
                f'the "format" of the custom tool {given.get("name")!r:.80} must be {{"type": "text"}}, or {{"type": '
                f'"grammar", "syntax": "lark" or "regex", "definition": ...}}, not {other!r:.80}'
            )
    schema = {"type": "object", "properties": {INPUT: {"type": "string", **rules}}, "required": [INPUT]}
    return {"name": given.get("name"), "description": given.get("description"), "parameters": schema}


def _describe_grammar(node: dict[str, Any]) -> None:
    """Moves a string's grammar into its description, since many chat templates show no keyword that they don't know."""
    for keyword, words in _GRAMMAR_WORDS.items():
        if keyword in node:
            node["description"] = f"{node.get('description', '')}\n{words}\n{node.pop(keyword)}".strip("\n")


def _function(given: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = given.get("function")
    return inner if isinstance(inner, Mapping) else given


def _tool(index: int, given: object) -> Tool:
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        raise ArgumentError(
            f'tool {index} must be a function, a class, or a dict of the type "function" or "custom", not {given!r:.80}'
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
    is_function = functions.is_function(schema)
    try:
        described = functions.parameters(schema) if is_function else schema
        parameters = resolve(described if isinstance(described, JsonSchema) else JsonSchema(described))
    except ConstraintError as error:
        raise ConstraintError(f"tool {name!r}: {error}") from None
    if parameters.adapter and not description and is_function:
        description = functions.description(schema)
    elif parameters.adapter and not description:
        generic = next(iter(generic_parts(schema)), None)  # A generic model's docstring stays with its own class.
        description = _schema(parameters).get("description") or inspect.cleandoc((generic and generic.__doc__) or "")
    return Tool(name, bounds.bounded_text(description, f"description of the tool {name!r}"), parameters, schema)


def _schema(parameters: Constraint) -> Any:
    """A tool's schema for the prompt. A type's keywords move to the root, where chat templates look for properties."""
    root = json.loads(parameters.spec.text)
    if not parameters.spec.typed or not root.get("$ref", "").startswith("#/$defs/"):
        return root
    reference = root.pop("$ref")
    name, is_recursive = reference.removeprefix("#/$defs/"), parameters.spec.text.count(json.dumps(reference)) > 1
    definition = root["$defs"][name] if is_recursive else root["$defs"].pop(name)
    return {key: value for key, value in (definition | root).items() if value or key != "$defs"}


def _tool_name(tool: Any) -> str | None:
    """The name of a class or a function, or None. A generic's arguments follow its name: `Box[int]` is `Box_int`."""
    if functions.is_function(tool):
        return functions.name(tool)
    if get_origin(tool) is Annotated:
        return _tool_name(get_args(tool)[0])
    if not isinstance(get_origin(tool) or tool, type) or get_origin(tool) in (Union, UnionType):
        return None
    return "_".join(re.findall(r"\w+", _spelt(tool)))[:_LONGEST_NAME] if _is_generic(tool) else str(tool.__name__)


def _tool_names(tools: Sequence[Any]) -> list[str | None]:
    """Names each tool as `_tool_name` does, but numbers a generic whose name is taken. Raises `ArgumentError`."""
    found = [_tool_name(tool) for tool in tools]
    if "<lambda>" in found:
        index = found.index("<lambda>")
        raise ArgumentError(f'tool {index} is a lambda, which has no name; offer {{"name": ..., "parameters": it}}')
    owners = {own: tool for own, tool in zip(found, tools, strict=True) if not _is_generic(tool)}
    for index, (own, tool) in enumerate(zip(found, tools, strict=True)):
        if own and _is_generic(tool):
            candidates = (own if number == 1 else f"{own}_{number}" for number in count(1))
            found[index] = next(each for each in candidates if owners.setdefault(each, tool) == tool)
    return found


def _is_generic(tool: Any) -> bool:
    """Whether the tool has type arguments. Pydantic makes a class for each set of those, with them in its name."""
    return get_origin(tool) is not None or (isinstance(tool, type) and "[" in tool.__name__)


def _spelt(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _spelt(arguments[0])
    if origin in (Union, UnionType, Literal):
        return " or ".join(map(_spelt, arguments))
    if origin is not None:
        return " ".join(map(_spelt, (origin, *arguments)))
    if parts := generic_parts(kind):
        return " ".join(map(_spelt, parts))
    return "None" if kind is type(None) else str(getattr(kind, "__name__", kind))
