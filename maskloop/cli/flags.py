"""The flags that commands share: the model, the shape of the answer, and the request's options."""

import argparse
import csv
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from maskloop.cli.text import read, say
from maskloop.errors import ArgumentError, ConstraintError
from maskloop.sizing.units import parse_bytes
from maskloop.types import BackendName, Choice, Gbnf, Json, JsonSchema, Lark, Regex, StructuralTag

if TYPE_CHECKING:
    from maskloop.client.address import Address
    from maskloop.runtime.intake.options import Options

_ONLY_LOCAL = ("revision", "adapter", "memory", "context", "backend", "quantize")
_URL = f"""use the model that this `maskloop serve` or router has, and load none. --model then names the served model,
the key comes from MASKLOOP_API_KEY, and {", ".join(f"--{name}" for name in _ONLY_LOCAL)} are the server's to set"""

CONSTRAINT_KINDS: dict[str, Callable[[Any], object]] = {
    "schema": JsonSchema,
    "regex": Regex,
    "choice": Choice,
    "gbnf": Gbnf,
    "lark": Lark,
    "json": lambda _: Json(),
    "structural_tag": StructuralTag,
}


@dataclass(frozen=True)
class GivenConstraint:
    """A constraint as a flag or a line of a batch gives it: one of the `CONSTRAINT_KINDS`, and its JSON value."""

    kind: str
    source: Any

    @property
    def output(self) -> object:
        return CONSTRAINT_KINDS[self.kind](self.source)


def add_model(
    parser: argparse.ArgumentParser, *, may_be_served: bool = False, action: type[argparse.Action] | str = "store"
) -> None:
    """The `action` is for the flags that belong to one model. The others belong to the device."""
    model = parser.add_argument_group("the model")
    own = partial(model.add_argument, action=action)
    own("--model", metavar="M", help="a Hugging Face name or a folder")
    own("--revision", metavar="REV", help="a branch, tag or commit on the hub")
    own("--adapter", metavar="FOLDER", help="an mlx-lm LoRA adapter")
    model.add_argument("--memory", metavar="SIZE", help="the memory to stay inside, such as 8GiB")
    own("--context", type=int, metavar="N", help="default: what fits in memory")
    add_backend(model.add_argument)
    add_quantize(own)
    if may_be_served:
        model.add_argument("--url", metavar="URL", help=_URL)


def add_backend(add: Callable[..., object]) -> None:
    add("--backend", choices=get_args(BackendName), help="what runs the model; default: chosen by the device")


def add_quantize(add: Callable[..., object]) -> None:
    add(
        "--quantize", type=int, choices=(8, 4), help="narrow the weights to this many bits; default: as they are stored"
    )


def add_request(parser: argparse.ArgumentParser) -> None:
    shape = parser.add_argument_group("the shape of the answer").add_mutually_exclusive_group()
    shape.add_argument("--schema", metavar="FILE", help="JSON that fits this JSON Schema")
    shape.add_argument("--regex", metavar="R", help="text that matches this regex")
    shape.add_argument("--choice", metavar="A,B", help='one of these; put "double quotes" around one with a comma')
    shape.add_argument("--gbnf", metavar="FILE", help="text in this GBNF grammar")
    shape.add_argument("--lark", metavar="FILE", help="text in this Lark grammar")
    shape.add_argument("--json", action="store_true", help="any JSON value")
    request = add_options(parser)
    request.add_argument("--raw", action="store_true", default=None, help="skip the chat template")
    detail = "low is quick, and high is all that the model can take; default: auto, which suits the device"
    request.add_argument("--image-detail", choices=["low", "auto", "high"], help=detail)
    request.add_argument("--max-tokens", type=int, metavar="N", help="default: the room left in the context")
    request.add_argument("--on-limit", choices=["cut", "close"], help="close: finish the document within the limit")
    request.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")


def add_options(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    """A flag that is named after one of `Options` sets it. Each defaults to None, which stands for "not given"."""
    request = parser.add_argument_group("the request")
    request.add_argument("--system", metavar="TEXT", help="a system prompt")
    request.add_argument("--confidence", action="store_true", default=None, help="say how likely each value was")
    request.add_argument("--temperature", type=float, metavar="T", help="default: 0, the likeliest token")
    request.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    request.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest P of the mass")
    request.add_argument("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest")
    request.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    request.add_argument("--timeout", type=float, metavar="SECONDS", help="counted after the model has loaded")
    return request


def memory(arguments: argparse.Namespace) -> int | None:
    return None if arguments.memory is None else parse_bytes(arguments.memory)


def address(arguments: argparse.Namespace) -> "Address | None":
    """The server that --url names, if it is given. Raises `ArgumentError`."""
    if arguments.url is None:
        return None
    from maskloop.client.address import Address

    for name in _ONLY_LOCAL:
        if getattr(arguments, name) is not None:
            raise ArgumentError(
                f"--{name} says how to load a model, and with --url the server has loaded its own; "
                f"give --{name} to `maskloop serve` instead"
            )
    return Address.read(arguments.url, arguments.model, None)


def find_model(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `load` or `Runtime.open`. Downloads the model if need be, and says that it is loading."""
    from maskloop.engine.model.files import find

    room = memory(arguments)
    source = find(arguments.model, arguments.revision, room, arguments.backend, arguments.quantize)
    say(f"Loading {source.name} ...")
    passed_on = {name: getattr(arguments, name) for name in ("adapter", "context", "backend", "quantize")}
    return {"model": source.folder, "memory": room, **passed_on}


def options(arguments: argparse.Namespace) -> "Options":
    from maskloop.runtime.intake.options import Options, validate

    if vars(arguments).get("raw") and arguments.system is not None:
        raise ArgumentError("--raw skips the chat template, so it can't go with --system")
    names = Options.__annotations__.keys() - {"context"}  # That flag is the runtime's, not a request's.
    return validate({name: value for name, value in vars(arguments).items() if name in names})


def shape(arguments: argparse.Namespace, *, will_load: bool = True) -> GivenConstraint | None:
    """The flags' constraint, checked as far as it can be with no model. Raises `ArgumentError` or `ConstraintError`.

    If the command `will_load` a model, the engine is imported meanwhile.
    """
    from maskloop.runtime.report import precheck

    given = _shape(arguments)
    try:
        if given:
            precheck(given.output, meanwhile=_import_engine if will_load else None)
    except ConstraintError as error:
        raise in_its_file(error, arguments) from None
    return given


def _import_engine() -> None:
    """These imports come next in any case, and take about as long as a worker takes to start."""
    with suppress(ImportError):  # Loading the model reports it.
        import_module("maskloop.runtime.api")
        import_module("maskloop.engine.model.loading")


def in_its_file(error: ConstraintError, arguments: argparse.Namespace) -> ConstraintError:
    file = arguments.schema or arguments.gbnf or arguments.lark
    return ConstraintError(f"{file}: {error}" if file else str(error))


def listed(text: str) -> list[str]:
    """The items between the commas. One that has a comma of its own is in double quotes."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [item.strip() for row in rows for item in row if item.strip()]


def _shape(arguments: argparse.Namespace) -> GivenConstraint | None:
    for kind in ("schema", "gbnf", "lark"):
        if (file := getattr(arguments, kind)) is not None:
            return GivenConstraint(kind, read(file))
    if arguments.regex is not None:
        return GivenConstraint("regex", arguments.regex)
    if arguments.choice is not None:
        return GivenConstraint("choice", listed(arguments.choice))
    return GivenConstraint("json", True) if arguments.json else None
