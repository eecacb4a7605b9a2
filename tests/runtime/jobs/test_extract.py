"""`extract`, with scripted models that read their piece by a regex: perfectly, or with a small model's faults."""

import asyncio
import datetime
import json
import random
import re
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

import maskloop
from maskloop import Quote, testing
from maskloop.runtime.jobs.extraction.splitting import Piece, pieces


class Release(BaseModel):
    version: Quote
    date: datetime.date | None


RELEASES = [Release(version=f"1.{n}", date=datetime.date(2020, 1, 1) + datetime.timedelta(n // 2)) for n in range(40)]
CHANGELOG = "".join(
    f"## {each.version}\r\n\r\nReleased {each.date}\r\n\r\n"
    + "- Fix é 🎉 for Python 3.9.\r\n" * (index % 5 * 3)
    + "\r\n"
    for index, each in enumerate(RELEASES)
)


def piece_of(call):
    return call.prompt[-1]["content"].split('"""\n')[1].removesuffix("\n")


def releases_in(call):
    found = re.findall(r"## (1\.\d+)(?:\s+Released ([\d-]{10}))?", piece_of(call))
    return [{"version": version, "date": date or None} for version, date in found]


def within_schema(call, items):
    return items[: call.output.schema.get("maxItems")]


async def extract(script, text=CHANGELOG, output=list[Release], **options):
    return await testing.scripted(script).extract(text, output=output, **{"piece_tokens": 60} | options)


@given(
    st.lists(
        st.sampled_from(["# ", "a", "bc ", "é🎉", ". ", "\n", "\r\n", "\n\n", " " * 9, "```", "- ", "> ", "|"]),
        max_size=120,
    ),
    st.integers(1, 30),
)
def test_pieces_leave_out_nothing_but_whitespace(parts, size):
    text = "".join(parts)
    found = list(pieces(text, Piece(0, len(text), len(text)), size))
    assert "".join("".join(text[each.start : each.cut] for each in found).split()) == "".join(text.split())
    assert all(each.start < each.cut <= each.end and each.cut - each.start <= 1.25 * size for each in found)


def test_pieces_start_at_headings_and_overlap():
    text = "".join(
        f"## Part {n}\n\nOne line.\n\nAnd then a much longer second one, of some length.\n\n" for n in range(60)
    )
    found = list(pieces(text, Piece(0, len(text), len(text)), 200))
    assert all(text.startswith("## Part", each.start) for each in found)
    assert all(first.end > second.start for first, second in pairwise(found))


@pytest.mark.parametrize("tokens", [20, 33, 60, 150, 10_000])
async def test_a_list_is_in_the_order_of_the_source_with_each_item_once(tokens):
    result = await extract(lambda call: releases_in(call)[::-1], piece_tokens=tokens)
    assert result.value == RELEASES
    assert json.loads(result.text) == [each.model_dump(mode="json") for each in RELEASES]
    for index, each in enumerate(RELEASES):
        start = CHANGELOG.index(f"## {each.version}\r") + 3
        assert result.spans[f"/{index}/version"] == (start, start + len(each.version))
        assert CHANGELOG[slice(*result.spans[f"/{index}/date"])] == str(each.date)
    assert (result.overruled, result.confidence) == ({}, None)


async def test_an_item_with_a_list_of_its_own_runs_on_over_several_pieces():
    class Section(BaseModel):
        version: Quote
        changes: list[Quote]

    sections = [Section(version=f"1.{n}", changes=[f"Fix part {n}x{i}" for i in range(n * 9 + 1)]) for n in range(5)]
    text = "".join(
        f"## {each.version}\n\n" + "".join(f"- {line}\n" for line in each.changes) + "\n" for each in sections
    )

    def answer(call):
        found = re.findall(r"## (\S+)([^#]*)", piece_of(call))
        return [{"version": version, "changes": re.findall(r"Fix part \w+", body)} for version, body in found]

    result = await extract(answer, text, list[Section])
    assert result.value == sections
    assert text[slice(*result.spans["/4/changes/36"])] == "Fix part 4x36"


@pytest.mark.parametrize("lines", [12, 300])
async def test_each_line_of_a_repetitive_log_is_one_item_on_its_own_line(lines):
    rng = random.Random(0)
    rows = [
        (rng.choice(["INFO", "WARN"]), rng.choice(["ann", "bo", "cyril"]), rng.choice([200, 404])) for _ in range(lines)
    ]
    text = "".join("{} user {} got status {}\n".format(*row) for row in rows)

    def answer(call):
        found = re.findall(r"(\w+) user (\w+) got status (\d+)", piece_of(call))
        return [{"level": level, "user": user, "status": int(status)} for level, user, status in found]

    result = await extract(answer, text, list[dict], piece_tokens=120, max_tokens=999)
    assert [tuple(each.values()) for each in result.value] == rows
    assert all(text.count("\n", 0, start) == int(at.split("/")[1]) for at, (start, _) in result.spans.items())


async def test_labels_that_have_no_place_are_neither_lost_nor_doubled():
    text = "".join(f"It was {'good' if n % 3 else 'bad'}.\n\n" for n in range(150))

    def answer(call):
        return ["pos" if word == "good" else "neg" for word in re.findall("good|bad", piece_of(call))]

    assert (await extract(answer, text, list[Literal["pos", "neg"]])).value == [
        "pos" if n % 3 else "neg" for n in range(150)
    ]


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        (list[int], [2, 2, 3]),
        (dict[str, Any], {"x": None, "y": 1}),
        ({"properties": {"a": {"type": "object"}}}, {"a": {}}),
    ],
)
async def test_the_answer_for_a_short_document_keeps_its_members(output, answer):
    assert (await extract([answer], "2 cats, two dogs and 3 hens", output)).value == answer


NAME, CITY = (
    {"properties": {"name": {"type": "string"}}},
    {"properties": {"city": {"enum": ["Köln"], "type": ["string", "null"]}}},
)


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [NAME | {"required": ["name"]}, CITY | {"required": ["city"]}]},
        {"$ref": "#/$defs/a", "type": "object", "$defs": {"a": {"allOf": [NAME, CITY], "required": ["name", "city"]}}},
        {"allOf": [NAME, CITY], "anyOf": [{"required": ["name"]}, {"required": ["city"]}]},
        CITY | {"required": ["name", "city"], "additionalProperties": {"type": "string"}},
        {"allOf": [NAME, CITY, {"properties": {"tags": {"type": "array", "minItems": 1}}}]},
    ],
)
async def test_a_record_is_merged_however_its_schema_is_put_together(schema):
    def answer(call):
        found = {key: word if word in piece_of(call) else None for key, word in (("name", "A-17"), ("city", "Köln"))}
        return found | ({"tags": []} if "tags" in json.dumps(schema) else {})

    result = await extract(answer, INVOICE, schema)
    assert (result.value, result.overruled) == ({"name": "A-17", "city": "Köln"}, {})


