"""Keys in any order. The oracle lists every valid text, with `itertools` and `jsonschema`."""

import json
import random
from itertools import permutations, product
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from maskloop import ConstraintError, JsonSchema, Lark
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.compile.lowering import lower
from maskloop.grammar.protocol import BYTES, Vocabulary
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.tools.formats import FORMATS
from maskloop.grammar.tools.offer import Offer
from tests.support import generated
from tests.support.masks import allows, open_tokens, wander

ONE, TEXT, NOTHING = {"const": 1}, {"const": "x"}, {"type": "integer", "minimum": 2, "maximum": 1}
LAX = {"extra_keys": True, "whitespace": "flexible"}
(STOP,) = BYTES.stop_ids


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


FINITE = {
    "optional": record(a=ONE, ab=TEXT, b=ONE),
    "mixed": record("ab", "c", a=ONE, ab=TEXT, b=ONE, c=ONE),
    "required": record("a", "ab", "c", a=ONE, ab=TEXT, c=ONE),
    "impossible key": record(a=ONE, ab=NOTHING, b=ONE),
    "at least one": record(a=ONE, ab=TEXT, b=ONE) | {"minProperties": 1},
    "at least three": record(a=ONE, ab=TEXT, b=ONE, c=NOTHING, é=ONE) | {"minProperties": 3},
    "two or three": record("b", a=ONE, ab=TEXT, b=ONE, c=ONE) | {"minProperties": 2, "maxProperties": 3},
    "at most two": record("c", a=ONE, ab=TEXT, c=ONE) | {"maxProperties": 2},
    "any of": {"anyOf": [record(a=ONE, b=ONE), record("c", a=ONE, ab=TEXT, c=ONE), record(ab=ONE, b=TEXT)]},
    "one of": {"oneOf": [record(a=ONE, b=ONE, ab=TEXT), record(a=ONE, c=ONE)]},
}


def valid_objects(schema, *, any_order=False):
    validator, required = Draft202012Validator(schema), schema.get("required", [])
    for size in range(5):
        for keys in permutations(["a", "ab", "b", "c", "é"], size):
            if any_order or [key for key in keys if key in required] == required:
                objects = (dict(zip(keys, values, strict=True)) for values in product([1, "x"], repeat=size))
                yield from filter(validator.is_valid, objects)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def assert_exact(spec, texts, *, spaced=False):
    """Holds masks, moves and costs to the texts, with tokens that cross every boundary."""
    rng, texts, left = random.Random(0), [text.encode() for text in texts], {}
    for text in texts:
        for end in range(len(text) + 1):
            left[text[:end]] = min(left.get(text[:end], len(text)), len(text) - end)
    pieces = {
        text[(start := rng.randrange(len(text))) : start + rng.choice([2, 3, 4, 6, 12, 30])]
        for text in rng.choices(texts, k=400)
    }
    tokens = list(BYTES.tokens)
    for piece in sorted(pieces.difference(tokens)):
        # xgrammar drops a token along with a refused one that sorts just before it and occurs anywhere inside it.
        if not any(other[:1] == piece[:1] and piece.find(other) > 0 for other in tokens):
            tokens.append(piece)
    grammar = Compiler(Vocabulary(tokens, BYTES.stop_ids)).compile(spec)
    tried = [t for t, piece in enumerate(tokens) if piece and not (spaced and piece in b" \t\r\n\\")]
    matcher, start = grammar.matcher(), grammar.parser().start
    for prefix in rng.sample(sorted(left), min(len(left), 250)):
        matcher.rollback(len(matcher.tokens))
        assert all(map(matcher.accept, prefix)), prefix
        expected = {tokens[t] for t in tried if prefix + tokens[t] in left}
        assert {tokens[t] for t in set(open_tokens(matcher)).intersection(tried)} == expected, prefix
        assert {tokens[t] for t in tried if matcher.admits(tokens[t])} == expected, prefix
        assert matcher.complete == (not left[prefix])
        assert start.after_text(prefix).cost == left[prefix], prefix


@pytest.mark.parametrize("name", FINITE)
def test_masks_and_costs_are_those_of_the_valid_texts(name):
    assert_exact(resolve(FINITE[name]).spec, map(dumps, valid_objects(FINITE[name])))


@pytest.mark.parametrize("name", FINITE)
def test_the_laxest_settings_let_required_keys_come_in_any_order(name):
    texts = [dumps(value).replace(" ", "") for value in valid_objects(FINITE[name], any_order=True)]
    assert_exact(resolve(JsonSchema(FINITE[name], **LAX)).spec, texts, spaced=True)


