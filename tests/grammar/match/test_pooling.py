"""Tokens that say the same add up their probabilities. The masks are real, over JSON's usual tokens."""

import json
import math
import random

import numpy as np
import pytest

from maskloop import Choice, JsonSchema, Regex
from maskloop.engine.sampler import Draw, Sampler, few_tokens, sample
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.match.pooling import heir, unpacked
from maskloop.grammar.protocol import GrammarPending, Sampling, SequenceSpec, Vocabulary
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.tools.formats import TAGGED
from maskloop.grammar.tools.offer import Offer
from tests.support.speaker import record

MARKS = ['",', '"}', '"]', '":', '"},', '"],', '",\n', '"\n', '."', '.",', '\\"', "},", "],", "}]", ",\n", "\n  "]
OPENERS = ['{"', ' "', " [", ' ["', " []", " {", ' {"', " t", " f", " true"]
WORDS = ["ta", "gs", "tag", "tags", "car"]
STRINGS = {"type": "array", "items": {"type": "string"}}


class Rig:
    def __init__(self, words):
        pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        self.vocabulary = Vocabulary([*pieces, b""], frozenset({len(pieces)}))
        self.compiler = Compiler(self.vocabulary)

    def matcher(self, output, text=""):
        matcher = self.compiler.compile(resolve(output).spec).matcher()
        assert all(map(matcher.accept, text.encode()))
        return matcher

    def chances(self, as_array, output, text, wishes, **sampling):
        """What the sampler makes of a model's probabilities for the token after `text`."""
        matcher = self.matcher(output, text)
        logits = np.full(len(self.vocabulary.tokens), -math.inf, np.float32)
        for piece, chance in wishes.items():
            logits[self.vocabulary.ids[piece.encode()]] = math.log(chance)
        spec = SequenceSpec(prompt=(), max_tokens=1, guide=GrammarPending(), sampling=Sampling(logprobs=20, **sampling))
        draw = Draw(Sampler(spec, self.vocabulary, []), 0, position=matcher.position())
        logprob = sample(as_array(logits[None]), [draw])[0].logprob
        assert logprob.token == logprob.top[0].token
        return {other.bytes.decode(): math.exp(other.logprob) for other in logprob.top}


@pytest.fixture(scope="module")
def usual():
    return Rig([*MARKS, *OPENERS, *WORDS])


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
CASES = {
    "the last string ends, however the model would lay that out": (
        (record(a=TEXT), '{"a": "x', {"y": 0.4, '"\n': 0.3, '",\n': 0.2, '"': 0.1}),
        {'"}': 0.6, "y": 0.4},
    ),
    "whether an array goes on is left to the model": (
        (record(a=STRINGS), '{"a": ["x', {'",': 0.3, '"]': 0.1, '"\n': 0.6}),
        {'",': 0.75, '"]': 0.25},
    ),
    "a comma doesn't close an array of objects": (
        ({"type": "array", "items": record(a=NUMBER)}, '[{"a": 1', {",": 0.5, "\n  ": 0.2, "0": 0.3}),
        {"},": 0.5, "}": 0.2, "0": 0.3},
    ),
    "a number ends": (
        (record(a=NUMBER), '{"a": 1', {"0": 0.4, "\n": 0.3, ",": 0.2, "}": 0.1}),
        {"}": 0.6, "0": 0.4},
    ),
    "an ending keeps its text": (
        (record(a=TEXT, b=TEXT), '{"a": "x', {'."': 0.5, '"\n': 0.25, '\\"': 0.25}),
        {'.",': 0.5, '",': 0.25, '\\"': 0.25},
    ),
    "an escaped quote ends nothing": (
        (record(a=TEXT), '{"a": "x\\"', {"y": 0.5, '"\n': 0.5}),
        {"y": 0.5, '"}': 0.5},
    ),
    "a bracket is joined to its first item": (
        (record(a=STRINGS), '{"a":', {" [": 0.7, " []": 0.2, ' ["': 0.1}),
        {' ["': 0.8, " []": 0.2},
    ),
    "a line break after a brace stands for a key, not for an empty object": (
        ({"properties": {"a": TEXT}}, "{", {"\n  ": 0.6, "\n": 0.1, "}": 0.2, '"': 0.1}),
        {'"': 0.8, "}": 0.2},
    ),
    "a line break after a bracket stands for an item, whichever it is": (
        ({"type": "array", "items": NUMBER}, "[", {"\n  ": 0.6, "]": 0.2, "1": 0.15, "2": 0.05}),
        {"1": 0.6, "2": 0.2, "]": 0.2},
    ),
    "so does a bare word that the model prefers to the closing bracket": (
        ({"type": "array", "items": TEXT}, "[", {"car": 0.7, "tag": 0.05, "]": 0.2, '"': 0.05}),
        {'"': 0.75 / 0.95, "]": 0.2 / 0.95},
    ),
    "a space that could begin either word counts for neither": (
        (record(a={"type": "boolean"}), '{"a":', {" ": 0.6, " t": 0.1, " f": 0.3}),
        {" f": 0.75, " t": 0.25},
    ),
    "a space stays before a digit, which no token joins it to": (
        (record(a={"type": ["integer", "string"]}), '{"a":', {" ": 0.6, ' "': 0.4}),
        {" ": 0.6, ' "': 0.4},
    ),
    "a forced key is spelt as the tokenizer would": ((record(tags=TEXT), '{"', {"t": 0.9, "tag": 0.1}), {"tags": 1}),
    "a choice of words is left to the model": (
        ({"enum": ["car", "cab"]}, '"', {"c": 0.7, "car": 0.3}),
        {"c": 0.7, "car": 0.3},
    ),
    "the start that options share is spelt as the tokenizer would": (
        (Choice(["tags 1", "tags 2"]), "", {"t": 0.9, "tag": 0.1}),
        {"tags": 1},
    ),
    "flexible whitespace is not pooled": (
        (JsonSchema(record(a=TEXT), whitespace="flexible"), '{"a": "x', {'"\n': 0.3, '"': 0.2, '",': 0.5}),
        {'"\n': 0.6, '"': 0.4},
    ),
    "nor is a regex": ((Regex('"x"}'), '"x', {'"': 0.3, '"}': 0.2, '"\n': 0.5}), {'"': 0.6, '"}': 0.4}),
}


