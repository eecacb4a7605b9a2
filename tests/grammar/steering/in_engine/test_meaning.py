"""A constraint keeps what the model meant, or says that it could not. Each answer is streamed too, and compared."""

import datetime
import json
import math
from decimal import Decimal

import pytest
from pydantic import BaseModel

from maskloop import Choice, Gbnf, JsonSchema, Regex
from maskloop.grammar.match.answers.confidence import changed
from maskloop.grammar.protocol import Mark
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.steering.in_engine.free_strings import copies_backslash, json_strings
from maskloop.grammar.tools.formats import FORMATS
from maskloop.grammar.tools.offer import Offer
from tests.support.speaker import record
from tests.support.tiny import token

TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
DATE, NULL = TEXT | {"format": "date"}, {"type": "null"}
BENT = {"/v": "constraint"}


def array(items, **rules):
    return {"type": "array", "items": items, **rules}


def field(text):
    return f'{{"v": {text}}}'


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 1}, {"temperature": 0.8, "top_p": 0.9, "seed": 2}])
@pytest.mark.parametrize(
    ("output", "frame"),
    [
        (record(v=DATE), field('"{}"')),
        (JsonSchema(record(v={"anyOf": [DATE, NULL]}), whitespace="flexible"), field('"{}"')),
        (Regex(r"on \d{4}-\d\d-\d\d, then"), "on {}, then"),
        (Gbnf('root ::= "(" [0-9]{4} "-" [0-9]{2} "-" [0-9]{2} ")"'), "({})"),
    ],
)
async def test_a_legal_start_that_leads_only_to_absurd_endings_is_taken_back(saying, output, frame, options):
    async with saying({frame.replace("{}", "25-03-2018"): 0.99, frame.replace("{}", "2018-03-25"): 0.01}) as ask:
        result = await ask(output, **options)
    assert result.text == frame.replace("{}", "2018-03-25")
    assert list(result.overruled.values()) == ["constraint"]


async def test_a_value_that_keeps_the_models_own_numbers_beats_a_commoner_one(saying):
    texts = {'"25-03-2018"': 0.95, '"2023-03-25"': 0.049, '"2018-03-25"': 0.001}
    async with saying({field(text): weight for text, weight in texts.items()}) as ask:
        assert (await ask(record(v=DATE))).value == {"v": "2018-03-25"}


@pytest.mark.parametrize(
    ("said", "rules", "value", "is_overruled"),
    [
        ("60.30", INTEGER, 60, True),
        ("-60.30", INTEGER, -60, True),
        ("60.00", INTEGER, 60, False),
        ("1e3", INTEGER, 1000, False),
        ("1,007.50", NUMBER, 1007.5, False),
        ("1,007.50", INTEGER, 1007, True),
        ("12,345,678", INTEGER, 12345678, False),
        ("12,34,567", INTEGER, 1234567, False),
        ("1 007", INTEGER, 1007, False),
        ("1'007", INTEGER, 1007, False),
        ("1.007,50", NUMBER, 1007.5, False),
        ("1.234.567", NUMBER, 1234567, False),
        ("60,35", NUMBER, 60.35, False),
        ("007", INTEGER, 7, False),
        ("14:30", INTEGER, 14, True),
        ("3/4", NUMBER, 3, True),
        ("5k", INTEGER, 5, True),
        ('"$29.95"', NUMBER, 29.95, False),
        ('"RM 152.5"', NUMBER, 152.5, False),
        ('"Rs.500"', NUMBER, 500, False),
        ('"INV-123"', INTEGER, 123, True),
        ('"(500)"', INTEGER, 500, True),
        ("\N{MINUS SIGN}5", INTEGER, -5, False),
        ("5万", INTEGER, 5, True),
        ("555 123 4567", INTEGER, 555, True),
        ('"true"', {"type": "boolean"}, True, False),
        ("15", INTEGER | {"multipleOf": 2}, 14, True),
        ("1234567", INTEGER | {"multipleOf": 3600}, 1234800, True),
        ("2.718", NUMBER | {"multipleOf": 0.01}, 2.72, True),
        ("15", {"anyOf": [INTEGER | {"maximum": 8}, NULL]}, None, True),
        ("95", {"anyOf": [INTEGER | {"maximum": 8}, NULL]}, None, True),
        ('"60.35"', {"anyOf": [NUMBER, NULL]}, 60.35, False),
        ('"wxyz wxyz"', TEXT | {"maxLength": 3}, "wxy", True),
    ],
)
@pytest.mark.parametrize("more", [False, True])
async def test_a_value_says_what_the_model_did_or_is_overruled(saying, said, rules, value, is_overruled, more):
    text = f'{{"v": {said}, "w": null}}' if more else field(said)
    async with saying(text) as ask:
        result = await ask(record(v=rules, w=NULL) if more else record(v=rules), f"It is {said}.")
    assert (result.value["v"], result.overruled) == (value, BENT if is_overruled else {})


