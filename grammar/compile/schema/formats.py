"""The standard formats, as regexes written from their RFCs, in which `\\d` and `\\w` are ASCII."""

import functools
import re
from dataclasses import replace

import idna

from maskloop.grammar.compile.regular import parsing, pattern

# Year 0 and leap seconds are left out, since Python and most other parsers throw on them.
_FOURS = "0[48]|[2468][048]|[13579][26]"
DATE = (
    r"(?!0000)(\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8]))"
    rf"|(\d\d({_FOURS})|({_FOURS})00)-02-29)"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,18}})?"
OFFSET = rf"([Zz]|[+-]{_CLOCK})"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)"

_HEX = "[0-9A-Fa-f]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"({_GROUP}:){{0,{5 - before}}}{_LAST_TWO}|{_GROUP}|" for before in range(6)), f"{_GROUP}|", ""]
_WITH_GAP = "|".join(f"{':'.join([_GROUP] * before)}::({after})" for before, after in enumerate(_AFTER_GAP))
_IPV6 = f"(({_GROUP}:){{6}}{_LAST_TWO}|{_WITH_GAP})"

_BEYOND_ASCII = r"\xa0-\U0010ffff"
_POINTER = "(/([^/~]|~[01])*)*"
_VARIABLE = rf"(\w|%{_HEX}{_HEX})(\.?(\w|%{_HEX}{_HEX}))*(:[1-9]\d{{0,3}}|\*)?"
_TEMPLATE = rf"([!#$&-;=?-\[\]_a-z~{_BEYOND_ASCII}]|%{_HEX}{_HEX}|\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}})*"


def _email(more: str) -> str:
    atom, letter = rf"[\w!#$%&'*+/=?^`{{|}}~{more}-]+", f"[A-Za-z0-9{more}]"
    label = f"{letter}+(-+{letter}+)*"
    quoted = rf'"([ !#-\[\]-~{more}]|\\[ -~])*"'
    return rf"({atom}(\.{atom})*|{quoted})@({label}(\.{label})*|\[({_IPV4}|IPv6:{_IPV6})\])"


def _uri(more: str, *, relative: bool) -> str:
    def character(others: str) -> str:
        return rf"([\w.~!$&'()*+,;={others}{more}-]|%{_HEX}{_HEX})"

    future = rf"[Vv]{_HEX}+\.[\w.~!$&'()*+,;=:-]+"
    authority = rf"//({character(':')}*@)?(\[({_IPV6}|{future})\]|{character('')}*)(:\d*)?"
    segments = f"(/{character(':@/')}*)?"
    rooted = f"{authority}{segments}|/({character(':@')}+{segments})?"
    scheme = "[A-Za-z][A-Za-z0-9+.-]*:"
    ways = f"({scheme}){'?' * relative}({rooted}|)|{scheme}{character(':@')}+{segments}"
    if relative:
        ways += f"|{character('@')}+{segments}"
    return rf"({ways})(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"


_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_WIDE_LABEL = f"[A-Za-z0-9{_BEYOND_ASCII}]+(-+[A-Za-z0-9{_BEYOND_ASCII}]+)*"
FORMATS = {
    "date": DATE,
    "time": LOCAL_TIME + OFFSET,
    "date-time": f"{DATE}[Tt]{LOCAL_TIME}{OFFSET}",
    "duration": _DURATION,
    "email": _email(""),
    "idn-email": _email(_BEYOND_ASCII),
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "idn-hostname": rf"{_WIDE_LABEL}(\.{_WIDE_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_BEYOND_ASCII, relative=False),
    "iri-reference": _uri(_BEYOND_ASCII, relative=True),
    "uri-template": _TEMPLATE,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": "(?s:.*)",
}


def _is_hostname(text: str) -> bool:
    labels = text.lower().split(".")
    try:
        for label in labels:
            if label.startswith("xn--"):
                idna.ulabel(label)
    except UnicodeError:
        return False
    return len(text) <= 253 and max(map(len, labels)) <= 63


def _is_idn_hostname(text: str) -> bool:
    try:
        encoded = idna.encode(text.lower() if text.isascii() else text).decode()
    except UnicodeError:
        return False
    return not encoded.endswith(".") and _is_hostname(encoded)


def _is_regex(text: str) -> bool:
    try:
        parsing.parse(pattern.from_ecma(text))
    except (re.error, RecursionError):
        return False
    return True


_TESTS = {"hostname": _is_hostname, "idn-hostname": _is_idn_hostname, "regex": _is_regex}
"""The final checks of the formats that no pattern of a fair size can describe."""


@functools.cache
def named(name: str) -> pattern.Pattern:
    """The pattern of one of `FORMATS`. Any other format is only an annotation."""
    plain = pattern.python(f"(?a){FORMATS[name]}")
    return replace(plain, source=name, exact=name not in _TESTS, test=_TESTS.get(name, plain.test))
