"""The request fields that chat, completions and responses share: the constraint, sampling, thinking and tools."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from maskloop import limits
from maskloop.grammar.compile.schema.documents import RULES
from maskloop.grammar.spec import bounds
from maskloop.runtime.intake.messages import joined_parts
from maskloop.server import bodies, images
from maskloop.server.bodies import OFF, BodyPart, Items, Json, Unsupported, given
from maskloop.server.faults import HttpError, invalid
from maskloop.server.replies import SampledPrompt
from maskloop.server.service import Service
from maskloop.types import Choice, Gbnf, JsonSchema, Lark, Prompt, Regex, StructuralTag, ToolCall

AN_OBJECT = JsonSchema({"type": "object"})

_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Count = Annotated[int, Field(ge=0)]
Limit = Annotated[int, Field(ge=-1)]
"""llama.cpp's clients send -1 for no limit."""

_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}
_NO_THINKING = ("disabled", "between_tools")
"""Anthropic's types of `thinking` that turn it off. The second only lets a model report its progress between calls."""
TOKEN_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict")
"""The names for the token limit. The first of them that a request gives is used."""
_CHANGE_THE_ANSWER = """
    allowed_token_ids audio background bad_words chat_template continue_final_message conversation
    custom_logit_processor documents dry_multiplier dynatemp_range echo grammar_lazy guided_whitespace_pattern
    ignore_eos include_stop_str_in_output logits_processors min_new_tokens min_tokens mirostat moderation
    no_repeat_ngram_size no_stop_trim previous_response_id prompt prompt_embeds samplers stop_regex stop_token_ids
    suffix top_a truncate_prompt_tokens use_beam_search xtc_probability
"""
_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(_CHANGE_THE_ANSWER.split(), OFF),
    **bodies.EVERYWHERE,
    **dict.fromkeys(("best_of", "length_penalty", "tfs_z", "typical_p"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "separate_reasoning", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("prompt_logprobs", "web_search_options"), ()),
    "top_n_sigma": (-1, 0),
    "modalities": (["text"],),
}


def _grammar(text: str) -> Gbnf | Lark:
    return Gbnf(text) if _GBNF_RULE.search(text) else Lark(text)


def _tag(tag: object) -> StructuralTag:
    """vLLM also takes xgrammar's older form, of "structures" and "triggers"."""
    if isinstance(tag, str):
        tag = bounds.parsed(tag, "structural tag")
    if isinstance(tag, dict) and "format" not in tag and isinstance(structures := tag.get("structures"), list):
        if not all(isinstance(each, dict) and each.keys() >= {"begin", "schema", "end"} for each in structures):
            raise invalid("structures", 'must each have a "begin", a "schema" and an "end"')
        tags = [
            {"begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": end}
            for begin, schema, end in map(itemgetter("begin", "schema", "end"), structures)
        ]
        tag = {"format": {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}}
    return StructuralTag(tag)


class StructuredOutputs(BodyPart):
    unsupported: ClassVar[Unsupported] = {"whitespace_pattern": OFF}
    kinds: ClassVar[dict[str, Callable[[Any], object]]] = {
        "json": JsonSchema,
        "regex": Regex,
        "choice": Choice,
        "grammar": _grammar,
        "structural_tag": _tag,
    }

    json_: Json | bool | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: Json | str | None = None

    def constraints(self) -> Iterator[tuple[str, object]]:
        self.refuse_unsupported("structured_outputs.")
        for name in (self.model_extra or {}).keys() - self.unsupported.keys():
            if not name.startswith(("disable_", "_")):
                raise invalid(f"structured_outputs.{name:.60}", f"is not one of {', '.join(self.kinds)} or json_object")
        for name, kind in self.kinds.items():
            if (value := getattr(self, "json_" if name == "json" else name)) is not None:
                yield f"structured_outputs.{name}", kind(value)
        if self.json_object:
            yield "structured_outputs.json_object", AN_OBJECT


