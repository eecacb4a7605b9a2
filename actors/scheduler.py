"""Who runs in the next step. A pure function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from maskloop import limits
from maskloop.protocols import Feed, RequestId


@dataclass(frozen=True)
class Demand:
    """A row that can advance, and the tokens that it has to feed. With none, it holds logits to sample from."""

    row: RequestId
    tokens: int
    speculative: bool = False
    """Its grammar is not ready, and may never be."""
    watched: bool = False
    """It is decoding for a reader, who sees how long each step takes."""


def schedule(demands: Sequence[Demand], prefill_tokens: int) -> list[Feed]:
    """`demands` are oldest first.

    Every decoding row advances. Prompts share `prefill_tokens`: the oldest is sure of half, so it always
    advances, and the rest goes to the shortest first, so that a long prompt doesn't hold up a short one.
    Speculative rows get only the steps that nobody else wants.
    """
    demands = [demand for demand in demands if not demand.speculative] or demands
    granted = {demand.row: demand.tokens for demand in demands if demand.tokens <= 1}
    prompts = [demand for demand in demands if demand.tokens > 1]
    watched = any(demand.watched for demand in demands)
    left = math.ceil(prefill_tokens * limits.WATCHED_PREFILL_SHARE) if watched else prefill_tokens
    if prompts:
        granted[prompts[0].row] = min(prompts[0].tokens, (left + 1) // 2)
        left -= granted[prompts[0].row]
    for demand in sorted(prompts, key=lambda demand: demand.tokens):
        if more := min(demand.tokens - granted.get(demand.row, 0), left):
            granted[demand.row] = granted.get(demand.row, 0) + more
            left -= more
    return [Feed(row, tokens) for row, tokens in granted.items()]
