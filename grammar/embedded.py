"""JSON Schemas inside structural tags and Lark grammars, replaced by grammars of our own.

Nothing marks where their JSON lies in the answer, so there is no final check. A rule that masks can't express is
therefore refused.
"""

import json
import re
from typing import Any

from maskloop.errors import ConstraintError
from maskloop.grammar.schema import lowering, reading
from maskloop.grammar.schema.documents import refuse

_LARK_PART = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|(?://|#)[^\n]*|/(?:[^/\\\n]++|\\.)*+/|(%json\s*)(?=\{)')


def in_structural_tag(source: str) -> str:
    tag = json.loads(source)
    pending = [tag]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and node.get("type") in ("json_schema", "qwen_xml_parameter"):
            _refuse_options(node)
            grammar = _grammar(node.get("json_schema"))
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
            except json.JSONDecodeError as error:
                raise ConstraintError(f"the schema after %json is not valid JSON: {error}") from None
            grammars[name := f"schema{len(grammars)}"] = _grammar(schema)
            pieces += [source[copied : part.start()], f"@{name} "]
            copied = position
    return "".join([*pieces, source[copied:]]), grammars


def _refuse_options(node: dict[str, Any]) -> None:
    options = {"style": node.get("style", "json") != "json", "type": node["type"] != "json_schema"}
    options |= {name: bool(node.get(name)) for name in ("any_order", "excludes")}
    if name := next((name for name, is_set in options.items() if is_set), None):
        raise ConstraintError(
            f'the structural tag has a schema with "{name}": {json.dumps(node[name])}, for which xgrammar drops rules; '
            "use plain JSON there"
        )


def _grammar(schema: object) -> str:
    lowered = lowering.lower(reading.read(schema), extra_keys=False, flexible=True)
    for rule in lowered.checked_after:
        refuse(
            rule.pointer,
            f'"{rule.keyword}" can\'t be enforced inside a structural tag or a Lark grammar; '
            "drop it, or pass the schema itself as the output",
        )
    return lowered.grammar
