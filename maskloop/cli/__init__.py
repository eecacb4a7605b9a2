"""The `maskloop` command. Standard output carries the answer alone."""

import argparse
import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from maskloop.cli import batch, check, extract, run, serve, size
from maskloop.cli.text import shown
from maskloop.errors import AnswerError, IncompleteError, MaskloopError, UnavailableError

_NOT_THE_INPUTS_FAULT = (AnswerError, IncompleteError, TimeoutError, UnavailableError)


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"maskloop: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for a finished answer, 2 for bad input, and 1 for any other failure."""
    parser = _ArgumentParser(
        prog="maskloop", description="Structured output from local language models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"maskloop {version('maskloop')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, extract, batch, serve, size, check):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(command=module.run)
        module.configure(command)
    arguments = parser.parse_args(argv)
    # There is nothing to save, so Ctrl-C ends the command at once, as it ends any other.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    atexit.register(gc.freeze)  # Python's last collections would spend a quarter of a second on the libraries' objects.
    try:
        arguments.command(arguments)
    except MaskloopError as error:
        print(shown(f"maskloop: {error}"), file=sys.stderr)
        return 1 if isinstance(error, _NOT_THE_INPUTS_FAULT) else 2
    return 0
