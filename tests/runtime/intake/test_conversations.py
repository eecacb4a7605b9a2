"""Every message reaches the model, whatever its chat template makes of roles and calls."""

import json
import random
import re

import httpx
import pytest
from mlx_lm.utils import load_tokenizer

from maskloop import ConstraintError, JsonSchema
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.grammar.spec.constraint import resolve
from maskloop.runtime.intake.request import Intake
from tests.support import daemons, tiny

CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
CALLS = "{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
LISTED = "{% if tools %}[tools:{{ tools | tojson }}]{% endif %}"
TURN = "[{{ m.role }}:{{ m.content }}" + CALLS + "]"
FAIL = "{{ raise_exception('no') }}"


def each(body, condition="true", before=""):
    return LISTED + before + "{% for m in messages %}{% if " + condition + " %}" + body + "{% endif %}{% endfor %}"


def failing(condition):
    return "{% if " + condition + " %}" + FAIL + "{% endif %}"


ALTERNATE = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + failing("(m.role == 'user') != (loop.index0 is even)")
    + "{% endfor %}"
)
USUAL = "m.role in ('user', 'assistant', 'tool') or (m.role == 'system' and loop.first)"
TEMPLATES = {
    "takes anything": each(TURN),
    "drops later system messages and other roles": each(TURN, USUAL),
    "keeps the last system message": each(
        TURN,
        "m.role != 'system'",
        "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}",
    ),
    "needs a user": each(
        failing(f"not ({USUAL})") + TURN, before=failing("'user' not in messages | map(attribute='role')")
    ),
    "alternates, with no system or tools": each(
        failing("m.role != ['user', 'assistant'][loop.index0 % 2]") + "[{{ m.role }}:{{ m.content }}]"
    ),
    "alternates around calls, and takes no empty reply": each(
        failing("m.role == 'assistant' and not m.content and not m.tool_calls") + TURN, USUAL, ALTERNATE
    ),
    "puts the system prompt in a last user's turn": each(
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        + TURN,
        "m.role != 'system'",
    ),
    "shows one call and no text beside it": each(
        failing("m.role == 'tool' and (loop.first or not loop.previtem.tool_calls)")
        + "[{{ m.role }}:{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        + CALL
        + "{% else %}{{ m.content }}{% endif %}]",
        USUAL,
    ),
    "shows calls but no results": each(TURN, "m.role != 'tool'"),
    "needs arguments as text": each(TURN.replace("c.function.arguments | tojson", "'' + c.function.arguments")),
    "reads only parts": each("[{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %}]"),
    "shows only the last message": "{{ messages[-1].content }}",
    "has a role of its own": each(
        "{% if m.role == 'document' %}[cite:{{ m.content }}]{% elif " + USUAL + " %}" + TURN + "{% endif %}"
    ),
}
ANY, DROPS, ONE_CALL = (list(TEMPLATES)[index] for index in (0, 1, 7))
ALTERNATES = "alternates, with no system or tools"
TOOLS = [{"name": "f", "description": "listed"}]


@pytest.fixture(scope="module")
def shown(folder):
    """The prompt that a template's model gets."""
    intakes = {}

    def shown(template, messages, output=None, **options):
        if template not in intakes:
            inner = load_tokenizer(folder, {"chat_template": TEMPLATES[template]})
            intakes[template] = inner, Intake(Tokenizer(inner, tiny.WIDTH), 10**7)
        inner, intake = intakes[template]
        return inner.decode(intake.prepare(messages, output, options).row.prompt)

    return shown


def says(role, content):
    return {"role": role, "content": content}


def calls(*ids, content=None):
    made = [{"id": id_, "function": {"name": "f", "arguments": json.dumps({"of": f"call-{id_}"})}} for id_ in ids]
    return {"role": "assistant", "content": content, "tool_calls": made}


def returns(id_):
    return {"role": "tool", "tool_call_id": id_, "content": f"result-{id_}"}


def order(prompt):
    return " ".join(re.findall(r"(?:call|result)-\w", prompt))


ASK = says("user", "Q")


def conversation(rng):
    messages, waiting = [], []
    for place in range(rng.randint(1, 7)):
        role = rng.choice(["user", "user", "assistant", "system", "developer", "critic", "calls", "calls", "tool"])
        if waiting and rng.random() < 0.7:
            rng.shuffle(waiting)
            messages += [returns(waiting.pop()) for _ in range(max(1, len(waiting) - rng.randint(0, 1)))]
        elif role == "calls":
            waiting += (ids := [f"{place}{letter}" for letter in "abc"[: rng.randint(1, 3)]])
            messages.append(calls(*ids, content=rng.choice([None, f"text-{place}x"])))
        else:
            messages.append(says(role, "" if rng.random() < 0.1 else f"text-{place}x"))
    return messages


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_text_of_any_conversation_is_shown_once(shown, template):
    rng = random.Random(0)
    for index in range(150):
        messages = [*conversation(rng), *[ASK] * (index % 3 == 0)]
        if not (texts := re.findall(r"\w+-\d\w", json.dumps(messages))):
            continue
        prompt = shown(template, messages, tools=TOOLS * (index % 2))
        assert sorted(re.findall(r"(?:text|call|result)-\d\w", prompt)) == sorted(texts), messages
        assert ("listed" in prompt) == index % 2


