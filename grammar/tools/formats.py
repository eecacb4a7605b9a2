"""How each family of models writes a tool call. The formats have xgrammar's names, and match its structural tags."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Tags:
    """Nothing is escaped. An argument is `key`, its name, `text` and a string or `json` and JSON, then `end`."""

    key: str
    text: str
    json: str
    end: str


@dataclass(frozen=True)
class Quotes:
    """A notation like JSON, with bare keys, no spaces, no escapes, and `mark` around each string."""

    mark: str


Notation = Tags | Quotes | None
"""How a call's arguments are written. None means JSON."""

NAME = r"[\w.:/ -]{1,128}"
NUMBER = "#"
"""In a format's `after`, this stands for the call's number in the conversation."""


@dataclass(frozen=True)
class CallFormat:
    """A call is `before`, the name, `after`, the arguments and `tail`. `opening` and `closing` go around them all."""

    before: str
    after: str
    tail: str
    between: str | None = ""
    """The text between two calls, or None if a reply has only one call."""
    opening: str = ""
    closing: str = ""
    notation: Notation = None
    leads: str = ""
    """If set, a reply calls tools only if it starts with this. Otherwise its calls start at the first tag."""
    answer: str = ""
    """The text that comes before a reply that calls nothing."""
    sign: str = ""
    """The text by which the chat template is recognised, if it writes a call otherwise than the model does."""

    @cached_property
    def trigger(self) -> str:
        return self.leads or (self.opening + self.before).partition(">")[0] + ">"

    @cached_property
    def head(self) -> re.Pattern[str]:
        """A regex for a call up to its arguments. Its one group is the tool's name."""
        return re.compile(rf"{re.escape(self.before)}({NAME})" + r"\d+".join(map(re.escape, self.after.split(NUMBER))))

    @property
    def is_bare(self) -> bool:
        """Whether an answer in JSON could be taken for a call."""
        return self.trigger.startswith("{")

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        each = (
            self.before + name + self.after.replace(NUMBER, str(index)) + _written(arguments, self.notation) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + (self.between or "").join(each) + self.closing


def _written(value: Any, notation: Notation) -> str:
    match notation, value:
        case Tags(key, text, json_, end), _:
            return "".join(
                key + name + (text + each if isinstance(each, str) else json_ + _written(each, None)) + end
                for name, each in value.items()
            )
        case Quotes(mark), str():
            return f"{mark}{value}{mark}"
        case Quotes(), dict():
            members = (f"{key}:{_written(value[key], notation)}" for key in sorted(value, key=str.lower))
            return "{" + ",".join(members) + "}"
        case Quotes(), list():
            return "[" + ",".join(_written(item, notation) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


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
    "harmony": CallFormat(
        "<|channel|>commentary to=functions.",
        "<|constrain|>json<|message|>",
        "",  # A stop token ends the call.
        None,
        leads="<|channel|>commentary",
        answer="<|channel|>final<|message|>",
        sign="<|channel|>commentary json<|message|>",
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
}


def recognise(rendered: str, call: tuple[str, dict[str, Any]]) -> str | None:
    """Names the format in which a chat template wrote `call`. An exact fit wins over one that differs in whitespace."""
    signs = {name: form.sign or form.write([call]) for name, form in FORMATS.items() if name != PLAIN}
    exact = [name for name, sign in signs.items() if sign in rendered]
    near = [name for name, sign in signs.items() if "".join(sign.split()) in "".join(rendered.split())]
    return next(iter(exact + near), None)
