"""The arithmetic of several models on one device."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from maskloop.actors.policy.models import Need, divide
from maskloop.sizing.model.cache import Cache, Layer
from maskloop.sizing.plan import Plan
from maskloop.sizing.several import Candidate, fit_together, size_together

GIB = 2**30


def candidate(weights, token_bytes=2**17, context=None):
    plan = Plan(memory=None, weights=None, cache=Cache((Layer(token_bytes),)), dtype="float16", window=2**18)
    return Candidate(plan, weights, loading=weights // 8, logits=150_000, context=context)


def test_contexts_leave_room_for_the_models_that_fit_together():
    sizes, contexts = zip(*size_together([candidate(3 * GIB)] * 3, 9 * GIB), strict=True)
    assert (fit_together(sizes[:2], 9 * GIB), fit_together(sizes, 9 * GIB)) == (True, False)
    assert [context.tokens for context in contexts] == [19_456] * 3


def test_a_model_that_is_given_a_long_context_is_loaded_alone_and_shortens_no_other():
    (long, own), (short, other) = size_together([candidate(3 * GIB, context=32_768), candidate(3 * GIB)], 9 * GIB)
    assert not fit_together([long, short], 9 * GIB)
    assert (own.tokens, other.tokens) == (32_768, 38_912)


@given(st.lists(st.builds(candidate, st.integers(1, 8 * GIB), st.integers(1, 2**18)), min_size=2, max_size=6))
def test_two_models_that_fit_with_their_shortest_contexts_are_never_kept_apart(models):
    sized = size_together(models, memory := 10 * GIB)
    for model, (size, context) in zip(models, sized, strict=True):
        assert fit_together([size], memory)
        assert model.plan.cache.bytes(context.tokens) < size.room
    for one, other in combinations(range(len(models)), 2):
        pair = models[one], models[other]
        fits = sum(each.weights for each in pair) + max(each.least_room(memory) for each in pair) <= memory
        assert fit_together([sized[one][0], sized[other][0]], memory) == fits


@given(st.integers(0, 1000), st.lists(st.builds(Need, st.integers(0, 1200), st.integers(0, 3000)), min_size=1))
def test_shares_stay_inside_the_budget_and_the_oldest_request_can_always_run(budget, needs):
    shares = divide(budget, needs)
    assert budget - len(needs) < sum(shares) <= budget
    assert shares[0] >= min(needs[0].least, budget)


def test_shares_are_equal_until_a_model_needs_more():
    assert divide(900, [Need(10, 200), Need(), Need(50, 80)]) == [300, 300, 300]
    assert divide(900, [Need(10, 700), Need(), Need(50, 80)]) == [700, 100, 100]
