"""Failures that a real model can't be made to have at will, in the shapes of Anthropic's API."""

import json

import pytest

from maskloop import BudgetError, ContextError, ModelError, OverloadedError, UnavailableError
from maskloop.testing import CutOff
from tests.server.test_http_faults import client_of
from tests.server.test_openai_api import user


async def test_a_step_that_fails_ends_a_stream_with_an_error_event():
    async with client_of(CutOff("Hello", ModelError("the step failed"))) as client:
        reply = await client.post("/v1/messages", json={"messages": user("Hi"), "stream": True})
    *_, name, data = reply.text.strip().splitlines()
    event = json.loads(data.removeprefix("data: "))
    assert ("Hell" in reply.text, "message_stop" in reply.text) == (True, False)
    assert (name, event["type"]) == ("event: error", "error")
    assert (event["error"]["type"], event["error"]["message"]) == ("api_error", "the step failed")


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (BudgetError, 400, "invalid_request_error"),
        (ContextError, 400, "invalid_request_error"),
        (OverloadedError, 429, "rate_limit_error"),
        (UnavailableError, 503, "overloaded_error"),
        (TimeoutError, 504, "timeout_error"),
    ],
)
async def test_a_refusal_is_a_status_even_for_a_stream(error, status, kind):
    async with client_of(error("because")) as client:
        refusal = await client.post("/v1/messages", json={"messages": user("Hi"), "stream": True})
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (status, kind)
    assert ("retry-after" in refusal.headers) == (status in (429, 503))
