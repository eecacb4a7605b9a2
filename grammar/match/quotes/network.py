"""A grammar's network for one source. Each quote's rule is a trie of the source's pieces, of which only the nodes that
an answer reaches are ever made. A node holds the places at which the quote so far stands in the source."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskloop.grammar.match.network import NEVER, Network, NetworkNode
from maskloop.grammar.match.quotes.pieces import Indices, Pieces
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.match.quotes.trie import Tokens, TokenTrie


class _Prefix(NamedTuple):
    """The start of a quote: its size in bytes, and the indices of the pieces' starts at which it stands."""

    pieces: Pieces
    indices: Indices
    size: int


class SourceIndex:
    """One source, for one grammar. `kinds` has the pieces of each of its quote rules. Threads may share it."""

    def __init__(self, source: Source, kinds: Sequence[Pieces], trie: TokenTrie) -> None:
        self.source = source
        self.trie = trie
        self.roots = [_Prefix(pieces, np.arange(len(pieces.starts), dtype=np.int32), 0) for pieces in kinds]
        self.costs = tuple(
            int(pieces.least(indices, 0).min()) + 1 if len(indices) else NEVER for pieces, indices, _ in self.roots
        )
        """The bytes in each kind's shortest quote, with its closing mark."""

    @cached_property
    def longest(self) -> Tokens:
        return self.trie.longest(self.source.escaped)


class QuoteNodes(dict[int, NetworkNode]):
    """A network's nodes, and those of its quotes, which have negative numbers. Only one thread may use it."""

    def __init__(self, network: Network, index: SourceIndex) -> None:
        super().__init__((number, node) for number, node in network.nodes.items() if number >= 0)
        self._index = index
        self._prefixes = {~kind: root for kind, root in enumerate(index.roots)}
        self._exit = ~len(index.roots)
        self[self._exit] = NetworkNode(True, cost=0)
        self._edges: list[tuple[int, int]] = []
        """The parent and the byte of each node that an edge leads to, in the order of their numbers."""

    def __missing__(self, number: int) -> NetworkNode:
        pieces, indices, size = self._prefix(number)
        node = self[number] = NetworkNode(False)
        if len(indices):
            node.cost = int(pieces.least(indices, size).min()) - size + 1
            following = self._index.source.escaped[pieces.starts[indices[pieces.most[indices] > size]] + size]
            for byte in np.bincount(following).nonzero()[0].tolist():
                self._edges.append((number, byte))
                node.reads.append((byte, byte, self._exit - len(self._edges)))
            node.reads += [(ord('"'), ord('"'), self._exit)] * (node.cost == 1)
        return node

    def tokens(self, number: int) -> NDArray[np.bool_]:
        """`[vocab]`: whether each token goes on with the quote from this node, without ending it."""
        pieces, indices, size = self._prefix(number)
        return self._index.trie.prefixes(
            self._index.longest[pieces.starts[indices] + size], pieces.most[indices] - size
        )

    def _prefix(self, number: int) -> _Prefix:
        if number not in self._prefixes:
            parent, byte = self._edges[self._exit - number - 1]
            pieces, indices, size = self._prefixes[parent]
            following = self._index.source.escaped.take(pieces.starts[indices] + size, mode="clip")
            kept = (following == byte) & (pieces.most[indices] > size)
            self._prefixes[number] = _Prefix(pieces, indices if kept.all() else indices[kept], size + 1)
        return self._prefixes[number]
