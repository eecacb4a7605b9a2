"""Answer each line of a JSONL file, or each row of a table. Run the same command again to resume."""

import argparse
import codecs
import signal
import sys
from contextlib import suppress
from functools import partial

from maskloop.cli import flags
from maskloop.cli.text import say
from maskloop.errors import OverloadedError, UnavailableError

_FAILED_LINES, _UNFINISHED = 1, 3
_RESUME = "run the same command again to resume"

_INPUT = """JSONL or a JSON array of {"id", "prompt" or "messages", ...}, or lines for OpenAI's Batch API. With
--template or --classify: CSV, TSV, Parquet, or JSON objects with any keys. - is standard input. With --url, lines for
the Batch API are refused"""
_OUTPUT = """a .csv, .tsv or .parquet file gets the input's columns, then one for each field (answer.NAME if the name is
taken), then overruled, doubted and error (maskloop.NAME if taken). It is written at the end, from OUT.records.jsonl.
Any other file gets those records: one for each line, and those that it has are kept. In CSV and TSV, a formula in an
answer gets a ' before it, also after a line break or a separator at which some spreadsheet would start a cell"""
_TEMPLATE = """each row's prompt, with {column} for a cell, and {{ or }} for a brace. No column is then an option, and
quotes are copied from the cells that it names. Default for a table: {prompt}. To label rows, --classify is more
accurate than this with --choice"""
_IMAGE = """the column that has each row's pictures: a path, or several on lines of their own or as a JSON array. A path
is looked for beside IN, and then here. Default: the column images, if it names files and the model sees images, unless
--template or --ignore names it"""
_CLASSIFY = """label each row's cell of this column, with labels from --choice or --labels. Every label is scored, and
the model's bias towards some is taken off. Of the request's flags it takes --system, --confidence and --timeout"""
_LABELS = (
    'in place of --choice, a JSON object of labels and descriptions: {"bug": "Something is broken", "other": null}'
)
_MANY = """the answer is a list of all the labels that apply. A cell of --expected then has them in any order, as a JSON
array or with commas"""
_ENCODING = """of CSV, TSV, JSON or JSONL, such as cp1252; default: UTF-8, or as a file's byte order mark says. A pipe
in another encoding is read to its end before any line is answered"""
_EXPECTED = """print how the answers compare with this column, which holds whole answers or has a field's name; or give
FIELD=COLUMN. Numbers are compared by value, text by its letters and case, and lists in order. What pandas saves, such
as 1.0, a date's midnight or ['a', 'b'], counts as what it stands for. A blank cell is left out, but a null in JSON
expects null if the answer may be that. A row that failed is wrong. May be repeated"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help=_INPUT)
    add("target", metavar="OUT", help=_OUTPUT)
    add("--template", metavar="TEXT", help=_TEMPLATE)
    add("--image", metavar="COLUMN", help=_IMAGE)
    add("--encoding", type=_encoding, metavar="NAME", help=_ENCODING)
    repeated = partial(add, action="append", default=[])
    repeated("--expected", metavar="COLUMN", help=_EXPECTED)
    repeated("--ignore", metavar="KEY", help="this key of a line is your own; may be repeated")
    redo = "redo the lines that have an error, or whose answer was cut off or closed early"
    repeated("--retry", choices=["errors", "cut", "closed"], help=f"{redo}; may be repeated")
    stale = "answers to lines that have changed or are gone, or from another model"
    add("--prune", action="store_true", help=f"delete {stale}")
    labelling = parser.add_argument_group("labelling").add_argument
    labelling("--classify", metavar="COLUMN", help=_CLASSIFY)
    labelling("--labels", metavar="FILE", help=_LABELS)
    labelling("--instructions", metavar="TEXT", help="what the labels should say about a text")
    labelling("--many", action="store_true", help=_MANY)
    flags.add_model(parser, may_be_served=True)
    flags.add_request(parser)


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, _interrupt)
    from maskloop.cli.batch.runner import complete  # Imported here, so that --help is quick.

    try:
        tally = complete(arguments)
    except (UnavailableError, OverloadedError) as error:
        say(f"maskloop: {error}; {_RESUME}")
        sys.exit(_UNFINISHED)
    if tally["error"] or tally["incomplete"]:
        sys.exit(_FAILED_LINES)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(
            f"{name!r} is no encoding of text; try cp1252, mac-roman or shift-jis"
        ) from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _interrupt(number: int, _: object) -> None:
    """Every record is already saved. Dying of the signal, rather than exiting, also stops a shell's loop."""
    signal.signal(number, signal.SIG_DFL)
    with suppress(OSError, RuntimeError):  # The signal may have come in the middle of another write.
        print(f"\nmaskloop: interrupted; {_RESUME}", file=sys.stderr, flush=True)
    signal.raise_signal(number)
