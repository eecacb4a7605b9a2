"""A request's images, taken out of its messages. Each leaves a mark in its message's text, so all that arranges
messages moves it with its words. The mark has a secret in it, so no text can pass for an image."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.process import throttle
from maskloop.runtime.intake.messages import is_text_part, joined_parts
from maskloop.types import Prompt

DETAILS = ("low", "auto", "high")
_KINDS = ("image", "image_url", "input_image")
_HOLDERS = ("image", "image_url", "url", "path")
"""The keys under which transformers' and OpenAI's parts hold an image."""


@dataclass(frozen=True)
class Attachment:
    source: object
    """See `maskloop.images.sources`."""
    detail: str | None = None


@dataclass
class Attachments:
    images: list[Attachment] = field(default_factory=list)
    secret: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def mark(self) -> re.Pattern[str]:
        """Its group is the image's index."""
        return re.compile(rf"<{self.secret}:(\d+)>")

    def without_marks(self, text: str) -> str:
        return self.mark.sub("", text) if self.images else text

    def with_parts(self, turn: Any, sources: Sequence[object]) -> Any:
        """Undoes `take` for one message, with these sources in place of the images' own."""

        def part(place: int, piece: str) -> dict[str, object]:
            if place % 2:
                return {"type": "image", "image": sources[int(piece)], "detail": self.images[int(piece)].detail}
            return {"type": "text", "text": piece}

        text = turn.get("content") if self.images and isinstance(turn, dict) else None
        if not (isinstance(text, str) and len(pieces := self.mark.split(text)) > 1):
            return turn
        return turn | {"content": [part(place, piece) for place, piece in enumerate(pieces) if piece]}

    def take(self, prompt: Prompt, images: Sequence[object]) -> Prompt:
        """The prompt with marks for its own images, and for `images`. Those fill the parts that name no image, as in
        transformers, or else go at the start of the user's last message. Raises `ArgumentError`."""
        if isinstance(prompt, str):
            return self._marks(images) + prompt
        if not isinstance(prompt, list | tuple):
            return prompt
        unplaced = list(images)
        turns = [self._turn(index, message, unplaced) for index, message in enumerate(prompt)]
        if unplaced and len(unplaced) < len(images):
            raise ArgumentError(f"there are {len(images)} images, but places for {len(images) - len(unplaced)}")
        if unplaced:
            if (last := next((i for i in reversed(range(len(turns))) if _is_users(turns[i])), None)) is None:
                raise ArgumentError("images go with the user's last message, but there is no such message")
            turns[last] = self._turn(last, {**turns[last], "images": unplaced}, [])
        return turns

    def _turn(self, index: int, message: Any, unplaced: list[object]) -> Any:
        """A message that isn't well formed is left as it is, for `normalised` to report."""
        throttle.spend()
        if not isinstance(message, Mapping):
            return message
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not isinstance(parts, list | tuple) or not (message.get("images") or any(map(_is_image_part, parts))):
            return message
        if message.get("prefix") is True:
            raise ArgumentError(f'message {index} has "prefix", so it starts the answer and can have no image')
        text = self._marks(as_list(message.get("images") or []))
        for are_images, run in groupby(parts, _is_image_part):
            if are_images:
                text += "".join(self._add(_attachment(part, index, unplaced)) for part in run)
            elif all(map(is_text_part, texts := list(run))):
                text += joined_parts(part["text"] for part in texts)
            else:
                return message
        return {key: value for key, value in message.items() if key != "images"} | {"content": text}

    def _marks(self, sources: Sequence[object]) -> str:
        return "".join(self._add(Attachment(source)) for source in sources)

    def _add(self, image: Attachment) -> str:
        if len(self.images) == limits.IMAGES:
            raise ArgumentError(f"the request has more than the limit of {limits.IMAGES} images")
        self.images.append(image)
        return f"<{self.secret}:{len(self.images) - 1}>"


def images_in(prompt: Prompt, images: Sequence[object] = ()) -> list[Attachment]:
    """All that a runtime would read as an image. Raises `ArgumentError`."""
    (found := Attachments()).take(prompt, images)
    return found.images


def as_list(images: object) -> list[object]:
    """One image stands for a list of it."""
    return list(images) if isinstance(images, list | tuple) else [images]


def _is_users(message: object) -> bool:
    return isinstance(message, Mapping) and str(message.get("role")).strip().lower() == "user"


def _is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def _attachment(part: Mapping[str, Any], index: int, unplaced: list[object]) -> Attachment:
    if isinstance(inner := part.get("image_url"), Mapping):
        part = inner
    if (detail := part.get("detail")) not in (None, *DETAILS):
        raise ArgumentError(f'the "detail" of an image in message {index} must be "low", "auto" or "high"')
    source = next((part[key] for key in _HOLDERS if part.get(key) is not None), None)
    if source is None and not unplaced:
        raise ArgumentError(f'an image part of message {index} has no image; write {{"type": "image", "image": ...}}')
    return Attachment(unplaced.pop(0) if source is None else source, detail)
