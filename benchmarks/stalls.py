"""Whether anything can stall the step loop: cancelling, abandoned work, and a storm of awful constraints."""

import argparse
import asyncio
import itertools
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress

import anyio
import psutil
import structlog
from defaults import MODEL

import maskloop

PROMPT = "Name a city."
serial = itertools.count()


def chain(length):
    links = {f"n{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/n{i + 1}"}}} for i in range(length)}
    return {"$ref": "#/$defs/n0", "$defs": links | {f"n{length}": {"type": "null"}}}


DOUBLING = {f"a{i}": {"allOf": [{"$ref": f"#/$defs/a{i + 1}"}] * 2} for i in range(40)} | {"a40": {}}
AWFUL = {
    "chain": chain(10_000),
    "groups": {"type": "string", "pattern": "(" * 200_000 + "a" + ")" * 200_000},
    "counts": {"type": "string", "pattern": "(a{1000}){200000}"},
    "automata": {"properties": {f"k{i}": {"pattern": f"a.{{{20 + i}}}$"} for i in range(200)}},
    "masks": {"type": "string", "anyOf": [{"pattern": f"^...{i}$"} for i in range(1000)]},
    "enum": {"enum": [f"value {i}" for i in range(10_000)]},
    "words": {"type": "string", "pattern": r"^(\w+\s?){1,100}$"},
    "anything": {"type": "string", "pattern": "^.{1,255}$"},
    "optional": {"type": "object", "properties": {f"k{i}": {"type": "string"} for i in range(1500)}},
    "check": {"type": "boolean", "not": {"not": {"$ref": "#/$defs/a0"}}, "$defs": DOUBLING},
}
SMALL = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}
ENDLESS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 2000}


def fresh(schema):
    """One that no cache has seen."""
    return schema | {"title": f"number {next(serial)}"}


class Phases:
    """Reads the runtime's log, to learn when the request of a given task enters a phase."""

    def __init__(self):
        self._waits = {}
        structlog.configure(processors=[structlog.contextvars.merge_contextvars, self._hear])

    def _hear(self, _logger, _level, event):
        if event["event"] == "phase began" and (wait := self._waits.pop((event.get("tag"), event["phase"]), None)):
            wait.set()
        raise structlog.DropEvent

    async def start(self, call, phase):
        """The task, once its request has entered `phase`."""
        tag = next(serial)
        entered = self._waits[tag, phase] = asyncio.Event()
        with structlog.contextvars.bound_contextvars(tag=tag):
            task = asyncio.create_task(call)
        await asyncio.wait_for(entered.wait(), 60)
        return task


