"""Drafts: guesses at an answer's next tokens, which one pass of the model then verifies.

There are three sources: text that the grammar forces, the likeliest next key, and what followed the same text earlier
in the prompt or the answer (prompt lookup). They give bytes, not tokens, since a word is spelt differently after a
space and after a quote. Each guess must pass the mask at its position, so the sources chain freely. Each guess also has
a *kind*, and the engine counts how often each kind is right.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping

from maskloop import limits
from maskloop.grammar.match.merges import WORD_BYTES, first_token, forced_token
from maskloop.grammar.match.pooling import heir
from maskloop.grammar.protocol import FREE_POSITION, DraftPlan, Guess, MaskReply, Position, Vocabulary, Walker

_MATCHES = (1, 2, 3, 5, 8, 12, 24)
"""The lengths, in bytes, of the suffixes of the text that are searched for earlier in it."""
_TRIES = 3
"""For each length, how many of the latest occurrences are tried against the mask."""

FORCED, FORCED_TO_ITS_END, FORCED_AND_COPIED, FORCED_THEN_COPIED, CLOSING, KEY, COPIED = range(7)
PRIORS = (0.85, 0.85, 0.85, 0.6, 0.6, 0.7, *(rate * n / (n + 3) for n in _MATCHES for rate in (0.5, 0.8)))
"""How often each kind is right, until the engine has measured it. From COPIED on, each length of match has two
kinds: one for a guess of punctuation, and one for a word."""

_SENTENCE_END = re.compile(rb"[.;!?]\s|\r?\n")
_CLOSERS = (b'",', b'"}', b'"]', b",", b"}")
_WORDY = re.compile(rb"\s*[\w\x80-\xff]")


class FreeText:
    """A `Walker` that allows anything."""

    def position(self) -> Position:
        return FREE_POSITION

    def accept(self, token: int) -> bool:
        return True

    def rollback(self, count: int) -> None:
        """Free text has no state to roll back."""


def may_repeat(plan: DraftPlan) -> bool:
    """Whether the text ends in a match long enough to draft from. Most steps of free text fail this quick test."""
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
    """Draft from the matcher's position, `first`, and then roll the matcher back to it. The first guess that is too
    unlikely to draft is returned too, so that the engine learns its rate at no cost."""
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
    token = forced_token(forced, position, vocabulary.ids)
    if token is not None and len(vocabulary.tokens[token]) < len(forced):
        return token, FORCED
    is_at_key = token is None and position.slot and position.slot.is_key
    if is_at_key and (key := first_token(likely_key(), position, vocabulary.ids)) is not None:
        return key, KEY
    copied = _copied(text, position, vocabulary)
    if token is None:
        return copied
    # The end of the forced text often shares a token with what follows it, so prefer a copy that covers it all.
    if copied and vocabulary.tokens[copied[0]].startswith(forced):
        return copied[0], FORCED_AND_COPIED if copied[0] == token else FORCED_THEN_COPIED
    return token, FORCED_TO_ITS_END


def _copied(text: bytearray, position: Position, vocabulary: Vocabulary) -> tuple[int, int] | None:
    for match, start in _earlier_matches(text):
        following = bytes(text[start : start + WORD_BYTES])
        if _SENTENCE_END.match(following) and (token := _closer(position, vocabulary.ids)) is not None:
            return token, CLOSING
        if (token := first_token(following, position, vocabulary.ids)) is not None:
            return token, COPIED + 2 * match + bool(_WORDY.match(vocabulary.tokens[token]))
    return None


def _closer(position: Position, ids: Mapping[bytes, int]) -> int | None:
    """A token that ends a JSON value, as copied prose mostly ends with its sentence. None if a line may break here."""
    if b"\n" not in ids or position.allows(ids[b"\n"]):
        return None
    return next((ids[closer] for closer in _CLOSERS if closer in ids and position.allows(ids[closer])), None)


def _earlier_matches(text: bytearray) -> Iterator[tuple[int, int]]:
    """Earlier occurrences of the text's suffixes, longest first, each as an index into `_MATCHES` and its end offset. A
    longer suffix can't occur later than a shorter one last did, so the text is read once."""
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
