"""The model's chat template. What it makes of roles, thinking and tools is learnt by rendering sample conversations."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from maskloop.engine.model import gaps
from maskloop.engine.model.calls import learn_calls, lists_tools, writes_calls
from maskloop.engine.model.marks import HARMONY, answer_header, first_piece, learn_marks
from maskloop.engine.model.renderer import ANSWER, QUESTION, Renderer
from maskloop.errors import ArgumentError
from maskloop.grammar.tools.history import Dialect, Gap, Message

_SPECIAL_TOKEN = re.compile(r".*_token|.*special_tokens")


class ChatPrompt(NamedTuple):
    """A prompt's text, and how the thinking after it begins and ends. There is none unless it has a `closing`."""

    text: str
    opening: str = ""
    """Empty if the text has opened the thinking already."""
    closing: str = ""
    before_closing: str = ""
    is_unwanted: bool = False
    """The model was not asked to think, but its template can't tell it so."""


class Template:
    def __init__(self, inner: Any, pieces: Collection[str], stops: Collection[str]) -> None:
        """`inner` is mlx-lm's tokenizer, `pieces` are its added tokens, and `stops` are those that end a reply."""
        # Some templates of models that also see images drop a string in silence.
        ways = [Renderer(inner), Renderer(inner, takes_parts=True), Renderer(inner, needs_thinking=True)]
        # One that wants a string prints a list of parts as Python would, which would pass for showing its text.
        ways = [way for way in ways if "{'type': 'text'" not in way.probe([QUESTION])]
        able = (way for sample in ("user assistant user", "user") for way in ways if gaps.shows(way.probe, sample))
        renderer = next(able, Renderer(inner))
        renderer, self.marks = learn_marks(renderer, pieces)
        self._header = answer_header(renderer, self.marks, pieces)
        renderer, calls = learn_calls(renderer, self.marks, pieces, stops)
        self._renderer, self._pieces = renderer, pieces
        self._unasked = renderer.probe([QUESTION])
        asked = renderer.probe([QUESTION], think=True)
        self._has_switch = asked != self._unasked
        thinks = self._can_think and (self._has_switch or self._knows_marks)
        no_calls = Gap.NONE if writes_calls(renderer) else Gap.CALLS
        self.dialect = Dialect(
            calls=calls,
            gaps=gaps.find_gaps(renderer.probe) | no_calls,
            gaps_with_tools=gaps.find_gaps(partial(renderer.probe, tools=True, think=True)) | no_calls,
            roles=gaps.own_roles(renderer.probe, str(inner.chat_template)),
            lists_tools=lists_tools(renderer),
            thinks=thinks,
            reads_effort=thinks and renderer.probe([QUESTION], think=True, reasoning_effort="low") != asked,
        )

    @property
    def answer_end(self) -> str:
        """The token that closes an answer's header, such as `<|END_RESPONSE|>`, if it has no other use."""
        end = first_piece(self._renderer.after_question(ANSWER).partition(ANSWER["content"])[2], self._pieces)
        calls = self.dialect.calls
        others = (self.marks.closing if self.marks else "") + (calls.text if calls else "")
        return end if (self._header or (calls and calls.answer)) and end not in others else ""

    def writes_images_as(self, placeholder: str) -> bool:
        """Whether the template takes image parts in a user's message."""
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION["content"]}]
        return placeholder + QUESTION["content"] in self._renderer.probe([QUESTION | {"content": parts}])

    def prompt(
        self, turns: list[Message], tools: Sequence[Message] | None, variables: Mapping[str, Any], *, think: bool
    ) -> ChatPrompt:
        """`tools` is None if the model may call none. Raises `ArgumentError`."""
        render = partial(self._render, turns, tools, variables)
        marks = self.marks
        think = think and (marks is None or self._can_think)
        text = render(think=think)
        # If the model may call a tool, the header is its own choice.
        header = "" if tools is not None and self.dialect.calls else self._header
        if marks is None:
            return ChatPrompt(text + header)
        opening, closing = marks.opening + marks.after_opening, marks.closing + marks.after_closing + header
        # A word in the conversation, such as /think, may have turned thinking on.
        think = think or (self._can_think and self._invites_thinking(text) and text == render(think=True))
        thinking = ChatPrompt(text, "", closing, marks.before_closing)
        if marks.opens(text):
            return thinking if think else ChatPrompt(text + closing)
        if self._shuts_thinking(text):
            return thinking._replace(opening=opening) if think and not header else ChatPrompt(text + header)
        is_own_token = first_piece(opening, self._pieces) not in self._header
        if think:
            text += marks.before_opening
            # Where an answer may start as thinking does, the prompt must choose between them.
            is_chosen = header or not is_own_token
            return (
                thinking._replace(text=text + opening) if is_chosen else thinking._replace(text=text, opening=opening)
            )
        if self.dialect.thinks and is_own_token and not (header or self._has_switch):
            return thinking._replace(opening=opening, is_unwanted=True)
        return ChatPrompt(text + header)

    def _render(
        self, turns: list[Message], tools: Sequence[Message] | None, variables: Mapping[str, Any], *, think: bool
    ) -> str:
        if not self._renderer.inner.has_chat_template:
            raise ArgumentError("this model has no chat template; pass a string with raw=True (--raw)")
        for name in variables:
            if (
                name in _reserved_names()
                or _SPECIAL_TOKEN.fullmatch(name)
                or (tools and name == self._renderer.listing.value[0])
            ):
                raise ArgumentError(
                    f"chat_template_kwargs can't set {name!r}, which is not a variable of the template's own; drop it"
                )
        try:
            return self._renderer.render(turns, tools, variables, think=think)
        except Exception as error:  # A template is a program, and may fail in any way.
            given = " or the chat_template_kwargs" if variables.keys() - {"reasoning_effort"} else ""
            raise ArgumentError(f"the model's chat template refuses these messages{given}: {error!s:.500}") from None

    @property
    def _can_think(self) -> bool:
        """Thinking is told from the answer by one token. A model that spells its mark with several only answers."""
        return self.marks is not None and self.marks.closing in self._pieces

    @property
    def _knows_marks(self) -> bool:
        """A tokenizer may have the marks of a sibling model that thinks, where the template has no use for them."""
        marks, source = self.marks, str(self._renderer.inner.chat_template)
        return marks is not None and (marks is HARMONY or marks.closing in source or marks.opening in self._unasked)

    def _shuts_thinking(self, text: str) -> bool:
        """Whether the prompt ends with empty thinking, as the template's prompt does when it is told not to think."""
        assert self.marks is not None
        # In some templates the closing mark also ends every turn, the question's included.
        asking = self._unasked.rpartition(QUESTION["content"])[2].removeprefix(self.marks.closing)
        _, found, rest = asking.rpartition(self.marks.closing)
        return bool(found) and found in text[-len(found + rest) :]

    def _invites_thinking(self, text: str) -> bool:
        """Whether a prompt that was not to invite thinking ends otherwise than such a prompt usually does."""
        assert self.marks is not None
        opens = self.marks.opens(text) and not self.marks.opens(self._unasked)
        return opens or (self._shuts_thinking(self._unasked) and not self._shuts_thinking(text))


@cache
def _reserved_names() -> set[str]:
    """A variable of one of these names would be an argument of the renderer, or replace something that the template is
    given. `documents` is an argument too, but one that only passes its value on to the template."""
    from jinja2.defaults import DEFAULT_NAMESPACE
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    renderers = (PreTrainedTokenizerBase.apply_chat_template, render_jinja_template)
    arguments = {name for renderer in renderers for name in inspect.signature(renderer).parameters} - {"documents"}
    return {*arguments, *DEFAULT_NAMESPACE, "messages", "raise_exception", "strftime_now"}
