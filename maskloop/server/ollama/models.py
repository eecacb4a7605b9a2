"""The routes of Ollama's API that describe the models."""

from datetime import UTC, datetime, timedelta

from maskloop.server import bodies
from maskloop.server.bodies import Json
from maskloop.server.service import Service

_API_VERSION = "0.24.0"
"""Clients choose features by the version, so this is that of the Ollama whose API we follow."""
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


def version(service: Service) -> Json:
    """The version of Ollama's API."""
    return {"version": _API_VERSION}


def tags(service: Service) -> Json:
    """The model, once for each of its names."""
    return {"models": [_entry(service, name) for name in service.names]}


def running(service: Service) -> Json:
    """The model, which is always loaded."""
    state = {
        "expires_at": (datetime.now(UTC) + timedelta(days=100 * 365)).isoformat(),
        "size_vram": service.model.weight_bytes * service.model.on_gpu,
        "context_length": service.runtime.stats().context,
    }
    return {"models": [_entry(service, name) | state for name in service.names]}


def show(request: OllamaModelRequest, service: Service) -> Json:
    """The model's dimensions and capabilities."""
    model, entry = service.model, _entry(service, service.name(request.model or request.name))
    # Clients size their prompts by the context's length, so it is the one that is served, not the model's window.
    numbers = {"context_length": service.runtime.stats().context}
    numbers |= {name: number for key, name in _DIMENSIONS.items() if (number := model.dimensions[key])}
    info: Json = {"general.architecture": model.architecture, "general.parameter_count": model.parameters}
    info |= {f"{model.architecture}.{name}": number for name, number in numbers.items()}
    texts = {"modelfile": "", "parameters": "", "template": "{{ .Prompt }}"}
    return {key: entry[key] for key in ("details", "capabilities", "modified_at")} | texts | {"model_info": info}


def pull(request: OllamaModelRequest, service: Service) -> Json:
    """Succeeds for the model that is loaded, since programs often pull it first. It downloads nothing."""
    service.name(request.model or request.name)
    return {"status": "success"}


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
        "capabilities": ["completion", "tools", *["thinking"] * model.thinks],
    }
