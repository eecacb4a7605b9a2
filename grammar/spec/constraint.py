"""Turns a request's `output` into a spec for the compiler. It runs in the caller's process, in linear time."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, get_args

import pydantic

from maskloop.errors import AnswerError, ConstraintError
from maskloop.grammar.compile.schema import documents
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.spec import bounds, decimals
from maskloop.grammar.spec.pytypes import narrowing, pydantic_internals
from maskloop.grammar.spec.pytypes.schema import json_schema
from maskloop.process import throttle
from maskloop.types import Choice, Gbnf, Json, JsonSchema, Lark, Regex, StructuralTag, Whitespace

# Each pattern steps over the parts of its language in which a bracket is only a character.
_ESCAPE_OR_CLASS = r"\\.|\[(?:[^\]\\]++|\\.)*+\]?"
_BRACKETS = {
    "regex": re.compile(rf"{_ESCAPE_OR_CLASS}|[()]", re.DOTALL),
    "gbnf": re.compile(rf"{_ESCAPE_OR_CLASS}|{bounds.QUOTED_STRING}|#[^\n]*|[()]", re.DOTALL),
    "lark": re.compile(rf"{bounds.QUOTED_STRING}|(?://|#)[^\n]*|/(?:[^/\\\n]++|\\.)*+/?|[()\[\]{{}}]", re.DOTALL),
}
_BETWEEN_VALUES = re.compile(rf"({bounds.QUOTED_STRING})|[,:]")


@dataclass(frozen=True)
class Constraint:
    spec: GrammarSpec
    adapter: pydantic.TypeAdapter[Any] | None = None
    meanings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What the options of a choice stand for. They are for the prompt alone, so they are not in the spec."""

    def value(self, text: str) -> Any:
        """Converts an answer that has passed its grammar's check to the caller's type. Raises `AnswerError`."""
        if self.adapter is None:
            return json.loads(text) if self.spec.kind == "schema" else text
        try:
            if decimals.MARK in self.spec.text:
                return decimals.validate(self.adapter, text, json.loads(self.spec.text))
            return self.adapter.validate_json(text)
        except Exception as error:  # Pydantic lets a validator's TypeError, and the like, through.
            raise AnswerError(f"Pydantic rejects the answer: {error}", text) from error

    def options(self) -> dict[str, str]:
        """Maps each possible answer to its option, for a choice or an enum of strings. Otherwise it is empty."""
        if self.spec.kind == "choice":
            return {option: option for option in json.loads(self.spec.text)}
        root = json.loads(self.spec.text) if self.spec.kind == "schema" and '"enum"' in self.spec.text else {}
        is_only_enum = isinstance(root, dict) and not root.keys() & documents.RULES - {"enum", "type"}
        listed = root.get("enum") if is_only_enum else None
        if not isinstance(listed, list) or not all(isinstance(option, str) for option in listed):
            return {}
        return {json.dumps(option, ensure_ascii=False): option for option in listed}

    def description(self, *, always: bool, spaced: bool = False) -> str | None:
        """Describes the constraint for the prompt. Unless `always`, only one with descriptions or labels needs it.
        `spaced` writes a schema as templates write those of tools, with a space after each comma and colon."""
        kind, text = self.spec.kind, self.spec.text
        if kind == "choice" and self.meanings:
            meant = {option: f" for: {meaning}" for option, meaning in self.meanings.items()}
            lines = (f'Answer "{option}"{meant.get(option, "")}' for option in json.loads(text))
            return "Answer with exactly one option.\n" + "\n".join(lines)
        if kind == "choice":
            return "Answer with exactly one of these options:\n" + "\n".join(json.loads(text))
        if kind == "schema" and (always or '"description":' in text):
            nodes = list(documents.walk(root := json.loads(text)))
            if always or any(node.get("description") for node in nodes):
                if self.spec.typed and [node for node in nodes if node.pop(documents.EXTENSION, None)]:
                    text = bounds.written(root, "schema")
                text = _BETWEEN_VALUES.sub(lambda found: found[1] or found[0] + " ", text) if spaced else text
                return f"Answer with JSON that fits this JSON Schema:\n{text}"
        return f"Answer with text that fits this {kind}:\n{text}" if always else None


class TypeSchema(JsonSchema):
    """The schema that another process made from a Python type. It is enforced as that type's would be."""


