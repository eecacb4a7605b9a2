"""Where a text has a number or a date, in the forms that people write them in."""

import re
from collections import defaultdict
from decimal import Decimal

from maskloop.grammar.steering.in_engine.dates import MONTHS
from maskloop.types import Span

ISO_DAY = re.compile(r"(\d\d)(\d\d)-(\d\d)-(\d\d)(?!\d)")

_NUMBER = re.compile(
    r"""(?<![\d.])(?<!\d,(?=\d{3}(?!\d)))(?P<sign>(?<!\w)-)?
    (?P<digits>\d{1,3}(?:,\d{3})+(?:\.\d+)?|(?P<commas>\d{1,3}(?:\.\d{3})+,\d+)|\d+(?:\.\d+)?)(?!\.?\d)""",
    re.VERBOSE,
)
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])\d+,\d\d?(?![.,]?\d)")
_BETWEEN = r"(?:st|nd|rd|th)?(?:\W{1,3}(?:(?:of|de) )?|[年月])"


def numbers(text: str) -> dict[Decimal, list[Span]]:
    found = defaultdict(list)
    for each in _NUMBER.finditer(text):
        digits = (
            each["digits"].replace(".", "").replace(",", ".") if each["commas"] else each["digits"].replace(",", "")
        )
        found[Decimal(digits)].append(each.span("digits"))
        if each["sign"]:
            found[-Decimal(digits)].append(each.span())
    for each in _DECIMAL_COMMA.finditer(text):
        found[Decimal(each[0].replace(",", "."))].append(each.span())
    return {number: sorted(spans) for number, spans in found.items()}


def dates(text: str, iso: re.Match[str]) -> list[Span]:
    """The places of a match of `ISO_DAY`. A word that is no English month may be any month in another language."""
    year, day = f"(?:{iso[1]})?{iso[2]}", f"0?{int(iso[4])}"
    name = f"(?:{'|'.join(name for name, number in MONTHS.items() if number == int(iso[3])) or '(?!)'})(?![a-z])"
    month = rf"(?:0?{int(iso[3])}|{name}|\b(?!(?:{'|'.join(MONTHS)})\b)[^\W\d]{{3,}})"
    whole = (_BETWEEN.join(parts) for parts in ((year, month, day), (day, month, year), (month, day, year)))
    yearless = (rf"{_BETWEEN.join(parts)}(?!{_BETWEEN}\d{{4}})" for parts in ((day, name), (name, day)))
    pattern = rf"(?<!\d)(?<!\d\.)(?:{'|'.join([*whole, *yearless, ''.join(iso.groups())])})(?!\d)"
    return [each.span() for each in re.finditer(pattern, text, re.IGNORECASE)]
