"""A constraint as plain data. A Python type stays with the client, which sends the schema that it made of it."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from maskloop.grammar.spec.constraint import Constraint, TypeSchema
from maskloop.types import Choice, Gbnf, JsonSchema, Lark, Regex, StructuralTag, Whitespace
from maskloop.wire import Json


class _Written(BaseModel):
    model_config = ConfigDict(extra="forbid")


class WrittenSchema(_Written):
    kind: Literal["schema"]
    text: str
    extra_keys: bool = False
    whitespace: Whitespace = "fixed"
    typed: bool = False

    def output(self) -> JsonSchema:
        kind = TypeSchema if self.typed else JsonSchema
        return kind(self.text, extra_keys=self.extra_keys, whitespace=self.whitespace)


class WrittenChoice(_Written):
    kind: Literal["choice"]
    options: Annotated[dict[str, str | None], Field(fail_fast=True)]

    def output(self) -> Choice:
        return Choice(self.options)


class WrittenText(_Written):
    kind: Literal["regex", "gbnf", "lark", "structural tag"]
    text: str

    def output(self) -> object:
        return {"regex": Regex, "gbnf": Gbnf, "lark": Lark, "structural tag": StructuralTag}[self.kind](self.text)


WrittenConstraint = Annotated[WrittenSchema | WrittenChoice | WrittenText, Field(discriminator="kind")]


def write_constraint(constraint: Constraint) -> Json:
    """Resolving the `output()` of what this gives makes the same constraint, without its adapter."""
    spec = constraint.spec
    if spec.kind == "choice":
        return {"kind": "choice", "options": {name: constraint.meanings.get(name) for name in json.loads(spec.text)}}
    names = WrittenSchema.model_fields if spec.kind == "schema" else WrittenText.model_fields
    return {name: getattr(spec, name) for name in names}
