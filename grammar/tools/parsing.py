"""The final check of a reply that may call tools: its calls are read, and each is held to its tool's schema."""

import json
import re
from contextlib import suppress
from itertools import islice, product
from typing import Any

from maskloop.errors import AnswerError
from maskloop.grammar.compile.schema.cases import Cases
from maskloop.grammar.compile.schema.nodes import Claim, Kind, goal, kind_of
from maskloop.grammar.compile.schema.shapes import Object, Shape
from maskloop.grammar.match import checks
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.spec import decimals
from maskloop.grammar.tools import frames
from maskloop.grammar.tools.formats import Quotes, Tags
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.reader import Speech
from maskloop.types import ToolCall

_MOST_READINGS = 64
_read_json = json.JSONDecoder(parse_float=decimals.ExactFloat).raw_decode

_KEYWORD = re.compile(r"""(?:, )?(.*?)=(?=["'\[{\d-]|[Tt]rue|[Ff]alse|None|null)""", re.DOTALL)
_PYTHON_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\w.+-]+|[][{}:, ]""", re.DOTALL)
_IN_SINGLE_QUOTES = re.compile(r'\\.|"', re.DOTALL)
_IN_JSON = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}


def check(spec: GrammarSpec, text: str, source: str | None = None) -> list[ToolCall]:
    """Checks a finished reply, and returns its calls. Raises `AnswerError`."""
    offer = Offer.of(spec)
    said, rest = Speech(offer).feed(text, final=True)
    if not rest:
        if offer.required:
            raise AnswerError("the answer calls no tool, though tool_choice requires one", text)
        if offer.output:
            checks.check(offer.output, said, source)
        return []
    try:
        calls = _calls(offer, rest)
    except (ValueError, RecursionError) as error:
        raise AnswerError(f"the answer's tool call can't be read: {error}", text) from None
    for call in calls:
        try:
            checks.check(offer.tools[call.name], json.dumps(call.arguments), source)
        except AnswerError as error:
            raise AnswerError(f"in the call of {call.name!r}, {error}", text) from None
    return calls


def _calls(offer: Offer, text: str) -> list[ToolCall]:
    form, calls = offer.form, list[ToolCall]()
    # The frames between two arguments are read as one, since whitespace may belong to either side of a joint.
    first, later = (
        re.compile(frames.pattern(lead) + offer.head) for lead in (form.opening, form.tail + (form.between or ""))
    )
    ending, at = re.compile(frames.pattern(form.tail + form.ending)), 0
    while not calls or not ending.fullmatch(text, at):
        head = (later if calls else first).match(text, at)
        if not head or len(calls) == offer.most:
            raise ValueError(f"{text[at : at + 80]!r} is not a call that the request allows")
        tool = offer.tools[head[1]]
        if isinstance(form.notation, Tags):
            arguments, at = _tagged(form.notation, tool, text, head.end())
        elif isinstance(form.notation, Quotes):
            arguments, at = _quoted(re.escape(form.notation.mark), text, head.end())
        elif form.notation:
            arguments, at = _keywords(text, head.end())
        else:
            arguments, at = _read_json(text, head.end())
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        calls.append(ToolCall(head[1], decimals.plain(arguments, json.loads(tool.text) if tool.typed else True)))
    return calls


def _keywords(text: str, at: int) -> tuple[dict[str, Any], int]:
    arguments: dict[str, Any] = {}
    while not text.startswith(")", at) and (key := _KEYWORD.match(text, at)):
        arguments[key[1]], at = _read_python(text, key.end())
    return arguments, at


def _read_python(text: str, at: int) -> tuple[Any, int]:
    """Reads a value in JSON, of which any part may be spelt as Python spells it."""
    pieces: list[str] = []
    depth = 0
    while (depth or not pieces) and (token := _PYTHON_TOKEN.match(text, at)):
        piece, at = token[0], token.end()
        if piece[0] == "'":
            piece = '"' + _IN_SINGLE_QUOTES.sub(lambda found: _IN_JSON.get(found[0], found[0]), piece[1:-1]) + '"'
        pieces.append(_IN_JSON.get(piece, piece))
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
    return json.loads("".join(pieces), parse_float=decimals.ExactFloat, strict=False), at


def _tagged(tags: Tags, schema: GrammarSpec, text: str, at: int) -> tuple[dict[str, Any], int]:
    """Reads arguments between tags. Most tags don't say whether a value is a string, so the schema is asked."""
    cases = Cases()
    objects = cases.shapes(goal([Claim(checks.schema(schema).root)]), "object")

    def shapes(key: str, kind: Kind) -> list[Shape]:
        members = (each.member(key) for each in objects if isinstance(each, Object))
        return [shape for member in members for shape in cases.shapes(member, kind)]

    def may_be_json(key: str, value: object) -> bool:
        kind = kind_of(value)
        return kind != "string" and any(kind in ("object", "array") or each.admits(value) for each in shapes(key, kind))

    start = re.compile(f"{re.escape(tags.key)}(.*?)({re.escape(tags.json)}|{re.escape(tags.text)})", re.DOTALL)
    closing = tags.end.lstrip()
    readings: dict[str, list[Any]] = {}
    while opened := start.match(text, at):
        key, end = opened[1], text.index(closing, opened.end())
        string, at = text[opened.end() : end].removesuffix(tags.end.removesuffix(closing)), end + len(closing)
        readings[key] = [string]
        if opened[2] == tags.json:
            with suppress(ValueError, RecursionError):
                value, after = (_read_json if tags.literals == "json" else _read_python)(text, opened.end())
                json.dumps(value, allow_nan=False)
                if text.startswith(tags.end, after) and (tags.json != tags.text or may_be_json(key, value)):
                    either = tags.json == tags.text and after + len(tags.end) == at and shapes(key, "string")
                    readings[key], at = [value, string] if either else [value], after + len(tags.end)
    return _first_that_fits(schema, readings), at


def _first_that_fits(schema: GrammarSpec, readings: dict[str, list[Any]]) -> dict[str, Any]:
    """Picks the first reading of the arguments that fits the schema. If none does, the first is checked and fails."""
    each = islice(product(*readings.values()), _MOST_READINGS)
    candidates = [dict(zip(readings, values, strict=True)) for values in each]
    for arguments in candidates if len(candidates) > 1 else ():
        with suppress(AnswerError):
            checks.check(schema, json.dumps(arguments))
            return arguments
    return candidates[0]


def _quoted(mark: str, text: str, at: int) -> tuple[Any, int]:
    """Reads arguments in the `Quotes` notation. A key may hold anything, so it ends at a colon that a value follows."""
    key = re.compile(rf"(?!}})(.*?):(?={mark}|[{{\[]|(?:true|false|null|-?\d[\d.eE+-]*)[,}}])", re.DOTALL)
    token = re.compile(rf"{mark}(.*?){mark}|[{{}}\[\],]|[\w.+-]+", re.DOTALL)
    pieces: list[str] = []
    around: list[str] = []
    while around or not pieces:
        if around[-1:] == ["{"] and pieces[-1] in ("{", ",") and (named := key.match(text, at)):
            pieces += json.dumps(named[1]), ":"
            at = named.end()
        if not (part := token.match(text, at)):
            break
        pieces.append(part[0] if part[1] is None else json.dumps(part[1]))
        at = part.end()
        if part[0] in ("{", "["):
            around.append(part[0])
        elif part[0] in ("}", "]"):
            del around[-1:]
    return json.loads("".join(pieces), parse_float=decimals.ExactFloat), at
