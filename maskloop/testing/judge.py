"""Holds scripted answers to their real constraints. It works in this process, since a test's own are trusted.

xgrammar takes seconds to import, so it is used only where nothing lighter will do.
"""

import functools
import json
import random
from contextlib import suppress
from typing import TYPE_CHECKING

from maskloop.errors import AnswerError
from maskloop.grammar.compile import lowering
from maskloop.grammar.match import checks
from maskloop.grammar.protocol import BYTES, GrammarSpec
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools import parsing
from maskloop.types import ToolCall

if TYPE_CHECKING:
    from maskloop.grammar.compile.compiler import LoadedGrammar

(_STOP,) = BYTES.stop_ids
_CLOSERS = list(b'}]",):@.1nat')
_PRINTABLE = range(33, 127)
_WALKS = 40
_LONGEST_WALK = 2000


@functools.lru_cache(1024)
def vet(spec: GrammarSpec) -> None:
    """Raises `ConstraintError` if the constraint is malformed."""
    if spec.kind in lowering.KINDS:
        lowering.vet(spec)
    else:
        _grammar(spec)


def check(spec: GrammarSpec, text: str) -> list[ToolCall]:
    """Raises `AnswerError` unless the constraint accepts `text`. Gives the calls that it makes."""
    if spec.kind == "tools":
        return parsing.check(spec, text)
    if spec.kind in ("schema", "regex"):
        checks.check(spec, text)
    elif not (text in json.loads(spec.text) if spec.kind == "choice" else _grammar(spec).admits(text)):
        raise AnswerError(f"the scripted answer {text!r:.80} doesn't fit the {spec.kind}", text)
    return []


def example(constraint: Constraint) -> str:
    """Makes up a short answer, the same each time, for a simulation with no script. Raises `ConstraintError`."""
    spec = constraint.spec
    if spec.kind == "choice":
        return str(json.loads(spec.text)[0])
    for attempt in range(_WALKS):
        with suppress(AnswerError):
            check(spec, text := _walk(spec, attempt))
            constraint.value(text)
            return text
    raise AssertionError(f"found no answer for the {spec.kind} {spec.text!r:.80}; script one")


@functools.lru_cache(1024)
def _walk(spec: GrammarSpec, attempt: int) -> str:
    """The first walk closes whatever is open as soon as it can. Later ones wander more."""
    matcher, rng = _grammar(spec).matcher(), random.Random(attempt)
    while not matcher.terminated and len(matcher.tokens) < _LONGEST_WALK:
        wanders = rng.random() < attempt / _WALKS
        first = rng.sample(_PRINTABLE, len(_PRINTABLE)) if wanders else _CLOSERS
        if not any(map(matcher.accept, [_STOP] * bool(matcher.tokens) + [*first, *_PRINTABLE, *range(_STOP + 1)])):
            break
    return bytes(token for token in matcher.tokens if token != _STOP).decode(errors="replace")


@functools.lru_cache(256)
def _grammar(spec: GrammarSpec) -> "LoadedGrammar":
    from maskloop.grammar.compile.compiler import Compiler

    return Compiler(BYTES).compile(spec)
