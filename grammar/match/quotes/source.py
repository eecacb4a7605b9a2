"""A source text, and the places in it where a quote may start or end."""

import json
from functools import cached_property, lru_cache

import numpy as np
import regex
from numpy.typing import NDArray

Offsets = NDArray[np.int32]

UNSPACED = r"\p{lb=ID}\p{lb=CJ}\p{lb=SA}\p{Han}\p{Hangul}"
"""The scripts in which any character may start a word. Korean has spaces, but its particles join the word before."""

_SPACE, _MARK, _JOINER, _DIGIT, _LETTER, _FLAG, _POINT, _OTHER = range(8)
_CLASSES = regex.compile(
    rf"([\s\ufeff])|([\p{{M}}\p{{Emoji_Modifier}}\U000e0020-\U000e007f])|(\u200d)|(\d)|([\w--[{UNSPACED}]])"
    r"|(\p{Regional_Indicator})|(\.)|(.)",
    regex.VERSION1 | regex.DOTALL,
)
"""The groups are in the order of the numbers above."""


class Source:
    """It is built in time and memory linear in the text's length, and never changes, so threads may share it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        classes = self._by_character(0)
        is_cut = np.ones(len(text) + 1, bool)
        is_cut[1:-1] = ~_joined(classes)
        self.may_start = is_cut & np.append(classes != _SPACE, False)
        self.may_end = is_cut & np.append(False, classes != _SPACE)
        """For each offset in the text, its end included: whether a quote may start there, and whether it may end."""

    @cached_property
    def escaped(self) -> NDArray[np.uint8]:
        """The bytes that stand for the text inside a JSON string."""
        return np.frombuffer(escaped(self.text), np.uint8)

    @cached_property
    def offsets(self) -> Offsets:
        """For each offset in the text, its end included: the same place in `escaped`."""
        return np.append(np.int32(0), np.cumsum(self._by_character(1), dtype=np.int32))

    def find(self, piece: str) -> list[int]:
        """Each offset at which the piece stands as a quote may."""
        found, at = [], -1
        while piece and (at := self.text.find(piece, at + 1)) >= 0:
            if self.may_start[at] and self.may_end[at + len(piece)]:
                found.append(at)
        return found

    def _by_character(self, column: int) -> NDArray[np.uint8]:
        """One of the `_traits` of each character. Each distinct character is examined once."""
        table = np.zeros(int(self._codes.max(initial=0)) + 1, np.uint8)
        table[self._codes] = 1
        distinct = np.flatnonzero(table)
        table[distinct] = [_traits(code)[column] for code in distinct.tolist()]
        return table[self._codes]


def escaped(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogatepass")


@lru_cache(8192)
def _traits(code: int) -> tuple[int, int]:
    """A character's class, and its size in bytes when it is escaped."""
    found = _CLASSES.match(chr(code))
    assert found
    assert found.lastindex
    return found.lastindex - 1, len(escaped(chr(code)))


def _joined(classes: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """For each two neighbours: whether they belong to one word, one number such as 9.50, or one emoji."""
    is_attached = (classes == _MARK) | (classes == _JOINER)
    bases = classes[np.maximum.accumulate(np.where(is_attached, 0, np.arange(len(classes), dtype=np.int32)))]
    is_digit = bases == _DIGIT
    in_word = is_digit | (bases == _LETTER)
    in_word[1:-1] |= (bases[1:-1] == _POINT) & is_digit[:-2] & is_digit[2:]
    joined: NDArray[np.bool_] = (in_word[:-1] & in_word[1:]) | ((bases[:-1] == _FLAG) & (bases[1:] == _FLAG))
    joined |= (is_attached[1:] | (classes[:-1] == _JOINER)) & (bases[:-1] != _SPACE) & (classes[1:] != _SPACE)
    return joined
