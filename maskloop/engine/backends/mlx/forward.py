"""The MLX backend: one pass over several rows, which share as much of it as the model allows.

ragged.py packs the rows' tokens, slots.py lets decoding rows share an attention call, and cache.py holds each row.
"""

import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import IntEnum
from itertools import accumulate, islice
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from maskloop import limits
from maskloop.engine.backends.cpu.layers import PackedLayer
from maskloop.engine.backends.mlx.allocator import Allocator, placement, wired_limit
from maskloop.engine.backends.mlx.cache import LayerCaches, ModelCaches, Parts, RecurrentState, layer_of, parts_of
from maskloop.engine.backends.mlx.images import ImageHooks
from maskloop.engine.backends.mlx.internals import Module
from maskloop.engine.backends.mlx.ragged import CachePerCall, MixerCalls, Places, RaggedModel
from maskloop.engine.backends.mlx.slots import GroupPart, GroupPass, SlotCache
from maskloop.engine.backends.protocol import Array, Segment, TokenIds
from maskloop.log import logger
from maskloop.sizing import device
from maskloop.sizing.cost import Budget

Segments = Sequence[Segment[LayerCaches]]
Stacks = Sequence[tuple[Segments, Parts]]

_PROBE = (([3, 1, 4], [5], [9]), ([2, 7], [6], [8, 2]))
"""Two rows, for three passes. Their lengths differ, so a position or a mask that leaks between rows shows."""

_NEEDS_UNPADDED_KEYS = ("phi3small",)
"""These take a query's position from the number of keys, but only in prompts far longer than the probe's."""

_FEW = (1024, 256, 32)
_LEAST_GAIN = 2
"""The head is narrowed up to the first of those numbers of tokens at which it measures this many times as fast."""
_TIMINGS = 3


class Batching(IntEnum):
    """What the rows of a pass share. Each level includes those before it."""

    NOTHING = 0
    DENSE_LAYERS = 1
    ATTENTION = 2
    EVERYTHING = 3
    """Recurrent layers too, for rows that bring the same number of tokens."""


