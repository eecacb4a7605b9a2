"""The Responses API as agents use it, through OpenAI's own strict client. Two requests are taken to mean the same if
they have the same number of input tokens, since the tiny model's tokens are nearly all bytes."""

import json
import random
from types import SimpleNamespace

import openai
import pytest

import maskloop
from maskloop.server.faults import HttpError
from maskloop.server.guard import Caller
from maskloop.server.openai.responses import stored
from maskloop.server.openai.responses.output import CustomCall
from maskloop.server.openai.responses.tools import OfferedTool
from maskloop.server.store import ResponseStore
from tests.grammar.compile.test_lark import oracle
from tests.grammar.tools.test_custom_tools import custom
from tests.server.test_openai_api import FLAG, SIZE, TRUE, TWICE, both_ways, client, user  # noqa: F401
from tests.support.daemons import CALLS, ENDLESS, PROSE, THINKS

LINES = 'start: "edit \\"é\\\\\\"\\n" LINE~2\nLINE: /\\+[ab]\\n/'
EDIT = custom(LINES)
SEARCH = {"type": "web_search", "external_web_access": False}


def function(name, parameters=FLAG, **more):
    return {"type": "function", "name": name, "parameters": parameters, "strict": False, **more}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


SPACES = [namespace("crm", function("find")), namespace("shop", function("find", SIZE), EDIT), function("flag")]


def result(call, output=PROSE):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


@pytest.fixture
def respond(client):  # noqa: F811
    def respond(given, stream=False, headers=None, **fields):
        """The response, having checked that a stream's events join into it."""
        request = {"model": "tiny", "input": given, "temperature": 0, "extra_body": fields, "extra_headers": headers}
        if not stream:
            return client.responses.create(**request)
        respond.events = events = list(client.responses.create(**request, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        if response.status == "completed":
            assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        return response

    return respond


@pytest.fixture
def size(respond):
    return lambda given, **fields: respond(given, max_output_tokens=1, store=False, **fields).usage.input_tokens


@both_ways
def test_a_chain_of_responses_is_the_whole_conversation_without_its_instructions(respond, size, stream):
    first = respond(THINKS, stream, instructions="Be brief.")
    second = respond(CALLS, stream, previous_response_id=first.id, tools=[function("flag")])
    third = respond([result(second.output[0])], stream, previous_response_id=second.id)
    assert (third.previous_response_id, third.store, third.output_text) == (second.id, True, "abcd")
    whole = [*user(THINKS), *first.output, *user(CALLS), *second.output, result(second.output[0])]
    assert third.usage.input_tokens == size(whole)
    assert size(openai.omit, previous_response_id=first.id) == size([*user(THINKS), *first.output])


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}], ids=["with a type", "with none"])
def test_a_reference_stands_for_its_item(respond, size, kind):
    items = [*respond(THINKS).output, *respond(CALLS, tools=[EDIT]).output]
    assert [item.type for item in items] == ["reasoning", "message", "custom_tool_call"]
    references, last = [{"id": item.id, **kind} for item in items], result(items[-1])
    assert size([*user(THINKS), *references, last]) == size([*user(THINKS), *items, last])


def test_a_response_can_be_followed_as_soon_as_its_client_sees_it_completed(client, respond):  # noqa: F811
    with client.responses.create(model="tiny", input=PROSE, temperature=0, stream=True) as events:
        done = next(event for event in events if event.type == "response.completed")
        assert respond(PROSE, previous_response_id=done.response.id).status == "completed"


@pytest.mark.parametrize(
    ("fields", "headers"),
    [({"store": False}, None), ({}, {"authorization": "Bearer other"}), ({}, {"origin": "http://localhost:3000"})],
    ids=["not stored", "another key", "another origin"],
)
def test_an_id_that_is_not_stored_for_the_caller_is_not_found(respond, fields, headers):
    first = respond(PROSE, **fields)
    assert first.store == fields.get("store", True)
    with pytest.raises(openai.NotFoundError) as chained:
        respond(PROSE, headers=headers, previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError) as referred:
        respond([{"id": first.output[0].id}], True, headers)
    assert (chained.value.param, referred.value.param) == ("previous_response_id", "input.0.id")


def test_references_cannot_make_a_request_larger_than_a_body_may_be(respond):
    (long,) = respond(ENDLESS, max_output_tokens=100).output
    with pytest.raises(openai.APIStatusError, match="--max-body") as refused:
        respond([{"id": long.id}] * 9000)
    assert refused.value.status_code == 413


