"""How fast a file of prompts is answered here, relative to another checkout, with the default settings.

FILE has a JSON object on each line, with `prompt` and `schema`. Each version has its own process, and they take turns
on each group of rows. Every load answers every row once, so each pays for its prompt and its compile.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from defaults import MODEL

import maskloop

MAX_TOKENS = 256


async def serve(model):
    async with maskloop.Runtime.open(model) as runtime:
        await runtime.generate("Say yes.", output=bool)
        print(json.dumps(maskloop.__file__), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            started = time.perf_counter()
            asks = (
                runtime.generate(row["prompt"], output=row["schema"], max_tokens=MAX_TOKENS) for row in json.loads(line)
            )
            passes = sum(result.usage.forward_passes for result in await asyncio.gather(*asks))
            print(json.dumps([time.perf_counter() - started, passes]), flush=True)


def start(checkout, arguments):
    command = [
        sys.executable,
        __file__,
        str(arguments.file.resolve()),
        str(checkout),
        "--model",
        arguments.model,
        "--serve",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, **pipes)
    assert Path(json.loads(process.stdout.readline())).is_relative_to(checkout)
    return process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("other", type=Path, help="a checkout, with its kernel built in place")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        asyncio.run(serve(arguments.model))
        return

    rows = [json.loads(line) for line in arguments.file.read_text().splitlines() if line.strip()]
    checkouts = [Path(__file__).resolve().parents[1], arguments.other.resolve()]
    print("| Clients | Speed against the other | Seconds here / there | Passes here / there |\n|---|---|---|---|")
    for clients in arguments.clients:
        with ExitStack() as stack:
            totals = {stack.enter_context(start(checkout, arguments)): [0, 0] for checkout in checkouts}
            for turn, first in enumerate(range(0, len(rows), clients)):
                for process in list(totals)[:: -1 if turn % 2 else 1]:
                    print(json.dumps(rows[first : first + clients]), file=process.stdin, flush=True)
                    totals[process] = list(
                        map(sum, zip(totals[process], json.loads(process.stdout.readline()), strict=True))
                    )
        (ours, our_passes), (theirs, their_passes) = totals.values()
        print(
            f"| {clients} | {theirs / ours:.2f} | {ours:.1f} / {theirs:.1f} | {our_passes} / {their_passes} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
