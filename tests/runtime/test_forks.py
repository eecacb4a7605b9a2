"""A forked child can neither wait on its parent's runtime nor harm it."""

import json
import subprocess
import sys

import pytest

from tests.conftest import needs_kernel
from tests.support.processes import WITHOUT_TORCH

PROGRAM = """
import asyncio, json, multiprocessing, os, signal, sys, maskloop
from contextlib import AsyncExitStack, ExitStack

folder, outcomes = sys.argv[1], {}
ENDLESS, OK = {"output": maskloop.Regex("a{400}")}, {"output": maskloop.Regex("ok")}
MANY = [(key, "go") for key in range(3)]

def outcome(call):
    async def in_a_loop():
        result = call()
        return await result if hasattr(result, "__await__") else result

    try:
        return repr(asyncio.run(in_a_loop()))
    except Exception as error:
        return f"{isinstance(error, maskloop.UnavailableError)}: {error}"

def in_child(**calls):
    def child():
        signal.alarm(60)  # A hang fails the test.
        far.send({name: outcome(call) for name, call in calls.items()})

    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    far.close()
    outcomes.update(near.recv())
    process.join()

def load_and_generate():
    with maskloop.load(folder) as llm:
        return llm.generate("go", **OK).value

report = maskloop.check(OK["output"], folder)
in_child(load_before_any=load_and_generate, report=lambda: report.allows("ok"))
outcomes["parent's report"] = report.allows("ok")

llm, stack = maskloop.load(folder), ExitStack()
stream = stack.enter_context(llm.stream("go", **ENDLESS))
next(many := llm.generate_many(MANY, **OK))
in_child(
    generate=lambda: llm.generate("go"),
    stream=lambda: llm.stream("go").__enter__(),
    many=lambda: next(llm.generate_many(MANY)),
    open_stream=lambda: next(stream),
    open_many=lambda: next(many),
    stats=llm.stats,
    load=load_and_generate,
    leave_stream=lambda: stack.close(),
    close=llm.close,
)
if not (pid := os.fork()):
    signal.alarm(60)
    del llm, stack, stream, many
    sys.exit()
outcomes["exit"] = os.waitpid(pid, 0)[1]
outcomes["parent"] = [len("".join(chunk.text for chunk in stream)), len(list(many)), llm.generate("go", **OK).value]
stack.close()
llm.close()
in_child(load_after_close=load_and_generate)

async def main():
    async with AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(maskloop.Runtime.open(folder))
        stream = await stack.enter_async_context(runtime.stream("go", **ENDLESS))
        await anext(many := runtime.generate_many(MANY, **OK))
        in_child(
            async_generate=lambda: runtime.generate("go"),
            async_stream=lambda: runtime.stream("go").__aenter__(),
            async_many=lambda: anext(runtime.generate_many(MANY)),
            async_open_stream=lambda: anext(stream),
            async_open_many=lambda: anext(many),
            async_stats=runtime.stats,
            async_close=stack.aclose,
        )
        text, rest = "".join([chunk.text async for chunk in stream]), [pair async for pair in many]
        outcomes["async parent"] = [len(text), len(rest), (await runtime.generate("go", **OK)).value]

asyncio.run(main())
print(json.dumps(outcomes))
"""

CALLS = ["generate", "stream", "many", "open_stream", "open_many", "stats"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS's own libraries abort a fork that uses them")


@pytest.fixture(scope="module")
def outcomes(folder):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", WITHOUT_TORCH + PROGRAM, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize("call", [*CALLS, *(f"async_{call}" for call in CALLS), "load", "load_after_close"])
def test_a_call_in_a_forked_child_raises_and_says_what_to_do(outcomes, call):
    assert outcomes[call].startswith("True: ")
    assert 'get_context("spawn")' in outcomes[call]


def test_a_child_closes_and_exits_without_a_fault(outcomes):
    assert [outcomes[name] for name in ("leave_stream", "close", "async_close", "exit")] == ["None"] * 3 + [0]


def test_the_parents_open_requests_and_new_ones_go_on(outcomes):
    assert outcomes["parent"] == outcomes["async parent"] == [400, 2, "ok"]


@needs_kernel
def test_a_child_may_load_a_model_if_its_parent_has_not(outcomes):
    assert outcomes["load_before_any"] == "'ok'"


def test_a_report_works_in_a_child_and_then_in_its_parent(outcomes):
    assert (outcomes["report"], outcomes["parent's report"]) == ("True", True)
