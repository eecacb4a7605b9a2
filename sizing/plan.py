"""Memory, weights and cache, put together to choose one model's context."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from maskloop import limits
from maskloop.errors import ArgumentError, ModelTooLargeError
from maskloop.sizing import device
from maskloop.sizing.context import Context, choose_context
from maskloop.sizing.cost import Budget
from maskloop.sizing.device import Memory
from maskloop.sizing.model.cache import Cache, Dtype, cache_for, decoder_cache
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.weights import Form, Weights, leaves_experts_to_mlx, weigh
from maskloop.sizing.units import show_bytes, spell_bytes
from maskloop.types import BackendName

SETTING = "MASKLOOP_CONTEXT"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Any part may be unknown."""

    memory: Memory | None
    weights: Weights | None
    cache: Cache | None
    dtype: str
    window: int | None
    cloud: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def budget(self) -> int | None:
        return max(self.memory.usable - self.weights.bytes, 0) if self.memory and self.weights else None

    def context(self, override: int | None = None, cap: int | None = None) -> Context | None:
        """Raises `ContextError` if `override` passes the window."""
        fit = self.cache.fit(self.budget) if self.cache and self.budget is not None else None
        return choose_context(
            window=self.window, fit=fit, override=override, setting=setting(), cloud=self.cloud, cap=cap
        )

    def spills_at(self, tokens: int) -> bool:
        """Whether what was seen of the running model shows that this context won't fit."""
        return False

    def check_fit(self, name: str, least: int | None = None) -> None:
        """Raises `ModelTooLargeError` unless `least` bytes, or else the smallest cache, fit beside the weights."""
        if self.memory is None or self.weights is None:
            return
        least = least or (self.cache.bytes(1) if self.cache else 0)
        if (needed := self.weights.bytes + least) > self.memory.usable:
            raise ModelTooLargeError(
                f"model {name!r} needs {'about ' * self.weights.estimated}{spell_bytes(needed)}, for "
                f"{show_bytes(self.weights.bytes)} of weights and its shortest request, but "
                f"{spell_bytes(self.memory.usable)} are free for it, of {show_bytes(self.memory.total)} of "
                f"{self.memory.kind} memory; use a smaller model, or more memory"
            )


def seats(budget: Budget, *, on_gpu: bool, batches: bool, cores: int) -> int:
    """The most requests in a batch. `batches` says whether the model's rows share an attention call."""
    if not on_gpu:
        return min(max(2 * cores, limits.LEAST_SEATS), limits.CPU_SEATS)
    fit = budget.whole // max(budget.cost.peak(limits.SEAT_TOKENS), 1) if batches else 0
    return min(max(fit, limits.LEAST_SEATS), limits.GPU_SEATS)


def setting() -> int | None:
    """The context for all models, from the environment."""
    text = os.environ.get(SETTING, "").strip()
    try:
        tokens = int(text or 0)
    except ValueError:
        tokens = -1
    if tokens < 0 or tokens == 1:
        raise ArgumentError(f"{SETTING} must be a number of tokens, 2 or more, or 0 for none, not {text!r:.40}")
    return tokens


def plan_folder(
    folder: Path,
    memory: Memory,
    dtype: str | None = None,
    *,
    strict: bool = False,
    backend: BackendName | None = None,
    quantize: int | None = None,
) -> Plan:
    """The plan for the `backend` on this machine; or, given a `dtype`, for a device that runs the model in that type.
    Reads config.json, and the headers of the weights if they are there. Raises `ModelError`."""
    config = Config.read(folder, strict=strict)
    form: Form
    if dtype is not None:
        dtype = Dtype.named(dtype).name
        form = "float32" if dtype == "float32" else "float16"
    elif device.choose_backend(backend) == "cpu":
        dtype, form = "float32", "packed"
    elif device.on_linux_cpu():
        dtype, form = "float32", "float32"
    else:
        form = "stored"
    weights = weigh(folder, config, form, quantize)
    dtype = dtype or (weights and weights.dtype) or config.dtype
    cache = cache_for(config, dtype)
    if form == "packed" and not leaves_experts_to_mlx(config) and (paged := decoder_cache(config)):
        cache, dtype = paged, "int16"
    return Plan(
        warnings=[] if cache else ["the config doesn't give the model's layers, heads and width, which size its cache"],
        memory=memory,
        weights=weights,
        cache=cache,
        dtype=dtype,
        window=config.window,
    )
