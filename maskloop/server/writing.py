"""Replies as JSON, a piece at a time. With logprobs, one reply can be hundreds of megabytes."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from maskloop import limits
from maskloop.server.bodies import Json
from maskloop.types import Logprob, alternatives

T = TypeVar("T")

_MARKER = secrets.token_hex(16)
"""Holds a long array's place. It is never sent, so no text can hold it."""
_WRITTEN_MARKER = to_json(_MARKER)


class LongArray(Generic[T]):
    """Stands for an array in a reply. Each item is turned into JSON only when its turn comes to be sent."""

    def __init__(self, items: Sequence[T], write: Callable[[T], bytes]) -> None:
        self.items = items
        self.write = write


def one_line(value: object, fallback: Callable[[Any], object] | None = None) -> bytes:
    """In ASCII, since clients also split lines at U+2028 and U+0085."""
    return to_json(value, ensure_ascii=True, inf_nan_mode="null", fallback=fallback)


def parts(event: Json) -> Iterator[bytes]:
    """They join to one line."""
    arrays: list[LongArray[object]] = []

    def put_off(array: LongArray[object]) -> str:
        arrays.append(array)
        return _MARKER

    first, *rest = one_line(event, put_off).split(_WRITTEN_MARKER)
    yield first
    for array, after in zip(arrays, rest, strict=True):
        yield b"["
        for index, item in enumerate(array.items):
            yield b"," * bool(index) + array.write(item)
        yield b"]" + after


def pieces(small: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces that are each worth a write."""
    held = bytearray()
    for part in small:
        held += part
        if len(held) >= limits.REPLY_PIECE_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)


def logprobs(entries: Sequence[Logprob]) -> LongArray[Logprob]:
    """As OpenAI and Ollama both write them."""
    return LongArray(tuple(entries), _logprob)


def _logprob(entry: Logprob) -> bytes:
    top = alternatives(entry)
    own, *others = one_line([entry.logprob, *top.logprobs])[1:-1].split(b",")
    listed = b",".join(_template(piece) % number + b"}" for piece, number in zip(top.pieces, others, strict=True))
    return b'%s,"top_logprobs":[%s]}' % (_template(entry.bytes) % own, listed)


@lru_cache(limits.WRITTEN_TOKENS)
def _template(piece: bytes) -> bytes:
    """A token's object, with a place for its logprob, and without the closing brace."""
    text = one_line(piece.decode(errors="replace")).replace(b"%", b"%%")
    return b'{"token":%s,"logprob":%%s,"bytes":%s' % (text, one_line(list(piece)))
