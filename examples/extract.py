"""Extract typed records from several texts at once. Usage: python examples/extract.py [MODEL]"""

import asyncio
import sys

from pydantic import BaseModel

import maskloop


class Order(BaseModel):
    item: str
    quantity: int


TEXTS = {
    "first": "Please send 3 lamps.",
    "second": "We need 12 chairs by Friday.",
    "third": "I would like 2 desks.",
}


async def main(model: str | None) -> None:
    prompts = {key: f"Extract the order as JSON.\n\n{text}" for key, text in TEXTS.items()}
    async with maskloop.Runtime.open(model) as runtime:
        async for key, outcome in runtime.generate_many(prompts, output=Order, max_tokens=100):
            if isinstance(outcome, maskloop.MaskloopError):
                print(key, "failed:", outcome)
            else:
                print(key, repr(outcome.value))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else None))
