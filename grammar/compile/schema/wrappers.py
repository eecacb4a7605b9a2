"""A response format or a tool's definition holds a schema. Read as one itself, it would allow any value."""

from collections.abc import Mapping

from maskloop.grammar.compile.schema.documents import refuse
from maskloop.grammar.compile.schema.keywords import RULES

_HOLDERS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema", "inputSchema")


def unwrapped(document: object) -> object:
    """Raises `ConstraintError`."""
    for _ in _HOLDERS:
        if not isinstance(document, Mapping):
            break
        key = next((key for key in _HOLDERS if key in document), None)
        if key is None or (document.get("type") not in ("json_schema", "function") and document.keys() & RULES):
            break
        if not isinstance(document[key], Mapping | bool):
            refuse(f"/{key}", "this looks like a wrapper around a schema, so it must hold a JSON object here")
        document = document[key]
    return document
