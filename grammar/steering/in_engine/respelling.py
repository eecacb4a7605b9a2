"""Numbers and other shaped values: the legal spelling of what the model is saying, where it has one.

A model writes numbers as people do: `1,007.50`, `"$29.99"` or `60,30`. The inquiries here let it finish the value with
no mask, read the number from that text, and try its spellings against the masks, the truest first.
"""

import re
import string
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from math import ceil, floor

from maskloop import limits
from maskloop.grammar.match.answers.scanning import EXACT, plain_number
from maskloop.grammar.match.merges import first_token
from maskloop.grammar.steering.in_engine.context import AnswerContext, Ids
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Masks, Path
from maskloop.grammar.steering.in_engine.search import ValuePrefix
from maskloop.grammar.steering.in_engine.value import Value

Picks = list[Sequence[int]]
"""What a revision writes: for each position, the tokens that the sampler may choose among."""

_BEFORE_DIGITS = re.compile(rb"[^\w-]*")
_UNFINISHED = re.compile(rb'[ "]*+[^"\n]*+')
_MADE_UP = 8.0
"""What a value's score loses for a number in it that the model didn't write: a factor of about 3,000."""
_ALIKE = [
    [each.encode() for each in group]
    for group in (string.digits, string.ascii_uppercase + string.ascii_lowercase, *"-+.:/_@ ")
]
"""Groups of characters that a pattern mostly treats alike, so that trying one of a group is enough."""
_GROWING = re.compile(rb"""\s*["']?[^\d"\n]{0,4}(?:\d++[.,'_ ]?)*+(?:(?<=\d)[eE][+-]?\d{0,2})?""")
"""Text in which the model may still be writing a number."""
_NUMBER = re.compile(
    r"""\s*["']?(?P<before>[^\d"\n]{0,4}?)(?=\d|(?<![^\W\d])\.\d)
    (?P<whole>[1-9]\d{0,2}(?P<mark>[,'_\ ])\d{3}(?:(?P=mark)\d{3})*+(?!(?:(?P=mark)|[-/:])?\d)
        |[1-9]\d?(?:,\d\d)+,\d{3}(?!\d)
        |[1-9]\d{0,2}(?:\.\d{3})+(?=,\d)
        |[1-9]\d{0,2}(?:\.\d{3}){2,}(?!\.?\d)
        |\d*)
    (?:[.,](?P<fraction>\d+)(?!,\d))?(?:[eE](?P<exponent>[+-]?\d\d?)(?!\d))?
    (?P<more>\ ?[a-zA-Z]|[-+/:.,'_\ ]\d|\ ?[-/:+*^=]\Z|[^\0-\x7f€£¥])?""",
    re.VERBOSE | re.ASCII,
)
"""A number in any common grouping. `before` may be a sign or a currency, and `more` is text that may change it."""
_SIGN_AND_CURRENCY = re.compile(r"(?:[A-Z]{0,3}[$€£¥₹]|[A-Z]{2,3}|R[sp]\.?)? ?|[+-]? ?[$€£¥₹]? ?|[$€£¥₹]-")
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_NO_ITEMS = re.compile(rb"(?:\d{3},)*(?:0\d\d|\d{3}\.\d)")
_RUN = re.compile(rb"\d+")
_LITERAL = re.compile(rb"""\s*["']?(true|false|null|none)\b""", re.IGNORECASE)


def spell(
    context: AnswerContext, start: int, texts: Iterable[tuple[bytes, Ids | None]]
) -> Inquiry[tuple[int, Picks] | None]:
    """The index and picks of the first text that the masks allow. If a text has closers, one of them must follow it."""

    def ask(masks: Masks) -> tuple[int, Picks] | None:
        for index, (text, closers) in enumerate(texts):
            if (path := _tokens(context, masks, start, text)) is None:
                continue
            picks: Picks = [[token] for token in path]
            if closers is None:
                return index, picks
            if ending := list(filter(masks(start, path).allows, closers.tolist())):
                return index, [*picks, ending]
        return None

    found: tuple[int, Picks] | None = yield ask
    return found


