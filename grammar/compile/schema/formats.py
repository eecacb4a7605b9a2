"""The standard formats, as patterns. Any other format is an annotation."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

import idna

from maskloop.grammar.compile.regular import dialects, parsing, pattern
from maskloop.grammar.compile.schema.syntax import FORMATS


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
        parsing.parse(dialects.from_ecma(text))
    except (re.error, RecursionError):
        return False
    return True


_TESTS: dict[str, Callable[[str], bool]] = {
    "hostname": _is_hostname,
    "idn-hostname": _is_idn_hostname,
    "regex": _is_regex,
}
"""For what a pattern of a fair size can't say."""


def named(name: str) -> pattern.Pattern | None:
    return _compiled(name) if name in FORMATS else None


@functools.cache
def _compiled(name: str) -> pattern.Pattern:
    plain = pattern.python(f"(?a){FORMATS[name]}")
    return replace(plain, source=name, exact=name not in _TESTS, test=_TESTS.get(name, plain.test))
