"""Whether memory is level over many requests, each with a schema of its own, on the tests' tiny model.

Memory is the program's resident set, plus what each of its other processes holds alone.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import maskloop

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import tiny

MIB = 2**20


def schema(number):
    """Large enough to fill the grammar cache early, and short to answer."""
    return {"title": f"{number} " * 8000, "enum": [number, -number]}


def measure():
    program, others = psutil.Process(), 0
    for child in (children := program.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            others += child.memory_full_info().uss
    return program.memory_info().rss / MIB, others / MIB, len(children), program.num_fds(), program.num_threads()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    total = parser.parse_args().requests

    async def client(numbers):
        for number in numbers:
            if number % 5:
                assert abs((await runtime.generate("go", output=schema(number))).value) == number
                continue
            with suppress(TimeoutError):  # One in five gives up, in whatever phase.
                await runtime.generate("go", output=schema(number), timeout=number % 100 / 500)

    with tempfile.TemporaryDirectory() as folder:
        async with maskloop.Runtime.open(tiny.save(Path(folder))) as runtime:
            print("requests  program MiB  others MiB  cache MiB  processes  files  threads  seconds")
            started, sizes = time.monotonic(), []
            for done in range(total // 10, total + 1, total // 10):
                numbers = iter(range(done - total // 10, done))
                await asyncio.gather(*(client(numbers) for _ in range(8)))
                program, others, *counts = measure()
                sizes.append(program + others)
                cache = runtime.stats().grammar_cache_bytes / MIB
                row = [f"{done:8}", f"{program:11.0f}", f"{others:10.0f}", f"{cache:9.0f}"]
                print(*row, "{:9}  {:5}  {:7}".format(*counts), f"{time.monotonic() - started:7.0f}", sep="  ")
    print(f"memory at the end is {sizes[-1] / sizes[4]:.3f} times that at half way")


if __name__ == "__main__":
    asyncio.run(main())
