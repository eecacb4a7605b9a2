"""From one line of input to a request, or to the reason that it is not one.

Each line gets a digest, by which a later run knows its record wherever the line has moved. Records store it, so
what goes into a request's digest must never change.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from maskloop import limits
from maskloop.cli.batch import records
from maskloop.cli.batch.images import ImageFiles
from maskloop.cli.batch.keys import LineKeys
from maskloop.cli.batch.labels import Labelling
from maskloop.cli.flags import CONSTRAINT_KINDS, GivenConstraint
from maskloop.errors import ArgumentError, MaskloopError
from maskloop.grammar.spec.bounds import unique_members
from maskloop.runtime.bulk import one_call, run_all
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.jobs.calls import Jobs
from maskloop.server.faults import HttpError
from maskloop.server.openai import ROUTES
from maskloop.server.openai.requests import TOKEN_LIMITS, OpenAiRequest
from maskloop.server.replies import parts
from maskloop.server.service import Service
from maskloop.types import QUOTE_KEYWORD, Prompt, Result

_NOT_READ = ("model", "stream", "stream_options")
"""These fields are ignored, since a batch has one model and its records are never streamed."""

_ONLY_LIMITS = ("max_tokens", "timeout", "on_limit")
"""A finished answer is the same under higher limits, so these stay out of the digest and may be raised between runs."""

_FIRST_KEYS = """
    id prompt messages schema regex choice gbnf lark json structural_tag system raw describe max_tokens timeout
    temperature top_k top_p min_p logit_bias repetition_penalty presence_penalty frequency_penalty seed stop logprobs
"""
_SECOND_KEYS = f"{_FIRST_KEYS} context penalty_window tools tool_choice parallel_tool_calls think"
_EARLIER_KEYS = (_FIRST_KEYS.split(), _SECOND_KEYS.split())
"""The keys that digests were made from, by `SavedRecord.generation`. Any later option was the user's own column then.

So once a release is out, a new option needs another entry here, and records that can be told from that release's.
"""

_TOO_DEEP = "the line is nested too deeply"
_QUOTE = re.compile(rf'"{QUOTE_KEYWORD}"\s*:\s*true')

Answers = tuple[list[Result[Any]], bytes | None]
"""A line's answers, with the daemon's reply if it is an `OpenAiLine`."""


@dataclass(frozen=True, kw_only=True)
class _Line:
    number: int
    digest: str
    id: Any
    is_envelope: bool = False
    nbytes: int = 0
    earlier_digests: Mapping[int, str] = field(default_factory=dict)
    """The line's digest in each earlier generation of records that read fewer of its keys."""
    output: object = None
    options: Mapping[str, Any] = field(default_factory=dict)
    count: int = 1
    """The number of answers that the line asks for."""
    constrained: bool = False
    """Whether an answer that is cut off is of no use. An answer that thinks may not even have begun."""

    @property
    def head(self) -> dict[str, Any]:
        return records.head(self.number, self.digest, self.id) | ({"custom_id": self.id} if self.is_envelope else {})


@dataclass(frozen=True, kw_only=True)
class PromptLine(_Line):
    prompt: Prompt

    async def answer(self, runtime: Jobs) -> Answers:
        """Raises `MaskloopError`."""
        return [await runtime.generate(self.prompt, output=self.output, **self.options)], None


@dataclass(frozen=True, kw_only=True)
class LabelLine(_Line):
    text: str
    labelling: Labelling

    async def answer(self, runtime: Jobs) -> Answers:
        """Raises `MaskloopError`."""
        return [await self.labelling.classify(runtime, self.text, dict(self.options))], None


