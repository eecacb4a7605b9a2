"""From Anthropic's messages, whose content is a list of blocks, to the runtime's turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, TypeVar

from maskloop.runtime.intake.messages import joined_parts
from maskloop.server import images
from maskloop.server.anthropic.signatures import thinking_in
from maskloop.server.bodies import BodyPart, Items, Json, given
from maskloop.server.faults import invalid
from maskloop.server.openai.requests import Effort

T = TypeVar("T")

_READABLE = ("text", "image", "document", "search_result")
_KINDS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*_READABLE, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_JSON_TYPES = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}
_BILLING = "x-anthropic-billing-header:"


@dataclass(slots=True)
class Block:
    """One object of a request, and its place there. Reading a field of the wrong type raises `HttpError`."""

    fields: Json
    place: str

    @property
    def kind(self) -> str:
        kind = self.fields.get("type")
        return kind if isinstance(kind, str) else self.required("type", str)

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.optional(name, kind)) is None:
            raise invalid(f"{self.place}.{name}", "is required")
        return value

    def optional(self, name: str, kind: type[T]) -> T | None:
        if (value := self.fields.get(name)) is not None and not isinstance(value, kind):
            raise invalid(f"{self.place}.{name}", f"must be {_JSON_TYPES[kind]}")
        return value

    def part(self, name: str) -> "Block":
        return Block(self.required(name, dict), f"{self.place}.{name}")

    def content(self, *kinds: str) -> list["Block"]:
        return read_blocks(self.fields.get("content"), f"{self.place}.content", kinds)


def read_blocks(content: Any, place: str, kinds: Sequence[str]) -> list[Block]:
    """The blocks of some content, each of one of these `kinds`. A string stands for one block of text."""
    content = [{"type": "text", "text": content}] if isinstance(content, str) else [] if content is None else content
    if not isinstance(content, list) or not all(isinstance(fields, dict) for fields in content):
        raise invalid(place, "must be a string or a list of blocks")
    blocks = [Block(fields, f"{place}.{index}") for index, fields in enumerate(content)]
    for block in blocks:
        if block.kind not in kinds:
            raise invalid(f"{block.place}.type", f"is {block.kind!r:.60}, but here it must be {' or '.join(kinds)}")
    return blocks


class TurnConfig(BodyPart):
    effort: Effort | None = None


class AnthropicMessage(BodyPart):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def blocks(self, index: int) -> list[Block]:
        if self.content is None and self.role != "system":
            raise invalid(f"messages.{index}.content", "is required")
        return read_blocks(self.content, f"messages.{index}.content", _KINDS[self.role])


def system_prompt(system: str | list[Json] | None) -> str | None:
    """Claude Code's billing line is not for the model. It varies, so it would keep the rest from being cached."""
    texts = map(_text, read_blocks(system, "system", ["text"]))
    return joined_parts(text for text in texts if not text.startswith(_BILLING) or "\n" in text.strip()) or None


def turns_of(messages: Sequence[AnthropicMessage]) -> list[Json]:
    """If the last message is the assistant's, the model is to continue it."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    turns: list[Json] = []
    for index, message in enumerate(messages):
        blocks = message.blocks(index)
        if message.role == "user":
            turns += _user_turns(blocks)
        elif message.role == "assistant":
            turns.append(_assistant_turn(blocks))
        elif (text := _said(blocks)) and not (message.clear_at == "next_user_message" and index < last_user):
            turns.append({"role": "system", "content": text})
    if messages[-1].role == "assistant":
        turns[-1]["prefix"] = True
    return turns


def _user_turns(blocks: list[Block]) -> Iterator[Json]:
    if not blocks:
        yield {"role": "user", "content": ""}
    for are_results, run in groupby(blocks, lambda block: block.kind == "tool_result"):
        if are_results:
            yield from map(_result_turn, run)
        else:
            yield {"role": "user", "content": images.joined(map(_piece, run))}


def _result_turn(result: Block) -> Json:
    """Chat templates have no flag for a call that failed, so the text says it."""
    if (status := result.optional("status", str)) not in (None, "completed", "failed"):
        raise invalid(
            f"{result.place}.status", 'must be "completed" or "failed"; send a result once its call has ended'
        )
    content = images.joined(map(_piece, result.content(*_READABLE, "tool_reference")))
    if result.optional("is_error", bool) or status == "failed":
        content = f"Error: {content}" if isinstance(content, str) else images.joined(["Error:", content])
    return {"role": "tool", "tool_call_id": result.required("tool_use_id", str), "content": content}


def _assistant_turn(blocks: list[Block]) -> Json:
    """Only the model that wrote redacted thinking can read it, so that is left out."""
    thinking = joined_parts(
        block.optional("thinking", str) or thinking_in(block.optional("signature", str) or "")
        for block in blocks
        if block.kind == "thinking"
    )
    calls = [
        {"id": use.required("id", str), "name": use.required("name", str), "arguments": use.required("input", dict)}
        for use in blocks
        if use.kind == "tool_use"
    ]
    return given(role="assistant", content=_said(blocks), thinking=thinking or None, tool_calls=calls or None)


def _said(blocks: list[Block]) -> str:
    return joined_parts(_text(block) for block in blocks if block.kind == "text")


def _piece(block: Block) -> str | Json:
    if block.kind != "image":
        return _text(block)
    if (source := block.part("source")).kind != "base64":
        raise invalid(source.place, 'must be of the type "base64"; the server fetches no URL and keeps no files')
    return images.from_url(images.as_url(source.required("data", str)), source.place)


def _text(block: Block) -> str:
    """What the model reads for a block of text, a document, a search result or a reference to a tool."""
    if block.kind == "text":
        return block.required("text", str)
    if block.kind == "tool_reference":
        return f"The tool {block.required('tool_name', str)} is now available."
    if (block.optional("citations", dict) or {}).get("enabled"):
        raise invalid(f"{block.place}.citations", 'are not supported; for quotes, use a schema with "x-quote"')
    title = block.optional("title", str) or ""
    if block.kind == "search_result":
        return joined_parts([title, block.required("source", str), _said(block.content("text"))])
    source = block.part("source")
    if source.kind not in ("text", "content"):
        raise invalid(source.place, f"is of the type {source.kind!r:.60}, but only text is supported; send its text")
    body = source.required("data", str) if source.kind == "text" else _said(source.content("text"))
    return joined_parts([title, block.optional("context", str) or "", body])
