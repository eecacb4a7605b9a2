import datetime
import enum
import json
import math
import re
from functools import reduce
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic.json_schema import SkipJsonSchema

from maskloop import AnswerError, Choice, ConstraintError, Gbnf, Json, JsonSchema, Lark, Regex, StructuralTag, limits
from maskloop.grammar.spec.constraint import resolve
from tests.support.masks import allows

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["x", "y"]}


def tagged(schema, **options):
    content = {"type": "json_schema", "json_schema": schema, **options}
    return StructuralTag(
        {"type": "structural_tag", "format": {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"}}
    )


def nested(depth):
    return reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth - 1), {"type": "null"})


class Colour(enum.Enum):
    RED = "red"


class Tree(pydantic.BaseModel):
    colour: Colour
    children: list["Tree"]


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (POINT, ['{"x": 1, "y": -2}'], ['{"y": 1, "x": 2}', '{"x":1,"y":2}', '{"x": 1, "y": 2, "z": 3}']),
        (JsonSchema(json.dumps(POINT), extra_keys=True), ['{"x": 1, "y": 2, "z": 3}'], ['{"x": 1}']),
        (JsonSchema(POINT, whitespace="flexible"), ['{\n  "x":1,"y":2}'], ['{"x":' + " " * 33 + '1,"y":2}']),
        ({"type": "object", "required": ["a"]}, ['{"a": 1}', '{"a": 1, "b": 2}'], ["{}"]),
        ({"properties": {"m": {"type": "object"}}, "required": ["m", "a"]}, ['{"m": {"k": 1}, "a": 1}'], ['{"m": {}}']),
        (POINT | {"additionalProperties": True}, ['{"x": 1, "y": 2, "z": 3}'], ["{}"]),
        ({"type": "array", "prefixItems": [{"type": "null"}]}, ["[null]"], ["[null, 1]"]),
        ({"type": "object"}, ["{}", '{"any": [1]}'], ["[]"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[[]], []]"], ["[1]"]),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"type": "null"}}}, ["null"], ["1"]),
        ({"properties": {"$ref": {"const": {"$ref": "x"}}}, "required": ["$ref"]}, ['{"$ref": {"$ref": "x"}}'], ["{}"]),
        (Tree, ['{"colour": "red", "children": [{"colour": "red", "children": []}]}'], ['{"colour": "blue"']),
        (Literal[1, "a"], ["1", '"a"'], ["a"]),
        (Json(), ['{"a": [1, null]}', "2.5", '"é"'], ["{", "1 2"]),
        (Regex(r"\d{2}-.[.]\."), ["12-é.."], ["12-\n..", "12-aa.", "12-a.a"]),
        (Regex(r"\A(?P<n>\x41b){,2}\Z"), ["", "AbAb"], ["AAbZ", "AbAbAb"]),
        (pydantic.create_model("M", x=(float, math.inf)), ["{}", '{"x": 1.5}'], ["[]"]),
        (tagged({"type": "string", "enum": ["x"], "format": "id"}), ['<a>"x"</a>'], ['<a>"y"</a>']),
        (Choice(["C", "C++", 'a"b\\', "\x01f\n", "🌲"]), ["C", "C++", 'a"b\\', "\x01f\n", "🌲"], ["C+", ""]),
        (Gbnf('root ::= "\\x20bad" | "\\\\x20"'), [" bad", "\\x20"], ["bad"]),
        (Lark('start: "(" start ")" | WORD\nWORD: /[a-z]+/'), ["((ab))"], ["((ab)"]),
        (tagged({"format": "date", "not": {"const": "2030-01-01"}}), ['<a>"2030-01-02"</a>'], ['<a>"2030-01-01"</a>']),
        (tagged(POINT | {"additionalProperties": True}), [], ['<a>{"x": 1, "y": 2, "\\u0078": ""}</a>']),
        (Lark('start: "%json {" %json {"maxLength": 1} // %json {'), ['%json {"\\n"'], ['%json {"ab"']),
        (tagged({"schema": POINT}, max_whitespace_cnt=1), ['<a>{"x": 1,"y":2}</a>'], ['<a>{"x":  1,"y":2}</a>']),
        (tagged(POINT), ['<a>{"x": 1, "y": 2}</a>'], ['{"x": 1, "y": 2}', "<a>{" + " " * 33 + '"x":1,"y":2}</a>']),
    ],
)
def test_masks_admit_the_constraints_language(compile_, output, good, bad):
    grammar = compile_(output)
    assert [text for text in good + bad if allows(grammar, text)] == good


