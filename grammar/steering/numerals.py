"""The legal ways to write a number that a model writes as people do: `1,007.50`, `"$29.99"` or `60,30`."""

import re
from collections.abc import Iterator, Sequence
from decimal import MAX_PREC, Context, Decimal
from fractions import Fraction
from math import ceil, floor
from typing import NamedTuple

_EXACT = Context(MAX_PREC)
_GROWING = re.compile(rb"""\s*["']?[^\d"\n]{0,4}(?:\d++[.,'_ ]?)*+(?:(?<=\d)[eE][+-]?\d{0,2})?""")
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
_SIGN_AND_CURRENCY = re.compile(r"(?:[A-Z]{0,3}[$€£¥₹]|[A-Z]{2,3}|R[sp]\.?)? ?|[+-]? ?[$€£¥₹]? ?|[$€£¥₹]-")
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_NO_ITEMS = re.compile(rb"(?:\d{3},)*(?:0\d\d|\d{3}\.\d)")
_RUN = re.compile(rb"\d+")
_LITERAL = re.compile(rb"""\s*["']?(true|false|null|none)\b""", re.IGNORECASE)


class Spelling(NamedTuple):
    text: bytes
    is_exact: bool
    """It says all that the model did."""


def may_grow(text: bytes) -> bool:
    """Whether the model may still be writing a number."""
    return _GROWING.fullmatch(text) is not None


def spellings(own: bytes, steps: Sequence[float], *, is_json: bool) -> Iterator[Spelling]:
    """The truest first: the number itself, the multiples of `steps` beside it, its whole part, and in JSON `null`."""
    if is_json and (literal := _LITERAL.match(own)):
        yield Spelling(literal[1].lower().replace(b"none", b"null"), True)
    found = _NUMBER.match(own.decode(errors="replace").translate(_MINUS_SIGNS))
    if not found or (found["exponent"] and not is_json):
        return
    is_plain = _SIGN_AND_CURRENCY.fullmatch(found["before"]) is not None
    sign, whole = "-" * (is_plain and "-" in found["before"]), re.sub(r"\D", "", found["whole"])
    text = (
        sign
        + ((whole.lstrip("0") if is_json else whole) or "0")
        + (f".{found['fraction']}" if found["fraction"] else "")
    )
    number = Decimal(text).scaleb(int(found["exponent"] or 0), _EXACT)
    is_before_word = not is_json and re.fullmatch(" [a-zA-Z]", found["more"] or "") is not None
    is_exact = is_plain and (not found["more"] or is_before_word)
    yield Spelling(_plain(number) if found["exponent"] else text.encode(), is_exact)
    yield Spelling(_plain(number), is_exact)
    multiples = (
        _EXACT.multiply(Decimal(str(step)), rounded(Fraction(number) / Fraction(str(step))))
        for step in steps
        for rounded in (floor, ceil)
    )
    for multiple in sorted(multiples, key=lambda multiple: abs(multiple - number)):
        yield Spelling(_plain(multiple), False)
    yield Spelling(b"%d" % int(number), False)
    if is_json:
        yield Spelling(b"null", False)


def made_up(text: bytes, own: bytes, *, finished: bool) -> float:
    """0 if each run of digits in the text is one of the model's `own`, used once, or zeros after two such. Else 1.

    In between, a half: some run is one of its own with two more digits in front.
    """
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


def has_parts(own: bytes) -> bool:
    """Whether it has runs of digits that could come in another order."""
    return len(_RUN.findall(own)) > 1


def is_in(source: bytes, number: bytes) -> bool:
    """Whether the source has the number's digits, in groups or not."""
    return number in source or number in source.translate(None, b",'_ ")


def goes_on_in(source: bytes, digits: bytes, separator: bytes, *, in_array: bool) -> bool:
    """Whether the source has a number in which the separator follows the digits.

    In an array, `100,200,300` and `(640,480)` are as likely to be items, so that takes more to tell.
    """
    start = re.escape(digits + separator)
    if in_array:
        pattern = rb"%s(?<![\d.,]%s)(?:(?<![(\[]%s)\d{3}(?!,?\d)|%s)" % (start, start, start, _NO_ITEMS.pattern)
    else:
        pattern = rb"%s(?<![\d.,]%s)\d{%d}" % (start, start, 3 if separator == b" " else 1)
    return re.search(pattern, source) is not None


def may_be_items(own: bytes) -> bool:
    """Whether a number with commas could as well be a list of numbers."""
    _, comma, rest = own.partition(b",")
    return bool(comma) and rest[:1].isdigit() and not _NO_ITEMS.match(rest)


def _plain(number: Decimal) -> bytes:
    return f"{_EXACT.normalize(number):f}".encode()
