"""The masks of quotes, on a vocabulary whose tokens cross quotation marks, escapes and characters."""

import json
import random
import re
import unicodedata
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import AnswerError, ConstraintError, JsonSchema, Lark, Quote, StructuralTag
from maskloop.grammar.compile import lowering
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.match.quotes.source import Source
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.spec.constraint import resolve
from tests.support.masks import open_tokens
from tests.support.speaker import record

QUOTE = {"type": "string", "x-quote": True}
_LONG = ["ab", " ab", "ab c", "é", "aé", "🎉", "\\n", '\\"', "\\\\", "\\r\\n", '["', '"]', '", "', '"a', ' "a', 'b"']
_LONG += ['b"]', '."', '""', '"a"', '": "', '": "c', '\\""', "null", "12", "[]", '{"', '"}', "  "]
TOKENS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in _LONG] + ["é".encode()[1:] + b" ", b""]
STOP = len(TOKENS) - 1
COMPILER = Compiler(Vocabulary(TOKENS, frozenset({STOP})))

PARTS = ["a", "ab", "c", "12", "é", "e\u0301", "🎉", " ", "  ", "\r\n", "\n", "\t", '"', "\\", ",", "-", "\x01", "中"]
sources = st.lists(st.sampled_from(PARTS), max_size=9).map("".join)


def compiled(output):
    return COMPILER.compile(resolve(output).spec)


def pieces(source):
    """The oracle: every piece that starts and ends between words, and not with a space."""

    def in_word(at):
        while at and unicodedata.combining(source[at]):
            at -= 1
        return source[at].isalnum() and source[at] != "中"

    def is_cut(at):
        if at in (0, len(source)):
            return True
        return not unicodedata.combining(source[at]) and not (in_word(at - 1) and in_word(at))

    cuts = filter(is_cut, range(len(source) + 1))
    return {piece for start, end in combinations(cuts, 2) if (piece := source[start:end]) == piece.strip()}


def written(values):
    return {json.dumps(value, ensure_ascii=False).encode() for value in values}


def assert_allows_exactly(grammar, source, answers, seed=0):
    """Walks at random. At each step the mask must have just the tokens that go on towards one of the answers."""
    rng = random.Random(seed)
    for _ in range(4):
        matcher, text = grammar.matcher(source=source), b""
        while True:
            rests = [answer[len(text) :] for answer in answers if answer.startswith(text)]
            starts = {rest[:size] for rest in rests for size in range(1, 9)}
            right = [token for token, piece in enumerate(TOKENS[:STOP]) if piece in starts] + [STOP] * (b"" in rests)
            assert open_tokens(matcher).tolist() == right, text
            assert not matcher.accept(next(token for token in rng.sample(range(STOP), STOP) if token not in right))
            if (token := rng.choice(right)) == STOP:
                break
            assert matcher.accept(token)
            matcher.rollback(1)
            assert matcher.accept(token)
            text += TOKENS[token]


@pytest.mark.parametrize(
    ("rules", "fits"),
    [
        ({}, lambda piece: True),
        ({"minLength": 3, "maxLength": 5}, lambda piece: 3 <= len(piece) <= 5),
        ({"pattern": r"^a[\s\S]*c$"}, lambda piece: piece[0] + piece[-1] == "ac"),
        ({"pattern": '["é]', "maxLength": 4}, lambda piece: re.search('["é]', piece) and len(piece) <= 4),
        ({"enum": ["ab", "a b", "12", "中"]}, lambda piece: piece in ("ab", "a b", "12", "中")),
    ],
)
def test_masks_allow_just_the_pieces_of_the_source_that_fit(rules, fits):
    grammar = compiled(record(k={"anyOf": [QUOTE | rules, {"type": "null"}]}))

    @given(sources, st.integers(0, 99))
    def holds(source, seed):
        values = [None, *filter(fits, pieces(source))]
        assert_allows_exactly(grammar, source, written({"k": value} for value in values), seed)

    holds()


def test_every_quote_equals_its_span():
    grammar = compiled(list[Quote])

    @given(sources.filter(str.strip), st.data())
    def holds(source, data):
        quotes = data.draw(st.lists(st.sampled_from(sorted(pieces(source))), max_size=4))
        text, matcher = json.dumps(quotes, ensure_ascii=False), grammar.matcher(source=source)
        assert all(map(matcher.accept, [*text.encode(), STOP]))
        grammar.check(text, source)
        spans = grammar.spans(text, source)
        assert [source[slice(*spans[f"/{index}"])] for index in range(len(quotes))] == quotes

    holds()


def test_a_list_whose_items_have_nothing_to_quote_is_empty():
    items = record(n={"const": 1}, k=QUOTE | {"pattern": r"^\d+$"})
    grammar = compiled({"type": "array", "items": items, "maxItems": 1})
    assert_allows_exactly(grammar, "ab c", written([[]]))
    assert_allows_exactly(grammar, "ab 12", written([[], [{"n": 1, "k": "12"}]]))


