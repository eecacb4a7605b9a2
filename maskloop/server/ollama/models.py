"""The routes of Ollama's API that describe the models. None of them loads one."""

from datetime import UTC, datetime, timedelta
from typing import Self

import anyio
from pydantic import model_validator

from maskloop.server import bodies
from maskloop.server.bodies import Json
from maskloop.server.service import Service
from maskloop.server.state import ServerState

_API_VERSION = "0.24.0"
"""Clients choose features by the version, so this is that of the Ollama whose API we follow."""
_FOR_EVER = timedelta(days=100 * 365)
"""Ollama's command shows a time this far off as "Forever"."""
_PRECISIONS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_DIMENSIONS = {
    "layers": "block_count",
    "width": "embedding_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
}


class OllamaModelRequest(bodies.Body):
    name: str | None = None
    """This is what older clients call `model`."""

    @model_validator(mode="after")
    def _named(self) -> Self:
        self.model = self.model or self.name
        return self


def version(state: ServerState) -> Json:
    """The version of Ollama's API."""
    return {"version": _API_VERSION}


def tags(state: ServerState) -> Json:
    """Every model, once for each of its names."""
    return {"models": [_entry(service, name) for name, service in state.by_name()]}


def running(state: ServerState) -> Json:
    """The models that are loaded, once for each of their names."""
    loaded = [(name, service) for name, service in state.by_name() if service.runtime._host.is_loaded]
    return {"models": [_entry(service, name) | _in_memory(service) for name, service in loaded]}


def show(request: OllamaModelRequest, service: Service) -> Json:
    """The model's dimensions and capabilities."""
    model, entry = service.model, _entry(service, service.name(request.model))
    # Clients size their prompts by the context's length, so it is the one that is served, not the model's window.
    numbers = {"context_length": service.runtime.stats().context}
    numbers |= {name: number for key, name in _DIMENSIONS.items() if (number := model.dimensions[key])}
    info: Json = {"general.architecture": model.architecture, "general.parameter_count": model.parameters}
    info |= {f"{model.architecture}.{name}": number for name, number in numbers.items()}
    texts = {"modelfile": "", "parameters": "", "template": "{{ .Prompt }}"}
    return {key: entry[key] for key in ("details", "capabilities", "modified_at")} | texts | {"model_info": info}


def pull(request: OllamaModelRequest, service: Service) -> Json:
    """Succeeds for a model that is served, since programs often pull it first. It downloads nothing."""
    return {"status": "success"}


def _in_memory(service: Service) -> Json:
    """As in Ollama, the size counts caches as well as weights."""
    model, stats = service.runtime._host.state, service.runtime.stats()
    size = model.weights + stats.cache_bytes + stats.prefix_cache_bytes
    left = min(model.expires_at - anyio.current_time(), _FOR_EVER.total_seconds())
    return {
        "size": size,
        "size_vram": size * service.model.on_gpu,
        "expires_at": (datetime.now(UTC) + timedelta(seconds=left)).isoformat(),
        "context_length": stats.context,
    }


def _entry(service: Service, name: str) -> Json:
    model, tagged = service.model, name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    count = model.parameters
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": datetime.fromtimestamp(model.modified, UTC).isoformat(),
        "size": model.weight_bytes,
        "digest": model.digest,
        "details": {
            "parent_model": "",
            "format": "safetensors",
            "family": model.architecture,
            "families": [model.architecture],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": _PRECISIONS.get(model.precision, model.precision),
        },
        "capabilities": ["completion", "tools", *["thinking"] * model.thinks, *["vision"] * model.sees_images],
    }
