"""/v1/models. It loads nothing. Anthropic has the same route, so each entry has its fields after OpenAI's."""

from datetime import UTC, datetime

from maskloop.server.bodies import Json
from maskloop.server.state import ServerState


def list_models(state: ServerState) -> Json:
    """Every model, loaded or not, once for each of its names."""
    models = [get_model(state, name) for name, _ in state.by_name()]
    return {
        "object": "list",
        "data": models,
        "has_more": False,
        "first_id": models[0]["id"],
        "last_id": models[-1]["id"],
    }


def get_model(state: ServerState, name: str) -> Json:
    """One model, under one of its names."""
    service = state.service(name)
    context = service.runtime.stats().context
    return {
        "id": service.name(name),
        "object": "model",
        "created": state.started,
        "owned_by": "maskloop",
        "max_model_len": context,
        "loaded": service.runtime._host.is_loaded,
        "type": "model",
        "display_name": service.name(name),
        "created_at": datetime.fromtimestamp(state.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }
