"""A connection to a daemon gives what a runtime on the same model gives."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import httpx
import pytest

import maskloop
from maskloop import limits
from maskloop.client.api import Client
from maskloop.engine.model.fingerprint import fingerprint
from tests.support import calls
from tests.support.daemons import ENDLESS, PROSE


@pytest.fixture(scope="module")
def local(talker):
    with maskloop.load(talker) as llm:
        yield llm


@pytest.fixture(scope="module")
def remote(daemon):
    with maskloop.connect(daemon.url) as llm:
        yield llm


@pytest.mark.parametrize("name", calls.ANSWERED)
def test_a_call_has_the_same_result(local, remote, name):
    expected = calls.every_way(local, *calls.ANSWERED[name])
    assert isinstance(expected["generate"], maskloop.Result), expected
    assert calls.every_way(remote, *calls.ANSWERED[name]) == expected


@pytest.mark.parametrize("name", calls.REFUSED)
def test_a_call_has_the_same_error(local, remote, name):
    expected = calls.every_way(local, *calls.REFUSED[name])
    assert not isinstance(expected["generate"], maskloop.Result)
    assert calls.every_way(remote, *calls.REFUSED[name]) == expected


def test_a_value_has_its_type_and_every_digit(remote):
    prompt, options = calls.ANSWERED["a type"]
    result = remote.generate(prompt, **options)
    assert isinstance(result.value, calls.Invoice)
    assert result.value.total == Decimal("0." + "7" * 20)


def test_a_quote_is_the_piece_of_the_source_that_its_span_says(remote):
    prompt, options = calls.ANSWERED["a quote"]
    result = remote.generate(prompt, **options)
    assert options["source"][slice(*result.spans["/words"])] == result.value.words != ""


def test_jobs_have_the_same_results(local, remote):
    there, here = (llm.classify(PROSE, ["abcd", "z"]) for llm in (remote, local))
    assert (there.value, there.usage) == (here.value, here.usage)
    assert there.probabilities == pytest.approx(here.probabilities, abs=1e-4)  # Batching changes the rounding.
    assert remote.extract(PROSE, output=calls.Refund) == local.extract(PROSE, output=calls.Refund)
    assert remote.stats().context == local.stats().context


def test_many_prompts_have_the_same_outcomes(local, remote):
    prompts = {"fine": PROSE, "cut": ENDLESS, "long": PROSE * 5000, "empty": []}

    def outcomes(llm):
        found = llm.generate_many(prompts, max_tokens=5)
        return {key: each if isinstance(each, maskloop.Result) else (type(each), str(each)) for key, each in found}

    assert outcomes(remote) == outcomes(local)


def test_prompts_are_read_lazily_and_on_the_callers_thread(remote):
    readers = []
    prompts = ((readers.append(threading.current_thread()) or number, PROSE) for number in itertools.count())
    outcomes = remote.generate_many(prompts)
    assert next(outcomes)[1].text == "abcd"
    outcomes.close()
    assert len(readers) <= limits.LEAST_IN_FLIGHT + 1
    assert set(readers) == {threading.current_thread()}


def test_threads_share_a_connection(remote):
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda count: remote.generate(ENDLESS, max_tokens=count), range(1, 17))
    assert [result.text for result in results] == ["z" * count for count in range(1, 17)]


def test_a_long_stream_goes_on_after_its_reader_has_fallen_behind(remote, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 2)
    with remote.stream(ENDLESS, max_tokens=200) as stream:
        while remote.stats().requests:
            pass
        with pytest.raises(maskloop.IncompleteError):
            _ = stream.result
        assert "".join(chunk.text for chunk in stream) == stream.result.text == "z" * 200


def test_text_that_cant_be_sent_is_refused_as_a_runtime_refuses_it(remote):
    with pytest.raises(ValueError, match="not valid UTF-8"):
        remote.generate("\ud800")
    with pytest.raises(maskloop.ContextError, match="--max-body"):
        remote.generate("word " * 300_000)


async def test_a_client_that_keeps_to_a_model_takes_no_answer_from_another(daemon, talker):
    async with Client.open(daemon.url, "tiny") as client:
        model = await client.model()
        assert (model.name, model.fingerprint) == (str(talker), fingerprint(talker))
        assert (await client.keeping_to(replace(model, name="elsewhere")).generate(PROSE)).text == "abcd"
        for other in replace(model, fingerprint="0"), replace(model, quantize=8):
            with pytest.raises(maskloop.ModelError, match="another model"):
                await client.keeping_to(other).patient().generate(PROSE)


def typed(schema):
    return {"kind": "schema", "typed": True, "text": json.dumps(schema)}


def tool(schema):
    return {"options": {"tools": [{"name": "f", "description": "", "parameters": typed(schema)}]}}


@pytest.mark.parametrize(
    ("call", "status", "cause"),
    [
        ({"method": "eval"}, 400, "method"),
        ({"other": 1}, 400, "other"),
        ({"options": {"other": 1}}, 400, "other"),
        ({"options": {"timeout": 1e9}}, 400, "timeout"),
        ({"options": {"seed": "x"}}, 400, "seed"),
        ({"options": {"presence_penalty": 1e30}}, 400, "presence_penalty"),
        ({"options": {"logit_bias": dict.fromkeys(range(limits.BIASES + 1), 1)}}, 400, "logit_bias"),
        ({"prompt": [{}] * (limits.MESSAGES + 1)}, 400, "prompt"),
        ({"options": {"tool_choice": [0] * limits.BODY_VALUES}}, 413, "JSON values"),
        ({"output": {"kind": "tools", "text": "{}"}}, 400, "output"),
        ({"output": {"kind": "regex", "text": "(" * 500}}, 400, "nested"),
        ({"output": typed({"x-maskloop": 1})}, 400, "x-maskloop"),
        ({"output": typed({"x-maskloop": {"numeral": 1}, "type": "string"})}, 400, "numeral"),
        (tool(True), 400, "Python type"),
        (tool({"$ref": "#/$defs/gone"}), 400, "$ref"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_call_is_checked_like_any_other_body(daemon, call, status, cause):
    written = json.dumps({"method": "generate", "prompt": PROSE} | call, separators=(",", ":"))
    body = {"messages": [{"role": "user", "content": ""}], "maskloop": written}
    reply = httpx.post(f"{daemon.url}/v1/chat/completions", json=body)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text


@pytest.mark.parametrize(
    ("route", "more"), [("/v1/chat/completions", {"guided_regex": "a"}), ("/v1/completions", {}), ("/api/chat", {})]
)
def test_neither_a_call_nor_a_constraint_beside_it_is_ever_ignored(daemon, route, more):
    asked = {"messages": [{"role": "user", "content": PROSE}]} if "chat" in route else {"prompt": PROSE}
    reply = httpx.post(daemon.url + route, json=asked | more | {"maskloop": '{"method": "stats"}'})
    assert (reply.status_code, "maskloop" in reply.text) == (400, True)
