"""How a tokenizer would spell a text, from its vocabulary alone."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise

from maskloop.grammar.protocol import Position, mask_allows

WORD_BYTES = 24
_WORD = re.compile(rb"\s*\S+\n*|\s+")
_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]*|.", re.DOTALL)


def first_token(text: bytes, position: Position, ids: Mapping[bytes, int]) -> int | None:
    """The token that a tokenizer would begin the text with. If the mask forbids that, the longest that it allows."""
    word = _WORD.match(text, 0, WORD_BYTES)
    if not word or not (starts := allowed_starts(word[0], position, ids)):
        return None
    # Byte-pair encoding is slow, so it is run only where the mask leaves a choice.
    natural = ids.get(_first_piece(word[0], ids)) if len(starts) > 1 else None
    return natural if natural is not None and natural in starts else starts[-1]


def forced_token(forced: bytes, position: Position, ids: Mapping[bytes, int]) -> int | None:
    """`first_token` of the text that the grammar forces, which the position's slot often knows already."""
    known = position.slot.forced if forced and position.slot else None
    return first_token(forced, position, ids) if known is None else known


def allowed_starts(text: bytes, position: Position, ids: Mapping[bytes, int]) -> list[int]:
    """The allowed tokens that are prefixes of the text, the shortest first."""
    starts = [ids[start] for size in range(len(text)) if (start := text[: size + 1]) in ids]
    return [token for token in starts if mask_allows(position.mask, token)]


def _first_piece(word: bytes, ids: Mapping[bytes, int]) -> bytes:
    """The word's first token under byte-pair encoding. Vocabularies are in the order of merges, so ids are ranks."""
    if word in ids:
        return word
    pieces: list[bytes] = []
    for character in _CHARACTER.findall(word):
        pieces += [character] if character in ids else [bytes([byte]) for byte in character]
    ranks = [ids.get(left + right, math.inf) for left, right in pairwise(pieces)]
    while (best := min(ranks, default=math.inf)) < math.inf:
        at = ranks.index(best)
        pieces[at] += pieces.pop(at + 1)
        del ranks[at]
        for pair in range(max(at - 1, 0), min(at + 1, len(ranks))):
            ranks[pair] = ids.get(pieces[pair] + pieces[pair + 1], math.inf)
    return pieces[0]
