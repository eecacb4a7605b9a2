"""`--expected`: how the answers compare with those that the input has for its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from maskloop import limits
from maskloop.cli.batch.comparing import is_right, number, parsed
from maskloop.cli.batch.scratch import Scratch
from maskloop.cli.batch.tables import fields
from maskloop.cli.batch.tables.answers import Answer
from maskloop.cli.batch.tables.fields import Fields, Place
from maskloop.cli.batch.tables.objects import JsonTable
from maskloop.cli.batch.tables.rows import Row, Table, find, folded, listed, matching
from maskloop.cli.batch.tables.values import Number, Value, as_text, encodable, is_blank
from maskloop.errors import ArgumentError


def column_names(given: Iterable[str]) -> list[str]:
    """The names of the columns that these flags may mean."""
    return [name for each in given for name in (each, *each.split("=", 1)[1:])]


class Expected:
    """Each flag names a column, or gives FIELD=COLUMN. A column that has no field's name holds whole answers."""

    def __init__(
        self, given: Sequence[str], table: Table, usual: Fields | None, read: Callable[[Value], Value] | None = None
    ) -> None:
        """`usual` are the fields of the flags' constraint, and `read` puts a cell in the form that answers have.

        Raises `ArgumentError`, also for a cell that fits no field.
        """
        self._table, self._read = table, read
        self._named = [self._read_flag(each, usual) for each in dict.fromkeys(given)]
        if usual and not usual.may_have_keys and len(self._named) > 1:
            raise ArgumentError("the answer has no fields, so give --expected once")
        self.columns = [key for key, _ in self._named]
        labelled = sum(bool(self._labels(row, usual or fields.WHOLE, strict=True)) for row in table.rows())
        if not labelled:
            raise ArgumentError(f"--expected has nothing to compare with: {listed(self.columns)} is blank in every row")

    def report(self, answers: Iterable[Answer]) -> list[str]:
        scores = _Scores()
        for answer in answers:
            scores.rows += 1
            for place, label in self._labels(answer.row, answer.fields, strict=False).items():
                scores.add(answer, place, label)
        return list(scores.lines())

    def _read_flag(self, flag: str, usual: Fields | None) -> tuple[str, str | None]:
        """The column's key, and the name of the field if the flag gives one."""
        if "=" not in flag or matching(self._table, flag):
            return find(self._table, flag, "--expected"), None
        field, column = flag.split("=", 1)
        if usual and (usual.objects or not usual.may_have_keys) and _place(field, usual) is None:
            raise ArgumentError(f'--expected {flag}: the answer has no field "{field}"; it has {_listed(usual)}')
        return find(self._table, column, "--expected"), field

    def _labels(self, row: Row, known: Fields, *, strict: bool) -> dict[Place, Value]:
        labels: dict[Place, Value] = {}
        for key, field in self._named:
            cell = row.cells.get(key)
            # Only JSON can tell a null from a cell that nobody filled in.
            is_null = cell is None and isinstance(self._table, JsonTable) and key in row.cells
            if is_blank(cell) and not is_null:
                continue
            place = _place(field or key, known)
            if place is None:  # Where no schema lists the fields, each of several columns can only be one of them.
                is_field = field or (len(self._named) > 1 and not known.objects)
                place = tuple((field or key).split(".")) if is_field else ()
            if place in known.objects and not isinstance(cell := parsed(cell), dict):
                inside = [each for each in known.types if each[: len(place)] == place]
                if len(inside) == 1:
                    place, cell = inside[0], row.cells[key]
                elif strict and cell is not None:
                    raise ArgumentError(
                        f'--expected: "{key}" in {self._table.unit} {row.number} is {as_text(cell)!r:.60}, not a JSON '
                        f"object; if it is one field, give --expected FIELD={key}. The fields are {_listed(known)}"
                    )
            if is_null and place in known.never_null:  # pandas writes null for a label that is missing.
                continue
            labels.update(_split(self._read(cell) if self._read else cell, place, known))
        return labels


def _listed(known: Fields) -> str:
    return listed([fields.name(place) for place in known.types])


def _place(name: str, known: Fields) -> Place | None:
    """The field or the object that has this name. People capitalise their headers, so case counts only in a tie."""
    names = {fields.name(place): place for place in (*known.objects, *known.types)}
    return names.get(name, next((place for each, place in names.items() if folded(each) == folded(name)), None))


