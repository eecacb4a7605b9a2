"""/v1/models. It loads nothing."""

from maskloop.server.bodies import Json
from maskloop.server.state import ServerState


def list_models(state: ServerState) -> Json:
    """Every model, loaded or not, once for each of its names."""
    return {"object": "list", "data": [get_model(state, name) for name, _ in state.by_name()]}


def get_model(state: ServerState, name: str) -> Json:
    """One model, under one of its names."""
    service = state.service(name)
    return {
        "id": service.name(name),
        "object": "model",
        "created": state.started,
        "owned_by": "maskloop",
        "max_model_len": service.runtime.stats().context,
        "loaded": service.runtime._host.is_loaded,
    }
