"""Specs to grammars, with xgrammar.

Nothing here can be interrupted, and a hostile constraint can crash it. So the runtime calls it only in workers.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import xgrammar

from maskloop import limits
from maskloop.errors import AnswerError, ConstraintError
from maskloop.grammar import checks, dialects, embedded, schema
from maskloop.grammar.emptiness import matches_nothing
from maskloop.grammar.matcher import Matcher
from maskloop.protocols import GrammarSpec, Vocabulary

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")


@dataclass(frozen=True)
class Grammar:
    """A compiled constraint, and its final check."""

    spec: GrammarSpec
    compiled: xgrammar.CompiledGrammar
    vocabulary: Vocabulary

    def matcher(self, stop_ids: frozenset[int] = frozenset()) -> Matcher:
        """`stop_ids` are special tokens that may end this answer, beside the vocabulary's own."""
        stops = _in_range(self.vocabulary.stop_ids | stop_ids, self.vocabulary)
        inner = xgrammar.GrammarMatcher(self.compiled, override_stop_tokens=stops or None)
        return Matcher(inner, self.vocabulary.tokens)

    def check(self, text: str) -> object:
        # Masks admit a few byte sequences that aren't UTF-8, such as surrogates, and those decode to U+FFFD.
        if "\ufffd" in text:
            matcher = xgrammar.GrammarMatcher(self.compiled)
            if not (matcher.accept_string(text) and matcher.is_completed()):
                raise AnswerError("the answer holds bytes that are not valid UTF-8", text)
        return checks.for_spec(self.spec)(text)


class Compiler:
    """Compiles for one vocabulary. It keeps nothing: CompileActor owns the cache."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._info = xgrammar.TokenizerInfo(
            list(vocabulary.tokens), stop_token_ids=_in_range(vocabulary.stop_ids, vocabulary)
        )
        # Dynamic compilation leaves each mask to its first use. A costly grammar then slows its own row,
        # where an eager compile would hold the one slot that every request needs.
        self._compiler = xgrammar.GrammarCompiler(
            self._info, max_threads=1, cache_enabled=False, enable_dynamic_compilation=True
        )

    def compile(self, spec: GrammarSpec) -> Grammar:
        return self.load(spec, self.build(spec))

    def build(self, spec: GrammarSpec) -> str:
        """The grammar, serialised. Raises `ConstraintError` if it is malformed, or can be seen to match nothing."""
        checks.for_spec(spec)
        with _refusing(spec):
            built = self._convert(spec).serialize_json()
        if matches_nothing(built):
            raise ConstraintError(
                f"the {spec.kind} matches nothing, since it recurses with no way to end; add a base case"
            )
        return built

    def load(self, spec: GrammarSpec, built: str) -> Grammar:
        with _refusing(spec):
            compiled = self._compiler.compile_grammar(xgrammar.Grammar.deserialize_json(built))
        return Grammar(spec, compiled, self._vocabulary)

    def _convert(self, spec: GrammarSpec) -> xgrammar.Grammar:
        match spec.kind:
            case "schema":
                flexible = spec.whitespace == "flexible"
                return xgrammar.Grammar.from_json_schema(
                    json.dumps(schema.lower(spec.text, extra_keys=spec.extra_keys), ensure_ascii=False),
                    strict_mode=False,
                    any_whitespace=flexible,
                    max_whitespace_cnt=limits.WHITESPACE_RUN if flexible else None,
                )
            case "regex":
                return xgrammar.Grammar.from_regex(dialects.from_python_regex(spec.text))
            case "choice":
                literals = (json.dumps(option, ensure_ascii=False) for option in json.loads(spec.text))
                return xgrammar.Grammar.from_ebnf("root ::= " + " | ".join(literals))
            case "gbnf":
                return _under_a_new_root(xgrammar.Grammar.from_ebnf(dialects.from_gbnf(spec.text)))
            case "lark":
                embedded.vet_lark(spec.text)
                return _under_a_new_root(xgrammar.Grammar.from_lark(spec.text, tokenizer_info=self._info))
            case "structural tag":
                return xgrammar.Grammar.from_structural_tag(embedded.vet_structural_tag(spec.text))


@contextmanager
def _refusing(spec: GrammarSpec) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        reason = _LOG_PREFIX.sub("", str(error)).strip().partition("\n")[0][:500]
        raise ConstraintError(f"the {spec.kind} can't be compiled: {reason}") from None


def _under_a_new_root(grammar: xgrammar.Grammar) -> xgrammar.Grammar:
    """xgrammar gives wrong masks for a root rule that refers to itself."""
    return xgrammar.Grammar.concat(grammar)


def _in_range(ids: frozenset[int], vocabulary: Vocabulary) -> list[int]:
    return sorted(token for token in ids if 0 <= token < len(vocabulary.tokens))
