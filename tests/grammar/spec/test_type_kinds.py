"""Aliases, late bounds, flags, TypedDicts, Structs and refusals. Pydantic and msgspec say what is right."""

import collections.abc
import dataclasses
import datetime
import enum
import functools
import json
import random
import re
import typing
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, Required, TypeVar

import msgspec
import pydantic
import pytest
import typing_extensions
from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, WrapValidator
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema

from maskloop import AnswerError, Choice, ConstraintError, testing
from maskloop.grammar.compile.lowering import lower
from maskloop.grammar.spec.constraint import resolve
from tests.support.masks import allows, wander

T = TypeVar("T")


def checked_after(kind):
    return [rule.keyword for rule in lower(resolve(kind).spec).checked_after]


def walks(grammar):
    texts = list(filter(None, (wander(grammar, random.Random(seed)) for seed in range(25))))
    assert len(texts) > 5
    return texts


def model(fields, config):
    return pydantic.create_model("Record", __config__=config, **fields)


def dataclass(fields, config):
    listed = [(name, *each) for name, each in fields.items()]
    return pydantic.with_config(config)(dataclasses.make_dataclass("Record", listed))


def typed_dict(fields, config):
    return pydantic.with_config(config)(typing.TypedDict("Record", {n: Annotated[*each] for n, each in fields.items()}))


def at(*path):
    return AliasPath(*path)


BY_NAME = {"validate_by_alias": False, "validate_by_name": True}
NESTING = pydantic.AliasGenerator(validation_alias=lambda name: at("data", name))


@pytest.mark.parametrize("make", [model, dataclass, typed_dict])
@pytest.mark.parametrize(
    ("first", "second", "config", "written"),
    [
        (at("user", "a"), at("user", "b"), {}, {"user": {"a": 1, "b": 2}}),
        (at("user", "a"), at("b"), {"extra": "forbid"}, {"user": {"a": 1}, "b": 2}),
        (at("row", 0), at("row", 2, "b"), {}, {"row": [1, None, {"b": 2}]}),
        (at("row", 0), at("row", -1), {}, {"row": [1, 2]}),
        (AliasChoices(at("x", "y"), at("z", 0)), AliasChoices(at("p", "q"), "r"), {}, {"x": {"y": 1}, "r": 2}),
        (AliasChoices(at("x", "y"), "z"), at("x", "w"), {}, {"x": {"y": 1, "w": 2}}),
        (at("user", "a"), "b", BY_NAME, {"one_thing": 1, "other": 2}),
        (at("user", "a"), "b", {"validate_by_name": True}, {"one_thing": 1, "b": 2}),
        (None, None, {"alias_generator": to_camel}, {"oneThing": 1, "other": 2}),
        (None, None, {"alias_generator": to_camel} | BY_NAME, {"one_thing": 1, "other": 2}),
        (None, None, {"alias_generator": NESTING}, {"data": {"one_thing": 1, "other": 2}}),
    ],
)
async def test_a_field_is_written_where_pydantic_reads_it(compile_, make, first, second, config, written):
    fields = {"one_thing": (int, Field(0, validation_alias=first)), "other": (int, Field(0, validation_alias=second))}
    kind = list[make(fields, config)]
    text = json.dumps([written])
    assert allows(compile_(kind), text)
    assert allows(compile_(kind), '[{"one_thing": 1}]') == ("one_thing" in written)
    assert not checked_after(kind)
    (value,) = resolve(kind).value(text)
    assert (value if make is typed_dict else vars(value)) == {"one_thing": 1, "other": 2}
    if make is not typed_dict:
        assert (await testing.scripted([[value]]).generate("?", output=kind)).text == text


class Overlapping(BaseModel):
    names: list[str]
    first: Literal["a"] = Field(validation_alias=at("names", 0))
    price: Decimal = Field(validation_alias=at("cost", "net"))
    again: Decimal = Field(validation_alias=at("cost", "net"), ge=0)