MIXED = [says("system", "S"), says("developer", "D"), says("assistant", "Hi"), ASK, says("system", "L"), ASK]


@pytest.mark.parametrize(
    ("template", "messages", "prompt"),
    [
        (ANY, MIXED, "[system:S][system:D][assistant:Hi][user:Q][system:L][user:Q]"),
        (DROPS, MIXED, "[system:S\n\nD][assistant:Hi][user:Q][user:system: L][user:Q]"),
        (ALTERNATES, MIXED, "[user:S\n\nD][assistant:Hi][user:Q\n\nsystem: L\n\nQ]"),
        (ALTERNATES, [says("assistant", "A"), says("assistant", "B"), ASK], "[user:][assistant:A\n\nB][user:Q]"),
        (ANY, [says("critic", "C"), ASK], "[critic:C][user:Q]"),
        ("has a role of its own", [says("document", "D"), says("critic", "C")], "[cite:D][user:critic: C]"),
        ("puts the system prompt in a last user's turn", [says("system", "S"), ASK], "S[user:Q]"),
        (ANY, [says("user", [{"type": "text", "text": text} for text in ("Total:", "12")])], "[user:Total:\n12]"),
    ],
)
def test_only_what_a_template_cannot_take_is_rewritten(shown, template, messages, prompt):
    assert shown(template, messages) == prompt


def test_a_later_system_message_leaves_the_cached_start_of_a_prompt_alone(shown):
    start = [says("system", "S"), ASK, says("assistant", "A")]
    assert shown(DROPS, [*start, says("system", "L"), ASK]).startswith(shown(DROPS, start))


@pytest.mark.parametrize("template", [ANY, ALTERNATES])
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calls("a", "b", "c"), *map(returns, "cab")], "call-a call-b call-c result-a result-b result-c"),
        ([calls("a"), calls("b"), *map(returns, "ba")], "call-a call-b result-a result-b"),
        ([calls("a", "b"), returns("b"), ASK, returns("a")], "call-a call-b result-a result-b"),
        ([calls("a", "b"), returns("b")], "call-b call-a result-b"),
        ([calls("a", "b"), says("tool", "result-b"), returns("a")], "call-a call-b result-a result-b"),
        ([calls("a"), ASK, calls("b"), *map(returns, "ab")], "call-a call-b result-b result-a"),
    ],
    ids=["shuffled", "calls apart", "interrupted", "one missing", "one with no id", "late"],
)
def test_each_result_stands_where_its_call_does(shown, template, messages, expected):
    assert order(shown(template, [ASK, *messages], tools=TOOLS)) == expected


SHAPE = {"properties": {"degrees": {"type": "integer"}}}


@pytest.mark.parametrize("template", [ANY, ALTERNATES])
@pytest.mark.parametrize("choice", ["auto", "required", "none"])
def test_a_schema_beside_tools_is_shown_unless_that_is_turned_off(shown, template, choice):
    assert "degrees" in shown(template, "Q", SHAPE, tools=TOOLS, tool_choice=choice)
    assert "degrees" not in shown(template, "Q", SHAPE, tools=TOOLS, tool_choice=choice, describe=False)
    assert "degrees" not in shown(template, "Q", SHAPE)


def test_a_model_with_its_own_format_is_asked_to_answer_only_once_it_repeats_a_call(shown):
    a, b = [calls("a"), returns("a")], [calls("b"), returns("b")]

    def nudges(*turns):
        return shown(ANY, [ASK, *turns], SHAPE, tools=TOOLS).count("final answer")

    assert (nudges(*a, *b), nudges(*a, *b, *a), nudges(*a, ASK, *a)) == (0, 1, 0)
    assert nudges(*a, calls("a"), returns("a") | {"content": "news"}) == 0


def test_results_with_no_ids_go_by_name_and_those_that_share_one_by_place(shown):
    two = calls("a", "b")
    two["tool_calls"][1]["function"]["name"] = "g"
    named = [says("tool", "result-b") | {"name": "g"}, says("tool", "result-a") | {"name": "f"}]
    assert order(shown(ANY, [ASK, two, *named])) == "call-a call-b result-a result-b"
    assert "[tool:result-a][tool:result-a]" in shown(ANY, [ASK, calls("a", "a"), returns("a"), returns("a")])


