"""Measures images against transformers on torch, in one run, with pictures that tests/support/drawings.py draws.

answers   Greedy answers to ten pictures, beside transformers' in float32.
receipts  A typed total and date from twenty receipts, beside the model's free text for the same questions. Free text
          counts as right if the value can be read anywhere in it. "record" asks for both in one JSON object.
first     Seconds to the first token, for a new picture and for a second question about it. transformers runs in
          --dtype. On a CPU without bfloat16 instructions, float32 is by far the faster.
gaps      A running stream's longest gap while a phone's photo is decoded and encoded, and the time that a cancel takes.

transformers is given the same tiles as maskloop, which at the detail "high" are its own default.
"""

import argparse
import asyncio
import datetime
import re
import statistics
import sys
import time
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from PIL import Image
from pydantic import BaseModel

import maskloop

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import drawings

TOKENS = 40
TOTAL, DATE = "What is the total?", "What is the date?"
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%d %b %Y", "%d %B %Y", "%B %d, %Y", "%d-%m-%Y", "%d.%m.%Y", "%m/%d/%Y"]


class Record(BaseModel):
    date: datetime.date
    total: Decimal


class Peer:
    def __init__(self, model, dtype, detail):
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.processor = AutoProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).eval()
        tiles = {"low": 1, "auto": 2, "high": None}[detail]
        if tiles:  # This is maskloop's limit on a CPU, for a picture whose sides differ by less than half.
            own = self.processor.image_processor
            own.size = type(own.size)(longest_edge=tiles * own.max_image_size["longest_edge"])

    def answer(self, image, question, tokens):
        messages = [
            {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}
        ]
        given = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(self.model.dtype)
        written = self.model.generate(**given, max_new_tokens=tokens, do_sample=False)[0, given["input_ids"].shape[1] :]
        return self.processor.decode(written, skip_special_tokens=True), given["input_ids"].shape[1]


async def answers(runtime, arguments):
    peer, same = Peer(arguments.model, "float32", arguments.detail), 0
    asked = [
        (drawings.receipt(100 + n).image, q)
        for n, q in enumerate([TOTAL, DATE, "Read the text.", "What is it?", TOTAL])
    ]
    asked += [(drawings.shapes(n), "Describe the shapes and their colours.") for n in range(5)]
    for image, question in asked:
        ours = await runtime.generate(question, images=[image], image_detail=arguments.detail, max_tokens=TOKENS)
        theirs, prompt = peer.answer(image, question, TOKENS)
        assert prompt == ours.usage.prompt_tokens
        same += (matches := ours.text.strip() == theirs.strip())
        print(f"  {ours.text!r}" + ("" if matches else f"\n    but transformers: {theirs!r}"), flush=True)
    print(f"answers: {same} of {len(asked)} are the same")


async def receipts(runtime, arguments):
    right = dict.fromkeys([f"{way} {what}" for what in ("total", "date") for way in ("free", "typed", "record")], 0)
    for drawn in map(drawings.receipt, range(arguments.seed, arguments.seed + 20)):
        options = {"images": [drawn.image], "image_detail": arguments.detail, "max_tokens": 60}
        asks = [(TOTAL, None), (TOTAL, Decimal), (DATE, None), (DATE, datetime.date)]
        asks.append(("Give the receipt's date and total as JSON.", Record))
        results = await asyncio.gather(*(runtime.generate(ask, output=output, **options) for ask, output in asks))
        free_total, total, free_date, date, record = (r.value if r.finish_reason == "stop" else r.text for r in results)
        spelt = {drawn.date.strftime(form).lower() for form in DATES}
        found = {
            "free total": drawn.total in map(Decimal, re.findall(r"\d+(?:\.\d+)?", free_total)),
            "typed total": total == drawn.total,
            "record total": getattr(record, "total", None) == drawn.total,
            "free date": any(each in free_date.lower() for each in spelt),
            "typed date": date == drawn.date,
            "record date": getattr(record, "date", None) == drawn.date,
        }
        right = {name: count + found[name] for name, count in right.items()}
        if not all(found.values()):
            print(f"  {drawn.total} {drawn.date}:", *(repr(result.text) for result in results), flush=True)
    print("receipts, of 20:", right)


async def first(runtime, arguments):
    peer = Peer(arguments.model, arguments.dtype, arguments.detail)
    seconds = {name: [] for name in ("new", "second", "second, under another system prompt", "transformers")}
    for seed in range(arguments.rounds + 1):
        # With noise in it, no tile is like another, so each has to be encoded.
        image = Image.blend(drawings.receipt(200 + seed).image, drawings.noise(seed, (480, 640)), 0.05)
        options = {"images": [image], "image_detail": arguments.detail, "max_tokens": 1}
        for name, question, system in zip(seconds, (TOTAL, DATE, DATE), (None, None, "Be brief."), strict=False):
            began = time.perf_counter()
            await runtime.generate(question, system=system, **options)
            seconds[name].append(time.perf_counter() - began)
        began = time.perf_counter()
        peer.answer(image, TOTAL, 1)
        seconds["transformers"].append(time.perf_counter() - began)
    for name, each in seconds.items():
        ratios = sorted(theirs / ours for ours, theirs in zip(each[1:], seconds["transformers"][1:], strict=True))
        sooner = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) times as soon as transformers"
        print(f"first token, {name}: {statistics.median(each[1:]):.2f} s, {sooner}")


async def gaps(runtime, arguments):
    times = []

    async def read():
        async with runtime.stream("Count.", output=maskloop.Regex("([a-z]+ )+!{9000}"), max_tokens=6000) as stream:
            async for _ in stream:
                times.append(time.perf_counter())

    photos = [drawings.saved(drawings.noise(n, (504, 378)).resize((4032, 3024)), "JPEG") for n in range(2)]
    reading = asyncio.create_task(read())
    await asyncio.sleep(3)
    start, began = len(times), time.perf_counter()
    await runtime.generate(TOTAL, images=photos[:1], image_detail=arguments.detail, max_tokens=1)
    took, end = time.perf_counter() - began, len(times)
    assert not reading.done(), "the stream ended too soon"
    reading.cancel()
    for name, stamps in (("before", times[:start]), ("meanwhile", times[start - 1 : end])):
        each = [later - earlier for earlier, later in pairwise(stamps)]
        print(f"gaps {name}: median {statistics.median(each) * 1e3:.0f} ms, longest {max(each) * 1e3:.0f} ms")
    print(f"the photo's first token, beside that stream: {took:.1f} s")

    asking = asyncio.create_task(runtime.generate(TOTAL, images=photos[1:], image_detail=arguments.detail))
    await asyncio.sleep(1)
    began = time.perf_counter()
    assert asking.cancel(), "the photo was encoded too soon"
    await runtime.generate("Hi", max_tokens=1)
    print(f"from a cancel in the tower to another request's answer: {(time.perf_counter() - began) * 1e3:.0f} ms")


PARTS = {part.__name__: part for part in (answers, receipts, first, gaps)}


async def measure(arguments):
    for part in arguments.parts or PARTS:
        async with maskloop.Runtime.open(arguments.model) as runtime:
            await PARTS[part](runtime, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--detail", choices=["low", "auto", "high"], default="auto")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the first receipt")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