def test_fields_that_read_one_value_each_have_their_say(compile_):
    grammar, digits = compile_(Overlapping), "0.10000000000000000001"
    for text in walks(grammar):
        Overlapping.model_validate_json(text)
    text = f'{{"names": ["a", "b"], "cost": {{"net": {digits}}}}}'
    assert allows(grammar, text)
    assert resolve(Overlapping).value(text).price == Decimal(digits)


def test_a_field_that_a_dataclass_never_reads_is_not_offered(compile_):
    kind = dataclasses.make_dataclass("Sum", [("a", int), ("total", int, dataclasses.field(init=False, default=0))])
    assert [allows(compile_(kind), text) for text in ('{"a": 1}', '{"a": 1, "total": 2}')] == [True, False]


def same(value):
    return value


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 9


@pytest.mark.parametrize(
    "between", [(), (AfterValidator(same),), (BeforeValidator(same),), (WrapValidator(lambda v, read: read(v)),)]
)
@pytest.mark.parametrize(
    ("base", "rule", "texts"),
    [
        (int, Field(ge=1, lt=9, multiple_of=2), "0 1 2 8 10"),
        (Annotated[int, Field(ge=3)], Field(ge=4, le=5), "3 4 5 6"),
        (int | float, Field(gt=0.5, le=2), "0 0.5 0.75 2 2.5"),
        (Level, Field(ge=2), "1 9"),
        (Decimal, Field(gt=1, max_digits=3, decimal_places=1), '1 1.5 1.55 100 "0.5" "1.5"'),
        (Decimal | int, Field(le=Decimal("2.5")), '2 3 2.5 "2.6"'),
        (str, Field(min_length=2, max_length=3, pattern="^a"), '"a" "ab" "bb" "abcd"'),
        (Annotated[str, Field(pattern="b$")], Field(pattern=re.compile("^a", re.I)), '"Ab" "bb"'),
        (str | list[int], Field(min_length=1, max_length=1), '"" "a" "ab" [] [1]'),
        (tuple[int, ...], Field(min_length=1), "[] [1]"),
        (set[int], Field(max_length=0), "[] [1]"),
        (dict[str, int], Field(max_length=0), '{} {"a":_1}'),
    ],
)
def test_a_rule_is_masked_wherever_it_stands(compile_, base, rule, texts, between):
    kind = Annotated[base, *between, rule]
    grammar, oracle, verdicts = compile_(kind), pydantic.TypeAdapter(kind), set()
    for text in (each.replace("_", " ") for each in texts.split()):
        try:
            valid = oracle.validate_json(text) is not None
        except pydantic.ValidationError:
            valid = False
        assert allows(grammar, text) == valid, text
        verdicts.add(valid)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[int | float | None, Field(ge=1, le=5)],
        Annotated[int | str | list[int], Field(ge=1)],
        Annotated[int | str | list[int], Field(max_length=2)],
        Annotated[int | str, Field(pattern="^a+$")],
        list[typing_extensions.TypeAliasType("Small", Annotated[int | float, Field(gt=0, lt=1)])],
    ],
    ids=str,
)
def test_a_union_keeps_only_the_branches_that_can_meet_its_rule(compile_, kind):
    assert not checked_after(kind)
    for text in walks(compile_(kind)):
        pydantic.TypeAdapter(kind).validate_json(text)


def test_a_string_that_must_be_ascii_is_masked(compile_):
    grammar = compile_(Annotated[str, pydantic.StringConstraints(ascii_only=True)])
    assert [allows(grammar, text) for text in ('"e"', '"é"')] == [True, False]


def test_a_bound_spares_a_value_that_a_validator_converts_and_says_what_it_cannot_mask(compile_):
    assert allows(compile_(Annotated[str, AfterValidator(len), Field(ge=1)]), '"a"')
    assert checked_after(Annotated[int, AfterValidator(same), Field(ge=1)]) == ["same"]
    assert checked_after(Annotated[datetime.date | datetime.datetime, Field(ge=datetime.date(2020, 1, 1))]) == ["ge"]


