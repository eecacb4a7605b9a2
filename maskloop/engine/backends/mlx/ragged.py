"""Runs rows of different lengths through an unmodified mlx-lm model in one pass.

All tokens are packed as `[1, tokens]`, so the dense layers read their weights once and see no padding. A *mixer* is the
part of a layer that takes the cache (attention, or a recurrence). It alone mixes positions, so it alone is called
several times: once for each group of rows that share a cache, and once for each other row. Its input and output
projections still see the packed tokens.

The model's modules are given subclasses that do this. Parameter paths don't change, and a call with an ordinary cache
behaves as it always did.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache
from numpy.typing import NDArray

from maskloop.engine.backends.mlx.internals import Module

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "wo", "c_proj", "dense")

Hook = Callable[[mx.array], object] | None
Places = NDArray[np.intp]
"""`[rows, width]`: for one call of a mixer, each position's index among the packed tokens, or -1 for padding."""


class MixerCalls:
    """How one kind of mixer divides the packed tokens among its calls. Each token is in exactly one."""

    def __init__(self, places: Sequence[Places]) -> None:
        self.places, self.shapes = places, [each.shape for each in places]
        self._sources = [_span(each.ravel()) or mx.array(np.maximum(each, 0), mx.int32) for each in places]
        flat = np.concatenate([each.ravel() for each in places])
        order = np.argsort(flat)[np.count_nonzero(flat < 0) :]
        self._order = None if _span(flat) else mx.array(order[None], mx.int32)

    def take(self, packed: mx.array, call: int) -> mx.array:
        """From `[1, tokens, size]` to that call's `[rows, width, size]`."""
        source = self._sources[call]
        if not isinstance(source, slice):
            return packed.squeeze(0)[source]
        return (packed[:, source] if len(self.shapes) > 1 else packed).reshape(*self.shapes[call], -1)

    def pack(self, outputs: Sequence[mx.array]) -> mx.array:
        """The reverse of `take`, for all the calls."""
        joined = mx.concatenate([output.reshape(1, -1, output.shape[-1]) for output in outputs], axis=1)
        return joined if self._order is None else joined.squeeze(0)[self._order]


class PerCall:
    """One value for each call of a mixer, where the model expects one. It is no sequence, so misuse fails loudly."""

    def __init__(self, calls: MixerCalls, values: Sequence[Any]) -> None:
        self.calls, self.values = calls, values


class CachePerCall(PerCall):
    """Stands in for a layer's cache. It has no `offset`, since each row has its own."""

    def __getitem__(self, index: int) -> "CachePerCall":
        return CachePerCall(self.calls, [cache[index] for cache in self.values])

    def make_mask(self, _: int, **options: Any) -> PerCall:
        masks = [
            cache.make_mask(width, **options)
            if hasattr(cache, "make_mask")
            else create_attention_mask(mx.zeros((1, width)), **options)
            for cache, (_, width) in zip(self.values, self.calls.shapes, strict=True)
        ]
        return PerCall(self.calls, masks)


@dataclass
class _Mixing:
    """A mixer's calls in progress."""

    calls: MixerCalls
    packed: mx.array
    index: int = 0
    taken: mx.array | None = None
    """The input of the current call."""
    projected: dict[int, mx.array] = field(default_factory=dict)
    """The packed output of each input projection, by the layer's id."""
    deferred: tuple[Callable[[mx.array], mx.array], mx.array] | None = None
    """The output projection, which waits for all the calls, and what the current call gave it."""

    def pick(self, argument: Any) -> Any:
        """The current call's share of one of the mixer's arguments."""
        if not isinstance(argument, PerCall):
            return self.taken if argument is self.packed else argument
        if argument.calls is not self.calls:
            raise TypeError("a mixer takes arguments from both attention and a recurrence")
        return argument.values[self.index]


