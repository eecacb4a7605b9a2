"""The order of a step's work, and runs of steps. The oracle for a run is the same steps taken one at a time."""

import mlx.core as mx
import pytest

from maskloop import Regex, limits
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.loop import Engine
from maskloop.engine.masks import MaskChannel
from maskloop.engine.protocol import Attach, Feed, Open, Run
from maskloop.engine.sequence import Sequence
from maskloop.grammar.protocol import GrammarPending, Sampling, SequenceSpec, Unconstrained
from tests.support import tiny

ENDLESS = {tiny.EOS: -99, tiny.END: -99}


def long_key(number):
    """A schema whose answer begins with many tokens at which nothing is searched."""
    key = f"key number {number}" * 9
    return {"type": "object", "properties": {key: {}}, "required": [key]}


@pytest.fixture
def start(vocabulary, compile_, monkeypatch):
    """Gives an engine whose rows each have their first token, and the text of those."""
    for wait in ("MASK_LEAD_SECONDS", "MASK_GRACE_SECONDS"):  # No mask is late.
        monkeypatch.setattr(limits, wait, 60)

    def start(outputs, *, asynchronous=True, max_tokens=60, streamed=True, **sampling):
        engine, changes = Engine(MlxForward(tiny.model("qwen3"), asynchronous=asynchronous), vocabulary), []
        for row, output in enumerate(outputs):
            settings = Sampling(temperature=0.5 + row / 10, seed=row, logit_bias=ENDLESS, **sampling)
            guide = GrammarPending() if output else Unconstrained()
            spec = SequenceSpec(
                prompt=tuple(range(40, 45 + row)),
                max_tokens=max_tokens,
                guide=guide,
                sampling=settings,
                streamed=streamed,
            )
            changes += [Open(row, spec), *([Attach(row, compile_(output))] if output else [])]
        first = engine.step(changes, [Feed(row, 99) for row in range(len(outputs))], Run(99, pytest.fail))
        return engine, first

    return start


def feeds(engine, draft=0):
    return [Feed(row, 1, draft) for row in engine.rows]


def test_a_run_ends_at_a_rows_first_token(start):
    assert [report.completion_tokens for report in start([None, long_key(1)])[1]] == [1, 1]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_run_gives_what_single_steps_would(start, asynchronous):
    (engine, _), (single, _), news = start([None, None], asynchronous=asynchronous), start([None, None]), []
    last = engine.step([], feeds(engine), Run(12, news.append))
    expected = [single.step([], feeds(single)) for _ in range(12)]
    assert [[(each.tokens, each.text) for each in step] for step in [*news, last]] == [
        [(each.tokens, each.text) for each in step] for step in expected
    ]
    assert last == expected[-1]


def test_a_run_keeps_the_news_of_rows_that_nobody_reads_for_its_end(start):
    engine, _ = start([None], streamed=False)
    (report,) = engine.step([], feeds(engine), Run(12, pytest.fail))
    assert len(report.tokens) == 12


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_run_that_is_ended_begins_no_other_step(start, asynchronous):
    engine, _ = start([None], asynchronous=asynchronous)
    run = Run(50, lambda news: setattr(run, "ended", news[0].completion_tokens >= 4))
    assert engine.step([], feeds(engine), run)[0].completion_tokens == 5


def test_a_run_stops_when_one_row_finishes(start):
    engine, _ = start([None, Regex("1-2-3")])
    free, short = engine.step([], feeds(engine), Run(50, lambda _: None))
    assert (free.finish, short.finish, short.completion_tokens) == (None, "stop", 5)
    assert free.completion_tokens <= 7


def test_masks_are_asked_for_and_the_next_pass_begun_before_text_is_decoded(start, monkeypatch):
    (engine, _), events = start([long_key(1)]), []
    for owner, name in [(MaskChannel, "request"), (MlxForward, "forward"), (Sequence, "append"), (Sequence, "report")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, real=real: events.append(name) or real(*a))
    engine.step([], feeds(engine), Run(2, lambda _: events.append("deliver")))
    assert events == ["forward", "append", "request", "forward", "report", "deliver", "append", "request", "report"]


@pytest.mark.parametrize("draft", [0, 6])
def test_a_step_of_many_rows_with_every_setting_blocks_once(start, monkeypatch, draft):
    engine, _ = start([None, *map(long_key, range(7))], top_p=0.9, frequency_penalty=0.1, logprobs=2, max_tokens=200)
    engine.step([], feeds(engine, draft))
    evaluations, real = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: evaluations.append(arrays) or real(*arrays))
    monkeypatch.setattr(mx, "synchronize", pytest.fail)
    reports = [engine.step([], feeds(engine, draft)) for _ in range(4)]
    assert len(evaluations) == 4
    assert all(report.tokens for step in reports for report in step)
    assert any(len(report.tokens) > 1 for step in reports for report in step) == bool(draft)
