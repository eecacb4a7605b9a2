"""The fields that Ollama's chat and generate share."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from maskloop import limits
from maskloop.grammar.compile.schema import documents
from maskloop.server.bodies import EVERYWHERE, OFF, Body, Extended, Json, Sampled, Unsupported, given
from maskloop.server.faults import invalid
from maskloop.server.openai.shapes import AN_OBJECT
from maskloop.server.service import Service
from maskloop.server.translation import Ask
from maskloop.types import JsonSchema, Prompt

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64, "num_predict": -1}


class OllamaOptions(Sampled):
    unsupported: ClassVar[Unsupported] = {"typical_p": (1,), "tfs_z": (1,), "mirostat": OFF, **EVERYWHERE}

    num_ctx: int | None = None
    num_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: Annotated[float, Field(ge=0)] | None = None
    repeat_last_n: int | None = None

    def translated(self, context: int) -> Json:
        self.refuse_unsupported("options.")
        own: Json = _DEFAULTS | given(**{name: getattr(self, name) for name in _DEFAULTS})
        if own["num_predict"] == 0:
            raise invalid("options.num_predict", "is 0, which leaves no room for an answer; for no limit, give -1")
        return self.sampling() | given(
            context=max(self.num_ctx or 0, 0) or None,
            max_tokens=max(own["num_predict"], 0) or None,
            temperature=max(own["temperature"], 0),
            top_k=max(own["top_k"], 0),
            top_p=min(own["top_p"], 1),
            penalty_window=context if own["repeat_last_n"] < 0 else own["repeat_last_n"],
        )


class Request(Body, Extended):
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("suffix", "template", "_debug_render_only"), OFF),
        **EVERYWHERE,
    }

    stream: bool | None = None
    format: str | Json | None = None
    options: Annotated[OllamaOptions | None, BeforeValidator(lambda value: value or None)] = None
    """PHP writes an empty object as []."""
    think: StrictBool | Literal["low", "medium", "high", "max"] | Annotated[StrictInt, Field(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None = None
    keep_alive: float | str | None = None

    def ask(self, prompt: Prompt, service: Service, *, raw: bool = False, **more: Any) -> Ask:
        """A model that thinks does so by default, as it does in Ollama."""
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise invalid("format", f'must be "json" or a JSON Schema as an object, not {json.dumps(self.format):.60}')
        output = JsonSchema(self.format) if isinstance(self.format, dict) else AN_OBJECT if self.format else None
        think = "high" if self.think == "max" else self.think
        own = self.options or OllamaOptions()
        options = own.translated(service.runtime.stats().context) | given(
            raw=raw,
            think=service.about.thinks and not raw if think is None else think,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            **self.extensions(),
            **more,
        )
        return Ask(prompt, output, options, own.seeds(1))


def repair(tool: Json) -> Json:
    """Ollama's clients write a tool's schema loosely: "defs" for "$defs", and "string, integer" for a union."""
    function = tool.get("function")
    root = function.get("parameters") if isinstance(function, dict) else None
    if isinstance(root, dict) and "defs" in root:
        root.setdefault("$defs", root.pop("defs"))
    for schema in documents.walk(root):
        if isinstance(kinds := schema.get("type"), str) and "," in kinds:
            schema["type"] = [kind.strip() for kind in kinds.split(",") if kind.strip()] or None
    return tool