class RaggedModel:
    def __init__(self, model: Module) -> None:
        self.model: Any = model
        self._wanted: mx.array | None = None
        self._before_head: Hook = None
        self._mixing: _Mixing | None = None
        self._subclasses: dict[tuple[type, Any], type] = {}

        layers = self.model.layers
        for mixer in (child for layer in layers for child in _mixers(layer)):
            for name, child in mixer.items():
                if isinstance(child, Module) and "Linear" in type(child).__name__:
                    self.wrap(child, self._project_out if name in _OUTPUT_PROJECTIONS else self._project_in)
            self.wrap(mixer, self._mix)
        lists = ((module, child) for module in model.modules() for child in module.values() if isinstance(child, list))
        holders = (module for module, child in lists if child and child[0] is layers[0])
        self.wrap(next(holders, model), self._gather)

    def __call__(self, tokens: list[int], cache: list[Any], wanted: list[int], before_head: Hook = None) -> mx.array:
        """Logits `[len(wanted), vocab]`, for the `wanted` indices into the packed tokens. `cache` has ordinary caches
        for one row, or a `CachePerCall` for each layer. `before_head` is given the last layer's output."""
        self._before_head = before_head
        self._wanted = None if wanted == list(range(len(tokens))) else mx.array(wanted)
        try:
            logits: mx.array = self.model(mx.array([tokens]), cache=cache)
            return logits[0] if self._wanted is None else logits[0, self._wanted]
        finally:
            self._wanted, self._mixing, self._before_head = None, None, None

    def current_places(self) -> Places | None:
        """Those of the mixer's call that is in progress. None if that has all the tokens, as one row."""
        return self._mixing.calls.places[self._mixing.index] if self._mixing else None

    def wrap(self, module: Module, around: Callable[..., Any]) -> None:
        """Calls of the module go to `around`, with the module's own `__call__` before their arguments."""
        kind: Any = type(module)
        if kind in self._subclasses.values():
            return
        if (kind, around) not in self._subclasses:

            def call(module: Module, *args: Any, **kwargs: Any) -> Any:
                return around(kind.__call__, module, *args, **kwargs)

            self._subclasses[kind, around] = type(kind.__name__, (kind,), {"__call__": call})
        object.__setattr__(module, "__class__", self._subclasses[kind, around])

    def _gather(self, call: Callable[..., Any], trunk: Module, *args: Any, **kwargs: Any) -> Any:
        """Drops the positions that need no logits before the model applies its output head."""
        hidden = call(trunk, *args, **kwargs)
        if self._wanted is not None and isinstance(hidden, mx.array):
            hidden, self._wanted = hidden[:, self._wanted], None
        if self._before_head:
            self._before_head(hidden)
        return hidden

    def _mix(self, call: Callable[..., Any], mixer: Module, *args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        calls = next((argument.calls for argument in arguments if isinstance(argument, PerCall)), None)
        if calls is None:
            return _settled(call(mixer, *args, **kwargs), arguments)
        mixing = self._mixing = _Mixing(calls, arguments[0])
        outputs, extras, project = [], [], None
        for index in range(len(calls.shapes)):
            mixing.index, mixing.taken, mixing.deferred = index, calls.take(mixing.packed, index), None
            picked = [mixing.pick(argument) for argument in arguments]
            result = call(mixer, *picked[: len(args)], **dict(zip(kwargs, picked[len(args) :], strict=True)))
            output, *extra = result if isinstance(result, tuple) else (result,)
            if mixing.deferred is not None:
                project, unprojected = mixing.deferred
                if output is not unprojected:
                    raise TypeError(f"{type(mixer).__name__} goes on after its output projection")
            outputs.append(_settled(output, picked))
            extras.append(extra)
        self._mixing = None
        output = calls.pack(outputs)
        if project is not None:
            output = project(output)
        return (output, *(PerCall(calls, each) for each in zip(*extras, strict=True))) if extras[0] else output

    def _project_in(self, call: Callable[..., Any], layer: Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        mixing = self._mixing
        if mixing is None or x is not mixing.taken or args or kwargs:
            return call(layer, x, *args, **kwargs)
        if id(layer) not in mixing.projected:
            mixing.projected[id(layer)] = call(layer, mixing.packed)
        return mixing.calls.take(mixing.projected[id(layer)], mixing.index)

    def _project_out(self, call: Callable[..., Any], layer: Module, x: mx.array) -> Any:
        if self._mixing is None:
            return call(layer, x)
        self._mixing.deferred = (lambda packed: call(layer, packed)), x
        return x


def _span(indices: NDArray[np.intp]) -> slice | None:
    """The same indices as a slice, if they can be one. A slice is a view, where other indices cost a copy."""
    start, stop = int(indices[0]), int(indices[0]) + len(indices)
    return slice(start, stop) if start >= 0 and np.array_equal(indices, np.arange(start, stop)) else None


def _settled(output: Any, arguments: Sequence[Any]) -> Any:
    """Makes a recurrent mixer's output wait for its new state. Otherwise each layer's state would keep that layer's
    activations until the pass ended, and state that is a slice of the layer's input would keep all of that input for
    longer."""
    for part in arguments:
        if isinstance(part, ArraysCache) and isinstance(output, mx.array):
            state: list[Any] = [None if array is None else mx.contiguous(array) for array in part.cache]
            part.cache = state
            waiting: Any = mx.depends([output], [array for array in state if array is not None])
            return cast(mx.array, waiting[0])
    return output


def _mixers(layer: Any) -> list[Module]:
    children = (child for child in layer.values() if isinstance(child, Module) and callable(child))
    return [child for child in children if "cache" in inspect.signature(child.__call__).parameters]
