"""The heavy loads of `soak.py`: each is one caller, or one other program, doing something that could harm the rest.

Four clients send ordinary requests throughout. A fifth sends small ones, each with a new schema, and a sixth asks for
`/health`. The loads run one at a time and then all at once, and their callers have no key to be told apart by.
"""

import asyncio
import itertools
import json
import statistics
import sys
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httpx
import jsonschema
import psutil

from maskloop import limits
from maskloop.engine.model import files
from maskloop.grammar.workers.footprint import footprint
from tests.support.workers import chain

MIB = 2**20
CHAT = "/v1/chat/completions"
ORDINARY_CLIENTS = 4
QUIET_SECONDS = 30
HEALTH_SECONDS = 1
SLOWDOWN = 5

WORDS = "card cash fee loan pin rate refund salary statement transfer"
STATES = "arrived blocked changed declined delayed doubled expired lost missing wrong"
LABELS = ["_".join(parts) for parts in itertools.product(("my", "new", "old"), WORDS.split(), STATES.split())]

OTHER_PROGRAM = """
import sys
from maskloop.sizing.device import host_memory
held, leave, piece = [], int(sys.argv[1]), 2**26
while (memory := host_memory()).free > leave and len(held) * piece < memory.total:
    held.append(b"x" * piece)
print(flush=True)
sys.stdin.read()
"""


class LoadError(Exception):
    """The daemon did not do what it must."""


def expect(holds, fault):
    if not holds:
        raise LoadError(fault)


def chat(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}], "temperature": 0} | fields


class Client:
    def __init__(self, daemon, http, model):
        self.daemon, self.http = daemon, http
        self.process = psutil.Process(daemon.process.pid)
        self.numbers = itertools.count()
        stops = json.loads((files.locate(model) / "config.json").read_text())["eos_token_id"]
        self.endless = {"temperature": 1, "logit_bias": dict.fromkeys(stops if type(stops) is list else [stops], -100)}

    async def ask(self, body):
        response = await self.http.post(CHAT, json=body)
        expect(response.status_code == 200, f"{response.status_code} {response.text:.200}")
        return response.json()

    async def extract(self, prompt, fields, **more):
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        reply = await self.ask(chat(prompt, structured_outputs={"json": schema}, on_limit="close", **more))
        answer = json.loads(reply["choices"][0]["message"]["content"])
        expect(jsonschema.Draft202012Validator(schema).is_valid(answer), f"an invalid answer: {answer}")

    async def gauge(self, name):
        return (await asyncio.to_thread(self.daemon.metrics))[f"maskloop_{name}"]

    def workers(self):
        return [worker for child in self.process.children() for worker in child.children()]

    def memory(self):
        """The daemon's resident set, and what each worker holds alone."""
        total = self.process.memory_info().rss
        for worker in self.workers():
            with suppress(psutil.NoSuchProcess):
                total += worker.memory_full_info().uss
        return total

    def slow_schema(self, links):
        return chat("Answer.", structured_outputs={"json": chain(links + next(self.numbers) % 100)}, max_tokens=1)


async def logprobs(client):
    body = chat("Tell a story.", n=128, max_tokens=160, logprobs=True, top_logprobs=100, **client.endless)
    found, tail, mark = 0, b"", b'"top_logprobs"'
    async with client.http.stream("POST", CHAT, json=body) as response:
        async for piece in response.aiter_raw():  # Parsing it all would stall the clients that take the times.
            found, tail = found + (tail + piece).count(mark), (tail + piece)[1 - len(mark) :]
    expect(found == 128 * 160, f"status {response.status_code}, with the logprobs of {found:,} tokens")


async def every_seat(client):
    reply = await client.ask(chat("Tell a story.", n=limits.LEAST_SEATS, max_tokens=400, **client.endless))
    expect(reply["usage"]["completion_tokens"] == limits.LEAST_SEATS * 400, f"its usage is {reply['usage']}")


async def starved_compile(client):
    """Its worker gets no CPU for longer than a compile's deadline."""

    def largest():
        with suppress(psutil.NoSuchProcess, ValueError):
            return max((worker for worker in client.workers() if worker.num_threads() > 1), key=grown)
        return None

    def grown(worker):
        return footprint(worker.pid) - before.get(worker, 0)

    before = {}
    with suppress(psutil.NoSuchProcess):
        before = {worker: footprint(worker.pid) for worker in client.workers()}
    asking = asyncio.ensure_future(client.ask(client.slow_schema(4000)))
    with suppress(psutil.NoSuchProcess):
        while not ((worker := largest()) and grown(worker) > 40 * MIB):
            expect(not asking.done(), "the compile ended before it could be starved")
            await asyncio.sleep(0.05)
        until = time.monotonic() + limits.COMPILE_SECONDS + 2
        while time.monotonic() < until and worker.num_threads() > 1:  # The daemon itself continues a slow compile.
            worker.suspend()
            await asyncio.sleep(0.005)
        worker.resume()
    await asking


