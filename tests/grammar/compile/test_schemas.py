"""Drafts, references, defaults and limits. tests/grammar/compile/test_soundness.py covers the keywords together."""

import json
import re

import pytest

from maskloop import AnswerError, ConstraintError, JsonSchema
from maskloop.grammar.compile.lowering import lower
from maskloop.grammar.spec.constraint import resolve
from tests.support.masks import allows

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, NULL = {"type": "integer"}, {"type": "null"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def lowered(schema):
    return lower(resolve(schema).spec)


def tree(anchor, reference):
    """The outer schema tightens every level of the inner one."""
    inner = {"$id": "inner", "type": "array", "items": reference, **anchor}
    return {"$id": "https://example.org/outer", "$ref": "inner", "maxItems": 1, "$defs": {"inner": inner}, **anchor}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (DRAFT_4 | {"$ref": "#n", "definitions": {"n": {"id": "#n", **NULL}}}, [None], [1]),
        (DRAFT_7 | {"$ref": "#/definitions/n", "maximum": 1, "definitions": {"n": INTEGER}}, [2], [None]),
        ({"items": [NULL], "additionalItems": INTEGER}, [[None, 1]], [[1], [None, None]]),
        (record(a=NULL, b=NULL) | {"dependencies": {"a": ["b"]}}, [{"b": None}, {}], [{"a": None}]),
        ({"$ref": "#n", "$defs": {"n": {"$anchor": "n", **NULL}}}, [None], [1]),
        (
            {"$id": "urn:a", "$ref": "urn:b#/$defs/n", "$defs": {"b": {"$id": "urn:b", "$defs": {"n": NULL}}}},
            [None],
            [1],
        ),
        ({"items": {"id": "stray", "$ref": "#/parts/n"}, "parts": {"n": NULL}}, [[None]], [[1]]),
        (tree({"$dynamicAnchor": "t"}, {"$dynamicRef": "#t"}), [[[[]]]], [[[[], []]]]),
        (tree({"$recursiveAnchor": True}, {"$recursiveRef": "#"}), [[[[]]]], [[[[], []]]]),
        (NULL | {"$defs": {"unused": {"$ref": "https://example.org/a"}}}, [None], [1]),
        # Schemas in use mix drafts, repeat ids, and have malformed parts that nothing refers to.
        (DRAFT_7 | {"$ref": "#n", "$defs": {"n": {"$anchor": "n", **NULL}}}, [None], [1]),
        (NULL | {"$defs": {"unused": {"$schema": 1, "$id": 2, "$anchor": [], "properties": 3}}}, [None], [1]),
        (
            {"$id": "a", "type": "array", "items": {"$ref": "#"}, "$defs": {"b": {"$id": "b", "not": {"$id": "a"}}}},
            [[[]]],
            [[1]],
        ),
        ({"$ref": "#%C3%A9", "$defs": {"n": {"$id": "#é", **NULL}}}, [None], [1]),
        ({"$ref": "#/$defs/100%25/anyOf/1", "$defs": {"100%": {"anyOf": [INTEGER, NULL]}}}, [None], [1]),
        (INTEGER | {"nullable": True, "minimum": 1, "format": "int32"}, [None, 2**40], [0]),
        ({"allOf": [INTEGER], "nullable": True}, [None, 1], ["a"]),
        ({"type": "string", "nullable": True, "enum": ["a"]}, ["a"], [None]),
        ({"enum": [1, "a", "abc", [1], {"k": 2.5}], "maxLength": 1, "maxItems": 0}, [1, "a", {"k": 2.5}], ["abc", [1]]),
        ({"type": "string", "format": "email", "maxLength": 5}, ["a@b.c"], ["ab@c.d"]),
        # What masks leave out by default.
        ({"properties": {"a": NULL}}, [{}, {"a": None}], [1, {"b": 1}]),
        ({"anyOf": [{}, NULL]}, [1, None, {"b": 1}], []),
        ({"type": ["string", "null"], "allOf": [{"minLength": 1}]}, ["a", None], [""]),
        ({"allOf": [record(b=NULL), record(a=NULL)]}, [{"b": None, "a": None}, {"a": None, "b": None}], [{"c": 1}]),
        ({"oneOf": [record("a", a=NULL), record("b", b=NULL)]}, [{"a": None}], [{"a": None, "b": 1}]),
        (record(a=NULL) | {"patternProperties": {"^x": INTEGER}}, [{"a": None, "x1": 1}], [{"y": 1}, {"x": None}]),
        (record(a=NULL) | {"minProperties": 2}, [{"a": None, "b": 1}], [{"a": None}]),
        (record(a=NULL) | {"not": {"propertyNames": {"const": "a"}}}, [{"a": None}], []),
        (record(a=NULL) | {"not": {"properties": {"a": {}}, "additionalProperties": False}}, [{"b": 1}], [{}]),
        ({"patternProperties": {"^x$": NULL}, "minProperties": 1}, [{"x": None}], [{"y": None}]),
        ({"patternProperties": {"^x{1,3000}$": NULL}}, [{"xx": None}], [{"x": 1}, {"y": None}]),
        (record(free=record()), [{"free": {"a": 1}}], []),
        (record(), [{}], [{"a": 1}]),
        (
            {"oneOf": [record("a", a=NULL, d=record(x=NULL)), record("b", b=NULL, d=record(y=NULL))]},
            [{"a": None, "d": {"x": None}}],
            [{"a": None, "d": {"y": 1}}],
        ),
        (
            record(d={"type": "object"}) | {"if": record(d=record(x=NULL)), "then": {"required": ["d"]}},
            [{"d": {"other": 1}}],
            [{}],
        ),
        ({"type": "number", "minimum": 0, "maximum": 1}, [0.5, 1], [8e-5, -0.0]),
        ({"type": "number", "minimum": 1e300, "maximum": 3e300}, [1e300, 2 * 10**300], [9e299, 4 * 10**300]),
        (INTEGER, [10**63], [10**64, 1.0]),
    ],
)
def test_masks_admit_what_a_schema_means(compile_, schema, good, bad):
    grammar = compile_(schema)
    assert [json.dumps(v) for v in good + bad if allows(grammar, json.dumps(v))] == list(map(json.dumps, good))


