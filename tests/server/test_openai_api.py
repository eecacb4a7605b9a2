"""A running daemon, through OpenAI's own client. It is strict here: a reply that its types don't admit is an error."""

import json
import math

import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import BaseModel

from tests.support.daemons import CALLS, END_THINK, ENDLESS, PROSE, THINKS
from tests.support.tiny import EOS, token

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SIZE = {"type": "object", "properties": {"size": {"enum": ["S", "M"]}}, "required": ["size"]}
FUNCTIONS = [{"name": "flag", "parameters": FLAG}, {"name": "size", "parameters": SIZE}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
AS_FLAG = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}
TWICE = {"logit_bias": {EOS: -10}, "frequency_penalty": 1}
TRUE = '{"ok": true}'

both_ways = pytest.mark.parametrize("stream", [False, True])


class Flag(BaseModel):
    ok: bool


@pytest.fixture(scope="module")
def client(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True) as it:
        yield it


def user(text):
    return [{"role": "user", "content": text}]


def chat(client, prompt, stream=False, **fields):
    """The whole completion. The client itself joins a stream's chunks."""
    messages = user(prompt) if isinstance(prompt, str) else prompt
    request = {"model": "tiny", "messages": messages, "temperature": 0, "extra_body": fields}
    if not stream:
        return client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def answer(client, prompt, stream=False, **fields):
    (choice,) = chat(client, prompt, stream, **fields).choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    return choice.message.content or "", calls, choice.finish_reason


