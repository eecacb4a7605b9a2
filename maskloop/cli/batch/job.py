"""What a batch is asked to do: the rows of its input, the line that each makes, and the answers that they have."""

import argparse
import json
from collections.abc import Callable, Iterator

from maskloop.cli import flags
from maskloop.cli.batch.expected import Expected, column_names
from maskloop.cli.batch.files import InputFile, OutputFile
from maskloop.cli.batch.images import ImageFiles, in_cell
from maskloop.cli.batch.keys import LineKeys
from maskloop.cli.batch.labels import labelling
from maskloop.cli.batch.lines import Line, LineReader, invalid
from maskloop.cli.batch.resuming import RecordMatcher
from maskloop.cli.batch.tables import formats
from maskloop.cli.batch.tables.answers import Answer, read_answer
from maskloop.cli.batch.tables.fields import TEXT, WHOLE, Fields, of_output
from maskloop.cli.batch.tables.objects import JsonTable, row_of
from maskloop.cli.batch.tables.rows import Row, find, listed, matching
from maskloop.cli.batch.tables.values import Number, as_json, as_text, is_blank
from maskloop.cli.batch.template import BRACES, Cell, Template
from maskloop.errors import ArgumentError, UnavailableError
from maskloop.runtime.intake.options import Options


class Job:
    """Without a template, a JSON object is a request, whose keys may be options. With one, every cell is only data."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        options: Options,
        source: InputFile,
        sees_images: Callable[[], bool],
        *,
        makes_table: bool,
        will_load: bool,
    ) -> None:
        """Raises `ArgumentError` or `ConstraintError` for all that can be refused without a model."""
        self.labelling = labelling(arguments, options)
        template = "{prompt}" if arguments.template is None else arguments.template
        self._template = Cell(arguments.classify) if self.labelling else Template(template)
        self.shape = None if self.labelling else flags.shape(arguments, will_load=will_load)
        self.has_doubts = bool(options.get("confidence"))
        if self.labelling and arguments.image is not None:
            raise ArgumentError("--classify labels a text, so it can't go with --image; use --template and --choice")
        has_template = arguments.template is not None or self.labelling is not None or arguments.image is not None
        if has_template or arguments.expected or makes_table:
            source.spool()
        wanted = [*self._template.names, *filter(None, [arguments.image]), *column_names(arguments.expected)]
        writes_text = formats.suffix(arguments.target) in formats.DELIMITERS
        self.table = formats.open_table(source, wanted, has_template=has_template, as_text=writes_text)
        self.source = source
        self._requests = self.table if isinstance(self.table, JsonTable) and not has_template else None
        if not has_template and (makes_table or self.table.unit == "row"):
            self._check_prompts()
        self._columns = {} if self._requests else self._template_columns()
        files, own = ImageFiles(source.folder), [*arguments.ignore, *self._columns.values()]
        has_images = not (self._requests or self.labelling)
        self._images = files.column(self.table, arguments.image, own, sees_images) if has_images else None
        if not (self._template.names or self._images):
            raise ArgumentError('--template names no column, so every row would get the same prompt; try "... {text}"')
        self._id = None if self._requests else next(iter(matching(self.table, "id")), None)
        read = self.labelling.expected if self.labelling else None
        self.expected = Expected(arguments.expected, self.table, self.fields, read) if arguments.expected else None
        labels = self.expected.columns if self.expected else []
        for key in set(labels) & ({"prompt", "messages"} if self._requests else set(self._columns.values())):
            raise ArgumentError(f'--expected names "{key}", which is in the prompt, so the model would see the answer')
        self._reader = LineReader(options, self.shape, LineKeys([*arguments.ignore, *labels], arguments.model), files)

    @property
    def fields(self) -> Fields | None:
        """The fields of the flags' constraint, unless it leaves them open."""
        if self.labelling:
            return of_output(self.labelling.output)
        return of_output(self.shape.output) if self.shape and self.shape.kind != "json" else None

    def lines(self) -> Iterator[Line]:
        if self._requests:
            return (self._reader.read(number, data) for number, data in self._requests.texts())
        return map(self._line, self.table.rows())

    def answers(self, target: OutputFile) -> Iterator[Answer]:
        """Each row's answer, in the input's order. A record is found by its digest, so it can't go to another row."""
        matcher, usual = RecordMatcher(target), self.fields or (WHOLE if self.shape else TEXT)
        if self._requests:
            pairs = ((row_of(*each), self._reader.read(*each)) for each in self._requests.texts())
        else:
            pairs = ((row, self._line(row)) for row in self.table.rows())
        for row, line in pairs:
            if (start := matcher.claim(line)) is None:
                raise UnavailableError(f"{self.table.unit} {row.number} of {self.table.name} changed during the run")
            yield read_answer(row, usual if line.output is None else of_output(line.output), target.record_at(start))

    def _check_prompts(self) -> None:
        """A table of mere data gets one message, rather than an error for each of its rows."""
        names = ("prompt", "messages", "body") if self._requests else ("prompt",)
        if self.table.header and not any(matching(self.table, name) for name in names):
            raise ArgumentError(
                f'{self.table.name} has no column "prompt", so say what to ask, as in --template "... {{column}}". '
                f"Its columns are {listed(self.table.header)}"
            )

    def _template_columns(self) -> dict[str, str]:
        """The key of the column for each of the template's names."""
        try:
            return {name: find(self.table, name, self._template.flag) for name in self._template.names}
        except ArgumentError as error:
            holds_json = not self.labelling and any('"' in name for name in self._template.names)
            raise ArgumentError(f"{error}; {BRACES}" if holds_json else str(error)) from None

    def _line(self, row: Row) -> Line:
        id_ = None if self._id is None else _id(row.cells.get(self._id))
        cells = {name: row.cells.get(key) for name, key in self._columns.items()}
        if row.fault:
            return invalid(row.number, str(row.fault).encode(errors="replace"), None, row.fault)
        images = in_cell(row.cells.get(self._images)) if self._images else []
        if not images and all(map(is_blank, cells.values())):
            empty = listed([*cells, *filter(None, [self._images])], " or ")
            blank = ArgumentError(f"the row has nothing in {empty}, so there is nothing to ask")
            return invalid(row.number, json.dumps([id_, *cells]).encode(), id_, blank)
        texts = {name: "" if cell == Number("NaN") else as_text(cell) for name, cell in cells.items()}
        if self.labelling:
            return self._reader.of_text(row.number, id_, self._template.fill(texts), self.labelling)
        return self._reader.of_prompt(row.number, id_, self._template.fill(texts), "\n".join(texts.values()), images)


def _id(cell: object) -> object:
    """A record's id is JSON that Python writes, so one that would not come back the same is kept as its text."""
    if isinstance(cell, Number) and len(cell.text) < 100 and cell.text.removeprefix("-").isdigit():
        return int(cell.text)
    return cell if cell is None or isinstance(cell, str | bool) else as_json(cell)
