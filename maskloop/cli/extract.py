"""Fill a JSON Schema from a text file of any length, or from each of several."""

import argparse
import asyncio
import json
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from maskloop import limits
from maskloop.cli import flags
from maskloop.cli.run import say_confidence, say_overruled, write
from maskloop.cli.text import one_line
from maskloop.errors import ArgumentError, IncompleteError, MaskloopError, UnavailableError
from maskloop.types import Result

if TYPE_CHECKING:
    from maskloop.client.address import Address
    from maskloop.runtime.jobs.calls import Jobs
    from maskloop.runtime.jobs.extract import ExtractOptions


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="plain text or Markdown, in UTF-8; - is standard input")
    add("--schema", metavar="FILE", required=True, help='the JSON Schema to fill; "x-quote": true makes a quote')
    add("--instructions", metavar="TEXT", help="what to extract")
    add("--piece-tokens", type=int, metavar="N", help="the size of the pieces in which a file is read")
    add(
        "--spans",
        action="store_true",
        help='print {"file", "value", "spans", "overruled"} on one line, as is done for each of several files; '
        "spans count characters, and a line break as one",
    )
    flags.add_model(parser, may_be_served=True)
    flags.add_options(parser).add_argument("--max-tokens", type=int, metavar="N", help="for the answer to one piece")


def run(arguments: argparse.Namespace) -> None:
    address = flags.address(arguments)
    own = {"instructions": arguments.instructions, "piece_tokens": arguments.piece_tokens}
    options = cast("ExtractOptions", {**flags.options(arguments), **own})
    if len(arguments.files) == 1:
        text = _document(arguments.files[0])
    elif missing := next((name for name in arguments.files if not Path(name).expanduser().is_file()), None):
        raise ArgumentError(f"{missing} is not a file")
    shape = flags.shape(arguments, will_load=address is None)
    assert shape
    opening = _served(address) if address else _loaded(flags.find_model(arguments))

    async def work() -> None:
        async with opening as runtime:
            if len(arguments.files) > 1:
                return await _several(runtime, arguments.files, shape.output, options)
            return _report(arguments, await runtime.extract(text, output=shape.output, **options))

    asyncio.run(work())


@asynccontextmanager
async def _loaded(model: dict[str, Any]) -> AsyncIterator["Jobs"]:
    from maskloop.runtime.api import Runtime  # Imported here, so that --help is quick.

    async with Runtime.open(**model) as runtime:
        yield runtime


@asynccontextmanager
async def _served(address: "Address") -> AsyncIterator["Jobs"]:
    from maskloop.cli.server import connected

    async with connected(address) as (client, _):
        yield client


def _print(text: str) -> None:
    """`| head` ends us quietly. At any other time the signal would mean a lost socket, which must not end us."""
    before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    write(text)
    signal.signal(signal.SIGPIPE, before)


def _report(arguments: argparse.Namespace, result: Result[Any]) -> None:
    _print(_record(arguments.files[0], result) if arguments.spans else f"{result.text}\n")
    if result.confidence and not arguments.spans:
        say_confidence(result.confidence, None)
    say_overruled(result.overruled)


async def _several(runtime: "Jobs", names: list[str], output: object, options: "ExtractOptions") -> None:
    """Prints a record for each file, in their order. One that fails gets an error, and the rest go on."""
    from maskloop.client.replies import OtherModelError
    from maskloop.process.bar import Bar

    async def outcome(name: str) -> Result[Any] | MaskloopError:
        try:
            return await runtime.extract(_document(name), output=output, **options | {"progress": False})
        except (OtherModelError, UnavailableError):
            raise
        except MaskloopError as error:
            return error

    failed, tasks = 0, dict[int, asyncio.Task[Result[Any] | MaskloopError]]()
    with Bar(total=len(names), unit="file", smoothing=0, disable=None) as bar:
        for index, name in enumerate(names):
            ahead = range(index + len(tasks), min(index + limits.FILES_AT_ONCE, len(names)))
            tasks |= {each: asyncio.create_task(outcome(names[each])) for each in ahead}
            done = await tasks.pop(index)
            with bar.external_write_mode():
                _print(_record(name, done))
                if isinstance(done, MaskloopError):
                    failed += 1
                    print(one_line(f"{name}: {done}"), file=sys.stderr)
            bar.update()
    if failed:
        raise IncompleteError(f"{failed:,} of the {len(names):,} files failed")


def _record(name: str, outcome: Result[Any] | MaskloopError) -> str:
    """The value is the answer's own text, so that a number keeps its digits."""
    from maskloop.cli.batch.records import error_members
    from maskloop.server.replies import extra_fields

    if isinstance(outcome, MaskloopError):
        return json.dumps({"file": name, "error": error_members(outcome)}) + "\n"
    more: dict[str, object] = {"spans": {}, "overruled": {}} | extra_fields(outcome)
    return f'{{"file": {json.dumps(name)}, "value": {outcome.text}, {json.dumps(more)[1:]}\n'


def _document(name: str) -> str:
    """A file's text, with each line break as one character, as Python's own `read_text` gives it."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(limits.DOCUMENT_BYTES + 1)
        if len(data) > limits.DOCUMENT_BYTES:
            raise ArgumentError(f"{name} is longer than the limit of {limits.DOCUMENT_BYTES:,} bytes; split it")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"can't read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 at byte {error.start + 1}; save it as plain text in UTF-8") from None
    if "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise ArgumentError(f"{name} is not plain text in UTF-8; save it as that")
    if not text.strip():
        raise ArgumentError(f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