@pytest.mark.parametrize(("given", "expected"), CASES.values(), ids=CASES)
def test_the_chances_of_the_next_token(usual, as_array, given, expected):
    assert usual.chances(as_array, *given) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        ({"x": 2}, {'"}': 1}),
        ({'"': 6}, {'"': 0.4, '"}': 0.6}),
        ({'"}': 6}, {'"}': 1}),
        ({'"}': 0.5}, {'"': 0.5, '"}': 0.5}),
    ],
)
def test_beside_a_bias_tokens_are_pooled_but_the_bias_means_the_very_token_that_it_names(
    usual, as_array, bias, expected
):
    wishes = {'"': 0.1, '"}': 0.2, '"\n': 0.7}
    bias = {usual.vocabulary.ids[piece.encode()]: math.log(factor) for piece, factor in bias.items()}
    assert usual.chances(as_array, record(a=TEXT), '{"a": "x', wishes, logit_bias=bias) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_arguments_of_a_call_are_pooled(usual):
    offer = Offer(TAGGED, {"note": resolve(record(a=TEXT)).spec}, True, 1, None, {})
    matcher = usual.compiler.compile(offer.spec()).matcher()
    assert all(map(matcher.accept, b'<tool_call>\n{"name": "note", "arguments": {"a": "x'))
    assert heir(matcher.position().pools, usual.vocabulary.ids[b'"\n']) == usual.vocabulary.ids[b'"}']


def test_a_narrowed_head_computes_the_masked_tokens_that_count(usual):
    position = usual.matcher(record(tags=TEXT), '{"').position()
    assert {b"t", b"tag", b"tags"} <= {usual.vocabulary.tokens[token] for token in few_tokens(position, 100)}


def invented(rng, depth=3):
    """A schema, and a value that fits it."""
    kind = rng.choice(["object", "array"] * depth + ["scalar", "scalar"])
    if kind == "object":
        parts = {key: invented(rng, depth - 1) for key in rng.sample(["tag", "tags", "cab", "car", '日"'], 2)}
        value = {key: part[1] for key, part in parts.items() if rng.random() < 0.8}
        properties = {key: part[0] for key, part in parts.items()}
        return {"type": "object", "properties": properties, "required": list(value)[: rng.randrange(3)]}, value
    if kind == "array":
        items, value = invented(rng, depth - 1)
        return {"type": "array", "items": items}, [value] * rng.randrange(3)
    value = rng.choice(["", "tags.", 'a", "b', "\\", "car", 0, -12, 1.5, True, False, None])
    return rng.choice([{}, {"const": value}, {"enum": [value, "cab", 1]}]), value


@pytest.mark.parametrize("seed", range(12))
def test_every_valid_answer_can_still_be_written_whatever_tokens_the_vocabulary_lacks(seed):
    rng = random.Random(seed)
    rig = Rig([word for word in [*MARKS, *OPENERS, *WORDS] if rng.random() < 1 - seed / 24])

    def can_write(matcher, rest):
        if not rest:
            return matcher.complete
        position = matcher.position()
        donors, heirs = unpacked(position.pools).tolist() if position.pools else ([], [])
        assert all(map(position.allows, heirs))
        for size in range(1, min(len(rest), 8) + 1):
            token = rig.vocabulary.ids.get(rest[:size])
            if token is not None and token not in donors and position.allows(token):
                assert matcher.accept(token)
                if can_write(matcher, rest[size:]):
                    return True
                matcher.rollback(1)
        return False

    for _ in range(25):
        schema, value = invented(rng)
        assert can_write(rig.matcher(schema), json.dumps(value, ensure_ascii=False).encode()), (schema, value)