@pytest.mark.parametrize(("source", "problem"), [(" \n", "is empty"), ("ab", "no piece that fits")])
def test_a_required_quote_with_nothing_to_quote_is_refused(source, problem):
    with pytest.raises(ConstraintError, match=problem):
        compiled(record(k=QUOTE | {"minLength": 3})).matcher(source=source)


def test_a_pattern_that_too_many_pieces_match_is_refused(monkeypatch):
    monkeypatch.setattr("maskloop.limits.PATTERNED_QUOTES", 1000)
    with pytest.raises(ConstraintError, match="anchor the pattern"):
        compiled(QUOTE | {"pattern": "a"}).matcher(source="ab " * 50)


def test_only_the_branch_of_a_union_that_quotes_is_held_to_the_source():
    other = {"enum": ["ab", "zz"]}
    first, second = record(k=QUOTE, x={"const": 1}), record(k=other, y={"const": 2})
    answers = [{"k": k, "x": 1} for k in ("ab", "c", "ab c")] + [{"k": k, "y": 2} for k in ("ab", "zz")]
    for seed in range(10):
        assert_allows_exactly(compiled({"anyOf": [first, second]}), "ab c", written(answers), seed)


def test_quotes_and_keys_in_any_order_hold_together():
    grammar = compiled({"properties": {"a": QUOTE, "b": QUOTE}})
    singles = [{key: value} for key in "ab" for value in ("c", "12", "c 12")]
    pairs = [one | other for one in singles for other in singles if one.keys() != other.keys()]
    assert_allows_exactly(grammar, "c 12", written([{}, *singles, *pairs]))


def test_the_bounds_of_an_ordinary_string_still_hold_beside_a_quote():
    grammar = compiled(record(a={"type": "string", "minLength": 3, "maxLength": 4}, b=QUOTE))
    matcher, may_close = grammar.matcher(source="c"), []
    assert all(map(matcher.accept, b'{"a": "'))
    for _ in range(4):
        assert matcher.accept(ord("z"))
        may_close.append(ord('"') in open_tokens(matcher))
    assert may_close == [False, False, True, True]
    assert ord("z") not in open_tokens(matcher)


def test_flexible_whitespace_quotes_too():
    matcher = compiled(JsonSchema(list[Quote], whitespace="flexible")).matcher(source="ab c")
    assert all(map(matcher.accept, b'[\n  "ab" ,"'))
    assert open_tokens(matcher).tolist() == [ord("a"), ord("c"), TOKENS.index(b"ab"), TOKENS.index(b"ab c")]


@pytest.mark.parametrize(
    ("source", "whole", "cut"),
    [
        ("for 19.50 each", ["19.50", "for"], ["19", "50", ".", "fo", "for "]),
        ("Ada's (v2)", ["Ada", "Ada's", "(v2)", "v2"], ["2", "da"]),
        ("cafe\u0301 👩\u200d🔬 🇩🇪 👍🏽", ["cafe\u0301", "👩\u200d🔬", "🇩🇪", "👍🏽"], ["cafe", "👩", "🔬", "🇩", "👍"]),
        ("他住在北京。ฉันอยู่ที่นี่ 서울에서", ["北京", "ฉัน", "서울"], ["ฉ"]),
        ("\ufeffमैं दिल्ली में", ["दिल्ली", "मैं"], ["दि", "\ufeffमैं"]),
    ],
)
def test_a_quote_starts_and_ends_between_words_unless_the_script_has_no_spaces(source, whole, cut):
    assert [piece for piece in whole + cut if Source(source).find(piece)] == whole


def test_the_final_check_holds_a_quote_to_the_source():
    grammar = compiled({"type": "object", "propertyNames": QUOTE})
    assert grammar.repairable
    grammar.check('{"ab": 1}', "ab c")
    with pytest.raises(AnswerError, match="'zz' is not a piece of the source"):
        grammar.check('{"zz": 1}', "ab c")


def test_the_keyword_is_a_rule_only_when_it_is_true():
    assert [str(rule) for rule in lowering.lower(resolve(Quote).spec).enforced] == [
        "type at /type",
        "x-quote at /x-quote",
    ]
    assert not compiled(QUOTE | {"x-quote": False}).listing.quotes
    with pytest.raises(ConstraintError, match=r"/x-quote.*true or false"):
        compiled({"x-quote": "yes"})


@pytest.mark.parametrize(
    "output",
    [
        Lark(f"start: %json {json.dumps(QUOTE)}"),
        StructuralTag({"type": "structural_tag", "format": {"type": "json_schema", "json_schema": QUOTE}}),
    ],
)
def test_a_quote_that_no_mask_or_check_would_see_is_refused(output):
    with pytest.raises(ConstraintError, match="x-quote"):
        compiled(output)