async def test_a_number_that_the_model_would_follow_with_a_word_is_overruled(scripted):
    async with scripted(after={(token(" "), token("5")): 20, (token("5"), token(" yes")): 20}) as runtime:
        result = await runtime.generate("5", output=record(v=INTEGER))
    assert (result.value, result.overruled) == ({"v": 5}, BENT)


async def test_what_a_format_demands_beyond_the_models_text_is_the_least_there_can_be(saying):
    async with saying({field('"14:30"'): 0.99, field('"14:30:00.000000-07:00"'): 0.01}) as ask:
        result = await ask(record(v=TEXT | {"format": "time"}))
    assert (result.value, result.overruled) == ({"v": "14:30:00Z"}, BENT)


@pytest.mark.parametrize(
    ("said", "pattern", "text", "is_overruled"),
    [
        ("60.30", r"\d+", "60", True),
        ("60.30kg", r"\d+kg", "60kg", True),
        ("1,007 left", r"\d+ left", "1007 left", False),
        ("1,007", r"\d+(,\d+)*", "1,007", False),
        ("42.", r"\d+", "42", False),
        ("15", "[1-8]", "1", True),
        ("7+8=15", r"\d+", "7", True),
    ],
)
async def test_digits_never_glue_in_a_regex(saying, said, pattern, text, is_overruled):
    async with saying(said) as ask:
        result = await ask(Regex(pattern), said)
    assert (result.text, bool(result.overruled)) == (text, is_overruled)


@pytest.mark.parametrize(
    ("said", "prompt", "value"),
    [
        ("[1,200, 35]", "1,200 and 35", [1200, 35]),
        ("[1,200,345]", "1, 200 and 345", [1, 200, 345]),
        ("[80,443]", '{"ports":[80,443]}', [80, 443]),
        ("[640,480]", "size=(640,480)", [640, 480]),
        ("[104,257,368]", "104,257,368", [104, 257, 368]),
    ],
)
async def test_in_an_array_the_prompt_tells_thousands_from_items(saying, said, prompt, value):
    spaced = json.dumps(value)
    async with saying({said: 0.99, spaced: 0.01} if " " not in said else said) as ask:
        assert (await ask(array(INTEGER), prompt)).value == value


@pytest.mark.parametrize(
    "text",
    [
        r"C:\Users\sam\notes.txt",
        r"D:\temp\new",
        r"\d+\.\w*",
        r"\\host\x",
        r"c:\users",
        'She said "no" twice',
        'a 5" nail',
        "one\ttwo\nsix",
    ],
)
@pytest.mark.parametrize("whitespace", ["fixed", "flexible"])
async def test_what_a_model_forgets_to_escape_is_escaped(saying, text, whitespace):
    # Once it has seen the start spelt properly, it goes on from there.
    starts = (json.dumps(text[:size])[:-1] + text[size:] + '"' for size in range(len(text) + 1))
    async with saying({field(start): 0.05**index for index, start in enumerate(dict.fromkeys(starts))}) as ask:
        result = await ask(JsonSchema(record(v=TEXT), whitespace=whitespace), f"Copy: {text}")
    assert (result.value, result.overruled) == ({"v": text}, {})


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("one\nsix", "one\nsix"),
        ("one\nsix", r'{"poem": "one\nsix"}'),
        ("one\nsix", "a poem"),
        ("\nsix", r"use \n for a line"),
        (r"\d+", r"a backslash is \\."),
        ("中", r"中; see C:\users"),
    ],
)
async def test_an_escape_that_the_model_meant_stays_one(saying, text, prompt):
    async with saying(field(json.dumps(text))) as ask:
        assert (await ask(record(v=TEXT), prompt)).value == {"v": text}


