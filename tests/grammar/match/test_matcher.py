import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import Gbnf, Regex
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.spec.constraint import resolve

TOKENS = [b"a", b"b", b"ab", b"c", b""]
A, B, AB, C, STOP = range(5)


def matcher_for(output, *tokens, stop_ids=frozenset({STOP})):
    matcher = Compiler(Vocabulary(TOKENS, stop_ids)).compile(resolve(output).spec).matcher()
    for token in tokens:
        assert matcher.accept(token)
    return matcher


def allowed(matcher):
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")))


def test_rollback_truncates_the_same_list():
    matcher = matcher_for(Regex("abc"), A, B, C)
    history = matcher.tokens
    matcher.rollback(2)
    assert matcher.tokens is history
    assert history == [A]
    assert allowed(matcher) == {B}


def test_rollback_of_nothing_changes_nothing():
    matcher = matcher_for(Regex("abc"), AB)
    matcher.rollback(0)
    assert (matcher.tokens, allowed(matcher)) == ([AB], {C})


@pytest.mark.parametrize("count", [-1, 3])
def test_a_bad_rollback_raises_and_leaves_both_histories(count):
    matcher = matcher_for(Regex("abc"), A, B)
    with pytest.raises(ValueError, match=f"can't roll back {count} tokens of 2"):
        matcher.rollback(count)
    assert (matcher.tokens, allowed(matcher)) == ([A, B], {C})
    matcher.rollback(2)
    assert allowed(matcher) == {A, AB}


def test_rolling_back_a_stop_token_reopens_the_answer():
    matcher = matcher_for(Regex("ab+"), AB, STOP)
    assert matcher.terminated
    matcher.rollback(1)
    assert not matcher.terminated
    assert allowed(matcher) == {B, STOP}


def test_a_rejected_token_is_not_history():
    matcher = matcher_for(Regex("abc"), A)
    assert not matcher.accept(C)
    assert not matcher.accept(STOP)
    assert (matcher.tokens, allowed(matcher)) == ([A], {B})


def test_stop_ids_outside_the_logits_are_dropped():
    assert allowed(matcher_for(Regex("a"), A, stop_ids=frozenset({STOP, 5, 40, -1}))) == {STOP}


def test_a_mask_that_forbids_nothing_is_none():
    assert matcher_for(Regex("[abc]*")).mask() is None


def test_a_root_rule_that_refers_to_itself_has_right_masks():
    assert allowed(matcher_for(Gbnf('root ::= "a" root? "b"'), A)) == {A, B, AB}
    assert allowed(matcher_for(Gbnf('root ::= "a" root? "b"'), A, AB)) == {B}


@given(st.lists(st.tuples(st.sampled_from([A, B, AB, C]), st.integers(0, 4)), max_size=30))
def test_after_any_accepts_and_rollbacks_it_agrees_with_a_fresh_matcher_and_with_re(moves):
    pattern = "(ab|c)*a"
    matcher = matcher_for(Regex(pattern))
    for token, back in moves:
        if not matcher.accept(token):
            matcher.rollback(min(back, len(matcher.tokens)))
    text = b"".join(TOKENS[token] for token in matcher.tokens).decode()
    for cut in range(len(text) + 1):
        assert matcher.complete_without(cut) == bool(re.fullmatch(pattern, text[: len(text) - cut]))
    assert matcher.mask() == matcher_for(Regex(pattern), *matcher.tokens).mask()