def test_a_template_that_shows_one_call_gets_each_before_its_result_in_its_own_terms(shown):
    prompt = shown(ONE_CALL, [ASK, calls("a", "b", content="Wait"), *map(returns, "ba")], tools=TOOLS)
    assert order(prompt) == "call-a result-a call-b result-b"
    assert "[assistant:Wait][assistant:<tool_call>" in prompt
    assert prompt.endswith("[tool:result-b]")


@pytest.mark.parametrize("template", [ANY, ALTERNATES, "needs arguments as text"])
@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        *((empty, {}) for empty in ("", " ", "null", None, [])),
        *((text, {"invalid_arguments": text}) for text in ('{"city": "Par', "{}{}", '{"a": NaN}', "[" * 999)),
        ("[1]", {"invalid_arguments": [1]}),
    ],
    ids=lambda value: f"{value!r:.20}",
)
def test_a_conversation_goes_on_after_a_call_with_broken_arguments(shown, template, given, arguments):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": given}}]}
    assert f'{{"name": "f", "arguments": {json.dumps(arguments)}}}' in shown(template, [ASK, call, returns("a")])


def test_calls_in_a_message_that_is_not_the_assistants_are_refused(shown):
    with pytest.raises(ValueError, match='"role" must be "assistant"'):
        shown(ANY, [calls("a") | {"role": "user"}])


LOOSE = {"type": "object", "required": None, "properties": {"a": {"type": "", "enum": None, "default": None}}}
TIDY = {"type": "object", "properties": {"a": {"default": None}}}


@pytest.mark.parametrize(("loose", "tidy"), [(LOOSE, TIDY), ({"properties": None, "required": None, "type": None}, {})])
def test_a_null_keyword_in_a_tool_is_one_that_is_left_out(shown, loose, tidy):
    before = json.dumps(loose)
    prompt = shown(ANY, "Q", tools=[{"type": None, "function": {"name": "f", "parameters": loose}}])
    assert (prompt, json.dumps(loose)) == (shown(ANY, "Q", tools=[{"name": "f", "parameters": tidy}]), before)


async def test_so_it_is_in_an_answers_schema_unless_null_may_be_meant(runtime):
    kept = {"properties": {"a": {"const": None}, "b": {"const": {"required": None}}}}
    assert resolve(JsonSchema(kept | {"required": None})) == resolve(JsonSchema(kept))
    assert json.loads(resolve(JsonSchema(kept)).spec.text) == kept
    with pytest.raises(ConstraintError, match="/type"):
        await runtime.generate("Q", output=JsonSchema({"type": None}))


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A daemon whose template drops later system messages and shows one call a turn."""
    folder = tiny.save(tmp_path_factory.mktemp("strict"), template=TEMPLATES[ONE_CALL])
    with daemons.running(folder) as daemon:
        yield daemon


def test_every_route_gives_the_model_the_same_whole_conversation(strict, shown):
    """The prefix cache shows that the prompts are the same token for token."""
    cut, parts = '{"city": "Par', [{"type": "text", "text": "Total:"}, {"type": "text", "text": "12"}]
    made = [{"id": id_, "function": {"name": "f", "arguments": text}} for id_, text in (("a", cut), ("b", "null"))]
    start = [says("system", "S"), says("user", parts), says("developer", "D")]
    rest = [{"role": "assistant", "content": "Wait", "tool_calls": made}, *map(returns, "ba")]
    items = [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in made]
    items += [says("assistant", "Wait")]
    items += [{"type": "function_call_output", "call_id": id_, "output": f"result-{id_}"} for id_ in "ba"]
    tools = [{"type": "function", "function": {"name": "f", "parameters": LOOSE}}]

    def post(route, **body):
        reply = httpx.post(strict.url + route, json=body | {"tools": tools, "stream": False}, timeout=120)
        return reply.raise_for_status().json()

    size = len(prompt := shown(ONE_CALL, start + rest, tools=tools))
    assert "[system:S][user:Total:\n12][user:system: D][assistant:Wait]" in prompt
    assert order(prompt) == "result-a result-b"
    plain = [start[0], says("user", "Total:\n12"), start[2], *rest]
    assert post("/api/chat", messages=plain, options={"num_predict": 1})["prompt_eval_count"] == size
    chat = post("/v1/chat/completions", messages=start + rest, max_tokens=1)["usage"]
    assert (chat["prompt_tokens"], chat["prompt_tokens_details"]["cached_tokens"]) == (size, size - 1)
    response = post("/v1/responses", input=start + items, max_output_tokens=1)["usage"]
    assert (response["input_tokens"], response["input_tokens_details"]["cached_tokens"]) == (size, size - 1)
