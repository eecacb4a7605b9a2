"""From a caller's prompt and options to a job that the actors can run. It may be slow: call it off the loop."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from maskloop import pace
from maskloop.errors import ArgumentError, ContextError
from maskloop.grammar.constraint import Constraint, resolve
from maskloop.protocols import GrammarPending, GrammarSpec, RowSpec, Sampling, Unconstrained, Vocabulary
from maskloop.runtime.options import Options
from maskloop.runtime.threads import run_apart
from maskloop.sizing.context import answer_room
from maskloop.types import Prompt

Message = dict[str, Any]


class Tokenizer(Protocol):
    """See `maskloop.engine.tokenizer`."""

    vocabulary: Vocabulary
    longest_token: int
    drops_leading_space: bool

    @property
    def special_ids(self) -> Mapping[str, int]: ...

    def encode_raw(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[Message]) -> list[int]: ...


@dataclass(frozen=True)
class Job:
    row: RowSpec
    constraint: Constraint | Unconstrained

    @property
    def grammar(self) -> GrammarSpec | Unconstrained:
        return self.constraint.spec if isinstance(self.constraint, Constraint) else self.constraint

    async def value(self, text: str) -> Any:
        assert isinstance(self.constraint, Constraint)
        if self.constraint.adapter is None:
            return self.constraint.value(text)
        # The caller's own validators may block.
        return await run_apart(partial(copy_context().run, self.constraint.value, text))


@dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer
    context: int

    def prepare(self, prompt: Prompt, output: object, options: Options) -> Job:
        """Raises `ArgumentError`, `ConstraintError` or `ContextError`."""
        constraint = Unconstrained() if output is None else resolve(output)
        raw, describe = options.get("raw", False), options.get("describe")
        description = None
        if isinstance(constraint, Constraint) and (describe or (describe is None and not raw)):
            description = constraint.description(always=bool(describe))
        encode = self._encode_raw if raw else self._encode_chat
        tokens = encode(prompt, options.get("system"), description)
        if not tokens:
            raise ArgumentError("the prompt is empty")
        if max(tokens) >= self._width:
            raise ArgumentError(f"the prompt holds token {max(tokens)}, which the tokenizer has but the model lacks")

        # A special token has no text for a stop string to match, so it stops the answer by its id.
        stops, special = options.get("stop") or (), self.tokenizer.special_ids
        free = isinstance(constraint, Unconstrained)
        row = RowSpec(
            prompt=tuple(tokens),
            max_tokens=answer_room(self.context, len(tokens), options.get("max_tokens")),
            asked_tokens=options.get("max_tokens"),
            guide=Unconstrained() if free else GrammarPending(),
            sampling=self._sampling(options),
            stop_strings=tuple(stops),
            stop_ids=frozenset(special[stop] for stop in stops if special.get(stop, self._width) < self._width),
            drop_leading_space=free and not raw and self.tokenizer.drops_leading_space,
        )
        return Job(row, constraint)

    @property
    def _width(self) -> int:
        return len(self.tokenizer.vocabulary.tokens)

    def _encode_raw(self, prompt: Prompt, system: str | None, description: str | None) -> list[int]:
        if not isinstance(prompt, str) or system is not None:
            raise ArgumentError("raw=True skips the chat template, so it takes one string and no system prompt")
        text = prompt if description is None else f"{description}\n\n{prompt}"
        self._check_text([text])
        return self.tokenizer.encode_raw(text)

    def _encode_chat(self, prompt: Prompt, system: str | None, description: str | None) -> list[int]:
        messages = _messages(prompt)
        if system is not None or description is not None:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0]["content"] = "\n\n".join(filter(None, (system, messages[0]["content"], description)))
        self._check_text([message["content"] for message in messages])
        return self.tokenizer.encode_chat(messages)

    def _check_text(self, texts: Sequence[str]) -> None:
        """Refuses what can't fit before the tokenizer spends seconds on it."""
        size = sum(map(len, texts))
        if max(size // self.tokenizer.longest_token, len(texts)) > self.context:
            raise ContextError(
                f"the prompt has {size:,} characters in {len(texts):,} message(s), far more than fit the "
                f"context of {self.context:,} tokens; shorten the prompt"
            )
        pace.spend(size // 32 + 16 * len(texts))
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the prompt is not valid UTF-8: {error}") from None

    def _sampling(self, options: Options) -> Sampling:
        for token in options.get("logit_bias") or ():
            if not 0 <= token < self._width:
                raise ArgumentError(f"logit_bias names token {token}, but ids run from 0 to {self._width - 1}")
        names = {field.name for field in dataclasses.fields(Sampling)}
        given: dict[str, Any] = {name: value for name, value in options.items() if name in names}
        given["seed"] = given.get("seed", secrets.randbits(64)) % 2**64
        return Sampling(**given)


def snapshot(prompt: Prompt) -> Prompt:
    """A copy to read later, on another thread, whatever the caller does with its messages meanwhile."""
    if not isinstance(prompt, list | tuple):
        return prompt
    return [dict(message) if isinstance(message, Mapping) else message for message in prompt]


def _messages(prompt: object) -> list[Message]:
    """Copies, each with a role and one string of content."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise ArgumentError(f"the prompt must be a string or a non-empty list of messages, not {prompt!r:.60}")
    messages = []
    for index, message in enumerate(prompt):
        pace.spend()
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f'message {index} must be a dict with a "role" and a "content"')
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise ArgumentError(f'the "content" of message {index} must be a string or a list of text parts')
        messages.append({**message, "content": content})
    return messages


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
