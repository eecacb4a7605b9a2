"""The real actors, engine and compiler on one thread, so that every order of events is repeatable."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from maskloop import ConstraintError, ModelError, OverloadedError, Regex, Runtime, UnavailableError, limits
from maskloop.actors import batch
from tests.support.gated import GatedCompiler, GatedEngine, host_for, settled, start


async def test_the_prefill_runs_in_chunks_while_the_grammar_compiles(rig):
    async with rig() as (runtime, engine, compiler):
        compiler.open.clear()
        request = start(runtime, "x" * 40, output=Regex("12"))
        await settled()
        assert engine.log == [{1: 16}, {1: 16}, {1: 8}]
        assert (await start(runtime)).usage.completion_tokens == 4
        assert (runtime.stats().compiles, request.done()) == (1, False)
        compiler.open.set()
        assert (await request).value == "12"


async def test_equal_constraints_share_a_compile_and_a_hit_never_queues(rig):
    async with rig() as (runtime, _, compiler):
        await asyncio.gather(*(start(runtime, prompt, output=Regex("1")) for prompt in "abc"))
        compiler.open.clear()
        slow = start(runtime, output=Regex("2"))
        assert (await start(runtime, output=Regex("1"))).value == "1"
        compiler.open.set()
        await slow
        assert compiler.log == ["1", "2"]


async def test_a_compile_that_nobody_waits_for_is_skipped_and_a_shared_one_goes_on(rig):
    async with rig() as (runtime, _, compiler):
        compiler.open.clear()
        first, twin, queued = (start(runtime, output=Regex(pattern)) for pattern in "112")
        await settled()
        first.cancel()
        queued.cancel()
        await settled()
        compiler.open.set()
        assert (await twin).value == "1"
        assert compiler.log == ["1"]


@pytest.mark.parametrize("token_budget", [10_000, 20])
async def test_requests_that_wait_for_a_compile_never_fill_the_batch(rig, token_budget):
    async with rig(token_budget=token_budget) as (runtime, _, compiler):
        compiler.open.clear()
        stuck = [start(runtime, output=Regex("1")) for _ in range(2 * limits.SIMULATED_ROWS)]
        plain = start(runtime)
        await settled()
        assert plain.done()
        compiler.open.set()
        assert {result.value for result in await asyncio.gather(*stuck)} == {"1"}


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("output", [None, Regex(r"[\d a-z]{30}")])
async def test_unread_streams_give_up_their_memory_and_go_on_unchanged(rig, monkeypatch, architecture, output):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 4)
    options = {"output": output, "max_tokens": 30, "temperature": 1, "logit_bias": dict.fromkeys(b"0123456789", 30)}
    async with rig(architecture, token_budget=70) as (runtime, engine, _), AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(runtime.stream("hello", seed=n, **options)) for n in range(3)]
        expected = [(await runtime.generate("hello", seed=n, **options)).text for n in range(3)]
        # Only as many as had to: there is room for one beside the longest running row.
        assert [engine.inner.rows[id_].cache.length for id_ in (1, 2, 3)].count(0) == 2
        assert ["".join([chunk.text async for chunk in stream]) for stream in streams] == expected


async def test_requests_that_wait_for_a_compile_give_up_their_memory(rig):
    async with rig(token_budget=200) as (runtime, _, compiler):
        compiler.open.clear()
        stuck = [start(runtime, output=Regex("1")) for _ in range(2)]
        await settled()
        await start(runtime, "x" * 196)
        assert runtime.stats().evictions == 2
        compiler.open.set()
        assert [result.value for result in await asyncio.gather(*stuck)] == ["1", "1"]


async def test_a_source_that_raises_cancelled_error_harms_no_other_request(rig):
    async def source():
        yield 1, "a"
        raise asyncio.CancelledError

    async with rig() as (runtime, _, _):
        bystander = start(runtime, max_tokens=30, output=Regex(r"\d{30}"))
        with pytest.raises(asyncio.CancelledError):
            _ = [pair async for pair in runtime.generate_many(source(), max_tokens=1)]
        assert (await bystander).finish_reason == "stop"


async def test_a_failed_compile_ends_its_request_with_no_text(rig):
    async with rig() as (runtime, _, _):
        plain = start(runtime)
        with pytest.raises(ConstraintError):
            async with runtime.stream("hello", output=Regex("(")):
                pytest.fail("the refusal must come on entry")
        assert (await plain).finish_reason == "length"


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_samples_of_one_prompt_share_one_compile_and_one_prefill(rig, architecture):
    async with rig(architecture) as (runtime, engine, compiler):

        def sample(seed):
            return start(runtime, "abcdefghij" * 4, output=Regex("[a-z ]{4}"), temperature=1, seed=seed)

        together = await asyncio.gather(*map(sample, range(3)))
        assert [result.usage.cached_tokens for result in together] == [0, 39, 39]
        # A recurrent row may feed its answer again after a wrong draft, which is 5 tokens at most.
        assert sum(tokens for step in engine.log for tokens in step.values() if tokens > 5) == 39
        assert len(compiler.log) == 1
        assert [result.text for result in together] == [(await sample(seed)).text for seed in range(3)]
        assert len({result.text for result in together}) == 3


async def test_a_row_outlives_the_twin_whose_prefill_it_waited_for(rig):
    async with rig() as (runtime, engine, _):
        expected = await start(runtime, "y" * 40)
        engine.open.clear()
        leader, *followers = (start(runtime, "y" * 40) for _ in range(3))
        await settled()
        leader.cancel()
        engine.open.set()
        assert [result.text for result in await asyncio.gather(*followers)] == [expected.text] * 2


async def test_requests_past_the_budget_wait_in_order_and_a_cancelled_one_never_runs(rig):
    async with rig(token_budget=200) as (runtime, engine, _):
        engine.open.clear()
        first, large, gone, small = (start(runtime, str(n) * size) for n, size in enumerate([100, 150, 100, 1]))
        await settled()
        assert runtime.stats().waiting == 3
        gone.cancel()
        engine.open.set()
        await asyncio.gather(first, large, small)
        assert not any(1 in step and len(step) > 1 for step in engine.log)
        assert engine.fed(3) == 0


async def test_cancelling_a_prefill_stops_it_within_a_chunk(rig):
    async with rig() as (runtime, engine, _):
        engine.open.clear()
        request = start(runtime, "z" * 150)
        await settled()
        request.cancel()
        await settled()
        engine.open.set()
        await settled()
        assert engine.fed() == 16


async def test_leaving_a_streams_block_cancels_it(rig):
    async with rig() as (runtime, engine, _):
        async with runtime.stream("a", raw=True, output=Regex("[a-z ]{150}")) as stream:
            await anext(stream)
        await settled()
        assert engine.fed() < 10


async def test_a_timeout_counts_the_wait_for_a_compile(rig):
    async with rig() as (runtime, _, compiler):
        compiler.open.clear()
        with pytest.raises(TimeoutError, match=r"timeout of 0\.01 s"):
            await start(runtime, output=Regex("1"), timeout=0.01)


async def test_overload_is_refused_but_generate_many_waits_for_room(rig, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", 2)
    async with rig() as (runtime, _, _):
        outcomes = await asyncio.gather(*(start(runtime) for _ in range(3)), return_exceptions=True)
        assert [isinstance(outcome, OverloadedError) for outcome in outcomes] == [False, False, True]
        many = runtime.generate_many(enumerate("abcde"), output=Regex("1"))
        assert [outcome.value async for _, outcome in many] == ["1"] * 5


async def test_generate_many_reads_lazily_and_closing_it_cancels(rig):
    async with rig() as (runtime, _, _):
        source = iter(range(10**6))
        many = runtime.generate_many(((key, str(key)) for key in source), raw=True, max_tokens=2)
        await anext(many)
        await settled()
        assert next(source) == 2 * runtime._host.seats + 1
        await anext(many)
        await many.aclose()


async def test_closing_the_runtime_ends_open_requests(intake):
    engine = GatedEngine()
    engine.open.clear()
    host = host_for(engine, GatedCompiler(), 200)
    runtime = Runtime(host, intake, lambda *request: asyncio.sleep(0, intake.prepare(*request)))
    async with host.running():
        requests = [start(runtime), asyncio.ensure_future(anext(runtime.generate_many({1: "a"})))]
        await settled()
    ended, (_, outcome) = await asyncio.gather(*requests, return_exceptions=True)
    assert (type(ended), type(outcome)) == (UnavailableError, UnavailableError)
    with pytest.raises(UnavailableError, match="closed"):
        await runtime.generate("hello")


async def test_if_the_engine_itself_raises_its_rows_end_and_the_next_is_served(rig, monkeypatch, caplog):
    async with rig() as (runtime, engine, _):
        with monkeypatch.context() as patch:
            patch.setattr(engine.inner.backend, "new_cache", lambda: 1 / 0)
            with pytest.raises(ModelError, match="ZeroDivisionError"):
                await start(runtime)
        assert (await start(runtime)).usage.completion_tokens == 4
    assert caplog.messages == ['event="the model\'s step failed" requests=[1] error=ZeroDivisionError']


async def test_if_an_actor_fails_no_request_hangs(intake, monkeypatch):
    monkeypatch.setattr(batch, "schedule", None)
    host = host_for(GatedEngine(), GatedCompiler(), 200)
    runtime = Runtime(host, intake, lambda *request: asyncio.sleep(0, intake.prepare(*request)))
    async with host.running():
        for _ in range(2):
            with pytest.raises(UnavailableError):
                await runtime.generate("hello")
