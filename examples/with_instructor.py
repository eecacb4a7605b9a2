"""Instructor, against `maskloop serve`. Usage: python examples/with_instructor.py [TEXT]"""

import os
import sys

import instructor
from openai import OpenAI
from pydantic import BaseModel


class Order(BaseModel):
    item: str
    quantity: int


os.environ.setdefault("OPENAI_BASE_URL", "http://127.0.0.1:11435/v1")
os.environ.setdefault("OPENAI_API_KEY", "unused")
model = OpenAI().models.list().data[0].id
text = sys.argv[1] if len(sys.argv) > 1 else "Please send 3 lamps."

client = instructor.from_provider(f"openai/{model}")
order = client.create(messages=[{"role": "user", "content": f"Extract the order: {text}"}], response_model=Order)
print(repr(order))