@pytest.mark.parametrize("format_", ["qwen_3", "qwen_3_5", "glm_4_7", "deepseek_v4", "gemma_4"])
@pytest.mark.parametrize("name", ["optional", "mixed", "any of"])
def test_a_tools_arguments_come_in_any_order(format_, name, monkeypatch):
    monkeypatch.setattr("maskloop.grammar.tools.formats.sorted", lambda keys, key: keys, raising=False)
    form = FORMATS[format_]
    calls = [form.write([("f", value)]) for value in valid_objects(FINITE[name])]
    leads = ["".join(spaces) for count in range(3) for spaces in product(" \n", repeat=count)]
    ends = {"", "" if form.closing else form.between}
    spec = Offer(format_, {"f": resolve(FINITE[name]).spec}, True, 1, None).spec()
    assert_exact(spec, [lead + call + end for lead in leads for call in calls for end in sorted(ends)])


def test_each_object_of_an_array_or_a_nest_has_its_own_keys():
    inner = record(a=ONE, b=ONE)
    schema = record(a=inner, b={"type": "array", "items": inner, "maxItems": 2})
    objects = list(valid_objects(inner))
    arrays = [list(items) for count in range(3) for items in product(objects, repeat=count)]
    members = {"a": objects, "b": arrays}
    orders = [keys for count in range(3) for keys in permutations("ab", count)]
    values = [dict(zip(keys, each, strict=True)) for keys in orders for each in product(*map(members.get, keys))]
    assert_exact(resolve(schema).spec, map(dumps, values))


def test_a_long_answer_still_knows_its_keys_after_a_rollback_to_its_start(compile_):
    matcher = compile_(record(a=ONE, b={"type": "array", "items": record(a=ONE, b=ONE)})).matcher()
    text = dumps({"a": 1, "b": [{"b": 1, "a": 1}] * 400}).encode()
    assert all(map(matcher.accept, text[:-2]))
    assert (matcher.admits(b"]}"), matcher.admits(b"],")) == (True, False)
    matcher.rollback(len(matcher.tokens) - text.index(b","))
    assert (matcher.admits(b', "b"'), matcher.admits(b', "a"')) == (True, False)


def no_key_twice(pairs):
    declared = [key for key, _ in pairs if key in ("a", "b", "next")]
    assert len(set(declared)) == len(declared)
    return dict(pairs)


@pytest.mark.parametrize("settings", [{}, LAX])
@pytest.mark.parametrize("closed", [True, False])
def test_a_recursive_schema_ends_at_its_cost_from_anywhere(compile_, settings, closed):
    onward = {"anyOf": [{"$ref": "#"}, {"const": "a constant that is longer than any object"}]}
    schema = record("a", "next", a=ONE, b={"type": "string"}, next=onward) | {"additionalProperties": not closed}
    grammar, rng = compile_(JsonSchema(schema, **settings)), random.Random(0)
    for text in filter(None, (wander(grammar, rng) for _ in range(25))):
        written = text.encode()[: rng.randrange(len(text))]
        state = grammar.parser().start.after_text(written)
        for left in reversed(range(state.cost)):
            written += bytes([state.cheapest])
            state = state.after(state.cheapest)
            assert state.cost == left
        for each in (text, written):
            Draft202012Validator(schema).validate(json.loads(each, object_pairs_hook=no_key_twice))


@pytest.mark.parametrize("settings", [{}, LAX])
def test_masks_and_the_closing_parser_agree_on_generated_schemas(compile_, settings):
    free = 0
    for seed in range(100):
        rng = random.Random(seed)
        try:
            grammar = compile_(JsonSchema(generated.schema(rng), **settings))
        except ConstraintError:
            continue
        free += bool(grammar.listing.objects)
        state, matcher = grammar.parser().start, grammar.matcher()
        text = wander(grammar, rng, 80) if grammar.listing.objects else None
        for byte in (text or "").encode():
            assert set(state.next_bytes) == {token for token in open_tokens(matcher) if token < 256}, (seed, text)
            assert not state.cost or state.after(state.cheapest).cost == state.cost - 1, (seed, text)
            assert matcher.accept(byte)
            state = state.after(byte)
    assert free > 5


def test_optional_keys_may_follow_undeclared_ones(compile_):
    grammar = compile_(record("b", a=ONE, b=ONE) | {"additionalProperties": True})
    assert allows(grammar, '{"b": 1, "z": {"a": 1}, "a": 1, "aa": 1}')
    assert not allows(grammar, '{"a": 1, "b": 1, "z": 1, "a": 1}')
    assert not allows(grammar, '{"z": 1, "b": 1}')


