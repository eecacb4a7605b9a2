"""From a caller's prompt, its tools and its constraint's description to the tokens that the model reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from maskloop import limits
from maskloop.errors import ArgumentError, ConstraintError, ContextError
from maskloop.grammar import protocol
from maskloop.grammar.protocol import Thought, Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools import history
from maskloop.grammar.tools.declarations import Tool, chosen
from maskloop.grammar.tools.formats import FORMATS, PLAIN, TAGGED
from maskloop.grammar.tools.history import Dialect, Message
from maskloop.grammar.tools.offer import Offer
from maskloop.process import throttle
from maskloop.runtime.intake import messages
from maskloop.runtime.intake.options import Options
from maskloop.types import Prompt


class PromptTokenizer(Protocol):
    """What intake needs of `maskloop.engine.model.tokenizer.Tokenizer`, so that a simulation can replace it."""

    vocabulary: protocol.Vocabulary
    longest_token: int
    drops_leading_space: bool

    @property
    def dialect(self) -> Dialect: ...

    @property
    def special_ids(self) -> Mapping[str, int]: ...

    def encode_raw(self, text: str, most: float) -> list[int]: ...

    def encode_exact(self, text: str, most: float) -> list[int] | None: ...

    def encode_chat(
        self, messages: list[Message], tools: Sequence[Message] | None, most: int, *, think: bool, effort: str | None
    ) -> tuple[list[int], Thought | None]: ...


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PromptTokenizer
    context: int

    def encode(
        self,
        prompt: Prompt,
        constraint: Constraint | Unconstrained,
        tools: dict[str, Tool],
        offer: Offer | None,
        options: Options,
    ) -> tuple[list[int], Thought | None]:
        raw, describe, description = options.get("raw", False), options.get("describe"), None
        if isinstance(constraint, Constraint) and (describe or (describe is None and not raw)):
            # Beside tools, a model that doesn't know the answer's shape finds that masks leave it only the calls.
            is_beside_tools = bool(tools) and constraint.spec.kind == "schema"
            description = constraint.description(always=bool(describe) or is_beside_tools)
        if raw:
            return self._encode_raw(prompt, description, options), None
        return self._encode_chat(prompt, description, tools, offer, options)

    def offer(self, tools: dict[str, Tool], answer: Constraint | Unconstrained, options: Options) -> Offer | None:
        """The tools that the model may call, and in which format; or None if it may call none."""
        callable_, required, named = chosen(tools, options.get("tool_choice", "auto"))
        if not callable_:
            return None
        output = answer.spec if isinstance(answer, Constraint) else None
        if output and output.kind != "schema":
            problem = f"tools can be offered beside a JSON Schema, but not beside a {output.kind}"
            raise ConstraintError(f"{problem}; drop one")
        format_ = self.tokenizer.dialect.calls or PLAIN
        if output and not required and FORMATS[format_].is_bare:
            format_ = TAGGED
        form, stop_ids = FORMATS[format_], self.tokenizer.vocabulary.stop_ids
        sample = form.answer + form.write([("", {"a": "", "b": 0})])
        special = self.tokenizer.special_ids.items()
        return Offer(
            format_,
            {name: tool.parameters.spec for name, tool in callable_.items()},
            required,
            most=limits.TOOL_CALLS if options.get("parallel_tool_calls", not named) else 1,
            output=output,
            markers={name: i for name, i in special if name in sample and i not in stop_ids and i < self._width},
        )

    def _encode_raw(self, prompt: Prompt, description: str | None, options: Options) -> list[int]:
        if not isinstance(prompt, str) or "system" in options or options.get("tools") or options.get("think"):
            raise ArgumentError(
                "raw=True skips the chat template, so it takes one string and no system prompt, tools or thinking"
            )
        text = prompt if description is None else f"{description}\n\n{prompt}"
        self._check_text([text], 1)
        return self.tokenizer.encode_raw(text, self.context)

    def _encode_chat(
        self, prompt: Prompt, description: str | None, tools: dict[str, Tool], offer: Offer | None, options: Options
    ) -> tuple[list[int], Thought | None]:
        dialect = self.tokenizer.dialect
        turns = messages.normalised(prompt)
        format_ = offer.format if offer else dialect.calls or PLAIN
        listed = [tool.declaration() for tool in tools.values()] if offer else None
        if listed and not (format_ == dialect.calls and dialect.lists_tools):
            description = "\n\n".join(filter(None, (history.instructions(listed, FORMATS[format_]), description)))
            listed = []
        messages.add_to_system(turns, options.get("system"), description)
        turns = messages.arranged(turns, dialect, offer, lists_tools=bool(listed))
        said = [turn[key] for turn in turns for key in history.SHOWN if key in turn and key != "role"]
        self._check_text(list(messages.texts([said, listed])), len(turns))

        think = options.get("think", False)
        effort = think if isinstance(think, str) and dialect.reads_effort else None
        tokens, thought = self.tokenizer.encode_chat(turns, listed, self.context, think=bool(think), effort=effort)
        if thought and think is not True and not effort:
            budget = limits.THINKING_TOKENS[think] if isinstance(think, str) else think
            thought = replace(thought, budget=budget)
        return tokens, thought

    def _check_text(self, texts: Sequence[str], turns: int) -> None:
        """Refuses what can't fit before the tokenizer spends seconds on it."""
        size = sum(map(len, texts))
        if max(size // self.tokenizer.longest_token, turns) > self.context:
            raise ContextError(
                f"the prompt has {size:,} characters in {turns:,} message(s), far more than fit the "
                f"context of {self.context:,} tokens; shorten the prompt"
            )
        throttle.spend(size // 32 + 16 * turns)
        check_utf8("".join(texts), "the prompt")

    @property
    def _width(self) -> int:
        return len(self.tokenizer.vocabulary.tokens)


def check_utf8(text: str, what: str) -> None:
    """Raises `ArgumentError` if the text has half a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{what} is not valid UTF-8: {error}") from None
