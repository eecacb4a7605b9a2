"""Who gets memory, and how much of it a step or a run may take. No model and no loop."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from maskloop import limits
from maskloop.actors.policy.admission import LogprobBytes, Seat, SeatClaim, next_seated
from maskloop.actors.policy.fairness import FairQueue, Party
from maskloop.actors.policy.memory import Forecast, allow_drafts, grant, shrink
from maskloop.actors.policy.scheduler import AwaitingRoom, BatchRow, Computing, History
from maskloop.engine.protocol import Feed
from maskloop.sizing.cost import Budget, Cost
from maskloop.sizing.model.cache import Cache, Layer

COST = Cost(
    Cache((Layer(3), Layer(2, window=20)), state_bytes=7, block=4), token_bytes=9, pair_bytes=1, sliding_copies=1
)


def row_of(tokens, left, *, answered=0, has_room=True, **fields):
    state = Computing() if has_room else AwaitingRoom()
    return BatchRow(History(range(tokens)), tokens, tokens - answered, answered + left, tokens + left, state, **fields)


@st.composite
def any_row(draw):
    tokens, has_room = draw(st.integers(1, 100)), draw(st.booleans())
    cached = draw(st.integers(0, tokens)) * has_room
    return row_of(
        tokens, draw(st.integers(1, 200)), has_room=has_room, cached=cached, awaits_grammar=draw(st.booleans())
    )


@given(st.lists(any_row(), max_size=8), st.integers(COST.peak(100), 20_000))
def test_the_oldest_row_runs_no_newcomer_jumps_the_queue_and_a_step_fits(listed, size):
    rows, budget = dict(enumerate(listed)), Budget(size, COST)
    granted = grant(rows, budget)
    ready = [id_ for id_, row in rows.items() if not row.idle]
    assert set(ready[:1]) <= granted.keys()
    for id_ in granted:
        ahead = ready if rows[id_].idle else ready[: ready.index(id_)]
        assert rows[id_].has_room or set(ahead) <= granted.keys()
    wished = [Feed(id_, rows[id_].tokens - rows[id_].cached) for id_ in granted]
    feeds, _ = shrink(wished, rows, granted, budget)
    assert all(min(wish.tokens, 1) <= feed.tokens <= wish.tokens for wish, feed in zip(wished, feeds, strict=True))
    assert sum(COST.peak(rows[feed.row].cached + feed.tokens, max(feed.tokens, 1)) for feed in feeds) <= size


@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(0, 100), st.integers(1, 300)), max_size=5),
    st.tuples(st.integers(1, 100), st.just(0), st.integers(1, 300)),
    st.integers(500, 12_000),
)
def test_a_request_is_admitted_exactly_when_the_batch_would_start_it(running, newcomer, size):
    budget, rows, claims = Budget(size, COST), {}, []
    for id_, (prompt, answered, left) in enumerate([*running, newcomer]):
        rows[id_] = row_of(prompt + answered, left, answered=answered)
        heard = answered - answered % limits.GROWTH_REPORT
        claims.append(SeatClaim(id_, Party(), prompt, answered + left, answered=heard, seat=Seat.ORDINARY))
        claims[-1].price(COST)
    new, queue = claims.pop(), FairQueue()
    rows[new.request].state, new.seat = AwaitingRoom(), None
    queue.add(new.path, new)
    assert (next_seated(queue, claims, 16, budget, LogprobBytes()) is not None) == (new.request in grant(rows, budget))


@given(st.integers(1, 200), st.integers(2, 64), st.integers(0, 3000))
def test_a_chunk_never_leaves_a_row_too_large_to_stay(prompt, chunk, spare):
    cost = Cost(Cache((Layer(30), Layer(200, window=8)), block=16), token_bytes=1)
    budget, row = Budget(cost.peak(1) + cost.peak(prompt + 1) + spare, cost), row_of(prompt, 0)
    while row.cached < prompt:
        rows = {0: row_of(1, 0, cached=1), 1: row}
        granted = grant(rows, budget)
        assert 1 in granted
        (feed,), _ = shrink([Feed(1, min(chunk, prompt - row.cached))], rows, granted, budget)
        row.cached += feed.tokens
        row.cache_bytes = cost.held(row.cached, feed.tokens)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 60), st.integers(1, 40)), max_size=6), st.integers(0, 999))
def test_drafts_take_only_free_memory_and_stay_within_the_token_limit(sizes, free):
    cost = Cost(Cache((Layer(3), Layer(2, window=20)), block=4), token_bytes=9, pair_bytes=1, logit_bytes=20)
    rows = {id_: row_of(cached + fed, left, cached=cached) for id_, (fed, cached, left) in enumerate(sizes)}
    feeds = [Feed(id_, fed) for id_, (fed, _, _) in enumerate(sizes)]
    wider = allow_drafts(feeds, rows, cost, free, 24)
    assert Forecast.of(wider, rows, cost).nbytes - Forecast.of(feeds, rows, cost).nbytes <= free
    assert all(feed.draft < left for feed, (_, _, left) in zip(wider, sizes, strict=True))


@given(st.integers(9, 99), st.integers(0, 8), st.integers(0, 8), st.integers(0, 2), st.integers(0, 6000))
def test_every_step_that_a_run_allows_fits_in_its_room(tokens, unfed, draft, branches, room):
    feed = Feed(0, unfed, draft, branches)
    run = Forecast.longest([feed], {0: row_of(tokens, 99, cached=tokens - unfed)}, COST, room, 32)
    assert run.run == 1 or run.nbytes <= room
    for grown in range(1, run.run):
        step = Forecast.of([replace(feed, tokens=1)], {0: row_of(tokens + grown, 99, cached=tokens + grown - 1)}, COST)
        assert step.held[0] <= run.held[0]
        assert step.work <= run.work
