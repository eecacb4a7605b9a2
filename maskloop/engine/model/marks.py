"""The marks that a template puts around a model's thinking, and before its answer."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from maskloop.engine.model.renderer import ANSWER, QUESTION, Renderer
from maskloop.grammar.tools.derivation import shared_start
from maskloop.grammar.tools.formats import FORMATS, TAG


@dataclass(frozen=True)
class Marks:
    """A model thinks between `opening` and the token `closing`. The other texts go before and after those."""

    opening: str
    closing: str
    after_opening: str = ""
    after_closing: str = ""
    before_opening: str = ""
    before_closing: str = ""

    def opens(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.opening + self.after_opening).rstrip())

    def without_empty_thinking(self, text: str) -> str:
        """The text without any marks at its start."""
        for mark in (self.opening + self.after_opening, self.closing + self.after_closing):
            if text.lstrip().startswith(mark.strip()):
                text = text.lstrip().removeprefix(mark.strip()).lstrip()
        return text


HARMONY = Marks("<|channel|>", "<|end|>", "analysis<|message|>", "<|start|>assistant")
_KNOWN = (
    Marks("<think>", "</think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<mm:think>", "</mm:think>"),
    Marks("<longcat_think>", "</longcat_think>"),
    Marks("<|channel>", "<channel|>", "thought\n"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),
)
"""Many templates drop earlier thinking, so these marks are known by the tokenizer's having them."""

_THOUGHT, _ANSWER = "ProbeThought", ANSWER["content"]
_THOUGHTFUL = ANSWER | {"thinking": _THOUGHT}
_SWITCHES: tuple[tuple[dict[str, object], dict[str, object]], ...] = (
    ({}, {}),
    ({"thinking": True}, {"thinking": False}),
    ({"reasoning": True}, {"reasoning": False}),
    ({}, {"thinking_budget": 0}),
    ({"reasoning_effort": "high"}, {}),
)
"""The variables that turn thinking on and off, in templates that ignore `enable_thinking`."""


def learn_marks(renderer: Renderer, pieces: Collection[str]) -> tuple[Renderer, Marks | None]:
    """The marks, if the model has any, and a renderer that can turn thinking on and off. `pieces` are the tokenizer's
    added tokens. If they lack the closing mark, that can still be written, but not read."""
    if all(mark in pieces for mark in (HARMONY.opening, HARMONY.closing, "<|message|>")):
        return renderer, HARMONY
    known = next((marks for marks in _KNOWN if marks.opening in pieces and marks.closing in pieces), None)
    in_text = _KNOWN[0] if _KNOWN[0].closing in str(renderer.inner.chat_template) else None
    if not (marks := known or _derived(renderer, pieces) or in_text):
        off = {"thinking": False}
        is_read = renderer.probe([QUESTION]) != renderer.probe([QUESTION], thinking=False)
        return replace(renderer, thinking_on=off, thinking_off=off) if is_read else renderer, None
    renderer = _with_switch(renderer, marks)
    return renderer, _with_spaces(marks, renderer)


def reply_text(renderer: Renderer, marks: Marks | None, whole: str, *, tools: bool) -> str | None:
    """What the model would have written of `whole`, a reply as it stands after the question. None if the template asks
    for a reply with other words than it starts one with."""
    prompt = renderer.after_question(None, tools=tools)
    shared = shared_start(prompt, whole)
    unmatched, reply = prompt.removeprefix(shared), whole.removeprefix(shared)
    if marks:
        unmatched, reply = marks.without_empty_thinking(unmatched), marks.without_empty_thinking(reply)
    return None if unmatched.strip() else reply


def answer_header(renderer: Renderer, marks: Marks | None, pieces: Collection[str], *, tools: bool = False) -> str:
    """What a model writes before an answer, such as `<|START_RESPONSE|>`. Most write nothing. Some templates
    put it in the prompt themselves, unless there are `tools`."""
    if marks is HARMONY:
        return FORMATS["harmony"].answer
    reply = reply_text(renderer, marks, renderer.after_question(ANSWER, tools=tools), tools=tools) or ""
    header, found, _ = reply.partition(_ANSWER)
    # A template that never asks for a reply leaves the role's name to the model, and that is no header.
    asks = renderer.probe([QUESTION], tools=tools) != renderer.probe([QUESTION], tools=tools, opens_reply=False)
    return header if found and header.strip() and (asks or header.endswith(tuple(pieces))) else ""


def first_piece(text: str, pieces: Collection[str]) -> str:
    """The added token that the text starts with, whitespace aside, or an empty string."""
    return max((piece for piece in pieces if piece.strip() and text.lstrip().startswith(piece)), key=len, default="")


def _derived(renderer: Renderer, pieces: Collection[str]) -> Marks | None:
    """The marks that the template writes around a sample of thinking."""
    asked, turn = renderer.after_question(None, think=True), renderer.after_question(_THOUGHTFUL, think=True)
    before, _, after = turn.partition(_THOUGHT)
    after, found, turn_end = after.partition(_ANSWER)
    if not (found and (closing := first_piece(after, pieces) or after.strip())):
        return None
    rest = after.partition(closing)[2]
    opening = before.removeprefix(shared_start(asked, before))
    if opening.strip():
        # Where thinking is a message of its own, the next one starts as the first did.
        role = re.search(f"(?:{TAG})[^<]*$", asked)
        marks = Marks(opening, closing, after_closing=role[0] if role and rest.startswith(role[0]) else "")
    elif closing in turn_end:  # The prompt opens something, but this mark closes other things too.
        return None
    else:
        marks = Marks(re.split(f"\n|(?={TAG})", before.rstrip())[-1], closing)
    is_whole = rest.removeprefix(marks.after_closing).strip() == answer_header(renderer, marks, pieces).strip()
    return marks if is_whole and marks.opening else None


def _with_switch(renderer: Renderer, marks: Marks) -> Renderer:
    # A template that shuts the thinking whatever it is told may still open it for a level of effort, the last switch.
    is_shut = marks.closing in renderer.after_question(None, think=True)
    for on, off in _SWITCHES if is_shut else _SWITCHES[:-1]:
        switched = replace(renderer, thinking_on=on, thinking_off=off)
        asked, unasked = switched.probe([QUESTION], think=True), switched.probe([QUESTION])
        if asked and unasked and asked != unasked:
            return switched
    return renderer


def _with_spaces(marks: Marks, renderer: Renderer) -> Marks:
    """Learns the whitespace around the marks from a sample of thinking, or else from thinking that is left empty."""
    asked, unasked = renderer.after_question(None, think=True), renderer.after_question(None)
    turn, closing = renderer.after_question(_THOUGHTFUL, think=True), re.escape(marks.closing)
    lead, found, _ = turn.removeprefix(asked).partition(marks.opening)
    before = re.search(rf"{_THOUGHT}(\s*){closing}", turn) or re.search(
        rf"{re.escape(marks.opening)}(\s+){closing}", unasked + turn
    )
    is_on_own_line = marks.opens(asked) and asked.endswith("\n")
    after = (re.search(rf"{closing}(\s+)(?:{_ANSWER}|$)", text) for text in (turn, unasked))
    return replace(
        marks,
        before_opening=lead if found and lead.isspace() else "",
        before_closing=before[1] if before else "\n" if is_on_own_line else "",
        after_closing=marks.after_closing or next((each[1] for each in after if each), ""),
    )
