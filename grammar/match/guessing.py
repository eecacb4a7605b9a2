"""Drafts: guesses at an answer's next tokens, from the text that its grammar forces, its keys, and text seen before.

The sources give bytes, not tokens, since a word that the prompt has after a space is spelt differently after a
quote. Each guess passes the mask of its position, and the next starts from it, so the sources chain freely.
A guess has a *kind*, by which the engine counts how often such guesses hold.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping

from maskloop import limits
from maskloop.grammar.match.merges import WORD_BYTES, first_token
from maskloop.grammar.match.pooling import heir
from maskloop.grammar.protocol import DraftPlan, Guess, MaskReply, Position, Vocabulary, Walker

_MATCHES = (1, 2, 3, 5, 8, 12, 24)
"""Bytes at the end of the text that are looked for earlier in it."""
_TRIES = 3
"""For each of those, the latest places that are tried against the mask."""

FORCED, FORCED_TO_ITS_END, FORCED_AND_COPIED, FORCED_THEN_COPIED, CLOSING, KEY, COPIED = range(7)
PRIORS = (0.85, 0.85, 0.85, 0.6, 0.6, 0.7, *(rate * n / (n + 3) for n in _MATCHES for rate in (0.5, 0.8)))
"""For each kind, until it is measured. From COPIED on, each match has two: before punctuation, and before a word."""

_SENTENCE_END = re.compile(rb"[.;!?]\s|\r?\n")
_CLOSERS = (b'",', b'"}', b'"]', b",", b"}")
_WORDY = re.compile(rb"\s*[\w\x80-\xff]")


class FreeText:
    """A `Walker` that allows anything."""

    def position(self) -> Position:
        return Position(None, False)

    def accept(self, token: int) -> bool:
        return True

    def rollback(self, count: int) -> None:
        """It has no state."""


def may_repeat(plan: DraftPlan) -> bool:
    """A quick test, that most steps of free text fail: whether any match is long enough to be worth a draft."""
    kind = next((kind for kind in range(COPIED, len(PRIORS)) if plan.rates[kind] >= plan.least), len(PRIORS) - 1)
    return plan.text.rfind(plan.text[-_MATCHES[(kind - COPIED) // 2] :], 0, -1) >= 0


def look_ahead(
    matcher: Walker,
    first: Position,
    plan: DraftPlan,
    vocabulary: Vocabulary,
    forced: Callable[[], bytes] = bytes,
    likely_key: Callable[[], bytes] = bytes,
) -> MaskReply:
    """From the matcher's position, which is `first`, along a draft; and back.

    The first guess that isn't worth its place is given too, so that rates are learnt without drafting.
    """
    guesses: list[Guess] = []
    positions, text, chance = [first], bytearray(plan.text), 1.0
    deadline = time.thread_time() + limits.DRAFT_SECONDS
    while found := _guess(text, forced(), likely_key, positions[-1], vocabulary):
        token, kind = heir(positions[-1].pools, found[0]), found[1]
        chance *= plan.rates[kind]
        worth = chance >= plan.least and len(guesses) < plan.most and time.thread_time() < deadline
        guesses.append(Guess(token, kind, drafted=worth and matcher.accept(token)))
        if not guesses[-1].drafted:
            break
        text += vocabulary.tokens[token]
        positions.append(matcher.position())
    matcher.rollback(len(positions) - 1)
    return MaskReply(positions, guesses)


def _guess(
    text: bytearray, forced: bytes, likely_key: Callable[[], bytes], position: Position, vocabulary: Vocabulary
) -> tuple[int, int] | None:
    token = first_token(forced, position, vocabulary.ids)
    if token is not None and len(vocabulary.tokens[token]) < len(forced):
        return token, FORCED
    is_at_key = token is None and position.slot and position.slot.is_key
    if is_at_key and (key := first_token(likely_key(), position, vocabulary.ids)) is not None:
        return key, KEY
    copied = _copied(text, position, vocabulary)
    if token is None:
        return copied
    # The last of the forced text may well share a token with what follows it.
    if copied and vocabulary.tokens[copied[0]].startswith(forced):
        return copied[0], FORCED_AND_COPIED if copied[0] == token else FORCED_THEN_COPIED
    return token, FORCED_TO_ITS_END


def _copied(text: bytearray, position: Position, vocabulary: Vocabulary) -> tuple[int, int] | None:
    for match, start in _sequels(text):
        sequel = bytes(text[start : start + WORD_BYTES])
        if _SENTENCE_END.match(sequel) and (token := _closer(position, vocabulary.ids)) is not None:
            return token, CLOSING
        if (token := first_token(sequel, position, vocabulary.ids)) is not None:
            return token, COPIED + 2 * match + bool(_WORDY.match(vocabulary.tokens[token]))
    return None


def _closer(position: Position, ids: Mapping[bytes, int]) -> int | None:
    """A JSON value that is copied from prose mostly ends with its sentence. Where a line may break, it isn't one."""
    if b"\n" not in ids or position.allows(ids[b"\n"]):
        return None
    return next((ids[closer] for closer in _CLOSERS if closer in ids and position.allows(ids[closer])), None)


def _sequels(text: bytearray) -> Iterator[tuple[int, int]]:
    """Where the text went on when it last ended as it does now, longest match first: the match's index, and the place.

    A longer match can't be later than a shorter one, so finding them all reads the text once.
    """
    ends, end = [], len(text) - 1
    for size in _MATCHES:
        if size >= len(text) or (at := text.rfind(text[-size:], 0, end)) < 0:
            break
        ends.append(end := at + size)
    tried = set()
    for match, end in reversed(list(enumerate(ends))):
        size = _MATCHES[match]
        for _ in range(_TRIES):
            if end not in tried:
                tried.add(end)
                yield match, end
            if (end := text.rfind(text[-size:], 0, end - 1) + size) < size:
                break