def test_an_escape_in_a_long_json_string_of_the_prompt_is_an_escape():
    source = json.dumps({"body": "Dear Bob,\nthanks" + " x" * 5000}).encode()
    assert not copies_backslash(b"Dear Bob,", rb"\n", source, json_strings(source))
    assert copies_backslash(b"Dear Bob,", rb"\n", source[10:], json_strings(source[10:]))


@pytest.mark.parametrize("bias", [-math.inf, -100])
@pytest.mark.parametrize(
    ("said", "rules", "banned"),
    [("7", INTEGER | {"multipleOf": 5}, "5"), (r'"C:\dir"', TEXT, "\\"), ("60,35", NUMBER, ".")],
)
async def test_a_respelling_does_without_a_banned_token(saying, said, rules, banned, bias):
    async with saying(field(said)) as ask:
        result = await ask(record(v=rules), said, logit_bias={ord(banned): bias}, max_tokens=20)
    assert banned not in result.text


@pytest.mark.parametrize("letters", [28, 29, 30])
async def test_text_that_was_sent_is_not_respelt(saying, letters):
    async with saying(field(f'"{"abcdefghijklmnopqrstuvwxyzABCD"[:letters]}\\\'Z"')) as ask:
        result = await ask(record(v=TEXT | {"pattern": "^[^ ]*$"}), on_limit="close", max_tokens=60)
    assert result.value["v"].startswith("abcdefghijklmnopqrstuvwxyzAB")


@pytest.mark.parametrize(
    ("other", "listed"), [(NULL, True), ({"const": "q"}, True), (TEXT | {"format": "email"}, False)]
)
def test_a_union_is_searched_as_a_list_only_if_it_is_all_constants(compile_, other, listed):
    assert compile_({"anyOf": [{"const": "p"}, other]}).matcher().position().slot.listed == listed


async def test_an_answer_that_is_never_overruled_takes_no_extra_pass_and_free_strings_stream(saying):
    output = record(a=DATE, b=NUMBER, c={"enum": ["pq", "pr"]}, d=TEXT, e=array(INTEGER, uniqueItems=True))
    text = '{"a": "2018-03-25", "b": 6.5, "c": "pq", "d": "fghij klmno", "e": [7, 9]}'
    async with saying(text) as ask:
        result = await ask(output, "6.5 7 9")
        unbound = await ask(None, "6.5 7 9")
    assert (result.text, result.overruled) == (text, {})
    assert result.usage.forward_passes <= unbound.usage.forward_passes
    async with saying(text) as ask:
        await ask(output, "6.5 7 9")
        assert any("2018-03-25" in chunk for chunk in ask.chunks)
        assert {"g", "h", "l", "m"} <= set(ask.chunks)


@pytest.mark.parametrize(
    ("said", "rules", "overruled"),
    [
        ('["p", "q", "r"]', array(TEXT, maxItems=2), ["/v"]),
        ("[4]", array({"enum": [4]}, minItems=2), ["/v/1"]),
        ("[]", array(record(k={"const": 4}), minItems=1, maxItems=1), ["/v/0", "/v/0/k"]),
        ("null", {"enum": ["p", "q"]}, ["/v"]),
        ('"unknown"', INTEGER | {"maximum": 9, "minimum": 0}, ["/v"]),
        ('"south"', {"const": "north"}, ["/v"]),
        ('"true"', {"const": False}, ["/v"]),
        ('[\n  "p",\n  "q"\n]', array(TEXT), []),
    ],
)
async def test_lengths_and_kinds_that_the_model_did_not_want_are_overruled(saying, said, rules, overruled):
    async with saying({field(said): 0.999, field('["p", "q"]'): 0.001}) as ask:
        result = await ask(record(v=rules))
    assert result.overruled == dict.fromkeys(overruled, "constraint")