@both_ways
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "abcd"),
        ({"response_format": {"type": "text"}}, "abcd"),
        ({"response_format": {"type": "json_object"}}, '{"": ""}'),
        ({"response_format": AS_FLAG}, TRUE),
        ({"response_format": {"type": "json_schema", "schema": FLAG}}, TRUE),
        ({"response_format": {"type": "json_schema", "json_schema": FLAG}}, TRUE),
        ({"response_format": {"type": "json_object", "schema": FLAG}}, TRUE),
        ({"response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": "t"}}}, "t"),
        ({"json_schema": FLAG}, TRUE),
        ({"grammar": 'root ::= "g" [0-9]'}, "g7"),
        ({"guided_choice": ["c"]}, "c"),
        ({"structured_outputs": {"json": FLAG, "disable_any_whitespace": True}}, TRUE),
        ({"structured_outputs": {"json": json.dumps(FLAG)}}, TRUE),
        ({"structured_outputs": {"regex": r"r\d"}}, "r7"),
        ({"structured_outputs": {"choice": ["c"], "json": None}}, "c"),
        ({"structured_outputs": {"grammar": 'root ::= "g"'}}, "g"),
        ({"structured_outputs": {"grammar": 'start: "l"'}}, "l"),
        ({"structured_outputs": {"structural_tag": '{"format": {"type": "const_string", "value": "t"}}'}}, "t"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_each_form_of_constraint_is_enforced(client, fields, text, stream):
    bias = {token(","): -9, token('"}'): -9}
    found, _, finish = answer(client, PROSE, stream, logit_bias=bias, **fields)
    assert (found, finish) == (text, "stop")


def test_the_older_form_of_structural_tag_is_enforced(client):
    tag = {"structures": [{"begin": "abc", "schema": FLAG, "end": "!"}], "triggers": ["ab"]}
    found = answer(client, PROSE, response_format={"type": "structural_tag", **tag}, logit_bias={EOS: 9})[0]
    assert (found[:3], json.loads(found[3:-1]), found[-1]) == ("abc", {"ok": True}, "!")


@both_ways
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "json_schema"}}, "has no schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "has no schema"),
        ({"response_format": FLAG | {"type": "json_object"}}, "response_format.properties"),
        ({"response_format": FLAG}, "response_format.type"),
        ({"response_format": {"type": "text", "schema": FLAG}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "schema": {"pattern": "("}}}, "schema at /pattern"),
        ({"response_format": AS_FLAG, "grammar": 'root ::= "a"'}, "more than one constraint"),
        ({"structured_outputs": {"schema": FLAG}}, "structured_outputs.schema"),
        ({"grammar": "root ::= other"}, "other"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "one of the tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "grammar": 'root ::= "a"'}, "beside a gbnf"),
        ({"max_tokens": 0}, '"max_tokens" is 0'),
        ({"n": 0}, '"n" is not valid'),
        ({"stop": [1]}, '"stop.0" is not valid'),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"99999": 1}}, "token 99999"),
        ({"min_tokens": 5}, '"min_tokens": 5 is not supported'),
        ({"best_of": 3}, "best_of"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"chat_template_kwargs": ["style"]}, '"chat_template_kwargs" is not valid'),
        ({"continue_final_message": True}, "needs the last message to be the assistant's"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "starts a new turn"),
        ({"add_generation_prompt": False}, "can be false only beside"),
        ({"messages": [{"role": "user", "content": "a", "prefix": True}]}, "messages.0.prefix"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}, *user("a")]}, "messages.0.prefix"),
        ({"draft_model": "/models/other"}, "draft_model"),
        ({"adapters": "org/adapter"}, "adapters"),
        ({"messages": []}, "messages"),
        ({"messages": user("x") * 10_001}, "at most 10000"),
        ({"messages": user(None)}, "messages.0.content"),
        ({"logit_bias": dict.fromkeys(range(10_001), 0)}, "10,000 tokens at most"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages.0.role"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "must be inline"),
        ({"messages": user([{"type": "input_audio", "input_audio": {}}])}, "only text and images"),
        ({"messages": user("x" * 2040)}, "context of 2,048"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_honoured_is_a_400_before_any_stream(client, fields, words, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, PROSE, stream, **fields)
    assert words in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"


def test_harmless_fields_and_the_neutral_values_that_routers_add_pass(client):
    fields = {"user": "u", "store": True, "metadata": {"a": "b"}, "invented": 1, "ignore_eos": False, "best_of": 1}
    fields |= {"skip_special_tokens": True, "min_tokens": 0, "stop": None, "tools": [], "top_k": -1, "lora_path": None}
    assert answer(client, PROSE, **fields) == ("abcd", [], "stop")


@both_ways
def test_thinking_goes_out_as_reasoning(client, stream):
    def thought(**fields):
        completion = chat(client, THINKS, stream, response_format=AS_FLAG, **fields)
        message = completion.choices[0].message
        assert message.content == TRUE
        return getattr(message, "reasoning", None), completion.usage.completion_tokens_details.reasoning_tokens

    assert thought() == thought(reasoning_effort="high") == ("xEND!", 4)
    assert thought(reasoning_effort="none") == thought(chat_template_kwargs={"enable_thinking": False}) == (None, 0)
    assert thought(think=False) == thought(thinking={"type": "disabled"}) == (None, 0)
    assert thought(thinking_token_budget=1) == thought(reasoning={"max_tokens": 1}) == ("xEN", 3)


@both_ways
def test_tools_and_a_schema_both_stay_possible(client, stream):
    fields = {"tools": TOOLS, "response_format": AS_FLAG, "tool_choice": "auto"}
    assert answer(client, CALLS, stream, **fields) == ("", [("flag", {"ok": True})], "tool_calls")
    assert answer(client, PROSE, stream, **fields) == (TRUE, [], "stop")


@both_ways
def test_tool_choice_is_obeyed(client, stream):
    size = {"type": "function", "function": {"name": "size"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [size]}}
    assert answer(client, CALLS, stream, tools=TOOLS, tool_choice="none", max_tokens=9)[1] == []
    assert answer(client, PROSE, stream, tools=TOOLS, tool_choice="required")[1] == [("flag", {"ok": True})]
    for choice in (size, allowed):
        assert answer(client, CALLS, stream, tools=TOOLS, tool_choice=choice)[1] == [("size", {"size": "M"})]
    assert len(answer(client, CALLS, stream, tools=TOOLS, parallel_tool_calls=False, **TWICE)[1]) == 1


def test_streamed_calls_have_an_index_and_one_id_each(client):
    stream = client.chat.completions.create(
        model="tiny", messages=user(CALLS), tools=TOOLS, temperature=0, stream=True, **TWICE
    )
    choices = [chunk.choices[0] for chunk in stream]
    pieces = [piece for choice in choices for piece in choice.delta.tool_calls or ()]
    assert [piece.index for piece in pieces if piece.id] == [0, 1]
    assert len({piece.id for piece in pieces if piece.id}) == 2
    assert ["".join(p.function.arguments for p in pieces if p.index == index) for index in (0, 1)] == [TRUE, TRUE]
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]


@both_ways
def test_the_older_functions_work_too(client, stream):
    (choice,) = chat(client, PROSE, stream, functions=FUNCTIONS, function_call={"name": "flag"}).choices
    assert (choice.message.function_call.name, choice.message.function_call.arguments) == ("flag", TRUE)
    assert choice.finish_reason == "function_call"


def test_a_stream_has_one_usage_chunk_just_before_its_end(client, daemon):
    whole = [chat(client, PROSE).usage for _ in range(2)]
    body = {"messages": user(PROSE), "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    reply = httpx.post(f"{daemon.url}/v1/chat/completions", json=body, headers=client.auth_headers)
    *events, last, done = reply.text.split("\n\n")[:-1]
    *events, last = (json.loads(event.removeprefix("data: ")) for event in (*events, last))
    assert (done, last["choices"], {event["usage"] for event in events}) == ("data: [DONE]", [], {None})
    assert [usage.prompt_tokens for usage in whole] == [last["usage"]["prompt_tokens"]] * 2 == [10, 10]
    assert (last["usage"]["completion_tokens"], last["usage"]["total_tokens"]) == (3, 13)
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == whole[1].prompt_tokens_details.cached_tokens == 9


def test_a_prompt_that_another_request_has_computed_is_reported_as_cached(client):
    with client.chat.completions.create(model="tiny", messages=user(ENDLESS), temperature=0, stream=True) as first:
        next(chunk for chunk in first if chunk.choices[0].delta.content)
        for stream in (False, True):
            usage = chat(client, ENDLESS, stream, max_tokens=1).usage
            assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (10, 9)


def test_every_text_part_and_earlier_thinking_reach_the_prompt(client):
    """The tokenizer has a token for each byte, so a prompt's length tells what is in it."""

    def tokens(*parts, reasoning=None):
        content = [{"type": "text", "text": part} for part in parts]
        call = {"id": "1", "type": "function", "function": {"name": "flag", "arguments": TRUE}}
        messages = [{"role": role, "content": content} for role in ("system", "developer", "user", "assistant")]
        messages.append({"role": "assistant", "content": None, "tool_calls": [call], "reasoning": reasoning})
        messages.append({"role": "tool", "tool_call_id": "1", "content": content})
        completion = chat(client, messages)
        assert completion.choices[0].message.content == "abcd"
        return completion.usage.prompt_tokens

    assert tokens("xx", "yyy", PROSE) == tokens(PROSE) + 5 * len("xx\nyyy\n")
    assert tokens(PROSE, reasoning="hmm") == tokens(PROSE) + 5


def test_only_the_served_model_can_be_named(client, talker, folder):
    for name in (str(folder), "org/other", "../tiny"):
        with pytest.raises(openai.NotFoundError, match="not found"):
            chat(client, PROSE, model=name)
    assert [model.id for model in client.models.list()] == [str(talker), "tiny", "other:7b"]
    assert client.models.retrieve("other:7b").id == "other:7b"
    for name in (str(talker), talker.name, "TINY:latest"):
        assert chat(client, PROSE, model=name).model == name


@both_ways
def test_an_answer_or_a_call_that_is_cut_off_ends_with_length(client, stream):
    assert answer(client, PROSE, stream, response_format=AS_FLAG, max_completion_tokens=4) == ('{"ok', [], "length")
    (choice,) = chat(client, CALLS, stream, tools=TOOLS, max_tokens=36).choices
    assert choice.finish_reason == "length"
    assert bool(choice.message.tool_calls) == stream


def test_with_no_limit_an_answer_ends_when_the_context_is_full(client):
    completion = chat(client, "x" * 2000 + ENDLESS, max_tokens=None)
    assert (completion.choices[0].finish_reason, completion.usage.total_tokens) == ("length", 2048)


@both_ways
def test_n_answers_differ_and_a_seed_repeats_them(client, stream):
    def texts(seed, n=20):
        completion = chat(client, "?", stream, n=n, seed=seed, temperature=None, grammar="root ::= [e-q]{9}")
        assert (completion.usage.prompt_tokens, [c.index for c in completion.choices]) == (10, list(range(n)))
        return [choice.message.content for choice in completion.choices]

    first = texts(1)
    assert len(set(first)) == 20
    assert texts(1, 4) == first[:4]
    assert texts(20, 1) == first[19:]
    assert texts(-1, 2) != texts(-1, 2)


@both_ways
def test_stop_and_logprobs(client, stream):
    assert answer(client, PROSE, stream, stop="c") == ("ab", [], "stop")
    fields = {"guided_choice": ["S", "M"], "reasoning_effort": "none"}
    (choice,) = chat(client, PROSE, stream, logprobs=True, top_logprobs=3, **fields).choices
    (entry,) = choice.logprobs.content
    assert (entry.token, entry.bytes, entry.logprob) == ("M", [77], pytest.approx(math.log(0.5), abs=1e-3))
    assert [other.token for other in entry.top_logprobs] == ["M", "S"]


@both_ways
def test_an_answer_that_fails_its_check_is_never_a_success(client, stream):
    twins = {"type": "array", "items": {"enum": [7, 8]}, "minItems": 3, "uniqueItems": True}
    with pytest.raises(openai.APIError, match=r"uniqueItems|non-unique") as raised:
        chat(client, PROSE, stream, json_schema=twins)
    assert (raised.value.code, getattr(raised.value, "status_code", 200)) == (
        "answer_failed_check",
        200 if stream else 422,
    )


def test_the_client_parses_its_own_types(client):
    completion = client.chat.completions.parse(model="tiny", messages=user(PROSE), response_format=Flag, temperature=0)
    assert completion.choices[0].message.parsed == Flag(ok=True)
    assert client.responses.parse(model="tiny", input=PROSE, text_format=Flag, temperature=0).output_parsed.ok is True


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_continue_each_prompt_as_it_is(client):
    request = {"model": "tiny", "prompt": [PROSE, "é" + ENDLESS], "temperature": 0, "logprobs": 1, "n": 2}
    whole = client.completions.create(**request)
    texts = ["abcd"] * 2 + ["z" * 16] * 2
    assert [choice.text for choice in whole.choices] == texts
    assert (whole.usage.prompt_tokens, whole.choices[2].finish_reason) == (4, "length")
    assert (whole.choices[0].logprobs.tokens, whole.choices[0].logprobs.text_offset) == (["ab", "cd"], [1, 3])
    lax = client.with_options(_extra_kwargs={"_strict_response_validation": False})  # Its type has no null reason.
    chunks = [chunk.choices[0] for chunk in lax.completions.create(**request, stream=True)]
    assert ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in range(4)] == texts
    assert client.completions.create(model="tiny", prompt=PROSE, echo=True, temperature=0).choices[0].text == "1abcd"
    with pytest.raises(openai.BadRequestError, match="2,048 tokens"):
        client.completions.create(model="tiny", prompt=[PROSE, "x" * 2048], stream=True)


def respond(client, stream, given, **fields):
    """The response, having checked that a stream's events are in order and join into it."""
    request = {"model": "tiny", "input": given, "temperature": 0, "extra_body": fields}
    if not stream:
        return client.responses.create(**request)
    events = list(client.responses.create(**request, stream=True))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type, own[-1].item) == (
            *(f"response.output_item.{w}" for w in ("added", "done")),
            item,
        )
        joined = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert joined == (item.arguments if item.type == "function_call" else item.content[0].text)
    return response


