"""From a caller's prompt, its tools and its constraint's description to the tokens that the model reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from maskloop import limits
from maskloop.errors import ArgumentError, ConstraintError, ContextError
from maskloop.grammar import protocol
from maskloop.grammar.compile.schema.documents import RULES
from maskloop.grammar.protocol import GrammarSpec, Thought, Unconstrained
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools import history
from maskloop.grammar.tools.declarations import Tool, chosen
from maskloop.grammar.tools.formats import FORMATS, PLAIN, TAGGED, CallFormat
from maskloop.grammar.tools.history import Dialect, Message
from maskloop.grammar.tools.offer import Offer
from maskloop.images.vision import ImageWriter
from maskloop.process import throttle
from maskloop.runtime.intake import messages
from maskloop.runtime.intake.images import PromptImages
from maskloop.runtime.intake.options import Options
from maskloop.runtime.intake.variables import template_variables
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
        self,
        messages: list[Message],
        tools: Sequence[Message] | None,
        variables: dict[str, Any],
        most: int,
        *,
        think: bool,
        images: ImageWriter | None,
    ) -> tuple[list[int], Thought | None]: ...


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PromptTokenizer
    context: int
    images: PromptImages | None = None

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
            description = constraint.description(always=bool(describe) or is_beside_tools, spaced=is_beside_tools)
        if raw:
            return self._encode_raw(prompt, description, options), None
        tokens, thought = self._encode_chat(prompt, description, tools, offer, options)
        # Thinking that nobody asked for is cut short. Where a grammar shapes the whole reply, it can't even begin.
        is_shaped = isinstance(constraint, Constraint) or (offer is not None and offer.required)
        return tokens, None if thought and thought.budget == 0 and is_shaped else thought

    def offer(self, tools: dict[str, Tool], answer: Constraint | Unconstrained, options: Options) -> Offer | None:
        """The tools that the model may call, and in which format; or None if it may call none."""
        callable_, required, named = chosen(tools, options.get("tool_choice", "auto"))
        if not callable_:
            return None
        output = answer.spec if isinstance(answer, Constraint) else None
        if output and output.kind != "schema":
            problem = f"tools can be offered beside a JSON Schema, but not beside a {output.kind}"
            raise ConstraintError(f"{problem}; drop one")
        form = self.tokenizer.dialect.calls or FORMATS[PLAIN]
        is_own = self.tokenizer.dialect.calls is not None
        if output and not required and form.is_bare and not (is_own and _starts_unlike(output, form)):
            form = FORMATS[TAGGED]
        specs = {name: tool.parameters.spec for name, tool in callable_.items()}
        special, stop_ids, text = self.tokenizer.special_ids.items(), self.tokenizer.vocabulary.stop_ids, form.text
        return Offer(
            form,
            {name: replace(spec, whitespace="flexible") for name, spec in specs.items()} if form.flexible else specs,
            required,
            most=limits.TOOL_CALLS if options.get("parallel_tool_calls", not named) else 1,
            output=output,
            markers={name: i for name, i in special if name in text and i not in stop_ids and i < self._width},
        )

    def _encode_raw(self, prompt: Prompt, description: str | None, options: Options) -> list[int]:
        if not isinstance(prompt, str) or "system" in options or options.get("tools") or options.get("think"):
            raise ArgumentError(
                "raw=True skips the chat template, so it takes one string and no system prompt, tools or thinking"
            )
        if options.get("chat_template_kwargs"):
            raise ArgumentError("raw=True skips the chat template, so it takes no chat_template_kwargs; drop one")
        text = prompt if description is None else f"{description}\n\n{prompt}"
        self._check_text([text], 1)
        return self.tokenizer.encode_raw(self.images.in_raw(text) if self.images else text, self.context)

    def _encode_chat(
        self, prompt: Prompt, description: str | None, tools: dict[str, Tool], offer: Offer | None, options: Options
    ) -> tuple[list[int], Thought | None]:
        dialect = self.tokenizer.dialect
        turns = messages.normalised(prompt)
        listed = [tool.declaration() for tool in tools.values()] if offer else None
        if offer and listed and not (offer.form == dialect.calls and dialect.lists_tools):
            description = "\n\n".join(filter(None, (history.instructions(listed, offer.form), description)))
            listed = []
        messages.add_to_system(turns, options.get("system"), description)
        turns = messages.arranged(turns, dialect, offer, lists_tools=bool(listed))
        think, variables = template_variables(options)
        said = [turn[key] for turn in turns for key in history.SHOWN if key in turn and key != "role"]
        self._check_text(list(messages.texts([said, listed])), len(turns))

        if is_effort := isinstance(think, str) and dialect.reads_effort:
            variables["reasoning_effort"] = think
        tokens, thought = self.tokenizer.encode_chat(
            turns, listed, variables, self.context, think=bool(think), images=self.images
        )
        if thought and think and think is not True and not is_effort:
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


def _starts_unlike(output: GrammarSpec, form: CallFormat) -> bool:
    """Whether no answer can start as a call does, in a format whose calls have no mark. If in doubt, it says no."""
    root = json.loads(output.text)
    if not isinstance(root, dict) or root.get("type") != "object":
        return False
    if form.leads.startswith("["):
        return True
    only_lists_keys = root.keys() & RULES <= {"type", "properties", "required", "additionalProperties"}
    is_closed = only_lists_keys and root.get("additionalProperties", False) is False and not output.extra_keys
    keys = json.dumps(
        [list(root[each]) for each in ("properties", "required") if isinstance(root.get(each), dict | list)]
    )
    return is_closed and bool(root.get("properties")) and form.leads.removeprefix("{") not in keys


def check_utf8(text: str, what: str) -> None:
    """Raises `ArgumentError` if the text has half a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{what} is not valid UTF-8: {error}") from None