def test_other_keys_wait_for_the_declared_ones_unless_the_layout_is_free(compile_):
    schema, text = record("a", a=NULL), '{"z": 1, "a": null}'
    assert not allows(compile_(JsonSchema(schema, extra_keys=True)), text)
    assert allows(compile_(JsonSchema(schema, extra_keys=True, whitespace="flexible")), text)


@pytest.mark.parametrize(
    ("schema", "pointers"),
    [
        (record(t={"type": "array", "uniqueItems": True}), ["/properties/t/uniqueItems"]),
        ({"type": "array", "uniqueItems": True, "maxItems": 1}, []),
        (record(t={"uniqueItems": True, "allOf": [False]}), []),
        ({"not": {"$ref": "#/$defs/u"}, "$defs": {"u": {"uniqueItems": True}}}, ["/not"]),
        ({"type": "string", "format": "uri", "maxLength": 2083}, ["/maxLength"]),
        ({"type": "string", "pattern": r"(a)\1"}, ["/pattern"]),
        (INTEGER | {"multipleOf": 99991}, ["/multipleOf"]),
        ({"type": "object", "minProperties": 2}, ["/minProperties"]),
        (record() | {"dependentRequired": {f"k{n}": [f"v{n}"] for n in range(40)}}, ["/dependentRequired"]),
        ({"oneOf": [record(f"k{n}", **{f"{k}{n}": NULL for k in "klmno"}) for n in range(100)]}, []),
        ({"oneOf": [{"const": n, "title": ""} for n in range(3000)]}, []),
        ({"oneOf": [record("tag", tag={"const": n}, x=INTEGER) for n in range(300)]}, []),
    ],
)
def test_only_the_rules_that_masks_miss_are_listed(schema, pointers):
    result = lowered(schema)
    assert [rule.pointer for rule in result.checked_after] == pointers
    assert not set(result.checked_after) & set(result.enforced)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (record("a", a=record("b", b={"minLength": 3, "maxLength": 1, "type": "string"})), "/a/properties/b: "),
        (record("a") | {"additionalProperties": False}, "'a' is required and also forbidden"),
        ({"type": "string", "pattern": "^a+$", "format": "date"}, 'its rules ("type", "pattern", "format")'),
        (INTEGER | {"minimum": 1, "maximum": 6, "multipleOf": 7}, "no value can match"),
        ({"properties": {"a": {"required": True}}}, "at /properties/a/required: it must be a list of keys"),
        ({"properties": {"a": "string"}}, 'at /properties/a: a schema is a JSON object, not "string"'),
        ({"anyOf": [NULL, {"$ref": "#"}]}, "lead back to each other"),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, "nothing is fetched"),
        ({"$ref": "http://[", "$id": "a:b"}, "is not a URI"),
        ({"$id": "a:b", "$defs": {"d": {"$id": "http://["}}}, "at /$defs/d: 'http://[' is not a URI"),
        *(
            ({"title": "T", "allOf": [{"$ref": target}]}, f"""at /allOf/0: "$ref" is '{target}', which names no part""")
            for target in ("#/allOf/1", "#/allOf/-1", "#/allOf/x", "#/title", "#/title/0", "#anchor", "#a/b")
        ),
        ({"$ref": "#n", "$defs": {"a/b": {"$anchor": "n", "minItems": "1"}}}, "at /$defs/a~1b/minItems: it must be"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "draft 3 is not supported"),
        ({"pattern": "[[:alpha:]]"}, "at /pattern: the pattern '[[:alpha:]]' doesn't compile: [:alpha:] is a POSIX"),
        ({"exclusiveMinimum": True}, 'there is no "minimum"'),
    ],
)
def test_a_refusal_names_the_place_and_the_cause(schema, reason):
    with pytest.raises(ConstraintError, match=re.escape(reason)):
        lowered(schema)


