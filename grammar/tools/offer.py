"""What a request allows the model to do with its tools."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.formats import FORMATS, CallFormat


@dataclass(frozen=True)
class Offer:
    """All that the grammar of a reply depends on."""

    format: str
    tools: Mapping[str, GrammarSpec]
    required: bool
    most: int
    output: GrammarSpec | None = None
    """What a reply that calls nothing must fit."""
    markers: Mapping[str, int] = field(default_factory=dict)
    """The ids of the format's special tokens, by their text."""

    @property
    def form(self) -> CallFormat:
        return FORMATS[self.format]

    @property
    def talks_first(self) -> bool:
        """Whether text may come before the calls."""
        return not (self.form.leads or self.required or self.output)

    def spec(self) -> GrammarSpec:
        return GrammarSpec("tools", json.dumps(asdict(self), ensure_ascii=False))

    @classmethod
    def of(cls, spec: GrammarSpec) -> "Offer":
        fields = json.loads(spec.text)
        fields["tools"] = {name: GrammarSpec(**each) for name, each in fields["tools"].items()}
        fields["output"] = fields["output"] and GrammarSpec(**fields["output"])
        return cls(**fields)