@both_ways
def test_a_response_thinks_and_answers_in_shape(client, stream):
    text = {"format": {"type": "json_schema", "name": "flag", "schema": FLAG}}
    response = respond(client, stream, THINKS, text=text, instructions="Be brief.", top_logprobs=1)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text, response.status) == ("xEND!", TRUE, "completed")
    assert "".join(entry.token for entry in response.output[1].content[0].logprobs) == TRUE
    assert response.usage.output_tokens_details.reasoning_tokens == 4
    cut = respond(client, stream, THINKS, max_output_tokens=5, logit_bias={END_THINK: -90})
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "")


@both_ways
def test_a_response_calls_tools_and_takes_its_own_items_back(client, stream):
    first = respond(client, stream, user(CALLS), tools=FLAT_TOOLS, **TWICE)
    assert [(item.name, item.arguments) for item in first.output] == [("flag", TRUE)] * 2
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": PROSE} for item in first.output]
    second = respond(client, stream, [*user(CALLS), *first.output, *results], tools=FLAT_TOOLS)
    assert second.output_text == "abcd"
    calls = [{"id": item.call_id, "function": {"name": "flag", "arguments": TRUE}} for item in first.output]
    same = [*user(CALLS), {"role": "assistant", "tool_calls": calls}, *[{"role": "tool", "content": PROSE}] * 2]
    assert second.usage.input_tokens == chat(client, same, tools=TOOLS).usage.prompt_tokens
    named = respond(client, stream, PROSE, tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "size"})
    assert [item.name for item in named.output] == ["size"]


def test_the_clients_own_helper_follows_a_stream_of_responses(client):
    with client.responses.stream(model="tiny", input=THINKS, text_format=Flag, temperature=0) as stream:
        assert stream.get_final_response().output_parsed == Flag(ok=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"background": True},
        {"input": user([{"type": "input_image", "image_url": "x"}])},
    ],
    ids=str,
)
def test_a_response_in_the_background_or_with_more_than_text_is_refused(client, fields):
    with pytest.raises(openai.BadRequestError):
        respond(client, False, PROSE, **fields)
