"""A schema, a regex, a choice, GBNF or Lark, as a grammar for xgrammar. It needs no xgrammar itself."""

import json
from collections.abc import Sequence
from contextlib import suppress

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile import gbnf, token_names
from maskloop.grammar.compile.lark import lowering as lark
from maskloop.grammar.compile.lowered import Lowered
from maskloop.grammar.compile.regular.writing import Writer, wide_states
from maskloop.grammar.compile.rules import Rules
from maskloop.grammar.compile.schema import lowering
from maskloop.grammar.match import checks
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools import lowering as calls
from maskloop.types import Rule

KINDS = ("schema", "regex", "choice", "gbnf", "lark", "tools")


def lower(spec: GrammarSpec, tokens: Sequence[bytes] | None = None) -> Lowered:
    """`tokens` is the model's vocabulary, if there is one. Raises `ConstraintError`."""
    if spec.kind == "tools":
        return calls.lower(spec)
    if spec.kind == "lark":
        return lark.lower(spec.text, tokens)
    if spec.kind == "schema":
        spaces = limits.WHITESPACE_RUN if spec.whitespace == "flexible" else None
        return lowering.lower(checks.schema(spec), extra_keys=spec.extra_keys, spaces=spaces)
    rules, exact, slow = Rules(), True, None
    if spec.kind == "regex":
        root, exact, slow = _regex(spec, Writer(rules))
    elif spec.kind == "choice":
        root = rules.words([(option, ()) for option in json.loads(spec.text)])
    else:
        root = gbnf.root(spec.text, rules, tokens)
    finished = rules.finish(root)
    if not finished.used:
        why = "; look for an empty class, or a rule that recurses with no base case" if spec.kind == "gbnf" else ""
        raise ConstraintError(f"the {'grammar' if why else spec.kind} matches nothing{why}")
    whole, warnings = (Rule("", spec.kind),), (f"masks will be slow, since {slow}",) if slow else ()
    return Lowered(finished.text, whole if exact else (), () if exact else whole, warnings)


def vet(spec: GrammarSpec) -> None:
    """Raises `ConstraintError` for the faults that need no model or xgrammar to find."""
    if spec.kind in KINDS:
        with suppress(token_names.NeedsModelError):
            lower(spec)


def _regex(spec: GrammarSpec, writer: Writer) -> tuple[int, bool, str | None]:
    """Its rule, whether that is exact, and why it is slow."""
    pattern = checks.regex(spec)
    if pattern.automaton is None:
        root = writer.rules.rule(writer.tree(pattern.tree))
        return root, pattern.exact_as_rules, "the regex is too large for an automaton"
    is_slow = wide_states(pattern.automaton) > limits.SLOW_STATES
    slow = "the regex counts many characters of free text" if is_slow else None
    return writer.automaton(pattern.automaton), pattern.exact, slow
