"""The tokens that GBNF and Lark name: `<text>`, `<[1,3-8]>`, `<[^1]>` and `<[*]>`."""

import re
from collections.abc import Sequence

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.rules import Run

_IDS = re.compile(r"<\[(?:\*|(\^?)(\d{1,10}(?:-\d{1,10})?(?:,\d{1,10}(?:-\d{1,10})?)*))\]>")


class NeedsModelError(ConstraintError):
    """The grammar names tokens."""


def ids(written: str, tokens: Sequence[bytes] | None, *, negated: bool = False) -> frozenset[int]:
    """Of the tokens with text that it allows. Raises `ConstraintError`, without the place."""
    if tokens is None:
        raise NeedsModelError(f"{written} names a token, so checking it needs a model")
    if listed := _IDS.fullmatch(written.replace(" ", "")):
        ends = [[int(end) for end in text.split("-")] for text in listed[2].split(",")] if listed[2] else []
        if any(pair[0] > pair[-1] or pair[-1] >= len(tokens) for pair in ends):
            raise ConstraintError(f"{written} is not among the model's {len(tokens):,} tokens")
        named = {token for pair in ends for token in range(pair[0], pair[-1] + 1)}
        negated ^= listed[1] != ""
    else:
        text = written.encode()
        named = {token for token, piece in enumerate(tokens) if piece == text}
    allowed = set(range(len(tokens))) - named if negated and (named or listed) else named
    if not (usable := frozenset(token for token in allowed if tokens[token])):
        raise ConstraintError(f"{written} is not a token with text; special tokens have none, and can't be produced")
    return usable


def symbol(allowed: frozenset[int], tokens: Sequence[bytes]) -> Run:
    """It lists whichever are fewer, the tokens that are allowed or the others."""
    others = set(range(len(tokens))) - allowed
    macro, listed = ("ExcludeToken", others) if 0 < len(others) < len(allowed) else ("Token", allowed)
    return (f"{macro}({', '.join(map(str, sorted(listed)))})",)
