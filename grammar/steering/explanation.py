"""Inquiries into an answer that has ended: what was overruled, and for `confidence` what the model would have said."""

import re
from dataclasses import dataclass, field

from maskloop import limits
from maskloop.grammar.match.answers.overruled import Changed, changed
from maskloop.grammar.match.answers.scanning import Cursor, parsed, scan
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.steering import escaping
from maskloop.grammar.steering.context import Context
from maskloop.grammar.steering.inquiry import Inquiry, Path
from maskloop.grammar.steering.written import Written
from maskloop.types import Reason

_BARE = re.compile(rb"(?:[^\n,\]}]|,\d)*+")


@dataclass
class Explanation:
    overruled: dict[str, Reason] = field(default_factory=dict)
    wanted: dict[str, str] = field(default_factory=dict)
    scores: tuple[float, ...] = ()


def overruled(
    context: Context, written: Written, spec: GrammarSpec, text: bytes, *, finished: bool
) -> Inquiry[Explanation]:
    """It takes no pass, unless confidence was asked for."""
    findings = Explanation()
    values: list[Changed] = []
    if marks := list(written.marks):
        values = yield lambda _: changed(spec, text, marks, finished=finished)
    for value in values:
        findings.overruled[value.field.pointer] = value.reason
        if context.spec.sampling.confidence:
            findings.wanted[value.field.pointer] = yield from _wanted(context, written, text, value)
    return findings


def _wanted(context: Context, written: Written, text: bytes, value: Changed) -> Inquiry[str]:
    """The model writes the value again with no mask, from where it was first overruled."""
    start = value.field.start
    start -= value.field.is_json and text[start - 1 : start].isspace()  # It may want a token that has the space.
    at = written.token_at(max(value.offset, start))
    offset = written.offsets[at]

    def own(path: Path) -> bytes:
        more = context.text(path)
        return text[start:offset] + more if offset >= start else more.removeprefix(text[offset:start])

    def goes_on(path: Path) -> bool:
        has_room = len(path) < min(limits.WANTED_TOKENS, context.spec.reach - at + 1)
        return has_room and all(map(context.piece, path[-1:])) and not (value.field.is_json and _value(own(path))[1])

    said = own((yield from context.read_ahead(at, (), text[start:offset], goes_on, copies=value.field.is_json)))
    return _value(said)[0] if value.field.is_json else said.decode(errors="replace")


def _value(text: bytes) -> tuple[str, bool]:
    """The JSON value that the text begins, with a string's quotes taken off, and whether it has ended."""
    text = text.lstrip()
    if text.startswith(b'"'):
        body = text[1:][: escaping.closing_quote(text[1:])]
        decoded = parsed(b'"' + body + b'"')
        return decoded if isinstance(decoded, str) else body.decode(errors="replace"), len(body) + 1 < len(text)
    if text[:1] in (b"[", b"{"):
        cursor, _ = scan(Cursor(), text, len(text))
        return text[: cursor.at if cursor.done else None].decode(errors="replace"), cursor.done
    end = found.end() if (found := _BARE.match(text)) else 0
    return text[:end].decode(errors="replace").strip(), text[end:] not in (b"", b",")
