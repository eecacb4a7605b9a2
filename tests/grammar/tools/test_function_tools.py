"""Functions and generic classes as tools."""

import dataclasses
import functools
import json
import typing
from decimal import Decimal
from typing import Annotated, Generic, Literal, NotRequired, TypeVar, Unpack

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field

from maskloop import AnswerError, ConstraintError, ToolCall, testing
from maskloop.grammar.tools import parsing
from maskloop.grammar.tools.declarations import chosen, read_tools
from maskloop.grammar.tools.formats import FORMATS
from maskloop.grammar.tools.offer import Offer

T = TypeVar("T")


def declared(tool):
    (read,) = read_tools([tool]).values()
    return read.declaration()["function"]


def weather(city: str, days: int = 1):
    raise SystemExit("it ran")


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    city: Its name.\n    days (int): How far ahead.\n\nReturns:\n    Degrees.",
        "Parameters\n----------\ncity : str\n    Its name.\ndays : int, optional\n    How far ahead.",
        ":param city: Its name.\n:param int days: How far ahead.\n:returns: Degrees.",
    ],
)
def test_a_tool_is_read_from_a_signature_and_a_docstring(monkeypatch, sections):
    monkeypatch.setattr(weather, "__doc__", f"Get the weather.\n\nIt may be wrong.\n\n{sections}")
    tool = declared(weather)
    assert (tool["name"], tool["description"]) == ("weather", "Get the weather.\n\nIt may be wrong.")
    assert tool["parameters"]["required"] == ["city"]
    assert tool["parameters"]["properties"] == {
        "city": {"title": "City", "type": "string", "description": "Its name."},
        "days": {"title": "Days", "type": "integer", "description": "How far ahead.", "default": 1},
    }


class Service:
    Count = int

    async def method(self, city: "str", days: "Count" = 1) -> "Undefined":  # noqa: F821
        """Get it."""
        raise SystemExit("it ran")

    @classmethod
    def of_class(cls, city: str, days: int = 1):
        """Get it."""

    def __call__(self, city: str, days: int = 1, *args, **kwargs):
        """Get it."""


def keyed(session: Service, city: str, *, key: str, days: int = 1):
    """Get it."""


class Keywords(typing.TypedDict):
    city: str
    days: "NotRequired[int]"


def unpacked(**keywords: Unpack[Keywords]):
    """Get it."""


@pydantic.validate_call
def validated(city: str = Field(min_length=1), days: "Annotated[int, Field(ge=1)]" = 1):
    """Get it."""
    raise SystemExit("it ran")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Service().method, "method"),
        (Service.of_class, "of_class"),
        (Service(), "Service"),
        (functools.partial(keyed, Service(), key="secret"), "keyed"),
        (functools.cache(Service().method), "method"),
        (unpacked, "unpacked"),
        (validated, "validated"),
    ],
)
async def test_any_callable_is_a_tool_and_is_never_run(function, name):
    tool = declared(function)
    assert (tool["name"], tool["description"], [*tool["parameters"]["properties"]]) == (
        name,
        "Get it.",
        ["city", "days"],
    )
    call = ToolCall(name, {"city": "Oslo"})
    wrong = [{"days": 1}, {"city": "Oslo", "days": "x"}, {"city": "Oslo", "key": "mine"}]
    runtime = testing.scripted([call, *(ToolCall(name, each) for each in wrong)])
    assert (await runtime.generate("?", tools=[weather, function], tool_choice=function)).tool_calls == (call,)
    for _ in wrong:
        with pytest.raises(AnswerError):
            await runtime.generate("?", tools=[function])


def test_annotations_describe_and_bound_parameters_and_open_the_variadic_ones():
    def plot(
        a: Annotated[int, "Across."], b: Annotated[int, Field(description="Up.", le=3)], /, *rest: int, **tags: str
    ):
        """Args:
        b: Outranked.
        """

    schema = declared(plot)["parameters"]
    a, b, rest = schema["properties"].values()
    assert (a["description"], b["description"], b["maximum"]) == ("Across.", "Up.", 3)
    assert (rest["items"], schema["additionalProperties"]) == ({"type": "integer"}, {"type": "string"})
    assert declared({"name": "double", "parameters": lambda x: 2 * x})["parameters"]["required"] == ["x"]


def needs_a_name(x: "Undefined"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        (lambda x: x, "is a lambda, which has no name"),
        (Service.method, "offer the method of an instance"),
        (keyed, "tool 'keyed': in the field 'session', .* functools.partial"),
        (needs_a_name, "names 'Undefined'"),
        ({"name": "f", "parameters": lambda *args, **kwargs: 0}, "functools.wraps"),
        (int | str, "must be a function, a class, or a dict"),
    ],
)
def test_a_function_that_cannot_be_described_is_refused_with_the_way_out(tool, words):
    with pytest.raises((ValueError, ConstraintError), match=words):
        read_tools([tool])


class Box(BaseModel, Generic[T]):
    """Pack it."""

    item: T


@dataclasses.dataclass
class Bag(Generic[T]):
    """Pack it."""

    item: T


class Crate(msgspec.Struct, Generic[T]):
    """Pack it."""

    item: T
    inner: "Crate[T] | None" = None


def test_generic_tools_get_legal_names_that_differ():
    names = {
        Box[int]: "Box_int",
        Box[Box[list[str]]]: "Box_Box_list_str",
        Bag[int | None]: "Bag_int_or_None",
        Crate[int]: "Crate_int",
        Box[Literal["a b"]]: "Box_a_b",
        Box[Literal['a"b']]: "Box_a_b_2",
        Box[Literal["x" * 200]]: "Box_" + "x" * 116,
    }
    tools = read_tools([*names])
    assert [(tool.name, tool.description) for tool in tools.values()] == [(n, "Pack it.") for n in names.values()]
    assert [[*chosen(tools, kind)[0]] for kind in names] == [[name] for name in names.values()]
    assert [*declared(Crate[int])["parameters"]["properties"]] == ["item", "inner"]
    with pytest.raises(ValueError, match="two tools are named 'Box_int'"):
        read_tools([Box[int], Box[int]])


def pay(amount: Decimal, fees: list[Decimal | None], rate: float): ...


@pytest.mark.parametrize("format_", FORMATS)
def test_a_decimal_argument_keeps_every_digit(format_):
    digits = "0.10000000000000000001"
    offer = Offer(format_, {"pay": read_tools([pay])["pay"].parameters.spec}, True, 1)
    text = offer.form.write([("pay", {"amount": 0.25, "fees": [0.25, 1.5], "rate": 0.25})]).replace("0.25", digits)
    (call,) = parsing.check(offer.spec(), text)
    assert (
        call.arguments
        == json.loads(json.dumps(call.arguments))
        == {"amount": digits, "fees": [digits, 1.5], "rate": 0.1}
    )
    assert type(call.arguments["rate"]) is float


async def test_a_scripted_call_may_hold_typed_values():
    amount = Decimal("0.10000000000000000001")
    runtime = testing.scripted([ToolCall("Box_Decimal", {"item": amount})])
    (call,) = (await runtime.generate("?", tools=[Box[Decimal]])).tool_calls
    assert Box[Decimal](**call.arguments).item == amount
