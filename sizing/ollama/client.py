"""Sizes a model that Ollama serves, from what Ollama says of it. It loads nothing and changes nothing there."""

import ipaddress
import json
import ssl
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from maskloop import limits
from maskloop.errors import ArgumentError, ModelError, UnavailableError
from maskloop.sizing import device
from maskloop.sizing.context import Context, converge
from maskloop.sizing.device import Memory
from maskloop.sizing.model.cache import Dtype
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.weights import Weights
from maskloop.sizing.ollama import gguf
from maskloop.sizing.plan import Plan
from maskloop.sizing.units import show_bytes

_PORT = 11434


@dataclass(frozen=True)
class RunningModel:
    """A model that Ollama has loaded. An old Ollama gives no context."""

    bytes: int
    gpu_bytes: int
    context: int


@dataclass(frozen=True, kw_only=True)
class OllamaPlan(Plan):
    running: RunningModel | None
    offload: bool

    @property
    def spill(self) -> int:
        """The bytes that did not fit on the GPU. A model with nothing there has none: no context would change that."""
        return max(self.running.bytes - self.running.gpu_bytes, 0) if self.running and self.running.gpu_bytes else 0

    def spills_at(self, tokens: int) -> bool:
        if self.running is None or not self.running.context or self.offload or not self.spill:
            return False
        return (self.cache.bytes(self.running.context) - self.cache.bytes(tokens) if self.cache else 0) < self.spill

    def context(self, override: int | None = None, cap: int | None = None) -> Context | None:
        """An automatic context is cut until a spill that Ollama reports would fit."""
        chosen = super().context(override, cap)
        if chosen is None or self.running is None or self.offload or not self.spill:
            return chosen
        loaded = self.running.context or chosen.tokens
        seen = f"{show_bytes(self.spill)} spilt out of the GPU at {loaded:,} tokens"
        cost = self.cache.growth(loaded - 1) if self.cache else None
        smaller = converge(loaded, self.spill, cost, window=self.window)
        is_automatic = chosen.source in ("auto", "auto-fallback")
        if smaller is None:
            cause = "the weights are the cause" if self.cache else "a token's cost is unknown"
            self.warnings.append(f"{seen}, and {cause}; use a smaller model, or accept the spill with --offload")
            if is_automatic and loaded < chosen.tokens:
                return Context(loaded, chosen.source, f"it is what is loaded now, and {seen}")
        elif smaller < chosen.tokens and is_automatic:
            return Context(smaller, "auto", f"{seen}, and this much would fit; keep it, with --context")
        elif smaller < chosen.tokens:
            self.warnings.append(f"{seen}; {smaller:,} would fit")
        return chosen


def plan_ollama(url: str, name: str, memory: Memory | None, dtype: str | None, *, offload: bool) -> OllamaPlan:
    """Ollama reports neither its memory nor its cache's type, so the cache is taken to be float16, for one request.
    Raises `ArgumentError`, `ModelError` or `UnavailableError`."""
    server, element = _OllamaClient(url), Dtype.named(dtype or "float16")
    try:
        shown = server.show(name)
        info, details = shown.get("model_info") or {}, shown.get("details") or {}
        model = gguf.settings(info, shown.get("tensors") or ())
        cloud = bool(shown.get("remote_host")) or _is_cloud_name(name)
        cache, weights, running = None, None, None
        if not cloud:
            cache, weights = gguf.cache(model, element), gguf.weights(shown, info, details)
            running = server.running(name)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise UnavailableError(f"{server.url} does not answer as Ollama does; is that its address?") from error
    plan = OllamaPlan(
        memory=None if cloud else memory,
        weights=weights,
        cache=cache,
        dtype=element.name,
        window=model.number("context_length") or Config(details).number("context_length") or None,
        cloud=cloud,
        running=running,
        offload=offload,
    )
    if cache and running and running.context:
        # All that is not cache counts as weights, so they include Ollama's own buffers and any vision model.
        measured = running.bytes - cache.bytes(running.context)
        if measured > (weights.bytes if weights else 0):
            plan = replace(plan, weights=Weights(measured, estimated=False))
    if memory is None and not cloud:
        if server.is_here:
            in_ram = offload or (running is not None and not running.gpu_bytes)
            plan = replace(plan, memory=device.system_memory() if in_ram else device.other_programs_memory())
        if plan.memory is None:
            plan.warnings.append("Ollama's memory can't be read from here; give it with --memory")
    return plan


