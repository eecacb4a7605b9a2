"""Runs of steps: when the batch grants one, what ends it, and what doesn't."""

import asyncio
import threading
from contextlib import closing
from dataclasses import dataclass, replace

import pytest

from maskloop import Choice, limits, testing
from maskloop.actors.messages import Resized
from maskloop.engine.protocol import Run
from maskloop.process.threads import SerialThread
from maskloop.runtime.threads import ThreadedEngine
from maskloop.sizing.cost import Budget, Cost, Taken
from maskloop.testing import doubles, rig
from maskloop.testing.tokenizer import ScriptedTokenizer

STEP = 0.01
LONG = "word" * 400


@dataclass
class EngineCall:
    rows: list[int]
    run: Run | None
    steps: int = 0


@pytest.fixture
def calls(monkeypatch):
    """Each time that the batch has given the engine rows to feed."""
    calls, step, advance = [], doubles.ScriptedEngine.step, doubles.ScriptedEngine._advance

    async def recorded(engine, changes, feeds, run):
        calls.extend([EngineCall([feed.row for feed in feeds], run)] if feeds else [])
        return await step(engine, changes, feeds, run)

    async def counted(engine, feeds):
        calls[-1].steps += 1
        return await advance(engine, feeds)

    monkeypatch.setattr(doubles.ScriptedEngine, "step", recorded)
    monkeypatch.setattr(doubles.ScriptedEngine, "_advance", counted)
    return calls


async def read(runtime, **options):
    async with runtime.stream("go", **options) as stream:
        return [(asyncio.get_running_loop().time(), chunk.text) async for chunk in stream]


async def in_mid_run(sim, calls, work):
    """Starts `work`, and returns its task half way through the fifth step of its first run."""
    sim.script(lambda call: LONG)
    task = sim.start(work)
    await sim.reached("decode")
    await asyncio.sleep(4.5 * STEP)
    assert (calls[-1].run.ended, calls[-1].steps) == (False, 5)
    return task


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_cancel_ends_a_run_with_the_step_in_progress(maskloop_sim, calls, streamed):
    sim, runtime = maskloop_sim, maskloop_sim.runtime
    (await in_mid_run(sim, calls, read(runtime) if streamed else runtime.generate("go"))).cancel()
    await asyncio.sleep(1)
    assert [call.steps for call in calls] == [1, 5]
    assert runtime.stats().steps == 6


async def test_a_request_that_joins_is_in_the_next_step(maskloop_sim, calls):
    sim, runtime = maskloop_sim, maskloop_sim.runtime
    first = await in_mid_run(sim, calls, runtime.generate("go"))
    await runtime.generate("me", max_tokens=1)
    assert [(call.rows, call.steps) for call in calls[1:3]] == [([1], 5), ([1, 2], 1)]
    assert (await first).text == LONG


async def test_a_reader_that_stops_pauses_its_row_within_a_step(maskloop_sim, calls, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 10)
    maskloop_sim.script([LONG])
    async with maskloop_sim.runtime.stream("go") as stream:
        await asyncio.sleep(1)
        assert [call.steps for call in calls] == [1, 10]
        assert "".join([chunk.text async for chunk in stream]) == LONG


async def test_a_grammar_that_arrives_ends_the_run_of_the_other_rows(maskloop_sim, calls):
    sim, runtime = maskloop_sim, maskloop_sim.runtime
    sim.script(lambda call: "a" if call.output else LONG)
    with sim.hold("compile"):
        sim.start(runtime.generate("go"))
        late = sim.start(runtime.generate("me", output=Choice(["a"])))
        await asyncio.sleep(5.5 * STEP)
    await late
    assert [(call.rows, call.steps) for call in calls[1:3]] == [([1], 5), ([1, 2], 1)]


async def test_closing_the_runtime_ends_the_run(maskloop_sim, calls):
    await in_mid_run(maskloop_sim, calls, maskloop_sim.runtime.generate("go"))
    await maskloop_sim.close()
    assert calls[-1].run.ended


def test_growth_and_its_logprobs_end_no_run_and_a_stream_gets_each_token_as_it_comes(calls, monkeypatch):
    async def scenario(sim):
        sim.script([LONG])
        times, texts = zip(*await read(sim.runtime, logprobs=0), strict=True)
        assert "".join(texts) == LONG
        assert times == pytest.approx([times[0] + STEP * number for number in range(400)])
        assert sim.runtime.host._batch.budget.taken.logprobs > limits.GROWTH_AHEAD

    monkeypatch.setattr(rig, "BUDGET", Budget(10**6, replace(Cost.in_tokens(), logprob_bytes=1)))
    testing.run(scenario)
    assert [call.steps for call in calls] == [1, *[limits.RUN_TOKENS] * 12, 15]


