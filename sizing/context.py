"""How long a context may be, and how much of it an answer may take."""

import math
from dataclasses import dataclass
from typing import Literal

from maskloop import limits
from maskloop.errors import ArgumentError, ContextError

Source = Literal["override", "cloud", "config", "auto", "auto-fallback"]


@dataclass(frozen=True)
class Context:
    """A number of tokens, and where it came from: `source` for programs, `label` for people."""

    tokens: int
    source: Source
    label: str


def memory_budget(memory: int, weights: int) -> int:
    """The bytes that caches may fill, out of a device's `memory`. Never negative."""
    return max(int(memory * limits.MEMORY_SHARE - weights), 0)


def choose_context(
    *,
    window: int | None = None,
    fit: float | None = None,
    override: int | None = None,
    setting: int | None = None,
    cloud: bool = False,
    cap: int | None = None,
) -> Context | None:
    """The first of these that applies: this model's `override`, a `cloud` model's window, the `setting` for all models,
    the tokens that `fit` in memory, and the window capped. None if that leaves nothing known.

    A `fit` of 0 is a full memory; any other 0 is unset. Raises `ContextError` if `override` passes the window.
    """
    check_counts(window=window, override=override, setting=setting, cap=cap)
    if fit is not None and not fit >= 0:
        raise ArgumentError(f"fit must be 0 or more, not {fit!r}")
    if override:
        if window and override > window:
            raise ContextError(f"context is {override:,}, but the model's window is {window:,} tokens; ask for less")
        return Context(override, "override", "it was set for this model")
    if cloud:
        return Context(window, "cloud", "a cloud model gets its full window") if window else None
    if setting and window and setting > window:
        return Context(window, "config", f"{setting:,} was set for all models, but this is the model's whole window")
    if setting:
        return Context(setting, "config", "it was set for all models")
    if fit is not None and min(fit, window or math.inf, cap or math.inf) < math.inf:
        fitted = fit if fit == math.inf else _round_down(fit)
        return _bounded("auto", window, cap, fitted, "it is the most that fits in memory")
    if window:
        unknown = "the memory or the model's dimensions are unknown"
        return _bounded("auto-fallback", window, cap, limits.DEFAULT_CONTEXT, "it is the default", f", as {unknown}")
    if fit is not None:
        return Context(limits.DEFAULT_CONTEXT, "auto-fallback", "it is the default, as nothing bounds this model")
    return None


def converge(context: int, overflow: int, bytes_per_token: int | None, *, window: int | None = None) -> int | None:
    """A smaller context, after `overflow` bytes were seen to spill out of the device.

    None if nothing spilt, if a token's cost is unknown, or if even the floor would spill: then the weights are the
    cause, and the caller should warn.
    """
    check_counts(context=context, bytes_per_token=bytes_per_token, window=window)
    if overflow <= 0 or not bytes_per_token:
        return None
    smaller = _round_down(context + overflow // -bytes_per_token)
    return smaller if smaller >= _floor(window) else None


def output_budget(
    context: int | None, prompt_tokens: int, *, cap: int | None = None, provider_max: int | None = None
) -> int | None:
    """The tokens to ask of a server whose count of the prompt may differ from yours. None if nothing bounds them.

    Zero is unset. The provider's maximum bounds a result, and makes none by itself.
    """
    check_counts(context=context, prompt_tokens=prompt_tokens, cap=cap, provider_max=provider_max)
    room = max(context - prompt_tokens - limits.OUTPUT_MARGIN, limits.OUTPUT_FLOOR) if context else None
    return min(bound for bound in (room, cap, provider_max) if bound) if room or cap else None


def answer_room(context: int, prompt_tokens: int, max_tokens: int | None) -> int:
    """As `output_budget` for our own runtime, which counts exactly. Raises `ContextError` if there is no room."""
    room = context - prompt_tokens
    if room < 1:
        raise ContextError(
            f"the prompt has {prompt_tokens:,} tokens, which leaves no room for an answer in the context of "
            f"{context:,}; shorten the prompt"
        )
    return room if max_tokens is None else min(max_tokens, room)


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or isinstance(count, bool) or not 0 <= count < 2**64):
            raise ArgumentError(f"{name} must be a whole number from 0 to 2^64, not {count!r:.40}")


def _bounded(source: Source, window: int | None, cap: int | None, most: float, label: str, why: str = "") -> Context:
    bounds = [(window or math.inf, "it is the model's whole window"), (cap or math.inf, "it is the cap"), (most, label)]
    tokens, label = min(bounds, key=lambda bound: bound[0])
    if tokens < _floor(window):
        passed = "the cap" if tokens == cap else "what fits"
        tokens, label = _floor(window), f"it is the least that is ever chosen, though it passes {passed}"
    return Context(int(tokens), source, label + why)


def _floor(window: int | None) -> int:
    return min(window or limits.CONTEXT_FLOOR, limits.CONTEXT_FLOOR)


def _round_down(tokens: float) -> int:
    return int(tokens // limits.CONTEXT_STEP) * limits.CONTEXT_STEP