@dataclass(frozen=True, kw_only=True)
class OpenAiLine(_Line):
    """A line for OpenAI's Batch API. Its `options` are those of the flags that no field of its body stands for."""

    url: str
    request: OpenAiRequest
    is_envelope: bool = True

    async def answer(self, service: Service) -> Answers:
        """Raises `MaskloopError`."""
        try:
            translation = ROUTES[self.url][1](self.request, service)
        except HttpError as error:
            raise ArgumentError(f'in "body": {error}') from None
        with one_call(service.runtime, (), translation.count) as runtime:
            samples = translation.samples(runtime, dict(self.options), self.output)
            results = await run_all(runtime, [partial(each.runtime.generate, **each.arguments) for each in samples])
        return results, b"".join(parts(translation.whole(results)))


@dataclass(frozen=True, kw_only=True)
class InvalidLine(_Line):
    error: ArgumentError


ValidLine = PromptLine | LabelLine | OpenAiLine
Line = ValidLine | InvalidLine


class LineReader:
    """`options` and `shape` come from the flags, and serve a line that has none of its own."""

    def __init__(self, options: Options, shape: GivenConstraint | None, keys: LineKeys, files: ImageFiles) -> None:
        self._files = files
        self._shape = shape
        self._has_quotes = shape is not None and _holds_quote(shape.source)
        self._options = options
        self._keys = keys
        self._defaults: dict[str, Any] = {}
        if shape:  # The layout of a file may change between runs.
            source = shape.source.replace("\r\n", "\n") if shape.kind in ("gbnf", "lark") else shape.source
            self._defaults[shape.kind] = json.loads(source) if shape.kind == "schema" else source

    def read(self, number: int, data: bytes) -> Line:
        id_ = None
        is_envelope = False
        earlier: dict[int, str] = {}
        try:
            row = parse_object(data)
            is_envelope = self._keys.is_envelope(row)
            id_ = _id(row, "custom_id" if is_envelope and row.get("custom_id") is not None else "id")
            if is_envelope:
                return replace(self._envelope(number, id_, self._keys.read_envelope(row)), nbytes=len(data))
            earlier = self._earlier_digests(id_, present := self._keys.present(row))
            members = self._keys.read(row, has_quotes="source" in present and self._quotes(present))
            return replace(self._request(number, id_, members), nbytes=len(data), earlier_digests=earlier)
        except ArgumentError as error:
            refused = error
        except RecursionError:
            refused = ArgumentError(_TOO_DEEP)
        return replace(invalid(number, data, id_, refused), is_envelope=is_envelope, earlier_digests=earlier)

    def of_prompt(self, number: int, id_: object, prompt: str, source: str, images: list[object]) -> Line:
        """The line that a template made. Its digest is that of a line of JSON with the same members."""
        texts = {"prompt": prompt} | ({"source": source} if self._has_quotes else {})
        members = texts | ({"images": images} if images else {})
        try:
            return replace(self._request(number, id_, members), nbytes=sum(map(len, texts.values())))
        except ArgumentError as error:
            return invalid(number, json.dumps([id_, members]).encode(), id_, error)

    def of_text(self, number: int, id_: object, text: str, labelling: Labelling) -> LabelLine:
        """The line that `--classify` makes of a cell. The order of the labels counts, since the model sees it."""
        task = {"labels": labelling.labels, "instructions": labelling.instructions, "many": labelling.many}
        asked = {name: value for name, value in self._options.items() if name in ("system", "confidence")}
        return LabelLine(
            number=number,
            digest=_digest_of(asked | task | {"id": id_, "classify": text}),
            id=id_,
            nbytes=len(text),
            output=labelling.output,
            options=self._options,
            count=labelling.requests,
            text=text,
            labelling=labelling,
        )

    def _quotes(self, members: dict[str, Any]) -> bool:
        """Whether the line's constraint, or one of its tools, has a string that is copied from a source."""
        in_shape = _holds_quote(own.source) if (own := _shape(members)) else self._has_quotes
        return in_shape or _holds_quote(members.get("tools"))

    def _earlier_digests(self, id_: object, members: dict[str, Any]) -> dict[int, str]:
        digests = {}
        for generation, keys in enumerate(_EARLIER_KEYS):
            read = {key: members[key] for key in keys if key in members}
            with suppress(ArgumentError):
                if len(read) < len(members):
                    digests[generation] = self._request(0, id_, read).digest
        return digests

    def _envelope(self, number: int, id_: object, members: dict[str, Any]) -> OpenAiLine:
        """The body means what it does to the daemon, whose own code reads it. Its fields win over the flags."""
        url, body = _url_and_body(members)
        kind, _ = ROUTES[url]
        # The flag's token limit takes the name of least precedence, so that any limit in the body wins.
        flags = {TOKEN_LIMITS[-1] if name == "max_tokens" else name: value for name, value in self._options.items()}
        fields = {name: value for name, value in flags.items() if name in kind.model_fields}
        options = {name: value for name, value in flags.items() if name not in fields}
        fields |= {name: value for name, value in body.items() if value is not None or name not in fields}
        fields = _without(fields, *_NOT_READ)
        try:
            request = kind.read(json.dumps(fields).encode())
            own = request.output()
        except (HttpError, MaskloopError) as error:
            raise ArgumentError(f'in "body": {error}') from None
        output, prompts = self._shape.output if self._shape and own is None else own, fields.get("prompt")
        asked = _without(fields | options, *_ONLY_LIMITS, *TOKEN_LIMITS, "cache_salt")
        asked = {"id": id_, "url": url, "body": dict(sorted(asked.items()))}
        return OpenAiLine(
            number=number,
            digest=_digest_of(asked | (self._defaults if own is None else {})),
            id=id_,
            output=output,
            options=options,
            count=(request.n or 1) * (len(prompts) if isinstance(prompts, list) and prompts else 1),
            constrained=bool(output is not None or fields.get("tools") or fields.get("functions")),
            url=url,
            request=request,
        )

    def _request(self, number: int, id_: object, members: dict[str, Any]) -> PromptLine:
        prompt, own = _prompt(members), _shape(members)
        given = {**self._options, **{name: members[name] for name in members if name in Options.__annotations__}}
        try:
            options = validate(given)
        except ArgumentError as error:  # A column of data may have an option's name, as "context" often does.
            raise ArgumentError(f"{error}; if the key is your own, name it with --ignore") from None
        asked = _without(given, *_ONLY_LIMITS, "confidence", "cache_salt", "images")
        images = options.pop("images", None) or ()
        if digests := self._files.digests(prompt, images):
            asked["images"] = digests
        if self._options.get("confidence"):  # A line's own key may be a column, in records that must stay valid.
            asked["confidence"] = True
        asked |= {own.kind: own.source} if own else self._defaults
        digest = _digest_of(asked | {"id": id_, "prompt": prompt})
        prompt, images = self._files.in_request(prompt, images)
        if images:
            options["images"] = images
        output = shape.output if (shape := own or self._shape) else None
        constrained = bool(output is not None or options.get("tools") or options.get("think"))
        return PromptLine(
            number=number, digest=digest, id=id_, prompt=prompt, output=output, options=options, constrained=constrained
        )