async def test_the_end_of_one_request_does_not_end_the_next_run_of_the_others(maskloop_sim, calls):
    maskloop_sim.script(lambda call: LONG)
    await asyncio.gather(*(maskloop_sim.runtime.generate(str(count), max_tokens=count) for count in (5, 25)))
    assert [(call.rows, call.steps) for call in calls] == [([1, 2], 1), ([1, 2], 4), ([2], 20)]


async def test_a_budget_that_no_longer_covers_a_run_ends_it(maskloop_sim, calls):
    task = await in_mid_run(maskloop_sim, calls, maskloop_sim.runtime.generate("go"))
    maskloop_sim.runtime.host.addresses.batch.send(Resized(Taken(workers=rig.BUDGET.bytes - 30)))
    await task
    assert calls[1].steps == 5


async def test_no_run_is_granted_while_a_prompt_is_left_over(maskloop_sim, calls):
    sim, runtime = maskloop_sim, maskloop_sim.runtime
    await in_mid_run(sim, calls, runtime.generate("go"))
    await runtime.generate(LONG, max_tokens=3)
    assert [call.run is not None for call in calls if 2 in call.rows] == [False] * 4 + [True]


def test_runs_shorten_as_memory_fills_and_never_push_out_a_prefix(calls, monkeypatch):
    async def checked(engine, changes, feeds, run):
        if run:
            (row,) = engine.rows.values()
            kept.append(hosts[0].stats().prefix_cache_bytes)
            assert len(row.spec.prompt) + min(row.answered + run.tokens - 1, row.spec.max_tokens) + kept[-1] <= 100
        reports = await step(engine, changes, feeds, run)
        return [
            replace(each, cache_bytes=len(engine.rows[each.row].spec.prompt) + each.completion_tokens - 1)
            for each in reports
        ]

    async def scenario(sim):
        hosts.append(sim.runtime.host)
        sim.script(["a", "word" * 99])
        await sim.runtime.generate("a" * 80, raw=True, max_tokens=1)
        assert (await sim.runtime.generate("go", raw=True)).usage.completion_tokens == 99

    hosts, kept, step = [], [], doubles.ScriptedEngine.step
    monkeypatch.setattr(doubles.ScriptedEngine, "step", checked)
    monkeypatch.setattr(rig, "BUDGET", Budget(100, Cost.in_tokens()))
    testing.run(scenario)
    assert kept[:2] == [20, 20]
    assert kept[-1] == 0
    assert {call.run.tokens for call in calls if call.run} > {limits.RUN_TOKENS}


def test_a_measurement_in_mid_run_ends_it_and_corrects_the_estimate_once(calls, monkeypatch):
    def swollen(sequence, row, passes):
        return replace(report(sequence, row, passes), cache_bytes=100 * (sequence.answered in (4, 5)))

    async def scenario(sim):
        sim.script([LONG])
        await read(sim.runtime)
        prompt = len(ScriptedTokenizer().encode_raw("user: go\n"))
        forecast = prompt + limits.RUN_TOKENS + limits.DRAFT_TOKENS
        scale = sim.runtime.host.state.seats.budget.cost.cache_scale
        assert scale == pytest.approx(100 / forecast * limits.CORRECTION_MARGIN)

    report = doubles._ScriptedSequence.report
    monkeypatch.setattr(doubles._ScriptedSequence, "report", swollen)
    testing.run(scenario)
    assert calls[1].steps == 4


async def test_news_crosses_from_the_models_thread_in_order_and_the_end_crosses_back():
    heard, seen = [], threading.Event()

    class Counting:
        def step(self, changes, feeds, run):
            for number in range(100):
                run.deliver([number])
            assert seen.wait(60)
            run.deliver(["last"])
            return [run.ended]

    def deliver(news):
        heard.append((*news, threading.current_thread()))
        if news == [99]:
            run.ended = True
            seen.set()

    run = Run(32, deliver)
    with closing(SerialThread("model")) as thread:
        assert await ThreadedEngine(Counting(), thread).step([], [], run) == [True]
    assert heard == [(news, threading.current_thread()) for news in [*range(100), "last"]]
