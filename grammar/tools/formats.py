"""How a model writes a tool call, and the formats that are known by name.

A format that xgrammar knows has xgrammar's name, and matches its structural tag. Any other template's format is worked
out from what the template writes: see `derivation`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from maskloop.grammar.tools import frames
from maskloop.grammar.tools.frames import NUMBER, either

Literals = Literal["json", "constants", "python"]
"""How values may be spelt: only as JSON, also with `True`, `False` and `None`, or also with single quotes."""


@dataclass(frozen=True)
class Tags:
    """Nothing is escaped. An argument is `key`, its name, `text` and a string or `json` and JSON, then `end`."""

    key: str
    text: str
    json: str
    end: str
    literals: Literals = "json"


@dataclass(frozen=True)
class Quotes:
    """A notation like JSON, with bare keys, no spaces, no escapes, and `mark` around each string."""

    mark: str


@dataclass(frozen=True)
class Keywords:
    """The keyword arguments of a call in Python, as in `city="Oslo", days=2`."""

    literals: Literals = "python"


Notation = Tags | Quotes | Keywords | None
"""How a call's arguments are written. None means JSON."""

Call = tuple[str, dict[str, Any]]
"""A tool's name, and the arguments."""

NAME = r"[\w.:/ -]{1,128}"
TAG = r"<[^<>\n]*>|\[/?[A-Z_]+\]"
"""A regex for the marks that templates use, such as `<tool_call>` and `[ARGS]`."""


@dataclass(frozen=True)
class CallFormat:
    """A call is `before`, the name, `after`, the arguments and `tail`. `opening` and `closing` go around them all.
    These are `frames`."""

    before: str
    after: str
    tail: str
    between: str | None = ""
    """The text between two calls, or None if a reply has only one call."""
    opening: str = ""
    closing: str = ""
    notation: Notation = None
    leads: str = ""
    """If set, a reply calls tools only if it starts with this frame. Otherwise its calls start at the first tag."""
    answer: str = ""
    """The text that comes before a reply that calls nothing."""
    flexible: bool = False
    """The arguments are JSON in a layout of the model's own, so they may have any whitespace."""

    @cached_property
    def trigger(self) -> str:
        """The text that starts the calls. `Offer.triggers` has the others, if `leads` can be written in more ways."""
        if self.leads:
            return frames.choices(self.leads)[0]
        start = frames.fixed_start(self.opening + self.before)
        return start[: tag.end()] if (tag := re.search(TAG, start)) else start.partition("{")[0]

    @property
    def ending(self) -> str:
        """What follows the last call. A model that starts a new line may mean to talk, so with no `closing` it can
        still end there, rather than have to call again."""
        return self.closing or either("", *frames.choices(self.between or ""))

    @property
    def is_bare(self) -> bool:
        """Whether a call starts as an answer in JSON might."""
        return self.leads.startswith(("{", "["))

    @property
    def text(self) -> str:
        """All that the format itself may write, in which to look for special tokens."""
        own = self.answer + self.opening + self.before + self.after + self.tail + (self.between or "") + self.closing
        return own + written({"a": "", "b": 0}, self.notation)

    def write(self, calls: Sequence[Call]) -> str:
        def call(index: int, name: str, arguments: dict[str, Any]) -> str:
            head = ((self.between or "") if index else self.opening) + self.before + frames.TOOL + self.after
            return (
                frames.filled(head, name, index)
                + written(arguments, self.notation)
                + frames.filled(self.tail, name, index)
            )

        return "".join(call(index, *each) for index, each in enumerate(calls)) + frames.filled(self.closing)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "CallFormat":
        """Undoes `dataclasses.asdict`."""
        own = fields["notation"]
        notation: Any = own and (Tags if "key" in own else Quotes if "mark" in own else Keywords)(**own)
        return cls(**fields | {"notation": notation})


