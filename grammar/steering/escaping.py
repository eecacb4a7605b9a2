"""The legal way to write what a model is saying in a JSON string, where it forgets to escape."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from maskloop.grammar.match.answers.scanning import parsed

_ESCAPE = rb'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}'
_PART = re.compile(_ESCAPE + rb"|\\(?:u[0-9a-fA-F]{0,3})?\Z|.", re.DOTALL)
_BODY = re.compile(rb'(?:[^"\\]|\\.)*+', re.DOTALL)
_AFTER_STRING = re.compile(rb'\s*(?:\Z|[]}:"`]|,\s*(?:\Z|[]"{}[\d-]|true|false|null))')
_IN_JSON = re.compile(rb'(?:"\s*[:,]|\[)\s*"((?:[^"\\\n]|%s)*+)(?=")' % _ESCAPE)
_CONTEXT, _LEAST_CONTEXT = 12, 3
"""The bytes before a quote or a backslash that must match, for a place in the prompt to count as its source."""
_PLACES = 16
"""The most such places that are looked at."""


class Escaped(NamedTuple):
    text: bytes
    ends: bool
    """The string ends after it."""


def closing_quote(text: bytes) -> int | None:
    """Its place in a text that begins inside a string, and outside any escape."""
    at = match.end() if (match := _BODY.match(text)) else 0
    return at if text[at : at + 1] == b'"' else None


def may_follow_string(text: bytes) -> bool:
    return _AFTER_STRING.match(text) is not None


def escaped(text: bytes, *, quotes_end: bool) -> Escaped:
    """With a backslash before each character that needs one, and each backslash that begins no escape."""
    written = bytearray()
    for part in _PART.finditer(text):
        if part[0] == b'"' and quotes_end:
            return Escaped(bytes(written), True)
        is_bare = part[0] in b'"\\' and (part[0] == b'"' or part.end() < len(text))
        written += json.dumps(part[0].decode())[1:-1].encode() if is_bare or part[0] < b" " else part[0]
    return Escaped(bytes(written), False)


def may_be_inner_quote(before: bytes, source: bytes) -> bool:
    """Whether a quote after `before`, the string so far, is worth asking the model about.

    It is if it would open a quotation or close one, or if the source has it with no partner at the string's start.
    """
    if not before:
        return False
    said = _decoded(before)
    if said.count(b'"') % 2 or said[-1:] in b" (=":
        return True
    return said[-_CONTEXT:] + b'"' in source and b'"' + said[:_CONTEXT] not in source


def json_strings(source: bytes) -> list[int]:
    """The starts and ends, in turn, of the strings in a source that are members of JSON."""
    return [edge for found in _IN_JSON.finditer(source) for edge in found.span(1)]


def copies_backslash(before: bytes, escape: bytes, source: bytes, in_json: Sequence[int]) -> bool:
    """Whether a legal escape is really a backslash that the source has there, as in `C:\\temp`.

    `escape` is the backslash and the next character. Within the source's `json_strings`, it is an escape there too.
    """
    said = _decoded(before)[-_CONTEXT:]
    is_quote, is_short = escape == b'\\"', len(said) < _LEAST_CONTEXT
    means_escape = bool(said) and escape not in (b"\\\\", b"\\u") and said + _decoded(escape) in source
    if means_escape or (is_quote and is_short):
        return False
    copied, at = said + (b"\\" if is_quote else escape), -1  # A quote may be the model's own, to end the string.
    for _ in range(_PLACES):
        if (at := source.find(copied, at + 1)) < 0:
            break
        begins_word = (
            not source[at - 1 : at].strip(b" \n\"'`") and source[at + len(copied) : at + len(copied) + 1].isalnum()
        )
        if (begins_word or not is_short) and bisect_right(in_json, at + len(said)) % 2 == 0:
            return True
    return False


def _decoded(body: bytes) -> bytes:
    return str(parsed(b'"' + body + b'"') or "").encode(errors="surrogatepass")
