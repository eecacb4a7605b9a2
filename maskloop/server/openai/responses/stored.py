"""What a caller may ask of the store. An id that is another caller's is as unknown as any other."""

from starlette.responses import Response

from maskloop.server.bodies import Json
from maskloop.server.faults import HttpError
from maskloop.server.service import Service


def get_response(service: Service, response_id: str) -> Response:
    """A stored response."""
    if service.caller and (found := service.responses.get(service.caller, response_id)):
        return Response(found.body, media_type="application/json")
    raise _not_found(service, "response", response_id)


def delete_response(service: Service, response_id: str) -> Json:
    """Forgets a stored response."""
    if service.caller and service.responses.delete(service.caller, response_id):
        return {"id": response_id, "object": "response.deleted", "deleted": True}
    raise _not_found(service, "response", response_id)


def previous(service: Service, response_id: str) -> list[bytes]:
    """The conversation up to the end of a response."""
    if service.caller and (found := service.responses.get(service.caller, response_id)):
        return found.conversation()
    raise _not_found(service, "response", response_id, "previous_response_id", "previous_response_not_found")


def item(service: Service, item_id: str, param: str) -> bytes:
    if service.caller and (found := service.responses.item(service.caller, item_id)):
        return found
    raise _not_found(service, "item", item_id, param)


def _not_found(service: Service, what: str, id_: str, param: str | None = None, code: str = "not_found") -> HttpError:
    why = "it has expired, or this server never stored it for this caller" if service.caller else "a batch stores none"
    way_out = "; send the whole conversation instead" if param else ""
    return HttpError(404, code, f"{what} {id_!r:.80} not found: {why}{way_out}", param)
