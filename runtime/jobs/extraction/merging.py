"""Joins the findings of a document's pieces into one answer, with its spans, its confidence and what was overruled."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from maskloop.grammar.compile.schema.validation import identity
from maskloop.grammar.spec.bounds import pointer
from maskloop.runtime.jobs.extraction.findings import Findings, Part
from maskloop.runtime.jobs.extraction.layout import without_strays
from maskloop.runtime.jobs.extraction.lists import Readings, in_order, without_echoes
from maskloop.runtime.jobs.extraction.plan import ListPlan, Plan, RecordPlan
from maskloop.types import Confidence, Reason, Span

_GUESSED_BELOW = 0.2
"""A date that its piece lacks may have been worked out, as from "tomorrow". If so the model is surer than this."""


class Merged:
    """`found` is in the document's order. `insisted` has the required values that were asked for again."""

    def __init__(self, document: str, plan: Plan, found: Sequence[Findings], insisted: dict[str, Part]) -> None:
        self.spans: dict[str, Span] = {}
        self.confidence: dict[str, Confidence] = {}
        self.overruled: dict[str, Reason] = {}
        self.missing: dict[str, Part] = {}
        """For each required value that no piece has: the null of which the model was least sure."""
        self._document, self._insisted = document, insisted
        self.text = self._value(plan, "", [findings.root for findings in found]) or "null"

    def _value(self, plan: Plan, at: str, parts: Sequence[Part]) -> str | None:
        """The value's JSON, or None to leave it out."""
        is_given = any(part.findings.is_whole and part.value is not None for part in parts)
        if not (is_given or any(_says_something(plan, part) for part in parts)):
            if plan.may_be_null and (nulls := [part for part in parts if part.value is None]):
                return self._take(plan, at, min(nulls, key=lambda part: part.probability))
            may_be_empty = isinstance(plan, ListPlan) and not plan.schema.get("minItems")
            if not plan.is_required and not (parts and may_be_empty):
                return None
            if plan.may_be_null and not may_be_empty:
                return "null"
        if isinstance(plan, RecordPlan):
            return self._record(plan, at, parts)
        return self._list(plan, at, parts) if isinstance(plan, ListPlan) else self._single(plan, at, parts)

    def _record(self, plan: RecordPlan, at: str, parts: Sequence[Part]) -> str:
        by_key: dict[str, list[Part]] = {name: [] for name in plan.fields}
        for part in parts:
            for key, member in part.members.items():
                by_key.setdefault(str(key), []).append(member)
        texts = {key: self._value(plan.inner(key), pointer(at, key), by_key[key]) for key in by_key}
        return _object(texts)

    def _single(self, plan: Plan, at: str, parts: Sequence[Part]) -> str | None:
        if said := [part for part in parts if part.value is not None]:
            best = max(said, key=_trust)
            if any(part.members and part.text != best.text for part in said):
                self.overruled[at] = "constraint"  # It is a union or the like, whose members can't be joined.
            return self._take(plan, at, best)
        if at in self._insisted:
            self.overruled[at] = "constraint"
            return self._take(plan, at, self._insisted[at])
        if parts:
            self.missing[at] = min(parts, key=lambda part: part.probability)
        return None

    def _list(self, plan: ListPlan, at: str, parts: Sequence[Part]) -> str:
        every = [item for part in parts for item in part.members.values()]
        real = without_echoes([item for item in every if not item.is_made_up])
        readings = {each[0]: each for each in in_order(real if len(real) >= plan.schema.get("minItems", 0) else every)}
        items = without_strays(self._document, list(readings))
        has_dropped = len(real) < len(every) or len(items) < len(readings)
        if plan.schema.get("uniqueItems"):
            first: dict[object, Part] = {}
            items = [item for item in items if first.setdefault(identity(item.value), item) is item]
        most = int(plan.schema.get("maxItems", len(items)))
        kept = set(sorted(items, key=_trust, reverse=True)[:most])
        reasons = [reason for part in parts if (reason := part.findings.overruled.get(part.at))]
        if reasons or has_dropped or len(kept) < len(items):
            self.overruled[at] = reasons[0] if reasons else "constraint"
        ordered = enumerate(filter(kept.__contains__, items))
        return _array(self._item(plan, pointer(at, index), readings[item]) for index, item in ordered)

    def _item(self, plan: ListPlan, at: str, readings: Readings) -> str:
        """The best reading of an item, unless each may have a part of its inner lists."""
        if len(readings) > 1 and plan.has_long_items and isinstance(plan.items, RecordPlan):
            return self._record(plan.items, at, sorted(readings, key=lambda part: part.findings.piece))
        return self._take(plan.items, at, readings[0])

    def _take(self, plan: Plan, at: str, part: Part) -> str:
        """Moves what is known of a piece's value to its pointer in the answer, and gives its text."""
        findings, confidence = part.findings, part.findings.result.confidence or {}
        if (span := findings.spans.get(part.at)) and (
            not isinstance(part.value, str) or self._document[slice(*span)] == part.value
        ):
            self.spans[at] = span
        self.overruled |= {at: findings.overruled[part.at]} if part.at in findings.overruled else {}
        self.confidence |= {at: confidence[part.at]} if part.at in confidence else {}
        if plan.may_be_null and part.is_guess and _is_doubted(part):
            self.overruled[at] = "constraint"
            self.confidence |= {at: replace(confidence[part.at], wanted=part.value)} if part.at in confidence else {}
            return "null"
        texts = {step: self._take(plan.inner(step), pointer(at, step), each) for step, each in part.members.items()}
        return _object(texts) if isinstance(part.value, dict) else _array(texts.values()) if texts else part.text


def _object(texts: Mapping[Any, str | None]) -> str:
    members = (f"{json.dumps(key, ensure_ascii=False)}: {text}" for key, text in texts.items() if text is not None)
    return f"{{{', '.join(members)}}}"


def _array(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


def _is_doubted(part: Part) -> bool:
    """A model is sure of a guess once it has made it, so this asks of the first time that its piece has the value."""
    first = next(each for each in part.findings.root.walk() if each.value == part.value)
    return first.probability < _GUESSED_BELOW


def _says_something(plan: Plan, part: Part) -> bool:
    if isinstance(plan, RecordPlan):
        return any(_says_something(plan.inner(key), each) for key, each in part.members.items())
    return bool(part.value) if isinstance(plan, ListPlan) else part.value is not None


def _trust(part: Part) -> tuple[bool, bool, float]:
    """A model can be sure of an invention, so a value that its piece really has comes first."""
    return not part.is_made_up and part.value != "", bool(part.spans), part.probability
