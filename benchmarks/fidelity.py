"""Measures whether constrained answers are true. All are greedy.

Each FILE has a JSON object on each line, and its keys say what is measured:

    prompt, schema, expected   fields right, by contender; which values are overruled; and lists in each layout
    text, date, total          typed dates and totals, against the same fields as strings; and what a search costs
    text, label                a choice's answer, against its likeliest option and against classify
    text, labels               classify with many=True, against a list of the labels as the output
"""

import argparse
import asyncio
import json
from pathlib import Path

from defaults import MODEL
from meaning import extraction, intents, lists, overruling, receipts

import maskloop


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="*")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantize", type=int, choices=(8, 4))
    parser.add_argument("--llama", metavar="URL", help="a llama-server with the same model; left out if not given")
    contenders = [*extraction.SETTINGS, *extraction.PEERS]
    parser.add_argument("--contenders", nargs="*", choices=contenders, default=contenders)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--wrong", action="store_true", help="print each answer that has a wrong field")
    parser.add_argument("--doubts", action="store_true", help="also say how often doubted fields are wrong")
    parser.add_argument("--overruled", action="store_true", help="also say how well `overruled` finds bent values")
    parser.add_argument("--lists", action="store_true", help="also count the items of lists, which needs no file")
    parser.add_argument("--instructions", help="for classify, and the system prompt of what it is compared with")
    parser.add_argument("--examples", type=int, default=0, help="give classify this many first rows, and test the rest")
    arguments = parser.parse_args()

    async with maskloop.Runtime.open(arguments.model, quantize=arguments.quantize) as runtime:
        for file in arguments.files:
            rows = [json.loads(line) for line in file.read_text().splitlines() if line.strip()]
            print(f"\n{file.name}, {len(rows)} rows\n")
            if "schema" in rows[0]:
                await extraction.run(runtime, rows, arguments)
                if arguments.overruled:
                    await overruling.run(runtime, rows, arguments)
            elif "labels" in rows[0]:
                await intents.run_many(runtime, rows, arguments)
            else:
                await (intents if "label" in rows[0] else receipts).run(runtime, rows, arguments)
        if arguments.lists:
            await lists.run(runtime, arguments)


if __name__ == "__main__":
    asyncio.run(main())
