"""Compiles specs with xgrammar. It runs only in workers: it can't be interrupted, and a constraint can crash it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import xgrammar

from maskloop import limits
from maskloop.errors import AnswerError, ArgumentError, ConstraintError
from maskloop.grammar import xgrammar_internals
from maskloop.grammar.compile import lowering
from maskloop.grammar.compile.rules import Lowered
from maskloop.grammar.match import checks
from maskloop.grammar.match.answers.documents import Documents
from maskloop.grammar.match.answers.slots import Slots
from maskloop.grammar.match.keys import listing
from maskloop.grammar.match.keys.keyed_parser import KeyedNetwork, KeyedParser, SkimmingParser
from maskloop.grammar.match.keys.listing import Listing
from maskloop.grammar.match.keys.recogniser import KeyedRecogniser, TokenIndex
from maskloop.grammar.match.matcher import LocalMatcher
from maskloop.grammar.match.network import Network
from maskloop.grammar.match.parser import LIST_SOURCE_BYTES, Parser, is_list
from maskloop.grammar.match.pooling import Pooling
from maskloop.grammar.match.quotes.grammar import Quotes, QuoteTables
from maskloop.grammar.match.quotes.spans import of_quotes
from maskloop.grammar.match.recogniser import Recogniser
from maskloop.grammar.protocol import BYTES, GrammarSpec, Vocabulary
from maskloop.grammar.steering.in_worker.endings import Spelling
from maskloop.grammar.steering.in_worker.judge import Holding
from maskloop.grammar.steering.in_worker.reviewer import Reviewer
from maskloop.grammar.tools import parsing
from maskloop.grammar.tools.offer import Offer
from maskloop.types import Rule, Span, ToolCall


@dataclass(frozen=True)
class LoadedGrammar:
    """A compiled constraint, and its final check. It implements `maskloop.grammar.protocol.Grammar`."""

    spec: GrammarSpec
    compiled: xgrammar.CompiledGrammar
    vocabulary: Vocabulary
    repairable: bool
    pooling: Pooling | None
    listing: Listing
    index: TokenIndex
    plain_spelling: Spelling
    quote_tables: QuoteTables

    @cached_property
    def network(self) -> Network:
        return Network(self.compiled.grammar, self.vocabulary.tokens)

    @cached_property
    def _keyed_network(self) -> KeyedNetwork:
        return KeyedNetwork(self.compiled.grammar, self.vocabulary.tokens, self.listing)

    @cached_property
    def _quotes(self) -> Quotes:
        return Quotes(self.compiled.grammar, self.listing, self.quote_tables, lambda: self.network)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.vocabulary, self._markers) if self._markers else self.plain_spelling

    @cached_property
    def holding(self) -> Holding:
        return Holding(frozenset(lowering.lower(self.spec).checked_after))

    @cached_property
    def _documents(self) -> Documents:
        return Documents(self.spec)

    @cached_property
    def _is_list(self) -> bool:
        kind, source = self.spec.kind, self.spec.text
        may_be = kind in ("regex", "gbnf", "lark") and "|" in source and len(source) <= LIST_SOURCE_BYTES
        return kind == "choice" or (may_be and is_list(self.parser().start, len(source)))

    @cached_property
    def _early_endings(self) -> list[tuple[str, int]]:
        may_have_any = self.spec.kind in ("lark", "structural tag")
        return xgrammar_internals.early_endings(self.compiled.grammar) if may_have_any else []

    @cached_property
    def _markers(self) -> dict[int, bytes]:
        markers = Offer.of(self.spec).markers if self.spec.kind == "tools" else {}
        return {token: name.encode() for name, token in markers.items()}

    @cached_property
    def _triggers(self) -> list[bytes]:
        offer = Offer.of(self.spec) if self.spec.kind == "tools" else None
        chooses = offer and offer.after_results and not (offer.required or offer.form.answer)
        return [trigger.encode() for trigger in offer.triggers] if offer and chooses else []

    def matcher(self, stop_ids: frozenset[int] = frozenset(), source: str | None = None) -> LocalMatcher:
        """`stop_ids` are special tokens that may end this answer, beside the vocabulary's own. With no `source`,
        a quote is any string."""
        stops = _in_range(self.vocabulary.stop_ids | stop_ids, self.vocabulary)
        new_reviewer = partial(Reviewer, self, stop_ids=stops, source=source)
        pieces = self.spelling.pieces if self._markers else self.vocabulary.tokens
        new_slots = partial(Slots, self._documents, pieces=pieces, is_list=self._is_list)
        recogniser = self.recogniser(stops)
        if self.listing.quotes and source is not None:
            recogniser = self._quotes.recogniser(recogniser, source, self.spelling, stops)
        return LocalMatcher(
            recogniser, self.vocabulary, self._markers, new_reviewer, new_slots, self.pooling, self._triggers
        )

    def parser(self, source: str | None = None) -> Parser:
        if self.listing.quotes and source is not None:
            return self._quotes.parser(source)
        return KeyedParser(self._keyed_network) if self.listing.objects else Parser(self.network)

    def recogniser(self, stops: list[int]) -> Recogniser:
        """Makes xgrammar's own matcher, wrapped so that it remembers keys if some object's may come in any order."""
        inner = xgrammar.GrammarMatcher(self.compiled, override_stop_tokens=stops or None)
        if not self.listing.objects:
            return inner
        punctuations = {each.punctuation for each in self.listing.objects}
        return KeyedRecogniser(inner, lambda: SkimmingParser(self._keyed_network), punctuations, self.index, stops)

    def check_prefill(self, prefill: Sequence[int], source: str | None = None) -> None:
        matcher, pieces = self.matcher(source=source), [self.spelling.pieces[token] for token in prefill]
        if (at := next((index for index, token in enumerate(prefill) if not matcher.accept(token)), None)) is None:
            return
        before, rest = (b"".join(part).decode(errors="replace") for part in (pieces[:at], pieces[at:]))
        place = f"go on with {rest[:40]!r} after {before[-40:]!r}" if before else f"begin with {rest[:40]!r}"
        forced = f", where it must have {text[:40]!r}" if (text := matcher.forced().decode()) else ""
        raise ArgumentError(f"the prefill doesn't fit the constraint: an answer can't {place}{forced}")

    def shortest(self, room: int, source: str | None = None, prefill: Sequence[int] = ()) -> int:
        if attribute := next((name for name, most in self._early_endings if name != "max_tokens" or most < room), None):
            raise ConstraintError(
                f'on_limit="close" can\'t plan an ending where {attribute} may end a part of the answer; '
                f'take {attribute} out of the grammar, or use on_limit="cut"'
            )
        return Reviewer(self, prefill, (), source).shortest(room)

    def admits(self, text: str) -> bool:
        matcher = self.recogniser([])
        return matcher.accept_string(text.encode(errors="surrogatepass")) and matcher.is_completed()

    def check(self, text: str, source: str | None = None) -> list[ToolCall]:
        """Runs the final check on a text that the masks admitted, and returns its tool calls. Raises `AnswerError`."""
        if self.spec.kind == "tools":
            return parsing.check(self.spec, text, source)
        # xgrammar's own classes admit a few byte sequences that aren't UTF-8, and those decode to U+FFFD.
        if "\ufffd" in text and self.spec.kind not in lowering.KINDS and not self.admits(text):
            raise AnswerError("the answer holds bytes that are not valid UTF-8", text)
        checks.check(self.spec, text, source, masked=True)
        return []

    def spans(self, text: str, source: str) -> dict[str, Span]:
        return of_quotes(self.spec, text, self._quotes.source(source))


class Compiler:
    """Compiles for one vocabulary. It keeps no grammar: CompileActor owns the cache."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._pooling = Pooling(vocabulary)  # It is built here so that forked workers share it.
        self._index = TokenIndex(vocabulary.tokens)
        self._spelling = Spelling(vocabulary, {})
        self._quote_tables = QuoteTables(vocabulary)
        stop_ids = _in_range(vocabulary.stop_ids, vocabulary)
        info = xgrammar.TokenizerInfo(list(vocabulary.tokens), stop_token_ids=stop_ids)
        # Dynamic compilation leaves each mask to its first use, so that no compile holds the slot long. With it, and
        # with a limit, xgrammar caches only the masks of rules, in a third of the limit.
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_limit_bytes=3 * limits.RULE_CACHE_BYTES, enable_dynamic_compilation=True
        )

    def compile(self, spec: GrammarSpec) -> LoadedGrammar:
        lowered = self.build(spec)
        return self.load(spec, lowered.grammar, repairable=lowered.repairable)

    def build(self, spec: GrammarSpec) -> Lowered:
        """Lowers a spec. Raises `ConstraintError` if it is malformed, or can be seen to match nothing."""
        tokens = None if self._vocabulary == BYTES else self._vocabulary.tokens
        if spec.kind in lowering.KINDS:
            return lowering.lower(spec, tokens)
        with _refusing(spec):
            built = xgrammar.Grammar.from_structural_tag(lowering.lower_parts(spec.text, tokens)).serialize_json()
        if xgrammar_internals.matches_nothing(built):
            raise ConstraintError(
                f"the {spec.kind} matches nothing, since it recurses with no way to end; add a base case"
            )
        return Lowered(built, (Rule("", spec.kind),))

    def load(self, spec: GrammarSpec, built: str, *, repairable: bool) -> LoadedGrammar:
        read = xgrammar.Grammar.from_ebnf if spec.kind in lowering.KINDS else xgrammar.Grammar.deserialize_json
        pooling = self._pooling if spec.kind in ("schema", "choice", "tools") else None
        with _refusing(spec):
            compiled = self._compiler.compile_grammar(read(built))
        listed = listing.read(built) if spec.kind in ("schema", "tools") else Listing([], [], [])
        tables = self._index, self._spelling, self._quote_tables
        return LoadedGrammar(spec, compiled, self._vocabulary, repairable, pooling, listed, *tables)


@contextmanager
def _refusing(spec: GrammarSpec) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ConstraintError(f"the {spec.kind} can't be compiled: {xgrammar_internals.reason(error)}") from None


def _in_range(ids: frozenset[int], vocabulary: Vocabulary) -> list[int]:
    return sorted(token for token in ids if 0 <= token < len(vocabulary.tokens))
