"""Works out a format of calls from a chat template's own text.

The template writes two sample calls. Their names and arguments are found in its text, which leaves three pieces:

    opening before  NAME after ARGUMENTS  tail between before  NAME after ARGUMENTS  tail closing
    `--- lead ---'                        `------ middle ----'                       `-- end ---'

What the lead and the middle end with is `before`, and what the middle and the end start with is `tail`. Texts are
compared by whole tags and words, so that `</call>` and `</calls>` have nothing in common.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from maskloop.grammar.tools import frames
from maskloop.grammar.tools.formats import TAG, Call, CallFormat, Keywords, Notation, Quotes, Tags, written

_ARGUMENTS = {"alpha": "ProbeFirst", "beta": 4242, "gamma": "ProbeLast"}
SAMPLES: list[Call] = [("probe_one", _ARGUMENTS), ("probe_two", _ARGUMENTS)]

_UNITS = re.compile(r"""<[^<>\s"=]*>|\[/?[A-Z_]+\]|\w+|.""", re.DOTALL)
_AROUND_VALUES = re.compile(r"(.*?)alpha(.*?)ProbeFirst(.*?)beta(.*?)4242(.*?)gamma", re.DOTALL)
_KEYWORDS = re.compile(r"""alpha=.*?ProbeLast["']?""")
_INDENT = re.compile(r"(?<=[\[{,]) *\n\s*|\s*\n *(?=[\]}])")
_SPACES = re.compile("  +")
"""A run of spaces is often the template's own indentation, which has leaked from its source."""
_SPARE_ID = re.compile(rf',[ {frames.GAP}]*"id": ?"{frames.ID}"|\[CALL_ID\]{frames.ID}')
"""Templates write these ids for the sake of the results. A model may leave them out."""
_EMPTY_PAIR = re.compile(r"<\|(\w+)_start\|><\|\1_end\|>|<(\w+)></\2>")
"""Such marks go around what a model says beside its calls. With nothing to say, it may leave them out."""
_EXAMPLE = re.compile(
    rf"""(?P<mark>(?:{TAG})\s*|\w+(?=\[))(?P<list>\[?)\{{"name":(?! ?"probe_)[^\n{{}}]*?"""
    r""""(?P<key>arguments|parameters)":[^\n]*?\}(?:[^\n<]*?(?P<end>\s*</[^<>]*>))?"""
)


def derived(reply: str, answer: str, turn_end: str, stops: Collection[str]) -> CallFormat | None:
    """The format of `reply`, which is a template's text for one or both of the `SAMPLES`, from where the model would
    start. A reply that calls nothing would have `answer` before its text and `turn_end` after. `stops` are the tokens
    that end a reply. Gives None if the calls can't be told in a `CallFormat`."""
    if not (found := _notation(reply.partition(SAMPLES[0][0])[2])):
        return None
    notation, arguments = found
    is_indented = notation is None and "\n" in arguments
    first, *rest = (_framed(piece, is_indented) for piece in reply.lstrip().split(arguments))
    lead, name, after = first.partition(SAMPLES[0][0])
    middle, second, _ = rest[0].partition(SAMPLES[1][0])
    if not answer:  # After a header, the end of an answer may be a mark that also ends a call.
        stops = [*stops, *re.findall(TAG, turn_end)]
    if not name or _before_stop(first, stops) != first:
        return None
    if second and len(rest) == 2 and _before_stop(middle, stops) == middle:
        before = shared_end(lead, middle)
        tail = shared_start(middle.removesuffix(before), rest[1])
        between: str | None = middle.removesuffix(before).removeprefix(tail)
        closing = _without_turn_end(rest[1].removeprefix(tail), turn_end, stops)
        if not closing:
            tail, between = tail.rstrip(), tail.removeprefix(tail.rstrip()) + (between or "")
        elif lead == before:  # It closes nothing, so it is one more way to end the turn.
            closing = frames.either(closing, "")
    else:
        before, tail, between, closing = lead, _without_turn_end(middle, turn_end, stops), None, ""
    if between == "":  # Models often start each call on a new line, though their template doesn't.
        between = frames.either("", "\n")
    after, tail = (_with_spare_id(each.replace(name, frames.TOOL)) for each in (after, tail))
    flexible = notation is None and arguments != json.dumps(_ARGUMENTS)
    form = CallFormat(before, after, tail, between, lead.removesuffix(before), closing, notation, "", answer, flexible)
    return _anchored(form, after_space=reply.startswith(" "))


