"""Inquiries into a finished answer: what was overruled, what the model wanted instead, and each option's score."""

import re
from dataclasses import dataclass, field
from itertools import pairwise, starmap

from maskloop import limits
from maskloop.grammar.match.answers.confidence import Changed, changed
from maskloop.grammar.match.answers.scanning import Cursor, parsed, scan
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.steering.in_engine import inquiry
from maskloop.grammar.steering.in_engine.context import AnswerContext
from maskloop.grammar.steering.in_engine.free_strings import closing_quote
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Logits, Path, WrittenText, log_sum
from maskloop.types import Reason

_BARE = re.compile(rb"(?:[^\n,\]}]|,\d)*+")


@dataclass
class Explanation:
    overruled: dict[str, Reason] = field(default_factory=dict)
    wanted: dict[str, str] = field(default_factory=dict)
    scores: tuple[float, ...] = ()


def overruled(
    context: AnswerContext, written: WrittenText, spec: GrammarSpec, text: bytes, *, finished: bool
) -> Inquiry[Explanation]:
    """Find the overruled values. This takes no pass of the model, unless the caller asked for confidence."""
    explanation = Explanation()
    values: list[Changed] = []
    if marks := list(written.marks):
        values = yield lambda _: changed(spec, text, marks, finished=finished)
    for value in values:
        explanation.overruled[value.field.pointer] = value.reason
        if context.spec.sampling.confidence:
            explanation.wanted[value.field.pointer] = yield from _wanted(context, written, text, value)
    return explanation


def _wanted(context: AnswerContext, written: WrittenText, text: bytes, value: Changed) -> Inquiry[str]:
    """What the model writes for the value with no mask, from where it was first overruled."""
    start = value.field.start
    # The model may want a token that includes the space before the value.
    start -= value.field.is_json and text[start - 1 : start].isspace()
    at = written.token_at(max(value.offset, start, written.offsets[0]))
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
        body = text[1:][: closing_quote(text[1:])]
        decoded = parsed(b'"' + body + b'"')
        return decoded if isinstance(decoded, str) else body.decode(errors="replace"), len(body) + 1 < len(text)
    if text[:1] in (b"[", b"{"):
        cursor, _ = scan(Cursor(), text, len(text))
        return text[: cursor.at if cursor.done else None].decode(errors="replace"), cursor.done
    end = found.end() if (found := _BARE.match(text)) else 0
    return text[:end].decode(errors="replace").strip(), text[end:] not in (b"", b",")


def scores(context: AnswerContext, before: Path) -> Inquiry[tuple[float, ...]]:
    """The log-probability of each option followed by a stop token, after the answer's tokens `before` it."""
    table = context.shared.scores(context.spec)
    while before not in table.known and not table.claim(before, context):
        yield inquiry.Wait()
    found = table.known.get(before) or (yield from _score(context, len(before)))
    table.known = {before: found}  # Samples that think mostly differ in `before`, so only the latest is kept.
    context.shared.release(context)
    return found


def _score(context: AnswerContext, start: int) -> Inquiry[tuple[float, ...]]:
    """Score the options by the model's raw logits, with no mask, bias or penalty."""
    options = context.options
    totals = [0.0] * len(options)

    def read(path: Path, logits: Logits) -> None:
        total, end = log_sum(logits), log_sum(logits[context.stops])
        for index in context.options_from(path):
            if onward := options[index][len(path) : len(path) + 1]:
                totals[index] += float(logits[onward[0]]) - total
            elif context.stops.size:
                totals[index] += end - total

    # Logits along a prefix that an option shares with the previous one are read only for that one.
    shared = [-1, *starmap(inquiry.shared_start, pairwise(options))]
    branches = [inquiry.Branch(option, len(option) - size) for option, size in zip(options, shared, strict=True)]
    yield inquiry.Probe(start, branches, read)
    by_option = dict(zip(options, totals, strict=True))
    return tuple(by_option[option] for option in context.spec.options)
