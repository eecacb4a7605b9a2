"""Calls of every kind for the model of `daemons.save_model`, by which a connection is compared with a runtime."""

import datetime
import math
import re
from decimal import Decimal
from types import MappingProxyType
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

import maskloop
from maskloop import Choice, Gbnf, Json, JsonSchema, Lark, Regex, StructuralTag, ToolCall
from tests.support.daemons import CALLS, ENDLESS, PROSE, THINKS
from tests.support.tiny import token


class Invoice(BaseModel):
    """What is owed."""

    total: Decimal = Field(gt=0, lt=1, decimal_places=20, description="In euros")
    due: datetime.date
    code: str = Field(pattern="^[[:upper:]]{2}$")
    id: Literal[10**30]


class Refund(BaseModel):
    """Pays money back."""

    amount: Literal[7]


class Cited(BaseModel):
    words: maskloop.Quote


def weather(city: Literal["Oslo"], days: Annotated[int, Field(ge=1, le=7)] = 1):
    """The forecast.

    Args:
        city: Where it is for.
    """


def reject(value):
    raise ValueError("not this one")


class Rejected(BaseModel):
    flag: Annotated[bool, AfterValidator(reject)]


UNSORTED = {"properties": {"z": {"type": "boolean"}, "a": {"const": None}}, "required": ["z", "a"], "type": "object"}
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "json_schema", "json_schema": UNSORTED}, "end": "</a>"}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "é\u2028😀"}], "mine": object()},
    MappingProxyType({"role": "user", "content": "Go."}),
    {"role": "assistant", "content": None, "tool_calls": [ToolCall("weather", {"city": "Oslo"}, "1")]},
    {"role": "tool", "content": PROSE, "tool_call_id": "1"},
]
SAMPLING = {"temperature": 30, "seed": -(2**70), "top_k": 50, "top_p": 0.99, "min_p": 0.001, "max_tokens": 9}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 9, "frequency_penalty": 9, "penalty_window": 3}

ANSWERED = {
    "prose": (PROSE, {}),
    "no thinking unless asked": (THINKS, {"max_tokens": 4}),
    "thinking": (THINKS, {"think": True}),
    "a thinking budget": (THINKS, {"think": 1, "output": bool}),
    "raw": (PROSE, {"raw": True, "stop": "cd", "cache_salt": "mine", "timeout": 60}),
    "history": (HISTORY, {"system": "Be brief.", "tools": [weather], "tool_choice": "none"}),
    "sampling": (ENDLESS, SAMPLING),
    "penalties": (ENDLESS, PENALTIES | {"max_tokens": 9}),
    "a small context": (ENDLESS, {"context": 20}),
    "logprobs": (PROSE, {"logprobs": 3, "logit_bias": {token("ab"): -math.inf, 200: 40}, "max_tokens": 3}),
    "masked logprobs": (PROSE, {"logprobs": 5, "output": Regex("ab|é")}),
    "a type": (PROSE, {"output": Invoice, "confidence": True, "logit_bias": {token("7"): 50}}),
    "not described": (PROSE, {"output": Invoice, "describe": False, "max_tokens": 5}),
    "described": (PROSE, {"output": tuple[bool, None], "describe": True}),
    "a schema's order": (PROSE, {"output": UNSORTED}),
    "layout": (PROSE, {"output": JsonSchema(UNSORTED, whitespace="flexible"), "logit_bias": {10: 50}, "max_tokens": 9}),
    "other keys": (PROSE, {"output": JsonSchema(UNSORTED, extra_keys=True), "logit_bias": {44: 50}, "max_tokens": 30}),
    "any JSON": (PROSE, {"output": Json(), "max_tokens": 20}),
    "closed": (ENDLESS, {"output": str, "max_tokens": 6, "on_limit": "close", "logit_bias": {token("z"): 50}}),
    "a choice": (PROSE, {"output": Choice({"z": "the last", "abcd": None}), "confidence": True}),
    "a quote": (PROSE, {"output": Cited, "source": 'é😀 "abcd"\r\n z', "confidence": True}),
    "a quote of the prompt": (f"7 {PROSE}", {"output": maskloop.Quote}),
    "flags": (PROSE, {"output": Regex(re.compile("ABCD", re.IGNORECASE))}),
    "GBNF": (PROSE, {"output": Gbnf('root ::= "ab" [x-y]')}),
    "Lark": (PROSE, {"output": Lark('start: "ab" /[x-y]/')}),
    "a tag": (PROSE, {"output": StructuralTag({"type": "structural_tag", "format": TAG}), "max_tokens": 12}),
    "a function": (CALLS, {"tools": [weather, Refund], "tool_choice": weather}),
    "a class": (CALLS, {"tools": [Refund], "tool_choice": "required", "parallel_tool_calls": False}),
    "a declared tool": (CALLS, {"tools": [{"name": "auto", "parameters": UNSORTED}], "tool_choice": {"name": "auto"}}),
    "a tool or an answer": (PROSE, {"tools": [weather], "output": UNSORTED, "parallel_tool_calls": False}),
}

REFUSED = {
    "a misspelt option": (PROSE, {"max_token": 1}),
    "an option's range": (PROSE, {"temperature": -1}),
    "a token's range": (PROSE, {"logit_bias": {10**6: 1}}),
    "no messages": ([], {}),
    "raw messages": ([{"role": "user", "content": PROSE}], {"raw": True}),
    "an argument that is not JSON": (
        [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"day": datetime.date(2020, 1, 1)}}]}],
        {},
    ),
    "no constraint": (PROSE, {"output": "yes|no"}),
    "a bad regex": (PROSE, {"output": Regex("(")}),
    "a bad schema": (PROSE, {"output": {"enum": []}}),
    "an unknown tool": (PROSE, {"tools": [weather], "tool_choice": Refund}),
    "no room": (PROSE * 30, {"context": 20}),
    "too few tokens": (PROSE, {"output": Invoice, "max_tokens": 2, "on_limit": "close"}),
    "the server's check": (PROSE, {"output": {"enum": [[1, 1]], "uniqueItems": True}}),
    "a validator": (PROSE, {"output": Rejected}),
    "a tool's validator": (CALLS, {"tools": [Rejected], "tool_choice": Rejected}),
    "a timeout": (ENDLESS, {"timeout": 0}),
}


def outcome(call, *arguments, **options):
    """What a call returns, or all that a caller can tell of its error."""
    try:
        return call(*arguments, **options)
    except (maskloop.MaskloopError, TypeError) as error:
        return type(error), str(error), getattr(error, "text", None)


def streamed(llm, prompt, **options):
    """A stream's result and what its chunks add up to. Where they are cut depends on the batch."""
    with llm.stream(prompt, **options) as stream:
        chunks = list(stream)
    return (
        stream.result,
        "".join(chunk.text for chunk in chunks),
        "".join(chunk.thinking for chunk in chunks),
        "".join(piece.arguments for chunk in chunks for piece in chunk.tool_calls),
        [entry for chunk in chunks for entry in chunk.logprobs],
        [chunk.partial for chunk in chunks if chunk.text][-1:],
    )


def every_way(llm, prompt, options):
    return {
        "generate": outcome(llm.generate, prompt, **options),
        "stream": outcome(streamed, llm, prompt, **options),
        "count_tokens": outcome(llm.count_tokens, prompt, **options),
    }
