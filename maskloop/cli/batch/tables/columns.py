"""The columns that answers add to a table: their names, their types, and each row's cells."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from maskloop import limits
from maskloop.cli.batch.tables import fields, kinds
from maskloop.cli.batch.tables.answers import Answer
from maskloop.cli.batch.tables.fields import WHOLE, Fields, Place
from maskloop.cli.batch.tables.kinds import Kinds
from maskloop.cli.batch.tables.rows import plain
from maskloop.cli.batch.tables.values import Value
from maskloop.cli.text import say


class AddedColumns:
    """Show it every answer with `add` before reading anything from it."""

    def __init__(self, taken: Iterable[str], usual: Fields | None, *, has_doubts: bool) -> None:
        """`taken` are the input's names, and `usual` the fields of the flags' constraint, if there is one."""
        self._taken = set(map(plain, taken))
        self._has_doubts = has_doubts
        self._kinds: defaultdict[Place, Kinds] = defaultdict(kinds.of_column)
        self._declared: set[Place] = set()
        self._last: Fields | None = None
        if usual:
            self._declare(usual)

    def add(self, answer: Answer) -> None:
        if answer.fields is not self._last and not answer.error:
            self._declare(answer.fields)
        self._has_doubts |= answer.doubted is not None
        for place, value in self._split(answer).items():
            if value is not None:
                self._kinds[place].add(value)

    @property
    def kinds(self) -> dict[str, Kinds]:
        """Each column by its name, in order."""
        of_fields = {name: self._kinds[place] for place, name in self._names.items()}
        return of_fields | {name: Kinds() for name in self._statuses.values()}

    def cells(self, answer: Answer) -> list[Value]:
        values = self._split(answer)
        closed = [f"{name} (closed early)" for name in self._holders(answer.overruled, "closing")]
        overruled = self._holders(answer.overruled, "constraint", "repair")
        statuses = {
            "overruled": ", ".join(overruled + closed),
            "doubted": ", ".join(dict.fromkeys(map(self._holder, answer.doubted or ()))),
            "error": answer.error,
        }
        return [*map(values.get, self._names), *(statuses[each] or None for each in self._statuses)]

    def _declare(self, given: Fields) -> None:
        """Lines may bring schemas of their own. Those that come after the table is full are not split."""
        self._last = given
        if len(self._declared | given.types.keys()) <= limits.TABLE_FIELDS:
            self._declared |= given.types.keys()
            for place, (types, item_types) in given.types.items():
                self._kinds[place].declared |= types
                if items := self._kinds[place].items:
                    items.declared |= item_types

    def _split(self, answer: Answer) -> dict[Place, Value]:
        return dict((answer.fields if answer.fields.types.keys() <= self._declared else WHOLE).split(answer.value))

    @cached_property
    def _statuses(self) -> dict[str, str]:
        """These are named before the fields, so that no schema can put a model's words in the column "error"."""
        names = ("overruled", "doubted", "error") if self._has_doubts else ("overruled", "error")
        return {name: self._unique(name, "maskloop.", ()) for name in names}

    @cached_property
    def _names(self) -> dict[Place, str]:
        wished = {place: fields.name(place) for place in self._kinds or [()]}
        self._taken.update(self._statuses.values())
        return {place: self._unique(name, "answer.", wished.values()) for place, name in wished.items()}

    def _unique(self, wish: str, prefix: str, wishes: Collection[str]) -> str:
        name = wish
        while plain(name) in self._taken or (name != wish and name in wishes):
            name = prefix + name
        if name != wish:
            say(f'Note: the name "{wish}" is taken, so that column of the answers is "{name}".')
        self._taken.add(plain(name))
        return name

    def _holders(self, reasons: Mapping[Place, str], *wanted: str) -> list[str]:
        return list(dict.fromkeys(self._holder(place) for place, reason in reasons.items() if reason in wanted))

    def _holder(self, place: Place) -> str:
        """The name of the column that holds the value at this place. An object that was split has its own name."""
        outer = (place[:end] for end in range(len(place), -1, -1))
        return next((self._names[each] for each in outer if each in self._names), fields.name(place))
