"""What HTTP adds: the time for the same requests through `maskloop serve`, as a ratio to an embedded runtime.

A machine's speed drifts by more than the difference, so short requests run in pairs, one side straight after the
other, and the side that goes first alternates. One load of a model can also be faster than another, which no pairing
removes. So both sides are loaded afresh several times, and the interval resamples the loads and then their pairs.

"Added" is a trimmed mean of the pairs' ratios. "In total" leaves nothing out, so it shows rare stalls, and more noise.
The client is the standard library's, since a heavier one would take its time from the model's cores.
"""

import argparse
import asyncio
import gc
import itertools
import json
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from defaults import MODEL

import maskloop

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import daemons

TARGET = 0.03
CASES = list(itertools.product((1, 4), (False, True)))
"""Clients, and whether they stream."""
OPTIONS = {"temperature": 0, "max_tokens": 24}
FIELDS = {"item": {"type": "string"}, "quantity": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
ITEMS = ["lamps", "chairs", "desks", "mirrors", "shelves"]


@dataclass(frozen=True)
class Pair:
    embedded: float
    served: float
    agree: bool


def prompts():
    for number in itertools.count(2):
        yield f"Extract the order as JSON: please send {number} {ITEMS[number % len(ITEMS)]}."


async def embedded(runtime, client, prompt, streamed):
    options = {"output": SCHEMA, "describe": False, **OPTIONS}
    if not streamed:
        return (await runtime.generate(prompt, **options)).text
    async with runtime.stream(prompt, **options) as stream:
        return "".join([chunk.text async for chunk in stream])


async def served(connections, client, prompt, streamed):
    return await asyncio.to_thread(post, connections[client], prompt, streamed)


def post(connection, prompt, streamed):
    shape = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}
    body = {"messages": [{"role": "user", "content": prompt}], "response_format": shape, "stream": streamed, **OPTIONS}
    connection.request("POST", "/v1/chat/completions", json.dumps(body).encode())
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"the daemon answered {response.status}: {response.read().decode()}")
    if not streamed:
        return json.load(response)["choices"][0]["message"]["content"]
    events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


async def pair(sides, asked, streamed, *, flipped):
    seconds, texts = {}, {}
    for side in reversed(sides) if flipped else sides:
        started = time.perf_counter()
        texts[side] = await asyncio.gather(*(side(client, prompt, streamed) for client, prompt in enumerate(asked)))
        seconds[side] = time.perf_counter() - started
    return Pair(*map(seconds.get, sides), agree=texts[sides[0]] == texts[sides[1]])


async def one_load(model, pairs):
    """The pairs of each case. The first round warms both sides, and is left out."""
    found, supply = defaultdict(list), prompts()
    with daemons.running(model, torch=True) as daemon, ExitStack() as stack:
        address = daemon.url.removeprefix("http://")
        connections = [stack.enter_context(closing(HTTPConnection(address, timeout=120))) for _ in range(max(CASES)[0])]
        async with maskloop.Runtime.open(model) as runtime:
            gc.freeze()  # As the daemon does.
            sides = [partial(embedded, runtime), partial(served, connections)]
            for round_, (clients, streamed) in itertools.product(range(pairs + 1), CASES):
                asked = list(itertools.islice(supply, clients))
                found[clients, streamed].append(await pair(sides, asked, streamed, flipped=round_ % 2))
    gc.unfreeze()
    gc.collect()
    return {case: each[1:] for case, each in found.items()}


def added(pairs):
    """Leaves out the highest and the lowest fifth."""
    ratios = sorted(math.log(each.served / each.embedded) for each in pairs)
    cut = len(ratios) // 5
    return math.expm1(statistics.fmean(ratios[cut : len(ratios) - cut]))


def interval(loads):
    def resampled():
        return [each for load in random.choices(loads, k=len(loads)) for each in random.choices(load, k=len(load))]

    low, *_, high = statistics.quantiles([added(resampled()) for _ in range(2000)], n=40)
    return low, high


def report(clients, streamed, loads):
    pairs = list(itertools.chain(*loads))
    own, over = (statistics.fmean(getattr(each, side) for each in pairs) for side in ("embedded", "served"))
    low, high = interval(loads)
    verdict = "met" if high < TARGET else "missed" if low > TARGET else "unresolved"
    print(
        f"{clients:7}  {'yes' if streamed else 'no':>8}  {own * 1e3:11.0f}  {over * 1e3:7.0f}  {over / own - 1:+8.1%}"
        f"  {added(pairs):+6.1%}  {low:+6.1%} to {high:+6.1%}  {verdict:10}"
        f"  {sum(each.agree for each in pairs)} of {len(pairs)}"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--loads", type=int, default=8, help="how often both sides are loaded afresh")
    parser.add_argument("--pairs", type=int, default=16, help="for each case in each load; an even number")
    arguments = parser.parse_args()
    if arguments.loads < 2 or arguments.pairs < 2 or arguments.pairs % 2:
        parser.error("the interval needs two loads or more, and the order of the sides an even number of pairs")

    loads = []
    for index in range(arguments.loads):
        print(f"load {index + 1} of {arguments.loads}", file=sys.stderr)
        loads.append(await one_load(arguments.model, arguments.pairs))
    print(
        f"clients  streamed  embedded ms  HTTP ms  in total   added      95% interval  under {TARGET:<4.0%}  same text"
    )
    for case in CASES:
        report(*case, [load[case] for load in loads])


if __name__ == "__main__":
    asyncio.run(main())
