"""A running daemon, through Anthropic's own client, which is strict here: its types must admit each reply."""

import re

import anthropic
import httpx
import pytest

from tests.server.test_openai_api import FLAG, SIZE, TRUE, TWICE, Flag, both_ways, user
from tests.server.test_openai_api import TOOLS as OPENAI_TOOLS
from tests.support.daemons import CALLS, END_THINK, ENDLESS, PROSE, THINKS

TOOLS = [{"name": "flag", "input_schema": FLAG}, {"name": "size", "input_schema": SIZE}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
AS_FLAG = {"type": "json_schema", "schema": FLAG}
ADAPTIVE = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
USE = {"type": "tool_use", "id": "1", "name": "flag", "input": {"ok": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "flag", "arguments": TRUE}}
FLAGGED = ("flag", {"ok": True})

EVENTS = re.compile(r"message_start (content_block_start (content_block_delta )+content_block_stop )*message_delta ")


@pytest.fixture(scope="module")
def client(daemon):
    with anthropic.Anthropic(base_url=daemon.url, api_key="-", max_retries=0, _strict_response_validation=True) as it:
        yield it


def text(words, **more):
    return {"type": "text", "text": words, **more}


def assistant(content):
    return [{"role": "assistant", "content": content}]


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "1", "content": content, **more}


def request(prompt, **fields):
    messages = user(prompt) if isinstance(prompt, str) else prompt
    return {"model": "tiny", "max_tokens": 200, "messages": messages, "extra_body": {"temperature": 0} | fields}


def create(client, prompt, stream=False, **fields):
    """The whole message. The client itself joins a stream's events, which must come one block at a time."""
    if not stream:
        return client.messages.create(**request(prompt, **fields))
    with client.messages.stream(**request(prompt, **fields)) as events:
        order = [event.type for event in events if event.type.startswith(("message_", "content_block_"))]
        assert (EVENTS.fullmatch(" ".join([*order[:-1], ""])) is not None, order[-1]) == (True, "message_stop")
        return events.get_final_message()


def answer(client, prompt, stream=False, **fields):
    message = create(client, prompt, stream, **fields)
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    return "".join(block.text for block in message.content if block.type == "text"), calls, message.stop_reason


