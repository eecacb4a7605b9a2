"""The JSON Schemas and regexes inside structural tags, and the schemas in Lark, replaced by grammars of our own.

Nothing marks where their text lies in the answer, so there is no final check. A rule that masks can't express is
therefore refused. xgrammar renames their rules, so nothing can remember keys, and those keep the schema's order.
"""

import json
import re
from functools import partial
from typing import Any

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar import bounds, lowering
from maskloop.grammar.lowered import Lowered
from maskloop.grammar.schema import lowering as schemas
from maskloop.grammar.schema import reading, wrappers
from maskloop.protocols import GrammarSpec

_LARK_PART = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|(?://|#)[^\n]*|/(?:[^/\\\n]++|\\.)*+/|(%json\s*)(?=\{)')


def in_structural_tag(source: str) -> str:
    tag = json.loads(source)
    pending = [tag]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and (grammar := _own_grammar(node)):
            node.clear()
            node |= {"type": "grammar", "grammar": grammar}
        elif isinstance(node, dict | list):
            pending.extend(node.values() if isinstance(node, dict) else node)
    return json.dumps(tag, ensure_ascii=False)


def in_lark(source: str) -> tuple[str, dict[str, str]]:
    """The source with a reference in place of each schema, and the grammar that each names."""
    grammars: dict[str, str] = {}
    pieces, copied, position = [], 0, 0
    while part := _LARK_PART.search(source, position):
        position = part.end()
        if part[1]:
            try:
                schema, position = json.JSONDecoder().raw_decode(source, position)
            except (ValueError, RecursionError) as error:
                raise ConstraintError(f"the schema after %json is not valid JSON: {error}") from None
            bounds.written(schema, "schema")
            grammars[name := f"schema{len(grammars)}"] = _schema(schema, limits.WHITESPACE_RUN)
            pieces += [source[copied : part.start()], f"@{name} "]
            copied = position
    return "".join([*pieces, source[copied:]]), grammars


def _own_grammar(node: dict[str, Any]) -> str | None:
    """A format is known by its keys, since xgrammar lets its "type" be left out."""
    if node.get("syntax") == "lark" and in_lark(str(node.get("grammar")))[1]:
        raise ConstraintError('the structural tag has %json inside a Lark grammar; use a "json_schema" format for it')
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
        return _exact(lowering.lower(GrammarSpec("regex", node["pattern"])))
    spaces = node.get("max_whitespace_cnt")
    return _schema(node["json_schema"], max(spaces, 0) if isinstance(spaces, int) else limits.WHITESPACE_RUN)


def _schema(schema: object, spaces: int) -> str:
    read, writing = reading.read(wrappers.unwrapped(schema)), partial(schemas.Lowering, ordered=True)
    return _exact(schemas.lower(read, extra_keys=False, spaces=spaces, writing=writing))


def _exact(lowered: Lowered) -> str:
    if lowered.checked_after:
        raise ConstraintError(
            f"the rule {lowered.checked_after[0]} can't be enforced inside a structural tag or a Lark grammar; "
            "drop it, or pass that part alone as the output"
        )
    return lowered.grammar
