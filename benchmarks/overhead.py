"""The share of a decoding step on the CPU backend that is spent outside the model's pass.

Callers use a runtime with its default settings. A step is the time from the start of one pass to the start of the next,
so it has all the waits for masks, the sampling, and the actors' turns. Only steps in which every row decodes count.
It misses the time that the workers and the event loop take from the pass itself, which `speed.py` includes.
"""

import argparse
import asyncio
import itertools
import time
from unittest.mock import patch

from comparison.workloads import CHARACTER, FORMS, GENRES, PLACES, TOPICS
from defaults import MODEL

import maskloop
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.loop import Engine

TARGET = 0.1


def request(workload, n):
    if workload == "text":
        return f"({n}) " + FORMS[n % len(FORMS)].format(TOPICS[n % len(TOPICS)]), None
    return f"({n}) Invent a character for a {GENRES[n % len(GENRES)]} set in a {PLACES[n % len(PLACES)]}.", CHARACTER


async def measure(runtime, requests, streamed):
    """For each counted step: its seconds, and those of its pass."""
    passes, forward, step = [], Decoder.forward, Engine._step
    is_counted = False

    def noted_step(engine, batch, deliver):
        nonlocal is_counted
        is_counted = len(batch) == len(requests) and all(sequence.answered for sequence in batch)
        return step(engine, batch, deliver)

    def timed_forward(backend, segments):
        began = time.perf_counter()
        logits = forward(backend, segments)
        passes.append((began, time.perf_counter() - began, is_counted))
        return logits

    async def ask(prompt, schema):
        if not streamed:
            return await runtime.generate(prompt, output=schema, max_tokens=64)
        async with runtime.stream(prompt, output=schema, max_tokens=64) as stream:
            return [chunk async for chunk in stream]

    with patch.object(Engine, "_step", noted_step), patch.object(Decoder, "forward", timed_forward):
        await asyncio.gather(*itertools.starmap(ask, requests))
    return [(end - start, seconds) for (start, seconds, counts), (end, *_) in itertools.pairwise(passes) if counts]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    arguments, numbers = parser.parse_args(), itertools.count()
    print(f"| Workload | Streamed | Rows | Step, ms | Outside the pass (target {TARGET:.0%}) |\n|---|---|---|---|---|")
    async with maskloop.Runtime.open(arguments.model, backend="cpu") as runtime:
        for workload, streamed, rows in itertools.product(("text", "invention"), (False, True), (1, 16)):
            steps = []
            for _ in range(arguments.rounds):
                steps += await measure(runtime, [request(workload, next(numbers)) for _ in range(rows)], streamed)
            whole, inside = map(sum, zip(*steps, strict=True))
            cells = (
                workload,
                "yes" if streamed else "no",
                rows,
                f"{whole / len(steps) * 1e3:.1f}",
                f"{1 - inside / whole:.1%}",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
