"""One step: ask for drafts and masks, run the pass with or beside them, then sample.

A row's fault is a value, so the batch goes on. Only a failure of the pass itself ends all the rows in it.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from maskloop import limits
from maskloop.engine.arrays import DeviceBackend, HostBackend
from maskloop.engine.backends.mlx.allocator import give_all_back
from maskloop.engine.backends.mlx.measure import work_of
from maskloop.engine.backends.protocol import Backend, RowCache, Segment
from maskloop.engine.drafts import Drafter, Record
from maskloop.engine.looks import Looks, wait_for
from maskloop.engine.protocol import (
    Adopt,
    Attach,
    Change,
    Close,
    Fault,
    Feed,
    Forget,
    Keep,
    Open,
    Pause,
    Prefix,
    Progress,
    RequestId,
    Run,
)
from maskloop.engine.sequence import Row
from maskloop.errors import MaskloopError
from maskloop.grammar.protocol import SequenceSpec, Unconstrained, Vocabulary
from maskloop.grammar.steering.in_engine.context import Shared, TokenClasses


class Engine:
    """Use it only on the thread that loaded the model: MLX streams belong to a thread."""

    def __init__(self, forward: Backend[Any], vocabulary: Vocabulary) -> None:
        self._passes = 0
        self._forward = forward
        self._backend = DeviceBackend() if forward.asynchronous else HostBackend()
        self._vocabulary = vocabulary
        self.rows: dict[RequestId, Row] = {}
        self.prefixes: dict[Prefix, RowCache] = {}
        self._looks = Looks()
        self._records = defaultdict[tuple[bool, bool], Record](Record)
        """For a constraint or none, and sampled or not."""
        self._classes = TokenClasses(vocabulary)
        self._shared = Shared()
        # Work these out now, rather than in the first step.
        _ = vocabulary.ids, vocabulary.closing_brackets, vocabulary.line_breaks, vocabulary.string_ends

    def step(self, changes: Sequence[Change], feeds: Sequence[Feed], run: Run | None = None) -> list[Progress | Fault]:
        """See `maskloop.engine.protocol.Engine`. Reports on each row that was fed."""
        for change in changes:
            self._apply(change)
        fed = {self.rows[feed.row]: feed for feed in feeds}
        for row in self.rows.values():
            row.make_room(fed.get(row))
        if changes:
            self._forward.tidy()
        ran: set[Row] = set()
        work_bytes = work_of(partial(self._advance, fed, ran))
        self._forward.tidy()
        self._passes += bool(ran)
        return [row.report(work_bytes, self._passes) for row in fed]

    def close(self) -> None:
        """Frees the model, whoever still holds the engine."""
        while self.rows:
            self.rows.popitem()[1].close()
        self.prefixes.clear()
        self._looks.masks.close()
        self._forward.close()
        del self._forward, self._backend
        give_all_back()

    def _apply(self, change: Change) -> None:
        match change:
            case Open(id_, spec):
                self.rows[id_] = self._new_row(id_, spec)
            case Attach(id_):
                self.rows[id_].attempt(partial(self.rows[id_].attach, change))
            case Adopt(id_):
                self.rows[id_].attempt(partial(self._adopt, change))
            case Keep(id_, prefix, tokens) if not isinstance(self.rows[id_].end, MaskloopError):
                self.prefixes[prefix] = self.rows[id_].cache.clone()
                self.prefixes[prefix].rewind(tokens)
            case Forget(prefix) if prefix in self.prefixes:
                self.prefixes.pop(prefix).close()
            case Pause(id_, evict):
                self.rows[id_].attempt(self.rows[id_].pause)
                if evict:
                    self.rows[id_].evict(self._forward.new_cache())
            case Close(id_) if id_ in self.rows:
                self.rows.pop(id_).close()

    def _new_row(self, id_: RequestId, spec: SequenceSpec) -> Row:
        guided = not isinstance(spec.guide, Unconstrained)
        record = self._records[guided, spec.sampling.temperature > 0]
        cache = self._forward.new_cache()
        drafter = Drafter(record, self._vocabulary, guided=guided, replays=not cache.trims)
        return Row(id_, spec, cache, drafter, self._backend, self._classes, self._shared, self._looks.masks)

    def _adopt(self, change: Adopt) -> None:
        source = change.source
        cache: RowCache | None
        if isinstance(source, Prefix):
            cache = self.prefixes.pop(source, None) if change.move else self.prefixes.get(source)
        else:
            cache = None if isinstance(self.rows[source].end, MaskloopError) else self.rows[source].cache
        if cache is not None:
            self.rows[change.row].adopt(cache if change.move else cache.clone(), change.tokens)

    def _advance(self, fed: dict[Row, Feed], ran: set[Row]) -> None:
        """Adds to `ran` the rows that have a part in the pass."""
        began = time.perf_counter()
        started = self._looks.before_pass(fed)
        few = self._forward.few
        segments = {row: part for row, feed in fed.items() if (part := row.attempt(partial(row.segments, feed, few)))}
        ran.update(segments)
        try:
            self._run_pass(segments, overlap=any(row.filling for row in started))
            # A late mask gets one grace period, and more only while the step has nothing else to do.
            awaited = [row for row in started if not row.slow] if segments else fed
            began += wait_for(self._looks.masks, awaited, limits.MASK_GRACE_SECONDS)
            self._sample(list(fed))
            for row in segments:
                row.keep_apart()
        except Exception as error:
            for row in segments or fed:
                row.fail(error)
        else:
            parts = list(chain.from_iterable(segments.values()))
            if positions := sum(len(part.tokens) for part in parts):
                wanted = sum(part.wanted for part in parts)
                self._looks.time.learn(len(parts), positions, wanted, time.perf_counter() - began)
            self._looks.after_sampling(fed)

    def _run_pass(self, segments: dict[Row, list[Segment[Any]]], *, overlap: bool) -> None:
        """With no masks to `overlap` with, nothing is evaluated here, and sampling joins the same graph."""
        if not segments:
            return
        logits = self._backend.take(self._forward.forward(list(chain.from_iterable(segments.values()))))
        if overlap:
            self._backend.finish(logits)
        start = 0
        for row, parts in segments.items():
            wanted = sum(part.wanted for part in parts)
            row.attempt(partial(row.hold, logits[start : start + wanted]))
            start += wanted

    def _sample(self, rows: list[Row]) -> None:
        """One round for each position: a row stays in for as long as its draft holds."""
        while draws := {row: draw for row in rows if (draw := row.attempt(row.draw))}:
            self._backend.finish(*(array for draw in draws.values() for array in draw.arrays))
            for row, draw in draws.items():
                row.attempt(partial(row.commit, draw))
            rows = list(draws)
