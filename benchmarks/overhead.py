"""What masks and actors add to a decoding step.

A bare step is the forward pass and an argmax, in a plain loop. A full step is the time from one step's start
to the next, while callers stream answers under a JSON Schema that is new in each round. Short rounds of the
two alternate on one loaded model, since a machine's speed drifts by more than the difference.

"Outside the pass" is the part of a full step that isn't the forward pass. It is far less noisy than the
comparison, but misses the time that other threads take from the pass.
"""

import argparse
import asyncio
import random
import statistics
import time
from contextlib import AsyncExitStack, closing
from functools import partial
from itertools import pairwise

from defaults import MODEL

from maskloop.engine.backends.protocol import Segment
from maskloop.grammar.workers.pool import Pool
from maskloop.runtime.api import Runtime
from maskloop.runtime.compiler import IsolatedCompiler
from maskloop.runtime.host import Host
from maskloop.runtime.intake.request import Intake
from maskloop.runtime.open import model_thread
from maskloop.runtime.threads import ThreadedEngine, run_on

STEPS = 16


def prompt(row):
    return f"List {row + 2} cities."


def schema(label):
    city = {"name": {"type": "string"}, "population": {"type": "integer"}, "coastal": {"type": "boolean"}}
    item = {"type": "object", "properties": city, "required": list(city)}
    return {"title": label, "type": "array", "items": item, "minItems": 4}


def bare_round(loaded, rows):
    forward, backend = loaded.engine._forward, loaded.engine._backend
    caches = [forward.new_cache() for _ in range(rows)]
    feeds = [loaded.tokenizer.encode_raw(prompt(row)) for row in range(rows)]
    starts = []
    for _ in range(STEPS + 1):
        logits = backend.take(forward([Segment(*row, wanted=1) for row in zip(caches, feeds, strict=True)]))
        feeds = [[token] for token in logits.argmax(axis=-1).tolist()]
        starts.append(time.perf_counter())
    return statistics.mean(end - start for start, end in pairwise(starts))


class TimedForward:
    """Logs each pass: its start, its length, and its tokens for each row."""

    def __init__(self, forward):
        self.new_cache, self.few = forward.new_cache, 0  # A bare step runs the whole head too.
        self._forward = forward
        self.log = []

    def __call__(self, segments):
        started = time.perf_counter()
        logits = self._forward(segments)
        self.log.append((started, time.perf_counter() - started, [len(segment.tokens) for segment in segments]))
        return logits


async def full_round(runtime, forward, rows, label):
    async def read(row):
        async with runtime.stream(prompt(row), raw=True, output=schema(label), max_tokens=STEPS + 2) as stream:
            async for _ in stream:
                pass

    forward.log.clear()
    await asyncio.gather(*map(read, range(rows)))
    steps = [(end - start, pass_) for (start, pass_, fed), (end, *_) in pairwise(forward.log) if fed == [1] * rows]
    step, pass_ = map(statistics.mean, zip(*steps, strict=True))
    return step, step / pass_ - 1


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()

    async with AsyncExitStack() as stack:
        pool = stack.enter_context(closing(Pool()))
        loaded, lane = await stack.enter_async_context(model_thread(arguments.model, None, None, None))
        forward = loaded.engine._forward = TimedForward(loaded.engine._forward)
        engine, intake = ThreadedEngine(loaded.engine, lane), Intake(loaded.tokenizer, 1024)
        pool.start(loaded.tokenizer.vocabulary)
        compiler = IsolatedCompiler(pool)
        sizes = {"context": 1024, "budget": loaded.budget, "prefill_tokens": loaded.prefill_tokens}
        host = Host(engine, compiler, drafts=False, **sizes)

        async def prepare(*request):
            return intake.prepare(*request)

        async with host.running():
            runtime = Runtime(host, prepare)
            for rows in (1, 8):
                bare, rounds = [], []
                for index in range(arguments.rounds):
                    bare.append(await run_on(lane, partial(bare_round, loaded, rows)))
                    rounds.append(await full_round(runtime, forward, rows, f"round {index} of {rows} rows"))
                full, outside = zip(*rounds, strict=True)
                added = [ours / plain - 1 for ours, plain in zip(full, bare, strict=True)]
                resampled = [statistics.median(random.choices(added, k=len(added))) for _ in range(2000)]
                low, *_, high = statistics.quantiles(resampled, n=40)
                median = statistics.median(added)
                print(
                    f"{rows} rows: bare {statistics.median(bare) * 1e3:.1f} ms, "
                    f"full {statistics.median(full) * 1e3:.1f} ms; "
                    f"added {median:+.1%} (target under 5%), 95% interval {low:+.1%} to {high:+.1%}; "
                    f"outside the pass {statistics.median(outside):.1%}"
                )


if __name__ == "__main__":
    asyncio.run(main())