@pytest.mark.parametrize("base", [enum.Flag, enum.IntFlag])
@pytest.mark.parametrize("values", [(1, 2, 4), (4, 8), (1, 4, 16), (3, 4), (0, 1, 2, 3)])
def test_a_flag_is_any_combination_of_its_members(compile_, base, values):
    kind = base("Rights", {f"R{value}": value for value in values})
    combinations = {0} | {a | b | c for a in values for b in values for c in values}
    grammar = compile_(list[kind])
    assert {n for n in range(-1, 33) if allows(grammar, f"[{n}]")} == combinations
    assert resolve(list[kind]).value(json.dumps([*combinations])) == [*map(kind, combinations)]
    assert f"R{values[-1]} = {values[-1]}" in resolve(kind).description(always=False)


def test_the_model_is_shown_each_combination_of_a_few_flags_and_the_rule_for_many():
    few, many = (resolve(enum.Flag("Rights", [*names])).description(always=False) for names in ("RW", "ABCDE"))
    assert "none = 0, R = 1, W = 2, R and W = 3" in few
    assert "The sum of the flags that apply, or 0 for none: A = 1, B = 2" in many


def test_a_flag_as_a_key_is_one_member_since_pydantic_reads_no_other(compile_):
    kind = enum.IntFlag("Rights", ["READ", "WRITE"])
    for text in walks(compile_(dict[kind, kind])):
        resolve(dict[kind, kind]).value(text)


def test_a_flag_with_too_many_combinations_to_list_is_still_written(compile_):
    wide, sparse = (enum.Flag("Bits", {f"B{n}": 1 << n * gap for n in range(30)}) for gap in (1, 2))
    assert (checked_after(wide), checked_after(sparse)) == ([], ["Bits"])
    assert allows(compile_(wide), str(2**30 - 1))
    assert allows(compile_(sparse), "21")
    with pytest.raises(AnswerError):
        resolve(sparse).value("2")


class Leaf(typing.TypedDict, Generic[T], total=False):
    """A leaf."""

    value: Required[T]
    note: str


class Tree(typing.TypedDict):
    leaf: Leaf[bool]
    branches: NotRequired[list["Tree"]]


class Grove(Tree):
    size: "Annotated[int, Field(ge=1)]"


@dataclasses.dataclass
class Garden:
    trees: dict[str, Grove | None]


class Plot(NamedTuple):
    leaf: Leaf[Decimal]


def test_a_typed_dict_from_typing_works_wherever_it_is(compile_):
    grove = {"leaf": {"value": True}, "branches": [{"leaf": {"value": False, "note": "x"}}], "size": 1}
    text = json.dumps({"trees": {"a": grove}})
    assert allows(compile_(Garden), text)
    assert resolve(Garden).value(text) == Garden({"a": grove})
    for wrong in (text.replace("true", "1"), text.replace('"value": true', ""), text.replace(": 1}", ": 0}")):
        assert not allows(compile_(Garden), wrong)
    assert resolve(Plot).value('[{"value": 1.10}]') == Plot({"value": Decimal("1.10")})
    assert "A leaf." in resolve(Leaf[int]).description(always=False)


class Circle(msgspec.Struct, tag=True, rename="camel", forbid_unknown_fields=True):
    """Round."""

    line_width: Annotated[int, msgspec.Meta(ge=1, le=9, description="in points")]
    name: Annotated[str, msgspec.Meta(pattern="^[a-c]+$", max_length=3)] | None = None


class Group(msgspec.Struct, tag=True, kw_only=True):
    shapes: list["Circle | Group"] = []
    level: Level | msgspec.UnsetType = msgspec.UNSET


class Row(msgspec.Struct, array_like=True, tag=7):
    when: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    data: Annotated[bytes, msgspec.Meta(description="raw")]
    rest: "Row | None" = None


class Parcel(msgspec.Struct, Generic[T], frozen=True):
    content: T
    price: Decimal = Decimal(1)


