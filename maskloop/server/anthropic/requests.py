"""The body of /v1/messages and of its count_tokens. It also takes the constraints and sampling of OpenAI's routes."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from maskloop import limits
from maskloop.server.anthropic import blocks, tools
from maskloop.server.anthropic.blocks import AnthropicMessage, Block
from maskloop.server.bodies import OFF, Items, Json, Unsupported
from maskloop.server.faults import HttpError, invalid
from maskloop.server.openai.requests import ConversationRequest, Thinking
from maskloop.server.replies import SampledPrompt
from maskloop.server.service import Service

_ALL = ("all", {"type": "all"})


class AnthropicThinking(Thinking):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputConfig(blocks.TurnConfig):
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}

    format: Json | None = None


class MessagesRequest(ConversationRequest):
    unsupported: ClassVar[Unsupported] = {
        **ConversationRequest.unsupported,
        **dict.fromkeys(("compaction", "container", "logprobs"), OFF),
    }

    messages: Annotated[Items[AnthropicMessage], Field(min_length=1, max_length=limits.MESSAGES)]
    system: str | Items[Json] | None = None
    stop_sequences: Annotated[Items[str], Field(max_length=limits.STOP_STRINGS)] | None = None
    tool_choice: Json | None = None
    thinking: AnthropicThinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = Field(default=None, description="The older place of `output_config.format`.")
    context_management: Json | None = None
    thread: Json | None = Field(default=None, description="Refused, since no conversation is kept.")
    n: Literal[1] | None = None
    top_logprobs: Literal[0] | None = None

    def ask(self, service: Service) -> SampledPrompt:
        if self.thread:  # This code makes Anthropic's tool runner go on without threads.
            problem = '"thread" is not supported; leave it out, and send the whole conversation each time'
            raise HttpError(400, "thread_unsupported_request", problem, "thread")
        config = self.output_config or OutputConfig()
        config.refuse_unsupported("output_config.")
        self._refuse_edits()
        (ask,) = self.with_defaults(service).asks(
            [blocks.turns_of(self.messages)],
            self.output(output_format=self.output_format, **{"output_config.format": config.format}),
            system=blocks.system_prompt(self.system),
            think=self.think(service),
            **self.tool_options(),
        )
        return ask

    def sampling(self) -> Json:
        options = super().sampling()
        return options | {"stop": [*options["stop"], *filter(None, self.stop_sequences or ())]}

    def think(self, service: Service) -> bool | int | str:
        """A model thinks only when it is asked to, as in Anthropic's API. A message's effort replaces the request's."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        return self._think(by_default=False, effort=effort)

    def tool_options(self) -> Json:
        options = tools.tool_options(self.tools or (), self.tool_choice, self.messages)
        return options | ({"parallel_tool_calls": False} if self.parallel_tool_calls is False else {})

    def _refuse_edits(self) -> None:
        """No conversation is edited here. Claude Code sends the one edit that keeps everything."""
        edits = Block(self.context_management or {}, "context_management").optional("edits", list)
        for index, edit in enumerate(edits or ()):
            place = f"context_management.edits.{index}"
            if not isinstance(edit, dict):
                raise invalid(place, "must be an object")
            if not Block(edit, place).kind.startswith("clear_thinking_") or edit.get("keep") not in _ALL:
                problem = f'"{place}" is not supported, since this server edits no conversation; leave it out'
                raise HttpError(400, "unsupported_parameter", problem, place)
