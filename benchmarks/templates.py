"""Holds the formats of tool calls to real chat templates.

    python benchmarks/templates.py FOLDER

FOLDER has the templates as `*.jinja`, such as those in llama.cpp's models/templates. No model is needed: each template
gets a tokenizer of single bytes, in which every tag that it writes is a special token. Sample calls are rendered by
transformers alone, and their text must pass the grammar of a request and parse back to the same calls. A sample of
thinking must lie between the marks that the request would look for.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import tokenizers
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerFast

from maskloop import AnswerError, MaskloopError, ToolCall
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.grammar.compile.compiler import Compiler
from maskloop.runtime.intake.request import Intake

PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How long"},
    "exact": {"type": "boolean", "description": "Whether to round"},
    "hours": {"type": "array", "items": {"type": "string"}, "description": "When"},
    "units": {"type": "object", "additionalProperties": {"type": "string"}, "description": "In what"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}
    for name, parameters in (
        ("get_weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
        ("get_time", {"type": "object", "properties": {}, "required": []}),
    )
]
SIMPLE = ("get_weather", {"city": "São Paulo", "days": 3})
NESTED = ("get_weather", {"city": "Oslo", "exact": True, "hours": ["noon", "dusk"], "units": {"wind": "m/s"}})
REPLIES = [[SIMPLE], [NESTED], [("get_time", {})], [SIMPLE, NESTED]]
QUESTION = {"role": "user", "content": "Will it rain?"}
THOUGHTFUL = {"role": "assistant", "content": "Surely", "reasoning_content": "Pondering", "thinking": "Pondering"}
TAG = re.compile(r"""<[^<>\s"'=+{}~]{2,40}>|\[/?[A-Z_]{3,}\]""")
END = "</s>"


class Model:
    """A template, and a tokenizer that stands in for its model's."""

    def __init__(self, source: str) -> None:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        self.inner = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token=END, chat_template=source
        )
        samples = self.render([QUESTION, THOUGHTFUL]) + "".join(self.texts_of([SIMPLE]))
        self.inner.add_tokens(sorted(set(TAG.findall(source + samples))), special_tokens=True)
        # The last tag of a turn that answers is taken for the one that stops the model.
        ends = TAG.findall(self.render([QUESTION, THOUGHTFUL]).partition("Surely")[2].partition(END)[0])
        self.stops = [END, *ends[-1:]]
        ids = self.inner.convert_tokens_to_ids(self.stops)
        self.tokenizer = Tokenizer(TokenizerWrapper(self.inner, eos_token_ids=ids), len(self.inner))
        self.intake = Intake(self.tokenizer, 10**6)

    def render(self, messages: list[dict[str, Any]], **settings: Any) -> str:
        with suppress(Exception):
            return str(self.inner.apply_chat_template(messages, tokenize=False, **settings))
        return ""

    def texts_of(self, calls: list[tuple[str, dict[str, Any]]]) -> Iterator[str]:
        """What the template writes for the calls, in each way of passing them that it takes."""
        for as_text, content, has_name in product((False, True), ("", None), (False, True)):
            made = [
                {
                    "id": f"functions.{name}:{index}" if has_name else f"a1B2c3D4{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(own, ensure_ascii=False) if as_text else own},
                }
                for index, (name, own) in enumerate(calls)
            ]
            turn = {"role": "assistant", "content": content, "reasoning_content": "", "tool_calls": made}
            text = self.render([QUESTION, turn], tools=TOOLS)
            reply = text.rpartition(QUESTION["content"])[2]
            if all(name in reply and str(own.get("city", "")) in reply for name, own in calls):
                yield reply

    def has_a_way(self) -> bool:
        """Whether the template writes calls or reads tools. Those that only say "tool" for a role do neither."""
        reads = re.search(r"\{[%{][^}]*\b(tools|xml_tools|functions)\b", self.inner.chat_template)
        return bool(reads or any(self.texts_of([SIMPLE])))

    def fault_in_calls(self) -> str | None:
        request = self.intake.prepare([QUESTION], None, {"tools": TOOLS, "tool_choice": "required"})
        grammar = Compiler(self.tokenizer.vocabulary).compile(request.grammar)
        for calls in REPLIES:
            texts = list(dict.fromkeys(self.texts_of(calls)))
            if texts and not any(self._reads_back(grammar, text, calls) for text in texts):
                return f"it writes {texts[0][-300:]!r}"
        return None

    def fault_in_thinking(self) -> str | None:
        turn = self.render([QUESTION, THOUGHTFUL], enable_thinking=True, thinking=True)
        if not (between := re.search("Pondering(.*)Surely", turn, re.DOTALL)):
            return None
        thought = self.intake.prepare([QUESTION], None, {"think": True}).row.thought
        closing = self.inner.decode([*getattr(thought, "before_closing", ()), *thought.closing]) if thought else None
        return None if closing == between[1] else f"it closes thinking with {between[1]!r}, not {closing!r}"

    def _reads_back(self, grammar: Any, text: str, calls: list[tuple[str, dict[str, Any]]]) -> bool:
        """The turn's own marks are unknown, so any piece around the calls will do, if it leaves out no bracket."""
        first = text.index(calls[0][0])
        starts = [at for at in range(first + 1) if not re.search(r"[{[]\s*$", text[:at])]
        for start in filter(lambda at: grammar.matcher().admits(text[at:first].encode()), starts):
            for end in range(len(text), first, -1):
                if grammar.admits(text[start:end]) and not text[end:].lstrip().startswith(("]", "}", ")")):
                    with suppress(AnswerError):
                        if grammar.check(text[start:end]) == [ToolCall(*call) for call in calls]:
                            return True
        return False


def verdict(model: Model) -> tuple[str, str]:
    """One of a few outcomes, and its details."""
    if not model.render([QUESTION], add_generation_prompt=True, tools=TOOLS) + model.render([QUESTION]):
        return "fails on any message", ""
    if model.tokenizer.dialect.calls is None:
        return "plain, although it has a way" if model.has_a_way() else "plain, and it has no way", ""
    if fault := model.fault_in_calls():
        return "own format, but a call is not read back", fault
    return "own format", "" if any(model.texts_of([SIMPLE])) else "it writes no calls"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    counts: Counter[str] = Counter()
    for file in sorted(parser.parse_args().folder.glob("*.jinja")):
        model = Model(file.read_text())
        try:
            (outcome, details), thinking = verdict(model), model.fault_in_thinking()
        except MaskloopError as error:
            outcome, details, thinking = "refused", str(error), None
        counts.update([outcome, *["(thinking is not closed as it writes it)"] * bool(thinking)])
        print(f"{file.stem}: " + "; ".join(filter(None, (outcome, details, thinking))), flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()
