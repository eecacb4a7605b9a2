"""Respells the parts of a regex or a GBNF grammar that xgrammar would read as something else."""

import re

_HEX_ESCAPE = re.compile(r"\\x([0-9A-Fa-f]{2})|\\.", re.DOTALL)
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:[^\]\\]++|\\.)*+\]?|\(\?P<\w+>|\{,(?=\d+\})|\.", re.DOTALL)
_RESPELT = {".": r"[^\n]", r"\A": "^", r"\Z": "$", "{,": "{0,"}


def from_python_regex(pattern: str) -> str:
    def respell(part: re.Match[str]) -> str:
        return "(" if part[0].startswith("(") else _RESPELT.get(part[0], part[0])

    return _REGEX_PART.sub(respell, _with_fixed_hex_escapes(pattern))


def from_gbnf(text: str) -> str:
    return _with_fixed_hex_escapes(text)


def _with_fixed_hex_escapes(text: str) -> str:
    """A hex escape has two digits, but xgrammar reads on for as long as it finds more."""
    return _HEX_ESCAPE.sub(lambda part: rf"\u00{part[1]}" if part[1] else part[0], text)
