"""The runner behind `generate_many`, the batch command and the daemon's samples."""

import asyncio
import itertools
from contextlib import aclosing

import anyio
import pytest

import maskloop
from maskloop import UnavailableError, limits
from maskloop.runtime.bulk import run_all
from maskloop.testing import Answer, scripted
from maskloop.testing.rig import Rig
from maskloop.testing.world import InstantWorld


async def read_ahead(seats, prompt):
    """How many prompts have been read when the reader has taken one answer, and everything has come to rest."""
    runtime, numbers = Rig(InstantWorld(), lambda _: Answer("ok"), rows=seats), itertools.count()
    async with runtime.host.running(), aclosing(runtime.generate_many((key, prompt) for key in numbers)) as many:
        await anext(many)
        await anyio.wait_all_tasks_blocked()
    return next(numbers)


@pytest.mark.parametrize("seats", [1, 128])
async def test_generate_many_holds_two_prompts_for_each_seat(seats):
    assert await read_ahead(seats, "go") == 2 * seats + 1


@pytest.mark.parametrize("content", ["x" * 100, [{"type": "text", "text": "x" * 100}]])
async def test_long_prompts_are_held_only_up_to_a_size(monkeypatch, content):
    monkeypatch.setattr(limits, "READ_AHEAD_BYTES", 500)
    assert await read_ahead(128, [{"role": "user", "content": content}]) == 5 + 1


async def test_the_first_error_cancels_the_other_calls_but_not_their_shielded_work():
    events, begun = [], asyncio.Event()

    async def writing():
        with anyio.CancelScope(shield=True):
            begun.set()
            for _ in range(20):
                await asyncio.sleep(0)
            events.append("written")
        await anyio.sleep_forever()

    async def failing():
        await begun.wait()
        raise KeyError("first")

    async with scripted([])._rig() as runtime:
        with pytest.raises(KeyError, match="first"):
            await run_all(runtime, [writing, failing])
    assert events == ["written"]


def test_a_blocking_sources_error_comes_after_the_answers_to_what_it_gave():
    def source():
        messages = [{"role": "user", "content": ""}]
        for key in range(3):
            messages[0]["content"] = str(key)
            yield key, messages
        raise KeyError("source")

    outcomes = {}
    with scripted(lambda call: call.prompt[0]["content"]).blocking() as llm, pytest.raises(KeyError, match="source"):
        outcomes.update(llm.generate_many(source()))
    assert {key: result.text for key, result in outcomes.items()} == {0: "0", 1: "1", 2: "2"}


@pytest.mark.parametrize("real", [True, False], ids=["real", "scripted"])
def test_closing_a_blocking_runtime_ends_a_generator_that_is_still_open(folder, shared_workers, real):
    with maskloop.load(folder) if real else scripted(lambda _: "ok").blocking() as llm:
        many = llm.generate_many(((key, "go") for key in itertools.count()), max_tokens=1)
        next(many)
    with pytest.raises(UnavailableError, match="closed"):
        list(many)
