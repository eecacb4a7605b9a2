"""The final check: a finished answer is held to the caller's own constraint, whatever the masks made of it."""

import functools
import json
import re

from maskloop import limits
from maskloop.errors import AnswerError, ConstraintError
from maskloop.grammar.compile.regular import pattern
from maskloop.grammar.compile.schema import reading, validation
from maskloop.grammar.protocol import GrammarSpec


@functools.lru_cache(limits.WORKER_GRAMMARS)
def schema(spec: GrammarSpec) -> reading.ParsedSchema:
    """The parsed schema. Raises `ConstraintError` if it is malformed."""
    return reading.read(json.loads(spec.text), typed=spec.typed)


def regex(spec: GrammarSpec) -> pattern.Pattern:
    """The compiled regex. Raises `ConstraintError` if it is malformed."""
    try:
        return pattern.python(spec.text)
    except re.error as error:
        problem = error if error.pattern == spec.text else error.msg  # Offsets in a rewritten regex would mislead.
        raise ConstraintError(f"the regex doesn't compile: {problem}") from None


def check(spec: GrammarSpec, text: str, source: str | None = None, *, masked: bool = False) -> None:
    """Raises `AnswerError` if the text breaks a schema or a regex. Masks enforce every other kind in full."""
    try:
        if spec.kind == "schema":
            _check_json(schema(spec), text, source)
        elif spec.kind == "regex":
            compiled = regex(spec)
            # Skip a regex that the masks enforced exactly: a large one could only fail by backtracking too long.
            if not (masked and compiled.exact_as_rules) and not compiled.matches(text):
                raise AnswerError("the answer doesn't match the regex", text)
    except TimeoutError:
        problem = f"matching the answer against a pattern took over {limits.PATTERN_SECONDS:g} s; simplify the pattern"
        raise AnswerError(problem, text) from None


def _check_json(read: reading.ParsedSchema, text: str, source: str | None) -> None:
    try:
        value = json.loads(text)
        # Parsed JSON can hold what no program can use: half a surrogate pair, or a float past the largest.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise AnswerError(f"the answer is not usable JSON: {error}", text) from None
    try:
        breach = validation.breach(read.root, value, source)
    except RecursionError:
        breach = "the answer or its schema is nested too deeply to check"
    if breach:
        raise AnswerError(breach, text)
