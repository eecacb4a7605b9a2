"""Whether a grammar matches any text at all.

xgrammar compiles a rule with no base case without complaint, and a model would then follow it until its
tokens ran out. This is the textbook search for productive symbols, in linear time, over xgrammar's
serialised form: each expression is `[kind, length, *data]`.
"""

import json
from collections import defaultdict

_CLASS, _RULE, _SEQUENCE, _CHOICES, _REPEAT = 1, 4, 5, 6, 8


def matches_nothing(serialised: str) -> bool:
    grammar = json.loads(serialised)
    data = grammar["grammar_expr_data"]
    bodies = [rule[1] for rule in grammar["rules"]]

    missing: list[int] = []  # For each expression, how many more of its parts must prove productive.
    users = defaultdict(list)
    for expression, start in enumerate(grammar["grammar_expr_indptr"]):
        kind, parts = data[start], data[start + 2 : start + 2 + data[start + 1]]
        if kind == _CLASS and _is_empty_class(parts):
            kind, parts = _CHOICES, []
        elif kind == _RULE or (kind == _REPEAT and parts[1] > 0):
            parts = [bodies[parts[0]]]
        elif kind not in (_SEQUENCE, _CHOICES):
            parts = []
        missing.append(1 if kind == _CHOICES else len(parts))
        for part in parts:
            users[part].append(expression)

    productive = [expression for expression, count in enumerate(missing) if count == 0]
    while productive:
        for user in users[productive.pop()]:
            missing[user] -= 1
            if missing[user] == 0:
                productive.append(user)
    return bool(missing[bodies[grammar["root_rule_id"]]] > 0)


def _is_empty_class(data: list[int]) -> bool:
    """`data` is whether the class is negated, then the two ends of each range."""
    if not data[0]:
        return len(data) == 1
    uncovered = 0
    for low, high in sorted(zip(data[1::2], data[2::2], strict=True)):
        if low <= uncovered:
            uncovered = max(uncovered, high + 1)
    return uncovered > 0x10FFFF
