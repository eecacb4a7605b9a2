"""/v1/models."""

from maskloop.server.bodies import Json
from maskloop.server.service import Service


def list_models(service: Service) -> Json:
    """The model, once for each of its names."""
    return {"object": "list", "data": [get_model(service, name) for name in service.names]}


def get_model(service: Service, name: str) -> Json:
    """The model, under one of its names."""
    return {
        "id": service.name(name),
        "object": "model",
        "created": service.started,
        "owned_by": "maskloop",
        "max_model_len": service.runtime.stats().context,
    }
