"""Three models in one daemon, under a budget that fits two: its peak of memory, and what a load does to a stream.

Clients ask all three models in a random order, with and without a schema, and some of them leave early. The peak is the
growth of the daemon's resident set from its start, when no model is loaded, as Linux records it.

Then the first model streams the same answer in pairs of runs. In one run of each pair the second model loads meanwhile,
and in the other nothing does. The figure is the ratio of their longest gaps between tokens, over the same tokens.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path

import httpx
from budget import MIB, WORDS, status
from defaults import MODEL

from maskloop import limits
from maskloop.engine.model.files import find

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import daemons

MODELS = [MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
SCHEMA = {"type": "object", "properties": {"word": {"enum": WORDS}}, "required": ["word"]}
ENDLESS = {"prompt": "1 2 3", "guided_regex": r"\d{1000}", "temperature": 0, "max_tokens": None, "stream": True}
CONTEXT = 1024
WARM_TOKENS = 8


async def ask(client, model, chance):
    """How the request ended."""
    prompt = "Pick one word: " + " ".join(chance.choices(WORDS, k=chance.choice([5, 40, 200])))
    shape = chance.choice([None, SCHEMA])
    body = {"model": model, "prompt": prompt, "format": shape, "stream": False, "options": {"num_predict": 24}}
    try:
        async with asyncio.timeout(chance.uniform(0, 2) if chance.random() < 0.25 else None):
            reply = await client.post("/api/generate", json=body)
    except TimeoutError:
        return "cancelled"
    if not reply.is_success:
        return f"failed with {reply.status_code}"
    is_valid = not shape or json.loads(reply.json()["response"])["word"] in WORDS
    return "answered" if is_valid else "invalid"


async def mixed(client, arguments):
    async def in_turn(chance):
        return [await ask(client, chance.choice(arguments.models), chance) for _ in range(arguments.requests)]

    endings = await asyncio.gather(*(in_turn(random.Random(seed)) for seed in range(arguments.clients)))
    return Counter(itertools.chain(*endings))


async def unload(client, daemon, model):
    await client.post("/api/generate", json={"model": model, "keep_alive": 0})
    while (await asyncio.to_thread(daemon.metrics))["maskloop_model_budget_bytes", model]:  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def gaps(client, model):
    """The time before each token of an endless answer, after the first few."""
    async with client.stream("POST", "/v1/completions", json=ENDLESS | {"model": model}) as reply:
        times = []
        async for line in reply.raise_for_status().aiter_lines():
            times += [time.perf_counter()] * bool(line)
            if line and len(times) > WARM_TOKENS:
                yield times[-1] - times[-2]


async def pair(client, streaming, loading):
    """The longest gap during a load, that with no load, and the seconds that the load took."""
    during, quiet, load = [], [], None
    async with aclosing(gaps(client, streaming)) as stream:
        async for gap in stream:
            load = load or asyncio.create_task(client.post("/api/generate", json={"model": loading}))
            during.append(gap)
            if load.done():
                break
    seconds = (await load).raise_for_status().elapsed.total_seconds()
    async with aclosing(gaps(client, streaming)) as stream:
        while len(quiet) < len(during):
            quiet.append(await anext(stream))
    return max(during), max(quiet), seconds


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=3, default=MODELS)
    parser.add_argument("--room", type=int, default=128, help="MiB beside the weights of the two largest")
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--requests", type=int, default=8, help="for each client")
    parser.add_argument("--pairs", type=int, default=9)
    arguments = parser.parse_args()
    first, second, third = arguments.models
    usable = sum(sorted(find(model).plan.weights.bytes for model in arguments.models)[1:]) + arguments.room * MIB
    flags = ["--model", second, "--model", third, "--memory", str(int(usable / limits.MEMORY_SHARE))]

    with daemons.running(first, *flags, env={"MASKLOOP_CONTEXT": str(CONTEXT)}, torch=True) as daemon:
        async with httpx.AsyncClient(base_url=daemon.url, timeout=None) as client:
            process = daemon.process.pid
            # This starts the record of the peak again.
            Path(f"/proc/{process}/clear_refs").write_text("5")  # noqa: ASYNC240
            empty = status("VmRSS", process)
            endings = await mixed(client, arguments)
            peak = status("VmHWM", process) - empty
            loads = sum(daemon.metrics()["maskloop_model_loads_total", model] for model in arguments.models)
            for model in arguments.models:
                await unload(client, daemon, model)
            left, pairs = status("VmRSS", process) - empty, []
            for _ in range(arguments.pairs):
                pairs.append(await pair(client, first, second))
                await unload(client, daemon, second)

    during, quiet, seconds = map(statistics.median, zip(*pairs, strict=True))
    ratios = [each / other for each, other, _ in pairs]
    print(f"budget          {usable / MIB:.0f} MiB, for weights and caches")
    print(f"endings         {dict(endings)}, with {loads:.0f} loads")
    print(f"peak resident   {peak / MIB:.0f} MiB, {peak / usable:.2f} of the budget")
    print(f"all unloaded    {left / MIB:.0f} MiB more than at the start")
    print(f"longest gap     {during * 1e3:.0f} ms in a load of {seconds:.1f} s, and {quiet * 1e3:.0f} ms with none")
    print(f"their ratio     {statistics.median(ratios):.1f}, from {min(ratios):.1f} to {max(ratios):.1f}")
    sys.exit(peak > usable or not endings.keys() <= {"answered", "cancelled"})


if __name__ == "__main__":
    asyncio.run(main())
