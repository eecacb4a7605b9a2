"""What a request allows the model to do with its tools."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property

from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools import frames
from maskloop.grammar.tools.formats import FORMATS, CallFormat


@dataclass(frozen=True)
class Offer:
    """All that the grammar of a reply depends on."""

    format: CallFormat | str
    """A format, or the name of one in `FORMATS`."""
    tools: Mapping[str, GrammarSpec]
    required: bool
    most: int
    output: GrammarSpec | None = None
    """What a reply that calls nothing must fit."""
    markers: Mapping[str, int] = field(default_factory=dict)
    """The ids of the format's special tokens, by their text."""
    after_results: bool = False
    """The reply has an `output`, and follows the results of calls. A model that would talk then means to answer, where
    before any call it may only mean to announce one."""

    @property
    def form(self) -> CallFormat:
        return FORMATS[self.format] if isinstance(self.format, str) else self.format

    @property
    def talks_first(self) -> bool:
        """Whether text may come before the calls."""
        return not (self.form.leads or self.required or self.output)

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """The texts that start the calls. Where no mark does, they hold the names of the tools."""
        ways = frames.choices(self.form.leads) if self.form.leads else [self.form.trigger]
        return tuple(dict.fromkeys(frames.filled(way, name) for way in ways for name in self.tools))

    @cached_property
    def head(self) -> str:
        """A regex for a call up to its arguments. Its one group is the tool's name."""
        names = "|".join(map(re.escape, sorted(self.tools, key=len, reverse=True)))
        return f"{frames.pattern(self.form.before)}({names}){frames.pattern(self.form.after)}"

    def spec(self) -> GrammarSpec:
        return GrammarSpec("tools", json.dumps(asdict(self), ensure_ascii=False))

    @classmethod
    def of(cls, spec: GrammarSpec) -> "Offer":
        fields = json.loads(spec.text)
        if isinstance(fields["format"], dict):
            fields["format"] = CallFormat.of(fields["format"])
        fields["tools"] = {name: GrammarSpec(**each) for name, each in fields["tools"].items()}
        fields["output"] = fields["output"] and GrammarSpec(**fields["output"])
        return cls(**fields)
