"""Pydantic reads a JSON number as a float before it makes a `Decimal`. From a string, it keeps every digit.

So a number that can only be a `Decimal` is put in quotes. One that a union might then take as text stays a number,
and is validated by a copy of the type's validator that looks its digits up.
"""

import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import pydantic
from pydantic_core import core_schema

from maskloop.grammar.compile.schema.documents import EXTENSION
from maskloop.grammar.spec.pytypes.pydantic_internals import NOT_SCHEMAS, changed_validator

MARK = f'"{EXTENSION}":{{"decimal":true'
"""The text of a schema contains this if its type has a `Decimal`."""

_NEVER_NUMERIC = ("date", "date-time", "time", "uuid", "uri", "email", "ipv4", "ipv6")

Candidates = list[list[dict[str, Any]]]
"""For each schema that may apply to a number's position, the branches of it that may take the number."""


class ExactFloat(float):
    """A number with a point or an exponent, which remembers its digits. It serves as `json`'s `parse_float`."""

    def __init__(self, digits: str) -> None:
        self.digits = digits


class _StandIns:
    """Floats that each stand for one `Decimal`, and for no other number in the answer."""

    def __init__(self) -> None:
        self.decimals: dict[float, Decimal] = {}
        self._floats: dict[str, float] = {}
        self._written: dict[float, set[str]] = {}

    def read(self, digits: str) -> ExactFloat:
        self._written.setdefault(float(digits), set()).add(digits)
        return ExactFloat(digits)

    def add(self, digits: str) -> float:
        """Returns the nearest float that no other number uses. The whole answer must have been `read` first."""
        if digits not in self._floats:
            near = float(digits)
            towards = 0.0 if abs(near) > 1 else math.inf
            while self._written.setdefault(near, {digits}) != {digits} or math.isinf(near):
                near = math.nextafter(near, towards)
            self._floats[digits], self.decimals[near] = near, Decimal(digits)
        return self._floats[digits]

    def look_up(self, value: object) -> Decimal:
        if type(value) is not float or value not in self.decimals:
            raise ValueError("it is not a number with a point")
        return self.decimals[value]


def validate(adapter: pydantic.TypeAdapter[Any], text: str, root: dict[str, Any]) -> Any:
    """Like `adapter.validate_json`, but it keeps every digit of a `Decimal`. `root` is the type's schema."""
    stand_ins = _StandIns()
    value = json.loads(text, parse_float=stand_ins.read)
    exact = json.dumps(_rewritten(value, root, partial(_for_pydantic, stand_ins)), ensure_ascii=False)
    if not stand_ins.decimals:
        return adapter.validate_json(exact)
    return changed_validator(adapter, lambda schema: _with_lookup(schema, stand_ins.look_up)).validate_json(exact)


def plain(value: object, root: object) -> Any:
    """Replaces each `ExactFloat` with a float, or with a string if it is a `Decimal` that no float can hold."""

    def number(digits: str, candidates: Candidates) -> str | float:
        is_decimal = any(_takes_decimal(leaf) for each in candidates for leaf in each)
        return digits if is_decimal and not _fits_a_float(digits) else float(digits)

    return _rewritten(value, root, number)


def _with_lookup(part: Any, look_up: Callable[[object], Decimal]) -> Any:
    """Copies part of a Pydantic core schema, so that each `Decimal`, and each union with one, tries `look_up` first."""
    if type(part) in (list, tuple):
        return type(part)(_with_lookup(each, look_up) for each in part)
    if not isinstance(part, dict):
        return part
    kind = part.get("type")
    kept = NOT_SCHEMAS if isinstance(kind, str) else ()
    copy: Any = {key: value if key in kept else _with_lookup(value, look_up) for key, value in part.items()}
    choices = [each[0] if isinstance(each, tuple) else each for each in part["choices"]] if kind == "union" else [part]
    if kind not in ("union", "decimal") or not any(map(_is_decimal, choices)):
        return copy
    ref = copy.pop("ref", None)
    bare = [{key: value for key, value in each.items() if key != "ref"} for each in choices if _is_decimal(each)]
    first = [core_schema.no_info_before_validator_function(look_up, each) for each in bare]
    return core_schema.union_schema([*first, copy], mode="left_to_right", ref=ref)


