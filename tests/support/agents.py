"""Agent frameworks, unchanged, each running a loop that calls a tool and then gives a typed answer.

Each function takes a daemon's URL, a model's name, a `Task` and sampling settings. It gives the answer and the number
of turns, or raises the framework's own error after `TURNS` of them. Tracing is off, so they call only that URL.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

TURNS = 4


@dataclass(frozen=True)
class Task:
    question: str
    tool: Callable
    expected: BaseModel
    """Part of it can be known only from the tool."""


class Weather(BaseModel):
    city: str
    celsius: int


class Stock(BaseModel):
    product: str
    units: int


class Shipment(BaseModel):
    carrier: str
    delivered: bool


class Contact(BaseModel):
    name: str
    email: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees Celsius in {city}."


def count_stock(product: str) -> str:
    """Count the units of a product in the warehouse."""
    return f'{{"product": "{product}", "in_stock": 342}}'


def track_order(order_id: str) -> str:
    """Look up the shipping status of an order."""
    return "The order was delivered yesterday by DHL."


def find_email(name: str) -> str:
    """Find a colleague's email address in the directory."""
    return "m.okafor@example.org"


TASKS = [
    Task("What is the weather in Paris?", get_weather, Weather(city="Paris", celsius=17)),
    Task("How many units of the product lamp are in stock?", count_stock, Stock(product="lamp", units=342)),
    Task("Where is my order A1029?", track_order, Shipment(carrier="DHL", delivered=True)),
    Task("What is Maria Okafor's email?", find_email, Contact(name="Maria Okafor", email="m.okafor@example.org")),
]


async def agents_sdk(url, model, task, **sampling):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        agent = agents.Agent(
            name="Assistant",
            model=agents.OpenAIResponsesModel(model, client),
            model_settings=agents.ModelSettings(**sampling),
            tools=[agents.function_tool(task.tool)],
            output_type=type(task.expected),
        )
        result = await agents.Runner.run(agent, task.question, max_turns=TURNS)
    return result.final_output, len(result.raw_responses)


async def pydantic_ai(url, model, task, **sampling):
    import openai
    from pydantic_ai import Agent, NativeOutput, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        chat = OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client))
        agent = Agent(chat, tools=[task.tool], output_type=NativeOutput(type(task.expected)), model_settings=sampling)
        result = await agent.run(task.question, usage_limits=UsageLimits(request_limit=TURNS))
    return result.output, sum(message.kind == "response" for message in result.all_messages())


async def langchain(url, model, task, **sampling):
    import langsmith
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, base_url=f"{url}/v1", api_key="unused", **sampling)
    agent = create_agent(chat, [task.tool], response_format=ProviderStrategy(type(task.expected)))
    with langsmith.tracing_context(enabled=False):
        # The graph takes one step for the model and one for the tools.
        state = await agent.ainvoke({"messages": [("user", task.question)]}, {"recursion_limit": 2 * TURNS})
    return state["structured_response"], sum(message.type == "ai" for message in state["messages"])


FRAMEWORKS = [agents_sdk, pydantic_ai, langchain]
