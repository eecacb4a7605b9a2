"""Each format of tool calls, through the real masks. The oracles are `jsonschema` and xgrammar's own tags."""

import json
import random
from dataclasses import replace

import pytest
import xgrammar
from jsonschema import Draft202012Validator

from maskloop import AnswerError, ConstraintError, ToolCall
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.tools.declarations import read_tools
from maskloop.grammar.tools.formats import FORMATS, SIGNS
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.reader import Reader
from tests.support import generated
from tests.support.masks import allows, wander

SEARCH = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{5}$"},
        "filter": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
        "limit": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
        "note": {"type": ["string", "null"]},
        "query": {"type": "string", "maxLength": 60},
        "unit": {"enum": ["1", "km", 2]},
    },
    "required": ["query"],
}
TOOLS = {"search": SEARCH, "search.all": None}
ARGUMENTS = {
    "code": "12345",
    "filter": {"tags": ['a "b" {', "é\\"]},
    "limit": 3,
    "note": "42",
    "query": 'x < y & "z" }\n[1]',
    "unit": "1",
}
PYTHON_IN_TAGS = replace(FORMATS["mimo"], notation=replace(FORMATS["mimo"].notation, literals="python"))
CALLS = [("search", ARGUMENTS), ("search.all", {})]


@pytest.fixture(scope="module")
def compiler(vocabulary):
    return Compiler(vocabulary)


def offer(format_, tools=TOOLS, *, required=True, most=4, output=None):
    read = read_tools([{"name": name, "parameters": schema} for name, schema in tools.items()])
    specs = {name: tool.parameters.spec for name, tool in read.items()}
    return Offer(format_, specs, required, most, output and resolve(output).spec)


def calls_for(format_):
    return CALLS[: 1 if FORMATS[format_].between is None else 2]


def streamed(wanted, text, found, rng):
    """What is said, and each call's name and arguments, when the text comes in random pieces."""
    reader, parts = Reader(wanted), []
    while text:
        size = rng.choice([1, 1, 2, 5, 40])
        parts.append(reader.feed(text[:size]))
        text = text[size:]
    parts.append(reader.finish(found))
    calls = {}
    for piece in (piece for _, pieces in parts for piece in pieces):
        calls[piece.index, piece.id, piece.name] = calls.get((piece.index, piece.id, piece.name), "") + piece.arguments
    return "".join(said for said, _ in parts), [(name, json.loads(text)) for (_, _, name), text in calls.items()]


@pytest.mark.parametrize("format_", FORMATS)
def test_calls_come_back_as_they_were_written(compiler, format_):
    wanted, calls = offer(format_), calls_for(format_)
    grammar, text = compiler.compile(wanted.spec()), wanted.form.write(calls)
    assert allows(grammar, text)
    found = grammar.check(text)
    assert found == [ToolCall(*call) for call in calls]
    for seed in range(5):
        assert streamed(wanted, text, found, random.Random(seed)) == ("", calls)


@pytest.mark.parametrize("format_", sorted(FORMATS.keys() - {"plain", "glm_4_5", *SIGNS.values()}))
def test_a_format_is_the_one_that_xgrammar_knows_by_that_name(compiler, format_):
    simple = {
        "type": "object",
        "properties": {"a": {"type": "string"}, "b": {"type": "array", "items": {"type": "integer"}}},
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": simple}}]
    tag = xgrammar.get_model_structural_tag(format_, tools, "required", reasoning="disabled")
    theirs = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_structural_tag(tag)
    form = FORMATS[format_]
    text = form.write([("f", {"a": "x", "b": [1]})] * (1 if form.between is None else 2))
    text += "<|call|>" * (format_ == "harmony")

    def accepts(text):
        matcher = xgrammar.GrammarMatcher(theirs)
        return matcher.accept_string(text) and matcher.is_completed()

    assert any(accepts(lead + text) for lead in ("", "\n\n", "\n</think>\n\n\n\n\n"))


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize(
    "call",
    [("other", {}), ("search", {}), ("search.all", {"a": 1})]
    + [("search", {"query": "q"} | bad) for bad in ({"unit": "mi"}, {"query": "q" * 61}, {"zone": 1})]
    + [("search", bad | {"query": "q"}) for bad in ({"code": "1234"}, {"limit": 10}, {"filter": {"tags": [1]}})],
    ids=str,
)
def test_masks_refuse_a_call_that_does_not_fit(compiler, format_, call):
    assert not allows(compiler.compile(offer(format_).spec()), FORMATS[format_].write([call]))


@pytest.mark.parametrize("format_", ["plain", "qwen_3_5", "glm_4_7", "deepseek_v4", "gemma_4", "lfm_2", PYTHON_IN_TAGS])
def test_whatever_the_masks_allow_fits_the_schema_or_fails_the_check(compiler, format_):
    rng, finished, failed = random.Random(str(format_)), 0, 0
    for _ in range(60):
        schema = {**generated.schema(rng), "type": "object"}
        wanted = offer(format_, {"f": schema}, most=1)
        try:
            exact = not compiler.build(wanted.spec()).checked_after
        except ConstraintError:
            continue
        grammar = compiler.compile(wanted.spec())
        for text in filter(None, (wander(grammar, rng, 250) for _ in range(2))):
            try:
                (call,) = grammar.check(text)
            except AnswerError:
                failed += exact
                continue
            finished += 1
            Draft202012Validator(schema).validate(call.arguments)
            assert streamed(wanted, text, [call], rng) == ("", [("f", call.arguments)])
    assert finished >= 20
    assert failed == 0


@pytest.mark.parametrize("format_", FORMATS)
def test_free_text_stays_possible_and_cannot_hide_a_bad_call(compiler, format_):
    wanted, form = offer(format_, required=False), FORMATS[format_]
    grammar, rng = compiler.compile(wanted.spec()), random.Random(0)
    text = f'{form.answer}It is <b>{{"name": "Ada"}}</b> é <\n'
    assert allows(grammar, text)
    assert grammar.check(text) == []
    assert streamed(wanted, text, [], rng) == (text.removeprefix(form.answer), [])
    assert not allows(grammar, form.write([("search", {})]))
    assert not allows(compiler.compile(offer(format_).spec()), text)


def test_a_model_may_speak_before_its_calls(compiler):
    wanted = offer("qwen_3", required=False)
    grammar, text = compiler.compile(wanted.spec()), f"\nLet me <look>.\n\n{wanted.form.write(CALLS)}"
    assert allows(grammar, text)
    assert not allows(grammar, f"{text} Done.")
    for seed in range(20):
        assert streamed(wanted, text, grammar.check(text), random.Random(seed)) == ("Let me <look>.", CALLS)


def test_beside_a_schema_a_tag_in_a_string_is_only_text(compiler):
    wanted = offer("qwen_3", required=False, output={"type": "array", "items": {"type": "string"}})
    grammar, text = compiler.compile(wanted.spec()), '["<tool_call>"]'
    assert [allows(grammar, each) for each in (text, wanted.form.write(CALLS), "Sure!")] == [True, True, False]
    assert streamed(wanted, text, grammar.check(text), random.Random(0)) == (text, [])


def test_the_number_of_calls_is_bounded(compiler):
    grammar = compiler.compile(offer("qwen_3", most=2).spec())
    assert [allows(grammar, FORMATS["qwen_3"].write(CALLS[1:] * count)) for count in (1, 2, 3)] == [True, True, False]


def test_a_rule_that_masks_cannot_express_is_checked_after(compiler):
    schema = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    grammar = compiler.compile(offer("plain", {"f": schema}).spec())
    with pytest.raises(AnswerError, match=r"call of 'f'.*ids"):
        grammar.check(FORMATS["plain"].write([("f", {"ids": [1, 1]})]))


@pytest.mark.parametrize("format_", ["plain", "qwen_3_5", "gemma_4"])
@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "string"}, "arguments are an object"),
        ({"properties": {"a": {"enum": []}}, "required": ["a"], "type": "object"}, "/properties/a"),
        ({"properties": {"a": {"pattern": "("}}}, "/properties/a"),
    ],
)
def test_a_bad_schema_is_refused_with_its_tool_and_its_place(compiler, format_, schema, words):
    with pytest.raises(ConstraintError, match=f"tool 'f': .*{words}"):
        compiler.compile(offer(format_, {"f": schema}).spec())


