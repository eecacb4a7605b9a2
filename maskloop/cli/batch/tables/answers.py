"""A row with its answer, read back from its record."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from maskloop.cli.batch.tables.fields import Fields, Place
from maskloop.cli.batch.tables.rows import Row
from maskloop.cli.batch.tables.values import EXACT, Value
from maskloop.grammar.spec.bounds import pointer_keys

_CUT_OFF = "the answer was cut off, so it has no value; run again with --retry cut and a higher --max-tokens"


@dataclass(frozen=True)
class Answer:
    row: Row
    fields: Fields
    value: Value = None
    error: str | None = None
    overruled: Mapping[Place, str] = field(default_factory=dict)
    doubted: list[Place] | None = None
    """This is None if confidence was not asked for."""


def read_answer(row: Row, fields: Fields, data: bytes) -> Answer:
    record = json.loads(data.decode("utf-8-sig"), **EXACT)
    if isinstance(error := record.get("error"), dict):
        return Answer(row, fields, error=str(error.get("message") or error.get("type")))
    if record["finish_reason"] == "length":
        return Answer(row, fields, error=_CUT_OFF)
    value = record["value"] if "value" in record else record.get("tool_calls")
    overruled = {pointer_keys(pointer): reason for pointer, reason in record.get("overruled", {}).items()}
    if record.get("closed_early") and "closing" not in overruled.values():
        overruled[()] = "closing"
    doubted = _doubted(record["confidence"], fields) if "confidence" in record else None
    return Answer(row, fields, value, None, overruled, doubted)


def _doubted(confidence: Mapping[str, Any], fields: Fields) -> list[Place]:
    """An object's probability is the product of its members', so where it is split they speak for themselves."""
    places = {pointer_keys(pointer): each["doubtful"] for pointer, each in confidence.items()}
    split = fields.objects & {place[:-1] for place in places if place}
    return [place for place, is_doubtful in places.items() if is_doubtful and place not in split]
