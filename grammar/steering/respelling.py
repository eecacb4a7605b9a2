"""Inquiries that write the legal spelling of what the model is saying, where it has one."""

import re
import string
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from maskloop import limits
from maskloop.grammar.match.merges import first_token
from maskloop.grammar.protocol import Position
from maskloop.grammar.steering import escaping, numerals
from maskloop.grammar.steering.context import Context
from maskloop.grammar.steering.inquiry import Branch, Floats, Inquiry, Logits, Masks, Path, Probe
from maskloop.grammar.steering.search import Prefix
from maskloop.grammar.steering.token_classes import Ids
from maskloop.grammar.steering.value import Value

Picks = list[Sequence[int]]

_BEFORE_DIGITS = re.compile(rb"[^\w-]*")
_OWN_END = re.compile(rb'["\n]')
_MADE_UP = 8.0
"""What a value's score loses for a number in it that the model didn't write: a factor of about 3,000."""
_ALIKE = [
    [each.encode() for each in group]
    for group in (string.digits, string.ascii_uppercase + string.ascii_lowercase, *"-+.:/_@ ")
]
_LOOK = 3
"""The most tokens, from a quote on, that are read to see what follows it."""
_SURE, _RULED_OUT = 0.5, 0.01
"""A string goes on if the model is this sure of a word next, or gives its end no more than this."""


def spell(context: Context, start: int, texts: Iterable[tuple[bytes, Ids | None]]) -> Inquiry[tuple[int, Picks] | None]:
    """The first of the texts that the masks allow, with one of its closers if it has any: its index, and its picks."""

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


def number(context: Context, value: Value, path: Path) -> Inquiry[tuple[Picks, bool] | None]:
    """Reads the number that the model writes along the path. Gives the picks for the truest spelling that is allowed,
    and whether that is exact."""
    written = value.tree.root.text
    own = yield from _own_text(context, value, path, limits.VALUE_TOKENS, numerals.may_grow)
    lead = found[0].rstrip(b".") if (found := _BEFORE_DIGITS.match(value.taken.text)) else b""
    first, comma, _ = own.strip(b' "-').partition(b",")
    if comma and value.slot.in_array and not numerals.goes_on_in(context.prompt, first, comma, in_array=True):
        own = own[: own.index(comma)]
    is_bare = value.is_json and b'"' not in lead
    is_sure = not (value.slot.in_array and is_bare and numerals.may_be_items(own))
    # A string that has no digit yet may not be meant as a number at all.
    must_be_exact = value.slot.listed or not (is_bare or context.text(path[:-1])[-1:].isdigit())
    options = [
        (text, spelling.is_exact and is_sure)
        for spelling in numerals.spellings(own.removeprefix(lead), value.slot.steps, is_json=is_bare)
        if (text := lead + spelling.text).startswith(written) and (spelling.is_exact or not must_be_exact)
    ]
    texts = [(text[len(written) :], value.closers(text) if text[-1:].isdigit() else None) for text, _ in options]
    chosen = (yield from spell(context, value.start, texts)) if texts else None
    return chosen and (chosen[1], options[chosen[0]][1])


def keep_own_digits(context: Context, value: Value, path: Path) -> Inquiry[None]:
    """Reads what the model writes along the path, and has the search favour values that keep its numbers.

    Made to write a value in another form, a model leans to what is commonest in that form, whatever its source says.
    """
    own = yield from _own_text(context, value, path, limits.OWN_VALUE_TOKENS, _is_unfinished)
    if numerals.has_parts(own):
        value.tree.penalise(lambda text, finished: _MADE_UP * numerals.made_up(text, own, finished=finished))


def least_ending(context: Context, value: Value, best: Prefix) -> Inquiry[Picks | None]:
    """What the masks demand after the model would have ended a value is made up, so there should be as little of it as
    may be. Gives the picks for `best` with such an ending, if that is shorter."""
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


def string_goes_on(context: Context, start: int, token: int, after_quote: bytes) -> Inquiry[bool]:
    """Whether, after the token with a quote, the model goes on with its text rather than with the JSON around it."""
    path: Path = (token,)
    odds: list[Floats] = []

    def read(at: Path, logits: Logits) -> None:
        odds.append(context.model.odds(start, at, logits, Position(None, False)).own)

    yield Probe(start, [Branch(path)], read)
    while len(path) < _LOOK and context.piece(likeliest := int(odds[-1].argmax())) in (b" ", b","):
        path, after_quote = (*path, likeliest), after_quote + context.piece(likeliest)  # These tell nothing yet.
        yield Probe(start, [Branch(path)], read)
    chances = np.exp(odds[-1])
    likely = np.flatnonzero(chances > _RULED_OUT / 100).tolist()
    ends = [each for each in likely if escaping.may_follow_string(after_quote + context.piece(each))]
    return bool(chances[ends].sum() < _RULED_OUT or (chances.max() > _SURE and chances.argmax() not in ends))


def _own_text(
    context: Context, value: Value, path: Path, most: int, may_grow: Callable[[bytes], bool]
) -> Inquiry[bytes]:
    """The value as the model writes it from the path on, with no mask, in `most` tokens at most."""
    written, room = value.tree.root.text, min(most, context.spec.reach - value.start)

    def goes_on(tokens: Path) -> bool:
        return len(tokens) < room and bool(context.piece(tokens[-1])) and may_grow(written + context.text(tokens))

    return written + context.text((yield from context.read_ahead(value.start, path, written, goes_on)))


def _is_unfinished(text: bytes) -> bool:
    return not _OWN_END.search(text.lstrip(b' "'))


def _shortest(context: Context, masks: Masks, value: Value, start: Path) -> tuple[Path, bytes] | None:
    """A path from `start` to where the value may end, with its text. It tries one digit and one letter for all."""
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


def _tokens(context: Context, masks: Masks, start: int, text: bytes) -> Path | None:
    path: Path = ()
    while text:
        if (token := first_token(text, masks(start, path), context.classes.vocabulary.ids)) is None:
            return None
        path, text = (*path, token), text[len(context.piece(token)) :]
    return path
