"""The JSON Schemas, regexes and Lark grammars inside a structural tag, replaced by grammars of our own."""

import json
from collections.abc import Sequence
from typing import Any

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile import lowering
from maskloop.grammar.compile.schema import enclosed
from maskloop.grammar.protocol import GrammarSpec


def in_structural_tag(source: str, tokens: Sequence[bytes] | None) -> str:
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
    """A format is known by its keys, since xgrammar lets its "type" be left out."""
    if node.get("syntax") == "lark" and isinstance(node.get("grammar"), str):
        return lowering.lower(GrammarSpec("lark", node["grammar"]), tokens).grammar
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
        return enclosed.exact(lowering.lower(GrammarSpec("regex", node["pattern"])))
    spaces = node.get("max_whitespace_cnt")
    return enclosed.grammar(node["json_schema"], max(spaces, 0) if isinstance(spaces, int) else limits.WHITESPACE_RUN)