@pytest.mark.parametrize("tokens", [10, 17, 40])
async def test_what_the_source_really_repeats_is_kept_unless_items_must_be_unique(tokens):
    text = "A cat sat. Then a dog came by. One more cat. " * 12

    def animals(call):
        return re.findall("cat|dog", piece_of(call))

    result = await extract(animals, text, list[str], piece_tokens=tokens)
    assert list(result.spans.values()) == [each.span() for each in re.finditer("cat|dog", text)]
    unique = await extract(lambda call: sorted(set(animals(call))), text, set[str], piece_tokens=tokens)
    assert unique.text == '["cat", "dog"]'


class Address(BaseModel):
    city: Quote
    code: str | None = None


class Invoice(BaseModel):
    number: Quote
    total: Decimal
    paid: bool
    address: Address | None
    note: str = "none"
    lines: Annotated[list[int], Field(min_length=2)]

    @field_validator("lines")
    @classmethod
    def has_all(cls, lines):
        assert len(lines) == 2
        return lines


FILLER = "Nothing of note is said here.\n\n" * 12
INVOICE = f"Invoice A-17, line 4\n\n{FILLER}For Köln, line 9\n\n{FILLER}Total: 1,007.50, paid"


def read_invoice(call):
    text, is_insisted = piece_of(call), "anyOf" not in call.output.schema["properties"]["paid"]
    total = "1007.50" if "Total" in text else "99"
    members = {"number": "A-17" if "A-17" in text else None, "paid": True if is_insisted else None}
    members |= {"address": {"city": "Köln" if "Köln" in text else None}}
    members |= {"lines": list(map(int, re.findall(r"line (\d)", text)))}
    return json.dumps(members).replace("{", f'{{"total": {total}, ', 1)


