"""Logprobs at scale: what they take, that the budget counts it, and how they are written."""

import asyncio
import copy
import dataclasses
import gc
import json
import pickle
import tracemalloc

import httpx
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import BudgetError, limits
from maskloop.runtime.bulk import one_call
from maskloop.server import replies
from maskloop.types import Logprob
from tests.actors.test_memory import ENDLESS, MIB, within
from tests.server.test_daemon import ROUTES, body
from tests.support import daemons
from tests.support.workers import until

pytestmark = pytest.mark.usefixtures("shared_workers")
EACH = limits.LOGPROB_BYTES + 100 * limits.ALTERNATIVE_BYTES


@pytest.mark.parametrize("alternatives", [0, 100])
async def test_a_streams_logprobs_take_no_more_than_the_budget_counts(runtime, alternatives):
    tracemalloc.start()
    try:
        async with runtime.stream("go", max_tokens=300, logprobs=alternatives, **ENDLESS) as stream:
            assert [len(entry.top) async for chunk in stream for entry in chunk.logprobs] == [alternatives] * 300
        gc.collect()
        with_them = tracemalloc.get_traced_memory()[0]
        del stream
        gc.collect()
        taken = with_them - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 100 < taken / 300 <= limits.LOGPROB_BYTES + alternatives * limits.ALTERNATIVE_BYTES


async def test_a_logprob_is_a_plain_value_however_it_is_held(runtime):
    (entry,) = (await runtime.generate("go", max_tokens=1, logprobs=2, **ENDLESS)).logprobs
    top = tuple(Logprob(token=each.token, bytes=each.bytes, logprob=each.logprob) for each in entry.top)
    plain = Logprob(token=entry.token, bytes=entry.bytes, logprob=entry.logprob, top=top)
    for same in (entry, copy.deepcopy(entry), pickle.loads(pickle.dumps(entry)), dataclasses.replace(entry)):
        assert (same, hash(same), repr(same)) == (plain, hash(plain), repr(plain))
    adapter = pydantic.TypeAdapter(Logprob)
    assert dataclasses.asdict(entry) == adapter.dump_python(entry) == dataclasses.asdict(plain)
    assert adapter.validate_python({"token": 1, "bytes": b"a", "logprob": 0}).top == ()


async def test_logprobs_that_could_never_fit_are_refused_or_end_an_open_ended_answer(deep):
    async with within(deep, 20 * MIB) as runtime:
        with one_call(runtime, (), 128) as call:
            with pytest.raises(BudgetError, match=r"logprobs of 160 tokens need .*51\.2 MiB.*those of 1\d;"):
                await call.generate("go", max_tokens=160, logprobs=100, **ENDLESS)
            result = await call.generate("go", logprobs=100, **ENDLESS)
        assert result.finish_reason == "length"
        assert 4 * MIB < 128 * len(result.logprobs) * EACH < 5 * MIB


async def test_a_callers_logprobs_wait_for_its_earlier_ones_but_hold_up_no_other_caller_or_small_call(deep):
    options = {"max_tokens": 13, "logprobs": 100, **ENDLESS}
    async with within(deep, 20 * MIB) as runtime:
        with one_call(runtime, ("greedy",), 128) as second, one_call(runtime, ("other",), 128) as other:
            with one_call(runtime, ("greedy",), 128) as first, one_call(runtime, ("greedy",), 1) as small:
                await first.generate("go", **options)
                waiting = asyncio.ensure_future(second.generate("go", **options))
                await until(lambda: runtime.stats().waiting)
                await asyncio.gather(other.generate("go", **options), small.generate("go", **options))
                assert not waiting.done()
            assert len((await waiting).logprobs) == 13


ENTRY = st.builds(Logprob, token=st.just(0), bytes=st.binary() | st.just(b"%s"), logprob=st.floats(-1e9, 0))


@given(st.lists(st.tuples(ENTRY, st.lists(ENTRY, max_size=3)), max_size=3), st.text())
def test_a_reply_in_parts_is_the_json_of_the_whole(pairs, text):
    def plain(entry):
        return {"token": entry.bytes.decode(errors="replace"), "logprob": entry.logprob, "bytes": list(entry.bytes)}

    entries = [dataclasses.replace(entry, top=tuple(top)) for entry, top in pairs]
    listed = [plain(entry) | {"top_logprobs": list(map(plain, top))} for entry, top in pairs]
    written = b"".join(
        replies.parts({"a": [{"b": replies.logprobs_array(entries)}, text], "c": replies.logprobs_array(entries)})
    )
    assert json.loads(written.decode("ascii")) == {"a": [{"b": listed}, text], "c": listed}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_long_reply_is_sent_in_pieces_that_join_to_whole_events(daemon, route, stream):
    fields = {"logprobs": 100 if route == "/v1/completions" else True, "top_logprobs": 100, "stream": stream}
    fields |= {"options": {"num_predict": 300, "temperature": 0}} if "api" in route else {"max_tokens": 300}
    answers = fields["n"] = 2 if "completions" in route else 1
    response = httpx.post(daemon.url + route, json=body(route, daemons.ENDLESS, **fields), timeout=120)
    assert (response.status_code, response.headers.get("transfer-encoding")) == (200, "chunked")
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    events = [json.loads(line) for line in lines if line.startswith("{")]

    def count(value):
        if isinstance(value, dict) and "top_logprobs" in value:
            return len(value["top_logprobs"]) if "tokens" in value else len(value["top_logprobs"]) == 100
        return (
            sum(map(count, value.values() if isinstance(value, dict) else value)) if type(value) in (dict, list) else 0
        )

    assert count(events[-1:] if "responses" in route else events) == 300 * answers