def test_a_caller_reads_and_deletes_only_its_own_responses():
    store = ResponseStore()
    mine, other = (SimpleNamespace(responses=store, caller=Caller(key, "", "", True)) for key in "ab")
    store.put(mine.caller, "id", b'{"id": "id"}', [], {})
    for ask in (stored.get_response, stored.delete_response):
        with pytest.raises(HttpError, match="not found"):
            ask(other, "id")
    assert json.loads(stored.get_response(mine, "id").body) == {"id": "id"}
    assert stored.delete_response(mine, "id")["deleted"]
    with pytest.raises(HttpError, match="not found"):
        stored.get_response(mine, "id")


@both_ways
def test_a_custom_tools_input_fits_its_grammar(respond, stream):
    (call,) = respond(CALLS, stream, tools=[EDIT]).output
    assert (call.type, call.name, oracle(LINES)(call.input)) == ("custom_tool_call", "edit", True)
    if stream:
        *deltas, done = (event for event in respond.events if event.type.startswith("response.custom_tool_call_input"))
        assert "".join(event.delta for event in deltas) == done.input == call.input


def test_an_input_is_decoded_wherever_its_pieces_are_cut():
    rng, text = random.Random(0), 'a"\\\n\\u0041 é😀\x01"}'
    for seed in range(40):
        call = CustomCall(OfferedTool("custom", "f", None, {}), "1")
        rest = json.dumps({"input": text}, ensure_ascii=bool(seed % 2))
        deltas = []
        while rest:
            size = rng.randint(1, 7)
            deltas += [fields["delta"] for _, fields in call.add(rest[:size])]
            rest = rest[size:]
        assert b"".join(delta.encode() for delta in deltas).decode() == call.text == text


def test_a_custom_call_is_shown_again_as_the_model_wrote_it(respond, size):
    (call,) = respond(CALLS, tools=[EDIT]).output
    same = {"type": "function_call", "call_id": "1", "name": "edit", "arguments": json.dumps({"input": call.input})}
    answered = {"type": "function_call_output", "call_id": "1", "output": PROSE}
    assert size([call, result(call, [{"type": "input_text", "text": PROSE}])]) == size([same, answered])


def test_a_custom_call_that_is_cut_off_is_never_done_and_is_no_part_of_the_conversation(respond, size):
    cut = respond(CALLS, True, tools=[custom("z{500}", "regex")], max_output_tokens=80)
    assert [(item.status, item.input[:2]) for item in cut.output] == [("incomplete", "zz")]
    assert not [event for event in respond.events if event.type.endswith(".done")]
    assert size(PROSE, previous_response_id=cut.id) == size([*user(CALLS), *user(PROSE)])


def test_a_connection_takes_a_custom_tool_as_a_function_of_one_string(daemon):
    with maskloop.connect(daemon.url) as llm:
        (call,) = llm.generate(CALLS, tools=[EDIT]).tool_calls
    assert oracle(LINES)(call.arguments["input"])


@both_ways
@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "function", "name": "find", "namespace": "crm"}, ("crm", "find", ["ok"])),
        ({"type": "function", "name": "find", "namespace": "shop"}, ("shop", "find", ["size"])),
        ({"type": "custom", "name": "edit"}, ("shop", "edit", [])),
        ({"type": "function", "name": "flag"}, (None, "flag", ["ok"])),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "crm"}]},
            ("crm", "find", ["ok"]),
        ),
    ],
    ids=str,
)
def test_a_call_comes_back_under_its_namespace(respond, stream, choice, called):
    (call,) = respond(CALLS, stream, tools=SPACES, tool_choice=choice).output
    assert (call.namespace, call.name, list(json.loads(getattr(call, "arguments", "{}")))) == called


def test_the_model_sees_a_namespace_in_its_tools_and_in_its_earlier_calls(size):
    def call(**named):
        return [{"type": "function_call", "call_id": "1", "arguments": TRUE, **named}, *user(PROSE)]

    flat = [function("crm.find", description="About all the crm tools: All about crm.")]
    wanted = size(call(name="crm.find"), tools=flat)
    assert size(call(name="find", namespace="crm"), tools=SPACES[:1]) == wanted
    assert size(call(name="find"), tools=SPACES[:1]) == wanted


