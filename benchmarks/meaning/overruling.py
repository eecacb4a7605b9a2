"""How well `overruled` finds the values that a constraint made wrong, and leaves the rest alone.

Each row is answered as it is, and again for each of its first right fields with a rule added that the right value
breaks. That field's new value is then one that a constraint made wrong. A right value under the row's own schema
needed no change.
"""

import copy
from collections import Counter

from meaning.extraction import ours, right_fields

FIELDS = 3


def rules_against(value):
    """By name: subschemas that the value doesn't fit."""
    if isinstance(value, bool):
        return {"const": {"const": not value}}
    if isinstance(value, str):
        rules = {
            "enum": {"enum": ["north", "south", "east"]},
            "pattern": {"type": "string", "pattern": r"^[A-Z]{2}\d{3}$"},
        }
        return rules | ({"maxLength": {"type": "string", "maxLength": len(value) // 2}} if len(value) > 3 else {})
    rules = {
        "maximum": {"type": "number", "exclusiveMaximum": value},
        "minimum": {"type": "number", "minimum": 2 * abs(value) + 1},
    }
    return rules | (
        {"integer": {"type": "integer"}}
        if value % 1
        else {"multipleOf": {"type": "integer", "multipleOf": 7}}
        if value % 7
        else {}
    )


async def run(runtime, rows, arguments):
    answers = await ours(runtime, rows, arguments.max_tokens)
    bent, right, needless = [], 0, 0
    for row, answer in zip(rows, answers, strict=True):
        pointers = right_fields(row, answer)
        right, needless = right + len(pointers), needless + len(pointers & answer.overruled.keys())
        if arguments.wrong and pointers & answer.overruled.keys():
            print(f"  right, but overruled: {sorted(pointers & answer.overruled.keys())} in {answer.text:.200}")
        keys = [key for key, value in row["expected"].items() if f"/{key}" in pointers and value is not None]
        for key in [key for key in keys if key in row["schema"].get("properties", ())][:FIELDS]:
            rules = rules_against(row["expected"][key])
            name, schema = list(rules)[len(bent) % len(rules)], copy.deepcopy(row["schema"])
            schema["properties"][key] = rules[name]
            bent.append(row | {"schema": schema, "rule": name, "pointer": f"/{key}"})
    made, found = Counter(), Counter()
    for row, answer in zip(bent, await ours(runtime, bent, arguments.max_tokens), strict=True):
        if row["pointer"] in answer.fields:
            made[row["rule"]] += 1
            found[row["rule"]] += row["pointer"] in answer.overruled
            if arguments.wrong and row["pointer"] not in answer.overruled:
                print(f"  missed: {row['pointer']} under {row['rule']} in {answer.text:.200}")
    print("\n| Values | Count | In `overruled` |\n|---|---|---|")
    for name in sorted(made):
        print(f"| Made wrong by `{name}` | {made[name]} | {found[name]} |")
    print(f"| All that were made wrong | {made.total()} | {found.total()} ({found.total() / made.total():.1%}) |")
    print(f"| Right, with no change needed | {right} | {needless} ({needless / right:.1%}) |")