class MlxForward:
    """A `Backend` that takes the model over, and probes it to learn what it allows. A model that is `on_kernel` (see
    cpu/layers.py) stays on the CPU, where padding would cost more than calls do."""

    def __init__(
        self, model: Module, *, asynchronous: bool = False, on_kernel: bool = False, sees_images: bool = False
    ) -> None:
        self.asynchronous = asynchronous
        self.allocator = Allocator(on_host=on_kernel)
        self.few = 0
        self.batching = Batching.NOTHING
        self._model = RaggedModel(model)
        self._images = ImageHooks(self._model) if sees_images else None
        self._caches = ModelCaches(model, self.allocator)
        self._tolerance = _tolerance(model, on_gpu=device.on_gpu() and not on_kernel)
        alone, cache = self._probe()
        self.width = alone.shape[-1]
        self.layout = self._caches.layout = cache.layout()
        cache.close()
        self._slots = SlotCache(self._caches)
        pads = self._caches.all_known and getattr(model, "model_type", None) not in _NEEDS_UNPADDED_KEYS
        self._probe_batching(Batching.EVERYTHING if pads and not on_kernel else Batching.DENSE_LAYERS, alone)
        self._head = Head(model, self.width)
        with suppress(Exception):  # Then it runs its whole head.
            self.few = self._probe_head()
        # A load that is cancelled or fails never closes its backend, so a collection undoes this too.
        self._release = weakref.finalize(self, wired_limit.hold(None if on_kernel else device.metal_working_set()))
        self._release.atexit = False

    def keep_within(self, budget: Budget) -> None:
        self.allocator.allowance = budget.slack // 2
        self._slots.keep_within(budget)

    def new_cache(self) -> LayerCaches:
        return LayerCaches(self._caches)

    def forward(self, segments: Segments) -> Array:
        logits = self._run(segments, wait=not self.asynchronous)
        return logits if self.asynchronous else np.asarray(logits)

    def tidy(self) -> None:
        self._slots.tidy()
        if self._caches.recurrent:
            states = self._shared_states()
            holders = Counter(id(state.parts) for state in states)
            _separate([state for state in states if 2 * holders[id(state.parts)] <= state.rows])
        self.allocator.give_back()

    def close(self) -> None:
        self._release()

    def _run(self, segments: Segments, *, wait: bool) -> mx.array:
        with placement(on_host=self.allocator.on_host):
            try:
                passes = [segments] if self.batching else [[segment] for segment in segments]
                built = [self._build(each) for each in passes]
                logits = mx.concatenate([logits for logits, _ in built]).astype(mx.float32)
                (mx.eval if wait else mx.async_eval)(logits, [written for _, written in built])
            except Exception:
                if self.batching >= Batching.ATTENTION:
                    self._slots.recover([segment.cache for segment in segments])
                raise
        return logits

    def _build(self, segments: Segments) -> tuple[mx.array, list[Any]]:
        """The graph of one call of the model: the logits, and a tree of the arrays that it writes to caches."""
        groups = self._slots.arrange(segments) if self.batching >= Batching.ATTENTION and self._caches.windows else []
        alone = [segment for segment in segments if not segment.cache.slot]
        for segment in alone:
            segment.cache.make_room(len(segment.tokens))
        packed = [*(segment for group in groups for segment in group.segments), *alone]
        ends = dict(zip((s.cache for s in packed), accumulate(len(s.tokens) for s in packed), strict=True))
        stacks = [(rows, RecurrentState.stack([s.cache.state for s in rows])) for rows in self._stacks(packed)]

        tokens = [token for segment in packed for token in segment.tokens]
        wanted = [index for s in segments for index in range(ends[s.cache] - s.wanted, ends[s.cache])]
        cache = self._cache_for(groups, alone, stacks, ends)
        with self._images.given(packed) if self._images else nullcontext():
            logits = self._logits(tokens, cache, wanted or [0], self._narrowed(segments))

        for group in groups:
            group.group.arrays |= group.written
        states = {s.cache: RecurrentState(parts, i, len(rows)) for rows, parts in stacks for i, s in enumerate(rows)}
        for segment in segments:
            segment.cache.advance(len(segment.tokens), states.get(segment.cache, segment.cache.state))
        changed = [*(segment.cache.own for segment in alone), *(parts for _, parts in stacks)]
        written = [[group.written for group in groups], [part.state for parts in changed for part in parts.values()]]
        # A new array, so that MLX never runs the output head for a pass that wants nothing from it.
        return logits if wanted else mx.zeros((0, logits.shape[-1]), logits.dtype), written

    def _stacks(self, segments: Segments) -> list[Segments]:
        """The rows of each call of a recurrent mixer. Padding would advance a row's state, so their widths match."""
        if not self._caches.recurrent:
            return []
        running = {segment.cache.state for segment in segments}
        _separate([state for state in self._shared_states() if state not in running])
        stacks: dict[object, list[Segment[LayerCaches]]] = {}
        for segment in segments:
            decodes = segment.cache.length and len(segment.tokens) <= limits.DECODING_TOKENS
            shares = decodes and self.batching == Batching.EVERYTHING
            stacks.setdefault(len(segment.tokens) if shares else segment.cache, []).append(segment)
        return list(stacks.values())

    def _shared_states(self) -> list[RecurrentState]:
        """The states, including those of checkpoints, that keep other rows' state alive."""
        return list({state: None for cache in self._caches.open() for state in cache.states() if state.rows > 1})

    def _cache_for(
        self, groups: list[GroupPass], alone: Segments, stacks: Stacks, ends: dict[LayerCaches, int]
    ) -> list[Any]:
        """What the model takes as its cache. `ends` says where each row's tokens end among the packed ones."""
        model = self._caches
        if not groups and len(alone) == 1:
            own = alone[0].cache.own | (stacks[0][1] if stacks else {})
            parts = (own[i] for i in range(model.count))
            return [layer_of(layer, list(islice(parts, len(parts_of(layer))))) for layer in model.template]

        def places(rows: Segments) -> Places:
            return np.array([range(ends[s.cache] - len(s.tokens), ends[s.cache]) for s in rows])

        def padded(group: GroupPass) -> Places:
            first = ends[group.segments[0].cache] - len(group.segments[0].tokens)
            return np.where(group.is_real, first + group.is_real.cumsum().reshape(group.is_real.shape) - 1, -1)

        attention = recurrence = MixerCalls([*map(padded, groups), *(places([segment]) for segment in alone)])
        if stacks and (groups or len(stacks) < len(alone)):
            recurrence = MixerCalls([places(rows) for rows, _ in stacks])

        def stand_in(i: int) -> CachePerCall:
            if stacks and i in stacks[0][1]:
                return CachePerCall(recurrence, [parts[i] for _, parts in stacks])
            grouped = [GroupPart(group, i, model.windows[i]) for group in groups]
            return CachePerCall(attention, [*grouped, *(segment.cache.own[i] for segment in alone)])

        def nested(layer: Any, parts: list[CachePerCall]) -> Any:
            """One mixer may take all of a layer's parts. That works only if they are divided into the same calls."""
            if any(part.calls is not parts[0].calls for part in parts):
                return layer_of(layer, parts)
            by_call = zip(*(part.values for part in parts), strict=True)
            return CachePerCall(parts[0].calls, [layer_of(layer, values) for values in by_call])

        stand_ins = map(stand_in, range(model.count))
        return [nested(layer, list(islice(stand_ins, len(parts_of(layer))))) for layer in model.template]

    def _logits(self, tokens: list[int], cache: list[Any], wanted: list[int], ids: TokenIds | None) -> mx.array:
        """`[wanted, vocab]`. Given `ids`, only those tokens' logits are computed."""
        if ids is None:
            return self._model(tokens, cache, wanted)
        with ExitStack() as stack:
            some = self._model(tokens, cache, wanted, lambda _: stack.enter_context(self._head.only(ids)))
        logits = mx.zeros((len(wanted), self.width), some.dtype)
        logits[:, mx.array(ids)] = some
        return logits

    def _narrowed(self, segments: Segments) -> TokenIds | None:
        """The head reads its whole matrix for one position as for many, so all must do with few tokens."""
        known = [ids for segment in segments for ids in segment.only if ids is not None]
        if not known or len(known) < sum(segment.wanted for segment in segments):
            return None
        ids = np.unique(np.concatenate(known))
        return ids if len(ids) <= self.few else None

    def _probe(self) -> tuple[mx.array, LayerCaches]:
        caches = [self.new_cache() for _ in _PROBE]
        passes = (
            [Segment(*row, wanted=1) for row in zip(caches, each, strict=True)] for each in zip(*_PROBE, strict=True)
        )
        return mx.concatenate([self._run(segments, wait=True) for segments in passes]), caches[0]

    def _probe_batching(self, most: Batching, alone: mx.array) -> None:
        """Settles on the highest level at which the probe gives the logits that its rows gave `alone`."""
        reason = None
        for self.batching in map(Batching, range(most, -1, -1)):
            try:
                if self.batching:
                    self._check_close(self._probe()[0], alone)
                break
            except Exception as error:
                reason = str(error)
        if not self.batching:
            logger().info("this model runs one row at a time", reason=reason)
        elif reason is not None:
            logger().info("this model mixes positions one row at a time", reason=reason)

    def _probe_head(self) -> int:
        cache = self._caches.empty_layers
        hidden: list[mx.array] = []
        whole = self._model([1], cache(), [0], hidden.append)
        mx.eval(whole, hidden)
        seconds = self._head.seconds(hidden[0], None)
        for count in (count for count in _FEW if count < self.width):
            ids = np.linspace(0, self.width - 1, count).astype(np.intp)
            if self._head.seconds(hidden[0], ids) * _LEAST_GAIN < seconds:
                self._check_close(self._logits([1], cache(), [0], ids)[:, mx.array(ids)], whole[:, mx.array(ids)])
                return count
        return 0

    def _check_close(self, logits: mx.array, expected: mx.array) -> None:
        error = mx.linalg.norm((logits - expected).astype(mx.float32)) / mx.linalg.norm(expected.astype(mx.float32))
        if not float(error) <= self._tolerance:
            raise ValueError(f"logits differ by {float(error):.2%}")


