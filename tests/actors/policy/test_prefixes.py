"""The prefix cache. A cold runtime is the oracle."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloop
from maskloop import Regex, limits
from maskloop.actors.policy.scheduler import Computed, History
from maskloop.actors.policy.sharing import Prefixes
from maskloop.engine import drafts
from tests.support import tiny
from tests.support.gated import settled, start

pytestmark = pytest.mark.usefixtures("shared_workers")

SYSTEM = "".join(chr(97 + n * n % 26) for n in range(60))
ASK = {"raw": True, "max_tokens": 6, "logprobs": 0, "output": Regex(r"\d{6}")}


@given(st.lists(st.sampled_from([1, 257, 2**17])), st.lists(st.sampled_from([1, 257, 2**17])), st.integers(0, 9))
def test_histories_share_whole_tokens(one, other, most):
    expected = max(n for n in range(min(most, len(one), len(other)) + 1) if one[:n] == other[:n])
    assert History(one).shared(History(other), most) == expected


def computed(text, trims=True):
    return Computed(History(map(ord, text)), len(text), len(text), trims)


def test_a_run_of_requests_under_one_system_prompt_does_not_push_out_another():
    prefixes = Prefixes()
    rare = prefixes.keep(computed("z" * 1000))
    for n in range(3 * limits.PREFIXES):
        prefixes.keep(computed("a" * 1000 + f"{n:02} question"))
        prefixes.shed(10**9, 10**9)
    assert rare in prefixes.kept
    assert len(prefixes.kept) == limits.PREFIXES


def test_an_earlier_turn_gives_way_to_the_later_one_unless_that_cannot_be_cut():
    for trims, count in [(True, 1), (False, 2)]:
        prefixes = Prefixes()
        for text in ("one", "one two", "one two", "one"):
            prefixes.keep(computed(text, trims))
            prefixes.shed(99, 99)
        assert len(prefixes.kept) == count


def test_the_most_useful_prefix_may_pass_the_allowance_but_not_the_room():
    prefixes = Prefixes()
    small, large = (prefixes.keep(computed(text)) for text in ("a" * 10, "b" * 50))
    assert [list(prefixes.shed(room, 20)) for room in (60, 50, 49)] == [[small], [], [large]]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_answers_under_a_shared_prompt_equal_cold_ones(tmp_path, path, monkeypatch, architecture):
    folder = tiny.save(tmp_path, tiny.model(architecture), tiny.config(architecture))
    in_turn = [SYSTEM + question for question in ("1 what?", "2 why not?", "3 when?")]
    together = [SYSTEM[::-1] + rest for rest in ("1 what?", "2" + SYSTEM + "x?", "2" + SYSTEM + "y?")]
    async with maskloop.Runtime.open(folder) as runtime:
        warm = [await runtime.generate(prompt, **ASK) for prompt in in_turn]
        turn = in_turn[0] + warm[0].text + " and?"
        warm += [await runtime.generate(turn, **ASK)]
        warm += await asyncio.gather(*(runtime.generate(prompt, **ASK) for prompt in together))
        monkeypatch.setattr(limits, "PREFIXES", 0)
        await runtime.generate("?", **ASK)
        cold = [await runtime.generate(prompt, **ASK) for prompt in [*in_turn, turn, *together]]
    assert [result.usage.cached_tokens for result in cold] == [0] * 7
    assert [result.text for result in warm] == [result.text for result in cold]
    logprobs = [[step.logprob for result in results for step in result.logprobs] for results in (warm, cold)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    # A cache that can't be cut back stops there for the third. The decoder still has all of so short a row.
    second = 60 if architecture == "llama" or (architecture, path) == ("gemma3_text", "cpu") else 0
    assert [result.usage.cached_tokens for result in warm[:4]] == [0, second, 60, len(in_turn[0]) + 5]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_requests_that_arrive_together_compute_each_shared_part_once(rig, architecture):
    prompts = [SYSTEM + rest for rest in ("1 what?", "2" + SYSTEM + "x?", "2" + SYSTEM + "y?", "3")]
    async with rig(architecture) as (runtime, engine, _):
        results = await asyncio.gather(*(start(runtime, prompt, max_tokens=1) for prompt in prompts))
        assert [result.usage.cached_tokens for result in results] == [0, 60, 121, 60]
        assert engine.fed() == 60 + 7 + 63 + 2 + 1


@pytest.mark.parametrize("window", [8, 80])
async def test_a_sliding_model_shares_a_system_prompt_even_with_room_for_one_prefix(
    tmp_path, monkeypatch, window, path
):
    monkeypatch.setattr(limits, "PREFIX_SHARE", 0)
    shape = {"architecture": "gemma3_text", "sliding_window": window}
    async with maskloop.Runtime.open(tiny.save(tmp_path, tiny.model(**shape), tiny.config(**shape))) as runtime:
        results = [await runtime.generate(SYSTEM + digit * 20, **ASK) for digit in "1234"]
    assert [result.usage.cached_tokens for result in results] == [0, 60 if path == "cpu" else 0, 60, 60]


async def test_no_draft_takes_a_leader_past_the_place_that_others_wait_for(rig, monkeypatch):
    monkeypatch.setattr(drafts, "_MARGIN", 0)
    async with rig("gemma3_text") as (runtime, _, _):
        results = await asyncio.gather(start(runtime, SYSTEM), start(runtime, SYSTEM + " and more"))
    assert [result.usage.cached_tokens for result in results] == [0, 60]


async def test_a_short_request_never_waits_for_the_rest_of_a_long_one(rig):
    async with rig() as (runtime, engine, _):
        long = [start(runtime, lead + "x" * 150) for lead in ("a" * 20, "b" * 20)]
        await start(runtime, "b" * 20 + "?", max_tokens=1)
        assert engine.fed(1) + engine.fed(2) < 100
        await asyncio.gather(*long)


async def test_the_work_of_a_cancelled_request_serves_its_retry(rig):
    async with rig() as (runtime, engine, _):
        engine.open.clear()
        request = start(runtime, SYSTEM)
        await settled()
        request.cancel()
        await settled()
        engine.open.set()
        await settled()
        assert (await start(runtime, SYSTEM)).usage.cached_tokens == 16


async def test_prefixes_go_before_any_row_and_a_conversation_takes_over_its_own(rig):
    async with rig(token_budget=190) as (runtime, engine, _):
        conversation = ""
        for _ in range(3):
            result = await start(runtime, conversation + SYSTEM[:55], output=Regex(r"\d{4}"))
            assert result.usage.cached_tokens == max(len(conversation) - 1, 0)
            conversation += SYSTEM[:55] + result.text
        await start(runtime, "z" * 150)
        await settled()
        assert [cache.length for cache in engine.inner.prefixes.values()] == [153]
        assert runtime.stats().evictions == 0
