"""What a caller gets back is plain data: it converts, copies and pickles."""

import copy
import dataclasses
import json
import math
import pickle

import msgspec
import pydantic
import pydantic_core
import pytest

import maskloop
from maskloop import IncompleteError, Result, ToolCall, testing
from maskloop.types import Chunk, Logprob


class Order(pydantic.BaseModel):
    quantity: int


class Log(pydantic.BaseModel):
    result: Result[Order]


ANSWERS = {
    "stop": Order(quantity=3),
    "length": testing.CutOff('{"qu'),
    "tool_calls": ToolCall("Order", {"quantity": 1}),
}


@pytest.fixture(params=ANSWERS)
async def result(request):
    runtime = testing.scripted([ANSWERS[request.param]])
    return await runtime.generate("?", output=Order, tools=[Order], confidence=True)


def test_a_result_converts_with_its_value_if_it_has_one_and_nothing_private(result):
    whole = result.finish_reason == "stop"
    for members in (
        dataclasses.asdict(result),
        pydantic.TypeAdapter(Result).dump_python(result),
        json.loads(Log(result=result).model_dump_json())["result"],
        pydantic_core.to_jsonable_python(result),
        json.loads(msgspec.json.encode(result, enc_hook=dict)),
    ):
        assert not [name for name in members if name.startswith("_")]
        assert ("value" in members, members["text"]) == (whole, result.text)
        assert not whole or dict(members["value"]) == {"quantity": 3}
    assert ("value=Order(quantity=3)" in repr(result)) == whole
    assert Log(result=result).model_dump(include={"result": {"text"}}) == {"result": {"text": result.text}}


def test_a_result_comes_back_equal_and_still_refuses_a_value_that_it_lacks(result):
    for back in (
        copy.copy(result),
        copy.deepcopy(result),
        dataclasses.replace(result),
        pickle.loads(pickle.dumps(result)),
        Log.model_validate_json(Log(result=result).model_dump_json()).result,
    ):
        assert (back, hash(back)) == (result, hash(result))
        if result.finish_reason == "stop":
            assert back.value == Order(quantity=3) != dataclasses.replace(back, value=None).value
        else:
            with pytest.raises(IncompleteError):
                _ = back.value
    assert result != dataclasses.replace(result, text="other")


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_a_results_schema_has_its_value(mode):
    assert Log.model_json_schema(mode=mode)["properties"]["result"]["properties"]["value"] == {"$ref": "#/$defs/Order"}


def test_a_result_that_an_earlier_version_pickled_keeps_its_value(result):
    state = {"_value": ANSWERS["stop"]} | {
        key: each for key, each in vars(result).items() if key not in ("value", "overruled")
    }
    (old := Result.__new__(Result)).__setstate__(state)
    assert vars(old) == vars(result)


async def test_a_chunk_converts_and_its_copies_keep_the_partial_value():
    async with testing.scripted([Order(quantity=3)]).stream("?", output=Order) as stream:
        *_, chunk = [chunk async for chunk in stream]
    assert pickle.loads(pickle.dumps(chunk)).partial == copy.deepcopy(chunk).partial == {"quantity": 3}
    assert pydantic.TypeAdapter(Chunk).dump_python(chunk) == dataclasses.asdict(chunk)


def test_a_logprob_for_part_of_a_character_survives_json():
    never = Logprob(token=2, bytes=b"a", logprob=-math.inf)
    chunk = Chunk(text="", logprobs=(Logprob(token=1, bytes=b"\xc3", logprob=-0.5, top=(never,)),))
    adapter = pydantic.TypeAdapter(Chunk)
    assert adapter.validate_json(adapter.dump_json(chunk)) == chunk


def test_a_report_converts_to_its_findings():
    report = maskloop.check(Order)
    members = dataclasses.asdict(report)
    assert [*members] == ["enforced", "checked_after", "warnings", "compile_seconds"]
    assert pydantic.TypeAdapter(type(report)).dump_python(report) == members
    assert copy.deepcopy(report).accepts('{"quantity": 1}')
