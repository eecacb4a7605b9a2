"""Several models on one device, on virtual time. The actors are real, and memory is checked at every turn."""

import asyncio
import math
from collections import Counter
from contextlib import suppress

import anyio
import pytest

from maskloop import ModelError, Regex, UnavailableError, limits
from maskloop.actors import models, seats
from maskloop.runtime.bulk import one_call
from maskloop.sizing.several import ModelSize
from maskloop.testing.several import SimulatedDevice
from maskloop.testing.world import SECONDS, Hold

DIGITS = Regex(r"\d+")
ROOM = 400
THREE = [ModelSize(1000, ROOM, loading=20)] * 3
FOR_ONE, FOR_TWO = 1000 + ROOM, 2000 + ROOM


def simulated(sizes=THREE, memory=FOR_TWO, **options):
    """Makes a test of a scenario, in which each model answers with its prompt."""

    def decorate(scenario):
        async def scripted(sim):
            sim.script(lambda call: call.prompt)
            await scenario(sim)

        return lambda: SimulatedDevice(sizes, memory, **options).run(scripted)

    return decorate


async def echo(sim, model, tokens=3, after=0, **options):
    await asyncio.sleep(after)
    prompt = str(model) * 4 * tokens
    options.setdefault("max_tokens", tokens + 1)
    assert (await sim.runtimes[model].generate(prompt, describe=False, raw=True, **options)).text == prompt


async def flow(sim, model, until, tokens=3):
    """One client that asks again as soon as it is answered. Returns the number of its answers."""
    count = 0
    while not until():
        await echo(sim, model, tokens, after=0.002)
        count += 1
    return count


def count(sim, name):
    return sum(event.name == name for event in sim.trace)


def held(sim, work):
    sim.world.holds.append(hold := Hold(work, None))
    return hold


async def crowd(sim):
    """Long and short requests to all three, a slow reader, a timeout, a bare load, and an unload under a request."""
    sim.script(lambda call: call.prompt)

    async def read_slowly(model, after):
        await asyncio.sleep(after)
        async with sim.runtimes[model].stream("5" * 28, output=DIGITS, describe=False) as stream:
            await asyncio.sleep(0.3)
            assert "".join([chunk.text async for chunk in stream]) == "5" * 28

    async def keep(model, seconds, after):
        await asyncio.sleep(after)
        with sim.runtimes[model].host.keeping_alive(seconds):
            if seconds:
                await sim.runtimes[model].host.load()

    for model, tokens, after in [(0, 8, 0), (0, 5, 0), (1, 9, 0), (1, 2, 0.45), (2, 7, 0.3), (0, 6, 0.7)]:
        sim.start(echo(sim, model, tokens, after, output=DIGITS if tokens % 2 else None))
    sim.start(echo(sim, 2, 2, 0.01, timeout=0.5))
    sim.start(read_slowly(1, 0.2))
    sim.start(keep(2, 0.1, 0.9))
    sim.start(keep(0, 0, 0.25))


@pytest.fixture
def tight(monkeypatch):
    """Three models of which two fit, with room for only one long request at a time."""
    small = {"UNREAD_CHUNKS": 2, "GROWTH_AHEAD": 2, "GROWTH_REPORT": 2, "MODEL_TURN_SECONDS": 0.1}
    for name, value in (small | {"MODEL_TURN_LOADS": 0.5, "MODEL_LINGER_SECONDS": 0.02}).items():
        monkeypatch.setattr(limits, name, value)
    return SimulatedDevice([ModelSize(100, 22, loading=8)] * 3, memory=222, keep_alive=0.15, rows=2)


def test_no_schedule_overruns_the_memory_hangs_or_changes_an_answer(tight):
    runs = []

    async def scenario(sim):
        runs.append(sim)
        await crowd(sim)

    assert tight.explore(scenario, schedules=100, cancels=30) == 131
    seen = Counter(event.name for sim in runs for event in sim.trace)
    assert min(seen[name] for name in ("load failed", "unload ended", "cancelled", "timeout", "paused")) > 10
    assert sum(each.stats().evictions for sim in runs for each in sim.runtimes) > 10


@pytest.mark.parametrize(
    ("owner", "name", "fault", "breach"),
    [
        (seats.Seats, "most_held", property(lambda _: 0), "the models take"),
        (models.ModelState, "requests", 0, "isn't loaded|an actor failed"),
        (models.ModelState, "fixed_bytes", 0, "the models take"),
    ],
    ids=["memory given before it is free", "an unload under a request", "weights left out of the budget"],
)
def test_the_explorer_finds_a_planted_fault(tight, monkeypatch, owner, name, fault, breach):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=breach):
        tight.explore(crowd, cancels=0)


