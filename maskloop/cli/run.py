"""Answer one prompt, streaming to standard output."""

import argparse
import csv
import signal
import sys
import time

from maskloop.cli.text import read, shown
from maskloop.errors import ArgumentError, ConstraintError, IncompleteError
from maskloop.types import Choice, Gbnf, Json, JsonSchema, Lark, Regex

_OPTIONS = (
    "system",
    "raw",
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "stop",
    "timeout",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
    parser.add_argument("prompt", metavar="PROMPT", help="the prompt, or - to read it from standard input")
    parser.add_argument("--model", metavar="M", help="a Hugging Face name or a folder")
    parser.add_argument("--memory", metavar="SIZE", help="the memory to stay inside, such as 8GiB")
    parser.add_argument("--context", type=int, metavar="N", help="default: what fits in memory")
    shape = parser.add_argument_group("the shape of the answer").add_mutually_exclusive_group()
    shape.add_argument("--schema", metavar="FILE", help="JSON that fits this JSON Schema")
    shape.add_argument("--regex", metavar="R", help="text that matches this regex")
    shape.add_argument("--choice", metavar="A,B", help='one of these; put "double quotes" around one with a comma')
    shape.add_argument("--gbnf", metavar="FILE", help="text in this GBNF grammar")
    shape.add_argument("--lark", metavar="FILE", help="text in this Lark grammar")
    shape.add_argument("--json", action="store_true", help="any JSON value")
    request = parser.add_argument_group("the request")
    request.add_argument("--system", metavar="TEXT", help="a system prompt")
    request.add_argument("--raw", action="store_true", help="skip the chat template")
    request.add_argument("--max-tokens", type=int, metavar="N", help="default: the room left in the context")
    request.add_argument("--temperature", type=float, metavar="T", help="default: 0, the likeliest token")
    request.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    request.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest P of the mass")
    request.add_argument("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest")
    request.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    request.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    request.add_argument("--timeout", type=float, metavar="SECONDS", help="counted after the model has loaded")


def run(arguments: argparse.Namespace) -> None:
    # Imported here, so that --help is quick.
    from maskloop.grammar.workers.precheck import precheck
    from maskloop.runtime.blocking import load
    from maskloop.runtime.options import validate

    options = validate({name: getattr(arguments, name) for name in _OPTIONS})
    output = _output(arguments)
    try:
        if output is not None:
            precheck(output)
    except ConstraintError as error:
        file = arguments.schema or arguments.gbnf or arguments.lark
        raise ConstraintError(f"{file}: {error}" if file else str(error)) from None
    prompt = _prompt(arguments.prompt)

    from maskloop.engine.files import find
    from maskloop.sizing.units import parse_bytes

    memory = None if arguments.memory is None else parse_bytes(arguments.memory)
    source = find(arguments.model, memory=memory)
    _progress(f"Loading {source.name} ...")
    started = time.monotonic()
    with load(source.folder, memory=memory, context=arguments.context) as llm:
        _progress(f"Loaded in {time.monotonic() - started:.1f} s.")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends us quietly. The downloads are over.
        with llm.stream(prompt, output=output, **options) as stream:
            try:
                for chunk in stream:
                    _write(chunk.text)
            finally:
                _write("\n")
    if stream.result.finish_reason == "length":
        cut = f"the answer was cut off after {stream.result.usage.completion_tokens} tokens"
        if output is not None:
            raise IncompleteError(f"{cut}, so it is not complete; raise --max-tokens or shorten the prompt")
        _progress(f"Note: {cut}.")


def _output(arguments: argparse.Namespace) -> object:
    if arguments.schema is not None:
        return JsonSchema(read(arguments.schema))
    if arguments.gbnf is not None:
        return Gbnf(read(arguments.gbnf))
    if arguments.lark is not None:
        return Lark(read(arguments.lark))
    if arguments.regex is not None:
        return Regex(arguments.regex)
    if arguments.choice is not None:
        rows = csv.reader(arguments.choice.splitlines(), skipinitialspace=True)
        return Choice([option.strip() for row in rows for option in row if option.strip()])
    return Json() if arguments.json else None


def _prompt(argument: str) -> str:
    if argument == "-":
        try:
            argument = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise ArgumentError(f"standard input is not valid UTF-8: {error}") from None
    if not argument.strip():
        raise ArgumentError("the prompt is empty")
    return argument


def _write(text: str) -> None:
    """A pipe gets the answer exactly. A terminal gets control characters spelt out, so that they stay text."""
    if sys.stdout.isatty():
        text = shown(text)
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
