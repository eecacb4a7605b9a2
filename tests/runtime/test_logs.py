import logging

import pytest
import structlog

from maskloop import AnswerError, Regex


@pytest.fixture
def events():
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


async def test_a_request_logs_its_id_its_callers_context_and_the_time_in_each_phase(maskloop_sim, events):
    maskloop_sim.script(["123456789"])
    with structlog.contextvars.bound_contextvars(customer="c7"):
        await maskloop_sim.runtime.generate("12", output=Regex(r"\d+"))
    assert [event for event in events if event["log_level"] != "debug"] == [
        {
            "event": "request ended",
            "log_level": "info",
            "request": 1,
            "customer": "c7",
            "outcome": "stop",
            "prompt_tokens": 3,
            "completion_tokens": 3,
            "admission_ms": 1,
            "queue_ms": 0,
            "compile_ms": 50,
            "prefill_ms": 10,
            "decode_ms": 30,
            "delivery_ms": 1,
            "total_ms": 82,
        }
    ]


async def test_no_event_holds_a_prompt_a_constraint_or_an_answer(maskloop_sim, events):
    sim = maskloop_sim
    sim.script(lambda call: '"secret"')
    with pytest.raises(AnswerError, match="secret"):
        await sim.runtime.generate("secret", output={"title": "secret", "type": "null"})
    with pytest.raises(ValueError, match="secret"):
        await sim.runtime.generate({"secret": 1})
    await sim.cancel_in("decode", sim.runtime.generate("secret", system="secret"))
    endings = [(e["outcome"], e["phase"], e.get("error")) for e in events if e["event"] == "request ended"]
    assert endings == [
        ("error", "delivery", "AnswerError"),
        ("error", "admission", "ArgumentError"),
        ("cancelled", "decode", None),
    ]
    assert "secret" not in repr(events)


async def test_with_no_structlog_setup_it_uses_the_standard_logger_and_configures_nothing(maskloop_sim, caplog, capsys):
    await maskloop_sim.runtime.generate("hello")
    assert not caplog.records
    with caplog.at_level(logging.INFO, "maskloop"):
        await maskloop_sim.runtime.generate("hello")
    assert caplog.messages[0].startswith('event="request ended" request=2 outcome=stop')
    assert (structlog.is_configured(), logging.getLogger("maskloop").handlers) == (False, [])
    assert capsys.readouterr() == ("", "")
