"""A request's tools, as the runtime takes them. The model knows a tool in a namespace as `namespace.name`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from maskloop import limits
from maskloop.grammar.tools.formats import NAME
from maskloop.server.bodies import Json
from maskloop.server.faults import invalid
from maskloop.server.openai.responses.built_ins import BUILT_INS

_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "programmatic_",
    "clock",
    "video_",
)
"""How the types of the tools that OpenAI's servers run begin. Some end with a version."""


@dataclass(frozen=True)
class OfferedTool:
    kind: str
    """It is "function", "custom", or the type of a built-in tool."""
    name: str
    namespace: str | None
    definition: Json
    namespace_description: str = ""

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


def is_hosted(tool: Json) -> bool:
    """Whether the server would have to run the tool, or the call. This server runs none."""
    kind, environment = str(tool.get("type")), tool.get("environment")
    if kind == "shell":
        return isinstance(environment, dict) and environment.get("type") != "local"
    return tool.get("execution") != "client" if kind == "tool_search" else kind.startswith(_HOSTED)


class Toolset:
    def __init__(self, lists: Mapping[str, Sequence[Json]]) -> None:
        """`lists` has each list of tools by its place in the request. A later list may define a tool again."""
        self.tools: dict[str, OfferedTool] = {}
        self._by_own_name: dict[str, dict[str, OfferedTool]] = {}
        for place, listed in lists.items():
            names = set[str]()
            for tool in offered(listed, place):
                if (name := tool.full_name) in names or self.tools.get(name, tool).name != tool.name:
                    raise invalid(place, f"has a second tool that the model would know as {name!r:.130}; rename one")
                names.add(name)
                self.tools[name] = self._by_own_name.setdefault(tool.name, {})[name] = tool
                if len(self.tools) > limits.TOOLS:
                    raise invalid(place, f"makes more than {limits.TOOLS} tools, with those in namespaces; offer fewer")

    def full_name(self, namespace: str | None, name: str) -> str:
        """The name that the model knows. Some clients leave a namespace out, which will do if only one has the name."""
        holders = self._by_own_name.get(name, {})
        if namespace or name in self.tools or len(holders) != 1:
            return _full_name(namespace, name)
        return next(iter(holders))

    def chosen(self, choice: str | Json | None) -> tuple[list[Json], object]:
        """The runtime's `tools` and `tool_choice`, for a request's choice. Raises `HttpError`."""
        if not isinstance(choice, dict):
            return _declarations(self.tools.values()), choice
        if choice.get("type") == "namespace":
            return _declarations(self._named(choice, "tool_choice")), "required"
        if choice.get("type") != "allowed_tools":
            (tool,) = self._named(choice, "tool_choice")
            return _declarations(self.tools.values()), {"type": "function", "name": tool.full_name}
        inner = choice.get("allowed_tools", choice)
        listed = inner.get("tools") if isinstance(inner, dict) else None
        if not _are_objects(listed) or len(listed) > limits.TOOLS:
            raise invalid("tool_choice", f'of the type "allowed_tools" needs a list of up to {limits.TOOLS} "tools"')
        found = (self._named(each, f"tool_choice.tools.{index}") for index, each in enumerate(listed))
        allowed = {tool.full_name for tools in found for tool in tools}
        return _declarations(tool for name, tool in self.tools.items() if name in allowed), inner.get("mode")

    def _named(self, choice: Json, place: str) -> list[OfferedTool]:
        """The tool that a choice names, or all those of the namespace that it names."""
        kind, name = str(choice.get("type")), str(_unwrapped(choice).get("name"))
        if kind == "namespace":
            found = [tool for tool in self.tools.values() if tool.namespace == name]
        else:
            name = kind if kind in BUILT_INS else self.full_name(choice.get("namespace"), name)
            found = [self.tools[name]] if name in self.tools and not kind.startswith(_HOSTED) else []
        if found:
            return found
        if kind.startswith(_HOSTED) or kind in BUILT_INS:
            raise invalid(place, f"names {kind!r:.60}, which is not offered; this server runs no hosted tools")
        if name in self._by_own_name:
            raise invalid(place, f'names {name!r:.130}, which several namespaces have; add its "namespace"')
        raise invalid(place, f"names {name!r:.130}, which is not one of the tools ({', '.join(self.tools):.200})")


def offered(tools: Sequence[Json], place: str) -> Iterator[OfferedTool]:
    """The tools that a model can call. Raises `HttpError`."""
    for index, tool in enumerate(tools):
        kind, at = str(tool.get("type")), f"{place}.{index}"
        if is_hosted(tool):
            continue
        if kind in BUILT_INS:
            yield OfferedTool(kind, kind, None, BUILT_INS[kind].function(tool))
        elif kind != "namespace":
            yield _own_tool(tool, at)
        elif _are_objects(members := tool.get("tools")):
            namespace, about = _name(tool, at), str(tool.get("description") or "")
            yield from (_own_tool(each, f"{at}.tools.{n}", namespace, about) for n, each in enumerate(members))
        else:
            raise invalid(f"{at}.tools", "must be a list of function and custom tools")


def _own_tool(tool: Json, place: str, namespace: str | None = None, about: str = "") -> OfferedTool:
    kind = tool.get("type") or "function"
    if kind == "function":
        definition = _unwrapped(tool) | {"type": kind}
    elif kind == "custom":
        definition = {key: tool.get(key) for key in ("type", "name", "description", "format")}
    else:
        known = ", ".join(["function", "custom", *(() if namespace else ("namespace", *BUILT_INS))])
        raise invalid(f"{place}.type", f"is {kind!r:.60}, which is not supported; use one of {known}")
    if not isinstance(definition.get("description") or "", str):
        raise invalid(f"{place}.description", "must be a string")
    return OfferedTool(kind, _name(definition, place), namespace, definition, about)


def _declarations(tools: Iterable[OfferedTool]) -> list[Json]:
    """Chat templates have no place for a namespace, so its description comes once, with its first tool."""
    declarations, described = [], set[str | None]()
    for tool in tools:
        declarations.append(declaration := tool.definition | {"name": tool.full_name})
        if tool.namespace_description and tool.namespace not in described:
            described.add(tool.namespace)
            about = f"About all the {tool.namespace} tools: {tool.namespace_description}"
            declaration["description"] = f"{declaration.get('description') or ''}\n\n{about}".lstrip()
    return declarations


def _are_objects(value: object) -> TypeGuard[list[Json]]:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _name(tool: Json, place: str) -> str:
    if not isinstance(name := tool.get("name"), str) or not re.fullmatch(NAME, name):
        raise invalid(f"{place}.name", f"must be 1 to 128 letters, digits, spaces or _ . : / -, not {name!r:.80}")
    return name


def _unwrapped(tool: Json) -> Json:
    """Some clients wrap a function as chat completions do."""
    return inner if isinstance(inner := tool.get("function"), dict) else tool
