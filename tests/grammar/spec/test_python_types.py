"""What masks let through, Pydantic must accept, unless a rule is listed as checked after."""

import dataclasses
import datetime
import enum
import ipaddress
import pathlib
import random
import re
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypedDict

from maskloop.grammar.compile.lowering import lower
from maskloop.grammar.spec.constraint import resolve
from tests.support.masks import allows, wander


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 20


class Cat(BaseModel):
    weight: Decimal
    kind: Literal["cat"] = Field("cat", alias="Kind")


class Dog(BaseModel):
    weight: float = Field(strict=True)
    kind: Literal["dog"] = Field("dog", alias="Kind")


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


@dataclasses.dataclass
class Link:
    size: Size
    next: "Link | None" = None


class Entry(TypedDict):
    on: datetime.date
    note: NotRequired[Annotated[str, Field(max_length=5, pattern="^[a-z]*$")]]


class Pair(NamedTuple):
    left: bool
    right: Any


@pytest.mark.parametrize(
    "kind",
    [
        *(int, float, Decimal, bytes, uuid.UUID, pydantic.UUID4, pathlib.Path, ipaddress.IPv6Address),
        *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
        *(pydantic.NaiveDatetime, pydantic.AwareDatetime, pydantic.StrictInt, pydantic.FiniteFloat),
        pydantic.condecimal(gt=0, max_digits=5, decimal_places=2),
        pydantic.condecimal(le=Decimal("7.5"), multiple_of=Decimal("0.25")),
        *(dict[int, bool], dict[Size, None], dict[bool, None], dict[datetime.date, None], dict[Decimal, None]),
        pydantic.condecimal(ge=Decimal("99999999999999999.01"), le=Decimal("Infinity")),
        dict[pydantic.constr(pattern="^a"), None],
        *(pydantic.constr(pattern=p) for p in (r"^\w\W\D\S[^\w\d]$", r"^[[:alpha:]]\pL$", re.compile("^a b$", re.X))),
        *(Pet, list[Pet | None], Link, Entry, Pair, tuple[int, str], Literal[1, "1", None]),
    ],
    ids=str,
)
def test_every_walk_through_a_types_masks_is_an_instance(compile_, kind):
    constraint, grammar = resolve(kind), compile_(kind)
    assert not lower(constraint.spec).checked_after
    texts = list(filter(None, (wander(grammar, random.Random(seed)) for seed in range(40))))
    assert len(texts) > 10
    for text in texts:
        grammar.check(text)
        constraint.value(text)


def test_a_discriminator_is_required_and_comes_first(compile_):
    texts = ['{"Kind": "dog", "weight": 1.5}', '{"weight": 1.5, "Kind": "dog"}', '{"weight": 1.5}']
    assert [allows(compile_(Pet), text) for text in texts] == [True, False, False]


def test_a_date_is_on_the_calendar_and_a_time_zone_is_as_the_type_wants(compile_):
    assert not allows(compile_(datetime.date), '"2031-02-30"')
    kinds = [datetime.datetime, pydantic.NaiveDatetime, pydantic.AwareDatetime]
    assert [allows(compile_(kind), '"2032-02-29T10:00:00"') for kind in kinds] == [True, True, False]
    assert [allows(compile_(kind), '"2032-02-29T10:00:00Z"') for kind in kinds] == [True, False, True]


