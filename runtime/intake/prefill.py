"""A prefill: the start of the answer, which the caller writes as a last assistant message that has `"prefix": True`.

The model reads it as if it had written it, straight after the template's opening of a reply. The answer's text is only
what follows. A constraint, and so the answer's value, covers the two together.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from maskloop.errors import ArgumentError
from maskloop.grammar.protocol import Thought, Unconstrained
from maskloop.grammar.spec.bounds import QUOTED_STRING
from maskloop.grammar.spec.constraint import Constraint
from maskloop.grammar.tools.history import thinking_of
from maskloop.grammar.tools.offer import Offer
from maskloop.runtime.intake.messages import normalised
from maskloop.runtime.intake.prompt import check_utf8
from maskloop.types import Prompt

Encode = Callable[[str], list[int]]

_JSON_STRING = re.compile(QUOTED_STRING, re.DOTALL)
_OTHER_LAYOUT = re.compile(r"[\t\r\n]|(?<![,:]) |[,:][^ ]")
"""Outside its strings, JSON in the fixed layout has one space after each comma and colon, and no other whitespace."""


@dataclass(frozen=True)
class Prefill:
    text: str = ""
    thinking: str = ""

    @classmethod
    def split(cls, prompt: Prompt) -> tuple[Prompt, Self]:
        """The conversation before the prefill, and the prefill, which may be empty. Raises `ArgumentError`."""
        last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
        if not (isinstance(last, Mapping) and last.get("prefix") is True):
            return prompt, cls()
        *before, turn = normalised(prompt)
        if turn["role"] != "assistant" or turn.get("tool_calls"):
            raise ArgumentError('the last message has "prefix", so it must be the assistant\'s, with no "tool_calls"')
        prefill = cls(turn["content"], str(thinking_of(turn)))
        check_utf8(prefill.text + prefill.thinking, "the prefill")
        return before or "", prefill

    def laid_out(self, constraint: Constraint) -> Constraint:
        """The constraint, with free whitespace if the prefill has begun its JSON in a layout of its own."""
        if constraint.spec.kind == "schema" and _OTHER_LAYOUT.search(self._outside_strings):
            return replace(constraint, spec=replace(constraint.spec, whitespace="flexible"))
        return constraint

    def after_thinking(self, thought: Thought | None, encode: Encode) -> tuple[list[int], Thought | None]:
        """The tokens of its thinking, and what is left of the `thought`. Thinking with no text after it goes on."""
        if thought is None or not (self.text or self.thinking):
            return [], thought
        tokens = [*thought.opening, *encode(self.thinking)] if self.thinking else []
        if not self.text:
            return tokens, replace(thought, opening=())
        is_open = self.thinking or not thought.opening
        return [*tokens, *thought.closing] if is_open else [], None

    def as_free_text(self, encode: Encode, *, after_space: bool) -> list[int]:
        """A space at its end is left for the model to write, since a word's token includes the space before it."""
        text = self.text.removesuffix(" ")
        return encode(" " * after_space + text) if text else []

    def under_grammar(self, constraint: Constraint | Unconstrained, offer: Offer | None) -> str:
        """Its text as the grammar reads it. Some formats of calls have a header for a reply that calls nothing. A last
        space that the fixed layout will force anyway is left for the model to write, as it is in free text."""
        if offer:
            return self.text and offer.form.answer * (not self.text.startswith(offer.form.trigger)) + self.text
        spec = constraint.spec if isinstance(constraint, Constraint) else None
        is_fixed = spec is not None and (spec.kind, spec.whitespace) == ("schema", "fixed")
        return self.text[:-1] if is_fixed and self._outside_strings.endswith(" ") else self.text

    @property
    def _outside_strings(self) -> str:
        return _JSON_STRING.sub('""', self.text)


def with_markers(text: str, markers: Mapping[str, int], encode: Encode) -> list[int]:
    """The text's tokens. Beside tools a prefill may begin a call, with the special tokens of the model's own format."""
    parts = re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text)
    return [token for part in parts for token in ([markers[part]] if part in markers else encode(part))]
