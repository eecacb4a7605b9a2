"""Answer one prompt, streaming to standard output."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from maskloop.cli import flags
from maskloop.cli.text import say, shown
from maskloop.errors import AnswerError, ArgumentError, IncompleteError
from maskloop.grammar.match.answers.scanning import spans
from maskloop.grammar.spec.bounds import pointer
from maskloop.images import sources
from maskloop.types import Confidence, Reason, Result

if TYPE_CHECKING:
    from maskloop.runtime.blocking import BlockingRuntime
    from maskloop.runtime.intake.options import Options

_YELLOW, _PLAIN = "\x1b[33m", "\x1b[0m"
_OPTIONS = _PLACES = 10
_CAUSES = {"constraint": "the constraint", "repair": "a repair", "closing": "closing"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the prompt, or - to read it from standard input")
    parser.add_argument(
        "--source", metavar="TEXT", help='what the schema\'s "x-quote" strings copy; default: the prompt'
    )
    parser.add_argument(
        "--image", dest="images", action="append", metavar="FILE", help="show the model this picture; may be repeated"
    )
    flags.add_model(parser)
    flags.add_request(parser)


def run(arguments: argparse.Namespace) -> None:
    options, shape = flags.options(arguments), flags.shape(arguments)
    from maskloop.runtime.blocking import load  # Imported here, so that --help is quick, and the check starts early.

    output = shape.output if shape else None
    prompt = _prompt(arguments.prompt)
    for index, image in enumerate(options.get("images") or ()):  # A wrong path is reported before any download.
        sources.read(image, sources.name_of(image, index))
    model = flags.find_model(arguments)
    started = time.monotonic()
    with load(**model) as llm:
        say(f"Loaded in {time.monotonic() - started:.1f} s.")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends us quietly. The downloads are over.
        # A value's colour is known only at the answer's end.
        result = (_whole if options.get("confidence") else _streamed)(llm, prompt, output, options)
    if result.confidence:
        say_confidence(result.confidence, result.probabilities)
    say_overruled(result.overruled)
    for place, (start, end) in result.spans.items():
        say(f"Quoted: {place or 'the answer'} is characters {start} to {end} of the source.")
    tokens = result.usage.completion_tokens
    if result.closed_early:
        say(f"Note: the answer was closed early, after {tokens} tokens.")
    elif result.finish_reason == "length":
        cut = f"the answer was cut off after {tokens} tokens"
        if output is not None:
            raise IncompleteError(f"{cut}, so it is not complete; raise --max-tokens, or add --on-limit close")
        say(f"Note: {cut}.")


def _streamed(llm: "BlockingRuntime", prompt: str, output: object, options: "Options") -> Result[Any]:
    with llm.stream(prompt, output=output, **options) as stream:
        try:
            for chunk in stream:
                write(chunk.text)
        finally:
            write("\n")
    return stream.result


def _whole(llm: "BlockingRuntime", prompt: str, output: object, options: "Options") -> Result[Any]:
    try:
        result = llm.generate(prompt, output=output, **options)
    except AnswerError as error:
        write(f"{error.text}\n")
        raise
    if result.confidence and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        sys.stdout.buffer.write(coloured(result.text, result.confidence).encode())
    else:
        write(result.text)
    write("\n")
    return result


def _prompt(argument: str) -> str:
    if argument == "-":
        try:
            argument = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise ArgumentError(f"standard input is not valid UTF-8: {error}") from None
    if not argument.strip():
        raise ArgumentError("the prompt is empty")
    return argument


def write(text: str) -> None:
    """A pipe gets the answer exactly. A terminal gets control characters escaped, so that they stay text."""
    sys.stdout.buffer.write((shown(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def coloured(text: str, confidence: Mapping[str, Confidence]) -> str:
    """The answer for a terminal, with each doubtful value in yellow. A container is coloured only if it is empty."""
    if confidence.keys() == {""}:
        return f"{_YELLOW}{shown(text)}{_PLAIN}" if confidence[""].doubtful else shown(text)
    written, pieces, at = text.encode(), list[str](), 0
    for path, value in spans(written):
        is_doubtful = (field := confidence.get(pointer("", *path))) and field.doubtful
        if is_doubtful and not (value.is_container and written[value.start + 1 : value.end - 1].strip()):
            before, doubtful = written[at : value.start], written[value.start : value.end]
            pieces += shown(before.decode()), _YELLOW, shown(doubtful.decode()), _PLAIN
            at = value.end
    return "".join([*pieces, shown(written[at:].decode())])


def say_overruled(overruled: Mapping[str, Reason]) -> None:
    for reason in dict.fromkeys(overruled.values()):
        places = [place or "the answer" for place in overruled if overruled[place] == reason]
        more = f" and {len(places) - _PLACES:,} more" * (len(places) > _PLACES)
        say(f"Note: {_CAUSES[reason]} overruled the model at {', '.join(places[:_PLACES])}{more}.")


def say_confidence(confidence: Mapping[str, Confidence], probabilities: Mapping[str, float] | None) -> None:
    say("likely  masked  value")
    for place, field in confidence.items():
        name = (place or "(the answer)") + "  (doubtful)" * field.doubtful
        name += "" if field.wanted is None else f"  wanted {json.dumps(field.wanted, ensure_ascii=False)}"
        say(f"{field.probability:6.1%}  {field.masked:6.1%}  {name}")
    if probabilities:
        say("likely  option")
        for option in sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:_OPTIONS]:
            say(f"{probabilities[option]:6.1%}  {json.dumps(option, ensure_ascii=False)}")
