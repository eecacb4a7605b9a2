"""A lone value is the one that the model gives in its own sentence. Each answer is streamed too."""

import datetime
from decimal import Decimal

import pytest

from maskloop import Regex
from maskloop.grammar.steering.in_engine import sentences
from tests.support.speaker import record

DAY = datetime.date(2021, 2, 27)
PICTURE = {"images": ["any"]}


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 1}])
@pytest.mark.parametrize(
    ("said", "output", "value", "is_overruled"),
    [
        (" The total is 43.63.", Decimal, Decimal("43.63"), False),
        ("It is **$1,007.50** in all", float | None, 1007.5, False),
        ("Balance: -$7.25", float, -7.25, False),
        ("For table 5 it is 43.", int, 43, False),
        ("The total is 43.63.", int, 43, True),
        ("I see two.", int, 2, False),
        (" 2\nThe answer is 2, not 3.", int, 2, False),
        ("About 5 million.", int, 5, True),
        (" The date is 27 Feb 2021.", datetime.date, DAY, False),
        ("On February 27, 2021.", datetime.date | None, DAY, False),
        ("It is 27/02/2021.", datetime.date, DAY, False),
        ("It is 2/27/2021.", datetime.date, DAY, False),
        ("It is 2021.02.27.", datetime.date, DAY, False),
        ("It is 03/04/2021.", datetime.date, datetime.date(2021, 4, 3), True),
        ("The code is 'AB-123'.", {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}, "AB-123", False),
        ("The total is 43.60.", Regex(r"\d+\.\d\d"), "43.60", False),
    ],
)
async def test_the_value_is_read_from_the_reply(saying, said, output, value, is_overruled, options):
    async with saying(said) as ask:
        result = await ask(output, "What of table 5?", **PICTURE | options)
    assert (result.value, bool(result.overruled)) == (value, is_overruled)


@pytest.mark.parametrize(
    ("said", "output", "value"), [("It is 43.5.", float, 43.5), ("You have 3 + 4 = 7 pens.", int, 7)]
)
async def test_a_number_about_a_text_is_read_too(saying, said, output, value):
    async with saying(said) as ask:
        assert (await ask(output)).value == value


@pytest.mark.parametrize(
    ("said", "output", "options"),
    [
        ("I count 3 goods, for 43.", int, PICTURE),
        ("I count 3 goods, for 5.", int, {}),
        ("I see 43 " + "or so " * 10, int, PICTURE),
        ("I see 43\nand more", int, PICTURE),
        ("There is no total on page 43.", int | None, PICTURE),
        ("From 27 Feb 2021 to 1 Mar 2021.", datetime.date, PICTURE),
        ("It is 31/02/2021.", datetime.date, PICTURE),
        ("It is 43.", {"type": "integer", "maximum": 9}, PICTURE),
        ("It is 43.", record(total={"type": "integer"}), PICTURE),
        ("Use AB or CD.", Regex("[A-D]{2}"), PICTURE),
    ],
)
async def test_a_reply_without_one_allowed_value_changes_nothing(saying, said, output, options, monkeypatch):
    async with saying(said) as ask:
        read = await ask(output, "What of table 5?", on_limit="close", **options)
        monkeypatch.setattr(sentences, "is_wished_for", lambda *_: False)
        unread = await ask(output, "What of table 5?", on_limit="close", **options)
    assert (read.text, read.overruled) == (unread.text, unread.overruled)


async def test_a_string_about_a_picture_begins_as_the_reply_does(saying):
    async with saying({"Red dot": 0.9, '"Red dot"': 0.01, '"junk"': 0.09}) as ask:
        assert (await ask(str, **PICTURE)).value == "Red dot"


@pytest.mark.parametrize(
    ("said", "date", "options", "is_overruled"),
    [
        ("13-Jun-2024", "2024-06-13", {}, False),
        ("10/25/2021", "2021-10-25", {}, True),
        ("2021/10/25", "2021-10-25", {}, True),
        ("25.10.2021 14:30", "2021-10-25", {}, True),
        ("28/11/25", "2025-11-28", PICTURE, True),
        ("11/28/98", "1998-11-28", PICTURE, True),
        ("03/04/2021", "2021-04-03", PICTURE, True),
    ],
)
async def test_a_fields_date_keeps_its_day_in_any_form(saying, said, date, options, is_overruled):
    schema = record(v={"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]})
    async with saying({f'{{"v": "{said}"}}': 0.99, '{"v": null}': 0.01}) as ask:
        result = await ask(schema, **options)
    assert (result.value, bool(result.overruled)) == ({"v": date}, is_overruled)
