"""Runs rows of different lengths through an unmodified mlx-lm model in one pass, with no padding.

All tokens are packed as `[1, tokens]`, so the dense layers read their weights once. A *mixer* is the part of
a layer that takes the cache (attention, or a recurrence): it alone mixes positions, so it alone runs row by
row. Its input and output projections still see all the rows at once.

The model's modules are given subclasses that do this. Parameter paths don't change, and a call with an
ordinary cache behaves as it always did.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache

from maskloop.engine.backends.mlx.cache import settle
from maskloop.engine.backends.mlx.modules import Module

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "wo", "c_proj", "dense")


class _PerRow:
    """One value for each row, where the model expects one value. Not a sequence, so misuse fails loudly."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


class _Caches(_PerRow):
    """Stands in for a layer's cache. It has no `offset`, since each row has its own."""

    def __init__(self, values: Sequence[Any], lengths: Sequence[int]) -> None:
        super().__init__(values)
        self._lengths = lengths

    def __getitem__(self, index: int) -> "_Caches":
        return _Caches([cache[index] for cache in self.values], self._lengths)

    def make_mask(self, _: int, **options: Any) -> _PerRow:
        return _PerRow(
            [
                cache.make_mask(length, **options)
                if hasattr(cache, "make_mask")
                else create_attention_mask(mx.zeros((1, length)), **options)
                for cache, length in zip(self.values, self._lengths, strict=True)
            ]
        )


@dataclass
class _Mixing:
    """A mixer's call in progress."""

    packed: mx.array
    row: mx.array
    span: slice
    projected: dict[int, mx.array] = field(default_factory=dict)
    deferred: tuple[Callable[[mx.array], mx.array], mx.array] | None = None


class RaggedModel:
    def __init__(self, model: Module) -> None:
        self.model: Any = model
        self._spans: list[slice] = []
        self._wanted: mx.array | None = None
        self._before_head: Callable[[mx.array], object] | None = None
        self._mixing: _Mixing | None = None
        self._subclasses: dict[tuple[type, Any], type] = {}

        layers = self.model.layers
        for mixer in (child for layer in layers for child in _mixers(layer)):
            for name, child in mixer.items():
                if isinstance(child, Module) and "Linear" in type(child).__name__:
                    self._wrap(child, self._project_out if name in _OUTPUT_PROJECTIONS else self._project_in)
            self._wrap(mixer, self._mix)
        holders = (module for module in model.modules() if _holds(module, layers[0]))
        self._wrap(next(holders, model), self._gather)

    def __call__(
        self,
        tokens: Sequence[Sequence[int]],
        caches: Sequence[list[Any]],
        wanted: list[int],
        before_head: Callable[[mx.array], object] | None = None,
    ) -> mx.array:
        """Logits `[len(wanted), vocab]`, for the `wanted` indices into the packed tokens.

        `before_head` is given the last layer's output.
        """
        self._before_head = before_head
        lengths = [len(row) for row in tokens]
        cache = caches[0]
        if len(tokens) > 1:
            self._spans = [slice(end - n, end) for end, n in zip(accumulate(lengths), lengths, strict=True)]
            cache = [_Caches(layer, lengths) for layer in zip(*caches, strict=True)]
        self._wanted = mx.array(wanted) if len(wanted) < sum(lengths) else None
        try:
            logits: mx.array = self.model(mx.array([[token for row in tokens for token in row]]), cache=cache)
            return logits[0] if self._wanted is None else logits[0, self._wanted]
        finally:
            self._spans, self._wanted, self._mixing, self._before_head = [], None, None, None

    def _wrap(self, module: Module, around: Callable[..., Any]) -> None:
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
        if not self._spans:
            return _settled(call(mixer, *args, **kwargs), *args, *kwargs.values())
        name = None if args else next(iter(kwargs))
        packed = args[0] if name is None else kwargs[name]
        mixing = self._mixing = _Mixing(packed, packed, slice(0))
        outputs, extras, project = [], [], None
        for index, span in enumerate(self._spans):
            mixing.row, mixing.span, mixing.deferred = packed[:, span], span, None

            def own(value: Any, index: int = index) -> Any:
                if isinstance(value, _PerRow):
                    return value.values[index]
                return mixing.row if value is packed else value

            result = call(mixer, *map(own, args), **{key: own(value) for key, value in kwargs.items()})
            output, *extra = result if isinstance(result, tuple) else (result,)
            if mixing.deferred is not None:
                project, unprojected = mixing.deferred
                if output is not unprojected:
                    raise TypeError(f"{type(mixer).__name__} goes on after its output projection")
            outputs.append(_settled(output, *map(own, (*args, *kwargs.values()))))
            extras.append(extra)
        self._mixing = None
        output = mx.concatenate(outputs, axis=1)
        if project is not None:
            output = project(output)
        return (output, *map(_PerRow, zip(*extras, strict=True))) if extras[0] else output

    def _project_in(self, call: Callable[..., Any], layer: Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        mixing = self._mixing
        if mixing is None or x is not mixing.row or args or kwargs:
            return call(layer, x, *args, **kwargs)
        if id(layer) not in mixing.projected:
            mixing.projected[id(layer)] = call(layer, mixing.packed)
        return mixing.projected[id(layer)][:, mixing.span]

    def _project_out(self, call: Callable[..., Any], layer: Module, x: mx.array) -> Any:
        if self._mixing is None:
            return call(layer, x)
        self._mixing.deferred = (lambda packed: call(layer, packed)), x
        return x


def _settled(output: Any, *arguments: Any) -> Any:
    for argument in arguments:
        if isinstance(argument, ArraysCache) and isinstance(output, mx.array):
            return settle(output, argument)
    return output


def _mixers(layer: Any) -> list[Module]:
    children = (child for child in layer.values() if isinstance(child, Module) and callable(child))
    return [child for child in children if "cache" in inspect.signature(child.__call__).parameters]


def _holds(module: Module, layer: Module) -> bool:
    return any(isinstance(child, list) and child and child[0] is layer for child in module.values())
