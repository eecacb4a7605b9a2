"""The real actors on virtual time: the compile slot, cancelling, slow parties and faults."""

import asyncio
from contextlib import aclosing, suppress

import anyio
import pytest

from maskloop import (
    Choice,
    ConstraintError,
    IncompleteError,
    ModelError,
    OverloadedError,
    Regex,
    UnavailableError,
    limits,
    testing,
)

PHASES = ["admission", "queue", "compile", "prefill", "decode", "delivery"]
LONG = "word " * 400
now = anyio.current_time


def say_the_prompt(sim):
    sim.script(lambda call: call.prompt)
    return sim.runtime


def ask(sim, text, **options):
    """A request, as its own caller, whose constraint admits only its prompt."""
    return sim.start(sim.runtime.generate(text, output=Choice([text]), describe=False, **options))


async def read(runtime, prompt, **options):
    async with runtime.stream(prompt, **options) as stream:
        return [chunk.text async for chunk in stream]


def idle(runtime):
    stats = runtime.stats()
    return (stats.requests, stats.rows, stats.compiles, stats.waiting) == (0, 0, 0, 0)


def names(sim, prefix):
    return [event.name for event in sim.trace if event.name.startswith(prefix)]


def steps(sim, request):
    return [event for event in sim.trace if event.name == "step" and request in event.requests]