async def stop(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def beside(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    yield
    assert not any(task.done() for task in tasks), tasks
    await stop(*tasks)


async def keep_streaming(runtime):
    while True:
        async with runtime.stream(PROMPT, output=ENDLESS, max_tokens=200) as stream:
            async for _ in stream:
                pass


async def cancel(runtime, phases, rounds):
    """From the cancel to the caller's going on, beside a running stream."""
    requests = {
        "admission": lambda: (PROMPT, fresh(AWFUL["chain"])),
        "queue": lambda: (PROMPT, fresh(SMALL)),
        "compile": lambda: (PROMPT, fresh(AWFUL["automata"])),
        "prefill": lambda: (f"{next(serial)} " + "word " * 1000, None),
        "decode": lambda: (PROMPT, ENDLESS),
        "delivery": lambda: (PROMPT, fresh(AWFUL["check"])),
    }

    async def call(prompt, output, scope, streamed):
        with scope:
            if not streamed:
                await runtime.generate(prompt, output=output)
                return
            async with runtime.stream(prompt, output=output) as stream:
                async for _ in stream:
                    pass

    async with beside(keep_streaming(runtime)):
        for phase, make in requests.items():
            times = []
            for index in range(rounds * 4):
                ahead = [runtime.generate(PROMPT, output=fresh(AWFUL["automata"]))] if phase == "queue" else []
                ahead = [await phases.start(blocker, "compile") for blocker in ahead]
                scope = anyio.CancelScope()
                task = await phases.start(call(*make(), scope, streamed=index % 4 > 1), phase)
                await asyncio.sleep(random.uniform(0, 0.05))
                assert not task.done(), task
                started = time.perf_counter()
                (task if index % 2 else scope).cancel()
                await asyncio.wait([task])
                times.append(time.perf_counter() - started)
                await stop(*ahead)
                assert runtime.stats().requests <= 1
            print(
                f"cancel in {phase}: median {statistics.median(times) * 1e3:.1f} ms, "
                f"worst {max(times) * 1e3:.1f} ms of {len(times)} (target under 100)"
            )


async def abandoned(runtime, phases, rounds):
    """A new schema's request on a quiet runtime, and straight after 40 that were cancelled in slow work."""

    async def timed():
        started = time.perf_counter()
        await runtime.generate(PROMPT, output=fresh(SMALL))
        return time.perf_counter() - started

    def slow(kind):
        return runtime.generate(f"{next(serial)}. {PROMPT}", output=fresh(AWFUL[kind]))

    async def in_turn(kind, phase):
        for _ in range(40):
            task = await phases.start(slow(kind), phase)
            await asyncio.sleep(0.05)
            await stop(task)

    async def together(kind, phase):
        tasks = [await phases.start(slow(kind), phase), *(asyncio.create_task(slow(kind)) for _ in range(39))]
        await asyncio.sleep(3)
        await stop(*tasks)

    for (kind, phase), pattern in itertools.product([("chain", "compile"), ("masks", "decode")], [in_turn, together]):
        quiet, after, burnt = [], [], []
        for _ in range(max(rounds // 2, 1)):
            quiet.append(await timed())
            await pattern(kind, phase)
            after.append(await timed())
            await asyncio.sleep(0.5)
            burnt.append(await cores_in_use())
        print(
            f"after 40 cancelled in {phase} ({kind}, {pattern.__name__}): quiet {statistics.median(quiet):.2f} s, "
            f"worst added {max(b - a for a, b in zip(quiet, after, strict=True)):+.2f} s (target 2); "
            f"then {max(burnt):.0%} of a core in use"
        )


async def cores_in_use():
    def seconds():
        return sum(sum(process.cpu_times()[:2]) for process in family)

    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = seconds()
    await asyncio.sleep(1)
    return seconds() - before


async def storm(runtime, _phases, rounds):
    """Eight clients send new awful schemas without a pause. Each gives up after 0.1 to 3 seconds."""
    outcomes = Counter()

    async def client(seed):
        rng = random.Random(seed)
        while True:
            try:
                output, timeout = fresh(rng.choice(list(AWFUL.values()))), rng.uniform(0.1, 3)
                outcomes[(await runtime.generate(PROMPT, output=output, timeout=timeout)).finish_reason] += 1
            except maskloop.MaskloopError as error:
                outcomes[type(error).__name__] += 1

    async def gaps(output, *load):
        async with runtime.stream("One, two, three, four,", raw=True, output=output, max_tokens=151) as stream:
            await anext(stream)
            async with beside(*load):
                times = [time.perf_counter() async for _ in stream]
        return [end - start for start, end in itertools.pairwise(times)]

    def percentile(values, rank):
        return statistics.quantiles(values, n=100)[rank - 1] * 1e3

    for name, output in [("free", None), ("constrained", ENDLESS)]:
        busy, stormy = [], []
        for index in range(rounds):
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:  # noqa: ASYNC220
                try:
                    busy += await gaps(output)
                finally:
                    hog.kill()
            stormy += await gaps(output, *(client(index * 8 + number) for number in range(8)))
            await asyncio.sleep(1)
        print(
            f"{name} stream, gap p50 / p99 of {len(stormy)}: "
            f"beside a busy process {percentile(busy, 50):.0f} / {percentile(busy, 99):.0f} ms, "
            f"in the storm {percentile(stormy, 50):.0f} / {percentile(stormy, 99):.0f} ms; "
            f"p99 ratio {percentile(stormy, 99) / percentile(busy, 99):.2f} (target 2)"
        )
    print(f"the storm's own requests: {dict(outcomes)}")


async def main():
    parts = {part.__name__: part for part in (cancel, abandoned, storm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    phases = Phases()
    async with maskloop.Runtime.open(arguments.model) as runtime:
        await runtime.generate(PROMPT, output=SMALL)
        for name, part in parts.items():
            if arguments.only in (None, name):
                await part(runtime, phases, arguments.rounds)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
