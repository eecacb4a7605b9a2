"""An answer that is one value, where the model would rather say it in a sentence: `The total is 43.63.`

Made to begin with a digit, such a model has nothing in mind yet, and takes the wrong number. So it first gives its own
reply, with no mask, and that reply's one value is the answer. Dates and patterns are read in this way only if the
prompt has a picture, since a model copies those well from text.
"""

import json
import re
from collections.abc import Iterator, Sequence

from maskloop import limits
from maskloop.grammar.protocol import Place, Slot
from maskloop.grammar.steering.in_engine import dates, respelling
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.inquiry import CLEAR, Path, Reconsidering, Revision, Seen

_NAMES = "zero one two three four five six seven eight nine ten eleven twelve"
_COUNTS = {name: str(number) for number, name in enumerate(_NAMES.split())}
_COUNT = re.compile(rf"\b(?:{'|'.join(_COUNTS)})\b", re.IGNORECASE | re.ASCII)
_NUMBER = re.compile(r"[-\N{MINUS SIGN}]?[$€£¥₹]?(?<![\w.])\.?\d+(?:[-+/:.,'_ ]\d+)*")
_WORD = re.compile(rb"\s*(?!null|None|n\Z)[A-Za-z*\x80-\xff]| \Z")
_DENIAL = re.compile(r"\b(?:no|not|cannot|unable)\b|n['\N{RIGHT SINGLE QUOTATION MARK}]t\b", re.IGNORECASE)
_PUNCTUATION = "\"'`*_()[]<>,;:!?$€£¥₹"


def is_wished_for(context: AnswerContext, slot: Slot, seen: Seen) -> bool:
    """Whether the answer's first token has begun such a value, in place of the model's own first word."""
    if context.spec.options or slot.free or slot.listed or slot.quote or not seen.wishes_above(CLEAR):
        return False
    first, has_picture = context.piece(seen.token).lstrip()[:1], bool(context.spec.tiles)
    if slot.place is Place.BEFORE_VALUE:
        is_lone = first not in b"[{" if has_picture else first.isdigit() or first == b"-"
    else:
        is_lone = has_picture and slot.place is Place.IN_TEXT and slot.forced is None
    return is_lone and _WORD.match(context.piece(seen.own)) is not None


def take_value(context: AnswerContext, start: int, slot: Slot, seen: Seen) -> Reconsidering:
    """Reads the model's own reply. It must deny nothing, and be one short line, unless its first has no words."""
    first, is_string = seen.own, slot.place is Place.BEFORE_VALUE and b'"' in context.piece(seen.token)
    inside = (yield lambda masks: masks(start, (seen.token,)).slot) if is_string else None
    if inside and inside.free:  # A string can hold the whole sentence, and needs only to begin as that does.
        begun = b'"' + context.piece(first).lstrip()
        found = yield from respelling.spell(context, start, [(begun, None)] * (begun != b'"'))
        return found and Revision(start, found[1])
    room = min(limits.VALUE_TOKENS, context.spec.reach - start)

    def goes_on(path: Path) -> bool:
        return len(path) < room and bool(context.piece(path[-1])) and b"\n" not in context.text(path).strip()

    path = yield from context.read_ahead(start, (first,), b"", goes_on, copies=False)
    reply, more, _ = context.text(path).decode(errors="replace").strip().partition("\n")
    is_whole = not any(map(str.isalpha, reply)) if more else path[-1] in context.stops
    if not is_whole or _DENIAL.search(reply):
        return None
    is_json = slot.place is Place.BEFORE_VALUE

    def quoted(text: str) -> bytes:
        return (json.dumps(text, ensure_ascii=False) if is_json else text).encode()

    readings = [
        *((quoted(date), is_sure) for date, is_sure in dates.readings(reply)),
        *_number(context, reply, slot.steps),
    ]
    if found := (yield from respelling.spell(context, start, [(text, context.stops) for text, _ in readings])):
        return Revision(start, found[1], None if readings[found[0]][1] else 0)
    words = dict.fromkeys(word.rstrip(_PUNCTUATION + ".").lstrip(_PUNCTUATION) for word in reply.split())
    texts = [(quoted(word), context.stops) for word in words if word]
    found = yield from respelling.spell(context, start, texts)
    if found and not (yield from respelling.spell(context, start, texts[found[0] + 1 :])):
        return Revision(start, found[1])
    return None


def _number(context: AnswerContext, reply: str, steps: Sequence[float]) -> Iterator[tuple[bytes, bool]]:
    """The spellings of the reply's one number, and whether each is exact. Others may stand before an equals sign or,
    if the question is about a picture, be repeated from the question."""
    reply = _COUNT.sub(lambda word: _COUNTS[word[0].lower()], reply.rpartition("=")[2])
    found = {each[0]: each.start() for each in _NUMBER.finditer(reply)}
    question = context.prompt.decode(errors="replace") if len(found) > 1 and context.spec.tiles else ""
    asked = set(_NUMBER.findall(question))
    if len(starts := [start for number, start in found.items() if number not in asked]) == 1:
        spellings = respelling.spellings(reply[starts[0] :].encode(), steps, is_json=True)
        yield from (each for each in spellings if each[0] != b"null")