def _separate(states: Sequence[RecurrentState]) -> None:
    for state in states:
        state.separate()
    if states:
        mx.async_eval([part.state for state in states for part in state.parts.values()])


def _tolerance(model: Module, *, on_gpu: bool) -> float:
    """How far rounding alone may move the logits when a pass changes its shape. A leak between rows moves them more."""
    weights: Any = tree_flatten(model.parameters())
    if any(weight.dtype in (mx.float16, mx.bfloat16) for _, weight in weights):
        return 0.05  # In 16 bits it is a percent or two, even if the model widens its logits at the end.
    # A GPU may multiply in TF32, if the program asks for that or has used MLX before us. It has 3 bits over bfloat16.
    return 0.05 / 2**3 if on_gpu else 1e-4


class Head:
    """Runs the output head for a few tokens only. While it is narrowed, its layer holds those tokens' rows of its
    matrix. The model still applies it, and whatever it does to the logits afterwards."""

    def __init__(self, model: Module, width: int) -> None:
        """The head is one of the layers with `width` rows. MLX computes nothing for those that go unused."""
        self._layers: list[Any] = [layer for layer in model.modules() if _matrix_rows(layer) == width]

    @contextmanager
    def only(self, ids: TokenIds) -> Iterator[None]:
        """Narrows the head to these tokens. Enter it after the embedding has run, as that may be the same layer."""
        whole = [dict(layer) for layer in self._layers]
        try:
            for layer in self._layers:
                if isinstance(layer, PackedLayer):
                    layer.only = ids
                else:
                    rows = {name: array[mx.array(ids)] for name, array in layer.items() if isinstance(array, mx.array)}
                    dict.update(layer, rows)
            yield
        finally:
            for layer, arrays in zip(self._layers, whole, strict=True):
                if isinstance(layer, PackedLayer):
                    layer.only = None
                dict.update(layer, arrays)

    def seconds(self, hidden: mx.array, ids: TokenIds | None) -> float:
        """The head's best time for one position, with these tokens or with all."""
        layer, best = self._layers[0], float("inf")
        apply = getattr(layer, "as_linear", layer)
        for _ in range(_TIMINGS):
            started = time.perf_counter()
            with nullcontext() if ids is None else self.only(ids):
                mx.eval(apply(hidden))
            best = min(best, time.perf_counter() - started)
        return best


def _matrix_rows(layer: Any) -> int | None:
    if isinstance(layer, PackedLayer):
        return layer.matrix.outputs
    return int(layer["weight"].shape[0]) if "weight" in layer and layer["weight"].ndim == 2 else None
