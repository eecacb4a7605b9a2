import dataclasses
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import Json, Regex
from maskloop.grammar.match.answers import partial, scanning
from maskloop.grammar.match.answers.partial import Partials
from maskloop.testing import scripted

TEXTS = st.text(st.sampled_from('ab"\\é😀\n{]:, '), max_size=5)
SCALARS = st.none() | st.booleans() | st.integers(-200, 200) | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


def begins(start, whole):
    """Only the last member of a container may be unfinished, and never a number."""
    if isinstance(start, dict):
        keys = list(whole)[: len(start)]
        return list(start) == keys and begins(list(start.values()), [whole[key] for key in keys])
    if isinstance(start, list):
        return not start or (start[:-1] == whole[: len(start) - 1] and begins(start[-1], whole[len(start) - 1]))
    return whole.startswith(start) if isinstance(start, str) else start == whole


@given(VALUES, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 5), st.randoms(use_true_random=False))
def test_each_partial_is_a_start_of_the_value_in_whatever_order_they_are_read(value, ascii_only, indent, size, rng):
    text, partials = json.dumps([value], ensure_ascii=ascii_only, indent=indent), Partials(is_json=True)
    makers = [partials.add(text[at : at + size]) for at in range(0, len(text), size)]
    read = {make: make() for make in rng.sample(makers, len(makers))}
    values = [read[make] for make in makers]
    assert all(map(begins, values, values[1:]))
    assert values[-1] == [value]


@pytest.mark.parametrize(
    ("output", "answer", "partials"),
    [
        (
            Json(),
            '{"ab": "cdefg", "n": [12345]}',
            [
                {},
                {"ab": ""},
                {"ab": "cdef"},
                {"ab": "cdefg"},
                {"ab": "cdefg"},
                {"ab": "cdefg", "n": []},
                {"ab": "cdefg", "n": [12345]},
                {"ab": "cdefg", "n": [12345]},
            ],
        ),
        (int, "123456", [1234, 123456]),
        (float, "-12.5", [-12, -12.5]),
        (Json(), '"abcde"', ["abc", "abcde"]),
        (Regex(".*"), "[1, 2]", ["[1, ", "[1, 2]"]),
        (None, "abcde", ["abcd", "abcde"]),
    ],
)
async def test_chunks_give_the_answer_so_far(output, answer, partials):
    async with scripted([answer]).stream("go", output=output) as stream:
        chunks = [chunk async for chunk in stream]
    assert [chunk.partial for chunk in chunks] == partials
    assert pickle.loads(pickle.dumps(chunks[0])).partial == partials[0]
    assert set(dataclasses.asdict(chunks[0])) == {"text", "thinking", "tool_calls", "logprobs"}


def test_no_byte_is_scanned_twice_and_no_value_is_parsed_twice(monkeypatch):
    work = []

    def scan(cursor, text, end):
        work.append(end - cursor.at)
        return scanning.scan(cursor, text, end)

    monkeypatch.setattr(partial, "scan", scan)
    monkeypatch.setattr(partial, "parsed", lambda text: work.append(len(text)) or scanning.parsed(text))
    text, partials = json.dumps([{"name": "x" * 5, "n": [n]} for n in range(500)]), Partials(is_json=True)
    for at in range(0, len(text), 4):
        value = partials.add(text[at : at + 4])()
    assert value == json.loads(text)
    assert sum(work) < 3 * len(text)
