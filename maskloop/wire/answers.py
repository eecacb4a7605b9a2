"""Results and chunks as JSON, and the replica that gave them. A result's value is not sent: the client reads it from
the text, with its own types."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from pydantic import TypeAdapter

from maskloop.types import (
    Alternatives,
    CallPiece,
    Chunk,
    Logprob,
    Result,
    ToolCall,
    alternatives,
    with_alternatives,
)
from maskloop.wire import Json

WriteLogprobs = Callable[[Sequence[Logprob]], object]
"""Gives what stands for the list of `write_logprob`'s rows, which may be too long to build at once."""


@dataclass(frozen=True)
class ServedModel:
    name: str
    """This is how one replica was told to find the model, so replicas of one model may differ in it."""
    fingerprint: str
    """See `maskloop.engine.model.fingerprint`."""
    quantize: int | None
    sees_images: bool = False


@dataclass(frozen=True)
class Replica:
    id: str
    """A daemon draws this when it starts."""
    model: ServedModel
    seats: int
    max_requests: int


_RESULT = TypeAdapter[Result[None]](Result[None])
read_replica = TypeAdapter(Replica).validate_python


def write_result(result: Result[Any], write_logprobs: WriteLogprobs) -> Json:
    return {each.name: getattr(result, each.name) for each in fields(result)} | {
        "value": None,
        "logprobs": None if result.logprobs is None else write_logprobs(result.logprobs),
        # The arguments go as text, which keeps a number that is too large for a float.
        "tool_calls": [[call.name, json.dumps(call.arguments), call.id] for call in result.tool_calls],
    }


def read_result(written: Json) -> Result[Any]:
    """The result, with None for its value."""
    return replace(
        _RESULT.validate_python(written | {"logprobs": None, "tool_calls": ()}),
        logprobs=None if written["logprobs"] is None else tuple(map(_read_logprob, written["logprobs"])),
        tool_calls=tuple(ToolCall(name, json.loads(arguments), id_) for name, arguments, id_ in written["tool_calls"]),
    )


def write_chunk(chunk: Chunk, write_logprobs: WriteLogprobs) -> Json:
    texts = {"text": chunk.text, "thinking": chunk.thinking}
    return texts | {"tool_calls": chunk.tool_calls, "logprobs": write_logprobs(chunk.logprobs)}


def read_chunk(written: Json) -> Chunk:
    return Chunk(
        text=written["text"],
        thinking=written["thinking"],
        tool_calls=tuple(CallPiece(**piece) for piece in written["tool_calls"]),
        logprobs=tuple(map(_read_logprob, written["logprobs"])),
    )


def write_logprob(entry: Logprob) -> list[Sequence[object]]:
    """Three parallel lists: the token itself, and then its alternatives. Minus infinity is to be written as null."""
    top = alternatives(entry)
    pieces = [piece.hex() for piece in (entry.bytes, *top.pieces)]
    return [[entry.token, *top.tokens], pieces, [entry.logprob, *top.logprobs]]


def _read_logprob(row: list[list[Any]]) -> Logprob:
    tokens, pieces = row[0], list(map(bytes.fromhex, row[1]))
    logprobs = [-math.inf if each is None else each for each in row[2]]
    entry = Logprob(token=tokens[0], bytes=pieces[0], logprob=logprobs[0])
    return with_alternatives(entry, Alternatives(tokens[1:], pieces[1:], logprobs[1:]))
