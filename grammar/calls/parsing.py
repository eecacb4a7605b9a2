"""The final check of a reply that may call tools: its calls are read, and each is held to its tool's schema."""

import json
import re
from contextlib import suppress
from typing import Any

from maskloop.errors import AnswerError
from maskloop.grammar import checks
from maskloop.grammar.calls.offer import Offer
from maskloop.grammar.calls.reader import Speech
from maskloop.grammar.schema.cases import Cases
from maskloop.grammar.schema.nodes import Claim, goal, kind_of
from maskloop.grammar.schema.notations import Notation, Quotes, Tags
from maskloop.grammar.schema.shapes import Object
from maskloop.protocols import GrammarSpec
from maskloop.types import ToolCall

_read_json = json.JSONDecoder().raw_decode


def check(spec: GrammarSpec, text: str) -> list[ToolCall]:
    """Raises `AnswerError`."""
    offer = Offer.of(spec)
    said, rest = Speech(offer).feed(text, final=True)
    if not rest:
        if offer.required:
            raise AnswerError("the answer calls no tool, though tool_choice requires one", text)
        if offer.output:
            checks.check(offer.output, said)
        return []
    try:
        calls = _calls(offer, rest)
    except (ValueError, RecursionError) as error:
        raise AnswerError(f"the answer's tool call can't be read: {error}", text) from None
    for call in calls:
        try:
            checks.check(offer.tools[call.name], json.dumps(call.arguments))
        except AnswerError as error:
            raise AnswerError(f"in the call of {call.name!r}, {error}", text) from None
    return calls


def _calls(offer: Offer, text: str) -> list[ToolCall]:
    form, calls = offer.form, list[ToolCall]()
    at = _past(form.opening, text, 0)
    while not calls or text[at:] not in (form.closing, form.closing or form.between):
        head = form.head.match(text, _past(form.between or "", text, at) if calls else at)
        if not head or head[1] not in offer.tools or len(calls) == offer.most:
            raise ValueError(f"{text[at : at + 80]!r} is not a call that the request allows")
        arguments, at = _arguments(form.notation, offer.tools[head[1]], text, head.end())
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        calls.append(ToolCall(head[1], arguments))
        at = _past(form.tail, text, at)
    return calls


def _past(expected: str, text: str, at: int) -> int:
    if not text.startswith(expected, at):
        raise ValueError(f"expected {expected!r}, but found {text[at : at + 80]!r}")
    return at + len(expected)


def _arguments(notation: Notation, schema: GrammarSpec, text: str, at: int) -> tuple[Any, int]:
    match notation:
        case Tags():
            return _tagged(notation, schema, text, at)
        case Quotes(mark):
            return _quoted(re.escape(mark), text, at)
    return _read_json(text, at)


def _tagged(tags: Tags, schema: GrammarSpec, text: str, at: int) -> tuple[dict[str, Any], int]:
    """Where the tags don't say which it is, a value is JSON if its schema allows that value, and else a string."""
    start = re.compile(f"{re.escape(tags.key)}(.*?)({re.escape(tags.json)}|{re.escape(tags.text)})", re.DOTALL)
    arguments: dict[str, Any] = {}
    cases = Cases()
    objects = cases.shapes(goal([Claim(checks.schema(schema).root)]), "object")

    def allows(key: str, value: object) -> bool:
        kind = kind_of(value)
        shapes = [each for one in objects if isinstance(one, Object) for each in cases.shapes(one.member(key), kind)]
        return kind != "string" and any(kind in ("object", "array") or each.admits(value) for each in shapes)

    while opened := start.match(text, at):
        key, end = opened[1], text.index(tags.end, opened.end())
        arguments[key] = text[opened.end() : end]
        if opened[2] == tags.json:
            with suppress(ValueError):
                value, after = _read_json(text, opened.end())
                json.dumps(value, allow_nan=False)
                if text.startswith(tags.end, after) and (tags.json != tags.text or allows(key, value)):
                    arguments[key], end = value, after
        at = end + len(tags.end)
    return arguments, at


def _quoted(mark: str, text: str, at: int) -> tuple[Any, int]:
    token = re.compile(rf"{mark}(?P<string>.*?){mark}|(?P<key>[^<{{}}\[\],]*):|[{{}}\[\],]|[\w.+-]+", re.DOTALL)
    pieces, depth = [], 0
    while part := token.match(text, at):
        at, depth = part.end(), depth + (part[0] in "{[") - (part[0] in "]}")
        pieces.append(json.dumps(part[part.lastgroup]) + ":" * (part.lastgroup == "key") if part.lastgroup else part[0])
        if not depth:
            break
    return json.loads("".join(pieces)), at
