"""One step: start the masks, run the pass beside them, then sample.

A row's fault is a value, so the batch goes on. Only a failure of the pass itself ends all the rows in it.
"""

import gc
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from maskloop import limits
from maskloop.engine.arrays import Backend
from maskloop.engine.lookout import Outlook
from maskloop.engine.measure import work_of
from maskloop.engine.passes import Forward, Segment
from maskloop.engine.row import Row
from maskloop.errors import MaskloopError, step_fault
from maskloop.protocols import (
    Adopt,
    Attach,
    Change,
    Close,
    Fault,
    Feed,
    Open,
    Pause,
    Progress,
    RequestId,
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
        del self._forward
        gc.collect()  # The model and its ragged wrappers refer to each other.
        mx.clear_cache()

    def _apply(self, change: Change) -> None:
        match change:
            case Open(id_, spec):
                self.rows[id_] = Row(id_, spec, self._forward.new_cache(), self._backend, self._vocabulary)
            case Attach(id_, grammar):
                _attempt(self.rows[id_], partial(self.rows[id_].attach, grammar))
            case Adopt(id_, twin):
                _attempt(self.rows[id_], partial(self.rows[id_].adopt, self.rows[twin]))
            case Pause(id_, evict):
                _attempt(self.rows[id_], self.rows[id_].pause)
                if evict:
                    self.rows[id_].evict(self._forward.new_cache())
            case Close(id_) if id_ in self.rows:
                self.rows.pop(id_).close()

    def _advance(self, fed: dict[Row, Feed]) -> None:
        started = {row: masks for row, feed in fed.items() if (masks := _attempt(row, partial(row.start_masks, feed)))}
        _wait([masks for row, masks in started.items() if row.answered and not row.slow], limits.MASK_LEAD_SECONDS)
        segments = {row: part for row, feed in fed.items() if (part := _attempt(row, partial(row.segment, feed)))}
        try:
            self._run_pass(segments, overlap=bool(started))
            # A late mask gets one grace period, and more only while the step has nothing else to do.
            awaited = [row for row in started if not row.slow] if segments else fed
            _wait([row.filling for row in awaited if row.filling], limits.MASK_GRACE_SECONDS)
            self._sample(list(fed))
            for row in segments:
                row.keep_apart()
                row.cache.settle()
        except Exception as error:
            for row in segments or fed:
                row.end = _fault(error)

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


def _wait(masks: list[Future[Outlook]], seconds: float) -> None:
    if not all(mask.done() for mask in masks):
        wait(masks, seconds)
