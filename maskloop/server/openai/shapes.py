"""The many fields in which a request can give a constraint. One that is given is enforced, or refused."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from pydantic import Field

from maskloop.grammar.compile.schema.documents import RULES
from maskloop.grammar.spec import bounds
from maskloop.server.bodies import OFF, Items, Json, Part, Unsupported
from maskloop.server.faults import HttpError, invalid
from maskloop.types import Choice, Gbnf, JsonSchema, Lark, Regex, StructuralTag

AN_OBJECT = JsonSchema({"type": "object"})

_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)


def _grammar(text: str) -> Gbnf | Lark:
    return Gbnf(text) if _GBNF_RULE.search(text) else Lark(text)


def _tag(tag: object) -> StructuralTag:
    """vLLM also takes xgrammar's older form, of "structures" and "triggers"."""
    if isinstance(tag, str):
        tag = bounds.parsed(tag, "structural tag")
    if isinstance(tag, dict) and "format" not in tag and isinstance(structures := tag.get("structures"), list):
        if not all(isinstance(each, dict) and each.keys() >= {"begin", "schema", "end"} for each in structures):
            raise invalid("structures", 'must each have a "begin", a "schema" and an "end"')
        tags = [
            {
                "begin": each["begin"],
                "content": {"type": "json_schema", "json_schema": each["schema"]},
                "end": each["end"],
            }
            for each in structures
        ]
        tag = {"format": {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}}
    return StructuralTag(tag)


class StructuredOutputs(Part):
    unsupported: ClassVar[Unsupported] = {"whitespace_pattern": OFF}
    kinds: ClassVar[dict[str, Callable[[Any], object]]] = {
        "json": JsonSchema,
        "regex": Regex,
        "choice": Choice,
        "grammar": _grammar,
        "structural_tag": _tag,
    }

    json_: Json | bool | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: Json | str | None = None

    def constraints(self) -> Iterator[tuple[str, object]]:
        self.refuse_unsupported("structured_outputs.")
        for name in (self.model_extra or {}).keys() - self.unsupported.keys():
            if not name.startswith(("disable_", "_")):
                raise invalid(f"structured_outputs.{name:.60}", f"is not one of {', '.join(self.kinds)} or json_object")
        for name, kind in self.kinds.items():
            if (value := getattr(self, "json_" if name == "json" else name)) is not None:
                yield f"structured_outputs.{name}", kind(value)
        if self.json_object:
            yield "structured_outputs.json_object", AN_OBJECT


class Shaped(Part):
    response_format: Json | None = None
    structured_outputs: StructuredOutputs | None = None
    grammar: str | None = None
    json_schema: Json | bool | str | None = None
    guided_json: Json | bool | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def output(self, **formats: Json | None) -> object:
        """`formats` are more fields that are like `response_format`."""
        found = dict(self.structured_outputs.constraints() if self.structured_outputs else ())
        for name, wanted in {"response_format": self.response_format, **formats}.items():
            if wanted and (constraint := _format(name, wanted)) is not None:
                found[name] = constraint
        kinds: dict[str, Callable[[Any], object]] = {"grammar": Gbnf, "json_schema": JsonSchema}
        kinds |= {f"guided_{name}": StructuredOutputs.kinds[name] for name in ("json", "regex", "choice", "grammar")}
        for name, kind in kinds.items():
            if (value := getattr(self, name)) not in (None, ""):
                found[name] = kind(value)
        if len(found) > 1:
            raise HttpError(400, "invalid_value", f"the request has more than one constraint: {', '.join(found)}")
        return next(iter(found.values()), None)


def _format(place: str, wanted: Json) -> object:
    """The schema may be nested, as OpenAI's chat has it, or beside the type, as its responses and llama.cpp do."""
    kind, holder = wanted.get("type"), wanted.get("json_schema")
    schemas = [each["schema"] for each in (wanted, holder) if isinstance(each, dict) and each.get("schema") is not None]
    if isinstance(holder, dict) and not holder.keys() & {"schema", "parameters"} and holder.keys() & RULES:
        schemas.append(holder)
    if kind in ("json_object", "json_schema") and (stray := sorted(wanted.keys() & RULES - {"type"})):
        raise invalid(f"{place}.{stray[0]}", 'is part of a schema, which goes in "schema"')
    if len(schemas) > 1 and schemas[0] != schemas[1]:
        raise invalid(place, "has two different schemas; keep one")
    if kind in ("json_schema", "json_object") and schemas:
        return AN_OBJECT if kind == "json_object" and schemas[0] in ({}, True) else JsonSchema(schemas[0])
    if kind == "json_schema" or (kind == "json_object" and holder):
        raise invalid(place, 'has no schema; give {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}')
    if kind == "json_object":
        return AN_OBJECT
    if kind == "structural_tag":
        return _tag(wanted)
    if kind != "text" or schemas:
        known = '"text" with no schema, "json_object", "json_schema" or "structural_tag"'
        raise invalid(f"{place}.type", f"must be {known}, not {json.dumps(kind):.60}")
    return None
