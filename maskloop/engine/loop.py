"""The engine's loop. A step has four parts: get drafts, run the pass, sample, and ask for the next masks.

    device    | pass n                       | sample n |         | pass n+1
    host      | text of n-1 | wait for masks | evaluate | commit  | text of n
    workers   | masks for n                  |                    | masks for n+1

A draft must be there before its pass, so the step waits for drafts, briefly. A mask alone is needed only after the
pass, and fills beside it. A sequence whose mask is late keeps its logits and sits out. A sequence's fault is a value,
so the batch goes on. Only a failure of the pass itself ends all the sequences in it.

A sequence brings one token, a token and a draft, a chunk of prompt, or the branches of a search, and the pass runs on
all of them packed together. Penalties, masks, pooling and sampling then run on `[positions, vocab]` in one evaluation;
a CPU takes a few positions at a time, which stay in its cache. Each sequence keeps as much of its draft as it would
have chosen, and rewinds past the rest.
"""

import sys
import time
from collections import abc, defaultdict, deque
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from maskloop import limits
from maskloop.engine import decoding, protocol
from maskloop.engine.backends.mlx.allocator import give_all_back
from maskloop.engine.backends.mlx.measure import work_of
from maskloop.engine.backends.protocol import Array, Backend, RowCache, Segment
from maskloop.engine.drafts import Drafter, DraftRecord, StepLoad, StepTime
from maskloop.engine.masks import Masks
from maskloop.engine.protocol import Fault, Feed, Prefix, Progress, RequestId, Run
from maskloop.engine.sampler import Draw, sample
from maskloop.engine.sequence import Failed, HeldLogits, Inquiring, Sequence
from maskloop.engine.vision.inputs import ImageInputs, Sight
from maskloop.grammar.protocol import SequenceSpec, Unconstrained, Vocabulary
from maskloop.grammar.steering.in_engine.context import Shared, TokenClasses

T = TypeVar("T")
Batch = dict[Sequence, Feed]


