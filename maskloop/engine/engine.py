"""One step: ask for drafts and masks, run the pass with or beside them, then sample.

A row's fault is a value, so the batch goes on. Only a failure of the pass itself ends all the rows in it.
"""

import gc
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from maskloop import limits
from maskloop.engine.arrays import Backend
from maskloop.engine.drafts import Drafter, Record, StepTime
from maskloop.engine.measure import work_of
from maskloop.engine.passes import Forward, RowCache, Segment
from maskloop.engine.row import Row
from maskloop.errors import MaskloopError, step_fault
from maskloop.protocols import (
    Adopt,
    Attach,
    Change,
    Close,
    Fault,
    Feed,
    Forget,
    Keep,
    Open,
    Outlook,
    Pause,
    Prefix,
    Progress,
    RequestId,
    RowSpec,
    Unconstrained,
    Vocabulary,
)

T = TypeVar("T")


class Engine:
    """Use it only on the thread that loaded the model: MLX streams belong to a thread."""

    def __init__(self, forward: Forward[Any], backend: Backend, vocabulary: Vocabulary) -> None:
        self._freed = forward.freed
        self._forward = forward
        self._backend = backend
        self._vocabulary = vocabulary
        self.rows: dict[RequestId, Row] = {}
        self.prefixes: dict[Prefix, RowCache] = {}
        self._time = StepTime()
        self._records = defaultdict[tuple[bool, bool], Record](Record)
        """For free text or not, and sampled or not."""
        _ = vocabulary.ids  # Now, rather than in the first step.

    def step(self, changes: Sequence[Change], feeds: Sequence[Feed]) -> list[Progress | Fault]:
        """See `maskloop.protocols.Engine`. Reports on each row that was fed."""
        for change in changes:
            self._apply(change)
        fed = {self.rows[feed.row]: feed for feed in feeds}
        if changes:
            self._freed.give_back()
        work_bytes = work_of(partial(self._advance, fed))
        self._freed.give_back()
        return [row.report(work_bytes) for row in fed]

    def close(self) -> None:
        """Frees the model, whoever still holds the engine."""
        while self.rows:
            self.rows.popitem()[1].close()
        self.prefixes.clear()
        del self._forward
        gc.collect()  # The model and its ragged wrappers refer to each other.
        mx.clear_cache()

    def _apply(self, change: Change) -> None:
        match change:
            case Open(id_, spec):
                self.rows[id_] = self._new_row(id_, spec)
            case Attach(id_, grammar):
                _attempt(self.rows[id_], partial(self.rows[id_].attach, grammar))
            case Adopt(id_):
                _attempt(self.rows[id_], partial(self._adopt, change))
            case Keep(id_, prefix, tokens) if not isinstance(self.rows[id_].end, MaskloopError):
                self.prefixes[prefix] = self.rows[id_].cache.clone()
                self.prefixes[prefix].rewind(tokens)
            case Forget(prefix) if prefix in self.prefixes:
                self.prefixes.pop(prefix).close()
            case Pause(id_, evict):
                _attempt(self.rows[id_], self.rows[id_].pause)
                if evict:
                    self.rows[id_].evict(self._forward.new_cache())
            case Close(id_) if id_ in self.rows:
                self.rows.pop(id_).close()

    def _new_row(self, id_: RequestId, spec: RowSpec) -> Row:
        record = self._records[isinstance(spec.guide, Unconstrained), spec.sampling.temperature > 0]
        drafter = Drafter(record, self._vocabulary, replays=self._forward.layout.state_bytes > 0)
        return Row(id_, spec, self._forward.new_cache(), drafter, self._backend, self._vocabulary)

    def _adopt(self, change: Adopt) -> None:
        source = change.source
        cache: RowCache | None
        if isinstance(source, Prefix):
            cache = self.prefixes.pop(source, None) if change.move else self.prefixes.get(source)
        else:
            cache = None if isinstance(self.rows[source].end, MaskloopError) else self.rows[source].cache
        if cache is not None:
            self.rows[change.row].adopt(cache if change.move else cache.clone(), change.tokens)

    def _advance(self, fed: dict[Row, Feed]) -> None:
        began = time.perf_counter()
        started = self._look_ahead(fed)
        few = self._forward.few
        segments = {row: part for row, feed in fed.items() if (part := _attempt(row, partial(row.segment, feed, few)))}
        try:
            self._run_pass(segments, overlap=any(row.filling for row in started))
            # A late mask gets one grace period, and more only while the step has nothing else to do.
            awaited = [row for row in started if not row.slow] if segments else fed
            began += _wait([row.filling for row in awaited if row.filling], limits.MASK_GRACE_SECONDS)
            self._sample(list(fed))
            for row in segments:
                row.keep_apart()
                row.cache.settle()
        except Exception as error:
            for row in segments or fed:
                row.end = _fault(error)
        else:
            if positions := sum(len(segment.tokens) for segment in segments.values()):
                self._time.learn(len(segments), positions, time.perf_counter() - began)

    def _look_ahead(self, fed: dict[Row, Feed]) -> list[Row]:
        """Starts the masks, and returns their rows. A draft that misses the pass is left for the next.

        Waiting holds up the other rows, so it is brief, and a row whose last masks were slow makes no draft.
        """
        overhead = self._time.overhead(max(len(fed), 1))
        lead = limits.DRAFT_LEAD_SHARE * self._time.expected(len(fed), len(fed))
        lead = max(lead, limits.DRAFT_SECONDS if len(fed) == 1 else 0, limits.MASK_LEAD_SECONDS)
        drafts: dict[Row, Future[Outlook]] = {}
        masks: dict[Row, Future[Outlook]] = {}
        for row, feed in fed.items():
            plan = _attempt(row, partial(row.plan, feed, overhead)) if row.mask_seconds <= 2 * lead else None
            if future := _attempt(row, partial(row.start_masks, feed, plan)):
                (drafts if plan else masks)[row] = future
        _wait(list(drafts.values()), lead)
        _wait([future for row, future in masks.items() if row.answered and not row.slow], limits.MASK_LEAD_SECONDS)
        return [*drafts, *masks]

    def _run_pass(self, segments: dict[Row, Segment[Any]], *, overlap: bool) -> None:
        """With no masks to `overlap` with, nothing is evaluated here, and sampling joins the same graph."""
        if not segments:
            return
        logits = self._backend.take(self._forward(list(segments.values())))
        if overlap:
            self._backend.finish(logits)
        start = 0
        for row, segment in segments.items():
            if segment.wanted:
                row.hold(logits[start : start + segment.wanted])
                start += segment.wanted

    def _sample(self, rows: list[Row]) -> None:
        """One round for each position: a row stays in for as long as its draft holds."""
        while draws := {row: draw for row in rows if (draw := _attempt(row, row.draw))}:
            self._backend.finish(*(array for draw in draws.values() for array in draw.arrays))
            for row, draw in draws.items():
                _attempt(row, partial(row.commit, draw))
            rows = list(draws)


def _attempt(row: Row, action: Callable[[], T]) -> T | None:
    """Act on a row that has not ended. If that fails, the row ends with the fault."""
    if row.end is None:
        try:
            return action()
        except Exception as error:
            row.end = _fault(error)
    return None


def _fault(error: Exception) -> MaskloopError:
    """The caller may keep the error for long, and its frames hold the arrays of the pass."""
    traceback.clear_frames(error.__traceback__)
    return step_fault(error)


def _wait(masks: list[Future[Outlook]], seconds: float) -> float:
    """Returns the time that it took."""
    began = time.perf_counter()
    if not all(mask.done() for mask in masks):
        wait(masks, seconds)
    return time.perf_counter() - began