@simulated(keep_alive=60)
async def test_a_model_loads_once_at_its_first_use_and_unloads_when_it_has_been_idle(sim):
    await asyncio.sleep(100)
    assert sim.loaded == []
    await asyncio.gather(*(echo(sim, 1) for _ in range(5)))
    await echo(sim, 1, after=59)
    await asyncio.sleep(59)
    assert (sim.loaded, count(sim, "load started")) == ([1], 1)
    await asyncio.sleep(2)
    assert sim.loaded == []


@simulated(keep_alive=60)
async def test_a_keep_alive_counts_from_the_requests_end_and_lasts_until_the_unload(sim):
    host = sim.runtime.host
    with host.keeping_alive(0):
        await echo(sim, 0)
        await echo(sim, 0, after=1)
    await sim.settle()
    assert (sim.loaded, count(sim, "load started")) == ([], 1)
    await echo(sim, 0, after=1)
    await sim.settle()
    assert host.state.expires_at == pytest.approx(anyio.current_time() + 60)
    with host.keeping_alive(math.inf):
        await host.load()
    await echo(sim, 0)
    await asyncio.sleep(10**6)
    assert sim.loaded == [0]


@simulated()
async def test_a_model_that_is_asked_for_while_it_unloads_comes_back_to_stay(sim):
    for seconds in (0, None):
        with sim.runtime.host.keeping_alive(seconds):
            await sim.runtime.host.load()
        await sim.settle()
    await asyncio.sleep(1)
    assert (sim.loaded, count(sim, "load started")) == ([0], 2)


@simulated()
async def test_the_model_that_has_been_idle_longest_makes_way(sim):
    for model in (0, 1, 0, 2):
        await echo(sim, model, after=1)
    assert sim.loaded == [0, 2]


@simulated()
async def test_a_stream_flows_evenly_while_other_models_load_and_unload(sim):
    async with sim.runtime.stream("0" * 400, raw=True) as stream:
        others = [sim.start(echo(sim, 1)), sim.start(echo(sim, 2))]
        times = [anyio.current_time() async for _ in stream]
    assert all(each.done() for each in others)
    assert count(sim, "unload ended") == 1
    assert times == pytest.approx([times[0] + SECONDS["step"] * number for number in range(100)])


@simulated()
async def test_a_steady_flow_to_the_loaded_models_does_not_starve_a_third(sim):
    third = sim.start(echo(sim, 2, after=0.5, timeout=limits.MODEL_TURN_SECONDS + 1))
    await asyncio.gather(*(flow(sim, model, third.done, tokens) for model in (0, 1) for tokens in (5, 7, 11)))
    await third


@simulated(memory=FOR_ONE)
async def test_two_busy_models_with_room_for_one_take_turns_of_many_requests(sim):
    answers = await asyncio.gather(*(flow(sim, model, lambda: anyio.current_time() > 10) for model in (0, 1)))
    assert count(sim, "load started") <= 10 / limits.MODEL_TURN_SECONDS + 1
    assert min(answers) > 75


@simulated([ModelSize(1000, ROOM), ModelSize(1000, ROOM), ModelSize(10, ROOM)], FOR_ONE + 10)
async def test_a_small_model_does_not_wait_behind_one_that_waits_for_room(sim):
    first, second = sim.start(echo(sim, 0, 100)), sim.start(echo(sim, 1, after=0.3))
    await echo(sim, 2, after=0.4)
    assert (first.done(), second.done()) == (False, False)


@simulated()
async def test_two_answers_that_each_need_the_whole_budget_both_end(sim):
    await asyncio.gather(echo(sim, 0, 195), echo(sim, 1, 195))
    assert count(sim, "unload started") == 0


@simulated()
async def test_one_models_prefixes_make_way_for_anothers_request(sim):
    await asyncio.gather(echo(sim, 0, 40), echo(sim, 1))
    await sim.settle()
    assert sim.runtime.stats().prefix_cache_bytes > 70
    await echo(sim, 1, 195)
    assert (sim.runtime.stats().prefix_cache_bytes, sim.loaded) == (0, [0, 1])


