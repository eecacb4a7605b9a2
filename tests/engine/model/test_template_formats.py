"""A model calls tools as its own template writes them. The oracle is the template, rendered by transformers alone."""

import asyncio
import functools
import json
import random
from dataclasses import replace

import pytest
from jsonschema import Draft202012Validator

from maskloop import AnswerError, Runtime, ToolCall
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.match.answers.documents import Documents, fields
from maskloop.grammar.tools.formats import FORMATS
from tests.grammar.tools.test_call_formats import streamed
from tests.support import tiny
from tests.support.masks import wander
from tests.support.templates import JSON, LISTED, NAME, Model, chat, each_argument, each_call, quoted

OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON + "}"
NINE = "{% if c.id | length != 9 or not c.id.isalnum() %}{{ raise_exception('id') }}{% endif %}{{ c.id }}"
AS_JSON = "{{ v if v is string else v | tojson }}"
ESCAPED = (
    "{% macro value(v) %}{% if v is string %}<escape>{{ v }}<escape>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HEADED = "<|say|>{{ m.content }}<|said|>"

WRITERS = {
    "a list with ids last": chat("[CALLS] [" + each_call(OBJECT[:-1] + ', "id": "' + NINE + '"}', ", ") + "]"),
    "a name, an id and arguments": chat(each_call("[CALLS]" + NAME + "[CALL_ID]" + NINE + "[ARGS]" + JSON)),
    "a name straight before JSON": chat(each_call("[CALLS]" + NAME + JSON)),
    "the name as a key": chat("<|go|>[" + each_call('{"' + NAME + '": ' + JSON + "}", ", ") + "]<|stop|>"),
    "numbered, and answers under a header": chat(
        "<|act|>["
        + each_call(quoted('\n    {"n": "') + '{{ loop.index0 }}", "tool": "' + NAME + '", "with": ' + JSON + "}", ",")
        + quoted("\n]<|acted|>"),
        reply=HEADED,
    ),
    "a header that the prompt has unless there are tools": chat(
        "<|act|>" + each_call(OBJECT), reply=HEADED, asking="{% if not tools %}<|say|>{% endif %}"
    ),
    "after marks around no text": chat("<|text_start|>{{ m.content }}<|text_end|>" + each_call(OBJECT)),
    "indented": chat("<|call|>{{ m.tool_calls | map(attribute='function') | list | tojson(indent=4) }}"),
    "compact": chat(each_call("<call>{{ c.function | tojson(separators=(',', ':')) }}</call>")),
    "a bare list": chat("[" + each_call(OBJECT, ", ") + "]"),
    "after a word": chat("calling[" + each_call(OBJECT, ", ") + "]"),
    "a known call in a wrapper": chat(
        "<all>" + each_call(quoted("<tool_call>\n") + OBJECT + "\n</tool_call>") + "</all>"
    ),
    "arguments as text": chat(each_call("<fn=" + NAME + ">{{ '' + c.function.arguments }}</fn>")),
    "a turn for each call": chat(each_call("<call>" + OBJECT, "<end><turn>assistant:")),
    "addressed to the tool": chat(
        each_call(" to=" + NAME + '<|body|><use tool="' + NAME + '">' + JSON + "</use>", "<|next|>"),
        reply=" to=user<|body|>{{ m.content }}",
    ),
    "tags": chat(
        each_call('<f n="' + NAME + '">' + each_argument('<a k="{{ k }}">' + AS_JSON + "</a>") + "</f>", "\n")
    ),
    "tags with Python's values": chat(each_call("<f=" + NAME + ">" + each_argument("<p={{ k }}>{{ v }}</p>") + "</f>")),
    "marks for quotes": ESCAPED + chat(each_call("<go>call:" + NAME + "{{ value(c.function.arguments) }}<gone>")),
    "keywords and JSON": chat(
        "<calls>" + each_call(NAME + "(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", "\n") + "</calls>"
    ),
    "bare Python": chat(
        "[" + each_call(NAME + "(" + each_argument("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", ", ") + "]"
    ),
}

PROPERTIES = {
    "city": {"type": "string", "maxLength": 40},
    "days": {"type": ["integer", "null"]},
    "exact": {"type": "boolean"},
    "hours": {"type": "array", "items": {"enum": ["noon", "dusk"]}},
    "units": {"type": "object", "properties": {"rain": {"type": "boolean"}, "wind": {"type": "string"}}},
}
WEATHER = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": WEATHER}, {"name": "weather_all"}]
FULL = {
    "city": 'São "P", weather(a=1)',
    "days": None,
    "exact": True,
    "hours": ["noon"],
    "units": {"rain": False, "wind": "m/s"},
}
CALLS = [("weather", FULL), ("weather_all", {}), ("weather", {"city": "Oslo", "days": 3})]
ASK = {"role": "user", "content": "Q"}


@functools.cache
def model_of(name):
    model = Model.with_template(WRITERS[name])
    return model, Compiler(model.tokenizer.vocabulary)


def written_by_template(model, calls, as_text):
    made = [
        {"id": f"Ab3dEf7h{index}", "function": {"name": name, "arguments": json.dumps(own) if as_text else own}}
        for index, (name, own) in enumerate(calls)
    ]
    text = model.inner.apply_chat_template(
        [ASK, {"role": "assistant", "content": "", "tool_calls": made}], tokenize=False
    )
    return text.partition("<turn>assistant:")[2].removesuffix("<end>")


def passes_masks(grammar, model, text):
    """In the tokens that the model would write it with, special ones among them."""
    matcher = grammar.matcher()
    for token in [*model.inner.encode(text, add_special_tokens=False), tiny.END]:
        if not matcher.position().allows(token):
            return False
        assert matcher.accept(token)
    return True


@pytest.mark.parametrize("name", WRITERS)
def test_what_a_template_writes_for_calls_passes_the_masks_and_is_read_back(name):
    model, compiler = model_of(name)
    calls = CALLS[:1] if name == "a turn for each call" else CALLS
    text = written_by_template(model, calls, name == "arguments as text")
    for output in (None, {"type": "object", "properties": {"ok": {"type": "boolean"}}}):
        request = model.request("Q", output, tools=TOOLS)
        grammar = compiler.compile(request.grammar)
        assert "You have these tools" not in model.text(request.row.prompt)
        assert passes_masks(grammar, model, text)
        assert (found := grammar.check(text)) == [ToolCall(*call) for call in calls]
        assert streamed(request.offer, text, found, random.Random(0)) == ("", calls)
        assert not passes_masks(grammar, model, text.replace("noon", "dawn"))
        pointers = {field.pointer for field in fields(Documents(request.grammar), text.encode(), finished=True)}
        assert {f"/{index}/{key}" for index, (_, own) in enumerate(calls) for key in own} <= pointers


@pytest.mark.parametrize("name", WRITERS)
def test_an_answer_stays_possible_beside_any_format(name):
    model, compiler = model_of(name)
    for output, said in (
        (None, "[1] The weather is {fine}."),
        ({"type": "object", "properties": {"a": {}}}, '{"a": 1}'),
    ):
        request = model.request("Q", output, tools=TOOLS)
        grammar, text = compiler.compile(request.grammar), request.offer.form.answer + said
        assert passes_masks(grammar, model, text)
        assert streamed(request.offer, text, grammar.check(text), random.Random(0)) == (said, [])


@pytest.mark.parametrize("name", WRITERS)
def test_whatever_the_masks_of_a_derived_format_allow_is_read_as_calls_that_fit(name):
    model, compiler = model_of(name)
    request, rng = model.request("Q", tools=TOOLS, tool_choice="required", parallel_tool_calls=False), random.Random(0)
    # Without its markers the grammar takes only bytes, which is all that `wander` can spell.
    grammar = compiler.compile(replace(request.offer, markers={}).spec())
    texts = list(filter(None, (wander(grammar, rng) for _ in range(6))))
    assert texts
    for text in texts:
        try:
            (call,) = grammar.check(text)
        except AnswerError as error:
            assert "maxLength" in str(error)  # noqa: PT017
            continue
        Draft202012Validator(WEATHER).validate(call.arguments) if call.name == "weather" else None
        assert streamed(request.offer, text, [call], rng) == ("", [(call.name, call.arguments)])


@pytest.mark.parametrize("name", ["a list with ids last", "numbered, and answers under a header", "bare Python"])
async def test_a_model_makes_calls_in_a_derived_format_and_closes_them_at_its_limit(tmp_path, name):
    special = [tag for tag in model_of(name)[0].tokenizer.special_ids if tag not in tiny.SPECIALS]
    settings = tiny.config("llama", max_position_embeddings=2048)
    options = {"tools": TOOLS, "tool_choice": "weather", "temperature": 1, "max_tokens": 120, "on_limit": "close"}
    async with Runtime.open(tiny.save(tmp_path, settings=settings, template=WRITERS[name], special=special)) as runtime:
        results = await asyncio.gather(*(runtime.generate("Q", seed=seed, **options) for seed in range(4)))
    for result in results:
        (call,) = result.tool_calls
        Draft202012Validator(WEATHER).validate(call.arguments)


HISTORY = [
    ASK,
    {"role": "assistant", "content": "", "tool_calls": [ToolCall("weather", {"city": "<end>"}, "any id")]},
    {"role": "tool", "tool_call_id": "any id", "content": "Sunny"},
]


def test_a_template_that_wants_ids_of_nine_characters_gets_them_and_its_model_may_leave_them_out():
    model, compiler = model_of("a list with ids last")
    assert '"id": "call00000"}]<end><turn>tool:Sunny' in model.shown(HISTORY, tools=TOOLS)
    grammar = compiler.compile(model.request("Q", tools=TOOLS).grammar)
    assert passes_masks(grammar, model, '[CALLS] [{"name": "weather_all", "arguments": {}}]')


def test_a_template_that_names_the_tool_only_in_an_id_gets_such_ids():
    call = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>"
    model = Model.with_template(chat(f"<|tool_calls_section_begin|>{each_call(call)}<|tool_calls_section_end|>"))
    assert model.tokenizer.dialect.calls == FORMATS["kimi"]
    assert "<|tool_call_begin|>functions.weather:0<|tool_call_arg" in model.shown(HISTORY, tools=TOOLS)


def test_a_model_may_leave_out_marks_that_would_hold_nothing():
    model, compiler = model_of("after marks around no text")
    grammar = compiler.compile(model.request("Q", tools=TOOLS).grammar)
    assert grammar.check('{"name": "weather_all", "arguments": {}}') == [ToolCall("weather_all", {})]


@pytest.mark.parametrize("name", [name for name in WRITERS if "header" in name])
def test_an_answers_header_is_in_the_prompt_unless_the_model_may_call_and_its_end_stops_the_model(name):
    model, _ = model_of(name)
    assert model.shown("Q").endswith("assistant:<|say|>")
    assert model.shown("Q", tools=TOOLS).endswith("assistant:")
    assert model.tokenizer.special_ids["<|said|>"] in model.tokenizer.vocabulary.stop_ids


def told(instructions, tools="tools"):
    return f"{{% if {tools} %}}<turn>{{{{ {tools} | tojson }}}}" + quoted(instructions) + "<end>{% endif %}"


EXAMPLE = '{"name": <the name>, "arguments": <an object>}'
SYSTEM_KEY = "{% if messages[0].tools %}<|tool|>{{ '' + messages[0].tools }}<|/tool|>{% endif %}"
CALL = '{"name": "weather", "arguments": {"city": "<end>"}}'


@pytest.mark.parametrize(
    ("listing", "special", "written"),
    [
        (told(f"Write:\n<use>\n{EXAMPLE}\n</use>"), [], f"<use>\n{CALL}\n</use>"),
        (told(f"Write <use>{EXAMPLE}</use>", "xml_tools"), [], f"<use>{CALL}</use>"),
        (told(f"Write using[{EXAMPLE}, ...]"), [], f"using[{CALL}]"),
        (told("Reply with <|tool_call|> and a list."), [], f"<|tool_call|>[{CALL}]"),
        (SYSTEM_KEY, ["<|tool_call|>", "<|/tool_call|>"], f"<|tool_call|>[{CALL}]<|/tool_call|>"),
        (
            LISTED,
            ["<|tool_call_start|>", "<|tool_call_end|>"],
            '<|tool_call_start|>[weather(city="<end>")]<|tool_call_end|>',
        ),
    ],
    ids=["an example", "another variable", "an example of a list", "a sign", "in the system message", "its tokens"],
)
def test_a_template_that_writes_no_calls_lists_the_tools_and_shows_earlier_calls_in_its_format(
    listing, special, written
):
    model = Model.with_template(chat(listing=listing), special)
    request = model.request(HISTORY, tools=TOOLS)
    prompt = model.text(request.row.prompt)
    assert prompt.endswith(f"<turn>assistant:{written}<end><turn>tool:Sunny<end><turn>assistant:")
    assert ("weather_all" in prompt, "You have these tools" in prompt) == (True, False)
    # The format's marks are special tokens, and one that an argument names is not.
    assert all(token in request.row.prompt[-len(written) - 30 :] for token in request.offer.markers.values())
    assert request.row.prompt.count(tiny.END) == prompt.count("<end>") - 1
    assert Compiler(model.tokenizer.vocabulary).compile(request.grammar).check(written) == HISTORY[1]["tool_calls"]


def test_a_tokenizers_marks_give_no_format_to_a_template_that_knows_no_tools():
    model = Model.with_template(chat(listing=""), ["<tool_call>", "</tool_call>"])
    assert model.request("Q", tools=TOOLS).offer.form == FORMATS["plain"]


@pytest.mark.parametrize(
    ("output", "is_own"),
    [
        ({"type": "object", "properties": {"age": {}}}, True),
        ({"type": "object", "properties": {"age": {}, "name": {}}}, False),
        ({"type": "object", "properties": {"age": {}}, "additionalProperties": True}, False),
        ({"type": "object", "properties": {"age": {}}, "patternProperties": {"^n": {}}}, False),
        ({"type": "object"}, False),
    ],
)
def test_a_format_with_no_mark_is_kept_unless_an_answer_could_be_taken_for_a_call(output, is_own):
    model = Model.with_template(chat(each_call(OBJECT)))
    assert (model.request("Q", output, tools=TOOLS).offer.form == model.tokenizer.dialect.calls) == is_own
