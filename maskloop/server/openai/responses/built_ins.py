"""The tools that the API defines and the client runs. OpenAI's models know them by heart, and others must be told."""

import json
from dataclasses import dataclass, field

from maskloop.server.bodies import Json, given

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_COUNT = {"type": "integer", "minimum": 1}


@dataclass(frozen=True)
class BuiltIn:
    """The model calls it as a function that is named by its type. A call's item has that type, and then "_call"."""

    description: str
    parameters: Json
    holder: str
    """The field of a call's item that holds the arguments."""
    constants: Json = field(default_factory=dict)
    """What the API wants beside the arguments, and the model need not write."""
    item_fields: Json = field(default_factory=dict)

    def function(self, tool: Json) -> Json:
        """The function for a request's tool, which may bring a description, parameters or skills of its own."""
        description = tool.get("description") or self.description
        if isinstance(environment := tool.get("environment"), dict) and (skills := environment.get("skills")):
            description = f"{description}\nThese skills can be read there: {json.dumps(skills, ensure_ascii=False)}"
        return {"description": description, "parameters": tool.get("parameters") or self.parameters}

    def fields(self, arguments: Json) -> Json:
        """The fields of the item for a call with these arguments."""
        return {self.holder: self.constants | arguments, **self.item_fields}

    def arguments(self, held: object) -> object:
        """The arguments that the model wrote, from what an earlier call's item holds."""
        if not isinstance(held, dict):
            return held
        return given(**{name: value for name, value in held.items() if value != self.constants.get(name)})


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_DIFF = (
    'For create_file, each line of the file after a "+". For update_file, hunks that each start with a line "@@", '
    'and whose other lines start with " " if they stay, "-" if they go and "+" if they are new.'
)
_OPERATION = _object(
    "type",
    "path",
    type=_TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
    path=_TEXT,
    diff=_TEXT | {"description": _DIFF},
)
_NEEDS_DIFF = {"if": {"properties": {"type": {"const": "delete_file"}}}, "else": {"required": ["diff"]}}

BUILT_INS = {
    "local_shell": BuiltIn(
        "Runs a program on the user's machine. The command is the program's name, and then its arguments.",
        _object("command", command=_TEXTS, working_directory=_TEXT, timeout_ms=_COUNT),
        "action",
        constants={"type": "exec", "env": {}},
    ),
    "shell": BuiltIn(
        "Runs shell commands on the user's machine, one after another.",
        _object("commands", commands=_TEXTS, timeout_ms=_COUNT, max_output_length=_COUNT),
        "action",
    ),
    "apply_patch": BuiltIn("Creates, changes or deletes one file.", _OPERATION | _NEEDS_DIFF, "operation"),
    "tool_search": BuiltIn(
        "Finds more tools, which can then be called.",
        _object("query", query=_TEXT),
        "arguments",
        item_fields={"execution": "client"},
    ),
}
