"""Lowers a schema, a regex, a choice, GBNF, Lark or tools to a grammar for xgrammar. It needs no xgrammar itself."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile import gbnf
from maskloop.grammar.compile.lark import lowering as lark
from maskloop.grammar.compile.regular.writing import RuleWriter, wide_states
from maskloop.grammar.compile.rules import Lowered, NeedsModelError, Rules
from maskloop.grammar.compile.schema import lowering as schemas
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
        return schemas.lower(spec)
    rules, exact, slow = Rules(), True, None
    if spec.kind == "regex":
        pattern, writer = checks.regex(spec), RuleWriter(rules)
        if pattern.automaton is None:
            root, exact = rules.rule(writer.tree(pattern.tree)), pattern.exact_as_rules
            slow = "the regex is too large for an automaton"
        else:
            root, exact = writer.automaton(pattern.automaton), pattern.exact
            if wide_states(pattern.automaton) > limits.SLOW_STATES:
                slow = "the regex counts many characters of free text"
    elif spec.kind == "choice":
        root = rules.words([(option, ()) for option in json.loads(spec.text)])
    else:
        root = gbnf.GbnfParser(spec.text, RuleWriter(rules), tokens).root()
    finished = rules.finish(root)
    if not finished.used:
        why = "; look for an empty class, or a rule that recurses with no base case" if spec.kind == "gbnf" else ""
        raise ConstraintError(f"the {'grammar' if why else spec.kind} matches nothing{why}")
    whole, warnings = (Rule("", spec.kind),), (f"masks will be slow, since {slow}",) if slow else ()
    return Lowered(finished.text, whole if exact else (), () if exact else whole, warnings)


def vet(spec: GrammarSpec) -> None:
    """Raises `ConstraintError` for the faults that need no model or xgrammar to find."""
    if spec.kind in KINDS:
        with suppress(NeedsModelError):
            lower(spec)


def lower_parts(source: str, tokens: Sequence[bytes] | None) -> str:
    """Replaces the schemas, regexes and Lark grammars in a structural tag with grammars of our own."""
    tag = json.loads(source)
    pending = [tag]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and (grammar := _own_grammar(node, tokens)):
            node.clear()
            node |= {"type": "grammar", "grammar": grammar}
        elif isinstance(node, dict | list):
            pending.extend(node.values() if isinstance(node, dict) else node)
    return json.dumps(tag, ensure_ascii=False)


def _own_grammar(node: dict[str, Any], tokens: Sequence[bytes] | None) -> str | None:
    """Our grammar for one part of a structural tag. A part is known by its keys, since its "type" may be left out."""
    if node.get("syntax") == "lark" and isinstance(node.get("grammar"), str):
        return lower(GrammarSpec("lark", node["grammar"]), tokens).grammar
    is_schema, is_regex = "json_schema" in node, isinstance(node.get("pattern"), str)
    if not (is_schema or is_regex):
        return None
    unsafe = {name: bool(node.get(name)) for name in ("any_order", "excludes")}
    unsafe |= {"style": node.get("style", "json") != "json", "type": node.get("type") == "qwen_xml_parameter"}
    if name := next((name for name, is_set in unsafe.items() if is_set), None):
        raise ConstraintError(
            f'the structural tag has "{name}": {json.dumps(node[name])}, for which xgrammar drops rules; leave it out'
        )
    if is_regex:
        return schemas.fully_masked(lower(GrammarSpec("regex", node["pattern"])))
    spaces = node.get("max_whitespace_cnt")
    return schemas.embedded(node["json_schema"], max(spaces, 0) if isinstance(spaces, int) else limits.WHITESPACE_RUN)
