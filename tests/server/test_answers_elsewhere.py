"""Closing, repair, quotes and confidence, through the daemon and the commands."""

import json

import httpx
import pytest

from tests.grammar.steering.in_worker.test_repair import THREE
from tests.server import test_daemon
from tests.support.batches import saved
from tests.support.daemons import ENDLESS, PROSE
from tests.support.tiny import token

NOTE = {"type": "object", "properties": {"z": {"type": "string"}}, "required": ["z"]}
TURNS = [{"role": "user", "content": ENDLESS}]
OPENAI = {"temperature": 0, "max_tokens": 14, "logit_bias": {token("z"): 50}}
SHAPED = OPENAI | {"structured_outputs": {"json": NOTE}}
OLLAMA = {"format": NOTE, "think": False, "options": {"temperature": 0, "num_predict": 9, "repeat_penalty": 1}}
ROUTES = {
    "/v1/chat/completions": SHAPED | {"messages": TURNS},
    "/v1/completions": SHAPED | {"prompt": ENDLESS},
    "/v1/responses": SHAPED | {"input": ENDLESS},
    "/api/chat": OLLAMA | {"messages": TURNS, "format": NOTE | {"properties": {"z": {"pattern": "^z+$"}}}},
}


def ending(daemon, route, body):
    """The part of the reply, or of its last event, that says how it ended."""
    reply = httpx.post(daemon.url + route, json=body, timeout=60).raise_for_status()
    last = json.loads([line.removeprefix("data: ") for line in reply.text.splitlines() if line.endswith("}")][-1])
    return last["choices"][0] if "choices" in last else last["response"] if "type" in last else last


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_over_http_a_closed_answer_ends_with_length_and_has_its_confidence(daemon, route, stream):
    body = ROUTES[route] | {"stream": stream, "on_limit": "close", "confidence": True}
    if route == "/api/chat":
        body["options"] = body["options"] | {"num_predict": 12}
    end = ending(daemon, route, body)
    assert end.get("finish_reason", end.get("done_reason", end.get("status"))) in ("length", "incomplete")
    assert (end["closed_early"], end["overruled"], end["confidence"]["/z"]["doubtful"]) == (
        True,
        {"/z": "closing"},
        True,
    )
    assert end["confidence"]["/z"].keys() == {"probability", "masked", "doubtful", "wanted"}
    assert not {"closed_early", "confidence", "overruled"} & set(
        ending(daemon, route, ROUTES[route] | {"stream": stream})
    )
    refused = httpx.post(daemon.url + route, json=body | {"max_tokens": 2, "options": {"num_predict": 2}})
    assert (refused.status_code, "the shortest valid answer needs" in refused.text) == (400, True)


def asking(route, schema, **fields):
    shape = (
        {"format": schema, "think": False} if route.startswith("/api/") else {"structured_outputs": {"json": schema}}
    )
    return test_daemon.body(route, PROSE, **shape, **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", test_daemon.ROUTES)
def test_over_http_a_quote_has_its_span_in_the_source(daemon, route, stream):
    quote = {"type": "string", "x-quote": True}
    assert ending(daemon, route, asking(route, quote, stream=stream, source="  é7  "))["spans"] == {"": [2, 4]}
    assert ending(daemon, route, asking(route, quote, stream=stream))["spans"] == {"": [0, 1]}
    refused = httpx.post(daemon.url + route, json=asking(route, quote, stream=stream, source=["text"]))
    assert '"source" must be a string' in test_daemon.message_of(refused, 400)


@pytest.mark.parametrize("route", test_daemon.ROUTES)
def test_over_http_a_source_of_any_kind_changes_nothing_without_quotes(daemon, route):
    for source in ("text", {"app": "mine"}):
        assert "spans" not in ending(daemon, route, asking(route, {"type": "boolean"}, source=source))


def test_over_http_an_answer_is_repaired_and_a_choice_is_scored(daemon):
    body = {"prompt": PROSE, "temperature": 0, "max_tokens": 40}
    assert len(set(json.loads(ending(daemon, "/v1/completions", body | {"guided_json": THREE})["text"]))) == 3
    scored = ending(daemon, "/v1/completions", body | {"guided_choice": ["abcd", "z"], "confidence": True})
    assert scored["probabilities"]["abcd"] > 0.8


def test_the_command_closes_and_repairs(run, tmp_path):
    (tmp_path / "s.json").write_text(
        json.dumps({"properties": {"s": THREE, "z": {"type": "string", "pattern": "^z+$"}}, "required": ["s", "z"]})
    )
    status, printed, err = run("--schema", "s.json", "--max-tokens", "32", "--on-limit", "close", "--confidence", "go")
    assert (status, len(set(json.loads(printed)["s"]))) == (0, 3)
    assert "%  /s/2" in err
    status, _, err = run("--regex", "[yz]{3}", "go")
    assert (status, "Note: the constraint overruled the model at the answer." in err) == (0, True)
    status, printed, err = run("--regex", "z+!", "--max-tokens", "1", "--on-limit", "close", "go")
    assert (status, printed, "needs 2 tokens" in err) == (2, "", True)


def test_a_batch_can_close_the_lines_that_were_cut_and_keeps_its_own_columns(batch, out):
    rows = [{"prompt": "go", "regex": "z{3}|y{9}", "max_tokens": 4, "logit_bias": {token("y"): 50}}]
    assert batch(rows)[0] == 1
    (before,) = saved(out)
    rows[0] |= {"confidence": 0.9, "Confidence": "high", "no_limit": 1}
    status, err = batch(rows, "--retry", "cut", "--on-limit", "close")
    (closed,) = saved(out)
    assert (status, closed["value"], closed["closed_early"], "confidence" in closed) == (0, "zzz", True, False)
    assert (closed["overruled"], "1 closed early" in err, "overruled in 1 answer" in err) == (
        {"": "closing"},
        True,
        True,
    )
    assert batch([rows[0] | {"confidence": True, "max_tokens": 9}], "--retry", "closed")[0] == 0
    (whole,) = saved(out)
    assert (whole["value"], list(whole["confidence"]), whole["digest"]) == ("y" * 9, [""], before["digest"])
