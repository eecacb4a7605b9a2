"""A small application, and its tests with `maskloop.testing`. Run them with `pytest examples/test_triage.py`."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

import maskloop
from maskloop import testing


class Ticket(BaseModel):
    urgency: Literal["low", "high"]


async def triage(runtime: maskloop.Runtime, text: str) -> tuple[str, str]:
    """A ticket's urgency and summary, made side by side. If the model is in trouble, a person should look."""
    try:
        async with asyncio.TaskGroup() as tasks:
            ticket = tasks.create_task(runtime.generate(f"Classify: {text}", output=Ticket))
            summary = tasks.create_task(runtime.generate(f"Summarise: {text}", max_tokens=40))
    except ExceptionGroup as errors:
        if errors.split(maskloop.MaskloopError)[1]:
            raise
        return "high", text
    return ticket.result().value.urgency, summary.result().text


ANSWERS = {"Classify": Ticket(urgency="low"), "Summarise": "A typo."}


def test_a_ticket_is_classified_and_summarised():
    runtime = testing.scripted(ANSWERS)
    assert asyncio.run(triage(runtime, "There's a typo on the front page.")) == ("low", "A typo.")
    assert [call.output for call in runtime.calls] == [Ticket, None]


def test_overload_sends_the_ticket_to_a_person():
    runtime = testing.scripted([maskloop.OverloadedError, "A typo."])
    assert asyncio.run(triage(runtime, "Help!")) == ("high", "Help!")


async def test_a_client_that_leaves_during_the_compile_costs_nothing(maskloop_sim):
    maskloop_sim.script(ANSWERS)
    maskloop_sim.hold("compile")
    await maskloop_sim.cancel_in("compile", triage(maskloop_sim.runtime, "Help!"))
    await maskloop_sim.assert_clean()
    assert maskloop_sim.events(1)[-1] == "cancelled"


@pytest.mark.maskloop_explore(schedules=100)
async def test_no_cancellation_or_fault_leaves_a_request_running(maskloop_sim):
    maskloop_sim.script(ANSWERS)
    outcome = await triage(maskloop_sim.runtime, "Help!")
    assert outcome == ("low", "A typo.") or maskloop_sim.disturbed
