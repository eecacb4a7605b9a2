"""What the bodies of all requests share. Unknown fields pass, unless they are known to change an answer."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from maskloop import limits
from maskloop.grammar.spec.bounds import QUOTED_STRING
from maskloop.server.faults import HttpError, invalid
from maskloop.types import QUOTE_KEYWORD

T = TypeVar("T")

Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that stops at its first bad item. Otherwise a million bad items would cost a million errors."""

Unsupported = Mapping[str, tuple[object, ...]]
"""Fields that we don't support, each with the values besides null that change nothing and so are let through."""

OFF: tuple[object, ...] = (False, "", [], {})
"""The values that turn a field off. Zero is among them, since it equals False."""

_OTHER_WEIGHTS = "adapter adapters adapter_path draft_model lora lora_path lora_request"
_CONSTRAINTS = """
    ebnf extra_body format functions grammar guided_choice guided_grammar guided_json guided_regex json_schema maskloop
    regex schema structural_tag structured_outputs tools
"""
EVERYWHERE: Unsupported = {
    **dict.fromkeys(f"images {_OTHER_WEIGHTS} {_CONSTRAINTS}".split(), OFF),
    "response_format": (*OFF, {"type": "text"}),
    "text": (*OFF, {"format": {"type": "text"}}),
    "tool_choice": ("auto", "none"),
}
"""Each route refuses these fields unless it declares them, so that another API's constraint is never ignored."""

Penalty = Annotated[float, Field(ge=-1e6, le=1e6)]
Divisor = Annotated[float, Field(ge=1e-6, le=1e6)]
"""Beyond these bounds, logits overflow."""

_STRING = re.compile(QUOTED_STRING.encode(), re.DOTALL)


class BodyPart(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    unsupported: ClassVar[Unsupported] = {}

    def pick(self, *names: str) -> Json:
        return given(**{name: getattr(self, name) for name in names})

    def refuse_unsupported(self, place: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value is not None and value not in self.unsupported[name]:
                message = f'"{place}{name}": {json.dumps(value):.80} is not supported; leave it out'
                raise HttpError(400, "unsupported_parameter", message, place + name)


class TemplateSettings(BodyPart):
    """Variables for the chat template. Those that are declared here switch thinking on or off."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class ExtensionFields(BodyPart):
    """The fields that maskloop adds to every API."""

    on_limit: Literal["cut", "close"] | None = None
    confidence: bool | None = None
    describe: bool | None = None
    cache_salt: str | None = None
    image_detail: Literal["low", "auto", "high"] | None = None
    chat_template_kwargs: TemplateSettings | None = None
    source: Any = Field(default=None, description="The text that quotes are pieces of. Without quotes it is ignored.")

    def extensions(self) -> Json:
        source = self.source if isinstance(self.source, str) else None
        same = self.pick("on_limit", "confidence", "describe", "cache_salt", "image_detail")
        return same | given(source=source, chat_template_kwargs=self.template_variables() or None)

    def template_variables(self) -> Json:
        """The `chat_template_kwargs` that are not thinking switches. The option `think` sets those."""
        return (self.chat_template_kwargs and self.chat_template_kwargs.model_extra) or {}

    def thinking_switches(self) -> list[bool]:
        template = self.chat_template_kwargs
        return list(template.pick("enable_thinking", "thinking").values()) if template else []

    def check_source(self, output: object, tools: object) -> None:
        """Some clients send a `source` of their own. It is a fault only if there are quotes, which would ignore it."""
        if not isinstance(self.source, str | None) and QUOTE_KEYWORD in repr((output, tools)):
            raise invalid("source", "must be a string: the text that the answer's quotes are pieces of")


class SamplingFields(ExtensionFields):
    """The sampling fields that mean the same in every API."""

    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Divisor | None = None
    seed: int | None = None
    stop: str | Annotated[Items[str], Field(max_length=limits.STOP_STRINGS)] | None = None

    def sampling(self) -> Json:
        stop = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        same = self.pick("min_p", "presence_penalty", "frequency_penalty")
        return self.extensions() | same | given(repetition_penalty=self.repeat_penalty, stop=stop)

    def seeds(self, count: int) -> list[int | None]:
        """A seed for each of `count` samples. A request's seed of -1 means a random one."""
        return [None if self.seed is None or self.seed == -1 else self.seed + index for index in range(count)]


class Body(BodyPart):
    model: str | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Reads JSON whatever the Content-Type, since `curl -d` calls it a form. Raises `HttpError`."""
        if _values(data) > limits.BODY_VALUES and _values(_STRING.sub(b"", data)) > limits.BODY_VALUES:
            raise HttpError(413, "request_too_large", f"the body holds over {limits.BODY_VALUES:,} JSON values")
        try:
            body = cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise _explained(error) from None
        body.refuse_unsupported()
        return body


def _values(data: bytes) -> int:
    """An upper bound on the JSON values in `data`, found without parsing it."""
    return sum(map(data.count, b",[{"))


def _explained(error: ValidationError) -> HttpError:
    """The first field's error. Of a union's branches, it reports the one that came nearest."""
    faults = error.errors(include_url=False, include_context=False, include_input=False)
    first = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(first, key=lambda each: (len(each["loc"]), each["type"] in ("literal_error", "too_long")))
    if not fault["loc"]:
        return HttpError(400, "invalid_json", f"the body must be a JSON object in UTF-8: {fault['msg']}")
    place = ".".join(f"{key!s:.60}" for key in fault["loc"] if not _names_a_branch(key))
    return invalid(place, "is required" if fault["type"] == "missing" else f"is not valid: {fault['msg']}")


def _names_a_branch(key: str | int) -> bool:
    return isinstance(key, str) and ("[" in key or key in ("str", "int", "bool") or key.startswith("constrained-"))


def given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
