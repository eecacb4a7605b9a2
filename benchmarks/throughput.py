"""Tokens a second on this machine's device, beside mlx-lm's `BatchGenerator` on the same model. It is meant for a GPU.

Each side gets all of a round's prompts at once, greedy, and is timed until its last answer ends, so prompts count. The
sides take turns, and each figure is the median of the rounds. mlx-lm has no constraints, so it writes free text.
"""

import argparse
import asyncio
import itertools
import statistics
import time

import maskloop.engine.backends.mlx.prelude

# isort: split
import mlx.core as mx
import mlx_lm
from comparison.workloads import FORMS, GOODS, PLACES, TOPICS
from defaults import MODEL
from mlx_lm.generate import BatchGenerator

import maskloop

TARGETS = {"free text": 1.0, "extraction": 2.0}
FIELDS = {"order_number": "integer", "product": "string", "quantity": "integer", "delivery_place": "string"}
FIELDS |= {"reason_for_purchase": "string", "is_gift": "boolean"}
ORDER = {
    "type": "object",
    "properties": {key: {"type": kind} for key, kind in FIELDS.items()},
    "required": list(FIELDS),
}


def text_prompt(n):
    return f"({n}) " + FORMS[n % len(FORMS)].format(TOPICS[n % len(TOPICS)])


def order_prompt(n):
    return (
        f"Order {48213 + 37 * n} is for {2 + n % 7} of our {GOODS[n % len(GOODS)]}, to be delivered to the "
        f"{PLACES[n % len(PLACES)]}. They are bought for an exhibition about {TOPICS[n % len(TOPICS)]}, and are not a "
        "gift. Extract the order as JSON."
    )


def theirs(model, tokenizer, numbers, max_tokens):
    """Gives the number of tokens that it wrote."""
    chats = ([{"role": "user", "content": text_prompt(n)}] for n in numbers)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    stops = [[token] for token in tokenizer.eos_token_ids]
    generator = BatchGenerator(model, max_tokens=max_tokens, stop_tokens=stops, completion_batch_size=len(prompts))
    generator.insert(prompts)
    tokens = sum(map(len, iter(generator.next_generated, [])))
    generator.close()
    return tokens


async def ours(runtime, prompts, **options):
    results = await asyncio.gather(*(runtime.generate(prompt, **options) for prompt in prompts))
    return sum(result.usage.completion_tokens for result in results)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 4, 16, 64))
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="after one more that isn't counted")
    arguments = parser.parse_args()
    limit, counter = arguments.max_tokens, itertools.count()
    model, tokenizer = mlx_lm.load(arguments.model)

    async def speeds(runtime, rows):
        numbers, marks = list(itertools.islice(counter, rows)), [(0, time.perf_counter())]
        marks.append((theirs(model, tokenizer, numbers, limit), time.perf_counter()))
        marks.append((await ours(runtime, map(text_prompt, numbers), max_tokens=limit), time.perf_counter()))
        marks.append(
            (await ours(runtime, map(order_prompt, numbers), max_tokens=limit, output=ORDER), time.perf_counter())
        )
        return [tokens / (end - start) for (_, start), (tokens, end) in itertools.pairwise(marks)]

    print(f"{arguments.model} on {mx.device_info().get('device_name', mx.default_device())}, in tokens a second\n")
    print("| Rows | mlx-lm |", " | ".join(f"maskloop, {name} (target {n:g} times)" for name, n in TARGETS.items()), "|")
    print("|---|---|---|---|")
    async with maskloop.Runtime.open(arguments.model, backend="mlx") as runtime:
        for rows in arguments.rows:
            rounds = [await speeds(runtime, rows) for _ in range(1 + arguments.rounds)][1:]
            peer, *own = map(statistics.median, zip(*rounds, strict=True))
            cells = " | ".join(f"{speed:,.1f} ({speed / peer:.2f} times)" for speed in own)
            print(f"| {rows} | {peer:,.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
