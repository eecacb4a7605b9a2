"""The kit as users meet it: the scripted runtime, the simulation's controls, and the pytest plugin."""

import asyncio
import decimal
import enum
from pathlib import Path

import pydantic
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import maskloop
from maskloop import AnswerError, Choice, ConstraintError, Gbnf, Lark, ModelError, OverloadedError, Regex, testing
from tests.support.processes import run_pytest


class Invoice(pydantic.BaseModel):
    total: decimal.Decimal
    paid_in_full: bool = pydantic.Field(alias="paid")


INVOICE = Invoice(total=decimal.Decimal("1.10"), paid=True)


async def test_scripted_answers_come_in_order_in_the_type_asked_for_and_calls_are_recorded():
    runtime = testing.scripted([INVOICE, {"total": 2, "paid": False}, '{"total": 3, "paid": true}', [1], "hi", "spare"])
    assert isinstance(runtime, maskloop.Runtime)
    values = [(await runtime.generate("p", output=output)).value for output in [Invoice] * 3 + [{"type": "array"}]]
    assert values == [INVOICE, Invoice(total=2, paid=False), Invoice(total=3, paid=True), [1]]
    messages = [{"role": "user", "content": "hello"}]
    assert (await runtime.generate(messages, temperature=0.5)).value == "hi"
    messages.clear()
    assert runtime.calls[-1] == testing.Call([{"role": "user", "content": "hello"}], None, {"temperature": 0.5})
    assert (len(runtime.calls), runtime.unused, runtime.stats().requests) == (5, ["spare"], 0)


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (Invoice, INVOICE, {"total": 1}),
        (Invoice, INVOICE, "not JSON"),
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        (Regex(r"\d+"), "12", "12a"),
        (Choice(["yes", "no"]), "no", "n"),
        (Gbnf('root ::= "é"+ "!"'), "éé!", "éé"),
        (Lark('start: "a" | "b"'), "b", "c"),
    ],
)
async def test_a_scripted_answer_is_checked_against_the_output(output, good, bad):
    runtime = testing.scripted([good, bad])
    assert (await runtime.generate("p", output=output)).finish_reason == "stop"
    with pytest.raises(AnswerError):
        await runtime.generate("p", output=output)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"output": {"type": "text"}}, ConstraintError),
        ({"output": Gbnf("root ::= missing")}, ConstraintError),
        ({"temprature": 1}, TypeError),
        ({"max_tokens": 0}, ValueError),
        ({"system": "x" * 200_000}, maskloop.ContextError),
    ],
)
async def test_a_call_that_the_real_runtime_refuses_is_refused(options, error):
    with pytest.raises(error):
        await testing.scripted(["1"]).generate("p", **options)


async def test_scripted_errors_come_when_real_ones_would():
    midway = testing.CutOff("half of it", ModelError("lost"))
    runtime = testing.scripted([OverloadedError, TimeoutError("late"), KeyError("odd"), midway, testing.CutOff("[1")])
    for error in (OverloadedError, TimeoutError, KeyError):
        with pytest.raises(error):
            async with runtime.stream("p"):
                pytest.fail("it must be raised on entry")
    async with runtime.stream("p") as stream:
        assert [(await anext(stream)).text for _ in range(3)] == ["half", " of ", "it"]
        with pytest.raises(ModelError, match="lost"):
            await anext(stream)
    cut = await runtime.generate("p", output=list[int])
    assert (cut.text, cut.finish_reason) == ("[1", "length")
    with pytest.raises(AssertionError, match="no answer left for the prompt 'one too many'"):
        await runtime.generate("one too many")


async def test_max_tokens_and_stop_strings_cut_a_scripted_answer():
    runtime = testing.scripted(lambda call: "one two three")
    results = [await runtime.generate("p", **options) for options in ({"max_tokens": 2}, {"stop": " t"})]
    assert [(result.text, result.finish_reason) for result in results] == [("one two ", "length"), ("one", "stop")]


async def test_a_mapping_answers_by_the_longest_key_in_the_prompt():
    async with testing.scripted({"cat": "1", "catfish": "2", "dog": ModelError}) as runtime:
        many = runtime.generate_many({n: f"a {n}" for n in ("cat", "catfish", "dog")}, output=Regex(r"\d"))
        outcomes = {key: getattr(outcome, "value", type(outcome)) async for key, outcome in many}
        assert outcomes == {"cat": "1", "catfish": "2", "dog": ModelError}
        with pytest.raises(AssertionError, match="no key of the script"):
            await runtime.generate("a bird")