def test_hosted_tools_and_what_they_did_are_left_out(respond, size):
    hosted = [SEARCH, {"type": "tool_search"}, {"type": "shell", "environment": {"type": "container_auto"}}]
    response = respond(CALLS, tools=[*hosted, function("flag")])
    assert ([tool.type for tool in response.tools], response.output[0].name) == (["function"], "flag")
    done = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "x"}},
        {"type": "image_generation_call", "id": "ig_1", "result": None, "action": "edit"},
        {"type": "mcp_list_tools", "id": "m_1", "server_label": "x", "tools": [{"name": "y", "input_schema": {}}]},
    ]
    assert size([*done, *user(PROSE)], tools=hosted) == size(PROSE)


@both_ways
@pytest.mark.parametrize(
    ("tool", "kind", "output"),
    [
        ({"type": "local_shell"}, "local_shell_call", PROSE),
        ({"type": "shell"}, "shell_call", [{"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]),
        ({"type": "apply_patch"}, "apply_patch_call", PROSE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_built_in_tool_that_the_client_runs_is_called_in_its_own_shape(respond, size, stream, tool, kind, output):
    first = respond(CALLS, stream, tools=[tool], tool_choice="required" if "local" in kind else tool)
    (call,) = first.output
    assert (call.type, call.status) == (kind, "completed")
    chained = size([result(call, output)], previous_response_id=first.id)
    assert chained == size([*user(CALLS), call, result(call, output)]) > size([*user(CALLS), call])


def test_tools_that_a_search_has_found_can_be_called(respond):
    search = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": SIZE}
    first = respond(CALLS, True, tools=[search], **TWICE)
    assert [(call.type, call.execution, [*call.arguments]) for call in first.output] == [
        ("tool_search_call", "client", ["size"])
    ] * 2
    loaded = [namespace("crm", function("find", defer_loading=True))]
    found = [{"type": "tool_search_output", "call_id": call.call_id, "tools": loaded} for call in first.output]
    choice = {"type": "function", "name": "find"}
    (call,) = respond(found, previous_response_id=first.id, tools=[search], tool_choice=choice).output
    assert (call.namespace, call.name) == ("crm", "find")


@pytest.mark.parametrize("tools_are_an_item", [False, True])
def test_a_coding_agents_turn_calls_a_tool_and_answers(respond, tools_are_an_item):
    def said(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": f"msg_{role}", "role": role, "content": parts}

    tools = [namespace("functions", EDIT), SEARCH]
    fields = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    fields |= {"prompt_cache_key": "1", "client_metadata": {"turn_id": "1"}, "text": {"verbosity": "low"}}
    items = [said("developer", "You edit files.", "Ask first."), said("user", CALLS)]
    if tools_are_an_item:
        items.insert(0, {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools})
    else:
        fields["tools"] = tools
    (call,) = respond(items, True, **fields).output
    assert (call.namespace, oracle(LINES)(call.input)) == ("functions", True)
    assert respond([*items, call, result(call)], True, **fields).output_text == "abcd"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tools": [SEARCH, *SPACES], "tool_choice": {"type": "web_search"}}, "runs no hosted tools"),
        ({"tools": [SEARCH], "tool_choice": {"type": "allowed_tools", "tools": [SEARCH]}}, "runs no hosted tools"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "there are no tools"),
        ({"tools": SPACES, "tool_choice": {"type": "function", "name": "find"}}, "several namespaces have"),
        ({"tools": SPACES, "tool_choice": {"type": "function", "name": "flag", "namespace": "crm"}}, "not one of"),
        ({"tools": [*SPACES, function("crm.find")]}, "a second tool"),
        ({"tools": [namespace("crm", *(function(f"f{n}") for n in range(513)))]}, "more than 512 tools"),
        ({"tools": [{"type": "computer"}]}, "tools.0.type"),
        ({"tools": [namespace("crm", SEARCH)]}, "tools.0.tools.0.type"),
        ({"tools": [{"type": "namespace", "name": "crm"}]}, "tools.0.tools"),
        ({"tools": [{"type": "custom"}]}, "tools.0.name"),
        ({"tools": [custom("start: missing")]}, "unknown name"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input.0.type"),
        ({"input": [{"type": "item_reference"}]}, "input.0.id"),
        ({"input": None}, "is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(respond, fields, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        respond(PROSE, **fields)


def test_a_stored_response_can_be_read_and_deleted_while_later_ones_go_on(client, respond, size):  # noqa: F811
    first = respond(THINKS)
    second = respond(PROSE, previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    before = size(PROSE, previous_response_id=second.id)
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    assert size(PROSE, previous_response_id=second.id) == before
