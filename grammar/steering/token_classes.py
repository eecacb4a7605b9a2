"""Sets of tokens, by how their text begins."""

import string

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.protocol import Vocabulary

Ids = NDArray[np.intp]

DELIMITERS = b" \t\r\n,;\"'()[]{}<>|="
"""They part the words of a text that isn't JSON."""


class TokenClasses:
    """For one vocabulary. Each class is the rising ids of its tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        firsts = np.array([piece[0] if piece else -1 for piece in vocabulary.tokens])

        def beginning_with(characters: bytes) -> Ids:
            return np.flatnonzero(np.isin(firsts, list(characters)))

        self.quotes = beginning_with(b'"')
        self.number_ends = beginning_with(b" \t\r\n,]}")
        self.word_ends = beginning_with(DELIMITERS)
        self.separators = beginning_with((string.punctuation + string.whitespace).encode())
