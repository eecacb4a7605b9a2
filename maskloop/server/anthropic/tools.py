"""Which of a request's tools the model is offered, and whether it must call one."""

import json
from collections.abc import Sequence

from maskloop.runtime.intake.messages import joined_parts
from maskloop.server.anthropic.blocks import AnthropicMessage, Block
from maskloop.server.bodies import Json, given
from maskloop.server.faults import invalid

_SEARCH = "tool_search_tool_"
_HOSTED = ("advisor_", "code_execution_", "mcp_toolset", "web_fetch_", "web_search_", _SEARCH)
"""How the types start of the tools that Anthropic's own servers would run."""
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def tool_options(tools: Sequence[Json], choice: Json | None, messages: Sequence[AnthropicMessage]) -> Json:
    """The runtime's `tools`, `tool_choice` and `parallel_tool_calls`."""
    toolbox = _Toolbox([Block(tool, f"tools.{index}") for index, tool in enumerate(tools)])
    for index, message in enumerate(messages):
        if message.role == "system" or toolbox.deferred:
            for block in message.blocks(index):
                toolbox.follow(block)
    wish = Block(choice or {"type": "auto"}, "tool_choice")
    chosen: str | Json
    if wish.kind == "tool":
        if (name := wish.required("name", str)) in toolbox.hosted:
            raise invalid("tool_choice", f"names {name!r:.80}, a hosted tool, and this server runs no tools itself")
        toolbox.deferred.discard(name)
        chosen = {"name": name}
    elif wish.kind in _CHOICES:
        chosen = _CHOICES[wish.kind]
    else:
        raise invalid("tool_choice.type", f'must be "auto", "any", "tool" or "none", not {wish.kind!r:.60}')
    if not (offered := toolbox.offered()) and wish.kind == "any":
        raise invalid("tool_choice", "asks for a call, but there are no tools to offer; hosted ones are left out")
    one_at_most = False if wish.optional("disable_parallel_tool_use", bool) else None
    return given(tools=offered, tool_choice=chosen, parallel_tool_calls=one_at_most)


class _Toolbox:
    """A request's tools, as its conversation loads, adds and removes them."""

    def __init__(self, tools: Sequence[Block]) -> None:
        self.hosted: set[str | None] = set()
        self.deferred: set[str] = set()
        self._removed: set[str] = set()
        self._own: dict[str, Json] = {}
        # The hosted search is left out, so the tools that it would have found are offered from the start.
        may_defer = not any(_kind(tool).startswith(_SEARCH) for tool in tools)
        for tool in tools:
            if (name := tool.optional("name", str)) in self._own:
                raise invalid(f"{tool.place}.name", f"is {name!r:.80}, as another tool's is; rename one")
            self._declare(tool)
            if name and may_defer and tool.optional("defer_loading", bool):
                self.deferred.add(name)

    def offered(self) -> list[Json]:
        hidden = self.deferred | self._removed
        return [tool for name, tool in self._own.items() if name not in hidden]

    def follow(self, block: Block) -> None:
        if block.kind == "tool_result" and isinstance(content := block.fields.get("content"), list):
            found = (each for each in content if isinstance(each, dict) and each.get("type") == "tool_reference")
            self.deferred.difference_update(str(each.get("tool_name")) for each in found)
        elif block.kind in ("tool_addition", "tool_removal"):
            self._change(block.part("tool"), is_added=block.kind == "tool_addition")

    def _change(self, tool: Block, *, is_added: bool) -> None:
        if tool.kind.startswith("mcp_"):
            return
        if tool.kind == "tool_definition":
            self._declare(tool := tool.part("definition"))
        if (name := tool.optional("name", str)) in self.hosted:
            return
        if name not in self._own:
            raise invalid(f"{tool.place}.name", f"is {name!r:.80}, which is not one of the request's tools")
        self.deferred.discard(name)
        (self._removed.discard if is_added else self._removed.add)(name)

    def _declare(self, tool: Block) -> None:
        """A tool that only the hosted code execution may call is left out with that."""
        kind = _kind(tool)
        if kind.startswith(_HOSTED) or "direct" not in (tool.optional("allowed_callers", list) or ["direct"]):
            self.hosted.add(tool.optional("name", str))
            return
        if kind != "custom":
            problem = f"is {kind!r:.60}, which this server has no schema for"
            raise invalid(f"{tool.place}.type", f'{problem}; give the tool an "input_schema" and no "type"')
        examples = [json.dumps(each, ensure_ascii=False) for each in tool.optional("input_examples", list) or ()]
        description = [tool.optional("description", str) or "", *(f"Example input: {each}" for each in examples)]
        name, schema = tool.required("name", str), tool.required("input_schema", dict)
        self._own[name] = {"name": name, "description": joined_parts(description), "parameters": schema}


def _kind(tool: Block) -> str:
    return tool.optional("type", str) or "custom"
