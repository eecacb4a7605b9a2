"""What a column must be able to hold. A typed file needs to know that before its first row."""

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal

from maskloop.cli.batch.tables.values import Number, Value

_INT64 = re.compile(r"-?[0-9]{1,19}")
_SMALL_EXPONENT = re.compile(r"[^eE]*(?:[eE][+-]?[0-9]{1,4})?")
"""`Decimal` refuses an exponent that is far larger."""


@dataclass
class Kinds:
    declared: set[str] = field(default_factory=set)
    """The JSON Schema types that the schema allows, without null. It is empty if the schema doesn't say."""
    seen: set[str] = field(default_factory=set)
    """The types of the values, without null. A number is an "integer" only if it is written as one of 64 bits."""
    fits_floats: bool = True
    """Whether every number comes back from a float with the same digits."""
    whole_digits: float = 1
    decimal_places: int = 0
    items: "Kinds | None" = None
    """What the lists hold. It is None where lists aren't looked into."""

    def add(self, value: Value) -> None:
        if isinstance(value, Number):
            self._add_number(value.text)
        elif isinstance(value, list):
            self.seen.add("array")
            if self.items:
                for item in value:
                    self.items.add(item)
        elif value is not None:
            self.seen.add("boolean" if isinstance(value, bool) else "string" if isinstance(value, str) else "object")

    def _add_number(self, text: str) -> None:
        self.seen.add("integer" if _INT64.fullmatch(text) and -(2**63) <= int(text) < 2**63 else "number")
        if not _SMALL_EXPONENT.fullmatch(text):
            self.fits_floats, self.whole_digits = False, math.inf
        elif isinstance(exponent := (exact := Decimal(text)).as_tuple().exponent, int):
            self.fits_floats &= Decimal(repr(float(text))) == exact
            self.whole_digits = max(self.whole_digits, exact.adjusted() + 1)
            self.decimal_places = max(self.decimal_places, -exponent)
        else:  # Only a float has NaN and infinity.
            self.whole_digits = math.inf


def of_column() -> Kinds:
    return Kinds(items=Kinds())
