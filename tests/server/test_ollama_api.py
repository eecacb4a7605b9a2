"""A running daemon, through Ollama's own client."""

import json
import os
import shutil
import subprocess

import httpx
import ollama
import pytest

from tests.server.test_openai_api import FLAG, TOOLS, TRUE, both_ways, user
from tests.support.daemons import CALLS, ENDLESS, PROSE, THINKS

GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def client(daemon):
    return ollama.Client(daemon.url)


def chat(client, prompt, stream=False, options=None, **fields):
    """The last line, with all the others joined into its message."""
    messages = user(prompt) if isinstance(prompt, str) else prompt
    reply = client.chat("tiny", messages, stream=stream, options=GREEDY | (options or {}), **fields)
    lines = list(reply) if stream else [reply]
    last = lines[-1]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    last.message = ollama.Message(
        role="assistant",
        content="".join(line.message.content for line in lines),
        thinking="".join(line.message.thinking or "" for line in lines),
        tool_calls=[call for line in lines for call in line.message.tool_calls or ()],
    )
    return last


@both_ways
@pytest.mark.parametrize("route", ["chat", "generate"])
def test_each_format_is_enforced(daemon, route, stream):
    def post(**fields):
        body = {"model": "tiny", "prompt": PROSE, "messages": user(PROSE), "options": GREEDY, "stream": stream}
        return httpx.post(f"{daemon.url}/api/{route}", content=json.dumps(body | fields))

    def text(**fields):
        lines = map(json.loads, post(**fields).raise_for_status().text.splitlines())
        return "".join(line["response"] if route == "generate" else line["message"]["content"] for line in lines)

    assert text() == text(format=None) == text(format="") == "abcd"
    assert isinstance(json.loads(text(format="json")), dict)
    assert text(format=FLAG) == TRUE
    for bad in ("yaml", json.dumps(FLAG), 7, {"type": "odd"}):
        refusal = post(format=bad)
        assert (refusal.status_code, type(refusal.json()["error"])) == (400, str)


@both_ways
@pytest.mark.parametrize(("think", "thinking"), [(True, "xEND!"), ("low", "xEND!"), (None, "xEND!"), (False, "")])
def test_an_answer_fits_its_schema_whatever_think_is(client, think, thinking, stream):
    message = chat(client, THINKS, stream, format=FLAG, think=think).message
    assert (message.content, message.thinking) == (TRUE, thinking)


def test_an_overlong_prompt_is_a_400_with_its_size(client):
    assert chat(client, "x" * 2037 + ENDLESS).prompt_eval_count == 2047
    for stream in (False, True):
        with pytest.raises(ollama.ResponseError, match=r"has 2,048 tokens.* context of 2,048.*400"):
            chat(client, "x" * 2038 + ENDLESS, stream)


def test_num_ctx_limits_its_own_request_alone(client, daemon):
    def total(**options):
        reply = chat(client, "x" * 1980 + ENDLESS, options=options)
        return reply.prompt_eval_count + reply.eval_count

    assert [total(num_ctx=size) for size in (2000, 2010, 0, 99_999)] + [total()] == [2000, 2010, 2048, 2048, 2048]
    with pytest.raises(ollama.ResponseError, match="context of 512"):
        total(num_ctx=512)
    assert sum('"event": "context chosen"' in line for line in daemon.log) == 1


@both_ways
def test_num_predict_limits_the_answer(client, stream):
    for limit, count in ((-1, 38), (-2, 38), (3, 3)):
        reply = chat(client, "x" * 2000 + ENDLESS, stream, {"num_predict": limit})
        assert (reply.done_reason, reply.eval_count) == ("length", count)
    with pytest.raises(ollama.ResponseError, match=r"num_predict.*400"):
        chat(client, ENDLESS, stream, {"num_predict": 0})


@both_ways
def test_a_call_that_is_cut_off_is_not_sent(client, stream):
    reply = chat(client, CALLS, stream, {"num_predict": 36}, tools=TOOLS)
    assert (reply.done_reason, reply.message.tool_calls) == ("length", [])


