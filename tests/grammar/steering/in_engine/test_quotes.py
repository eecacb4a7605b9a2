"""What becomes of a quote that the model would have written otherwise."""

import json

import msgspec
import pytest
from pydantic import BaseModel

from maskloop import BudgetError, Quote
from tests.support.speaker import record

QUOTE = {"type": "string", "x-quote": True}
OR_NULL = record(k={"anyOf": [QUOTE, {"type": "null"}]})


@pytest.mark.parametrize(
    ("source", "said", "quote", "is_overruled"),
    [
        ('He said "no" to C:\\x.', 'said "no" to C:\\x', 'said "no" to C:\\x', False),
        ("Big Co\r\n   Ltd, Bigger", "Big Co Ltd", "Big Co\r\n   Ltd", False),
        ("to Big Co Ltd", "Big\nCo", "Big Co", False),
        ("It works, I think", "It works.", "It works", False),
        ("Jo and JOHN SMITH", "John Smith", "JOHN SMITH", True),
        ("In 2018, on 25/12/2018", "2018-12-25", "25/12/2018", True),
        ("on 25/12/18 8:13", "2018-12-25", "25/12/18", True),
        ("paid March 3, 2020.", "2020-03-03", "March 3, 2020", True),
        ("paid 24-11-17", "11-12-17", "24-11-17", True),
        ("of 1,007.50 EUR", "1007.5", "1,007.50", True),
        ("5.00 RM 30/05", "30.00", None, True),
        ("2.3 or v1.2.3", "1.2.3", "v1.2.3", True),
        ("red & blue hats", "red and blue hats", "red & blue hats", True),
        ("她住在北京", "北京市", "北京", True),
        ("Lo, Ada wrote", "London", None, True),
        ("Ada Ng of Ur", "ada.ng@ur.x", None, True),
        ("N is a letter", "N/A", None, False),
        ("Not so", "Not mentioned", None, False),
        ("Some text", "", None, False),
        ("No refund\nis available.", "No refund is available", "No refund\nis available", False),
        ("Some N/A", "N/A", "N/A", False),
    ],
)
async def test_the_value_is_the_piece_that_the_model_meant_or_null(saying, source, said, quote, is_overruled):
    async with saying(json.dumps({"k": said}, ensure_ascii=False)) as ask:
        result = await ask(OR_NULL, source=source)
    assert result.value == {"k": quote}
    assert result.overruled == ({"/k": "constraint"} if is_overruled else {})
    assert [source[start:end] for start, end in result.spans.values()] == [quote] * bool(quote)


async def test_a_long_quote_follows_the_source_over_each_line_break(saying):
    source = "Zero. One two three four five\r\nsix, seven eight nine\n  ten: eleven twelve\tthirteen. Last."
    quote = source[6:-6]
    async with saying(json.dumps({"k": " ".join(quote.split())})) as ask:
        result = await ask(OR_NULL, source=source, max_tokens=120)
    assert (result.value, result.overruled) == ({"k": quote}, {})


async def test_a_required_quote_that_the_source_lacks_is_still_a_piece_of_it_and_is_overruled(saying):
    async with saying('{"k": "London"}') as ask:
        result = await ask(record(k=QUOTE), source="Ada wrote", confidence=True)
    assert result.value["k"] in "Ada wrote"
    assert result.confidence["/k"].wanted == "London"


@pytest.mark.parametrize(("said", "value"), [('["Zed"]', []), ('["Ada", "Zed"]', ["Ada"])])
async def test_a_list_ends_where_the_model_has_nothing_more_to_quote(saying, said, value):
    async with saying(said) as ask:
        result = await ask(list[Quote], source="Ada met Bob")
    assert (result.value, result.overruled) == (value, {"": "constraint"})


async def test_a_list_goes_on_past_an_item_that_the_source_lacks(saying):
    async with saying('["Ada", "Zed", "Quy", "Bob"]') as ask:
        result = await ask(list[Quote], source="Ada met Bob")
    assert (result.value, result.overruled) == (["Ada", "Bob"], {"/1": "constraint"})


async def test_a_long_quote_goes_on_where_the_source_does_though_its_start_is_everywhere(saying):
    start = "Whereas both of my lazy dogs jump quickly"
    source = f"{start} no. " * 30 + f"{start}\nover it."
    async with saying(json.dumps({"k": f"{start} over it"})) as ask:
        assert (await ask(OR_NULL, source=source)).value == {"k": f"{start}\nover it"}


async def test_the_source_is_the_prompt_unless_another_is_given(saying):
    class Person(msgspec.Struct):
        name: Quote

    async with saying('{"name": "Ada"}') as ask:
        assert (await ask(Person, "I am Ada.")).spans == {"/name": (5, 8)}
        assert (await ask(Person, "I am Ada.", source="Ada!")).spans == {"/name": (0, 3)}


@pytest.mark.parametrize("limit", range(20, 44, 3))
async def test_closing_in_time_leaves_real_quotes(saying, limit):
    class Pair(BaseModel):
        a: Quote
        b: Quote

    source = "first words here, then others"
    async with saying('{"a": "first words here", "b": "then others"}') as ask:
        result = await ask(Pair, source=source, max_tokens=limit, on_limit="close")
    assert result.closed_early
    assert result.usage.completion_tokens <= limit
    assert [source[slice(*result.spans[name])] for name in ("/a", "/b")] == [result.value.a, result.value.b]


async def test_the_shortest_answer_depends_on_the_source(saying):
    async with saying('"q"') as ask:
        assert (await ask(Quote, source="q", max_tokens=5, on_limit="close")).value == "q"
        with pytest.raises(BudgetError, match="needs 8 tokens"):
            await ask(Quote, source="qwxyzq", max_tokens=5, on_limit="close")


@pytest.mark.parametrize("said", ["28th November, 2024", "Nov. 28 2024", "28 Nov 2024"])
async def test_a_date_in_words_is_respelt_though_null_is_likelier_than_its_iso_form(saying, said):
    async with saying({json.dumps({"k": said}): 1, '{"k": null}': 0.1}) as ask:
        result = await ask(record(k={"type": ["string", "null"], "format": "date"}))
    assert (result.value, result.overruled) == ({"k": "2024-11-28"}, {})


async def test_a_repair_keeps_to_the_source(saying):
    async with saying('["Ada", "Ada", "Ada"]') as ask:
        result = await ask({"items": QUOTE, "uniqueItems": True, "minItems": 2, "maxItems": 2}, source="Ada, Bob")
    assert len(set(result.value)) == 2
    assert all(quote in "Ada, Bob" for quote in result.value)