def test_a_key_is_used_however_it_was_spelt(compile_):
    grammar = compile_(JsonSchema({"properties": {"é": ONE, "a": ONE}}, **LAX))
    assert grammar.admits('{"a" : 1 ,\n"\\u00e9":1}')
    for first, second in [("é", "\\u00e9"), ("\\u00e9", "é"), ("é", "\\u00E9"), ("a", "\\u0061")]:
        assert not grammar.admits(f'{{"{first}": 1, "{second}": 1}}')


def test_a_key_cannot_come_twice_by_being_undeclared_in_another_branch(compile_):
    schema = {"anyOf": [record("a", "b", a=ONE, b=ONE), {"type": "object", "required": ["c"]}]}
    assert not allows(compile_(JsonSchema(schema, **LAX)), '{"a": 1, "a": 1}')


def test_a_strings_length_still_decides_which_keys_may_follow(compile_):
    short, long = {"type": "string", "maxLength": 4}, {"type": "string", "minLength": 5}
    for schema in (record(a=short, b=ONE), {"anyOf": [record(a=short, b=ONE), record(a=long, b=ONE, c=ONE)]}):
        grammar = compile_(schema)
        assert allows(grammar, dumps({"b": 1, "a": '",\\'}))
        assert not after(grammar, '{"b": 1, "a": "').accept_string(b'x\\"",')
        assert after(grammar, '{"b": 1, "a": "').accept_string(b'xxxxx",') == ("anyOf" in schema)


def test_a_string_may_hold_what_looks_like_a_key(compile_):
    grammar = compile_(record(a={"type": "string"}, b=ONE))
    assert allows(grammar, dumps({"b": 1, "a": '", "b": 1, "a": {"'}))


@pytest.mark.parametrize(
    "schema", [record("a", "b", a=ONE, b=NOTHING), record(a=ONE, b=NOTHING, c=NOTHING) | {"minProperties": 2}]
)
def test_a_count_that_only_a_repeated_key_could_reach_is_refused(compile_, schema):
    with pytest.raises(ConstraintError):
        compile_(JsonSchema(schema, **LAX))


class Cat(BaseModel):
    age: int = 0
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    name: str = ""
    kind: Literal["dog"]


def test_a_discriminator_comes_before_every_optional_key(compile_):
    grammar = compile_(Annotated[Cat | Dog, Field(discriminator="kind")])
    assert allows(grammar, '{"kind": "cat", "lives": 1, "age": 2}')
    assert not allows(grammar, '{"age": 2, "kind": "cat"}')


def test_a_schema_inside_lark_keeps_its_order(compile_):
    grammar = compile_(Lark(f"start: %json {dumps(FINITE['optional'])}"))
    texts = ['{"a": 1, "b": 1}', '{"b": 1, "a": 1}', '{"a": 1, "a": 1}']
    assert list(map(grammar.admits, texts)) == [True, False, False]


def test_only_an_object_with_several_orders_has_its_keys_remembered(compile_):
    assert not compile_(FINITE["required"]).listing.objects
    assert not compile_(record(a=ONE)).listing.objects


@pytest.mark.parametrize("settings", [{}, LAX])
def test_a_grammar_grows_in_step_with_its_keys(settings):
    def size(count):
        names = [f"key{number}" for number in range(count)]
        return len(
            lower(resolve(JsonSchema(record(*names[::2], **dict.fromkeys(names, ONE)), **settings)).spec).grammar
        )

    assert size(400) < 12 * size(40)


PERSON = record("name", age=ONE, city=TEXT, country=TEXT, name=TEXT)


def after(grammar, text):
    recogniser = grammar.recogniser([])
    assert recogniser.accept_string(text.encode())
    return recogniser


@pytest.mark.parametrize(
    ("text", "forced"),
    [
        ('{"name": "x", "age": 1, "city": "x",', ' "country": "x"}'),
        ('{"name": "x", "city": "x", "c', 'ountry": "x"'),
        ('{"name": "x", "city": "x", "country": "x", "age": ', "1}"),
        ('{"name": "x", "city": "x"', ""),
    ],
)
def test_forced_text_leaves_out_the_keys_that_were_used(compile_, text, forced):
    assert after(compile_(PERSON), text).find_jump_forward_string() == forced


@pytest.mark.parametrize(
    ("text", "likely"),
    [
        ("{", b'"age":'),
        ('{"c', b'ity":'),
        ('{"city"', b":"),
        ('{"city": "', b""),
        ('{"city": "x"', b""),
        ('{"age": 1,', b""),
        ('{"city": "x", "age": 1, ', b'"country":'),
        ('{"name": "x"}', b""),
    ],
)
def test_the_first_unused_key_in_the_schema_is_the_one_to_draft(compile_, text, likely):
    recogniser = after(compile_(PERSON), text)
    assert recogniser.likely_key() == likely