def invalid(number: int, data: bytes, id_: object, error: ArgumentError) -> InvalidLine:
    """No request's digest starts as this one's does, so the record lapses if other flags make the line valid."""
    return InvalidLine(number=number, digest=_digest(b"!" + data[: limits.BATCH_LINE_BYTES]), id=id_, error=error)


def _holds_quote(given: object) -> bool:
    return _QUOTE.search(given if isinstance(given, str) else json.dumps(given)) is not None


def _url_and_body(members: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(members.get("method", "POST")).upper() != "POST":
        raise ArgumentError(f'"method" must be "POST", not {members["method"]!r:.60}')
    if not isinstance(body := members.get("body"), dict):
        raise ArgumentError(f'"body" must be a JSON object, the request that the "url" takes, not {body!r:.60}')
    url = members.get("url", "/v1/chat/completions" if "messages" in body else None)
    for route in ROUTES:
        if url in (route, route.removeprefix("/v1")):  # Azure's files leave out the version.
            return route, body
    raise ArgumentError(f'"url" must be one of {", ".join(ROUTES)}, not {url!r:.60}')


def _without(members: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in members.items() if name not in names}


def _digest_of(asked: dict[str, Any]) -> str:
    """Keys keep their order below the top, since a schema's order is its answer's."""
    return _digest(json.dumps(dict(sorted(asked.items())), separators=(",", ":")).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[: records.DIGEST_LENGTH]


def parse_object(data: bytes, **hooks: Any) -> dict[str, Any]:
    """`hooks` are those of `json.loads`. Raises `ArgumentError`."""
    if len(data) > limits.BATCH_LINE_BYTES:
        raise ArgumentError(f"the line is longer than the limit of {limits.BATCH_LINE_BYTES:,} bytes; shorten it")
    try:
        row = json.loads(data.decode(), object_pairs_hook=partial(unique_members, _clash), **hooks)
    except UnicodeDecodeError as error:
        way_out = "save the file as UTF-8, or name its --encoding"
        raise ArgumentError(f"the line is not valid UTF-8 at byte {error.start + 1}; {way_out}") from None
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.doc[error.pos :] else "the end of the line"
        raise ArgumentError(
            f"the line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1} ({found}); "
            "write one whole object on each line"
        ) from None
    except ArgumentError:
        raise
    except RecursionError:
        raise ArgumentError(_TOO_DEEP) from None
    except ValueError:
        raise ArgumentError("the line holds a number with too many digits") from None
    if not isinstance(row, dict):
        raise ArgumentError('the line is not a JSON object; write one such as {"id": 1, "prompt": "..."} on each line')
    return row


def _clash(key: str) -> ArgumentError:
    return ArgumentError(f'the line gives the key "{key:.60}" two values in one object; keep one')


def _id(row: dict[str, Any], key: str) -> Any:
    try:
        text = json.dumps(id_ := row.get(key), allow_nan=False)
    except ValueError:
        raise ArgumentError(f'the "{key}" can\'t be {row[key]!r:.60}, which JSON has no number for') from None
    if isinstance(id_, list | dict) and text.count("[") + text.count("{") > limits.CONSTRAINT_DEPTH:
        most = f"{limits.CONSTRAINT_DEPTH} lists and objects"
        raise ArgumentError(f'the "{key}" holds more than {most}; use a simpler one')
    return id_


def _prompt(members: dict[str, Any]) -> Prompt:
    if ("prompt" in members) == ("messages" in members):
        has, or_else = (
            ('both "prompt" and', "") if "prompt" in members else ('neither "prompt" nor', ", or a --template")
        )
        raise ArgumentError(f'the line has {has} "messages"; give one{or_else}')
    if not isinstance(members.get("messages", []), list):
        raise ArgumentError('"messages" must be a list of {"role", "content"} objects; for a string, use "prompt"')
    prompt = members.get("prompt", members.get("messages"))
    if not isinstance(prompt, str | list):
        raise ArgumentError(f'"prompt" must be a string, not {prompt!r:.60}')
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ArgumentError("the prompt is empty")
    return prompt


def _shape(members: dict[str, Any]) -> GivenConstraint | None:
    if not isinstance(members.get("json", False), bool):
        raise ArgumentError('"json" must be true or false; a JSON Schema goes in "schema"')
    if not isinstance(members.get("schema", {}), dict | bool | str):
        raise ArgumentError(f'"schema" must be a JSON Schema, not {members["schema"]!r:.60}')
    if not isinstance(members.get("choice", []), list):
        raise ArgumentError(f'"choice" must be a list of strings, not {members["choice"]!r:.60}')
    kinds = [kind for kind in CONSTRAINT_KINDS if kind in members and (kind != "json" or members[kind])]
    if len(kinds) > 1:
        raise ArgumentError(f'the line has both "{kinds[0]}" and "{kinds[1]}"; give one constraint')
    return GivenConstraint(kinds[0], members[kinds[0]]) if kinds else None
