"""Learns how a chat template takes tools, and in which format its model calls them.

The best witness is what the template writes for sample calls. Where it writes none, its instructions may show the form.
Failing that, a template that lists tools is matched with a known format, by its words or by the tokenizer's tokens.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from maskloop.engine.model.marks import HARMONY, Marks, answer_header, reply_text
from maskloop.engine.model.renderer import ANSWER, LISTED, QUESTION, Listing, Renderer, calling
from maskloop.grammar.tools import frames
from maskloop.grammar.tools.derivation import SAMPLES, derived, instructed, shared_start
from maskloop.grammar.tools.formats import FORMATS, PLAIN, SIGNS, TAG, Call, CallFormat, Literals, Tags
from maskloop.grammar.tools.history import RESULT_IN_WORDS

_KNOWN = [form for name, form in FORMATS.items() if name != PLAIN]


def learn_calls(
    renderer: Renderer, marks: Marks | None, pieces: Collection[str], stops: Collection[str]
) -> tuple[Renderer, CallFormat | None]:
    """A renderer that shows tools and calls if the template can, and the model's format if it has one.
    `pieces` are the tokenizer's added tokens, and `stops` are those that end a reply."""
    listings = (replace(renderer, listing=listing) for listing in Listing)
    renderer = next(filter(lists_tools, listings), renderer)
    prompt = renderer.probe([QUESTION], tools=True) if lists_tools(renderer) else ""
    shown = instructed(prompt)
    if writer := _writer(renderer):
        form = _written_format(writer, marks, answer_header(writer, marks, pieces, tools=True), stops)
        if not (shown and form and form.is_bare):  # Else the template leaves out a mark that it asks the model for.
            return replace(writer, ids_name_tools=form == FORMATS["kimi"]), form and _adjusted(form, writer)
    form = shown or _guessed(prompt, str(renderer.inner.chat_template), pieces)
    frame = _result_frame(renderer, pieces) if form else ""
    return replace(renderer, spells=form, result_frame=frame, ids_name_tools=form == FORMATS["kimi"]), form


def lists_tools(renderer: Renderer) -> bool:
    return LISTED in renderer.probe([QUESTION], tools=True)


def writes_calls(renderer: Renderer) -> bool:
    name, arguments = SAMPLES[0]
    text = _sample(renderer, SAMPLES[:1])
    return name in text and repr(arguments) not in text  # One that wants the arguments as text prints a dict's repr.


def _writer(renderer: Renderer) -> Renderer | None:
    """A renderer with which the template writes calls. Some write an empty message too, unless the content is None."""
    for as_text in (False, True):
        ways = (replace(renderer, arguments_as_text=as_text, null_beside_calls=null) for null in (False, True))
        if writers := list(filter(writes_calls, ways)):
            return min(writers, key=lambda writer: len(_sample(writer, SAMPLES[:1])))
    return None


def _result_frame(renderer: Renderer, pieces: Collection[str]) -> str:
    """A model that takes a result for the user's words calls its tool again. A template that can't tell the two apart
    expects the caller to add the marks that the model was trained on."""
    as_result, as_user = (renderer.probe([QUESTION, ANSWER, QUESTION | {"role": role}]) for role in ("tool", "user"))
    if as_result != as_user:
        return ""
    return "<tool_response>\n{text}\n</tool_response>" if "<tool_response>" in pieces else RESULT_IN_WORDS


def _sample(renderer: Renderer, calls: Sequence[Call]) -> str:
    return renderer.after_question(calling(calls), tools=True)


def _written_format(renderer: Renderer, marks: Marks | None, header: str, stops: Collection[str]) -> CallFormat | None:
    one, two = _sample(renderer, SAMPLES[:1]), _sample(renderer, SAMPLES)
    if marks is HARMONY and "<|channel|>commentary json<|message|>" in one:
        return FORMATS["harmony"]
    if FORMATS["kimi"].write(SAMPLES[:1]) in _sample(replace(renderer, ids_name_tools=True), SAMPLES[:1]):
        return FORMATS["kimi"]
    whole = two or one
    before_answer, _, turn_end = renderer.after_question(ANSWER, tools=True).partition(ANSWER["content"])
    reply, role = (reply_text(renderer, marks, text, tools=True) for text in (whole, before_answer))
    if reply is None or role is None or (role.strip() and not header):
        # The prompt doesn't show where a reply starts, but an answer does.
        reply = whole.removeprefix(shared_start(whole, before_answer))
        reply = marks.without_empty_thinking(reply) if marks else reply
    if own := derived(reply, header, turn_end, stops):
        return own
    simple: list[Call] = [("probe", {"key": "value"})]
    text = _squeezed(_sample(renderer, simple))
    return next((form for form in _KNOWN if _squeezed(form.write(simple)) in text), None)


def _adjusted(form: CallFormat, renderer: Renderer) -> CallFormat:
    """Between tags, a template may print a value as Python does, or leave a blank line where there are no arguments.
    Its model has then learnt to write the same."""
    if not isinstance(tags := form.notation, Tags):
        return form
    text = _sample(renderer, [("probe", {"flag": True, "list": ["item"]})])
    literals: Literals = "python" if "['item']" in text else "constants" if "True" in text else "json"
    is_blank = frames.filled(f"{form.after}\n{form.tail}", "probe") in _sample(renderer, [("probe", {})])
    tail = frames.either("", "\n") * is_blank + form.tail
    return replace(form, tail=tail, notation=replace(tags, literals=literals))


def _guessed(prompt: str, source: str, pieces: Collection[str]) -> CallFormat | None:
    """The known format that a template hints at. `prompt` is how it lists tools, and is empty if it doesn't."""

    def tags(form: CallFormat) -> set[str]:
        return set(re.findall(TAG, form.text))

    def words(form: CallFormat) -> set[str]:
        return set(re.findall(f"{TAG}|[a-z]+", form.opening + form.before + form.after + form.tail + form.closing))

    if prompt and (name := next((name for sign, name in SIGNS.items() if sign in source), None)):
        return FORMATS[name]
    tagged = [form for form in _KNOWN if tags(form)]
    if named := [form for form in tagged if all(word in source for word in words(form))]:
        return max(named, key=lambda form: len(words(form)))
    spelt = (form for form in tagged if prompt and all(tag in pieces for tag in tags(form)))
    return max(spelt, key=lambda form: len(tags(form)), default=None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