class Engine:
    """Use it only on the thread that loaded the model: MLX streams belong to a thread."""

    def __init__(self, backend: Backend[Any], vocabulary: Vocabulary, sight: Sight | None = None) -> None:
        self.backend = backend
        self._sight = sight
        self.rows: dict[RequestId, Sequence] = {}
        self.prefixes: dict[Prefix, RowCache] = {}
        self._vocabulary = vocabulary
        self._masks = Masks()
        self._time = StepTime()
        self._passes = 0
        self._asked: dict[Sequence, bool] = {}
        """The sequences that have asked for the coming step's masks, and whether each one's pass needs the reply."""
        self._records = defaultdict[tuple[bool, bool], DraftRecord](DraftRecord)
        """How drafts have fared, with a constraint or none, and sampled or greedy."""
        self._for_steering = TokenClasses(vocabulary), Shared()
        # Work these out now, rather than in the first step.
        _ = vocabulary.ids, vocabulary.closing_brackets, vocabulary.line_breaks, vocabulary.string_ends

    def step(
        self, changes: abc.Sequence[protocol.Change], feeds: abc.Sequence[Feed], run: Run | None = None
    ) -> list[Progress | Fault]:
        """See `maskloop.engine.protocol.Engine`."""
        for change in changes:
            self._apply(change)
        batch = {self.rows[feed.row]: feed for feed in feeds}
        for sequence in self.rows.values():
            sequence.keep_forks(batch[sequence].branches - 1 if sequence in batch else 0)
        if changes:
            self.backend.tidy()
        work_bytes = work_of(partial(self._run, batch, run))
        return [sequence.report(work_bytes, self._passes) for sequence in batch]

    def close(self) -> None:
        """Frees the model, whoever still holds the engine."""
        while self.rows:
            self.rows.popitem()[1].close()
        self.prefixes.clear()
        self._masks.close()
        self.backend.close()
        del self.backend, self._sight
        give_all_back()

    def _run(self, batch: Batch, run: Run | None) -> None:
        """One step, and then more for as long as the `run` lasts and no sequence needs a decision from the actors."""
        before = {sequence: _needs(sequence) for sequence in batch}
        ends = {sequence: len(sequence.input.tokens) + run.tokens for sequence in batch} if run else {}
        ran = self._step(batch, lambda: None)
        batch = {sequence: replace(feed, tokens=1) for sequence, feed in batch.items()}
        while ran and run and not run.ended:
            if any(_needs(s) != before[s] or s.input.unfed > 1 or len(s.input.tokens) >= ends[s] for s in batch):
                return
            ran = self._step(batch, partial(self._deliver, batch, run))

    def _step(self, batch: Batch, deliver: abc.Callable[[], None]) -> bool:
        """`deliver` sends the last step's text. Returns whether there was a pass."""
        began, asynchronous = time.perf_counter(), self.backend.asynchronous
        asked = self._await_drafts(batch)
        encoded = self._encoding_seconds
        parts = self._segments(batch)
        began += self._encoding_seconds - encoded  # A tower's time teaches nothing of what a pass costs.
        segments = list(chain.from_iterable(parts.values()))
        try:
            if not asynchronous:
                deliver()  # The event loop handles it while the kernel runs.
            logits = self.backend.forward(segments) if segments else None
            if asynchronous:
                deliver()
            inquiries = self._share_out(logits, parts)
            began += self._await_masks([s for s in asked if not s.slow] if segments else batch, len(batch))
            if not self._sample(batch) and asynchronous and segments:
                mx.synchronize()  # Passes must not queue up on the device, where nothing can cancel them.
            for sequence, rows in inquiries.items():
                _attempt(sequence, decoding.read_branches, logits, rows)
            for sequence in parts:
                sequence.keep_logits()
        except Exception as error:
            for sequence in parts or batch:
                sequence.fail(error)
        else:
            if positions := sum(len(segment.tokens) for segment in segments):
                wanted = sum(segment.wanted for segment in segments)
                self._time.learn(len(segments), positions, wanted, time.perf_counter() - began)
            self._ask_early(batch, len(batch))
        logits = None
        self.backend.tidy()
        self._passes += bool(segments)
        return bool(segments)

    @property
    def _encoding_seconds(self) -> float:
        return self._sight.encoder.seconds if self._sight else 0

    def _await_drafts(self, batch: Batch) -> list[Sequence]:
        """Waiting holds up every sequence, so it is brief. Returns all whose masks are new to this step."""
        self._request_masks(batch, len(batch))
        asked, self._asked = {s: needed for s, needed in self._asked.items() if s in batch}, {}
        patience = self._patience(len(batch))
        # A sequence's first request connects it to a worker, which is too slow for others to wait for.
        self._wait((s for s, needed in asked.items() if needed and (s.answered or len(batch) == 1)), patience)
        if not self.backend.asynchronous:  # A mask that comes first narrows the head, or shows the answer to be over.
            quick = [s for s, needed in asked.items() if not needed and s.answered and _keeps_up(s, patience)]
            self._wait(quick, min(limits.MASK_LEAD_SECONDS * len(quick), patience))
        return list(asked)

    def _ask_early(self, batch: Batch, rows: int) -> None:
        """Masks start as soon as their tokens are known. The next step will most likely have the same room to draft."""
        due = {s: feed for s, feed in batch.items() if s.masks and not s.masks.busy and feed.tokens and s.answered}
        self._request_masks({s: Feed(s.id, 1, feed.draft) for s, feed in due.items()}, rows)

    def _request_masks(self, batch: Batch, rows: int) -> None:
        # A lone sequence's prompt ends in the pass that it drafts for, so that is no guide to its later passes.
        load = StepLoad(rows, sum(max(feed.tokens - 1, 0) for feed in batch.values()) if rows > 1 else 0)
        patience = self._patience(rows)
        for sequence, feed in batch.items():
            if sequence.masks and sequence.masks.busy:
                continue
            may_draft = feed.draft and _keeps_up(sequence, patience)
            plan = _attempt(sequence, decoding.plan_draft, feed, self._time, load) if may_draft else None
            if _attempt(sequence, decoding.request_masks, feed, plan):
                self._asked[sequence] = bool(plan) or decoding.is_reconsidering(sequence)
        self._masks.send()

    def _segments(self, batch: Batch) -> dict[Sequence, list[Segment[RowCache]]]:
        parts = {}
        for sequence, feed in batch.items():
            if not (feed.branches or decoding.is_reconsidering(sequence)):
                sequence.cache.drop_checkpoint()  # The step has no room for it.
            if found := _attempt(sequence, decoding.segments, feed, self.backend.few):
                parts[sequence] = found
        return parts

    def _share_out(self, logits: Array, parts: dict[Sequence, list[Segment[RowCache]]]) -> dict[Sequence, range]:
        """Gives each sequence its rows of the logits. Returns those of the inquiries, which are read after sampling."""
        inquiries, rows = {}, range(0)
        for sequence, segments in parts.items():
            rows = range(rows.stop, rows.stop + sum(segment.wanted for segment in segments))
            if isinstance(sequence.state, Inquiring):
                inquiries[sequence] = rows
            elif rows:
                decoding.hold(sequence, logits, rows)
        return inquiries

    def _await_masks(self, sequences: abc.Iterable[Sequence], rows: int) -> float:
        """A late mask gets one grace period. Returns the time that this added to the step."""
        if not self.backend.asynchronous:
            return self._wait(sequences, limits.MASK_GRACE_SECONDS)
        self._wait(sequences, limits.MASK_GRACE_SECONDS + self._patience(rows))  # The device is busy meanwhile.
        return 0

    def _sample(self, batch: Batch) -> bool:
        """Returns whether anything was sampled. A device takes all the positions at once. A CPU takes a few at a time,
        which stay in its cache, and so is spared those after a wrong guess."""
        most = sys.maxsize if self.backend.asynchronous else limits.SAMPLED_POSITIONS_CPU
        waiting, sampled = deque(batch), False
        while waiting:
            offers: dict[Sequence, list[Draw]] = {}
            held: list[HeldLogits] = []
            while waiting and len(held) < most:
                if draws := _attempt(sequence := waiting.popleft(), decoding.draws, most - len(held)):
                    offers[sequence] = draws
                    held += list(sequence.logits)[: len(draws)]
            if not offers:
                break
            samples, sampled = sample(self._stacked(held), list(chain.from_iterable(offers.values()))), True
            for sequence, draws in offers.items():
                _attempt(sequence, decoding.commit, draws, samples[: len(draws)])
                del samples[: len(draws)]
            waiting.extendleft(sequence for sequence in offers if sequence.logits)
            if waiting:  # The workers whose sequences are all done can start now, on another core.
                unfinished = {sequence.grammar_id for sequence in waiting}
                self._ask_early({s: feed for s, feed in batch.items() if s.grammar_id not in unfinished}, len(batch))
        return sampled

    def _stacked(self, held: list[HeldLogits]) -> Array:
        """`[positions, vocab]`. Mostly they are neighbours in one array, and then this copies nothing."""
        xp: Any = mx if self.backend.asynchronous else np
        runs = [
            [each for _, each in run]
            for _, run in groupby(enumerate(held), lambda h: (id(h[1].source), h[1].row - h[0]))
        ]
        slices = [xp.asarray(run[0].source[run[0].row : run[-1].row + 1]) for run in runs]
        return slices[0] if len(slices) == 1 else xp.concatenate(slices)

    def _deliver(self, batch: Batch, run: Run) -> None:
        reports = [s.report(0, self._passes) for s in batch if s.spec.streamed and not s.has_ended]
        if progress := [report for report in reports if isinstance(report, Progress)]:
            run.deliver(progress)

    def _patience(self, rows: int) -> float:
        """How long a step may wait for its drafts. A lone sequence holds up nobody."""
        share = limits.DRAFT_LEAD_SHARE * self._time.seconds(rows, rows) if rows and self._time.known else 0
        return max(share, limits.DRAFT_SECONDS if rows == 1 else 0, limits.MASK_LEAD_SECONDS)

    def _wait(self, sequences: abc.Iterable[Sequence], seconds: float) -> float:
        channels = [sequence.masks for sequence in sequences if sequence.masks and sequence.masks.busy]
        return self._masks.wait(channels, seconds) if channels else 0

    def _apply(self, change: protocol.Change) -> None:
        match change:
            case protocol.Open(id_, spec):
                self.rows[id_] = self._open(id_, spec)
            case protocol.Attach(id_):
                _attempt(self.rows[id_], Sequence.attach, change, self._masks, *self._for_steering)
            case protocol.Adopt(id_):
                _attempt(self.rows[id_], self._adopt, change)
            case protocol.Keep(id_, prefix, tokens) if not isinstance(self.rows[id_].state, Failed):
                self.prefixes[prefix] = self.rows[id_].cache.clone()
                self.prefixes[prefix].rewind(tokens)
            case protocol.Forget(prefix) if prefix in self.prefixes:
                self.prefixes.pop(prefix).close()
            case protocol.Pause(id_, evict):
                _attempt(self.rows[id_], Sequence.pause)
                if evict:
                    self.rows[id_].evict(self.backend.new_cache())
            case protocol.Close(id_) if id_ in self.rows:
                self._asked.pop(self.rows[id_], None)
                self.rows.pop(id_).close()

    def _open(self, id_: RequestId, spec: SequenceSpec) -> Sequence:
        guided, cache = not isinstance(spec.guide, Unconstrained), self.backend.new_cache()
        record = self._records[guided, spec.sampling.temperature > 0]
        drafter = Drafter(record, self._vocabulary, guided=guided, replays=not cache.trims)
        sequence = Sequence(id_, spec, self._vocabulary, cache, drafter)
        if spec.tiles and self._sight:
            sequence.images = ImageInputs(self._sight, spec)
        if not guided:
            sequence.attach(None, self._masks, *self._for_steering)
        return sequence

    def _adopt(self, sequence: Sequence, change: protocol.Adopt) -> None:
        source = change.source
        cache: RowCache | None
        if isinstance(source, Prefix):
            cache = self.prefixes.pop(source, None) if change.move else self.prefixes.get(source)
        else:
            cache = None if isinstance(self.rows[source].state, Failed) else self.rows[source].cache
        if cache is not None:
            sequence.adopt(cache if change.move else cache.clone(), change.tokens)


def _attempt(sequence: Sequence, action: abc.Callable[..., T], *arguments: Any) -> T | None:
    """Acts on the sequence, unless it has ended. If that raises, the sequence alone fails."""
    if not sequence.has_ended:
        try:
            return action(sequence, *arguments)
        except Exception as error:
            sequence.fail(error)
    return None


def _needs(sequence: Sequence) -> tuple[object, ...]:
    """What the actors must hear of as soon as it changes."""
    return sequence.has_ended, sequence.answered > 0, sequence.slow, sequence.branches_wanted


def _keeps_up(sequence: Sequence, patience: float) -> bool:
    """Whether its last masks came soon enough that the next are worth waiting for."""
    return sequence.masks is None or (sequence.masks.last_seconds <= 2 * patience and not sequence.masks.slow)
