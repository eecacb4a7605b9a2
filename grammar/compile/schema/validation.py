"""The final check of a value against nodes. It is the only module that imports jsonschema, or extends it."""

from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend

from maskloop.grammar.compile.regular.pattern import Pattern
from maskloop.grammar.compile.schema.documents import LARK, REGEX
from maskloop.grammar.compile.schema.nodes import DEPENDENCIES, Node
from maskloop.grammar.spec.bounds import pointer
from maskloop.types import QUOTE_KEYWORD

Errors = Iterator[ValidationError]

_first_errors: ContextVar[dict[tuple[Node, int], Any]] = ContextVar("first_errors")
"""One check's results by node and value. Without them, jsonschema takes exponential time on a recursive union."""

_source: ContextVar[str | None] = ContextVar("source")
"""The text that quotes must be pieces of. With none, a quote is any string."""


class Violation(NamedTuple):
    path: tuple[str | int, ...]
    """The path to the part of the value that must change."""
    keyword: str
    nearness: tuple[bool, int]
    """Ranks the branches of a union: the value was most likely meant for the one where this is greatest."""
    limit: Any
    """The keyword's value."""


def breach(root: Node, value: object, source: str | None = None) -> str | None:
    """What is wrong with the value, if anything. Raises `TimeoutError` if a pattern backtracks for too long."""
    if (error := _error(root, value, source)) is None:
        return None
    place, node = pointer("", *error.absolute_path) or "the root", error.schema
    if node.get("type") == []:
        return f"answer at {place} is not allowed by {node!r}"
    rule = node.rule(error.validator)
    return f'answer at {place} breaks "{rule.keyword}" (at {rule.pointer} in the schema): {error.message[:300]}'


def fault(node: Node, value: object, source: str | None) -> Violation | None:
    """Finds the same error as `breach`, as data for a repair."""
    if (error := _error(node, value, source)) is None:
        return None
    repeat = _first_repeat(error.instance) if error.validator == "uniqueItems" else []
    return Violation((*error.absolute_path, *repeat), error.validator, _nearness(error), error.validator_value)


def identity(value: object) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0 are, but true is neither."""
    if isinstance(value, dict):
        return frozenset((key, identity(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def _error(root: Node, value: object, source: str | None) -> Any:
    fresh, given = _first_errors.set({}), _source.set(source)
    try:
        return _first_error(_Validator(root), root, value)
    finally:
        _first_errors.reset(fresh)
        _source.reset(given)


def _nearness(error: Any) -> tuple[bool, int]:
    return error.validator not in ("type", "const", "enum"), len(error.path)


def _first_repeat(items: list[Any]) -> list[int]:
    """The index of the first item that repeats an earlier one, in a list that is empty if there is none."""
    places: dict[Hashable, int] = {}
    return next(([at] for at, item in enumerate(items) if places.setdefault(identity(item), at) != at), [])


def _unique_items(validator: Any, wanted: bool, value: Any, node: Node) -> Errors:
    """Takes linear time, where jsonschema's own check compares every pair of objects."""
    if wanted and isinstance(value, list) and _first_repeat(value):
        yield ValidationError(f"{value!r:.200} has non-unique elements")


def _first_error(validator: Any, node: Node, value: object) -> Any:
    known = _first_errors.get()
    if (node, id(value)) not in known:
        known[node, id(value)] = next(validator.descend(value, node), None)
    return known[node, id(value)]


def _any_of(validator: Any, branches: list[Node], value: Any, node: Node) -> Errors:
    """Reports the error of the branch that came nearest."""
    if all(_first_error(validator, branch, value) for branch in branches):
        errors = (_first_error(validator, branch, value) for branch in branches)
        yield ValidationError.create_from(max(errors, key=_nearness))


def _one_of(validator: Any, branches: list[Node], value: Any, node: Node) -> Errors:
    holding = [branch.pointer for branch in branches if _first_error(validator, branch, value) is None]
    if len(holding) > 1:
        yield ValidationError(f"it fits both {holding[0]} and {holding[1]}")
    yield from _any_of(validator, branches, value, node)


def _pattern(validator: Any, pattern: Pattern, value: Any, node: Node) -> Errors:
    if isinstance(value, str) and not pattern.matches(value):
        yield ValidationError(f"{value!r:.200} does not match {pattern.source!r}")


def _grammar(validator: Any, grammar: Pattern, value: Any, node: Node) -> Errors:
    if isinstance(value, str) and not grammar.matches(value):
        yield ValidationError(f"{value!r:.200} does not fit the grammar")


def _quote(validator: Any, _: bool, value: Any, node: Node) -> Errors:
    if isinstance(value, str) and (source := _source.get()) is not None and not (value and value in source):
        yield ValidationError(f"{value!r:.200} is not a piece of the source")


def _multiple_of(validator: Any, step: float, value: Any, node: Node) -> Errors:
    """Divides as decimals, since in floats 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _pattern_properties(validator: Any, rules: dict[Pattern, Node], value: Any, node: Node) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, rule in rules.items():
            if pattern.matches(key):
                yield from validator.descend(value[key], rule, path=key)


def _other_properties(validator: Any, rule: Node, value: Any, *nodes: Node) -> Errors:
    """Applies `rule` to each key that none of the nodes names."""
    for key in value if isinstance(value, dict) else ():
        if not any(_names(node, key) for node in nodes):
            yield from validator.descend(value[key], rule, path=key)


def _unevaluated_properties(validator: Any, rule: Node, value: Any, node: Node) -> Errors:
    applied = list(_applied(validator, node, value)) if isinstance(value, dict) else []
    if not any("additionalProperties" in n or ("unevaluatedProperties" in n and n is not node) for n in applied):
        yield from _other_properties(validator, rule, value, *applied)


def _names(node: Node, key: str) -> bool:
    return key in node.get("properties", ()) or any(p.matches(key) for p in node.get("patternProperties", ()))


def _applied(validator: Any, node: Node, value: dict[str, Any]) -> Iterator[Node]:
    """`node`, and the subschemas under it that apply to the same value and hold."""

    def holds(inner: Node) -> bool:
        return _first_error(validator, inner, value) is None

    inner = [part for keyword in ("allOf", "anyOf", "oneOf") for part in node.get(keyword, ())]
    inner += [part for keyword in DEPENDENCIES for key, part in node.get(keyword, {}).items() if key in value]
    if "if" in node:
        inner += [node[key] for key in (("if", "then") if holds(node["if"]) else ("else",)) if key in node]
    yield node
    for part in filter(holds, inner):
        yield from _applied(validator, part, value)


_Validator = extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    dict.fromkeys(DEPENDENCIES, Draft202012Validator.VALIDATORS["dependentSchemas"])
    | {
        "anyOf": _any_of,
        "oneOf": _one_of,
        "pattern": _pattern,
        "format": _pattern,
        REGEX: _pattern,
        LARK: _grammar,
        "multipleOf": _multiple_of,
        QUOTE_KEYWORD: _quote,
        "uniqueItems": _unique_items,
        "patternProperties": _pattern_properties,
        "additionalProperties": _other_properties,
        "unevaluatedProperties": _unevaluated_properties,
    },
)