def test_one_scripted_runtime_serves_fastapis_test_client_other_loops_and_blocking_code():
    runtime, app = testing.scripted([INVOICE, "streamed " * 50, "third", "fourth"]), FastAPI()

    @app.get("/invoice")
    async def invoice():
        return (await runtime.generate("p", output=Invoice)).value

    @app.get("/text")
    async def text():
        async def chunks():
            async with runtime.stream("p") as stream:
                async for chunk in stream:
                    yield chunk.text

        return StreamingResponse(chunks())

    client = TestClient(app)  # A new loop for each request.
    assert client.get("/invoice").json() == {"total": "1.10", "paid": True}
    assert client.get("/text").text == "streamed " * 50
    assert asyncio.run(runtime.generate("p")).text == "third"
    with runtime.blocking() as llm:
        assert llm.generate("p").text == "fourth"


@pytest.mark.parametrize("phase", ["admission", "queue", "compile", "prefill", "decode", "delivery"])
async def test_cancel_in_cancels_in_the_phase_that_it_names(maskloop_sim, phase):
    maskloop_sim.script([INVOICE])
    await maskloop_sim.cancel_in(phase, maskloop_sim.runtime.generate("p", output=Invoice))
    *phases, ending = maskloop_sim.events(1)
    assert ending == "cancelled"
    assert phase == phases[-1] or (phase in ("queue", "compile") and phases[-2:] == [phase, "prefill"])


async def test_cancel_in_fails_if_the_phase_never_came_or_the_cancel_was_swallowed(maskloop_sim):
    async def stubborn():
        await asyncio.gather(maskloop_sim.runtime.generate("p"), return_exceptions=True)

    async def swallows():
        try:
            await stubborn()
        except asyncio.CancelledError:
            return

    with pytest.raises(AssertionError, match="ended without entering compile"):
        await maskloop_sim.cancel_in("compile", stubborn())
    with pytest.raises(AssertionError, match="went on after it was cancelled in decode"):
        await maskloop_sim.cancel_in("decode", swallows())
    with pytest.raises(ValueError, match="'decoding' is not one of"):
        await maskloop_sim.cancel_in("decoding", stubborn())


async def test_assert_clean_names_what_is_left(maskloop_sim):
    maskloop_sim.start(maskloop_sim.runtime.generate("p"))
    await maskloop_sim.reached("decode")
    with pytest.raises(AssertionError, match=r"1 request\(s\), 1 row"):
        await maskloop_sim.assert_clean()


@pytest.mark.parametrize("output", [Invoice, list[int], Regex(r"\w+@\w+\.com"), Gbnf('root ::= "(" root ")" | "x"')])
async def test_with_no_script_the_model_makes_up_an_answer_that_fits(maskloop_sim, output):
    assert (await maskloop_sim.runtime.generate("p", output=output)).finish_reason == "stop"


async def test_an_hour_passes_at_once_and_a_thread_is_waited_for(maskloop_sim):
    await asyncio.sleep(3600)
    assert await asyncio.to_thread(sum, range(10**6)) == 499_999_500_000
    assert asyncio.get_running_loop().time() == pytest.approx(3600)


async def test_a_simulation_inside_a_running_loop_is_refused():
    with pytest.raises(TypeError, match="loop of its own"):
        testing.run(asyncio.sleep)


def test_the_example_passes_without_mlx_or_xgrammar_and_a_failure_says_how_to_replay(tmp_path):
    example = (Path(__file__).parents[2] / "examples" / "test_triage.py").read_text()
    (tmp_path / "conftest.py").write_text("import sys\nsys.modules.update(mlx=None, mlx_lm=None, xgrammar=None)")
    (tmp_path / "test_app.py").write_text(
        example
        + """
class TestLeak:
    @pytest.mark.maskloop_explore
    async def test_leak(self, maskloop_sim):
        await asyncio.shield(maskloop_sim.runtime.generate("p"))
"""
    )
    report = run_pytest(tmp_path)
    assert "1 failed, 4 passed" in report
    seed = report.split("--maskloop-seed ")[1].split()[0]
    replay = run_pytest(tmp_path, "-p", "no:asyncio", "-k", "leak", "--maskloop-seed", seed)
    assert "runs on after its caller was cancelled" in replay
    assert f"under seed {seed}." in replay


async def test_a_scripted_instance_comes_back_the_same_or_is_the_scripts_fault():
    class Renamed(pydantic.BaseModel, extra="forbid"):
        size: int = pydantic.Field(serialization_alias="Size")

        @pydantic.computed_field
        def double(self) -> int:
            return 2 * self.size

    class Secret(pydantic.BaseModel):
        word: pydantic.SecretStr

    for answer in (Renamed(size=2), enum.StrEnum("Colour", "RED").RED):
        assert (await testing.scripted([answer]).generate("p", output=type(answer))).value == answer
    with pytest.raises(AssertionError, match="give the dict"):
        await testing.scripted([Secret(word="open")]).generate("p", output=Secret)


@pytest.mark.parametrize(
    ("error", "raised"), [(ModelError, ModelError), (TimeoutError(), TimeoutError), (KeyError, AssertionError)]
)
async def test_a_cut_off_takes_errors_as_a_script_does(error, raised):
    with pytest.raises(raised):
        await testing.scripted([testing.CutOff("abc", error)]).generate("p")