async def test_the_fields_of_a_record_come_from_the_pieces_that_have_them():
    result = await extract(read_invoice, INVOICE, Invoice)
    assert result.value == Invoice(
        number="A-17", total="1007.50", paid=True, address=Address(city="Köln"), lines=[4, 9]
    )
    assert str(result.value.total) == "1007.50"
    assert {at: INVOICE[start:end] for at, (start, end) in result.spans.items()} == {
        "/number": "A-17", "/total": "1,007.50", "/address/city": "Köln", "/lines/0": "4", "/lines/1": "9",
    }  # fmt: skip
    assert result.overruled == {"/paid": "constraint"}


async def test_a_record_with_very_many_keys_has_room_for_them_all():
    empty = {f"field_{n}": None for n in range(200)} | {"tags": []}
    schema = {"properties": dict.fromkeys(empty, True) | {"tags": {"type": "array"}}, "required": list(empty)}
    assert (await extract(lambda call: empty, INVOICE, schema)).value == empty


async def test_a_record_that_no_piece_mentions_is_null():
    assert (await extract(read_invoice, INVOICE.replace("Köln", "you"), Invoice)).value.address is None


async def test_the_merged_answer_meets_the_whole_schema():
    with pytest.raises(maskloop.AnswerError, match=r"merged.*minItems"):
        await extract(read_invoice, INVOICE.replace("line 9", ""), Invoice)
    result = await extract(
        lambda call: within_schema(call, releases_in(call)), output=Annotated[list[Release], Field(max_length=7)]
    )
    assert (result.value, result.overruled) == (RELEASES[:7], {"": "constraint"})


async def test_a_schema_that_refers_to_its_own_root_keeps_its_meaning():
    schema = {"properties": {"name": {"type": "string"}, "parts": {"items": {"$ref": "#"}}}, "required": ["name"]}

    def answer(name):
        return lambda call: {"name": "Top", "parts": [{"name": name}]} if "Top" in piece_of(call) else {"name": None}

    assert (await extract(answer("Leg"), f"Top Leg\n\n{FILLER}", schema)).value == {
        "name": "Top",
        "parts": [{"name": "Leg"}],
    }
    with pytest.raises(maskloop.AnswerError):
        await extract(answer(None), f"Top Leg\n\n{FILLER}", schema)


@pytest.mark.parametrize(
    "fault", [testing.CutOff('[{"vers'), maskloop.ContextError("full"), maskloop.AnswerError("no")]
)
async def test_a_piece_that_fails_is_retried_smaller_or_else_is_an_error(fault):
    assert (await extract(lambda call: fault if len(piece_of(call)) > 150 else releases_in(call))).value == RELEASES
    kind = maskloop.IncompleteError if isinstance(fault, testing.CutOff) else type(fault)
    with pytest.raises(kind, match=r"in the text from character [\d,]+ to"):
        await extract(lambda call: fault if "## 1.17" in piece_of(call) else releases_in(call))


