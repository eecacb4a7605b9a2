"""Reads a folder of schemas with labelled instances: MaskBench's files, or one draft of the JSON-Schema-Test-Suite."""

import json
from pathlib import Path

SKIPPED = {"refRemote.json", "vocabulary.json", "format.json"}
"""The suite's files for what is refused on purpose, and for formats as mere annotations."""


def groups(folder):
    """Each schema's name, the schema, and its instances as (text, whether it is valid)."""
    for path in sorted(Path(folder).glob("*.json")):
        content = [] if path.name in SKIPPED else json.loads(path.read_bytes())
        for group in content if isinstance(content, list) else [content]:
            name = f"{path.stem}: {group['description']}" if isinstance(content, list) else path.stem
            tests = [(json.dumps(test["data"], ensure_ascii=False), test["valid"]) for test in group.get("tests", ())]
            yield name, group["schema"], tests