def written(value: Any, notation: Notation) -> str:
    match notation, value:
        case Tags(key, text, json_, end), _:
            return "".join(
                key + name + (text + each if isinstance(each, str) else json_ + written(each, None)) + end
                for name, each in value.items()
            )
        case Keywords(), _:
            return ", ".join(f"{name}={_in_python(each)}" for name, each in value.items())
        case Quotes(mark), str():
            return f"{mark}{value}{mark}"
        case Quotes(), dict():
            members = (f"{key}:{written(value[key], notation)}" for key in sorted(value, key=str.lower))
            return "{" + ",".join(members) + "}"
        case Quotes(), list():
            return "[" + ",".join(written(item, notation) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def _in_python(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_in_python(key)}: {_in_python(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_in_python, value)) + "]"
    return repr(value) if isinstance(value, bool | None) else written(value, None)


def _json_list(opening: str, closing: str) -> CallFormat:
    return CallFormat('{"name": "', '", "arguments": ', "}", ", ", opening + "[", "]" + closing)


def _deepseek(call: str, after: str, tail: str, between: str) -> CallFormat:
    def mark(words: str) -> str:
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    sep = mark("tool sep")
    before, after, tail = mark("tool call begin") + call.format(sep), after.format(sep), tail + mark("tool call end")
    return CallFormat(before, after, tail, between, mark("tool calls begin"), mark("tool calls end"))


def _dsml(calls: str, space: str = "") -> CallFormat:
    ns = f"\uff5cDSML\uff5c{space}"
    tags = Tags(f'<{ns}parameter name="', '" string="true">', '" string="false">', f"</{ns}parameter>\n")
    opening, closing = f"<{ns}{calls}>\n", f"</{ns}{calls}>"
    return CallFormat(f'<{ns}invoke name="', '">\n', f"</{ns}invoke>\n", "", opening, closing, tags)


def _tagged(before: str, after: str, tail: str, between: str, tags: tuple[str, str, str]) -> CallFormat:
    """`tags` come before an argument's name, before its value, and after that. They don't show the value's kind."""
    key, value, end = tags
    return CallFormat(before, after, tail, between, notation=Tags(key, value, value, end))


PLAIN, TAGGED = "plain", "qwen_3"
"""A model with no format of its own uses `PLAIN`, or `TAGGED` if the answer is JSON too."""

FORMATS = {
    PLAIN: CallFormat('{"name": "', '", "arguments": ', "}", "\n", leads='{"name"'),
    TAGGED: CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n"),
    "exaone": CallFormat('<tool_call>{"name": "', '", "arguments": ', "}</tool_call>", "\n"),
    "llama": CallFormat('{"name": "', '", "parameters": ', "}", None, leads='{"name"'),
    "kimi": CallFormat(
        "<|tool_call_begin|>functions.",
        f":{NUMBER}<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "harmony": CallFormat(  # The model names the tool after the channel, and the template names it before.
        either("<|channel|>commentary ", " ", "") + "to=functions.",
        either("<|constrain|>", " <|constrain|>", "<|channel|>commentary ") + "json<|message|>",
        "",  # A stop token ends the call.
        None,
        leads=either("<|channel|>commentary", "to=functions."),
        answer="<|channel|>final<|message|>",
    ),
    "deepseek_r1": _deepseek("function{}", "\n```json\n", "\n```", "\n"),
    "deepseek_v3_1": _deepseek("", "{}", "", ""),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v4_1": _dsml("calls", " "),
    "qwen_3_5": _tagged(
        "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", "\n", ("<parameter=", ">\n", "\n</parameter>\n")
    ),
    "mimo": _tagged("<tool_call><function=", ">", "</function></tool_call>", "", ("<parameter=", ">", "</parameter>")),
    "minimax": CallFormat(
        '<invoke name="',
        '">\n',
        "</invoke>\n",
        opening="<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
        notation=Tags('<parameter name="', '">', '">', "</parameter>\n"),
    ),
    "glm_4_7": _tagged("<tool_call>", "", "</tool_call>", "", ("<arg_key>", "</arg_key><arg_value>", "</arg_value>")),
    "glm_4_5": _tagged(
        "<tool_call>", "\n", "</tool_call>", "\n", ("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
    ),
    "gemma_4": CallFormat("<|tool_call>call:", "", "<tool_call|>", notation=Quotes('<|"|>')),
    "granite_3": _json_list("<|tool_call|>", ""),
    "phi_4": _json_list("<|tool_call|>", "<|/tool_call|>"),
    "lfm_2": CallFormat("", "(", ")", ", ", "<|tool_call_start|>[", "]<|tool_call_end|>", Keywords()),
    "olmo_3": CallFormat("", "(", ")", "\n", "<function_calls>", "</function_calls>", Keywords()),
}

SIGNS = {"<|/tool|>": "phi_4", "<|tool_call|>": "granite_3", "List of tools: ": "lfm_2", "<functions>": "olmo_3"}
"""Some templates list the tools, but neither write a call nor show how to. These texts in them give the format away."""