async def enter(sim, phase, call):
    """Starts `call` as request 2, and holds it in `phase`. Returns its task."""
    sim.hold("compile", output=Choice(["blocker"]))
    blocker = sim.start(sim.runtime.generate("x", output=Choice(["blocker"]) if phase == "queue" else None))
    await (sim.reached("compile") if phase == "queue" else blocker)
    if work := {"compile": "compile", "prefill": "step", "delivery": "check"}.get(phase):
        sim.hold(work)
    task = sim.start(call)
    await sim.reached(phase, 2)
    if phase == "decode":
        sim.hold("step")
    if phase != "admission":
        await sim.settle()
    return task, blocker


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("how", ["task", "scope", "timeout", "close", "many"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_cancel_takes_no_time_and_leaves_nothing_in_any_phase(maskloop_sim, phase, how, streamed):
    sim, scope = maskloop_sim, anyio.CancelScope()
    runtime = say_the_prompt(sim)
    timeout = (0.0005 if phase == "admission" else 8) if how == "timeout" else None
    options = {"output": Regex("[a-z ]+"), "timeout": timeout}

    async def call():
        with scope:
            if how == "many":
                async with aclosing(runtime.generate_many({1: LONG}, **options)) as outcomes:
                    await anext(outcomes)
            await (read(runtime, LONG, **options) if streamed else runtime.generate(LONG, **options))

    task, blocker = await enter(sim, phase, call())
    started = now()
    if how == "close":
        await sim.close()
    elif how != "timeout":
        (scope if how == "scope" else task).cancel()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    expected = {"timeout": TimeoutError, "close": UnavailableError, "scope": type(None)}
    assert isinstance(outcome, expected.get(how, asyncio.CancelledError))
    assert now() - started <= (timeout or 0) + 1e-9
    assert runtime.stats().requests == (phase == "queue" and how != "close")
    ending = {"timeout": "timeout", "close": "closed"}.get(how, "cancelled")
    assert sim.events(2)[-1] == ending
    assert phase == "delivery" or "delivery" not in sim.events(2)
    blocker.cancel()


@pytest.mark.parametrize("phase", ["prefill", "decode"])
async def test_the_stats_are_idle_as_soon_as_a_streams_block_is_left_even_in_mid_step(maskloop_sim, phase):
    runtime = say_the_prompt(maskloop_sim)
    async with runtime.stream(LONG) as stream:
        await maskloop_sim.reached(phase)
        maskloop_sim.hold("step")
        await maskloop_sim.settle()
    assert idle(runtime)
    with pytest.raises(IncompleteError, match="cancelled"):
        _ = stream.result


@pytest.mark.maskloop_rows(1)
async def test_waiters_that_leave_never_reach_the_model(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    a, b, c, d = (sim.start(runtime.generate(letter * 40)) for letter in "abcd")
    await sim.reached("decode")
    assert runtime.stats().waiting == 3
    b.cancel()
    c.cancel()
    assert [(await task).text for task in (a, d)] == ["a" * 40, "d" * 40]
    assert [event.requests for event in sim.trace if event.name == "step"] == [(1,)] * 10 + [(4,)] * 10


async def test_a_compile_that_never_ends_costs_its_waiter_the_deadline_and_others_nothing(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    running = sim.start(read(runtime, "word" * 1200))
    await sim.reached("decode")
    sim.hold("compile", output=Choice(["awful"]))
    gone, waiting = ask(sim, "awful"), ask(sim, "awful")
    await sim.reached("compile")
    started = now()
    gone.cancel()
    with pytest.raises(ConstraintError, match="took over 10 s"):
        await waiting
    assert now() - started == pytest.approx(limits.COMPILE_SECONDS)
    assert (await ask(sim, "small")).value == "small"
    assert names(sim, "compile ") == ["compile started", "compile stopped", "compile started", "compile ended"]
    assert len(await running) == 1200
    times = [event.time for event in steps(sim, 1)]
    assert times[-1] - times[0] == pytest.approx(0.01 * (len(times) - 1))


@pytest.mark.parametrize("seed", [None, 1])
async def test_a_cancelled_prefill_runs_at_most_one_more_chunk(maskloop_sim, seed):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    task = sim.start(runtime.generate(LONG * 4, seed=seed))
    await asyncio.sleep(0.035)
    task.cancel()
    await sim.assert_clean()
    assert (len(steps(sim, 1)), sim.events(1)) == (4, ["admission", "prefill", "cancelled"])


@pytest.mark.parametrize("streamed", [False, True])
async def test_decoding_stops_with_the_step_in_progress(maskloop_sim, streamed):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    task = sim.start(read(runtime, LONG) if streamed else runtime.generate(LONG))
    await asyncio.sleep(0.305)
    before = len(steps(sim, 1))
    task.cancel()
    await sim.assert_clean()
    assert len(steps(sim, 1)) == before > 20


async def test_a_step_that_raises_ends_its_streams_with_an_error_and_the_next_is_served(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    sim.hold("compile")
    bystander = ask(sim, "waits for its grammar")
    await asyncio.sleep(0.1)
    async with runtime.stream("a" * 99) as first, runtime.stream("b" * 99) as second:
        assert [(await anext(stream)).text for stream in (first, second)] == ["aaaa", "bbbb"]
        sim.fail("step", MemoryError("out of memory"))
        for stream in (first, second):
            with pytest.raises(ModelError, match="MemoryError: out of memory"):
                _ = [chunk async for chunk in stream]
    assert (await runtime.generate("next")).text == "next"
    assert not bystander.done()


async def test_streams_and_a_long_prefill_both_advance(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    streams = [sim.start(read(runtime, letter * 2000)) for letter in "abcd"]
    for request in range(1, 5):
        await sim.reached("decode", request)
    await runtime.generate(LONG * 2, max_tokens=1)
    assert not any(stream.done() for stream in streams)
    assert [event.requests for event in steps(sim, 5)] == [(1, 2, 3, 4, 5)] * 16  # 1,002 tokens, 64 in a step.


async def test_an_abandoned_compile_is_stopped_after_the_grace_and_the_next_begins(maskloop_sim):
    sim, _ = maskloop_sim, say_the_prompt(maskloop_sim)
    sim.hold("compile", output=Choice(["slow"]))
    abandoned, never, following = ask(sim, "slow"), ask(sim, "never"), ask(sim, "next")
    await asyncio.sleep(1)
    never.cancel()
    abandoned.cancel()
    await sim.reached("compile", 3)
    assert now() == pytest.approx(1 + limits.COMPILE_GRACE_SECONDS)
    assert (await following).value == "next"
    assert len(names(sim, "compile started")) == 2


async def test_a_retry_within_the_grace_takes_over_the_compile(maskloop_sim):
    sim, _ = maskloop_sim, say_the_prompt(maskloop_sim)
    with sim.hold("compile"):
        first = ask(sim, "slow")
        await sim.reached("compile")
        first.cancel()
        await asyncio.sleep(limits.COMPILE_GRACE_SECONDS / 2)
        retry = ask(sim, "slow")
        await asyncio.sleep(5)
    assert (await retry).value == "slow"
    assert names(sim, "compile ") == ["compile started", "compile ended"]


async def test_an_abandoned_compile_is_not_held_against_its_constraint(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    with sim.hold("compile"):
        await sim.cancel_in("compile", runtime.generate("slow", output=Choice(["slow"])))
        await sim.assert_clean()
    assert (await ask(sim, "slow")).value == "slow"


async def test_a_failed_compile_is_remembered_for_a_while_and_never_queues(maskloop_sim):
    sim, _ = maskloop_sim, say_the_prompt(maskloop_sim)
    sim.fail("compile")
    with pytest.raises(ConstraintError, match="crashed"):
        await ask(sim, "awful")
    with sim.hold("compile"):
        other = ask(sim, "other")
        for _ in range(3):
            with pytest.raises(ConstraintError, match="crashed"):
                await ask(sim, "awful")
    await other
    assert len(names(sim, "compile started")) == 2
    await asyncio.sleep(limits.REFUSAL_SECONDS)
    assert (await ask(sim, "awful")).value == "awful"


@pytest.mark.parametrize("error", [UnavailableError("no engine"), OSError("no engine")])
async def test_a_compiler_that_is_unavailable_is_not_the_constraints_fault(maskloop_sim, error):
    sim, _ = maskloop_sim, say_the_prompt(maskloop_sim)
    sim.fail("compile", error)
    with pytest.raises(UnavailableError, match="no engine"):
        await ask(sim, "fair")
    assert (await ask(sim, "fair")).value == "fair"


async def test_a_full_compile_queue_refuses_only_new_constraints(maskloop_sim, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_QUEUE", 2)
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    await ask(sim, "cached")
    with sim.hold("compile"):
        waiting = [ask(sim, text) for text in ("a", "b", "b")]
        patient = sim.start(anext(runtime.generate_many({1: "c"}, output=Choice(["c"]))))
        await asyncio.sleep(0.1)
        with pytest.raises(OverloadedError, match="limit of 2 constraints"):
            await ask(sim, "d")
        assert [(await call).text for call in (ask(sim, "cached"), runtime.generate("plain"))] == ["cached", "plain"]
    assert [(await task).value for task in waiting] + [(await patient)[1].value] == ["a", "b", "b", "c"]


async def test_a_prompt_that_awaits_its_grammar_takes_no_time_from_a_running_stream(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    running = sim.start(read(runtime, "a" * 400))
    await sim.reached("decode")
    with sim.hold("compile"):
        doomed = ask(sim, LONG)
        await running
        assert [event.requests for event in steps(sim, 1)] == [(1,)] * 100
        await asyncio.sleep(1)
        assert len(steps(sim, 2)) == 4
    await doomed


async def test_a_prompt_is_not_held_up_by_a_twin_that_awaits_its_grammar(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    running = sim.start(runtime.generate("a" * 4000))
    await sim.reached("decode")
    sim.hold("compile")
    ask(sim, LONG)
    await asyncio.sleep(0.1)
    assert (await runtime.generate(LONG, max_tokens=1)).usage.cached_tokens > 0
    assert not running.done()


@pytest.mark.maskloop_rows(2)
async def test_readers_that_stop_pause_their_own_rows_and_give_up_their_seats(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    go_on = asyncio.Event()

    async def lazy_reader(prompt):
        async with runtime.stream(prompt) as stream:
            await go_on.wait()
            return "".join([chunk.text async for chunk in stream])

    readers = [sim.start(lazy_reader(letter * 2000)) for letter in "abcde"]
    await asyncio.sleep(60)
    stalled = runtime.stats()
    assert all(limits.UNREAD_CHUNKS <= len(steps(sim, id_)) <= limits.UNREAD_CHUNKS + 70 for id_ in range(1, 6))
    await asyncio.sleep(60)
    assert (runtime.stats(), stalled.rows) == (stalled, 5)
    assert (await runtime.generate("prompt")).text == "prompt"
    go_on.set()
    assert await asyncio.gather(*readers) == [letter * 2000 for letter in "abcde"]
    assert sim.events(1) == ["admission", "prefill", "decode", "paused", "decode", "delivery", "stop"]
    resumed = [event for event in sim.trace if event.name == "step" and event.time > 120]
    assert max(len(event.requests) for event in resumed) == 2


async def test_a_slow_reader_never_has_more_than_the_limit_unread(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    async with runtime.stream("a" * 400 + "b" * 800, raw=True) as stream:
        ahead, read_so_far = [], 0
        async for _ in stream:
            read_so_far += 1
            await asyncio.sleep(1)
            ahead.append(len(steps(sim, 1)) - 2 - read_so_far)  # Two steps were prefill alone.
    assert (read_so_far, max(ahead)) == (300, limits.UNREAD_CHUNKS + 1)


async def test_a_timeout_ends_a_paused_stream_after_the_text_that_it_had(maskloop_sim):
    runtime, chunks = say_the_prompt(maskloop_sim), []
    async with runtime.stream(LONG, timeout=10) as stream:
        await asyncio.sleep(11)
        assert idle(runtime)
        with suppress(TimeoutError):
            async for chunk in stream:
                chunks.append(chunk.text)
    assert len(chunks) == limits.UNREAD_CHUNKS + 1
    assert maskloop_sim.events(1)[-2:] == ["paused", "timeout"]


async def test_rows_with_slow_masks_never_fill_the_batch(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    with sim.hold("mask", output=Regex(r"\d+")):
        slow = [sim.start(runtime.generate(str(n), output=Regex(r"\d+"))) for n in range(3 * limits.SIMULATED_ROWS)]
        await asyncio.sleep(1)
        assert len([event for event in sim.trace if event.name == "step"][-1].requests) == limits.SLOW_ROWS
        assert (await ask(sim, "quick")).value == "quick"
        assert now() < 1.2
    assert [result.value for result in await asyncio.gather(*slow)] == [
        str(n) for n in range(3 * limits.SIMULATED_ROWS)
    ]


async def test_stuck_masks_make_way_for_one_that_is_briefly_slow_and_then_fail(maskloop_sim):
    sim, runtime = maskloop_sim, say_the_prompt(maskloop_sim)
    sim.hold("mask", output=Regex(r"\d+"))
    stuck = [sim.start(runtime.generate(str(n), output=Regex(r"\d+"))) for n in range(2 * limits.SLOW_ROWS)]
    await asyncio.sleep(10)
    with sim.hold("mask", output=Choice(["brief"])):
        brief = ask(sim, "brief")
        await asyncio.sleep(0.4)
    assert (await brief).value == "brief"
    assert now() < 10.5 + limits.SLOW_TURN_SECONDS + limits.SLOW_SECONDS
    assert {type(error) for error in await asyncio.gather(*stuck, return_exceptions=True)} == {ConstraintError}


def test_the_cache_drops_the_least_recently_used_and_keeps_nothing_larger_than_itself(monkeypatch):
    async def scenario(sim):
        say_the_prompt(sim)
        compiled = []
        for text in ["a", "b", "a", "c", "a", "b", "too large", "too large", "a"]:
            before = len(names(sim, "compile started"))
            await ask(sim, text)
            compiled += [text] * (len(names(sim, "compile started")) - before)
        assert compiled == ["a", "b", "c", "b", "too large", "too large"]
        assert sim.runtime.stats().grammar_cache_bytes == limits.GRAMMAR_CACHE_BYTES

    monkeypatch.setattr(limits, "GRAMMAR_CACHE_BYTES", 2 * len('["a"]'))
    testing.run(scenario)