def resolve(output: object) -> Constraint:
    """Raises `ConstraintError` for anything that isn't a constraint within the limits."""
    match output:
        case JsonSchema():
            return _json_schema(output)
        case Json():
            return _json_schema(JsonSchema({}))
        case Regex(re.Pattern() as compiled):
            return _source("regex", narrowing.with_flags(compiled))
        case Regex(pattern):
            return _source("regex", pattern)
        case Gbnf(text):
            return _source("gbnf", text)
        case Lark(text):
            return _source("lark", text)
        case Choice(options):
            return _choice(options)
        case StructuralTag(tag):
            if isinstance(tag, pydantic.BaseModel):
                tag = tag.model_dump(mode="json")
            return Constraint(GrammarSpec("structural tag", bounds.normalised(tag, "structural tag")))
        case str() | bytes() | list() | tuple() | set() | re.Pattern():
            raise ConstraintError(
                f"output can't be a bare {type(output).__name__}; "
                "wrap it in JsonSchema, Regex, Choice, Gbnf or Lark to say what it is"
            )
        case PurePath() | pydantic.BaseModel():
            hint = "JsonSchema(path.read_bytes())" if isinstance(output, PurePath) else "its class"
            raise ConstraintError(f"output can't be a {type(output).__name__} object; pass {hint}")
        case type() if output in (Json, JsonSchema, Regex, Gbnf, Lark, Choice, StructuralTag):
            raise ConstraintError(f"output is the class {output.__name__}; pass {output.__name__}(...)")
        case _:
            return _json_schema(JsonSchema(output))


def _json_schema(output: JsonSchema) -> Constraint:
    if output.whitespace not in get_args(Whitespace):
        raise ConstraintError(f'whitespace must be "fixed" or "flexible", not {output.whitespace!r}')
    source, adapter = output.schema, None
    if not isinstance(source, Mapping | bool | str | bytes):
        try:
            adapter = pydantic_internals.adapter(source)
            source = json_schema(adapter)
        except ConstraintError:
            raise
        except Exception as error:
            wanted = "a constraint, a JSON Schema, or a type that Pydantic can describe"
            raise ConstraintError(f"output must be {wanted}: {error}") from error
    text = bounds.written(documents.unwrapped(bounds.parsed(source, "schema")), "schema")
    if isinstance(output, TypeSchema):
        _check_type_schema(json.loads(text))
    typed = adapter is not None or isinstance(output, TypeSchema)
    text = text if typed else documents.without_nulls(text)
    spec = GrammarSpec("schema", text, bool(output.extra_keys), output.whitespace, typed=typed)
    return Constraint(spec, adapter)


def _check_type_schema(root: object) -> None:
    """Refuses what the readers of a type's schema take for granted."""
    if not isinstance(root, dict):
        documents.refuse("", "the schema of a Python type must be an object")
    if not all(isinstance(node.get(documents.EXTENSION, {}), dict) for node in documents.walk(root)):
        documents.refuse("", f'each "{documents.EXTENSION}" must be an object')
    defined = [f"#/$defs/{path[1]}" for path, _ in documents.children(root) if path[0] == "$defs"]
    if not isinstance(reference := root.get("$ref", ""), str) or (
        reference.startswith("#/$defs/") and reference not in defined
    ):
        documents.refuse("/$ref", 'it must name one of the "$defs"')


def _choice(options: object) -> Constraint:
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise ConstraintError(f"a choice takes a list of strings, not one {type(options).__name__}")
    listed = list(options)
    if not listed:
        raise ConstraintError("the choice has no options, so no answer can match; add one")
    for option in listed:
        throttle.spend()
        if not isinstance(option, str):
            raise ConstraintError(f"the choice's option {option!r} is not a string; for values, use Literal")
    if isinstance(options, set | frozenset):
        listed.sort()  # A set's order differs from one process to the next, and with it the prompt would.
    spec = GrammarSpec("choice", bounds.written(list(dict.fromkeys(listed)), "choice"))
    return Constraint(spec, meanings=_meanings(options) if isinstance(options, Mapping) else {})


def _meanings(options: Mapping[str, Any]) -> dict[str, str]:
    for option, meaning in options.items():
        if not isinstance(meaning, str | None):
            raise ConstraintError(
                f"the choice's description of {option!r:.80} must be a string or None, not {meaning!r:.80}; "
                "for the keys alone, pass list(options)"
            )
    bounds.written(options, "choice")
    return {option: " ".join(meaning.split()) for option, meaning in options.items() if meaning}


def _source(kind: Literal["regex", "gbnf", "lark"], source: object) -> Constraint:
    what = "regex" if kind == "regex" else "grammar"
    text = bounds.bounded_text(source, what)
    if "\0" in text:
        raise ConstraintError(f"the {what} holds a NUL character at position {text.index(chr(0))}; remove it")
    bounds.check_nesting(_BRACKETS[kind], text, what)
    return Constraint(GrammarSpec(kind, text))