@both_ways
def test_a_python_function_is_a_tool_and_its_result_goes_back(client, stream):
    def look_up(key: str | int, count: int, note: str | None):
        """Looks a thing up."""

    reply = chat(client, CALLS, stream, tools=[look_up])
    (call,) = reply.message.tool_calls
    assert (call.function.name, reply.done_reason) == ("look_up", "stop")
    assert (call.function.arguments["key"], type(call.function.arguments["count"])) == ("", int)
    result = {"role": "tool", "tool_name": "look_up", "content": PROSE}
    assert chat(client, [*user(CALLS), reply.message, result], stream, tools=[look_up]).message.content == "abcd"


def test_a_tool_as_the_go_client_writes_it(daemon):
    tool = {"type": "", "function": {"name": "f", "parameters": {"type": "", "required": None, "properties": None}}}
    body = {"model": "tiny", "messages": user(CALLS), "tools": [tool], "options": GREEDY, "stream": False}
    (call,) = httpx.post(f"{daemon.url}/api/chat", json=body).json()["message"]["tool_calls"]
    assert call["function"]["name"] == "f"


def test_options_keep_ollamas_defaults_and_meanings(client):
    def text(**options):
        return client.generate("tiny", "?", format={"pattern": "^[e-q]{20}$"}, options=options).response

    assert text() != text(seed=-1) != text(seed=-1)
    assert text(seed=0) == text(seed=0, temperature=0.8, top_k=40, top_p=0.9, num_gpu=1) != text(seed=0, top_k=2)
    assert chat(client, PROSE, options={"stop": ["cd"]}).message.content == "ab"
    for unsupported in ({"mirostat": 2}, {"typical_p": 0.5}):
        with pytest.raises(ollama.ResponseError, match=r"not supported.*400"):
            text(**unsupported)
    with pytest.raises(ollama.ResponseError, match="can't see images"):
        chat(client, [{"role": "user", "content": "?", "images": [b"png"]}])


def test_generate_continues_from_its_context_and_reports_its_times(client):
    first = client.generate("tiny", PROSE, options=GREEDY, logprobs=True, top_logprobs=2)
    assert ([entry.token for entry in first.logprobs], len(first.logprobs[0].top_logprobs)) == (["ab", "cd"], 2)
    assert first.total_duration >= first.eval_duration > 0
    second = client.generate("tiny", PROSE, context=first.context, options=GREEDY)
    same = [*user(PROSE), {"role": "assistant", "content": "abcd"}, *user(PROSE)]
    assert second.prompt_eval_count == chat(client, same).prompt_eval_count
    assert client.generate("tiny", PROSE, raw=True, options=GREEDY).prompt_eval_count == 1
    with pytest.raises(ollama.ResponseError, match="not one that this server gave"):
        client.generate("tiny", PROSE, context=[1, 2])


def test_what_clients_ask_before_they_chat(client, daemon):
    assert [httpx.request(method, daemon.url).status_code for method in ("HEAD", "GET")] == [200, 200]
    assert httpx.get(f"{daemon.url}/api/version").json()["version"].count(".") == 2
    assert [line.done_reason for line in client.generate("tiny", keep_alive=0, stream=True)] == ["unload"]
    assert client.ps().models == []
    assert (client.generate("tiny").done, client.chat("tiny:latest").done_reason) == (True, "load")
    assert client.ps().models[0].expires_at.year > 2100
    assert client.pull("tiny").status == "success"
    for listing in (client.list().models, client.ps().models):
        assert [model.model for model in listing[1:]] == ["tiny:latest", "other:7b"]
        assert all(len(model.digest) == 64 and model.size > 0 for model in listing)
    shown = client.show("tiny:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert httpx.post(f"{daemon.url}/api/show", json={"name": "other:7b"}).json()["details"]["family"] == "llama"


def test_another_model_is_not_found(client, folder):
    for ask in (client.show, client.pull, client.generate, client.chat):
        with pytest.raises(ollama.ResponseError, match=r"not found.*404"):
            ask(str(folder))
    assert chat(client, PROSE).message.content == "abcd"


@pytest.mark.skipif(not shutil.which("ollama"), reason="the ollama command is not on the PATH")
def test_the_ollama_command(daemon, tmp_path):
    def command(*arguments):
        env = os.environ | {"OLLAMA_HOST": daemon.url, "HOME": str(tmp_path)}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "check": True}
        return subprocess.run(["ollama", *arguments], env=env, **options).stdout

    assert all("tiny:latest" in command(name) for name in ("list", "ps"))
    assert "thinking" in command("show", "tiny")
    assert command("run", "tiny", "--hidethinking", THINKS).strip() == "abcd"
