"""Answer each line of a JSONL file. Run the same command again to resume."""

import argparse
import signal
import sys
from contextlib import suppress
from functools import partial

from maskloop.cli import flags
from maskloop.cli.text import say
from maskloop.errors import UnavailableError

_FAILED_LINES, _UNFINISHED = 1, 3
_RESUME = "run the same command again to resume"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    lines = 'lines of {"id", "prompt" or "messages", ...} or for OpenAI\'s Batch API'
    add("input", metavar="IN", help=f"{lines}; - is standard input")
    add("target", metavar="OUT", help="gets one record for each line; those that it has are kept")
    repeated = partial(add, action="append", default=[])
    repeated("--ignore", metavar="KEY", help="this key of a line is your own; may be repeated")
    redo = "redo the lines that have an error, or whose answer was cut off or closed early"
    repeated("--retry", choices=["errors", "cut", "closed"], help=f"{redo}; may be repeated")
    stale = "answers to lines that have changed or are gone, or from another model"
    add("--prune", action="store_true", help=f"delete {stale}")
    flags.add_model(parser)
    flags.add_request(parser)


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, _interrupt)
    from maskloop.cli.batch.runner import complete  # Imported here, so that --help is quick.

    try:
        tally = complete(arguments)
    except UnavailableError as error:
        say(f"maskloop: {error}; {_RESUME}")
        sys.exit(_UNFINISHED)
    if tally["error"] or tally["incomplete"]:
        sys.exit(_FAILED_LINES)


def _interrupt(number: int, _: object) -> None:
    """Every record is already saved. Dying of the signal, rather than exiting, also stops a shell's loop."""
    signal.signal(number, signal.SIG_DFL)
    with suppress(OSError, RuntimeError):  # The signal may have come in the middle of another write.
        print(f"\nmaskloop: interrupted; {_RESUME}", file=sys.stderr, flush=True)
    signal.raise_signal(number)
