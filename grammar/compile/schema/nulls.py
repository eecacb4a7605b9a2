"""Go, and some clients in other languages, write null for a keyword that a schema doesn't have."""

import json

from maskloop.grammar.compile.schema import documents
from maskloop.grammar.spec import bounds


def without_nulls(text: str, *, of_tool: bool = False) -> str:
    """A schema in compact JSON, as if such keywords had been left out.

    In a schema that a person wrote, a null "type" may mean the type "null", so it stays to be refused. Tools come
    from programs, which also write an empty string there.
    """
    if '":null' not in text and '"type":""' not in text:
        return text
    for schema in documents.walk(root := json.loads(text)):
        for key in [key for key, value in schema.items() if value is None and key not in ("const", "default", "type")]:
            del schema[key]
        if of_tool and schema.get("type") in (None, ""):
            schema.pop("type", None)
    return bounds.written(root, "schema")
