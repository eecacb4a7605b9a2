"""Pydantic AI, against `maskloop serve`. Usage: python examples/with_pydantic_ai.py [TEXT]"""

import os
import sys

from openai import OpenAI
from pydantic import BaseModel
from pydantic_ai import Agent


class Order(BaseModel):
    item: str
    quantity: int


os.environ.setdefault("OPENAI_BASE_URL", "http://127.0.0.1:11435/v1")
os.environ.setdefault("OPENAI_API_KEY", "unused")
model = OpenAI().models.list().data[0].id
text = sys.argv[1] if len(sys.argv) > 1 else "Please send 3 lamps."

agent = Agent(f"openai:{model}", output_type=Order)
print(repr(agent.run_sync(f"Extract the order: {text}").output))