async def test_an_overruled_value_is_doubtful_and_says_what_the_model_wanted(saying):
    output = record(n=INTEGER | {"maximum": 8}, d=DATE, s=TEXT)
    texts = {'{"n": 15, "d": "25-03-2018", "s": "ok"}': 0.99, '{"n": 1, "d": "2018-03-25", "s": "ok"}': 0.001}
    texts['{"n": 1, "d": "25-03-2018", "s": "ok"}'] = 0.009
    async with saying(texts) as ask:
        result, plain = await ask(output, confidence=True), await ask(output)
    assert result.overruled == plain.overruled == {"/n": "constraint", "/d": "constraint"}
    assert result.confidence["/n"].probability > 0.9
    found = {place: (each.wanted, each.doubtful) for place, each in result.confidence.items()}
    assert found == {"/n": ("15", True), "/d": ("25-03-2018", True), "/s": (None, False)}


async def test_a_choice_that_the_model_had_no_mind_for_is_overruled(saying):
    async with saying({"warm": 0.9999, "hot": 0.0001}) as ask:
        result = await ask(Choice(["hot", "cold"]), confidence=True)
    assert (result.value, result.overruled, result.confidence[""].wanted) == ("hot", {"": "constraint"}, "warm")


async def test_a_closed_number_is_whole_or_overruled_and_so_is_what_closing_made_up(saying):
    output = record(total=NUMBER, lines=array(record(k=INTEGER), minItems=2))
    async with saying('{"total": 1,007.50, "lines": [{"k": 2345}, {"k": 6789}, {"k": 4}]}') as ask:
        whole = (await ask(output, "1,007.50")).value
        for limit in range(43, 64, 2):
            result = await ask(output, "1,007.50", max_tokens=limit, on_limit="close", confidence=True)
            values = {
                "/total": (result.value["total"], whole["total"]),
                "/lines": (result.value["lines"], whole["lines"]),
            }
            values |= {
                f"/lines/{n}/k": (line["k"], whole["lines"][n]["k"]) for n, line in enumerate(result.value["lines"])
            }
            assert all(result.overruled.get(place) == "closing" for place, (got, own) in values.items() if got != own)
            assert all(result.confidence[place].doubtful for place in result.overruled)
            assert ("/total" in result.overruled) == (limit < 49)


async def test_a_repair_names_the_value_that_it_changed(saying):
    async with saying({'["p", "p"]': 0.9, '["p", "q"]': 0.1}) as ask:
        result = await ask(array({"enum": ["p", "q"]}, uniqueItems=True, minItems=2), confidence=True)
    assert (result.value, result.overruled, result.confidence["/1"].wanted) == (["p", "q"], {"/1": "repair"}, "p")


class Entry(BaseModel):
    v: Decimal | str
    on: datetime.date


async def test_python_types_keep_the_models_digits(saying):
    async with saying('{"v": 0.10000000000000000001, "on": "2018-03-25"}') as ask:
        assert (await ask(Entry)).value == Entry(v=Decimal("0.10000000000000000001"), on="2018-03-25")


@pytest.mark.parametrize("name", ["plain", "qwen_3", "qwen_3_5", "glm_4_7", "gemma_4"])
def test_in_every_notation_a_mark_is_put_down_to_its_argument(name):
    offer = Offer(name, {"pay": resolve(record(to=TEXT, sum=INTEGER)).spec}, True, 2, None, {})
    text = FORMATS[name].write([("pay", {"to": "a: b,}", "sum": 1}), ("pay", {"to": "c", "sum": 60})]).encode()
    marks = [Mark(text.index(b"60"), "constraint"), Mark(text.index(b"b,"), "repair"), Mark(1, "constraint")]
    found = {each.field.pointer: each.reason for each in changed(offer.spec(), text, marks, finished=True)}
    assert found == {"/0/to": "repair", "/1/sum": "constraint"}