def an_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("format_", ["qwen_3_5", "glm_4_7", "deepseek_v4", "gemma_4"])
@pytest.mark.parametrize("longest", [9, 255, 1000, 4000])
@pytest.mark.parametrize("more", [{}, {"minLength": 3}, {"pattern": "^[^!]*$"}], ids=str)
def test_a_string_with_a_length_may_hold_markup_and_still_ends_at_its_tag(compiler, format_, longest, more):
    schema = an_object(a={"type": "string", "maxLength": longest} | more, b={"type": "integer"})
    grammar, write = compiler.compile(offer(format_, {"f": schema}, most=1).spec()), FORMATS[format_].write
    for text in ("<b>x</b>", "a\nb\n", "x" * min(longest - 1, 300)):
        assert grammar.admits(written := write([("f", {"a": text, "b": 1})]))
        assert grammar.check(written) == [ToolCall("f", {"a": text, "b": 1})]
    assert not grammar.admits(write([("f", {"a": "xyz", "ab": "zz", "b": 1})]))
    assert not grammar.admits(write([("f", {"a": "xyz"})]) + " So")
    assert "pattern" in more or not grammar.admits(write([("f", {"a": "x" * (longest + 1), "b": 1})]))
    with pytest.raises(AnswerError, match="maxLength"):
        grammar.check(write([("f", {"a": "<" * (longest + 1), "b": 1})]))


def test_many_tools_with_lengths_make_a_small_grammar(compiler):
    schema = an_object(**{f"a{size}": {"type": "string", "maxLength": size} for size in (100, 255, 500)})
    assert len(compiler.build(offer("qwen_3_5", {f"f{n}": schema for n in range(40)}).spec()).grammar) < 500_000


@pytest.mark.parametrize(
    ("format_", "schema", "arguments"),
    [
        ("qwen_3_5", an_object(a={"type": ["string", "array"], "items": {"type": "integer"}}), {"a": '["x"]'}),
        ("qwen_3_5", an_object(a={"type": ["string", "array"], "items": {"type": "integer"}}), {"a": [1]}),
        ("qwen_3_5", an_object(a={"type": "string"}), {"a": "[" * 2000}),
        ("glm_4_7", an_object(a={"type": "array", "items": {"type": "string"}}), {"a": ["</arg_value>"]}),
        (
            "qwen_3_5",
            {"anyOf": [an_object(k={"const": kind}, v={"type": kind}) for kind in ("integer", "string")]},
            {"k": "string", "v": "42"},
        ),
        (
            "gemma_4",
            an_object(**{"filter[a,b]": {}, "dc:title": {}, "B": {}}),
            {"B": [], "dc:title": {}, "filter[a,b]": 1},
        ),
    ],
)
def test_what_could_be_read_in_two_ways_is_read_in_the_one_that_fits(compiler, format_, schema, arguments):
    grammar, text = compiler.compile(offer(format_, {"f": schema}).spec()), FORMATS[format_].write([("f", arguments)])
    assert grammar.admits(text)
    assert grammar.check(text) == [ToolCall("f", arguments)]
