"""Say which rules of a constraint masks enforce, and which are checked after the answer."""

import argparse
from collections import Counter
from pathlib import Path

from maskloop.cli.text import print_lines, read
from maskloop.errors import ConstraintError
from maskloop.types import Gbnf, JsonSchema, Lark

_BY_SUFFIX = {".gbnf": Gbnf, ".lark": Lark}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a JSON Schema, or a grammar whose name ends in .gbnf or .lark")
    parser.add_argument("--model", metavar="M", help="compile for this model's tokenizer; no weights are loaded")


def run(arguments: argparse.Namespace) -> None:
    from maskloop.runtime.report import check  # Imported here, so that --help is quick.

    kind, text = _BY_SUFFIX.get(Path(arguments.file).suffix.lower(), JsonSchema), read(arguments.file)
    try:
        report = check(kind(text), arguments.model)
    except ConstraintError as error:
        is_misnamed = kind is JsonSchema and not text.lstrip().startswith("{")
        hint = " (a grammar's name must end in .gbnf or .lark)" if is_misnamed else ""
        raise ConstraintError(f"{arguments.file}: {error}{hint}") from None
    counts = Counter(sorted(rule.keyword for rule in report.enforced))
    enforced = ", ".join(keyword if count == 1 else f"{keyword} ({count})" for keyword, count in counts.items())
    print_lines(
        f"Enforced by masks: {enforced or 'nothing'}",
        f"Checked after the answer:{'' if report.checked_after else ' nothing'}",
        *(f"  {rule}" for rule in report.checked_after),
        f"Compile time: {report.compile_seconds * 1000:,.0f} ms to the first mask",
        *(f"Warning: {warning}" for warning in report.warnings),
    )
