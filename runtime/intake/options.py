"""A request's options: their names, their ranges, and the errors for the wrong ones."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, StrictBool, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.runtime.intake.attachments import as_list


def _stop_string(stop: str) -> str:
    if not 0 < len(stop.encode()) <= limits.STOP_STRING_BYTES:
        raise ValueError(f"a stop string must have 1 to {limits.STOP_STRING_BYTES} bytes")
    return stop


def _bias(amount: float) -> float:
    if amount != -math.inf and not abs(amount) <= 1e9:
        raise ValueError("a bias must be within 1e9 of zero, or -inf to ban the token")
    return amount


_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Stop = Annotated[str, AfterValidator(_stop_string)]


class Options(TypedDict, total=False):
    """docs/embedding.md says what each one does. None stands for the default."""

    system: str | None
    source: str | None
    images: Sequence[Any] | None
    image_detail: Literal["low", "auto", "high"] | None
    raw: bool | None
    describe: bool | None
    max_tokens: Annotated[int, Field(ge=1)] | None
    on_limit: Literal["cut", "close"] | None
    context: Annotated[int, Field(ge=1)] | None
    timeout: Annotated[float, Field(ge=0)] | None
    temperature: Annotated[_Finite, Field(ge=0, le=1e6)] | None
    top_k: Annotated[int, Field(ge=0)] | None
    top_p: Annotated[float, Field(ge=0, le=1)] | None
    min_p: Annotated[float, Field(ge=0, le=1)] | None
    logit_bias: Mapping[int, Annotated[float, AfterValidator(_bias)]] | None
    repetition_penalty: Annotated[_Finite, Field(gt=0)] | None
    presence_penalty: _Finite | None
    frequency_penalty: _Finite | None
    penalty_window: Annotated[int, Field(ge=0)] | None
    seed: int | None
    stop: Annotated[Sequence[_Stop], Field(max_length=limits.STOP_STRINGS)] | None
    logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None
    confidence: bool | None
    cache_salt: str | None
    tools: Annotated[Sequence[Any], Field(max_length=limits.TOOLS)] | None
    tool_choice: Any
    parallel_tool_calls: bool | None
    think: Annotated[StrictInt, Field(ge=0)] | StrictBool | Literal["low", "medium", "high"] | None
    chat_template_kwargs: Mapping[str, JsonValue] | None


_ADAPTER = TypeAdapter(Options)


def validate(given: Mapping[str, Any], others: Iterable[str] = ()) -> Options:
    """A checked copy, without the Nones. Raises `TypeError` for an unknown name, as Python itself would.
    `others` are the caller's other arguments, which it may have meant."""
    for name in given.keys() - Options.__annotations__.keys():
        close = difflib.get_close_matches(name, [*Options.__annotations__, "output", *others], n=1)
        raise TypeError(f"unexpected keyword argument {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if "images" in options and (images := as_list(options.pop("images"))):
        options["images"] = images
    if options.get("logprobs") is False:
        del options["logprobs"]
    try:
        return _ADAPTER.validate_python(options)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["loc"][0] == "think":
            reason = 'it must be True, False, a number of tokens, "low", "medium" or "high"'
        raise ArgumentError(f"{first['loc'][0]} can't be {first['input']!r:.60}: {reason}") from None
