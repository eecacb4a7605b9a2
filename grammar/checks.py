"""The final check. Masks can miss a rule, so a finished answer is held to the caller's own constraint."""

import functools
import json
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import extend
from referencing import Registry
from referencing.exceptions import Unresolvable

from maskloop import limits
from maskloop.errors import AnswerError, ConstraintError
from maskloop.grammar import schema
from maskloop.grammar.bounds import pointer
from maskloop.protocols import GrammarSpec

Check = Callable[[str], Any]
Errors = Iterator[ValidationError]

_TOO_SLOW = f"matching the answer against a pattern took over {limits.PATTERN_SECONDS:g} s; simplify the pattern"


@functools.lru_cache(limits.WORKER_GRAMMARS)
def for_spec(spec: GrammarSpec) -> Check:
    """Raises `ConstraintError` if a schema or a regex is malformed. Masks enforce the other kinds in full."""
    return {"schema": _for_schema, "regex": _for_regex}.get(spec.kind, lambda _: str)(spec.text)


def _for_regex(pattern: str) -> Check:
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ConstraintError(f"the regex doesn't compile: {error}") from None

    def check(text: str) -> str:
        try:
            if compiled.fullmatch(text, timeout=limits.PATTERN_SECONDS, concurrent=True):
                return text
        except TimeoutError:
            raise AnswerError(_TOO_SLOW, text) from None
        raise AnswerError("the answer doesn't match the regex", text)

    return check


def _for_schema(source: str) -> Check:
    root = json.loads(source)
    draft = schema.verify(root)
    # Where it meets "$schema", jsonschema goes back to its stock keywords.
    for _, node in schema.walk(root):
        node.pop("$schema", None)
    return functools.partial(_check_json, root, draft)


def _check_json(root: Any, draft: type[Validator], text: str) -> Any:
    try:
        value = json.loads(text)
        # Parsed JSON can hold what no program can use: half a surrogate pair, or a float past the largest.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise AnswerError(f"the answer is not usable JSON: {error}", text) from None
    # With an empty registry, jsonschema fetches nothing.
    validator = extend(draft, _Keywords().table())(  # type: ignore[no-untyped-call]
        root, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
    )
    try:
        breach = best_match(validator.iter_errors(value))
    except TimeoutError:
        raise AnswerError(_TOO_SLOW, text) from None
    except RecursionError:
        raise AnswerError("the answer or its schema is nested too deeply to check", text) from None
    except Unresolvable as error:
        raise AnswerError(f"the answer can't be checked: {error.ref!r} doesn't resolve", text) from None
    if breach is not None:
        place = pointer("", *breach.absolute_path) or "the root"
        raise AnswerError(f'answer at {place} breaks "{breach.validator}": {breach.message[:300]}', text)
    return value


class _Keywords:
    """Replaces the keywords that jsonschema runs on `re`, which can hold the GIL for ever, or on floats."""

    def __init__(self) -> None:
        self._seconds_left = limits.PATTERN_SECONDS

    def table(self) -> dict[str, Callable[..., Errors]]:
        return {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": self._multiple_of,
        }

    def _search(self, pattern: str, text: str) -> bool:
        started = time.monotonic()
        found = regex.search(pattern, text, timeout=max(self._seconds_left, 0), concurrent=True)
        self._seconds_left -= time.monotonic() - started
        return found is not None

    def _pattern(self, validator: Any, pattern: str, value: Any, node: schema.Node) -> Errors:
        if isinstance(value, str) and not self._search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, rules: schema.Node, value: Any, node: schema.Node) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, rule in rules.items():
                if self._search(pattern, key):
                    yield from validator.descend(value[key], rule, path=key, schema_path=pattern)

    def _additional_properties(self, validator: Any, rule: Any, value: Any, node: schema.Node) -> Errors:
        patterns = node.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key in node.get("properties", ()) or any(self._search(pattern, key) for pattern in patterns):
                continue
            if rule is False:
                yield ValidationError(f"the key {key!r} is not allowed")
            else:
                yield from validator.descend(value[key], rule, path=key)

    def _multiple_of(self, validator: Any, step: float, value: Any, node: schema.Node) -> Errors:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value} is not a multiple of {step}")