@given(st.lists(st.text(), min_size=1, max_size=4), st.text(max_size=2))
def test_a_choice_admits_exactly_its_options(compile_, options, other):
    grammar = compile_(Choice(options))
    assert all(allows(grammar, option) for option in options)
    assert allows(grammar, other) == (other in options)


def cyclic():
    schema = {"type": "array"}
    schema["items"] = schema
    return schema


REFUSALS = [
    (JsonSchema('{"type": "string"} {}'), "more than one JSON value"),
    (JsonSchema('{type: "string"}'), "not valid JSON: Expecting property name"),
    (JsonSchema(""), "not valid JSON"),
    (JsonSchema("[]"), "a schema is a JSON object"),
    (JsonSchema('{"type": "string", "type": "null"}'), "key 'type' two values"),
    (JsonSchema('{"maximum": NaN}'), "at /maximum: nan is not a JSON number"),
    (JsonSchema(b'{"title": "\xff"}'), "not valid UTF-8"),
    (JsonSchema('{"const": "\\ud800"}'), "not valid UTF-8"),
    (JsonSchema("[" * 500_000), "limit of 128 levels"),
    (JsonSchema('{"const": ' + "1" * 5000 + "}"), "too many digits"),
    ({"const": 10**5000}, "too many digits"),
    (nested(129), "limit of 128 levels"),
    (cyclic(), "limit of 128 levels"),
    (reduce(lambda inner, _: {"anyOf": [inner] * 10}, range(30), {}), "limit of 1 MiB"),
    ({"title": "é" * (limits.MIB // 2)}, "limit of 1 MiB"),
    ({"default": datetime.date(2030, 1, 1)}, "at /default: a date is not a JSON value"),
    ({"properties": {1: {}}}, "the key 1 is not a string"),
    ({"properties": {"a/b": {"type": "text"}}}, "at /properties/a~1b/type: it must be one of object,"),
    ({"properties": {"a": {"enum": []}}}, 'at /properties/a: "enum" is empty'),
    ({"type": "integer", "minimum": 5, "maximum": 2}, "no value can match"),
    ({"type": "string", "pattern": "(a"}, "doesn't compile"),
    ({"$ref": "other.json#/Unit"}, "nothing is fetched"),
    ({"$ref": "#/$defs/missing"}, "names no part of this schema"),
    ({"$ref": "#"}, "lead back to each other"),
    ({"properties": {"a": {"$ref": "#"}}, "required": ["a"], "type": "object"}, "matches nothing"),
    (JsonSchema(False), "at the root: no value can match"),
    (JsonSchema({}, whitespace="loose"), '"fixed" or "flexible"'),
    (Regex("(a"), "doesn't compile"),
    (Regex("a\0"), "NUL character at position 1"),
    (Regex("(" * 129 + "a" + ")" * 129), "limit of 128 levels"),
    (Regex("a" * (limits.MIB + 1)), "limit of 1 MiB"),
    (Regex(r"[^\s\S]"), "matches nothing"),
    (Gbnf('root ::= "a" root'), "matches nothing"),
    (Gbnf('start ::= "a"'), '"root" is not found'),
    (Gbnf("root ::= " + "(" * 129 + '"a"' + ")" * 129), "limit of 128 levels"),
    (Lark("start: missing"), "unknown name 'missing'"),
    (Lark('start: %json {"type": "array", "uniqueItems": true}'), "can't be enforced inside"),
    (tagged({"type": "array", "uniqueItems": True}), "uniqueItems at /uniqueItems can't be enforced"),
    (tagged({"type": "string"}, style="qwen_xml"), '"style": "qwen_xml", for which xgrammar drops rules'),
    (tagged({"type": "object"}, any_order=True), '"any_order": true'),
    (StructuralTag({"format": {"json_schema": {"uniqueItems": True}}}), "uniqueItems can't be"),
    (StructuralTag({"format": {"type": "regex", "pattern": "a^b"}}), "the regex matches nothing"),
    (Lark('start: %json {"maximum": 1e999}'), "inf is not a JSON number"),
    ({"name": "point", "schema": json.dumps(POINT)}, "at /schema: this looks like a wrapper"),
    (Path("point.json"), "pass JsonSchema(path.read_bytes())"),
    (Literal[Colour.RED], "make it a StrEnum"),
    (enum.Enum("Corner", {"TOP": (0, 1)}), "give the enum plain values"),
    (pydantic.create_model("M", x=(SkipJsonSchema[int], ...)), "M hides a required field"),
    (Regex("a(?<"), "at position"),
    (Lark("start: %json {oops}"), "after %json is not valid JSON"),
    (StructuralTag({"format": {"type": "nonsense"}}), "not recognized"),
    (Choice([]), "no options"),
    (Choice("yes"), "list of strings"),
    (Choice(["a", 1]), "option 1 is not a string"),
    (r"\d+", "wrap it in"),
    (Json, "pass Json(...)"),
    (object(), "a type that Pydantic can describe"),
]


@pytest.mark.parametrize(("output", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_a_bad_constraint_is_refused_with_its_cause(compile_, output, reason):
    with pytest.raises(ConstraintError, match=re.escape(reason)):
        compile_(output)


def test_constraints_at_the_limits_work(compile_):
    text = "[" * 127 + "null" + "]" * 127
    grammar = compile_(nested(128))
    assert allows(grammar, text)
    grammar.check(text)
    assert allows(compile_({"type": "null", "title": "[" * (limits.MIB - 26)}), "null")
    assert allows(compile_(Regex(r"\([(]" * 200)), "((" * 200)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_schema_means_the_same_as_a_dict_as_text_and_as_saved_bytes(encoding, mark):
    schema = POINT | {"title": "é🌲"}
    text = mark + json.dumps(schema, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert resolve(schema) == resolve(JsonSchema(text)) == resolve(JsonSchema(text.encode(encoding)))


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "point", "strict": True, "schema": POINT},
        {"type": "json_schema", "json_schema": {"name": "point", "schema": POINT}},
        {"type": "json_schema", "name": "point", "schema": POINT},
        {"type": "function", "function": {"name": "point", "description": "", "parameters": POINT}},
        {"name": "point", "input_schema": POINT, "cache_control": {}},
        {"name": "point", "inputSchema": POINT, "outputSchema": {}, "annotations": {}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "point", "schema": POINT}}},
    ],
)
def test_a_wrapper_means_the_schema_inside_it(wrapper):
    assert resolve(wrapper) == resolve(JsonSchema(json.dumps(wrapper))) == resolve(POINT)
    assert resolve({"type": "null", "schema": POINT}) != resolve(POINT)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 2]", "[1, 1]", 'the root breaks "uniqueItems"'),
        ({"properties": {"a": {"not": {"const": 1}}}}, '{"a": 2}', '{"a": 1}', '/a breaks "not"'),
        ({"type": "number", "multipleOf": 0.01}, "19.99", "19.995", "multipleOf"),
        ({"type": "string", "format": "date"}, '"2032-02-29"', '"2031-02-29"', "format"),
        ({"type": "string", "format": "date-time"}, '"2031-01-01T00:00:00Z"', '"2031-02-30T00:00:00Z"', "format"),
        ({"type": "string", "format": "uri"}, '"a:b"', '"no scheme"', "format"),
        ({"type": "integer", "minimum": 1, "exclusiveMaximum": 3}, "2", "3", "exclusiveMaximum"),
        ({"patternProperties": {"^x": {"type": "null"}}}, '{"x": null}', '{"x": 1}', "/x breaks"),
        (
            {"patternProperties": {"^x": {}}, "additionalProperties": False},
            '{"x": 1}',
            '{"y": 1}',
            "at /y is not allowed",
        ),
        ({"type": "string"}, '"\\ud83c\\udf32"', '"\\ud83c"', "not usable JSON"),
        ({"type": "number"}, "1e308", "1e309", "not usable JSON"),
    ],
)
def test_the_final_check_holds_an_answer_to_its_rules_whatever_the_masks_did(compile_, schema, good, bad, reason):
    grammar = compile_(schema)
    grammar.check(good)
    with pytest.raises(AnswerError, match=reason) as caught:
        grammar.check(bad)
    assert caught.value.text == bad


def test_a_pattern_that_backtracks_for_ever_fails_the_check(compile_, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.01)
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "string",
        "pattern": r"^(a|aa)+(?<!aa)!$",
    }
    with pytest.raises(AnswerError, match="simplify the pattern"):
        compile_(schema).check('"' + "a" * 80 + '!"')


def test_pydantic_has_the_last_word():
    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def even(cls, n):
            assert n % 2 == 0, "odd"
            return n

    assert resolve(Even).value('{"n": 2}') == Even(n=2)
    with pytest.raises(AnswerError, match="odd"):
        resolve(Even).value('{"n": 3}')


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=20,
    )
)
def test_a_schema_is_written_as_compact_json(value):
    size = enum.IntEnum("Size", "SMALL").SMALL
    schema = {"const": value, "default": [size, enum.StrEnum("Colour", "RED").RED]}
    assert resolve(schema).spec.text == json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
