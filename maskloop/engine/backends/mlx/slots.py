"""Keys and values of the rows that decode together, so that a layer attends for all of them in one call.

A *group* keeps each attention part in two arrays of `[slots, heads, tokens, size]`, and a row has the same slot in all
of them. Token `p` is at index `p % tokens`: a sliding part is a ring, and a full part never wraps. A mask made from the
rows' lengths hides the rest of a slot, so rewinding a row changes only its length.

Three things must stay true:
- A pass writes in place. MLX does that only if nothing else refers to the array, so no view of a group outlives a pass,
  and every copy out of one has finished before the next pass starts.
- A slot holds nothing but zeros and what its own row wrote. A mask doesn't stop NaN, as 0 times NaN is NaN.
- Only real tokens are written, never padding, so the slot of a row that sits out doesn't change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.engine.backends.mlx import internals, measure
from maskloop.engine.backends.mlx.allocator import Allocator
from maskloop.engine.backends.mlx.cache import LayerCaches, ModelCaches, Parts
from maskloop.engine.backends.mlx.groups import Extent, Grouping, GroupPlanner, GroupShape, attention_cost, bucket
from maskloop.engine.backends.protocol import Segment
from maskloop.sizing.cost import Budget, Cost

Running = dict[LayerCaches, Segment[LayerCaches]]


class SlotGroup:
    """Only its rows refer to it, so it is freed with the last of them."""

    def __init__(self, shape: GroupShape) -> None:
        self.shape = shape
        self.arrays: dict[int, list[mx.array]] = {}
        """For each part, its keys and its values."""

    def tokens(self, window: int | None) -> int:
        return min(self.shape.tokens, window + limits.WINDOW_MARGIN) if window else self.shape.tokens

    def read(self, part: int, slot: int, window: int | None, length: int, extra: int = 0) -> Any:
        """A copy of a slot's first `length` tokens, as an mlx-lm cache. It has `extra` tokens before its window."""
        if window is None:
            places = np.arange(min(-(-length // limits.CACHE_BLOCK) * limits.CACHE_BLOCK, self.shape.tokens))
        else:
            places = np.arange(max(length - window - extra, 0), length) % self.tokens(window)
        keys, values = (mx.take(array[slot : slot + 1], mx.array(places), axis=2) for array in self.arrays[part])
        return internals.attention_cache(keys, values, length, window)

    def write(self, part: int, slot: int, window: int | None, cache: Any, *, is_clean: bool) -> int:
        """Fills a slot from an mlx-lm cache. Returns the least length that this part can then be rewound to."""
        tokens = self.tokens(window)
        sources = [source[0, :, -tokens:] for source in internals.in_order(cache)]
        if part not in self.arrays:
            self.arrays[part] = [mx.zeros((self.shape.slots, len(s), tokens, s.shape[2]), s.dtype) for s in sources]
        held = sources[0].shape[1]
        oldest: int = cache.offset - held
        start = oldest % tokens
        before_wrap = min(held, tokens - start)
        for array, source in zip(self.arrays[part], sources, strict=True):
            if not is_clean:
                array[slot] = 0
            array[slot, :, start : start + before_wrap] = source[:, :before_wrap]
            if before_wrap < held:
                array[slot, :, : held - before_wrap] = source[:, before_wrap:]
        return oldest + window if window and oldest else 0


@dataclass
class RowSlot:
    group: SlotGroup
    index: int
    floor: int = 0
    """The least length for which the rings still hold a whole window."""
    idle_passes: int = 0
    must_leave: bool = False
    """The cache only reads the slot, as a clone does, and is copied out before the next pass writes to it."""


class GroupPass:
    """One group's share of a pass: its rows' tokens, laid out as `[slots, width]`."""

    def __init__(self, group: SlotGroup, segments: dict[int, Segment[LayerCaches]]) -> None:
        """The `segments` are by their slots."""
        self.group = group
        self.segments = [segments[slot] for slot in sorted(segments)]
        self.written: dict[int, list[mx.array]] = {}
        """The group takes these arrays only once the whole graph is built, so a failure before that changes nothing."""
        self._starts, counts = np.zeros((2, min(bucket(max(segments) + 1), group.shape.slots)), np.int32)
        for slot, segment in segments.items():
            self._starts[slot], counts[slot] = segment.cache.length, len(segment.tokens)
        self.is_real: NDArray[np.bool_] = np.arange(bucket(int(counts.max()))) < counts[:, None]
        """`[slots, width]`: false for padding."""
        self._counts = counts
        self.offsets = mx.array(self._starts)
        self.seen = min(bucket(max(int((self._starts + counts).max()), limits.LEAST_SEEN_TOKENS)), group.shape.tokens)
        self._masks: dict[tuple[int, int | None], mx.array] = {}
        self._places: dict[tuple[int, int], tuple[mx.array | None, mx.array]] = {}

    @cached_property
    def ends(self) -> mx.array:
        return mx.array(self._starts + self._counts)

    def mask(self, tokens: int, window: int | None) -> mx.array:
        """`[slots, 1, width, seen]`, for a part with room for `tokens`. Padding sees what the token before it does."""
        if (tokens, window) not in self._masks:
            columns = np.minimum(np.arange(self.is_real.shape[1]), np.maximum(self._counts - 1, 0)[:, None])
            positions = (self._starts[:, None] + columns).astype(np.int32)[:, None, :, None]
            ages = (mx.array(positions + tokens) - mx.arange(min(self.seen, tokens))) % tokens
            self._masks[tokens, window] = ages < mx.array(np.minimum(positions + 1, window or tokens))
        return self._masks[tokens, window]

    def update(self, part: int, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Writes the real tokens of `[slots, heads, width, size]`. Returns `[slots, heads, seen, size]`."""
        written = []
        for array, new in zip(self.written.get(part) or self.group.arrays[part], (keys, values), strict=True):
            _, heads, tokens, size = array.shape
            sources, targets = self._vectors(heads, tokens)
            flat, vectors = array.reshape(-1, size), new.reshape(-1, size)
            flat[targets] = vectors if sources is None else vectors[sources]
            written.append(flat.reshape(array.shape))
        self.written[part] = written
        return [array[: len(self._starts), :, : self.seen] for array in written]

    def _vectors(self, heads: int, tokens: int) -> tuple[mx.array | None, mx.array]:
        """For each head of each real token: its place among the new vectors (None if in order), and in the group."""
        if (heads, tokens) not in self._places:
            slots, width = self.is_real.shape
            slot, head, column = np.broadcast_to(self.is_real[:, None], (slots, heads, width)).nonzero()
            lines = slot * heads + head
            sources = None if self.is_real.all() else mx.array(lines * width + column, mx.int32)
            targets = mx.array(lines * tokens + (self._starts[slot] + column) % tokens, mx.int32)
            self._places[heads, tokens] = sources, targets
        return self._places[heads, tokens]


class GroupPart:
    """What a model's attention takes for its cache, when it runs for a whole group."""

    def __init__(self, pass_: GroupPass, part: int, window: int | None) -> None:
        self._pass, self._part, self._window = pass_, part, window
        self.offset = pass_.offsets

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        window = min(filter(None, (self._window, window_size)), default=None)
        return self._pass.mask(self._pass.group.tokens(self._window), window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        self.offset = self._pass.ends
        return self._pass.update(self._part, keys, values)


class _Copier:
    """Evaluates copies whenever they come to `room` bytes, since each holds its source until it is evaluated."""

    def __init__(self, allocator: Allocator, room: float) -> None:
        self._allocator, self._room = allocator, room
        self._pending: list[mx.array] = []
        self._bytes = 0

    def add(self, arrays: Sequence[mx.array]) -> None:
        nbytes = sum(array.nbytes for array in arrays)
        if self._bytes + nbytes > self._room:
            self.finish()
        self._pending += arrays
        self._bytes += nbytes

    def finish(self) -> None:
        if self._pending:
            measure.excuse(self._bytes)
            mx.eval(self._pending)
            mx.synchronize()  # Metal lets go of an operation's inputs a little after its result is ready.
            self._pending, self._bytes = [], 0
            self._allocator.give_back()


class SlotCache:
    """Moves rows into and out of slots, as groups.py decides."""

    def __init__(self, model: ModelCaches) -> None:
        self._model = model
        self._budget: Budget | None = None
        self._cost = attention_cost(Cost(model.layout))

    def keep_within(self, budget: Budget) -> None:
        """Without a budget, padding has no limit."""
        self._budget, self._cost = budget, attention_cost(budget.cost)

    def arrange(self, segments: Sequence[Segment[LayerCaches]]) -> list[GroupPass]:
        """Readies the slots for a pass. Segments that are in none of the results run alone, with their own parts."""
        running = {segment.cache: segment for segment in segments}
        extents = {}
        caches = self._model.open()
        for cache in caches:
            slot, segment = cache.slot, running.get(cache)
            if segment and (segment.wanted or slot) and len(segment.tokens) <= limits.DECODING_TOKENS:
                extents[cache] = Extent(cache.length + len(segment.tokens), len(segment.tokens))
            if slot:
                slot.idle_passes = 0 if segment else slot.idle_passes + 1
                if not (segment or slot.must_leave or slot.idle_passes > limits.IDLE_SLOT_PASSES):
                    extents[cache] = Extent(cache.length, 0)
                elif cache not in extents or self._would_lose_checkpoint(cache, extents[cache].end):
                    slot.must_leave = True
        self._regroup(caches, extents, running)
        by_group: dict[SlotGroup, dict[int, Segment[LayerCaches]]] = {}
        for cache, segment in running.items():
            if cache.slot:
                by_group.setdefault(cache.slot.group, {})[cache.slot.index] = segment
        return [GroupPass(group, by_slot) for group, by_slot in by_group.items()]

    def tidy(self) -> None:
        """Breaks up the groups that are now mostly padding. It builds none, and clones go on sharing their slots."""
        caches = self._model.open()
        extents = {cache: Extent(cache.length, 0) for cache in caches if cache.slot and not cache.slot.must_leave}
        if groups := self._groups(caches):
            planner = GroupPlanner(extents, self._cost, self._room(caches, {}))
            kept = planner.worth_keeping(list(groups))
            gone = {group for grouping, group in groups.items() if grouping not in kept}
            self._move_out([c for c in caches if c.slot and c.slot.group in gone], gone, planner.spare(list(groups)))

    def recover(self, failed: Sequence[LayerCaches]) -> None:
        """After a failed pass, takes the rows that sat it out from groups that may be half written."""
        for cache in failed:
            cache.clear()
        others = [cache for cache in self._model.open() if cache.slot]
        try:
            self._move_out(others, set(self._groups(others).values()), 0)
        except Exception:  # The device failed while it had their only copy, so they must compute their tokens again.
            for cache in others:
                cache.clear()

    def _would_lose_checkpoint(self, cache: LayerCaches, end: int) -> bool:
        return any(checkpoint.length < cache.floor_at(end) for checkpoint in cache.checkpoints_in_slot())

    def _regroup(self, caches: list[LayerCaches], extents: dict[LayerCaches, Extent], running: Running) -> None:
        groups = self._groups(caches)
        if not groups and len(extents) < 2:
            return
        planner = GroupPlanner(extents, self._cost, self._room(caches, running))
        before = planner.spare(list(groups))
        wanted = planner.regroup(list(groups))
        homes = {row: groups.get(grouping) for grouping in wanted for row in grouping.rows}
        spare = min(before, planner.spare(wanted))
        measure.excuse(sum(planner.padding(grouping.shape, grouping.rows) for grouping in wanted))
        leaving = [c for c in caches if c.slot and (c.slot.must_leave or homes.get(c) is not c.slot.group)]
        self._move_out(leaving, {group for grouping, group in groups.items() if grouping not in wanted}, spare)
        for grouping in wanted:
            self._move_in(grouping.rows, groups.get(grouping) or SlotGroup(grouping.shape), spare)

    def _groups(self, caches: Sequence[LayerCaches]) -> dict[Grouping[LayerCaches], SlotGroup]:
        """Each group, by the rows that may stay in it."""
        rows: dict[SlotGroup, list[LayerCaches]] = {}
        for cache in caches:
            if cache.slot:
                rows.setdefault(cache.slot.group, []).extend([] if cache.slot.must_leave else [cache])
        return {Grouping(group.shape, staying): group for group, staying in rows.items()}

    def _room(self, caches: Sequence[LayerCaches], running: Running) -> float:
        """The bytes that padding may take during the pass."""
        if self._budget is None:
            return math.inf
        cost = self._budget.cost
        used = sum(cache.checkpoint_bytes + (0 if cache in running else cache.nbytes) for cache in caches)
        for cache, segment in running.items():
            end, width = cache.length + len(segment.tokens), len(segment.tokens)
            used += max(cache.nbytes, cost.held(end, width)) + cost.work(end, width)
            used += cost.logits(max(segment.wanted - 1, 0))
        return self._budget.padding_room(used)

    def _move_out(self, caches: Sequence[LayerCaches], gone: set[SlotGroup], room: float) -> None:
        """Gives each cache its own parts again. The groups that are `gone` are freed part by part as it goes."""
        if not caches:
            return
        copier = _Copier(self._model.allocator, room)
        checkpoints = {cache: cache.checkpoints_in_slot() for cache in caches}
        for i, window in self._model.windows.items():
            copies = []
            for cache in caches:
                slot = cache.slot
                assert slot, "only a cache that has a slot can leave one"
                targets: list[tuple[Parts, int, int]] = [(c.parts, c.length, 0) for c in checkpoints[cache] if window]
                # The tokens of its last pass stay beside the window, so that the row can still be rewound into it.
                targets.append((cache.own, cache.length, min(max(cache.last_width - 1, 0), cache.length - slot.floor)))
                for parts, length, extra in targets:
                    if i not in parts:
                        parts[i] = slot.group.read(i, slot.index, window, length, extra)
                        copies.append(parts[i])
            for group in gone:
                group.arrays.pop(i, None)
            copier.add([part.keys for part in copies])
            copier.add([part.values for part in copies])
        copier.finish()
        for cache in caches:
            cache.leave_slot()

    def _move_in(self, caches: Sequence[LayerCaches], group: SlotGroup, room: float) -> None:
        """Gives each cache a slot, and moves there the parts that it holds itself."""
        if not (joining := [cache for cache in caches if cache.own]):
            return
        taken, is_new = {cache.slot.index for cache in caches if cache.slot}, not group.arrays
        free = (index for index in range(group.shape.slots) if index not in taken)
        slots = {cache: RowSlot(group, cache.slot.index if cache.slot else next(free)) for cache in joining}
        for cache, slot in slots.items():
            cache.slot = slot
        copier = _Copier(self._model.allocator, room)
        for i, window in self._model.windows.items():
            for cache, slot in slots.items():
                if i in cache.own:
                    slot.floor = max(slot.floor, group.write(i, slot.index, window, cache.own[i], is_clean=is_new))
                    del cache.own[i]
            for array in group.arrays[i]:
                copier.add([array])
        copier.finish()
