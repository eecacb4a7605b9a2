"""What a step costs here, relative to another checkout, with no option set but for drafts being off.

Each version has its own process, and they take turns on short rounds of streams. One load of a model can be faster
than another, so both are loaded several times, and the interval is over the loads. Both must write the same tokens,
since a step costs less where its mask is narrow.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from defaults import MODEL

import maskloop

TOKENS = 32
FACTS = "Extract the facts as JSON.\n\nThe name is Ada Lovelace. The year is 1815. The city is London. The age is 36."
FIELDS = {"name": "string", "year": "integer", "city": "string", "age": "integer"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in FIELDS.items()}, "required": list(FIELDS)}
ASKS = {
    "free text": ("Describe a city.", None),
    "fixed JSON": (FACTS, SCHEMA),
    "flexible JSON": (FACTS, maskloop.JsonSchema(SCHEMA, whitespace="flexible")),
}


async def step_seconds(runtime, kind, rows):
    """From when every stream has begun, until the first one ends."""
    prompt, output = ASKS[kind]

    async def read():
        async with runtime.stream(prompt, output=output, max_tokens=TOKENS) as stream:
            return [(time.perf_counter(), runtime.stats().steps) async for _ in stream]

    marks = await asyncio.gather(*(read() for _ in range(rows)))
    (start, first), (end, last) = max(each[0] for each in marks), min(each[-2] for each in marks)
    return (end - start) / (last - first)


async def serve(model):
    async with maskloop.Runtime.open(model, drafts=False) as runtime:
        results = [
            await runtime.generate(prompt, output=output, max_tokens=TOKENS, logprobs=0)
            for prompt, output in ASKS.values()
        ]
        print(
            json.dumps([maskloop.__file__, [[each.text for each in result.logprobs] for result in results]]), flush=True
        )
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(await step_seconds(runtime, *json.loads(line)), flush=True)


def start(checkout, model):
    command = [sys.executable, __file__, str(checkout), "--model", model, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, **pipes)
    source, process.tokens = json.loads(process.stdout.readline())
    assert Path(source).is_relative_to(checkout)
    return process


def ask(process, cell):
    print(json.dumps(cell), file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout, with its kernel built in place")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--loads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=10, help="for each load and cell")
    parser.add_argument("--asks", nargs="+", choices=ASKS, default=list(ASKS))
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        asyncio.run(serve(arguments.model))
        return

    checkouts = [Path(__file__).resolve().parents[1], arguments.other.resolve()]
    cells = list(product(arguments.asks, [1, 8]))
    ratios, times = {cell: [] for cell in cells}, {cell: [] for cell in cells}
    for load in range(arguments.loads):
        with ExitStack() as stack:
            order = -1 if load % 2 else 1
            both = [stack.enter_context(start(checkout, arguments.model)) for checkout in checkouts[::order]][::order]
            assert both[0].tokens == both[1].tokens, (both[0].tokens, both[1].tokens)
            for cell in cells:
                turns = [-1 if turn % 2 else 1 for turn in range(arguments.rounds + 1)]
                _, *pairs = ([ask(process, cell) for process in both[::turn]][::turn] for turn in turns)
                ratios[cell].append(statistics.median(ours / theirs for ours, theirs in pairs))
                times[cell] += [theirs for _, theirs in pairs]
    for (kind, rows), found in ratios.items():
        error = 2 * statistics.stdev(found) / len(found) ** 0.5
        step = statistics.median(times[kind, rows]) * 1e3
        print(f"{kind}, {rows} rows: {statistics.mean(found) - 1:+.1%} +- {error:.1%} on {step:.1f} ms")


if __name__ == "__main__":
    main()