@pytest.mark.parametrize(
    ("schema", "warning"),
    [
        (DRAFT_7 | {"$ref": "#/d", "maximum": 1, "d": {}}, '"maximum" has no effect, since this draft ignores it'),
        ({"anyOf": [{"pattern": f"^...{n}$"} for n in range(201)]}, "at /anyOf: masks will be slow"),
        (record(a=INTEGER | {"enum": ["1"]}), "at /properties/a: no value can match all of its rules"),
        ({"oneOf": [record(a=NULL), record(b=NULL)]}, "its branches overlap"),
        ({"then": NULL}, 'it needs "if"'),
        (record() | {"requried": ["a"]}, 'did you mean "required"?'),
        ({"name": "string", "age": "integer"}, "it allows any JSON"),
        ({"pattern": "^[A-Z].*$", "maxLength": 255}, "at /pattern: masks will be slow"),
    ],
)
def test_what_may_surprise_is_a_warning(schema, warning):
    assert warning in "\n".join(lowered(schema).warnings)
    assert not lowered(record("a", a={"type": "string", "maxLength": 50_000, "x-max": 1, "title": "A"})).warnings


def test_a_rule_inside_an_unmasked_one_is_not_called_enforced():
    result = lowered({"type": "array", "not": {"uniqueItems": True, "minItems": 1}})
    assert [rule.pointer for rule in result.enforced] == ["/type"]


def test_the_final_check_of_a_recursive_union_visits_each_value_once(compile_):
    union = {"oneOf": [record("tag", inner={"$ref": "#"}, tag={"const": n}) for n in range(12)]}
    good, bad = ('{"inner": ' * 30 + leaf + ', "tag": 11}' * 30 for leaf in ('{"tag": 3}', "{}"))
    compile_(union).check(good)
    with pytest.raises(AnswerError, match=f'at {"/inner" * 30} breaks "required"'):
        compile_(union).check(bad)


def test_a_grammar_grows_no_faster_than_its_schema():
    def keys(count):
        return record(**{f"key {n}": NULL for n in range(count)})

    assert len(lowered(keys(2000)).grammar) < 12 * len(lowered(keys(200)).grammar)
    assert len(lowered({"type": "array", "items": {"maxLength": 2**53}, "maxItems": 2**53}).grammar) < 20_000