@simulated(memory=FOR_ONE)
async def test_a_draining_model_takes_the_rest_of_a_call_that_it_has_begun(sim):
    with one_call(sim.runtime, (), 2) as runtime, held(sim, "compile"):
        sim.start(runtime.generate("0", output=DIGITS, describe=False))
        other, stranger = sim.start(echo(sim, 1, after=1)), sim.start(echo(sim, 0, after=3))
        await asyncio.sleep(2 * limits.MODEL_TURN_SECONDS)
        assert (await runtime.generate("rest", raw=True)).text == "rest"
        assert (other.done(), stranger.done()) == (False, False)


@simulated()
async def test_a_load_that_fails_ends_only_its_waiters_and_the_next_is_tried_afresh(sim):
    await echo(sim, 0)
    sim.world.faults.append(("load", OSError("the disk has gone")))
    asks = echo(sim, 1), sim.runtimes[1].host.load(), echo(sim, 0, 50), echo(sim, 2, after=0.01)
    first, second, *others = await asyncio.gather(*asks, return_exceptions=True)
    assert (type(first), type(second), first is second, others) == (ModelError, ModelError, False, [None, None])
    assert "the disk has gone" in str(first)
    assert (sim.loaded, count(sim, "unload started")) == ([0, 2], 0)
    await echo(sim, 1)


@simulated(keep_alive=60)
async def test_a_timeout_covers_the_wait_for_a_load_which_then_serves_the_retry(sim):
    with held(sim, "load"):
        for wait in (echo(sim, 0, timeout=5), sim.runtime.host.load(timeout=5)):
            with pytest.raises(TimeoutError, match="timeout of 5 s"):
                await wait
    await echo(sim, 0)
    assert count(sim, "load started") == 1


@simulated(memory=FOR_ONE)
async def test_a_waiter_that_leaves_lets_the_draining_model_go_on(sim):
    with held(sim, "compile"):
        sim.start(echo(sim, 0, output=DIGITS))
        late = sim.start(echo(sim, 0, after=4))
        with suppress(TimeoutError):
            await echo(sim, 1, after=1, timeout=5)
        assert not late.done()
        await late
    assert (sim.loaded, count(sim, "load started")) == ([0], 1)


@simulated()
async def test_closing_during_a_load_ends_its_waiters(sim):
    with held(sim, "load"):
        waiters = [sim.start(echo(sim, 0)), sim.start(sim.runtimes[1].host.load())]
        await asyncio.sleep(1)
        await sim.close()
        assert list(map(type, await asyncio.gather(*waiters, return_exceptions=True))) == [UnavailableError] * 2


@simulated()
async def test_the_models_share_one_compile(sim):
    await asyncio.gather(*(echo(sim, model, output=DIGITS) for model in range(3)))
    assert count(sim, "compile started") == 1


@simulated()
async def test_a_stream_that_nobody_reads_does_not_keep_a_third_model_out(sim):
    async with sim.runtime.stream("0" * 400, raw=True):
        third = sim.start(echo(sim, 2, after=5, timeout=5))
        await asyncio.gather(*(flow(sim, 1, third.done, tokens) for tokens in (5, 7, 11)))
        await third


@simulated(memory=FOR_ONE)
async def test_a_model_that_a_stopped_reader_keeps_loaded_goes_on_answering(sim):
    async with sim.runtime.stream("0" * 400, raw=True):
        other = sim.start(echo(sim, 1))
        await echo(sim, 0, after=5, timeout=1)
        assert not other.done()
    await other


@simulated(memory=FOR_ONE)
async def test_readers_that_stop_in_turn_do_not_starve_another_model(sim):
    async def dawdle(after):
        await asyncio.sleep(after)
        async with sim.runtime.stream("0" * 400, raw=True):
            await asyncio.sleep(10)

    await asyncio.gather(echo(sim, 1, after=1, timeout=25), *map(dawdle, range(0, 40, 5)))


@simulated([ModelSize(1000, ROOM)] * 4, FOR_TWO + 1000)
async def test_a_model_whose_time_is_up_makes_way_before_one_that_is_to_stay(sim):
    for model in (0, 1):
        await echo(sim, model, after=5)
    with held(sim, "load"):
        asks = [sim.start(echo(sim, 2)), sim.start(echo(sim, 3, after=1))]
        await asyncio.sleep(0.5)
        with sim.runtimes[1].host.keeping_alive(0):
            pass
        await asyncio.sleep(5)
    await asyncio.gather(*asks)
    assert sim.loaded == [0, 2, 3]
