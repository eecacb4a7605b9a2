"""Agent loops over HTTP, on a trained model that can call tools."""

import itertools
import json
import statistics

import openai
import pytest

from tests.support import agents, daemons, tiny

MODELS = ("ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Quito"]


@pytest.fixture(scope="module")
def url():
    with daemons.running(tiny.real_model(MODELS), "--alias", "agent", "--context", "2048") as daemon:
        yield daemon.url


@pytest.mark.parametrize(("framework", "task"), list(zip(agents.FRAMEWORKS, agents.TASKS, strict=False)))
async def test_a_frameworks_loop_calls_its_tool_and_ends_with_the_typed_answer(url, framework, task):
    answer, turns = await framework(url, "agent", task, temperature=0)
    assert answer == task.expected
    assert 2 <= turns <= agents.TURNS


def test_each_of_ten_turns_computes_only_its_new_tokens(url):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": city}}]
    messages, usages = [], []

    def turn(**more):
        reply = client.chat.completions.create(model="agent", messages=messages, tools=tools, temperature=0, **more)
        messages.append(reply.choices[0].message.model_dump(exclude_none=True))
        usages.append(reply.usage)
        return reply.choices[0].message

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        for name in CITIES:
            messages.append({"role": "user", "content": f"What is the weather in {name}?"})
            (call,) = turn(parallel_tool_calls=False).tool_calls
            assert json.loads(call.function.arguments) == {"city": name}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": agents.get_weather(name)})
            turn(max_tokens=30)
    turns = list(itertools.pairwise(usages))
    assert all(after.prompt_tokens_details.cached_tokens >= before.prompt_tokens for before, after in turns)
    # A reply's last token is never fed, so the next turn computes it. Now and then the model also spells a word with
    # other tokens than the tokenizer does, and the reply is then computed again from that word.
    again = [before.total_tokens - after.prompt_tokens_details.cached_tokens for before, after in turns]
    assert statistics.median(again) <= 1