def _split(label: Value, place: Place, known: Fields) -> Iterator[tuple[Place, Value]]:
    """A key that the schema lacks is a field too, so that a misspelt one shows. With no schema, the top's keys are."""
    is_unknown = not place and not known.objects
    if isinstance(members := parsed(label) if is_unknown else label, dict) and (is_unknown or place in known.objects):
        for key, member in members.items():
            yield from _split(member, (*place, key), known)
    else:
        yield place, label


def _is_no_choice(label: Value, choices: Sequence[Value]) -> bool:
    """Whether the label, or an item of it, is none of the choices, so that no answer could be right."""
    items = found if isinstance(found := parsed(label), list) and label not in choices else [label]
    others = (item for item in items if item not in choices and parsed(item) is not None)
    return bool(choices) and any(not any(is_right(item, choice) for choice in choices) for item in others)


def _shown(value: Value) -> str:
    text = encodable("null" if value is None else as_text(value).strip() or '""')
    return text if len(text) <= 60 else f"{text[:57]}..."


class _Scores:
    """Free text has as many confusions as rows, so they are counted on the disk."""

    def __init__(self) -> None:
        self.rows = 0
        self._marks = Scratch("CREATE TABLE marks (field, outcome, doubted, is_no_number, is_no_choice, label, value)")

    def add(self, answer: Answer, place: Place, label: Value) -> None:
        value = answer.value
        for key in place:
            value = value.get(key) if isinstance(value, dict) else None
        outcome = "failed" if answer.error else "right" if is_right(label, value) else "wrong"
        doubted = None
        if answer.doubted is not None:  # A doubt counts if it is about the field, a part of it, or all that holds it.
            doubted = any(each[: len(place)] == place[: len(each)] for each in answer.doubted)
        is_no_number = isinstance(value, Number) and parsed(label) is not None and number(label) is None
        is_no_choice = outcome == "wrong" and _is_no_choice(label, answer.fields.choices.get(place, ()))
        mark = encodable(fields.name(place)), outcome, doubted, is_no_number, is_no_choice, _shown(label), _shown(value)
        self._marks.run("INSERT INTO marks VALUES (?, ?, ?, ?, ?, ?, ?)", *mark)

    def lines(self) -> Iterator[str]:
        self._marks.run("CREATE INDEX by_field ON marks (field, outcome)")
        for (field,) in self._marks.rows("SELECT field FROM marks GROUP BY field ORDER BY min(rowid)"):
            yield from self._of_field(field)
        if not self._marks.run("SELECT 1 FROM marks WHERE doubted IS NOT NULL"):
            yield "Answers from a run with --confidence also show how many of the wrong ones were doubted."

    def _of_field(self, field: str) -> Iterator[str]:
        marks = "FROM marks WHERE field = ? AND outcome = ?"
        counts = f"SELECT count(), count(doubted), coalesce(sum(doubted), 0) {marks}"
        right, wrong, failed = (self._marks.run(counts, field, each) for each in ("right", "wrong", "failed"))
        total = right[0] + wrong[0] + failed[0]
        parts = [f"{field}: {right[0]:,} of {total:,} right ({right[0] / total:.1%})", f"{wrong[0]:,} wrong"]
        parts += [f"{failed[0]:,} failed (counted as wrong)"] * bool(failed[0])
        parts += [f"{self.rows - total:,} unlabelled (left out)"] * (self.rows > total)
        yield ", ".join(parts)
        if wrong[1] or right[1]:
            yield f"  doubted: {wrong[2]:,} of the {wrong[1]:,} wrong, and {right[2]:,} of the {right[1]:,} right"
        commonest = f"SELECT count(), label, value {marks} GROUP BY label, value ORDER BY 1 DESC, min(rowid) LIMIT ?"
        for count, label, value in self._marks.rows(commonest, field, "wrong", limits.BATCH_CONFUSIONS):
            yield f"  {count:,} x expected {label}, got {value}"
        count, label = self._marks.run(f"SELECT count(), min(label) {marks} AND is_no_number", field, "wrong")
        if count:
            yield f"  Note: {count:,} of the wrong have a label that is no plain number, such as {label}; write 1234.5."
        count, label = self._marks.run(f"SELECT count(), min(label) {marks} AND is_no_choice", field, "wrong")
        if count:
            yield f"  Note: {count:,} of the wrong have a label that is not among the choices, such as {label}."
