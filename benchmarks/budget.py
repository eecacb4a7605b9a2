"""Offers ten times the work that a small budget holds, all at once, and measures the peak of memory.

The peak is the growth of the program's resident set beyond the loaded model, as Linux records it. So it counts what
the allocator has yet to give back, and numpy's and Python's memory as well as MLX's.
"""

import argparse
import asyncio
import ctypes
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

from defaults import MODEL

import maskloop
from maskloop.engine.model.files import find

MIB = 2**20
WORDS = ["river", "stone", "market", "winter", "garden", "letter", "window", "engine", "forest"]


def status(field, process="self"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024


def requests(tokens, fit):
    """Until they have this many tokens. Most set no `max_tokens`: a regex decides how long their answers are."""
    chance = random.Random(1)
    while tokens > 0:
        prompt, answer = chance.choice([20, 60, fit // 12, fit // 5, fit * 2 // 3]), chance.choice([10, 60, 300])
        limit = {"max_tokens": answer} if chance.random() < 0.25 else {}
        options = {"output": maskloop.Regex(rf"\d{{{answer}}}"), "temperature": 1, "top_p": 0.9, "seed": tokens} | limit
        yield " ".join(chance.choices(WORDS, k=prompt)), options
        tokens -= prompt + answer


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--memory", default="420MiB")
    parser.add_argument("--times", type=float, default=10, help="the work offered, as a multiple of what fits")
    arguments = parser.parse_args()
    cache = find(arguments.model).plan.cache

    async with maskloop.Runtime.open(arguments.model, memory=arguments.memory) as runtime:
        budget = runtime.stats().budget_bytes
        await runtime.generate("warm up", output=maskloop.Regex("a"))
        ctypes.CDLL(None).malloc_trim(0)  # Or what loading freed would hide some growth.
        Path("/proc/self/clear_refs").write_text("5")  # Starts the record of the peak again.  # noqa: ASYNC240
        resident, started = status("VmRSS"), time.monotonic()
        work = requests(int(arguments.times * budget / cache.bytes_per_token), cache.fit(budget))
        outcomes = await asyncio.gather(
            *(runtime.generate(p, **options) for p, options in work), return_exceptions=True
        )
        peak, stats = status("VmHWM") - resident, runtime.stats()

    results = [outcome for outcome in outcomes if isinstance(outcome, maskloop.Result)]
    offered = sum(result.usage.prompt_tokens + result.usage.completion_tokens for result in results)
    endings = Counter(getattr(outcome, "finish_reason", type(outcome).__name__) for outcome in outcomes)
    print(f"budget          {budget / MIB:.1f} MiB")
    print(f"work done       {offered:,} tokens, {offered * cache.bytes_per_token / budget:.1f} times the budget")
    print(f"endings         {dict(endings)}, in {time.monotonic() - started:.0f} s")
    print(f"steps           {stats.steps:,}, with {stats.evictions} evictions")
    print(f"peak resident   {peak / MIB:.1f} MiB, {peak / budget:.2f} of the budget")
    sys.exit(peak > budget or len(results) < len(outcomes))


if __name__ == "__main__":
    asyncio.run(main())
