"""What drafts cost free text, where they gain least.

Whole requests differ from run to run by more than the 3% that is at stake. So here drafts are on in every other step
of the same streams, and the two kinds of step are compared by their time for each token.
"""

import argparse
import asyncio
import itertools
import statistics
import time

from comparison.workloads import FORMS, TOPICS
from defaults import MODEL

import maskloop

TOKENS = 64


class Alternating:
    """Stands in for the engine, and logs each step in which all the rows decode."""

    def __init__(self, batch):
        self._batch, self._engine, self._last = batch, batch._engine, time.perf_counter()
        batch._engine = self
        self.rows, self.seconds, self.tokens = 0, [0, 0], [0, 0]

    async def step(self, changes, feeds, run):
        reports = await self._engine.step(changes, feeds)  # With no run, so that it can change at each step.
        on, now = self._batch._drafts, time.perf_counter()
        if [feed.tokens for feed in feeds] == [1] * self.rows:
            self.seconds[on] += now - self._last
            self.tokens[on] += sum(len(report.tokens) for report in reports)
        self._batch._drafts, self._last = not on, now
        return reports


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    prompts = itertools.cycle(form.format(topic) for topic in TOPICS for form in FORMS)

    async with maskloop.Runtime.open(arguments.model) as runtime:
        steps = Alternating(runtime._host._batch)

        async def read(prompt):
            async with runtime.stream(prompt, max_tokens=TOKENS) as stream:
                async for _ in stream:
                    pass

        for steps.rows in (1, 4, 16):
            speeds = []
            for _ in range(arguments.rounds):
                steps.seconds, steps.tokens = [0, 0], [0, 0]
                await asyncio.gather(*map(read, itertools.islice(prompts, steps.rows)))
                if all(steps.tokens):
                    off, on = (seconds / tokens for seconds, tokens in zip(steps.seconds, steps.tokens, strict=True))
                    speeds.append(off / on)
            mean, error = statistics.mean(speeds), 2 * statistics.stdev(speeds) / len(speeds) ** 0.5
            print(f"{steps.rows} clients: {mean:.3f} +- {error:.3f} times the speed without drafts (target 0.971)")


if __name__ == "__main__":
    asyncio.run(main())
