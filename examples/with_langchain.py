"""LangChain, against both APIs of `maskloop serve`. Usage: python examples/with_langchain.py [TEXT]"""

import os
import sys

from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic import BaseModel


class Order(BaseModel):
    item: str
    quantity: int


os.environ.setdefault("OPENAI_BASE_URL", "http://127.0.0.1:11435/v1")
os.environ.setdefault("OPENAI_API_KEY", "unused")
os.environ.setdefault("OLLAMA_HOST", "http://127.0.0.1:11435")
model = OpenAI().models.list().data[0].id
text = sys.argv[1] if len(sys.argv) > 1 else "Please send 3 lamps."

for chat in (ChatOpenAI(model=model), ChatOllama(model=model)):
    print(repr(chat.with_structured_output(Order).invoke(f"Extract the order: {text}")))
