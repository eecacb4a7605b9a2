"""Conversations under the real templates and tokenizers of two models. The oracle is transformers' own rendering."""

import json

import pytest

from maskloop import ToolCall
from maskloop.grammar.compile.compiler import Compiler
from tests.support.templates import Model, chat, trained

GRANITE = "ibm-granite/granite-4.0-350m"
SMOL = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "number"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": CITY}}]
ASK = {"role": "user", "content": "Weather?"}


@pytest.fixture(scope="module", params=[GRANITE, SMOL], ids=["granite", "SmolLM3"])
def model(request):
    return trained(request.param)


def test_the_template_itself_lists_the_tools(model):
    theirs = model.inner.apply_chat_template([ASK], tools=TOOLS, add_generation_prompt=True, enable_thinking=False)
    request = model.request([ASK], tools=TOOLS)
    assert list(request.row.prompt) == theirs
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert Compiler(model.tokenizer.vocabulary).compile(request.grammar).check(text) == [
        ToolCall("weather", {"city": "Oslo"})
    ]


def test_results_in_any_order_stand_as_their_calls_do_and_a_later_system_message_is_shown(model):
    calls = [ToolCall("weather", {"city": city}, city) for city in ("Lima", "Oslo")]
    results = [{"role": "tool", "tool_call_id": city, "content": f"In {city}"} for city in ("Oslo", "Lima")]
    later = {"role": "system", "content": "Use Celsius."}
    turns = [
        {"role": "system", "content": "Be brief."},
        ASK,
        {"role": "assistant", "tool_calls": calls},
        *results,
        later,
    ]
    prompt = model.shown(turns, tools=TOOLS)
    parts = [
        "Be brief.",
        '"Lima"',
        '"Oslo"',
        "<tool_response>\nIn Lima\n</tool_response>\n<tool_response>\nIn Oslo",
        "Use Celsius.",
    ]
    assert sorted(parts, key=prompt.index) == parts


def assert_each_turn_extends_the_last(model, output):
    """The model's part is written as its grammar would have it, and comes back as a client of OpenAI's sends it."""
    messages, before = [], []
    for turn in range(10):
        if turn % 3 == 0:
            messages.append({"role": "user", "content": f"And on day {turn}?"})
        request = model.request(messages, output, tools=TOOLS, system="Be brief.")
        assert list(request.row.prompt[: len(before)]) == before, turn
        if turn % 3 == 2:
            messages.append({"role": "assistant", "content": (written := '{"degrees": 18}')})
        else:
            arguments = {"days": 1.5, "city": f"São <Paulo> {turn // 3}"}
            written = request.offer.form.write([("weather", arguments)])
            function = {"name": "weather", "arguments": json.dumps(arguments, separators=(",", ":"))}
            messages.append({"role": "assistant", "tool_calls": [{"id": f"id{turn}", "function": function}]})
            messages.append({"role": "tool", "tool_call_id": f"id{turn}", "content": "18 degrees"})
        before = [*request.row.prompt, *model.inner.encode(written, add_special_tokens=False)]


OUTPUTS = pytest.mark.parametrize(
    "output", [None, {"properties": {"degrees": {"type": "integer"}}}], ids=["free", "typed"]
)


@OUTPUTS
def test_in_ten_turns_with_tools_each_prompt_starts_with_all_that_was_computed(model, output):
    assert_each_turn_extends_the_last(model, output)


@OUTPUTS
def test_so_it_does_for_a_template_that_knows_no_tools(output):
    assert_each_turn_extends_the_last(Model.with_template(chat(listing="")), output)


@pytest.mark.parametrize(("system", "thinks"), [("/think", (True, True)), ("Be brief.", (True, False))])
def test_smollm3_thinks_if_it_is_asked_in_either_way_and_closes_on_a_line_of_its_own(system, thinks):
    model = trained(SMOL)
    thoughts = [model.request([ASK], system=system, think=think, tools=TOOLS).row.thought for think in (True, False)]
    assert tuple(map(bool, thoughts)) == thinks
    assert model.text(thoughts[0].before_closing + thoughts[0].closing) == "\n\n</think>\n"
