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
_IN_WORDS = rf"(?:{_DAY}(?: of)?[-/ ]?({_MONTH})|({_MONTH})\.? {_DAY})[-/.,]{{0,2}} ?(\d{{4}})"
_DATE = re.compile(rf'(\s*"){_IN_WORDS}"'.encode(), re.IGNORECASE)
_IN_PROSE = re.compile(rf"\b(?:{_IN_WORDS}|(\d{{4}}|\d\d?)([-/.])(\d\d?)\7(\d{{4}}|\d\d?))\b", re.IGNORECASE | re.ASCII)
_UNFINISHED = re.compile(rb'\s*"[^"\n]*+')


def may_be_in_words(text: bytes) -> bool:
    """Whether the start of a JSON value is worth reading on, as a date with its month's name."""
    return _BEGUN.match(text, partial=text[-1:].isalpha()) is not None


def readings(prose: str) -> list[tuple[str, bool]]:
    """If the text has one date: its meanings in ISO form, the day-first one first, and whether each is beyond doubt."""
    if len(found := set(_IN_PROSE.findall(prose))) != 1:
        return []
    day, month, month_first, day_after, year, first, _, middle, last = found.pop()
    if year:
        meanings = [(year, MONTHS[(month or month_first).lower()], day or day_after)]
    elif len(first) == 4:
        meanings = [(first, middle, last)]
    else:
        meanings = [(last, middle, first), (last, first, middle)] * (len(last) == 4)
    valid = dict.fromkeys(f"{y}-{int(m):02}-{int(d):02}" for y, m, d in meanings if int(m) <= 12)
    return [(date, len(valid) == 1) for date in valid]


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