def charged(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.fixture
def reads_as(client, daemon):
    """Checks that a request is as long as an OpenAI one. Each byte is a token, so that tells what is in its prompt."""

    def check(messages, same, *, offered=None, **fields):
        body = {"messages": same, "tools": offered, "max_tokens": 1, "think": False}
        theirs = httpx.post(f"{daemon.url}/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]
        assert charged(create(client, messages, max_tokens=1, **fields).usage) == theirs

    return check


@both_ways
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "abcd"),
        ({"output_config": {"format": AS_FLAG}}, TRUE),
        ({"output_format": AS_FLAG}, TRUE),
        ({"structured_outputs": {"regex": r"r\d"}}, "r7"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_each_form_of_constraint_is_enforced(client, fields, expected, stream):
    assert answer(client, PROSE, stream, **fields) == (expected, [], "end_turn")


@both_ways
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"output_config": {"format": {"type": "json_schema"}}}, '"output_config.format" has no schema'),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"pattern": "("}}}}, "schema at /pattern"),
        ({"output_config": {"format": AS_FLAG}, "output_format": AS_FLAG}, "more than one constraint"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "output_config.task_budget"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "one of the tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "required"}}, "tool_choice.type"),
        ({"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "a hosted tool"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "no tools"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        ({"tools": [{"name": "flag"}]}, '"tools.0.input_schema" is required'),
        ({"tools": TOOLS * 2}, "tools.2.name"),
        ({"max_tokens": 0}, '"max_tokens" is 0'),
        ({"stop_sequences": [1]}, '"stop_sequences.0" is not valid'),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.0"),
        ({"container": "container_1"}, "container"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "whole conversation"),
        ({"messages": [*user("a"), *assistant([USE])]}, "last message"),
        ({"n": 2}, '"n" is not valid'),
        ({"system": [IMAGE]}, "\"system.0.type\" is 'image'"),
        ({"messages": []}, "messages"),
        ({"messages": user(None)}, "messages.0.content"),
        ({"messages": user([{"type": "text", "text": 1}])}, '"messages.0.content.0.text" must be a string'),
        ({"messages": user([USE])}, "messages.0.content.0.type"),
        ({"messages": user([text("a"), IMAGE])}, "can't see images"),
        (
            {"messages": user([result([IMAGE | {"source": {"type": "file"}}])])},
            '"messages.0.content.0.content.0.source"',
        ),
        ({"messages": user([result(7)])}, "a string or a list of blocks"),
        ({"messages": user([result("a", status="running")])}, "status"),
        ({"messages": user([{"type": "document", "source": {"type": "url", "url": "x"}}])}, "only text"),
        ({"messages": user([{"type": "document", "citations": {"enabled": True}}])}, "citations"),
        ({"messages": user("x" * 2040)}, "prompt is too long"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_honoured_is_a_400_before_any_stream(client, fields, words, stream):
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(client, PROSE, stream, **fields)
    assert words in raised.value.body["error"]["message"]
    assert (raised.value.body["type"], raised.value.type) == ("error", "invalid_request_error")


def test_what_claude_code_sends_beside_its_conversation_passes(client):
    cache = {"cache_control": {"type": "ephemeral"}}
    message = client.beta.messages.create(
        model="tiny",
        max_tokens=1000,
        betas=["claude-code-20250219"],
        system=[text("x-anthropic-billing-header: cc_version=2.1;"), text("Be brief.", **cache)],
        messages=[*user([text("Hi")]), {"role": "system", "content": [text(PROSE, **cache)]}],
        tools=[TOOLS[0] | cache],
        metadata={"user_id": "u"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        extra_body={"temperature": 0},
    )
    assert [block.text for block in message.content] == ["abcd"]


@both_ways
def test_a_model_thinks_when_it_is_asked_to(client, stream):
    def thought(**fields):
        message = create(client, THINKS, stream, output_format=AS_FLAG, **fields)
        *thinking, said = message.content
        assert said.text == TRUE
        return [block.thinking for block in thinking], message.usage.output_tokens_details.thinking_tokens

    high = {"output_config": {"effort": "high"}}
    assert thought(thinking=ADAPTIVE) == thought(thinking=ADAPTIVE, **high) == thought(**high) == (["xEND!"], 4)
    assert thought() == thought(thinking={"type": "disabled"}, **high) == ([], 0)
    assert thought(thinking={"type": "between_tools"}) == ([], 0)
    assert thought(thinking={"type": "enabled", "budget_tokens": 1})[0] == ["xEN"]


def test_a_messages_own_effort_replaces_the_requests(client):
    """The model never stops thinking of itself, and a low effort stops it within the limit."""
    fields = {"max_tokens": 600, "logit_bias": {END_THINK: -90, ord("t"): 9}, "stop_sequences": ["t"]}
    messages = [{"role": "system", "output_config": {"effort": "low"}}, *user(THINKS)]
    usage = create(client, messages, output_config={"effort": "high"}, **fields).usage
    assert 512 <= usage.output_tokens_details.thinking_tokens < 520


@both_ways
@pytest.mark.parametrize(("display", "shown"), [("summarized", "xEND!"), ("omitted", "")])
def test_thinking_that_is_handed_back_reaches_the_model_even_if_it_was_not_shown(
    client, reads_as, stream, display, shown
):
    first = create(client, THINKS, stream, thinking=ADAPTIVE | {"display": display})
    assert (first.content[0].thinking, first.content[1].text) == (shown, "abcd")
    same = {"role": "assistant", "content": "abcd", "reasoning": "xEND!"}
    reads_as([*user(THINKS), first.to_param(), *user(PROSE)], [*user(THINKS), same, *user(PROSE)])


def test_another_servers_hidden_thinking_is_left_out(reads_as):
    hidden = [{"type": "thinking", "thinking": "", "signature": each} for each in ("RXJyb3I=", "é", "A")]
    hidden.append({"type": "redacted_thinking", "data": "AAAA"})
    reads_as([*user("a"), *assistant([*hidden, text("b")]), *user("c")], [*user("a"), *assistant("b"), *user("c")])


@both_ways
def test_tools_and_a_schema_both_stay_possible(client, stream):
    fields = {"tools": TOOLS, "output_config": {"format": AS_FLAG}, "tool_choice": {"type": "auto"}}
    assert answer(client, CALLS, stream, **fields) == ("", [FLAGGED], "tool_use")
    assert answer(client, PROSE, stream, **fields) == (TRUE, [], "end_turn")


@both_ways
def test_tool_choice_is_obeyed(client, stream):
    def calls(prompt, choice, **fields):
        return answer(client, prompt, stream, tools=TOOLS, tool_choice=choice, **fields)[1]

    assert calls(CALLS, {"type": "none"}, max_tokens=9) == []
    assert calls(PROSE, {"type": "any"}) == [FLAGGED]
    assert calls(CALLS, {"type": "tool", "name": "size"}) == [("size", {"size": "M"})]
    assert calls(CALLS, {"type": "auto"}, **TWICE) == [FLAGGED] * 2
    assert calls(CALLS, {"type": "auto", "disable_parallel_tool_use": True}, **TWICE) == [FLAGGED]


@both_ways
def test_a_message_calls_tools_and_takes_its_own_blocks_back(client, stream):
    first = create(client, CALLS, stream, tools=TOOLS, **TWICE)
    assert len({block.id for block in first.content}) == 2
    # The model follows the last character of its prompt, which is the second call's if the results are put in order.
    results = [result(said, tool_use_id=use.id) for use, said in zip(first.content, (ENDLESS, PROSE), strict=True)]
    messages = [*user(CALLS), first.to_param(), *user(results[::-1])]
    assert answer(client, messages, stream, tools=TOOLS) == ("abcd", [], "end_turn")


def test_the_clients_tool_runner_runs_to_the_end(client):
    seen = []

    @anthropic.beta_tool
    def flag(ok: bool) -> str:
        """Raises a flag."""
        seen.append(ok)
        return PROSE

    runner = client.beta.messages.tool_runner(tools=[flag], max_iterations=3, **request(CALLS))
    assert (runner.until_done().content[0].text, seen) == ("abcd", [True])


def test_hosted_tools_are_left_out(reads_as):
    by_code = TOOLS[1] | {"name": "other", "allowed_callers": ["code_execution_20250825"]}
    reads_as(PROSE, user(PROSE), offered=OPENAI_TOOLS, tools=[SEARCH, *TOOLS, by_code])
    reads_as(PROSE, user(PROSE), tools=[SEARCH], tool_choice={"type": "auto"})


def test_a_deferred_tool_is_offered_once_the_conversation_loads_it(reads_as):
    def change(kind, **tool):
        return [{"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}, *user(PROSE)]

    tools, plain = [TOOLS[0], TOOLS[1] | {"defer_loading": True}], user(PROSE)
    reads_as(plain, plain, offered=OPENAI_TOOLS[:1], tools=tools)
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    reads_as(plain, plain, offered=OPENAI_TOOLS, tools=[*tools, search])
    reads_as(change("addition", type="tool_reference", name="size"), plain, offered=OPENAI_TOOLS, tools=tools)
    reads_as(change("addition", type="tool_definition", definition=TOOLS[0]), plain, offered=OPENAI_TOOLS[:1])
    reads_as(change("removal", type="tool_reference", name="size"), plain, offered=OPENAI_TOOLS[:1], tools=TOOLS)
    found = [*plain, *assistant([USE]), *user([result([{"type": "tool_reference", "tool_name": "size"}])])]
    told = {"role": "tool", "content": "The tool size is now available."}
    reads_as(found, [*plain, {"role": "assistant", "tool_calls": [CALL]}, told], offered=OPENAI_TOOLS, tools=tools)


def test_a_tools_examples_join_its_description(reads_as):
    described = {"name": "flag", "description": f"Flags.\nExample input: {TRUE}", "parameters": FLAG}
    tool = TOOLS[0] | {"description": "Flags.", "input_examples": [{"ok": True}]}
    reads_as(PROSE, user(PROSE), offered=[{"type": "function", "function": described}], tools=[tool])


def test_every_block_of_text_reaches_the_prompt(reads_as):
    plain = {"type": "text", "media_type": "text/plain", "data": "body"}
    blocks = [
        {"type": "document", "source": plain, "title": "title", "context": "about", "citations": {"enabled": False}},
        {"type": "document", "source": {"type": "content", "content": [text("one"), text("two")]}},
        {"type": "search_result", "title": "hit", "source": "place", "content": [text("found")]},
    ]
    said = "title\nabout\nbody\none\ntwo\nhit\nplace\nfound"
    system = [text("x-anthropic-billing-header: cc_version=2.1;"), text("aa"), text("bbb")]
    messages = [*user(blocks), *assistant([text("so"), USE]), *user([result(blocks, is_error=True), text("next")])]
    same = [{"role": "system", "content": "aa\nbbb"}, *user(said), assistant("so")[0] | {"tool_calls": [CALL]}]
    reads_as(messages, [*same, {"role": "tool", "content": f"Error: {said}"}, *user("next")], system=system)


def test_a_system_message_can_last_only_until_the_user_speaks_again(reads_as):
    note = {"role": "system", "content": "note"}
    passing, rest = note | {"clear_at": "next_user_message"}, [*assistant("b"), *user("c")]
    reads_as([*user("a"), passing], [*user("a"), note])
    reads_as([*user("a"), note, *rest], [*user("a"), note, *rest])
    reads_as([*user("a"), passing, *rest], [*user("a"), *rest])


@both_ways
def test_usage_counts_cached_tokens_apart(client, stream):
    first, second = (create(client, PROSE, stream, cache_salt=str(stream)).usage for _ in range(2))
    assert [(usage.input_tokens, usage.cache_read_input_tokens) for usage in (first, second)] == [(12, 0), (1, 11)]
    assert first.output_tokens == 3


def test_a_streams_first_event_has_the_prompts_length(client):
    start, *_ = client.messages.create(**request(PROSE), stream=True)
    assert charged(start.message.usage) == charged(create(client, PROSE).usage)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"system": "Be brief.", "thinking": ADAPTIVE},
        {"tools": [*TOOLS, SEARCH], "output_config": {"format": AS_FLAG}},
        {"tools": TOOLS, "tool_choice": {"type": "none"}},
    ],
    ids=lambda value: str(value)[:50],
)
def test_count_tokens_gives_what_the_request_is_charged(client, fields):
    count = client.messages.count_tokens(model="tiny", messages=user(PROSE), **fields).input_tokens
    assert count == charged(create(client, PROSE, **fields).usage)


def test_a_prompt_that_does_not_fit_is_still_counted(client):
    assert client.beta.messages.count_tokens(model="tiny", messages=user("x" * 5000)).input_tokens == 5011


@both_ways
def test_a_last_message_of_the_assistants_is_continued(client, stream):
    begun = [*user(PROSE), *assistant([text('{"ok": f')])]
    assert answer(client, begun, stream, output_format=AS_FLAG) == ("alse}", [], "end_turn")
    counted = client.messages.count_tokens(model="tiny", messages=begun, output_config={"format": AS_FLAG})
    assert counted.input_tokens == charged(create(client, begun, stream, output_format=AS_FLAG).usage)


@both_ways
def test_a_stop_sequence_is_named(client, stream):
    message = create(client, PROSE, stream, stop_sequences=["z", "cd", "bc"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("a", "stop_sequence", "bc")
    assert create(client, PROSE, stream, stop_sequences=["z"]).stop_sequence is None


@both_ways
def test_an_answer_or_a_call_that_is_cut_off_says_which_limit_it_met(client, stream):
    assert answer(client, PROSE, stream, output_format=AS_FLAG, max_tokens=4) == ('{"ok', [], "max_tokens")
    assert answer(client, CALLS, stream, tools=TOOLS, max_tokens=36) == ("", [], "max_tokens")
    assert answer(client, "x" * 2030 + ENDLESS, stream) == ("z" * 6, [], "model_context_window_exceeded")
    assert answer(client, "x" * 2030 + ENDLESS, stream, max_tokens=6) == ("z" * 6, [], "max_tokens")


@both_ways
@pytest.mark.parametrize("as_call", [False, True])
def test_an_answer_that_fails_its_check_is_never_a_success(client, stream, as_call):
    twins = {"type": "array", "items": {"enum": [7, 8]}, "minItems": 3, "uniqueItems": True}
    schema = {"type": "object", "properties": {"a": twins}, "required": ["a"]}
    calling = {"tools": [{"name": "a", "input_schema": schema}], "tool_choice": {"type": "any"}}
    body = request(PROSE, **calling if as_call else {"output_format": {"type": "json_schema", "schema": schema}})
    events = []
    with pytest.raises(anthropic.APIStatusError, match=r"uniqueItems|non-unique") as raised:
        events.extend(client.messages.create(**body, stream=stream))
    assert (raised.value.status_code, bool(events)) == (200 if stream else 422, stream)
    assert "content_block_stop" not in [event.type for event in events]


def test_the_client_parses_its_own_types(client):
    assert client.messages.parse(**request(PROSE), output_format=Flag).parsed_output == Flag(ok=True)
    with client.messages.stream(**request(THINKS), output_format=Flag, thinking=ADAPTIVE) as stream:
        assert stream.get_final_message().parsed_output == Flag(ok=True)


def test_only_the_served_model_can_be_named(client):
    assert create(client, PROSE, model="TINY:latest").model == "TINY:latest"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(client, PROSE, model="claude")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.count_tokens(model="claude", messages=user(PROSE))


def test_the_client_lists_the_models(client, talker):
    assert [model.id for model in client.models.list()] == [str(talker), "tiny", "other:7b"]
    assert client.models.retrieve("other:7b").id == "other:7b"


def test_the_client_gets_the_id_that_a_request_is_logged_under(client, daemon):
    daemon.wait_for("request ended", request_id=create(client, PROSE)._request_id)
    with pytest.raises(anthropic.APIStatusError) as raised:
        create(client, "x" * 2**20)
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (413, "request_too_large")
    assert raised.value.request_id == raised.value.body["request_id"] == raised.value.response.headers["x-request-id"]