class _OllamaClient:
    def __init__(self, url: str) -> None:
        """Takes an address as OLLAMA_HOST does, or a client's base URL."""
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = "" if parts.port or "://" in url else f":{_PORT}"
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError
        except ValueError:
            raise ArgumentError(f"Ollama's address must be like http://localhost:{_PORT}, not {url!r:.80}") from None
        path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/api")
        self.url = f"{parts.scheme}://{parts.netloc}{port}{path}"
        self.is_here = _is_this_machine(parts.hostname)
        # httpx's own reading of the environment would send loopback to a proxy, and fail on a SOCKS one in ALL_PROXY.
        proxy = None if self.is_here or proxy_bypass(parts.netloc + port) else getproxies().get(parts.scheme)
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy

    def show(self, name: str) -> Any:
        shown = self._ask("/api/show", {"model": name})
        if not shown.keys() & {"model_info", "details", "remote_host"}:
            raise LookupError
        info = shown.get("model_info") or {}
        is_abridged = any(key.endswith(gguf.PER_LAYER) and value in (None, []) for key, value in info.items())
        if is_abridged or (shown.get("details") or {}).get("format") == "safetensors":
            return self._ask("/api/show", {"model": name, "verbose": True})
        return shown

    def running(self, name: str) -> RunningModel | None:
        for entry in self._ask("/api/ps").get("models") or ():
            if _canonical(name) in (_canonical(entry.get(key) or "") for key in ("name", "model")):
                return RunningModel(*map(Config(entry).number, ("size", "size_vram", "context_length")))
        return None

    def _ask(self, path: str, body: object = None) -> Any:
        try:
            client = httpx.Client(
                proxy=self._proxy,
                trust_env=False,
                verify=ssl.create_default_context(),  # This trusts the system's certificates.
                headers={"Accept-Encoding": "identity"},  # Compression would get round the limit on size.
                follow_redirects=True,
                timeout=limits.PROBE_SECONDS,
            )
            with client, client.stream("POST" if body else "GET", self.url + path, json=body) as reply:
                if not reply.is_success:
                    reason = reply.reason_phrase
                    with suppress(httpx.HTTPError):
                        reason = " ".join(_start_of(reply, 200).decode(errors="replace").split()) or reason
                    kind = ModelError if body and reply.is_client_error else UnavailableError
                    raise kind(f"{self.url}{path} answered {reply.status_code}: {reason}")
                text = _start_of(reply, limits.CONFIG_BYTES + 1)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"Ollama can't be reached at {self.url}: {error}") from None
        if len(text) > limits.CONFIG_BYTES:
            raise UnavailableError(f"{self.url}{path} answered with over {limits.CONFIG_BYTES:,} bytes")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise UnavailableError(f"{self.url}{path} did not answer in JSON; is that Ollama's address?") from None


def _start_of(reply: httpx.Response, size: int) -> bytes:
    """The first `size` bytes of the body. The rest is never read."""
    return next(reply.iter_raw(size), b"")


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _is_cloud_name(name: str) -> bool:
    """Ollama forwards /api/show for a cloud model's name, and the reply then names no remote host."""
    _, colon, tag = name.strip().lower().rpartition(":")
    return bool(colon) and "/" not in tag and (tag == "cloud" or tag.endswith("-cloud"))


def _canonical(name: str) -> str:
    name = name.strip().lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name.removesuffix(":local").removesuffix(":latest")
