"""Dates in the model's own form: `28th November, 2024` or `28/11/2024` has one meaning, so it is respelt.

The model finds the form `2024-11-28` so unlikely there that a search would give `null`, or another day. A date with two
meanings, such as `03/04/21`, is left to the search if the prompt is text, where the model can look at it again. In a
picture it can't, so there the day is taken to come first.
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
_BEGUN = regex.compile(rf'\s*"(?:\d\d?(?:st|nd|rd|th|[-/. ])|\d{{4}}[/.]|(?:\d\d?)?{_MONTH})'.encode(), re.IGNORECASE)
_IN_WORDS = rf"(?:{_DAY}(?: of)?[-/ ]?({_MONTH})|({_MONTH})\.? {_DAY})[-/.,]{{0,2}} ?(\d{{4}})"
_IN_DIGITS = r"(\d{4}|\d\d?)([-/.])(\d\d?)\7(\d{4}|\d\d?)"
_DATE = re.compile(rf"\b(?:{_IN_WORDS}|{_IN_DIGITS})\b", re.IGNORECASE | re.ASCII)
_UNFINISHED = re.compile(rb'\s*"[^"\n]*+')
_PIVOT = 69
"""A year of two digits is in the 1900s from here on, as POSIX has it."""


def may_be_begun(text: bytes) -> bool:
    """Whether the start of a JSON value is worth reading on, as a date in another form."""
    return _BEGUN.match(text, partial=text[-1:].isalpha()) is not None


def readings(prose: str) -> list[tuple[str, bool]]:
    """If the text has one date: its meanings in ISO form, the day-first one first, and whether each is beyond doubt."""
    if len(found := set(_DATE.findall(prose))) != 1:
        return []
    day, month, month_first, day_after, year, first, _, middle, last = found.pop()
    if year:
        meanings = [(year, MONTHS[(month or month_first).lower()], day or day_after)]
    elif len(first) == 4:
        meanings = [(first, middle, last)]
    else:
        whole = {4: last, 2: ("20" if int(last) < _PIVOT else "19") + last}.get(len(last))
        meanings = [(whole, middle, first), (whole, first, middle)] if whole else []
    valid = dict.fromkeys(f"{y}-{int(m):02}-{int(d):02}" for y, m, d in meanings if int(m) <= 12)
    return [(date, len(valid) == 1 and date[:4] in prose) for date in valid]


def respell_date(context: AnswerContext, value: Value, path: Path) -> Inquiry[tuple[respelling.Picks, bool] | None]:
    """The picks for the date that the path begins, in ISO form, if it is one and the masks allow it. Only a date in
    words counts as exact."""
    own = yield from respelling.own_text(context, value, path, limits.VALUE_TOKENS, _UNFINISHED)
    lead, _, rest = own.partition(b'"')
    said, written = rest.partition(b'"')[0].decode(errors="replace"), value.tree.root.text
    dates = (b'%s"%s' % (lead, date.encode()) for date, is_sure in readings(said) if is_sure or context.spec.tiles)
    texts = [(text[len(written) :], context.classes.quotes) for text in dates if text.startswith(written)]
    chosen = (yield from respelling.spell(context, value.start, texts)) if texts else None
    return chosen and (chosen[1], re.fullmatch(_IN_WORDS, said, re.IGNORECASE) is not None)