def respell_number(context: AnswerContext, value: Value, path: Path) -> Inquiry[tuple[Picks, bool] | None]:
    """The picks for the truest allowed spelling of the number that the path begins, and whether it is exact."""
    written = value.tree.root.text
    own = yield from own_text(context, value, path, limits.VALUE_TOKENS, _GROWING)
    lead = found[0].rstrip(b".") if (found := _BEFORE_DIGITS.match(value.taken.text)) else b""
    first, comma, _ = own.strip(b' "-').partition(b",")
    if comma and value.slot.in_array and not goes_on_in(context.prompt, first, comma, in_array=True):
        own = own[: own.index(comma)]
    is_bare = value.is_json and b'"' not in lead
    rest = own.partition(b",")[2]  # In an array, a number with commas may as well be a list of numbers.
    is_sure = not (value.slot.in_array and is_bare and rest[:1].isdigit() and not _NO_ITEMS.match(rest))
    # A string that has no digit yet may not be meant as a number at all.
    must_be_exact = value.slot.listed or not (is_bare or context.text(path[:-1])[-1:].isdigit())
    options = [
        (text, is_exact and is_sure)
        for spelling, is_exact in spellings(own.removeprefix(lead), value.slot.steps, is_json=is_bare)
        if (text := lead + spelling).startswith(written) and (is_exact or not must_be_exact)
    ]
    texts = [(text[len(written) :], value.closers(text) if text[-1:].isdigit() else None) for text, _ in options]
    chosen = (yield from spell(context, value.start, texts)) if texts else None
    return chosen and (chosen[1], options[chosen[0]][1])


def keep_own_digits(context: AnswerContext, value: Value, path: Path) -> Inquiry[None]:
    """Make the search favour values that keep the runs of digits that the model writes along the path. A model that
    must write a value in another form leans to what is commonest in that form, whatever its source says."""
    own = yield from own_text(context, value, path, limits.OWN_VALUE_TOKENS, _UNFINISHED)
    if len(_RUN.findall(own)) > 1:  # Only a value with several runs of digits can have them in another order.
        value.tree.penalise(lambda text, finished: _MADE_UP * made_up(text, own, finished=finished))


def least_ending(context: AnswerContext, value: Value, best: ValuePrefix) -> Inquiry[Picks | None]:
    """The picks for `best` with a shorter ending, if any, since what masks add after the model's own end is made up."""
    starts = [best.path[:size] for size in range(len(best.path)) if best.path[:size] in value.overdue]
    if not (starts and best.finished):
        return None

    def ask(masks: Masks) -> tuple[Path, bytes] | None:
        endings = (_shortest(context, masks, value, start) for start in reversed(starts))
        return min(filter(None, endings), key=lambda ending: len(ending[1]), default=None)

    found: tuple[Path, bytes] | None = yield ask
    if found is None or len(found[1]) >= len(best.text.rstrip(b'",]}')):
        return None
    return [*([token] for token in found[0]), value.closers(found[1]).tolist()]


def own_text(
    context: AnswerContext, value: Value, path: Path, most: int, unfinished: re.Pattern[bytes]
) -> Inquiry[bytes]:
    """The value's text as the model writes it from the path on, with no mask, for as long as it is `unfinished`."""
    written, room = value.tree.root.text, min(most, context.spec.reach - value.start)

    def goes_on(tokens: Path) -> bool:
        is_open = len(tokens) < room and context.piece(tokens[-1])
        return bool(is_open and unfinished.fullmatch(written + context.text(tokens)))

    return written + context.text((yield from context.read_ahead(value.start, path, written, goes_on)))