def instructed(prompt: str) -> CallFormat | None:
    """The format that a prompt's instructions show by an example in JSON, after a mark of some kind."""
    if not (example := _EXAMPLE.search(prompt)):
        return None
    before, after, end = '{"name": "', f'", "{example["key"]}": ', example["end"] or ""
    if example["list"]:
        return CallFormat(before, after, "}", ", ", example["mark"] + "[", "]" + end)
    return CallFormat(example["mark"] + before, after, "}" + end, "\n")


def shared_start(one: str, other: str) -> str:
    return "".join(_shared(_UNITS.findall(one), _UNITS.findall(other)))


def shared_end(one: str, other: str) -> str:
    return "".join(_shared(_UNITS.findall(one)[::-1], _UNITS.findall(other)[::-1])[::-1])


def _shared(one: Iterable[str], other: Iterable[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _notation(text: str) -> tuple[Notation, str] | None:
    """The notation of the first arguments in the text, and their own text."""
    if not (around := _AROUND_VALUES.match(text)):
        return None
    start, before_text, after_text, before_number, after_number = around.groups()
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, at := start.rindex("{"))
        if value == _ARGUMENTS:
            return None, text[at:end]
    if start.endswith("(") and (keywords := _KEYWORDS.match(text, len(start))):
        return Keywords(), keywords[0]
    notation: Tags | Quotes
    if start.endswith("{"):
        notation, mark = Quotes(before_text[1:]), before_text[1:]
    else:
        key = shared_end(start, after_number).lstrip()
        notation, mark = Tags(key, before_text, before_number, after_text.removesuffix(key)), key and after_text
    # A string with no escapes can end only at a tag.
    is_sound = mark.lstrip().startswith("<") and written(_ARGUMENTS, notation) in text
    return (notation, written(_ARGUMENTS, notation)) if is_sound else None


def _framed(text: str, is_indented: bool) -> str:
    """The text as a frame: the ids and numbers of the samples, and any indentation, are left to the model."""
    ids = {frames.call_id(index) for index in range(len(SAMPLES))}
    text = _UNITS.sub(
        lambda unit: frames.ID if unit[0] in ids else frames.NUMBER if unit[0].isdigit() else unit[0], text
    )
    return _SPACES.sub(frames.GAP, _INDENT.sub(frames.GAP, text) if is_indented else text)


def _with_spare_id(frame: str) -> str:
    return _SPARE_ID.sub(lambda found: frames.either(found[0], ""), frame)


def _before_stop(text: str, stops: Collection[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _without_turn_end(text: str, turn_end: str, stops: Collection[str]) -> str:
    return _before_stop(text.removesuffix(shared_end(text, turn_end)), stops).rstrip()


def _anchored(form: CallFormat, *, after_space: bool) -> CallFormat:
    """Gives `leads` to a format whose calls can't be told from speech in the middle of a reply."""
    if not form.answer and _EMPTY_PAIR.fullmatch(form.opening):
        bare = _anchored(replace(form, opening=""), after_space=False)
        leads = bare.leads and frames.either(bare.leads, form.opening)
        return replace(bare, opening=frames.either("", form.opening), leads=leads)
    lead = form.opening + form.before
    start = frames.fixed_start(lead)
    has_mark = bool(re.match(TAG, start) or re.match(r"[^[{]*[^[{\s]", start))
    if has_mark and not form.answer:
        return form
    if has_mark and form.trigger not in form.answer and not form.trigger.startswith(form.answer):
        leads = form.trigger
    elif key := re.match(r'\[?\{"\w+"', start):
        leads = key[0]
    else:  # Only a tool's name shows that this is a call.
        leads = lead + frames.TOOL + frames.fixed_start(form.after)[:1] if start == lead else start
    return replace(form, leads=leads, opening=frames.either(" ", "") * after_space + form.opening)
