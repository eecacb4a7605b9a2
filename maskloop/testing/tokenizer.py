"""The tokenizer of a simulation, which has no chat template."""

import math
import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.tools.history import Dialect
from maskloop.testing.script import tokens

WIDTH = 2**18
"""The vocabulary is as wide as any real one, so that a program's `logit_bias` is in range."""


class ScriptedTokenizer:
    vocabulary = Vocabulary([b""] * WIDTH, frozenset())
    longest_token = 16
    drops_leading_space = False
    dialect = Dialect()
    special_ids: Mapping[str, int] = MappingProxyType({})

    def encode_raw(self, text: str, most: float = math.inf) -> list[int]:
        return [zlib.crc32(token.encode(errors="replace")) % WIDTH for token in tokens(text)]

    def encode_exact(self, text: str, most: float) -> list[int]:
        return self.encode_raw(text)

    def encode_chat(
        self, messages: list[dict[str, Any]], tools: object, variables: object, most: int, **_: object
    ) -> tuple[list[int], None]:
        return self.encode_raw("".join(f"{message['role']}: {message['content']}\n" for message in messages)), None
