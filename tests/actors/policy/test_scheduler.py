from hypothesis import given
from hypothesis import strategies as st

from maskloop.actors.policy.scheduler import Demand, schedule


def plan(tokens, budget):
    return {feed.row: feed.tokens for feed in schedule([Demand(*row) for row in enumerate(tokens)], budget)}


@given(st.lists(st.integers(0, 300), max_size=10), st.integers(1, 256))
def test_decoders_and_the_oldest_prompt_advance_and_the_budget_is_used_in_full(tokens, budget):
    fed = plan(tokens, budget)
    prompts = [row for row, count in enumerate(tokens) if count > 1]
    assert all(fed[row] == count for row, count in enumerate(tokens) if count <= 1)
    assert all(0 < fed[row] <= tokens[row] for row in prompts if row in fed or row == prompts[0])
    assert sum(fed.get(row, 0) for row in prompts) == min(budget, sum(tokens[row] for row in prompts))


def test_a_long_prompt_does_not_hold_up_a_short_one():
    assert plan([5000, 4000, 30], 128) == {0: 64, 1: 34, 2: 30}


def test_a_watched_step_takes_a_small_chunk_and_speculation_gets_only_spare_steps():
    reader, doomed = Demand(0, 1, watched=True), Demand(2, 500, speculative=True)
    for demands, expected in [
        ([reader, Demand(1, 32, 32), Demand(3, 32, 32)], {0: 1, 1: 6}),
        ([reader, Demand(1, 1, 32), Demand(3, 1, 32), Demand(4, 0, 32)], {0: 1, 1: 1, 4: 0}),
        ([reader, Demand(1, 5000, 5000), Demand(3, 10, 10)], {0: 1, 1: 54, 3: 10}),
        ([doomed, Demand(0, 1)], {0: 1}),
        ([Demand(0, 9, watched=True), Demand(1, 32, 32)], {0: 9, 1: 6}),
        ([doomed], {2: 128}),
    ]:
        assert {feed.row: feed.tokens for feed in schedule(demands, 128)} == expected
