"""What a search, closing, repair, confidence and partial values cost the requests that use them.

Each case alternates with a plain request for the same prompt, and is given as a multiple of that one's time.
"""

import argparse
import asyncio
import json
import statistics
import time

from defaults import MODEL

import maskloop
from maskloop.grammar.match.answers.partial import Partials

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
TEXT = {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def five_days(**rules):
    return {"type": "array", "items": {"enum": DAYS}, "minItems": 5, "maxItems": 5, **rules}


FACTS = {
    "prompt": "Extract the facts as JSON.\n\nThe name is Ana Lopez. The age is 31. The city is Lima. The job is nurse.",
    "output": record(name=TEXT, age={"type": "integer"}, city=TEXT, job=TEXT),
    "max_tokens": 64,
}
STORY = {"prompt": "Tell a long story about a fox.", "output": record(plot=TEXT, moral=TEXT), "max_tokens": 32}
LABELS = {
    "prompt": "Which shelf holds the cookery books?",
    "output": maskloop.Choice([f"shelf {number}" for number in range(300)]),
}
DATED = {"prompt": "Extract the facts as JSON.\n\nThe date is 25-03-2018.", "output": record(date=TEXT)}
WEEK = {"prompt": "List the five working days in order, as JSON.", "output": five_days()}
CASES = {
    "A date in another order, against a string": (DATED, {"output": record(date=TEXT | {"format": "date"})}),
    "Closing, where the answer fits": (FACTS, {"on_limit": "close"}),
    "Closing, where it is cut off otherwise": (STORY, {"on_limit": "close"}),
    "`uniqueItems`, never broken": (WEEK, {"output": five_days(uniqueItems=True)}),
    "`uniqueItems`, asked for repeats": (
        WEEK | {"prompt": "Say Monday five times."},
        {"output": five_days(uniqueItems=True)},
    ),
    "Confidence, for four fields": (FACTS, {"confidence": True}),
    "A choice of 300 labels, against one of 2": (LABELS | {"output": maskloop.Choice(["shelf 0", "shelf 1"])}, LABELS),
    "Probabilities of 300 labels": (LABELS, {"confidence": True}),
}


async def timed(runtime, prompt, **options):
    started = time.perf_counter()
    result = await runtime.generate(prompt, **options)
    return time.perf_counter() - started, result.text


def partial_seconds(records):
    """For each chunk of four bytes, of an array of that many records, reading the value at every one."""
    text = json.dumps([{"name": f"Number {index}", "tags": ["a", "b"], "age": index} for index in range(records)])
    chunks = [text[start : start + 4] for start in range(0, len(text), 4)]
    partials, started = Partials(is_json=True), time.perf_counter()
    for chunk in chunks:
        partials.add(chunk)()
    return len(chunks), (time.perf_counter() - started) / len(chunks)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    print("| | Plain, ms | With it, ms | Multiple | The first time, ms | Same text |\n|---|---|---|---|---|---|")
    async with maskloop.Runtime.open(arguments.model) as runtime:
        for name, (plain, changes) in CASES.items():
            times = []
            for _ in range(arguments.rounds + 1):
                (off, text), (on, other) = await timed(runtime, **plain), await timed(runtime, **plain | changes)
                times.append((off * 1e3, on * 1e3, on / off))
            off, on, ratio = map(statistics.median, zip(*times[1:], strict=True))
            same = "yes" if text == other else "no"
            print(f"| {name} | {off:,.0f} | {on:,.0f} | {ratio:.2f} | {times[0][1]:,.0f} | {same} |", flush=True)
    for records in (10, 100, 1000, 10000):
        chunks, seconds = partial_seconds(records)
        print(f"Partial values: {seconds * 1e6:.1f} µs a chunk, over {chunks:,} chunks")


if __name__ == "__main__":
    asyncio.run(main())