@pytest.mark.parametrize("digits", ["12.50", "0.123456789012345678901234567890", "123456789012345678901234567890"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_a_decimal_keeps_every_digit(compile_, digits, quote):
    kind = tuple[list[Pet], dict[str, Decimal | None], Any]
    written = quote + digits + quote
    pets = f'[{{"Kind": "cat", "weight": {written}}}, {{"Kind": "dog", "weight": 0.1}}]'
    text = f'[{pets}, {{"a": {written}}}, [0.5]]'
    assert allows(compile_(kind), text)
    (cat, dog), named, anything = resolve(kind).value(text)
    assert (str(cat.weight), str(named["a"]), dog.weight, anything) == (digits, digits, 0.1, [0.5])
    assert not allows(compile_(Decimal), '"twelve"')


@pytest.mark.parametrize(
    "other", [Literal["n/a"], datetime.date, int, list[str], str, bytes, Any, None, float, str | float | None], ids=str
)
@pytest.mark.parametrize(
    "number", [Decimal, Annotated[Decimal, Field(gt=0.1, strict=True), AfterValidator(lambda d: d)]]
)
@pytest.mark.parametrize("digits", ["0.12345678901234567890120", "0.10000000000000000001", "1.5E+999"])
def test_a_decimal_in_a_union_keeps_every_digit(other, number, digits):
    for kind in (number | other, other | number):
        assert repr(resolve(kind).value(digits)) == repr(Decimal(digits))


class Bill(BaseModel, strict=True):
    default: str | Decimal
    lines: list[str] | list[Decimal] = []
    by_name: dict[str, str | Decimal | None] = {}
    day: datetime.date | str = ""
    rate: float | Decimal = 0.0
    parts: list["Bill"] = []


def test_numbers_that_are_one_float_stay_apart_and_the_rest_is_read_as_usual():
    long = "0.10000000000000000001"
    bill = resolve(Bill).value(
        f'{{"default": 0.10, "lines": [0.1, {long}, 0.10], "by_name": {{"a": {long}, "b": "0.1", "c": 7}}, '
        f'"day": "2020-01-02", "rate": 0.1, "parts": [{{"default": {long}2}}]}}'
    )
    numbers = [bill.default, *bill.lines, bill.by_name["a"], bill.by_name["c"], bill.parts[0].default]
    assert list(map(repr, numbers)) == [repr(Decimal(n)) for n in ("0.10", "0.1", long, "0.10", long, 7, long + "2")]
    assert (bill.by_name["b"], bill.day, repr(bill.rate)) == ("0.1", datetime.date(2020, 1, 2), "0.1")


def test_a_types_pattern_and_scheme_mean_what_they_do_to_pydantic(compile_):
    assert allows(compile_(pydantic.constr(pattern=r"^[\w ]+$")), '"José Müller"')
    assert allows(compile_(pydantic.constr(pattern=re.compile("^abc$", re.I))), '"ABC"')
    assert [allows(compile_(pydantic.AnyHttpUrl), url) for url in ('"https://a.b"', '"mailto:a"')] == [True, False]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (pydantic.AnyUrl, "url"),
        (pydantic.constr(strip_whitespace=True, min_length=1), "strip_whitespace"),
        (pydantic.condecimal(max_digits=3), "max_digits"),
        (dict[Literal[1], int], "keys"),
        (pydantic.create_model("M", __config__={"val_json_bytes": "hex"}, x=(bytes, ...)), "val_json_bytes"),
    ],
)
def test_a_setting_that_masks_cannot_follow_is_listed(kind, name):
    assert [rule.keyword for rule in lower(resolve(kind).spec).checked_after] == [name]


def test_what_only_pydantic_can_check_is_listed():
    class Order(BaseModel):
        count: int
        due: pydantic.FutureDate
        tags: set[str]
        network: ipaddress.IPv4Network

        @pydantic.field_validator("count")
        @classmethod
        def is_even(cls, count):
            return count

        @pydantic.model_validator(mode="after")
        def adds_up(self):
            return self

    assert sorted(map(str, lower(resolve(Order).spec).checked_after)) == [
        "adds_up",
        "ipv4network at /properties/network",
        "is_even at /properties/count",
        "now_op at /properties/due",
        "uniqueItems at /properties/tags/uniqueItems",
    ]


def test_the_prompt_shows_a_plain_schema():
    class Price(BaseModel):
        amount: Decimal = Field(description="in euros")

    description = resolve(Price).description(always=False)
    assert "in euros" in description
    assert "maskloop" not in description