def _is_decimal(schema: dict[str, Any]) -> bool:
    """Whether a core schema is a `Decimal`, with or without validators around it."""
    while schema["type"].startswith("function-") and "schema" in schema:
        schema = schema["schema"]
    return bool(schema["type"] == "decimal")


def _for_pydantic(stand_ins: _StandIns, digits: str, candidates: Candidates) -> str | float:
    """What Pydantic is given for a number: a string or a stand-in if it may be a `Decimal`, and otherwise a float."""
    every = [leaf for each in candidates for leaf in each]
    rivals = [leaf for leaf in every if not _takes_decimal(leaf)]
    if len(rivals) == len(every):
        return float(digits)
    if not rivals:
        return digits
    may_be_float = any(leaf.get("type") == "number" for leaf in rivals) or any(
        not any(map(_takes_decimal, each)) and any("type" not in leaf for leaf in each) for each in candidates
    )
    return float(digits) if may_be_float and _fits_a_float(digits) else stand_ins.add(digits)


def _fits_a_float(digits: str) -> bool:
    return Decimal(repr(float(digits))) == Decimal(digits)


def _rewritten(document: object, root: Any, number: Callable[[str, Candidates], str | float]) -> Any:
    """Copies `document`, with each `ExactFloat` replaced by what `number` gives for it."""

    def leaves(node: Any, value: object) -> Iterator[dict[str, Any]]:
        """The branches that `value` may have taken."""
        if not isinstance(node, dict):
            yield from [{}] if node else []
        elif "$ref" in node:
            yield from leaves(root.get("$defs", {}).get(node["$ref"].rpartition("/")[2], root), value)
        elif branches := node.get("anyOf") or node.get("oneOf") or (node.keys() == {"allOf"} and node["allOf"]):
            # A lone "allOf" means that several fields read this one value.
            yield from (leaf for branch in branches for leaf in leaves(branch, value))
        elif not isinstance(value, dict) or _may_fit(node, value):
            yield node

    def rewritten(value: Any, nodes: list[Any]) -> Any:
        if isinstance(value, ExactFloat):
            digits = value.digits
            candidates = [[leaf for leaf in leaves(node, digits) if _may_take(leaf, digits)] for node in nodes]
            return number(digits, candidates)
        nodes = list({id(leaf): leaf for node in nodes for leaf in leaves(node, value)}.values())
        if isinstance(value, dict):
            objects = [node for node in nodes if node.get("type", "object") == "object"]
            return {key: rewritten(inner, [_member(node, key) for node in objects]) for key, inner in value.items()}
        if isinstance(value, list):
            arrays = [node for node in nodes if node.get("type", "array") == "array"]
            return [rewritten(item, [_item(node, index) for node in arrays]) for index, item in enumerate(value)]
        return value

    return rewritten(document, [root])


def _takes_decimal(node: dict[str, Any]) -> bool:
    return not node.get(EXTENSION, {}).keys().isdisjoint({"decimal", "numeral"})


def _may_take(node: dict[str, Any], digits: str) -> bool:
    """Whether a branch may take these digits, either as a number or in quotes."""
    if "const" in node or "enum" in node:
        return any(value in (digits, float(digits)) for value in _constants(node))
    is_text = node.get("type", "string") == "string" and node.get("format") not in _NEVER_NUMERIC
    return is_text or node.get("type") == "number"


def _constants(node: dict[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _may_fit(node: dict[str, Any], value: dict[str, Any]) -> bool:
    """Whether an object has a branch's required keys and constants, which is how the models of a union differ."""
    tags = ((value[key], rule) for key, rule in node.get("properties", {}).items() if key in value)
    fits = (tag in (_constants(rule) or [tag]) for tag, rule in tags if isinstance(rule, dict) and type(tag) is str)
    return all(key in value for key in node.get("required", ())) and all(fits)


def _member(node: dict[str, Any], key: str) -> Any:
    others = next(iter(node.get("patternProperties", {}).values()), node.get("additionalProperties", True))
    return node.get("properties", {}).get(key, others)


def _item(node: dict[str, Any], index: int) -> Any:
    prefix = node.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else node.get("items", True)