@pytest.mark.parametrize(
    "kind", [Circle, Group, Row, Parcel[bool], list[Circle | Group], dict[int, Parcel[Level]]], ids=str
)
async def test_a_struct_is_what_msgspec_would_read(compile_, kind):
    assert not checked_after(kind)
    for text in walks(compile_(kind)):
        assert (value := resolve(kind).value(text)) == msgspec.json.decode(text, type=kind)
    assert (await testing.scripted([value]).generate("?", output=kind)).value == value


def test_a_struct_mixes_with_other_types_and_runs_its_own_checks():
    class Odd(msgspec.Struct):
        n: int

        def __post_init__(self):
            assert self.n % 2, "it is even"

    kind = dataclasses.make_dataclass("Holder", [("odd", Odd), ("parcel", Parcel[Leaf[int]])])
    text = '{"odd": {"n": 1}, "parcel": {"content": {"value": 2}, "price": 0.10000000000000000001}}'
    assert resolve(kind).value(text) == kind(Odd(1), Parcel({"value": 2}, Decimal("0.10000000000000000001")))
    assert checked_after(kind) == ["post_init"]
    with pytest.raises(AnswerError, match="it is even"):
        resolve(Odd).value('{"n": 2}')
    assert "in points" in resolve(Circle).description(always=False)


def never(path: str):
    raise SystemExit("it ran")


class Plain:
    def __init__(self, path: str = ""):
        self.path = path

    def __call__(self, path: str):
        never(path)


def holding(kind, default=...):
    return pydantic.create_model("Holder", __config__={"arbitrary_types_allowed": True}, x=(kind, default))


FUNCTIONS = [
    never,
    lambda x: x,
    functools.partial(never),
    Plain().__call__,
    Plain(),
    pydantic.validate_call(never),
    len,
]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        *((each, "offer it in tools") for each in FUNCTIONS),
        (list[never], "never is a function"),
        (holding(list[never], []), "in the field 'x', never is a function"),
        (pydantic.TypeAdapter(never), "never is a function"),
        (holding(pydantic.ImportString), "in the field 'x', what an ImportString imports is code"),
        (holding(SkipJsonSchema[list[pydantic.ImportString[Any]]], []), "ImportString"),
        (holding(collections.abc.Callable[[], int]), "in the field 'x', a Callable is code"),
        (holding(type[int]), "use a Literal or an Enum"),
        (Plain, "Plain can't be read from JSON; use a dataclass"),
        (dataclasses.make_dataclass("Holder", [("x", list[Plain])]), "in the field 'x', Plain can't be read from JSON"),
        (holding(Plain), "in the field 'x', Plain can't be read from JSON"),
        (holding(Circle), "use a dataclass or a Struct around it"),
        (
            Annotated[Plain, pydantic.PlainValidator(Plain, json_schema_input_type=Plain)],
            "Plain can't be read from JSON",
        ),
        (list["Missing"], "names 'Missing', which is not defined"),  # noqa: F821
        (holding("Missing"), "names 'Missing', which is not defined"),
        (Garden({}), "pass its class"),
        (Circle(1), "pass its class"),
        (holding(int, Field(validation_alias=at("a", 10**9))), "index past the limit"),
        (Choice({"a": 1}), "description of 'a' must be a string"),
    ],
)
def test_what_cannot_be_an_answer_is_refused_with_what_to_use(output, words):
    with pytest.raises(ConstraintError, match=re.escape(words)):
        resolve(output)


def test_the_descriptions_of_a_choice_are_shown_but_are_no_options(compile_):
    choice = Choice({"a": "means this", "b": None, "c": "means\nthat"})
    lines = resolve(choice).description(always=False).splitlines()
    assert {'Answer "a" for: means this', 'Answer "b"', 'Answer "c" for: means that'} <= set(lines)
    assert resolve(choice).spec == resolve(Choice(["a", "b", "c"])).spec == resolve(Choice({"c", "b", "a"})).spec