async def huge_prompts(client):
    """Of 2.5 MB, and of 0.5 MB, which its length alone does not show to be too long."""

    async def send(repeats):
        body = json.dumps(chat("All work and no play makes a dull day. " * repeats)).encode()
        for _ in range(100):
            response = await client.http.post(CHAT, content=body)
            expect("context_length_exceeded" in response.text, f"{response.status_code} {response.text:.200}")

    await asyncio.gather(*map(send, [64_000, 13_000] * 2))


async def slow_schemas(client):
    await asyncio.gather(*(client.ask(client.slow_schema(2500)) for _ in range(5)))


async def scored_labels(client):
    prompt = f"Ticket {next(client.numbers)}: my new card never came. Give its label."
    reply = await client.ask(chat(prompt, n=32, temperature=1, confidence=True, structured_outputs={"choice": LABELS}))
    expect([len(choice["probabilities"]) for choice in reply["choices"]] == [300] * 32, "some labels were not scored")


async def other_program(client):
    """It takes all the machine's memory but for the reserve and an eighth of the budget."""
    whole = await client.gauge("budget_bytes")
    arguments = ["-c", OTHER_PROGRAM, str(int(whole / 8) + limits.RESERVE_BYTES)]
    pipe = asyncio.subprocess.PIPE
    other = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdin=pipe, stdout=pipe)
    try:
        await other.stdout.readline()
        await asyncio.sleep(1)
        least = await client.gauge("budget_bytes")
        await every_seat(client)
    finally:
        other.stdin.close()
        await other.wait()
    expect(least < whole, "the budget did not shrink")


LOADS = {
    load.__name__: load
    for load in (logprobs, every_seat, starved_compile, huge_prompts, slow_schemas, scored_labels, other_program)
}


@dataclass
class Seen:
    """By the other callers, during one load."""

    health: list = field(default_factory=list)
    small: list = field(default_factory=list)
    memory: list = field(default_factory=list)


@asynccontextmanager
async def watching(client):
    """Leaving the block waits for the requests that are open, so that one which was held up counts."""
    seen, is_over = Seen(), False

    async def ordinary():
        prompt = f"Order {next(client.numbers)}: Dana Reyes wants 12 desk lamps sent to Leeds. Extract the order."
        fields = {name: {"type": "integer" if name == "count" else "string"} for name in ("name", "item", "count")}
        await client.extract(prompt, fields, max_tokens=48)

    async def small():
        number = next(client.numbers)
        fields = {"blue": {"type": "boolean", "title": str(number)}}
        await client.extract(f"Question {number}: is the sky blue?", fields, max_tokens=16)

    async def health():
        expect((await client.http.get("/health")).status_code == 200, "/health failed")

    async def memory():
        seen.memory.append(await asyncio.to_thread(client.memory))

    async def repeat(call, times, pause):
        while not is_over:
            began = time.monotonic()
            await call()
            times.append(time.monotonic() - began)
            await asyncio.sleep(pause)

    async with asyncio.TaskGroup() as tasks:
        for arguments in [(ordinary, [], 0)] * ORDINARY_CLIENTS:
            tasks.create_task(repeat(*arguments))
        for arguments in [(small, seen.small, 0.2), (health, seen.health, 0.1), (memory, [], 0.5)]:
            tasks.create_task(repeat(*arguments))
        yield seen
        is_over = True


async def run(daemon, model, names, faults):
    """Adds what it finds to `faults`, a list for each kind."""
    async with httpx.AsyncClient(base_url=daemon.url, timeout=None, trust_env=False) as http:
        client = Client(daemon, http, model)
        await client.extract("Warm up.", {"ready": {"type": "boolean"}}, max_tokens=16)
        at_rest, budget = client.memory(), await client.gauge("budget_bytes")
        print(f"\n{model}, with a budget of {budget / MIB:,.0f} MiB")
        print("load             seconds  worst /health  small: count  median   times  worst   times  memory/budget")
        quiet = None
        mixes = {"none": [lambda _: asyncio.sleep(QUIET_SECONDS)]} | {name: [LOADS[name]] for name in names}
        if len(names) > 1:
            mixes["all at once"] = [LOADS[name] for name in names]
        for name, mix in mixes.items():
            began = time.monotonic()
            async with watching(client) as seen:
                outcomes = await asyncio.gather(*(load(client) for load in mix), return_exceptions=True)
            quiet = quiet or seen
            median, worst = (of(seen.small) / of(quiet.small) for of in (statistics.median, max))
            used = (max(seen.memory) - at_rest) / budget
            print(
                f"{name:16} {time.monotonic() - began:7.0f}  {max(seen.health):11.2f} s  {len(seen.small):12}  "
                f"{statistics.median(seen.small):4.2f} s  {median:6.1f}  "
                f"{max(seen.small):4.2f} s {worst:6.1f}  {used:13.2f}",
                flush=True,
            )
            missed = [repr(outcome) for outcome in outcomes if outcome]
            missed += ["/health was slow"] * (max(seen.health) >= HEALTH_SECONDS)
            missed += ["a small request was slow"] * (max(median, worst) >= SLOWDOWN)
            missed += ["memory passed the budget"] * (used > 1)
            for fault in missed:
                faults["heavy loads"].append(f"{name}: {fault}")