def _shortest(context: AnswerContext, masks: Masks, value: Value, start: Path) -> tuple[Path, bytes] | None:
    """A shortest path from `start` to where the value may end, and its text, by breadth-first search."""
    ids, pending = context.classes.vocabulary.ids, deque([start])
    for _ in range(limits.ENDING_MASKS):
        if not pending:
            break
        path = pending.popleft()
        position, text = masks(value.start, path), value.tree.root.text + context.text(path)
        if any(map(position.allows, value.closers(text).tolist())):
            return path, text
        for alike in _ALIKE:
            allowed = (ids[piece] for piece in alike if piece in ids and position.allows(ids[piece]))
            pending += ((*path, token) for token in islice(allowed, 1))
    return None


def _tokens(context: AnswerContext, masks: Masks, start: int, text: bytes) -> Path | None:
    path: Path = ()
    while text:
        if (token := first_token(text, masks(start, path), context.classes.vocabulary.ids)) is None:
            return None
        path, text = (*path, token), text[len(context.piece(token)) :]
    return path


def spellings(own: bytes, steps: Sequence[float], *, is_json: bool) -> Iterator[tuple[bytes, bool]]:
    """The spellings of a number, truest first: itself, the nearest multiples of `steps`, its whole part, and `null`.
    Each comes with whether it is exact, which means that it says all that the model did."""
    if is_json and (literal := _LITERAL.match(own)):
        yield literal[1].lower().replace(b"none", b"null"), True
    found = _NUMBER.match(own.decode(errors="replace").translate(_MINUS_SIGNS))
    if not found or (found["exponent"] and not is_json):
        return
    is_plain = _SIGN_AND_CURRENCY.fullmatch(found["before"]) is not None
    sign, whole = "-" * (is_plain and "-" in found["before"]), re.sub(r"\D", "", found["whole"])
    fraction = f".{found['fraction']}" if found["fraction"] else ""
    text = sign + ((whole.lstrip("0") if is_json else whole) or "0") + fraction
    number = Decimal(text).scaleb(int(found["exponent"] or 0), EXACT)
    is_before_word = not is_json and re.fullmatch(" [a-zA-Z]", found["more"] or "") is not None
    is_exact = is_plain and (not found["more"] or is_before_word)
    yield plain_number(number) if found["exponent"] else text.encode(), is_exact
    yield plain_number(number), is_exact
    counts = ((step, rounded(Fraction(number) / Fraction(str(step)))) for step in steps for rounded in (floor, ceil))
    multiples = (EXACT.multiply(Decimal(str(step)), count) for step, count in counts)
    for multiple in sorted(multiples, key=lambda multiple: abs(multiple - number)):
        yield plain_number(multiple), False
    yield b"%d" % int(number), False
    if is_json:
        yield b"null", False


def made_up(text: bytes, own: bytes, *, finished: bool) -> float:
    """How far the text's digits are made up. It is 0 if each run of digits is one of the model's `own`, used once, or
    is zeros after two such runs. It is a half if some run is one of the model's with two more digits in front, as a
    year may be. Otherwise it is 1."""
    runs = _RUN.findall(own)
    unused, worst = runs.copy(), 0.0
    for run in _RUN.finditer(text):
        fits = bytes.startswith if run.end() == len(text) and not finished else bytes.__eq__
        if not (digits := run[0].lstrip(b"0")) and len(runs) - len(unused) > 1:
            continue
        same = next((each for each in unused if fits(each.lstrip(b"0"), digits)), None)
        used = same or next((each for each in unused if len(each) > 1 and fits(each, run[0][2:])), None)
        if used is None:
            return 1
        unused.remove(used)
        worst = worst if same else 0.5
    return worst


def goes_on_in(source: bytes, digits: bytes, separator: bytes, *, in_array: bool) -> bool:
    """Whether the source has a number in which the separator follows the digits. In an array, `100,200,300` and
    `(640,480)` are as likely to be items, so the test is stricter there."""
    start = re.escape(digits + separator)
    if in_array:
        pattern = rb"%s(?<![\d.,]%s)(?:(?<![(\[]%s)\d{3}(?!,?\d)|%s)" % (start, start, start, _NO_ITEMS.pattern)
    else:
        pattern = rb"%s(?<![\d.,]%s)\d{%d}" % (start, start, 3 if separator == b" " else 1)
    return re.search(pattern, source) is not None