async def test_any_other_failure_ends_the_call_as_it_is():
    with pytest.raises(maskloop.ModelError, match=r"^broken$"):
        await extract(lambda call: maskloop.ModelError("broken") if "## 1.17" in piece_of(call) else releases_in(call))


async def test_a_list_that_loops_is_ended_where_it_began_to_repeat():
    result = await extract(lambda call: within_schema(call, releases_in(call) * 99))
    assert result.value == RELEASES


async def test_a_list_that_counts_on_with_inventions_is_ended_before_them():
    made_up = [{"version": f"7.{n}", "date": "2023-01-01"} for n in range(99)]
    output = list[dict[str, str | None]]
    result = await extract(lambda call: within_schema(call, releases_in(call) + made_up), output=output)
    assert result.value == [each.model_dump(mode="json") for each in RELEASES]


async def test_a_long_run_of_equal_items_is_no_loop_if_the_source_has_them():
    result = await extract(lambda call: re.findall("cat", piece_of(call)), "cat " * 700, list[Quote], piece_tokens=300)
    assert list(result.spans.values()) == [(at, at + 3) for at in range(0, 2800, 4)]


async def test_lines_that_look_like_the_items_get_a_second_look():
    assert (await extract(lambda call: releases_in(call)[:1], piece_tokens=100)).value == RELEASES


async def test_an_item_with_its_neighbours_date_gets_a_second_look():
    def answer(call):
        found = releases_in(call)
        wrong = [each | {"date": found[0]["date"]} for each in found[1:] if each["version"] in ("1.6", "1.16", "1.26")]
        return [each for each in found if each["version"] not in [one["version"] for one in wrong]] + wrong

    assert (await extract(answer, piece_tokens=150)).value == RELEASES


@pytest.mark.parametrize(
    ("text", "is_there"),
    [
        *((text, True) for text in ["5th of March, 2019", "Mar. 5 2019", "05/03/19", "3/5/2019", "5. März 2019"]),
        *((text, True) for text in ["2019年3月5日", "by March 5, please", "20190305", "5 de marzo de 2019"]),
        *(
            (text, False)
            for text in [
                "5 June 2019",
                "15 March 2019",
                "March 5, 2020",
                "March 5th, 2020",
                "March 2019",
                "1.5 (March 9)",
            ]
        ),
    ],
)
async def test_a_doubted_date_is_null_unless_the_source_has_it_in_some_form(text, is_there):
    answer = testing.Answer([{"version": "v1", "date": "2019-03-05"}], confidence={"/0/date": 0.1})
    result = await extract([answer], f"v1 {text}")
    assert result.value[0].date == (datetime.date(2019, 3, 5) if is_there else None)
    assert (list(result.spans), list(result.overruled)) == (["/0/version"], [] if is_there else ["/0/date"])


async def test_an_item_whose_quote_stands_in_for_an_invention_is_dropped():
    items = [{"version": version, "date": None} for version in ("v1", "Notes", "Notes")]
    answer = testing.Answer(
        items, overruled=["/0/version", "/1/version"], wanted={"/0/version": "V1", "/1/version": "2.0"}
    )
    result = await extract([answer], "Notes on v1")
    assert [each.version for each in result.value] == ["v1"]


async def test_a_single_value_is_that_of_the_surest_piece():
    def answer(call):
        shares = {"Invoice": ("dull", 0.6), "Köln": ("warm", 0.9), "Total": ("cold", 0.7)}
        tone, share = next((each for word, each in shares.items() if word in piece_of(call)), (None, 0.99))
        return testing.Answer({"tone": tone}, confidence={"/tone": share})

    result = await extract(answer, INVOICE, {"properties": {"tone": {"type": "string"}}}, confidence=True)
    assert (result.value, result.confidence["/tone"].probability) == ({"tone": "warm"}, pytest.approx(0.9))