class ConstraintFields(BodyPart):
    """The many fields in which a request can give a constraint. One that is given is enforced, or refused."""

    response_format: Json | None = None
    structured_outputs: StructuredOutputs | None = None
    grammar: str | None = None
    json_schema: Json | bool | str | None = None
    guided_json: Json | bool | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def output(self, **formats: Json | None) -> object:
        """`formats` are more fields that are like `response_format`."""
        found = dict(self.structured_outputs.constraints() if self.structured_outputs else ())
        for name, wanted in {"response_format": self.response_format, **formats}.items():
            if wanted and (constraint := _format(name, wanted)) is not None:
                found[name] = constraint
        kinds: dict[str, Callable[[Any], object]] = {"grammar": Gbnf, "json_schema": JsonSchema}
        kinds |= {f"guided_{name}": StructuredOutputs.kinds[name] for name in ("json", "regex", "choice", "grammar")}
        for name, kind in kinds.items():
            if (value := getattr(self, name)) not in (None, ""):
                found[name] = kind(value)
        if len(found) > 1:
            raise HttpError(400, "invalid_value", f"the request has more than one constraint: {', '.join(found)}")
        return next(iter(found.values()), None)


def _format(place: str, wanted: Json) -> object:
    """The schema may be nested, as OpenAI's chat has it, or beside the type, as its responses and llama.cpp do."""
    kind, holder = wanted.get("type"), wanted.get("json_schema")
    schemas = [each["schema"] for each in (wanted, holder) if isinstance(each, dict) and each.get("schema") is not None]
    if isinstance(holder, dict) and not holder.keys() & {"schema", "parameters"} and holder.keys() & RULES:
        schemas.append(holder)
    if kind in ("json_object", "json_schema") and (stray := sorted(wanted.keys() & RULES - {"type"})):
        raise invalid(f"{place}.{stray[0]}", 'is part of a schema, which goes in "schema"')
    if len(schemas) > 1 and schemas[0] != schemas[1]:
        raise invalid(place, "has two different schemas; keep one")
    if kind in ("json_schema", "json_object") and schemas:
        return AN_OBJECT if kind == "json_object" and schemas[0] in ({}, True) else JsonSchema(schemas[0])
    if kind == "json_schema" or (kind == "json_object" and holder):
        raise invalid(place, 'has no schema; give {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}')
    if kind == "json_object":
        return AN_OBJECT
    if kind == "structural_tag":
        return _tag(wanted)
    if kind != "text" or schemas:
        known = '"text" with no schema, "json_object", "json_schema" or "structural_tag"'
        raise invalid(f"{place}.type", f"must be {known}, not {json.dumps(kind):.60}")
    return None


def few_biases(biases: object) -> object:
    if isinstance(biases, dict) and len(biases) > limits.BIASES:
        raise ValueError(f"it may name {limits.BIASES:,} tokens at most")
    return biases


class StreamOptions(BodyPart):
    include_usage: bool | None = None


class OpenAiRequest(bodies.Body, ConstraintFields, bodies.SamplingFields):
    unsupported: ClassVar[Unsupported] = _UNSUPPORTED

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    max_completion_tokens: Limit | None = None
    max_output_tokens: Limit | None = None
    max_tokens: Limit | None = None
    max_new_tokens: Limit | None = None
    n_predict: Limit | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Limit | None = None
    repetition_penalty: bodies.Divisor | None = None
    repeat_last_n: Limit | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(few_biases)] | None = None

    def with_defaults(self, service: Service) -> Self:
        """A copy in which each sampling field that the request left out is what the model's makers recommend."""
        own = self.pick(*service.model.sampling) | given(repetition_penalty=self.repeat_penalty)
        return self.model_copy(update={name: each for name, each in service.model.sampling.items() if name not in own})

    def asks(self, prompts: Sequence[Prompt], output: object, **more: Any) -> list[SampledPrompt]:
        """Every route takes every spelling of the token limit."""
        field = next((name for name in self.pick(*TOKEN_LIMITS) if name in self.model_fields_set), "max_tokens")
        if (limit := getattr(self, field)) == 0:
            raise invalid(field, "is 0, which leaves no room for an answer; for no limit, leave it out")
        if len(prompts) * (n := self.n or 1) > limits.CHOICES:
            raise invalid("n", f"times the number of prompts must be at most {limits.CHOICES}")
        self.check_source(output, more.get("tools"))
        options = self.sampling() | given(
            max_tokens=None if limit == -1 else limit,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=max(self.top_k or 0, 0),
            penalty_window=None if self.repeat_last_n == -1 else self.repeat_last_n,
            **self.pick("top_p", "repetition_penalty", "logit_bias"),
            **more,
        )
        return [SampledPrompt(prompt, output, options, self.seeds(n)) for prompt in prompts]


