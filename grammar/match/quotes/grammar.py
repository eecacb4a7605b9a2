"""One compiled grammar's quotes: its latest sources, and the parser and the recogniser for an answer from one."""

import threading
from collections.abc import Callable, Collection
from copy import copy
from functools import cached_property, lru_cache

import xgrammar
from cachetools import LRUCache, cached

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.match.keys.keyed_parser import KeyedNetwork, KeyedParser, SkimmingParser
from maskloop.grammar.match.keys.listing import Listing, QuoteRule
from maskloop.grammar.match.network import NEVER, Network
from maskloop.grammar.match.parser import Frame, Parser
from maskloop.grammar.match.quotes.network import QuoteNodes, SourceIndex
from maskloop.grammar.match.quotes.pieces import Matching, Pieces, Sized
from maskloop.grammar.match.quotes.recogniser import MarkedTokens, QuoteRecogniser
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.match.quotes.trie import TokenTrie
from maskloop.grammar.match.recogniser import Recogniser
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.steering.in_worker.endings import Spelling

_KEPT_SOURCES = 256
_KEPT_NETWORKS = 8


class QuoteTables:
    """What quotes need of a vocabulary. Each table is made when a worker first meets a quote."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @cached_property
    def trie(self) -> TokenTrie:
        return TokenTrie(self.vocabulary.ids, len(self.vocabulary.tokens))

    @cached_property
    def marked(self) -> MarkedTokens:
        return MarkedTokens(self.vocabulary.tokens)


class Quotes:
    """`plain` gives the network in which quotes are ordinary strings. Threads may share this."""

    def __init__(
        self, grammar: xgrammar.Grammar, listing: Listing, tables: QuoteTables, plain: Callable[[], Network]
    ) -> None:
        self._grammar, self._listing, self._tables, self._plain = grammar, listing, tables, plain
        self._measured = lru_cache(_KEPT_NETWORKS)(self._measure)
        recent = LRUCache[str, SourceIndex](limits.SOURCE_CACHE_CHARACTERS, _weight)
        self._index = cached(recent, key=str, lock=threading.Lock())(self._new_index)

    def source(self, text: str) -> Source:
        return self._index(text).source

    def parser(self, source: str) -> Parser:
        return KeyedParser(self._network(source)[0])

    def recogniser(self, inner: Recogniser, source: str, spelling: Spelling, stops: Collection[int]) -> QuoteRecogniser:
        network, nodes = self._network(source)
        return QuoteRecogniser(inner, SkimmingParser(network), nodes, self._tables.marked, spelling, stops)

    def _network(self, source: str) -> tuple[KeyedNetwork, QuoteNodes]:
        """The network for one answer. Raises `ConstraintError` if no answer is possible."""
        network = copy(self._measured((index := self._index(source)).costs))
        if network.nodes[network.root].cost == NEVER and NEVER in index.costs:
            problem = "has no piece that fits its pattern and its length" if source.strip() else "is empty"
            raise ConstraintError(f"the answer needs a quote, but the source {problem}; allow null in its place")
        network.nodes = nodes = QuoteNodes(network, index)
        return network, nodes

    def _measure(self, costs: tuple[int, ...]) -> KeyedNetwork:
        """A source changes the rest of the network only by these costs, which are the same for most."""
        opaque = [(quote.rule, cost) for quote, cost in zip(self._listing.quotes, costs, strict=True)]
        return KeyedNetwork(self._grammar, self._tables.vocabulary.tokens, self._listing, opaque)

    def _new_index(self, text: str) -> SourceIndex:
        source = Source(text)
        return SourceIndex(source, [self._pieces(source, quote) for quote in self._listing.quotes], self._tables.trie)

    def _pieces(self, source: Source, quote: QuoteRule) -> Pieces:
        if not quote.has_pattern:
            return Sized(source, quote.low, quote.high)
        network = self._plain()
        return Matching(source, Parser(network).state([(network.starts[network.rules[quote.rule]], 0, Frame(0))]))


def _weight(index: SourceIndex) -> int:
    """The latest source is kept however long it is, and the shortest still take some room."""
    most = limits.SOURCE_CACHE_CHARACTERS
    return min(max(len(index.source.text), most // _KEPT_SOURCES), most)