async def test_a_passing_mention_is_no_item_where_the_items_stand_alike():
    def answer(call):
        found = releases_in(call)
        stray = {"version": "3.9", "date": found[0]["date"] if found else "2023-01-01"}
        items = within_schema(call, [*found, stray] if "3.9" in piece_of(call) else found)
        return testing.Answer(items, confidence={f"/{len(items) - 1}/version": 0.6} if items else None)

    result = await extract(answer, CHANGELOG + "Also out was 0.9 on 1999-05-05.")
    assert (result.value, result.overruled) == (RELEASES, {"": "constraint"})


async def test_an_item_that_stands_otherwise_is_kept_if_it_has_its_own_values_or_the_model_is_sure():
    def answer(call):
        return releases_in(call) + [{"version": "0.9", "date": "1999-05-05"}] * ("0.9 on 5 May 1999" in piece_of(call))

    def with_unreleased(call):
        return [{"version": "Next", "date": None}] * ("## Next" in piece_of(call)) + answer(call)

    result = await extract(with_unreleased, f"## Next\n\n{CHANGELOG}Also out was 0.9 on 5 May 1999.")
    assert result.value.pop(0).version == "Next"
    assert result.value == [*RELEASES, Release(version="0.9", date="1999-05-05")]


async def test_the_pieces_run_together_and_a_cancel_or_a_timeout_leaves_nothing(maskloop_sim):
    maskloop_sim.script(releases_in)
    held = maskloop_sim.hold("step")
    runtime = maskloop_sim.runtime
    task = maskloop_sim.start(runtime.extract(CHANGELOG, output=list[Release], piece_tokens=100))
    await maskloop_sim.settle()
    assert runtime.stats().requests == len(maskloop_sim.calls) > 16
    task.cancel()
    await asyncio.wait([task])
    with pytest.raises(TimeoutError, match="extraction"):
        await runtime.extract(CHANGELOG, output=list[Release], timeout=5)
    held.release()
    await maskloop_sim.assert_clean()


@pytest.mark.parametrize(
    ("text", "options", "error", "words"),
    [
        (b"a", {}, ValueError, "as a str"),
        (" \n", {}, ValueError, "empty"),
        ("a", {"output": maskloop.Regex("a")}, maskloop.ConstraintError, "use generate"),
        ("a", {"output": {"type": "array", "items": {"type": "nope"}}}, maskloop.ConstraintError, "/items/type"),
        ("a", {"on_limit": "close"}, ValueError, "gaps"),
        ("a", {"source": "b"}, ValueError, "source"),
        ("a", {"piece_tokens": 0}, ValueError, "1 or more"),
        ("a", {"instruction": "b"}, TypeError, "did you mean 'instructions'"),
        ("a", {"instructions": "b" * 400, "context": 100}, maskloop.ContextError, "no room"),
    ],
)
async def test_bad_arguments_are_named(text, options, error, words):
    with pytest.raises(error, match=words):
        await extract([[]], text, **options)


async def test_a_real_runtime_reads_more_than_its_context_behind_one_prefix(runtime):
    text = "".join(f"Line {n} is here.\n" for n in range(60))
    assert runtime.count_tokens(text) > runtime.stats().context
    output = {"items": {"x-quote": True, "pattern": r"^\d+$"}, "maxItems": 1}
    result = await runtime.extract(text, output=output, instructions="List the numbers.", confidence=True)
    assert [text[start:end] for start, end in result.spans.values()] == result.value
    assert result.confidence.keys() == result.spans.keys()
    assert result.usage.prompt_tokens > len(text)
    assert result.usage.cached_tokens > 0


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"system": "Be brief.", "output": maskloop.Choice(["a", "b"])}])
async def test_count_tokens_is_what_a_request_reports(runtime, options):
    result = await runtime.generate("Hello <eos> é", max_tokens=1, **options)
    assert runtime.count_tokens("Hello <eos> é", **options) == result.usage.prompt_tokens
