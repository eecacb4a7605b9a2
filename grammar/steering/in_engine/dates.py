"""Dates in words: `28th November, 2024` has one meaning, so it is respelt and not searched for.

The model finds the form `2024-11-28` so unlikely there that a search would give `null`, where that is allowed.
"""

import re

import regex

from maskloop import limits
from maskloop.grammar.steering.in_engine import respelling
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Path
from maskloop.grammar.steering.in_engine.value import Value

_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:size]: number for number, name in enumerate(_NAMES.split(), 1) for size in (3, None)} | {"sept": 9}

_MONTH = rf"(?:{'|'.join(sorted(MONTHS, key=len, reverse=True))})"
_DAY = r"(\d\d?)(?:st|nd|rd|th)?"
_BEGUN = regex.compile(rf'\s*"(?:\d\d?(?:st|nd|rd|th| )|(?:\d\d?[-/]?)?{_MONTH})'.encode(), re.IGNORECASE)
_DATE = re.compile(
    rf'(\s*")(?:{_DAY}(?: of)?[-/ ]?({_MONTH})|({_MONTH})\.? {_DAY})[-/.,]{{0,2}} ?(\d{{4}})"'.encode(), re.IGNORECASE
)
_UNFINISHED = re.compile(rb'\s*"[^"\n]*+')


def may_be_in_words(text: bytes) -> bool:
    """Whether the start of a JSON value is worth reading on, as a date with its month's name."""
    return _BEGUN.match(text, partial=text[-1:].isalpha()) is not None


def respell_date(context: AnswerContext, value: Value, path: Path) -> Inquiry[tuple[respelling.Picks, bool] | None]:
    """The picks for the date that the path begins, in ISO form, if it is one and the masks allow it."""
    own = yield from respelling.own_text(context, value, path, limits.VALUE_TOKENS, _UNFINISHED)
    if not (found := _DATE.match(own)):
        return None
    month, day = MONTHS[(found[3] or found[4]).decode().lower()], int(found[2] or found[5])
    text, written = b"%s%s-%02d-%02d" % (found[1], found[6], month, day), value.tree.root.text
    texts = [(text[len(written) :], context.classes.quotes)] * text.startswith(written)
    chosen = yield from respelling.spell(context, value.start, texts)
    return chosen and (chosen[1], True)