class Reasoning(BodyPart):
    effort: Effort | None = None
    max_tokens: Count | None = None
    enabled: bool | None = None


class Thinking(BodyPart):
    type: str | None = None
    budget_tokens: Count | None = None


class ConversationRequest(OpenAiRequest):
    """A request that goes through the chat template."""

    tools: Annotated[Items[Json], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    thinking_token_budget: Count | None = None
    thinking: Thinking | None = None
    think_: bool | Effort | None = Field(None, alias="think")
    enable_thinking: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def asks(self, prompts: Sequence[Prompt], output: object, **more: Any) -> list[SampledPrompt]:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", 'can\'t go with "add_generation_prompt", which starts a new turn')
        if self.continue_final_message:
            prompts = list(map(_continued, prompts))
        if self.add_generation_prompt is False and not all(map(_has_prefix, prompts)):
            raise invalid("add_generation_prompt", 'can be false only beside "continue_final_message": true')
        return super().asks(prompts, output, **more)

    def think(self, service: Service) -> bool | int | str:
        """A model that thinks does so by default, as OpenAI's do."""
        return self._think(by_default=service.model.thinks)

    def _think(self, *, by_default: bool, effort: Effort | None = None) -> bool | int | str:
        """`effort` is the level in a field of the API's own."""
        reasoning = self.reasoning or Reasoning()
        spellings = [*self.thinking_switches(), reasoning.enabled, self.enable_thinking, self.think_]
        spellings.append(self.thinking.type not in _NO_THINKING if self.thinking else None)
        switches = [each for each in spellings if each is not None]
        effort = effort or self.reasoning_effort or reasoning.effort
        effort = effort or (self.think_ if isinstance(self.think_, str) else None)
        if not all(switches) or effort == "none":
            return False
        for budget in (self.thinking_token_budget, reasoning.max_tokens, (self.thinking or Thinking()).budget_tokens):
            if budget is not None:
                return budget
        return _LEVELS.get(effort, effort) if effort else bool(switches) or by_default

    def tool_options(self) -> Json:
        tools, choice = self.tools, self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            inner = choice.get("allowed_tools", choice)
            if not isinstance(inner, dict) or not isinstance(allowed := inner.get("tools"), list):
                raise invalid("tool_choice", 'of the type "allowed_tools" needs a list of "tools"')
            names = {_name(tool) for tool in allowed}
            tools, choice = [tool for tool in tools or () if _name(tool) in names], inner.get("mode")
        # True is left out, so that a named tool is still called once.
        one_at_most = False if self.parallel_tool_calls is False else None
        return given(tools=tools, tool_choice=choice, parallel_tool_calls=one_at_most)


def _continued(prompt: Prompt) -> Prompt:
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
        raise invalid("continue_final_message", "needs the last message to be the assistant's")
    return [*prompt[:-1], {**prompt[-1], "prefix": True}]


def _has_prefix(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and bool(prompt[-1].get("prefix"))


def _name(tool: object) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return str(function.get("name") if isinstance(function, dict) else None)


def text_of(content: str | list[Json] | None, place: str, kinds: Sequence[str] = ("text",)) -> str:
    if not isinstance(content, list):
        return content or ""
    return joined_parts(_text(part, f"{place}.{index}", kinds, "text is") for index, part in enumerate(content))


def content_of(content: str | list[Json] | None, place: str, kinds: Sequence[str] = ("text",)) -> images.Content:
    """As `text_of`, where images may stand too. Chat nests an image's URL and detail, and responses don't."""

    def piece(part: Json, place: str) -> str | Json:
        if part.get("type") not in ("image_url", "input_image"):
            return _text(part, place, kinds, "text and images are")
        url = part.get("image_url")
        url, detail = (url.get("url"), url.get("detail")) if isinstance(url, dict) else (url, part.get("detail"))
        return images.from_url(url, f"{place}.image_url", detail)

    if not isinstance(content, list):
        return content or ""
    return images.joined(piece(part, f"{place}.{index}") for index, part in enumerate(content))


def _text(part: Json, place: str, kinds: Sequence[str], supported: str) -> str:
    text = part.get("refusal" if part.get("type") == "refusal" else "text")
    if part.get("type") not in (*kinds, "refusal") or not isinstance(text, str):
        problem = f"is of the type {part.get('type')!r:.40}, but only {supported} supported"
        raise invalid(place, f'{problem}: {{"type": "{kinds[0]}", "text": ...}}')
    return text


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
