"""Generated schemas, with the stock `jsonschema` as the oracle. Set SCHEMAS to try more of them."""

import itertools
import json
import math
import os
import random
from decimal import Decimal
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonpointer import resolve_pointer
from jsonschema import Draft202012Validator
from jsonschema.validators import extend

from maskloop import ConstraintError, JsonSchema
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.spec.constraint import resolve
from tests.support import generated
from tests.support.masks import allows, passes, wander

SCHEMAS = int(os.environ.get("SCHEMAS", "400"))
IN_PLACE = {"allOf", "anyOf", "oneOf", "if", "$ref", "dependentSchemas"}


@pytest.fixture(scope="module")
def compiler(vocabulary):
    return Compiler(vocabulary)


def without(schema, rules):
    """The oracle, but these rules always hold wherever failing them would count against the value."""
    strict = Draft202012Validator(schema)
    waived = {(id(resolve_pointer(schema, rule.pointer.rpartition("/")[0])), rule.keyword) for rule in rules}

    def holds(validator, node, value):
        return next(validator.descend(value, node), None) is None

    def keyword(name, validator, argument, value, node):
        # What has been evaluated depends on which subschemas hold, and a waived rule can change that.
        if (id(node), name) in waived or (rules and name.startswith("unevaluated") and node.keys() & IN_PLACE):
            return
        if name == "if":
            yield from validator.descend(value, node.get("then" if holds(strict, argument, value) else "else", True))
        elif name == "oneOf" and sum(holds(strict, branch, value) for branch in argument) < 2:
            yield from strict.VALIDATORS["anyOf"](validator, argument, value, node)
        else:
            judge = strict if name in ("not", "contains", "oneOf") else validator
            yield from strict.VALIDATORS[name](judge, argument, value, node) or ()

    return extend(Draft202012Validator, {name: partial(keyword, name) for name in strict.VALIDATORS})(schema)


def orders(value):
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(orders, value))]
    if isinstance(value, dict):
        choices = itertools.product(*map(orders, value.values()))
        return [dict(order) for inner in choices for order in itertools.permutations(zip(value, inner, strict=True))]
    return [value]


@pytest.mark.parametrize("batch", range(4))
def test_random_walks_end_in_valid_text_or_break_only_a_listed_rule(compiler, batch):
    exact = 0
    for seed in range(batch, SCHEMAS, 4):
        rng = random.Random(seed)
        schema = generated.schema(rng)
        oracle = Draft202012Validator(schema)
        spec = resolve(JsonSchema(schema, extra_keys=seed % 3 > 0, whitespace=rng.choice(["fixed", "flexible"]))).spec
        try:
            lowered = compiler.build(spec)
        except ConstraintError:
            continue
        grammar, lenient = (
            compiler.load(spec, lowered.grammar, repairable=False),
            without(schema, lowered.checked_after),
        )
        for text in filter(None, (wander(grammar, rng) for _ in range(12))):
            valid = oracle.is_valid(json.loads(text))
            assert passes(grammar, text) == valid, (seed, schema, text)
            assert valid or lenient.is_valid(json.loads(text)), (seed, schema, text, lowered.checked_after)
            exact += not lowered.checked_after
    assert exact > SCHEMAS


@pytest.mark.parametrize("batch", range(4))
def test_a_value_is_accepted_in_some_order_of_its_keys_exactly_if_it_is_valid(compiler, batch):
    valid = 0
    for seed in range(batch, SCHEMAS, 4):
        rng = random.Random(-seed)
        schema = generated.schema(rng)
        oracle = Draft202012Validator(schema)
        values = [generated.value(rng) for _ in range(40)]
        spec = resolve(JsonSchema(schema, extra_keys=True, whitespace="flexible")).spec
        try:
            lowered = compiler.build(spec)
        except ConstraintError as error:
            assert not any(map(oracle.is_valid, values)), (seed, schema, error)  # noqa: PT017
            continue
        grammar = compiler.load(spec, lowered.grammar, repairable=False)
        for value in values:
            admitted, expected = any(grammar.admits(json.dumps(v)) for v in orders(value)), oracle.is_valid(value)
            assert passes(grammar, json.dumps(value)) == expected, (seed, schema, value)
            assert admitted == expected or (admitted and lowered.checked_after), (seed, schema, value)
            valid += expected
    assert valid > SCHEMAS


BOUNDS = st.integers(-1000, 1000) | st.integers() | st.floats(-1e40, 1e40) | st.decimals(-99, 99, places=2).map(float)


@given(BOUNDS, BOUNDS, st.booleans(), st.booleans(), st.sampled_from(["number", "integer"]), st.randoms())
def test_a_range_admits_the_numbers_that_a_reader_finds_inside_it(compile_, one, other, open_low, open_high, kind, rng):
    low, high = sorted([one, other])
    schema = {"type": kind, "exclusiveMinimum" if open_low else "minimum": low}
    schema["exclusiveMaximum" if open_high else "maximum"] = high
    oracle = Draft202012Validator(schema)
    near = [int(end) + step for end in (low, high, 0) for step in (-1, 0, 1)]
    if kind == "number":
        near += [math.nextafter(end, side) for end in (low, high) if end for side in (-math.inf, end, math.inf)]
        near = [number for number in [*near, (low + high) / 2] if number == 0 or abs(number) > 1e-320]
    try:
        grammar = compile_(JsonSchema(schema, whitespace="flexible"))
    except ConstraintError:
        assert not any(map(oracle.is_valid, near))
        return
    assert [n for n in near if allows(grammar, json.dumps(n + 0))] == [n for n in near if oracle.is_valid(n)]
    for _ in range(10):
        assert oracle.is_valid(json.loads(wander(grammar, random.Random(rng.random()))))


@pytest.mark.parametrize("step", ["7", "60", "1000", "0.01", "0.25", "0.3", "2.5", "0.000001"])
@pytest.mark.parametrize("holds", [True, False])
def test_multiples_are_masked_as_decimals(compile_, step, holds):
    rule = {"multipleOf": json.loads(step)}
    grammar = compile_({"type": "number", "maximum": 10**6} | (rule if holds else {"not": rule}))
    numbers = [Decimal(step) * count / parts for count in range(-12, 30) for parts in (1, 2, 10)]
    assert [n for n in numbers if allows(grammar, f"{n:f}")] == [
        n for n in numbers if (n % Decimal(step) == 0) == holds
    ]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (1, 2), (0, 3), (3, 3), (2, 17), (5, None), (100, 300), (0, 1000)])
def test_a_length_counts_characters_however_they_are_spelt(compile_, low, high):
    grammar = compile_({"type": "string", "minLength": low} | ({} if high is None else {"maxLength": high}))
    rng = random.Random(0)
    for size in {max(end + step, 0) for end in (low, high or 40) for step in (-1, 0, 1)}:
        for special in (0, 0.02, 0.3, 1):
            text = "".join(rng.choice('\n"\\é🌲') if rng.random() < special else "a" for _ in range(size))
            fits = low <= size and (high is None or size <= high)
            assert allows(grammar, json.dumps(text, ensure_ascii=rng.random() < 0.5)) == fits, text
