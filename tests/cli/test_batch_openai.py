"""Files for OpenAI's Batch API. The daemon says what each body means, and OpenAI's types what a reply is."""

import json

import httpx
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.grammar.tools.test_tools_and_thinking import FLAG
from tests.support.batches import saved
from tests.support.daemons import CALLS, ENDLESS, PROSE, THINKS

CHAT, TEXT, ITEMS = "/v1/chat/completions", "/v1/completions", "/v1/responses"
REPLIES = {CHAT: ChatCompletion, TEXT: Completion, ITEMS: Response}


def line(id_, url=CHAT, **body):
    return {"custom_id": id_, "method": "POST", "url": url, "body": body}


def said(text):
    return [{"role": "user", "content": text}]


def steady(value):
    """Without what differs from one reply to the next."""
    if isinstance(value, dict):
        passing = ("id", "call_id", "created", "created_at", "cached_tokens", "logprob")
        return {key: steady(member) for key, member in value.items() if key not in passing}
    return list(map(steady, value)) if isinstance(value, list) else value


def test_each_body_gets_the_reply_that_the_daemon_gives(batch, out, talker, daemon):
    shaped = {"type": "json_schema", "name": "flag", "schema": FLAG}
    tools = [{"type": "function", "function": {"name": "flag", "parameters": FLAG}}]
    rows = [
        line("prose", messages=said(PROSE), n=2, seed=1, logprobs=True),
        line("shaped", messages=said(THINKS), temperature=0, response_format=shaped),
        line("call", messages=said(CALLS), temperature=0, tools=tools),
        line("text", TEXT, prompt=[PROSE, ENDLESS], seed=1),
        line(
            "items", ITEMS, input=PROSE, instructions="Be brief.", temperature=0, text={"format": shaped}, store=False
        ),
    ]
    for_another = [row | {"body": row["body"] | {"model": "gpt-4o-mini", "stream": True}} for row in rows]
    status, err = batch([*for_another, {"id": "plain", "prompt": PROSE}], "--model", str(talker))
    *records, plain = saved(out)
    for row, record in zip(rows, records, strict=True):
        assert record["id"] == record["custom_id"] == row["custom_id"]
        REPLIES[row["url"]].model_validate(reply := record["response"]["body"])
        assert steady(reply) == steady(httpx.post(daemon.url + row["url"], json=row["body"], timeout=120).json())
    assert [record.get("value") for record in records] == ["abcd", {"ok": True}, None, "abcd", {"ok": True}]
    assert (records[1]["thinking"], plain["text"], "custom_id" in plain) == ("xEND!", "abcd", False)
    assert (status, err.count("gpt-4o-mini"), err.endswith("5 finished, 1 cut off.\n")) == (0, 1, True)

    before = out.read_bytes()
    status, err = batch(None, "--model", str(talker))
    assert (status, out.read_bytes(), "Loading" in err, "5 finished, 1 cut off" in err) == (0, before, False, True)
    rows[0]["body"]["seed"] = 2
    status, err = batch([*rows, {"id": "plain", "prompt": PROSE}], "--model", str(talker))
    assert (status, "has 1 answer(s) to requests" in err) == (2, True)


def test_flags_give_what_a_body_leaves_out_and_a_bad_body_fails_alone(batch, out, talker):
    rows = [
        line(1, messages=said(PROSE), temperature=None),
        line(2, messages=said(PROSE), max_completion_tokens=1),
        line(3, "/chat/completions", messages=said(PROSE), guided_choice=["no"]),
        line(4, TEXT, prompt=PROSE),
        line(5, messages=said(PROSE), top_logprobs=1),
        line(6, messages=said("x" * 3000), n=2),
        line(7, ITEMS, input=PROSE),
        line(8, ITEMS, input=PROSE, previous_response_id="resp_1"),
    ]
    flags = ["--model", str(talker), "--regex", "z{30}", "--temperature", "0"]
    assert batch(rows, *flags, "--max-tokens", "20")[0] == 1
    *answers, wrong, long, unstored, chained = saved(out)
    assert (unstored["response"]["body"]["store"], "a batch stores none" in chained["error"]["message"]) == (
        False,
        True,
    )
    assert [record["text"] for record in answers] == ["z" * 20, "z", "no", "z" * 20]
    assert (wrong["error"]["message"], wrong["custom_id"]) == ('in "body": "top_logprobs" needs "logprobs": true', 5)
    assert long["error"]["type"] == "ContextError"
    batch(rows, *flags, "--max-tokens", "40", "--retry", "cut")
    assert [record["text"] for record in saved(out)[:4]] == ["z" * 30, "z", "no", "z" * 30]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (line("a", "/v1/embeddings", input="x"), f'"url" must be one of {CHAT}'),
        (line("a", messages=said("x")) | {"method": "GET"}, '"method" must be "POST"'),
        (line("a") | {"body": json.dumps({"messages": []})}, '"body" must be a JSON object'),
        (line("a"), 'in "body": "messages" is required'),
        (line("a", messages=said("x"), min_tokens=3), "is not supported"),
        (line("a", messages=said("x"), response_format={"type": "json_schema"}), "has no schema"),
        (line("a", messages=said("x")) | {"temperature": 0}, 'give the setting in "body"'),
    ],
)
def test_a_malformed_line_keeps_its_id_and_needs_no_model(batch, echo, out, row, reason):
    assert (batch([row])[0], echo.opened) == (1, 0)
    (record,) = saved(out)
    assert (record["id"], record["custom_id"]) == ("a", "a")
    assert reason in record["error"]["message"]
